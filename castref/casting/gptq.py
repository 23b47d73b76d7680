"""Quantises a matrix so that its products with real inputs change little (GPTQ; Frantar et al., 2022).

The inputs' weights are quantised one input after another, and later ones make up for the errors of earlier ones as far
as the inputs are correlated. Arrays here have a row for each input. Weights are on the device of the operations, and so
are the matrices that are made of them.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from castref.train.ops.activations import Array
from castref.train.ops.plain import GptqState, Ops
from castref_engine.arrays import zeros_beside
from castref_engine.checkpoint.formats import GROUP, GroupedFormat, Matrix, choose_column_scales, grouped, to_bf16
from castref_engine.errors import CastrefError
from castref_engine.memory import round_up
from castref_engine.tensors import INPUT_MAJOR, transpose_runs

_OWN_DAMPING = 0.03  # of each input's own mean square
OUTPUTS_AT_ONCE = 1 << 14  # bounds the memory that a tall matrix takes


class Hessian(NamedTuple):
    """What GPTQ needs to know of a matrix's inputs."""

    diagonal: np.ndarray  # (inputs,) damped
    order: np.ndarray  # (inputs,) by falling mean square, so that many inputs are left to make up for the large ones
    feedback: Array  # (inputs, inputs) in that order, on the device; see `GptqState`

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
        return cls(diagonal, order, transpose_runs(factor[::-1, ::-1].astype(np.float32)))


def join_rows(parts: Sequence[Array]) -> Array:
    """Runs of stored rows as one array. It starts on a cache line, so that a decoder need not copy it."""
    return np.concatenate(parts, out=zeros_beside(parts[0], (sum(map(len, parts)), parts[0].shape[1]), parts[0].dtype))


def quantise_input_major(
    ops: Ops, weights: Array, calibrations: Sequence[Hessian], format: GroupedFormat, column_scaled: bool
) -> Matrix:
    """Store (inputs, outputs) weights as they are. Each calibration is that of an equal run of rows."""
    runs = np.split(weights, len(calibrations))
    scales = choose_column_scales(runs) if column_scaled else None
    stored = [
        _quantise_inputs(ops, run if scales is None else run / ops.xp.asarray(scales), calibration, format)
        for run, calibration in zip(runs, calibrations, strict=True)
    ]
    return Matrix(format, join_rows(stored), weights.shape[1], scales, INPUT_MAJOR)


def _quantise_inputs(ops: Ops, weights: Array, calibration: Hessian, format: GroupedFormat) -> Array:
    """The stored rows. A row's scales are chosen when its turn comes."""
    padded = grouped(weights, GROUP).reshape(len(weights), -1)
    scales = ops.xp.empty((len(weights), padded.shape[1] // GROUP), np.float32)
    codes = _quantise_rows(ops, padded, calibration, format, scales, input_major=True)
    return format.pack(to_bf16(scales), codes)


def quantise_output_major(ops: Ops, weights: Array, calibration: Hessian, format: GroupedFormat) -> Matrix:
    """Store (outputs, inputs) weights as they are. A group spans many turns, so scales are chosen beforehand."""
    parts = (weights[start : start + OUTPUTS_AT_ONCE] for start in range(0, len(weights), OUTPUTS_AT_ONCE))
    stored = [_quantise_outputs(ops, part, calibration, format) for part in parts]
    return Matrix(format, join_rows(stored), weights.shape[1])


def _quantise_outputs(ops: Ops, weights: Array, calibration: Hessian, format: GroupedFormat) -> Array:
    outputs, inputs = weights.shape
    importance = grouped(np.sqrt(calibration.diagonal / calibration.diagonal.mean()), GROUP)
    scales = ops.choose_scales(grouped(weights, GROUP), ops.xp.asarray(importance), format)
    codes = ops.xp.full((outputs, round_up(inputs, GROUP)), format.zero, np.uint8)
    by_input, by_group = transpose_runs(weights), transpose_runs(scales)
    codes[:, :inputs] = transpose_runs(_quantise_rows(ops, by_input, calibration, format, by_group, input_major=False))
    return format.pack(to_bf16(scales), codes)


def _quantise_rows(
    ops: Ops, weights: Array, calibration: Hessian, format: GroupedFormat, scales: Array, input_major: bool
) -> Array:
    """The codes of (inputs, outputs) float32 weights. ``scales`` are as in `GptqState`."""
    format.check_finite(weights)
    xp, feedback, order = ops.xp, calibration.feedback, ops.xp.asarray(calibration.order)
    errors = xp.ascontiguousarray(weights[order])
    targets, codes = errors.copy(), xp.empty(weights.shape, np.uint8)
    state = GptqState(format, order, feedback, targets, errors, codes, input_major, scales)
    for turn in range(0, len(order), ops.gptq_turns):
        # Each run of 2^n rows that ends here passes its errors to the next 2^n, so most work is in large products.
        if size := turn & -turn:
            targets[turn : turn + size] += feedback[turn : turn + size, turn - size : turn] @ errors[turn - size : turn]
        ops.quantise_inputs(state, turn, min(turn + ops.gptq_turns, len(order)))
    return codes
