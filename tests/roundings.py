"""What each decoder rounds, and to which numbers. `twin` puts these into the reference."""

import platform
from collections.abc import Callable, Mapping
from typing import NamedTuple

import numpy as np

from castref_engine.checkpoint import graded
from castref_engine.cpu.simd.target import HOST

FUSED = HOST.name != "generic" or platform.machine().lower() in ("aarch64", "arm64")  # has a fused multiply-add

Grid = Callable[[np.ndarray], np.ndarray]  # for each value, the spacing of the numbers that it may be rounded to


def bf16(x):
    return np.ldexp(1.0, np.frexp(x)[1] - 8)


def rounded(x, grid):
    return x if grid is None else np.rint(x / grid(x)) * grid(x)


def hadamard(head_dim):
    """The matrix that an int8 cache multiplies its keys by."""
    run = np.ones((1, 1))
    while head_dim % (2 * len(run)) == 0:
        run = np.block([[run, run], [run, -run]])
    return np.kron(np.eye(head_dim // len(run)), run)


def rounded_in_blocks(x):
    rows = np.float32(x).reshape(-1, x.shape[-1])
    return np.multiply(*graded.round_blocks(rows, FUSED)).reshape(len(rows), -1)[:, : x.shape[-1]].reshape(x.shape)


def sum_in_integers(matrix, rows, x, depths, in_blocks):
    """The sum of some rows of one run of a graded matrix, each times its entry, as the CPU's kernels round it."""
    exact = np.isin(np.arange(matrix.shape[0])[rows], matrix.outlier_rows) & (depths == graded.DEPTHS)
    factors, depths = np.float32(x) * matrix.row_scales[rows], np.where(exact, 0, depths)
    if in_blocks:
        sums = rounded_in_blocks(factors * (depths > 0)) @ matrix.levels(3, rows) * graded.LEVEL_UNITS[2]
    else:
        whole, scale = graded.round_factors(factors, depths, FUSED)
        sums = scale * sum(whole * (depths == d) @ matrix.levels(d, rows) for d in (1, 2, 3))
    column_scales = matrix.column_scales[rows.start * matrix.runs // matrix.shape[0]]
    return graded.rotate(sums)[:, : matrix.columns] * column_scales + x * exact @ matrix.decode(rows)


class Rounding(NamedTuple):
    """What a decoder rounds. The mappings go by a matrix's format, and one that they lack is not rounded."""

    by_output: Mapping[str, Grid] = {}  # activations that meet an output-major matrix
    by_input: Mapping[str, Grid] = {}  # activations that meet an input-major one
    weights: Mapping[str, Grid] = {}  # once more, after they are decoded
    tiled: Mapping[str, Grid] = {}  # in place of `by_input`: they, and then their products with a group's scales
    integers: bool = False  # whether quantised and graded matrices round their inputs as the CPU's kernels do
    prompt: bool = False  # whether graded matrices take depth 3, with inputs rounded in blocks
    cache: Grid | None = None
    float32_angles: bool = True  # of RoPE
    before_scale: bool = False  # whether `by_output` rounds an RMSNorm's result before the norm's scale is applied
    ranks: Mapping[
        str, list[int]
    ] = {}  # by a graded matrix's name, the first row of each rank, which rounds on its own


EXACT = Rounding(float32_angles=False)


def on_cpu(dtype, bf16_products):
    """Use it with a trace: nearly every token comes near one of the roundings to integers."""
    floats = {"bf16": bf16} if bf16_products else {}
    return Rounding(by_output=floats, by_input=floats, integers=True, cache=None if dtype == "f32" else bf16)


def on_cuda(dtype, prefill):
    operands, cache = dict.fromkeys(["bf16", "int8", "int5", "int4"], bf16), None if dtype == "f32" else bf16
    if prefill:
        return Rounding(by_output=operands, by_input=operands, weights=operands, cache=cache)
    tiled = dict.fromkeys(["int8", "int5", "int4"], bf16)
    return Rounding(by_output=operands, tiled=tiled, cache=cache, before_scale=True)
