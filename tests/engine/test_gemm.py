import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from castref.testing import sizes
from castref_engine.checkpoint.formats import BF16, F32
from castref_engine.cpu.runtime.team import Team
from castref_engine.cpu.simd.target import HOST
from castref_engine.cpu.training.gemm import Gemm

EPS = np.finfo(np.float32).eps


def framed(values, transposed=False):
    """A view of the values, and the array of NaN that it lies in."""
    values = values.swapaxes(1, 2) if transposed else values
    frame = np.pad(values, 1, constant_values=np.nan).copy()
    view = frame[1:-1, 1:-1, 1:-1]
    return view.swapaxes(1, 2) if transposed else view, frame


@given(
    shape=st.tuples(st.integers(1, 3), sizes(40), sizes(300) | st.sampled_from([2048, 2049, 4500]), sizes(140)),
    transposed=st.tuples(st.booleans(), st.booleans()),
    add=st.booleans(),
    exact=st.booleans(),
    threads=st.integers(1, 5),
)
def test_products_match_numpy_and_stay_inside_their_arrays(shape, transposed, add, exact, threads):
    (stacks, m, k, n), random = shape, np.random.default_rng(shape)
    a, b, before = (random.standard_normal((stacks, *size), np.float32) for size in ((m, k), (k, n), (m, n)))
    (out, frame), alone = framed(before), before.copy()
    Gemm(Team(threads))(framed(a, transposed[0])[0], framed(b, transposed[1])[0], out, add, exact)
    x, y = (
        (BF16 if HOST.pair_dot and not exact else F32).round_activations(part).astype(np.float64) for part in (a, b)
    )
    assert np.all(np.abs(out - (x @ y + add * before)) <= 16 * EPS * (np.abs(x) @ np.abs(y) + np.abs(before)))
    assert np.isnan(frame).sum() == frame.size - out.size
    Gemm(Team(1))(a, b, alone, add, exact)
    assert np.array_equal(out, alone)


@pytest.mark.parametrize("b", [np.ones((3, 4), np.float32), np.ones((4, 4)), np.ones((8, 8), np.float32)[::2, ::2]])
def test_what_the_kernel_would_misread_is_refused(b):
    with pytest.raises(ValueError, match=r"cannot multiply|contiguous"):
        Gemm(Team(1))(np.ones((4, 4), np.float32), b, np.ones((4, 4), np.float32), False)
