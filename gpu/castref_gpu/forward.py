"""A model on the device: its weights and buffers, and the launches of its forward pass."""

import itertools
import weakref
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any, NamedTuple, assert_never

import numpy as np
from numpy.typing import ArrayLike

from castref_engine.checkpoint.base import Checkpoint
from castref_engine.memory import ceil_div, round_up
from castref_engine.operations import (
    AddOutput,
    Attend,
    BeginBlock,
    Buffer,
    FeedForward,
    GateEmbedding,
    GateHeads,
    Project,
    Recur,
    Sum,
    buffer_size,
    layer_operations,
)
from castref_engine.sampling import Sampling
from castref_gpu import feedforward, persistent, prefill, tiling
from castref_gpu.graded import GradedBlock
from castref_gpu.graded_gemm import GradedGemmBlock
from castref_gpu.head import Head
from castref_gpu.launch import ANY_FORMAT, COUNTS, THREADS, Launch, common_record
from castref_gpu.layer_embeddings import LayerEmbeddings
from castref_gpu.mixers import Batch, Mixers
from castref_gpu.products import Pass, Site, Target, Workspace
from castref_gpu.records import Array
from castref_gpu.runtime import Runtime
from castref_gpu.weights import DeviceLayer, DeviceMatrix, Input, buffer, upload_vector

_MOST_REPLAYED = 160  # tokens. Up to there a graded GEMM pass takes longer to launch than to run.
_EMBEDDING_WAVE = 32  # blocks for the small products around a layer's embedding, so that the next launches fit beside


class Places(NamedTuple):
    """Where a pass's tokens go. Each field has one entry for each token, or one for all."""

    position: ArrayLike
    pages: ArrayLike  # the address of the sequence's page table
    state: ArrayLike  # and that of its recurrent state, or 0
    long_rope: ArrayLike


class Forward:
    def __init__(self, runtime: Runtime, checkpoint: Checkpoint, chunk: int, trace: bool) -> None:
        """Upload the model, and allocate buffers for passes of up to ``chunk`` tokens."""
        self._runtime, self._config, self._chunk = runtime, checkpoint.config, max(chunk, *tiling.WIDTHS)
        self._upload(checkpoint)
        self._allocate(trace)
        self.mixers = Mixers(runtime, checkpoint, self._tokens)
        self._gemm_bytes: dict[int, int] = {}  # these two by a pass's tokens; see `_replay_gemm_layers`
        self._gemm_graphs: dict[int, Callable[[], Any]] = {}
        self.width = tiling.widest_batch(
            runtime,
            lambda tokens: [
                self._first_launches(tokens),
                *self._layer_launches(Batch(tokens, True), False),
                self._head_launches(tokens),
            ],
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
        self._layer_embeddings = LayerEmbeddings(runtime, checkpoint) if config.layer_embedding_dim else None
        self._fixed_layer_bytes = sum(part.fixed_bytes for part in (*self._layers, self._layer_embeddings) if part)
        self.fixed_bytes = self._fixed_layer_bytes + self._head.fixed_bytes

    def _allocate(self, trace: bool) -> None:
        runtime, config, xp = self._runtime, self._config, self._runtime.xp
        request, token, most = common_record("Request"), common_record("Token"), max(tiling.WIDTHS)
        self._host_request = runtime.pinned(request.words + token.words * self._chunk)
        self._host_tokens = self._host_request[request.words :].view(token.dtype)  # (chunk,)
        self.reply = runtime.pinned(self._chunk * (COUNTS + 1)).reshape(self._chunk, -1)  # see sample.cu
        self._request, self._tokens = xp.zeros(request.words, np.int64), xp.zeros((self._chunk, token.words), np.int64)
        self._residual = buffer(runtime, self._chunk, config.d_model)
        # What a block adds its output to. If that is not the residual stream, it is zero between blocks.
        self._output = buffer(runtime, self._chunk, config.d_model) if config.changes_outputs else self._residual
        # The persistent kernel cannot add in place, so a decode step that may use it keeps the stream here in between.
        in_place = config.changes_outputs or config.layer_norm
        self._halfway = None if in_place else buffer(runtime, most, config.d_model)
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
        asked["position"], asked["pages"], asked["state"], asked["long_rope"] = places

    def wait(self) -> None:
        """Until the pass has ended."""
        self._runtime.synchronise()
        self._unfinished = False

    def traced(self, tokens: int, outputs: slice) -> dict[str, np.ndarray]:
        """The last pass's values at each site. The head's are those rows of it that gave the logits asked for."""
        found = {
            site: self._runtime.download(values)[outputs if site.startswith("head") else slice(tokens), :size]
            for site, (values, size) in (self._workspace.traces or {}).items()
        }
        for index in range(len(self._layers)):  # a GEMM pass sparsifies the input even of a token that takes no expert
            if {experts := f"layers.{index}.experts", gate := f"layers.{index}.gate_input"} <= found.keys():
                found[gate] *= found[experts].any(axis=1, keepdims=True)
        return found

    def step_launches(self, batch: Batch, *, dense: bool) -> list[Launch]:
        """A decode step of up to `width` tokens."""
        tokens = batch.tokens
        first, *rest = persistent.launches_of(self._runtime, self._layer_launches(batch, dense), tokens)
        if not rest[0].cooperative:
            first = first._replace(overlaps=False)  # some kernels read what `_begin` wrote before they wait
        sampler = self.sampler(self.logits[:tokens], self._weights)
        return [*self._first_launches(tokens), first, *rest, *self._head_launches(tokens), sampler]

    def _first_launches(self, tokens: int) -> list[Launch]:
        self._begin(run := Pass(self._workspace), tokens)
        return run.launches

    def _layer_launches(self, batch: Batch, dense: bool) -> list[list[Launch]]:
        runs = [Pass(self._workspace, dense=dense) for _ in self._layers]
        for index, run in enumerate(runs):
            self._layer(run, index, batch)
        return [run.launches for run in runs]

    def _head_launches(self, tokens: int) -> list[Launch]:
        self._logits(run := Pass(self._workspace), slice(tokens), self.logits[:tokens])
        return run.launches

    def run_gemms(self, tokens: int, outputs: int, *, apart: bool = False) -> tuple[Array, int]:
        """Run the tokens given to `ask` through cuBLAS. ``apart`` is as in `Batch`.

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
            self._layer(run, index, Batch(tokens, apart))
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

    def _layer(self, run: Pass, index: int, batch: Batch) -> None:
        """Turn a layer's operations into launches."""
        config, own, layer, tokens = self._config, self._config.layers[index], self._layers[index], batch.tokens
        streams, graded, run.prefix = itertools.pairwise(self._streams(run, tokens)), None, f"layers.{index}."

        def rows(name: Buffer | Sum) -> Array:
            if name in (Buffer.OUTPUT, Sum.RESIDUAL):
                return (self._output if name is Buffer.OUTPUT else self._residual)[:tokens]
            return run.activations(name.name, tokens, buffer_size(own, name))

        for operation in layer_operations(config, index):
            match operation:
                case BeginBlock(stage, gain, bias):
                    run.stage, (before, after) = stage, next(streams)
                    x = self._norm(run, before, layer.vectors.get(gain or ""), layer.vectors.get(bias or ""))
                    added = rows(Buffer.OUTPUT)
                    output = Target(added, residual=added) if config.changes_outputs else Target(after, residual=before)
                    if config.depth_scale is not None:
                        graded = (GradedGemmBlock if run.gemm else GradedBlock)(run, before, x, config.depth_scale)
                case Project(stage, name, source, target):
                    run.stage, matrix = stage, layer.matrices[name]
                    into = output if target is Buffer.OUTPUT else Target(rows(target))
                    into = into._replace(bias=layer.vectors.get(operation.bias))
                    values = None if source is Buffer.NORMED else rows(source)
                    site = Site(operation.site, layer.vectors.get(operation.thresholds))
                    if graded and matrix.graded:
                        graded.linear(name, values, matrix.graded, into, site)
                    else:
                        wave = _EMBEDDING_WAVE if Buffer.EMBEDDING_GATES in (source, target) else None
                        run.linear(
                            x if values is None else Input(values, None, matrix.inputs), matrix, into, site, wave
                        )
                case Attend(kv_layer):
                    run.stage = "attention"
                    self.mixers.attend(
                        run, batch, index, kv_layer, layer.vectors, rows(Buffer.QKV), rows(Buffer.ATTENDED)
                    )
                case GateHeads():
                    _gate(run, "gate_heads", rows(Buffer.ATTENDED), rows(Buffer.QKV), own.qkv_rows[3])
                case Recur():
                    buffers = map(rows, (Buffer.QKV, Buffer.DELTA_GATES, Buffer.ATTENDED))
                    self.mixers.recur(run, batch, operation, layer.vectors, *buffers)
                case FeedForward():
                    into = output._replace(bias=layer.ffn.down_bias)
                    if graded:
                        graded.feed_forward(layer.ffn, into)
                    else:
                        (prefill if run.gemm else feedforward).feed_forward(run, layer.ffn, x, into)
                case GateEmbedding(start):
                    self._gate_embedding(run, rows(Buffer.EMBEDDING_GATES), start)
                case AddOutput(source=part, target=total):
                    self._add_output(run, operation, layer, rows(part), rows(total))
                case _:
                    assert_never(operation)

    def _streams(self, run: Pass, tokens: int) -> Iterable[Array]:
        """Where the residual stream is before a layer, between its blocks and after it."""
        residual = self._residual[:tokens]
        if run.gemm or self._halfway is None:
            return itertools.repeat(residual)
        return residual, self._halfway[:tokens], residual

    def _logits(self, run: Pass, tokens: slice, logits: Array) -> None:
        run.prefix, run.stage = "", "head"
        self._head(run, self._norm(run, self._residual[tokens], self._final_norm, self._final_norm_bias), logits)

    def _norm(self, run: Pass, x: Array, gain: Array, bias: Array) -> Input:
        """The next kernel applies an RMSNorm itself, but a LayerNorm is a launch."""
        size, eps = self._config.d_model, float(self._config.norm_eps)
        if bias is None:
            return Input(x, gain, size, eps)
        out = run.activations("layer norm", len(x), size)
        arguments = {"x": x, "gain": gain, "bias": bias, "size": size, "eps": eps, "stride": x.shape[1], "out": out}
        run.launch("norms.layer_norm", len(x), arguments)
        return Input(out, None, size)

    def _gate_embedding(self, run: Pass, gates: Array, start: int) -> None:
        assert self._layer_embeddings is not None
        embeddings = self._layer_embeddings.values(run, len(gates))
        columns = slice(start, start + (self._config.layer_embedding_dim or 0))
        if run.gemm:
            _gate(run, "gate_embedding", gates, embeddings, columns)
        else:
            run.gate_results(embeddings[:, columns], embeddings.shape[1])

    def _add_output(self, run: Pass, operation: AddOutput, layer: DeviceLayer, y: Array, total: Array) -> None:
        arguments = {
            "y": y,
            "gain": layer.vectors.get(operation.gain or ""),
            "size": self._config.d_model,
            "eps": float(self._config.norm_eps),
            "scale": operation.scale,
            "stride": y.shape[1],
            "total": total,
            "adds": operation.adds,
            "factor": layer.vectors.get(operation.then or ""),
        }
        threads = min(round_up(y.shape[1] // 4, 32), self._runtime.max_threads)
        run.add(Launch("norms.add_output", ANY_FORMAT, len(y), threads, arguments))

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
            "ropes": self.mixers.ropes,
        }
        run.launch("begin.begin", tokens, arguments, self._embedding.layout)
        if self._layer_embeddings:
            self._layer_embeddings.compute(run, self._tokens, self._residual[:tokens])


def _gate(run: Pass, kernel: str, values: Array, others: Array, columns: slice) -> None:
    """A kernel of gates.cu, with those columns of ``others``."""
    size, threads = columns.stop - columns.start, min(THREADS, run.runtime.max_threads)
    arguments = {
        "values": values,
        "stride": values.shape[1],
        "others": others[:, columns],
        "other_stride": others.shape[1],
        "tokens": len(values),
        "size": size,
    }
    run.launch(f"gates.{kernel}", ceil_div(len(values) * size, threads), arguments)
