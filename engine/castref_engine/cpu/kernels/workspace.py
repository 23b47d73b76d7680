"""The memory that a program's steps share, and each thread's own scratch."""

from typing import NamedTuple

import numpy as np

from castref_engine.cpu.kernels.matrix import PANEL_ROWS
from castref_engine.cpu.kernels.tiles import PANEL_COLUMNS
from castref_engine.cpu.runtime.records import Packed, Rows
from castref_engine.memory import aligned_zeros

TOKENS, OUTPUTS = range(2)  # places in `Workspace.counts`
GATE_VALUES = 1 << 14  # tokens times hidden units that a thread holds at once


class Scratch(NamedTuple):
    normed: Rows  # (T, widest input)
    prepared: Rows  # (T, widest input), in a format's own form
    prepared_latent: Rows  # (T, r), likewise, for a LoPA gate
    partial: Rows  # (T, D): this thread's units' share of the FFN's output, in plane order
    gated: np.ndarray  # (T, units)
    lifted: np.ndarray  # (T, units)
    alive: np.ndarray  # (units,) whether any token has the unit live
    live_rows: np.ndarray  # (units,)
    panel: np.ndarray  # (PANEL_ROWS, PANEL_COLUMNS)
    dead: np.ndarray  # (T,) zeros that each token's gates have given since this was cleared
    routed: np.ndarray  # (T,) units of the experts that each token took, likewise
    rows_read: np.ndarray  # (2,) of up and of down, likewise


class Gathered(NamedTuple):
    """A thread's copy of the tokens that chose one expert."""

    scratch: Scratch
    tokens: np.ndarray  # (T,)
    weights: np.ndarray  # (T,)

    @classmethod
    def beside(cls, scratch: Scratch) -> "Gathered":
        prepared, partial = (
            Rows(aligned_zeros(rows.data.shape), rows.stride) for rows in (scratch.prepared, scratch.partial)
        )
        dead, tokens = aligned_zeros((2, len(scratch.dead)), np.int64)
        return cls(scratch._replace(prepared=prepared, partial=partial, dead=dead), tokens, aligned_zeros(dead.shape))


class Workspace(NamedTuple):
    counts: np.ndarray  # the tokens of this run, and how many of the last of them need logits
    every_row: np.ndarray  # 0, 1, 2, ...: the row list of a dense product
    zeros: np.ndarray  # (GATE_VALUES,)
    scratch: Packed  # a `Scratch` for each thread

    @classmethod
    def allocate(cls, threads: int, tokens: int, *, d_model: int, widest: int, rank: int, tallest: int) -> "Workspace":
        """For matrices of up to ``tallest`` rows and ``widest`` columns."""
        room = GATE_VALUES + 32 * tokens
        scratch = [
            Scratch(
                normed=Rows.zeros(tokens, widest),
                prepared=Rows.zeros(tokens, widest + PANEL_COLUMNS),
                prepared_latent=Rows.zeros(tokens, rank + PANEL_COLUMNS),
                partial=Rows.zeros(tokens, d_model),
                gated=aligned_zeros((room,)),
                lifted=aligned_zeros((room,)),
                alive=aligned_zeros((room,), np.int32),
                live_rows=aligned_zeros((room,), np.int32),
                panel=aligned_zeros((PANEL_ROWS, PANEL_COLUMNS)),
                dead=aligned_zeros((tokens,), np.int64),
                routed=aligned_zeros((tokens,), np.int64),
                rows_read=aligned_zeros((2,), np.int64),
            )
            for _ in range(threads)
        ]
        every_row = np.arange(tallest, dtype=np.int32)
        return cls(np.zeros(2, np.int64), every_row, aligned_zeros((room,)), Packed(*scratch))

    def take_counts(self, tokens: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """`Scratch.dead`, `routed` and `rows_read`, summed over the threads, which start again from zero."""
        (dead, routed), rows_read = np.zeros((2, tokens), np.int64), np.zeros(2, np.int64)
        for scratch in self.scratch.records:
            dead += scratch.dead[:tokens]
            routed += scratch.routed[:tokens]
            rows_read += scratch.rows_read
            scratch.dead[:] = scratch.routed[:] = scratch.rows_read[:] = 0
        return dead, routed, rows_read
