"""The memory that a program's kernels share, each thread's scratch, and how they make, list and count zeros."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from castref_engine.checkpoint.formats import ROW_BLOCK
from castref_engine.cpu.kernels.tiles import PANEL_COLUMNS, PANEL_ROWS
from castref_engine.cpu.runtime.pointers import at
from castref_engine.cpu.runtime.records import Packed, Rows, helper, row
from castref_engine.memory import CACHE_LINE, aligned_zeros, round_up

# Places in `Workspace.counts`: a pass's tokens, how many of the last of them need logits, and 1 if it is dense.
TOKENS, OUTPUTS, DENSE = range(3)
# Places in a token's tally: the zeros of its gates, the units of the experts that it took, the weights that its other
# zeros skip, and the graded weights that it read, each times its depth. None depends on the tokens beside it, or on
# whether the pass is dense.
DEAD, ROUTED, SKIPPED, PLANES, TALLY_SIZE = range(5)
# Places in `Scratch.traffic`: the rows of up and of down that were read, and the bytes that no `fixed_bytes` counts.
UP_ROWS, DOWN_ROWS, BYTES = range(3)
HELD_VALUES = 1 << 14  # tokens times rows of a matrix that a thread holds a value for at once
LINE_FLOATS = CACHE_LINE // 4  # threads split outputs at cache lines, so that no two write to the same one
_LINE_WORDS = CACHE_LINE // 8
_LONE_TOKEN_COST = 3  # a product for one token costs about this many times its share of a product for many

# Gives the (T, columns) buffer to which kernels copy their values at a named site, or `NO_TRACE`.
Tracer = Callable[[str, int], Rows]
NO_TRACE = Rows(np.zeros(0, np.float32), 0)


class Scratch(NamedTuple):
    """One thread's memory for a batch: all the tokens of a pass, or those that chose one expert."""

    tokens: np.ndarray  # (T,) each one's place in the pass
    weights: np.ndarray  # (T,) the expert's weight for each, or 1
    gate_starts: np.ndarray  # (T,) where the expert's gates lie in each one's row of gates, or 0
    normed: Rows  # (T, widest input)
    prepared: Rows  # (T, widest input), in a format's own form
    prepared_gate: Rows  # likewise, for a gate whose input or format is not that of up
    partial: Rows  # (T, widest sum): this thread's share of a sum of rows, in its format's order
    gated: np.ndarray  # (T, rows) the factors of an input-major product, or the gate's outputs
    products: np.ndarray  # (T, rows) the up projection, and then its product with the gate
    alive: np.ndarray  # (rows,) whether any token has the row live
    live_rows: np.ndarray  # (rows,)
    live_biases: np.ndarray  # (rows,) of up, for the live rows
    live_thresholds: np.ndarray  # (rows,) of site P, likewise
    panel: np.ndarray  # (PANEL_ROWS, PANEL_COLUMNS)
    tally: np.ndarray  # (T, TALLY_SIZE), by place in the pass
    traffic: np.ndarray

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
    exempt: np.ndarray  # (T,) 1 for a token that passes every site whole
    every_row: np.ndarray  # 0, 1, 2, ...: the row list of a dense product
    zeros: np.ndarray  # as many as an input, a sum or `Scratch.gated` has entries
    partials: np.ndarray  # the address of every thread's `Scratch.partial`
    tallies: np.ndarray  # every thread's `Scratch.tally`
    traffic: np.ndarray  # every thread's `Scratch.traffic`
    scratch: Packed  # a `Scratch` for each thread

    @classmethod
    def allocate(cls, threads: int, tokens: int, *, widest_input: int, widest_sum: int, tallest: int) -> "Workspace":
        """For matrices of up to ``tallest`` rows. ``widest_sum`` is the most outputs that a thread sums or adds."""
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
                products=aligned_zeros((room,)),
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
            exempt=np.zeros(tokens, np.int64),
            every_row=np.arange(tallest, dtype=np.int32),
            zeros=Rows.zeros(1, max(room, widest_input, widest_sum)).data[0],
            partials=np.array([own.partial.data.ctypes.data for own in scratch], np.int64),
            tallies=tallies,
            traffic=traffic,
            scratch=Packed(*scratch),
        )

    def clear_tallies(self) -> None:
        self.tallies[:] = self.traffic[:] = 0

    def summed_tallies(self, tokens: int) -> tuple[np.ndarray, np.ndarray]:
        """The tokens' tallies and the traffic since they were cleared, summed over the threads."""
        return self.tallies[:, :tokens].sum(axis=0), self.traffic.sum(axis=0)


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
def is_sparsified(space: Workspace, scratch: Scratch, token: int) -> bool:
    """Whether a token of the batch meets the sites' thresholds."""
    return not space.exempt[scratch.tokens[token]]


@helper
def copy(source: np.ndarray, target: np.ndarray, count: int) -> None:
    for i in range(count):
        target[i] = source[i]


@helper
def clear(values: np.ndarray, count: int) -> None:
    for i in range(count):
        values[i] = 0


@helper
def copy_padded(source: np.ndarray, target: np.ndarray, count: int) -> None:
    """With zeros up to the end of a cache line, for a vector loop."""
    copy(source, target, count)
    clear(at(target, count), -count % LINE_FLOATS)


@helper
def sparsify(values: np.ndarray, thresholds: np.ndarray, count: int) -> None:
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


@helper
def record(trace: Rows, token: int, start: int, values: np.ndarray, count: int) -> None:
    """Copy some of a token's values at a site to its trace, if it has one."""
    if trace.stride:
        copy(values, at(row(trace, token), start), count)


@helper
def record_listed(trace: Rows, token: int, start: int, places: np.ndarray, values: np.ndarray, count: int) -> None:
    """`record` for values whose places are listed."""
    if trace.stride:
        for i in range(count):
            row(trace, token)[start + places[i]] = values[i]
