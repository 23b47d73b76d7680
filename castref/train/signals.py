"""The signals that stop a run: Ctrl-C, and the SIGTERM that schedulers and containers send."""

import signal
import sys
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any


class Terminated(KeyboardInterrupt):
    """SIGTERM, in the form that makes a run save."""


@contextmanager
def sigterm_as_interrupt() -> Iterator[None]:
    """SIGTERM unwinds the block as Ctrl-C does, and then exits with the usual status. A caller's handler is kept."""

    def interrupt(number: int, frame: object) -> None:
        # A scheduler and mpiexec may each send one, and the second must not break the saving that the first began.
        if not isinstance(sys.exception(), KeyboardInterrupt):
            raise Terminated

    try:
        with _handled([signal.SIGTERM] if signal.getsignal(signal.SIGTERM) == signal.SIG_DFL else [], interrupt):
            yield
    except Terminated:
        raise SystemExit(128 + signal.SIGTERM) from None


@contextmanager
def interrupts_noted(wanted: bool) -> Iterator[list[type[KeyboardInterrupt]]]:
    """If wanted, a signal only adds its exception to the list, so that the step under way can end on every rank.

    A second Ctrl-C is raised at once.
    """
    noted: list[type[KeyboardInterrupt]] = []

    def note(number: int, frame: object) -> None:
        if number == signal.SIGINT and noted:
            raise KeyboardInterrupt
        noted.append(KeyboardInterrupt if number == signal.SIGINT else Terminated)

    with _handled([signal.SIGINT, signal.SIGTERM] if wanted else [], note):
        yield noted


@contextmanager
def _handled(numbers: Iterable[int], handler: Callable[[int, Any], None]) -> Iterator[None]:
    may = threading.current_thread() is threading.main_thread()  # Python lets no other thread set a handler
    before = {number: signal.signal(number, handler) for number in numbers if may}
    try:
        yield
    finally:
        for number, earlier in before.items():
            signal.signal(number, earlier)
