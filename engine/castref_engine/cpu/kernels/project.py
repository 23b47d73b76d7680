"""The dense projection step: an optional norm, a matrix product and an optional residual add."""

from typing import NamedTuple

import numpy as np

from castref_engine.cpu.kernels.elementwise import centre_row, normalise_row
from castref_engine.cpu.kernels.matrix import Weights, dot, prepare
from castref_engine.cpu.kernels.workspace import TOKENS, Workspace
from castref_engine.cpu.runtime.pointers import at
from castref_engine.cpu.runtime.records import Packed, Rows, helper, padded, row, share

LINE_FLOATS = 16  # threads split outputs at cache lines, so that no two write to the same one


class Input(NamedTuple):
    values: Rows
    normalise: bool
    gain: np.ndarray
    eps: float
    centre: bool
    bias: np.ndarray

    @classmethod
    def of(
        cls, values: Rows, gain: np.ndarray | None = None, eps: float = 0.0, bias: np.ndarray | None = None
    ) -> "Input":
        """With a gain, the values pass through an RMSNorm, and with a bias too, through a LayerNorm."""
        return cls(values, gain is not None, padded(gain), float(eps), bias is not None, padded(bias))


class Projection(NamedTuple):
    space: Workspace
    x: Input
    weights: Weights
    biased: bool
    bias: np.ndarray
    out: Rows
    residual: Rows  # `out` is added to this, if `add` is set
    add: bool
    counter: int  # the place in `Workspace.counts` that says how many of the last tokens to take


@helper
def normalised(x: Input, first: int, tokens: int, columns: int, normed: Rows) -> Rows:
    """The values of the tokens from ``first``. Every thread works them out for itself, which saves a barrier."""
    values = Rows(row(x.values, first), x.values.stride)
    if not x.normalise:
        return values
    for token in range(tokens):
        source, out = row(values, token), row(normed, token)
        if x.centre:
            centre_row(source, columns, out)
            source = out
        normalise_row(source, x.gain, columns, np.float32(x.eps), out)
        if x.centre:
            for column in range(columns):
                out[column] += x.bias[column]
    return normed


@helper
def prepare_input(x: Input, first: int, tokens: int, weights: Weights, normed: Rows, prepared: Rows) -> Rows:
    """Make tokens ready for `dot`, and return their values."""
    values = normalised(x, first, tokens, weights.columns, normed)
    for token in range(tokens):
        prepare(weights, row(values, token), row(prepared, token))
    return values


def project(arguments: Packed, thread: int, threads: int) -> None:
    step = arguments[0]
    space, scratch = step.space, step.space.scratch[thread]
    tokens = space.counts[step.counter]
    start, stop = share(step.weights.rows, thread, threads, LINE_FLOATS)
    if tokens == 0 or start >= stop:
        return
    prepare_input(step.x, space.counts[TOKENS] - tokens, tokens, step.weights, scratch.normed, scratch.prepared)
    out = Rows(at(step.out.data, start), step.out.stride)
    dot(step.weights, at(space.every_row, start), stop - start, scratch.prepared, tokens, out)
    for token in range(tokens):
        result, residual = row(step.out, token), row(step.residual, token)
        if step.biased:
            for column in range(start, stop):
                result[column] += step.bias[column]
        if step.add:
            for column in range(start, stop):
                residual[column] += result[column]
