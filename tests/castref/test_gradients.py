"""Hand-written gradients against float64 finite differences."""

import numpy as np
import pytest

import tiny
from castref import ffn
from castref.testing import check_gradient
from castref.train.losses import CrossEntropy, Divergence, GateL1, LoadBalance, ResidualMatch, RouterL1
from castref.train.network import delta_rule, layers
from castref.train.ops.plain import AdamStep, Ops
from castref.train.optimisers import Muon, orthogonalise
from castref.train.recipes import Recipe
from castref.train.trainer import Plan, Trainer
from castref_engine.features import Experts

WINDOWS = np.random.default_rng(0).integers(67, size=(5, 8))
MODELS = [
    *({"activation": name} for name in ffn.ACTIVATIONS),
    {"tied_embeddings": False, "n_kv_heads": 6},
    {"qkv_bias": True, "attention_out_bias": True, "qk_norm": True, "windows": (3, None)},
    {"gate_rank": 5, "up_activation": "rs+"},
    {"gate_rank": 3, "up_activation": "gelu", "d_ff": 11},
]
MIXTURES = [Experts(5, 2), Experts(3, 1, False), Experts(9, 4, False, "rs+"), Experts(5, 3, False, shared=1)]


def gradient_of(student, teacher, losses, **options):
    flat = np.zeros_like(student.parameters.values)
    value, run = student.add_gradient(WINDOWS[:2], losses, student.parameters.views(flat), teacher, **options)
    return value, flat, run.dead


@pytest.mark.parametrize("changes", MODELS, ids=str)
@pytest.mark.parametrize("loss", [CrossEntropy(), Divergence(), ResidualMatch(), GateL1(0.7)], ids=repr)
def test_every_gradient_matches_finite_differences(changes, loss, monkeypatch):
    monkeypatch.setattr(Ops, "head_tokens", 5)
    check_gradient(Recipe("one loss", (loss,)), tiny.config(**changes))


@pytest.mark.parametrize("name", tiny.FEATURES)
def test_the_gradients_of_each_family_s_features_match_finite_differences(name, monkeypatch):
    monkeypatch.setattr(delta_rule, "CHUNK", 2)
    check_gradient(Recipe("two losses", (Divergence(), ResidualMatch())), tiny.light_config(**tiny.FEATURES[name]))


@pytest.mark.parametrize("length", [1, 2, 37, 64, 150])
def test_the_delta_rule_s_chunks_give_what_single_tokens_do(length, monkeypatch):
    random = np.random.default_rng(length)
    q, k, v, writing, decays, d_out = (random.random((2, length, 3, size)) for size in (5, 5, 7, 1, 1, 7))
    inputs = q - 0.5, k / np.linalg.norm(k, axis=3, keepdims=True), v, writing, -50 * decays**40

    def results():
        rule = delta_rule.DeltaRule(Ops(np.float64), *inputs)
        return np.concatenate([rule.outputs(), *rule.backward(d_out)], axis=3)

    chunked = results()
    monkeypatch.setattr(delta_rule, "CHUNK", 1)
    assert chunked == pytest.approx(results(), abs=1e-10)


@pytest.mark.parametrize("experts", MIXTURES, ids=repr)
@pytest.mark.parametrize("loss", [CrossEntropy(), GateL1(0.7), LoadBalance(), RouterL1(0.3)], ids=repr)
def test_a_mixture_s_gradients_match_finite_differences(experts, loss):
    check_gradient(Recipe("one loss", (loss,)), tiny.config(experts=experts))


@pytest.mark.parametrize("changes", MODELS, ids=str)
def test_the_forward_pass_matches_the_oracle(changes):
    config = tiny.config(**changes)
    parameters = tiny.network(tiny.checkpoint(config, threshold=0.5)).parameters
    w = parameters.layers[0]
    threshold = parameters.thresholds[0]
    x = np.random.default_rng(0).standard_normal((7, 26))
    y, saved = layers.feed_forward(parameters.ops, config, w, x, lambda g: threshold)
    gate = ffn.LoPAGate(w["gate_u"], w["gate_v"], w["gate_gain"]) if config.gate_rank else w["gate"]
    options = {"activation": config.activation, "up_activation": config.up_activation, "threshold": threshold}
    assert y - x == pytest.approx(ffn.sparse_forward(saved.normed, gate, w["up"], w["down"].T, **options), abs=1e-12)


@pytest.mark.parametrize("name", ["plain", "delta-net", "shared-kv", "side-by-side"])
def test_recomputing_gives_the_same_gradient(name):
    student = tiny.network(tiny.checkpoint(tiny.config(**tiny.FEATURES.get(name, {})), threshold=0.5))
    kept, recomputed = (gradient_of(student, None, [CrossEntropy()], recompute=flag)[1] for flag in (False, True))
    assert np.array_equal(kept, recomputed)


@pytest.mark.parametrize("recipe", ["distill", "paper"])
def test_unequal_micro_batches_train_as_one_batch(recipe):
    def trained(micro_batch):
        student, teacher = (tiny.network(tiny.checkpoint(tiny.config(activation=name))) for name in ("rs+", "silu"))
        trainer = Trainer(student, teacher, Recipe.named(recipe), Plan(3, 5, 7, micro_batch, 1e-2, 0.9))
        return [trainer.step((WINDOWS + step) % 67).loss for step in range(3)], student.parameters.values

    (losses, values), (expected_losses, expected) = trained(2), trained(5)
    assert losses == pytest.approx(expected_losses, rel=1e-9)
    assert values == pytest.approx(expected, abs=1e-7)


@pytest.mark.parametrize("shape", [(2, 30, 9), (1, 9, 30)])
def test_muon_keeps_the_singular_vectors_and_evens_out_their_values(shape):
    stack, result = np.random.default_rng(0).standard_normal(shape), np.ones(shape)
    orthogonalise(Ops(np.float64), stack, 3.0, result)
    u, _, vt = np.linalg.svd(stack, full_matrices=False)
    core = u.swapaxes(1, 2) @ (result - 1) @ vt.swapaxes(1, 2) / 3
    assert np.all(np.abs(core - np.eye(9)) <= 1e-9 + 0.33 * np.eye(9))


@pytest.mark.parametrize("shape", [(2, 31, 9), (1, 9, 31), (2, 9, 11), (1, 7, 1)])
def test_muon_s_rounds_apply_the_quintic_five_times_to_each_singular_value(shape):
    stack, result = np.random.default_rng(0).standard_normal(shape), np.zeros(shape)
    orthogonalise(Ops(np.float64), stack, -2.0, result)
    u, values, vt = np.linalg.svd(stack, full_matrices=False)
    values /= np.linalg.norm(values, axis=1, keepdims=True)
    for _ in range(5):
        values = 3.4445 * values - 4.7750 * values**3 + 2.0315 * values**5
    assert result == pytest.approx(-2 * (u * values[:, None]) @ vt, abs=1e-9)


def test_the_residual_loss_spares_directions_of_high_variance_and_tames_outliers():
    ops, random = Ops(np.float64), np.random.default_rng(0)
    stream = random.standard_normal((4000, 3)) * [10, 1, 1]
    loss = ResidualMatch(1.0).calibrated(ops, [[stream, stream]])

    def value(error, layer=0):
        return loss.on_residual(ops, layer, 2, np.array([error]) + 1, np.ones((1, 3)))[0]

    assert value([0, 0.01, 0]) > 2 * value([0.01, 0, 0]) > 0
    assert value([0, 0.02, 0]) == pytest.approx(4 * value([0, 0.01, 0]), rel=1e-3)
    assert value([0, 2e4, 0]) == pytest.approx(2 * value([0, 1e4, 0]), rel=1e-3)
    assert value([0, 1, 0]) / value([0, 1, 0], layer=1) == pytest.approx(1.35 / 0.65)


@pytest.mark.parametrize(
    ("rate", "names"), [("attention_rate", {"qkv", "attention_out"}), ("low_rank_rate", {"gate_u", "gate_v"})]
)
def test_some_matrices_can_have_a_rate_of_their_own(rate, names):
    parameters = tiny.network(tiny.checkpoint(tiny.config(gate_rank=3))).parameters
    before = parameters.views(parameters.values.copy())
    step = AdamStep(0.01, 1.0, 1, **{rate: 0.0})
    Muon(parameters, parameters.gains_end).update(np.ones(parameters.gains_end), step)
    kept = {
        name for name, values in parameters.master.layer(1).items() if np.array_equal(values, before.layer(1)[name])
    }
    assert kept == names
