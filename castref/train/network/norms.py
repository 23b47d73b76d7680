"""The norms around a block, forward and backward. ``w`` holds the weights and ``d_w`` their gradients."""

from collections.abc import Mapping

from castref.train.ops.activations import Array
from castref.train.ops.plain import Ops
from castref_engine.config import ModelConfig

Weights = Mapping[str, Array]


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
    d_centred = ops.xp.zeros_like(x)
    ops.rms_norm_backward(d_y, _centred(x), w[name], config.norm_eps, d_w[name], d_centred)
    d_w[f"{name}_bias"][...] += d_y.sum(axis=0)
    d_x += _centred(d_centred)
    return None


def output_start(ops: Ops, config: ModelConfig, x: Array, bias: Array | None) -> Array:
    """A new array for a block to add its last product to. It holds ``x``, unless `joined` has to add that."""
    if config.changes_outputs:
        x = ops.xp.zeros_like(x)
    return ops.copy(x) if bias is None else x + bias


def joined(ops: Ops, config: ModelConfig, w: Weights, name: str, x: Array, y: Array) -> Array:
    """The residual stream after a block, from that before it and what the block made of `output_start`."""
    if not config.changes_outputs:
        return y
    if config.output_norms:
        y = ops.wide(ops.rms_norm(y, w[name], config.norm_eps))
    return x + config.residual_scale * y


def joined_backward(ops: Ops, config: ModelConfig, w: Weights, d_w: Weights, name: str, y: Array, d_x: Array) -> Array:
    """The gradient for a block's last product, from that for the residual stream after it."""
    d_scaled = d_x if config.residual_scale == 1 else config.residual_scale * d_x
    if not config.output_norms:
        return d_scaled
    d_y = ops.xp.zeros_like(y)
    ops.rms_norm_backward(d_scaled, y, w[name], config.norm_eps, d_w[name], d_y)
    return d_y


def _centred(x: Array) -> Array:
    return x - x.mean(axis=1, keepdims=True)
