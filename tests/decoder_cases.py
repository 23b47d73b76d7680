"""The properties of a whole decoder, whichever device it runs on."""

from dataclasses import replace

import numpy as np

import roundings
import tiny
import twin
from castref import reference
from castref_engine.checkpoint.base import Checkpoint, from_arrays
from castref_engine.checkpoint.formats import FORMATS, as_float32
from castref_engine.cpu.kernels.attention import ELEMENT_BYTES, TILE_WIDTH, head_bytes
from castref_engine.cpu.simd.target import HOST
from castref_engine.features import Experts, RopeScaling
from castref_engine.memory import round_up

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
    "two-matrix-relu": tiny.config(gated=False, activation="relu", d_ff=101),
    **{name: tiny.config(**features) for name, features in tiny.FEATURES.items()},
}
# What whole-model casts add. Rows of 70 and more span several of the blocks that threads and ranks share.
CAST_CONFIGS = {
    "thinned": tiny.light_config(d_model=70, d_ff=171),
    "thinned-bare": tiny.config(thinned=True, d_model=33, tied_embeddings=False),
    "thinned-lopa": tiny.light_config(gate_rank=7, activation="rs+", up_activation="rs+", d_model=33, d_ff=150),
    "thinned-experts": tiny.light_config(d_model=45, d_ff=5 * 37, experts=Experts(5, 2), tied_embeddings=False),
    "biases-two-passes": tiny.config(ffn_bias=True, exact_rows=1, d_ff=3 * 37, experts=Experts(3, 2)),
    **{f"thinned-{name}": tiny.light_config(**features) for name, features in tiny.FEATURES.items()},
}
MIXED_FORMATS = {"layers.0.qkv": "int4", "attention_out": "bf16", "layers.1.up": "int5", "layers.0.down": "f32"}
MIXED_FORMATS |= {"layers.0.gate": "bf16", "layers.1.gate": "int4", "gate_v": "f32", "gate_u": "int4"}
TIGHT = 1e-5  # a token's error against the twin, relative to its root mean square, in any format


def tokens(count, seed=0):
    return np.random.default_rng(seed).integers(67, size=count)


def with_rates(checkpoint, lowest=-7, highest=0):
    """With that range of `delta_log_rate`. A tiny model's own heads forget within a few tokens, and these do not."""
    names = [name for name, spec in checkpoint.config.tensors.items() if spec.part == "delta_log_rate"]
    rates = {name: np.linspace(lowest, highest, checkpoint.config.delta_net.value_heads) for name in names}
    return replace(checkpoint, source=lambda name: rates[name] if name in rates else checkpoint.source(name))


def scored(decoder, ids, dense=False):
    return np.concatenate(list(decoder.score(decoder.new_sequence(dense=dense), ids)))


def _rms(x):
    return np.sqrt(np.mean(x.reshape(len(x), -1) ** 2, axis=1))


def assert_close(logits, expected):
    """For f32 against the reference, whose RoPE angles are not rounded to float32."""
    assert logits.shape == expected.shape
    error = _rms(logits - expected) / _rms(expected)
    assert error.max() < 5e-5
    assert error.mean() < 1e-5


def _stored_heads(sequence, kv_dtype):
    """By layer, the bytes of a sequence's cache, (pages, n_kv_heads, bytes). It must have freed nothing."""
    decoder, config, element, heads = sequence.decoder, sequence.decoder.config, ELEMENT_BYTES[kv_dtype], {}
    on_cuda = decoder.device == "cuda"
    download = decoder.runtime.download if on_cuda else np.asarray
    parts = {window: np.stack([*map(download, pages)]) for window, pages in sequence._pages.items()}
    for layer, own in enumerate(config.layers):
        if own.has_kv:
            window = decoder.context if on_cuda else min(config.window(layer), decoder.context)
            size = head_bytes(own.head_dim, round_up(own.head_dim, TILE_WIDTH), element)
            size = sequence.page * 2 * round_up(own.head_dim, 8) * element if on_cuda else size
            stored, parts[window] = np.split(parts[window], [own.n_kv_heads * size], axis=1)
            heads[layer] = stored.reshape(len(stored), own.n_kv_heads, size).copy()
    assert not any(rest.size for rest in parts.values())
    return heads


def cache_of(sequence, kv_dtype):
    """A sequence's keys and values as the twin takes them, by the layers that have some."""
    stored = _stored_heads(sequence, kv_dtype)
    layers = sequence.decoder.config.layers
    return {layer: _decoded(sequence, heads, layers[layer].head_dim, kv_dtype) for layer, heads in stored.items()}


def _decoded(sequence, stored, head_dim, kv_dtype):
    """Each device's attention kernel gives its layout."""
    heads, page = stored.shape[:2], sequence.page
    if kv_dtype == "int8":
        stored, scales = stored[..., : -8 * page].view(np.int8), stored[..., -8 * page :].view(np.float32)
    else:
        stored = as_float32(stored.view(np.float32 if kv_dtype == "f32" else np.uint16))
    if sequence.decoder.device == "cuda":
        keys, values = (half.reshape(*heads, page, -1) for half in np.split(stored, 2, axis=-1))
    else:
        if kv_dtype == "bf16":  # from the order of planes to that of columns
            stored = stored.reshape(-1, HOST.lanes, 2).swapaxes(1, 2).reshape(stored.shape)
        keys, values = np.split(stored, [head_dim * page], axis=-1)
        keys, values = keys.reshape(*heads, -1, page).swapaxes(-1, -2), values.reshape(*heads, page, -1)
    if kv_dtype == "int8":
        keys = keys @ np.linalg.inv(roundings.hadamard(head_dim)) * scales[..., :page, None]
        values = values * scales[..., page:, None]
    both = np.concatenate([keys[..., :head_dim], values[..., :head_dim]], axis=1)
    return both.swapaxes(1, 2).reshape(-1, 2 * heads[1], head_dim)[: sequence.length].astype(np.float64)


def by_token(cache):
    """All layers of a cache side by side, (T, entries)."""
    return np.hstack([heads.reshape(len(heads), -1) for heads in cache.values()])


def _roundings(decoder, dtype, length, prefilled):
    """Each way in which the decoder rounded, with the positions that went that way."""
    positions = np.arange(length)
    if decoder.device == "cpu":
        rounding, prompt = roundings.on_cpu(dtype, HOST.pair_dot), prefilled * decoder.full_depth_prompts
        return [(rounding._replace(prompt=True), positions[:prompt])] * (prompt > 0) + [(rounding, positions[prompt:])]
    last_chunk = prefilled % decoder.chunk
    together = prefilled - last_chunk if last_chunk <= decoder.short else prefilled
    return [
        (roundings.on_cuda(dtype, prefill=True), positions[:together]),
        (roundings.on_cuda(dtype, prefill=False), positions[together:]),
    ]


def rows_of_cuda_step(checkpoint, sequence):
    """By a matrix's name, whether the last token of a decoded sequence needed each of its stored rows."""
    rounding = roundings.on_cuda(checkpoint.format.name, prefill=False)
    run = twin.Twin(checkpoint, sequence.tokens, rounding, cache_of(sequence, "bf16" if rounding.cache else "f32"))
    return {name: rows[-1] for name, rows in run.needed_rows.items()}


def take_trace(decoder):
    """What a decoder has traced since the last time, with its passes joined."""
    passes = decoder.traces
    trace = {site: np.concatenate([each[site] for each in passes]) for site in passes[0]}
    passes.clear()
    return trace


def assert_matches_twin(checkpoint, ids, sequence, logits, prefilled, ranks=None):
    """Check each token by its trace and by what it wrote to the cache, and the last ones by their ``logits`` too.

    The first ``prefilled`` came from `prefill`, or on CUDA from `score`. ``ranks`` is as in `roundings.Rounding`.
    """
    dtype, first = checkpoint.format.name, len(ids) - len(logits)
    assert sequence.length == len(ids)
    cache, trace = cache_of(sequence, "f32" if dtype == "f32" else "bf16"), take_trace(sequence.decoder)
    error, tallies = (
        np.full(len(ids), np.nan),
        dict.fromkeys(["gates", "dead_gates", "live_weights", "plane_weights"], 0),
    )
    earlier, done = {}, 0
    for rounding, positions in _roundings(sequence.decoder, dtype, len(ids), prefilled):
        run = twin.Twin(checkpoint, ids, rounding._replace(ranks=ranks or {}), cache, trace, earlier)
        done += len(positions)
        earlier = {layer: inputs[:done] for layer, inputs in run.delta_inputs.items()}
        for site, deviations in run.deviations.items():
            assert deviations[positions].max(initial=0) < twin.NEAR, site
        exact = by_token(run.keys_and_values)
        half_step = rounding.cache(exact) / 2 if rounding.cache else 0
        excess = np.maximum(np.abs(by_token(cache) - exact) - half_step, 0)
        own = _rms(excess) / np.maximum(_rms(exact), 1e-30)
        assert logits.shape == run.logits[first:].shape
        own[first:] = np.maximum(own[first:], _rms(logits - run.logits[first:]) / _rms(run.logits[first:]))
        error[positions] = own[positions]
        if not rounding.prompt:
            tallies = {name: count + getattr(run, name)[positions].sum() for name, count in tallies.items()}
    assert error.max() < TIGHT
    assert {name: getattr(sequence, name) for name in tallies} == tallies


def check_matches_reference(open_decoder, config, dtype, length, steps, formats=None):
    """Scoring, and prefill followed by decode, sparse and dense: against the twin, and in f32 the reference too."""
    checkpoint, ids = tiny.checkpoint(config, dtype, formats, threshold=0.5), tokens(length)
    decoder = open_decoder(checkpoint, trace=True)

    def check(sequence, logits, prefilled):
        assert_matches_twin(checkpoint, ids, sequence, logits, prefilled)
        if dtype == "f32":
            assert_close(logits, reference.logits(checkpoint, ids)[-len(logits) :])

    sequence = decoder.new_sequence()
    check(sequence, np.concatenate(list(decoder.score(sequence, ids))), 0 if decoder.full_depth_prompts else length)
    for dense in (False, True):
        sequence = decoder.new_sequence(dense=dense)
        rows = [decoder.prefill(sequence, ids[:-steps])]
        rows += [decoder.decode([sequence], [token])[0] for token in ids[-steps:]]
        check(sequence, np.stack(rows), length - steps)


def check_thresholds_keep_their_precision(open_decoder, dtype):
    """Random gates seldom lie near a threshold. Here all lie 1e-4 from theirs, and every format holds them exactly."""
    config, gate = tiny.config(n_layers=1, norm_eps=1e-12), 127 / 128
    arrays, dead = tiny.arrays(config), np.arange(config.d_ff) % 3 == 0
    arrays["embedding"][:] = arrays["layers.0.ffn_norm"][:] = 1
    arrays["layers.0.attention_out"][:] = arrays["layers.0.gate"][:] = 0
    arrays["layers.0.gate"][:, 0] = gate
    arrays["layers.0.threshold"] = gate + np.where(dead, 1e-4, -1e-4)
    decoder = open_decoder(Checkpoint(config, FORMATS[dtype], from_arrays(arrays)))
    sequence = decoder.new_sequence()
    decoder.prefill(sequence, tokens(5))
    assert sequence.dead_gates == 5 * dead.sum()
    decoder.decode([sequence], [0])
    assert sequence.dead_gates == 6 * dead.sum()


def check_batch_equals_alone(open_decoder, config, dtype, lengths):
    decoder = open_decoder(tiny.checkpoint(config, dtype, threshold=2.0))
    sequences = [decoder.new_sequence() for _ in lengths]
    for seed, (sequence, length) in enumerate(zip(sequences, lengths, strict=True)):
        decoder.prefill(sequence, tokens(length, seed))
    last = tokens(len(lengths))
    together = decoder.decode(sequences, last)
    assert np.isfinite(together).all()
    for sequence, token, logits in zip(sequences, last, together, strict=True):
        sequence.truncate(sequence.length - 1)
        assert np.array_equal(decoder.decode([sequence], [token])[0], logits)
