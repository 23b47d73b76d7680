"""Rotary embeddings, the write to the KV cache, and grouped-query attention over its pages.

For each layer and KV head, a page holds keys as (head_dim, PAGE) and then values as (PAGE, width). Both products
of attention are then sums of scaled rows, which need no horizontal adds.
"""

from typing import NamedTuple

import numpy as np

from castref_engine.cpu.kernels.elementwise import absorb_scores
from castref_engine.cpu.kernels.workspace import TOKENS, Workspace
from castref_engine.cpu.runtime.pointers import at, call, pointer_to
from castref_engine.cpu.runtime.records import Packed, Rows, helper, row, share
from castref_engine.cpu.simd.target import HOST
from castref_engine.kvcache import PAGE

_LANES = HOST.lanes


class Heads(NamedTuple):
    """A thread's scratch for the query heads of one group."""

    scores: Rows  # (group, PAGE)
    mixed: Rows  # (group, width)
    running: np.ndarray  # (group, 2), as in `absorb_scores`


class Attention(NamedTuple):
    space: Workspace
    heads: Packed  # `Heads` for each thread
    qkv: Rows
    out: Rows
    rotations: Rows  # (T, head_dim): cosines, then sines
    positions: np.ndarray  # (T,)
    page_tables: np.ndarray  # (T,) the address of each token's list of page addresses
    layer_offset: int  # bytes from a page's start to this layer's part
    window: int  # the positions that a token sees, its own among them
    normalise: bool  # whether query and key heads pass through an RMSNorm
    query_gain: np.ndarray
    key_gain: np.ndarray
    eps: float
    n_heads: int
    n_kv_heads: int
    head_dim: int
    width: int  # head_dim, rounded up to whole mix tiles
    element_bytes: int  # of the cache: 4 or 2
    mix: int


@helper
def _keys_at(step: Attention, token: int, page: int, kv_head: int) -> int:
    head_bytes = PAGE * (step.head_dim + step.width) * step.element_bytes
    return pointer_to(step.page_tables[token], np.int64)[page] + step.layer_offset + kv_head * head_bytes


@helper
def _store(address: int, element_bytes: int, line: int, column: int, value: np.float32) -> None:
    """Write the cache so that reading it by planes gives the columns in order."""
    if element_bytes == 4:
        pointer_to(address, np.float32)[line + column] = value
    else:
        bits = np.int64(np.float32(value).view(np.uint32))
        rounded = (bits + 0x7FFF + (bits >> 16 & 1)) >> 16 if value == value else 0x7FC0
        place = (column & -2 * _LANES) + 2 * (column & _LANES - 1) + (column & _LANES != 0)
        pointer_to(address, np.uint16)[line + place] = rounded


@helper
def _normalise(head: np.ndarray, gain: np.ndarray, size: int, eps: float) -> None:
    squares = 0.0
    for i in range(size):
        squares += head[i] * head[i]
    scale = np.float32(1 / np.sqrt(squares / size + eps))
    for i in range(size):
        head[i] *= scale * gain[i]


def rotate_and_store(arguments: Packed, thread: int, threads: int) -> None:
    """Rotate queries and keys, scale the queries, and add each token's keys and values to its cache."""
    step = arguments[0]
    tokens, size, half = step.space.counts[TOKENS], step.head_dim, step.head_dim // 2
    group = step.n_heads // step.n_kv_heads
    start, stop = share(step.n_kv_heads * tokens, thread, threads, 1)
    for item in range(start, stop):
        kv_head, token = item // tokens, item % tokens
        cos, sin = row(step.rotations, token), at(row(step.rotations, token), half)
        key = at(row(step.qkv, token), (step.n_heads + kv_head) * size)
        for member in range(group + 1):
            head = key if member == group else at(row(step.qkv, token), (kv_head * group + member) * size)
            scale = np.float32(1 if member == group else 1 / np.sqrt(size))
            if step.normalise:
                _normalise(head, step.key_gain if member == group else step.query_gain, size, step.eps)
            for i in range(half):
                a, b = head[i], head[half + i]
                head[i], head[half + i] = (a * cos[i] - b * sin[i]) * scale, (b * cos[i] + a * sin[i]) * scale
        page, slot = step.positions[token] // PAGE, step.positions[token] % PAGE
        keys, value = _keys_at(step, token, page, kv_head), at(key, step.n_kv_heads * size)
        for i in range(size):
            _store(keys, step.element_bytes, i * PAGE, slot, key[i])
            _store(keys, step.element_bytes, size * PAGE + slot * step.width, i, value[i])


def attend(arguments: Packed, thread: int, threads: int) -> None:
    """Threads split the query heads, and take those of a group together so that its cache is read once."""
    step = arguments[0]
    tokens, group = step.space.counts[TOKENS], step.n_heads // step.n_kv_heads
    item, stop = share(step.n_heads * tokens, thread, threads, 1)
    while item < stop:
        kv_head, token, member = item // (group * tokens), item // group % tokens, item % group
        count = min(group - member, stop - item)
        _attend_group(step, step.heads[thread], token, kv_head, kv_head * group + member, count)
        item += count


@helper
def _attend_group(step: Attention, own: Heads, token: int, kv_head: int, first_head: int, count: int) -> None:
    size, width, length = step.head_dim, step.width, step.positions[token] + 1
    key_row, value_row = PAGE * step.element_bytes, width * step.element_bytes  # bytes
    queries, scores, mixed = at(row(step.qkv, token), first_head * size), own.scores, own.mixed
    for head in range(count):
        own.running[2 * head], own.running[2 * head + 1] = -np.inf, 0
        _clear(row(mixed, head), width)
    oldest, pages = max(length - step.window, 0), (length + PAGE - 1) // PAGE
    for page in range(oldest // PAGE, pages):
        keys, filled = _keys_at(step, token, page, kv_head), min(PAGE, length - page * PAGE)
        values = keys + size * key_row
        # Each product prefetches what the next one reads.
        coming = _keys_at(step, token, page + 1, kv_head) if page + 1 < pages else keys
        for head in range(count):
            _clear(row(scores, head), PAGE)
        call(
            step.mix,
            (queries, size, count, keys, key_row, size, PAGE, scores.data, scores.stride, values, filled * value_row),
        )
        for head in range(count):
            for slot in range(oldest - page * PAGE):
                row(scores, head)[slot] = -np.inf
            absorb_scores(PAGE, row(scores, head), filled, at(own.running, 2 * head), row(mixed, head), width)
        call(
            step.mix,
            (
                scores.data,
                scores.stride,
                count,
                values,
                value_row,
                filled,
                width,
                mixed.data,
                mixed.stride,
                coming,
                size * key_row,
            ),
        )
    for head in range(count):
        source, out = row(mixed, head), at(row(step.out, token), (first_head + head) * size)
        scale = np.float32(1) / own.running[2 * head + 1]
        for i in range(size):
            out[i] = source[i] * scale


@helper
def _clear(values: np.ndarray, count: int) -> None:
    for i in range(count):
        values[i] = 0
