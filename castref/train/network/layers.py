"""One transformer layer, forward and backward.

``config`` is the layer's own, ``w`` holds its weights and ``d_w`` their gradients.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

from castref.train.network.hooks import NO_HOOKS, LayerHooks, Site
from castref.train.network.norms import Weights, joined, joined_backward, norm, norm_backward, output_start
from castref.train.network.routing import Routed, TakenUnits, Units, expert_weights, route, route_backward
from castref.train.ops.activations import Array, activate
from castref.train.ops.plain import Ops
from castref_engine.config import LOPA_EPS, ModelConfig


class AttentionPass(NamedTuple):
    x: Array  # (N, D)
    normed: Array  # (N, D)
    inner: Any
    mixed: Array  # (N, heads * head_dim)
    raw_heads: list[Array]  # queries and keys before their norms, if they have any: (N * heads, head_dim)
    y: Array  # (N, D) what `joined` took


def _add_weight_gradient(ops: Ops, d_w: Weights, name: str, by_row: Array, by_column: Array) -> None:
    """Add the tokens' outer products to a matrix's gradient. A frozen matrix has none."""
    if name in d_w:
        ops.matmul(by_row.T, by_column, d_w[name])


def _add_unit_gradient(units: Units, d_w: Weights, name: str, by_unit: Array, x: Array) -> None:
    """Likewise for a matrix with a row for each of the FFN's units."""
    if name in d_w:
        units.add_outer(by_unit, x, d_w[name])


def _normed_heads(config: ModelConfig) -> list[tuple[str, slice]]:
    return list(zip(("query_norm", "key_norm"), config.qkv_rows, strict=False)) if config.qk_norm else []


def attention_forward(
    ops: Ops, config: ModelConfig, w: Weights, x: Array, rotations: Array, window: int, hooks: LayerHooks
) -> tuple[Array, AttentionPass]:
    normed = hooks.operand(ops, Site.ATTENTION_INPUT, norm(ops, config, w, "attention_norm", x))
    qkv, raw_heads = ops.matmul(normed, w["qkv"].T), []
    if config.qkv_bias:
        qkv += w["qkv_bias"]
    for gain, columns in _normed_heads(config):
        raw_heads.append(ops.copy(qkv[:, columns]).reshape(-1, config.head_dim))
        qkv[:, columns] = ops.wide(ops.rms_norm(raw_heads[-1], w[gain], config.norm_eps)).reshape(len(x), -1)
    mixed, inner = ops.attention(config, qkv, rotations, window)
    mixed = hooks.operand(ops, Site.ATTENTION_OUTPUT, mixed)
    y = ops.matmul(mixed, w["attention_out"].T, output_start(ops, config, x, w.get("attention_out_bias")))
    return joined(ops, config, w, "attention_output_norm", x, y), AttentionPass(x, normed, inner, mixed, raw_heads, y)


def attention_backward(
    ops: Ops,
    config: ModelConfig,
    w: Weights,
    d_w: Weights,
    saved: AttentionPass,
    d_x: Array,
    rotations: Array,
    hooks: LayerHooks,
) -> None:
    """Turns ``d_x`` from the gradient for the block's output into that for its input, in place."""
    d_output = joined_backward(ops, config, w, d_w, "attention_output_norm", saved.y, d_x)
    d_y = ops.operand(d_output)
    _add_weight_gradient(ops, d_w, "attention_out", d_y, saved.mixed)
    d_mixed = hooks.backward(ops, Site.ATTENTION_OUTPUT, ops.matmul(d_y, w["attention_out"]), saved.mixed)
    d_qkv = ops.attention_backward(config, d_mixed, saved.inner, rotations)
    if config.attention_out_bias:
        d_w["attention_out_bias"][...] += d_output.sum(axis=0)
    for (gain, columns), raw in zip(_normed_heads(config), saved.raw_heads, strict=True):
        d_heads, d_raw = ops.copy(ops.wide(d_qkv[:, columns])).reshape(raw.shape), ops.xp.zeros_like(raw)
        ops.rms_norm_backward(d_heads, raw, w[gain], config.norm_eps, d_w[gain], d_raw)
        d_qkv[:, columns] = ops.operand(d_raw).reshape(len(d_x), -1)
    if config.qkv_bias:
        d_w["qkv_bias"][...] += ops.wide(d_qkv).sum(axis=0)
    _add_weight_gradient(ops, d_w, "qkv", d_qkv, saved.normed)
    d_normed = hooks.backward(ops, Site.ATTENTION_INPUT, ops.matmul(d_qkv, w["qkv"]), saved.normed)
    norm_backward(ops, config, w, d_w, "attention_norm", d_normed, saved.x, d_x)


class FeedForwardPass(NamedTuple):
    x: Array  # (N, D)
    normed: Array  # (N, D)
    gate_input: Array  # (N, D)
    latent: tuple[Array, Array] | None  # LoPA's V x, before and after its norm: (N, r)
    g: Array  # (N, H) the gate's pre-activations
    u: Array  # (N, H); ones in a two-matrix FFN
    threshold: Array  # (H,)
    hidden: Array  # (N, H)
    dead: Array  # the number of zeros that the gate gave, in the experts taken
    gates: Array  # the number of its outputs there
    routed: Routed | None
    units: Units
    y: Array  # (N, D) what `joined` took


def fixed(threshold: Array) -> Callable[[Array], Array]:
    """A ``threshold_for`` that does not look at the gate."""
    return lambda g: threshold


def feed_forward(
    ops: Ops,
    config: ModelConfig,
    w: Weights,
    x: Array,
    threshold_for: Callable[[Array], Array],
    hooks: LayerHooks = NO_HOOKS,
) -> tuple[Array, FeedForwardPass]:
    normed = hooks.operand(ops, Site.FFN_INPUT, norm(ops, config, w, "ffn_norm", x))
    gate_input = hooks.operand(ops, Site.GATE_INPUT, normed)
    units = Units(ops)
    if config.experts:
        logits = ops.matmul(normed, w["router"].T)
        weights = expert_weights(ops, config.experts, logits)
        units = TakenUnits(ops, weights)
    g, latent = _gate_forward(ops, config, w, units, gate_input)
    u, gates, routed = units.spread(normed, w["up"]) if config.gated else ops.xp.ones_like(g), g.size, None
    if config.ffn_bias:
        g += w["gate_bias"]
    if config.has_up_bias:
        u += w["up_bias"]
    if config.experts:
        g, u, routed = route(logits, weights, g, u)
        gates = (routed.weights != 0).sum() * config.expert_units
    threshold = threshold_for(g)
    g, hidden, dead = hooks.gate(ops, config, g, u, threshold)
    dead = dead - (g.size - gates) if routed else dead
    y = units.collect(hidden, w["down"], output_start(ops, config, x, w.get("down_bias")))
    saved = FeedForwardPass(x, normed, gate_input, latent, g, u, threshold, hidden, dead, gates, routed, units, y)
    return joined(ops, config, w, "ffn_output_norm", x, y), saved


def feed_forward_backward(
    ops: Ops,
    config: ModelConfig,
    w: Weights,
    d_w: Weights,
    saved: FeedForwardPass,
    d_x: Array,
    d_gated: Array | None,
    d_logits: Array | None,
    hooks: LayerHooks,
) -> Array:
    """Changes ``d_x`` in place as `attention_backward` does, and returns the gradient for ``hidden``.

    ``d_gated`` and ``d_logits`` are any further gradients for the gate's outputs and the router's logits.
    """
    d_output = joined_backward(ops, config, w, d_w, "ffn_output_norm", saved.y, d_x)
    d_y, units = ops.operand(d_output), saved.units
    _add_unit_gradient(units, d_w, "down", saved.hidden, d_y)
    # A hook sees the gradient for zeroed entries too, and so for the experts that were not taken.
    d_hidden = (Units(ops) if hooks.watches(Site.PRODUCT) else units).spread(d_y, w["down"])
    if hooks.watches(Site.ACTIVATION):
        lifted = saved.u if config.up_activation is None else activate(config.up_activation, saved.u)
        hooks.show_gradient(Site.ACTIVATION, d_hidden * lifted)
    d_product = hooks.backward(ops, Site.PRODUCT, d_hidden, saved.hidden)
    d_g, d_u = ops.gate_backward(config, d_product, saved.g, saved.u, saved.threshold, d_gated)
    if config.experts and saved.routed:
        d_routed, d_u = route_backward(config.experts, saved.routed, ops.wide(d_u))
        d_logits, d_u = ops.operand(d_routed if d_logits is None else d_routed + d_logits), ops.operand(d_u)
    if config.ffn_bias:
        d_w["down_bias"][...] += d_output.sum(axis=0)
        d_w["gate_bias"][...] += ops.wide(d_g).sum(axis=0)
    if config.has_up_bias:
        d_w["up_bias"][...] += ops.wide(d_u).sum(axis=0)
    _add_unit_gradient(units, d_w, "up", d_u, saved.normed)
    d_normed = units.collect(d_u, w["up"]) if config.gated else ops.xp.zeros_like(d_x)
    if d_logits is not None:
        _add_weight_gradient(ops, d_w, "router", d_logits, saved.normed)
        ops.matmul(d_logits, w["router"], d_normed)
    if hooks.wants(Site.GATE_INPUT):
        d_gate_input = _gate_backward(ops, config, w, d_w, saved, d_g, None)
        d_normed = ops.add(d_normed, hooks.backward(ops, Site.GATE_INPUT, d_gate_input, saved.gate_input))
    else:
        _gate_backward(ops, config, w, d_w, saved, d_g, d_normed)
    d_normed = hooks.backward(ops, Site.FFN_INPUT, d_normed, saved.normed)
    norm_backward(ops, config, w, d_w, "ffn_norm", d_normed, saved.x, d_x)
    return d_hidden


def _gate_forward(
    ops: Ops, config: ModelConfig, w: Weights, units: Units, x: Array
) -> tuple[Array, tuple[Array, Array] | None]:
    """The gate's pre-activations, and a LoPA gate's latent vector before and after its norm."""
    if config.standard_gate:
        return units.spread(x, w["gate"]), None
    raw = ops.matmul(x, w["gate_v"].T)
    latent = ops.rms_norm(raw, w["gate_gain"], LOPA_EPS)
    g, x = ops.matmul(latent, w["gate_u"].T), ops.wide(x)
    for start in range(0, config.d_ff, config.d_model):
        g[:, start : start + config.d_model] += x[:, : config.d_ff - start]
    return g, (raw, latent)


def _gate_backward(
    ops: Ops, config: ModelConfig, w: Weights, d_w: Weights, saved: FeedForwardPass, d_g: Array, add_to: Array | None
) -> Array:
    """The gradient for the gate's input, added in place to ``add_to`` if that is given."""
    if saved.latent is None:
        _add_unit_gradient(saved.units, d_w, "gate", d_g, saved.gate_input)
        return saved.units.collect(d_g, w["gate"], add_to)
    raw, latent = saved.latent
    d_input = ops.xp.zeros_like(saved.x) if add_to is None else add_to
    for start in range(0, config.d_ff, config.d_model):
        d_input[:, : config.d_ff - start] += ops.wide(d_g[:, start : start + config.d_model])
    _add_weight_gradient(ops, d_w, "gate_u", d_g, latent)
    d_raw = ops.xp.zeros_like(raw)
    ops.rms_norm_backward(ops.matmul(d_g, w["gate_u"]), raw, w["gate_gain"], LOPA_EPS, d_w["gate_gain"], d_raw)
    d_raw = ops.operand(d_raw)
    _add_weight_gradient(ops, d_w, "gate_v", d_raw, saved.gate_input)
    return ops.matmul(d_raw, w["gate_v"], d_input)
