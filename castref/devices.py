"""Chooses the device, once, and makes what runs on it. Each is imported only if used."""

import importlib.util
import warnings
from collections.abc import Callable
from typing import Any

from castref_engine.checkpoint.base import Checkpoint
from castref_engine.errors import CastrefError, CastrefWarning, check_choice, check_integer
from castref_engine.feedforward import FeedForwardWeights
from castref_engine.host import MAX_THREADS, usable_cores
from castref_engine.interface import Decoder
from castref_engine.kvcache import KV_DTYPES
from castref_engine.world import ALONE, World

DEVICES = ("auto", "cpu", "cuda")


def choose_device(device: str, threads: int | None = None, world: World = ALONE) -> str:
    """Returns "cpu" or "cuda". With CuPy installed but not working, "auto" warns that it takes the CPU."""
    check_choice("device", device, DEVICES)
    if threads is not None:
        check_integer("threads", threads, 1, MAX_THREADS)
    if device == "cpu" or (device == "auto" and importlib.util.find_spec("cupy") is None):
        return "cpu"
    from castref_gpu.nccl import take_card
    from castref_gpu.runtime import cuda_runtime

    if world.size > 1:
        take_card(world)
    try:
        cuda_runtime()
    except CastrefError as error:
        if device == "cuda":
            raise
        warnings.warn(f"running on the CPU, because {error}", CastrefWarning, stacklevel=2)
        return "cpu"
    return "cuda"


def open_decoder(
    checkpoint: Checkpoint, device: str, threads: int | None, context: int | None, world: World, kv_dtype: str = "auto"
) -> Decoder:
    check_choice("kv_dtype", kv_dtype, KV_DTYPES)
    if choose_device(device, threads) == "cuda":
        if kv_dtype != "auto":
            raise CastrefError(f"CUDA has no {kv_dtype} KV cache; add --device cpu, or leave out --kv-dtype")
        if world.size > 1:
            raise CastrefError("ranks share a model's decoding only on the CPU; add --device cpu, or start one")
        from castref_gpu.decoder import CudaDecoder

        return CudaDecoder(checkpoint, context)
    from castref_engine.cpu.decoder import CpuDecoder
    from castref_engine.cpu.simd.target import HOST

    if HOST.name == "generic":
        message = "this process has neither AVX2 nor ARM's dot products, so the kernels are several times slower"
        warnings.warn(f"{message}; on an ARM machine, use an ARM build of Python", CastrefWarning, stacklevel=2)
    return CpuDecoder(checkpoint, threads, context, world, kv_dtype)


def open_feed_forward(layers: list[FeedForwardWeights], device: str, threads: int | None) -> Any:
    """A `CpuFeedForward`, or its twin on CUDA."""
    if device == "cuda":
        from castref_gpu.feedforward import CudaFeedForward

        return CudaFeedForward(layers)
    from castref_engine.cpu.feedforward import CpuFeedForward

    return CpuFeedForward(layers, threads or usable_cores())


def open_bandwidth(device: str, threads: int | None) -> Callable[[], float]:
    """A function that reads a large buffer once, and returns bytes a second."""
    if device == "cuda":
        from castref_gpu.bandwidth import CudaBandwidth

        return CudaBandwidth()
    from castref_engine.cpu.kernels.bandwidth import CpuBandwidth

    return CpuBandwidth(threads or usable_cores())
