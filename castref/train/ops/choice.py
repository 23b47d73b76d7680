"""Opens the operations of a device. Each device's code is imported only if it is used."""

from castref.train.ops.plain import Ops
from castref_engine.host import usable_cores


def open_ops(device: str, threads: int | None = None) -> Ops:
    """The trainer's operations on "cpu" or "cuda"."""
    if device == "cuda":
        from castref.train.ops.cuda import CudaOps
        from castref_gpu.runtime import cuda_runtime

        return CudaOps(cuda_runtime())
    from castref.train.ops.cpu import CpuOps

    return CpuOps(threads or usable_cores())
