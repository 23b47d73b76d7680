"""The kernels that prefill a prompt. Its tokens together need most planes, so all take depth 3, in a GEMM of bytes.

Each token is rounded on its own, and each sum keeps its order, so no chunk or thread count changes a bit.
"""

from typing import NamedTuple

import numpy as np

from castref_engine.checkpoint.graded import BLOCK
from castref_engine.cpu.graded.jobs import Buffers, Jobs, block_input, end_of_expert, job_count
from castref_engine.cpu.graded.matrix import STRIP, Planes, transform_parts
from castref_engine.cpu.graded.panels import (
    SLAB_BYTES,
    TILE_TOKENS,
    multiply_tile,
    prefetch_rows,
    round_blocks,
    tile_outputs,
    unpack_panel,
)
from castref_engine.cpu.graded.products import take_entries
from castref_engine.cpu.graded.units import activate_units, multiply_units, rotated_input
from castref_engine.cpu.kernels.workspace import Workspace, copy
from castref_engine.cpu.runtime.pointers import at
from castref_engine.cpu.runtime.records import Packed, Rows, helper, row, share
from castref_engine.cpu.simd.target import HOST

_TILE_OUTPUTS = tile_outputs(HOST)


@helper
def _round(buffers: Buffers, job: int, values: np.ndarray, count: int) -> None:
    for index in range(count, (count + BLOCK - 1) & -BLOCK):
        values[index] = 0
    round_blocks(
        values, count, at(buffers.slabs.data, job * SLAB_BYTES), buffers.slabs.stride, at(buffers.offsets, job)
    )


def round_entries(arguments: Packed, thread: int, threads: int) -> None:
    """Of a `Product`."""
    args = arguments[0]
    buffers, jobs, values = args.buffers, args.jobs, row(args.buffers.work, 2 * thread)
    first, stop = share(job_count(args.space, jobs), thread, threads, 1)
    for job in range(first, stop):
        planes, scales = args.planes[jobs.experts[job]], row(buffers.scales, job)
        source = block_input(args.probe, args.space, thread, jobs.tokens[job]) if args.of_block else row(args.x, job)
        take_entries(args, job, source, 0, planes.rows, values)
        scales[0] = 1
        for outlier in range(planes.outliers):
            entry = planes.outlier_rows[outlier]
            scales[1 + outlier], values[entry] = values[entry], 0
        for entry in range(planes.rows):
            values[entry] *= planes.row_scales[entry]
        _round(buffers, job, values, planes.rows)


def round_inputs(arguments: Packed, thread: int, threads: int) -> None:
    """Of `Units`."""
    args = arguments[0]
    first, stop = share(job_count(args.space, args.jobs), thread, threads, 1)
    for job in range(first, stop):
        normed = block_input(args.probe, args.space, thread, args.jobs.tokens[job])
        _round(args.buffers, job, rotated_input(args, thread, job, normed), args.up[0].rotation.size)


def finish_units(arguments: Packed, thread: int, threads: int) -> None:
    args = arguments[0]
    units, activations = args.up[0].rows, row(args.buffers.work, 2 * thread)
    first, stop = share(job_count(args.space, args.jobs), thread, threads, 1)
    for job in range(first, stop):
        normed = block_input(args.probe, args.space, thread, args.jobs.tokens[job])
        activate_units(args, job, normed, 0, units, activations)
        products, row_scales = row(args.products, job), args.up[args.jobs.experts[job]].row_scales
        for unit in range(units):
            products[unit] *= row_scales[unit]
        multiply_units(args, job, 0, units, activations)


class Gemm(NamedTuple):
    space: Workspace
    buffers: Buffers
    jobs: Jobs
    planes: Packed  # a `Planes` for each expert
    input_major: bool
    out: Rows  # (jobs, whole strips of outputs). The parts of an input-major product are transformed


def multiply(arguments: Packed, thread: int, threads: int) -> None:
    """Threads share the strips of outputs. Where those do not divide evenly, two split a strip's jobs."""
    args = arguments[0]
    count, outputs = (
        job_count(args.space, args.jobs),
        args.planes[0].columns if args.input_major else args.planes[0].rows,
    )
    item, stop = share((outputs + STRIP - 1) // STRIP * count, thread, threads, 1)
    while item < stop:
        output, job = item // count * STRIP, item % count
        jobs = min(end_of_expert(args.jobs, job, count) - job, stop - item)
        _multiply_strip(args, args.planes[args.jobs.experts[job]], thread, output, job, jobs)
        item += jobs


@helper
def _lines(planes: Planes, input_major: bool, input: int, output: int) -> tuple[int, int]:
    """A panel's first line, and its rows."""
    first_row, column = (input, output) if input_major else (output, input)
    return planes.address + first_row * planes.stride + column // 4, min(planes.rows - first_row, STRIP)


@helper
def _multiply_strip(args: Gemm, planes: Planes, thread: int, output: int, first_job: int, jobs: int) -> None:
    buffers, size = args.buffers, planes.rotation.size
    inputs, outputs = (planes.rows, size) if args.input_major else (size, planes.rows)
    panel, sums, width = row(buffers.panels, thread), row(buffers.tiles, thread), min(outputs - output, STRIP)
    for job in range(jobs):
        own, offset = at(sums, job * STRIP), buffers.offsets[first_job + job]
        for column in range(STRIP):
            own[column] = offset
    tiles = ((width + _TILE_OUTPUTS - 1) // _TILE_OUTPUTS) * ((jobs + TILE_TOKENS - 1) // TILE_TOKENS)
    step = (STRIP + tiles - 1) // tiles  # rows of the next panel that each tile prefetches
    for input in range(0, inputs, STRIP):
        first, rows = _lines(planes, args.input_major, input, output)
        if args.input_major:
            unpack_panel("inputs", first, rows, planes.stride, planes.apart, panel)
        else:
            unpack_panel("outputs", first, rows, planes.stride, planes.apart, panel)
        coming = (input + STRIP, output) if input + STRIP < inputs else (0, output + STRIP)
        (first, rows), fetched = _lines(planes, args.input_major, *coming), 0
        slabs = at(row(buffers.slabs, input // STRIP), first_job * SLAB_BYTES)
        blocks = (min(inputs - input, STRIP) + BLOCK - 1) // BLOCK
        for column in range(0, width, _TILE_OUTPUTS):
            for job in range(0, jobs, TILE_TOKENS):  # the last tile may run on into rows that nobody reads
                prefetch_rows(first, fetched, min(fetched + step, rows), planes.stride, planes.apart)
                multiply_tile(
                    at(panel, column * STRIP), at(slabs, job * SLAB_BYTES), blocks, at(sums, job * STRIP + column)
                )
                fetched += step
    for job in range(jobs):
        if args.input_major:
            transform_parts(planes.rotation, at(sums, job * STRIP), width)
        copy(at(sums, job * STRIP), at(row(args.out, first_job + job), output), width)
