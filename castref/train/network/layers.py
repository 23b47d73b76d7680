"""One transformer layer, each forward pass beside its backward.

``config`` is the layer's own, ``w`` holds its weights and ``d_w`` their gradients. N counts a batch's tokens, D the
entries of the residual stream, and H the FFN's units.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

from castref.train.network import routing
from castref.train.network.hooks import Site
from castref.train.network.linear import NO_HOOKS, LayerHooks, Linear, Weights
from castref.train.ops.activations import Array, activate
from castref.train.ops.plain import Ops
from castref_engine.config import LOPA_EPS, ModelConfig


def norm(ops: Ops, config: ModelConfig, w: Weights, name: str, x: Array) -> Array:
    """The norm before a block or the head, as an operand."""
    if not config.layer_norm:
        return ops.rms_norm(x, w[name], config.norm_eps)
    return ops.operand(ops.wide(ops.rms_norm(_centred(x), w[name], config.norm_eps)) + w[f"{name}_bias"])


def norm_backward(
    ops: Ops, config: ModelConfig, w: Weights, d_w: Weights, name: str, d_y: Array, x: Array, d_x: Array
) -> None:
    """Add the gradient for the norm's input to ``d_x``."""
    if not config.layer_norm:
        return ops.rms_norm_backward(d_y, x, w[name], config.norm_eps, d_w[name], d_x)
    d_x += _centred(_rms_norm_backward(ops, w, d_w, name, d_y, _centred(x), config.norm_eps))
    d_w[f"{name}_bias"][...] += d_y.sum(axis=0)
    return None


def _centred(x: Array) -> Array:
    return x - x.mean(axis=1, keepdims=True)


def _rms_norm_backward(ops: Ops, w: Weights, d_w: Weights, gain: str, d_y: Array, x: Array, eps: float) -> Array:
    """The gradient for an RMSNorm's input, as a new array."""
    d_x = ops.xp.zeros_like(x)
    ops.rms_norm_backward(d_y, x, w[gain], eps, d_w[gain], d_x)
    return d_x


def _fused_residual(ops: Ops, config: ModelConfig, x: Array) -> Array:
    """What a block's last product is added to: the residual stream, unless `_add_residual` has to add that."""
    return ops.xp.zeros_like(x) if config.changes_outputs else x


def _add_residual(ops: Ops, config: ModelConfig, w: Weights, gain: str, x: Array, y: Array) -> Array:
    """The residual stream after a block, from that before it and the block's last product."""
    if not config.changes_outputs:
        return y
    if config.output_norms:
        y = ops.wide(ops.rms_norm(y, w[gain], config.norm_eps))
    return x + config.residual_scale * y


def _add_residual_backward(
    ops: Ops, config: ModelConfig, w: Weights, d_w: Weights, gain: str, y: Array, d_x: Array
) -> Array:
    """The gradient for a block's last product, from that for the residual stream after it."""
    d_y = d_x if config.residual_scale == 1 else config.residual_scale * d_x
    return _rms_norm_backward(ops, w, d_w, gain, d_y, y, config.norm_eps) if config.output_norms else d_y


class AttentionPass(NamedTuple):
    x: Array  # (N, D)
    linear: Linear
    inner: Any  # what `Ops.attention_backward` needs
    raw_heads: list[Array]  # queries and keys before their norms, if they have any: (N * heads, head_dim)
    y: Array  # (N, D) the block's last product


def _normed_heads(config: ModelConfig) -> list[tuple[str, slice]]:
    return list(zip(("query_norm", "key_norm"), config.qkv_rows, strict=False)) if config.qk_norm else []


def _grow_queries(ops: Ops, config: ModelConfig, qkv: Array, length: int) -> None:
    """In place, for sequences of that length. It is its own backward pass."""
    if growth := config.query_growth:
        spans = ops.xp.arange(len(qkv)) % length // growth.span
        queries, factors = qkv[:, config.qkv_rows[0]], (1 + growth.rate * ops.xp.log1p(spans)).astype(ops.dtype)
        grown = ops.wide(queries) * factors[:, None]
        queries[...] = grown if queries.dtype == grown.dtype else ops.operand(grown)


def attention_forward(
    ops: Ops, config: ModelConfig, w: Weights, x: Array, rotations: Array, window: int, hooks: LayerHooks
) -> tuple[Array, AttentionPass]:
    linear, raw_heads = Linear(ops, hooks), []
    normed = hooks.block_input(ops, Site.ATTENTION_INPUT, norm(ops, config, w, "attention_norm", x), x)
    qkv = linear.forward(w, "qkv", normed, Site.ATTENTION_INPUT)
    for gain, columns in _normed_heads(config):
        raw_heads.append(ops.copy(qkv[:, columns]).reshape(-1, config.head_dim))
        qkv[:, columns] = ops.wide(ops.rms_norm(raw_heads[-1], w[gain], config.norm_eps)).reshape(len(x), -1)
    _grow_queries(ops, config, qkv, len(rotations))
    mixed, inner = ops.attention(config, qkv, rotations, window)
    y = linear.forward(w, "attention_out", mixed, Site.ATTENTION_OUTPUT, residual=_fused_residual(ops, config, x))
    saved = AttentionPass(x, linear, inner, raw_heads, y)
    return _add_residual(ops, config, w, "attention_output_norm", x, y), saved


def attention_backward(
    ops: Ops, config: ModelConfig, w: Weights, d_w: Weights, saved: AttentionPass, d_x: Array, rotations: Array
) -> None:
    """Turns ``d_x`` from the gradient for the block's output into that for its input, in place."""
    d_y = _add_residual_backward(ops, config, w, d_w, "attention_output_norm", saved.y, d_x)
    d_qkv = ops.attention_backward(config, saved.linear.backward(w, d_w, "attention_out", d_y), saved.inner, rotations)
    _grow_queries(ops, config, d_qkv, len(rotations))
    for (gain, columns), raw in zip(_normed_heads(config), saved.raw_heads, strict=True):
        d_heads = ops.copy(ops.wide(d_qkv[:, columns])).reshape(raw.shape)
        d_raw = _rms_norm_backward(ops, w, d_w, gain, d_heads, raw, config.norm_eps)
        d_qkv[:, columns] = ops.operand(d_raw).reshape(len(d_x), -1)
    norm_backward(ops, config, w, d_w, "attention_norm", saved.linear.backward(w, d_w, "qkv", d_qkv), saved.x, d_x)


class FeedForwardPass(NamedTuple):
    x: Array  # (N, D)
    linear: Linear
    normed: Array  # (N, D)
    latent: tuple[Array, Array] | None  # LoPA's V x, before and after its norm: (N, r)
    g: Array  # (N, H) the gate's pre-activations
    u: Array  # (N, H) the up projection; ones in a two-matrix FFN
    threshold: Array  # (H,)
    dead: Array  # the number of zeros that the gate gave, in the experts taken
    gates: Array  # the number of its outputs there
    routed: routing.Routed | None
    y: Array  # (N, D) the block's last product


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
    """The FFN block. ``threshold_for`` gives the activation's thresholds from the gate's pre-activations."""
    linear, experts, routed = Linear(ops, hooks), None, None
    normed = hooks.block_input(ops, Site.FFN_INPUT, norm(ops, config, w, "ffn_norm", x), x)
    normed = ops.operand(hooks.values(ops, Site.FFN_INPUT, normed))
    if config.experts:
        logits = linear.forward(w, "router", normed)
        weights = routing.expert_weights(ops, config.experts, logits)
        experts = routing.TakenUnits(ops, weights)
    if config.standard_gate:
        g, latent = linear.forward(w, "gate", normed, Site.GATE_INPUT, experts=experts), None
    else:
        g, latent = _lopa_gate(ops, config, w, linear, normed)
    gates = g.size
    if config.experts:
        g, gates = routing.close_gates(weights, g), (weights != 0).sum() * config.expert_units
    threshold = threshold_for(g)
    g = hooks.activation(ops, config, g, threshold)
    u = linear.forward(w, "up", normed, experts=experts) if config.gated else ops.xp.ones_like(g)
    if config.experts:
        u, routed = routing.weigh(logits, weights, u)
    g, hidden, dead = hooks.gate(ops, config, g, u, threshold)
    dead = dead - (g.size - gates) if routed else dead
    y = linear.forward(w, "down", hidden, experts=experts, residual=_fused_residual(ops, config, x))
    saved = FeedForwardPass(x, linear, normed, latent, g, u, threshold, dead, gates, routed, y)
    return _add_residual(ops, config, w, "ffn_output_norm", x, y), saved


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
    """Changes ``d_x`` in place as `attention_backward` does, and returns the gradient for the gated product.

    ``d_gated`` and ``d_logits`` are any further gradients for the gate's outputs and the router's logits.
    """
    linear, hooks = saved.linear, saved.linear.hooks
    d_y = _add_residual_backward(ops, config, w, d_w, "ffn_output_norm", saved.y, d_x)
    d_hidden = linear.backward(w, d_w, "down", d_y)
    if hooks.watch(Site.ACTIVATION):
        up = saved.u if config.up_activation is None else activate(config.up_activation, saved.u)
        hooks.show_gradient(Site.ACTIVATION, d_hidden * up)
    d_product = hooks.backward(ops, Site.PRODUCT, d_hidden, linear.inputs["down"])
    d_g, d_u = ops.gate_backward(config, d_product, saved.g, saved.u, saved.threshold, d_gated)
    if config.experts and saved.routed:
        d_routed, d_u = routing.weigh_backward(config.experts, saved.routed, ops.wide(d_u))
        d_logits = d_routed if d_logits is None else d_routed + d_logits
    d_normed = linear.backward(w, d_w, "up", d_u) if config.gated else ops.xp.zeros_like(d_x)
    if d_logits is not None:
        d_normed = linear.backward(w, d_w, "router", d_logits, d_normed)
    if hooks.at(Site.GATE_INPUT):  # whose zeros must not stop the gradients of `up` and the router
        d_normed = ops.add(d_normed, _gate_backward(ops, config, w, d_w, saved, d_g, None))
    else:
        d_normed = _gate_backward(ops, config, w, d_w, saved, d_g, d_normed)
    d_normed = hooks.backward(ops, Site.FFN_INPUT, d_normed, saved.normed)
    norm_backward(ops, config, w, d_w, "ffn_norm", d_normed, saved.x, d_x)
    return d_hidden


def _lopa_gate(
    ops: Ops, config: ModelConfig, w: Weights, linear: Linear, x: Array
) -> tuple[Array, tuple[Array, Array]]:
    """A LoPA gate's pre-activations, and its latent vector before and after its norm."""
    raw = linear.forward(w, "gate_v", x, Site.GATE_INPUT)
    latent = ops.rms_norm(raw, w["gate_gain"], LOPA_EPS)
    g, x = linear.forward(w, "gate_u", latent), ops.wide(linear.inputs["gate_v"])
    for start in range(0, config.d_ff, config.d_model):
        g[:, start : start + config.d_model] += x[:, : config.d_ff - start]
    if config.ffn_bias:
        g += w["gate_bias"]
    return g, (raw, latent)


def _gate_backward(
    ops: Ops, config: ModelConfig, w: Weights, d_w: Weights, saved: FeedForwardPass, d_g: Array, further: Array | None
) -> Array:
    """The gradient for the input of either kind of gate. ``further`` is as in `Linear.backward`."""
    if saved.latent is None:
        return saved.linear.backward(w, d_w, "gate", d_g, further)
    d_input, d_wide = ops.xp.zeros_like(saved.x) if further is None else further, ops.wide(d_g)
    for start in range(0, config.d_ff, config.d_model):
        d_input[:, : config.d_ff - start] += d_wide[:, start : start + config.d_model]
    if config.ffn_bias:
        d_w["gate_bias"][...] += d_wide.sum(axis=0)
    d_latent = saved.linear.backward(w, d_w, "gate_u", d_g)
    d_raw = _rms_norm_backward(ops, w, d_w, "gate_gain", d_latent, saved.latent[0], LOPA_EPS)
    return saved.linear.backward(w, d_w, "gate_v", d_raw, d_input)
