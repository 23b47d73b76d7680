"""Sorts a chunk's tokens by the experts that they take, for stacked products."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

_MOST_PADDING = 2  # a group's rows, as a multiple of those that hold a token


class Gathered(NamedTuple):
    """Neighbouring experts, each with a run of rows as long as the busiest one needs."""

    first: int  # of the experts
    tokens: np.ndarray  # (experts, run) int32: each row's token, or -1
    rows: np.ndarray  # (T, active) int32: the row of each token's choice, or -1 if that expert is not in the group


def gather(chosen: np.ndarray, most: int) -> Iterator[Gathered]:
    """Groups of up to ``most`` experts, for (T, active) choices with -1 for none. An idle expert is in no group."""
    loads, first = np.bincount(chosen[chosen >= 0]).tolist(), 0
    while first < len(loads):
        stop = first + 1
        if loads[first]:
            while stop < min(first + most, len(loads)) and _even(loads[first : stop + 1]):
                stop += 1
            yield _group(chosen, first, loads[first:stop])
        first = stop


def _even(loads: list[int]) -> bool:
    return loads[-1] > 0 and max(loads) * len(loads) <= _MOST_PADDING * sum(loads)


def _group(chosen: np.ndarray, first: int, loads: list[int]) -> Gathered:
    tokens, rows = np.full((len(loads), max(loads)), -1, np.int32), np.full(chosen.shape, -1, np.int32)
    for index, load in enumerate(loads):
        takers, places = np.nonzero(chosen == first + index)
        tokens[index, :load] = takers
        rows[takers, places] = index * tokens.shape[1] + np.arange(load)
    return Gathered(first, tokens, rows)
