"""How each weight format of `checkpoint.formats` is read in registers.

A *strip* is one vector of 32-bit words of a row. A word holds one or more consecutive weights, and *plane* p of a
strip is the vector of every word's p-th weight. Working by planes needs shifts and masks but no shuffles, so
activations are put in that order once, instead of weights being put in theirs for every row.
"""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from functools import reduce
from typing import NamedTuple

from llvmlite import ir

from castref_engine.checkpoint.formats import GROUP, INT4, INT5, INT8, GroupedFormat
from castref_engine.cpu.simd.target import Target
from castref_engine.cpu.simd.vectors import F32, I8, I16, I32, ROUNDER, Emitter, Value
from castref_engine.memory import CACHE_LINE

QUAD = 4  # rows whose codes for one column fill a word, at a byte each


class Strip(NamedTuple):
    column: Value  # its first column
    remaining: Value | None  # the columns that are left, if they do not fill it


class Codec(ABC):
    """Emits the reading of rows whose length is a multiple of `GROUP`."""

    planes: int

    @abstractmethod
    def tiles(self, target: Target) -> dict[int, int]:
        """By a dot tile's tokens, its rows."""

    def strips(self, e: Emitter, stop: Value, start: Value | None = None, multiple: int = GROUP) -> Iterator[Strip]:
        """Emit the caller's loop body for whole strips, and again for a short last one if there can be one."""
        size = self.planes * e.lanes
        whole = stop // size * size
        with e.loop(whole, size, start) as column:
            yield Strip(column, None)
        if multiple % size:
            with e.when(whole < stop):
                yield Strip(whole, stop - whole)

    def words_at(self, row: Value, columns: Value, strip: Strip) -> Value:
        return row + strip.column // self.planes * 4

    def prefetch(self, e: Emitter, rows: list[Value], strip: Strip) -> None:
        """Prefetch as many bytes of each row as a strip has of words, in address order, which the hardware follows."""
        for row in rows:
            e.prefetch(row + strip.column // self.planes * 4)

    def prefetch_rest(self, e: Emitter, rows: list[Value], columns: Value, stride: Value) -> None:
        """Prefetch the ends of the rows, which their strips did not reach."""
        with e.loop(stride - 1, CACHE_LINE, columns // self.planes * 4, unroll=False) as offset:
            for row in rows:
                e.prefetch(row + offset)
        for row in rows:
            e.prefetch(row + (stride - 1))

    def paired(self, target: Target) -> bool:
        """Whether products go two at a time through `Emitter.pair_dot`, which rounds the activations to bf16."""
        return False

    def in_column_order(self, sums: list[Value]) -> list[Value]:
        """Reorder the vectors of a strip of a sum of rows, which are planes."""
        lanes, half = len(sums[0]), len(sums) // 2
        for _ in range(half.bit_length()):
            woven = [a.weave(b) for a, b in zip(sums[:half], sums[half:], strict=True)]
            sums = [both.pick(range(start, start + lanes)) for both in woven for start in (0, lanes)]
        return sums

    def split(self, values: Value) -> list[Value]:
        """A strip's activations, by plane."""
        return [values.pick(range(plane, len(values), self.planes)) for plane in range(self.planes)]

    @abstractmethod
    def prepared_vectors(self, e: Emitter) -> int:
        """What `prepare` makes of one strip's activations."""

    @abstractmethod
    def prepare(self, e: Emitter, values: Value) -> list[Value]:
        """The strip's activations in the form that `multiply_add` takes."""

    @abstractmethod
    def operands(self, e: Emitter, row: Value, columns: Value, strip: Strip) -> list[Value]:
        """The strip's weights in the form that `multiply_add` takes."""

    @abstractmethod
    def multiply_add(self, e: Emitter, total: Value, weights: list[Value], x: list[Value]) -> Value:
        """``total`` plus each word's dot product with its activations."""


class FloatCodec(Codec):
    """f32, or bf16, which is the upper half of an f32."""

    def __init__(self, planes: int) -> None:
        self.planes = planes

    def tiles(self, target: Target) -> dict[int, int]:
        return {1: 4, target.registers // 8: 4}

    def paired(self, target: Target) -> bool:
        return self.planes == 2 and target.pair_dot

    def prepared_vectors(self, e: Emitter) -> int:
        return 1 if self.paired(e.target) else self.planes

    def widen(self, e: Emitter, row: Value, columns: Value, strip: Strip) -> list[Value]:
        """The strip's weights as one float vector a plane."""
        return self.widen_words(e.load(self.words_at(row, columns, strip), I32))

    def widen_words(self, words: Value) -> list[Value]:
        return [part.view(F32) for part in ([words] if self.planes == 1 else [words << 16, words & -0x10000])]

    def prepare(self, e: Emitter, values: Value) -> list[Value]:
        return [e.pairs(*self.split(values)).view(F32)] if self.paired(e.target) else self.split(values)

    def operands(self, e: Emitter, row: Value, columns: Value, strip: Strip) -> list[Value]:
        words = e.load(self.words_at(row, columns, strip), I32)
        return [words] if self.paired(e.target) else self.widen_words(words)

    def multiply_add(self, e: Emitter, total: Value, weights: list[Value], x: list[Value]) -> Value:
        for weight, value in zip(weights, x, strict=True):
            total = e.pair_dot(total, weight, value) if self.paired(e.target) else e.fma(weight, value, total)
        return total


class GroupedCodec(Codec):
    """Integer codes. Activations are rounded to bytes, with a scale for each word, for the integer dot."""

    def __init__(self, format: GroupedFormat) -> None:
        self.format = format
        self._parts = 1 if format.bits == 8 else 2  # vectors of bytes that a strip's codes unpack to
        self.planes = 4 * self._parts

    def tiles(self, target: Target) -> dict[int, int]:
        if target.registers == 16:  # one row is unpacked for many tokens, whose activations are operands in memory
            return {1: 4, 2: 2, 4: 1} | ({} if self._parts == 1 else {8: 1})
        return {1: 4, 2: 4, 4: 4 // self._parts if target.lanes == 4 else 4}  # NEON has no operands in memory

    def prepared_vectors(self, e: Emitter) -> int:
        return self._parts + 2

    def words_at(self, row: Value, columns: Value, strip: Strip) -> Value:
        return super().words_at(row + columns // GROUP * 2, columns, strip)

    def _mask(self, e: Emitter, strip: Strip) -> Value | None:
        return None if strip.remaining is None else e.below(strip.remaining // self.planes)

    def _words(self, e: Emitter, row: Value, columns: Value, strip: Strip) -> Value:
        return e.load(self.words_at(row, columns, strip), I32, mask=self._mask(e, strip))

    def _scales(self, e: Emitter, row: Value, strip: Strip) -> Value:
        """The scale of each word of the strip."""
        groups = max(1, e.lanes * self.planes // GROUP)
        packed = e.load_scalar(row + strip.column // GROUP * 2, ir.IntType(16 * groups))
        if e.lanes == 4:  # a widening shift, where a shuffle would take a register for its order
            return (e.splat(packed).to(I32) << 16).view(F32)
        # With the scales in every part of the vector, one shuffle within parts puts each in its lanes.
        halves = e.splat(packed, 2 * e.lanes // groups).view(I16)
        order: list[int] = []
        for lane in range(e.lanes):
            order += [len(halves), lane // 4 * 8 + lane * self.planes // GROUP]
        scales, mask = halves.pick(order).view(F32), self._mask(e, strip)
        return scales if mask is None else e.constant(0.0).unless(mask, scales)

    def prepare(self, e: Emitter, values: Value) -> list[Value]:
        planes = self.split(values)
        # Magnitudes are compared as integers, where NaN is the largest and so is not lost.
        largest = reduce(Value.maximum, [plane.view(I32) & 0x7FFFFFFF for plane in planes]).view(F32)
        scale = largest.maximum(1e-30) / float(self.format.activation_levels)
        levels = [(plane / scale + ROUNDER).view(I32) << 24 >> 24 for plane in planes]
        parts = [
            reduce(Value.__or__, [(level & 255) << 8 * i for i, level in enumerate(levels[part :: self._parts])])
            for part in range(self._parts)
        ]
        offset = reduce(Value.__add__, levels) * (0 if self._flips(e) else -self.format.zero)
        if self._parts == 2 and e.short_total().element == I16:
            offset &= 0xFFFF
        return [*(part.view(F32) for part in parts), offset.view(F32), scale]

    def multiply_add(self, e: Emitter, total: Value, weights: list[Value], x: list[Value]) -> Value:
        *parts, offset, scale = x
        if self._parts == 1:
            dots = e.byte_dot(offset.view(I32), weights[0], parts[0].view(I32))
        else:  # small codes' products are added in 16 bits, and the offset fits there too
            dots = offset.view(e.short_total().element)
            for codes, levels in zip(weights, parts, strict=False):
                dots = e.short_dot(dots, codes, levels.view(I32))
            dots = e.whole_total(dots)
        return e.fma(dots.to(F32), weights[-1] * scale, total)

    def _flips(self, e: Emitter) -> bool:
        """Whether codes are made signed by their top bit, which also takes their zero off."""
        return e.target.signed_codes and self._parts == 1


class ByteCodec(GroupedCodec):
    """int8."""

    def operands(self, e: Emitter, row: Value, columns: Value, strip: Strip) -> list[Value]:
        words = self._words(e, row, columns, strip)
        return [(words.view(I8) ^ -128).view(I32) if self._flips(e) else words, self._scales(e, row, strip)]

    def widen(self, e: Emitter, row: Value, columns: Value, strip: Strip) -> list[Value]:
        """The strip's weights as one float vector a plane. A code times a bf16 is exact, and so is every weight."""
        codes, scales = self._words(e, row, columns, strip).view(I8), self._scales(e, row, strip)
        offset, weights = scales * -float(self.format.zero), []
        for plane in range(self.planes):
            order = [len(codes) if byte else 4 * lane + plane for lane in range(e.lanes) for byte in range(4)]
            own = codes.view(I32) >> 8 * plane & 255 if e.lanes == 4 else codes.pick(order).view(I32)
            weights.append(e.fma(own.to(F32), scales, offset))
        return weights


class NibbleCodec(GroupedCodec):
    """int4 and int5. Their rows are never widened to floats, but summed in integers; see `blocks`."""

    def in_column_order(self, sums: list[Value]) -> list[Value]:
        """Reorder the vectors of a strip of a sum of rows, which are in the order of `interleave`."""
        lanes, ordered = len(sums[0]), []
        words = [even.weave(odd) for even, odd in zip(sums[::2], sums[1::2], strict=True)]  # (4, groups * 8)
        for start in range(0, self.planes * lanes, lanes):
            word = start // 8 % 4  # a vector of 16 columns also takes the next word's
            order = [i // 8 * 2 * lanes + start // GROUP * 8 + (start + i) % 8 for i in range(lanes)]
            ordered.append(words[word].pick(order, words[(word + 1) % 4]))
        return ordered

    def operands(self, e: Emitter, row: Value, columns: Value, strip: Strip) -> list[Value]:
        codes = _nibbles(e, self._words(e, row, columns, strip))
        if self.format.bits == 5:
            fifths = self._fifths(e, row, columns, strip).pick([lane // 4 for lane in range(e.lanes)])
            fifths = fifths >> e.constant([lane % 4 * 2 for lane in range(e.lanes)], I32)
            codes = [_with_fifths(nibbles, fifths, half) for half, nibbles in enumerate(codes)]
        return [*codes, self._scales(e, row, strip)]

    def interleave(self, e: Emitter, rows: list[Value], columns: Value, strip: Strip) -> list[Value]:
        """Eight vectors whose words each hold four rows' codes for one column.

        Part g of vector 2w has the even columns of word w of the strip's group g, and vector 2w + 1 the odd ones.
        """
        a, b, c, d = (self._words(e, row, columns, strip).view(I8) for row in rows)
        codes = []
        for upper in (False, True):
            first, second = a.zip(b, upper).view(I16), c.zip(d, upper).view(I16)
            codes += _nibbles(e, first.zip(second, False).view(I32)) + _nibbles(e, first.zip(second, True).view(I32))
        if self.format.bits == 4:
            return codes
        a, b, c, d = (self._fifths(e, row, columns, strip).view(I8) for row in rows)
        fifths = a.weave(b).view(I16).weave(c.weave(d).view(I16)).view(I32)
        return [_with_fifths(nibbles, fifths, bit) for bit, nibbles in enumerate(codes)]

    def chunk_scales(self, e: Emitter, row: Value, columns: Value, column: Value) -> Value:
        """The scales of a vector of groups, from that of ``column``. Past the row's last group they are zero."""
        address, mask = row + column // GROUP * 2, e.below((columns - column) // GROUP)
        # Only AVX-512 can mask 16-bit lanes, and only its vectors of scales are longer than the shortest row.
        halves = e.load(address, I16, mask=mask if e.lanes == 16 else None)
        return e.constant(0.0).unless(mask, (halves.to(I32) << 16).view(F32))

    def _fifths_at(self, row: Value, columns: Value, column: Value) -> Value:
        return self.words_at(row, columns, Strip(columns, None)) + column // 8

    def _fifths(self, e: Emitter, row: Value, columns: Value, strip: Strip) -> Value:
        """A word of fifth bits for each group of the strip."""
        groups = e.lanes // 4
        mask = None if strip.remaining is None else e.below(strip.remaining // GROUP, groups)
        return e.load(self._fifths_at(row, columns, strip.column), I32, groups, mask)


def _nibbles(e: Emitter, words: Value) -> list[Value]:
    return [words & 0x0F0F0F0F, (e.upper_nibbles(words) & 15).view(I32)]


def _with_fifths(nibbles: Value, fifths: Value, bit: int) -> Value:
    """Bytes that hold a nibble each, with one bit of each byte of ``fifths`` above it."""
    return nibbles | (fifths << 4 - bit if bit <= 4 else fifths >> bit - 4) & 0x10101010


FLOAT_CODECS = {"f32": FloatCodec(1), "bf16": FloatCodec(2)}
WIDENED_CODECS: dict[str, FloatCodec | ByteCodec] = {**FLOAT_CODECS, "int8": ByteCodec(INT8)}
NIBBLE_CODECS = {"int5": NibbleCodec(INT5), "int4": NibbleCodec(INT4)}
CODECS: dict[str, Codec] = {**WIDENED_CODECS, **NIBBLE_CODECS}
