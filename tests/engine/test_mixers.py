"""DeltaNets and layers that share a KV cache on the CPU, in any sizes."""

from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import tiny
import twin
from castref import reference, testing
from castref_engine.checkpoint.base import Checkpoint, from_arrays
from castref_engine.checkpoint.formats import F32, FORMATS
from castref_engine.cpu.decoder import CpuDecoder
from castref_engine.cpu.kernels.workspace import TOKENS
from castref_engine.features import DeltaNet, LayerGroup
from decoder_cases import CAST_CONFIGS, CONFIGS, assert_matches_twin, scored, tokens, with_rates

DTYPES = st.sampled_from([*FORMATS, "graded"])
SIZES = testing.sizes(140).filter(lambda size: size > 6)  # fewer entries may all be near zero, and so have no scale


@st.composite
def delta_nets(draw):
    key_heads, group, taps = draw(st.integers(1, 3)), draw(st.integers(1, 3)), draw(st.integers(1, 5))
    sizes = DeltaNet(key_heads, key_heads * group, draw(SIZES), draw(SIZES), taps)
    groups = (LayerGroup((0, 2), mixer="delta_net"),)
    return tiny.config(n_layers=3, delta_net=sizes, layer_groups=groups, thinned=draw(st.booleans()))


@st.composite
def sharing_layers(draw):
    wide = {"mixer": draw(st.sampled_from(["attention", "keys_as_values"])), "n_kv_heads": 1, "rotary_pairs": 1}
    wide["head_dim"] = draw(st.just(512) | SIZES.map(lambda pairs: 2 * pairs))
    groups = LayerGroup((1, 3), **wide), LayerGroup((2, 3), mixer="shared_kv")
    changes = {"layer_groups": groups, "layer_embedding_dim": draw(SIZES), "n_heads": 2}
    # With a bias, a wide head's many products have one sign, and float32 rounds their sum more than the twin allows.
    flags = ["thinned", *["attention_gate", "qkv_bias"] * (wide["head_dim"] < 128)]
    changes |= {flag: draw(st.booleans()) for flag in flags}
    return replace(CONFIGS["shared-kv"], **changes)


@given(
    config=delta_nets() | sharing_layers(),
    dtype=DTYPES,
    threads=st.integers(1, 5),
    seed=st.integers(0, 2**32),
    prompt=st.integers(1, 12),
)
def test_any_sizes_match_the_twin(config, dtype, threads, seed, prompt):
    checkpoint, ids = with_rates(tiny.checkpoint(config, dtype, seed=seed, threshold=0.5)), tokens(prompt + 5, seed)
    decoder = CpuDecoder(checkpoint, threads, trace=True)
    sequence = decoder.new_sequence()
    logits = np.concatenate([[decoder.prefill(sequence, ids[:prompt])], *decoder.score(sequence, ids[prompt:])])
    assert_matches_twin(checkpoint, ids, sequence, logits, prompt)


@pytest.mark.parametrize("rates", [(-7, 0), (-100, -100), (2, 80)], ids=["usual", "never forgets", "forgets at once"])
def test_a_state_is_the_reference_s_over_a_long_text(rates):
    checkpoint, ids = with_rates(tiny.checkpoint(CONFIGS["delta-net"]), *rates), tokens(300)
    assert np.abs(twin.Twin(checkpoint, ids).logits - reference.logits(checkpoint, ids)).max() < 1e-10
    decoder = CpuDecoder(checkpoint, 2, trace=True)
    sequence = decoder.new_sequence()
    assert_matches_twin(checkpoint, ids, sequence, np.concatenate(list(decoder.score(sequence, ids))), len(ids))


@pytest.mark.parametrize("dtype", ["bf16", "int4", "graded"])
def test_no_chunk_or_batch_changes_a_bit_of_a_state(dtype):
    decoder = CpuDecoder(with_rates(tiny.checkpoint(CAST_CONFIGS["thinned-delta-net"], dtype)), 3)
    texts, sequences = np.stack([tokens(70, seed) for seed in range(3)]), [decoder.new_sequence() for _ in range(3)]
    for start, (sequence, ids) in enumerate(zip(sequences, texts, strict=True), 1):
        decoder.prefill(sequence, ids[:start], as_decode=True)
    together = [decoder.decode(sequences, texts[:, step + 1 :].diagonal()) for step in range(67)]
    for start, (found, ids) in enumerate(zip(np.stack(together, axis=1), texts, strict=True), 1):
        assert np.array_equal(found, scored(decoder, ids)[start : start + 67])


def test_nan_stays_in_its_own_state_until_that_is_cut_back():
    config = replace(CONFIGS["delta-net"], tied_embeddings=False, layer_groups=(), mixer="delta_net")
    arrays = tiny.arrays(config)
    arrays["embedding"][0, 3] = np.nan
    decoder = CpuDecoder(Checkpoint(config, F32, from_arrays(arrays)), 2)
    sequences, expected = [decoder.new_sequence(), decoder.new_sequence()], scored(decoder, [1, 2, 3, 4, 5, 6])
    for pair in ([1, 1], [0, 2], [3, 3], [4, 4], [5, 5], [6, 6]):
        broken, sound = decoder.decode(sequences, pair)
    assert np.isnan(broken).all()
    assert np.array_equal(sound, expected[-1])
    sequences[0].truncate(1)
    assert np.array_equal(decoder.decode(sequences[:1], [2])[0], expected[1])


@pytest.mark.parametrize(
    ("dtype", "changes", "skips"),
    [
        ("graded", {}, True),
        ("int4", {"activation": "gelu_tanh", "exact_rows": 9}, True),
        ("int4", {"activation": "gelu_tanh", "thinned": True}, False),
        ("int4", {"activation": "rs+"}, False),
    ],
)
@pytest.mark.parametrize("length", [1, 70, 300])
def test_a_prompt_skips_the_last_layers_that_share_a_cache_unless_its_zeros_count(dtype, changes, skips, length):
    """A traced decoder skips nothing."""
    checkpoint, ids = tiny.checkpoint(replace(CONFIGS["shared-kv"], **changes), dtype), tokens(length + 1)
    results = []
    for trace in (True, False):
        decoder = CpuDecoder(checkpoint, 2, trace=trace)
        sequence = decoder.new_sequence()
        logits = decoder.prefill(sequence, ids[:-1])
        assert decoder._space.counts[TOKENS] == (1 if skips and not trace else (length - 1) % decoder.prompt_chunk + 1)
        following = decoder.decode([sequence], ids[-1:])[0]
        results.append([*logits, *following, sequence.read, sequence.bits, sequence.sparsity, sequence.tallied])
    assert results[0] == results[1]
