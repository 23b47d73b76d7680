"""Tokens that share a reading of the weights on CUDA: batches, short prompts, and a mixture's prefill."""

from dataclasses import replace
from functools import partial

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import decoder_cases
import tiny
import twin
from castref_engine.features import Experts
from castref_gpu.decoder import CudaDecoder
from castref_gpu.prefill import gather
from decoder_cases import CAST_CONFIGS, CONFIGS


@pytest.mark.parametrize(
    ("name", "dtype", "batch"),
    [
        ("grouped", "bf16", 3),
        ("silu-untied", "int4", 8),
        ("lopa", "f32", 4),
        ("cast-router", "int8", 4),
        ("thinned", "int4", 11),
        ("thinned", "int8", 2),
        ("thinned-lopa", "int5", 3),
        ("thinned-experts", "bf16", 8),
        ("thinned-experts", "f32", 2),
    ],
)
def test_each_sequence_of_a_batch_has_the_bits_of_its_run_alone(runtime, name, dtype, batch):
    config, lengths = (CONFIGS | CAST_CONFIGS)[name], [1 + member % 4 for member in range(batch)]
    decoder_cases.check_batch_equals_alone(partial(CudaDecoder, runtime=runtime), config, dtype, lengths)


def test_a_batch_s_sequences_may_span_different_numbers_of_pages(runtime):
    config = tiny.config(n_layers=1)
    decoder_cases.check_batch_equals_alone(partial(CudaDecoder, runtime=runtime), config, "bf16", [130, 1, 260])


@pytest.mark.parametrize("dtype", ["int8", "int4"])
def test_a_large_layer_on_cuda_gives_a_batch_the_same_bits(cuda, dtype):
    config = tiny.light_config(d_model=2083, d_ff=5001, n_layers=1)
    decoder_cases.check_batch_equals_alone(partial(CudaDecoder, runtime=cuda), config, dtype, [2, 9, 1, 4, 3])


def test_a_batch_that_the_shared_memory_cannot_hold_takes_several_steps(runtime, monkeypatch):
    config = tiny.config(d_model=1101, d_ff=13, n_layers=1)
    monkeypatch.setattr(runtime, "max_shared", 24_000 if runtime.xp is np else 64_000)
    assert 1 < CudaDecoder(tiny.checkpoint(config), runtime=runtime).shared_by(8) < 8
    decoder_cases.check_batch_equals_alone(partial(CudaDecoder, runtime=runtime), config, "f32", [1] * 5)


@pytest.mark.parametrize("name", ["grouped", "thinned", "thinned-experts"])
def test_a_short_prompt_has_the_bits_and_tallies_of_its_tokens_decoded(runtime, name, monkeypatch):
    monkeypatch.undo()  # the usual limit for steps
    decoder = CudaDecoder(tiny.checkpoint((CONFIGS | CAST_CONFIGS)[name], "int4"), runtime=runtime)
    ids, (scored, read, decoded) = decoder_cases.tokens(11), (decoder.new_sequence() for _ in range(3))
    expected = np.concatenate([decoder.decode([decoded], [token]) for token in ids])
    assert np.array_equal(np.concatenate(list(decoder.score(scored, ids))), expected)
    assert np.array_equal(decoder.prefill(read, ids), expected[-1])
    assert (read.tokens, read.live_weights, read.dead_gates) == (ids.tolist(), decoded.live_weights, decoded.dead_gates)


@pytest.mark.parametrize("name", ["thinned", "thinned-experts"])
def test_a_batch_reads_once_each_row_that_some_token_needs(runtime, name):
    checkpoint = tiny.checkpoint(replace(CAST_CONFIGS[name], exact_rows=None, first_unthinned=False), "int4")
    decoder = CudaDecoder(checkpoint, runtime=runtime)
    sequences = [decoder.new_sequence() for _ in range(3)]
    decoder.decode(sequences, [1, 2, 3])
    needs = [decoder_cases.rows_of_cuda_step(checkpoint, sequence) for sequence in sequences]
    unions = {name: np.any([each[name] for each in needs], axis=0) for name in needs[0]}
    expected = sum(checkpoint.read(name).data[rows].nbytes for name, rows in unions.items())
    assert 0 <= expected - decoder.fixed_bytes - sum(sequence.varying_bytes for sequence in sequences) < 3
    assert [decoder.shared_by(batch) for batch in (1, 8, 12)] == [1, 8, 6]


def test_a_mixture_s_prefill_reads_only_the_experts_taken(runtime):
    config, ids = tiny.config(d_ff=40 * 5, n_layers=1, experts=Experts(40, 2)), decoder_cases.tokens(9)
    checkpoint = tiny.checkpoint(config)
    decoder = CudaDecoder(checkpoint, runtime=runtime)
    decoder.prefill(sequence := decoder.new_sequence(), ids)
    taken = twin.Twin(checkpoint, ids).needed_rows["layers.0.gate"].any(axis=0)
    assert not taken.all()
    assert sequence.varying_bytes == 3 * 4 * config.d_model * taken.sum()


@given(seed=st.integers(0, 2**32), tokens=st.integers(1, 40), experts=st.integers(1, 12), most=st.integers(1, 12))
def test_gathering_gives_each_choice_one_row_and_at_most_doubles_the_work(seed, tokens, experts, most):
    random = np.random.default_rng(seed)
    chosen = np.argsort(random.random((tokens, experts)) + 2 * random.random(experts))[:, :3]
    chosen[random.random(chosen.shape) < 0.2] = -1
    found = np.full(chosen.shape, -1)
    for first, takers, rows in gather(chosen, most):
        here = rows >= 0
        assert len(takers) <= most
        assert takers.size <= 2 * here.sum()
        assert (found[here] == -1).all()
        assert np.array_equal(takers.ravel()[rows[here]], np.nonzero(here)[0])
        found[here] = first + rows[here] // takers.shape[1]
    assert np.array_equal(found, chosen)
