"""Several tokens of one sequence at once, with cuBLAS for the products. It reads dead units' weights too."""

from collections.abc import Iterator

import numpy as np

from castref_engine.config import LOPA_EPS
from castref_gpu.feedforward import routing
from castref_gpu.launch import THREADS, Launch
from castref_gpu.records import Array, Fields
from castref_gpu.runtime import Runtime
from castref_gpu.sites import Prepared, Sites
from castref_gpu.weights import DeviceFeedForward, DeviceMatrix, Input, buffer

_WIDENED_VALUES = 1 << 25  # of a quantised matrix at a time


def _operand(matrix: DeviceMatrix) -> type:
    """The type in which cuBLAS takes this matrix and its input."""
    return np.float32 if matrix.bits == 32 else np.uint16


class Prefill:
    def __init__(self, runtime: Runtime, sites: Sites, chunk: int) -> None:
        self._runtime, self._chunk, self._sites = runtime, chunk, sites
        self._threads = min(THREADS, runtime.max_threads)
        self._buffers: dict[tuple[str, int, type], Array] = {}

    def scratch(self, name: str, tokens: int, columns: int, dtype: type = np.float32) -> Array:
        if (name, columns, dtype) not in self._buffers:
            self._buffers[name, columns, dtype] = buffer(self._runtime, self._chunk, columns, dtype)
        return self._buffers[name, columns, dtype][:tokens]

    def run(self, prepared: Prepared) -> Input:
        """Run the launches of a norm or a site, and return the input that they leave."""
        for launch in prepared.launches:
            self._runtime.launch(launch)
        return prepared.x

    def prepare(self, x: Input, matrix: DeviceMatrix, exact: Array | None = None) -> Array:
        """The input after its norm, in the type that the product with ``matrix`` takes."""
        assert x.values is not None
        out = self.scratch("prepared", len(x.values), x.size, _operand(matrix))
        arguments = {
            "x": x.values,
            "gain": x.gain,
            "size": x.size,
            "eps": x.eps,
            "stride": out.shape[1],
            "out": out,
            "exact": exact,
        }
        self._launch("prepare", len(out), arguments, matrix.bits)
        return out

    def project(self, x: Array, matrix: DeviceMatrix, out: Array, bias: Array = None, add: bool = False) -> Array:
        for rows, weights in self._widened(matrix):
            self._runtime.matmul(x[:, : matrix.size], weights.T, out[:, rows], add)
        if bias is not None:
            out += bias[: out.shape[1]]
        return out

    def feed_forward(self, layer: DeviceFeedForward, x: Input, add_to: Array) -> None:
        tokens, d_model, d_ff = len(add_to), layer.down.size, layer.down.rows
        exact = self.scratch("exact", tokens, d_model) if layer.gate_v or layer.router else None
        normed, counts = self.prepare(x, layer.down, exact), self._sites.counts
        expert_weights = self._route(layer, exact, counts)
        u = self.project(normed, layer.up, self.scratch("u", tokens, d_ff), layer.up_bias) if layer.up else None
        first = layer.gate_v or layer.gate
        if layer.input_threshold is not None:
            x = self.run(self._sites.thin_gate_input(x, layer, expert_weights))
            normed, exact = self.prepare(x, first), x.values
        elif _operand(first) is not _operand(layer.down):
            normed = self.prepare(x, first)
        if layer.gate_v is not None:
            latent = self.project(normed, layer.gate_v, self.scratch("latent", tokens, layer.gate.size))
            normed = self.prepare(Input(latent, layer.gate_gain, layer.gate.size, LOPA_EPS), layer.gate)
        g = self.project(normed, layer.gate, self.scratch("g", tokens, d_ff), layer.gate_bias)
        hidden = self.scratch("hidden", tokens, d_ff, _operand(layer.down))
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
            "activation_threshold": layer.activation_threshold,
            "product_threshold": layer.product_threshold,
            "sink": self._sites.sink,
        }
        self._launch("gate_product", tokens, arguments, layer.down.bits)
        for rows, weights in self._widened(layer.down):
            self._runtime.matmul(hidden[:, rows], weights, add_to[:, :d_model], True)
        if layer.down_bias is not None:
            add_to += layer.down_bias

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
            yield slice(0, matrix.rows), matrix.data.view(_operand(matrix))[:, : matrix.size]
            return
        step = max(8, _WIDENED_VALUES // matrix.columns // 8 * 8)
        for start in range(0, matrix.rows, step):
            part = matrix._replace(data=matrix.data[start : start + step])
            out = self._runtime.xp.empty((part.rows, part.columns), _operand(matrix))
            self._launch("widen", 4 * self._runtime.multiprocessors, {"weights": part.fields, "out": out}, matrix.bits)
            yield slice(start, start + part.rows), out[:, : matrix.size]

    def _launch(self, name: str, blocks: int, arguments: Fields, bits: int) -> None:
        self._runtime.launch(Launch(f"prefill.{name}", bits, blocks, self._threads, arguments))
