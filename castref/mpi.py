"""Ranks under `mpiexec` or `srun`: MPI between processes, and NCCL between their GPUs."""

import os
from functools import cached_property
from typing import Any, TypeVar

import numpy as np

from castref import extras
from castref_engine.errors import CastrefError
from castref_engine.host import usable_cores
from castref_engine.world import ALONE, World

T = TypeVar("T")

# Open MPI's; MPICH's, Intel's and Microsoft's; MVAPICH's; srun's. That comes last, because mpiexec starts its helpers
# with srun. SLURM_NTASKS would not do: a batch script has it too, though it is one process.
_SRUN_SIZE = "SLURM_STEP_NUM_TASKS"
_LAUNCHER_SIZES = ("OMPI_COMM_WORLD_SIZE", "PMI_SIZE", "MV2_COMM_WORLD_SIZE", _SRUN_SIZE)
_PIECE = 1 << 24  # elements of one call: MPI counts in 32 bits, and makes a buffer of the same size


def _launcher_size() -> str | None:
    """The variable in which a launcher says how many ranks it started."""
    return next((name for name in _LAUNCHER_SIZES if os.environ.get(name, "").isdigit()), None)


def launched_ranks() -> int:
    return int(os.environ[name]) if (name := _launcher_size()) else 1


def launched_comm() -> Any:
    """mpi4py's world if a launcher started several ranks, and otherwise None."""
    if launched_ranks() <= 1:
        return None
    extras.require("mpi")
    from mpi4py import MPI

    if MPI.COMM_WORLD.size != launched_ranks():
        if _launcher_size() == _SRUN_SIZE:
            raise CastrefError(
                f"srun started {launched_ranks()} tasks that MPI cannot join; give srun --mpi=pmix or --mpi=pmi2, "
                f"or -n 1, or unset {_SRUN_SIZE} if each task is a job of its own"
            )
        raise CastrefError(
            "mpi4py uses another MPI than this mpiexec, so the ranks cannot meet; use that MPI's mpiexec"
        )
    return MPI.COMM_WORLD


def world_of(comm: Any) -> World:
    """For an mpi4py communicator, or None."""
    return ALONE if comm is None or comm.size == 1 else MpiWorld(comm)


class MpiWorld(World):
    def __init__(self, comm: Any) -> None:
        from mpi4py import MPI

        self._comm, self._in_place, self.rank, self.size = comm, MPI.IN_PLACE, comm.rank, comm.size
        local = comm.Split_type(MPI.COMM_TYPE_SHARED)
        self.local_rank, self.local_size = local.rank, local.size
        own = os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else {0}
        self._rivals = sum(bool(own & theirs) for theirs in local.allgather(own))  # a launcher may have bound them
        local.Free()

    def add_up(self, array: Any) -> None:
        if _on_device(array):
            self._nccl.add_up(array)
            return
        for piece in _pieces(array):
            self._comm.Allreduce(self._in_place, piece)

    def add_up_at(self, array: Any, rank: int) -> None:
        if _on_device(array):
            self._nccl.add_up_at(array, rank)
            return
        for piece in _pieces(array):
            sent, received = (self._in_place, piece) if rank == self.rank else (piece, None)
            self._comm.Reduce(sent, received, root=rank)

    def broadcast(self, array: Any, rank: int) -> None:
        if _on_device(array):
            self._nccl.broadcast(array, rank)
            return
        for piece in _pieces(array):
            self._comm.Bcast(piece, root=rank)

    def gather(self, value: T) -> list[T]:
        return self._comm.allgather(value)

    def cores(self) -> int:
        return max(1, usable_cores() // self._rivals)

    @cached_property
    def _nccl(self) -> Any:
        from castref_gpu.nccl import Nccl

        return Nccl(self)


def _on_device(array: Any) -> bool:
    """Whether an array that ranks are about to exchange is CuPy's. One with gaps is refused."""
    if not array.flags.c_contiguous:
        raise ValueError("only a contiguous array can be exchanged in place")
    return not isinstance(array, np.ndarray)


def _pieces(array: np.ndarray) -> list[np.ndarray]:
    return [array.reshape(-1)[start : start + _PIECE] for start in range(0, array.size, _PIECE)]
