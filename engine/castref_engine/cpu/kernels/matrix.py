"""Products with listed rows of a weight matrix. A dense product lists every row.

Only these functions are compiled for each format. The steps call them through the addresses in `Weights`.
"""

import functools
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from numba import float32, int32, int64
from numba.types import CPointer

from castref_engine.checkpoint.formats import GROUP, Matrix
from castref_engine.cpu.kernels.codecs import CODECS, NIBBLE_CODECS
from castref_engine.cpu.kernels.dots import dot_rows
from castref_engine.cpu.kernels.integer_sums import combine_blocks
from castref_engine.cpu.kernels.tiles import (
    PANEL_COLUMNS,
    TILE_ROWS,
    mix_tile,
    mix_width,
    pair_factors,
    pair_rows,
    prepare_row,
    spread_tile,
    widen_row,
)
from castref_engine.cpu.runtime.compiler import compile_kernel
from castref_engine.cpu.runtime.pointers import at, call
from castref_engine.cpu.runtime.records import Rows, helper
from castref_engine.cpu.simd.target import HOST
from castref_engine.memory import aligned_zeros, round_up

PANEL_ROWS = 64  # a panel of widened weights is 32 KB, and stays in the first-level cache
MIX_WIDTH = mix_width(HOST)
_PREFETCH_BYTES = 4096  # how far reads run ahead of the arithmetic
_SPREAD_TOKENS = 3  # up to this many tokens, widening for each costs less than a panel
_FLOATS, _INDICES = CPointer(float32), CPointer(int32)
_LISTED_ROWS = (int64, int64, int64, _INDICES, int64)  # data, stride, columns, rows, count


class Weights(NamedTuple):
    """A matrix as the kernels read it, with its format's functions."""

    data: np.ndarray  # (rows, stride) bytes
    address: int
    stride: int
    rows: int
    columns: int
    stored_columns: int  # a whole number of groups
    prepare: int
    dot: int
    dot_one: int  # `dot` for one token
    combine: int
    mix: int

    @classmethod
    def of(cls, matrix: Matrix) -> "Weights":
        rows, columns = matrix.shape
        format, stored_columns = matrix.format, round_up(columns, GROUP)
        data = matrix.data
        if data.shape[1] != format.width(stored_columns) or data.ctypes.data % 64 or not data.flags.c_contiguous:
            data = aligned_zeros((rows, format.width(stored_columns)), format.dtype)
            data[:, : matrix.data.shape[1]] = matrix.data
        data = data.view(np.uint8)
        layout = (data.ctypes.data, data.shape[1], rows, columns, stored_columns)
        mix = mix_kernel("pairs" if CODECS[format.name].paired(HOST) else "f32")
        return cls(data, *layout, *_format_kernels(format.name), mix)


@helper
def prepare(weights: Weights, x: np.ndarray, prepared: np.ndarray) -> None:
    """Put one token's activations in the form that `dot` reads."""
    call(weights.prepare, (x, weights.columns, prepared))


@helper
def dot(weights: Weights, rows: np.ndarray, count: int, x: Rows, tokens: int, out: Rows) -> None:
    """``out[t, i] = weights[rows[i]] . x[t]``."""
    listed = (weights.address, weights.stride, weights.stored_columns, rows, count)
    kernel = weights.dot_one if tokens == 1 else weights.dot
    call(kernel, listed + (x.data, 4 * x.stride, tokens, out.data, 4 * out.stride))  # noqa: RUF005


@helper
def combine(
    weights: Weights, rows: np.ndarray, count: int, factors: Rows, tokens: int, out: Rows, panel: np.ndarray
) -> None:
    """``out[t] += factors[t, i] * weights[rows[i]]`` in the order of i, with the columns in the format's own order.

    The rows must ascend, and a block of `ROW_BLOCK` must not be split between calls. It may overwrite the factors.
    """
    listed = (weights.address, weights.stride, weights.stored_columns, rows, count)
    rest = (factors.data, factors.stride, tokens, out.data, out.stride, panel, weights.mix)
    call(weights.combine, listed + rest)


@helper
def _rows_ahead(stride: int) -> int:
    return (_PREFETCH_BYTES // (TILE_ROWS * stride) + 1) * TILE_ROWS


@functools.cache
def _format_kernels(format: str) -> tuple[int, int, int, int]:
    def prepare_one(x: np.ndarray, columns: int, prepared: np.ndarray) -> None:
        prepare_row(format, x, columns, prepared)

    combine_rows = combine_blocks(format) if format in NIBBLE_CODECS else _combine_widened(format)
    strided = (_FLOATS, int64, int64, _FLOATS, int64)
    return (
        compile_kernel(prepare_one, _FLOATS, int64, _FLOATS, variant=format).address,
        compile_kernel(dot_rows(format, one_token=False), *[int64] * 10, variant=format).address,
        compile_kernel(dot_rows(format, one_token=True), *[int64] * 10, variant=f"{format}_one").address,
        compile_kernel(combine_rows, *_LISTED_ROWS, *strided, _FLOATS, int64, variant=format).address,
    )


def _combine_widened(format: str) -> Callable[..., None]:
    """`combine` for a format whose weights are widened to floats, to be compiled."""
    paired, step = CODECS[format].paired(HOST), CODECS[format].planes * HOST.lanes
    panel_rows = PANEL_ROWS << paired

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
        panel: np.ndarray,
        mix: int,
    ) -> None:
        if tokens <= _SPREAD_TOKENS:
            distance = _rows_ahead(stride)
            for first in range(0, count, TILE_ROWS):
                for token in range(tokens):
                    own, sums = at(factors, token * factor_stride), at(out, token * out_stride)
                    spread_tile(format, data, stride, columns, rows, first, first + distance, count, own, sums)
            return
        for token in range(tokens if paired else 0):
            pair_factors(at(factors, token * factor_stride), count)
        for first in range(0, count, panel_rows):
            depth = min(panel_rows, count - first)
            words = (depth + paired) >> paired
            # The next panel's rows are fetched meanwhile, a piece at a time, if none between them is dead.
            low, high = min(first + depth, count - 1), min(first + 2 * depth, count) - 1
            coming = (high - low + 1) * stride if rows[high] - rows[low] == high - low else 0
            ahead, piece = data + rows[low] * stride, coming // ((columns - 1) // PANEL_COLUMNS + 1)
            for start in range(0, columns, PANEL_COLUMNS):
                stop = min(start + PANEL_COLUMNS, columns)
                for k in range(words):
                    place, line = first + (k << paired), at(panel, k * PANEL_COLUMNS)
                    if paired:
                        second = data + rows[min(place + 1, count - 1)] * stride
                        pair_rows(data + rows[place] * stride, second, start, stop, line)
                    else:
                        widen_row(format, data + rows[place] * stride, columns, start, stop, line)
                width = (stop - start + step - 1) // step * step
                operands = (at(factors, first >> paired), factor_stride, tokens, panel, 4 * PANEL_COLUMNS, words, width)
                call(mix, operands + (at(out, start), out_stride, ahead, piece))  # noqa: RUF005
                ahead += piece

    return combine_rows


@functools.cache
def mix_kernel(format: str) -> int:
    """``out[:height, :width] += a[:height, :depth] @ b``, for ``b`` in a float format; see `mix_tile`."""
    element_bytes = 2 if format == "bf16" else 4

    def mix(
        a: np.ndarray,
        a_stride: int,
        height: int,
        b: int,
        b_bytes: int,
        depth: int,
        width: int,
        out: np.ndarray,
        out_stride: int,
        ahead: int,
        ahead_bytes: int,
    ) -> None:
        tiles = ((width - 1) // MIX_WIDTH + 1) * ((height + 5) // 6)
        step = (ahead_bytes + tiles * depth - 1) // (tiles * depth)
        a_bytes, out_bytes, end = 4 * a_stride, 4 * out_stride, ahead + ahead_bytes
        for column in range(0, width, MIX_WIDTH):
            m, part = 0, b + column * element_bytes
            while m < height:
                left, sums = at(a, m * a_stride), at(out, m * out_stride + column)
                if height - m >= 6:
                    mix_tile(format, 6, left, a_bytes, part, b_bytes, depth, sums, out_bytes, ahead, step)
                    m += 6
                elif height - m >= 4:
                    mix_tile(format, 4, left, a_bytes, part, b_bytes, depth, sums, out_bytes, ahead, step)
                    m += 4
                elif height - m == 3:
                    mix_tile(format, 3, left, a_bytes, part, b_bytes, depth, sums, out_bytes, ahead, step)
                    m += 3
                else:
                    mix_tile(format, 1, left, a_bytes, part, b_bytes, depth, sums, out_bytes, ahead, step)
                    m += 1
                ahead += step * depth
                step = step if ahead < end else 0

    types = (_FLOATS, int64, int64, int64, int64, int64, int64, _FLOATS, int64, int64, int64)
    return compile_kernel(mix, *types, variant=format).address
