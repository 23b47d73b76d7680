"""The launches of one token's projections and feed-forward layers."""

import numpy as np

from castref_engine.config import LOPA_EPS
from castref_engine.feedforward import FeedForwardWeights
from castref_gpu.launch import Array, Launch
from castref_gpu.runtime import Runtime, cuda_runtime
from castref_gpu.weights import DeviceFeedForward, DeviceMatrix, Input, buffer

THREADS = 512
_SEGMENT_BYTES = 1024  # of a row, as in matvec.cuh
TUNE = dict(per_sm=1, threads=512, pad=0, gate=0.1, up=0.3, down=0.3, rolling=0, old=0, project=0.15, dthreads=512)


def _blocks(runtime: Runtime, rows: int, per_sm: int, threads: int) -> tuple[int, int, int]:
    """Blocks, their threads, and the most rows in one. Blocks come in whole waves, so all end together."""
    threads = min(threads, runtime.max_threads)
    wave = runtime.multiprocessors * per_sm
    blocks = wave * -(-rows // (wave * threads))
    return blocks, threads, -(-rows // blocks)


def _segments(matrix: DeviceMatrix) -> int:
    return -(-matrix.columns * matrix.bits // (8 * _SEGMENT_BYTES))


def _staged_floats(matrix: DeviceMatrix) -> int:
    return _segments(matrix) * 8 * _SEGMENT_BYTES // matrix.bits + 32


def _ahead(runtime: Runtime, blocks: int, share: float) -> int:
    return int(runtime.l2_bytes * share / blocks) // 16 * 16


def projection(runtime: Runtime, stage: str, x: Input, matrix: DeviceMatrix, out: Array, add: bool = False) -> Launch:
    blocks, threads, rows = _blocks(runtime, matrix.rows, 1, THREADS)
    arguments = (x, matrix.fields, out, add, rows, _ahead(runtime, blocks, TUNE["project"]), TUNE["rolling"])
    shared = 4 * (_staged_floats(matrix) + rows * _segments(matrix))
    return Launch("project.project", matrix.bits, blocks, threads, arguments, shared, stage)


class FeedForwardLauncher:
    """Holds the scratch that layers of one shape share."""

    def __init__(self, runtime: Runtime, like: DeviceFeedForward) -> None:
        self._runtime = runtime
        self._blocks, self._threads, self._rows = _blocks(runtime, like.up.rows, TUNE["per_sm"], TUNE["threads"])
        self._hidden, self._live = (buffer(runtime, 1, like.up.rows, dtype) for dtype in (np.float32, np.uint8))
        self._partials, self._latent = buffer(runtime, self._blocks, like.up.size), buffer(runtime, 1, like.gate.size)
        self.counts = runtime.xp.zeros(3, np.uint64)  # zeros of the gates, rows of up read, rows of down read

    def launches(self, layer: DeviceFeedForward, x: Input, add_to: Array, dense: bool) -> list[Launch]:
        runtime, gate, up, skip = self._runtime, layer.gate, layer.up, layer.can_skip and not dense
        first, latent = [], Input(None, None, 0)
        if layer.gate_v is not None:
            first = [projection(runtime, "ffn", x, layer.gate_v, self._latent)]
            latent = Input(self._latent, layer.gate_gain, gate.size, LOPA_EPS)
        floats = _staged_floats(up) + len(first) * _staged_floats(gate) + 2 * self._threads
        floats += self._rows * max(_segments(gate), _segments(up))
        weights = (gate.fields, up.fields, layer.down.fields, layer.threshold)
        ahead = tuple(_ahead(runtime, self._blocks, TUNE[key] * (skip or key == "gate")) for key in ("gate", "up", "down"))
        options = (layer.activations, skip, self._rows, ahead, TUNE["rolling"], self._partials if TUNE["old"] else None)
        arguments = (x, latent, weights, self._hidden, self._live, self.counts, options)
        blocks, threads = max(up.columns // 32, runtime.multiprocessors), min(TUNE["dthreads"], runtime.max_threads)
        down = (layer.down.fields, self._hidden, self._live, add_to, up.size, skip)
        last = Launch("ffn.down", up.bits, blocks, threads, down, 2 * min(up.rows, 32 * threads), "ffn")
        if TUNE["old"]:
            last = Launch("ffn.add_partials", up.bits, blocks, threads, (self._partials, self._blocks, up.columns, add_to, up.size))
        return [
            *first,
            Launch("ffn.gate_and_up", up.bits, self._blocks, self._threads, arguments, max(4 * floats, TUNE["pad"]), "ffn"),
            last,
        ]


class CudaFeedForward:
    """The twin of `castref_engine.steps.CpuFeedForward`. It takes tokens one at a time."""

    def __init__(self, layers: list[FeedForwardWeights], runtime: Runtime | None = None) -> None:
        self._runtime = runtime = runtime or cuda_runtime()
        if len({tuple(matrix.shape for matrix in layer.matrices) for layer in layers}) > 1:
            raise ValueError("the layers must have one shape")
        self.description, self.seconds = f"cuda ({runtime.name})", 0.0
        with runtime.in_use():
            self.layers = [DeviceFeedForward.upload(runtime, layer) for layer in layers]
        self._build()

    def _build(self) -> None:
        runtime = self._runtime
        self._size, self._launcher = self.layers[0].up.size, FeedForwardLauncher(runtime, self.layers[0])
        self._x, self._y = buffer(runtime, 2, self._size)
        x = Input(self._x, None, self._size)
        self._graphs = {
            dense: runtime.record(
                [each for layer in self.layers for each in self._launcher.launches(layer, x, self._y, dense)]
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
        counts = self._runtime.download(self._launcher.counts)
        self._launcher.counts[:] = 0
        return tuple(counts.tolist())
