"""The parts of a graded cast, each against a plain statement of what it should do."""

from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import tiny
from castref import reference
from castref.casting.graded.curve import Counting, Curve, Setting
from castref.casting.graded.measure import FisherNoise, measure_batch
from castref.casting.graded.planes import best_thresholds
from castref.casting.graded.probe import fit_probes
from castref.data.builtin import BuiltinText
from castref.dial import table_of, with_depth_scale
from castref.text.tokenizer import Tokenizer
from castref.train.network import frozen
from castref.train.network.frozen import FrozenWeights
from castref.train.network.grading import Grading
from castref.train.network.transformer import Network
from castref.train.ops.cpu import CpuOps
from castref.train.ops.plain import Ops
from castref_engine.checkpoint.base import TextAssets
from castref_engine.checkpoint.formats import F32
from castref_engine.checkpoint.graded import PROBE_EXTRAS
from castref_engine.cpu.decoder import CpuDecoder
from castref_engine.features import Experts

TOKENS = np.random.default_rng(0).integers(67, size=(2, 24))
MODELS = {
    "plain": tiny.config(activation="silu"),
    "sparse": tiny.light_config(exact_rows=None),
    "lopa": tiny.config(gate_rank=5, up_activation="rs+"),
    "mixture": tiny.config(activation="silu", experts=Experts(5, 2), ffn_bias=True),
    **{name: tiny.config(**tiny.FEATURES[name]) for name in ("gpt2", "delta-net", "shared-kv", "side-by-side")},
}


def full_depth(graded, ops):
    return Network(FrozenWeights.of(ops, graded.in_format(F32)))


@given(st.integers(0, 1000))
def test_an_entry_s_thresholds_give_it_the_depth_with_the_least_harm_and_bits(seed):
    random = np.random.default_rng(seed)
    harms, bits = -np.sort(-np.exp(3 * random.standard_normal((4, 50))), axis=0), np.cumsum([0, *random.random(3)])
    x = np.exp(2 * random.standard_normal(50))
    depths = (x > best_thresholds(harms, bits)).sum(axis=0)
    costs = x**2 * harms + bits[:, None]
    assert costs[depths, np.arange(50)] == pytest.approx(costs.min(axis=0), rel=1e-5)


def test_the_backward_pass_starts_from_noise_with_the_fisher_matrix_as_its_covariance():
    logits = np.array([0.3, -1.0, 2.0, 0.0, 1.1])
    p, tiled = np.exp(logits) / np.exp(logits).sum(), np.tile(logits, (8, 1))
    noise = np.concatenate(
        [FisherNoise([seed]).on_logits(Ops(np.float64), tiled, None, None)[1] for seed in range(2000)]
    )
    assert noise.T @ noise / len(noise) == pytest.approx(np.diag(p) - np.outer(p, p), abs=0.006)


def test_a_probe_finds_the_rare_tokens_that_are_massive_and_matter_most():
    random = np.random.default_rng(0)
    rare = np.arange(2000) % 100 == 0
    normed, log_sizes = random.standard_normal((2000, 30)), 0.2 * random.standard_normal(2000) + 6 * rare
    normed[rare] *= 0.05  # the massive entry dominates the norm
    normed[rare, 7] = 5.4
    importance = random.exponential(size=2000) * np.where(rare, 300, 1)
    (probe,) = fit_probes(normed, log_sizes, importance[None])
    (of_size, constant, _, _), weights = probe.stored[-PROBE_EXTRAS:], probe.stored[:-PROBE_EXTRAS]
    logs = normed @ weights + of_size * log_sizes + constant
    assert logs[rare].min() > logs[~rare].max() + 2


@pytest.mark.parametrize("model", MODELS)
def test_the_trainer_s_graded_pass_is_the_reference_s(model):
    graded, ops = tiny.graded_checkpoint(MODELS[model]), Ops(np.float64)
    network = full_depth(graded, ops)
    others = [name for name, spec in graded.config.tensors.items() if spec.quantised and not spec.gradable]
    exact = replace(graded, formats=dict.fromkeys(others, F32))
    logits = network.head(network.last_residual(TOKENS, [Grading(ops, graded)]))[0].reshape(2, 24, -1)
    assert logits == pytest.approx(np.stack([reference.logits(exact, row) for row in TOKENS]), abs=1e-4)


@pytest.mark.parametrize("model", MODELS)
def test_the_estimated_bits_are_about_those_that_the_decoder_reads(model):
    graded, ops = tiny.graded_checkpoint(MODELS[model]), Ops()
    tokens = np.random.default_rng(1).integers(67, size=(1, 500))
    full_depth(graded, ops).last_residual(tokens, [counting := Counting(ops, graded)])
    curve = counting.curve(0.0)
    for bits in (0.6 * curve.most_bits, 0.8 * curve.most_bits, curve.most_bits):
        decoder = CpuDecoder(with_depth_scale(graded, curve.at(bits).depth_scale), 1)
        decoder.prefill(sequence := decoder.new_sequence(), tokens[0], as_decode=True)
        assert sequence.bits == pytest.approx(bits, abs=0.15)


@given(st.integers(0, 1000), st.floats(2, 6), st.integers(1, 6))
def test_however_noisy_the_measurements_the_table_is_in_order_and_has_the_chosen_one(seed, most, count):
    random, share = np.random.default_rng(seed), np.linspace(0, 1, 1024)
    curve = Curve(most * np.clip(3 - 5 * share, 0, 1), np.exp(40 * share - 24), 0.0)
    estimates = (curve.at(bits) for bits in random.uniform(0.3 * most, 1.1 * most, count))
    measured = [Setting(*np.multiply(each, random.uniform(0.95, 1.05, 3)).tolist()) for each in estimates]
    rows = curve.table(measured[0], measured)
    assert table_of(replace(tiny.graded_checkpoint(tiny.config()), casting={"dial": rows})) == rows
    assert measured[0]._asdict() | {"measured": True} in rows


def test_a_large_head_and_embedding_are_used_a_piece_at_a_time_to_the_same_effect(monkeypatch):
    model = tiny.checkpoint(tiny.config(activation="silu", d_model=32), "bf16")
    whole = measure_batch(Network(FrozenWeights.of(Ops(), model)), TOKENS, [0], recompute=False)
    monkeypatch.setattr(frozen, "_LARGEST_HELD", 100)
    monkeypatch.setattr(frozen, "_VALUES_AT_ONCE", 32 * 20)
    for ops, within in ((Ops(), 1e-3), (CpuOps(2), 0.1)):  # whose products may be in bf16
        weights = FrozenWeights.of(ops, model)
        assert isinstance(weights.working["embedding"], frozen.StoredRows)
        pieces = measure_batch(Network(weights), TOKENS, [0], recompute=True)
        for name, sums in whole.sums.items():
            assert np.linalg.norm(pieces.sums[name] - sums) <= within * np.linalg.norm(sums), name


@pytest.mark.parametrize("template", [None, "{{ strftime_now('%f') }}" + tiny.TEMPLATE])
def test_the_built_in_text_fills_its_sequences_repeats_exactly_and_holds_some_out(template):
    tokenizer = Tokenizer(TextAssets(tiny.byte_tokenizer().to_str(), template, {"bos_token": "<s>"}), 258)
    texts = [BuiltinText(tokenizer, 2000, held_out=99) for _ in range(2)]
    first, second = (np.stack([*text.sequences(0, 32), *text.held_out()]) for text in texts)
    assert (first.shape, np.array_equal(first, second), len(np.unique(first[:, :60], axis=0))) == ((40, 2001), True, 40)
    assert (256 in first) == bool(template)


def test_a_probe_does_not_starve_the_tokens_that_the_model_is_sure_of():
    random, sure = np.random.default_rng(0), np.arange(1000) < 100
    normed = random.standard_normal((1000, 30)) + 5 * sure[:, None]
    (probe,) = fit_probes(normed, np.zeros(1000), random.exponential(size=(1, 1000)) * ~sure)
    matrix = replace(tiny.graded_checkpoint(tiny.config()).matrix("layers.0.qkv"), probe=probe.stored)
    scales = matrix.threshold_scales(normed, np.ones_like(normed))
    assert 1 < scales[sure].max() / np.median(scales[~sure]) < 1.6
