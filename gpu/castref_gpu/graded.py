"""The launches of a graded model's products in a decode step, and of a mixture's in any pass; see kernels/jobs.cuh."""

from functools import partial
from typing import NamedTuple

import numpy as np

from castref_engine.checkpoint.graded import OUTLIER_ROWS
from castref_engine.memory import round_up
from castref_gpu import planes, tiling
from castref_gpu.feedforward import lopa_latent, route
from castref_gpu.products import UNROUTED, Pass, Routes, Site, Target
from castref_gpu.records import Array, Fields
from castref_gpu.rotation import PartSums
from castref_gpu.weights import DeviceFeedForward, Input


class Sums(NamedTuple):
    """What an input-major product leaves."""

    matrix: Fields
    partials: Array  # (tokens, active, count, rotated columns)
    outlier_entries: Array  # (tokens, active, `OUTLIER_ROWS`), or None if the matrix has no outliers

    @property
    def sent(self) -> tuple[Array, ...]:
        return (self.partials,) if self.outlier_entries is None else (self.partials, self.outlier_entries)


def _one_float(value: float) -> np.ndarray:
    return np.array([value], np.float32)


def block_input(run: Pass, residual: Array, x: Input, depth_scale: float) -> Fields:
    """The struct ``BlockInput``. ``x`` is ``residual`` with its norm."""
    arrays = {"values": x.values, "gain": x.gain, "residual": residual if x.gain is None else None, "sink": run.sink}
    return arrays | {
        "size": x.size,
        "stride": x.values.shape[1],
        "eps": x.eps,
        "depth_scale": run.constant(_one_float, depth_scale),
    }


def _units_bytes(down: Fields, units: int) -> int:
    """The shared memory of a block of graded_ffn.cu, but for its queues and its gates."""
    return 2 * planes.lists_bytes(units) + planes.dots_bytes(down, units)


class GradedBlock:
    """An attention block or an FFN. Its matrices' probes read ``residual``, and ``x``, which is that with its norm."""

    def __init__(self, run: Pass, residual: Array, x: Input, depth_scale: float) -> None:
        self._run, self._x, self._input = run, x, block_input(run, residual, x, depth_scale)

    def linear(self, part: str, x: Array, matrix: Fields, target: Target, site: Site) -> None:
        """Multiply ``x``, or for None the block's input, by an input-major matrix."""
        self._finish(self._gemv(part, x, matrix, site, UNROUTED), planes.strip_part(matrix), target, UNROUTED)

    def feed_forward(self, layer: DeviceFeedForward, target: Target) -> None:
        run, x, down = self._run, self._x, layer.down.graded
        run.trace_input("ffn_input", x)
        routes, site = route(run, layer, x), Site("gate_input", layer.input_threshold)
        if layer.gate_v:
            values = run.activations("gates", x.tokens, down["rows"])
            self._lopa_gates(layer, site, values)
            partials, rotated_part, scales = values[:, None], values.shape[1], None
        else:
            gate = layer.gate.graded
            partials = self._gemv("gate", None, gate, site, routes).partials
            rotated_part, scales = planes.strip_part(gate), gate["column_scales"]
        most = run.tiling.most_listed(run.tiling.threads, partial(_units_bytes, down))
        gates = PartSums.shared_out(run, partials, rotated_part, self._wave(routes), most, multiple=1)
        self._finish(self._units(layer, gates, scales, routes), down["rotation"]["size"], target, routes)

    def _lopa_gates(self, layer: DeviceFeedForward, site: Site, gates: Array) -> None:
        """LoPA's V is graded, and its U is not."""
        latent = lopa_latent(
            self._run, layer, self._x.tokens, lambda v, out: self.linear("gate_v", None, v.graded, out, site)
        )
        self._run.linear(latent, layer.gate, Target(gates))

    def _wave(self, routes: Routes) -> int:
        """The blocks that a job should have. A GEMM pass has jobs enough to fill the card."""
        return 1 if self._run.gemm else max(self._run.runtime.multiprocessors // routes.active, 1)

    def _jobs(self, routes: Routes) -> Fields:
        sizes = {"stride": routes.stride, "active": routes.active, "tokens": self._x.tokens}
        return {"chosen": routes.chosen, "weights": routes.weights, **sizes}

    def _summing(self, part: str, matrix: Fields, count: int, site: Site, routes: Routes) -> tuple[Sums, Fields]:
        """Room for so many partial sums of each job, and the struct ``Summing``."""
        run, jobs, rows = self._run, (self._x.tokens, routes.active), len(matrix["by_row"])
        entries = run.scratch(f"{part} outliers", *jobs, OUTLIER_ROWS) if matrix["outlier_count"] else None
        sums = Sums(matrix, run.scratch(f"{part} sums", *jobs, count, matrix["rotation"]["size"]), entries)
        return sums, sums._asdict() | {
            "count": count,
            "thresholds": site.thresholds,
            "trace": run.trace(site.name, rows if part == "down" else matrix["rows"]),
            "depth_trace": run.trace(f"{part}_depths", rows),
            "raising_trace": run.trace(f"{part}_raising", rows),
        }

    def _gemv(self, part: str, x: Array, matrix: Fields, site: Site, routes: Routes) -> Sums:
        run = self._run
        tokens, strips = 1 if run.gemm else tiling.width(self._x.tokens), planes.strips_of(matrix)
        shape = planes.gemv_shape(matrix["rows"], strips, run.tiling.threads, self._wave(routes), tokens)
        sums, summing = self._summing(part, matrix, shape.row_blocks, site, routes)
        arguments = {
            "sums": summing,
            "jobs": self._jobs(routes),
            "block": self._input,
            "x": x,
            "x_stride": 0 if x is None else x.shape[1],
            "block_rows": shape.block_rows,
            "block_strips": shape.block_strips,
            "column_blocks": shape.column_blocks,
            "dense": run.dense,
            "counts": run.counts,
        }
        blocks = self._x.tokens * routes.active * shape.row_blocks * shape.column_blocks
        shared = planes.lists_bytes(shape.block_rows) + planes.row_bytes(shape.block_strips * planes.STRIP_COLUMNS)
        shared += 4 * round_up(shape.block_rows, 16)  # the block's inputs
        run.add(run.tiling.launch_with_queue("graded_gemv.gemv", blocks, arguments, shared)._replace(sent=sums.sent))
        return sums

    def _finish(self, sums: Sums, rotated_part: int, target: Target, routes: Routes) -> None:
        # Padding lies in the last part, so any eight results in a row have some to send, unless that part is all.
        run = self._run
        own = PartSums.shared_out(
            run, sums.partials, rotated_part, self._wave(UNROUTED), run.tiling.threads, multiple=8
        )
        arguments = {
            "sums": vars(own),
            "matrix": sums.matrix,
            "jobs": self._jobs(routes),
            "outlier_entries": sums.outlier_entries,
            **target._asdict(),
            "out_stride": target.out.shape[1],
        }
        blocks = -(-(own.columns if own.parts > 1 else sums.matrix["columns"]) // own.block_results) * self._x.tokens
        launch = run.tiling.launch_with_queue("graded_finish.finish", blocks, arguments, 0)
        run.add(launch._replace(shared=4 * OUTLIER_ROWS + own.shared, sent=(target.out,)))

    def _units(self, layer: DeviceFeedForward, gates: PartSums, gate_scales: Array, routes: Routes) -> Sums:
        run, down, d_ff, rows = self._run, layer.down.graded, layer.down.rows, gates.block_results
        blocks, rotated = -(-gates.columns // rows), down["rotation"]["size"]
        sums, summing = self._summing("down", down, blocks, Site("product", layer.product_threshold), routes)
        arguments = {
            "gates": vars(gates),
            "gate_scales": gate_scales,
            "up": layer.up.graded if layer.up else {**down, "planes": {**down["planes"], "data": None}},
            "down": summing,
            "jobs": self._jobs(routes),
            "block": self._input,
            "activation": layer.activation,
            "up_activation": layer.up_activation,
            "dense": run.dense,
            "counts": run.counts,
            "threshold": layer.threshold,
            "gate_bias": layer.gate_bias,
            "up_bias": layer.up_bias,
            "input_threshold": layer.input_threshold,
            "activation_threshold": layer.activation_threshold,
            "activation_trace": run.trace("activation", d_ff),
            "depth_trace": run.trace("up_depths" if layer.up else "", d_ff),
            "rotated_trace": run.trace("up_rotated" if layer.up else "", d_ff // layer.expert_units * rotated),
        }
        blocks *= self._x.tokens * routes.active
        shared, input_bytes = _units_bytes(down, rows) + gates.shared, planes.row_bytes(rotated)
        launch = run.tiling.launch_with_queue("graded_ffn.feed_forward", blocks, arguments, shared, input_bytes)
        run.add(launch._replace(sent=sums.sent))
        return sums
