"""The command line. A command's module parses its flags, calls the library and prints."""

import argparse
import io
import os
import sys
import time
import traceback
import warnings
from collections.abc import Sequence
from contextlib import ExitStack, redirect_stderr, redirect_stdout
from importlib import import_module
from pathlib import Path
from typing import NoReturn

from castref import __version__, mpi
from castref.cli.common import report
from castref_engine.errors import CastrefError, CastrefWarning

COMMANDS = ("generate", "chat", "serve", "cast", "pretrain", "convert", "export", "evaluate", "inspect", "bench")
_WITH_RANKS = ("generate", "cast", "pretrain", "evaluate", "bench decode")
_LEAD_SECONDS = 5  # that the first rank gets to report an error which all of them met, or to save on Ctrl-C


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(2, f"castref: error: {message}; see `{self.prog} --help`\n")


def _parser() -> argparse.ArgumentParser:
    parser = _Parser(
        prog="castref",
        description="Cast a language model to sparse feed-forward layers, and decode it faster.",
        epilog="example: castref generate --model cast.safetensors --prompt 'The history of astronomy'",
    )
    parser.add_argument("--version", action="version", version=f"castref {__version__}")
    commands = parser.add_subparsers(title="commands", dest="command", metavar="COMMAND", required=True)
    for name in COMMANDS:
        import_module(f"castref.cli.{name}").register(commands)
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):  # a pipe's encoding may lack characters that a model writes
            stream.reconfigure(errors="backslashreplace")
    if not sys.stderr.isatty():  # in a log, the hub client's bars are noise
        os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
    arguments = _parser().parse_args(argv)
    status = 1
    try:
        status = _run(arguments)
    finally:
        if status and (comm := getattr(arguments, "comm", None)):  # or the other ranks would wait for ever
            if sys.exception():
                traceback.print_exc()
            sys.stderr.flush()
            comm.Abort(status)
    return status


def _join_ranks(arguments: argparse.Namespace) -> int:
    """Under mpiexec, give the command its communicator, and silence all ranks but the first. Returns the rank."""
    if mpi.launched_ranks() <= 1:
        return 0
    if " ".join(filter(None, (arguments.command, getattr(arguments, "benchmark", None)))) not in _WITH_RANKS:
        raise CastrefError(f"under mpiexec castref runs only {', '.join(_WITH_RANKS)}")
    arguments.comm = mpi.launched_comm()
    return arguments.comm.rank


def _run(arguments: argparse.Namespace) -> int:
    try:
        with warnings.catch_warnings(), ExitStack() as stack:
            if _join_ranks(arguments):
                stack.push(lambda kind, *rest: time.sleep(_LEAD_SECONDS * (kind is not None)))
                nowhere = stack.enter_context(Path(os.devnull).open("w", encoding="utf-8"))
                stack.enter_context(redirect_stdout(nowhere))
                stack.enter_context(redirect_stderr(nowhere))
            warnings.simplefilter("always", CastrefWarning)
            warnings.showwarning = lambda message, *_, **__: report("warning", message)
            arguments.run(arguments)
        sys.stdout.flush()
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # or the flush at exit would complain
        return 141
    except KeyboardInterrupt:
        print(file=sys.stderr)
        return 130
    except MemoryError as error:
        report("error", f"out of memory ({error}); use a smaller model, format or context")
        return 1
    except (CastrefError, OSError) as error:
        report("error", error)
        return 1
    return 0
