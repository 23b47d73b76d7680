"""cuBLAS, called directly: CuPy's own calls are refused during graph capture, and have no mixed precision."""

import ctypes
import threading
from ctypes import c_int, c_int64, c_void_p
from typing import Any

from castref_engine.errors import CastrefError
from castref_gpu.records import Array, address

_TYPES = {"float32": 0, "uint16": 14}  # CUDA_R_32F, CUDA_R_16BF
_COMPUTE_32F, _DEFAULT_ALGORITHM = 68, -1
_WORKSPACE_BYTES = 32 << 20  # what NVIDIA recommends for Hopper
_MATRIX = (c_void_p, c_int, c_int, c_int64)  # address, type, leading dimension, batch stride


class Cublas:
    def __init__(self, cupy: Any) -> None:
        try:
            from cuda.pathfinder import load_nvidia_dynamic_lib

            self._library = ctypes.CDLL(load_nvidia_dynamic_lib("cublas").abs_path)
        except (ImportError, OSError, RuntimeError) as error:
            raise CastrefError(f"cuBLAS was not found ({error}); it comes with the extra cuda12 or cuda13") from None
        self._cupy, self._handle, self._stream, self._lock = cupy, c_void_p(), None, threading.Lock()
        self._workspace = cupy.empty(_WORKSPACE_BYTES, "uint8")  # or a captured call would allocate its own
        self._gemm = self._library.cublasGemmStridedBatchedEx
        self._gemm.argtypes = (c_void_p, *[c_int] * 5, c_void_p, *_MATRIX * 2, c_void_p, *_MATRIX, *[c_int] * 3)
        self._zero, self._one = (ctypes.pointer(ctypes.c_float(value)) for value in (0, 1))
        _check(self._library.cublasCreate_v2(ctypes.byref(self._handle)))

    def matmul(self, a: Array, b: Array, out: Array, add: bool) -> None:
        """For matrices or stacks of them, as float32 or as bf16 held in uint16. Sums are float32.

        ``a`` and ``b`` may be transposed views.
        """
        # cuBLAS is column-major, where the same memory holds the transposes: out' = b' a'.
        (transpose_b, *left), (transpose_a, *right), (_, *result) = map(_describe, (b, a, out))
        sizes, batch = (out.shape[-1], out.shape[-2], a.shape[-1]), len(out) if out.ndim == 3 else 1
        with self._lock:
            if (stream := self._cupy.cuda.get_current_stream().ptr) != self._stream:
                self._stream = None  # unknown, should Ctrl-C stop the change
                _check(self._library.cublasSetStream_v2(self._handle, c_void_p(stream)))
                workspace = c_void_p(address(self._workspace)), ctypes.c_size_t(_WORKSPACE_BYTES)
                _check(self._library.cublasSetWorkspace_v2(self._handle, *workspace))
                self._stream = stream
            operands = (self._one, *left, *right, self._one if add else self._zero, *result)
            _check(
                self._gemm(
                    self._handle, transpose_b, transpose_a, *sizes, *operands, batch, _COMPUTE_32F, _DEFAULT_ALGORITHM
                )
            )


def _describe(array: Array) -> tuple[int, ...]:
    """Whether it is transposed, then the fields of `_MATRIX`."""
    *batch, down, across = (stride // array.itemsize for stride in array.strides)
    rows, columns = array.shape[-2:]
    transposed = across != 1 and columns > 1
    leading = max(across, rows) if transposed else max(down, columns)
    return int(transposed), address(array), _TYPES[array.dtype.name], leading, batch[0] if batch else 0


def _check(status: int) -> None:
    if status:
        raise RuntimeError(f"cuBLAS failed with status {status}")
