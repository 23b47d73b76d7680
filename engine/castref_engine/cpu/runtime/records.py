"""Lays out a kernel's arguments in memory once, so that a token costs one call and no conversion.

A record is a NamedTuple of integers, floats, arrays, other records and `Packed` records. Compiled code sees
an array as a bare pointer, and checks no bounds.
"""

from collections.abc import Iterator
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from numba import from_dtype, njit, types

from castref_engine.cpu.runtime.pointers import at
from castref_engine.memory import CACHE_LINE, aligned_zeros, round_up

# For small functions that kernels call. They allocate nothing and raise nothing.
_OPTIONS = {"error_model": "numpy", "no_cpython_wrapper": True, "no_cfunc_wrapper": True, "_nrt": False}
helper = njit(**_OPTIONS)
inlined_helper = njit(forceinline=True, **_OPTIONS)  # a call would copy every field of a record

_ROW_MULTIPLE = 128  # the longest strip of any format


class Rows(NamedTuple):
    """A float32 buffer of one row a token. Rows are padded, so that vector loops may run past their end."""

    data: np.ndarray  # (rows, stride)
    stride: int

    @classmethod
    def zeros(cls, rows: int, columns: int) -> "Rows":
        # The extra line keeps rows of a power-of-two length from all falling into the same cache sets.
        stride = round_up(columns, _ROW_MULTIPLE) + CACHE_LINE // 4
        return cls(aligned_zeros((rows, stride)), stride)

    def starting_at(self, column: int) -> "Rows":
        return Rows(self.data[:, column:], self.stride)


@helper
def row(rows: Rows, index: int) -> np.ndarray:
    return at(rows.data, index * rows.stride)


@helper
def share(count: int, thread: int, threads: int, multiple: int) -> tuple[int, int]:
    """The range of ``count`` items that a thread owns. It starts on a multiple, and may be empty."""
    blocks = (count + multiple - 1) // multiple
    start, stop = blocks * thread // threads * multiple, blocks * (thread + 1) // threads * multiple
    return start, min(stop, count)


def padded(vector: np.ndarray | None) -> np.ndarray:
    """A float32 copy that vector loops may read past the end of. A record cannot hold None, so that becomes empty."""
    vector = np.zeros(0) if vector is None else vector
    copy = Rows.zeros(1, len(vector)).data[0]
    copy[: len(vector)] = vector
    return copy


class Packed:
    """Records of one type, one after another in 8-byte words. It keeps what they point to alive."""

    def __init__(self, *records: Any) -> None:
        self.records = records
        self._words = np.array([word for record in records for word in self._flatten(record)], np.int64)
        self.address = self._words.ctypes.data

    @cached_property
    def type(self) -> types.Type:
        return types.CPointer(_type_of(self.records[0]))

    def _flatten(self, value: Any) -> Iterator[int]:
        if isinstance(value, tuple):
            for field in value:
                yield from self._flatten(field)
        elif isinstance(value, Packed):
            yield value.address
        elif isinstance(value, np.ndarray):
            yield value.ctypes.data
        else:
            yield np.float64(value).view(np.int64).item() if isinstance(value, float) else int(value)

    def __getitem__(self, index: int) -> Any:
        return self.records[index]


def _type_of(value: Any) -> types.Type:
    if isinstance(value, tuple):
        return types.NamedTuple([_type_of(field) for field in value], type(value))
    if isinstance(value, Packed):
        return value.type
    if isinstance(value, np.ndarray):
        return types.CPointer(from_dtype(value.dtype))
    return types.float64 if isinstance(value, float) else types.int64
