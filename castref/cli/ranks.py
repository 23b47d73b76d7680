"""A command as one of several ranks under mpiexec or srun."""

import argparse
import os
import sys
import time
import traceback
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stderr, redirect_stdout
from pathlib import Path

from castref import mpi
from castref_engine.errors import CastrefError

_COMMANDS = ("generate", "cast", "pretrain", "evaluate", "bench decode")
_LEAD_SECONDS = 5  # that the first rank gets to report an error which all of them met, or to save on Ctrl-C
_FORWARDING_SECONDS = 0.5  # for mpiexec to pass on the last of stderr, which an abort would discard


@contextmanager
def joined(arguments: argparse.Namespace) -> Iterator[None]:
    """If there are several ranks, gives the command its communicator, and silences all but the first."""
    if mpi.launched_ranks() > 1:
        if f"{arguments.command} {getattr(arguments, 'benchmark', '')}".strip() not in _COMMANDS:
            raise CastrefError(f"as several ranks castref runs only {', '.join(_COMMANDS)}; start one process")
        arguments.comm = mpi.launched_comm()
    if "comm" not in arguments or arguments.comm.rank == 0:
        yield
        return
    try:
        with (
            Path(os.devnull).open("w", encoding="utf-8") as nowhere,
            redirect_stdout(nowhere),
            redirect_stderr(nowhere),
        ):
            yield
    except BaseException:
        time.sleep(_LEAD_SECONDS)
        raise


def end_all(arguments: argparse.Namespace, status: int) -> None:
    """After a failure, or the other ranks would wait for this one for ever."""
    if "comm" in arguments:
        if sys.exception():
            traceback.print_exc()
        sys.stderr.flush()
        time.sleep(_FORWARDING_SECONDS)
        arguments.comm.Abort(status)
