"""The CPU's thinned feed-forward steps against `castref.ffn` and `castref.moe`, whole and shared among ranks."""

from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import tiny
from castref import ffn, reference, testing
from castref_engine.checkpoint.base import Checkpoint
from castref_engine.checkpoint.formats import FORMATS, GROUP, GroupedFormat, Matrix, to_bf16
from castref_engine.cpu.feedforward import CpuFeedForward
from castref_engine.errors import CastrefError
from castref_engine.features import Experts
from castref_engine.feedforward import FeedForwardWeights
from castref_engine.world import World

SITES = ("input_threshold", "activation_threshold", "product_threshold")
layouts = {"threads": st.integers(1, 4), "ranks": st.integers(1, 3), "tokens": st.integers(1, 9)}


def layer_config(d_model, units, experts=None, **changes):
    sizes = {"d_model": d_model, "d_ff": units * (experts.count if experts else 1), "n_layers": 1}
    return tiny.config(**sizes, experts=experts, **{"thinned": True, "ffn_bias": True} | changes)


def stored_layer(checkpoint):
    return FeedForwardWeights.read(checkpoint.config, lambda part: checkpoint.read(f"layers.0.{part}"))


def plain_parts(checkpoint):
    return {spec.part: np.float64(checkpoint.read_float(spec.name)) for spec in checkpoint.config.layer_tensors(0)}


def computed(checkpoint, x, threads, ranks):
    """The sum of what each rank computes."""
    config, world, total = checkpoint.config, World(), np.zeros_like(x)
    world.size = min(ranks, config.n_experts if config.experts else config.d_ff)
    for rank in range(world.size):
        world.rank = rank
        layer = CpuFeedForward([stored_layer(checkpoint).share(world)], threads, len(x))
        y = layer(x)
        assert np.array_equal(y, layer(x, dense=True))
        assert np.array_equal(y, np.concatenate([layer(token[None]) for token in x]))
        total += y
    return total


@st.composite
def configs(draw):
    kind = draw(st.sampled_from(["standard", "lopa", "experts"]))
    changes = {"activation": draw(st.sampled_from(ffn.ACTIVATIONS)), "ffn_bias": draw(st.booleans())}
    if kind == "experts":
        count, scores = draw(st.integers(1, 5)), draw(st.sampled_from(["softmax", "rs+"]))
        changes["experts"] = Experts(count, draw(st.integers(1, count)), False, scores)
    else:
        changes["up_activation"] = draw(st.sampled_from([None, "rs+", "gelu"]))
        changes["gate_rank"] = draw(st.integers(2, 40)) if kind == "lopa" else None
    return layer_config(draw(testing.sizes(150)), draw(testing.sizes(150)), **changes)


@given(config=configs(), thinning=st.sampled_from([0, 1, 1, 3, 1e9]), seed=st.integers(0, 2**32), **layouts)
def test_floats_equal_the_oracle(config, thinning, seed, threads, ranks, tokens):
    checkpoint = tiny.checkpoint(config, seed=seed, threshold=0.5, thinning=thinning)
    x, parts = (
        np.random.default_rng(seed).standard_normal((tokens, config.d_model), np.float32),
        plain_parts(checkpoint),
    )
    below, expected, above = (
        reference._feed_forward(config, parts | {name: parts[name] * scale for name in (*SITES, "threshold")}, x)
        for scale in (1 - 1e-4, 1, 1 + 1e-4)
    )
    clear = (below == above).all(axis=1)  # of every threshold
    y = computed(checkpoint, x, threads, ranks)
    assert np.isfinite(y).all()
    np.testing.assert_allclose(y[clear], expected[clear], rtol=1e-4, atol=1e-4)


def exactly(integers, format):
    """Small integers as a matrix that holds them with no rounding."""
    if not isinstance(format, GroupedFormat):
        return Matrix.encode(integers, format)
    codes = np.uint8(np.pad(integers, ((0, 0), (0, -integers.shape[1] % GROUP))) + format.zero)
    return Matrix(format, format.pack(to_bf16(np.ones(codes[:, ::GROUP].shape)), codes), integers.shape[1])


def integer_checkpoint(config, format, live, random):
    """Weights from -1 to 1, and thresholds that many values equal. ``live`` is "all", "some" or "none"."""
    arrays = {name: random.integers(-1, 2, spec.shape) for name, spec in config.tensors.items()}
    parts = {spec.part: arrays[spec.name] for spec in config.layer_tensors(0)}
    for name in ("threshold", "attention_input_threshold", "attention_output_threshold"):
        parts[name][:] = 0
    for site, largest in zip(SITES, (1, 3, 6), strict=True):
        drawn = random.integers(0, largest + 1, parts[site].shape)
        parts[site][:] = {"all": 0, "some": drawn, "none": 1 << 20}[live]
    if live == "all":
        parts["gate_bias"][:] = parts["up_bias"][:] = config.d_model + 1
    if config.experts:  # each has a twin with its score, so that the two taken weigh exactly a half
        parts["router"][1::2] = parts["router"][::2]

    def source(name):
        spec = config.tensors[name]
        if spec.quantised:
            return replace(exactly(spec.orientation.to_stored(arrays[name]), format), orientation=spec.orientation)
        # Integer products come back through a scale, which may miss a tie by a last bit.
        off_ties = isinstance(format, GroupedFormat) and spec.part in SITES[1:]
        return np.float32(arrays[name] + 0.25 * off_ties)

    return Checkpoint(config, format, source)


@pytest.mark.parametrize("dtype", FORMATS)
@given(
    d_model=testing.sizes(100),
    units=testing.sizes(150),
    experts=st.sampled_from([None, None, Experts(4, 2), Experts(6, 1)]),
    live=st.sampled_from(["all", "some", "some", "none"]),
    seed=st.integers(0, 2**32),
    **layouts,
)
def test_integers_that_tie_with_their_thresholds_become_zero(
    dtype, d_model, units, experts, live, seed, threads, ranks, tokens
):
    config, random = layer_config(d_model, units, experts, activation="relu"), np.random.default_rng(seed)
    checkpoint = integer_checkpoint(config, FORMATS[dtype], live, random)
    x, parts = np.float32(random.choice([-1, 1], (tokens, d_model))), plain_parts(checkpoint)
    expected = reference._feed_forward(config, parts, x)
    # Other formats may round each factor of down's rows, by a part in 256 of the largest.
    gates = ffn.thin(x, parts["input_threshold"]) @ parts["gate"].T + parts["gate_bias"]
    largest = np.abs(gates * (x @ parts["up"].T + parts["up_bias"])).max()
    slack = 0 if dtype == "f32" else largest / 256 * 2 * np.sqrt(config.d_ff)
    np.testing.assert_allclose(computed(checkpoint, x, threads, ranks), expected, rtol=0, atol=slack)
    if experts is None:
        gated = ffn.thin(ffn.activate(gates[0], "relu"), parts["activation_threshold"])
        product = ffn.thin(gated * (parts["up"] @ x[0] + parts["up_bias"]), parts["product_threshold"])
        layer = CpuFeedForward([stored_layer(checkpoint)], threads)
        layer(x[:1])
        assert layer.take_counts() == (np.sum(gated == 0), np.count_nonzero(gated), np.count_nonzero(product))


@pytest.mark.parametrize("dtype", ["int4", "int5"])
@pytest.mark.parametrize("changes", [{}, {"gate_rank": 37}, {"experts": Experts(5, 3)}], ids=str)
@pytest.mark.parametrize("ranks", [1, 3])
def test_column_scales_reach_every_thread_rank_and_expert(dtype, changes, ranks):
    checkpoint = tiny.checkpoint(layer_config(141, 205, activation="silu", **changes), dtype, thinning=0)
    x = np.random.default_rng(0).standard_normal((5, 141), np.float32)
    expected = reference._feed_forward(checkpoint.config, plain_parts(checkpoint), x)
    assert np.std(computed(checkpoint, x, 2, ranks) - expected) < 0.03 * np.std(expected)


@pytest.mark.parametrize("dtype", FORMATS)
@pytest.mark.parametrize("kept", [[(0, 64), (64, 128), (128, 205)], [(0, 32), (0, 60), (32, 60)]])
def test_a_rank_keeps_only_the_groups_of_the_gate_that_hold_its_units(dtype, kept):
    whole, world = stored_layer(tiny.checkpoint(layer_config(5, kept[-1][1]), dtype)), World()
    world.size = 3
    for rank, (start, stop) in enumerate(kept):
        world.rank = rank
        assert np.array_equal(whole.share(world).gate.decode(), whole.gate.decode()[:, start:stop])


@pytest.mark.parametrize(
    ("changes", "blamed"),
    [
        ({"up_bias": None}, "needs up_bias"),
        ({"product_threshold": np.zeros(6)}, "needs product_threshold"),
        (dict.fromkeys(SITES), "input-major"),
    ],
)
def test_parts_that_do_not_fit_together_are_refused(changes, blamed):
    with pytest.raises(CastrefError, match=blamed):
        replace(stored_layer(tiny.checkpoint(layer_config(5, 7))), **changes)
