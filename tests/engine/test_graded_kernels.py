"""The CPU's graded kernels: whole decoders against the twin, and feed-forward layers against the dense oracle."""

import ctypes
import mmap
import sys
from dataclasses import replace
from functools import partial

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import decoder_cases
import graded_cases
import tiny
import twin
from castref import ffn, reference
from castref_engine.checkpoint.graded import LARGE_FACTOR
from castref_engine.cpu.decoder import CpuDecoder
from castref_engine.cpu.feedforward import CpuFeedForward
from castref_engine.features import Experts
from castref_engine.feedforward import FeedForwardWeights
from castref_engine.world import World
from graded_cases import WIDTHS, changed, configs, run, without_probes

CONFIGS = decoder_cases.CONFIGS | decoder_cases.CAST_CONFIGS
KINDS = [
    "thinned",
    "thinned-lopa",
    "thinned-experts",
    "cast-router",
    "gpt2",
    "thinned-delta-net",
    "shared-kv",
    "side-by-side",
]
on_two_threads = partial(CpuDecoder, threads=2)
trace_of = partial(graded_cases.trace_of, on_two_threads)


@pytest.mark.parametrize("name", CONFIGS)
def test_decoder_matches_the_twin(name):
    opener = partial(CpuDecoder, threads=1 + len(name) % 4)
    decoder_cases.check_matches_reference(opener, CONFIGS[name], "graded", 70, 4)


@given(
    config=configs(),
    scale=st.sampled_from([0, 0.3, 1, 1, 3, 1e9]),
    seed=st.integers(0, 2**32),
    threads=st.integers(1, 4),
    prompt=st.integers(0, 14),
    scored=st.integers(2, 6),
)
def test_any_sizes_and_depth_scale_match_the_twin(config, scale, seed, threads, prompt, scored):
    checkpoint, ids = (
        tiny.graded_checkpoint(config, seed=seed, threshold=0.5),
        decoder_cases.tokens(prompt + scored, seed),
    )
    checkpoint = replace(checkpoint, config=replace(checkpoint.config, depth_scale=scale))
    decoder = CpuDecoder(checkpoint, threads, trace=True)
    sequence = decoder.new_sequence()
    rows = [decoder.prefill(sequence, ids[:prompt])[None]] if prompt else []
    logits = np.concatenate([*rows, *decoder.score(sequence, ids[prompt:])])
    decoder_cases.assert_matches_twin(checkpoint, ids, sequence, logits, prompt)


@pytest.mark.parametrize("name", KINDS)
def test_each_product_s_roundings_keep_it_near_the_exact_one(name):
    """The twin shares its statement of the roundings with the engine. Here it goes without."""
    checkpoint, ids = tiny.graded_checkpoint(CONFIGS[name]), decoder_cases.tokens(40)
    deviations = twin.Twin(checkpoint, ids, trace=trace_of(checkpoint, ids)).deviations
    assert {site: each.mean() for site, each in deviations.items() if not each.mean() < 0.06} == {}


@pytest.mark.parametrize("name", KINDS)
def test_no_thread_count_batch_or_dense_pass_changes_a_bit_or_a_tally(name):
    checkpoint = tiny.graded_checkpoint(CONFIGS[name], threshold=0.5)
    texts = [decoder_cases.tokens(length, seed) for seed, length in enumerate([67, 1, 9, 1, 2])]
    alone = [run(CpuDecoder(checkpoint, 1), text) for text in texts]
    for threads, dense in ((2, False), (3, True), (5, False)):
        decoder = CpuDecoder(checkpoint, threads)
        sequences = [decoder.new_sequence(dense=dense) for _ in texts]
        for sequence, text in zip(sequences, texts, strict=True):
            list(decoder.score(sequence, text[:-1]))
        together = decoder.decode(sequences, [text[-1] for text in texts])
        for sequence, logits, (expected, own) in zip(sequences, together, alone, strict=True):
            assert np.array_equal(logits, expected[-1])
            assert (sequence.bits, sequence.read, sequence.sparsity) == (own.bits, own.read, own.sparsity)


@pytest.mark.parametrize("name", KINDS)
def test_bits_read_and_sparsity_follow_from_the_depths(name):
    checkpoint, ids = tiny.graded_checkpoint(CONFIGS[name], threshold=0.5), decoder_cases.tokens(12)
    config, decoder = checkpoint.config, CpuDecoder(checkpoint, 3, trace=True)
    sequence = run(decoder, ids)[1]
    counted = twin.Twin(checkpoint, ids, trace=decoder_cases.take_trace(decoder))
    whole = [
        name for name, spec in config.tensors.items() if spec.is_matrix and spec.layer is not None and not spec.gradable
    ]
    bits = 2 * counted.plane_weights.mean() + sum(8 * checkpoint.matrix(name).nbytes for name in whole)
    assert sequence.bits == pytest.approx(bits / config.dense_weights, rel=1e-12)
    assert sequence.read == counted.live_weights.sum() / (len(ids) * config.dense_weights)
    assert sequence.sparsity == counted.dead_gates.sum() / counted.gates.sum()
    assert all(np.unique(depths[1:]).tolist() == [0, 1, 2, 3] for depths in counted.depths.values())
    assert all(np.isin(depths[0], [0, 3]).all() for depths in counted.depths.values())


@pytest.mark.parametrize("name", KINDS)
@pytest.mark.parametrize("position", [0, 1])
def test_nan_reaches_the_logits_and_stays_in_its_own_sequence(name, position):
    graded_cases.check_nan_stays_in_its_sequence(on_two_threads, CONFIGS[name], position)


@pytest.mark.parametrize("part", graded_cases.SITES)
def test_an_entry_that_equals_a_threshold_does_not_exceed_it(part):
    graded_cases.check_ties_do_not_exceed(on_two_threads, part)


@pytest.mark.skipif(sys.platform == "win32", reason="it needs mprotect")
@pytest.mark.parametrize("name", KINDS)
def test_no_plane_beyond_an_entry_s_depth_is_touched(name, monkeypatch):
    """Each row of each plane ends a page of its own. Reading one that the token does not need ends the process."""
    checkpoint, ids, page = tiny.graded_checkpoint(CONFIGS[name]), [5, 6], mmap.PAGESIZE
    trace, pages = trace_of(checkpoint, ids), {}
    monkeypatch.setattr("castref_engine.cpu.decoder.Arena.hold", lambda self, array: array)

    def paged(name, matrix):
        _, rows, size = matrix.data.shape
        pages[name] = np.frombuffer(mmap.mmap(-1, 3 * rows * page), np.uint8).reshape(3, rows, page)
        data = pages[name][..., -size // 64 * 64 :][..., :size]
        data[:] = matrix.data
        return replace(matrix, data=data)

    decoder, protect = CpuDecoder(changed(checkpoint, paged), 2), ctypes.CDLL(None).mprotect
    expected, sequence = run(decoder, ids)
    sequence.truncate(1)
    unread = [
        own[plane, row]
        for name, own in pages.items()
        for row, depth in enumerate(trace[f"{name}_depths"][1])
        for plane in range(int(depth), 3)
    ]
    assert len(unread) > sum(own.shape[1] for own in pages.values())
    try:
        assert not any(protect(ctypes.c_void_p(each.ctypes.data), ctypes.c_size_t(page), 0) for each in unread)
        logits = decoder.decode([sequence], ids[1:])[0]
    finally:
        for each in unread:
            protect(ctypes.c_void_p(each.ctypes.data), ctypes.c_size_t(page), mmap.PROT_READ | mmap.PROT_WRITE)
    assert np.array_equal(logits, expected[1])
    for own in pages.values():  # the kernels read these pages, and no copy
        own ^= 0xFF
        assert not np.array_equal(run(decoder, ids)[0], expected)
        own ^= 0xFF


def layer_of(checkpoint):
    return FeedForwardWeights.read(checkpoint.config, lambda part: checkpoint.read(f"layers.0.{part}"))


def oracle(checkpoint, x):
    """The dense oracle's output, with no probe and no token at position 0."""
    plain, stored = reference._weights(checkpoint, 0)
    for part, matrix in stored.items():
        plain[part] = ffn.GradedMatrix(np.stack([matrix.values(depth) for depth in (1, 2, 3)]), matrix.thresholds)
    config = replace(checkpoint.config, depth_scale=None, first_unthinned=False)
    return reference._feed_forward(config, plain, np.float64(x))


def computed(checkpoint, x, threads, ranks=1):
    """The sum of what each rank computes."""
    world, total = World(), np.zeros_like(x)
    world.size = min(ranks, checkpoint.config.n_experts) if checkpoint.config.experts else ranks
    for rank in range(world.size):
        world.rank = rank
        layer = CpuFeedForward([layer_of(checkpoint).share(world)], threads, len(x))
        y = layer(x)
        assert np.array_equal(y, layer(x, dense=True))
        assert np.array_equal(y, np.concatenate([layer(token[None]) for token in x]))
        total += y
    return total


def typical_error(y, expected):
    """Of the median token, as a share of the outputs' size. A rounding that tips a depth moves a few tokens further."""
    assert np.isfinite(y).all()
    return np.median(twin.rms(y - expected)) / np.sqrt(np.mean(expected**2))


@given(
    config=configs(WIDTHS.filter(lambda width: width > 30), ("silu", "gelu", "rs+")),
    seed=st.integers(0, 2**32),
    threads=st.integers(1, 4),
    ranks=st.integers(1, 3),
)
def test_a_layer_is_the_dense_oracle_but_for_its_roundings(config, seed, threads, ranks):
    checkpoint = without_probes(tiny.graded_checkpoint(config, seed=seed))
    x = np.random.default_rng(seed).standard_normal((9, config.d_model), np.float32)
    assert typical_error(computed(checkpoint, x, threads, ranks), oracle(checkpoint, x)) < 0.05


def test_long_rows_that_are_listed_by_depth_match_the_twin():
    checkpoint, ids = tiny.graded_checkpoint(tiny.config(d_model=70, d_ff=8200, n_layers=1)), decoder_cases.tokens(3)
    decoder = CpuDecoder(checkpoint, 2, trace=True)
    sequence = decoder.new_sequence()
    logits = np.concatenate([decoder.decode([sequence], [token]) for token in ids])
    decoder_cases.assert_matches_twin(checkpoint, ids, sequence, logits, 0)


def test_a_head_of_several_blocks_matches_the_twin():
    config = tiny.config(d_model=600, vocab_size=23_003, n_layers=1, exact_rows=1000)
    checkpoint, ids = tiny.graded_checkpoint(config), decoder_cases.tokens(3)
    logits, sequence = run(CpuDecoder(checkpoint, 2, trace=True), ids)
    decoder_cases.assert_matches_twin(checkpoint, ids, sequence, logits, 0)


@pytest.mark.parametrize("experts", [None, Experts(2, 2)])
def test_a_batch_that_takes_the_rows_in_blocks_gives_each_token_s_own_bits(experts):
    """Each matrix of an expert has over 2 MB of planes for one thread."""
    config = tiny.config(d_model=33, d_ff=11_300 * (2 if experts else 1), n_layers=1, experts=experts)
    checkpoint = without_probes(tiny.graded_checkpoint(config))
    x = np.random.default_rng(0).standard_normal((3, 33), np.float32)
    assert typical_error(computed(checkpoint, x, 1), oracle(checkpoint, x)) < 0.05


@pytest.mark.parametrize("depth", [1, 2, 3])
@pytest.mark.parametrize("byte", [0x55, 0xFF])
@pytest.mark.parametrize("sign", [1, -1])
def test_the_largest_levels_and_factors_overflow_no_sum(depth, byte, sign):
    """Every weight has the lowest or the highest level, and every factor and rounded input is the largest, exactly."""
    config = tiny.config(d_model=512, d_ff=64, n_layers=1, activation="silu")

    def extreme(name, matrix):
        rows, columns = matrix.shape
        row_scales, thresholds = np.full(rows, 2.0**-12, np.float32), np.zeros((3, rows), np.float32)
        if depth == 3:  # beside the largest, those whose low byte is the lowest
            row_scales[1:] *= (LARGE_FACTOR - 64) / LARGE_FACTOR
        thresholds[depth:] = 1e30
        # Only the first column is not zero, which makes the rotated input of `up` a constant, and the gate positive.
        column_scales = np.eye(1, columns, dtype=np.float32) * (sign if byte > 0x7F else -sign) ** name.endswith("gate")
        arrays = {"row_scales": row_scales, "thresholds": thresholds, "column_scales": column_scales}
        data = np.full_like(matrix.data, 0xFF)
        data[0] = byte
        return replace(matrix, data=data, **arrays)

    checkpoint = changed(without_probes(tiny.graded_checkpoint(config)), extreme)
    x = np.full((2, 512), sign, np.float32)
    expected = oracle(checkpoint, x)
    assert np.abs(expected).max() > 0
    np.testing.assert_allclose(computed(checkpoint, x, 1), expected, rtol=1e-5, atol=1e-6 * np.abs(expected).max())
