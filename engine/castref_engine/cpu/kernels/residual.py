"""The kernels that embed tokens, and add to the residual stream a block's output that is normed or scaled first."""

from typing import NamedTuple

import numpy as np

from castref_engine.cpu.kernels.elementwise import activate_row, normalise_row
from castref_engine.cpu.kernels.linear import Input, clear_partials, normalised
from castref_engine.cpu.kernels.matrix import Weights, input_major_gemv
from castref_engine.cpu.kernels.workspace import TOKENS, Workspace, copy_padded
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
    rates: np.ndarray  # (2, pairs); these three as in `rope.Tables`
    gains: np.ndarray
    columns: np.ndarray
    pairs: int
    rotations: Rows  # (T, 2 * pairs)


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

        rotations, rates = row(args.rotations, token), at(args.rates, args.long[token] * args.pairs)
        for pair in range(args.pairs):
            angle = np.float64(np.float32(args.positions[token]) * rates[pair])
            rotations[args.columns[pair]] = args.gains[pair] * np.cos(angle)
            rotations[args.columns[args.pairs + pair]] = args.gains[pair] * np.sin(angle)


class LayerEmbedding(NamedTuple):
    space: Workspace
    gates: Rows  # (T, size)
    rows: Rows  # (T, size) this layer's part of the tokens' rows of the table, already scaled
    projected: Rows  # (T, size) and of their projected embeddings
    gain: np.ndarray
    eps: float
    size: int


def gate_embedding(arguments: Packed, thread: int, threads: int) -> None:
    args = arguments[0]
    normed = args.space.scratch[thread].gated
    first, stop = share(args.space.counts[TOKENS], thread, threads, 1)
    for token in range(first, stop):
        gates, own = row(args.gates, token), row(args.rows, token)
        copy_padded(row(args.projected, token), normed, args.size)
        normalise_row(normed, args.gain, args.size, np.float32(args.eps), normed)
        activate_row("gelu_tanh", gates, args.space.zeros, args.size)
        for i in range(args.size):
            gates[i] *= (own[i] + normed[i]) * np.float32(0.5**0.5)


class Output(NamedTuple):
    space: Workspace
    y: Input  # (T, D)
    columns: int
    scale: float
    total: Rows  # (T, D)
    adds: bool  # or replaces the total
    then: float  # a factor on the new total


def add_output(arguments: Packed, thread: int, threads: int) -> None:
    args = arguments[0]
    first, stop = share(args.space.counts[TOKENS], thread, threads, 1)
    for token in range(first, stop):
        y = normalised(args.y, token, 1, args.columns, args.space.scratch[thread].normed).data
        total, scale, then = row(args.total, token), np.float32(args.scale), np.float32(args.then)
        before = total if args.adds else args.space.zeros
        for column in range(args.columns):
            total[column] = (before[column] + scale * y[column]) * then
