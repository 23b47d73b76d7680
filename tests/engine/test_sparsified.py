"""The CPU decoder on whole-model casts: five sites, biases, mixed formats and a low-bit head."""

from dataclasses import replace
from functools import partial

import numba
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import decoder_cases
import ffn_cases
import roundings
import tiny
import twin
from castref import reference
from castref.analysis import synthetic
from castref.analysis.bench_decode import bench_decode
from castref.cli import main
from castref_engine.checkpoint.base import Checkpoint, from_arrays
from castref_engine.checkpoint.formats import F32, FORMATS
from castref_engine.cpu.decoder import CpuDecoder
from castref_engine.cpu.kernels.head import best_rows
from castref_engine.cpu.runtime.pointers import pointer_to
from castref_engine.cpu.simd.target import HOST
from castref_engine.errors import CastrefError
from decoder_cases import CAST_CONFIGS, CONFIGS, MIXED_FORMATS

EVERY_CONFIG = CONFIGS | CAST_CONFIGS
THINNED = [name for name, config in CAST_CONFIGS.items() if config.thinned]
every_format = pytest.mark.parametrize("dtype", FORMATS)


def stepped(decoder, ids, dense=False):
    sequence = decoder.new_sequence(dense=dense)
    return np.concatenate([decoder.decode([sequence], [token]) for token in ids]), sequence


@every_format
@pytest.mark.parametrize("name", CAST_CONFIGS)
def test_decoder_matches_the_reference(name, dtype):
    threads = 1 + len(name + dtype) % 4
    decoder_cases.check_matches_reference(partial(CpuDecoder, threads=threads), CAST_CONFIGS[name], dtype, 80, 10)


@pytest.mark.parametrize("name", ["grouped", "lopa", "experts", "thinned", "thinned-lopa", "thinned-experts"])
def test_each_matrix_may_have_its_own_format(name):
    opener = partial(CpuDecoder, threads=2)
    decoder_cases.check_matches_reference(opener, EVERY_CONFIG[name], "int8", 80, 10, MIXED_FORMATS)


@every_format
@pytest.mark.parametrize("thinning", [1, 4])  # at 4, tokens share so few rows that they go one by one
@pytest.mark.parametrize("name", ["thinned", "thinned-lopa", "thinned-experts"])
def test_bits_and_read_are_the_same_in_prefill_in_decode_and_dense(name, thinning, dtype):
    # So wide that a full chunk takes each thread's rows in several runs.
    config = replace(CAST_CONFIGS[name], n_layers=1, d_model=531, d_ff=535 * CAST_CONFIGS[name].n_experts)
    decoder, ids = CpuDecoder(tiny.checkpoint(config, dtype, thinning=thinning), 2), decoder_cases.tokens(67)
    expected, alone = stepped(decoder, ids)
    assert np.isfinite(expected).all()
    for dense in (False, True):
        sequence = decoder.new_sequence(dense=dense)
        assert np.array_equal(np.concatenate(list(decoder.score(sequence, ids))), expected)
        assert sequence.read == alone.read


@pytest.mark.parametrize("name", THINNED)
def test_each_sequence_of_a_batch_has_its_own_first_position_and_tally(name):
    decoder = CpuDecoder(tiny.checkpoint(CAST_CONFIGS[name], "int4"), 3)
    texts = [decoder_cases.tokens(length, seed) for seed, length in enumerate([4, 1, 9, 1, 2])]
    sequences = [decoder.new_sequence() for _ in texts]
    for sequence, text in zip(sequences, texts, strict=True):
        list(decoder.score(sequence, text[:-1]))
    together = decoder.decode(sequences, [text[-1] for text in texts])
    for sequence, text, logits in zip(sequences, texts, together, strict=True):
        expected, alone = stepped(decoder, text)
        assert np.array_equal(logits, expected[-1])
        assert sequence.read == alone.read


@every_format
@pytest.mark.parametrize("name", THINNED)
def test_skipped_weights_are_not_read(name, dtype):
    config = replace(CAST_CONFIGS[name], first_unthinned=False, tied_embeddings=False, exact_rows=9)
    checkpoint = tiny.checkpoint(config, dtype, threshold=0.5)
    token, tracing = 3, CpuDecoder(checkpoint, 2, trace=True)
    expected, sequence = stepped(tracing, [token])
    cache = decoder_cases.cache_of(sequence, "f32" if dtype == "f32" else "bf16")
    run = twin.Twin(
        checkpoint, [token], roundings.on_cpu(dtype, HOST.pair_dot), cache, decoder_cases.take_trace(tracing)
    )
    skipped = {name: ~rows[0] for name, rows in run.needed_rows.items() if not rows.all()}
    gate = "gate" if config.standard_gate else "gate_v"
    if config.gated:
        assert (skipped["layers.0.down"] & ~skipped["layers.0.up"]).any()  # by site P
    assert {config.tensors[name].part for name in skipped} | {"up"} == {
        "qkv",
        "attention_out",
        gate,
        "up",
        "down",
        "head",
    }

    def poisoned(name):
        return ffn_cases.with_nan(checkpoint.read(name), skipped[name]) if name in skipped else checkpoint.source(name)

    decoder = CpuDecoder(replace(checkpoint, source=poisoned), 2)
    assert np.array_equal(stepped(decoder, [token])[0], expected)
    if dtype not in ("int4", "int5"):  # whose sums ignore the scales of a row with a zero factor, even if it is read
        assert not np.isfinite(stepped(decoder, [token], dense=True)[0]).any()


@pytest.mark.parametrize("name", ["silu-untied", "lopa", "cast-router", *CAST_CONFIGS])
def test_each_token_s_read_and_bytes_equal_a_count_of_the_rows_that_it_needs(name):
    checkpoint, ids = tiny.checkpoint(EVERY_CONFIG[name], threshold=0.5), decoder_cases.tokens(12)
    config, decoder = checkpoint.config, CpuDecoder(checkpoint, 3, trace=True)
    decoder_cases.scored(decoder, ids)
    run = twin.Twin(checkpoint, ids, trace=decoder_cases.take_trace(decoder))
    needed_bytes = sum(
        rows.sum(axis=1) * 4 * config.tensors[name].stored_shape[1] for name, rows in run.needed_rows.items()
    )
    sequence = decoder.new_sequence()
    for length, token in enumerate(ids, 1):
        decoder.decode([sequence], [token])
        assert sequence.read == run.live_weights[:length].sum() / (length * config.dense_weights)
        assert length * decoder.fixed_bytes + sequence.varying_bytes == needed_bytes[:length].sum()


def test_thresholds_of_zero_read_everything_and_huge_ones_nothing():
    config, ids = replace(CAST_CONFIGS["thinned"], first_unthinned=False), decoder_cases.tokens(5)
    for thinning, read in ((0, 1), (1e9, 0)):
        checkpoint = tiny.checkpoint(config, thinning=thinning)
        logits, sequence = stepped(CpuDecoder(checkpoint, 2), ids)
        decoder_cases.assert_close(logits, reference.logits(checkpoint, ids))
        assert sequence.read == read


@numba.njit
def listing(scores, size, count, scratch, rows):
    floats = np.float32
    return best_rows(pointer_to(scores, floats), size, count, pointer_to(scratch, floats), pointer_to(rows, np.int32))


@given(scores=st.lists(st.integers(-40, 40) | st.floats(width=32), min_size=1, max_size=200), count=st.integers(1, 20))
def test_the_best_rows_are_those_of_a_sort(scores, count):
    scores, count = np.float32(scores), min(count, len(scores))
    floor = np.sort(np.where(np.isnan(scores), -np.inf, scores))[-count]
    rows, scratch = np.zeros(len(scores), np.int32), np.zeros_like(scores)
    listed = listing(scores.ctypes.data, len(scores), count, scratch.ctypes.data, rows.ctypes.data)
    assert rows[:listed].tolist() == np.flatnonzero(scores >= floor).tolist()


@pytest.mark.parametrize("tied_rows", [30, 20_011])
def test_rows_that_tie_with_the_last_of_the_best_are_scored_exactly(tied_rows):
    config = tiny.config(vocab_size=20_011, n_layers=1, exact_rows=3)
    arrays, ids = tiny.arrays(config), decoder_cases.tokens(3)
    arrays["rough_head"][:] = 0
    arrays["rough_head_bias"] = np.random.default_rng(0).permutation(config.vocab_size) < tied_rows
    checkpoint = Checkpoint(config, F32, from_arrays(arrays))
    decoder_cases.assert_close(decoder_cases.scored(CpuDecoder(checkpoint, 1), ids), reference.logits(checkpoint, ids))


@pytest.mark.parametrize("name", THINNED)
def test_nan_passes_every_site_and_stays_in_its_own_sequence(name):
    config = replace(CAST_CONFIGS[name], tied_embeddings=False, first_unthinned=False)
    arrays = tiny.arrays(config)
    arrays["embedding"][0, 3] = np.nan
    decoder = CpuDecoder(Checkpoint(config, F32, from_arrays(arrays)), 2)
    broken, sound = decoder.decode([decoder.new_sequence(), decoder.new_sequence()], [0, 1])
    assert np.isnan(broken).all()
    assert np.array_equal(sound, stepped(decoder, [1])[0][0])


@pytest.mark.parametrize(("read", "dtype"), [(0.3, "f32"), (0.6, "int5"), (1, "int4")])
def test_bench_decode_times_a_thinned_model_at_the_read_asked_for(read, dtype, monkeypatch):
    monkeypatch.setitem(synthetic.SHAPES, "tiny", tiny.config(d_model=256, d_ff=512, head_dim=64))
    result = bench_decode(synthetic="tiny", read=read, dtype=dtype, context=17, prefill=2, rounds=1, device="cpu")
    assert result["read"] == pytest.approx(read, abs=0.02)
    assert 1 / result["byte_limit"] == pytest.approx(read, abs=0.04)  # the head and the cache are read whole


def test_bench_decode_times_a_plain_model_at_sparsity_0(monkeypatch):
    monkeypatch.setitem(synthetic.SHAPES, "tiny", tiny.config(activation="silu"))
    result = bench_decode(synthetic="tiny", sparsity=0, context=17, prefill=2, rounds=1, device="cpu")
    assert (result["read"], result["sparsity"]) == (1, 0)
    assert "speedup" not in result
    with pytest.raises(CastrefError, match="cast's sparsity must be"):
        bench_decode(synthetic="tiny", sparsity=0, gate="lopa")


def test_bench_decode_refuses_a_read_beside_a_sparsity(capsys):
    assert main(["bench", "decode", "--synthetic", "135M", "--read", "0.6", "--sparsity", "0.9"]) == 1
    assert "leave out gate, rank and sparsity" in capsys.readouterr().err
    with pytest.raises(CastrefError, match="read must be"):
        bench_decode(synthetic="135M", read=0)
