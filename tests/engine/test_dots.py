"""`dot`, the products of a matrix's listed rows with tokens, on its own."""

import ctypes

import numpy as np
import pytest

from castref_engine.checkpoint.formats import FORMATS, Matrix
from castref_engine.cpu.kernels.matrix import Weights
from castref_engine.cpu.kernels.tiles import PANEL_COLUMNS
from castref_engine.cpu.runtime.records import Rows


def run(address, *arguments):
    words = [each.ctypes.data if isinstance(each, np.ndarray) else each for each in arguments]
    ctypes.CFUNCTYPE(None, *[ctypes.c_int64] * len(words))(address)(*words)


def products(weights, rows, x):
    prepared, out = Rows.zeros(len(x), weights.columns + PANEL_COLUMNS), Rows.zeros(len(x), len(rows))
    for values, own in zip(x, prepared.data, strict=True):
        run(weights.kernels.prepare, values, weights.columns, own)
    listed = (weights.address, weights.stride, weights.stored_columns, rows, len(rows))
    kernel = weights.kernels.dot_one if len(x) == 1 else weights.kernels.dot
    run(kernel, *listed, prepared.data, 4 * prepared.stride, len(x), out.data, 4 * out.stride)
    assert not out.data[:, len(rows) :].any()
    return out.data[:, : len(rows)]


@pytest.mark.parametrize("dtype", ["int8", "int5", "int4"])
@pytest.mark.parametrize(("listed", "columns"), [(1, 5), (6, 1152), (33, 1153), (71, 4700)])
def test_every_tile_gives_the_twin_and_the_bits_of_a_lone_token(dtype, listed, columns):
    """Fifteen tokens take a tile of each width, and long rows are summed in several pieces."""
    random, format = np.random.default_rng(columns), FORMATS[dtype]
    matrix = Matrix.encode(random.standard_normal((2 * listed, columns), np.float32), format)
    rows = np.sort(random.permutation(2 * listed)[:listed]).astype(np.int32)
    x, weights = random.standard_normal((15, columns), np.float32), Weights.of(matrix)
    found, rounded, decoded = products(weights, rows, x), np.float64(format.round_activations(x)), matrix.decode(rows)
    assert np.all(np.abs(found - rounded @ decoded.T) <= 1e-6 * np.abs(rounded) @ np.abs(decoded.T))
    assert np.array_equal(found, np.concatenate([products(weights, rows, own[None]) for own in x]))
