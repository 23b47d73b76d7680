"""Many tokens at once, with cuBLAS for the products. It reads dead rows too, but only the experts that are taken."""

from collections.abc import Iterator

import numpy as np

from castref_engine.checkpoint.formats import GROUP
from castref_engine.config import LOPA_EPS
from castref_engine.memory import round_up
from castref_gpu.feedforward import routing
from castref_gpu.gathering import Gathered, gather
from castref_gpu.launch import THREADS, Launch
from castref_gpu.products import Routes
from castref_gpu.records import Array, Fields
from castref_gpu.runtime import Runtime
from castref_gpu.sites import Prepared, Sites
from castref_gpu.weights import DeviceFeedForward, DeviceMatrix, Input, buffer

_WIDENED_VALUES = 1 << 25  # of a quantised matrix at a time, unless one expert has more
_NO_PAIRS = {"tokens": None, "weights": None, "stride": 0, "first_expert": 0, "run": 0}


def _operand(matrix: DeviceMatrix) -> type:
    """The type in which cuBLAS takes this matrix and its input."""
    return np.float32 if matrix.bits == 32 else np.uint16


class Prefill:
    def __init__(self, runtime: Runtime, sites: Sites, chunk: int) -> None:
        self._runtime, self._chunk, self._sites = runtime, chunk, sites
        self._threads = min(THREADS, runtime.max_threads)
        self._buffers: dict[tuple[str, int, type], Array] = {}
        self.bytes_read = 0  # of matrices, since it was last reset

    def scratch(self, name: str, tokens: int, columns: int, dtype: type = np.float32) -> Array:
        if (name, columns, dtype) not in self._buffers:
            self._buffers[name, columns, dtype] = buffer(self._runtime, self._chunk, columns, dtype)
        return self._buffers[name, columns, dtype][:tokens]

    def run(self, prepared: Prepared) -> Input:
        """Run the launches of a norm or a site, and return the input that they leave."""
        for launch in prepared.launches:
            self._runtime.launch(launch)
        return prepared.x

    def prepare(self, x: Input, matrix: DeviceMatrix, exact: Array | None = None, name: str = "prepared") -> Array:
        """The input after its norm, in the type that the product with ``matrix`` takes."""
        out = self.scratch(name, x.tokens, x.size, _operand(matrix))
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
        step = matrix.rows if matrix.bits >= 16 else max(8, _WIDENED_VALUES // matrix.columns // 8 * 8)
        for start in range(0, matrix.rows, step):
            rows = slice(start, min(start + step, matrix.rows))
            weights = self._widened(matrix, rows)[:, : matrix.size]
            if matrix.by_input:
                self._runtime.matmul(x[:, rows], weights, out[:, : matrix.size], add or start > 0)
            else:
                self._runtime.matmul(x[:, : matrix.size], weights.T, out[:, rows], add)
        if bias is not None:
            out += bias[: out.shape[1]]
        return out

    def feed_forward(self, layer: DeviceFeedForward, x: Input, add_to: Array) -> None:
        tokens, d_ff, first = x.tokens, layer.down.rows, layer.gate_v or layer.gate
        exact = self.scratch("exact", tokens, x.size) if layer.gate_v or layer.router else None
        normed = gate_x = self.prepare(x, layer.down, exact)
        routes = self._route(layer, exact)
        if layer.input_threshold is not None:
            x = self.run(self._sites.thin_gate_input(x, layer, routes and routes.weights))
            gate_x, exact = self.prepare(x, first, name="gate input"), x.values
        elif _operand(first) is not _operand(layer.down):
            gate_x = self.prepare(x, first, name="gate input")
        if routes:
            for group in self._groups(layer, routes):
                self._add_experts(layer, group, routes, gate_x, normed, add_to)
        else:
            if layer.gate_v is not None:
                latent = self.project(gate_x, layer.gate_v, self.scratch("latent", tokens, layer.gate.size))
                latent_x = Input(latent, layer.gate_gain, layer.gate.size, LOPA_EPS)
                gate_x = self.prepare(latent_x, layer.gate, name="gate input")
            g = self.project(gate_x, layer.gate, self.scratch("g", tokens, d_ff))
            u = self.project(normed, layer.up, self.scratch("u", tokens, d_ff)) if layer.up else None
            hidden = self.scratch("hidden", tokens, d_ff, _operand(layer.down))
            self._gate_product(layer, g, u, hidden, exact if layer.gate_v else None, _NO_PAIRS)
            self.project(hidden, layer.down, add_to, add=True)
        if layer.down_bias is not None:
            add_to += layer.down_bias

    def _gate_product(self, layer: DeviceFeedForward, g: Array, u: Array, out: Array, x: Array, pairs: Fields) -> None:
        arguments = {
            "g": g,
            "u": u,
            "hidden": out,
            "units": layer.expert_units,
            "stride": g.shape[-1],
            "x": x,
            "d_model": layer.down.size,
            "x_stride": layer.down.columns,
            "pairs": pairs,
            "threshold": layer.threshold,
            "gate_bias": layer.gate_bias,
            "up_bias": layer.up_bias,
            "counts": self._sites.counts,
            "activation": layer.activation,
            "up_activation": layer.up_activation,
            "activation_threshold": layer.activation_threshold,
            "product_threshold": layer.product_threshold,
            "sink": self._sites.sink,
        }
        self._launch("gate_product", g.size // g.shape[-1], arguments, layer.down.bits)

    def _route(self, layer: DeviceFeedForward, x: Array) -> Routes | None:
        if not (layer.router and layer.experts):
            return None
        scores = self.project(x, layer.router, self.scratch("scores", len(x), layer.router.rows))
        routes = Routes(self._runtime.xp.empty((len(x), layer.experts.active), np.int32), scores, layer.experts.active)
        self._runtime.launch(routing(self._runtime, layer.experts, layer.expert_units, routes, self._sites.counts))
        return routes

    def _groups(self, layer: DeviceFeedForward, routes: Routes) -> Iterator[Gathered]:
        most = max(1, _WIDENED_VALUES // (layer.expert_units * layer.down.columns))
        return gather(self._runtime.download(routes.chosen), most)

    def _add_experts(
        self, layer: DeviceFeedForward, group: Gathered, routes: Routes, gate_x: Array, x: Array, add_to: Array
    ) -> None:
        """One stacked product a matrix, for all experts of the group."""
        assert layer.up is not None
        xp, (count, run), units, d_model = self._runtime.xp, group.tokens.shape, layer.expert_units, layer.down.size
        tokens, sources = xp.asarray(group.tokens), xp.asarray(np.maximum(group.tokens, 0))

        def multiply(values: Array, matrix: DeviceMatrix, inputs: int, outputs: int) -> Array:
            height = inputs if matrix.by_input else outputs
            rows = slice(group.first * height, (group.first + count) * height)
            weights = self._widened(matrix, rows).reshape(count, height, -1)[:, :, : matrix.size]
            out = xp.empty((count, run, round_up(outputs, GROUP)), np.float32)
            weights = weights if matrix.by_input else weights.swapaxes(1, 2)
            self._runtime.matmul(values[:, :, :inputs], weights, out[:, :, :outputs])
            return out

        g, u = multiply(gate_x[sources], layer.gate, d_model, units), multiply(x[sources], layer.up, d_model, units)
        hidden = xp.zeros(g.shape, _operand(layer.down))
        pairs = {"tokens": tokens, "weights": routes.weights, "stride": routes.weights.shape[1]}
        self._gate_product(layer, g, u, hidden, None, pairs | {"first_expert": group.first, "run": run})
        arguments = {
            "y": multiply(hidden, layer.down, units, d_model),
            "rows": xp.asarray(group.rows),
            "active": routes.active,
            "size": d_model,
            "stride": add_to.shape[1],
            "out": add_to,
        }
        self._launch("add_experts", len(add_to), arguments, layer.down.bits)

    def _widened(self, matrix: DeviceMatrix, rows: slice) -> Array:
        """Those rows in the products' type, with their padding."""
        part = matrix._replace(data=matrix.data[rows])
        self.bytes_read += part.nbytes
        if matrix.bits >= 16:
            return part.data.view(_operand(matrix))
        out = self._runtime.xp.empty((part.rows, part.columns), _operand(matrix))
        arguments = {"weights": part.fields, "column_scales": matrix.column_scales, "out": out}
        self._launch("widen", 4 * self._runtime.multiprocessors, arguments, matrix.bits)
        return out

    def _launch(self, name: str, blocks: int, arguments: Fields, bits: int) -> None:
        self._runtime.launch(Launch(f"prefill.{name}", bits, blocks, self._threads, arguments))
