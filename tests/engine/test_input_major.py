"""`input_major_gemv`, the sum of a matrix's listed rows, on its own. CI also runs this file for a generic processor."""

import ctypes
import subprocess
import sys
from typing import NamedTuple

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import roundings
from castref import testing
from castref_engine.checkpoint.formats import FORMATS, ROW_BLOCK, Matrix, from_bf16, to_bf16
from castref_engine.cpu.kernels.linear import total_scales
from castref_engine.cpu.kernels.matrix import Weights, input_major_gemv
from castref_engine.cpu.kernels.tiles import PANEL_COLUMNS, PANEL_ROWS
from castref_engine.cpu.runtime.records import Rows
from castref_engine.cpu.runtime.team import Launch, Program, Team
from castref_engine.memory import aligned_zeros, round_up

ROUNDED = ("int4", "int5")
grouped = pytest.mark.parametrize("dtype", [*ROUNDED, "int8"])
rounded = pytest.mark.parametrize("dtype", ROUNDED)


class Sum(NamedTuple):
    weights: Weights
    rows: np.ndarray
    listed: int
    factors: Rows
    tokens: int
    out: Rows
    panel: np.ndarray


def add_rows(arguments, thread, threads):
    args = arguments[0]
    input_major_gemv(args.weights, args.rows, args.listed, args.factors, args.tokens, args.out, args.panel)


def summed(matrix, x, *runs):
    """``x @ matrix`` by one call for each list of rows, or for all the rows."""
    weights, out, launches = Weights.of(matrix), Rows.zeros(len(x), matrix.columns), []
    for rows in runs or [np.arange(x.shape[1])]:
        factors, panel = Rows.zeros(len(x), len(rows)), aligned_zeros((PANEL_ROWS, PANEL_COLUMNS))
        factors.data[:] = panel[:] = np.nan
        factors.data[:, : len(rows)] = x[:, rows]
        launches.append(Launch("sum", add_rows, Sum(weights, np.int32(rows), len(rows), factors, len(x), out, panel)))
    Team(1).run(Program(launches))
    assert not out.data[:, round_up(matrix.columns, PANEL_COLUMNS) :].any()
    total = ctypes.CFUNCTYPE(None, *[ctypes.c_int64] * 8)(weights.kernels.total)
    ordered, zeros = np.zeros_like(out.data), np.zeros_like(out.data[0])
    for sums, own in zip(out.data, ordered, strict=True):
        partials = np.array([sums.ctypes.data])
        vectors = (zeros, total_scales(matrix, matrix.columns), zeros, own)
        total(partials.ctypes.data, 1, 0, matrix.columns, *(vector.ctypes.data for vector in vectors))
    return ordered[:, : matrix.columns]


def stored(dtype, scales, levels):
    """The matrix of (rows, groups) scales and (rows, columns) levels, which count from the codes' zero."""
    format, columns = FORMATS[dtype], levels.shape[1]
    codes = np.pad(levels, ((0, 0), (0, -columns % 32))) + format.zero
    return Matrix(format, format.pack(to_bf16(scales), codes.astype(np.uint8)), columns)


class Case(NamedTuple):
    matrix: Matrix
    scales: np.ndarray  # (rows, groups)
    levels: np.ndarray  # (rows, columns)
    x: np.ndarray  # (T, rows)

    def __repr__(self):
        return f"{self.matrix.format.name} {self.matrix.shape}, {np.count_nonzero(self.x)} live of {self.x.shape}"


@st.composite
def cases(draw, dtype):
    rows, tokens = draw(testing.sizes(140)), draw(st.integers(1, 15))
    columns = draw(testing.sizes(300) | st.integers(500, 1100))
    random, zero = np.random.default_rng(draw(st.integers(0, 2**32))), FORMATS[dtype].zero
    scales = from_bf16(to_bf16(random.standard_normal((rows, -(-columns // 32)))))
    levels = random.integers(-zero, zero, (rows, columns))
    live = random.random((tokens, rows)) < draw(st.sampled_from([0.6, 1, 0.1, 0]))
    x = live * random.standard_t(3, live.shape) * draw(st.sampled_from([1, 1e-20, 1e15]))
    return Case(stored(dtype, scales, levels), scales, levels, x.astype(np.float32))


@grouped
@given(data=st.data())
def test_it_equals_the_twin(dtype, data):
    matrix, scales, levels, x = data.draw(cases(dtype))
    products = np.float64(x[..., None]) * scales  # (T, rows, groups)
    if dtype in ROUNDED:
        exact, products = products, np.float64(matrix.format.round_factors(x, scales, roundings.FUSED))
        peaks = np.maximum.reduceat(np.abs(exact), np.arange(0, len(scales), ROW_BLOCK), axis=1)
        assert np.all(np.abs(products - exact) <= 0.5001 * np.repeat(peaks, ROW_BLOCK, axis=1)[:, : len(scales)] / 127)

    def product(factors, levels):
        return np.einsum("trc,rc->tc", factors[..., np.arange(matrix.columns) // 32], levels)

    bound = product(1e-6 * np.abs(products), np.abs(levels))
    assert np.all(np.abs(summed(matrix, x) - product(products, levels)) <= bound)


@grouped
@given(data=st.data(), cut=st.integers(0, 4))
def test_a_token_has_the_same_bits_however_it_is_summed(dtype, data, cut):
    matrix, _, _, x = data.draw(cases(dtype))
    together = summed(matrix, x)
    assert np.array_equal(together, summed(matrix, x, np.flatnonzero(x.any(axis=0))))
    assert np.array_equal(together, summed(matrix, x, *np.split(np.arange(x.shape[1]), [cut * ROW_BLOCK])))
    for token in (0, len(x) - 1):
        assert np.array_equal(together[[token]], summed(matrix, x[[token]]))
        assert np.array_equal(together[[token]], summed(matrix, x[[token]], np.flatnonzero(x[token])))


@rounded
@given(data=st.data())
def test_nan_in_a_row_does_not_reach_a_token_whose_factor_is_zero(dtype, data):
    matrix, _, _, x = data.draw(cases(dtype))
    skipped, clean = x[0] == 0, summed(matrix, x)
    matrix.data[skipped] = 0xFF  # NaN as a scale
    found, reached = summed(matrix, x), x[:, skipped].any(axis=1)
    assert np.isnan(found[reached]).all()
    assert np.array_equal(found[~reached], clean[~reached])
    assert np.array_equal(summed(matrix, x[:1]), clean[:1])


@rounded
@given(data=st.data(), broken=st.sampled_from([np.nan, -np.nan, np.inf, -np.inf]))
def test_a_factor_that_is_not_finite_makes_its_own_token_nan(dtype, data, broken):
    matrix, _, _, x = data.draw(cases(dtype))
    clean = summed(matrix, x)
    x[0, data.draw(st.integers(0, x.shape[1] - 1))] = broken
    found = summed(matrix, x)
    assert np.isnan(found[0]).all()
    assert np.isnan(summed(matrix, x[:1])).all()
    assert np.array_equal(found[1:], clean[1:])


@rounded
@pytest.mark.parametrize("signs", [[1], [-1], [1, -1]])
def test_the_largest_sums_do_not_overflow(dtype, signs):
    zero, x = FORMATS[dtype].zero, np.outer(signs, np.full(2 * ROW_BLOCK, 127)).astype(np.float32)
    levels = np.tile(np.arange(-zero, zero), (2 * ROW_BLOCK, 1))
    assert np.array_equal(summed(stored(dtype, np.ones((len(levels), 1)), levels), x), x @ levels)


def test_the_widest_vectors_and_tiles_on_any_processor():
    """LLVM splits vectors that are too wide, so AVX-512's shapes can run here with portable byte products."""
    script = (
        "import sys, pytest; from castref_engine.cpu.simd import target;"
        "target.HOST = target.Target('wide', 16, 32, 'shifts'); sys.exit(pytest.main(sys.argv[1:]))"
    )
    command = [sys.executable, "-c", script, __file__, "-q", "-k", "int5", "--hypothesis-profile", "brief"]
    result = subprocess.run(command, capture_output=True, text=True, check=False)
    assert result.returncode == 0, result.stdout + result.stderr
