"""How blocks and warps share a matrix, and the shared memory that they need; see ring.cuh and the kernels that use it.

A product's order of summation follows from these choices, so none of them may depend on the number of tokens.
"""

import functools
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from castref_engine.memory import ceil_div, round_up
from castref_gpu.formats import Layout
from castref_gpu.launch import ANY_FORMAT, Launch
from castref_gpu.records import Fields
from castref_gpu.runtime import Runtime
from castref_gpu.weights import DeviceMatrix

WIDTHS = (1, 2, 4, 8)  # the numbers of tokens that kernels are compiled for
TILE_ROWS = 16
MOST_UNITS, MOST_INPUTS = 128, 256  # the rows of a block of ffn.cu, and of input_major_gemv.cu
MOST_RESULTS = 1024  # of a block of output_major_gemv.cu, over all its tokens
_THREADS = 512  # of a block, that work
_FETCHERS, _FETCHERS_WITHOUT_ENGINE = 2, 4  # its further warps that fetch
_ROOMY = 160_000  # bytes of shared memory, under which a block has half as many workers
# The small launches between two products can start early if these leave them shared memory and registers. A kernel for
# one token therefore takes its registers as if it had so many threads.
_RING_BYTES = 190_000
_BOUNDS = {"output_major_gemv.gemv": 896, "input_major_gemv.gemv": 896, "ffn.feed_forward": 768}
# In the time of one row of a warp's strip: to write that warp's sums, and to read one more partial sum of a column.
_WRITING_COST, _PARTIAL_COST = 8, 1 / 16
_SLOT_BYTES, _QUEUES_BYTES = 2048, 65_536  # one of a warp's slots in planes.cuh, and enough for all a block's
_LAYERS_BYTES = 20_000  # that the queues leave for the persistent kernel's arguments
_LEAST_SKIPPING_SECONDS = 2e-6  # that reading a whole matrix must take, for skipping its rows to be worth the wait


class Warps(NamedTuple):
    """As `Warps` of ring.cuh."""

    across: int
    down: int


class SumShape(NamedTuple):
    """As `SumShape` of sums.cuh."""

    warps: Warps
    part_rows: int
    block_strips: int
    row_blocks: int
    tiled: bool

    @property
    def partials(self) -> int:
        return self.row_blocks * self.warps.down

    @property
    def cost(self) -> int:
        return self.block_strips // self.warps.across * (self.part_rows + _WRITING_COST)

    @property
    def fields(self) -> Fields:
        sizes = {"part_rows": self.part_rows, "block_strips": self.block_strips, "count": self.partials}
        return sizes | {"warps": self.warps._asdict(), "tiled": self.tiled}


def _powers_of_two(most: int, least: int = 1) -> list[int]:
    """From the largest down, so that it wins a tie."""
    return [1 << power for power in reversed(range(least.bit_length() - 1, most.bit_length()))]


@functools.cache
def _input_shape(rows: int, strips: int, least: int, warps: int, wave: int, tiled: bool) -> SumShape:
    """The quickest way for a wave of blocks to add up rows. A block may take only some of the strips."""
    costs = {}
    for across in _powers_of_two(warps, least):
        for rounds in range(1, ceil_div(strips, across) + 1):
            column_blocks, down = ceil_div(strips, across * rounds), warps // across
            part_rows = ceil_div(rows, max(wave // column_blocks, 1) * down)
            part_rows = round_up(part_rows, TILE_ROWS) if tiled else round_up(max(part_rows, TILE_ROWS // 2), 4)
            part_rows = min(part_rows, min(MOST_INPUTS, 32 * warps) // down)
            shape = SumShape(Warps(across, down), part_rows, across * rounds, ceil_div(rows, part_rows * down), tiled)
            costs[shape] = (
                ceil_div(shape.row_blocks * column_blocks, wave) * shape.cost + shape.partials * _PARTIAL_COST
            )
    return min(costs, key=costs.__getitem__)


class Tiling:
    def __init__(self, runtime: Runtime) -> None:
        self._runtime = runtime
        self.threads = min(_THREADS if runtime.max_shared >= _ROOMY else _THREADS // 2, runtime.max_threads)
        self._warps = self.threads // 32

    def blocks(self, rows: int, most: int, experts: int = 1, wave: int | None = None) -> tuple[int, int]:
        """The blocks for each expert's ``rows``, and how many lie in one. Whole waves of blocks end together."""
        wave = min(wave or self._runtime.multiprocessors, self._runtime.multiprocessors)
        blocks = max(ceil_div(rows, most), wave * ceil_div(experts * rows, wave * most) // experts)
        return blocks, ceil_div(rows, blocks)

    def dot_warps(self, matrix: DeviceMatrix, block_rows: int) -> Warps:
        def slots(warps: Warps) -> int:
            return ceil_div(matrix.strips, warps.across) * ceil_div(block_rows, TILE_ROWS * warps.down)

        widths = _powers_of_two(min(self._warps, 2 * matrix.strips - 1), matrix.layout.strips_together)
        return min((Warps(across, self._warps // across) for across in widths), key=slots)

    def unit_shape(self, down: DeviceMatrix, blocks: int, block_rows: int, tiled: bool) -> SumShape:
        """For blocks that each add up whole rows."""
        shapes = []
        for across in _powers_of_two(self._warps, down.layout.strips_together):
            for parts in _powers_of_two(self._warps // across):
                part_rows = round_up(ceil_div(block_rows, parts), TILE_ROWS if tiled else 1)
                if not tiled or parts * part_rows <= min(MOST_UNITS, self.threads):
                    shapes.append(
                        SumShape(Warps(across, parts), part_rows, round_up(down.strips, across), blocks, tiled)
                    )
        return min(shapes, key=lambda shape: shape.cost + shape.partials * _PARTIAL_COST)

    def input_shape(self, matrix: DeviceMatrix, inputs: int, experts: int) -> tuple[SumShape, int]:
        """The shape for each expert's ``inputs`` rows, and how many blocks share the same rows."""
        wave = max(self._runtime.multiprocessors // experts, 1)
        shape = _input_shape(inputs, matrix.strips, matrix.layout.strips_together, self._warps, wave, matrix.quantised)
        return shape, ceil_div(matrix.strips, shape.block_strips)

    def is_worth_skipping(self, matrix: DeviceMatrix) -> bool:
        """A small matrix is fetched whole, before its input is known, since waiting for that would take longer."""
        return matrix.nbytes > _LEAST_SKIPPING_SECONDS * self._runtime.bandwidth

    def launch(
        self, kernel: str, layout: Layout, tokens: int, blocks: int, arguments: Fields, beside_ring: int
    ) -> Launch:
        """The ring takes the shared memory that the kernel does not need beside it."""
        fetchers = _FETCHERS if self._runtime.copy_engine else _FETCHERS_WITHOUT_ENGINE
        most, threads = self._runtime.max_shared, self.threads + 32 * fetchers
        pitch = round_up(self._warps * layout.strip_bytes, 128) + layout.skew
        room = most - beside_ring if kernel not in _BOUNDS else min(_RING_BYTES, most - beside_ring)
        ring_rows = max(room // pitch, 2 * TILE_ROWS)
        # With less than half, a launch that starts early could put two blocks on one multiprocessor.
        shared = max(beside_ring + ring_rows * pitch, most // 2 + 4096)
        bound = _BOUNDS.get(kernel, threads) if tokens == 1 else threads
        defines = (("TOKENS", width(tokens)), ("THREADS", self.threads), ("FETCHERS", fetchers), ("BOUND", bound))
        arguments = {**arguments, "ring_rows": ring_rows}
        return Launch(kernel, layout.code, blocks, threads, arguments, shared, defines=defines, beside_ring=beside_ring)

    def most_listed(self, most: int, beside_queue: Callable[[int], int]) -> int:
        """``most`` rows for a block, or fewer if the shared memory that they need would leave a queue one slot."""
        room = self._runtime.max_shared - _LAYERS_BYTES - 2 * _SLOT_BYTES * self._warps
        while most > self.threads // 4 and beside_queue(most) > room:
            most //= 2
        return most

    def launch_with_queue(
        self, kernel: str, blocks: int, arguments: Fields, beside_queue: int, before_queue: int = 0
    ) -> Launch:
        """For a kernel that reads planes. Until it starts its queues, it uses ``before_queue`` bytes in their place."""
        beside_queue += 16 * self._warps  # for `Probed` of depths.cuh
        slots = _SLOT_BYTES * self._warps
        queue = max(min(self._runtime.max_shared - beside_queue - _LAYERS_BYTES, _QUEUES_BYTES) // slots, 1)
        shared = max(queue * slots, before_queue) + beside_queue
        defines = (("TOKENS", 1), ("THREADS", self.threads), ("QUEUE", queue))
        return Launch(kernel, ANY_FORMAT, blocks, self.threads, arguments, shared, defines=defines)

    def live_bytes(self, most_rows: int, tokens: int) -> int:
        """Of `LiveRows` in sums.cuh."""
        return round_up(4 * (min(most_rows, self.threads) * (width(tokens) + 2) + 1 + self._warps), 32)

    def tiled_bytes(self, most_rows: int, tokens: int) -> int:
        """Of `TiledRows` in sums.cuh, which is the smaller."""
        return round_up(16 + 2 * width(tokens) * (min(most_rows, self.threads) + 8) + 4 * self._warps, 16)


def width(tokens: int) -> int:
    return next(each for each in WIDTHS if each >= tokens)


def widest_batch(runtime: Runtime, layers: Callable[[int], list[list[Launch]]]) -> int:
    """The most tokens whose launches all fit the shared memory. If not even one's do, recording them says so."""
    for tokens in reversed(WIDTHS):
        if all(launch.shared <= runtime.max_shared for layer in layers(tokens) for launch in layer):
            return tokens
    return 1


def norm_bytes(tokens: int) -> int:
    return 128 * width(tokens)


def staged_bytes(matrix: DeviceMatrix, tokens: int) -> int:
    """Of `Staged` in dots.cuh."""
    columns = matrix.strips * matrix.layout.strip_columns
    own = columns * np.dtype(matrix.layout.operand).itemsize + 64 + (columns // 8 if matrix.quantised else 0)
    return norm_bytes(tokens) + width(tokens) * own


def dots_bytes(across: int, block_rows: int, tokens: int) -> int:
    return 4 * across * width(tokens) * round_up(block_rows, TILE_ROWS)
