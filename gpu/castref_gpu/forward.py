"""A model on the device: its weights and buffers, and the launches of its forward pass."""

import itertools
import weakref
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple, assert_never

import numpy as np
from numpy.typing import ArrayLike

from castref_engine import rope
from castref_engine.checkpoint.base import Checkpoint
from castref_engine.checkpoint.formats import F32
from castref_engine.memory import round_up
from castref_engine.operations import AddOutput, Attend, BeginBlock, Buffer, FeedForward, Project, layer_operations
from castref_engine.sampling import Sampling
from castref_gpu import feedforward, persistent, prefill, tiling
from castref_gpu.graded import GradedBlock
from castref_gpu.graded_gemm import GradedGemmBlock
from castref_gpu.head import Head
from castref_gpu.launch import ANY_FORMAT, COUNTS, Launch, common_record
from castref_gpu.products import Pass, Site, Target, Workspace
from castref_gpu.records import Array
from castref_gpu.runtime import Runtime
from castref_gpu.weights import DeviceLayer, DeviceMatrix, Input, buffer, upload_vector

PAGE = 128  # positions, as in attention.cu
_MOST_REPLAYED = 160  # tokens. Up to there a graded GEMM pass takes longer to launch than to run.


class Places(NamedTuple):
    """Where a pass's tokens go. Each field has one entry for each token, or one for all."""

    position: ArrayLike
    pages: ArrayLike  # the address of the sequence's page table
    long_rope: ArrayLike


class Forward:
    def __init__(self, runtime: Runtime, checkpoint: Checkpoint, chunk: int, trace: bool) -> None:
        """Upload the model, and allocate buffers for passes of up to ``chunk`` tokens."""
        self._runtime, self._config, self._chunk = runtime, checkpoint.config, max(chunk, *tiling.WIDTHS)
        self._upload(checkpoint)
        self._cache_bits = 32 if checkpoint.format is F32 else 16
        self._allocate(trace)
        self._gemm_bytes: dict[int, int] = {}  # these two by a pass's tokens; see `_replay_gemm_layers`
        self._gemm_graphs: dict[int, Callable[[], Any]] = {}
        self.width = tiling.widest_batch(
            runtime, lambda tokens: [*self._layer_launches(tokens, True, False, 1), self._head_launches(tokens)]
        )

    def _upload(self, checkpoint: Checkpoint) -> None:
        runtime, config = self._runtime, self._config
        read: Any = checkpoint.read
        self._embedding = DeviceMatrix.upload(runtime, checkpoint.matrix("embedding"))
        self._head = Head(runtime, checkpoint, self._embedding, self._chunk)
        self._final_norm = upload_vector(runtime, read("final_norm"))
        self._final_norm_bias = upload_vector(runtime, read("final_norm_bias") if config.layer_norm else None)
        self._positions = None
        if config.learned_positions:
            self._positions = buffer(runtime, config.max_context, config.d_model)
            self._positions[:, : config.d_model] = runtime.xp.asarray(checkpoint.read_float("positions"))
        self._layers = []
        for index in range(config.n_layers):
            parts = {spec.part: read(spec.name) for spec in config.layer_tensors(index)}
            self._layers.append(DeviceLayer.upload(runtime, layer_operations(config, index), parts))
        self._fixed_layer_bytes = sum(layer.fixed_bytes for layer in self._layers)
        self.fixed_bytes = self._fixed_layer_bytes + self._head.fixed_bytes

    def _allocate(self, trace: bool) -> None:
        runtime, config, xp = self._runtime, self._config, self._runtime.xp
        self._width = round_up(config.head_dim, 8)
        self.cache_bytes = config.n_layers * config.n_kv_heads * 2 * self._width * self._cache_bits // 8
        self._splits = max(1, min(tiling.Tiling(runtime).threads // 32, runtime.multiprocessors // config.n_heads))
        request, token, most = common_record("Request"), common_record("Token"), max(tiling.WIDTHS)
        self._host_request = runtime.pinned(request.words + token.words * self._chunk)
        self._host_tokens = self._host_request[request.words :].view(token.dtype)  # (chunk,)
        self.reply = runtime.pinned(self._chunk * (COUNTS + 1)).reshape(self._chunk, -1)  # see sample.cu
        self._request, self._tokens = xp.zeros(request.words, np.int64), xp.zeros((self._chunk, token.words), np.int64)
        ropes = rope.Tables.of(config)
        self._rope_kinds, self._rates, self._gains = ropes.kinds, xp.array(ropes.rates), xp.array(ropes.gains)
        self._rotations = xp.zeros((len(ropes.gains), self._chunk, config.head_dim), np.float32)
        self._residual = buffer(runtime, self._chunk, config.d_model)
        # What a block adds its output to. If that is not the residual stream, it is zero between blocks.
        self._output = buffer(runtime, self._chunk, config.d_model) if config.changes_outputs else self._residual
        # The persistent kernel cannot add in place, so a decode step that may use it keeps the stream here in between.
        in_place = config.changes_outputs or config.layer_norm
        self._halfway = None if in_place else buffer(runtime, most, config.d_model)
        self._qkv = buffer(runtime, self._chunk, config.qkv_size)
        self._attended = buffer(runtime, self._chunk, config.query_size)
        self._split_parts = xp.zeros((most, config.n_heads, self._splits, self._width + 4), np.float32)
        self._arrived = xp.zeros((most, config.n_heads), np.uint32)
        self.logits, self._weights = (buffer(runtime, most, config.vocab_size) for _ in range(2))
        self._workspace = Workspace(runtime, self._chunk, self._tokens if config.first_unthinned else None, trace)
        self.counts, self._unfinished = self._workspace.counts, False

    def ask(self, tokens: np.ndarray, places: Places, sampling: Sampling, draws: ArrayLike) -> None:
        """Write the next pass's `Request` and `Token`s, of common.cuh."""
        if self._unfinished:  # after Ctrl-C, kernels that read the last request may still be queued
            self._runtime.synchronise()
        self._unfinished = True
        for values, _ in (self._workspace.traces or {}).values():
            values[:] = 0
        size, record = self._config.vocab_size, common_record("Request")
        request = {
            "top_k": min(sampling.top_k, size),
            "vocabulary": min(sampling.vocabulary or size, size),
            "temperature": float(sampling.temperature),
            "top_p": float(sampling.top_p),
        }
        self._host_request[: record.words] = np.frombuffer(record.pack(request, "begin.begin"), np.int64)
        asked = self._host_tokens[: len(tokens)]
        asked["id"], asked["draw"] = tokens, draws
        asked["position"], asked["pages"], asked["long_rope"] = places

    def wait(self) -> None:
        """Until the pass has ended."""
        self._runtime.synchronise()
        self._unfinished = False

    def traced(self, tokens: int, outputs: slice) -> dict[str, np.ndarray]:
        """The last pass's values at each site. The head's are those rows of it that gave the logits asked for."""
        found = {
            site: self._runtime.download(values)[slice(tokens) if site.startswith("layers") else outputs, :size]
            for site, (values, size) in (self._workspace.traces or {}).items()
        }
        for index in range(len(self._layers)):  # a GEMM pass sparsifies the input even of a token that takes no expert
            if {experts := f"layers.{index}.experts", gate := f"layers.{index}.gate_input"} <= found.keys():
                found[gate] *= found[experts].any(axis=1, keepdims=True)
        return found

    def splits_for(self, position: int) -> int:
        """The blocks for each head of a decode step's attention. There are few sizes, since each needs a graph."""
        return 1 if position < PAGE else min(4, self._splits) if position < 4 * PAGE else self._splits

    def step_launches(self, tokens: int, *, apart: bool, dense: bool, splits: int = 1) -> list[Launch]:
        """A decode step of up to `width` tokens. They follow each other in one sequence, or ``apart`` each has its own.

        ``splits`` is `splits_for` the last of their positions.
        """
        self._begin(start := Pass(self._workspace), tokens)
        first, *rest = persistent.launches_of(self._runtime, self._layer_launches(tokens, apart, dense, splits), tokens)
        if not rest[0].cooperative:
            first = first._replace(overlaps=False)  # attention reads what `begin` wrote before it waits
        sampler = self.sampler(self.logits[:tokens], self._weights)
        return [*start.launches, first, *rest, *self._head_launches(tokens), sampler]

    def _layer_launches(self, tokens: int, apart: bool, dense: bool, splits: int) -> list[list[Launch]]:
        runs = [Pass(self._workspace, dense=dense) for _ in self._layers]
        for index, run in enumerate(runs):
            self._layer(run, index, tokens, apart, splits)
        return [run.launches for run in runs]

    def _head_launches(self, tokens: int) -> list[Launch]:
        self._logits(run := Pass(self._workspace), slice(tokens), self.logits[:tokens])
        return run.launches

    def run_gemms(self, tokens: int, outputs: int, *, apart: bool = False) -> tuple[Array, int]:
        """Run the tokens given to `ask` through cuBLAS. ``apart`` is as in `step_launches`.

        Returns the logits of the last ``outputs``, and the bytes of the layers that were read beyond the fixed ones.
        """
        replayed = self._config.graded and not apart and tokens <= _MOST_REPLAYED
        varying_bytes = self._replay_gemm_layers(tokens) if replayed else self._gemm_layers(tokens, apart)
        logits = self._runtime.xp.empty((outputs, self._config.vocab_size), np.float32)
        if outputs:
            self._logits(Pass(self._workspace, gemm=True), slice(tokens - outputs, tokens), logits)
        return logits, varying_bytes

    def _gemm_layers(self, tokens: int, apart: bool) -> int:
        self._begin(run := Pass(self._workspace, gemm=True), tokens)
        for index in range(len(self._layers)):
            self._layer(run, index, tokens, apart, splits=1)
        return run.gemm_bytes - self._fixed_layer_bytes

    def _replay_gemm_layers(self, tokens: int) -> int:
        """`_gemm_layers` as a graph, from the second pass of that length on. The first compiles and allocates."""
        if tokens not in self._gemm_bytes:
            self._gemm_bytes[tokens] = self._gemm_layers(tokens, apart=False)
        else:
            if tokens not in self._gemm_graphs:  # a cycle of references would keep a dropped model on the device
                work = partial(Forward._gemm_layers, weakref.proxy(self), tokens, apart=False)
                self._gemm_graphs[tokens] = self._runtime.capture(work)
            self._gemm_graphs[tokens]()
        return self._gemm_bytes[tokens]

    def sampler(self, logits: Array, weights: Array) -> Launch:
        threads = self._runtime.max_threads
        arguments = {
            "request": self._request,
            "logits": logits,
            "weights": weights,
            "stride": logits.shape[1],
            "tokens": self._tokens,
            "counts": self.counts,
            "reply": self.reply,
        }
        return Launch("sample.sample", ANY_FORMAT, len(logits), threads, arguments, 8 * threads, "sampling")

    def _layer(self, run: Pass, index: int, tokens: int, apart: bool, splits: int) -> None:
        """Turn a layer's operations into launches."""
        config, layer, run.prefix = self._config, self._layers[index], f"layers.{index}."
        buffers = {Buffer.QKV: self._qkv[:tokens], Buffer.ATTENDED: self._attended[:tokens]}
        streams, graded = itertools.pairwise(self._streams(run, tokens)), None
        for operation in layer_operations(config, index):
            match operation:
                case BeginBlock(stage, gain, bias):
                    run.stage, (before, after) = stage, next(streams)
                    x = self._norm(run, before, layer.vectors[gain], layer.vectors.get(bias or ""))
                    own = self._output[:tokens]
                    output = Target(own, residual=own) if config.changes_outputs else Target(after, residual=before)
                    if config.depth_scale is not None:
                        graded = (GradedGemmBlock if run.gemm else GradedBlock)(run, before, x, config.depth_scale)
                case Project(name, source, target):
                    run.stage, matrix = name, layer.matrices[name]
                    into = output if target is Buffer.OUTPUT else Target(buffers[target])
                    into = into._replace(bias=layer.vectors.get(operation.bias))
                    values, site = buffers.get(source), Site(operation.site, layer.vectors.get(operation.thresholds))
                    if graded:
                        graded.linear(name, values, matrix.graded, into, site)
                    else:
                        run.linear(x if values is None else Input(values, None, matrix.inputs), matrix, into, site)
                case Attend():
                    run.stage, together = "attention", apart or tokens == 1
                    self._attention(run, index, tokens, splits, write=True, attend=together)
                    if not together:  # tokens of one sequence read each other's keys
                        self._attention(run, index, tokens, splits, write=False, attend=True)
                case FeedForward():
                    into = output._replace(bias=layer.ffn.down_bias)
                    if graded:
                        graded.feed_forward(layer.ffn, into)
                    else:
                        (prefill if run.gemm else feedforward).feed_forward(run, layer.ffn, x, into)
                case AddOutput(_, gain, scale):
                    self._add_output(run, tokens, layer.vectors.get(gain or ""), scale)
                case _:
                    assert_never(operation)

    def _streams(self, run: Pass, tokens: int) -> tuple[Array, ...]:
        """Where the residual stream is before a layer, between its blocks and after it."""
        residual = self._residual[:tokens]
        return residual, residual if run.gemm or self._halfway is None else self._halfway[:tokens], residual

    def _logits(self, run: Pass, tokens: slice, logits: Array) -> None:
        run.prefix, run.stage = "", "head"
        self._head(run, self._norm(run, self._residual[tokens], self._final_norm, self._final_norm_bias), logits)

    def _norm(self, run: Pass, x: Array, gain: Array, bias: Array) -> Input:
        """The next kernel applies an RMSNorm itself, but a LayerNorm is a launch."""
        size, eps = self._config.d_model, float(self._config.norm_eps)
        if not self._config.layer_norm:
            return Input(x, gain, size, eps)
        out = run.activations("layer norm", len(x), size)
        arguments = {"x": x, "gain": gain, "bias": bias, "size": size, "eps": eps, "stride": x.shape[1], "out": out}
        run.launch("norms.layer_norm", len(x), arguments)
        return Input(out, None, size)

    def _add_output(self, run: Pass, tokens: int, gain: Array, scale: float) -> None:
        arguments = {
            "y": self._output,
            "gain": gain,
            "size": self._config.d_model,
            "eps": float(self._config.norm_eps),
            "scale": scale,
            "stride": self._output.shape[1],
            "residual": self._residual,
        }
        run.launch("norms.add_output", tokens, arguments)

    def _begin(self, run: Pass, tokens: int) -> None:
        """Copy the request, embed the tokens, and clear the tallies and all else that an earlier pass has left."""
        config, run.stage = self._config, "embedding"
        arguments = {
            "host_request": self._host_request,
            "request": self._request,
            "tokens": self._tokens,
            "counts": self.counts,
            "embedding": self._embedding.fields,
            "scale": float(config.embedding_scale),
            "by_position": self._positions,
            "residual": self._residual,
            "output": self._output if config.changes_outputs else None,
            "rates": self._rates,
            "gains": self._gains,
            "rotations": self._rotations,
            "kinds": len(self._rotations),
            "chunk": self._chunk,
            "head_dim": config.head_dim,
        }
        run.launch("begin.begin", tokens, arguments, self._embedding.layout)

    def _attention(self, run: Pass, layer: int, tokens: int, splits: int, *, write: bool, attend: bool) -> None:
        config, launched = self._config, splits if attend else 1
        threads = min(128, run.tiling.threads) if run.gemm else run.tiling.threads  # small blocks hide others' waits
        arguments = {
            "asked": self._tokens,
            "tokens": tokens,
            "qkv": self._qkv,
            "qkv_stride": self._qkv.shape[1],
            "rotations": self._rotations[self._rope_kinds[layer]],
            "out": self._attended,
            "out_stride": self._attended.shape[1],
            "partials": self._split_parts,
            "arrived": self._arrived,
            "n_heads": config.n_heads,
            "n_kv_heads": config.n_kv_heads,
            "head_dim": config.head_dim,
            "layer_offset": PAGE * self.cache_bytes // config.n_layers * layer,
            "window": config.window(layer),
            "query_gain": self._layers[layer].vectors.get("query_norm"),
            "key_gain": self._layers[layer].vectors.get("key_norm"),
            "eps": float(config.norm_eps),
            "query_scale": config.query_scale,
            **config.growth_fields,
            "cap": float(config.attention_cap or 0),
            "splits": self._splits if attend and not run.gemm else 1,
            "launched": launched,
            "write": write,
            "attend": attend,
        }
        blocks = config.n_heads * launched * tokens
        shared = 4 * (7 * self._width + threads // 32 * (self._width + 4) + 1)  # for `Heads` of attention.cu
        defines = (("CACHE_BITS", self._cache_bits), ("WIDTH", self._width), ("THREADS", threads))
        launch = Launch("attention.attention", ANY_FORMAT, blocks, threads, arguments, shared, defines=defines)
        run.add(launch._replace(beside_ring=shared, sent=(self._attended[:tokens], self._split_parts[:tokens])))
