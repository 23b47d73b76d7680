"""Persistent threads that run a program: a list of kernel launches, with a barrier after each."""

import ctypes
import itertools
import os
import threading
import time
import weakref
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
from numba import int64

from castref_engine.cpu.runtime.compiler import compile_kernel
from castref_engine.cpu.runtime.pointers import (
    at,
    atomic_add,
    atomic_load,
    atomic_swap,
    call,
    function_address,
    pause,
    pointer_to,
)
from castref_engine.cpu.runtime.records import Packed, helper
from castref_engine.errors import CastrefError
from castref_engine.host import is_crowded
from castref_engine.memory import aligned_zeros

_LINE = 8  # words; each flag has a cache line to itself
_ARRIVED, _ROUND, _TABLE, _LAUNCHES, _ASLEEP = range(0, 5 * _LINE, _LINE)
_STOP = -1
# Waking a thread takes tens of microseconds, so waiters spin for about that long first. With more threads than
# processors, spinning would only keep the awaited thread from running.
_SPINS, _CROWDED_SPINS = 4000, 20
# Other processes crowd the cores too. So each spin in vain halves the next, until one succeeds or so many rounds pass.
_FORGIVING_ROUNDS = 64
# On a busy hypervisor a core that has slept is slow to wake. The others then give up and sleep in their turn, at every
# barrier. So a waiter whose core nothing else wants stays awake for this long, and yields it meanwhile.
_AWAKE_NS = 5_000_000
# A first yield that takes this long has handed the core to another task. Yields then stop for so many rounds.
_HANDED_OVER_NS, _SHARED_ROUNDS = 500_000, 1024
# A thread's own words, after its flag of sleep. The time is a timespec, of two words.
_FAILURES, _PERIOD, _SHARED_UNTIL, _TIME = range(1, 5)


class Launch(NamedTuple):
    """A kernel that every thread runs."""

    stage: str  # what its time is reported under
    kernel: Callable[[Packed, int, int], None]  # (arguments, thread, threads)
    arguments: Any  # a record


class HostCall(NamedTuple):
    """A Python function that the caller's thread runs between two launches, while the others wait."""

    stage: str
    function: Callable[[], object]


class Program:
    """Launches, compiled and laid out for `Team.run`."""

    def __init__(self, items: Sequence[Launch | HostCall]) -> None:
        launches = [item for item in items if isinstance(item, Launch)]
        self._arguments = [Packed(launch.arguments) for launch in launches]
        pairs = [(launch.kernel, packed) for launch, packed in zip(launches, self._arguments, strict=True)]
        # A kernel always takes the same type, so one of its records stands for all.
        compiled = {kernel: compile_kernel(kernel, packed.type, int64, int64) for kernel, packed in dict(pairs).items()}
        self._table = np.array([(compiled[kernel].address, packed.address) for kernel, packed in pairs], np.int64)
        self.parts = self._cut(items, lambda launch: "")
        self.timed_parts = self._cut(items, lambda launch: launch.stage)

    def _cut(self, items: Sequence[Launch | HostCall], stage_of: Callable[[Launch], str]) -> list["_Run | HostCall"]:
        """The host's calls, and between them the runs of launches that share a stage."""
        parts: list[_Run | HostCall] = []
        address = self._table.ctypes.data
        for stage, group in itertools.groupby(items, lambda item: stage_of(item) if isinstance(item, Launch) else None):
            if stage is None:
                parts += [item for item in group if isinstance(item, HostCall)]
            else:
                parts.append(_Run(stage, address, count := len(list(group))))
                address += count * self._table.strides[0]
        return parts


class _Run(NamedTuple):
    stage: str
    table: int  # the address of (launches, 2) addresses: of a kernel, and of its arguments
    launches: int


class _Shared(NamedTuple):
    flags: np.ndarray
    locks: np.ndarray  # (threads,) CPython's locks, the one portable way to sleep without the interpreter
    acquire: int
    release: int
    threads: int
    spins: int
    sched_yield: int  # 0 if waiters are not to stay awake
    clock_gettime: int
    monotonic: int  # the clock's id


@helper
def _nanoseconds(team: _Shared, own: np.ndarray) -> int:
    call(team.clock_gettime, (team.monotonic, at(own, _TIME)))
    return own[_TIME] * 1_000_000_000 + own[_TIME + 1]


@helper
def _stay_awake(team: _Shared, own: np.ndarray, now: int) -> None:
    """Yield until the round `now` is over, or for `_AWAKE_NS`, unless the core proves to be shared."""
    began = _nanoseconds(team, own)
    call(team.sched_yield, ())
    # Only this first yield is timed: a hypervisor's pauses would make one of the many later ones look slow.
    if _nanoseconds(team, own) - began > _HANDED_OVER_NS:
        own[_SHARED_UNTIL] = now + _SHARED_ROUNDS
        return
    while atomic_load(at(team.flags, _ROUND)) == now and _nanoseconds(team, own) - began < _AWAKE_NS:
        call(team.sched_yield, ())


@helper
def _barrier(team: _Shared, thread: int) -> None:
    round_ = at(team.flags, _ROUND)
    now = atomic_load(round_)
    if atomic_add(at(team.flags, _ARRIVED), 1) == team.threads - 1:
        atomic_swap(at(team.flags, _ARRIVED), 0)
        atomic_add(round_, 1)
        for other in range(team.threads):
            flag = at(team.flags, _ASLEEP + other * _LINE)
            if atomic_load(flag) and atomic_swap(flag, 0):
                call(team.release, (team.locks[other],))
        return
    asleep = at(team.flags, _ASLEEP + thread * _LINE)
    failures, period = at(asleep, _FAILURES), at(asleep, _PERIOD)
    if period[0] != now // _FORGIVING_ROUNDS:
        failures[0], period[0] = 0, now // _FORGIVING_ROUNDS
    for _ in range(team.spins >> failures[0]):
        if atomic_load(round_) != now:
            if failures[0]:  # the others read this cache line, so it is not written for nothing
                failures[0] = 0
            return
        pause()
    failures[0] = min(failures[0] + 1, 8)
    if team.sched_yield and now >= asleep[_SHARED_UNTIL]:
        _stay_awake(team, asleep, now)
    # Whoever clears a raised flag releases its lock, exactly once. So a thread that finds the round over after
    # raising its flag either clears the flag itself, or takes the release that is on its way.
    while atomic_load(round_) == now:
        atomic_swap(asleep, 1)
        if atomic_load(round_) == now or not atomic_swap(asleep, 0):
            call(team.acquire, (team.locks[thread], 1))


def _serve(arguments: Packed, thread: int) -> None:
    """A thread's loop. The caller's thread, 0, does one `_Run` and returns; the others stay until stopped.

    It runs no Python, so Ctrl-C is raised only once every thread has finished.
    """
    team = arguments[0]
    while True:
        _barrier(team, thread)
        table, launches = pointer_to(team.flags[_TABLE], np.int64), team.flags[_LAUNCHES]
        for index in range(launches):
            call(table[2 * index], (table[2 * index + 1], thread, team.threads))
            _barrier(team, thread)
        if thread == 0 or launches == _STOP:
            return


def _python_api(name: str, result: Any, *arguments: Any) -> Any:
    return ctypes.PYFUNCTYPE(result, *arguments)((name, ctypes.pythonapi))


_new_lock = _python_api("PyThread_allocate_lock", ctypes.c_void_p)
_free_lock = _python_api("PyThread_free_lock", None, ctypes.c_void_p)
_acquire = _python_api("PyThread_acquire_lock", ctypes.c_int, ctypes.c_void_p, ctypes.c_int)
_release = _python_api("PyThread_release_lock", None, ctypes.c_void_p)
_Serve = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_int64)  # a call of this type releases the GIL


class _Crew:
    """The threads of one process."""

    def __init__(self, threads: int) -> None:
        self.process = os.getpid()
        self.flags = aligned_zeros((_ASLEEP + threads * _LINE,), np.int64)
        self._locks = [_new_lock() for _ in range(threads)]
        for lock in self._locks:
            _acquire(lock, 1)
        crowded = is_crowded(threads)
        sched_yield = clock_gettime = monotonic = 0
        if not crowded and hasattr(os, "sched_yield") and hasattr(time, "CLOCK_MONOTONIC"):
            libc = ctypes.CDLL(None)
            sched_yield, clock_gettime = function_address(libc.sched_yield), function_address(libc.clock_gettime)
            monotonic = time.CLOCK_MONOTONIC
        self._shared = Packed(
            _Shared(
                flags=self.flags,
                locks=np.array(self._locks, np.int64),
                acquire=function_address(_acquire),
                release=function_address(_release),
                threads=threads,
                spins=_CROWDED_SPINS if crowded else _SPINS,
                sched_yield=sched_yield,
                clock_gettime=clock_gettime,
                monotonic=monotonic,
            )
        )
        self._serve = _Serve(compile_kernel(_serve, self._shared.type, int64).address)
        self.busy = threading.Lock()
        self._workers: list[threading.Thread] = []
        self._starting = threading.Lock()
        try:
            with self._starting:
                for thread in range(1, threads):
                    worker = threading.Thread(target=self._work, args=(thread,), name="castref", daemon=True)
                    worker.start()
                    self._workers.append(worker)
        except RuntimeError as error:
            raise CastrefError(f"the system refused to start {threads} threads; ask for fewer") from error

    def _work(self, thread: int) -> None:
        with self._starting:  # a crew that is short of a thread would wait for it for ever
            complete = len(self._workers) == self._shared[0].threads - 1
        if complete:
            self.serve(thread)

    def serve(self, thread: int) -> None:
        self._serve(self._shared.address, thread)

    def stop(self) -> None:
        # At exit, a daemon thread of the user's may still be running a program. Its crew is left alone.
        if self.process != os.getpid() or not self.busy.acquire(blocking=False):
            return
        self.flags[_LAUNCHES] = _STOP
        self.serve(0)
        for worker in self._workers:
            worker.join()
        for lock in self._locks:
            _free_lock(lock)


class Team:
    """A fixed number of threads, the caller's among them. They are started again after a fork."""

    def __init__(self, threads: int) -> None:
        self.threads = threads
        self._start()

    def _start(self) -> None:
        self._crew = _Crew(self.threads)
        weakref.finalize(self, self._crew.stop)

    def run(self, program: Program, seconds: dict[str, float] | None = None) -> None:
        """Run every launch on every thread. With ``seconds``, add each stage's time to it."""
        for part in program.parts if seconds is None else program.timed_parts:
            started = time.perf_counter()
            if isinstance(part, HostCall):
                part.function()
            else:
                self._run(part.table, part.launches)
            if seconds is not None:
                seconds[part.stage] = seconds.get(part.stage, 0.0) + time.perf_counter() - started

    def run_one(self, kernel: int, arguments: bytes) -> None:
        """Run the kernel at that address."""
        table = np.array([kernel, np.frombuffer(arguments, np.uint8).ctypes.data], np.int64)
        self._run(table.ctypes.data, 1)

    def _run(self, table: int, launches: int) -> None:
        if self._crew.process != os.getpid():
            self._start()
        crew = self._crew
        with crew.busy:
            crew.flags[_TABLE], crew.flags[_LAUNCHES] = table, launches
            crew.serve(0)
