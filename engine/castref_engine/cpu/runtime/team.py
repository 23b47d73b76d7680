"""Persistent threads that run a program: a list of steps, with a barrier after each."""

import ctypes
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
from castref_engine.host import usable_cores
from castref_engine.memory import aligned_zeros

_LINE = 8  # words; each flag has a cache line to itself
_ARRIVED, _ROUND, _PROGRAM, _STEPS, _CLOCK, _ASLEEP = range(0, 6 * _LINE, _LINE)
_STOP = -1
# Waking a thread takes tens of microseconds, so waiters spin for about that long first. With more threads than
# cores, spinning would only keep the awaited thread from running.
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


class Step(NamedTuple):
    stage: str  # what its time is reported under
    kernel: Callable[[Packed, int, int], None]  # (arguments, thread, threads)
    arguments: Any  # a record


class Program:
    """Steps, compiled and laid out for `Team.run`."""

    def __init__(self, steps: Sequence[Step]) -> None:
        self.stages = [step.stage for step in steps]
        self._arguments = [Packed(step.arguments) for step in steps]
        pairs = list(zip(steps, self._arguments, strict=True))
        examples = {step.kernel: packed for step, packed in pairs}  # a kernel always takes the same type
        kernels = {kernel: compile_kernel(kernel, packed.type, int64, int64) for kernel, packed in examples.items()}
        self.table = np.array([(kernels[step.kernel].address, packed.address) for step, packed in pairs], np.int64)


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
    # Only this first yield is judged: a hypervisor's pauses would make one of the many later ones look slow.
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
    """A thread's loop. The caller's thread, 0, runs one program and returns; the others stay until stopped."""
    team = arguments[0]
    while True:
        _barrier(team, thread)
        table, steps = pointer_to(team.flags[_PROGRAM], np.int64), team.flags[_STEPS]
        clock = team.flags[_CLOCK] if thread == 0 else 0
        for step in range(steps):
            call(table[2 * step], (table[2 * step + 1], thread, team.threads))
            _barrier(team, thread)
            if clock:
                call(clock, (step,))
        if thread == 0 or steps == _STOP:
            return


def _python_api(name: str, result: Any, *arguments: Any) -> Any:
    return ctypes.PYFUNCTYPE(result, *arguments)((name, ctypes.pythonapi))


_new_lock = _python_api("PyThread_allocate_lock", ctypes.c_void_p)
_free_lock = _python_api("PyThread_free_lock", None, ctypes.c_void_p)
_acquire = _python_api("PyThread_acquire_lock", ctypes.c_int, ctypes.c_void_p, ctypes.c_int)
_release = _python_api("PyThread_release_lock", None, ctypes.c_void_p)
_Serve = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_int64)  # a call of this type releases the GIL
_Clock = ctypes.CFUNCTYPE(None, ctypes.c_int64)


class _Crew:
    """The threads of one process."""

    def __init__(self, threads: int) -> None:
        self.process = os.getpid()
        self.flags = aligned_zeros((_ASLEEP + threads * _LINE,), np.int64)
        self._locks = [_new_lock() for _ in range(threads)]
        for lock in self._locks:
            _acquire(lock, 1)
        crowded = threads > usable_cores()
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
        self._workers: list[threading.Thread] = []
        try:
            for thread in range(1, threads):
                worker = threading.Thread(target=self.serve, args=(thread,), name="castref", daemon=True)
                worker.start()
                self._workers.append(worker)
        except RuntimeError as error:
            raise CastrefError(f"the system refused to start {threads} threads; ask for fewer") from error

    def serve(self, thread: int) -> None:
        self._serve(self._shared.address, thread)

    def stop(self, busy: threading.Lock) -> None:
        # At exit, a daemon thread of the user's may still be running a program. Its crew is left alone.
        if self.process != os.getpid() or not busy.acquire(blocking=False):
            return
        self.flags[_STEPS] = _STOP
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
        self._crew, self._busy = _Crew(self.threads), threading.Lock()
        weakref.finalize(self, self._crew.stop, self._busy)

    def run(self, program: Program, seconds: dict[str, float] | None = None) -> None:
        """Run every step on every thread. With ``seconds``, add each stage's time to it."""
        times = [time.perf_counter()]
        clock = None if seconds is None else _Clock(lambda step: times.append(time.perf_counter()))
        self._run(program.table, function_address(clock or 0))
        if seconds is not None:
            for stage, spent in zip(program.stages, np.diff(times), strict=True):
                seconds[stage] = seconds.get(stage, 0.0) + float(spent)

    def run_one(self, kernel: int, arguments: bytes) -> None:
        """Run the step whose function is at that address."""
        self._run(np.array([[kernel, np.frombuffer(arguments, np.uint8).ctypes.data]], np.int64), 0)

    def _run(self, table: np.ndarray, clock: int) -> None:
        if self._crew.process != os.getpid():
            self._start()
        with self._busy:
            flags = self._crew.flags
            flags[_PROGRAM], flags[_STEPS], flags[_CLOCK] = table.ctypes.data, len(table), clock
            self._crew.serve(0)
