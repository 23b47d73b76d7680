"""Threads that split the rows of a sum each keep a partial sum. A step of its own adds those in thread order."""

from __future__ import annotations

import functools
from typing import NamedTuple

import numpy as np
from numba import int64

from castref_engine.checkpoint.formats import Matrix
from castref_engine.cpu.kernels.codecs import CODECS
from castref_engine.cpu.kernels.tiles import PANEL_COLUMNS
from castref_engine.cpu.kernels.workspace import TOKENS, Scratch, Workspace
from castref_engine.cpu.runtime.compiler import compile_kernel
from castref_engine.cpu.runtime.pointers import at, call
from castref_engine.cpu.runtime.records import Packed, Rows, helper, padded, row, share
from castref_engine.cpu.simd.primitive import Address, primitive
from castref_engine.cpu.simd.vectors import BYTE_POINTER, Emitter, Value, Variable


class PartialSums(NamedTuple):
    space: Workspace
    out: Rows
    columns: int
    total: int  # `total_kernel` for the format of the rows that were summed
    scales: np.ndarray  # (columns,), from `total_scales`
    bias: np.ndarray  # (columns,)
    add: bool  # whether the total is added to `out`, or replaces it


def total_scales(matrix: Matrix, columns: int) -> np.ndarray:
    """The factor for each column of a sum of the matrix's rows.

    The sum of a mixture's gates is wider than the matrix: it has a part of whole panels for each expert taken.
    """
    scales = np.ones(matrix.columns) if matrix.column_scales is None else matrix.column_scales
    return padded(np.resize(np.pad(scales, (0, -len(scales) % PANEL_COLUMNS)), columns))


@helper
def summed_columns(columns: int) -> int:
    """The entries of a partial sum that hold so many columns, in the order of any format."""
    return (columns + PANEL_COLUMNS - 1) // PANEL_COLUMNS * PANEL_COLUMNS


@helper
def clear_partials(scratch: Scratch, tokens: int, columns: int) -> None:
    for token in range(tokens):
        sums = row(scratch.partial, token)
        for index in range(summed_columns(columns)):
            sums[index] = 0


def add_partials(arguments: Packed, thread: int, threads: int) -> None:
    step = arguments[0]
    space, stride = step.space, step.space.scratch[thread].partial.stride
    start, stop = share(step.columns, thread, threads, PANEL_COLUMNS)
    for token in range(space.counts[TOKENS]):
        out = at(row(step.out, token), start)
        partials = (space.partials, threads, 4 * (token * stride + start), stop - start)
        vectors = (out if step.add else space.zeros, at(step.scales, start), at(step.bias, start), out)
        call(step.total, partials + vectors)


@functools.cache
def total_kernel(format: str) -> int:
    """The address of `total_row` for a format."""

    def total(
        partials: int, threads: int, offset: int, columns: int, before: int, scales: int, bias: int, out: int
    ) -> None:
        total_row(format, partials, threads, offset, columns, before, scales, bias, out)

    return compile_kernel(total, *[int64] * 8, variant=format).address


@primitive
def total_row(
    e: Emitter,
    format: str,
    partials: Address,
    threads: Value,
    offset: Value,
    columns: Value,
    before: Address,
    scales: Address,
    bias: Address,
    out: Address,
) -> None:
    """``out = before + the threads' sums * scales + bias``, going from the format's order back to the columns' own.

    ``partials`` lists where each thread's sums lie, less ``offset`` bytes. Those are only read, since a write would
    take their cache lines from their owner. The padding of ``out`` becomes zero, as a norm needs it.
    """
    codec, size = CODECS[format], e.target.vector_bytes
    with e.loop(columns, codec.planes * e.lanes) as column:
        totals = [Variable(e.constant(0.0)) for _ in range(codec.planes)]
        with e.loop(threads) as thread:
            sums = e.load_scalar(partials + thread * 8, BYTE_POINTER) + offset + column * 4
            for plane, total in enumerate(totals):
                total.value = total.value + e.load(sums + plane * size)
        for index, values in enumerate(codec.in_column_order([total.value for total in totals])):
            first = column + index * e.lanes
            result = e.load(before + first * 4) + values * e.load(scales + first * 4) + e.load(bias + first * 4)
            e.store(out + first * 4, e.constant(0.0).unless(e.below(columns - first), result))
