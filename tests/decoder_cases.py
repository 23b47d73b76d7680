"""The properties of a whole decoder, whichever device it runs on."""

from dataclasses import replace

import numpy as np

import tiny
from castref import reference
from castref_engine.config import Experts, RopeScaling

CONFIGS = {
    "grouped": tiny.config(),
    "silu-untied": tiny.config(activation="silu", tied_embeddings=False, n_heads=3, n_kv_heads=3, head_dim=72),
    "lopa": tiny.config(gate_rank=7, up_activation="rs+", d_model=33, d_ff=150),
    "windows-biases-norms": tiny.config(
        windows=(5, 131),
        qkv_bias=True,
        attention_out_bias=True,
        qk_norm=True,
        head_dim=38,
        rope_scaling=RopeScaling("yarn", 4.0, 64, 1.0, 32.0, 1.2),
    ),
    "experts": tiny.config(d_ff=5 * 37, experts=Experts(5, 2)),
    "cast-router": tiny.config(d_ff=3 * 70, experts=Experts(3, 3, False, "rs+"), activation="silu"),
    "one-kv-head": tiny.config(n_heads=11, n_kv_heads=1, head_dim=2, rope_scaling=RopeScaling("llama3", 8.0, 32)),
}
# Relative to the logits' root mean square. Other formats round their activations and their cache.
TOLERANCE = {"f32": 1e-5, "bf16": 2e-2, "int8": 4e-2, "int4": 4e-2}


def tokens(count, seed=0):
    return np.random.default_rng(seed).integers(67, size=count)


def scored(decoder, ids, dense=False):
    return np.concatenate(list(decoder.score(decoder.new_sequence(dense=dense), ids)))


def assert_close(logits, expected, dtype):
    assert logits.shape == expected.shape
    error = np.sqrt(np.mean((logits - expected) ** 2, axis=-1) / np.mean(expected**2))
    assert np.all(error < 5 * TOLERANCE[dtype]), error.max()
    assert error.mean() < TOLERANCE[dtype]


def check_matches_reference(open_decoder, config, dtype, length, steps):
    """Prefill and then decode, sparse and dense, against the trainer's float64 forward pass."""
    if dtype != "f32" and config.experts:  # like a threshold, the choice of the best few is a jump that rounding trips
        config = replace(config, experts=replace(config.experts, active=config.experts.count))
    checkpoint, ids = tiny.checkpoint(config, dtype, threshold=0.5 * (dtype == "f32")), tokens(length)
    decoder, expected = open_decoder(checkpoint), reference.logits(checkpoint, ids)
    assert_close(scored(decoder, ids), expected, dtype)
    run = tiny.network(checkpoint).forward(ids[None])
    for dense in (False, True):
        sequence = decoder.new_sequence(dense=dense)
        rows = [decoder.prefill(sequence, ids[:-steps])]
        rows += [decoder.decode([sequence], [token])[0] for token in ids[-steps:]]
        assert_close(np.stack(rows), expected[-steps - 1 :], dtype)
        assert sequence.length == length
        assert abs(sequence.sparsity - sum(run.dead) / sum(run.gates)) < 0.005
        assert abs(sequence.gates / sum(run.gates) - 1) <= 2 * TOLERANCE[dtype]


def check_batch_equals_alone(open_decoder, config, dtype, lengths):
    decoder = open_decoder(tiny.checkpoint(replace(config, n_layers=1), dtype, threshold=2.0))
    sequences = [decoder.new_sequence() for _ in lengths]
    for seed, (sequence, length) in enumerate(zip(sequences, lengths, strict=True)):
        decoder.prefill(sequence, tokens(length, seed))
    last = tokens(len(lengths))
    together = decoder.decode(sequences, last)
    assert np.isfinite(together).all()
    for sequence, token, logits in zip(sequences, last, together, strict=True):
        sequence.truncate(sequence.length - 1)
        assert np.array_equal(decoder.decode([sequence], [token])[0], logits)
