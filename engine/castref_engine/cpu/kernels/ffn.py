"""The gate-first feed-forward step, for standard and LoPA gates.

Each thread owns a slice of the hidden units. It computes their gates, lists the live ones, and reads only those
rows of ``up`` and ``down``, into a partial sum of its own. `add_partials` then adds the sums in thread order.
"""

from typing import NamedTuple

import numpy as np

from castref_engine.config import ACTIVATIONS
from castref_engine.cpu.kernels.elementwise import activate_row
from castref_engine.cpu.kernels.matrix import Weights, combine, dot
from castref_engine.cpu.kernels.project import LINE_FLOATS, Input, prepare_input
from castref_engine.cpu.kernels.workspace import GATE_VALUES, TOKENS, Scratch, Workspace
from castref_engine.cpu.runtime.pointers import at
from castref_engine.cpu.runtime.records import Packed, Rows, helper, row, share
from castref_engine.cpu.simd.target import HOST

IDENTITY = -1
_SILU, _GELU, _GELU_TANH, _RELU, _RS_PLUS = map(ACTIVATIONS.index, ("silu", "gelu", "gelu_tanh", "relu", "rs+"))
_LANES = HOST.lanes
# A product for one token costs about this many times its share of a product for many.
_LONE_TOKEN_COST = 3


class FeedForward(NamedTuple):
    space: Workspace
    x: Input
    lopa: bool
    latent: Input  # V x, from the step before, with LoPA's norm
    gate: Weights  # (H, D), or LoPA's U (H, r)
    up: Weights  # (H, D)
    down: Weights  # (H, D)
    threshold: np.ndarray  # (H,)
    activation: int  # a place in `ACTIVATIONS`
    up_activation: int  # likewise, or `IDENTITY`
    skip: bool
    first_unit: int  # of the whole layer, if this process has only a part of it


class PartialSums(NamedTuple):
    space: Workspace
    out: Rows
    columns: int
    planes: int
    replace: bool  # whether `out` starts again from zero


def feed_forward(arguments: Packed, thread: int, threads: int) -> None:
    step = arguments[0]
    space, scratch = step.space, step.space.scratch[thread]
    tokens = space.counts[TOKENS]
    clear_partials(scratch, tokens)
    first, stop = share(step.up.rows, thread, threads, LINE_FLOATS)
    if first >= stop:
        return
    if step.lopa:
        prepare_input(step.latent, 0, tokens, step.gate, scratch.normed, scratch.prepared_latent)
    x = prepare_input(step.x, 0, tokens, step.up, scratch.normed, scratch.prepared)
    add_units(step, scratch, x, tokens, first, stop, False, space.zeros)


@helper
def clear_partials(scratch: Scratch, tokens: int) -> None:
    for index in range(tokens * scratch.partial.stride):
        scratch.partial.data[index] = 0


@helper
def add_units(
    step: FeedForward,
    scratch: Scratch,
    x: Rows,
    tokens: int,
    first: int,
    stop: int,
    weighted: bool,
    weights: np.ndarray,
) -> None:
    """Add a run of units to the partial sums of prepared tokens, each token's perhaps times a weight."""
    space, gate_input = step.space, scratch.prepared_latent if step.lopa else scratch.prepared
    block = GATE_VALUES // tokens // LINE_FLOATS * LINE_FLOATS
    gated = Rows(scratch.gated, block + LINE_FLOATS)
    for start in range(first, stop, block):
        units, live = min(block, stop - start), 0
        dot(step.gate, at(space.every_row, start), units, gate_input, tokens, gated)
        for token in range(tokens):
            values, nonzero = row(gated, token), 0
            if step.lopa:
                _add_tiled(row(x, token), step.up.columns, step.first_unit + start, values, units)
            _activate(step.activation, values, at(step.threshold, start), units)
            for unit in range(units):
                nonzero += values[unit] != 0
            if weighted:
                for unit in range(units):
                    values[unit] *= weights[token]
            scratch.dead[token] += units - nonzero
            live += nonzero
        # Tokens that share few live units go one by one. Either way gives the same bits.
        together = 1 if step.skip and live * _LONE_TOKEN_COST < units * tokens else tokens
        for token in range(0, tokens, together):
            _up_and_down(step, scratch, token, together, Rows(row(gated, token), gated.stride), start, units)


@helper
def _up_and_down(
    step: FeedForward, scratch: Scratch, first: int, tokens: int, gated: Rows, start: int, count: int
) -> None:
    """Add units from ``start`` to the partial sums of tokens from ``first``, given their gates' outputs."""
    rows, lifted = at(step.space.every_row, start), Rows(scratch.lifted, gated.stride)
    if step.skip:
        count, rows = _keep_live(gated, tokens, rows, count, scratch), scratch.live_rows
    scratch.rows_read[0] += count
    dot(step.up, rows, count, Rows(row(scratch.prepared, first), scratch.prepared.stride), tokens, lifted)
    for token in range(tokens):
        gates, values = row(gated, token), row(lifted, token)
        _activate(step.up_activation, values, step.space.zeros, count)
        for i in range(count):
            values[i] = gates[i] * values[i] if gates[i] != 0 else np.float32(0)
    if step.skip and step.up_activation != IDENTITY:
        count = _keep_live(lifted, tokens, rows, count, scratch)
    scratch.rows_read[1] += count
    sums = Rows(row(scratch.partial, first), scratch.partial.stride)
    combine(step.down, rows, count, lifted, tokens, sums, scratch.panel)


@helper
def _keep_live(values: Rows, tokens: int, rows: np.ndarray, count: int, scratch: Scratch) -> int:
    """List the rows that are not zero for some token, and move their values to the front."""
    alive, kept = scratch.alive, 0
    for i in range(count):
        alive[i] = 0
    for token in range(tokens):
        own = row(values, token)
        for i in range(count):
            alive[i] |= own[i] != 0
    for i in range(count):  # without a branch, which would be mispredicted at every live unit
        is_live = alive[i]
        alive[kept] = i
        kept += is_live
    for i in range(kept):
        scratch.live_rows[i] = rows[alive[i]]
    if kept < count:
        for token in range(tokens):
            own = row(values, token)
            for i in range(kept):
                own[i] = own[alive[i]]
    return kept


@helper
def _add_tiled(x: np.ndarray, d_model: int, start: int, values: np.ndarray, count: int) -> None:
    """LoPA's G x: unit i gets ``x[i mod D]``."""
    done = 0
    while done < count:
        column = (start + done) % d_model
        run, source, target = min(d_model - column, count - done), at(x, column), at(values, done)
        for i in range(run):
            target[i] += source[i]
        done += run


@helper
def _activate(kind: int, values: np.ndarray, thresholds: np.ndarray, count: int) -> None:
    if kind == _RS_PLUS:
        activate_row("rs+", values, thresholds, count)
    elif kind == _SILU:
        activate_row("silu", values, thresholds, count)
    elif kind == _RELU:
        activate_row("relu", values, thresholds, count)
    elif kind == _GELU:
        activate_row("gelu", values, thresholds, count)
    elif kind == _GELU_TANH:
        activate_row("gelu_tanh", values, thresholds, count)


def add_partials(arguments: Packed, thread: int, threads: int) -> None:
    """Add every thread's partial sum to ``out``, and so go from plane order back to the columns' own."""
    step = arguments[0]
    scratch, size = step.space.scratch, step.planes * _LANES
    start, stop = share(step.columns, thread, threads, max(size, LINE_FLOATS))
    for token in range(step.space.counts[TOKENS]):
        total, out = row(scratch[0].partial, token), row(step.out, token)
        for other in range(1, threads):
            partial = row(scratch[other].partial, token)
            for index in range(start, (stop + size - 1) // size * size):
                total[index] += partial[index]
        if step.replace:
            for column in range(start, stop):
                out[column] = 0
        for base in range(start, stop, size):
            for plane in range(step.planes):
                for lane in range(_LANES):
                    column = base + lane * step.planes + plane
                    if column < stop:
                        out[column] += total[base + plane * _LANES + lane]
