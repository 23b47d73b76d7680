"""The norms around a block, and its output's way to the residual stream, each forward pass beside its backward."""

from castref.train.network.linear import Weights
from castref.train.ops.activations import Array
from castref.train.ops.plain import Ops
from castref_engine.config import ModelConfig


def norm(ops: Ops, config: ModelConfig, w: Weights, name: str, x: Array) -> Array:
    """The norm before a block or the head, as an operand."""
    if not config.layer_norm:
        return ops.rms_norm(x, w[name], config.norm_eps)
    return ops.operand(rms_norm(ops, w, name, _centred(x), config.norm_eps) + w[f"{name}_bias"])


def norm_backward(
    ops: Ops, config: ModelConfig, w: Weights, d_w: Weights, name: str, d_y: Array, x: Array, d_x: Array
) -> None:
    """Add the gradient for the norm's input to ``d_x``."""
    if not config.layer_norm:
        return ops.rms_norm_backward(d_y, x, w[name], config.norm_eps, d_w[name], d_x)
    d_x += _centred(rms_norm_backward(ops, w, d_w, name, d_y, _centred(x), config.norm_eps))
    d_w[f"{name}_bias"][...] += d_y.sum(axis=0)
    return None


def _centred(x: Array) -> Array:
    return x - x.mean(axis=1, keepdims=True)


def rms_norm(ops: Ops, w: Weights, gain: str, x: Array, eps: float) -> Array:
    """An RMSNorm of each run of as many entries as the gain has, such as a head. ``x`` must be contiguous."""
    return ops.wide(ops.rms_norm(x.reshape(-1, len(w[gain])), w[gain], eps)).reshape(x.shape)


def rms_norm_backward(ops: Ops, w: Weights, d_w: Weights, gain: str, d_y: Array, x: Array, eps: float) -> Array:
    """The gradient for the input of `rms_norm`, as a new array."""
    d_x, runs = ops.xp.zeros_like(x), (-1, len(w[gain]))
    ops.rms_norm_backward(d_y.reshape(runs), x.reshape(runs), w[gain], eps, d_w[gain], d_x.reshape(runs))
    return d_x


def fused_residual(ops: Ops, config: ModelConfig, x: Array) -> Array:
    """What a block's last product is added to: the residual stream, unless `add_residual` has to add that."""
    return ops.xp.zeros_like(x) if config.changes_outputs else x


def add_residual(ops: Ops, config: ModelConfig, w: Weights, gain: str, x: Array, y: Array) -> Array:
    """The residual stream after a block, from that before it and the block's last product."""
    if not config.changes_outputs:
        return y
    if config.output_norms:
        y = rms_norm(ops, w, gain, y, config.norm_eps)
    return x + config.residual_scale * y


def add_residual_backward(
    ops: Ops, config: ModelConfig, w: Weights, d_w: Weights, gain: str, y: Array, d_x: Array
) -> Array:
    """The gradient for a block's last product, from that for the residual stream after it."""
    d_y = d_x if config.residual_scale == 1 else config.residual_scale * d_x
    return rms_norm_backward(ops, w, d_w, gain, d_y, y, config.norm_eps) if config.output_norms else d_y
