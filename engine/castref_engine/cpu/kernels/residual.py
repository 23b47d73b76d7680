"""The kernels that start the residual stream, and add to it a block's output that is normed or scaled first."""

from typing import NamedTuple

import numpy as np

from castref_engine.cpu.kernels.linear import Input, clear_partials, normalised
from castref_engine.cpu.kernels.matrix import Weights, input_major_gemv
from castref_engine.cpu.kernels.workspace import TOKENS, Workspace
from castref_engine.cpu.runtime.pointers import at, call
from castref_engine.cpu.runtime.records import Packed, Rows, row, share


class Embedding(NamedTuple):
    space: Workspace
    ids: np.ndarray  # (T,) int32
    embedding: Weights  # (vocab, D)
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


def embed(arguments: Packed, thread: int, threads: int) -> None:
    """Each token's embedding and rotation.

    NumPy could make both. But the weights push the interpreter out of every cache, so each of its calls costs many
    microseconds a token.
    """
    args = arguments[0]
    space, scratch, d_model = args.space, args.space.scratch[thread], args.embedding.columns
    first, stop = share(space.counts[TOKENS], thread, threads, 1)
    for token in range(first, stop):
        # A row's values are the sum of that row alone, with a factor of 1.
        clear_partials(scratch, 1, d_model)
        scratch.gated[0] = 1
        factors = Rows(scratch.gated, 1)
        input_major_gemv(args.embedding, at(args.ids, token), 1, factors, 1, scratch.partial, scratch.panel)
        out = row(args.residual, token)
        added = at(args.by_position, args.positions[token] * d_model) if args.learned else space.zeros
        total = args.embedding.kernels.total
        call(total, (at(space.partials, thread), 1, 0, d_model, space.zeros, args.scales, added, out))

        for kind in range(args.kinds):
            rotation, gains = at(row(args.rotations, token), 2 * kind * args.pairs), at(args.gains, kind * args.pairs)
            rates = at(args.rates, (args.long[token] * args.kinds + kind) * args.pairs)
            for pair in range(args.pairs):
                angle = np.float64(np.float32(args.positions[token]) * rates[pair])
                rotation[pair] = gains[pair] * np.cos(angle)
                rotation[args.pairs + pair] = gains[pair] * np.sin(angle)


class Output(NamedTuple):
    space: Workspace
    y: Input  # (T, D)
    columns: int
    scale: float
    residual: Rows  # (T, D)


def add_output(arguments: Packed, thread: int, threads: int) -> None:
    args = arguments[0]
    first, stop = share(args.space.counts[TOKENS], thread, threads, 1)
    for token in range(first, stop):
        y = normalised(args.y, token, 1, args.columns, args.space.scratch[thread].normed).data
        residual, scale = row(args.residual, token), np.float32(args.scale)
        for column in range(args.columns):
            residual[column] += scale * y[column]
