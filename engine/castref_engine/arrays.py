"""What lets one function work on NumPy's arrays and on CuPy's. Most of NumPy's functions take either as they are."""

import sys
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from castref_engine.memory import aligned_zeros

DEVICE_VALUES = 1 << 24  # of a piece on a device: enough to hide its launches, and little beside a card's memory


def is_on_host(array: Any) -> bool:
    return isinstance(array, np.ndarray | np.generic)


def module_of(array: Any) -> Any:
    """``numpy`` or ``cupy``, whichever makes arrays where this one is."""
    return np if is_on_host(array) else sys.modules["cupy"]


def on_host(array: Any) -> np.ndarray:
    return array if is_on_host(array) else array.get()


def beside(other: Any, array: Any) -> Any:
    """``array``, where ``other`` is."""
    return module_of(other).asarray(array)


def zeros_beside(other: Any, shape: tuple[int, ...], dtype: DTypeLike) -> Any:
    """`aligned_zeros`, where ``other`` is."""
    return aligned_zeros(shape, dtype) if is_on_host(other) else module_of(other).zeros(shape, dtype)


def row_pieces(xp: Any, rows: int, columns: int, cached: int) -> list[slice]:
    """Runs of rows to work on in turn. On the host each has about ``cached`` values, so that it stays in the cache."""
    step = max(1, (cached if xp is np else DEVICE_VALUES) // columns)
    return [slice(start, min(start + step, rows)) for start in range(0, rows, step)]


def sum_products(first: Any, *others: Any, axis: int) -> Any:
    """The product of (rows, columns) arrays, summed over an axis. CuPy's einsum would make a matrix of each sum."""
    if is_on_host(first):
        return np.einsum(f"ij{',ij' * len(others)}->{'ji'[axis]}", first, *others)
    for other in others:
        first = first * other
    return first.sum(axis=axis)
