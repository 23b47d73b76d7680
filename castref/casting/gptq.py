"""Quantises a matrix so that its products with real inputs change little (GPTQ; Frantar et al., 2022).

The inputs' weights are quantised one input after another, and later ones make up for the errors of earlier ones as far
as the inputs are correlated. Arrays here have a row for each input.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from castref.train.ops.activations import Array
from castref.train.ops.plain import Ops
from castref_engine.checkpoint.formats import (
    CACHED_VALUES,
    GROUP,
    GroupedFormat,
    Matrix,
    choose_column_scales,
    from_bf16,
    grouped,
)
from castref_engine.errors import CastrefError
from castref_engine.memory import aligned_zeros, round_up
from castref_engine.tensors import INPUT_MAJOR, transpose_runs

_OWN_DAMPING = 0.03  # of each input's own mean square
_SHORTEST_RUN = 32  # of inputs; within one, errors are passed on a row at a time
OUTPUTS_AT_ONCE = 1 << 14  # bounds the memory that a tall matrix takes


class Hessian(NamedTuple):
    """What GPTQ needs to know of a matrix's inputs."""

    diagonal: np.ndarray  # (inputs,) damped
    order: np.ndarray  # (inputs,) by falling mean square, so that many inputs are left to make up for the large ones
    feedback: np.ndarray  # (inputs, inputs) in that order: the share of each earlier input's error that a row takes on

    @classmethod
    def of(cls, ops: Ops, hessian: Array, damping: float) -> "Hessian":
        """From the Hessian on the device: the (inputs, inputs) sums of the inputs' products."""
        diagonal = ops.to_host(hessian.diagonal()).astype(np.float64)
        if not np.isfinite(diagonal).all():
            raise CastrefError("the model's activations hold NaN or infinity, so its weights are damaged")
        # The text is short, so some correlations are chance. Inputs that were always zero get a typical size.
        typical = np.median(diagonal[diagonal > 0]) if diagonal.any() else 1.0
        diagonal += _OWN_DAMPING * diagonal + damping * typical
        order = np.argsort(-diagonal, kind="stable")
        # The Hessian as U D U', with U upper triangular, is a Cholesky factorisation in the reverse order.
        reverse = ops.xp.asarray(order[::-1].copy())
        damped = hessian.take(reverse, axis=0).take(reverse, axis=1).astype(np.float64)
        ops.xp.fill_diagonal(damped, ops.xp.asarray(diagonal[order[::-1]]))
        factor = ops.xp.linalg.cholesky(damped)
        del damped
        factor /= factor.diagonal().copy()
        return cls(diagonal, order, transpose_runs(ops.to_host(factor[::-1, ::-1].astype(np.float32))))


def join_rows(parts: Sequence[np.ndarray]) -> np.ndarray:
    """Runs of stored rows as one array. It starts on a cache line, so that a decoder need not copy it."""
    return np.concatenate(parts, out=aligned_zeros((sum(map(len, parts)), parts[0].shape[1]), parts[0].dtype))


def quantise_input_major(
    weights: np.ndarray, calibrations: Sequence[Hessian], format: GroupedFormat, column_scaled: bool
) -> Matrix:
    """Store (inputs, outputs) weights as they are. Each calibration is that of an equal run of rows."""
    runs = np.split(weights, len(calibrations))
    scales = choose_column_scales(runs) if column_scaled else None
    stored = [
        _quantise_inputs(run if scales is None else run / scales, calibration, format)
        for run, calibration in zip(runs, calibrations, strict=True)
    ]
    return Matrix(format, join_rows(stored), weights.shape[1], scales, INPUT_MAJOR)


def _quantise_inputs(weights: np.ndarray, calibration: Hessian, format: GroupedFormat) -> np.ndarray:
    """The stored rows. A row's scales are chosen when its turn comes."""
    padded = grouped(weights, GROUP).reshape(len(weights), -1)
    scales = np.empty((len(weights), padded.shape[1] // GROUP), np.uint16)

    def scales_for(row: int, values: np.ndarray) -> np.ndarray:
        scales[row] = _choose_scales(values.reshape(-1, GROUP), format)
        return np.repeat(from_bf16(scales[row]), GROUP)

    codes = _quantise_rows(padded, calibration, format, scales_for)
    return format.pack(scales, codes)


def quantise_output_major(weights: np.ndarray, calibration: Hessian, format: GroupedFormat) -> Matrix:
    """Store (outputs, inputs) weights as they are. A group spans many turns, so scales are chosen beforehand."""
    parts = np.split(weights, range(OUTPUTS_AT_ONCE, len(weights), OUTPUTS_AT_ONCE))
    stored = [_quantise_outputs(part, calibration, format) for part in parts]
    return Matrix(format, join_rows(stored), weights.shape[1])


def _quantise_outputs(weights: np.ndarray, calibration: Hessian, format: GroupedFormat) -> np.ndarray:
    outputs, inputs = weights.shape
    groups = grouped(weights, GROUP)
    importance = grouped(np.sqrt(calibration.diagonal / calibration.diagonal.mean()), GROUP)
    step = max(1, CACHED_VALUES // inputs)
    scales = np.concatenate([_choose_scales(groups[i : i + step], format, importance) for i in range(0, outputs, step)])
    by_group = transpose_runs(from_bf16(scales))  # (groups, outputs)
    codes = np.full((outputs, round_up(inputs, GROUP)), format.zero, np.uint8)
    by_input = _quantise_rows(transpose_runs(weights), calibration, format, lambda row, values: by_group[row // GROUP])
    codes[:, :inputs] = transpose_runs(by_input)
    return format.pack(scales, codes)


def _quantise_rows(
    weights: np.ndarray,
    calibration: Hessian,
    format: GroupedFormat,
    scales_for: Callable[[int, np.ndarray], np.ndarray],
) -> np.ndarray:
    """The codes of (inputs, outputs) weights. ``scales_for`` gives a row's scale for each weight, from its values."""
    order, feedback = calibration.order, calibration.feedback
    errors = weights[order]  # a row's quantised weights are taken off at its turn
    targets, codes = errors.copy(), np.empty(weights.shape, np.uint8)
    for turn, row in enumerate(order.tolist()):
        start = turn - turn % _SHORTEST_RUN
        if turn == start and turn:
            # Each run of 2^n rows that ends here passes its errors to the next 2^n, so most work is in large products.
            size = turn & -turn
            targets[turn : turn + size] += feedback[turn : turn + size, turn - size : turn] @ errors[turn - size : turn]
        values = targets[turn] + feedback[turn, start:turn] @ errors[start:turn]
        scales = scales_for(row, values)
        levels = format.levels(values, scales)
        errors[turn] -= levels * scales
        codes[row] = levels + format.zero
    return codes


def _choose_scales(groups: np.ndarray, format: GroupedFormat, importance: np.ndarray | None = None) -> np.ndarray:
    """For (..., GROUP) weights, the bf16 scales with the least squared error among the format's candidates."""
    peaks = np.take_along_axis(groups, np.abs(groups).argmax(axis=-1)[..., None], axis=-1)

    def cost(errors: np.ndarray) -> np.ndarray:
        return np.einsum("...i,...i->...", errors, errors if importance is None else errors * importance)

    return format.search_scales(groups, peaks, cost)[..., 0]
