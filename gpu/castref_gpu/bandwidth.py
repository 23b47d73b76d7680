"""Measures how fast the device can read its memory."""

import numpy as np

from castref_gpu.launch import ANY_FORMAT, Launch
from castref_gpu.runtime import cuda_runtime


class CudaBandwidth:
    def __init__(self, size: int = 2_000_000_000) -> None:
        runtime = self._runtime = cuda_runtime()
        with runtime.in_use():
            data = runtime.xp.zeros(size, np.uint8)
        arguments = {"data": data, "count": size // 16, "out": data}
        read = Launch("measure.read_memory", ANY_FORMAT, 4 * runtime.multiprocessors, 512, arguments)
        self._read, self._bytes = runtime.record([read] * 2), 2 * size

    def __call__(self) -> float:
        """The bytes that the device reads in a second."""
        return self._bytes / self._runtime.seconds(self._read)
