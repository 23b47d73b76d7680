"""The feed-forward layer of a decode step."""

from collections.abc import Callable
from functools import partial

import numpy as np

from castref_engine.config import LOPA_EPS
from castref_engine.errors import CastrefError
from castref_engine.feedforward import FeedForwardWeights
from castref_engine.memory import round_up
from castref_gpu import persistent, tiling
from castref_gpu.launch import ANY_FORMAT, Launch
from castref_gpu.products import NO_SITE, UNROUTED, Pass, Routes, Site, Target, Workspace, add_partials
from castref_gpu.records import Array
from castref_gpu.runtime import Runtime, cuda_runtime
from castref_gpu.weights import DeviceFeedForward, DeviceMatrix, Input, buffer


def route(run: Pass, layer: DeviceFeedForward, x: Input) -> Routes:
    """Run a mixture's router. One with a norm of its own needs ``x`` to be the residual stream with its norm."""
    if not (layer.router and (experts := layer.experts)):
        return UNROUTED
    chosen = run.scratch("chosen", x.tokens, experts.active, dtype=np.int32)
    routes = Routes(chosen, run.activations("scores", x.tokens, experts.count), experts.active, experts.count)
    run.linear(
        x if layer.router_norm is None else x._replace(gain=layer.router_norm), layer.router, Target(routes.weights)
    )
    arguments = {
        "scores": routes.weights,
        "stride": routes.stride,
        "count": experts.count,
        "active": experts.active,
        "shared": experts.shared,
        "normalise": experts.normalise,
        "softmax": experts.scores == "softmax",
        "scales": layer.expert_scales,
        "units": layer.expert_units,
        "chosen": chosen,
        "counts": run.counts,
    }
    threads, shared = min(round_up(experts.count, 32), 256, run.runtime.max_threads), 8 * (experts.count + 4)
    run.add(Launch("route.route", ANY_FORMAT, x.tokens, threads, arguments, shared))
    run.trace_input("experts", Input(routes.weights, None, experts.count))
    return routes


def lopa_latent(
    run: Pass, layer: DeviceFeedForward, tokens: int, multiply: Callable[[DeviceMatrix, Target], None]
) -> Input:
    """LoPA's V x, as the input of its U. ``multiply`` takes the layer's input through V."""
    assert layer.gate_v is not None
    latent = Input(run.activations("latent", tokens, layer.gate.size), layer.gate_gain, layer.gate.size, LOPA_EPS)
    multiply(layer.gate_v, Target(latent.values))
    run.trace_input("latent", latent)
    return latent


def feed_forward(run: Pass, layer: DeviceFeedForward, x: Input, target: Target, relayed: Array = None) -> None:
    """``relayed`` is as in partials.cu."""
    run.trace_input("ffn_input", x)
    routes, latent, gate_sums = route(run, layer, x), None, None
    site = NO_SITE if layer.input_threshold is None else Site("gate_input", layer.input_threshold)
    if layer.gate_v:
        latent = lopa_latent(run, layer, x.tokens, partial(run.linear, x, site=site))
    elif layer.gate.input_major:
        gate_sums = run.input_major_gemv(x, layer.gate, site, routes)
    partials, down = _fused(run, layer, x, latent, gate_sums, routes), layer.down
    run.add(add_partials(run.runtime, partials, target, down.size, down.column_scales, relayed))


def _fused(
    run: Pass, layer: DeviceFeedForward, x: Input, latent: Input | None, gate_sums: Array | None, routes: Routes
) -> Array:
    """Gate, `up` and `down` in one kernel. Returns the partial sums that it leaves."""
    plan, gate, down, tokens = run.tiling, layer.gate, layer.down, x.tokens
    blocks, rows = plan.blocks(layer.expert_units, min(tiling.MOST_UNITS, plan.threads), routes.active)
    room, up_warps = round_up(rows, tiling.TILE_ROWS), plan.dot_warps(down, rows)
    shape = plan.unit_shape(down, blocks, rows, layer.tiled_down)
    skip = layer.can_skip and not run.dense and (layer.input_threshold is None or plan.is_worth_skipping(down))
    if gate_sums is None:
        gate_warps = plan.dot_warps(gate, rows)
    else:
        gate_warps = tiling.Warps(min(plan.threads // room, plan.threads // 32), 1)
    partials = run.scratch("down", tokens, routes.active * shape.partials, down.columns)
    absent = {**down.fields, "data": None}
    arguments = {
        "x": x.fields,
        "latent": latent.fields if latent else {**x.fields, "values": None},
        "gate": gate.fields if gate_sums is None else absent,
        "gate_sums": {
            "partials": gate_sums,
            "count": 0 if gate_sums is None else gate_sums.shape[1] // routes.active,
            "columns": gate.columns,
            "column_scales": gate.column_scales,
        },
        "up": layer.up.fields if layer.up else absent,
        "down": down.fields,
        "gate_warps": gate_warps._asdict(),
        "up_warps": up_warps._asdict(),
        "shape": shape.fields,
        "block_rows": rows,
        "units": layer.expert_units,
        "mixture": routes.fields(blocks),
        "activation": layer.activation,
        "up_activation": layer.up_activation,
        "skip": skip,
        "partials": {"sums": partials, "columns": down.columns},
        "counts": run.counts,
        "threshold": layer.threshold,
        "gate_bias": layer.gate_bias,
        "up_bias": layer.up_bias,
        "input_threshold": layer.input_threshold,
        "activation_threshold": layer.activation_threshold,
        "product_threshold": layer.product_threshold,
        "sink": run.sink,
        "activation_trace": run.trace("activation", layer.down.rows),
        "product_trace": run.trace("product", layer.down.rows),
    }
    shared = tiling.staged_bytes(down, tokens) + (tiling.staged_bytes(gate, tokens) if latent else 0)
    shared += plan.live_bytes(tiling.MOST_UNITS, tokens) + plan.tiled_bytes(tiling.MOST_UNITS, tokens)
    shared += tiling.dots_bytes(max(gate_warps.across, up_warps.across), rows, tokens)
    launch = plan.launch("ffn.feed_forward", down.layout, tokens, blocks * routes.runs(tokens), arguments, shared)
    run.add(launch._replace(sent=(partials,)))
    return partials


class CudaFeedForward:
    """Feed-forward layers on their own, for tests and benchmarks. Tokens share the weights as in a decode step."""

    def __init__(self, layers: list[FeedForwardWeights], runtime: Runtime | None = None) -> None:
        if any(layer.graded for layer in layers):
            raise CastrefError("on CUDA a graded FFN runs only within a whole model; use --device cpu")
        self._runtime = runtime = runtime or cuda_runtime()
        if len({tuple(matrix.shape for matrix in layer.matrices) for layer in layers}) > 1:
            raise ValueError("the layers must have one shape")
        self.description, self.seconds = f"cuda ({runtime.name})", 0.0
        with runtime.in_use():
            self._layers = [DeviceFeedForward.upload(runtime, layer) for layer in layers]
        self._size, most = self._layers[0].down.size, max(tiling.WIDTHS)
        self._workspace = Workspace(runtime, most)
        self._x, self._y = buffer(runtime, most, self._size), buffer(runtime, most, self._size)
        self._width = tiling.widest_batch(runtime, lambda tokens: self._layer_launches(tokens, False))
        self._graphs: dict[tuple[int, bool], Callable[[], None]] = {}

    def _layer_launches(self, tokens: int, dense: bool) -> list[list[Launch]]:
        """All layers have the same input. Each sends it on with its output, so that the next waits as in a model."""
        x, y = Input(self._x[:tokens], None, self._size), self._y[:tokens]
        runs = [Pass(self._workspace, dense=dense) for _ in self._layers]
        for run, layer in zip(runs, self._layers, strict=True):
            feed_forward(run, layer, x, Target(y, layer.down_bias, residual=y), x.values)
        return [run.launches for run in runs]

    def __call__(self, x: np.ndarray, *, dense: bool = False) -> np.ndarray:
        runtime, rows, self.seconds = self._runtime, [], 0.0
        for part in np.split(x, range(self._width, len(x), self._width)):
            tokens = len(part)
            if (tokens, dense) not in self._graphs:
                self._graphs[tokens, dense] = runtime.record(
                    persistent.launches_of(runtime, self._layer_launches(tokens, dense), tokens)
                )
            self._x[:tokens, : self._size], self._y[:] = runtime.xp.asarray(part, np.float32), 0
            self.seconds += runtime.seconds(self._graphs[tokens, dense])
            rows.append(runtime.download(self._y)[:tokens, : self._size])
        return np.concatenate(rows)

    def take_counts(self) -> tuple[int, ...]:
        counts = self._runtime.download(self._workspace.counts).sum(axis=0)
        self._workspace.counts[:] = 0
        return tuple(counts[:3].tolist())
