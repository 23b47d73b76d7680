"""All that castref asks of CuPy and the driver: memory, launches and graphs."""

import ctypes
import functools
import os
import sys
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np

from castref_engine.errors import CastrefError
from castref_gpu.cublas import Cublas
from castref_gpu.launch import ANY_FORMAT, Defines, Launch, source
from castref_gpu.records import Array

_INSTALL = "`pip install '.[cuda12]'` in castref's checkout, or `'castref[cuda12] @ git+URL'` (cuda13 for CUDA 13)"
_MAX_SHARED_OPT_IN = 97  # CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN
_MEMORY_KILOHERTZ, _MEMORY_BUS_BITS, _CAN_COOPERATE = 36, 37, 95  # likewise
_COOPERATIVE, _PROGRAMMATIC_STREAM_SERIALIZATION = 2, 6  # of CUlaunchAttributeID
_STATIC_SHARED = 5120  # bytes that are left for what a kernel declares itself


class _Attribute(ctypes.Structure):
    _fields_ = (("id", ctypes.c_int64), ("value", ctypes.c_int * 16))


class _LaunchConfig(ctypes.Structure):
    _fields_ = (
        ("sizes", ctypes.c_uint * 7),  # grid, block, shared memory
        ("stream", ctypes.c_void_p),
        ("attributes", ctypes.POINTER(_Attribute)),
        ("count", ctypes.c_uint),
    )


class Runtime:
    """The current CUDA device. Work goes to CuPy's current stream."""

    max_threads = 1024

    def __init__(self, cupy: Any) -> None:
        self.xp, self.process = cupy, os.getpid()
        device = cupy.cuda.Device()
        self.name = cupy.cuda.runtime.getDeviceProperties(device.id)["name"].decode()
        capability = int(device.compute_capability)
        if capability < 80:
            raise CastrefError(f"the {self.name} has compute capability {capability / 10}, under 8.0; use --device cpu")
        self.multiprocessors = device.attributes["MultiProcessorCount"]

        def attribute(number: int) -> int:
            return cupy.cuda.runtime.deviceGetAttribute(number, device.id)

        self.max_shared = attribute(_MAX_SHARED_OPT_IN) - _STATIC_SHARED
        self.bandwidth = 2e3 * attribute(_MEMORY_KILOHERTZ) * attribute(_MEMORY_BUS_BITS) / 8  # rated bytes a second
        self.copy_engine = capability >= 90  # whether the ring of ring.cuh is filled by bulk copies
        self.cached_weights = False  # for a benchmark of all but memory: kernels read a few rows over and over
        self.cooperative = bool(attribute(_CAN_COOPERATE))
        # Graphs can hold overlapping launches from CUDA 12.3 on.
        self.overlap = capability >= 90 and cupy.cuda.runtime.driverGetVersion() >= 12030
        self._driver = _open_driver()
        self._kernels: dict[tuple[str, int, Defines], Any] = {}
        self._graph_pools: dict[Any, weakref.ref] = {}  # each with its graph

    @functools.cached_property
    def _cublas(self) -> Cublas:
        return Cublas(self.xp)

    def free_bytes(self) -> int:
        """After giving back all memory that no array or graph uses."""
        self._free_graph_pools()
        self.xp.get_default_memory_pool().free_all_blocks()
        return self.xp.cuda.runtime.memGetInfo()[0]

    def _free_graph_pools(self) -> None:
        """A CuPy pool that is simply dropped can keep its memory for good, so each is held until it is empty."""
        for pool, graph in self._graph_pools.copy().items():
            if graph() is None:
                pool.free_all_blocks()
                if not pool.total_bytes():
                    self._graph_pools.pop(pool, None)

    def pinned(self, words: int) -> np.ndarray:
        """Host memory that kernels read and write in place."""
        array = np.frombuffer(self.xp.cuda.alloc_pinned_memory(8 * words), np.int64, words)
        array[:] = 0
        return array

    def download(self, array: Array, pinned: bool = False) -> np.ndarray:
        """``pinned`` spares the driver a copy, in memory that is slow to get the first time."""
        if not (pinned and array.size):
            return array.get()
        memory = self.xp.cuda.alloc_pinned_memory(array.nbytes)
        return array.get(out=np.frombuffer(memory, array.dtype, array.size).reshape(array.shape))

    def synchronise(self) -> None:
        self.xp.cuda.get_current_stream().synchronize()

    def matmul(self, a: Array, b: Array, out: Array, add: bool = False) -> None:
        """``out = a @ b``, or ``+=``; see `Cublas.matmul`."""
        self._cublas.matmul(a, b, out, add)

    def kernel(self, launch: Launch) -> Any:
        defines = (
            *launch.defines,
            ("BULK_COPIES", int(self.copy_engine)),
            ("CACHED_WEIGHTS", int(self.cached_weights)),
        )
        key = launch.kernel, launch.format, defines
        if key not in self._kernels:
            file, name = launch.kernel.split(".")
            kernel = self.xp.RawKernel(source(file, launch.format, defines), name, options=("--std=c++17",))
            kernel.max_dynamic_shared_size_bytes = self.max_shared + min(_STATIC_SHARED - kernel.shared_size_bytes, 0)
            self._kernels[key] = kernel
        if launch.shared > self.max_shared:
            raise CastrefError(f"the model is too wide for the shared memory of the {self.name}; use --device cpu")
        return self._kernels[key]

    def launch(self, launch: Launch) -> None:
        packed = launch.packed()
        struct = np.frombuffer(packed, [("words", np.int64, (len(packed) // 8,))])
        self.kernel(launch)((launch.blocks,), (launch.threads,), (struct,), shared_mem=launch.shared)

    def _launch_with(self, attribute_id: int, launch: Launch) -> None:
        """CuPy passes no launch attributes, so this goes to the driver."""
        attribute = _Attribute(attribute_id, (1,))
        sizes = (launch.blocks, 1, 1, launch.threads, 1, 1, launch.shared)
        config = _LaunchConfig(sizes, self.xp.cuda.get_current_stream().ptr, ctypes.pointer(attribute), 1)
        function, arguments = ctypes.c_void_p(self.kernel(launch).kernel.ptr), (ctypes.c_char_p * 1)(launch.packed())
        if status := self._driver.cuLaunchKernelEx(ctypes.byref(config), function, arguments, None):
            raise RuntimeError(f"launching {launch.kernel} failed with CUDA error {status}")

    def record(self, launches: Sequence[Launch]) -> Callable[[], None]:
        """A function that replays the launches as one graph. Their kernels must call ``await_previous``."""
        for launch in launches:  # kernels can share a multiprocessor only if they split its memory alike
            self.kernel(launch).preferred_shared_memory_carveout = 100 if self.overlap else -1

        def run() -> None:
            for launch in launches:
                if launch.cooperative:
                    self._launch_with(_COOPERATIVE, launch)
                elif self.overlap and launch.overlaps:
                    self._launch_with(_PROGRAMMATIC_STREAM_SERIALIZATION, launch)
                else:
                    self.launch(launch)

        return self.capture(run)

    def capture(self, work: Callable[[], object]) -> Callable[[], None]:
        """A function that replays what ``work`` asks of the device. Arrays that it allocates stay reserved."""
        self._free_graph_pools()
        cuda = self.xp.cuda
        stream, pool = cuda.Stream(non_blocking=True), cuda.MemoryPool()
        with stream, cuda.using_allocator(pool.malloc):
            stream.begin_capture()
            try:
                work()
            finally:
                graph = stream.end_capture()
        replay = functools.partial(_replay, graph, work)
        self._graph_pools[pool] = weakref.ref(replay)
        return replay

    def seconds(self, work: Callable[[], None]) -> float:
        """How long the device takes over ``work``."""
        start, stop = self.xp.cuda.Event(), self.xp.cuda.Event()
        # The device idles while the host submits the work.
        self.launch(Launch("measure.idle", ANY_FORMAT, 1, 32, {"nanoseconds": 100_000}))
        start.record()
        work()
        stop.record()
        stop.synchronize()
        return self.xp.cuda.get_elapsed_time(start, stop) / 1e3

    @contextmanager
    def in_use(self) -> Iterator[None]:
        """Turns what can go wrong with a working device into errors that say what to do."""
        if os.getpid() != self.process:
            raise CastrefError("CUDA does not survive a fork; load the model in a spawned process instead")
        try:
            yield
        except self.xp.cuda.memory.OutOfMemoryError as error:
            raise CastrefError(
                f"the {self.name} is out of memory; use a shorter context or a smaller format"
            ) from error


def _open_driver() -> ctypes.CDLL:
    return ctypes.CDLL("nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1")


def _replay(graph: Any, kept: object) -> None:
    graph.launch()


@functools.cache
def cuda_runtime() -> Runtime:
    """The runtime, once a kernel has been seen to compile; otherwise an error that says what is missing."""
    try:
        import cupy
    except ImportError as error:
        raise CastrefError(f"CUDA needs CuPy, which cannot be imported ({_brief(error)}); run {_INSTALL}") from None
    try:
        cupy.cuda.runtime.getDeviceCount()
        runtime = Runtime(cupy)
    except (RuntimeError, OSError) as error:
        raise CastrefError(
            f"CuPy finds no usable GPU ({_brief(error)}); install NVIDIA's driver, or use --device cpu"
        ) from None
    try:
        runtime.kernel(Launch("measure.stamp", ANY_FORMAT, 1, 32, {"nanoseconds": None}))
    except Exception as error:  # CuPy raises several types for a library or header that it cannot find
        raise CastrefError(f"CuPy cannot compile kernels ({_brief(error)}); NVRTC comes with {_INSTALL}") from None
    return runtime


def _brief(error: Exception) -> str:
    return next((line for line in str(error).splitlines() if line.strip("= ")), type(error).__name__)[:200]
