"""How ranks find and end each other, with no MPI."""

import sys
from argparse import Namespace
from types import SimpleNamespace

import pytest

from castref import CastrefError, mpi
from castref.cli import ranks


def test_mpiexec_gets_time_to_pass_on_an_error_before_the_abort(monkeypatch):
    events = []
    monkeypatch.setattr(ranks.time, "sleep", lambda seconds: events.append("wait"))
    ranks.end_all(Namespace(comm=SimpleNamespace(Abort=events.append)), 3)
    assert events == ["wait", 3]


@pytest.mark.parametrize(
    ("environment", "size"),
    [
        ({"SLURM_NTASKS": "4"}, 1),
        ({"SLURM_STEP_NUM_TASKS": "4"}, 4),
        ({"SLURM_STEP_NUM_TASKS": "2", "PMI_SIZE": "8"}, 8),
    ],
    ids=["batch-script", "srun", "mpiexec-in-slurm"],
)
def test_the_ranks_that_slurm_starts_are_counted(monkeypatch, environment, size):
    monkeypatch.setattr(mpi.os, "environ", environment)
    assert mpi.launched_ranks() == size


def test_tasks_of_srun_are_one_job_or_are_refused(monkeypatch):
    world = SimpleNamespace(size=4)
    monkeypatch.setitem(sys.modules, "mpi4py", SimpleNamespace(MPI=SimpleNamespace(COMM_WORLD=world)))
    monkeypatch.setattr(mpi.extras, "require", lambda extra: None)
    monkeypatch.setenv("SLURM_STEP_NUM_TASKS", "4")
    assert mpi.launched_comm() is world
    world.size = 1
    with pytest.raises(CastrefError, match="srun started 4 tasks that MPI cannot join; give srun --mpi"):
        mpi.launched_comm()
