"""The first step of a run: each token's embedding and rotation.

NumPy could make both. But the weights push the interpreter out of every cache, so each of its calls costs many
microseconds a token.
"""

from typing import NamedTuple

import numpy as np

from castref_engine.cpu.kernels.matrix import Weights, combine
from castref_engine.cpu.kernels.partials import clear_partials
from castref_engine.cpu.kernels.workspace import TOKENS, Workspace
from castref_engine.cpu.runtime.pointers import at, call
from castref_engine.cpu.runtime.records import Packed, Rows, row, share


class Beginning(NamedTuple):
    space: Workspace
    ids: np.ndarray  # (T,) int32
    embedding: Weights  # (vocab, D)
    total: int  # `total_kernel` for its format
    scales: np.ndarray  # (D,) each the embedding's scale
    learned: bool  # whether there are learned positions
    by_position: np.ndarray  # (context, D) those
    residual: Rows  # (T, D)
    positions: np.ndarray  # (T,)
    long: np.ndarray  # (T,) 1 for a token of a text that takes LongRoPE's long factors
    rates: np.ndarray  # (2, kinds, pairs), as in `rope.Tables`
    gains: np.ndarray  # (kinds, pairs)
    kinds: int
    pairs: int  # head_dim / 2
    rotations: Rows  # (T, kinds * head_dim), each kind's as `rope.Tables.rotations` gives them


def begin(arguments: Packed, thread: int, threads: int) -> None:
    step = arguments[0]
    space, scratch, d_model = step.space, step.space.scratch[thread], step.embedding.columns
    first, stop = share(space.counts[TOKENS], thread, threads, 1)
    for token in range(first, stop):
        # A row's values are the sum of that row alone, with a factor of 1.
        clear_partials(scratch, 1, d_model)
        scratch.gated[0] = 1
        combine(step.embedding, at(step.ids, token), 1, Rows(scratch.gated, 1), 1, scratch.partial, scratch.panel)
        out = row(step.residual, token)
        added = at(step.by_position, step.positions[token] * d_model) if step.learned else space.zeros
        call(step.total, (at(space.partials, thread), 1, 0, d_model, space.zeros, step.scales, added, out))

        for kind in range(step.kinds):
            rotation, gains = at(row(step.rotations, token), 2 * kind * step.pairs), at(step.gains, kind * step.pairs)
            rates = at(step.rates, (step.long[token] * step.kinds + kind) * step.pairs)
            for pair in range(step.pairs):
                angle = np.float64(np.float32(step.positions[token]) * rates[pair])
                rotation[pair] = gains[pair] * np.cos(angle)
                rotation[step.pairs + pair] = gains[pair] * np.sin(angle)
