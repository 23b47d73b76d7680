"""The CPU kernels against the oracle. CI also runs this file for AVX2 and for a generic processor."""

from functools import partial

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import decoder_cases
import ffn_cases
import mixture_cases
import tiny
from castref import ffn
from castref_engine.checkpoint.formats import FORMATS
from castref_engine.cpu.decoder import CpuDecoder
from castref_engine.cpu.feedforward import CpuFeedForward
from castref_engine.cpu.simd.target import HOST
from castref_engine.feedforward import FeedForwardWeights

every_format = pytest.mark.parametrize("dtype", FORMATS)


def rounds(dtype):
    return dtype != "bf16" or HOST.pair_dot


def opener(threads, tokens=9):
    return partial(CpuFeedForward, threads=threads, tokens=tokens)


@every_format
@given(data=st.data(), threads=st.integers(1, 5))
def test_ffn_equals_the_oracle(dtype, data, threads):
    ffn_cases.check_equals_oracle(opener(threads), data.draw(ffn_cases.cases(dtype, rounds=rounds(dtype))))


@every_format
@given(data=st.data(), threads=st.integers(1, 5))
def test_dead_weights_are_not_read(dtype, data, threads):
    case = data.draw(ffn_cases.cases(dtype, rounds=rounds(dtype), activations=ffn_cases.SPARSE))
    ffn_cases.check_dead_weights_are_not_read(opener(threads), case)


@every_format
@given(data=st.data(), threads=st.integers(1, 5))
def test_a_token_has_the_same_bits_alone_in_a_batch_and_dense(dtype, data, threads):
    case = data.draw(ffn_cases.cases(dtype, rounds=rounds(dtype), max_tokens=70))
    layer = opener(threads, 70)([case.weights])
    together = layer(case.x)
    assert np.array_equal(together, layer(case.x, dense=True))
    assert np.array_equal(together, np.concatenate([layer(x[None]) for x in case.x]))


@every_format
@given(data=st.data(), threads=st.integers(1, 5))
def test_a_mixture_equals_the_oracle_and_reads_only_its_experts_live_units(dtype, data, threads):
    mixture_cases.check(opener(threads), data.draw(mixture_cases.cases(dtype, rounds=rounds(dtype), extras=True)))


def test_the_earlier_expert_wins_a_tie():
    mixture_cases.check_the_earlier_expert_wins_a_tie(opener(2))


@every_format
@pytest.mark.parametrize("threads", [1, 3])
def test_ties_nan_and_all_live_or_dead(dtype, threads):
    ffn_cases.check_ties_and_extremes(opener(threads), dtype, rounds=dtype in ("int4", "int5"))


@pytest.mark.parametrize("activation", ffn.ACTIVATIONS)
def test_activations_over_their_whole_range(activation):
    matrices = ffn_cases.unit_matrices(FORMATS["f32"], *np.array([[[1.0, 0.0]], [[0.0, 1.0]], [[1.0, 0.0]]]))
    layer = opener(1, 512)([FeedForwardWeights(*matrices, np.zeros(1, np.float32), activation)])
    g = np.concatenate([np.linspace(-12, 12, 500), [-1e30, -1e4, -90, 90, 1e4, 1e30]]).astype(np.float32)
    y = layer(np.stack([g, np.ones_like(g)], axis=1))[:, 0]
    np.testing.assert_allclose(y, ffn.activate(g, activation), rtol=2e-6, atol=1e-6, equal_nan=False)


@every_format
@pytest.mark.parametrize("name", decoder_cases.CONFIGS)
def test_decoder_matches_the_reference(name, dtype):
    threads = 1 + len(name + dtype) % 5
    config = decoder_cases.CONFIGS[name]
    decoder_cases.check_matches_reference(partial(CpuDecoder, threads=threads), config, dtype, 140, 20)


@every_format
def test_thresholds_keep_their_precision(dtype):
    decoder_cases.check_thresholds_keep_their_precision(partial(CpuDecoder, threads=2), dtype)


@every_format
@pytest.mark.parametrize("name", ["grouped", "lopa", "experts", "delta-net", "shared-kv"])
def test_each_sequence_of_a_batch_has_the_bits_of_its_run_alone(name, dtype):
    lengths = [1, 63, 64, 130, 5, 9, 77]
    decoder_cases.check_batch_equals_alone(partial(CpuDecoder, threads=3), decoder_cases.CONFIGS[name], dtype, lengths)


@every_format
def test_prefill_has_the_bits_of_decode(dtype):
    decoder, ids = CpuDecoder(tiny.checkpoint(tiny.config(), dtype, threshold=1.0), 2), decoder_cases.tokens(100)
    sequence = decoder.new_sequence()
    stepped = np.concatenate([decoder.decode([sequence], [token]) for token in ids])
    assert np.array_equal(stepped, decoder_cases.scored(decoder, ids))
