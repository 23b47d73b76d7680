"""The launches of a step's feed-forward layer."""

from collections.abc import Callable

import numpy as np

from castref_engine.config import LOPA_EPS, Experts
from castref_engine.feedforward import FeedForwardWeights
from castref_engine.memory import round_up
from castref_gpu import persistent, tiling
from castref_gpu.launch import COUNTS, Launch
from castref_gpu.products import UNROUTED, Products, Routes, Site, Target, add_partials
from castref_gpu.records import Array
from castref_gpu.runtime import Runtime, cuda_runtime
from castref_gpu.weights import DeviceFeedForward, Input, buffer


def routing(runtime: Runtime, experts: Experts, units: int, routes: Routes, counts: Array) -> Launch:
    """Turns the router's logits, which ``routes.weights`` holds, into the routes."""
    threads = min(round_up(experts.count, 32), 256, runtime.max_threads)
    arguments = {
        "scores": routes.weights,
        "stride": routes.weights.shape[1],
        "count": experts.count,
        "active": experts.active,
        "normalise": experts.normalise,
        "softmax": experts.scores == "softmax",
        "units": units,
        "chosen": routes.chosen,
        "counts": counts,
    }
    shared = 8 * (experts.count + 4)  # see route.cu
    return Launch("route.route", 32, len(routes.weights), threads, arguments, shared)


def feed_forward(
    products: Products, layer: DeviceFeedForward, x: Input, target: Target, dense: bool, relayed: Array = None
) -> list[Launch]:
    """``relayed`` is as in partials.cuh."""
    launches, routes, latent, gate_sums = [], UNROUTED, None, None
    site = None if layer.input_threshold is None else Site("X", layer.input_threshold, not dense)
    if layer.router and layer.experts:
        chosen = products.scratch("chosen", x.tokens, layer.experts.active, dtype=np.int32)
        routes = Routes(chosen, products.scratch("scores", x.tokens, layer.experts.count), layer.experts.active)
        launches += products.product(x, layer.router, None, Target(routes.weights))
        launches.append(routing(products.runtime, layer.experts, layer.expert_units, routes, products.counts))
    if layer.gate_v:
        values = products.scratch(f"latent of {layer.gate.size}", x.tokens, layer.gate.columns)
        latent = Input(values, layer.gate_gain, layer.gate.size, LOPA_EPS)
        launches += products.product(x, layer.gate_v, site, Target(values))
    elif site:
        to_gates, gate_sums = products.combine(x, layer.gate, site, routes)
        launches.append(to_gates)
    units, partials = _units(products, layer, x, latent, gate_sums, routes, layer.can_skip and not dense)
    target, down = target._replace(bias=layer.down_bias), layer.down
    return [*launches, units, add_partials(products.runtime, partials, target, down.size, down.column_scales, relayed)]


def _units(
    products: Products,
    layer: DeviceFeedForward,
    x: Input,
    latent: Input | None,
    gate_sums: Array | None,
    routes: Routes,
    skip: bool,
) -> tuple[Launch, Array]:
    """The launch of ffn.cuh, and the partial sums that it leaves."""
    plan, gate, down, tokens = products.tiling, layer.gate, layer.down, x.tokens
    blocks, rows = plan.blocks(layer.expert_units, min(tiling.MOST_UNITS, plan.threads), routes.active)
    room, up_warps = round_up(rows, tiling.TILE_ROWS), plan.dot_warps(down, rows)
    shape = plan.unit_shape(down, blocks, rows, layer.tiled_down)
    skip = skip and (layer.input_threshold is None or plan.is_worth_skipping(down))
    if gate_sums is None:
        gate_warps = plan.dot_warps(gate, rows)
    else:
        gate_warps = tiling.Warps(min(plan.threads // room, plan.threads // 32), 1)
    partials = products.scratch("down", tokens, routes.active * shape.partials, down.columns)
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
        "counts": products.counts,
        "threshold": layer.threshold,
        "gate_bias": layer.gate_bias,
        "up_bias": layer.up_bias,
        "input_threshold": layer.input_threshold,
        "activation_threshold": layer.activation_threshold,
        "product_threshold": layer.product_threshold,
        "sink": products.sink,
    }
    shared = tiling.staged_bytes(down, tokens) + (tiling.staged_bytes(gate, tokens) if latent else 0)
    shared += plan.live_bytes(tiling.MOST_UNITS, tokens) + plan.tiled_bytes(tiling.MOST_UNITS, tokens)
    shared += tiling.dots_bytes(max(gate_warps.across, up_warps.across), rows, tokens)
    launch = plan.launch("ffn.feed_forward", down.bits, tokens, blocks * routes.runs(tokens), arguments, shared)
    return launch._replace(sent=(partials,)), partials


class CudaFeedForward:
    """The twin of `castref_engine.cpu.steps.CpuFeedForward`. Its tokens share the weights as a step's do."""

    def __init__(self, layers: list[FeedForwardWeights], runtime: Runtime | None = None) -> None:
        self._runtime = runtime = runtime or cuda_runtime()
        if len({tuple(matrix.shape for matrix in layer.matrices) for layer in layers}) > 1:
            raise ValueError("the layers must have one shape")
        self.description, self.seconds = f"cuda ({runtime.name})", 0.0
        with runtime.in_use():
            self._layers = [DeviceFeedForward.upload(runtime, layer) for layer in layers]
        self._size, most = self._layers[0].down.size, max(tiling.WIDTHS)
        self._products = Products(runtime, runtime.xp.zeros((most, COUNTS), np.uint64), None)
        self._x, self._y = buffer(runtime, most, self._size), buffer(runtime, most, self._size)
        self._width = tiling.widest_batch(runtime, lambda tokens: self._layer_launches(tokens, False))
        self._graphs: dict[tuple[int, bool], Callable[[], None]] = {}

    def _layer_launches(self, tokens: int, dense: bool) -> list[list[Launch]]:
        """All layers have the same input. Each sends it on with its output, so that the next waits as in a model."""
        x, y = Input(self._x[:tokens], None, self._size), Target(self._y[:tokens], residual=self._y[:tokens])
        return [feed_forward(self._products, layer, x, y, dense, x.values) for layer in self._layers]

    def __call__(self, x: np.ndarray, *, dense: bool = False) -> np.ndarray:
        runtime, rows, self.seconds = self._runtime, [], 0.0
        for part in np.split(x, range(self._width, len(x), self._width)):
            tokens = len(part)
            if (tokens, dense) not in self._graphs:
                self._graphs[tokens, dense] = runtime.record(
                    persistent.launches_of(runtime, self._layer_launches(tokens, dense))
                )
            self._x[:tokens, : self._size], self._y[:] = runtime.xp.asarray(part, np.float32), 0
            self.seconds += runtime.seconds(self._graphs[tokens, dense])
            rows.append(runtime.download(self._y)[:tokens, : self._size])
        return np.concatenate(rows)

    def take_counts(self) -> tuple[int, ...]:
        counts = self._runtime.download(self._products.counts).sum(axis=0)
        self._products.counts[:] = 0
        return tuple(counts[:3].tolist())
