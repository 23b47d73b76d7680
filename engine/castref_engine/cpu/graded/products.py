"""The kernels of an input-major graded product.

In decode each thread takes a share of the entries. `choose` gives them their depths and factors, and `add_planes` adds
up their rows. `add_threads` totals those sums, and `finish` undoes the rotation. Sums are of integers, so no thread
count or batch changes a token's bits. A prompt has kernels of its own in place of the first three.
"""

from typing import NamedTuple

import numpy as np

from castref_engine.checkpoint.graded import DEPTHS, LARGE_FACTOR, SMALL_FACTOR
from castref_engine.cpu.graded.groups import add_listed, list_rows
from castref_engine.cpu.graded.jobs import (
    Buffers,
    Jobs,
    Probe,
    block_input,
    count_depths,
    end_of_expert,
    job_count,
    own_sums,
    record_depths,
    rows_at_once,
    threshold_scale,
)
from castref_engine.cpu.graded.matrix import STRIP, Planes, mix_from, transform_parts
from castref_engine.cpu.graded.vectors import (
    HAS_HIGH,
    MIXED_PARTS,
    choose_depths,
    round_entries,
    scale_entries,
    total_sums,
)
from castref_engine.cpu.kernels.workspace import (
    BYTES,
    DENSE,
    DOWN_ROWS,
    LINE_FLOATS,
    PLANES,
    SKIPPED,
    TALLY_SIZE,
    TOKENS,
    Workspace,
    copy,
    record,
    sparsify,
)
from castref_engine.cpu.runtime.pointers import at, pointer_to
from castref_engine.cpu.runtime.records import Packed, Rows, helper, row, share


class Product(NamedTuple):
    """A product with an input-major matrix."""

    space: Workspace
    buffers: Buffers
    jobs: Jobs
    planes: Packed  # a `Planes` for each expert
    probe: Probe
    of_block: bool  # whether it takes the block's input, or else `x`
    x: Rows  # (jobs, inputs)
    sparsified: bool
    threshold: Rows  # (experts or 1, inputs), of its site
    tallied: int  # the weights that a row counts for in its token's tally
    is_down: bool
    out: Rows
    by_job: bool  # whether `out` has a row for each job, or else one for each token, which adds up its jobs
    add: bool
    bias: np.ndarray
    trace: Rows  # of the entries
    depth_trace: Rows
    first_entry: int  # of this process, in the traces


@helper
def take_entries(args: Product, job: int, source: np.ndarray, first: int, stop: int, out: np.ndarray) -> None:
    """Copy a range of a job's entries through their site."""
    token, expert, own = args.jobs.tokens[job], args.jobs.experts[job], at(out, first)
    copy(at(source, first), own, stop - first)
    if args.sparsified and not args.space.exempt[token]:
        sparsify(own, at(row(args.threshold, expert if args.is_down else 0), first), stop - first)
    start = args.first_entry + expert * args.planes[0].rows if args.is_down else 0
    record(args.trace, token, start + first, own, stop - first)


def choose(arguments: Packed, thread: int, threads: int) -> None:
    args = arguments[0]
    space, scratch, buffers, jobs = args.space, args.space.scratch[thread], args.buffers, args.jobs
    first, stop = share(args.planes[0].rows, thread, threads, LINE_FLOATS)
    for job in range(job_count(space, jobs)):
        token, planes, count = jobs.tokens[job], args.planes[jobs.experts[job]], stop - first
        values, depths = row(buffers.factors, job), pointer_to(row(buffers.entries, job), np.int32)
        normed = block_input(args.probe, space, thread, token)
        scale = threshold_scale(args.probe, space, token, normed, row(buffers.work, 2 * thread))
        take_entries(args, job, normed if args.of_block else row(args.x, job), first, stop, values)

        own, own_depths = at(values, first), at(depths, first)
        choose_depths(own, at(planes.thresholds.data, first), planes.thresholds.stride, scale, count, own_depths)
        record_depths(args.depth_trace, token, args.first_entry + jobs.experts[job] * planes.rows, depths, first, stop)
        (live, read), tally = count_depths(depths, first, stop), at(scratch.tally, token * TALLY_SIZE)
        tally[SKIPPED] += (count - live) * args.tallied
        tally[PLANES] += read * args.tallied
        scratch.traffic[BYTES] += (DEPTHS * count if space.counts[DENSE] else read) * planes.size
        scratch.traffic[DOWN_ROWS] += live * args.is_down
        for outlier in range(planes.outliers):
            entry = planes.outlier_rows[outlier]
            if first <= entry < stop:
                row(buffers.scales, job)[1 + outlier] = values[entry] if depths[entry] == DEPTHS else 0
                depths[entry] = 0 if depths[entry] == DEPTHS else depths[entry]
        peaks = at(own_sums(buffers, thread, job), -LINE_FLOATS)
        scale_entries(own, at(planes.row_scales, first), own_depths, count, peaks)


@helper
def _factor_scale(buffers: Buffers, job: int, threads: int) -> np.float32:
    scale = np.float32(1e-30)
    for thread in range(threads):
        peaks = at(own_sums(buffers, thread, job), -LINE_FLOATS)
        if peaks[1] != peaks[1]:  # NaN has depth 3
            return peaks[1]
        scale = max(scale, peaks[0] * np.float32(1 / SMALL_FACTOR), peaks[1] * np.float32(1 / LARGE_FACTOR))
    return scale


@helper
def _strips(planes: Planes) -> int:
    return (planes.columns + STRIP - 1) // STRIP


def add_planes(arguments: Packed, thread: int, threads: int) -> None:
    args = arguments[0]
    buffers, jobs, lists, count = args.buffers, args.jobs, args.buffers.lists[thread], job_count(args.space, args.jobs)
    first, stop = share(args.planes[0].rows, thread, threads, LINE_FLOATS)
    summed, dense, first_job = _strips(args.planes[0]) * STRIP, args.space.counts[DENSE] != 0, 0
    while first_job < count:
        planes, last_job = args.planes[jobs.experts[first_job]], end_of_expert(jobs, first_job, count)
        for job in range(first_job, last_job):
            scale = _factor_scale(buffers, job, threads)
            round_entries(
                at(row(buffers.factors, job), first), scale, stop - first, at(row(buffers.entries, job), first)
            )
            if thread == 0:
                row(buffers.scales, job)[0] = scale
            sums = at(pointer_to(own_sums(buffers, thread, job), np.int32), HAS_HIGH)
            for index in range(summed - HAS_HIGH):
                sums[index] = 0
        block = rows_at_once(planes, last_job - first_job)
        for start in range(first, stop, block):
            for job in range(first_job, last_job):
                entries = pointer_to(row(buffers.entries, job), np.int32)
                list_rows(planes, entries, start, min(start + block, stop), job == first_job, dense, lists)
                add_listed(planes, entries, lists, pointer_to(own_sums(buffers, thread, job), np.int32), summed)
        first_job = last_job


def add_threads(arguments: Packed, thread: int, threads: int) -> None:
    args = arguments[0]
    buffers, strips = args.buffers, _strips(args.planes[0])
    apart = 4 * buffers.jobs * buffers.sums.stride
    first, stop = share(job_count(args.space, args.jobs) * strips, thread, threads, 1)
    for item in range(first, stop):
        job, column = item // strips, item % strips * STRIP
        totals = at(row(buffers.totals, job), column)
        total_sums(own_sums(buffers, 0, job), apart, threads, 4 * strips * STRIP, column, totals)
        transform_parts(args.planes[0].rotation, totals, STRIP)


def finish(arguments: Packed, thread: int, threads: int) -> None:
    args = arguments[0]
    jobs, count, columns = args.jobs, job_count(args.space, args.jobs), args.planes[0].columns
    width = MIXED_PARTS * args.planes[0].rotation.part_size
    pieces = (columns + width - 1) // width
    first, stop = share((count if args.by_job else args.space.counts[TOKENS]) * pieces, thread, threads, 1)
    for item in range(first, stop):
        place, start = item // pieces, item % pieces * width
        out, bias, size = at(row(args.out, place), start), at(args.bias, start), min(width, columns - start)
        for column in range(size):
            out[column] = out[column] + bias[column] if args.add else bias[column]
        if args.by_job or not jobs.routed:
            _add_job(args, place, thread, start, size, out)
        else:
            for job in range(count):
                if jobs.tokens[job] == place:
                    _add_job(args, job, thread, start, size, out)


@helper
def _add_job(args: Product, job: int, thread: int, start: int, size: int, out: np.ndarray) -> None:
    """Add ``size`` of a job's outputs from ``start``."""
    buffers, planes = args.buffers, args.planes[args.jobs.experts[job]]
    rotated, scales = row(buffers.work, 2 * thread), row(buffers.scales, job)
    mix_from(planes.rotation, row(buffers.totals, job), start // planes.rotation.part_size, rotated)
    scale, column_scales = scales[0], at(planes.column_scales, start)
    for column in range(size):
        out[column] += rotated[column] * scale * column_scales[column]
    for outlier in range(planes.outliers):
        entry, weights = scales[1 + outlier], at(planes.outlier_weights, outlier * planes.columns + start)
        for column in range(size if entry != 0 else 0):
            out[column] += entry * np.uint32(np.uint32(weights[column]) << 16).view(np.float32)
