"""A Gated DeltaNet between its projections, each forward pass beside its backward.

The backward pass runs the forward one again, which costs a few percent of the layer and halves what it has to keep.
B counts the sequences, T their tokens, and N = B * T.
"""

from typing import NamedTuple

import numpy as np

from castref.train.network import norms
from castref.train.network.delta_rule import DeltaRule
from castref.train.network.linear import Weights
from castref.train.ops.activations import Array, logistic, slope
from castref.train.ops.plain import Ops
from castref_engine.config import ModelConfig
from castref_engine.features import DELTA_EPS, DeltaNet


class Inputs(NamedTuple):
    qkv: Array  # (N, qkv_size)
    gates: Array  # (N, 2 * heads)
    length: int  # T


class _Pass(NamedTuple):
    convolved: Array  # (N, channels), before SiLU
    units: list[tuple[Array, Array]]  # for queries and keys: (B, T, key heads, key_dim), and one over their lengths
    writing: Array  # (N, heads)
    times: Array  # (N, heads), before softplus
    log_decays: Array  # (N, heads)
    rule: DeltaRule
    raw: Array  # (N, value_size), before its norm
    normed: Array
    z: Array  # (N, value_size) the output's gates, before SiLU


def forward(ops: Ops, config: ModelConfig, w: Weights, inputs: Inputs) -> Array:
    """(N, value_size)."""
    passed = _run(ops, config, w, inputs)
    return passed.normed * _silu(ops, passed.z)


def _run(ops: Ops, config: ModelConfig, w: Weights, inputs: Inputs) -> _Pass:
    sizes, (qkv, gates, length) = _sizes(config), inputs
    by_sequence = qkv.reshape(-1, length, qkv.shape[1])[:, :, : sizes.channels]
    taps = w["delta_convolution"].reshape(sizes.taps, -1)
    convolved = by_sequence * taps[-1]
    for back in range(1, min(sizes.taps, length)):
        convolved[:, back:] += by_sequence[:, :-back] * taps[-1 - back]
    convolved = convolved.reshape(len(qkv), -1)

    mixed, tokens = _silu(ops, convolved), by_sequence.shape[:2]
    units = [_unit(mixed[:, rows].reshape(*tokens, sizes.key_heads, -1)) for rows in config.qkv_rows[:2]]
    q, k = (np.repeat(unit, sizes.value_heads // sizes.key_heads, axis=2) for unit, _ in units)
    writing, times = logistic(gates[:, : sizes.value_heads]), gates[:, sizes.value_heads :] + w["delta_time_bias"]
    log_decays = -np.exp(w["delta_log_rate"]) * np.logaddexp(0, times)
    by_head = (
        each.reshape(*tokens, sizes.value_heads, -1) for each in (mixed[:, config.qkv_rows[2]], writing, log_decays)
    )
    rule = DeltaRule(ops, q * sizes.key_dim**-0.5, k, *by_head)
    raw = rule.outputs().reshape(len(qkv), -1)
    normed, z = norms.rms_norm(ops, w, "delta_norm", raw, config.norm_eps), ops.copy(qkv[:, config.qkv_rows[3]])
    return _Pass(convolved, units, writing, times, log_decays, rule, raw, normed, z)


def backward(
    ops: Ops, config: ModelConfig, w: Weights, d_w: Weights, inputs: Inputs, d_out: Array
) -> tuple[Array, Array]:
    """The gradients for ``qkv`` and for ``gates``."""
    sizes, passed, (qkv, _, length) = _sizes(config), _run(ops, config, w, inputs), inputs
    d_raw = norms.rms_norm_backward(
        ops, w, d_w, "delta_norm", d_out * _silu(ops, passed.z), passed.raw, config.norm_eps
    )
    d_q, d_k, *others = passed.rule.backward(d_raw.reshape(-1, length, sizes.value_heads, sizes.value_dim))
    d_v, d_writing, d_log_decays = (each.reshape(len(qkv), -1) for each in others)

    d_times = d_log_decays * -np.exp(w["delta_log_rate"]) * logistic(passed.times)
    d_w["delta_log_rate"][...] += (d_log_decays * passed.log_decays).sum(axis=0)
    d_w["delta_time_bias"][...] += d_times.sum(axis=0)
    d_gates = np.concatenate([d_writing * passed.writing * (1 - passed.writing), d_times], axis=1)

    d_parts = []
    for d_repeated, (unit, scale) in zip((d_q * sizes.key_dim**-0.5, d_k), passed.units, strict=True):
        d_unit = d_repeated.reshape(*unit.shape[:3], -1, sizes.key_dim).sum(axis=3)
        d_parts.append((scale * (d_unit - unit * (d_unit * unit).sum(axis=3, keepdims=True))).reshape(len(qkv), -1))
    d_convolved = np.concatenate([*d_parts, d_v], axis=1) * slope("silu", passed.convolved)

    d_qkv, d_convolved = ops.xp.zeros_like(qkv), d_convolved.reshape(-1, length, sizes.channels)
    d_qkv[:, config.qkv_rows[3]] = d_out * passed.normed * slope("silu", passed.z)
    x, d_x = (each.reshape(-1, length, qkv.shape[1])[:, :, : sizes.channels] for each in (qkv, d_qkv))
    taps, d_taps = (each["delta_convolution"].reshape(sizes.taps, -1) for each in (w, d_w))
    for back in range(min(sizes.taps, length)):
        d_x[:, : length - back] += d_convolved[:, back:] * taps[-1 - back]
        d_taps[-1 - back] += (d_convolved[:, back:] * x[:, : length - back]).sum(axis=(0, 1))
    return d_qkv, d_gates


def _sizes(config: ModelConfig) -> DeltaNet:
    assert config.delta_net is not None
    return config.delta_net


def _silu(ops: Ops, x: Array) -> Array:
    return ops.activate("silu", x, ops.xp.zeros((), ops.dtype))


def _unit(heads: Array) -> tuple[Array, Array]:
    """The heads at a length of one, and the factors that took them there."""
    scale = 1 / np.sqrt(np.square(heads).sum(axis=-1, keepdims=True) + DELTA_EPS)
    return heads * scale, scale
