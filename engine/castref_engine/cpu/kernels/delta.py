"""Gated DeltaNet: its convolution, and its recurrence. Prefill is decode's arithmetic too, so no chunk changes a bit.

A layer's state starts with the convolution's latest inputs, (taps, channels), in which a position has the row of its
remainder. Each value head's matrix follows in strips of columns, (strips, key_dim, `STRIP`). A strip stays in L1 while
a chunk's tokens pass through it.
"""

from __future__ import annotations

import math
from typing import NamedTuple

import numpy as np

from castref_engine.cpu.kernels.elementwise import activate_row, normalise_row
from castref_engine.cpu.kernels.workspace import TOKENS, Workspace, clear, copy, copy_padded
from castref_engine.cpu.runtime.pointers import at, pointer_to
from castref_engine.cpu.runtime.records import Packed, Rows, helper, row, share
from castref_engine.cpu.simd.primitive import Address, primitive
from castref_engine.cpu.simd.target import HOST
from castref_engine.cpu.simd.vectors import Emitter, Value, Variable
from castref_engine.features import DELTA_EPS, DeltaNet
from castref_engine.memory import CACHE_LINE, round_up

_VECTORS = 4
STRIP = _VECTORS * HOST.lanes
_FORGOTTEN = 60.0  # a decay of more than this logarithm is complete, since subnormal numbers would be very slow


class Delta(NamedTuple):
    space: Workspace
    qkv: Rows  # its queries, keys and values are convolved in place
    gates: Rows
    out: Rows
    positions: np.ndarray  # (T,)
    states: np.ndarray  # (T,) the address of each token's state
    inputs_offset: int  # bytes from there to this layer's latest inputs,
    matrices_offset: int  # and to its matrices
    convolution: np.ndarray  # (taps, channels)
    rates: np.ndarray  # (value_heads,)
    time_bias: np.ndarray  # (value_heads,)
    query_gain: np.ndarray  # (key_dim,) these two make an RMSNorm give a head its length
    key_gain: np.ndarray
    gain: np.ndarray  # (value_dim,)
    eps: float
    key_heads: int
    value_heads: int
    key_dim: int
    value_dim: int
    taps: int
    channels: int


def state_parts(sizes: DeltaNet) -> tuple[int, int]:
    """The bytes of a layer's latest inputs, and of its matrices."""
    matrices = 4 * sizes.value_heads * sizes.key_dim * round_up(sizes.value_dim, STRIP)
    return round_up(4 * sizes.taps * sizes.channels, CACHE_LINE), matrices


def convolve(arguments: Packed, thread: int, threads: int) -> None:
    """Threads split the heads of all three kinds."""
    args = arguments[0]
    sums, of_keys = args.space.scratch[thread].gated, 2 * args.key_heads
    start, stop = share(of_keys + args.value_heads, thread, threads, 1)
    for head in range(start, stop):
        first = min(head, of_keys) * args.key_dim + max(head - of_keys, 0) * args.value_dim
        size = args.key_dim if head < of_keys else args.value_dim
        for token in range(args.space.counts[TOKENS]):
            values, position = at(row(args.qkv, token), first), args.positions[token]
            latest = at(pointer_to(args.states[token] + args.inputs_offset, np.float32), first)
            copy(values, at(latest, position % args.taps * args.channels), size)
            clear(sums, size + STRIP)
            for tap in range(args.taps):
                inputs = at(latest, (position + 1 + tap) % args.taps * args.channels)
                weights = at(args.convolution, tap * args.channels + first)
                for i in range(size):
                    sums[i] += weights[i] * inputs[i]
            activate_row("silu", sums, args.space.zeros, size)
            if head < of_keys:
                gain = args.query_gain if head < args.key_heads else args.key_gain
                normalise_row(sums, gain, size, np.float32(DELTA_EPS / size), sums)
            copy(sums, values, size)


def recur(arguments: Packed, thread: int, threads: int) -> None:
    """Threads split the value heads."""
    args = arguments[0]
    scratch, tokens, size = args.space.scratch[thread], args.space.counts[TOKENS], args.value_dim
    strips, strip_bytes, key_size = (size + STRIP - 1) // STRIP, 4 * STRIP * args.key_dim, args.key_heads * args.key_dim
    start, stop = share(args.value_heads, thread, threads, 1)
    for head in range(start, stop):
        first_query = head // (args.value_heads // args.key_heads) * args.key_dim
        for strip in range(strips):
            column, offset = strip * STRIP, args.matrices_offset + (head * strips + strip) * strip_bytes
            for token in range(tokens):
                query = at(row(args.qkv, token), first_query)
                key, value = at(query, key_size), at(row(args.qkv, token), 2 * key_size + head * size + column)
                state, out = args.states[token] + offset, at(row(scratch.partial, token), column)
                coming = (
                    args.states[token + 1] + offset if token + 1 < tokens else args.states[0] + offset + strip_bytes
                )
                decay, writing = _gates(args, token, head)
                update_strip(state, args.key_dim, query, key, value, size - column, decay, writing, out, coming)
        for token in range(tokens):
            mixed, gates, out = row(scratch.partial, token), scratch.gated, at(row(args.out, token), head * size)
            normalise_row(mixed, args.gain, size, np.float32(args.eps), mixed)
            copy_padded(at(row(args.qkv, token), args.channels + head * size), gates, size)
            activate_row("silu", gates, args.space.zeros, size)
            for i in range(size):
                out[i] = mixed[i] * gates[i]


@helper
def _gates(args: Delta, token: int, head: int) -> tuple[np.float32, np.float32]:
    """The factor on a head's state, and how far the token then moves it."""
    gates = row(args.gates, token)
    time = np.float64(gates[args.value_heads + head] + args.time_bias[head])
    lost = args.rates[head] * (0.5 * (time + abs(time)) + math.log1p(math.exp(-abs(time))))
    return np.float32(0 if lost > _FORGOTTEN else math.exp(-lost)), np.float32(1 / (1 + math.exp(-gates[head])))


@primitive
def update_strip(
    e: Emitter,
    state: Address,
    rows: Value,
    query: Address,
    key: Address,
    value: Address,
    count: Value,
    decay: Value,
    writing: Value,
    out: Address,
    ahead: Address,
) -> None:
    """One token's turn at a strip, of which ``count`` or more columns are real. It prefetches the strip ``ahead``."""
    offsets, row_bytes = [i * e.target.vector_bytes for i in range(_VECTORS)], _VECTORS * e.target.vector_bytes
    recalled, totals = ([Variable(e.constant(0.0)) for _ in offsets] for _ in range(2))
    with e.loop(rows) as i:
        entry = e.splat(e.load_scalar(key + i * 4))
        for line in range(0, row_bytes, CACHE_LINE):
            e.prefetch(ahead + i * row_bytes + line, soon=False)
        for offset, total in zip(offsets, recalled, strict=True):
            total.value = e.fma(entry, e.load(state + i * row_bytes + offset), total.value)
    values = [e.load(value + offset, mask=e.below(count - offset // 4)) for offset in offsets]
    kept = e.splat(decay)
    changes = [(own - total.value * kept) * e.splat(writing) for own, total in zip(values, recalled, strict=True)]
    with e.loop(rows) as i:
        entry, asked = (e.splat(e.load_scalar(head + i * 4)) for head in (key, query))
        for offset, change, total in zip(offsets, changes, totals, strict=True):
            place = state + i * row_bytes + offset
            e.store(place, new := e.fma(entry, change, e.load(place) * kept))
            total.value = e.fma(asked, new, total.value)
    for offset, total in zip(offsets, totals, strict=True):
        e.store(out + offset, total.value)
