"""Turns weights into the CPU steps that use them."""

import time

import numpy as np

from castref_engine.checkpoint.formats import Matrix
from castref_engine.config import LOPA_EPS, MAX_EXPERTS, activation_codes
from castref_engine.cpu.kernels.ffn import FeedForward, PartialSums, add_partials, feed_forward
from castref_engine.cpu.kernels.matrix import Weights
from castref_engine.cpu.kernels.mixture import Mixture, Routing, mix_experts, route
from castref_engine.cpu.kernels.project import Input, Projection, project
from castref_engine.cpu.kernels.workspace import TOKENS, Gathered, Workspace
from castref_engine.cpu.runtime.records import Packed, Rows, padded
from castref_engine.cpu.runtime.team import Program, Step, Team
from castref_engine.cpu.simd.target import HOST
from castref_engine.feedforward import FeedForwardWeights


def describe(threads: int) -> str:
    return f"cpu ({HOST.name}, {threads} thread{'s' * (threads > 1)})"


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


class FeedForwardSteps:
    """Holds the scratch that layers of one shape share."""

    def __init__(self, space: Workspace, like: FeedForwardWeights) -> None:
        self._space, scratch = space, space.scratch.records
        first = like.router or like.gate_v
        self._latent, self._taken = (Rows.zeros(len(scratch[0].dead), first.shape[0] if first else 1) for _ in range(2))
        self._gathered = Packed(*map(Gathered.beside, scratch if like.experts else ()))

    def __call__(self, layer: FeedForwardWeights, x: Input, add_to: Rows) -> list[Step]:
        """Steps that add the layer's output to ``add_to``. Of ranks that share a layer, only the first keeps that."""
        space, latent, (gate, up, down) = self._space, self._latent, map(Weights.of, (layer.gate, layer.up, layer.down))
        activation, up_activation = activation_codes(layer.activation, layer.up_activation)
        arguments = FeedForward(
            space,
            x,
            lopa=layer.gate_v is not None,
            latent=Input.of(latent, layer.gate_gain, LOPA_EPS),
            gate=gate,
            up=up,
            down=down,
            threshold=padded(layer.threshold),
            activation=activation,
            up_activation=up_activation,
            skip=layer.can_skip,
            first_unit=layer.first_unit,
        )
        steps = [Step("ffn", feed_forward, arguments)]
        if experts := layer.experts:
            choice = (experts.count, experts.active, experts.normalise, experts.scores == "softmax")
            steps = [
                Step("ffn", route, Routing(space, latent, self._taken, *choice)),
                Step("ffn", mix_experts, Mixture(arguments, latent, layer.expert_units, self._gathered)),
            ]
        if first := layer.router or layer.gate_v:
            steps.insert(0, projection("ffn", space, x, first, latent))
        sums = PartialSums(space, add_to, down.columns, down.planes, replace=layer.first_unit > 0)
        return [*steps, Step("ffn", add_partials, sums)]


def _without_skip(step: Step) -> Step:
    if step.kernel is mix_experts:
        return step._replace(arguments=step.arguments._replace(layer=step.arguments.layer._replace(skip=False)))
    return step._replace(arguments=step.arguments._replace(skip=False)) if step.kernel is feed_forward else step


def programs(steps: list[Step]) -> dict[bool, Program]:
    """The steps as programs, by whether dead units' weights are read too."""
    return {False: Program(steps), True: Program(list(map(_without_skip, steps)))}


class CpuFeedForward:
    """Runs layers of one shape on their own, each on the same input, for tests and benchmarks."""

    def __init__(self, layers: list[FeedForwardWeights], threads: int, tokens: int = 1) -> None:
        (d_ff, self._d_model), rank = layers[0].up.shape, layers[0].gate.columns
        if len({tuple(matrix.shape for matrix in layer.matrices) for layer in layers}) > 1:
            raise ValueError("the layers must have one shape")
        self._space = Workspace.allocate(
            threads,
            tokens,
            d_model=self._d_model,
            widest=max(self._d_model, rank),
            rank=rank,
            tallest=max(d_ff, rank, MAX_EXPERTS),
        )
        self._x, self._y = (Rows.zeros(tokens, self._d_model) for _ in range(2))
        steps, x = FeedForwardSteps(self._space, layers[0]), Input.of(self._x)
        self._programs = programs([step for layer in layers for step in steps(layer, x, self._y)])
        self._team = Team(threads)
        self.description, self.seconds = describe(threads), 0.0  # the time of the last call's kernels

    def __call__(self, x: np.ndarray, *, dense: bool = False) -> np.ndarray:
        """The sum of the layers' outputs for ``x``, (T, D)."""
        self._x.data[: len(x), : self._d_model] = x
        self._y.data[:] = 0
        self._space.counts[TOKENS] = len(x)
        started = time.perf_counter()
        self._team.run(self._programs[dense])
        self.seconds = time.perf_counter() - started
        return self._y.data[: len(x), : self._d_model].copy()

    def take_counts(self) -> tuple[int, int, int]:
        """Zeros of the gates, rows of up read and rows of down read, since the last time."""
        dead, _, (up_rows, down_rows) = self._space.take_counts(len(self._x.data))
        return int(dead.sum()), int(up_rows), int(down_rows)
