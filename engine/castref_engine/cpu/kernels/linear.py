"""`linear`, the product of an input and a matrix, and the kernels that it chooses among.

For an output-major matrix, threads split the outputs. For an input-major one they split the inputs, so that every read
is a whole row: short ones stream slowly. Each thread then sparsifies its inputs, lists the live ones and adds up their
rows. A second kernel adds those partial sums, in the order of the threads.
"""

from typing import NamedTuple

import numpy as np

from castref_engine.checkpoint.formats import ROW_BLOCK, Matrix
from castref_engine.cpu.kernels.elementwise import centre_row, normalise_row
from castref_engine.cpu.kernels.matrix import Weights, dot, format_kernels, input_major_gemv, prepare
from castref_engine.cpu.kernels.tiles import PANEL_COLUMNS
from castref_engine.cpu.kernels.workspace import (
    BYTES,
    DENSE,
    LINE_FLOATS,
    NO_TRACE,
    SKIPPED,
    TOKENS,
    Scratch,
    Workspace,
    copy,
    count_live,
    held_rows,
    is_sparsified,
    keep_live,
    record,
    sparsify,
    tally_of,
    tokens_together,
)
from castref_engine.cpu.runtime.pointers import at, call
from castref_engine.cpu.runtime.records import Packed, Rows, helper, padded, row, share
from castref_engine.cpu.runtime.team import Launch


class Input(NamedTuple):
    """What a product reads: (T, inputs) values, and any norm that they pass through first."""

    values: Rows
    normalise: bool
    gain: np.ndarray
    eps: float
    centre: bool
    bias: np.ndarray
    trace: Rows = NO_TRACE  # gets the values as the product takes them, after any threshold

    @classmethod
    def of(
        cls, values: Rows, gain: np.ndarray | None = None, eps: float = 0.0, bias: np.ndarray | None = None
    ) -> "Input":
        """With a gain, the values pass through an RMSNorm, and with a bias too, through a LayerNorm."""
        return cls(values, gain is not None, padded(gain), float(eps), bias is not None, padded(bias))

    def traced(self, trace: Rows) -> "Input":
        return self._replace(trace=trace)


def linear(
    stage: str,
    space: Workspace,
    x: Input,
    matrix: Matrix,
    out: Rows,
    *,
    threshold: np.ndarray | None = None,
    bias: np.ndarray | None = None,
    add: bool = False,
    counter: int = TOKENS,
    tallied: int | None = None,
) -> list[Launch]:
    """The launches that put ``x`` times the matrix, plus the bias, in ``out``, or add it there.

    An input-major matrix skips the rows of inputs at or below their ``threshold``. Each adds ``tallied`` weights to its
    token's tally: the whole row, unless another rank counts some. An output-major one may take only the last tokens,
    as many as `Workspace.counts` has at ``counter``.
    """
    if matrix.input_major and counter == TOKENS:
        product = InputMajorProduct.of(space, x, matrix, threshold, matrix.columns if tallied is None else tallied)
        return [Launch(stage, sum_live_inputs, product), total(stage, space, matrix, out, bias=bias, add=add)]
    if matrix.input_major or threshold is not None:
        raise ValueError("only an input-major matrix takes thresholds, and only an output-major one the last tokens")
    arguments = OutputMajorProduct(space, x, Weights.of(matrix), bias is not None, padded(bias), out, add, counter)
    return [Launch(stage, project, arguments)]


def total(
    stage: str,
    space: Workspace,
    matrix: Matrix,
    out: Rows,
    *,
    bias: np.ndarray | None = None,
    add: bool = False,
    columns: int = 0,
) -> Launch:
    """The launch that finishes the threads' partial sums of a matrix's rows. For ``columns``, see `total_scales`."""
    columns, bias = columns or matrix.columns, space.zeros if bias is None else padded(bias)
    kernel, scales = format_kernels(matrix.format.name).total, total_scales(matrix, columns)
    return Launch(stage, add_partials, PartialSums(space, out, columns, kernel, scales, bias, add))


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
        record(x.trace, token, 0, row(values, token), weights.columns)
        prepare(weights, row(values, token), row(prepared, token))
    return values


class OutputMajorProduct(NamedTuple):
    space: Workspace
    x: Input
    weights: Weights
    biased: bool
    bias: np.ndarray
    out: Rows
    add: bool  # whether the product is added to `out`, or replaces it
    counter: int  # the place in `Workspace.counts` that says how many of the last tokens to take


def project(arguments: Packed, thread: int, threads: int) -> None:
    args = arguments[0]
    space, scratch = args.space, args.space.scratch[thread]
    tokens = space.counts[args.counter]
    start, stop = share(args.weights.rows, thread, threads, LINE_FLOATS)
    if tokens == 0 or start >= stop:
        return
    prepare_input(args.x, space.counts[TOKENS] - tokens, tokens, args.weights, scratch.normed, scratch.prepared)
    results = scratch.partial if args.add else args.out
    out = Rows(at(results.data, start), results.stride)
    dot(args.weights, at(space.every_row, start), stop - start, scratch.prepared, tokens, out)
    for token in range(tokens):
        result, residual = row(results, token), row(args.out, token)
        if args.biased:
            for column in range(start, stop):
                result[column] += args.bias[column]
        if args.add:
            for column in range(start, stop):
                residual[column] += result[column]


class InputMajorProduct(NamedTuple):
    space: Workspace
    x: Input
    threshold: np.ndarray  # (inputs,)
    weights: Weights  # (inputs, outputs)
    tallied: int  # as in `linear`

    @classmethod
    def of(
        cls, space: Workspace, x: Input, matrix: Matrix, threshold: np.ndarray | None, tallied: int
    ) -> "InputMajorProduct":
        return cls(space, x, space.zeros if threshold is None else padded(threshold), Weights.of(matrix), tallied)


def sum_live_inputs(arguments: Packed, thread: int, threads: int) -> None:
    args = arguments[0]
    scratch, tokens = args.space.scratch[thread], args.space.counts[TOKENS]
    clear_partials(scratch, tokens, args.weights.columns)
    first, stop = share(args.weights.rows, thread, threads, ROW_BLOCK)
    if first < stop:
        x = normalised(args.x, 0, tokens, args.weights.rows, scratch.normed)
        add_inputs(args, scratch, x, tokens, first, stop)


@helper
def add_inputs(args: InputMajorProduct, scratch: Scratch, x: Rows, tokens: int, first: int, stop: int) -> None:
    """Add a run of inputs to the partial sums of a batch. ``x`` has a row for every token of the whole pass."""
    space, skip = args.space, not args.space.counts[DENSE]
    block, factors = held_rows(scratch.gated, tokens)
    for start in range(first, stop, block):
        inputs, live = min(block, stop - start), 0
        for token in range(tokens):
            values = row(factors, token)
            copy(at(row(x, scratch.tokens[token]), start), values, inputs)
            if is_sparsified(space, scratch, token):
                sparsify(values, at(args.threshold, start), inputs)
            record(args.x.trace, scratch.tokens[token], start, values, inputs)
            nonzero = count_live(values, inputs)
            tally_of(scratch, token)[SKIPPED] += (inputs - nonzero) * args.tallied
            live += nonzero
        together = tokens_together(skip, live, inputs, tokens)
        for token in range(0, tokens, together):
            own, rows, count = Rows(row(factors, token), factors.stride), at(space.every_row, start), inputs
            if skip:
                count, rows = keep_live(own, together, rows, count, scratch), scratch.live_rows
            scratch.traffic[BYTES] += count * args.weights.row_bytes
            sums = Rows(row(scratch.partial, token), scratch.partial.stride)
            input_major_gemv(args.weights, rows, count, own, together, sums, scratch.panel)


class PartialSums(NamedTuple):
    space: Workspace
    out: Rows
    columns: int
    total: int  # `FormatKernels.total` for the rows that were summed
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
    args = arguments[0]
    space, stride = args.space, args.space.scratch[thread].partial.stride
    start, stop = share(args.columns, thread, threads, PANEL_COLUMNS)
    for token in range(space.counts[TOKENS]):
        out = at(row(args.out, token), start)
        partials = (space.partials, threads, 4 * (token * stride + start), stop - start)
        vectors = (out if args.add else space.zeros, at(args.scales, start), at(args.bias, start), out)
        call(args.total, partials + vectors)
