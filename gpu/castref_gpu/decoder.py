"""The CUDA decoder. A decode step is one replay of a graph, sampling included."""

import itertools
from collections.abc import Callable
from typing import Any

import numpy as np

from castref_engine.checkpoint.base import Checkpoint
from castref_engine.errors import CastrefError
from castref_engine.interface import Decoder
from castref_engine.kvcache import PagedSequence
from castref_engine.sampling import Sampling, broken_logits
from castref_gpu.feedforward import COUNTS, Counts
from castref_gpu.forward import PAGE, Forward
from castref_gpu.launch import Launch
from castref_gpu.records import address
from castref_gpu.runtime import Runtime, cuda_runtime
from castref_gpu.widening import describe_widening, held_bytes

_SCRATCH_BYTES = 512 << 20  # beside the weights, for prefill and a first page
_GREEDY = Sampling(temperature=0)


class CudaSequence(PagedSequence):
    page, run = PAGE, 1
    decoder: "CudaDecoder"

    def _new_page(self, size: int) -> Any:
        return self.decoder.runtime.xp.zeros(size, np.uint8)

    def _new_table(self, pages: list[Any]) -> tuple[Any, int]:
        table = self.decoder.runtime.xp.array(np.array([address(page) for page in pages], np.int64))
        return table, address(table)


class CudaDecoder(Decoder[CudaSequence]):
    device, chunk = "cuda", 512

    def __init__(self, checkpoint: Checkpoint, context: int | None = None, runtime: Runtime | None = None) -> None:
        super().__init__(checkpoint, context)
        self.runtime = runtime = runtime or cuda_runtime()
        widening = describe_widening(checkpoint)
        self.description = f"cuda ({runtime.name}; {widening})" if widening else f"cuda ({runtime.name})"
        with runtime.in_use():
            if (needed := held_bytes(checkpoint) + _SCRATCH_BYTES) > (free := runtime.free_bytes()):
                cure = f"that is with {widening}, so" if widening else "convert it to int8 or int4, or"
                raise CastrefError(
                    f"the model needs {needed / 1e9:.1f} GB, but the {runtime.name} has {free / 1e9:.1f} GB free; "
                    f"{cure} use --device cpu"
                )
            self._forward = Forward(runtime, checkpoint, self.chunk)
            self.fixed_bytes, self.cache_bytes = self._forward.fixed_bytes, self._forward.cache_bytes
            self._graphs: dict[tuple[bool, bool], Callable[[], None]] = {}
            self._graph(dense=False, timed=False)

    def new_sequence(self, *, dense: bool = False) -> CudaSequence:
        return CudaSequence(self, dense)

    def spare_bytes(self) -> int:
        with self._turn(), self.runtime.in_use():
            return self.runtime.free_bytes()

    def reusable(self, shared: int, prefilled: int) -> int:
        return min(shared, prefilled) // self.chunk * self.chunk  # cuBLAS rounds differently for each shape

    def shared_by(self, batch: int) -> float:
        return 1

    def sample(self, sequence: CudaSequence, token: int, sampling: Sampling, draw: float) -> int:
        ids = self._checked([sequence], [token], each=True)
        sequence.expect(sequence.length + 1)
        with self._turn(), self.runtime.in_use():
            chosen = self._step(sequence, ids, sampling, draw)
        if chosen < 0:
            raise broken_logits()
        return chosen

    def _run(self, sequences: list[CudaSequence], tokens: np.ndarray, outputs: int) -> np.ndarray:
        with self.runtime.in_use():
            if len(set(sequences)) < len(tokens):
                return self._run_together(sequences[0], tokens, outputs)
            logits = np.empty((len(tokens), self.config.vocab_size), np.float32)
            for index, sequence in enumerate(sequences):  # one by one, so that each is as it would be alone
                self._step(sequence, tokens[index : index + 1], _GREEDY, 0.0)
                logits[index] = self.runtime.download(self._forward.logits[: self.config.vocab_size])
            return logits[len(tokens) - outputs :]

    def complete(self, windows: np.ndarray, sampling: Sampling, draws: np.ndarray) -> None:
        """All windows go through cuBLAS together, so the weights are read once for each position."""
        (count, length), runtime = draws.shape, self.runtime
        if count > self.chunk:
            self.complete(windows[self.chunk :], sampling, draws[self.chunk :])
            windows, draws, count = windows[: self.chunk], draws[: self.chunk], self.chunk
        self._checked([self.new_sequence()], np.zeros(length, int), each=False)
        spread, holder, long = -(-length // PAGE), self.new_sequence(), self.config.is_long(length)

        def run() -> None:
            logits = self._forward.run_together(count, count, apart=True)
            runtime.launch(self._forward.sampler(logits, runtime.xp.empty_like(logits)))

        advance: Callable[[], None] = run
        with self._turn(), runtime.in_use():
            table = holder.page_table(count * spread * PAGE)
            for position in range(length):
                tokens = self._checked([], windows[:, position], each=False)
                self._forward.ask(position, table, spread, long, tokens, sampling, draws[:, position])
                if position == 1:  # the first compiles, which a capture does not allow
                    advance = runtime.capture(advance)
                try:
                    advance()
                finally:
                    runtime.synchronise()
                chosen, given = self._forward.reply[COUNTS : COUNTS + count], windows[:, position + 1]
                if chosen.min() < 0:
                    raise broken_logits()
                given[:] = np.where(given < 0, chosen, given)

    def _advance(self, sequence: CudaSequence, tokens: np.ndarray, counts: Counts, unit_rows: int) -> None:
        """Tally a run that read ``unit_rows`` rows of the FFNs beyond `fixed_bytes`."""
        bytes_read = unit_rows * self._forward.unit_row_bytes + counts.head_rows * self._forward.head_row_bytes
        sequence.tokens[sequence.length :] = tokens.tolist()
        sequence.advance(len(tokens), counts.dead, counts.routed, bytes_read, counts.spared)

    def _step(self, sequence: CudaSequence, token: np.ndarray, sampling: Sampling, draw: float) -> int:
        table = sequence.page_table(sequence.length + 1)
        self._forward.ask(sequence.length, table, 0, sequence.long, token, sampling, draw)
        try:
            self._graph(sequence.dense, self.stage_seconds is not None)()
        finally:  # even after Ctrl-C, the request must not change under a running graph
            self.runtime.synchronise()
        *tallies, chosen = self._forward.reply[: COUNTS + 1].tolist()
        counts = Counts(*tallies)
        self._advance(sequence, token, counts, counts.up_rows + counts.down_rows + counts.routed)
        if self.stage_seconds is not None:
            for stage, spent in zip(self._stages, np.diff(self.runtime.download(self._stamps)), strict=True):
                self.stage_seconds[stage] = self.stage_seconds.get(stage, 0.0) + float(spent) / 1e9
        return chosen

    def _graph(self, dense: bool, timed: bool) -> Callable[[], None]:
        if (dense, timed) not in self._graphs:
            launches = self._forward.step_launches(dense)
            self._graphs[dense, timed] = self.runtime.record(self._stamped(launches) if timed else launches)
        return self._graphs[dense, timed]

    def _stamped(self, launches: list[Launch]) -> list[Launch]:
        """The launches, with a reading of the clock before the first stage and after each."""
        runs = [list(run) for _, run in itertools.groupby(launches, lambda launch: launch.stage)]
        if not hasattr(self, "_stamps"):
            self._stages = [run[0].stage for run in runs]
            self._stamps = self.runtime.xp.zeros(len(runs) + 1, np.int64)
        stamps = [Launch("measure.stamp", 32, 1, 32, {"nanoseconds": self._stamps[i:]}) for i in range(len(runs) + 1)]
        return [launch for run, stamp in zip([[], *runs], stamps, strict=True) for launch in (*run, stamp)]

    def _run_together(self, sequence: CudaSequence, tokens: np.ndarray, outputs: int) -> np.ndarray:
        table = sequence.page_table(sequence.length + len(tokens))
        self._forward.ask(sequence.length, table, 0, sequence.long, tokens, _GREEDY, 0.0)
        logits, config = self._forward.run_together(len(tokens), outputs), self.config
        counts = Counts(*self.runtime.download(self._forward.counts).tolist())
        rows = sum((3 if layer.experts else layer.unit_matrices) * layer.d_ff for layer in config.layers)
        self._advance(sequence, tokens, counts, rows)
        return self.runtime.download(logits)
