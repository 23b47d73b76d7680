"""A graded model's prefill on the CPU, which reads every plane. test_graded_kernels.py holds it to the twin."""

from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import decoder_cases
import tiny
import twin
from castref import reference, testing
from castref.dial import with_depth_scale
from castref_engine.checkpoint import graded
from castref_engine.checkpoint.formats import F32
from castref_engine.cpu.decoder import CpuDecoder
from decoder_cases import by_token, cache_of

CONFIGS = decoder_cases.CONFIGS | decoder_cases.CAST_CONFIGS
KINDS = ["thinned", "thinned-lopa", "thinned-experts", "gpt2", "delta-net", "shared-kv", "side-by-side"]


def prefilled(decoder, *parts):
    sequence = decoder.new_sequence()
    return [decoder.prefill(sequence, part) for part in parts][-1], sequence


@pytest.mark.parametrize("name", ["silu-untied", "gpt2"])
def test_a_prompt_gets_the_reference_s_logits_at_full_depth_and_is_not_counted(name):
    checkpoint, ids = tiny.graded_checkpoint(CONFIGS[name]), decoder_cases.tokens(20)
    decoder, expected = CpuDecoder(checkpoint, 2), reference.logits(with_depth_scale(checkpoint, 0.0), ids)
    logits = np.stack([prefilled(decoder, ids[:length])[0] for length in range(1, 21)])
    assert np.max(twin.rms(logits - expected) / twin.rms(expected)) < 0.1
    assert np.mean(twin.rms(reference.logits(checkpoint, ids) - expected) / twin.rms(expected)) > 0.2
    sequence = prefilled(decoder, ids)[1]
    assert (sequence.length, sequence.tallied, sequence.tokens) == (20, 0, list(ids))


@pytest.mark.parametrize("name", KINDS)
def test_no_chunk_or_thread_count_changes_a_bit(name):
    config = replace(CONFIGS[name], max_context=300, d_model=261)
    checkpoint, ids = tiny.graded_checkpoint(config), decoder_cases.tokens(270)
    expected, whole = prefilled(CpuDecoder(checkpoint, 1), ids)
    for threads, cuts in ((2, [1, 8]), (3, [269]), (5, [64, 133])):
        logits, sequence = prefilled(CpuDecoder(checkpoint, threads), *np.split(ids, cuts))
        assert np.array_equal(logits, expected)
        assert np.array_equal(*(by_token(cache_of(each, "bf16")) for each in (sequence, whole)))


@pytest.mark.parametrize("name", KINDS)
def test_as_decode_has_decode_s_bits(name):
    decoder, ids = CpuDecoder(tiny.graded_checkpoint(CONFIGS[name]), 2), decoder_cases.tokens(67)
    own, other = decoder.new_sequence(), decoder.new_sequence()
    logits = decoder.prefill(own, ids, as_decode=True)
    assert np.array_equal(logits, [decoder.decode([other], [token])[0] for token in ids][-1])
    assert own.bits == other.bits
    assert not np.array_equal(logits, prefilled(decoder, ids)[0])


@pytest.mark.parametrize("back", ["fork", "truncate"])
def test_tokens_that_are_read_again_take_the_depths_that_they_had(back):
    decoder = CpuDecoder(tiny.graded_checkpoint(tiny.config(windows=(5, 5), max_context=700)), 2)
    ids, sequence = decoder_cases.tokens(690), prefilled(decoder, decoder_cases.tokens(30, 1))[1]
    sequence.truncate(4)
    decoder.prefill(sequence, ids[4:7], as_decode=True)
    decoder.prefill(sequence, ids[7:9])
    expected = decoder.decode([sequence], ids[9:10])
    decoder.prefill(sequence, ids[10:])
    assert not sequence.held(9)
    sequence = getattr(sequence, back)(9) or sequence
    assert np.array_equal(decoder.decode([sequence], ids[9:10]), expected)


@pytest.mark.parametrize("name", KINDS)
def test_nan_reaches_the_logits_and_no_later_prompt(name):
    checkpoint = tiny.graded_checkpoint(replace(CONFIGS[name], tied_embeddings=False))
    embedding, source = checkpoint.read_float("embedding"), checkpoint.source
    embedding[0, 3] = np.nan
    broken = replace(
        checkpoint, source=lambda own: embedding if own == "embedding" else source(own), formats={"embedding": F32}
    )
    decoder = CpuDecoder(broken, 2)
    expected = prefilled(decoder, [7, 8])[0]
    assert np.isnan(prefilled(decoder, [7, 0, 0, 0])[0]).all()
    assert np.isfinite(expected).all()
    assert np.array_equal(prefilled(decoder, [7, 8])[0], expected)


@pytest.mark.parametrize("first_plane", [0x55, 0xFF])
@pytest.mark.parametrize("sign", [1, -1])
def test_the_largest_levels_and_equal_inputs_overflow_no_sum(first_plane, sign):
    checkpoint = tiny.graded_checkpoint(tiny.config(d_model=128, n_layers=1))
    matrix, ids = checkpoint.matrix("layers.0.qkv"), [1, 2]
    data = np.full_like(matrix.data, 0xFF)
    data[0] = first_plane
    tensors = {
        "layers.0.qkv": replace(matrix, data=data, row_scales=np.full(128, 1e-5, np.float32)),
        "layers.0.attention_norm": np.ones(128, np.float32),
        "embedding": np.full(checkpoint.config.tensors["embedding"].shape, sign, np.float32),
    }
    extreme = replace(checkpoint, source=lambda name: tensors.get(name, checkpoint.source(name)))
    logits, sequence = prefilled(CpuDecoder(extreme, 1, trace=True), ids)
    decoder_cases.assert_matches_twin(extreme, ids, sequence, logits[None], len(ids))


@given(count=testing.sizes(200), seed=st.integers(0, 2**32), spread=st.sampled_from([0, 1, 5]))
def test_rounded_blocks_are_near_and_each_half_s_products_fit_16_bits(count, seed, spread):
    random = np.random.default_rng(seed)
    values = np.float32(random.choice([-1, 1], (2, count)) * random.lognormal(0, spread, (2, count)))
    whole, scales = graded.round_blocks(values)
    assert np.abs(whole - np.pad(values, [(0, 0), (0, -count % 64)]).reshape(whole.shape) / scales).max() < 0.5001
    peaks, halves = np.abs(whole).max(axis=-1), np.abs(whole).reshape(2, -1, 16, 2, 2).sum(axis=(2, 4)).max(axis=-1)
    assert peaks.max() <= 127
    assert 59 * halves.max() <= 32767
    assert ((peaks == 127) | (halves > 490)).all()
