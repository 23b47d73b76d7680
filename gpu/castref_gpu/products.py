"""Products with a matrix. `Pass.linear` picks the kernels, by the matrix's format and orientation."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from castref_engine.checkpoint.formats import F32, GROUP
from castref_engine.memory import round_up
from castref_gpu import tiling
from castref_gpu.formats import LAYOUTS, Layout
from castref_gpu.launch import ANY_FORMAT, COUNTS, THREADS, Launch
from castref_gpu.records import Array, Fields
from castref_gpu.runtime import Runtime
from castref_gpu.weights import DeviceMatrix, Input, buffer

DEQUANTISED_VALUES = 1 << 25  # the most weights that a GEMM dequantises at a time, unless one expert has more


class Routes(NamedTuple):
    """The experts that a pass's tokens take. By default the layer is no mixture."""

    chosen: Array = None  # (tokens, active)
    weights: Array = None  # (tokens, experts or more)
    active: int = 1
    experts: int = 0

    @property
    def stride(self) -> int:
        return 0 if self.weights is None else self.weights.shape[1]

    def fields(self, blocks: int) -> Fields:
        """As `Mixture` of batch.cuh, with so many blocks for an expert."""
        sizes = {"stride": self.stride, "active": self.active, "blocks": blocks}
        return {"chosen": self.chosen, "weights": self.weights, **sizes}

    def runs(self, tokens: int) -> int:
        """How many times a launch has those blocks."""
        return 1 if self.chosen is None else tokens * self.active


UNROUTED = Routes()


class Site(NamedTuple):
    """The input of a matrix. Its entries become zero where their magnitudes are at most their thresholds."""

    name: str = ""  # in a trace, which leaves out a site with none
    thresholds: Array = None  # in a decode step, exactly an input-major matrix has them


NO_SITE = Site()


class Target(NamedTuple):
    """Where a product goes, and what is added to it."""

    out: Array  # (tokens, size padded to whole groups)
    bias: Array = None
    residual: Array = None  # like `out`, which it may be


def add_partials(
    runtime: Runtime, partials: Array, target: Target, size: int, scales: Array = None, relayed: Array = None
) -> Launch:
    """Adds up (count, columns) or (tokens, count, columns) partial sums, into the target's first ``size`` columns."""
    (tokens, count, columns), threads = (1, *partials.shape)[-3:], tiling.Tiling(runtime).threads
    quads = next((each for each in (2, 4, 8, 16) if 4 * each * runtime.multiprocessors >= size), 32)
    arguments = {
        **target._asdict(),
        "partials": partials,
        "tokens": tokens,
        "count": count,
        "columns": columns,
        "block_quads": quads,
        "column_scales": scales,
        "size": size,
        "relayed": relayed,
    }
    blocks, shared = max(-(-size // (4 * quads)), runtime.multiprocessors), tiling.width(tokens) * threads // 2 * quads
    defines = (("TOKENS", tiling.width(tokens)), ("THREADS", threads))
    launch = Launch("partials.add_partials", ANY_FORMAT, blocks, threads, arguments, shared, defines=defines)
    return launch._replace(beside_ring=shared, sent=(target.out,) if relayed is None else (target.out, relayed))


class Workspace:
    """What a model's passes share, for up to ``chunk`` tokens each."""

    def __init__(self, runtime: Runtime, chunk: int, sink: Array | None = None, trace: bool = False) -> None:
        """``sink`` is the pass's `Token` records if no site sparsifies position 0, and otherwise None."""
        self.runtime, self.tiling, self.chunk, self.sink = runtime, tiling.Tiling(runtime), chunk, sink
        self.counts = runtime.xp.zeros((chunk, COUNTS), np.uint64)
        self.scratch: dict[tuple[str, tuple[int, ...], type], Array] = {}
        self.constants: dict[tuple, Array] = {}
        self.levels: Array = ()  # see `Pass.levels`
        self.traces: dict[str, tuple[Array, int]] | None = {} if trace else None  # each site's buffer and size


class Pass:
    """One forward pass, of either kind.

    A decode step multiplies up to eight tokens by GEMVs, which skip rows, and lists its `launches` for a graph. With
    ``gemm``, any number of tokens go through cuBLAS, which reads every row, and each kernel is launched at once.
    """

    def __init__(self, workspace: Workspace, *, gemm: bool = False, dense: bool = False) -> None:
        """A ``dense`` decode step reads the rows of zeros too."""
        self._workspace, self.gemm, self.dense = workspace, gemm, dense
        self.runtime, self.tiling = workspace.runtime, workspace.tiling
        self.counts, self.sink = workspace.counts, workspace.sink
        self.launches: list[Launch] = []
        self.stage = ""  # what the next launches are timed as
        self.prefix = ""  # of their sites' names
        self.gemm_bytes = 0  # of the matrices that GEMMs have read

    def add(self, launch: Launch) -> None:
        if self.gemm:
            self.runtime.launch(launch)
        else:
            self.launches.append(launch._replace(stage=self.stage))

    def launch(self, kernel: str, blocks: int, arguments: Fields, layout: Layout | None = None) -> None:
        """`add` a kernel with the usual block. One that reads weights is compiled for their layout."""
        format = layout.code if layout else ANY_FORMAT
        self.add(Launch(kernel, format, blocks, min(THREADS, self.runtime.max_threads), arguments))

    def scratch(self, name: str, tokens: int, *shape: int, dtype: type = np.float32) -> Array:
        """A (tokens, *shape) array that all layers share. It starts as zeros."""
        held, shape = self._workspace.scratch, (self._workspace.chunk if self.gemm else max(tiling.WIDTHS), *shape)
        if (name, shape, dtype) not in held:
            held[name, shape, dtype] = self.runtime.xp.zeros(shape, dtype)
        return held[name, shape, dtype][:tokens]

    def activations(self, name: str, tokens: int, size: int, dtype: type = np.float32) -> Array:
        """`scratch` with rows that are padded like those of a matrix. The padding must stay zero."""
        return self.scratch(f"{name} of {size}", tokens, round_up(size, GROUP), dtype=dtype)

    def constant(self, make: Callable[..., np.ndarray], *values: float) -> Array:
        """``make(*values)`` on the device, which all layers share."""
        if (key := (make, *values)) not in self._workspace.constants:
            self._workspace.constants[key] = self.runtime.xp.array(make(*values))
        return self._workspace.constants[key]

    def levels(self, rows: int, columns: int) -> Array:
        """bf16 room for one expanded graded matrix at a time. It stays where it is once a whole GEMM pass has run."""
        if len(self._workspace.levels) < rows * columns:
            self._workspace.levels = self.runtime.xp.empty(rows * columns, np.uint16)
        return self._workspace.levels[: rows * columns].reshape(rows, columns)

    def linear(
        self, x: Input, matrix: DeviceMatrix, target: Target, site: Site = NO_SITE, wave: int | None = None
    ) -> None:
        """Multiply ``x`` by the matrix, after its norm and its site's thresholds.

        ``wave`` limits the multiprocessors that an output-major GEMV takes.
        """
        if self.gemm:
            x = x if site.thresholds is None else self.sparsify(x, site.thresholds, matrix.size)
            self.trace_input(site.name, x)
            self._gemm(x, matrix, target)
        elif matrix.input_major:
            partials = self.input_major_gemv(x, matrix, site, UNROUTED)
            self.add(add_partials(self.runtime, partials, target, matrix.size, matrix.column_scales))
        else:
            self.trace_input(site.name, x)
            self._output_major_gemv(x, matrix, target, wave)

    def gate_results(self, values: Array, stride: int) -> None:
        """Have the output-major GEMV just added give the GELU of its results times ``values``, which saves a launch."""
        last = self.launches.pop()
        self.launches.append(last._replace(arguments={**last.arguments, "gated": values, "gated_stride": stride}))

    def _output_major_gemv(self, x: Input, matrix: DeviceMatrix, target: Target, wave: int | None) -> None:
        # A row's result depends on its warps, but not on its block.
        warps = self.tiling.dot_warps(matrix, self.tiling.blocks(matrix.rows, tiling.MOST_RESULTS, wave=wave)[1])
        blocks, rows = self.tiling.blocks(matrix.rows, tiling.MOST_RESULTS // tiling.width(x.tokens), wave=wave)
        arguments = {
            "x": x.fields,
            "weights": matrix.fields,
            "warps": warps._asdict(),
            **target._asdict(),
            "out_stride": target.out.shape[1],
            "gated": None,
            "gated_stride": 0,
            "block_rows": rows,
        }
        shared = tiling.staged_bytes(matrix, x.tokens) + tiling.dots_bytes(warps.across, rows, x.tokens)
        launch = self.tiling.launch("output_major_gemv.gemv", matrix.layout, x.tokens, blocks, arguments, shared)
        self.add(launch._replace(sent=(target.out,)))

    def input_major_gemv(self, x: Input, matrix: DeviceMatrix, site: Site, routes: Routes) -> Array:
        """Returns the (tokens, active * count, columns) partial sums that the kernel leaves."""
        shape, column_blocks = self.tiling.input_shape(matrix, x.size, routes.active)
        partials = self.scratch(f"{site.name} sums", x.tokens, routes.active * shape.partials, matrix.columns)
        blocks = shape.row_blocks * column_blocks
        arguments = {
            "x": x.fields,
            "thresholds": site.thresholds,
            "sink": self.sink,
            "weights": matrix.fields,
            "outputs": matrix.size,
            "shape": shape.fields,
            "column_blocks": column_blocks,
            "skip": not self.dense and self.tiling.is_worth_skipping(matrix),
            "mixture": routes.fields(blocks),
            "partials": {"sums": partials, "columns": matrix.columns},
            "counts": self.counts,
            "trace": self.trace(site.name, x.size),
        }
        shared = tiling.norm_bytes(x.tokens) + self.tiling.live_bytes(tiling.MOST_INPUTS, x.tokens)
        shared += 4 * tiling.width(x.tokens) * min(tiling.MOST_INPUTS, self.tiling.threads)  # the block's inputs
        blocks *= routes.runs(x.tokens)
        launch = self.tiling.launch("input_major_gemv.gemv", matrix.layout, x.tokens, blocks, arguments, shared)
        self.add(launch._replace(sent=(partials,)))
        return partials

    def _gemm(self, x: Input, matrix: DeviceMatrix, target: Target) -> None:
        values, out, add = self.operand(x, matrix).values, target.out, target.residual is not None
        assert not add or target.residual is out  # cuBLAS adds in place
        height = max(8, DEQUANTISED_VALUES // matrix.columns // 8 * 8) if matrix.quantised else matrix.rows
        for start in range(0, matrix.rows, height):
            rows = slice(start, min(start + height, matrix.rows))
            weights = self.dequantised(matrix, rows)[:, : matrix.size]
            if matrix.input_major:
                self.runtime.matmul(values[:, rows], weights, out[:, : matrix.size], add or start > 0)
            else:
                self.runtime.matmul(values[:, : matrix.size], weights.T, out[:, rows], add)
        if target.bias is not None:
            out += target.bias[: out.shape[1]]

    def dequantised(self, matrix: DeviceMatrix, rows: slice) -> Array:
        """Those rows as a GEMM's operand, with their padding."""
        part = matrix._replace(data=matrix.data[rows])
        self.gemm_bytes += part.nbytes
        if not matrix.quantised:
            return part.data.view(matrix.layout.operand)
        out = self.runtime.xp.empty((part.rows, part.columns), matrix.layout.operand)
        arguments = {"weights": part.fields, "column_scales": matrix.column_scales, "out": out}
        self.launch("prefill.dequantise", 4 * self.runtime.multiprocessors, arguments, matrix.layout)
        return out

    def operand(self, x: Input, matrix: DeviceMatrix, name: str = "operand", exact: Array = None) -> Input:
        """``x`` after its norm, in the type that a GEMM with ``matrix`` takes. ``exact`` gets it as float32 too."""
        if x.gain is None and exact is None and x.values.dtype == matrix.layout.operand:
            return x
        out = self.activations(name, x.tokens, x.size, matrix.layout.operand)
        self.launch("prefill.prepare", x.tokens, {**_norm_fields(x), "out": out, "exact": exact}, matrix.layout)
        return Input(out, None, x.size)

    def sparsify(self, x: Input, thresholds: Array = None, outputs: int = 0, routes: Routes = UNROUTED) -> Input:
        """``x`` after its norm and any thresholds. It is valid until the next input of its size is sparsified.

        Each zero spares ``outputs`` weights, in a mixture of each expert that its token takes.
        """
        out = self.activations("sparsified", x.tokens, x.size)
        arguments = {
            **_norm_fields(x),
            "thresholds": thresholds,
            "sink": self.sink,
            "out": out,
            "counts": self.counts,
            "outputs": outputs,
            "expert_weights": routes.weights,
            "experts_stride": routes.stride,
            "experts": routes.experts,
        }
        self.launch("sparsify.sparsify", x.tokens, arguments)
        return Input(out, None, x.size)

    def trace(self, site: str, size: int) -> Fields:
        """The `Trace` of common.cuh, to which a kernel copies its values at a site. It is null unless tracing."""
        if (traces := self._workspace.traces) is None or not site:
            return {"values": None, "stride": 0}
        if (site := self.prefix + site) not in traces:
            traces[site] = buffer(self.runtime, self._workspace.chunk, size), size
        return {"values": traces[site][0], "stride": round_up(size, GROUP)}

    def trace_input(self, site: str, x: Input) -> None:
        """If tracing, copy ``x`` as an output-major GEMV or a GEMM has it just before it rounds."""
        if (trace := self.trace(site, x.size))["values"] is None:
            return
        if self.gemm:
            arguments = {**_norm_fields(x), "out": trace["values"], "exact": None}
            self.launch("prefill.prepare", x.tokens, arguments, LAYOUTS[F32])
        else:
            self.launch(
                "measure.trace_input", x.tokens, {"x": x.values, "gain": x.gain, "size": x.size, "trace": trace}
            )


def _norm_fields(x: Input) -> Fields:
    return {"x": x.values, "gain": x.gain, "size": x.size, "eps": x.eps, "stride": x.values.shape[1]}
