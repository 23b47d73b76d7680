"""One transformer layer, forward and backward. ``w`` holds its weights and ``d_w`` their gradients."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from castref.train.activations import Array
from castref.train.ops import Ops
from castref.train.routing import Routed, route, route_backward
from castref_engine.config import LOPA_EPS, ModelConfig

Weights = Mapping[str, Array]


class AttentionPass(NamedTuple):
    x: Array  # (N, D)
    normed: Array  # (N, D)
    inner: Any
    mixed: Array  # (N, heads * head_dim)
    raw_heads: list[Array]  # queries and keys before their norms, if they have any: (N * heads, head_dim)


def _normed_heads(config: ModelConfig) -> list[tuple[str, slice]]:
    return list(zip(("query_norm", "key_norm"), config.qkv_rows, strict=False)) if config.qk_norm else []


def attention_forward(
    ops: Ops, config: ModelConfig, w: Weights, x: Array, rotations: Array, window: int
) -> tuple[Array, AttentionPass]:
    normed = ops.rms_norm(x, w["attention_norm"], config.norm_eps)
    qkv, raw_heads = ops.matmul(normed, w["qkv"].T), []
    if config.qkv_bias:
        qkv += w["qkv_bias"]
    for gain, columns in _normed_heads(config):
        raw_heads.append(ops.copy(qkv[:, columns]).reshape(-1, config.head_dim))
        qkv[:, columns] = ops.wide(ops.rms_norm(raw_heads[-1], w[gain], config.norm_eps)).reshape(len(x), -1)
    mixed, inner = ops.attention(config, qkv, rotations, window)
    y = x + w["attention_out_bias"] if config.attention_out_bias else ops.copy(x)
    return ops.matmul(mixed, w["attention_out"].T, y), AttentionPass(x, normed, inner, mixed, raw_heads)


def attention_backward(
    ops: Ops, config: ModelConfig, w: Weights, d_w: Weights, saved: AttentionPass, d_x: Array, rotations: Array
) -> None:
    """Turns ``d_x`` from the gradient for the block's output into that for its input, in place."""
    d_y = ops.operand(d_x)
    ops.matmul(d_y.T, saved.mixed, d_w["attention_out"])
    d_qkv = ops.attention_backward(config, ops.matmul(d_y, w["attention_out"]), saved.inner, rotations)
    if config.attention_out_bias:
        d_w["attention_out_bias"][...] += d_x.sum(axis=0)
    for (gain, columns), raw in zip(_normed_heads(config), saved.raw_heads, strict=True):
        d_heads, d_raw = ops.copy(ops.wide(d_qkv[:, columns])).reshape(raw.shape), ops.xp.zeros_like(raw)
        ops.rms_norm_backward(d_heads, raw, w[gain], config.norm_eps, d_w[gain], d_raw)
        d_qkv[:, columns] = ops.operand(d_raw).reshape(len(d_x), -1)
    if config.qkv_bias:
        d_w["qkv_bias"][...] += ops.wide(d_qkv).sum(axis=0)
    ops.matmul(d_qkv.T, saved.normed, d_w["qkv"])
    d_normed = ops.matmul(d_qkv, w["qkv"])
    ops.rms_norm_backward(d_normed, saved.x, w["attention_norm"], config.norm_eps, d_w["attention_norm"], d_x)


class FeedForwardPass(NamedTuple):
    x: Array  # (N, D)
    normed: Array  # (N, D)
    latent: tuple[Array, Array] | None  # LoPA's V x, before and after its norm: (N, r)
    g: Array  # (N, H) the gate's pre-activations
    u: Array  # (N, H)
    threshold: Array  # (H,)
    hidden: Array  # (N, H)
    dead: Array  # the number of zeros that the gate gave, in the experts taken
    gates: Array  # the number of its outputs there
    routed: Routed | None


def gate_forward(ops: Ops, config: ModelConfig, w: Weights, normed: Array) -> tuple[Array, tuple[Array, Array] | None]:
    """``g`` and ``latent`` of `FeedForwardPass`."""
    if config.gate_rank is None:
        return ops.matmul(normed, w["gate"].T), None
    raw = ops.matmul(normed, w["gate_v"].T)
    latent = ops.rms_norm(raw, w["gate_gain"], LOPA_EPS)
    g, x = ops.matmul(latent, w["gate_u"].T), ops.wide(normed)
    for start in range(0, config.d_ff, config.d_model):
        g[:, start : start + config.d_model] += x[:, : config.d_ff - start]
    return g, (raw, latent)


def fixed(threshold: Array) -> Callable[[Array], Array]:
    """A ``threshold_for`` that does not look at the gate."""
    return lambda g: threshold


def feed_forward(
    ops: Ops, config: ModelConfig, w: Weights, x: Array, threshold_for: Callable[[Array], Array]
) -> tuple[Array, FeedForwardPass]:
    normed = ops.rms_norm(x, w["ffn_norm"], config.norm_eps)
    g, latent = gate_forward(ops, config, w, normed)
    u, gates, routed = ops.matmul(normed, w["up"].T), g.size, None
    if config.experts:
        g, u, routed = route(ops, config.experts, ops.matmul(normed, w["router"].T), g, u)
        gates = (routed.weights != 0).sum() * config.expert_units
    threshold = threshold_for(g)
    hidden, dead = ops.gate(config, g, u, threshold)
    dead = dead - (g.size - gates) if routed else dead
    saved = FeedForwardPass(x, normed, latent, g, u, threshold, hidden, dead, gates, routed)
    return ops.matmul(hidden, w["down"], ops.copy(x)), saved


def feed_forward_backward(
    ops: Ops,
    config: ModelConfig,
    w: Weights,
    d_w: Weights,
    saved: FeedForwardPass,
    d_x: Array,
    d_gated: Array | None,
    d_logits: Array | None,
) -> Array:
    """Changes ``d_x`` in place as `attention_backward` does, and returns the gradient for ``hidden``.

    ``d_gated`` and ``d_logits`` are any further gradients for the gate's outputs and the router's logits.
    """
    d_y = ops.operand(d_x)
    ops.matmul(saved.hidden.T, d_y, d_w["down"])
    d_hidden = ops.matmul(d_y, w["down"].T)
    d_g, d_u = ops.gate_backward(config, d_hidden, saved.g, saved.u, saved.threshold, d_gated)
    if config.experts and saved.routed:
        d_routed, d_u = route_backward(config.experts, saved.routed, ops.wide(d_u))
        d_logits, d_u = ops.operand(d_routed if d_logits is None else d_routed + d_logits), ops.operand(d_u)
    ops.matmul(d_u.T, saved.normed, d_w["up"])
    d_normed = ops.matmul(d_u, w["up"])
    if d_logits is not None:
        ops.matmul(d_logits.T, saved.normed, d_w["router"])
        ops.matmul(d_logits, w["router"], d_normed)
    if saved.latent is None:
        ops.matmul(d_g.T, saved.normed, d_w["gate"])
        ops.matmul(d_g, w["gate"], d_normed)
    else:
        raw, latent = saved.latent
        for start in range(0, config.d_ff, config.d_model):
            d_normed[:, : config.d_ff - start] += ops.wide(d_g[:, start : start + config.d_model])
        ops.matmul(d_g.T, latent, d_w["gate_u"])
        d_raw = ops.xp.zeros_like(raw)
        ops.rms_norm_backward(ops.matmul(d_g, w["gate_u"]), raw, w["gate_gain"], LOPA_EPS, d_w["gate_gain"], d_raw)
        d_raw = ops.operand(d_raw)
        ops.matmul(d_raw.T, saved.normed, d_w["gate_v"])
        ops.matmul(d_raw, w["gate_v"], d_normed)
    ops.rms_norm_backward(d_normed, saved.x, w["ffn_norm"], config.norm_eps, d_w["ffn_norm"], d_x)
    return d_hidden
