"""Turns weights into the CPU steps that use them."""

import time

import numpy as np

from castref_engine.checkpoint.formats import Matrix
from castref_engine.config import LOPA_EPS, activation_codes
from castref_engine.feedforward import FeedForwardWeights
from castref_engine.kernels.ffn import FeedForward, PartialSums, add_partials, feed_forward
from castref_engine.kernels.matrix import Weights
from castref_engine.kernels.project import Input, Projection, project
from castref_engine.kernels.records import Rows, padded
from castref_engine.kernels.target import HOST
from castref_engine.kernels.team import Program, Step, Team
from castref_engine.kernels.workspace import TOKENS, Workspace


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


def feed_forward_steps(space: Workspace, layer: FeedForwardWeights, x: Input, latent: Rows, add_to: Rows) -> list[Step]:
    """Steps that add the layer's output to ``add_to``. ``latent`` is (T, r) scratch for a LoPA gate."""
    gate, up, down = map(Weights.of, (layer.gate, layer.up, layer.down))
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
    )
    return [
        *([] if layer.gate_v is None else [projection("ffn", space, x, layer.gate_v, latent)]),
        Step("ffn", feed_forward, arguments),
        Step("ffn", add_partials, PartialSums(space, add_to, down.columns, down.planes)),
    ]


def programs(steps: list[Step]) -> dict[bool, Program]:
    """The steps as programs, by whether dead units' weights are read too."""
    dense = [
        step._replace(arguments=step.arguments._replace(skip=False)) if step.kernel is feed_forward else step
        for step in steps
    ]
    return {False: Program(steps), True: Program(dense)}


class CpuFeedForward:
    """Runs layers of one shape on their own, each on the same input, for tests and benchmarks."""

    def __init__(self, layers: list[FeedForwardWeights], threads: int, tokens: int = 1) -> None:
        (d_ff, self._d_model), rank = layers[0].up.shape, layers[0].gate.columns
        if len({tuple(matrix.shape for matrix in layer.matrices) for layer in layers}) > 1:
            raise ValueError("the layers must have one shape")
        self._space = Workspace.allocate(
            threads, tokens, d_model=self._d_model, widest=max(self._d_model, rank), rank=rank, tallest=max(d_ff, rank)
        )
        self._x, self._y, latent = (Rows.zeros(tokens, size) for size in (self._d_model, self._d_model, rank))
        x = Input.of(self._x)
        self._programs = programs(
            [s for layer in layers for s in feed_forward_steps(self._space, layer, x, latent, self._y)]
        )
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
        dead, (up, down) = self._space.take_counts(len(self._x.data))
        return int(dead.sum()), int(up), int(down)
