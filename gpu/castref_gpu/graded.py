"""The launches of a graded model's products; see kernels/graded.cu.

In a decode step each token reads its own planes, so no batch changes its bits. A GEMM pass expands a matrix to its
levels at every depth, and masks the other operand by depth. A mixture's experts always go the first way.
"""

from typing import NamedTuple

import numpy as np

from castref_engine.checkpoint.graded import BLOCK, DEPTHS
from castref_engine.config import LOPA_EPS
from castref_gpu.feedforward import route
from castref_gpu.launch import ANY_FORMAT, Launch
from castref_gpu.products import UNROUTED, Pass, Routes, Site, Target
from castref_gpu.records import Array, Fields
from castref_gpu.weights import DeviceFeedForward, DeviceMatrix, Input

SPLIT_ROWS = 512  # that a block of `add_rows` adds up
_WARP_ROWS = 2  # that a warp of `dot_rows` takes
_JOB_THREADS, _ROW_THREADS = 1024, 256  # of a block that has a whole job, and of one that reads planes


class _Product(NamedTuple):
    """A matrix, and the jobs that it multiplies."""

    run: Pass
    matrix: DeviceMatrix
    routes: Routes
    tokens: int

    @property
    def fields(self) -> Fields:
        """The struct ``Graded``."""
        assert self.matrix.graded
        return self.matrix.graded

    @property
    def jobs(self) -> int:
        return self.tokens * self.routes.active

    @property
    def by_gemm(self) -> bool:
        return self.run.gemm and self.routes.chosen is None

    @property
    def tally(self) -> Fields:
        return {"counts": self.run.counts, "dense": self.run.dense, "counts_bytes": not self.by_gemm}

    @property
    def row_threads(self) -> int:
        return min(_ROW_THREADS, self.run.runtime.max_threads)

    def by_row(self, name: str, *shape: int, dtype: type = np.float32) -> Array:
        """Scratch of (tokens, active, *shape, padded rows). The padding stays zero."""
        name, stride = f"{name} of {self.fields['rows']}", self.fields["stride"]
        return self.run.scratch(name, self.tokens, self.routes.active, *shape, stride, dtype=dtype)

    def launch(self, kernel: str, blocks: int, arguments: Fields, threads: int = _JOB_THREADS, shared: int = 0) -> None:
        routes, threads = self.routes, min(threads, self.run.runtime.max_threads)
        jobs = {"chosen": routes.chosen, "weights": routes.weights, "stride": routes.stride, "active": routes.active}
        arguments = {"matrix": self.fields, "jobs": jobs, **arguments}
        self.run.add(Launch(f"graded.{kernel}", ANY_FORMAT, blocks, threads, arguments, shared))

    def expanded(self) -> Array:
        """The levels at every depth, as a GEMM's (`DEPTHS` * padded rows, rotated columns) operand."""
        run, fields = self.run, self.fields
        out = run.levels(DEPTHS * fields["stride"], fields["rotated"])
        run.launch("graded.expand", 4 * run.runtime.multiprocessors, {"matrix": fields, "out": out})
        run.gemm_bytes += self.matrix.data.nbytes
        return out

    def sums(self, depths: Array, factors: Array) -> Array:
        """The rows times their factors, added up to (tokens, active, splits, rotated columns)."""
        run, rotated = self.run, self.fields["rotated"]
        splits = 1 if self.by_gemm else -(-self.fields["rows"] // SPLIT_ROWS)
        sums = run.scratch("graded sums", self.tokens, self.routes.active, splits, rotated)
        if self.by_gemm:
            run.runtime.matmul(factors.reshape(self.tokens, -1), self.expanded(), sums.reshape(self.tokens, -1))
        else:
            arguments = {"depths": depths, "factors": factors, "dense": run.dense, "sums": sums}
            arguments |= {"splits": splits, "split_rows": SPLIT_ROWS}
            blocks, threads = self.jobs * splits * rotated // BLOCK, self.row_threads
            self.launch("add_rows", blocks, arguments, threads, shared=64 * threads)
        return sums

    def dots(self, depths: Array, x: Array) -> Array:
        """The dot product of ``x`` with each row at its depth, or from a GEMM at every depth."""
        dots = self.by_row("dots", DEPTHS if self.by_gemm else 1)
        if self.by_gemm:
            self.run.runtime.matmul(x.reshape(self.tokens, -1), self.expanded().T, dots.reshape(self.tokens, -1))
        else:
            blocks = -(-self.fields["rows"] // (_WARP_ROWS * self.row_threads // 32))
            arguments = {"depths": depths, "x": x, "dense": self.run.dense, "job_blocks": blocks, "dots": dots}
            self.launch("dot_rows", self.jobs * blocks, arguments, self.row_threads)
        return dots


class GradedBlock:
    """An attention block or an FFN. Its matrices' probes read ``residual``, and ``x``, which is that with its norm."""

    def __init__(self, run: Pass, residual: Array, x: Input, depth_scale: float) -> None:
        self._run, self._x = run, x
        self.normed = x.values if x.gain is None else run.sparsify(x).values
        sizes = {"size": x.size, "stride": residual.shape[1], "depth_scale": float(depth_scale)}
        self._fields = {"residual": residual, "normed": self.normed, "sink": run.sink, **sizes}

    def linear(
        self, part: str, x: Array, matrix: DeviceMatrix, target: Target, site: Site, routes: Routes = UNROUTED
    ) -> Array:
        """Multiply ``x`` by an input-major matrix, and return ``x`` as its site leaves it.

        In a mixture, the input of `down` and the output of the gate have a row for each job.
        """
        run, product, is_down = self._run, _Product(self._run, matrix, routes, len(x)), part == "down"
        entries, depths = product.by_row("entries"), product.by_row("depths", dtype=np.uint8)
        factors = product.by_row("factors", DEPTHS, dtype=np.uint16)
        choice = {
            "block": self._fields,
            "tally": product.tally,
            "x": x,
            "of_units": is_down,
            "site_thresholds": site.thresholds,
            "entries": entries,
            "depths": depths,
            "factors": factors,
            "trace": run.trace(site.name, matrix.rows if is_down else product.fields["rows"]),
            "depth_trace": run.trace(f"{part}_depths", matrix.rows),
        }
        product.launch("choose", product.jobs, choice)
        sums, block_jobs = product.sums(depths, factors), routes.active if is_down else 1
        arguments = {"sums": sums, "splits": sums.shape[2], "entries": entries, "depths": depths, **target._asdict()}
        arguments |= {"block_jobs": block_jobs, "out_stride": target.out.shape[-1]}
        product.launch("finish", product.jobs // block_jobs, arguments, shared=4 * product.fields["rotated"])
        return entries

    def feed_forward(self, layer: DeviceFeedForward, target: Target) -> None:
        run, x, gate_input = self._run, self._x, None
        run.trace_input("ffn_input", x)
        routes, site = route(run, layer, x), Site("gate_input", layer.input_threshold)
        units = _Product(run, layer.up or layer.down, routes, x.tokens)
        values = units.by_row("units")  # the gates, then the activations, and then the inputs of `down`
        if layer.gate_v:
            rank = layer.gate.size
            latent = Input(run.activations("latent", x.tokens, rank), layer.gate_gain, rank, LOPA_EPS)
            gate_input = self.linear("gate_v", self.normed, layer.gate_v, Target(latent.values), site)
            run.trace_input("latent", latent)
            run.linear(latent, layer.gate, Target(values.reshape(x.tokens, -1)))
        else:
            self.linear("gate", self.normed, layer.gate, Target(values), site, routes)
        self._activate_and_project(layer, units, values, gate_input)
        self.linear("down", values, layer.down, target, Site("product", layer.product_threshold), routes)

    def _activate_and_project(
        self, layer: DeviceFeedForward, units: _Product, values: Array, gate_input: Array
    ) -> None:
        run, size, d_ff, gated = self._run, units.fields["rotated"], layer.down.rows, layer.up is not None
        depths = units.by_row("depths", dtype=np.uint8)
        rotated = run.scratch("rotated", units.tokens, units.routes.active, size, dtype=np.uint16)
        arguments = {
            "gated": gated,
            "block": self._fields,
            "tally": units.tally,
            "gates": values,
            "gate_input": gate_input,
            "gate_bias": layer.gate_bias,
            "activation": layer.activation,
            "threshold": layer.threshold,
            "activation_threshold": layer.activation_threshold,
            "depths": depths,
            "rotated": rotated,
            "trace": run.trace("activation", d_ff),
            "depth_trace": run.trace("up_depths" if gated else "", d_ff),
            "rotated_trace": run.trace("up_rotated" if gated else "", d_ff // layer.expert_units * size),
        }
        units.launch("activate_units", units.jobs, arguments, shared=4 * size)
        if gated:
            arguments = {"depths": depths, "dots": units.dots(depths, rotated), "by_depth": units.by_gemm}
            arguments |= {"bias": layer.up_bias, "up_activation": layer.up_activation, "activations": values}
            units.launch("multiply_units", units.jobs, arguments)
