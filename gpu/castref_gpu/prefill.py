"""Several tokens of one sequence at once, with cuBLAS for the products. It reads dead units' weights too."""

from collections.abc import Iterator

import numpy as np

from castref_engine.config import LOPA_EPS, ModelConfig
from castref_gpu.feedforward import THREADS, routing
from castref_gpu.launch import Launch
from castref_gpu.records import Array, Fields
from castref_gpu.runtime import Runtime
from castref_gpu.weights import DeviceFeedForward, DeviceMatrix, Input, buffer

_WIDENED_VALUES = 1 << 25  # of a quantised matrix at a time


class Prefill:
    def __init__(self, runtime: Runtime, config: ModelConfig, bits: int, chunk: int) -> None:
        self._runtime, self._config, self._chunk, self._bits = runtime, config, chunk, bits
        self._threads = min(THREADS, runtime.max_threads)
        self._operand = np.float32 if bits == 32 else np.uint16
        self._buffers: dict[tuple[str, int], Array] = {}

    def scratch(self, name: str, tokens: int, columns: int, dtype: type = np.float32) -> Array:
        if (name, columns) not in self._buffers:
            self._buffers[name, columns] = buffer(self._runtime, self._chunk, columns, dtype)
        return self._buffers[name, columns][:tokens]

    def prepare(self, x: Input, exact: Array | None = None) -> Array:
        """The input after its norm, in the products' type."""
        assert x.values is not None
        out = self.scratch("prepared", len(x.values), x.size, self._operand)
        arguments = {
            "x": x.values,
            "gain": x.gain,
            "size": x.size,
            "eps": x.eps,
            "stride": out.shape[1],
            "out": out,
            "exact": exact,
        }
        self._launch("prepare", len(out), arguments)
        return out

    def project(self, x: Array, matrix: DeviceMatrix, out: Array, bias: Array = None, add: bool = False) -> Array:
        for rows, weights in self._widened(matrix):
            self._runtime.matmul(x[:, : matrix.size], weights.T, out[:, rows], add)
        if bias is not None:
            out += bias
        return out

    def feed_forward(self, layer: DeviceFeedForward, x: Input, add_to: Array, counts: Array) -> None:
        tokens, d_model, d_ff = len(add_to), self._config.d_model, self._config.d_ff
        exact = self.scratch("exact", tokens, d_model) if layer.gate_v or layer.router else None
        normed = self.prepare(x, exact)
        expert_weights = self._route(layer, exact, counts)
        u = self.project(normed, layer.up, self.scratch("u", tokens, d_ff))
        if layer.gate_v is not None:
            latent = self.project(normed, layer.gate_v, self.scratch("latent", tokens, layer.gate.size))
            normed = self.prepare(Input(latent, layer.gate_gain, layer.gate.size, LOPA_EPS))
        g = self.project(normed, layer.gate, self.scratch("g", tokens, d_ff))
        hidden = self.scratch("hidden", tokens, d_ff, self._operand)
        arguments = {
            "g": g,
            "u": u,
            "hidden": hidden,
            "d_ff": d_ff,
            "stride": g.shape[1],
            "x": exact if layer.gate_v else None,
            "d_model": d_model,
            "x_stride": add_to.shape[1],
            "threshold": layer.threshold,
            "counts": counts,
            "activation": layer.activation,
            "up_activation": layer.up_activation,
            "expert_weights": expert_weights,
            "experts_stride": 0 if expert_weights is None else expert_weights.shape[1],
            "expert_units": layer.expert_units,
        }
        self._launch("gate_product", tokens, arguments)
        for rows, weights in self._widened(layer.down):
            self._runtime.matmul(hidden[:, rows], weights, add_to[:, :d_model], True)

    def _route(self, layer: DeviceFeedForward, x: Array, counts: Array) -> Array | None:
        """Each token's weight for each expert, or None without experts. A chunk takes most, so all are multiplied."""
        if not (layer.router and layer.experts):
            return None
        scores = self.project(x, layer.router, self.scratch("scores", len(x), layer.router.rows))
        self._runtime.launch(routing(self._runtime, layer.experts, layer.expert_units, scores, None, counts))
        return scores

    def _widened(self, matrix: DeviceMatrix) -> Iterator[tuple[slice, Array]]:
        """Yields runs of the matrix's rows in the products' type. Each is valid until the next is asked for."""
        if matrix.bits >= 16:
            yield (
                slice(0, matrix.rows),
                matrix.data.view(np.float32 if matrix.bits == 32 else np.uint16)[:, : matrix.size],
            )
            return
        step = max(8, _WIDENED_VALUES // matrix.columns // 8 * 8)
        for start in range(0, matrix.rows, step):
            part = matrix._replace(data=matrix.data[start : start + step])
            out = self._runtime.xp.empty((part.rows, part.columns), self._operand)
            self._launch("widen", 4 * self._runtime.multiprocessors, {"weights": part.fields, "out": out}, matrix.bits)
            yield slice(start, start + part.rows), out[:, : matrix.size]

    def _launch(self, name: str, blocks: int, arguments: Fields, bits: int = 0) -> None:
        self._runtime.launch(Launch(f"prefill.{name}", bits or self._bits, blocks, self._threads, arguments))
