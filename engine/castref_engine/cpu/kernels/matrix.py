"""A matrix as the kernels read it, and its products with listed rows. A dense product lists every row.

This is where a format gets its kernels. All others are compiled once, and call these through `Weights`.
"""

import functools
from typing import NamedTuple

import numpy as np
from numba import float32, int32, int64
from numba.types import CPointer

from castref_engine.checkpoint.formats import GROUP, Matrix
from castref_engine.cpu.kernels.blocks import block_gemv
from castref_engine.cpu.kernels.codecs import CODECS, NIBBLE_CODECS
from castref_engine.cpu.kernels.dots import dot_rows
from castref_engine.cpu.kernels.tiles import prepare_row, total_row
from castref_engine.cpu.kernels.widened import gemm_kernel, widened_gemv
from castref_engine.cpu.runtime.compiler import compile_kernel
from castref_engine.cpu.runtime.pointers import call
from castref_engine.cpu.runtime.records import Rows, helper
from castref_engine.cpu.simd.target import HOST
from castref_engine.memory import CACHE_LINE, aligned_zeros, round_up


class FormatKernels(NamedTuple):
    """The addresses of a format's functions."""

    prepare: int
    dot: int
    dot_one: int  # `dot` for one token
    gemv: int  # `input_major_gemv`
    gemm: int  # which that may call for many tokens
    total: int  # `total_row`, which finishes its sums


class Weights(NamedTuple):
    data: np.ndarray  # (rows, stride) bytes
    address: int
    stride: int
    rows: int
    columns: int
    stored_columns: int  # a whole number of groups
    row_bytes: int  # `Matrix.row_bytes`
    kernels: FormatKernels

    @classmethod
    def of(cls, matrix: Matrix) -> "Weights":
        (rows, columns), format, data = matrix.shape, matrix.format, matrix.data
        stored_columns = round_up(columns, GROUP)
        if (
            data.shape[1] != format.width(stored_columns)
            or data.ctypes.data % CACHE_LINE
            or not data.flags.c_contiguous
        ):
            data = aligned_zeros((rows, format.width(stored_columns)), format.dtype)
            data[:, : matrix.data.shape[1]] = matrix.data
        data = data.view(np.uint8)
        layout = (data.ctypes.data, data.shape[1], rows, columns, stored_columns, matrix.row_bytes)
        return cls(data, *layout, format_kernels(format.name))


@helper
def prepare(weights: Weights, x: np.ndarray, prepared: np.ndarray) -> None:
    """Put one token's activations in the form that `dot` reads."""
    call(weights.kernels.prepare, (x, weights.columns, prepared))


@helper
def dot(weights: Weights, rows: np.ndarray, count: int, x: Rows, tokens: int, out: Rows) -> None:
    """The output-major product: ``out[t, i] = weights[rows[i]] . x[t]``."""
    listed = (weights.address, weights.stride, weights.stored_columns, rows, count)
    kernel = weights.kernels.dot_one if tokens == 1 else weights.kernels.dot
    call(kernel, listed + (x.data, 4 * x.stride, tokens, out.data, 4 * out.stride))  # noqa: RUF005


@helper
def input_major_gemv(
    weights: Weights, rows: np.ndarray, count: int, factors: Rows, tokens: int, out: Rows, panel: np.ndarray
) -> None:
    """``out[t] += factors[t, i] * weights[rows[i]]`` in the order of i, with the columns in the format's own order.

    The rows must ascend, and a block of `ROW_BLOCK` must not be split between calls. It may overwrite the factors.
    """
    listed = (weights.address, weights.stride, weights.stored_columns, rows, count)
    rest = (factors.data, factors.stride, tokens, out.data, out.stride, panel, weights.kernels.gemm)
    call(weights.kernels.gemv, listed + rest)


@functools.cache
def format_kernels(format: str) -> FormatKernels:
    def prepare_one(x: np.ndarray, columns: int, prepared: np.ndarray) -> None:
        prepare_row(format, x, columns, prepared)

    def total(
        partials: int, threads: int, offset: int, columns: int, before: int, scales: int, bias: int, out: int
    ) -> None:
        total_row(format, partials, threads, offset, columns, before, scales, bias, out)

    floats, gemv = CPointer(float32), block_gemv(format) if format in NIBBLE_CODECS else widened_gemv(format)
    listed, strided = (int64, int64, int64, CPointer(int32), int64), (floats, int64, int64, floats, int64)
    return FormatKernels(
        prepare=compile_kernel(prepare_one, floats, int64, floats, variant=format).address,
        dot=compile_kernel(dot_rows(format, one_token=False), *[int64] * 10, variant=format).address,
        dot_one=compile_kernel(dot_rows(format, one_token=True), *[int64] * 10, variant=f"{format}_one").address,
        gemv=compile_kernel(gemv, *listed, *strided, floats, int64, variant=format).address,
        gemm=gemm_kernel("pairs" if CODECS[format].paired(HOST) else "f32"),
        total=compile_kernel(total, *[int64] * 8, variant=format).address,
    )
