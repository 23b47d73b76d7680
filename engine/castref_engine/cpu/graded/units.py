"""The kernel between a graded FFN's gate and its `down`: the activation, and the up projection that it chooses."""

from typing import NamedTuple

import numpy as np

from castref_engine.checkpoint.graded import DEPTHS, LEVEL_UNITS
from castref_engine.cpu.graded.groups import dot_listed, list_rows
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
from castref_engine.cpu.graded.matrix import rotate_input
from castref_engine.cpu.graded.vectors import choose_depths, round_rotated
from castref_engine.cpu.kernels.ffn import IDENTITY, activate, add, add_tiled
from castref_engine.cpu.kernels.workspace import (
    BYTES,
    DEAD,
    DENSE,
    LINE_FLOATS,
    PLANES,
    ROUTED,
    SKIPPED,
    TALLY_SIZE,
    UP_ROWS,
    Workspace,
    copy,
    count_live,
    record,
    sparsify,
)
from castref_engine.cpu.runtime.pointers import at, pointer_to
from castref_engine.cpu.runtime.records import Packed, Rows, helper, row, share

_SHALLOW_UNIT, _MIDDLE_UNIT, _DEEP_UNIT = map(np.float32, LEVEL_UNITS)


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
    products: Rows  # (jobs, units)
    first_unit: int
    trace: Rows  # of the activations
    depth_trace: Rows
    input_trace: Rows
    rotated_trace: Rows


def activate_and_project(arguments: Packed, thread: int, threads: int) -> None:
    args = arguments[0]
    buffers, jobs, lists, count = args.buffers, args.jobs, args.buffers.lists[thread], job_count(args.space, args.jobs)
    (first, stop), first_job = share(args.up[0].rows, thread, threads, LINE_FLOATS), 0
    while first_job < count and first < stop:
        planes, last_job = args.up[jobs.experts[first_job]], end_of_expert(jobs, first_job, count)
        for job in range(first_job, last_job):
            _choose_units(args, thread, job, first, stop)
        block, dense = rows_at_once(planes, last_job - first_job), args.space.counts[DENSE] != 0
        for start in range(first, stop if args.gated else first, block):
            for job in range(first_job, last_job):
                depths = pointer_to(row(buffers.entries, job), np.int32)
                list_rows(planes, depths, start, min(start + block, stop), job == first_job, dense, lists)
                dot_listed(planes, depths, lists, own_sums(buffers, thread, job), row(args.products, job))
        for job in range(first_job, last_job):
            if args.gated:
                _scale_dots(args, thread, job, first, stop)
            multiply_units(args, job, first, stop, at(row(buffers.factors, job), first))
        first_job = last_job


@helper
def activate_units(args: Units, job: int, normed: np.ndarray, first: int, stop: int, values: np.ndarray) -> None:
    """Put a range of a job's activations in ``values``."""
    space, token, expert, units = args.space, args.jobs.tokens[job], args.jobs.experts[job], stop - first
    copy(at(row(args.gates, job), args.first_column + first), values, units)
    if args.lopa:
        thresholds = space.zeros if space.exempt[token] else args.input_threshold
        add_tiled(normed, thresholds, args.probe.d_model, args.first_unit + first, values, units)
    if args.biased:
        add(at(row(args.gate_bias, expert), first), values, units)
    activate(args.activation, values, at(row(args.threshold, expert), first), units)
    if args.sparsified and not space.exempt[token]:
        sparsify(values, at(row(args.activation_threshold, expert), first), units)
    record(args.trace, token, args.first_unit + expert * args.up[0].rows + first, values, units)


@helper
def _choose_units(args: Units, thread: int, job: int, first: int, stop: int) -> None:
    """Find a job's activations, their depths in `up`, and its rounded input. A unit at depth 0 becomes dead."""
    space, scratch, buffers, units = args.space, args.space.scratch[thread], args.buffers, stop - first
    token, planes, values = args.jobs.tokens[job], args.up[args.jobs.experts[job]], at(row(buffers.factors, job), first)
    normed, tally = block_input(args.probe, space, thread, token), at(scratch.tally, token * TALLY_SIZE)
    activate_units(args, job, normed, first, stop, values)
    if args.gated:
        scale = threshold_scale(args.probe, space, token, normed, row(buffers.work, 2 * thread))
        depths, thresholds = pointer_to(row(buffers.entries, job), np.int32), at(planes.thresholds.data, first)
        choose_depths(values, thresholds, planes.thresholds.stride, scale, units, at(depths, first))
        start = args.first_unit + args.jobs.experts[job] * planes.rows
        record_depths(args.depth_trace, token, start, depths, first, stop)
        live, read = count_depths(depths, first, stop)
        tally[PLANES] += read * planes.columns
        scratch.traffic[BYTES] += (DEPTHS * units if space.counts[DENSE] else read) * planes.size
        scratch.traffic[UP_ROWS] += live
        x = own_sums(buffers, thread, job)
        round_rotated(rotated_input(args, thread, job, normed), planes.rotation.size, x, at(x, -2))
    else:
        live = count_live(values, units)
    tally[ROUTED] += units * args.jobs.routed
    tally[DEAD] += units - live
    tally[SKIPPED] -= (units - live) * args.probe.d_model  # `down` counts these rows too, among its own zeros


@helper
def rotated_input(args: Units, thread: int, job: int, normed: np.ndarray) -> np.ndarray:
    """A job's input of `up`, in the thread's scratch."""
    token, expert, rotated = args.jobs.tokens[job], args.jobs.experts[job], row(args.buffers.work, 2 * thread + 1)
    planes, size = args.up[expert], args.up[expert].rotation.size
    rotate_input(planes.rotation, normed, planes.column_scales, row(args.buffers.work, 2 * thread), rotated)
    record(args.input_trace, token, 0, normed, planes.columns)
    record(
        args.rotated_trace, token, (args.first_unit // planes.rows * args.jobs.routed + expert) * size, rotated, size
    )
    return rotated


@helper
def _scale_dots(args: Units, thread: int, job: int, first: int, stop: int) -> None:
    """Turn the dot products of whole numbers into up projections, and zero the activations at depth 0."""
    activations, dots = at(row(args.buffers.factors, job), first), at(row(args.products, job), first)
    depths = at(pointer_to(row(args.buffers.entries, job), np.int32), first)
    row_scales, scale = at(args.up[args.jobs.experts[job]].row_scales, first), own_sums(args.buffers, thread, job)[-2]
    for index in range(stop - first):
        depth, activation = depths[index], activations[index]
        unit = _SHALLOW_UNIT if depth == 1 else _MIDDLE_UNIT if depth == 2 else _DEEP_UNIT
        dots[index] *= row_scales[index] * (scale * unit)
        activations[index] = activation if depth else np.float32(0)


@helper
def multiply_units(args: Units, job: int, first: int, stop: int, activations: np.ndarray) -> None:
    """Turn a range of a job's up projections into the inputs of `down`."""
    units, weight, products = stop - first, args.jobs.weights[job], at(row(args.products, job), first)
    if not args.gated:
        copy(activations, products, units)
        return
    if args.biased:
        add(at(row(args.up_bias, args.jobs.experts[job]), first), products, units)
    if args.up_activation != IDENTITY:
        activate(args.up_activation, products, args.space.zeros, units)
    for unit in range(units):
        product = activations[unit] * weight * products[unit]
        products[unit] = product if activations[unit] != 0 else np.float32(0)
