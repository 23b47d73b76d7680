"""How each weight format of `checkpoint.formats` is read in registers.

A *step* is one vector of 32-bit words of a row. A word holds one or more consecutive weights, and *plane* p of a
step is the vector of every word's p-th weight. Working by planes needs shifts and masks but no shuffles, so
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


class Step(NamedTuple):
    column: Value  # its first column
    remaining: Value | None  # the columns that are left, if they do not fill it


class Codec(ABC):
    """Emits the reading of rows whose length is a multiple of `GROUP`."""

    planes: int
    tile_tokens: dict[int, int]  # by the processor's registers: the tokens that a dot tile has room for

    def steps(self, e: Emitter, stop: Value, start: Value | None = None, multiple: int = GROUP) -> Iterator[Step]:
        """Emit the caller's loop body for whole steps, and again for a short last one if there can be one."""
        size = self.planes * e.lanes
        whole = stop // size * size
        with e.loop(whole, size, start) as column:
            yield Step(column, None)
        if multiple % size:
            with e.when(whole < stop):
                yield Step(whole, stop - whole)

    def words_at(self, row: Value, columns: Value, step: Step) -> Value:
        return row + step.column // self.planes * 4

    def prefetch_rest(self, e: Emitter, row: Value, columns: Value) -> None:  # noqa: B027
        """Prefetch the lines of a row on which no step's words start."""

    def paired(self, target: Target) -> bool:
        """Whether products go two at a time through `Emitter.pair_dot`, which rounds the activations to bf16."""
        return False

    def split(self, values: Value) -> list[Value]:
        """A step's activations, by plane."""
        return [values.pick(range(plane, len(values), self.planes)) for plane in range(self.planes)]

    @abstractmethod
    def prepared_vectors(self, e: Emitter) -> int:
        """What `prepare` makes of one step's activations."""

    @abstractmethod
    def widen(self, e: Emitter, row: Value, columns: Value, step: Step) -> list[Value]:
        """The step's weights, exactly, as one float vector a plane."""

    @abstractmethod
    def prepare(self, e: Emitter, values: Value) -> list[Value]:
        """The step's activations in the form that `multiply_add` takes."""

    @abstractmethod
    def operands(self, e: Emitter, row: Value, columns: Value, step: Step) -> list[Value]:
        """The step's weights in the form that `multiply_add` takes."""

    @abstractmethod
    def multiply_add(self, e: Emitter, total: Value, weights: list[Value], x: list[Value]) -> Value:
        """``total`` plus each word's dot product with its activations."""


class FloatCodec(Codec):
    """f32, or bf16, which is the upper half of an f32."""

    def __init__(self, planes: int) -> None:
        self.planes, self.tile_tokens = planes, {16: 2, 32: 4}

    def paired(self, target: Target) -> bool:
        return self.planes == 2 and target.pair_dot

    def prepared_vectors(self, e: Emitter) -> int:
        return 1 if self.paired(e.target) else self.planes

    def widen(self, e: Emitter, row: Value, columns: Value, step: Step) -> list[Value]:
        return self.widen_words(e.load(self.words_at(row, columns, step), I32))

    def widen_words(self, words: Value) -> list[Value]:
        return [part.view(F32) for part in ([words] if self.planes == 1 else [words << 16, words & -0x10000])]

    def prepare(self, e: Emitter, values: Value) -> list[Value]:
        return [e.pairs(*self.split(values)).view(F32)] if self.paired(e.target) else self.split(values)

    def operands(self, e: Emitter, row: Value, columns: Value, step: Step) -> list[Value]:
        words = e.load(self.words_at(row, columns, step), I32)
        return [words] if self.paired(e.target) else self.widen_words(words)

    def multiply_add(self, e: Emitter, total: Value, weights: list[Value], x: list[Value]) -> Value:
        for weight, value in zip(weights, x, strict=True):
            total = e.pair_dot(total, weight, value) if self.paired(e.target) else e.fma(weight, value, total)
        return total


class GroupedCodec(Codec):
    """Integer codes. Activations are rounded to bytes, with a scale for each word, for the integer dot."""

    def __init__(self, format: GroupedFormat) -> None:
        self.format = format
        self._parts = 1 if format.bits == 8 else 2  # vectors of bytes that a step's codes unpack to
        self.planes = 4 * self._parts
        self.tile_tokens = {16: 1, 32: 4}

    def prepared_vectors(self, e: Emitter) -> int:
        return self._parts + 2

    def words_at(self, row: Value, columns: Value, step: Step) -> Value:
        return super().words_at(row + columns // GROUP * 2, columns, step)

    def prefetch_rest(self, e: Emitter, row: Value, columns: Value) -> None:
        with e.loop(columns // GROUP * 2, CACHE_LINE) as offset:
            e.prefetch(row + offset)
        e.prefetch(self.words_at(row, columns, Step(columns - 1, None)))
        if self.format.bits == 5:
            with e.loop(columns // 8, CACHE_LINE) as offset:
                e.prefetch(self.fifths_at(row, columns, offset * 8))
            e.prefetch(self.fifths_at(row, columns, columns - 1))

    def fifths_at(self, row: Value, columns: Value, column: Value) -> Value:
        return self.words_at(row, columns, Step(columns, None)) + column // 8

    def _codes(self, e: Emitter, row: Value, columns: Value, step: Step, words: Value) -> list[Value]:
        """The step's codes, one to a byte: all of them, or those of the even columns and those of the odd."""
        if self._parts == 1:
            return [words]
        even, odd = words & 0x0F0F0F0F, words >> 4 & 0x0F0F0F0F
        if self.format.bits == 4:
            return [even, odd]
        groups = e.lanes // 4
        mask = None if step.remaining is None else e.below(step.remaining // GROUP, groups)
        fifths = e.load(self.fifths_at(row, columns, step.column), I32, groups, mask)
        fifths = fifths.pick([lane // 4 for lane in range(e.lanes)])
        fifths = fifths >> e.constant([lane % 4 * 2 for lane in range(e.lanes)], I32)
        return [even | fifths << 4 & 0x10101010, odd | fifths << 3 & 0x10101010]

    def _load(self, e: Emitter, row: Value, columns: Value, step: Step) -> tuple[Value, Value]:
        """The step's words, and each word's scale."""
        mask = None if step.remaining is None else e.below(step.remaining // self.planes)
        words = e.load(self.words_at(row, columns, step), I32, mask=mask)
        groups = max(1, e.lanes * self.planes // GROUP)
        # With the scales in every part of the vector, one shuffle within parts puts each in its lanes.
        packed = e.load_scalar(row + step.column // GROUP * 2, ir.IntType(16 * groups))
        halves = e.splat(packed, 2 * e.lanes // groups).view(I16)
        order: list[int] = []
        for lane in range(e.lanes):
            order += [len(halves), lane // 4 * 8 + lane * self.planes // GROUP]
        scales = halves.pick(order).view(F32)
        return words, scales if mask is None else e.constant(0.0).unless(mask, scales)

    def widen(self, e: Emitter, row: Value, columns: Value, step: Step) -> list[Value]:
        words, scales = self._load(e, row, columns, step)
        bits, weights = self.format.bits, []
        parts = self._codes(e, row, columns, step, words) if bits == 5 else [words]
        for upper in (False, True):
            for shift in range(0, 16, 4 if bits == 4 else 8):
                for part in parts:
                    # Under this exponent the code's lowest bit, where it lies, is worth one.
                    half, exponent = part >> 16 if upper else part, 23 - shift
                    raised = (half & ((1 << bits) - 1 << shift) | (127 + exponent << 23)).view(F32)
                    weights.append((raised - float(2**exponent + self.format.zero)) * scales)
        return weights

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
        return [*(part.view(F32) for part in parts), offset.view(F32), scale]

    def operands(self, e: Emitter, row: Value, columns: Value, step: Step) -> list[Value]:
        words, scales = self._load(e, row, columns, step)
        if self._parts == 2:
            return [*self._codes(e, row, columns, step, words), scales]
        return [(words.view(I8) ^ -128).view(I32) if self._flips(e) else words, scales]

    def multiply_add(self, e: Emitter, total: Value, weights: list[Value], x: list[Value]) -> Value:
        *parts, offset, scale = x
        dots = offset.view(I32)
        for codes, levels in zip(weights, parts, strict=False):
            dots = e.byte_dot(dots, codes, levels.view(I32))
        return e.fma(dots.to(F32), weights[-1] * scale, total)

    def _flips(self, e: Emitter) -> bool:
        """Whether codes are made signed by their top bit, which also takes their zero off."""
        return e.target.signed_codes and self._parts == 1


FLOAT_CODECS = {"f32": FloatCodec(1), "bf16": FloatCodec(2)}
GROUPED_CODECS = {format.name: GroupedCodec(format) for format in (INT8, INT5, INT4)}
CODECS: dict[str, Codec] = {**FLOAT_CODECS, **GROUPED_CODECS}
