"""The whole model's forward pass, in plain NumPy and float64. Start here to see what castref computes.

The decoders and the trainer are tested against it, so it shares no arithmetic with them: the engine only opens the
file and hands over the config and the weights. T is the number of tokens, D the model's width and H the FFN's.
"""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from castref import ffn, moe
from castref_engine.checkpoint.base import Checkpoint
from castref_engine.checkpoint.graded import GradedWeights
from castref_engine.checkpoint.sources import Source, open_checkpoint
from castref_engine.config import ModelConfig
from castref_engine.errors import CastrefError
from castref_engine.features import Rope
from castref_engine.interface import checked_token_ids

__all__ = ["logits"]

Weights = Mapping[str, Any]  # float64 arrays, by their names in castref_engine.tensors; or `castref.ffn.GradedMatrix`
Cache = dict[int, tuple[np.ndarray, np.ndarray]]  # the keys and the values of each layer that has its own


def logits(model: Source | Checkpoint, token_ids: ArrayLike) -> np.ndarray:
    """(T, vocab) float64: after each token, the scores of the next.

    ``model`` is a cast file, a Hugging Face folder, a hub id, or the ``checkpoint`` of a loaded model.
    """
    checkpoint = model if isinstance(model, Checkpoint) else open_checkpoint(model)
    config = checkpoint.config
    ids = checked_token_ids(token_ids, config.vocab_size)
    if len(ids) > config.max_context:
        raise CastrefError(f"{len(ids):,} tokens do not fit the context of {config.max_context:,}")

    ends, _ = _weights(checkpoint, None)
    x = ends["embedding"][ids] * config.embedding_scale  # (T, D)
    if config.learned_positions:
        x = x + ends["positions"][: len(ids)]
    embeddings = _layer_embeddings(config, ends, ids, x)
    cache: Cache = {}
    aside = np.zeros(())
    for layer, own in enumerate(config.layers):
        w, graded = _weights(checkpoint, layer)
        if own.has_mixer:
            normed = _norm(config, w, "attention_norm", x)
            w |= _graded(config, graded, ("qkv", "attention_out"), normed, x)
            x = x + _output(config, w, "attention_output_norm", _mixer(config, w, normed, layer, cache))
        normed = _norm(config, w, "ffn_norm", x)
        w |= _graded(config, graded, ("gate", "gate_v", "up", "down"), normed, x)
        y = _feed_forward(own, w, normed, x)
        if own.sets_aside:  # the next layer has no mixer, so its FFN reads the same stream
            aside = _rms_norm(config, y, w["ffn_output_norm"])
            continue
        if own.joins_aside:
            y = aside + _rms_norm(config, y, w["ffn_part_norm"])
        x = x + _output(config, w, "ffn_output_norm", y)
        if config.layer_embedding_dim:
            y = _linear(
                w, "embedding_out", ffn.activate(_linear(w, "embedding_gate", x), "gelu_tanh") * next(embeddings)
            )
            x = x + _output(config, w, "embedding_output_norm", y)
        x = x * w.get("layer_scale", 1)
    scores = _head(config, ends, _norm(config, ends, "final_norm", x))
    return _capped(scores * config.logit_scale, config.logit_cap)


def _weights(checkpoint: Checkpoint, layer: int | None) -> tuple[dict[str, Any], dict[str, GradedWeights]]:
    """A layer's tensors, or with None those outside the layers: the plain ones, and the graded ones."""
    plain, graded = {}, {}
    for spec in checkpoint.config.tensors.values():
        if spec.layer != layer:
            continue
        if spec.is_matrix and isinstance(matrix := checkpoint.matrix(spec.name), GradedWeights):
            graded[spec.part] = matrix
        else:
            plain[spec.part] = checkpoint.read_float(spec.name).astype(np.float64)
    return plain, graded


def _graded(
    config: ModelConfig, stored: Mapping[str, GradedWeights], parts: tuple[str, ...], normed: np.ndarray, x: np.ndarray
) -> dict[str, ffn.GradedMatrix]:
    """A block's graded matrices with each token's thresholds, from the block's input after and before its norm.

    A matrix's probe predicts the logarithm of how much a token's errors matter. The thresholds go with one over the
    root of that, and with the model's ``depth_scale``. At position 0 they are 0.
    """
    matrices = {}
    for part in stored.keys() & set(parts):
        matrix = stored[part]
        *weights, of_size, constant, lowest, highest = matrix.probe.astype(np.float64)
        matters = normed @ np.array(weights) + of_size * np.log(np.mean(x**2, axis=-1) + 1e-12) + constant
        scales = config.depth_scale / np.sqrt(np.exp(np.fmin(np.fmax(matters, lowest), highest)))  # never NaN
        scales[:1] = 0
        by_depth = np.stack([matrix.values(depth) for depth in (1, 2, 3)])
        matrices[part] = ffn.GradedMatrix(by_depth, scales[:, None, None] * matrix.thresholds)
    return matrices


def _layer_embeddings(config: ModelConfig, w: Weights, ids: np.ndarray, x: np.ndarray) -> Iterator[np.ndarray]:
    """For each layer in turn, (T, P): a row of a table, joined with a projection of the token's embedding ``x``."""
    size = config.layer_embedding_dim or 0
    rows, projected = w["layer_embedding"][ids] * np.sqrt(size), x @ w["layer_projection"].T / np.sqrt(config.d_model)
    for start in range(0, rows.shape[1], size):
        own = slice(start, start + size)
        yield (rows[:, own] + _rms_norm(config, projected[:, own], w["layer_projection_norm"])) / np.sqrt(2)


def _rearranged(matrix: Any, change: Callable[[np.ndarray], np.ndarray]) -> Any:
    """Apply a change of the last two axes to a plain matrix, or to each depth of a graded one."""
    return replace(matrix, weights=change(matrix.weights)) if isinstance(matrix, ffn.GradedMatrix) else change(matrix)


def _linear(w: Weights, name: str, x: np.ndarray) -> np.ndarray:
    return (w[name](x) if isinstance(w[name], ffn.GradedMatrix) else x @ w[name].T) + w.get(f"{name}_bias", 0)


def _thresholds(config: ModelConfig, w: Weights, name: str, tokens: int) -> np.ndarray:
    """A site's thresholds for each token. Zeros sparsify nothing, and position 0 has them if the config says so."""
    if not config.thinned:
        return np.zeros(())
    sparsified = np.arange(tokens) >= (1 if config.first_unthinned else 0)
    return np.where(sparsified[:, None], w[name], 0)


def _rms_norm(config: ModelConfig, x: np.ndarray, gain: np.ndarray | float) -> np.ndarray:
    return x / np.sqrt(np.mean(x**2, axis=-1, keepdims=True) + config.norm_eps) * gain


def _norm(config: ModelConfig, w: Weights, name: str, x: np.ndarray) -> np.ndarray:
    """The norm before a block or the head: an RMSNorm, or a LayerNorm."""
    if config.layer_norm:
        return _rms_norm(config, x - x.mean(axis=-1, keepdims=True), w[name]) + w[f"{name}_bias"]
    return _rms_norm(config, x, w[name])


def _output(config: ModelConfig, w: Weights, norm: str, y: np.ndarray) -> np.ndarray:
    """What a block adds to the residual stream."""
    return config.residual_scale * (_rms_norm(config, y, w[norm]) if config.output_norms else y)


def _capped(scores: np.ndarray, cap: float | None) -> np.ndarray:
    return scores if cap is None else cap * np.tanh(scores / cap)


def _logistic(x: np.ndarray) -> np.ndarray:
    return np.exp(-np.logaddexp(0, -x))


def _mixer(config: ModelConfig, w: Weights, x: np.ndarray, layer: int, cache: Cache) -> np.ndarray:
    """The block in which a token learns of the earlier ones."""
    own = config.layers[layer]
    qkv = _linear(w, "qkv", ffn.thin(x, _thresholds(config, w, "attention_input_threshold", len(x))))
    if own.is_delta:
        out = _delta_net(own, w, qkv, _linear(w, "delta_gates", x))
    else:
        out = _attention(config, w, qkv, layer, cache)
    return _linear(w, "attention_out", ffn.thin(out, _thresholds(config, w, "attention_output_threshold", len(x))))


def _delta_net(config: ModelConfig, w: Weights, qkv: np.ndarray, gates: np.ndarray) -> np.ndarray:
    """Gated DeltaNet. Each head's state maps keys to values: it decays, and then moves towards the token's own pair."""
    sizes, tokens = config.delta_net, len(qkv)
    assert sizes is not None
    padded = np.pad(qkv[:, : sizes.channels], ((sizes.taps - 1, 0), (0, 0)))
    taps = w["delta_convolution"].reshape(sizes.taps, sizes.channels)
    mixed = ffn.activate(sum(weights * padded[tap : tap + tokens] for tap, weights in enumerate(taps)), "silu")
    q, k = (mixed[:, rows].reshape(tokens, sizes.key_heads, sizes.key_dim) for rows in config.qkv_rows[:2])
    q, k = (each / np.sqrt(np.sum(each**2, axis=-1, keepdims=True) + 1e-6) for each in (q, k))
    q, k = (np.repeat(each, sizes.value_heads // sizes.key_heads, axis=1) for each in (q / np.sqrt(sizes.key_dim), k))
    shape = tokens, sizes.value_heads, sizes.value_dim
    v, z = mixed[:, config.qkv_rows[2]].reshape(shape), qkv[:, config.qkv_rows[3]].reshape(shape)

    writing, time = np.split(gates, 2, axis=1)  # each (T, heads)
    decays = np.exp(-np.exp(w["delta_log_rate"]) * np.logaddexp(0, time + w["delta_time_bias"]))
    state, out = np.zeros((sizes.value_heads, sizes.key_dim, sizes.value_dim)), np.zeros(shape)
    for t in range(tokens):
        state = state * decays[t, :, None, None]
        missing = v[t] - np.einsum("hk,hkv->hv", k[t], state)
        state = state + np.einsum("h,hk,hv->hkv", _logistic(writing[t]), k[t], missing)
        out[t] = np.einsum("hk,hkv->hv", q[t], state)
    return (_rms_norm(config, out, w["delta_norm"]) * ffn.activate(z, "silu")).reshape(tokens, sizes.value_size)


def _attention(config: ModelConfig, w: Weights, qkv: np.ndarray, layer: int, cache: Cache) -> np.ndarray:
    """Grouped-query attention, in which a token sees the layer's window of positions up to its own."""
    own = config.layers[layer]

    def heads(rows: slice, count: int, norm: str) -> np.ndarray:
        """(count, T, head_dim)."""
        found = qkv[:, rows].reshape(len(qkv), count, own.head_dim).swapaxes(0, 1)
        return _rms_norm(config, found, w[norm]) if norm in w else found

    q = _rotate(config, layer, heads(own.qkv_rows[0], own.n_heads, "query_norm"))
    if own.has_kv:
        k, v = heads(own.qkv_rows[1], own.n_kv_heads, "key_norm"), heads(own.value_rows, own.n_kv_heads, "")
        cache[layer] = _rotate(config, layer, k), _rms_norm(config, v, 1) if config.value_norm else v
    k, v = cache[config.kv_source(layer)]

    positions = np.arange(len(qkv))
    if growth := config.query_growth:
        q = q * (1 + growth.rate * np.log(1 + positions // growth.span))[:, None]
    back = positions[:, None] - positions  # (T, T): how far each key lies before each query
    seen = (back >= 0) & (back < config.window(layer))
    scale, outputs = config.attention_scale or 1 / np.sqrt(own.head_dim), []
    for head in range(config.n_heads):
        shared = head // (own.n_heads // own.n_kv_heads)
        scores = np.where(seen, _capped(q[head] @ k[shared].T * scale, config.attention_cap), -np.inf)
        shares = np.exp(scores - scores.max(axis=1, keepdims=True, initial=-np.inf))
        outputs.append(shares / shares.sum(axis=1, keepdims=True) @ v[shared])
    out = np.concatenate(outputs, axis=1)
    return out * _logistic(qkv[:, own.qkv_rows[3]]) if config.attention_gate else out


def _rotate(config: ModelConfig, layer: int, heads: np.ndarray) -> np.ndarray:
    """RoPE: entries i and i + head_dim / 2 of a head turn together, by an angle that grows with the position."""
    rope, tokens, turned = config.rope(layer), heads.shape[1], heads.copy()
    if rope is None:
        return heads
    first = np.arange(rope.pairs)
    second = first + heads.shape[2] // 2
    angles = np.arange(tokens)[:, None] * _radians_per_position(rope, len(first), tokens)  # (T, pairs)
    gain = rope.scaling.attention_factor if rope.scaling else 1
    a, b, cos, sin = heads[..., first], heads[..., second], gain * np.cos(angles), gain * np.sin(angles)
    turned[..., first], turned[..., second] = a * cos - b * sin, b * cos + a * sin
    return turned


def _radians_per_position(rope: Rope, count: int, tokens: int) -> np.ndarray:
    """For each pair that turns. RoPE scaling slows the pairs that turned few times in the original context."""
    pairs, scaling = np.arange(count), rope.scaling
    rates = rope.theta ** (-pairs / count)
    if scaling is None:
        return rates
    if scaling.kind == "longrope":  # the whole text's length decides, for its first tokens too
        return rates / np.array(scaling.long_factors if tokens > scaling.original_context else scaling.short_factors)
    few, many = scaling.low_freq_factor, scaling.high_freq_factor
    if scaling.kind == "linear":
        slowed = np.ones(len(pairs))
    elif scaling.kind == "llama3":
        slowed = np.interp(scaling.original_context * rates / (2 * np.pi), [few, many], [1, 0])
    else:  # YaRN ramps between the pairs that turn so many times
        logs = np.log(scaling.original_context / (2 * np.pi * np.array([many, few])))
        first, last = logs * count / np.log(rope.theta)
        if scaling.truncate:
            first, last = np.floor(first), np.ceil(last)
        first, last = max(first, 0), min(last, 2 * count - 1)
        slowed = np.clip((pairs - first) / (last - first or 1e-3), 0, 1)
    return rates * (1 - slowed + slowed / scaling.factor)


def _feed_forward(config: ModelConfig, w: Weights, x: np.ndarray, stream: np.ndarray | None = None) -> np.ndarray:
    """``down (A(gate x) * B(up x))``, as `castref.ffn` states it, or with no ``up``, or a mixture of such layers.

    A scaled router reads the residual ``stream`` through its own norm.
    """
    options: dict[str, Any] = {
        name: w[name] for name in ("threshold", "gate_bias", "up_bias", "down_bias") if name in w
    }
    for name in w.keys() & {"input_threshold", "activation_threshold", "product_threshold"}:
        options[name] = _thresholds(config, w, name, len(x))
    if experts := config.experts:  # each is an equal run of the units
        for name in options.keys() - {"input_threshold", "down_bias"}:
            options[name] = np.stack(np.split(options[name], experts.count, axis=-1), axis=-2)
        gate, up, down = (
            _rearranged(w[name], lambda rows: np.stack(np.split(rows, experts.count, axis=-2), axis=-3))
            for name in ("gate", "up", "down")
        )
        choice = experts.active, experts.normalise, experts.scores, experts.shared
        router = moe.Router(w["router"], *choice, w.get("expert_scales", 1.0))
        if config.scaled_router and stream is not None:
            options["router_input"] = _rms_norm(config, stream, w["router_norm"])
        return moe.dense_forward(
            x, router, gate, up, _rearranged(down, np.matrix_transpose), activation=config.activation, **options
        )
    options |= {"activation": config.activation, "up_activation": config.up_activation}
    first = ffn.LoPAGate(w["gate_u"], w["gate_v"], w["gate_gain"]) if config.gate_rank else w["gate"]
    return ffn.dense_forward(x, first, w.get("up"), _rearranged(w["down"], np.matrix_transpose), **options)


def _head(config: ModelConfig, w: Weights, x: np.ndarray) -> np.ndarray:
    """With a low-bit head, only its top ``exact_rows``, and any that tie with the last, get exact scores."""
    exact = x @ w[config.head_name].T
    if config.exact_rows is None:
        return exact
    low_bit = x @ w["rough_head"].T + w["rough_head_bias"]
    last = np.sort(low_bit, axis=1)[:, -config.exact_rows, None]
    return np.where(low_bit >= last, exact, low_bit + x @ w["head_mean"][:, None])
