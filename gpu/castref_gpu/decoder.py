"""The CUDA decoder. A decode step is one replay of a graph, sampling included."""

import itertools
from collections.abc import Callable
from typing import Any

import numpy as np

from castref_engine import rope
from castref_engine.checkpoint.base import Checkpoint
from castref_engine.checkpoint.castfile import stored_bytes
from castref_engine.errors import CastrefError
from castref_engine.interface import Decoder
from castref_engine.kvcache import PagedSequence
from castref_engine.memory import round_up
from castref_engine.sampling import Sampling, broken_logits
from castref_gpu.feedforward import COUNTS, THREADS, FeedForwardLauncher, projection
from castref_gpu.launch import BITS, Launch, address
from castref_gpu.prefill import Prefill
from castref_gpu.runtime import Runtime, cuda_runtime
from castref_gpu.weights import DeviceLayer, DeviceMatrix, Input, buffer, upload_vector

_PAGE = 128  # positions, as in attention.cu
_REQUEST_WORDS = 7  # as in common.cuh
_SCRATCH_BYTES = 512 << 20  # beside the weights, for prefill and a first page
_GREEDY = Sampling(temperature=0)


class CudaSequence(PagedSequence):
    page = _PAGE
    decoder: "CudaDecoder"

    def _new_page(self, size: int) -> Any:
        return self.decoder.runtime.xp.zeros(size, np.uint8)

    def _new_table(self, pages: list[Any]) -> tuple[Any, int]:
        table = self.decoder.runtime.xp.array(np.array([address(page) for page in pages], np.int64))
        return table, address(table)


class CudaDecoder(Decoder[CudaSequence]):
    device, chunk = "cuda", 512

    def __init__(self, checkpoint: Checkpoint, context: int | None = None, runtime: Runtime | None = None) -> None:
        super().__init__(checkpoint.config, context)
        self.runtime = runtime = runtime or cuda_runtime()
        self.description = f"cuda ({runtime.name})"
        with runtime.in_use():
            if (needed := stored_bytes(checkpoint) + _SCRATCH_BYTES) > (free := runtime.free_bytes()):
                raise CastrefError(
                    f"the model needs {needed / 1e9:.1f} GB, but the {runtime.name} has {free / 1e9:.1f} GB free; "
                    f"convert it to int8 or int4, or use --device cpu"
                )
            self._upload(checkpoint)
            self._allocate(BITS[checkpoint.format.name])
            self._graphs: dict[tuple[bool, bool], Callable[[], None]] = {}
            self._graph(dense=False, timed=False)

    def _upload(self, checkpoint: Checkpoint) -> None:
        runtime, config = self.runtime, self.config
        read: Any = checkpoint.read
        self._embedding = DeviceMatrix.upload(runtime, read("embedding"))
        self._head = self._embedding if config.tied_embeddings else DeviceMatrix.upload(runtime, read("head"))
        self._final_norm = upload_vector(runtime, read("final_norm"))
        self._layers = [
            DeviceLayer.upload(
                runtime, config, {name: read(f"layers.{index}.{name}") for name in config.layer_shapes()}
            )
            for index in range(config.n_layers)
        ]
        self.fixed_bytes = self._head.nbytes
        self.fixed_bytes += sum(
            each.qkv.nbytes + each.attention_out.nbytes + each.ffn.gate_bytes for each in self._layers
        )

    def _allocate(self, bits: int) -> None:
        runtime, config, xp = self.runtime, self.config, self.runtime.xp
        self._cache_bits, self._width = max(bits, 16), round_up(config.head_dim, 8)
        self.cache_bytes = config.n_layers * config.n_kv_heads * 2 * self._width * self._cache_bits // 8
        self._splits = max(1, min(32, 4 * runtime.multiprocessors // config.n_heads))
        self._host_request = runtime.pinned(_REQUEST_WORDS + 2 * self.chunk)
        self._reply = runtime.pinned(COUNTS + self.chunk)
        self._request, self._draws = xp.zeros(_REQUEST_WORDS, np.int64), xp.zeros(self.chunk, np.float64)
        self._rates = xp.array(rope.frequencies(config))
        self._rotations = xp.zeros((self.chunk, config.head_dim), np.float32)
        self._residual = buffer(runtime, self.chunk, config.d_model)
        self._qkv = buffer(runtime, self.chunk, config.layer_shapes()["qkv"][0])
        self._mixed = buffer(runtime, self.chunk, config.n_heads * config.head_dim)
        self._split_parts = xp.zeros((config.n_heads, self._splits, self._width + 2), np.float32)
        self._arrived = xp.zeros(config.n_heads, np.uint32)
        self._logits, self._weights = buffer(runtime, 2, config.vocab_size)
        self._ffn = FeedForwardLauncher(runtime, self._layers[0].ffn)
        self._prefill = Prefill(runtime, config, bits, self.chunk)

    def new_sequence(self, *, dense: bool = False) -> CudaSequence:
        return CudaSequence(self, dense)

    def reusable(self, shared: int, prefilled: int) -> int:
        return min(shared, prefilled) // self.chunk * self.chunk  # cuBLAS rounds differently for each shape

    def shared_by(self, batch: int) -> float:
        return 1

    def sample(self, sequence: CudaSequence, token: int, sampling: Sampling, draw: float) -> int:
        ids = self._checked([sequence], [token], each=True)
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
                logits[index] = self.runtime.download(self._logits[: self.config.vocab_size])
            return logits[len(tokens) - outputs :]

    def complete(self, windows: np.ndarray, sampling: Sampling, draws: np.ndarray) -> None:
        """All windows go through cuBLAS together, so the weights are read once for each position."""
        (count, length), runtime = draws.shape, self.runtime
        if count > self.chunk:
            self.complete(windows[self.chunk :], sampling, draws[self.chunk :])
            windows, draws, count = windows[: self.chunk], draws[: self.chunk], self.chunk
        self._checked([self.new_sequence()], np.zeros(length, int), each=False)
        spread, holder = -(-length // _PAGE), self.new_sequence()

        def run() -> None:
            logits = self._forward(count, count, apart=True)
            runtime.launch(self._sample(logits, runtime.xp.empty_like(logits)))

        advance: Callable[[], None] = run
        with self._turn(), runtime.in_use():
            table = holder.page_table(count * spread * _PAGE)
            for position in range(length):
                tokens = self._checked([], windows[:, position], each=False)
                self._ask(position, table, spread, tokens, sampling, draws[:, position])
                if position == 1:  # the first compiles, which a capture does not allow
                    advance = runtime.capture(advance)
                try:
                    advance()
                finally:
                    runtime.synchronise()
                chosen, given = self._reply[COUNTS : COUNTS + count], windows[:, position + 1]
                if chosen.min() < 0:
                    raise broken_logits()
                given[:] = np.where(given < 0, chosen, given)

    def _ask(self, position: int, table: int, spread: int, tokens: np.ndarray, sampling: Sampling, draws: Any) -> None:
        request, size = self._host_request, self.config.vocab_size
        request[:5] = (position, table, spread, min(sampling.top_k, size), min(sampling.vocabulary or size, size))
        request[5:_REQUEST_WORDS].view(np.float64)[:] = sampling.temperature, sampling.top_p
        pairs = request[_REQUEST_WORDS:].reshape(-1, 2)[: len(tokens)]
        pairs[:, 0], pairs.view(np.float64)[:, 1] = tokens, draws

    def _advance(self, sequence: CudaSequence, tokens: int, dead: int, routed: int, rows_read: int) -> None:
        sequence.advance(tokens, dead, routed, rows_read * (self._layers[0].ffn.up.nbytes // self.config.d_ff))

    def _step(self, sequence: CudaSequence, token: np.ndarray, sampling: Sampling, draw: float) -> int:
        self._ask(sequence.length, sequence.page_table(sequence.length + 1), 0, token, sampling, draw)
        try:
            self._graph(sequence.dense, self.stage_seconds is not None)()
        finally:  # even after Ctrl-C, the request must not change under a running graph
            self.runtime.synchronise()
        dead, up_rows, down_rows, routed, chosen = self._reply[: COUNTS + 1].tolist()
        self._advance(sequence, 1, dead, routed, up_rows + down_rows + routed)
        if self.stage_seconds is not None:
            for stage, spent in zip(self._stages, np.diff(self.runtime.download(self._stamps)), strict=True):
                self.stage_seconds[stage] = self.stage_seconds.get(stage, 0.0) + float(spent) / 1e9
        return chosen

    def _graph(self, dense: bool, timed: bool) -> Callable[[], None]:
        if (dense, timed) not in self._graphs:
            launches = self._step_launches(dense)
            self._graphs[dense, timed] = self.runtime.record(self._stamped(launches) if timed else launches)
        return self._graphs[dense, timed]

    def _stamped(self, launches: list[Launch]) -> list[Launch]:
        """With a reading of the clock before the first stage and after each."""
        runs = [list(run) for _, run in itertools.groupby(launches, lambda launch: launch.stage)]
        if not hasattr(self, "_stamps"):
            self._stages = [run[0].stage for run in runs]
            self._stamps = self.runtime.xp.zeros(len(runs) + 1, np.int64)
        stamps = [Launch("measure.stamp", 32, 1, 32, (self._stamps[i:],)) for i in range(len(runs) + 1)]
        return [launch for run, stamp in zip([[], *runs], stamps, strict=True) for launch in (*run, stamp)]

    def _step_launches(self, dense: bool) -> list[Launch]:
        runtime, residual = self.runtime, self._residual
        launches = [self._begin(1)]
        for index, layer in enumerate(self._layers):
            x, mixed = self._normed(residual, layer.attention_norm), Input(self._mixed, None, layer.attention_out.size)
            launches += [
                projection(runtime, "qkv", x, layer.qkv, self._qkv, layer.qkv_bias),
                self._attention(index, 1, write=True, attend=True),
                projection(
                    runtime, "attention_out", mixed, layer.attention_out, residual, layer.attention_out_bias, add=True
                ),
                *self._ffn.launches(layer.ffn, self._normed(residual, layer.ffn_norm), residual, dense),
            ]
        head = projection(runtime, "head", self._normed(residual, self._final_norm), self._head, self._logits)
        return [*launches, head, self._sample(self._logits[None], self._weights)]

    def _sample(self, logits: Any, weights: Any) -> Launch:
        threads = self.runtime.max_threads
        arguments = (self._request, logits, weights, logits.shape[1], self._draws, self._ffn.counts, self._reply)
        return Launch("sample.sample", 32, len(logits), threads, arguments, 8 * threads, "sampling")

    def _run_together(self, sequence: CudaSequence, tokens: np.ndarray, outputs: int) -> np.ndarray:
        self._ask(sequence.length, sequence.page_table(sequence.length + len(tokens)), 0, tokens, _GREEDY, 0.0)
        logits, config = self._forward(len(tokens), outputs), self.config
        dead, _, _, routed = self.runtime.download(self._ffn.counts).tolist()
        self._advance(sequence, len(tokens), dead, routed, (3 if config.experts else 2) * config.n_layers * config.d_ff)
        return self.runtime.download(logits)

    def _forward(self, count: int, outputs: int, *, apart: bool = False) -> Any:
        """The tokens asked for, of one sequence unless ``apart``, through cuBLAS. Returns the last ones' logits."""
        runtime, config, prefill, residual = self.runtime, self.config, self._prefill, self._residual[:count]
        runtime.launch(self._begin(count))
        for index, layer in enumerate(self._layers):
            x = prefill.prepare(self._normed(residual, layer.attention_norm))
            prefill.project(x, layer.qkv, self._qkv[:count], layer.qkv_bias)
            runtime.launch(self._attention(index, count, write=True, attend=apart))
            if not apart:
                runtime.launch(self._attention(index, count, write=False, attend=True))
            mixed = prefill.prepare(Input(self._mixed[:count], None, layer.attention_out.size))
            prefill.project(mixed, layer.attention_out, residual, layer.attention_out_bias, add=True)
            prefill.feed_forward(layer.ffn, self._normed(residual, layer.ffn_norm), residual, self._ffn.counts)
        logits = runtime.xp.empty((outputs, config.vocab_size), np.float32)
        if outputs:
            prefill.project(prefill.prepare(self._normed(residual[-outputs:], self._final_norm)), self._head, logits)
        return logits

    def _normed(self, values: Any, gain: Any) -> Input:
        return Input(values, gain, self.config.d_model, float(self.config.norm_eps))

    def _begin(self, tokens: int) -> Launch:
        arguments = (
            self._host_request,
            self._request,
            self._draws,
            self._ffn.counts,
            self._embedding.fields,
            self._residual,
        )
        rotary = (self._rates, self._rotations, self.config.head_dim, self.config.rope_gain)
        threads = min(THREADS, self.runtime.max_threads)
        return Launch("begin.begin", self._embedding.bits, tokens, threads, (arguments, rotary), stage="embedding")

    def _attention(self, layer: int, tokens: int, *, write: bool, attend: bool) -> Launch:
        config, splits = self.config, self._splits if tokens == 1 else 1
        # Many small blocks hide each other's waits, but a block needs a thread for every 16 bytes of a head.
        threads = min(128 if tokens > 1 and self._width <= 512 else 256, self.runtime.max_threads)
        buffers = (self._qkv, self._qkv.shape[1], self._rotations, self._mixed, self._mixed.shape[1])
        heads = (config.n_heads, config.n_kv_heads, config.head_dim, self._width)
        offset = _PAGE * self.cache_bytes // config.n_layers * layer
        norms = (self._layers[layer].query_norm, self._layers[layer].key_norm, float(config.norm_eps))
        options = (offset, config.window(layer), norms, splits, write, attend)
        arguments = (self._request, buffers, self._split_parts, self._arrived, heads, options)
        shared = 4 * (self._width + 8 * threads)
        return Launch(
            "attention.attention",
            self._cache_bits,
            config.n_heads * splits * tokens,
            threads,
            arguments,
            shared,
            "attention",
        )
