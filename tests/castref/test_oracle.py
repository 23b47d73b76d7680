import math
import subprocess
import sys

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from castref import flops
from castref.ffn import ACTIVATIONS, LoPAGate, activate, dense_forward, gate_activations, sparse_forward


@st.composite
def layers(draw, activations=ACTIVATIONS):
    d_model, d_ff, rank = draw(st.integers(1, 9)), draw(st.integers(1, 23)), draw(st.none() | st.integers(1, 5))
    normal = np.random.default_rng(draw(st.integers(0, 2**32))).standard_normal
    gate = (
        normal((d_ff, d_model))
        if rank is None
        else LoPAGate(normal((d_ff, rank)), normal((rank, d_model)), normal(rank))
    )
    options = {"activation": draw(st.sampled_from(activations)), "threshold": 0.0}
    if options["activation"] in ("relu", "rs+"):
        options["threshold"] = draw(st.sampled_from([0.0, 0.7, 1e9, np.abs(normal(d_ff))]))
    x = normal((*draw(st.sampled_from([(), (0,), (3,), (2, 2)])), d_model))
    return x, gate, normal((d_ff, d_model)), normal((d_model, d_ff)), options


@given(layers(), st.none() | st.sampled_from(ACTIVATIONS))
def test_sparse_equals_dense(layer, second):
    *arrays, options = layer
    sparse, dense = (forward(*arrays, **options, up_activation=second) for forward in (sparse_forward, dense_forward))
    assert sparse.shape == arrays[0].shape
    np.testing.assert_allclose(sparse, dense, rtol=1e-9, atol=1e-9, equal_nan=False)


@given(layers(("relu", "rs+")), st.sampled_from([None, "rs+"]))
def test_dead_weights_are_not_read(layer, second):
    x, gate, up, down, options = layer
    expected = sparse_forward(x, gate, up, down, **options, up_activation=second)
    dead = (gate_activations(x, gate, **options) == 0).reshape(-1, len(up))
    down[:, (dead | (x.reshape(-1, x.shape[-1]) @ up.T <= 0) & bool(second)).all(axis=0)] = np.nan
    up[dead.all(axis=0)] = np.nan
    assert np.array_equal(sparse_forward(x, gate, up, down, **options, up_activation=second), expected)


def test_values_worked_by_hand():
    silu = 2 / (1 + math.exp(-2))
    assert sparse_forward([1, 2], [[2, 0], [0, -1]], [[1, 1], [5, 5]], [[1, 9], [-2, 9]]) == pytest.approx(
        [3 * silu, -6 * silu]
    )
    lopa = LoPAGate(u=np.array([[1], [0], [2]]), v=np.array([[3, 0]]), gain=np.array([0.5]), eps=0)
    assert lopa([-2, 7]).tolist() == [-2.5, 7, -3]
    values = [activate(-1, name) for name in ("silu", "gelu", "gelu_tanh", "relu", "rs+")]
    assert values == pytest.approx([-0.268941, -0.158655, -0.158808, 0, 0], abs=1e-6)
    assert activate([1, 2, 3], "relu", 2).tolist() == [0, 0, 3]


@pytest.mark.parametrize("forward", [dense_forward, sparse_forward])
def test_types_and_nan(forward):
    ones = np.ones((2, 2))
    for dtype in (np.float16, np.float32, np.float64):
        assert forward(np.ones(2, dtype), ones, ones, ones).dtype == dtype
    assert np.isnan(forward(np.ones(2), ones * np.nan, -ones, ones, up_activation="relu")).all()


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"down": np.ones((3, 2))}, r"down \(3, 2\)"),
        ({"x": np.ones(5)}, r"x \(5,\)"),
        ({"threshold": np.ones(2)}, r"\(3,\); got \(2,\)"),
        ({"threshold": -1}, "0 or more"),
        ({"threshold": 1, "activation": "silu"}, "takes no threshold"),
        ({"up_activation": "swish"}, "unknown up_activation 'swish'"),
    ],
)
def test_errors_name_the_cause(changes, message):
    with pytest.raises(ValueError, match=message):
        sparse_forward(
            **{"x": np.ones(2), "gate": np.ones((3, 2)), "up": np.ones((3, 2)), "down": np.ones((2, 3))} | changes
        )


def test_the_oracle_needs_numpy_alone():
    code = "import sys, castref.ffn; print(sorted({'numba', 'castref_engine'} & set(sys.modules)))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "[]"


def test_speedups_of_the_paper():
    assert [flops.speedup(64, 99, s) for s in (0.9, 0.95, 0.896)] == pytest.approx([2.50, 2.73, 2.48], abs=0.005)
    assert [flops.speedup(3072, 8192, s, rank=384) for s in (0.9, 1)] == pytest.approx([6.02, 13.6], rel=0.003)
    assert flops.speedup(2048, 6144, 0.896, rank=256, lopa_d_ff=6144) == pytest.approx(8.01, abs=0.005)
    assert flops.lopa_width(2560, 7168, 400) == 9787
    assert flops.multiply_adds(2560, 9787, 0.9, rank=400)[:2] == pytest.approx((4.9e6, 2.5e6), rel=0.01)
    with pytest.raises(ValueError, match="sparsity"):
        flops.speedup(8, 8, 1.5)


def test_each_site_zeroes_magnitudes_up_to_its_threshold_and_spares_their_weights():
    nan = np.nan
    gate = [[nan, 1, 0], [nan, -1, 0], [nan, 0, 1], [nan, 1, 1]]  # gives 2, -2, 3, 5, and then its bias
    up = [[nan, nan, nan], [nan, nan, nan], [-2, 0, 0], [1, 1, 1]]  # gives -2 and 6, from the whole input
    down = [[nan, nan, nan, 1], [nan, nan, nan, 0], [nan, nan, nan, -1]]
    options = {"activation": "relu", "input_threshold": 1, "activation_threshold": [2, 0, 0, 0], "product_threshold": 6}
    options |= {"gate_bias": [0, 0, 0, 1], "up_bias": [0, 0, 0, 2], "down_bias": 0.5}
    assert sparse_forward([1, 2, 3], gate, up, down, **options).tolist() == [48.5, 0.5, -47.5]
    assert dense_forward([1, 2, 3], *map(np.nan_to_num, (gate, up, down)), **options).tolist() == [48.5, 0.5, -47.5]


@pytest.mark.parametrize("name", ["input_threshold", "activation_threshold", "product_threshold"])
@pytest.mark.parametrize("value", [-1, np.nan, [1, 2]])
def test_a_site_s_bad_threshold_is_refused_by_name(name, value):
    with pytest.raises(ValueError, match=name):
        sparse_forward(np.ones(3), np.ones((4, 3)), np.ones((4, 3)), np.ones((3, 4)), **{name: value})
