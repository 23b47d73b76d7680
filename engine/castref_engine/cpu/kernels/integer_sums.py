"""`matrix.combine` for int4 and int5: it cuts the listed rows into blocks, and says which to fetch meanwhile."""

from collections.abc import Callable

import numpy as np

from castref_engine.checkpoint.formats import ROW_BLOCK
from castref_engine.cpu.kernels.block_mixing import mix_block
from castref_engine.cpu.kernels.blocks import STREAMS, spread_block
from castref_engine.cpu.kernels.codecs import QUAD
from castref_engine.cpu.runtime.pointers import at, pointer_to
from castref_engine.cpu.runtime.records import helper
from castref_engine.memory import CACHE_LINE

_LEAST_AHEAD = 12  # rows by which fetching leads, where few of a block are live


def combine_blocks(format: str) -> Callable[..., None]:
    """The kernel for a format, to be compiled."""

    def combine_rows(
        data: int,
        stride: int,
        columns: int,
        rows: np.ndarray,
        count: int,
        factors: np.ndarray,
        factor_stride: int,
        tokens: int,
        out: np.ndarray,
        out_stride: int,
        scratch: np.ndarray,
        mix: int,
    ) -> None:
        current = pointer_to(scratch, np.int64)  # (ROW_BLOCK,) the addresses of the block's rows
        coming = at(current, ROW_BLOCK)  # (2 * ROW_BLOCK,) those of the rows to fetch
        panel = at(coming, 2 * ROW_BLOCK)
        span = _span(stride)
        first, stop = 0, _block_end(rows, 0, count)
        fetched = min(max(stop, _LEAST_AHEAD), count)
        coming[2 * ROW_BLOCK - 1] = _touch(data, stride, rows, fetched)
        while first < count:
            size, next_stop = stop - first, _block_end(rows, stop, count)
            for i in range((size + QUAD - 1) // QUAD * QUAD):
                current[i] = data + rows[min(first + i, stop - 1)] * stride
            wanted = min(max(next_stop, stop + _LEAST_AHEAD), count)
            depth = max(wanted - fetched + STREAMS - 1, 0) // STREAMS
            for i in range(depth):
                for stream in range(STREAMS):
                    place = min(fetched + stream * depth + i, count - 1)
                    coming[i * STREAMS + stream] = data + rows[place] * stride & -CACHE_LINE
            own = at(factors, first)
            if tokens == 1:
                spread_block(format, current, size, columns, own, out, coming, depth, span)
            else:
                own_bytes, out_bytes = 4 * factor_stride, 4 * out_stride
                mix_block(
                    format, current, size, columns, own, own_bytes, tokens, out, out_bytes, panel, coming, depth, span
                )
            first, stop, fetched = stop, next_stop, fetched + depth * STREAMS

    return combine_rows


@helper
def _block_end(rows: np.ndarray, first: int, count: int) -> int:
    """The place in the list at which the block of ``rows[first]`` ends."""
    if first == count:
        return count
    last_row, stop, leap = rows[first] | ROW_BLOCK - 1, first + 1, ROW_BLOCK // 2
    while leap:  # a bisection, which has no branch to mispredict
        place = stop + leap - 1
        stop += leap * ((place < count) & (rows[min(place, count - 1)] <= last_row))
        leap //= 2
    return stop


@helper
def _touch(data: int, stride: int, rows: np.ndarray, count: int) -> int:
    """Load the first rows all at once, since nothing prefetched them. Store the result, or the loads are dropped."""
    seen = 0
    for offset in range(0, stride, CACHE_LINE):
        for i in range(count):
            seen += pointer_to(data + rows[i] * stride, np.uint8)[offset]
    return seen


@helper
def _span(stride: int) -> int:
    """The bytes of the most cache lines that a row lies on."""
    latest_start = CACHE_LINE - min(stride & -stride, CACHE_LINE)
    return (latest_start + stride + CACHE_LINE - 1) // CACHE_LINE * CACHE_LINE
