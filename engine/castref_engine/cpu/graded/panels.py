"""The inner loops of a prompt's GEMM, which takes every row at depth 3.

A *panel* is a strip of inputs by a strip of outputs, unpacked to bytes once for all tokens. It is (tiles of outputs,
inputs / 4, outputs of a tile, 4 inputs). A *slab* is a token's strip of inputs, as blocks: each has a byte for an
input, the word that its sums start from, and its scale.
"""

from __future__ import annotations

from functools import reduce
from itertools import chain

from castref_engine.checkpoint.graded import BLOCK, DEPTHS, HALF_BLOCK_TOTAL
from castref_engine.cpu.graded.matrix import STRIP
from castref_engine.cpu.graded.planes import HALVED_LEVELS, QUAD, look_up
from castref_engine.cpu.graded.vectors import rounded
from castref_engine.cpu.simd.functions import lanes_maximum, magnitude
from castref_engine.cpu.simd.primitive import Address, primitive
from castref_engine.cpu.simd.target import Target
from castref_engine.cpu.simd.vectors import F32, I8, I16, I32, I64, Emitter, Value, Variable
from castref_engine.memory import CACHE_LINE

TILE_TOKENS = 6
_BLOCK_BYTES = BLOCK + 8
SLAB_BYTES = STRIP // BLOCK * _BLOCK_BYTES
# To take off the bytes' 58.5, a block's sums start from -58 times its inputs, and a token's from the other half.
_OFFSET = max(HALVED_LEVELS) // 2


def tile_outputs(target: Target) -> int:
    """`TILE_TOKENS` rows of them take three quarters of the registers."""
    return target.registers // 8 * target.lanes


def _half_totals(e: Emitter, whole: list[Value]) -> tuple[Value, Value]:
    """In every lane, the sum of the first two of every four numbers, and that of the others."""
    total = reduce(Value.__add__, whole)
    for bit in (1, *(4 << each for each in range(e.lanes.bit_length() - 3))):
        total = total + total.pick([lane ^ bit for lane in range(e.lanes)])
    return total.pick([0] * e.lanes), total.pick([2] * e.lanes)


@primitive
def round_blocks(e: Emitter, x: Address, count: Value, slabs: Address, apart: Value, offset: Address) -> None:
    """Round whole blocks as `graded.round_blocks` does, into slabs so many bytes ``apart``. NaN reaches ``offset``."""
    offsets, one = Variable(e.constant(0.0)), e.constant(1.0)
    with e.loop(count, BLOCK, unroll=False) as start:
        values = [e.load(x + (start + first) * 4) for first in range(0, BLOCK, e.lanes)]
        sizes = [magnitude(each) for each in values]
        peak = lanes_maximum(e, reduce(Value.maximum, (each.view(I32) for each in sizes))).view(F32)
        scale = (peak * (1 / 127)).maximum(1e-30)
        total = Value.maximum(*_half_totals(e, [rounded(e, each, one / scale) for each in sizes])) + BLOCK // 4
        scale = scale * (total.to(F32) * (1 / HALF_BLOCK_TOTAL)).maximum(1.0)
        whole = [rounded(e, each, one / scale) for each in values]
        block = slabs + start // STRIP * apart + start % STRIP // BLOCK * _BLOCK_BYTES
        for index, each in enumerate(whole):
            e.store(block + index * e.lanes, each.to(I8))
        low, high = _half_totals(e, whole)
        word = low * -_OFFSET & 0xFFFF | high * -_OFFSET << 16 if e.target.short_sums else (low + high) * -_OFFSET
        e.store(block + BLOCK, word.pick([0, e.lanes], scale.view(I32)))
        offsets.value = e.fma((low + high).to(F32), scale * -0.5, offsets.value)
    e.store(offset, offsets.value.pick([0]))


@primitive
def unpack_panel(
    e: Emitter, orientation: str, first: Address, rows: Value, stride: Value, apart: Value, panel: Address
) -> None:
    """Unpack a line of each plane of some rows, which are ``inputs`` or ``outputs``. The last fills up its block."""
    width, tile = e.target.vector_bytes, tile_outputs(e.target)

    def place(input: Value, output: Value) -> Value:
        return output // tile * (tile * STRIP) + input * tile + output % tile * QUAD

    with e.loop((rows + (BLOCK - 1)) & -BLOCK, QUAD) as row, e.loop(e.integer(CACHE_LINE), width) as offset:
        starts = [first + (row + index).minimum(rows - 1) * stride + offset for index in range(QUAD)]
        # Either way a 128-bit part ends up with four inputs for each of four outputs.
        narrow, wide = (I8, I16) if orientation == "inputs" else (I32, I64)
        planes = [[e.load(start + apart * plane, I32).view(narrow) for start in starts] for plane in range(DEPTHS)]
        corner = panel + (place(row, offset * 4) if orientation == "inputs" else place(offset * 4, row))
        for quarter in range(4):
            half, upper = quarter >= 2, quarter % 2 == 1
            quad = [a.zip(b, half).view(wide).zip(c.zip(d, half).view(wide), upper) for a, b, c, d in planes]
            for field, levels in enumerate(look_up(e, quad, HALVED_LEVELS)):
                for part in range(e.lanes // 4):
                    column, zero = e.integer(BLOCK * part + 16 * field + 4 * quarter), e.integer(0)
                    own = place(zero, column) if orientation == "inputs" else place(column, zero)
                    e.store(corner + own, levels.pick(range(16 * part, 16 * part + 16)))
    if e.target.matrix_dot:
        _pair_quads(e, panel, tile)


def _pair_quads(e: Emitter, panel: Value, tile: int) -> None:
    """Reorder a panel for `Emitter.matrix_dot`, so that each vector has eight inputs of two outputs."""
    width, size = e.target.vector_bytes, QUAD * tile
    with e.loop(e.integer(STRIP * STRIP), 2 * size, unroll=False) as start:
        vectors = [e.load(panel + start + offset, I32) for offset in range(0, 2 * size, width)]
        for place, (first, second) in enumerate(zip(vectors, vectors[size // width :], strict=False)):
            for upper in (False, True):
                e.store(panel + start + (2 * place + upper) * width, first.zip(second, upper))


@primitive
def multiply_tile(e: Emitter, weights: Address, slabs: Address, blocks: Value, sums: Address) -> None:
    """Add the products of a panel's tile with `TILE_TOKENS` slabs to their rows of a strip of floats."""
    width, tokens = e.target.vector_bytes, range(TILE_TOKENS)
    offsets = range(0, 4 * tile_outputs(e.target), width)
    places = [[sums + (4 * STRIP * token + offset) for offset in offsets] for token in tokens]
    floats = [[Variable(e.load(place)) for place in own] for own in places]
    with e.loop(blocks, unroll=False) as block:
        inputs = [slabs + block * _BLOCK_BYTES + token * SLAB_BYTES for token in tokens]
        own = weights + block * (BLOCK // QUAD * offsets.stop)
        totals = (_sums_by_matrices if e.target.matrix_dot else _sums_by_quads)(e, own, offsets, inputs)
        for token in tokens:
            scale = _word(e, inputs[token] + (BLOCK + 4)).view(F32)
            for total, running in zip(totals[token], floats[token], strict=True):
                running.value = e.fma(e.whole_total(total).to(F32), scale, running.value)
    for place, running in zip(chain(*places), chain(*floats), strict=True):
        e.store(place, running.value)


def _word(e: Emitter, address: Value) -> Value:
    return e.splat(e.load_scalar(address, I32))


def _sums_by_quads(e: Emitter, weights: Value, offsets: range, inputs: list[Value]) -> list[list[Value]]:
    """A block's sums, for each token and each vector of outputs."""
    totals = [[Variable(_word(e, own + BLOCK).view(e.short_total().element)) for _ in offsets] for own in inputs]
    with e.loop(e.integer(BLOCK), QUAD, unroll=False) as input:
        levels = [e.load(weights + input * (offsets.stop // QUAD) + offset, I32) for offset in offsets]
        for own, own_totals in zip(inputs, totals, strict=True):
            factors = _word(e, own + input)
            for total, each in zip(own_totals, levels, strict=True):
                total.value = e.short_dot(total.value, each, factors)
    return [[total.value for total in own] for own in totals]


def _sums_by_matrices(e: Emitter, weights: Value, offsets: range, inputs: list[Value]) -> list[list[Value]]:
    """The same sums, from vectors that hold two tokens' for two outputs."""
    pairs = list(zip(inputs[::2], inputs[1::2], strict=True))
    starts = [_word(e, a + BLOCK).pick([0, 1, 4, 5], _word(e, b + BLOCK)) for a, b in pairs]
    totals = [[Variable(start) for _ in range(2 * len(offsets))] for start in starts]
    with e.loop(e.integer(BLOCK), 2 * QUAD, unroll=False) as input:
        factors = [e.load(a + input, I32, 2).pick(range(4), e.load(b + input, I32, 2)) for a, b in pairs]
        for place, column in enumerate(zip(*totals, strict=True)):
            levels = e.load(weights + input * (offsets.stop // QUAD) + place * offsets.step, I32)
            for total, own in zip(column, factors, strict=True):
                total.value = e.matrix_dot(total.value, own, levels)
    return [
        [left.value.pick(lanes, right.value) for left, right in zip(own[::2], own[1::2], strict=True)]
        for own in totals
        for lanes in ([0, 1, 4, 5], [2, 3, 6, 7])
    ]


@primitive
def prefetch_rows(e: Emitter, first: Address, start: Value, stop: Value, stride: Value, apart: Value) -> None:
    """Start fetching a line of each plane of a range of rows."""
    with e.loop(stop, start=start, unroll=False) as row:
        for plane in range(DEPTHS):
            e.prefetch(first + (row * stride + apart * plane), soon=False)
