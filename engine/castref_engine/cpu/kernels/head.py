"""The kernels that list a low-bit head's top-k rows, and rescore them exactly."""

from typing import NamedTuple

import numpy as np

from castref_engine.cpu.kernels.linear import Input, prepare_input
from castref_engine.cpu.kernels.matrix import Weights, dot
from castref_engine.cpu.kernels.tiles import TILE_ROWS
from castref_engine.cpu.kernels.workspace import BYTES, HELD_VALUES, OUTPUTS, TOKENS, Workspace, record_listed
from castref_engine.cpu.runtime.pointers import at
from castref_engine.cpu.runtime.records import Packed, Rows, helper, row, share

_GROUPS_A_ROW = 2


class Rescoring(NamedTuple):
    space: Workspace
    x: Input
    head: Weights  # (vocab, D)
    exact_rows: int
    logits: Rows  # (T, vocab), at first the low-bit head's scores
    mean_scores: Rows  # (T, 1): what those leave out
    best_rows: np.ndarray  # (T, vocab) int32, of which each token's list takes the start
    best_counts: np.ndarray  # (T,)
    candidates: Rows  # (threads, vocab)
    trace: Rows  # of the rescored rows


def list_best_rows(arguments: Packed, thread: int, threads: int) -> None:
    args = arguments[0]
    vocab_size, candidates = args.head.rows, row(args.candidates, thread)
    first, stop = share(args.space.counts[OUTPUTS], thread, threads, 1)
    for token in range(first, stop):
        scores, rows = row(args.logits, token), at(args.best_rows, token * vocab_size)
        args.best_counts[token] = best_rows(scores, vocab_size, args.exact_rows, candidates, rows)
        mean_score = row(args.mean_scores, token)[0]
        for i in range(vocab_size):
            scores[i] += mean_score


def rescore(arguments: Packed, thread: int, threads: int) -> None:
    args = arguments[0]
    space, scratch = args.space, args.space.scratch[thread]
    outputs = space.counts[OUTPUTS]
    prepare_input(args.x, space.counts[TOKENS] - outputs, outputs, args.head, scratch.normed, scratch.prepared)
    for token in range(outputs):
        x, logits = Rows(row(scratch.prepared, token), scratch.prepared.stride), row(args.logits, token)
        first, stop = share(args.best_counts[token], thread, threads, TILE_ROWS)
        for start in range(first, stop, HELD_VALUES):
            rows, count = at(args.best_rows, token * args.head.rows + start), min(HELD_VALUES, stop - start)
            dot(args.head, rows, count, x, 1, Rows(scratch.products, HELD_VALUES))
            for i in range(count):
                logits[rows[i]] = scratch.products[i]
            record_listed(args.trace, token, 0, rows, scratch.products, count)
            scratch.traffic[BYTES] += count * args.head.row_bytes


@helper
def best_rows(scores: np.ndarray, size: int, count: int, candidates: np.ndarray, rows: np.ndarray) -> int:
    """List the places of the highest ``count`` scores and of any that tie with the last, in order. NaN is left out.

    Returns the length of the list. ``candidates`` is scratch for ``size`` floats.
    """
    # The maxima of a few times `count` groups are some of the scores, so their own count-th highest is a floor. Few
    # scores that pass it are not among the best.
    groups = min(_GROUPS_A_ROW * count, size)
    for i in range(groups):
        candidates[i] = -np.inf
    for start in range(0, size - groups + 1, groups):
        run = at(scores, start)
        for i in range(groups):
            candidates[i] = run[i] if run[i] > candidates[i] else candidates[i]
    floor, passed = _highest(candidates, groups, count), 0
    for i in range(size):  # without a branch, which would be mispredicted at every score that passes
        rows[passed] = i
        passed += scores[i] >= floor
    for i in range(passed):
        candidates[i] = scores[rows[i]]
    floor, kept = _highest(candidates, passed, count), 0
    for i in range(passed):
        rows[kept] = rows[i]
        kept += candidates[i] >= floor
    return kept


@helper
def _highest(values: np.ndarray, size: int, count: int) -> np.float32:
    """The count-th highest value, or minus infinity if there are fewer. A bisection's counts are vector loops."""
    low, high = -0x7F800000, 0x7F800000
    while low < high:
        middle = (low + high + 1) >> 1
        floor, reaching = _float_at(middle), np.int32(0)
        for i in range(size):
            reaching = np.int32(reaching + (values[i] >= floor))
        low, high = (middle, high) if reaching >= count else (low, middle - 1)
    return _float_at(low)


@helper
def _float_at(place: int) -> np.float32:
    """The float that lies so many floats above zero."""
    magnitude = np.int32(abs(place)).view(np.float32)
    return magnitude if place >= 0 else -magnitude
