"""What every step that skips has in common: it makes zeros, lists the rows that are left, and counts both."""

import numpy as np

from castref_engine.checkpoint.formats import ROW_BLOCK
from castref_engine.cpu.kernels.project import LINE_FLOATS
from castref_engine.cpu.kernels.workspace import HELD_VALUES, TALLY_SIZE, Scratch, Workspace
from castref_engine.cpu.runtime.pointers import at
from castref_engine.cpu.runtime.records import Rows, helper, row

# A product for one token costs about this many times its share of a product for many.
_LONE_TOKEN_COST = 3


@helper
def held_rows(values: np.ndarray, tokens: int) -> tuple[int, Rows]:
    """How many rows of a matrix a thread takes at once for so many tokens, and ``values`` laid out for that.

    Runs of rows start on a multiple of `ROW_BLOCK`, so that a token's bits do not depend on where a batch cuts them.
    """
    count = max(HELD_VALUES // tokens // ROW_BLOCK, 1) * ROW_BLOCK
    return count, Rows(values, count + LINE_FLOATS)


@helper
def tokens_together(skip: bool, live: int, rows: int, tokens: int) -> int:
    """Tokens that share few live rows go one by one. Either way gives the same bits."""
    return 1 if skip and live * _LONE_TOKEN_COST < rows * tokens else tokens


@helper
def tally_of(scratch: Scratch, token: int) -> np.ndarray:
    return at(scratch.tally, scratch.tokens[token] * TALLY_SIZE)


@helper
def is_thinned(space: Workspace, scratch: Scratch, token: int) -> bool:
    """Whether a token of the batch meets the thresholds of a thinned model."""
    return not space.unthinned[scratch.tokens[token]]


@helper
def copy(source: np.ndarray, target: np.ndarray, count: int) -> None:
    for i in range(count):
        target[i] = source[i]


@helper
def thin(values: np.ndarray, thresholds: np.ndarray, count: int) -> None:
    """Zero the values whose magnitude is at or below their threshold. NaN stays."""
    for i in range(count):
        values[i] = np.float32(0) if abs(values[i]) <= thresholds[i] else values[i]


@helper
def count_live(values: np.ndarray, count: int) -> int:
    live = 0
    for i in range(count):
        live += values[i] != 0
    return live


@helper
def keep_live(values: Rows, tokens: int, rows: np.ndarray, count: int, scratch: Scratch) -> int:
    """List the rows that are not zero for some token in ``scratch.live_rows``, and move their values to the front."""
    alive, kept = scratch.alive, 0
    for i in range(count):
        alive[i] = 0
    for token in range(tokens):
        own = row(values, token)
        for i in range(count):
            alive[i] |= own[i] != 0
    for i in range(count):  # without a branch, which would be mispredicted at every live row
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
