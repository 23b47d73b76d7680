"""The second pass of a head in two: the exact scores of each token's listed rows."""

from typing import NamedTuple

import numpy as np

from castref_engine.cpu.kernels.live import copy
from castref_engine.cpu.kernels.matrix import Weights, dot
from castref_engine.cpu.kernels.project import Input, prepare_input
from castref_engine.cpu.kernels.tiles import TILE_ROWS
from castref_engine.cpu.kernels.workspace import BYTES, HELD_VALUES, OUTPUTS, TOKENS, Workspace
from castref_engine.cpu.runtime.pointers import at
from castref_engine.cpu.runtime.records import Packed, Rows, row, share


class Rescoring(NamedTuple):
    space: Workspace
    x: Input
    head: Weights  # (vocab, D)
    row_bytes: int
    best_rows: np.ndarray  # every token's list, one after another
    list_starts: np.ndarray  # (T + 1,)
    scores: np.ndarray  # one for each of `best_rows`


def rescore(arguments: Packed, thread: int, threads: int) -> None:
    step = arguments[0]
    space, scratch = step.space, step.space.scratch[thread]
    outputs = space.counts[OUTPUTS]
    prepare_input(step.x, space.counts[TOKENS] - outputs, outputs, step.head, scratch.normed, scratch.prepared)
    for token in range(outputs):
        x, listed = Rows(row(scratch.prepared, token), scratch.prepared.stride), step.list_starts[token]
        first, stop = share(step.list_starts[token + 1] - listed, thread, threads, TILE_ROWS)
        for start in range(listed + first, listed + stop, HELD_VALUES):
            count = min(HELD_VALUES, listed + stop - start)
            # `dot` may write past its count, which in `scores` would reach the next token's.
            dot(step.head, at(step.best_rows, start), count, x, 1, Rows(scratch.lifted, HELD_VALUES))
            copy(scratch.lifted, at(step.scores, start), count)
            scratch.traffic[BYTES] += count * step.row_bytes
