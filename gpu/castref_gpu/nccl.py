"""Sums between the GPUs of several ranks."""

import socket
from contextlib import suppress
from typing import Any

from castref_engine.errors import CastrefError
from castref_engine.world import World


def take_card(world: World) -> None:
    """Give each rank on a machine its own GPU, before any other use of CUDA. A scheduler may have done so already."""
    with suppress(ImportError, RuntimeError):  # `cuda_runtime` says what is missing
        import cupy

        cupy.cuda.Device(world.local_rank % cupy.cuda.runtime.getDeviceCount()).use()


class Nccl:
    def __init__(self, world: World) -> None:
        import cupy

        try:
            from cupy.cuda import nccl

            self._nccl, self._cuda, token = nccl, cupy.cuda, nccl.get_unique_id()
        except (ImportError, AttributeError, RuntimeError) as error:
            raise CastrefError(
                f"several GPUs need NCCL ({error}); run `pip install nvidia-nccl-cu12`, or -cu13"
            ) from None
        cards = world.gather((socket.gethostname(), cupy.cuda.Device().pci_bus_id))
        if len(set(cards)) < world.size:
            raise CastrefError("two ranks have the same GPU; start one rank for each, or use --device cpu")
        self._communicator = nccl.NcclCommunicator(world.size, world.first(token), world.rank)

    def add_up(self, array: Any) -> None:
        kind = {"float32": self._nccl.NCCL_FLOAT32, "int64": self._nccl.NCCL_INT64}[array.dtype.name]
        place, stream = array.data.ptr, self._cuda.get_current_stream().ptr
        self._communicator.allReduce(place, place, array.size, kind, self._nccl.NCCL_SUM, stream)
