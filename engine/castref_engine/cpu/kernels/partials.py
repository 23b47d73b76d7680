"""Threads that split the rows of a sum each keep a partial sum. A step of its own adds those in thread order."""

from typing import NamedTuple

import numpy as np

from castref_engine.cpu.kernels.project import LINE_FLOATS
from castref_engine.cpu.kernels.tiles import PANEL_COLUMNS
from castref_engine.cpu.kernels.workspace import TOKENS, Scratch, Workspace
from castref_engine.cpu.runtime.pointers import at
from castref_engine.cpu.runtime.records import Packed, Rows, helper, row, share
from castref_engine.cpu.simd.target import HOST

_LANES = HOST.lanes


class PartialSums(NamedTuple):
    space: Workspace
    out: Rows
    columns: int
    planes: int
    biased: bool
    bias: np.ndarray  # (columns,)
    replace: bool  # whether `out` starts again from zero


@helper
def summed_columns(columns: int) -> int:
    """The entries of a partial sum that hold so many columns, in the plane order of any format."""
    return (columns + PANEL_COLUMNS - 1) // PANEL_COLUMNS * PANEL_COLUMNS


@helper
def clear_partials(scratch: Scratch, tokens: int, columns: int) -> None:
    for token in range(tokens):
        sums = row(scratch.partial, token)
        for index in range(summed_columns(columns)):
            sums[index] = 0


def add_partials(arguments: Packed, thread: int, threads: int) -> None:
    """Add every thread's partial sum and the bias to ``out``, and so go from plane order back to the columns' own."""
    step = arguments[0]
    scratch, planes, size = step.space.scratch, step.planes, step.planes * _LANES
    start, stop = share(step.columns, thread, threads, max(size, LINE_FLOATS))
    count = stop - start
    for token in range(step.space.counts[TOKENS]):
        total, out = at(row(scratch[0].partial, token), start), at(row(step.out, token), start)
        for other in range(1, threads):
            partial = at(row(scratch[other].partial, token), start)
            for index in range((count + size - 1) // size * size):
                total[index] += partial[index]
        if step.replace:
            for column in range(count):
                out[column] = 0
        for base in range(0, count, size):
            for plane in range(planes):
                for lane in range(_LANES):
                    column = base + lane * planes + plane
                    if column < count:
                        out[column] += total[base + plane * _LANES + lane]
        if step.biased:
            bias = at(step.bias, start)
            for column in range(count):
                out[column] += bias[column]
