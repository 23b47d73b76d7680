"""The CPU's KV cache: int8, every shape of attention's tiles, and windows that free their pages."""

from dataclasses import replace

import numpy as np
import pytest

import roundings
import tiny
import twin
from castref import reference
from castref_engine.checkpoint.base import Checkpoint, from_arrays
from castref_engine.checkpoint.formats import F32
from castref_engine.cpu.decoder import CpuDecoder
from castref_engine.kvcache import PAGE, SLACK
from decoder_cases import CONFIGS, TIGHT, assert_close, cache_of, scored, tokens

SHAPES = {name: CONFIGS[name] for name in ("grouped", "silu-untied", "windows-biases-norms", "one-kv-head")}
SHAPES |= {name: CONFIGS[name] for name in ("delta-net", "shared-kv")}
SHAPES["whole-transform"] = tiny.config(head_dim=64, n_heads=4)
WINDOWED = tiny.config(n_layers=4, windows=(5, None, 70, 5), max_context=2000)


@pytest.mark.parametrize("name", SHAPES)
def test_int8_rounds_to_the_nearest_level_and_attends_to_what_it_stored(name):
    config, ids = replace(SHAPES[name], activation="silu"), tokens(140)
    checkpoint = tiny.checkpoint(config)
    decoder = CpuDecoder(checkpoint, 3, kv_dtype="int8")
    sequence = decoder.new_sequence()
    logits = np.concatenate(list(decoder.score(sequence, ids)))
    cache = cache_of(sequence, "int8")
    run = twin.Twin(checkpoint, ids, roundings.Rounding(), cache)
    assert np.abs(logits - run.logits).max() < 10 * TIGHT

    for layer, heads in cache.items():
        halves, size = (np.split(each, 2, axis=1) for each in (heads, run.keys_and_values[layer])), heads.shape[-1]
        for stored, exact, turn in zip(*halves, (roundings.hadamard(size), np.eye(size)), strict=True):
            step = np.abs(exact @ turn).max(axis=-1, keepdims=True) / 127
            assert np.all(np.abs((stored - exact) @ turn) < step / 2 + 10 * TIGHT)


def test_int8_has_the_same_bits_in_prefill_decode_and_a_batch():
    checkpoint, texts = tiny.checkpoint(tiny.config(), "int8"), np.stack([tokens(70, seed) for seed in range(3)])
    decoder = CpuDecoder(checkpoint, 4, kv_dtype="int8")
    sequences = [decoder.new_sequence() for _ in texts]
    together = np.stack([decoder.decode(sequences, column) for column in texts.T], axis=1)
    assert np.array_equal(together, [scored(decoder, ids) for ids in texts])


def test_int8_takes_about_half_of_bf16_s_bytes():
    checkpoint = tiny.checkpoint(tiny.config(head_dim=128), "int8")  # which no processor pads
    narrow, wide = (CpuDecoder(checkpoint, 1, kv_dtype=dtype).cache_bytes for dtype in ("int8", "auto"))
    assert narrow / wide == (128 + 4) / 256


@pytest.mark.parametrize("row", [60, 80])  # of the keys, and of the values
@pytest.mark.parametrize("bias", [0.0, np.nan])
def test_int8_keeps_a_head_of_zeros_finite_and_passes_nan_on(row, bias):
    config = tiny.config(n_layers=1, qkv_bias=True)
    arrays = tiny.arrays(config)
    arrays["layers.0.qkv"][row : row + 10] = arrays["layers.0.qkv_bias"][row : row + 10] = 0
    checkpoint = Checkpoint(config, F32, from_arrays(arrays))
    arrays["layers.0.qkv_bias"][row + 3] = bias
    logits = scored(CpuDecoder(checkpoint, 1, kv_dtype="int8"), tokens(5))
    assert np.all(np.isfinite(logits) == np.isfinite(bias))


def test_windows_hold_a_bounded_number_of_pages_and_match_the_reference():
    checkpoint, ids = tiny.checkpoint(replace(WINDOWED, activation="silu")), tokens(700)
    decoder = CpuDecoder(checkpoint, 2)
    sequence = decoder.new_sequence()
    assert_close(np.concatenate(list(decoder.score(sequence, ids))), reference.logits(checkpoint, ids))
    decoder.prefill(sequence, tokens(1300))
    held = {window: sum(page is not None for page in pages) for window, pages in sequence._pages.items()}
    assert held.pop(2000) == 32
    assert all(count <= (window + SLACK) // PAGE + 3 for window, count in held.items())


@pytest.mark.parametrize("kv_dtype", ["auto", "int8"])
def test_going_back_any_distance_gives_the_same_bits(kv_dtype):
    decoder, ids = CpuDecoder(tiny.checkpoint(WINDOWED), 2, kv_dtype=kv_dtype), tokens(650)
    expected, whole = scored(decoder, ids), decoder.new_sequence()
    decoder.prefill(whole, ids)
    edge = next(length for length in range(1, 650) if whole.held(length))
    assert 0 < edge <= 650 - SLACK
    for length in (0, 1, 130, edge - 1, edge, 640):
        forked, truncated = whole.fork(length), whole.fork(650)
        truncated.truncate(length)
        for sequence in (forked, truncated):
            assert (sequence.length, sequence.tallied) == (length, 0)
            assert np.array_equal(np.concatenate(list(decoder.score(sequence, ids[length:]))), expected[length:])
            sequence.truncate(3)
            assert np.array_equal(decoder.decode([sequence], ids[3:4])[0], expected[3])


def test_pages_that_are_allocated_in_runs_give_the_same_bits(monkeypatch):
    decoder, ids = CpuDecoder(tiny.checkpoint(WINDOWED), 2), tokens(650)
    expected = scored(decoder, ids)
    monkeypatch.setattr("castref_engine.kvcache.HUGE_PAGE", PAGE * decoder.cache_bytes)
    sequence = decoder.new_sequence()
    decoder.prefill(sequence, ids[:600])
    assert sequence._spare
    for each in (sequence.fork(600), sequence):
        assert np.array_equal(np.concatenate(list(decoder.score(each, ids[600:]))), expected[600:])
