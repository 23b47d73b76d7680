"""Turns a feed-forward layer's weights into the launches that compute it."""

import time
from collections.abc import Callable

import numpy as np

from castref_engine.config import LOPA_EPS, activation_codes
from castref_engine.cpu.graded.launches import GradedLaunches
from castref_engine.cpu.kernels.ffn import FeedForward, Gate, feed_forward
from castref_engine.cpu.kernels.linear import Input, InputMajorProduct, linear, total
from castref_engine.cpu.kernels.matrix import Weights
from castref_engine.cpu.kernels.mixture import Mixture, routing, run_experts, sum_expert_gates
from castref_engine.cpu.kernels.tiles import PANEL_COLUMNS
from castref_engine.cpu.kernels.workspace import DEAD, DENSE, DOWN_ROWS, NO_TRACE, TOKENS, UP_ROWS, Tracer, Workspace
from castref_engine.cpu.runtime.records import Packed, Rows, padded
from castref_engine.cpu.runtime.team import Launch, Program, Team
from castref_engine.cpu.simd.target import HOST
from castref_engine.features import MAX_EXPERTS, Experts
from castref_engine.feedforward import FeedForwardWeights
from castref_engine.memory import round_up


def describe(threads: int) -> str:
    return f"cpu ({HOST.name}, {threads} thread{'s' * (threads > 1)})"


def summed_gates(outputs: int, experts: Experts | None) -> int:
    """The columns of the sum at site X, for a gate with so many outputs. A mixture has a part for each expert taken."""
    return experts.active * round_up(outputs // experts.count, PANEL_COLUMNS) if experts else outputs


def _early_columns(layer: FeedForwardWeights) -> int:
    """How many values a token has before the gate-first kernel: LoPA's V x, or an input-major gate's outputs."""
    if layer.gate_v:
        return layer.gate.columns
    if not layer.gate.input_major:
        return 1
    return summed_gates(layer.gate.columns * (layer.experts.count if layer.experts else 1), layer.experts)


class FeedForwardLaunches:
    """Holds the scratch that layers of one shape share."""

    def __init__(self, space: Workspace, like: FeedForwardWeights) -> None:
        tokens, experts = len(space.exempt), like.experts.count if like.experts else 1
        self._space = space
        self._early = Rows.zeros(tokens, _early_columns(like))
        self._scores = Rows.zeros(tokens, experts)
        self._taken = Rows.zeros(tokens, experts)
        self._gathered = Packed(*(scratch.for_experts() for scratch in space.scratch.records if like.experts))

    def __call__(self, layer: FeedForwardWeights, x: Input, out: Rows, trace: Tracer, *, add: bool) -> list[Launch]:
        """Launches that add the layer's output to ``out``, or put it there. Of ranks, only the first keeps the old."""
        d_model, is_first = layer.down.columns, layer.first_unit == 0
        gate_x = x = x.traced(trace("ffn_input", d_model))
        if layer.sparsified:
            gate_x = x.traced(trace("gate_input", d_model))
        parts = [self._arguments(part, x, trace) for part in layer.each_expert()]
        if layer.experts:
            launches = self._mixture(layer, layer.experts, gate_x, parts, trace)
        else:
            launches = [*self._before_gate(layer, gate_x), Launch("ffn", feed_forward, parts[0])]
        bias = layer.down_bias if is_first else None
        return [*launches, total("ffn", self._space, layer.down, out, bias=bias, add=add and is_first)]

    def _arguments(self, layer: FeedForwardWeights, x: Input, trace: Tracer) -> FeedForward:
        up, lopa, given = Weights.of(layer.up or layer.down), layer.gate_v is not None, layer.gate.input_major
        gate = up if given else Weights.of(layer.gate)  # a record cannot hold None
        gate_x = Input.of(self._early, layer.gate_gain, LOPA_EPS) if lopa or given else x
        activation, up_activation = activation_codes(layer.activation, layer.up_activation)
        d_ff = layer.whole_units or len(layer.threshold)
        return FeedForward(
            self._space,
            x,
            Gate(
                given=given,
                x=gate_x.traced(trace("latent", gate.columns)) if lopa else gate_x,
                first_column=layer.first_gate_column,
                weights=gate,
                prepared_apart=not given and (lopa or not layer.up or gate.kernels.prepare != up.kernels.prepare),
                lopa=lopa,
                row_bytes=gate.row_bytes if layer.experts else 0,
            ),
            gated=layer.up is not None,
            up=up,
            down=Weights.of(layer.down),
            threshold=padded(layer.threshold),
            activation=activation,
            up_activation=up_activation,
            biased=layer.gate_bias is not None,
            gate_bias=padded(layer.gate_bias),
            up_bias=padded(layer.up_bias),
            sparsified=layer.sparsified,
            input_threshold=padded(layer.input_threshold if lopa else None),
            activation_threshold=padded(layer.activation_threshold),
            product_threshold=padded(layer.product_threshold),
            can_skip=layer.can_skip,
            first_unit=layer.first_unit,
            activation_trace=trace("activation", d_ff),
            product_trace=trace("product", d_ff),
        )

    def _before_gate(self, layer: FeedForwardWeights, x: Input) -> list[Launch]:
        if layer.gate_v:  # every rank has all of V, so the first alone counts it
            matrix, tallied = layer.gate_v, 0 if layer.first_unit else layer.gate_v.columns
        elif layer.gate.input_major:
            matrix, tallied = layer.gate, len(layer.threshold)
        else:
            return []
        return linear("ffn", self._space, x, matrix, self._early, threshold=layer.input_threshold, tallied=tallied)

    def _mixture(
        self, layer: FeedForwardWeights, experts: Experts, gate_x: Input, parts: list[FeedForward], trace: Tracer
    ) -> list[Launch]:
        space, units = self._space, layer.expert_units
        launches = routing(space, layer, parts[0].x, self._scores, self._taken, trace)
        mixture = Mixture(
            space,
            experts=Packed(*parts),
            own_experts=len(parts),
            first_expert=layer.first_unit // units,
            weights=self._scores,
            parts=experts.active,
            part_columns=round_up(units, PANEL_COLUMNS),
            gathered=self._gathered,
        )
        if layer.gate.input_major:
            threshold = layer.input_threshold
            gates = [InputMajorProduct.of(space, gate_x, each.gate, threshold, units) for each in layer.each_expert()]
            launches += [
                Launch("ffn", sum_expert_gates, mixture._replace(experts=Packed(*gates))),
                total("ffn", space, layer.gate, self._early, columns=_early_columns(layer)),
            ]
        return [*launches, Launch("ffn", run_experts, mixture)]


class CpuFeedForward:
    """Runs layers of one shape on their own, each on the same input, for tests and benchmarks."""

    def __init__(self, layers: list[FeedForwardWeights], threads: int, tokens: int = 1) -> None:
        """Graded layers have a depth scale of 1, and their probes read the input as both normed and not."""
        (d_ff, self._d_model), early = layers[0].down.shape, _early_columns(layers[0])
        if len({tuple(matrix.shape for matrix in layer.matrices) for layer in layers}) > 1:
            raise ValueError("the layers must have one shape")
        widest = max(self._d_model, early)
        self._space = Workspace.allocate(
            threads, tokens, widest_input=widest, widest_sum=widest, tallest=max(d_ff, widest, MAX_EXPERTS)
        )
        self._x, self._y = (Rows.zeros(tokens, self._d_model) for _ in range(2))
        launches: Callable[..., list[Launch]] = FeedForwardLaunches(self._space, layers[0])
        if layers[0].graded:
            sizes = {"widest": max(widest, layers[0].expert_units), "batch": tokens}
            sizes["active_experts"] = layers[0].experts.active if layers[0].experts else 1
            launches = GradedLaunches(self._space, 1.0, **sizes).feed_forward
        x = Input.of(self._x)
        by_layer = (launches(layer, x, self._y, lambda site, columns: NO_TRACE, add=True) for layer in layers)
        self._program = Program([launch for each in by_layer for launch in each])
        self._team = Team(threads)
        self.description, self.seconds = describe(threads), 0.0  # the time of the last call's kernels

    def __call__(self, x: np.ndarray, *, dense: bool = False) -> np.ndarray:
        """The sum of the layers' outputs for ``x``, (T, D)."""
        self._x.data[: len(x), : self._d_model] = x
        self._y.data[:] = 0
        self._space.counts[[TOKENS, DENSE]] = len(x), dense
        started = time.perf_counter()
        self._team.run(self._program)
        self.seconds = time.perf_counter() - started
        return self._y.data[: len(x), : self._d_model].copy()

    def take_counts(self) -> tuple[int, int, int]:
        """Zeros of the gates, rows of up read and rows of down read, since the last time."""
        tallies, traffic = self._space.summed_tallies(len(self._x.data))
        self._space.clear_tallies()
        return int(tallies[:, DEAD].sum()), int(traffic[UP_ROWS]), int(traffic[DOWN_ROWS])
