"""The product of a thinned input and a matrix whose rows are inputs: the sites A, O and X.

Threads split the inputs and not the outputs, so that every read is a whole row: short ones stream slowly. Each thread
thins its inputs, lists the live ones and sums their rows. `add_partials` then gives the product.
"""

from typing import NamedTuple

import numpy as np

from castref_engine.checkpoint.formats import ROW_BLOCK
from castref_engine.cpu.kernels.live import (
    copy,
    count_live,
    held_rows,
    is_thinned,
    keep_live,
    tally_of,
    thin,
    tokens_together,
)
from castref_engine.cpu.kernels.matrix import Weights, combine
from castref_engine.cpu.kernels.partials import clear_partials
from castref_engine.cpu.kernels.project import Input, normalised
from castref_engine.cpu.kernels.workspace import BYTES, DENSE, SPARED, TOKENS, Scratch, Workspace
from castref_engine.cpu.runtime.pointers import at
from castref_engine.cpu.runtime.records import Packed, Rows, helper, row, share


class ThinnedProduct(NamedTuple):
    space: Workspace
    x: Input
    threshold: np.ndarray  # (inputs,)
    weights: Weights  # (inputs, outputs)
    row_bytes: int
    spares: int  # what a zero adds to its token's tally: the weights of its row that no other rank counts


def sum_live_inputs(arguments: Packed, thread: int, threads: int) -> None:
    step = arguments[0]
    scratch, tokens = step.space.scratch[thread], step.space.counts[TOKENS]
    clear_partials(scratch, tokens, step.weights.columns)
    first, stop = share(step.weights.rows, thread, threads, ROW_BLOCK)
    if first < stop:
        x = normalised(step.x, 0, tokens, step.weights.rows, scratch.normed)
        add_inputs(step, scratch, x, tokens, first, stop)


@helper
def add_inputs(step: ThinnedProduct, scratch: Scratch, x: Rows, tokens: int, first: int, stop: int) -> None:
    """Add a run of inputs to the partial sums of a batch. ``x`` has a row for every token of the whole run."""
    space, skip = step.space, not step.space.counts[DENSE]
    block, factors = held_rows(scratch.gated, tokens)
    for start in range(first, stop, block):
        inputs, live = min(block, stop - start), 0
        for token in range(tokens):
            values = row(factors, token)
            copy(at(row(x, scratch.tokens[token]), start), values, inputs)
            if is_thinned(space, scratch, token):
                thin(values, at(step.threshold, start), inputs)
            nonzero = count_live(values, inputs)
            tally_of(scratch, token)[SPARED] += (inputs - nonzero) * step.spares
            live += nonzero
        together = tokens_together(skip, live, inputs, tokens)
        for token in range(0, tokens, together):
            own, rows, count = Rows(row(factors, token), factors.stride), at(space.every_row, start), inputs
            if skip:
                count, rows = keep_live(own, together, rows, count, scratch), scratch.live_rows
            scratch.traffic[BYTES] += count * step.row_bytes
            sums = Rows(row(scratch.partial, token), scratch.partial.stride)
            combine(step.weights, rows, count, own, together, sums, scratch.panel)
