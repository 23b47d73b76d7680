"""The command line. A command's module parses its flags, calls the library and prints."""

import argparse
import errno
import io
import os
import stat
import sys
import warnings
from collections.abc import Sequence
from importlib import import_module
from typing import NoReturn

from castref.cli import ranks
from castref.cli.common import report
from castref.version import __version__
from castref_engine.errors import CastrefError, CastrefWarning

COMMANDS = ("generate", "chat", "serve", "cast", "pretrain", "convert", "export", "evaluate", "inspect", "bench")


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(2, f"castref: error: {message}; see `{self.prog} --help`\n")


def _parser() -> argparse.ArgumentParser:
    parser = _Parser(
        prog="castref",
        description="Cast a language model so that it skips weights, and decode it faster.",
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
        if status:
            ranks.end_all(arguments, status)
    return status


def _is_closed_pipe(error: Exception) -> bool:
    """Windows calls a write to one an invalid argument."""
    if sys.platform == "win32" and isinstance(error, OSError) and error.errno == errno.EINVAL and not error.filename:
        return stat.S_ISFIFO(os.fstat(sys.stdout.fileno()).st_mode)
    return isinstance(error, BrokenPipeError)


def _run(arguments: argparse.Namespace) -> int:
    try:
        with warnings.catch_warnings(), ranks.joined(arguments):
            warnings.simplefilter("always", CastrefWarning)
            warnings.showwarning = lambda message, *_, **__: report("warning", message)
            arguments.run(arguments)
        sys.stdout.flush()
    except KeyboardInterrupt:
        print(file=sys.stderr)
        return 130
    except SystemExit as stop:  # a run's, after SIGTERM
        return stop.code if isinstance(stop.code, int) else 1
    except MemoryError as error:
        report("error", f"out of memory ({error}); use a smaller model, format or context")
        return 1
    except (CastrefError, OSError) as error:
        if _is_closed_pipe(error):
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # or the flush at exit would complain
            return 141
        report("error", error)
        return 1
    return 0
