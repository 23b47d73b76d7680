"""A layer's FFN block, each forward pass beside its backward.

``config`` is the layer's own, ``w`` holds its weights and ``d_w`` their gradients. N counts a batch's tokens, D the
entries of the residual stream, and H the FFN's units.
"""

from collections.abc import Callable
from typing import NamedTuple

from castref.train.network import norms, routing
from castref.train.network.carried import Carried
from castref.train.network.hooks import Site
from castref.train.network.linear import NO_HOOKS, LayerHooks, Linear, Weights
from castref.train.ops.activations import Array, activate
from castref.train.ops.plain import Ops
from castref_engine.config import LOPA_EPS, ModelConfig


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
    joined: Array  # that, or its sum with the one that was set aside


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
    carried: Carried | None = None,
) -> tuple[Array, FeedForwardPass]:
    """The FFN block. ``threshold_for`` gives the activation's thresholds from the gate's pre-activations."""
    linear, experts, routed = Linear(ops, hooks), None, None
    carried = {} if carried is None else carried
    normed = hooks.block_input(ops, Site.FFN_INPUT, norms.norm(ops, config, w, "ffn_norm", x), x)
    normed = ops.operand(hooks.values(ops, Site.FFN_INPUT, normed))
    if config.experts:
        router_input = norms.norm(ops, config, w, "router_norm", x) if config.scaled_router else normed
        logits = linear.forward(w, "router", router_input)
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
        u, routed = routing.weigh(w, logits, weights, u)
    g, hidden, dead = hooks.gate(ops, config, g, u, threshold)
    dead = dead - (g.size - gates) if routed else dead
    y = linear.forward(w, "down", hidden, experts=experts, residual=norms.fused_residual(ops, config, x))
    joined = y
    if config.joins_aside:
        joined = carried.pop("aside") + norms.rms_norm(ops, w, "ffn_part_norm", y, config.norm_eps)
    saved = FeedForwardPass(x, linear, normed, latent, g, u, threshold, dead, gates, routed, y, joined)
    if config.sets_aside:
        carried["aside"] = norms.rms_norm(ops, w, "ffn_output_norm", y, config.norm_eps)
        return x, saved
    return norms.add_residual(ops, config, w, "ffn_output_norm", x, joined), saved


def _output_backward(
    ops: Ops, config: ModelConfig, w: Weights, d_w: Weights, saved: FeedForwardPass, d_x: Array, d_carried: Carried
) -> Array:
    """The gradient for the block's last product."""
    if config.sets_aside:
        return norms.rms_norm_backward(ops, w, d_w, "ffn_output_norm", d_carried.pop("aside"), saved.y, config.norm_eps)
    d_joined = norms.add_residual_backward(ops, config, w, d_w, "ffn_output_norm", saved.joined, d_x)
    if not config.joins_aside:
        return d_joined
    d_carried["aside"] = d_joined
    return norms.rms_norm_backward(ops, w, d_w, "ffn_part_norm", d_joined, saved.y, config.norm_eps)


def feed_forward_backward(
    ops: Ops,
    config: ModelConfig,
    w: Weights,
    d_w: Weights,
    saved: FeedForwardPass,
    d_x: Array,
    d_carried: Carried,
    d_gated: Array | None,
    d_logits: Array | None,
) -> Array:
    """Turns ``d_x`` into the gradient for the block's input, in place, and returns that for the gated product.

    ``d_gated`` and ``d_logits`` are any further gradients for the gate's outputs and the routed experts' logits.
    """
    linear, hooks = saved.linear, saved.linear.hooks
    d_hidden = linear.backward(w, d_w, "down", _output_backward(ops, config, w, d_w, saved, d_x, d_carried))
    if hooks.watch(Site.ACTIVATION):
        up = saved.u if config.up_activation is None else activate(config.up_activation, saved.u)
        hooks.show_gradient(Site.ACTIVATION, d_hidden * up)
    d_product = hooks.backward(ops, Site.PRODUCT, d_hidden, linear.inputs["down"])
    d_g, d_u = ops.gate_backward(config, d_product, saved.g, saved.u, saved.threshold, d_gated)
    if config.experts and saved.routed:
        d_logits, d_u = routing.weigh_backward(config.experts, w, d_w, saved.routed, ops.wide(d_u), d_logits)
    d_normed = linear.backward(w, d_w, "up", d_u) if config.gated else ops.xp.zeros_like(d_x)
    if d_logits is not None and config.scaled_router:
        d_router_input = linear.backward(w, d_w, "router", d_logits)
        norms.norm_backward(ops, config, w, d_w, "router_norm", d_router_input, saved.x, d_x)
    elif d_logits is not None:
        d_normed = linear.backward(w, d_w, "router", d_logits, d_normed)
    if hooks.at(Site.GATE_INPUT):  # whose zeros must not stop the gradients of `up` and the router
        d_normed = ops.add(d_normed, _gate_backward(ops, config, w, d_w, saved, d_g, None))
    else:
        d_normed = _gate_backward(ops, config, w, d_w, saved, d_g, d_normed)
    d_normed = hooks.backward(ops, Site.FFN_INPUT, d_normed, saved.normed)
    norms.norm_backward(ops, config, w, d_w, "ffn_norm", d_normed, saved.x, d_x)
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
    d_raw = norms.rms_norm_backward(ops, w, d_w, "gate_gain", d_latent, saved.latent[0], LOPA_EPS)
    return saved.linear.backward(w, d_w, "gate_v", d_raw, d_input)
