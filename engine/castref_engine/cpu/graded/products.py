"""The kernels of graded products.

They work on *jobs*. A job is a token of the pass, or in a mixture a token and an expert that it takes. An input-major
product is three kernels: `choose` gives each entry its depth and its factor, `add_planes` has each thread sum the rows
of its share of the entries, and `finish` adds those sums and undoes the rotation. `activate_and_project` does the
FFN's activation and its up projection. Sums are of integers, so no thread count or batch changes a token's bits.
"""

import math
from typing import NamedTuple

import numpy as np

from castref_engine.checkpoint.graded import DEPTHS, LARGE_FACTOR, PROBE_EPS, SMALL_FACTOR
from castref_engine.cpu.graded.matrix import STRIP, Planes, dot_listed, rotate, sum_rows
from castref_engine.cpu.graded.vectors import (
    choose_depths,
    probe_sums,
    round_entries,
    round_rotated,
    scale_entries,
    total_sums,
)
from castref_engine.cpu.kernels.ffn import IDENTITY, activate, add, add_tiled
from castref_engine.cpu.kernels.linear import Input, normalised
from castref_engine.cpu.kernels.workspace import (
    BYTES,
    DEAD,
    DENSE,
    DOWN_ROWS,
    LINE_FLOATS,
    PLANES,
    ROUTED,
    SKIPPED,
    TALLY_SIZE,
    TOKENS,
    UP_ROWS,
    Scratch,
    Workspace,
    copy,
    count_live,
    record,
    sparsify,
)
from castref_engine.cpu.runtime.pointers import at, pointer_to
from castref_engine.cpu.runtime.records import Packed, Rows, helper, row, share

_SHARED_BYTES = 2 << 20  # of planes that the jobs of a batch go through in turn, while they are in the cache


class Jobs(NamedTuple):
    """In the order of their experts, and within each in that of their tokens."""

    routed: bool  # if not, the jobs are the pass's tokens
    listed: np.ndarray  # (1,) how many there are
    tokens: np.ndarray
    experts: np.ndarray  # among this process's own
    weights: np.ndarray


class Buffers(NamedTuple):
    """What the products of a program share."""

    lists: Packed  # a `Lists` for each thread
    work: Rows  # (threads * 2, widest) floats
    entries: Rows  # (jobs, tallest) int32: ``4 * factor + depth``
    scales: Rows  # (jobs, 1 + outliers): the factors' scale, and then the entries of the outlier rows that are read
    sums: Rows  # (threads * jobs, a line and twice the widest) int32; also each thread's rounded inputs of `up`
    jobs: int


class Probe(NamedTuple):
    block: Input  # the block's input, with its norm
    d_model: int
    weights: np.ndarray
    extras: np.ndarray  # the rest of `GradedWeights.probe`
    depth_scale: float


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


class Listing(NamedTuple):
    space: Workspace
    jobs: Jobs
    weights: Rows  # (T, E)
    first_expert: int
    own_experts: int
    active: int


def list_jobs(arguments: Packed, thread: int, threads: int) -> None:
    args = arguments[0]
    if thread:
        return
    jobs, count, most = args.jobs, 0, args.space.counts[TOKENS] * args.active
    for expert in range(args.own_experts):
        for token in range(args.space.counts[TOKENS]):
            weights, earlier = at(row(args.weights, token), args.first_expert), 0
            if weights[expert] != weights[expert]:  # a router that gives NaN takes every expert, which is too many
                earlier = expert
            if weights[expert] != 0 and earlier < args.active and count < most:
                jobs.tokens[count], jobs.experts[count], jobs.weights[count] = token, expert, weights[expert]
                count += 1
    jobs.listed[0] = count


@helper
def job_count(space: Workspace, jobs: Jobs) -> int:
    return jobs.listed[0] if jobs.routed else space.counts[TOKENS]


@helper
def _end_of_expert(jobs: Jobs, first: int, count: int) -> int:
    """The job after the last one that has the expert of ``first``."""
    stop = first + 1
    while stop < count and jobs.experts[stop] == jobs.experts[first]:
        stop += 1
    return stop


@helper
def _rows_at_once(planes: Planes, jobs: int) -> int:
    return planes.rows if jobs == 1 else max(_SHARED_BYTES // (DEPTHS * planes.stride) // LINE_FLOATS, 1) * LINE_FLOATS


@helper
def _block_input(
    probe: Probe, space: Workspace, scratch: Scratch, token: int, work: np.ndarray
) -> tuple[np.ndarray, np.float32]:
    """A token's normed input of the block, and the factor on its thresholds of depth."""
    normed = normalised(probe.block, token, 1, probe.d_model, scratch.normed).data
    if space.exempt[token]:
        return normed, np.float32(0)
    probe_sums(normed, probe.weights, row(probe.block.values, token), probe.d_model, work)
    size = math.log(work[1] / probe.d_model + PROBE_EPS)
    logarithm = work[0] + probe.extras[0] * size + probe.extras[1]
    return normed, np.float32(probe.depth_scale * math.exp(-min(max(logarithm, probe.extras[2]), probe.extras[3]) / 2))


@helper
def _count_depths(depths: np.ndarray, first: int, stop: int) -> tuple[np.int32, np.int32]:
    """The entries that read any plane, and the planes that they read."""
    live = planes = np.int32(0)
    for entry in range(first, stop):
        live, planes = np.int32(live + (depths[entry] != 0)), np.int32(planes + depths[entry])
    return live, planes


@helper
def _record_depths(trace: Rows, token: int, start: int, depths: np.ndarray, first: int, stop: int) -> None:
    for entry in range(first, stop if trace.stride else first):
        row(trace, token)[start + entry] = depths[entry]


def choose(arguments: Packed, thread: int, threads: int) -> None:
    args = arguments[0]
    space, scratch, buffers, jobs = args.space, args.space.scratch[thread], args.buffers, args.jobs
    first, stop = share(job_count(space, jobs), thread, threads, 1)
    for job in range(first, stop):
        token, expert = jobs.tokens[job], jobs.experts[job]
        planes, values, scales = args.planes[expert], row(buffers.work, 2 * thread), row(buffers.scales, job)
        normed, scale = _block_input(args.probe, space, scratch, token, values)
        copy(normed if args.of_block else row(args.x, job), values, planes.rows)
        if args.sparsified and not space.exempt[token]:
            sparsify(values, row(args.threshold, expert if args.is_down else 0), planes.rows)
        start = args.first_entry + expert * planes.rows
        record(args.trace, token, start if args.is_down else 0, values, planes.rows)

        depths = pointer_to(row(buffers.entries, job), np.int32)
        choose_depths(values, planes.thresholds.data, planes.thresholds.stride, scale, planes.rows, depths)
        _record_depths(args.depth_trace, token, start, depths, 0, planes.rows)
        (live, read), tally = _count_depths(depths, 0, planes.rows), at(scratch.tally, token * TALLY_SIZE)
        tally[SKIPPED] += (planes.rows - live) * args.tallied
        tally[PLANES] += read * args.tallied
        scratch.traffic[BYTES] += (DEPTHS * planes.rows if space.counts[DENSE] else read) * planes.size
        scratch.traffic[DOWN_ROWS] += live * args.is_down
        for outlier in range(planes.outliers):
            entry = planes.outlier_rows[outlier]
            scales[1 + outlier] = values[entry] if depths[entry] == DEPTHS else 0
            depths[entry] = 0 if depths[entry] == DEPTHS else depths[entry]

        peaks = row(buffers.work, 2 * thread + 1)
        scale_entries(values, planes.row_scales, depths, planes.rows, peaks)
        small, large = peaks[0] * np.float32(1 / SMALL_FACTOR), peaks[1] * np.float32(0.5 / LARGE_FACTOR)
        scales[0] = max(small, large, np.float32(1e-30)) if large == large else large  # NaN has depth 3
        round_entries(values, scales[0], planes.rows, depths)


@helper
def _sums_of(buffers: Buffers, thread: int, job: int) -> np.ndarray:
    return at(row(buffers.sums, thread * buffers.jobs + job), LINE_FLOATS)


@helper
def _summed(planes: Planes) -> int:
    return (planes.columns + STRIP - 1) // STRIP * STRIP


def add_planes(arguments: Packed, thread: int, threads: int) -> None:
    args = arguments[0]
    buffers, jobs, count, dense = (
        args.buffers,
        args.jobs,
        job_count(args.space, args.jobs),
        args.space.counts[DENSE] != 0,
    )
    summed, first_job = _summed(args.planes[0]), 0
    while first_job < count:
        planes, last_job = args.planes[jobs.experts[first_job]], _end_of_expert(jobs, first_job, count)
        (first, stop), block = (
            share(planes.rows, thread, threads, LINE_FLOATS),
            _rows_at_once(planes, last_job - first_job),
        )
        for job in range(first_job, last_job):
            sums = at(pointer_to(_sums_of(buffers, thread, job), np.int32), -2)
            for index in range(2 + 2 * summed):
                sums[index] = 0
        for start in range(first, stop, block):
            for job in range(first_job, last_job):
                entries = pointer_to(row(buffers.entries, job), np.int32)
                sums = pointer_to(_sums_of(buffers, thread, job), np.int32)
                sum_rows(planes, entries, start, min(start + block, stop), dense, buffers.lists[thread], sums, summed)
        first_job = last_job


def finish(arguments: Packed, thread: int, threads: int) -> None:
    args = arguments[0]
    jobs, count, columns = args.jobs, job_count(args.space, args.jobs), args.planes[0].columns
    first, stop = share(count if args.by_job else args.space.counts[TOKENS], thread, threads, 1)
    for place in range(first, stop):
        out = row(args.out, place)
        for column in range(columns):
            out[column] = out[column] + args.bias[column] if args.add else args.bias[column]
        if args.by_job or not jobs.routed:
            _add_job(args, place, thread, threads, out)
        else:
            for job in range(count):
                if jobs.tokens[job] == place:
                    _add_job(args, job, thread, threads, out)


@helper
def _add_job(args: Product, job: int, thread: int, threads: int, out: np.ndarray) -> None:
    buffers, planes = args.buffers, args.planes[args.jobs.experts[job]]
    totals, rotated, scales = row(buffers.work, 2 * thread), row(buffers.work, 2 * thread + 1), row(buffers.scales, job)
    offsets = pointer_to(rotated, np.int32)
    offsets[0] = offsets[1] = 0
    for other in range(threads):
        theirs = pointer_to(_sums_of(buffers, other, job), np.int32)
        offsets[0], offsets[1] = offsets[0] + theirs[-2], offsets[1] + theirs[-1]
    apart, size = 4 * buffers.jobs * buffers.sums.stride, planes.parts * planes.part_size
    total_sums(_sums_of(buffers, 0, job), apart, threads, 4 * _summed(planes), offsets, size, totals)
    rotate(planes, totals, rotated)
    scale, column_scales = scales[0], planes.column_scales
    for column in range(planes.columns):
        out[column] += rotated[column] * scale * column_scales[column]
    for outlier in range(planes.outliers):
        entry, weights = scales[1 + outlier], row(planes.outlier_weights, outlier)
        for column in range(planes.columns if entry != 0 else 0):
            out[column] += entry * weights[column]


class Units(NamedTuple):
    """An FFN's hidden units. Its vectors have a row for each expert."""

    space: Workspace
    buffers: Buffers
    jobs: Jobs
    up: Packed  # a `Planes` for each expert. With no `up`, those of `down`, which give the sizes
    gated: bool
    probe: Probe
    gates: Rows  # (jobs, units)
    first_column: int  # of this process's units, in those
    lopa: bool
    input_threshold: np.ndarray  # for LoPA's G x
    activation: int
    up_activation: int
    threshold: Rows
    biased: bool
    gate_bias: Rows
    up_bias: Rows
    sparsified: bool
    activation_threshold: Rows
    activations: Rows  # (jobs, units)
    products: Rows  # (jobs, units)
    first_unit: int
    trace: Rows  # of the activations
    depth_trace: Rows
    input_trace: Rows
    rotated_trace: Rows


def activate_and_project(arguments: Packed, thread: int, threads: int) -> None:
    args = arguments[0]
    buffers, jobs, count, dense = (
        args.buffers,
        args.jobs,
        job_count(args.space, args.jobs),
        args.space.counts[DENSE] != 0,
    )
    (first, stop), first_job = share(args.up[0].rows, thread, threads, LINE_FLOATS), 0
    while first_job < count and first < stop:
        planes, last_job = args.up[jobs.experts[first_job]], _end_of_expert(jobs, first_job, count)
        for job in range(first_job, last_job):
            _activate_units(args, thread, job, first, stop)
        block = _rows_at_once(planes, last_job - first_job)
        for start in range(first, stop if args.gated else first, block):
            for job in range(first_job, last_job):
                depths, x = pointer_to(row(buffers.entries, job), np.int32), _sums_of(buffers, thread, job)
                end, products = min(start + block, stop), row(args.products, job)
                dot_listed(planes, depths, start, end, dense, buffers.lists[thread], x, products)
        for job in range(first_job, last_job):
            _multiply_units(args, job, first, stop)
        first_job = last_job


@helper
def _activate_units(args: Units, thread: int, job: int, first: int, stop: int) -> None:
    """Find a job's activations, their depths in `up`, and its rounded input."""
    space, scratch, buffers, units = args.space, args.space.scratch[thread], args.buffers, stop - first
    token, expert, work = args.jobs.tokens[job], args.jobs.experts[job], row(args.buffers.work, 2 * thread)
    planes, values, start = (
        args.up[expert],
        at(row(args.activations, job), first),
        args.first_unit + expert * args.up[0].rows,
    )
    normed, scale = _block_input(args.probe, space, scratch, token, work)
    copy(at(row(args.gates, job), args.first_column + first), values, units)
    if args.lopa:
        thresholds = space.zeros if space.exempt[token] else args.input_threshold
        add_tiled(normed, thresholds, args.probe.d_model, args.first_unit + first, values, units)
    if args.biased:
        add(at(row(args.gate_bias, expert), first), values, units)
    activate(args.activation, values, at(row(args.threshold, expert), first), units)
    if args.sparsified and not space.exempt[token]:
        sparsify(values, at(row(args.activation_threshold, expert), first), units)
    record(args.trace, token, start + first, values, units)
    tally = at(scratch.tally, token * TALLY_SIZE)
    tally[ROUTED] += units * args.jobs.routed
    if args.gated:
        depths, thresholds = pointer_to(row(buffers.entries, job), np.int32), at(planes.thresholds.data, first)
        choose_depths(values, thresholds, planes.thresholds.stride, scale, units, at(depths, first))
        _record_depths(args.depth_trace, token, start, depths, first, stop)
        live, read = _count_depths(depths, first, stop)
        tally[PLANES] += read * planes.columns
        scratch.traffic[BYTES] += (DEPTHS * units if space.counts[DENSE] else read) * planes.size
        scratch.traffic[UP_ROWS] += live
        _round_input(args, planes, normed, thread, job)
    else:
        live = count_live(values, units)
    tally[DEAD] += units - live
    tally[SKIPPED] -= (units - live) * args.probe.d_model  # `down` counts these rows too, among its own zeros


@helper
def _round_input(args: Units, planes: Planes, normed: np.ndarray, thread: int, job: int) -> None:
    scaled, rotated = row(args.buffers.work, 2 * thread), row(args.buffers.work, 2 * thread + 1)
    size, token, x = planes.parts * planes.part_size, args.jobs.tokens[job], _sums_of(args.buffers, thread, job)
    for column in range(size):
        scaled[column] = normed[column] * planes.column_scales[column]  # both are padded with zeros
    rotate(planes, scaled, rotated)
    record(args.input_trace, token, 0, normed, planes.columns)
    record(
        args.rotated_trace,
        token,
        (args.first_unit // planes.rows * args.jobs.routed + args.jobs.experts[job]) * size,
        rotated,
        size,
    )
    round_rotated(rotated, size, x, at(x, -2))


@helper
def _multiply_units(args: Units, job: int, first: int, stop: int) -> None:
    """Turn a job's up projections into the inputs of `down`."""
    units, weight = stop - first, args.jobs.weights[job]
    activations, products = at(row(args.activations, job), first), at(row(args.products, job), first)
    if not args.gated:
        copy(activations, products, units)
        return
    if args.biased:
        add(at(row(args.up_bias, args.jobs.experts[job]), first), products, units)
    if args.up_activation != IDENTITY:
        activate(args.up_activation, products, args.space.zeros, units)
    depths = at(pointer_to(row(args.buffers.entries, job), np.int32), first)
    for unit in range(units):
        products[unit] = activations[unit] * weight * products[unit] if depths[unit] else np.float32(0)
