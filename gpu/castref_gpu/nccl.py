"""Sums and copies between the GPUs of several ranks."""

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
        self._communicator.allReduce(*self._summed(array), self._cuda.get_current_stream().ptr)

    def add_up_at(self, array: Any, rank: int) -> None:
        self._communicator.reduce(*self._summed(array), rank, self._cuda.get_current_stream().ptr)

    def broadcast(self, array: Any, rank: int) -> None:
        place, stream = array.data.ptr, self._cuda.get_current_stream().ptr
        self._communicator.broadcast(place, place, array.nbytes, self._nccl.NCCL_UINT8, rank, stream)

    def _summed(self, array: Any) -> tuple[int, ...]:
        """The arguments that describe a sum in place: source, target, count, type and operation."""
        kind = getattr(self._nccl, f"NCCL_{array.dtype.name.upper()}")
        return array.data.ptr, array.data.ptr, array.size, kind, self._nccl.NCCL_SUM
