"""The step at which ranks add up their parts of a layer."""

import ctypes
from collections.abc import Callable
from typing import NamedTuple

from castref_engine.cpu.runtime.pointers import call, function_address
from castref_engine.cpu.runtime.records import Packed
from castref_engine.cpu.runtime.team import Step


class _Callback(NamedTuple):
    function: int


def _call_back(arguments: Packed, thread: int, threads: int) -> None:
    if thread == 0:  # the caller's own, which MPI expects
        call(arguments[0].function, (thread,))


class Exchange:
    """Runs a Python function as a step. No exception can pass through compiled code, so `check` raises it later."""

    def __init__(self, function: Callable[[], None]) -> None:
        errors: list[BaseException] = []

        def guarded(thread: int) -> None:
            try:
                function()
            except BaseException as error:
                errors.append(error)

        self._errors, self._function = errors, ctypes.CFUNCTYPE(None, ctypes.c_int64)(guarded)
        self.step = Step("all-reduce", _call_back, _Callback(function_address(self._function)))

    def check(self) -> None:
        if self._errors:
            raise self._errors[0]
