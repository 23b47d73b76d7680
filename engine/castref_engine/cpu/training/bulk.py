"""Kernels over whole arrays, for the trainer. Each is an emitter that Python calls with arrays and numbers."""

from __future__ import annotations

import functools
import inspect
import math
import struct
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np
from numba import int64

from castref_engine.cpu.runtime.compiler import compile_kernel
from castref_engine.cpu.runtime.team import Team
from castref_engine.cpu.simd.functions import exp, lanes_maximum, lanes_sum
from castref_engine.cpu.simd.primitive import Address, primitive
from castref_engine.cpu.simd.vectors import BYTE_POINTER, F32, I32, I64, Emitter, Value, Variable

Number = Value  # a parameter annotated so takes a Python float, and arrives in every lane
BULK_KERNELS: dict[str, Bulk] = {}


class Worker(NamedTuple):
    thread: Value
    threads: Value

    def share(self, count: Value) -> tuple[Value, Value]:
        """The end and the start of this thread's part of ``count`` items."""
        return count * (self.thread + 1) // self.threads, count * self.thread // self.threads

    def items(self, e: Emitter, count: Value) -> Any:
        """Emit a loop over this thread's share of ``count`` items."""
        stop, start = self.share(count)
        return e.loop(stop, 1, start)


class Bulk:
    """Decorates ``emit(emitter, worker, ...)``, in a module that postpones annotations. It checks no bounds.

    Parameters are an `Address`, a `Value` (an integer), a `Number`, or a `str` that the kernel is compiled for.
    """

    def __init__(self, emit: Callable[..., None]) -> None:
        self.emit, self.name = emit, emit.__name__
        self.kinds = [parameter.annotation for parameter in inspect.signature(emit).parameters.values()][2:]
        self._layout = struct.Struct("".join({"Number": "f4x", "str": ""}.get(kind, "q") for kind in self.kinds))
        BULK_KERNELS[self.name] = self

    def __call__(self, team: Team, *arguments: Any) -> None:
        constants = [value for kind, value in zip(self.kinds, arguments, strict=True) if kind == "str"]
        fields = (_field(value) for value in arguments if not isinstance(value, str))
        team.run_one(_compiled(" ".join([self.name, *constants])), self._layout.pack(*fields))


def _field(value: Any) -> Any:
    return value.ctypes.data if isinstance(value, np.ndarray) else value


@primitive
def run_bulk(e: Emitter, kernel: str, words: Address, thread: Value, threads: Value) -> None:
    name, *constants = kernel.split()
    arguments: list[Any] = []
    for kind in BULK_KERNELS[name].kinds:
        if kind == "str":
            arguments.append(constants.pop(0))
            continue
        field = e.load_scalar(words, {"Address": BYTE_POINTER, "Value": I64, "Number": F32}[kind])
        arguments.append(e.splat(field) if kind == "Number" else field)
        words += 8
    BULK_KERNELS[name].emit(e, Worker(thread, threads), *arguments)


@functools.cache
def _compiled(kernel: str) -> int:
    def bulk(words: int, thread: int, threads: int) -> None:
        run_bulk(kernel, words, thread, threads)

    return compile_kernel(bulk, int64, int64, int64, variant=kernel.replace(" ", "_").replace("+", "")).address


class Span(NamedTuple):
    """One vector's worth of a row of floats. Lanes past the row's end read as zero, and are not written."""

    e: Emitter
    column: Value
    mask: Value | None

    def get(self, row: Value) -> Value:
        return self.e.load(row + self.column * 4, F32, mask=self.mask)

    def put(self, row: Value, values: Value) -> Value:
        self.e.store(row + self.column * 4, values, self.mask)
        return values

    def add(self, row: Value, values: Value) -> None:
        self.put(row, self.get(row) + values)

    def inside(self, values: Value, other: float = 0) -> Value:
        """The vector, with ``other`` in the lanes past the row's end."""
        return values if self.mask is None else self.e.constant(other, values.element).unless(self.mask, values)

    @property
    def columns(self) -> Value:
        return self.e.splat(self.column.to(I32)) + self.e.constant(range(self.e.lanes), I32)


def spans(e: Emitter, count: Value) -> Iterator[Span]:
    """Emit the caller's loop body for whole vectors, and again for a short last one."""
    whole = count // e.lanes * e.lanes
    with e.loop(whole, e.lanes) as column:
        yield Span(e, column, None)
    with e.when(whole < count):
        yield Span(e, whole, e.below(count - whole))


def total(e: Emitter, count: Value, term: Callable[[Span], Value]) -> Value:
    """The sum of a term over a row, in every lane."""
    sums = Variable(e.constant(0.0))
    for span in spans(e, count):
        sums.value += span.inside(term(span))
    return lanes_sum(e, sums.value)


def row_of(row: Value, size: Value, *arrays: Value) -> list[Value]:
    return [array + row * size * 4 for array in arrays]


def exponentials(e: Emitter, logits: Value, size: Value, out: Value) -> tuple[Value, Value]:
    """Write ``exp(logits - largest)``. Returns the largest logit and the sum."""
    largest = Variable(e.constant(-math.inf))
    for span in spans(e, size):
        largest.value = largest.value.maximum(span.inside(span.get(logits), -math.inf))
    top = lanes_maximum(e, largest.value)
    return top, total(e, size, lambda span: span.put(out, exp(e, span.get(logits) - top)))


def softmax_row(e: Emitter, logits: Value, size: Value, out: Value) -> tuple[Value, Value]:
    """Write the probabilities, which may replace the logits. Returns what `exponentials` does."""
    top, weight = exponentials(e, logits, size, out)
    scale = e.constant(1.0) / weight
    for span in spans(e, size):
        span.put(out, span.get(out) * scale)
    return top, weight
