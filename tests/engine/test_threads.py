import ctypes
import gc
import itertools
import multiprocessing
import os
import sys
import threading
import time
from functools import partial
from types import SimpleNamespace
from typing import NamedTuple

import numpy as np
import pytest

import decoder_cases
import tiny
from castref import reference
from castref_engine.cpu.decoder import CpuDecoder
from castref_engine.cpu.runtime.pointers import call, function_address
from castref_engine.cpu.runtime.team import _ASLEEP, HostCall, Launch, Program, Team

Callback = ctypes.CFUNCTYPE(None, ctypes.c_int64)
CHECKPOINT, IDS = tiny.checkpoint(tiny.config(d_ff=2500, n_layers=1)), decoder_cases.tokens(9)


def test_128_threads_give_the_reference_and_end_with_their_model():
    gc.collect()
    before, decoder = threading.active_count(), CpuDecoder(CHECKPOINT, 128)
    decoder_cases.assert_close(decoder_cases.scored(decoder, IDS), reference.logits(CHECKPOINT, IDS))
    assert threading.active_count() == before + 127
    del decoder
    gc.collect()
    assert threading.active_count() == before


class Delay(NamedTuple):
    function: int
    thread: int


def delay(arguments, thread, threads):
    if thread == arguments[0].thread:
        call(arguments[0].function, (thread,))


@pytest.mark.parametrize("slow", [0, 2])
def test_a_slow_worker_changes_nothing(monkeypatch, slow):
    expected, naps = decoder_cases.scored(CpuDecoder(CHECKPOINT, 3), IDS), []
    nap = Callback(lambda thread: naps.append(time.sleep(0.01)))  # long enough for the others to fall asleep
    wait = Delay(function_address(nap), slow)
    made = []

    def delayed(plain):
        made.extend(plain)
        return Program([each for own in plain for each in (Launch("", delay, wait), own)])

    monkeypatch.setattr("castref_engine.cpu.decoder.Program", delayed)
    assert np.array_equal(decoder_cases.scored(CpuDecoder(CHECKPOINT, 3), IDS), expected)
    assert len(naps) == len(made) >= 7


class Both(NamedTuple):
    caller: int
    worker: int


def both(arguments, thread, threads):
    call(arguments[0].worker if thread else arguments[0].caller, (thread,))


@pytest.mark.skipif(not hasattr(os, "sched_yield"), reason="needs sched_yield")
@pytest.mark.parametrize(("yield_ns", "expected"), [(100_000, [50, 50, 50]), (600_000, [1, 0, 0])])
def test_a_waiter_yields_for_a_bounded_time_unless_its_core_is_shared(monkeypatch, yield_ns, expected):
    caller, yields, counts = threading.get_ident(), [], []

    @ctypes.CFUNCTYPE(None)
    def sched_yield():
        if threading.get_ident() == caller and started.is_set():
            yields.append(yield_ns)

    @ctypes.CFUNCTYPE(None, ctypes.c_int64, ctypes.POINTER(ctypes.c_int64))
    def clock_gettime(clock, timespec):
        now = 999_000_000 + sum(yields) if threading.get_ident() == caller else 1000 * next(ticks)
        timespec[0], timespec[1] = divmod(now, 10**9)

    @Callback
    def hold(thread):
        """Keep the caller waiting until its flag says that it sleeps."""
        started.wait(30)
        deadline = time.monotonic() + 30
        while not team._crew.flags[_ASLEEP] and time.monotonic() < deadline:
            time.sleep(0.001)
        started.clear()
        counts.append(len(yields) - sum(counts))

    started, ticks = threading.Event(), itertools.count()
    arrive = Callback(lambda thread: started.set())
    program = Program([Launch("", both, Both(function_address(arrive), function_address(hold)))] * 3)
    with monkeypatch.context() as patch:
        patch.setattr("castref_engine.cpu.runtime.team.is_crowded", lambda threads: False)
        patch.setattr(ctypes, "CDLL", lambda _: SimpleNamespace(sched_yield=sched_yield, clock_gettime=clock_gettime))
        team = Team(2)
    team.run(program)
    team = None  # its threads end while the callbacks that they call still live
    assert counts == expected


class Relay(NamedTuple):
    before: np.ndarray
    after: np.ndarray


def relay(arguments, thread, threads):
    args = arguments[0]
    args.after[thread] = args.before[(thread + 1) % threads] + 1


@pytest.mark.parametrize("threads", [2, 7])
def test_no_thread_passes_a_barrier_early(threads):
    counts, team = np.zeros((2, threads), np.int64), Team(threads)
    program = Program([Launch("", relay, Relay(counts[i % 2], counts[1 - i % 2])) for i in range(100)])
    for _ in range(30):
        team.run(program)
    assert counts[0].tolist() == [3000] * threads


def test_a_host_call_runs_between_launches_and_may_raise():
    counts, team, seen, seconds = np.zeros((2, 3), np.int64), Team(3), [], {}

    def look():
        seen.append(counts[1].tolist())
        if len(seen) == 1:
            raise KeyboardInterrupt

    there, back = (Launch(stage, relay, Relay(counts[i], counts[1 - i])) for i, stage in enumerate("ab"))
    program = Program([there, HostCall("host", look), back, there, back])
    with pytest.raises(KeyboardInterrupt):
        team.run(program)
    team.run(program)
    team.run(program, seconds)
    assert (seen, counts[0].tolist()) == ([[1] * 3, [1] * 3, [5] * 3], [8] * 3)
    assert list(seconds) == ["a", "host", "b"]


def test_workers_end_if_the_team_is_interrupted_while_it_starts(monkeypatch):
    started, start = [], threading.Thread.start

    def interrupted(worker):
        start(worker)
        started.append(worker)
        if len(started) == 2:
            raise KeyboardInterrupt

    monkeypatch.setattr(threading.Thread, "start", interrupted)
    with pytest.raises(KeyboardInterrupt):
        Team(4)
    for worker in started:
        worker.join(30)
        assert not worker.is_alive()


def interrupt_at(count, function):
    """Raise KeyboardInterrupt at one of the calls and returns under ``function``, where Python looks for signals."""
    events = itertools.count()

    def profile(frame, event, argument):
        # Python takes no signal between the end of a `with` block and the release of its lock.
        if event != "c_call" and "castref_engine" in frame.f_code.co_filename and next(events) == count:
            raise KeyboardInterrupt

    sys.setprofile(profile)
    try:
        function()
    except KeyboardInterrupt:
        return True
    finally:
        sys.setprofile(None)
    return False


@pytest.mark.parametrize("timed", [False, True])
def test_an_interrupt_at_any_point_leaves_the_next_pass_its_own_logits_and_tallies(timed):
    decoder = CpuDecoder(tiny.checkpoint(tiny.light_config(n_layers=1)), 2)
    decoder.stage_seconds = {} if timed else None

    def run():
        sequence = decoder.new_sequence()
        return decoder.prefill(sequence, IDS[:2]).tolist(), sequence.read, sequence.sparsity, sequence.varying_bytes

    expected, count = run(), 0
    while interrupt_at(count, run):
        assert run() == expected, count
        count += 1
    assert count > 50


def test_an_interrupt_while_a_window_s_tokens_are_prefilled_again_leaves_a_whole_cache():
    decoder, ids = CpuDecoder(tiny.checkpoint(tiny.config(n_layers=1, windows=(5,))), 1), decoder_cases.tokens(450)
    expected, whole = decoder_cases.scored(decoder, ids[:4]), decoder.new_sequence()
    decoder.prefill(whole, ids)
    assert not whole.held(3)
    for count in itertools.count():
        sequence = whole.fork(450)
        if not interrupt_at(count, partial(sequence.truncate, 3)):
            break
        sequence.truncate(kept := min(sequence.length, 3))
        assert np.array_equal(decoder.prefill(sequence, ids[kept:4]), expected[3]), count
    assert count > 50


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_forked_child_decodes():
    decoder = CpuDecoder(CHECKPOINT, 3)
    expected = decoder_cases.scored(decoder, IDS)
    child = multiprocessing.get_context("fork").Process(
        target=lambda: np.testing.assert_array_equal(decoder_cases.scored(decoder, IDS), expected), daemon=True
    )
    child.start()
    child.join(60)
    assert child.exitcode == 0
    assert np.array_equal(decoder_cases.scored(decoder, IDS), expected)
