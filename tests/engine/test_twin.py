"""The twin itself, which judges the decoders."""

import numpy as np
import pytest

import decoder_cases
import tiny
import twin
from castref import reference
from castref_engine.checkpoint.formats import FORMATS

CONFIGS = decoder_cases.CONFIGS | decoder_cases.CAST_CONFIGS
IDS = decoder_cases.tokens(140)


@pytest.mark.parametrize("dtype", ["f32", "int4"])
@pytest.mark.parametrize("name", CONFIGS)
def test_without_rounding_it_is_the_reference(name, dtype):
    checkpoint = tiny.checkpoint(CONFIGS[name], dtype, threshold=0.5)
    assert np.abs(twin.Twin(checkpoint, IDS).logits - reference.logits(checkpoint, IDS)).max() < 1e-12


@pytest.mark.parametrize("dtype", ["bf16", "int8", "int5", "int4"])
def test_it_rounds_activations_as_the_format_says(dtype):
    x = np.random.default_rng(0).standard_normal((5, 37), np.float32)
    found = twin.rounded(x.astype(np.float64), twin.on_cpu(dtype, bf16_products=True).by_output[dtype])
    assert np.abs(found - FORMATS[dtype].round_activations(x)).max() < 1e-6


@pytest.mark.parametrize(("dtype", "least"), [("f32", 0.9), ("bf16", 0.9), ("int8", 0.3), ("int4", 0.2)])
@pytest.mark.parametrize("name", CONFIGS)
def test_many_tokens_are_clear_of_every_jump(name, dtype, least):
    """Marked tokens are judged more leniently, so marking all would weaken the decoders' tests unseen."""
    checkpoint = tiny.checkpoint(CONFIGS[name], dtype, threshold=0.5)
    run = twin.Twin(checkpoint, IDS, twin.on_cpu(dtype, bf16_products=False))
    if dtype == "int4" and CONFIGS[name].thinned:  # each input of four matrices is rounded anew for every group
        least /= 3
    assert np.mean(~run.near_jump) > least
