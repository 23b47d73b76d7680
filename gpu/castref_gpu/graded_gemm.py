"""The launches of a graded model's products for many tokens; see kernels/graded_gemm.cu."""

import numpy as np

from castref_engine.checkpoint.formats import GROUP
from castref_engine.checkpoint.graded import DEPTHS
from castref_engine.memory import round_up
from castref_gpu import planes
from castref_gpu.graded import GradedBlock
from castref_gpu.launch import ANY_FORMAT, Launch
from castref_gpu.products import Site, Target
from castref_gpu.records import Array, Fields
from castref_gpu.weights import DeviceFeedForward


def _stride(matrix: Fields) -> int:
    """Of a buffer with a value for each row."""
    return round_up(matrix["rows"], GROUP)


class GradedGemmBlock(GradedBlock):
    """It expands one matrix at a time. A mixture's experts still go as in a decode step, with blocks for each token."""

    def linear(self, part: str, x: Array, matrix: Fields, target: Target, site: Site) -> None:
        run, stride = self._run, _stride(matrix)
        both = {"entries": self._by_row("entries", matrix), "depths": self._by_row("depths", matrix, dtype=np.uint8)}
        factors = self._by_row("factors", matrix, DEPTHS, dtype=np.uint16)
        choice = {
            "block": self._input,
            "x": x,
            "thresholds": site.thresholds,
            "factors": factors,
            "counts": run.counts,
            "trace": run.trace(site.name, matrix["rows"]),
            "depth_trace": run.trace(f"{part}_depths", matrix["rows"]),
        }
        self._launch("choose", matrix, {"stride": stride, **both, **choice})
        sums = run.scratch("graded sums", self._x.tokens, matrix["rotation"]["size"])
        run.runtime.matmul(factors.reshape(len(sums), -1), self._expanded(matrix), sums)
        arguments = {"sums": sums, "stride": stride, **both, **target._asdict(), "out_stride": target.out.shape[1]}
        self._launch("finish", matrix, arguments, rotates=True)

    def feed_forward(self, layer: DeviceFeedForward, target: Target) -> None:
        if layer.experts:
            return super().feed_forward(layer, target)
        run, x, down, gate_input = self._run, self._x, layer.down.graded, None
        run.trace_input("ffn_input", x)
        site, values = Site("gate_input", layer.input_threshold), self._by_row("units", down)
        if layer.gate_v:
            self._lopa_gates(layer, site, values)
            gate_input = self._by_row("entries", layer.gate_v.graded)
        else:
            self.linear("gate", None, layer.gate.graded, Target(values), site)
        self._activate_and_project(layer, values, gate_input)
        return self.linear("down", values, down, target, Site("product", layer.product_threshold))

    def _activate_and_project(self, layer: DeviceFeedForward, values: Array, gate_input: Array) -> None:
        """``values`` are the gates, and become the inputs of `down`."""
        run, matrix, gated = self._run, (layer.up or layer.down).graded, layer.up is not None
        both = {"depths": self._by_row("depths", matrix, dtype=np.uint8), "stride": _stride(matrix)}
        rotated = run.scratch("rotated", len(values), matrix["rotation"]["size"], dtype=np.uint16)
        arguments = {
            "gated": gated,
            "block": self._input,
            "gates": values,
            "gate_input": gate_input,
            "gate_bias": layer.gate_bias,
            "activation": layer.activation,
            "threshold": layer.threshold,
            "activation_threshold": layer.activation_threshold,
            "rotated": rotated,
            "counts": run.counts,
            "trace": run.trace("activation", matrix["rows"]),
            "depth_trace": run.trace("up_depths" if gated else "", matrix["rows"]),
            "rotated_trace": run.trace("up_rotated" if gated else "", rotated.shape[1]),
        }
        self._launch("activate_units", matrix, both | arguments, rotates=True)
        if gated:
            dots = self._by_row("dots", matrix, DEPTHS)
            run.runtime.matmul(rotated, self._expanded(matrix).T, dots.reshape(len(values), -1))
            arguments = {"dots": dots, "bias": layer.up_bias, "up_activation": layer.up_activation}
            self._launch("multiply_units", matrix, {**both, **arguments, "activations": values})

    def _by_row(self, name: str, matrix: Fields, *shape: int, dtype: type = np.float32) -> Array:
        """Scratch of (tokens, *shape, padded rows). The padding stays zero."""
        return self._run.scratch(f"{name} of {matrix['rows']}", self._x.tokens, *shape, _stride(matrix), dtype=dtype)

    def _expanded(self, matrix: Fields) -> Array:
        """The levels at every depth, as a GEMM's (`DEPTHS` * padded rows, rotated columns) operand."""
        run, size = self._run, matrix["rotation"]["size"]
        out = run.levels(DEPTHS * _stride(matrix), size)
        self._launch("expand", matrix, {"stride": _stride(matrix), "out": out}, 4 * run.runtime.multiprocessors)
        run.gemm_bytes += DEPTHS * matrix["rows"] * size // 4
        return out

    def _launch(self, kernel: str, matrix: Fields, arguments: Fields, blocks: int = 0, rotates: bool = False) -> None:
        """By default with a block for each token."""
        threads, rotation = self._run.tiling.threads, matrix["rotation"]
        shared = planes.row_bytes(rotation["size"]) + 4 * rotation["odd"] if rotates else 0
        launch = Launch(
            f"graded_gemm.{kernel}",
            ANY_FORMAT,
            blocks or self._x.tokens,
            threads,
            {"matrix": matrix, **arguments},
            shared,
        )
        self._run.add(launch._replace(defines=(("THREADS", threads),)))
