"""Optimisers over the flat buffer of `Parameters`. Each trains its first ``size`` values.

Where ranks split that buffer, each keeps the state and does the work of its own layers.
"""

import math

import numpy as np

from castref.train.network.parameters import Parameters
from castref.train.ops.activations import Array
from castref.train.ops.plain import AdamStep, Ops
from castref_engine.tensors import Role

# Keller Jordan's quintic: five rounds take every singular value that matters to between 0.7 and 1.2.
_QUINTIC = (3.4445, -4.7750, 2.0315)
# An oblong matrix takes its rounds in runs on its small Gram matrix. bf16's errors grow twelvefold a round there.
_OBLONG_RUNS = (3, 2)
_UPDATE_RMS = 0.2  # about AdamW's, so that both take the same rate
_STACK_VALUES = 1 << 27  # orthogonalised at once


class AdamW:
    """Adam with decoupled weight decay, which spares the norms' gains."""

    split_state: tuple[str, ...] = ("mean", "square")  # the state that is laid out like the parameters

    def __init__(self, parameters: Parameters, size: int) -> None:
        self._parameters, self._size = parameters, size
        xp, dtype = parameters.ops.xp, parameters.ops.dtype
        self.state: dict[str, Array] = {"mean": xp.zeros(size, dtype), "square": xp.zeros(size - self._first, dtype)}

    @property
    def _first(self) -> int:
        """The offset in the buffer of the first value that AdamW updates, and so keeps a second moment for."""
        return 0

    def update(self, gradient: Array, step: AdamStep) -> None:
        """Move the parameters by one step. ``gradient`` may be overwritten."""
        p = self._parameters
        if p.matrices_end:
            self._update_matrices(gradient, step)
        self._adam(gradient, p.matrices_end, p.gains_end, step._replace(decay=0.0))
        self._adam(gradient, p.gains_end, self._size, step)
        p.refresh(self._size)

    def _update_matrices(self, gradient: Array, step: AdamStep) -> None:
        self._adam(gradient, 0, self._parameters.matrices_end, step)

    def _adam(self, gradient: Array, start: int, stop: int, step: AdamStep) -> None:
        if start < stop:
            p, square = self._parameters, self.state["square"][start - self._first : stop - self._first]
            p.ops.adamw(p.values[start:stop], gradient[start:stop], self.state["mean"][start:stop], square, step)


class Muon(AdamW):
    """Moves the layers' matrices along their orthogonalised momentum, and the other parameters as AdamW does."""

    split_state = ("mean",)

    @property
    def _first(self) -> int:
        return self._parameters.matrices_end

    def _update_matrices(self, gradient: Array, step: AdamStep) -> None:
        p = self._parameters
        p.ops.nesterov(gradient[: p.matrices_end], self.state["mean"][: p.matrices_end], step)
        if step.decay:
            p.values[: p.matrices_end] *= 1 - step.learning_rate * step.decay
        shares = {Role.ATTENTION: step.attention_rate, Role.GATE: step.low_rank_rate if p.config.gate_rank else 1}
        for (spec, values), (_, change) in zip(p.stacks(p.values), p.stacks(gradient), strict=True):
            count = stack_count(p.ops, spec.size)
            size = step.learning_rate * shares.get(spec.role, 1) * _UPDATE_RMS * math.sqrt(max(values.shape[1:]))
            for start in range(0, len(values), count):
                orthogonalise(p.ops, change[start : start + count], -size, values[start : start + count])


def stack_count(ops: Ops, size: int) -> int:
    """How many matrices of that size are orthogonalised at once."""
    return max(1, _STACK_VALUES // size) if ops.device == "cuda" else 1


def orthogonalise(ops: Ops, stack: Array, scale: float, add_to: Array) -> None:
    """Add ``scale`` times about U V' to ``add_to``, for each U S V' of a stack, by Newton-Schulz rounds."""
    rows, columns = stack.shape[1:]
    tall, oblong = rows >= columns, max(rows, columns) >= 2 * min(rows, columns)
    runs = _OBLONG_RUNS if oblong else (1,) * sum(_OBLONG_RUNS)
    x = ops.blend(stack, (1 / np.sqrt(ops.square_sums(stack.reshape(len(stack), -1)) + 1e-40)).astype(ops.dtype))
    for number, rounds in enumerate(runs, 1):
        last = number == len(runs)
        gram = ops.matmul(x.swapaxes(1, 2), x) if tall else ops.matmul(x, x.swapaxes(1, 2))
        factor = _factor(ops, gram, rounds, scale if last else 1.0)
        pair = (x, factor) if tall else (factor.swapaxes(1, 2), x)
        x = ops.matmul(*pair, add_to) if last else ops.matmul_operand(*pair)


def _factor(ops: Ops, gram: Array, rounds: int, scale: float) -> Array:
    """``scale`` times the matrix that so many rounds multiply a tall X by, from X'X alone.

    A round turns X into X P, where P is a polynomial in X'X. So it turns X'X into P X'X P, which needs no X.
    """
    (a, b, c), product = _QUINTIC, None
    for left in reversed(range(rounds)):
        narrow, size = ops.operand(gram), 1.0 if left else scale
        factor = ops.blend(ops.matmul(narrow, ops.blend(gram, c, b)), size, a * size)
        product = factor if product is None else ops.matmul_operand(product, factor)
        if left:
            gram = ops.matmul(ops.matmul_operand(factor, narrow), factor)
    return product


OPTIMISERS = {"adamw": AdamW, "muon": Muon}
