"""Measures how fast threads can read memory: the limit that decoding is compared with."""

from __future__ import annotations

import time
from typing import NamedTuple

import numpy as np

from castref_engine.cpu.runtime.records import Packed, share
from castref_engine.cpu.runtime.team import Launch, Program, Team
from castref_engine.cpu.simd.primitive import Address, primitive
from castref_engine.cpu.simd.vectors import I32, Emitter, Value, Variable
from castref_engine.memory import CACHE_LINE, aligned_zeros

_STREAMS, _AHEAD = 8, 2048  # the fastest plain read that we found: several streams, each prefetched


@primitive
def read_streams(e: Emitter, data: Address, size: Value, out: Address) -> None:
    seen, part = Variable(e.constant(0, I32)), size // _STREAMS
    with e.loop(part, CACHE_LINE) as offset:
        for stream in range(_STREAMS):
            e.prefetch(data + part * stream + offset + _AHEAD)
            for within in range(0, CACHE_LINE, e.target.vector_bytes):
                seen.value = seen.value ^ e.load(data + part * stream + offset + within, I32)
    e.store(out, seen.value)


class _Read(NamedTuple):
    data: int
    size: int
    out: int  # a line for each thread, so that the compiler cannot drop the loads


def _read(arguments: Packed, thread: int, threads: int) -> None:
    args = arguments[0]
    start, stop = share(args.size, thread, threads, _STREAMS * CACHE_LINE)
    read_streams(args.data + start, stop - start, args.out + thread * CACHE_LINE)


class CpuBandwidth:
    def __init__(self, threads: int, size: int = 1_000_000_000 // 512 * 512) -> None:
        self._data, self._out = aligned_zeros((size,), np.uint8), aligned_zeros((threads, CACHE_LINE), np.uint8)
        self._data[:] = 1  # untouched pages would all be the same page of zeros
        self._program = Program([Launch("read", _read, _Read(self._data.ctypes.data, size, self._out.ctypes.data))])
        self._team = Team(threads)

    def __call__(self) -> float:
        """Bytes a second, over one pass."""
        started = time.perf_counter()
        self._team.run(self._program)
        return len(self._data) / (time.perf_counter() - started)
