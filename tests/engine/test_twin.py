"""The twin itself, to which the decoders are held."""

from dataclasses import replace

import numpy as np
import pytest

import decoder_cases
import tiny
import twin
from castref import reference
from castref_engine.cpu.decoder import CpuDecoder
from castref_engine.features import Experts

CONFIGS = decoder_cases.CONFIGS | decoder_cases.CAST_CONFIGS
IDS = decoder_cases.tokens(140)


@pytest.mark.parametrize("dtype", ["f32", "int4", "graded"])
@pytest.mark.parametrize("name", CONFIGS)
def test_without_rounding_it_is_the_reference(name, dtype):
    checkpoint = tiny.checkpoint(CONFIGS[name], dtype, threshold=0.5)
    assert np.abs(twin.Twin(checkpoint, IDS).logits - reference.logits(checkpoint, IDS)).max() < 1e-12


def traced(checkpoint):
    decoder = CpuDecoder(checkpoint, 2, trace=True)
    sequence = decoder.new_sequence()
    return sequence, np.concatenate(list(decoder.score(sequence, IDS)))


def test_tracing_changes_no_logit():
    checkpoint = tiny.checkpoint(CONFIGS["thinned-experts"], "int4")
    assert np.array_equal(traced(checkpoint)[1], decoder_cases.scored(CpuDecoder(checkpoint, 2), IDS))


def nudged(checkpoint, name, change):
    return replace(
        checkpoint, source=lambda own: change(checkpoint.source(own)) if own == name else checkpoint.source(own)
    )


@pytest.mark.parametrize("site", ["attention_input", "attention_output", "input", "activation", "product"])
def test_a_decoder_fails_whose_threshold_is_a_little_off(site):
    """Its values are right for its masks, so only the masks' distance from the true threshold can tell."""
    checkpoint = tiny.checkpoint(CONFIGS["thinned"], "int4")
    sequence, logits = traced(nudged(checkpoint, f"layers.1.{site}_threshold", lambda values: values * 1.01))
    with pytest.raises(AssertionError, match=rf"layers.1.(gate_)?{site}"):
        decoder_cases.assert_matches_twin(checkpoint, IDS, sequence, logits, len(IDS))


@pytest.mark.parametrize(
    ("site", "changes"), [("head_rows", {"exact_rows": 8}), ("experts", {"experts": Experts(5, 3)})]
)
def test_a_decoder_fails_whose_top_k_is_off_by_one(site, changes):
    checkpoint = tiny.checkpoint(CONFIGS["thinned-experts"], "int4")
    sequence, logits = traced(replace(checkpoint, config=replace(checkpoint.config, **changes)))
    with pytest.raises(AssertionError, match=site):
        decoder_cases.assert_matches_twin(checkpoint, IDS, sequence, logits, len(IDS))


@pytest.mark.parametrize("part", ["qkv", "attention_out", "gate_v", "up", "down"])
@pytest.mark.parametrize("array", ["thresholds", "probe"])
def test_a_decoder_fails_whose_depths_are_a_little_off(part, array):
    checkpoint, name = tiny.checkpoint(CONFIGS["lopa"], "graded"), f"layers.1.{part}"
    sequence, logits = traced(nudged(checkpoint, name, lambda own: replace(own, **{array: getattr(own, array) * 1.02})))
    with pytest.raises(AssertionError, match=f"{name}_depths"):
        decoder_cases.assert_matches_twin(checkpoint, IDS, sequence, logits, prefilled=0)


@pytest.mark.parametrize("token", [1, 70, 139])
def test_one_token_s_logits_fail_if_they_are_a_little_off(token):
    checkpoint = tiny.checkpoint(CONFIGS["thinned"], "int4")
    sequence, logits = traced(checkpoint)
    logits[token] *= 1 + 2 * decoder_cases.TIGHT
    with pytest.raises(AssertionError):
        decoder_cases.assert_matches_twin(checkpoint, IDS, sequence, logits, len(IDS))
