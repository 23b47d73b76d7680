"""The properties that hold the mixtures' kernels to the oracle, on any device."""

from dataclasses import replace

import numpy as np
from hypothesis import assume
from hypothesis import strategies as st

import ffn_cases
from castref import moe, testing
from castref_engine.checkpoint.formats import F32, FORMATS, Matrix
from castref_engine.features import Experts
from castref_engine.feedforward import FeedForwardWeights


@st.composite
def cases(draw, dtype, *, rounds, max_tokens=9, extras=False):
    """With ``extras``, there may be shared experts, and a router with a norm and scales."""
    count, units, d_model = draw(st.integers(1, 9)), draw(testing.sizes(70)), draw(testing.sizes(70))
    kind = draw(st.sampled_from([(True, "softmax"), (False, "softmax"), (False, "rs+")]))
    active = draw(st.integers(1, count))
    experts = Experts(count, active, *kind, draw(st.integers(0, active - 1)) if extras else 0)
    random = np.random.default_rng(draw(st.integers(0, 2**32)))
    *matrices, router = (
        random.standard_normal((rows, d_model)) / d_model**0.5 for rows in [count * units] * 3 + [count]
    )
    weights = FeedForwardWeights(
        *ffn_cases.unit_matrices(FORMATS[dtype], *matrices),
        np.float32(random.random(count * units) * draw(st.sampled_from([0, 2, 100]))),
        router=Matrix.encode(router, F32),
        experts=experts,
    )
    x = random.standard_normal((draw(st.integers(1, max_tokens)), d_model), np.float32)
    if extras and draw(st.booleans()):
        gains, scales = (np.float32(random.uniform(0.5, 2, size)) for size in (d_model, count))
        weights = replace(weights, router_norm=gains, expert_scales=scales)
    logits = router_input(weights, x) @ router.T
    assume(np.diff(np.sort(np.pad(logits, ((0, 0), (0, 1)))), axis=1).min() > 1e-4)  # no choice is near a tie
    return ffn_cases.Case(weights, x, rounds)


def router_input(weights, x):
    return x if weights.router_norm is None else x / np.sqrt(np.mean(x**2, axis=1, keepdims=True)) * weights.router_norm


def router_of(weights):
    experts, scales = weights.experts, 1.0 if weights.expert_scales is None else weights.expert_scales
    return moe.Router(
        weights.router.decode(), experts.active, experts.normalise, experts.scores, experts.shared, scales
    )


def routed(case):
    return router_of(case.weights)(router_input(case.weights, case.x))


def check(open_layer, case):
    """Each token's output is that of a plain layer with its experts' weights in ``down``, and reads no others."""
    w, plain, by_unit = case.weights, case.decoded(), np.repeat(routed(case), case.weights.expert_units, axis=1)
    layer = open_layer([w])
    y = layer(case.x)
    for found in (y, layer(case.x, dense=True)):
        for x, row, scale, error in zip(case.x, found, by_unit, case.down_error(by_unit), strict=True):
            tolerance = replace(case.tolerance, operands=case.tolerance.operands + 2e-5)  # the router's own rounding
            ffn_cases.assert_within(row[None], replace(plain, x=x[None], down=plain.down * scale), tolerance, error)
    taken, (live, _) = by_unit.any(axis=0), plain.needed_rows(case.tolerance)
    up, down = (ffn_cases.with_nan(matrix, ~(taken & live)) for matrix in (w.up, w.down))
    poisoned = replace(w, gate=ffn_cases.with_nan(w.gate, ~taken), up=up, down=down)
    assert np.array_equal(y, open_layer([poisoned])(case.x))
    assert np.array_equal(y, np.concatenate([layer(x[None]) for x in case.x]))
    assert np.isnan(layer(case.x * np.nan)).all()


def check_the_earlier_expert_wins_a_tie(open_layer):
    """Each expert has one unit, which writes to a column of its own. The router's logits are exact integers."""
    x, logits = np.eye(1, 5, dtype=np.float32), np.array([1, 2, 3, 2, 2])
    ones, _, down = ffn_cases.unit_matrices(F32, np.ones((5, 5)), np.ones((5, 5)), np.eye(5))
    router = Matrix.encode(logits[:, None] * x, F32)
    for active, taken in [(2, [1, 2]), (3, [1, 2, 3])]:
        weights = FeedForwardWeights(
            ones, ones, down, np.zeros(5, np.float32), router=router, experts=Experts(5, active)
        )
        assert np.flatnonzero(open_layer([weights])(x)[0] > 0).tolist() == taken
