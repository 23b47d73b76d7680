"""The launches of a step's products with a matrix. Up to eight tokens share one reading of it."""

from typing import NamedTuple

import numpy as np

from castref_gpu import tiling
from castref_gpu.launch import Launch
from castref_gpu.records import Array, Fields
from castref_gpu.runtime import Runtime
from castref_gpu.weights import DeviceMatrix, Input


class Routes(NamedTuple):
    """The experts that a step's tokens take. By default the layer is no mixture."""

    chosen: Array = None  # (tokens, active)
    weights: Array = None  # (tokens, experts or more)
    active: int = 1

    def fields(self, blocks: int) -> Fields:
        """As `Mixture` of batch.cuh, with so many blocks for an expert."""
        return self._asdict() | {"stride": 0 if self.weights is None else self.weights.shape[1], "blocks": blocks}

    def runs(self, tokens: int) -> int:
        """How many times a launch has those blocks."""
        return 1 if self.chosen is None else tokens * self.active


UNROUTED = Routes()


class Site(NamedTuple):
    """What thins the input of a matrix whose rows are inputs."""

    name: str
    thresholds: Array
    skip: bool  # whether the rows of zeros are left unread


class Target(NamedTuple):
    """Where a product goes, and what is added to it."""

    out: Array  # (tokens, size filled up to whole groups)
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
    launch = Launch("partials.add_partials", 32, blocks, threads, arguments, shared, defines=defines)
    return launch._replace(beside_ring=shared, sent=(target.out,) if relayed is None else (target.out, relayed))


class Products:
    def __init__(self, runtime: Runtime, counts: Array, sink: Array | None) -> None:
        """``sink`` is the run's tokens if position 0 passes the thresholds whole, and otherwise None."""
        self.runtime, self.counts, self.sink, self.tiling = runtime, counts, sink, tiling.Tiling(runtime)
        self._scratch: dict[tuple[str, tuple[int, ...]], Array] = {}

    def scratch(self, name: str, tokens: int, *shape: int, dtype: type = np.float32) -> Array:
        """A buffer that all layers share. It starts as zeros."""
        if (name, shape) not in self._scratch:
            self._scratch[name, shape] = self.runtime.xp.zeros((max(tiling.WIDTHS), *shape), dtype)
        return self._scratch[name, shape][:tokens]

    def product(self, x: Input, matrix: DeviceMatrix, site: Site | None, target: Target) -> list[Launch]:
        """A matrix has a site exactly if its rows are inputs."""
        if site is None:
            return [self._project(x, matrix, target)]
        launch, partials = self.combine(x, matrix, site, UNROUTED)
        return [launch, add_partials(self.runtime, partials, target, matrix.size, matrix.column_scales)]

    def _project(self, x: Input, matrix: DeviceMatrix, target: Target) -> Launch:
        # A row's result depends on its warps, but not on its block.
        warps = self.tiling.dot_warps(matrix, self.tiling.blocks(matrix.rows, tiling.MOST_RESULTS)[1])
        blocks, rows = self.tiling.blocks(matrix.rows, tiling.MOST_RESULTS // tiling.width(x.tokens))
        arguments = {
            "x": x.fields,
            "weights": matrix.fields,
            "warps": warps._asdict(),
            **target._asdict(),
            "out_stride": target.out.shape[1],
            "block_rows": rows,
        }
        shared = tiling.staged_bytes(matrix, x.tokens) + tiling.dots_bytes(warps.across, rows, x.tokens)
        launch = self.tiling.launch("project.project", matrix.bits, x.tokens, blocks, arguments, shared)
        return launch._replace(sent=(target.out,))

    def combine(self, x: Input, matrix: DeviceMatrix, site: Site, routes: Routes) -> tuple[Launch, Array]:
        """The launch for a matrix whose rows are inputs, and the (tokens, active * count, columns) sums it leaves."""
        shape, column_blocks = self.tiling.input_shape(matrix, x.size, routes.active)
        partials = self.scratch(f"site {site.name}", x.tokens, routes.active * shape.partials, matrix.columns)
        blocks = shape.row_blocks * column_blocks
        arguments = {
            "x": x.fields,
            "thresholds": site.thresholds,
            "sink": self.sink,
            "weights": matrix.fields,
            "outputs": matrix.size,
            "shape": shape.fields,
            "column_blocks": column_blocks,
            "skip": site.skip and self.tiling.is_worth_skipping(matrix),
            "mixture": routes.fields(blocks),
            "partials": {"sums": partials, "columns": matrix.columns},
            "counts": self.counts,
        }
        shared = tiling.norm_bytes(x.tokens) + self.tiling.live_bytes(tiling.MOST_INPUTS, x.tokens)
        shared += 4 * tiling.width(x.tokens) * min(tiling.MOST_INPUTS, self.tiling.threads)  # the block's inputs
        blocks *= routes.runs(x.tokens)
        launch = self.tiling.launch("combine.combine", matrix.bits, x.tokens, blocks, arguments, shared)
        return launch._replace(sent=(partials,)), partials
