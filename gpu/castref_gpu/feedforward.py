"""The launches of one token's projections and feed-forward layers."""

from typing import NamedTuple

import numpy as np

from castref_engine.config import LOPA_EPS, Experts
from castref_engine.feedforward import FeedForwardWeights
from castref_engine.memory import round_up
from castref_gpu.launch import THREADS, Launch
from castref_gpu.records import Array
from castref_gpu.runtime import Runtime, cuda_runtime
from castref_gpu.sites import Sites
from castref_gpu.weights import DeviceFeedForward, DeviceMatrix, Input, buffer

_SEGMENT_BYTES = 1024  # of a row, as in matvec.cuh
# What a block copies to shared memory before its input exists. More would crowd out the L1 cache.
_EARLY_GATE_BYTES, _EARLY_PROJECTION_BYTES = 60_000, 33_000
_EARLY_ATTENTION_OUT_BYTES = 99_000  # memory is idle while attention runs


class Counts(NamedTuple):
    """What a run tallies, as `Count` of common.cuh."""

    dead: int
    up_rows: int
    down_rows: int
    routed: int
    spared: int
    head_rows: int


COUNTS = len(Counts._fields)


def _blocks(runtime: Runtime, rows: int) -> tuple[int, int]:
    """The number of blocks for ``rows``, and the most rows in one. Whole waves of blocks end together."""
    wave = runtime.multiprocessors
    blocks = wave * -(-rows // (wave * min(THREADS, runtime.max_threads)))
    return blocks, -(-rows // blocks)


def _segments(matrix: DeviceMatrix) -> int:
    return -(-matrix.columns * matrix.bits // (8 * _SEGMENT_BYTES))


def _staged_floats(matrix: DeviceMatrix) -> int:
    return _segments(matrix) * 8 * _SEGMENT_BYTES // matrix.bits + 32


def _early_rows(runtime: Runtime, matrix: DeviceMatrix, rows: int, wanted: int, floats: int) -> tuple[int, int]:
    """The rows that a block copies ahead, and its shared memory with them. Only overlapping launches gain."""
    stride = matrix.data.shape[1]
    early = min(rows, max(0, min(wanted, runtime.max_shared - 4 * floats)) // stride) * runtime.overlap
    return early, 4 * floats + early * stride


def projection(
    runtime: Runtime, stage: str, x: Input, matrix: DeviceMatrix, out: Array, bias: Array = None, add: bool = False
) -> Launch:
    blocks, rows = _blocks(runtime, matrix.rows)
    wanted = _EARLY_ATTENTION_OUT_BYTES if stage == "attention_out" else _EARLY_PROJECTION_BYTES
    early, shared = _early_rows(runtime, matrix, rows, wanted, _staged_floats(matrix) + rows * _segments(matrix))
    warps = max(8, -(-rows // 4) * _segments(matrix))  # one for each tile; fewer leave room for the next launch
    threads = min(32 * warps, THREADS, runtime.max_threads)
    arguments = {
        "x": x.fields,
        "weights": matrix.fields,
        "bias": bias,
        "out": out,
        "add": add,
        "block_rows": rows,
        "early_rows": early,
    }
    return Launch("project.project", matrix.bits, blocks, threads, arguments, shared, stage)


def add_partials(runtime: Runtime, partials: Array, out: Array, size: int) -> Launch:
    """Adds the sum of the rows of ``partials`` to the first ``size`` of ``out``."""
    count, columns = partials.shape
    blocks = max(columns // 32, runtime.multiprocessors)
    arguments = {"partials": partials, "count": count, "columns": columns, "out": out, "size": size}
    return Launch("ffn.add_partials", 16, blocks, min(256, runtime.max_threads), arguments, 0, "ffn")


def routing(runtime: Runtime, experts: Experts, units: int, scores: Array, chosen: Array, counts: Array) -> Launch:
    threads = min(round_up(experts.count, 32), 256, runtime.max_threads)
    arguments = {
        "scores": scores,
        "stride": scores.shape[1],
        "count": experts.count,
        "active": experts.active,
        "normalise": experts.normalise,
        "softmax": experts.scores == "softmax",
        "units": units,
        "chosen": chosen,
        "counts": counts,
    }
    shared = 8 * (experts.count + 4)  # see route.cu
    return Launch("route.route", 32, len(scores), threads, arguments, shared, "ffn")


class FeedForwardLauncher:
    """Builds the launches of feed-forward layers of one shape, and holds the scratch that they share."""

    def __init__(self, runtime: Runtime, like: DeviceFeedForward, sites: Sites) -> None:
        self._runtime, self._sites = runtime, sites
        self._blocks, self._rows = _blocks(runtime, like.down.rows)
        self._expert_blocks, active = 0, like.experts.active if like.experts else 1
        if like.experts:  # each of a token's experts gets an equal part of the waves
            least = -(-like.expert_units // min(THREADS, runtime.max_threads))
            self._expert_blocks = max(least, _blocks(runtime, active * like.expert_units)[0] // active)
            self._blocks, self._rows = active * self._expert_blocks, -(-like.expert_units // self._expert_blocks)
        self._partials, self._chosen = buffer(runtime, self._blocks, like.down.size), runtime.xp.zeros(active, np.int32)
        self._latent = buffer(runtime, 1, like.router.rows if like.router else like.gate.size)  # or the router's scores

    def launches(self, layer: DeviceFeedForward, x: Input, add_to: Array, dense: bool) -> list[Launch]:
        runtime, gate, down, threads = self._runtime, layer.gate, layer.down, min(THREADS, self._runtime.max_threads)
        first, counts = [], self._sites.counts
        if layer.router and layer.experts:
            route = routing(runtime, layer.experts, layer.expert_units, self._latent, self._chosen, counts)
            first += [projection(runtime, "ffn", x, layer.router, self._latent), route]
        thinning, gate_x = self._sites.thin_gate_input(x, layer, self._latent)
        first += thinning
        latent = gate_x if thinning else Input(None, None, 0)
        if layer.gate_v is not None:
            to_latent = projection(runtime, "ffn", gate_x, layer.gate_v, self._latent)
            if gate.bits == 16:  # the other formats are faster without
                to_latent = to_latent._replace(kernel="project.project_first", carve_out=44)
            first.append(to_latent)
            latent = Input(self._latent, layer.gate_gain, gate.size, LOPA_EPS)
        floats = _staged_floats(down) + (0 if latent.values is None else _staged_floats(gate)) + 2 * threads
        floats += self._rows * max(_segments(gate), _segments(down))
        early, shared = _early_rows(runtime, gate, self._rows, _EARLY_GATE_BYTES * (not layer.experts), floats)
        if runtime.overlap:  # or a launch that starts early could put two blocks on one multiprocessor
            shared = max(shared, runtime.max_shared // 2 + 4096)
        arguments = {
            "x": x.fields,
            "latent": latent.fields,
            "gate": gate.fields,
            "up": layer.up.fields if layer.up else {**down.fields, "data": None},
            "down": down.fields,
            "threshold": layer.threshold,
            "partials": self._partials,
            "counts": counts,
            "activation": layer.activation,
            "up_activation": layer.up_activation,
            "skip": layer.can_skip and not dense,
            "block_rows": self._rows,
            "early_rows": early,
            "chosen": self._chosen,
            "expert_weights": self._latent,
            "expert_units": layer.expert_units,
            "expert_blocks": self._expert_blocks,
            "gate_bias": layer.gate_bias,
            "up_bias": layer.up_bias,
            "down_bias": layer.down_bias,
            "thinned_x": gate_x.values if thinning else None,
            "activation_threshold": layer.activation_threshold,
            "product_threshold": layer.product_threshold,
            "sink": self._sites.sink,
        }
        kernel = "ffn.mix_experts" if layer.experts else "ffn.feed_forward"
        if thinning or layer.gate_bias is not None or not layer.up:
            kernel += "_cast"
        return [
            *first,
            Launch(kernel, down.bits, self._blocks, threads, arguments, shared, "ffn"),
            add_partials(runtime, self._partials, add_to, down.size),
        ]


class CudaFeedForward:
    """The twin of `castref_engine.cpu.steps.CpuFeedForward`. It takes tokens one at a time."""

    def __init__(self, layers: list[FeedForwardWeights], runtime: Runtime | None = None) -> None:
        self._runtime = runtime = runtime or cuda_runtime()
        if len({tuple(matrix.shape for matrix in layer.matrices) for layer in layers}) > 1:
            raise ValueError("the layers must have one shape")
        self.description, self.seconds = f"cuda ({runtime.name})", 0.0
        with runtime.in_use():
            uploaded = [DeviceFeedForward.upload(runtime, layer) for layer in layers]
        self._size, self._counts = uploaded[0].down.size, runtime.xp.zeros(COUNTS, np.uint64)
        self._launcher = FeedForwardLauncher(runtime, uploaded[0], Sites(runtime, self._counts, None, 1))
        self._x, self._y = buffer(runtime, 2, self._size)
        x = Input(self._x[None], None, self._size)
        self._graphs = {
            dense: runtime.record(
                [each for layer in uploaded for each in self._launcher.launches(layer, x, self._y, dense)]
            )
            for dense in (False, True)
        }

    def __call__(self, x: np.ndarray, *, dense: bool = False) -> np.ndarray:
        rows = []
        for token in x:
            self._x[: self._size], self._y[:] = self._runtime.xp.asarray(token, np.float32), 0
            self.seconds = self._runtime.seconds(self._graphs[dense])
            rows.append(self._runtime.download(self._y)[: self._size])
        return np.stack(rows)

    def take_counts(self) -> tuple[int, ...]:
        counts = self._runtime.download(self._counts)
        self._counts[:] = 0
        return tuple(counts[:3].tolist())
