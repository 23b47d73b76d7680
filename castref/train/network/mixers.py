"""The block in which a token learns of the earlier ones, each forward pass beside its backward.

The names are those of `castref.train.network.layers`.
"""

from dataclasses import replace
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

from castref.train.network import delta, norms
from castref.train.network.carried import Carried
from castref.train.network.hooks import Site
from castref.train.network.linear import LayerHooks, Linear, Weights
from castref.train.ops.activations import Array, logistic
from castref.train.ops.plain import Ops
from castref_engine.config import ModelConfig


class Place(NamedTuple):
    """What attention needs to know of its layer's place in the model."""

    rotations: Array  # (T, head_dim)
    window: int
    shared: str | None  # the name that its keys and values are carried under, if other layers have them too


class MixerPass(NamedTuple):
    x: Array  # (N, D)
    linear: Linear
    inner: Any  # what the backward pass of attention or of the DeltaNet needs
    y: Array  # (N, D) the block's last product


def forward(
    ops: Ops, config: ModelConfig, w: Weights, x: Array, place: Place, hooks: LayerHooks, carried: Carried
) -> tuple[Array, MixerPass]:
    linear = Linear(ops, hooks)
    normed = hooks.block_input(ops, Site.ATTENTION_INPUT, norms.norm(ops, config, w, "attention_norm", x), x)
    qkv = linear.forward(w, "qkv", normed, Site.ATTENTION_INPUT)
    inner: Any
    if config.is_delta:
        inner = delta.Inputs(qkv, linear.forward(w, "delta_gates", normed), hooks.length)
        mixed = delta.forward(ops, config, w, inner)
    else:
        mixed, inner = _attention(ops, config, w, qkv, place, carried)
    y = linear.forward(w, "attention_out", mixed, Site.ATTENTION_OUTPUT, residual=norms.fused_residual(ops, config, x))
    return norms.add_residual(ops, config, w, "attention_output_norm", x, y), MixerPass(x, linear, inner, y)


def backward(
    ops: Ops, config: ModelConfig, w: Weights, d_w: Weights, saved: MixerPass, d_x: Array, d_carried: Carried
) -> None:
    """Turns ``d_x`` from the gradient for the block's output into that for its input, in place."""
    d_y = norms.add_residual_backward(ops, config, w, d_w, "attention_output_norm", saved.y, d_x)
    linear = saved.linear
    d_mixed = linear.backward(w, d_w, "attention_out", d_y)
    if config.is_delta:
        d_qkv, d_gates = delta.backward(ops, config, w, d_w, saved.inner, d_mixed)
        d_normed = linear.backward(w, d_w, "delta_gates", d_gates, linear.backward(w, d_w, "qkv", d_qkv))
    else:
        d_qkv = _attention_backward(ops, config, w, d_w, saved.inner, d_mixed, d_carried)
        d_normed = linear.backward(w, d_w, "qkv", d_qkv)
    norms.norm_backward(ops, config, w, d_w, "attention_norm", d_normed, saved.x, d_x)


class _AttentionPass(NamedTuple):
    place: Place
    inner: Any  # what `Ops.attention_backward` needs
    raw_heads: list[Array]  # those of `_normed_heads`, before their norms
    gated: tuple[Array, Array] | None  # the output before its gates, and their logistic function


@lru_cache
def _plain(config: ModelConfig) -> ModelConfig:
    """The layer as `Ops.attention` takes it: with queries, keys and values side by side, and nothing else."""
    return replace(config, mixer="attention", attention_gate=False)


def _normed_heads(config: ModelConfig) -> list[tuple[str, slice]]:
    """The gains of the heads' norms, with their columns in the `_plain` layer."""
    has = config.qk_norm, config.qk_norm and config.has_kv, config.value_norm and config.has_kv
    every = zip(("query_norm", "key_norm", "value_norm"), _plain(config).qkv_rows[:3], has, strict=True)
    return [(gain, columns) for gain, columns, normed in every if normed]


def _with_value_gain(ops: Ops, config: ModelConfig, w: Weights) -> Weights:
    """The values' norm has no gain, so ones stand for it, and take its gradient."""
    return {**w, "value_norm": ops.xp.ones(config.head_dim, ops.dtype)} if config.value_norm else w


def _grow_queries(ops: Ops, config: ModelConfig, qkv: Array, length: int) -> None:
    """In place, for sequences of that length. It is its own backward pass."""
    if growth := config.query_growth:
        spans = ops.xp.arange(len(qkv)) % length // growth.span
        qkv[:, config.qkv_rows[0]] *= (1 + growth.rate * ops.xp.log1p(spans)).astype(ops.dtype)[:, None]


def _attention(
    ops: Ops, config: ModelConfig, w: Weights, qkv: Array, place: Place, carried: Carried
) -> tuple[Array, _AttentionPass]:
    plain, raw_heads, gated, w = _plain(config), [], None, _with_value_gain(ops, config, w)
    queries, keys, _, gates = (qkv[:, columns] for columns in config.qkv_rows)
    if config != plain:
        others = [keys, qkv[:, config.value_rows]] if config.has_kv else [carried[str(place.shared)]]
        qkv = np.concatenate([queries, *others], axis=1)
    for gain, columns in _normed_heads(config):
        raw_heads.append(ops.copy(qkv[:, columns]))
        qkv[:, columns] = norms.rms_norm(ops, w, gain, raw_heads[-1], config.norm_eps)
    if place.shared and config.has_kv:
        carried[place.shared] = qkv[:, config.query_size :].copy()
    _grow_queries(ops, config, qkv, len(place.rotations))
    mixed, inner = ops.attention(plain, qkv, place.rotations, place.window)
    if config.attention_gate:
        gated = mixed, logistic(gates)
        mixed = ops.wide(mixed) * gated[1]
    return mixed, _AttentionPass(place, inner, raw_heads, gated)


def _attention_backward(
    ops: Ops, config: ModelConfig, w: Weights, d_w: Weights, saved: _AttentionPass, d_mixed: Array, d_carried: Carried
) -> Array:
    """The gradient for the product with ``qkv``, which may be an operand."""
    plain, (rotations, _, shared), d_gates = _plain(config), saved.place, []
    if saved.gated:
        mixed, factors = saved.gated
        d_mixed = d_mixed * factors
        d_gates = [d_mixed * ops.wide(mixed) * (1 - factors)]
    d_qkv = ops.attention_backward(plain, d_mixed, saved.inner, rotations)
    if config == plain and not (saved.raw_heads or shared or config.query_growth):
        return d_qkv
    d_qkv, w, d_w = ops.wide(d_qkv), _with_value_gain(ops, config, w), _with_value_gain(ops, config, d_w)
    _grow_queries(ops, config, d_qkv, len(rotations))
    if shared:
        d_qkv[:, config.query_size :] += d_carried.pop(shared, 0)
        if not config.has_kv:
            d_carried[shared] = d_qkv[:, config.query_size :]
    for (gain, columns), raw in zip(_normed_heads(config), saved.raw_heads, strict=True):
        d_heads = ops.copy(d_qkv[:, columns])
        d_qkv[:, columns] = norms.rms_norm_backward(ops, w, d_w, gain, d_heads, raw, config.norm_eps)
    if config == plain:
        return d_qkv
    d_queries, d_keys, d_values = (d_qkv[:, columns] for columns in plain.qkv_rows[:3])
    d_own = [d_keys + d_values] if config.mixer == "keys_as_values" else [d_keys, d_values] * config.has_kv
    return np.concatenate([d_queries, *d_own, *d_gates], axis=1)
