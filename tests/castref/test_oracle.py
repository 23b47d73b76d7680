import math
import subprocess
import sys
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from castref import flops, moe
from castref.ffn import ACTIVATIONS, GradedMatrix, LoPAGate, activate, dense_forward, gate_activations, sparse_forward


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


def graded(weights, entries, tokens=(), seed=0):
    random = np.random.default_rng(seed)
    thresholds = np.cumsum(random.random((*tokens, 3, entries)), axis=-2)
    return GradedMatrix(weights + random.standard_normal((3, *weights.shape)), thresholds)


def test_a_graded_layer_by_hand():
    """Each weight is its depth, times a power of ten in ``up``. An entry that equals a threshold does not exceed it."""
    depth, limits = np.arange(1, 4)[:, None, None], np.array([[1.0], [4], [9]]).repeat(4, axis=1)
    x, gate = np.array([1.0, 4, 9, 10]), GradedMatrix(depth * np.eye(4), limits)
    assert gate.depths([*x[:3], np.nan]).tolist() == gate.depths(-x).tolist() == [0, 1, 2, 3]
    assert gate_activations(x, gate, activation="relu").tolist() == [0, 4, 18, 30]
    up = GradedMatrix(10.0**depth * np.eye(4)[[0] * 4], 4 * limits)  # the depths are 0, 0, 2 and 2
    down = GradedMatrix(depth * np.eye(4), 1000 * limits - 1000)  # of the products 1,818 and 3,030, they are 1 and 2
    for forward in (sparse_forward, dense_forward):
        assert forward(x, gate, up, down, activation="relu", up_bias=1).tolist() == [0, 0, 1818, 6060]


def test_depth_0_of_lopa_s_v_leaves_g_x():
    gate = LoPAGate(np.ones((3, 1)), GradedMatrix(np.ones((3, 1, 2)), np.full((3, 2), np.inf)), np.ones(1))
    assert gate([1.0, 2.0]).tolist() == [1, 2, 1]


@given(layers(), st.none() | st.sampled_from(ACTIVATIONS), st.booleans(), st.booleans())
def test_graded_sparse_equals_dense_and_reads_only_each_entry_s_depth(layer, second, by_token, two_matrix):
    x, gate, up, down, options = layer
    (d_ff, d_model), tokens, lopa = up.shape, x.shape[:-1] * by_token, isinstance(gate, LoPAGate)
    first, up, down = (
        graded(gate.v if lopa else gate, d_model, tokens),
        graded(up, d_ff, tokens, 1),
        graded(down, d_ff, tokens, 2),
    )

    def forward(how, first, up, down):
        own_gate, own = replace(gate, v=first) if lopa else first, {"up_activation": second, "up_bias": 0.5}
        return how(x, own_gate, None if two_matrix else up, down, **options, **{} if two_matrix else own)

    def poisoned(matrix, entries, axis):
        read = [(matrix.depths(entries) == depth).reshape(-1, entries.shape[-1]).any(axis=0) for depth in (1, 2, 3)]
        return replace(matrix, weights=np.where(np.expand_dims(read, axis), matrix.weights, np.nan))

    expected = forward(dense_forward, first, up, down)
    product = gated = gate_activations(x, replace(gate, v=first) if lopa else first, **options)
    if not two_matrix:
        projected = sum((up.depths(gated) == depth) * (x @ up.weights[depth - 1].T) for depth in (1, 2, 3)) + 0.5
        product = (up.depths(gated) > 0) * gated * (activate(projected, second) if second else projected)
    found = forward(sparse_forward, poisoned(first, x, 1), poisoned(up, gated, 2), poisoned(down, product, 1))
    np.testing.assert_allclose(found, expected, rtol=1e-9, atol=1e-9, equal_nan=False)


@pytest.mark.parametrize("forward", [moe.sparse_forward, moe.dense_forward])
@given(count=st.integers(1, 6), seed=st.integers(0, 2**32), normalise=st.booleans(), data=st.data())
def test_shared_experts_add_to_a_mixture_of_the_others(forward, count, seed, normalise, data):
    """Each has the logistic function of its logit for a weight. Scales change no choice, and the router's input may."""
    active = data.draw(st.integers(1, count))
    shared, normal = data.draw(st.integers(0, active - 1)), np.random.default_rng(seed).standard_normal
    (x, read), weights, scales, routed = normal((2, 5, 4)), normal((count, 4)), normal(count), count - shared
    parts = normal((count, 7, 4)), normal((count, 7, 4)), normal((count, 4, 7))
    of_routed = moe.Router(weights[:routed], active - shared, normalise)(read)
    shares = np.hstack([of_routed, 1 / (1 + np.exp(-read @ weights[routed:].T))]) * scales
    expected = sum(share[:, None] * dense_forward(x, *own) for share, *own in zip(shares.T, *parts, strict=True))
    found = forward(x, moe.Router(weights, active, normalise, shared=shared, scales=scales), *parts, router_input=read)
    np.testing.assert_allclose(found, expected, rtol=1e-9, atol=1e-9)


@pytest.mark.parametrize(
    ("changes", "read", "message"),
    [
        ({"shared": 2}, (5, 4), "cannot share 2"),
        ({"scales": np.ones(2)}, (5, 4), "need as many scales"),
        ({}, (1, 4), "router_input has shape"),
    ],
)
def test_a_router_s_bad_extras_are_refused(changes, read, message):
    parts = np.ones((3, 7, 4)), np.ones((3, 7, 4)), np.ones((3, 4, 7))
    with pytest.raises(ValueError, match=message):
        moe.dense_forward(
            np.ones((5, 4)), moe.Router(np.ones((3, 4)), 2, **changes), *parts, router_input=np.ones(read)
        )


@pytest.mark.parametrize("forward", [moe.sparse_forward, moe.dense_forward])
@pytest.mark.parametrize("tokens", [(), (5,)])
def test_a_graded_expert_s_down_is_keyed_by_its_weighted_product_and_its_up_is_not(forward, tokens):
    normal = np.random.default_rng(0).standard_normal
    x, router = normal((5, 4)), moe.Router(normal((3, 4)), 2)
    parts = (
        graded(normal((3, 7, 4)), 12, tokens),
        graded(normal((3, 7, 4)), 21, tokens),
        graded(normal((3, 4, 7)), 21, tokens),
    )
    expected = np.zeros_like(x)
    for expert, weight in enumerate(router(x).T):
        gate, up, down = (GradedMatrix(p.weights[:, expert], np.split(p.thresholds, 3, axis=-1)[expert]) for p in parts)
        gated = gate_activations(x, gate)
        projected = sum((up.depths(gated) == depth) * (x @ up.weights[depth - 1].T) for depth in (1, 2, 3))
        expected += down(weight[:, None] * gated * projected)
    np.testing.assert_allclose(forward(x, router, *parts), expected, rtol=1e-9, atol=1e-9)


@pytest.mark.parametrize(
    ("weights", "thresholds", "message"),
    [
        ((2, 4, 4), np.zeros((3, 4)), "needs weights"),
        ((3, 4, 4), np.zeros(4), "needs weights"),
        ((3, 4, 4), np.zeros((3, 5)), r"must be \(3, 4\) or \(2, 3, 4\)"),
        ((3, 4, 4), np.zeros((1, 3, 4)), r"must be \(3, 4\) or \(2, 3, 4\)"),
        ((3, 4, 4), -np.ones((3, 4)), "0 or more"),
        ((3, 4, 4), np.full((3, 4), np.nan), "0 or more"),
        ((3, 4, 4), np.eye(3, 4), "must not fall"),
    ],
)
@pytest.mark.parametrize("forward", [sparse_forward, dense_forward])
def test_a_bad_graded_matrix_is_refused(forward, weights, thresholds, message):
    with pytest.raises(ValueError, match=message):
        forward(np.ones((2, 4)), np.eye(4), np.eye(4), GradedMatrix(np.ones(weights), thresholds))
