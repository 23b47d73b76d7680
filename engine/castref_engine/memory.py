"""Allocation for arrays that kernels stream through."""

import math
import mmap
from contextlib import suppress

import numpy as np
from numpy.typing import DTypeLike

CACHE_LINE = 64
HUGE_PAGE = 2 << 20
_SLAB = 64 << 20
LARGEST_COPIED = _SLAB // 4  # into an `Arena`, so that little of a slab goes unused


def aligned_zeros(shape: tuple[int, ...], dtype: DTypeLike = np.float32) -> np.ndarray:
    """Zeros that start on a cache line, and lie on huge pages where they are large and the system can."""
    size = math.prod(shape) * np.dtype(dtype).itemsize
    if size >= HUGE_PAGE and hasattr(mmap, "MADV_HUGEPAGE"):
        # Live rows are scattered, so with 4 KB pages nearly every one would miss the TLB.
        try:
            region = mmap.mmap(-1, size + HUGE_PAGE, flags=mmap.MAP_PRIVATE)
        except OSError as error:
            raise MemoryError(f"cannot allocate {size / 1e9:.1f} GB") from error
        raw, boundary = np.frombuffer(region, np.uint8), HUGE_PAGE
        with suppress(OSError):  # a kernel built without huge pages
            region.madvise(mmap.MADV_HUGEPAGE, -raw.ctypes.data % boundary, size)
    else:
        raw, boundary = np.zeros(size + CACHE_LINE, np.uint8), CACHE_LINE
    start = -raw.ctypes.data % boundary
    return raw[start : start + size].view(dtype).reshape(shape)


class Arena:
    """Packs arrays side by side on huge pages. A small model's matrices are each too small for one of their own."""

    def __init__(self) -> None:
        self._free = np.zeros(0, np.uint8)

    def hold(self, array: np.ndarray) -> np.ndarray:
        """A copy that starts on a cache line, or the array itself if it is so large that it has its own huge pages."""
        if array.nbytes > LARGEST_COPIED:
            return array
        if array.nbytes > len(self._free):
            self._free = aligned_zeros((_SLAB,), np.uint8)  # what is never written takes no memory
        copy = self._free[: array.nbytes].view(array.dtype).reshape(array.shape)
        copy[...] = array
        self._free = self._free[round_up(array.nbytes, CACHE_LINE) :]
        return copy


def ceil_div(count: int, size: int) -> int:
    return -(-count // size)


def round_up(value: int, multiple: int) -> int:
    return -(-value // multiple) * multiple
