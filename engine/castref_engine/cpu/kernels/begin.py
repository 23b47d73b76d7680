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
    ones: np.ndarray  # (D,)
    residual: Rows  # (T, D)
    positions: np.ndarray  # (T,)
    rates: np.ndarray  # (head_dim / 2,) from `rope.frequencies`
    pairs: int  # head_dim / 2
    gain: float
    rotations: Rows  # (T, head_dim), as `rope.rotations` gives them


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
        call(step.total, (at(space.partials, thread), 1, 0, d_model, space.zeros, step.ones, space.zeros, out))

        rotation = row(step.rotations, token)
        for pair in range(step.pairs):
            angle = np.float64(np.float32(step.positions[token]) * step.rates[pair])
            rotation[pair] = step.gain * np.cos(angle)
            rotation[step.pairs + pair] = step.gain * np.sin(angle)
