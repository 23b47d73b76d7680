"""The CUDA decoder. A decode step of up to eight tokens is one replay of a graph, sampling included."""

import itertools
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from castref_engine.checkpoint.base import Checkpoint
from castref_engine.errors import CastrefError
from castref_engine.interface import Decoder
from castref_engine.kvcache import PagedSequence
from castref_engine.sampling import Sampling, broken_logits
from castref_gpu.formats import describe_widening, expanded_bytes, held_bytes
from castref_gpu.forward import Forward, Places
from castref_gpu.launch import ANY_FORMAT, COUNTS, Counts, Launch
from castref_gpu.mixers import PAGE, Batch
from castref_gpu.records import address
from castref_gpu.runtime import Runtime, cuda_runtime

_SCRATCH_BYTES = 512 << 20  # beside the weights, for prefill and a first page
_BULK_STATE_BYTES = 4 << 30  # of the recurrent states of the sequences that `complete` runs together
_GREEDY = Sampling(temperature=0)


class _Kind(NamedTuple):
    """What a decode step's graph depends on."""

    batch: Batch
    dense: bool
    timed: bool


class _Clock(NamedTuple):
    """Where a timed graph notes the time."""

    stages: list[str]
    stamps: Any  # (stages + 1,) nanoseconds


class CudaSequence(PagedSequence):
    page, run = PAGE, 1
    decoder: "CudaDecoder"

    def state_address(self) -> int:
        return address(self.state()) if self.decoder.state_bytes else 0

    def _new_zeros(self, size: int) -> Any:
        with self.decoder.runtime.in_use():
            return self.decoder.runtime.xp.zeros(size, np.uint8)

    def _new_table(self, pages: list[Any]) -> tuple[Any, int]:
        table = self.decoder.runtime.xp.array(np.array([address(page) for page in pages], np.int64))
        return table, address(table)


class CudaDecoder(Decoder[CudaSequence]):
    device, chunk = "cuda", 512
    snapshot_grain = chunk  # as `reusable`

    def __init__(
        self, checkpoint: Checkpoint, context: int | None = None, runtime: Runtime | None = None, *, trace: bool = False
    ) -> None:
        """With ``trace``, `traces` gets the values of each pass at each site, before they are rounded."""
        super().__init__(checkpoint, context)
        self.traces: list[dict[str, np.ndarray]] | None = [] if trace else None
        self.runtime = runtime = runtime or cuda_runtime()
        self._quantised = checkpoint.format.quantised
        widening = describe_widening(checkpoint)
        self.description = f"cuda ({runtime.name}; {widening})" if widening else f"cuda ({runtime.name})"
        with runtime.in_use():
            needed = held_bytes(checkpoint) + expanded_bytes(checkpoint) + _SCRATCH_BYTES
            if needed > (free := runtime.free_bytes()):
                cure = f"that is with {widening}, so" if widening else "convert it to int8 or int4, or"
                raise CastrefError(
                    f"the model needs {needed / 1e9:.1f} GB, but the {runtime.name} has {free / 1e9:.1f} GB free; "
                    f"{cure} use --device cpu"
                )
            self._forward = Forward(runtime, checkpoint, self.chunk, trace)
            self.fixed_bytes, mixers = self._forward.fixed_bytes, self._forward.mixers
            self.cache_bytes, self.state_bytes = mixers.cache_bytes, mixers.state_bytes
            self._graphs: dict[_Kind, Callable[[], None]] = {}
            self._clocks: dict[_Kind, _Clock] = {}
            self._graph(_Kind(Batch(1, apart=True), dense=False, timed=False))

    @property
    def short(self) -> int:
        """The longest chunk that runs as decode steps. GEMMs take long to start, and longer if they must dequantise.

        But the tokens of a graded model's step share no reading of its weights.
        """
        return self._forward.width * (8 if self._quantised and not self.config.graded else 2)

    def new_sequence(self, *, dense: bool = False) -> CudaSequence:
        return CudaSequence(self, dense)

    def spare_bytes(self) -> int:
        with self._turn(), self.runtime.in_use():
            return self.runtime.free_bytes()

    def reusable(self, shared: int, prefilled: int) -> int:
        return min(shared, prefilled) // self.chunk * self.chunk  # cuBLAS rounds differently for each shape

    def shared_by(self, batch: int) -> float:
        return batch / -(-batch // self._forward.width)

    def sample(self, sequence: CudaSequence, token: int, sampling: Sampling, draw: float) -> int:
        ids = self._checked([sequence], [token], each=True)
        with self._appending([sequence]):
            sequence.expect(sequence.length + 1)
            with self._turn(), self.runtime.in_use():
                self._decode_step([sequence], ids, sampling, draw)
                chosen = int(self._forward.reply[0, COUNTS])
        if chosen < 0:
            raise broken_logits()
        return chosen

    def _run(self, sequences: list[CudaSequence], tokens: np.ndarray, outputs: int) -> np.ndarray:
        with self.runtime.in_use():
            if len(tokens) > self.short and sequences[0] is sequences[1]:
                return self._run_gemms(sequences[0], tokens, outputs)
            rows, width, first_output = [], self._forward.width, len(tokens) - outputs
            for start in range(0, len(tokens), width):
                part = tokens[start : start + width]
                wanted = slice(max(first_output - start, 0), len(part))
                logits = self._decode_step(sequences[start : start + width], part, _GREEDY, 0.0, wanted)
                self._keep_trace(len(part), wanted)
                rows.append(logits[:, : self.config.vocab_size])
            return rows[0] if len(rows) == 1 else np.concatenate(rows)

    def complete(self, windows: np.ndarray, sampling: Sampling, draws: np.ndarray) -> None:
        """All sequences go through cuBLAS together, so the weights are read once for each position."""
        (count, length), runtime = draws.shape, self.runtime
        most = min(self.chunk, max(_BULK_STATE_BYTES // max(self.state_bytes, 1), 1))
        if count > most:
            for start in range(0, count, most):
                self.complete(windows[start : start + most], sampling, draws[start : start + most])
            return
        self._checked([self.new_sequence()], np.zeros(length, int), each=False)
        spread, holder, long = -(-length // PAGE), self.new_sequence(), self.config.is_long(length)

        def run() -> None:
            logits, _ = self._forward.run_gemms(count, count, apart=True)
            runtime.launch(self._forward.sampler(logits, runtime.xp.empty_like(logits)))

        advance: Callable[[], None] = run
        with self._turn(), runtime.in_use():
            tables = holder.page_table(count * spread * PAGE) + 8 * spread * np.arange(count)
            states = runtime.xp.zeros((count, self.state_bytes), np.uint8)
            addresses = address(states) + self.state_bytes * np.arange(count)
            for position in range(length):
                tokens = self._checked([], windows[:, position], each=False)
                self._forward.ask(tokens, Places(position, tables, addresses, long), sampling, draws[:, position])
                # The first position compiles, and a mixture asks which experts are taken. A capture allows neither.
                if position == 1 and not self.config.experts:
                    advance = runtime.capture(advance)
                advance()
                self._forward.wait()
                chosen, given = self._forward.reply[:count, COUNTS], windows[:, position + 1]
                if chosen.min() < 0:
                    raise broken_logits()
                given[:] = np.where(given < 0, chosen, given)

    def _decode_step(
        self,
        sequences: list[CudaSequence],
        tokens: np.ndarray,
        sampling: Sampling,
        draw: float,
        wanted: slice | None = None,
    ) -> Any:
        """Append ``tokens[i]`` to ``sequences[i]``, which are all one or all distinct.

        Returns the ``wanted`` rows of the logits. Their copy is asked for while the step still runs.
        """
        count, first = len(tokens), sequences[0]
        apart = count == 1 or first is not sequences[1]
        positions = [each.length for each in sequences] if apart else range(first.length, first.length + count)
        tables = [each.page_table(each.length + (1 if apart else count)) for each in sequences]
        states, long = [each.state_address() for each in sequences], [each.long for each in sequences]
        self._forward.ask(tokens, Places(positions, tables, states, long), sampling, draw)
        batch = Batch(count, apart, self._forward.mixers.splits_for(max(positions)))
        kind = _Kind(batch, first.dense, self.stage_seconds is not None)
        self._graph(kind)()
        result = None if wanted is None else self.runtime.download(self._forward.logits[wanted], pinned=True)
        self._forward.wait()
        tallies = [Counts(*row) for row in self._forward.reply[:count, :COUNTS].tolist()]
        bytes_read = sum(counts.bytes_read for counts in tallies)
        for sequence, token, counts in zip(sequences, tokens.tolist(), tallies, strict=True):
            self._advance(sequence, [token], counts, bytes_read // count)
        if self.stage_seconds is not None:
            stages, stamps = self._clocks[kind]
            for stage, spent in zip(stages, np.diff(self.runtime.download(stamps)), strict=True):
                self.stage_seconds[stage] = self.stage_seconds.get(stage, 0.0) + float(spent) / 1e9
        return result

    def _advance(self, sequence: CudaSequence, tokens: list[int], counts: Counts, varying_bytes: int) -> None:
        sequence.tokens[sequence.length :] = tokens
        planes = counts.up_rows if self.config.graded else 0
        sequence.advance(len(tokens), counts.dead, counts.routed, varying_bytes, counts.spared, planes)

    def _graph(self, kind: _Kind) -> Callable[[], None]:
        if kind not in self._graphs:
            launches = self._forward.step_launches(kind.batch, dense=kind.dense)
            if kind.timed:
                launches, self._clocks[kind] = self._stamped(launches)
            self._graphs[kind] = self.runtime.record(launches)
        return self._graphs[kind]

    def _stamped(self, launches: list[Launch]) -> tuple[list[Launch], _Clock]:
        """The launches, with a reading of the clock before the first stage and after each."""
        runs = [list(run) for _, run in itertools.groupby(launches, lambda launch: launch.stage)]
        stages = [stage for run in runs for stage in run[0].inner_stages or [run[0].stage]]
        stamps, done = self.runtime.xp.zeros(len(stages) + 1, np.int64), 0

        def stamp() -> Launch:
            return Launch("measure.stamp", ANY_FORMAT, 1, 32, {"nanoseconds": stamps[done:]})

        stamped = [stamp()]
        for run in runs:
            if inner := run[0].inner_stages:  # the persistent kernel reads the clock itself
                stamped.append(run[0]._replace(arguments={**run[0].arguments, "stamps": stamps[done + 1 :]}))
                done += len(inner)
            else:
                done += 1
                stamped += [*run, stamp()]
        return stamped, _Clock(stages, stamps)

    def _run_gemms(self, sequence: CudaSequence, tokens: np.ndarray, outputs: int) -> np.ndarray:
        stop = sequence.length + len(tokens)
        places = Places(
            np.arange(sequence.length, stop), sequence.page_table(stop), sequence.state_address(), sequence.long
        )
        self._forward.ask(tokens, places, _GREEDY, 0.0)
        logits, layer_bytes = self._forward.run_gemms(len(tokens), outputs)
        self._forward.wait()
        counts = Counts(*self.runtime.download(self._forward.counts[: len(tokens)]).sum(axis=0).tolist())
        self._advance(sequence, tokens.tolist(), counts, layer_bytes + counts.bytes_read)
        self._keep_trace(len(tokens), slice(outputs))
        return self.runtime.download(logits)

    def _keep_trace(self, tokens: int, outputs: slice) -> None:
        if self.traces is not None:
            self.traces.append(self._forward.traced(tokens, outputs))
