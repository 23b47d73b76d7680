"""What the graded kernels share: their jobs, their buffers and the probe.

A *job* is a token of the pass, or in a mixture a token and an expert that it takes.
"""

import math
from typing import NamedTuple

import numpy as np

from castref_engine.checkpoint.graded import DEPTHS, PROBE_EPS
from castref_engine.cpu.graded.matrix import Planes
from castref_engine.cpu.graded.vectors import probe_sums
from castref_engine.cpu.kernels.linear import Input, normalised
from castref_engine.cpu.kernels.workspace import LINE_FLOATS, TOKENS, Workspace
from castref_engine.cpu.runtime.pointers import at
from castref_engine.cpu.runtime.records import Packed, Rows, helper, row

SHARED_BYTES = 2 << 20  # of planes that the jobs of a batch go through in turn, while they are in the cache


class Jobs(NamedTuple):
    """In the order of their experts, and within each in that of their tokens."""

    routed: bool  # if not, the jobs are the pass's tokens
    listed: np.ndarray  # (1,) how many there are
    tokens: np.ndarray
    experts: np.ndarray  # among this process's own
    weights: np.ndarray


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
def end_of_expert(jobs: Jobs, first: int, count: int) -> int:
    """The job after the last one that has the expert of ``first``."""
    stop = first + 1
    while stop < count and jobs.experts[stop] == jobs.experts[first]:
        stop += 1
    return stop


class Buffers(NamedTuple):
    """What the products of a program share."""

    work: Rows  # (threads * 2, widest) floats
    scales: Rows  # (jobs, 1 + outliers): the factors' scale, and then the entries of the outlier rows that are read
    totals: Rows  # (jobs, widest): a product's sums, with their parts transformed

    # Of decode:
    lists: Packed  # a `Lists` for each thread
    factors: Rows  # (jobs, tallest); also the activations
    entries: Rows  # (jobs, tallest) int32: the depths, and then ``4 * factor + depth``
    sums: Rows  # (threads * jobs, a line and twice the widest) int32; also each thread's rounded inputs of `up`
    jobs: int

    # Of a prompt:
    slabs: Rows  # (slabs, jobs * `panels.SLAB_BYTES`) bytes: the rounded inputs
    offsets: np.ndarray  # (jobs,) what each of a job's sums starts from
    panels: Rows  # (threads, a strip of a strip) bytes
    tiles: Rows  # (threads, tokens * a strip) floats


@helper
def own_sums(buffers: Buffers, thread: int, job: int) -> np.ndarray:
    """A line comes before them. Its first two floats are the peaks of the thread's factors."""
    return at(row(buffers.sums, thread * buffers.jobs + job), LINE_FLOATS)


@helper
def rows_at_once(planes: Planes, jobs: int) -> int:
    return planes.rows if jobs == 1 else max(SHARED_BYTES // (DEPTHS * planes.stride) // LINE_FLOATS, 1) * LINE_FLOATS


class Probe(NamedTuple):
    block: Input  # the block's input, with its norm
    d_model: int
    weights: np.ndarray
    extras: np.ndarray  # the rest of `GradedWeights.probe`
    depth_scale: float


@helper
def block_input(probe: Probe, space: Workspace, thread: int, token: int) -> np.ndarray:
    """A token's input of the block, after its norm."""
    return normalised(probe.block, token, 1, probe.d_model, space.scratch[thread].normed).data


@helper
def threshold_scale(probe: Probe, space: Workspace, token: int, normed: np.ndarray, work: np.ndarray) -> np.float32:
    """The factor on a token's thresholds of depth."""
    if space.exempt[token]:
        return np.float32(0)
    probe_sums(normed, probe.weights, row(probe.block.values, token), probe.d_model, work)
    size = math.log(work[1] / probe.d_model + PROBE_EPS)
    logarithm = work[0] + probe.extras[0] * size + probe.extras[1]
    return np.float32(probe.depth_scale * math.exp(-min(max(logarithm, probe.extras[2]), probe.extras[3]) / 2))


@helper
def count_depths(depths: np.ndarray, first: int, stop: int) -> tuple[np.int32, np.int32]:
    """The entries that read any plane, and the planes that they read."""
    live = planes = np.int32(0)
    for entry in range(first, stop):
        live, planes = np.int32(live + (depths[entry] != 0)), np.int32(planes + depths[entry])
    return live, planes


@helper
def record_depths(trace: Rows, token: int, start: int, depths: np.ndarray, first: int, stop: int) -> None:
    for entry in range(first, stop if trace.stride else first):
        row(trace, token)[start + entry] = depths[entry]
