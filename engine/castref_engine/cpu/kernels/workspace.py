"""The memory that a program's steps share, and each thread's own scratch."""

from typing import NamedTuple

import numpy as np

from castref_engine.cpu.kernels.matrix import PANEL_ROWS
from castref_engine.cpu.kernels.tiles import PANEL_COLUMNS
from castref_engine.cpu.runtime.records import Packed, Rows
from castref_engine.memory import CACHE_LINE, aligned_zeros, round_up

# Places in `Workspace.counts`: a run's tokens, how many of the last of them need logits, and 1 if it is dense.
TOKENS, OUTPUTS, DENSE = range(3)
# Places in a token's tally: the zeros of its gates, the units of the experts that it took, and the weights that its
# other zeros spare. None depends on the tokens beside it, or on whether the run is dense.
DEAD, ROUTED, SPARED, TALLY_SIZE = range(4)
# Places in `Scratch.traffic`: the rows of up and of down that were read, and the bytes that no `fixed_bytes` counts.
UP_ROWS, DOWN_ROWS, BYTES = range(3)
HELD_VALUES = 1 << 14  # tokens times rows of a matrix that a thread holds a value for at once
_LINE_WORDS = CACHE_LINE // 8


class Scratch(NamedTuple):
    """One thread's memory for a batch: all the tokens of a run, or those that chose one expert."""

    tokens: np.ndarray  # (T,) each one's place in the run
    weights: np.ndarray  # (T,) the expert's weight for each, or 1
    gate_starts: np.ndarray  # (T,) where the expert's gates lie in each one's row of gates, or 0
    normed: Rows  # (T, widest input)
    prepared: Rows  # (T, widest input), in a format's own form
    prepared_gate: Rows  # likewise, for a gate whose input or format is not that of up
    partial: Rows  # (T, widest sum): this thread's share of a sum of rows, in its format's order
    gated: np.ndarray  # (T, rows)
    lifted: np.ndarray  # (T, rows)
    alive: np.ndarray  # (rows,) whether any token has the row live
    live_rows: np.ndarray  # (rows,)
    live_biases: np.ndarray  # (rows,) of up, for the live rows
    live_thresholds: np.ndarray  # (rows,) of site P, likewise
    panel: np.ndarray  # (PANEL_ROWS, PANEL_COLUMNS)
    tally: np.ndarray  # (T, TALLY_SIZE), by place in the run, since it was cleared
    traffic: np.ndarray  # since it was cleared

    def for_experts(self) -> "Scratch":
        """A second scratch of the same thread, into which it gathers the tokens that chose one expert."""

        def like(rows: Rows) -> Rows:
            return Rows(aligned_zeros(rows.data.shape), rows.stride)

        return self._replace(
            tokens=aligned_zeros(self.tokens.shape, np.int64),
            weights=aligned_zeros(self.tokens.shape),
            gate_starts=aligned_zeros(self.tokens.shape, np.int64),
            prepared=like(self.prepared),
            prepared_gate=like(self.prepared_gate),
            partial=like(self.partial),
        )


class Workspace(NamedTuple):
    counts: np.ndarray
    unthinned: np.ndarray  # (T,) 1 for a token that passes every site whole
    every_row: np.ndarray  # 0, 1, 2, ...: the row list of a dense product
    zeros: np.ndarray  # as many as an input, a sum or `Scratch.gated` has entries
    partials: np.ndarray  # the address of every thread's `Scratch.partial`
    tallies: np.ndarray  # every thread's `Scratch.tally`
    traffic: np.ndarray  # every thread's `Scratch.traffic`
    scratch: Packed  # a `Scratch` for each thread

    @classmethod
    def allocate(cls, threads: int, tokens: int, *, widest_input: int, widest_sum: int, tallest: int) -> "Workspace":
        """For matrices of up to ``tallest`` rows. ``widest_sum`` is the most columns of one whose rows are inputs."""
        room = HELD_VALUES + 64 * tokens
        tallies = aligned_zeros((threads, round_up(tokens, _LINE_WORDS), TALLY_SIZE), np.int64)
        traffic = aligned_zeros((threads, _LINE_WORDS), np.int64)
        scratch = [
            Scratch(
                tokens=np.arange(tokens, dtype=np.int64),
                weights=np.ones(tokens, np.float32),
                gate_starts=np.zeros(tokens, np.int64),
                normed=Rows.zeros(tokens, widest_input),
                prepared=Rows.zeros(tokens, widest_input + PANEL_COLUMNS),
                prepared_gate=Rows.zeros(tokens, widest_input + PANEL_COLUMNS),
                partial=Rows.zeros(tokens, widest_sum),
                gated=aligned_zeros((room,)),
                lifted=aligned_zeros((room,)),
                alive=aligned_zeros((room,), np.int32),
                live_rows=aligned_zeros((room,), np.int32),
                live_biases=aligned_zeros((room,)),
                live_thresholds=aligned_zeros((room,)),
                panel=aligned_zeros((PANEL_ROWS, PANEL_COLUMNS)),
                tally=tallies[thread],
                traffic=traffic[thread],
            )
            for thread in range(threads)
        ]
        return cls(
            counts=np.zeros(3, np.int64),
            unthinned=np.zeros(tokens, np.int64),
            every_row=np.arange(tallest, dtype=np.int32),
            zeros=Rows.zeros(1, max(room, widest_input, widest_sum)).data[0],
            partials=np.array([own.partial.data.ctypes.data for own in scratch], np.int64),
            tallies=tallies,
            traffic=traffic,
            scratch=Packed(*scratch),
        )

    def take_counts(self, tokens: int) -> tuple[np.ndarray, np.ndarray]:
        """The tokens' tallies and the traffic, summed over the threads, which start again from zero."""
        tallies, traffic = self.tallies[:, :tokens].sum(axis=0), self.traffic.sum(axis=0)
        self.tallies[:] = self.traffic[:] = 0
        return tallies, traffic
