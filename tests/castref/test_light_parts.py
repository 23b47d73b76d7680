"""The parts of a light cast: GPTQ, frozen weights, and the trainer at the five sites."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import decoder_cases
import tiny
from castref import reference, testing
from castref.casting.gptq import Hessian, quantise_input_major, quantise_output_major
from castref.casting.importance import measure
from castref.casting.level import Probe
from castref.train.losses import CrossEntropy
from castref.train.network.frozen import FrozenWeights
from castref.train.network.transformer import Network
from castref.train.ops.cpu import CpuOps
from castref.train.ops.plain import Ops
from castref.train.recipes import Recipe
from castref_engine.checkpoint.formats import FORMATS, GROUP, INT4, INT5, Matrix, from_bf16
from castref_engine.config import ACTIVATIONS
from castref_engine.cpu.decoder import CpuDecoder
from castref_engine.features import Experts
from castref_engine.world import ALONE, World

PLAIN, FUSED = Ops(), CpuOps(2)
THINNED = {"thinned": True, "first_unthinned": True, "ffn_bias": True, "qkv_bias": True, "activation": "silu"}
CONFIGS = {
    "plain": tiny.config(**THINNED),
    "first-thinned": tiny.config(**THINNED | {"first_unthinned": False, "activation": "rs+"}),
    "lopa": tiny.config(**THINNED, gate_rank=7, up_activation="rs+"),
    "experts": tiny.config(**THINNED, d_ff=3 * 37, experts=Experts(3, 2)),
    **{name: tiny.config(**THINNED | features) for name, features in tiny.FEATURES.items()},
}
IDS = decoder_cases.tokens(30)
seeds = st.integers(0, 2**32)


def correlated(random, tokens, inputs):
    return (
        random.standard_normal((tokens, inputs))
        @ (random.standard_normal((inputs, inputs)) * 0.9 ** np.arange(inputs)).T
    )


def textbook_gptq(weights, moments, order, steps, format):
    """As the paper has it: after each input, the rest move along that input's row of the inverse of what is left."""
    weights, inverse = weights.astype(np.float64), np.linalg.inv(moments)
    for row in order:
        rounded = np.clip(np.rint(weights[row] / steps[row]), -format.zero, format.zero - 1) * steps[row]
        weights -= np.outer(inverse[:, row] / inverse[row, row], weights[row] - rounded)
        inverse -= np.outer(inverse[:, row], inverse[row]) / inverse[row, row]
    return weights


@pytest.mark.parametrize("format", [INT4, INT5], ids=["int4", "int5"])
@pytest.mark.parametrize("input_major", [False, True])
@pytest.mark.parametrize(("inputs", "outputs"), [(1, 3), (45, 70), (161, 33)])
def test_gptq_is_the_textbook_s_and_beats_plain_rounding(format, input_major, inputs, outputs):
    random = np.random.default_rng(0)
    x, weights = correlated(random, 2000, inputs), random.standard_normal((inputs, outputs)).astype(np.float32)
    moments = x.T @ x
    calibration = Hessian.of(PLAIN, moments.astype(np.float32), 0.05)
    stored = weights if input_major else weights.T
    matrix = (
        quantise_input_major(PLAIN, stored, [calibration], format, False)
        if input_major
        else quantise_output_major(PLAIN, stored, calibration, format)
    )
    steps = np.repeat(from_bf16(format.scales(matrix.data)), GROUP, axis=1)[:, : matrix.columns]
    ours, steps, plain = (
        a if input_major else a.T for a in (matrix.decode(), steps, Matrix.encode(stored, format).decode())
    )
    np.fill_diagonal(moments, calibration.diagonal)
    assert np.mean(np.abs(ours - textbook_gptq(weights, moments, calibration.order, steps, format)) < 1e-4) > 0.97
    assert np.std(x @ (ours - weights)) < (0.7 if inputs > 1 else 1.2) * np.std(x @ (plain - weights))


def test_gptq_gives_experts_the_column_scales_of_plain_rounding_and_gains_by_them():
    random = np.random.default_rng(0)
    x, weights = correlated(random, 500, 45), np.float32(random.standard_normal((90, 70)) * random.lognormal(size=70))
    calibrations = [Hessian.of(PLAIN, np.float32(x.T @ x), 0.05)] * 2
    without, scaled = (quantise_input_major(PLAIN, weights, calibrations, INT4, each) for each in (False, True))
    plain = Matrix.encode(weights, FORMATS["f32"]).to(INT4, column_scaled=True)
    assert scaled.column_scales == pytest.approx(plain.column_scales)
    errors = [np.std(x @ (matrix.decode() - weights).reshape(2, 45, 70)) for matrix in (scaled, without, plain)]
    assert errors[0] < 0.8 * min(errors[1:])


def test_ranks_that_round_differently_choose_by_the_first_one_s_kl(monkeypatch):
    network, world = tiny.network(tiny.checkpoint(tiny.config())), World()
    monkeypatch.setattr(world, "gather", lambda own: [0.25 * (len(IDS) - 1), own])
    assert Probe(network, [IDS], world).kl(network) == 0.25


def test_measures_do_not_depend_on_how_the_windows_are_divided():
    network = Network(FrozenWeights.of(Ops(np.float64), tiny.checkpoint(tiny.config(activation="silu"))))
    windows = np.random.default_rng(0).integers(67, size=(5, 9))
    whole, uneven = (measure(network, batches, ALONE, False) for batches in ([windows], [windows[:1], windows[1:]]))
    for site, fisher in whole.fisher.items():
        assert uneven.fisher[site] == pytest.approx(fisher, rel=1e-5)
        assert uneven.mean_square[site] == pytest.approx(whole.mean_square[site], rel=1e-5)


def test_gptq_takes_inputs_that_were_never_lit_and_weights_of_zero():
    weights = np.random.default_rng(0).standard_normal((40, 40)).astype(np.float32)
    weights[3], weights[:, 5] = 0, 0
    calibration = Hessian.of(PLAIN, np.zeros((40, 40), np.float32), 0.05)
    by_input = [
        quantise_input_major(PLAIN, weights, [calibration], INT4, column_scaled) for column_scaled in (False, True)
    ]
    for matrix in (*by_input, quantise_output_major(PLAIN, weights, calibration, INT4)):
        rounded = matrix.decode()
        assert np.std(rounded - weights) < 0.1
        assert not rounded[3].any()


@pytest.mark.parametrize("name", CONFIGS)
def test_the_trainer_thins_as_the_reference_does_and_counts_as_the_decoder_does(name):
    checkpoint = tiny.checkpoint(CONFIGS[name], threshold=0.5)
    decoder = CpuDecoder(checkpoint, 1)
    decoder.prefill(sequence := decoder.new_sequence(), IDS)
    assert sequence.read < 0.9
    for network in (tiny.network(checkpoint), Network(FrozenWeights.of(Ops(np.float64), checkpoint))):
        logits = np.concatenate(list(network.logits(network.last_residual(IDS[None]))))
        assert logits == pytest.approx(reference.logits(checkpoint, IDS), abs=2e-5)
        thinning = network.parameters.sparsifier
        weights = thinning.weights_read(thinning.take_live(ALONE))
        assert weights / checkpoint.source_weights == pytest.approx(sequence.read, abs=1e-3)


@pytest.mark.parametrize("name", CONFIGS)
def test_gradients_through_thresholds_and_biases_match_finite_differences(name):
    testing.check_gradient(Recipe("one loss", (CrossEntropy(),)), CONFIGS[name])


@pytest.mark.parametrize("name", CONFIGS)
@pytest.mark.parametrize("dtype", ["bf16", "int4"])
def test_frozen_weights_get_the_vectors_gradients_that_trained_ones_get(name, dtype):
    checkpoint, found = tiny.checkpoint(CONFIGS[name], dtype, threshold=0.5), []
    for network in (Network(FrozenWeights.of(Ops(np.float64), checkpoint)), tiny.network(checkpoint)):
        found.append(network.parameters.views(np.zeros_like(network.parameters.values)))
        network.add_gradient(IDS.reshape(2, -1), [CrossEntropy()], found[-1])
    assert found[0]["layers.0.gate_bias"].any()
    for key, gradient in found[0].items():
        assert gradient == pytest.approx(found[1][key], abs=1e-9)


@given(st.sampled_from(list(FORMATS.values())), st.integers(1, 5), testing.sizes(200), seeds)
def test_widening_gives_the_weights_that_a_format_defines(format, rows, columns, seed):
    matrix = Matrix.encode(np.random.default_rng(seed).standard_normal((rows, columns)).astype(np.float32), format)
    assert np.array_equal(FUSED.dequantise(matrix), matrix.decode())
    if format in (INT4, INT5):
        scaled = matrix.to(FORMATS["f32"]).to(format, column_scaled=True)
        assert np.array_equal(FUSED.dequantise(scaled), scaled.decode())


@given(st.integers(1, 3), st.integers(1, 4), testing.sizes(70), st.sampled_from([0, 1, 9]), st.integers(0, 1), seeds)
def test_fused_thinning_matches_plain_with_ties_and_nan(sequences, length, size, limit, first, seed):
    random = np.random.default_rng(seed)
    x = random.choice([*range(-3, 4), np.nan], (sequences, length, size)).astype(np.float32)
    threshold = (limit * random.integers(1, 3, size)).astype(np.float32)
    (ours, our_count), (plain, count) = (ops.sparsify(x, threshold, first) for ops in (FUSED, PLAIN))
    assert np.array_equal(ours, plain, equal_nan=True)
    assert our_count == count
    rows, live = ours.reshape(-1, size), random.standard_normal((sequences * length, size)).astype(np.float32)
    assert np.array_equal(FUSED.where_live(rows, live, -7.0), PLAIN.where_live(rows, live, -7.0))


@pytest.mark.parametrize("name", ACTIVATIONS)
def test_the_fused_activation_matches_plain(name):
    g, threshold = np.random.default_rng(0).standard_normal((3, 37), np.float32), np.full(37, 0.3, np.float32)
    assert FUSED.activate(name, g, threshold) == pytest.approx(PLAIN.activate(name, g, threshold), abs=1e-6)
