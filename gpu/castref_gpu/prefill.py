"""The feed-forward layer for many tokens, by GEMMs. It reads dead units' rows too, but only the experts taken."""

from collections.abc import Iterator
from functools import partial
from typing import NamedTuple

import numpy as np

from castref_engine.checkpoint.formats import GROUP
from castref_engine.memory import round_up
from castref_gpu import products
from castref_gpu.feedforward import lopa_latent, route
from castref_gpu.products import Pass, Routes, Target
from castref_gpu.records import Array, Fields
from castref_gpu.weights import DeviceFeedForward, DeviceMatrix, Input

_NO_RUNS = {"tokens": None, "weights": None, "stride": 0, "first_expert": 0, "length": 0}
_MOST_PADDING = 2  # a group's rows, as a multiple of those that hold a token


class Gathered(NamedTuple):
    """Neighbouring experts, each with a run of rows as long as the busiest one needs."""

    first: int  # of the experts
    tokens: np.ndarray  # (experts, run) int32: each row's token, or -1
    rows: np.ndarray  # (T, active) int32: the row of each token's choice, or -1 if that expert is not in the group


def gather(chosen: np.ndarray, most: int) -> Iterator[Gathered]:
    """Groups of up to ``most`` experts, for (T, active) choices with -1 for none. An idle expert is in no group."""
    loads, first = np.bincount(chosen[chosen >= 0]).tolist(), 0
    while first < len(loads):
        stop = first + 1
        if loads[first]:
            while stop < min(first + most, len(loads)) and _even(loads[first : stop + 1]):
                stop += 1
            yield _group(chosen, first, loads[first:stop])
        first = stop


def _even(loads: list[int]) -> bool:
    return loads[-1] > 0 and max(loads) * len(loads) <= _MOST_PADDING * sum(loads)


def _group(chosen: np.ndarray, first: int, loads: list[int]) -> Gathered:
    tokens, rows = np.full((len(loads), max(loads)), -1, np.int32), np.full(chosen.shape, -1, np.int32)
    for index, load in enumerate(loads):
        takers, places = np.nonzero(chosen == first + index)
        tokens[index, :load] = takers
        rows[takers, places] = index * tokens.shape[1] + np.arange(load)
    return Gathered(first, tokens, rows)


def feed_forward(run: Pass, layer: DeviceFeedForward, x: Input, target: Target) -> None:
    tokens, d_ff, first = x.tokens, layer.down.rows, layer.gate_v or layer.gate
    exact = run.activations("exact", tokens, x.size) if layer.gate_v or layer.router else None
    normed = gate_x = run.operand(x, layer.down, "normed", exact)
    run.trace_input("ffn_input", x)
    routes = route(run, layer, Input(exact, None, x.size) if layer.router_norm is None else x)
    if layer.input_threshold is not None:
        outputs = layer.gate_v.size if layer.gate_v else layer.expert_units
        gate_x = run.sparsify(x, layer.input_threshold, outputs, routes)
        exact = gate_x.values
        run.trace_input("gate_input", gate_x)
    elif first.layout.operand is not layer.down.layout.operand:
        gate_x = x
    if layer.experts:
        return _mixture(run, layer, routes, run.operand(gate_x, first).values, normed.values, target)
    g, u = run.activations("g", tokens, d_ff), None
    if layer.gate_v:
        gate_x = lopa_latent(run, layer, tokens, partial(run.linear, gate_x))
    run.linear(gate_x, layer.gate, Target(g))
    if layer.up:
        u = run.activations("u", tokens, d_ff)
        run.linear(normed, layer.up, Target(u))
    hidden = run.activations("hidden", tokens, d_ff, layer.down.layout.operand)
    _gate_product(run, layer, g, u, hidden, exact if layer.gate_v else None, _NO_RUNS)
    return run.linear(Input(hidden, None, d_ff), layer.down, target)


def _mixture(run: Pass, layer: DeviceFeedForward, routes: Routes, gate_x: Array, x: Array, target: Target) -> None:
    out, most = target.out, max(1, products.DEQUANTISED_VALUES // (layer.expert_units * layer.down.columns))
    for group in gather(run.runtime.download(routes.chosen), most):
        _add_experts(run, layer, group, routes, gate_x, x, out)
    if target.bias is not None:
        out += target.bias


def _add_experts(
    run: Pass, layer: DeviceFeedForward, group: Gathered, routes: Routes, gate_x: Array, x: Array, add_to: Array
) -> None:
    """One batched GEMM a matrix, for all experts of the group."""
    assert layer.up is not None
    xp, (count, length), units, d_model = run.runtime.xp, group.tokens.shape, layer.expert_units, layer.down.size
    tokens, sources = xp.asarray(group.tokens), xp.asarray(np.maximum(group.tokens, 0))

    def multiply(values: Array, matrix: DeviceMatrix, inputs: int, outputs: int) -> Array:
        height = inputs if matrix.input_major else outputs
        rows = slice(group.first * height, (group.first + count) * height)
        weights = run.dequantised(matrix, rows).reshape(count, height, -1)[:, :, : matrix.size]
        out = xp.empty((count, length, round_up(outputs, GROUP)), np.float32)
        weights = weights if matrix.input_major else weights.swapaxes(1, 2)
        run.runtime.matmul(values[:, :, :inputs], weights, out[:, :, :outputs])
        return out

    g, u = multiply(gate_x[sources], layer.gate, d_model, units), multiply(x[sources], layer.up, d_model, units)
    hidden = xp.zeros(g.shape, layer.down.layout.operand)
    runs = {"tokens": tokens, "weights": routes.weights, "stride": routes.stride}
    _gate_product(run, layer, g, u, hidden, None, runs | {"first_expert": group.first, "length": length})
    arguments = {
        "y": multiply(hidden, layer.down, units, d_model),
        "rows": xp.asarray(group.rows),
        "active": routes.active,
        "size": d_model,
        "stride": add_to.shape[1],
        "out": add_to,
    }
    run.launch("prefill.add_experts", len(add_to), arguments, layer.down.layout)


def _gate_product(run: Pass, layer: DeviceFeedForward, g: Array, u: Array, out: Array, x: Array, runs: Fields) -> None:
    arguments = {
        "g": g,
        "u": u,
        "hidden": out,
        "units": layer.expert_units,
        "stride": g.shape[-1],
        "x": x,
        "d_model": layer.down.size,
        "x_stride": layer.down.columns,
        "runs": runs,
        "threshold": layer.threshold,
        "gate_bias": layer.gate_bias,
        "up_bias": layer.up_bias,
        "counts": run.counts,
        "activation": layer.activation,
        "up_activation": layer.up_activation,
        "activation_threshold": layer.activation_threshold,
        "product_threshold": layer.product_threshold,
        "sink": run.sink,
        "activation_trace": run.trace("activation", layer.down.rows),
        "product_trace": run.trace("product", layer.down.rows),
    }
    run.launch("prefill.gate_product", g.size // g.shape[-1], arguments, layer.down.layout)
