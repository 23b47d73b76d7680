"""Turns weights into the CPU steps that use them."""

import time

import numpy as np

from castref_engine.checkpoint.formats import Matrix
from castref_engine.config import LOPA_EPS, MAX_EXPERTS, Experts, activation_codes
from castref_engine.cpu.kernels.ffn import FeedForward, Gate, feed_forward
from castref_engine.cpu.kernels.matrix import Weights
from castref_engine.cpu.kernels.mixture import Mixture, Routing, mix_experts, route, sum_expert_gates
from castref_engine.cpu.kernels.partials import PartialSums, add_partials, total_kernel, total_scales
from castref_engine.cpu.kernels.project import Input, Projection, project
from castref_engine.cpu.kernels.thinned import ThinnedProduct, sum_live_inputs
from castref_engine.cpu.kernels.tiles import PANEL_COLUMNS
from castref_engine.cpu.kernels.workspace import DEAD, DENSE, DOWN_ROWS, TOKENS, UP_ROWS, Workspace
from castref_engine.cpu.runtime.records import Packed, Rows, padded
from castref_engine.cpu.runtime.team import Program, Step, Team
from castref_engine.cpu.simd.target import HOST
from castref_engine.feedforward import FeedForwardWeights
from castref_engine.memory import round_up


def describe(threads: int) -> str:
    return f"cpu ({HOST.name}, {threads} thread{'s' * (threads > 1)})"


def row_bytes(matrix: Matrix) -> int:
    """The size of a row in the file, which is what counts as read, however the kernels pad it."""
    return matrix.nbytes // matrix.shape[0]


def projection(
    stage: str,
    space: Workspace,
    x: Input,
    matrix: Matrix,
    out: Rows,
    add_to: Rows | None = None,
    *,
    bias: np.ndarray | None = None,
    count: int = TOKENS,
) -> Step:
    weights = Weights.of(matrix), bias is not None, padded(bias)
    return Step(stage, project, Projection(space, x, *weights, out, add_to or out, add_to is not None, count))


def thinned_product(
    stage: str,
    space: Workspace,
    x: Input,
    threshold: np.ndarray,
    matrix: Matrix,
    out: Rows,
    *,
    spares: int,
    bias: np.ndarray | None = None,
    add: bool = False,
) -> list[Step]:
    """Steps that put the product of a thinned ``x`` and an (inputs, outputs) matrix in ``out``, or add it there."""
    weights = Weights.of(matrix)
    return [
        Step(stage, sum_live_inputs, ThinnedProduct(space, x, padded(threshold), weights, row_bytes(matrix), spares)),
        _total(stage, space, out, weights.columns, matrix, bias, add=add),
    ]


def _total(
    stage: str, space: Workspace, out: Rows, columns: int, matrix: Matrix, bias: np.ndarray | None, *, add: bool
) -> Step:
    bias = space.zeros if bias is None else padded(bias)
    total, scales = total_kernel(matrix.format.name), total_scales(matrix, columns)
    return Step(stage, add_partials, PartialSums(space, out, columns, total, scales, bias, add))


def summed_gates(outputs: int, experts: Experts | None) -> int:
    """The columns of the sum at site X, for a gate with so many outputs. A mixture has a part for each expert taken."""
    return experts.active * round_up(outputs // experts.count, PANEL_COLUMNS) if experts else outputs


def _early_columns(layer: FeedForwardWeights) -> int:
    """How many values a token has for the gate before the FFN's own step: LoPA's V x, or a thinned layer's gates."""
    if layer.gate_v:
        return layer.gate.columns
    if not layer.thinned:
        return 1
    return summed_gates(layer.gate.columns * (layer.experts.count if layer.experts else 1), layer.experts)


class FeedForwardSteps:
    """Holds the scratch that layers of one shape share."""

    def __init__(self, space: Workspace, like: FeedForwardWeights) -> None:
        tokens, experts = len(space.unthinned), like.experts.count if like.experts else 1
        self._space = space
        self._early = Rows.zeros(tokens, _early_columns(like))
        self._scores = Rows.zeros(tokens, experts)
        self._taken = Rows.zeros(tokens, experts)
        self._gathered = Packed(*(scratch.for_experts() for scratch in space.scratch.records if like.experts))

    def __call__(self, layer: FeedForwardWeights, x: Input, out: Rows, *, add: bool = True) -> list[Step]:
        """Steps that add the layer's output to ``out``, or put it there. Of ranks, only the first keeps the old."""
        parts = [self._arguments(part, x) for part in layer.each_expert()]
        if layer.experts:
            steps = self._mixture(layer, layer.experts, x, parts)
        else:
            steps = [*self._before_gate(layer, x), Step("ffn", feed_forward, parts[0])]
        down, is_first = layer.down, layer.first_unit == 0
        bias = layer.down_bias if is_first else None
        return [*steps, _total("ffn", self._space, out, down.columns, down, bias, add=add and is_first)]

    def _arguments(self, layer: FeedForwardWeights, x: Input) -> FeedForward:
        up, lopa = Weights.of(layer.up or layer.down), layer.gate_v is not None
        given = layer.thinned and not lopa
        gate = up if given else Weights.of(layer.gate)  # a record cannot hold None
        activation, up_activation = activation_codes(layer.activation, layer.up_activation)
        return FeedForward(
            self._space,
            x,
            Gate(
                given=given,
                x=Input.of(self._early, layer.gate_gain, LOPA_EPS) if lopa or given else x,
                first_column=layer.first_gate_column,
                weights=gate,
                prepared_apart=not given and (lopa or not layer.up or gate.prepare != up.prepare),
                lopa=lopa,
                row_bytes=row_bytes(layer.gate) if layer.experts else 0,
            ),
            gated=layer.up is not None,
            up=up,
            down=Weights.of(layer.down),
            up_row_bytes=row_bytes(layer.up) if layer.up else 0,
            down_row_bytes=row_bytes(layer.down),
            threshold=padded(layer.threshold),
            activation=activation,
            up_activation=up_activation,
            biased=layer.gate_bias is not None,
            gate_bias=padded(layer.gate_bias),
            up_bias=padded(layer.up_bias),
            thinned=layer.thinned,
            input_threshold=padded(layer.input_threshold if lopa else None),
            activation_threshold=padded(layer.activation_threshold),
            product_threshold=padded(layer.product_threshold),
            can_skip=layer.can_skip,
            first_unit=layer.first_unit,
        )

    def _before_gate(self, layer: FeedForwardWeights, x: Input) -> list[Step]:
        space, threshold = self._space, layer.input_threshold
        if threshold is None:
            return [projection("ffn", space, x, layer.gate_v, self._early)] if layer.gate_v else []
        if layer.gate_v:  # every rank has all of V, so the first alone counts it
            spares = 0 if layer.first_unit else layer.gate_v.columns
            return thinned_product("ffn", space, x, threshold, layer.gate_v, self._early, spares=spares)
        return thinned_product("ffn", space, x, threshold, layer.gate, self._early, spares=len(layer.threshold))

    def _mixture(self, layer: FeedForwardWeights, experts: Experts, x: Input, parts: list[FeedForward]) -> list[Step]:
        assert layer.router is not None
        space, units = self._space, layer.expert_units
        choice = (experts.count, experts.active, experts.normalise, experts.scores == "softmax")
        steps = [
            projection("ffn", space, x, layer.router, self._scores),
            Step("ffn", route, Routing(space, self._scores, self._taken, *choice)),
        ]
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
        if layer.thinned:
            threshold = padded(layer.input_threshold)
            gates = [
                ThinnedProduct(space, x, threshold, Weights.of(each.gate), row_bytes(each.gate), units)
                for each in layer.each_expert()
            ]
            steps += [
                Step("ffn", sum_expert_gates, mixture._replace(experts=Packed(*gates))),
                _total("ffn", space, self._early, _early_columns(layer), layer.gate, None, add=False),
            ]
        return [*steps, Step("ffn", mix_experts, mixture)]


class CpuFeedForward:
    """Runs layers of one shape on their own, each on the same input, for tests and benchmarks."""

    def __init__(self, layers: list[FeedForwardWeights], threads: int, tokens: int = 1) -> None:
        (d_ff, self._d_model), early = layers[0].down.shape, _early_columns(layers[0])
        if len({tuple(matrix.shape for matrix in layer.matrices) for layer in layers}) > 1:
            raise ValueError("the layers must have one shape")
        widest = max(self._d_model, early)
        self._space = Workspace.allocate(
            threads, tokens, widest_input=widest, widest_sum=widest, tallest=max(d_ff, widest, MAX_EXPERTS)
        )
        self._x, self._y = (Rows.zeros(tokens, self._d_model) for _ in range(2))
        steps, x = FeedForwardSteps(self._space, layers[0]), Input.of(self._x)
        self._program = Program([step for layer in layers for step in steps(layer, x, self._y)])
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
        tallies, traffic = self._space.take_counts(len(self._x.data))
        return int(tallies[:, DEAD].sum()), int(traffic[UP_ROWS]), int(traffic[DOWN_ROWS])
