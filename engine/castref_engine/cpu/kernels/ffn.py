"""The gate-first feed-forward kernel, for standard and LoPA gates, with the sites G and P.

Each thread owns a slice of the hidden units. It finds their gates, lists the live ones, and reads only those rows of
``up`` and ``down``, into a partial sum of its own.
"""

from typing import NamedTuple

import numpy as np

from castref_engine.checkpoint.formats import ROW_BLOCK
from castref_engine.config import ACTIVATIONS
from castref_engine.cpu.kernels.elementwise import activate_row
from castref_engine.cpu.kernels.linear import Input, clear_partials, prepare_input
from castref_engine.cpu.kernels.matrix import Weights, dot, input_major_gemv
from castref_engine.cpu.kernels.workspace import (
    BYTES,
    DEAD,
    DENSE,
    DOWN_ROWS,
    SKIPPED,
    TOKENS,
    UP_ROWS,
    Scratch,
    Workspace,
    copy,
    count_live,
    held_rows,
    is_sparsified,
    keep_live,
    record,
    record_listed,
    sparsify,
    tally_of,
    tokens_together,
)
from castref_engine.cpu.runtime.pointers import at
from castref_engine.cpu.runtime.records import Packed, Rows, helper, row, share

IDENTITY = -1
_SILU, _GELU, _GELU_TANH, _RELU = map(ACTIVATIONS.index, ("silu", "gelu", "gelu_tanh", "relu"))
_RS_PLUS, _RG_PLUS, _RAISED_GELU = map(ACTIVATIONS.index, ("rs+", "rg+", "raised_gelu"))


class Gate(NamedTuple):
    """Where a layer's gates come from."""

    given: bool  # whether earlier kernels left them in `x`, as they do for an input-major gate
    x: Input  # those gates; or the layer's input; or LoPA's V x, with its norm
    first_column: int  # of this process's units, among the given gates
    weights: Weights  # (H, D), or LoPA's U (H, r)
    prepared_apart: bool  # whether it cannot use the input that was prepared for up
    lopa: bool
    row_bytes: int  # that a unit adds to the traffic; 0 if every token reads the whole gate


class FeedForward(NamedTuple):
    """A layer, or one expert."""

    space: Workspace
    x: Input
    gate: Gate
    gated: bool  # if not, there is no `up`, and its fields are not read
    up: Weights  # (H, D)
    down: Weights  # (H, D)
    threshold: np.ndarray  # (H,)
    activation: int  # a place in `ACTIVATIONS`
    up_activation: int  # likewise, or `IDENTITY`
    biased: bool
    gate_bias: np.ndarray  # (H,)
    up_bias: np.ndarray  # (H,)
    sparsified: bool
    input_threshold: np.ndarray  # (D,)
    activation_threshold: np.ndarray  # (H,)
    product_threshold: np.ndarray  # (H,)
    can_skip: bool
    first_unit: int  # of the whole layer, if this process has only a part of it
    activation_trace: Rows
    product_trace: Rows


def feed_forward(arguments: Packed, thread: int, threads: int) -> None:
    args = arguments[0]
    scratch, tokens = args.space.scratch[thread], args.space.counts[TOKENS]
    clear_partials(scratch, tokens, args.down.columns)
    first, stop = share(args.down.rows, thread, threads, ROW_BLOCK)
    if first < stop:
        add_units(args, scratch, prepare_inputs(args, scratch, tokens), tokens, first, stop)


@helper
def prepare_inputs(args: FeedForward, scratch: Scratch, tokens: int) -> Rows:
    """Make the tokens ready for the gate and for up, and return the layer's input."""
    if args.gate.prepared_apart:
        prepare_input(args.gate.x, 0, tokens, args.gate.weights, scratch.normed, scratch.prepared_gate)
    if not args.gated:
        return args.x.values  # which only a LoPA gate would read
    return prepare_input(args.x, 0, tokens, args.up, scratch.normed, scratch.prepared)


@helper
def add_units(args: FeedForward, scratch: Scratch, x: Rows, tokens: int, first: int, stop: int) -> None:
    """Add a run of units to the partial sums of a batch of prepared tokens, each token's times its weight."""
    space, gate, skip = args.space, args.gate, args.can_skip and not args.space.counts[DENSE]
    block, gated = held_rows(scratch.gated, tokens)
    for start in range(first, stop, block):
        units, live = min(block, stop - start), 0
        if not gate.given:
            prepared = scratch.prepared_gate if gate.prepared_apart else scratch.prepared
            dot(gate.weights, at(space.every_row, start), units, prepared, tokens, gated)
            scratch.traffic[BYTES] += units * gate.row_bytes
        for token in range(tokens):
            live += _finish_gates(args, scratch, x, token, row(gated, token), start, units)
        together = tokens_together(skip, live, units, tokens)
        for token in range(0, tokens, together):
            _up_and_down(args, scratch, token, together, Rows(row(gated, token), gated.stride), start, units, skip)


@helper
def _finish_gates(
    args: FeedForward, scratch: Scratch, x: Rows, token: int, values: np.ndarray, start: int, units: int
) -> int:
    """Turn one token's products with the gate into the factors of its units. Returns how many are live."""
    gate, sparsified = args.gate, args.sparsified and is_sparsified(args.space, scratch, token)
    if gate.given:
        column = scratch.gate_starts[token] + gate.first_column + start
        copy(at(row(gate.x.values, scratch.tokens[token]), column), values, units)
    if gate.lopa:
        thresholds = args.input_threshold if sparsified else args.space.zeros
        add_tiled(row(x, token), thresholds, args.up.columns, args.first_unit + start, values, units)
    if args.biased:
        add(at(args.gate_bias, start), values, units)
    activate(args.activation, values, at(args.threshold, start), units)
    if sparsified:
        sparsify(values, at(args.activation_threshold, start), units)
    record(args.activation_trace, scratch.tokens[token], args.first_unit + start, values, units)
    live, weight = count_live(values, units), scratch.weights[token]
    tally_of(scratch, token)[DEAD] += units - live
    if weight != 1:
        for unit in range(units):
            values[unit] *= weight
    return live


@helper
def _up_and_down(
    args: FeedForward, scratch: Scratch, first: int, tokens: int, gated: Rows, start: int, count: int, skip: bool
) -> None:
    """Add units from ``start`` to the partial sums of tokens from ``first``, given their gates' outputs."""
    rows, products = at(args.space.every_row, start), Rows(scratch.products, gated.stride)
    if skip:
        count, rows = keep_live(gated, tokens, rows, count, scratch), scratch.live_rows
    if args.gated:
        count = _up_projection(args, scratch, first, tokens, gated, rows, count, skip)
    scratch.traffic[DOWN_ROWS] += count
    scratch.traffic[BYTES] += count * args.down.row_bytes
    factors = products if args.gated else gated
    for token in range(tokens):
        own = row(factors, token)
        record_listed(args.product_trace, scratch.tokens[first + token], args.first_unit, rows, own, count)
    sums = Rows(row(scratch.partial, first), scratch.partial.stride)
    input_major_gemv(args.down, rows, count, factors, tokens, sums, scratch.panel)


@helper
def _up_projection(
    args: FeedForward, scratch: Scratch, first: int, tokens: int, gated: Rows, rows: np.ndarray, count: int, skip: bool
) -> int:
    """Leave the listed units' products in ``scratch.products``. Returns the length of the list, which may shrink."""
    products = Rows(scratch.products, gated.stride)
    scratch.traffic[UP_ROWS] += count
    scratch.traffic[BYTES] += count * args.up.row_bytes
    dot(args.up, rows, count, Rows(row(scratch.prepared, first), scratch.prepared.stride), tokens, products)
    if args.biased:
        _gather(args.up_bias, rows, count, scratch.live_biases)
    if args.sparsified:
        _gather(args.product_threshold, rows, count, scratch.live_thresholds)
    has_more_zeros = args.sparsified or args.up_activation != IDENTITY
    for token in range(tokens):
        gates, values = row(gated, token), row(products, token)
        if args.biased:
            add(scratch.live_biases, values, count)
        activate(args.up_activation, values, args.space.zeros, count)
        for i in range(count):
            values[i] = gates[i] * values[i] if gates[i] != 0 else np.float32(0)
        if args.sparsified and is_sparsified(args.space, scratch, first + token):
            sparsify(values, scratch.live_thresholds, count)
        if has_more_zeros:
            zeros = count_live(gates, count) - count_live(values, count)
            tally_of(scratch, first + token)[SKIPPED] += zeros * args.down.columns
    return keep_live(products, tokens, rows, count, scratch) if skip and has_more_zeros else count


@helper
def add(source: np.ndarray, target: np.ndarray, count: int) -> None:
    for i in range(count):
        target[i] += source[i]


@helper
def _gather(source: np.ndarray, rows: np.ndarray, count: int, target: np.ndarray) -> None:
    for i in range(count):
        target[i] = source[rows[i]]


@helper
def add_tiled(x: np.ndarray, thresholds: np.ndarray, d_model: int, start: int, values: np.ndarray, count: int) -> None:
    """LoPA's G x: unit i gets ``x[i mod D]``, sparsified."""
    done = 0
    while done < count:
        column = (start + done) % d_model
        run, target = min(d_model - column, count - done), at(values, done)
        source, limits = at(x, column), at(thresholds, column)
        for i in range(run):
            target[i] += np.float32(0) if abs(source[i]) <= limits[i] else source[i]
        done += run


@helper
def activate(kind: int, values: np.ndarray, thresholds: np.ndarray, count: int) -> None:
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
    elif kind == _RG_PLUS:
        activate_row("rg+", values, thresholds, count)
    elif kind == _RAISED_GELU:
        activate_row("raised_gelu", values, thresholds, count)
