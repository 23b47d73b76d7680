"""On Hopper a step's launches overlap. Here each block starts as early as a card could let it, on the CPU shim."""

import ctypes
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest

import decoder_cases
import tiny
from castref_gpu.decoder import CudaDecoder
from decoder_cases import CAST_CONFIGS, CONFIGS

STARTED, AWAITED, ENDED_UNAWAITED = range(3)  # as `Moment` of shim.h


class EarlyStarts:
    """The shim, but until a block has waited, it sees memory as it was before the overlapping launches began."""

    def __init__(self, shim):
        self._shim, self._arrays, self.faults = shim, [], set()
        makers = ("array", "asarray", "empty", "empty_like", "zeros")
        self.xp = SimpleNamespace(**{name: self._tracked(getattr(np, name)) for name in makers})
        self.pinned = self._tracked(shim.pinned)

    def __getattr__(self, name):
        return getattr(self._shim, name)

    def _tracked(self, make):
        def tracked(*arguments, **options):
            self._arrays.append(make(*arguments, **options))
            return self._arrays[-1]

        return tracked

    def _memory(self):
        return [array.tobytes() for array in self._arrays]

    def _restore(self, memory):
        for array, saved in zip(self._arrays, memory, strict=True):
            if array.tobytes() != saved:
                array[...] = np.frombuffer(saved, array.dtype).reshape(array.shape)

    def record(self, launches):
        def replay():
            stale = None
            for launch in launches:
                if stale and launch.overlaps:
                    self._launch_early(launch, stale)
                else:
                    stale = self._memory()
                    self._shim.launch(launch)

        return replay

    def _launch_early(self, launch, stale):
        moments, current = [], []

        def report(moment):
            moments.append(moment)
            if moment == STARTED:
                current[:] = self._memory()
                self._restore(stale)
            else:
                if self._memory() != stale:
                    self.faults.add(f"{launch.kernel} writes before it waits")
                self._restore(current)

        self._shim.launch(launch, ctypes.CFUNCTYPE(None, ctypes.c_int)(report))
        if AWAITED not in moments:  # the next launch waits for this one alone
            self.faults.add(f"{launch.kernel} can end before the launch that it follows")


def run(runtime, checkpoint, length=3):
    """The logits and tallies of a prompt, a step of one token and a step of two sequences."""
    decoder = CudaDecoder(checkpoint, runtime=runtime)
    first, second = decoder.new_sequence(), decoder.new_sequence()
    rows = [decoder.prefill(first, decoder_cases.tokens(length)), *decoder.decode([first], [4])]
    rows += list(decoder.decode([first, second], [5, 6]))
    assert np.isfinite(rows).all()
    return np.stack(rows).tobytes(), first.live_weights, first.dead_gates, first.varying_bytes


@pytest.mark.parametrize("name", CONFIGS | CAST_CONFIGS)
def test_early_starts_change_no_bit(shim, name):
    checkpoint, early = tiny.checkpoint((CONFIGS | CAST_CONFIGS)[name], "int4"), EarlyStarts(shim)
    assert run(early, checkpoint) == run(shim, checkpoint)
    assert not early.faults


def test_early_starts_change_no_bit_when_blocks_split_the_attention(shim):
    checkpoint, early = tiny.checkpoint(tiny.config(n_layers=1), "int4"), EarlyStarts(shim)
    assert run(early, checkpoint, 131) == run(shim, checkpoint, 131)
    assert not early.faults


@pytest.mark.parametrize("name", ["thinned-lopa", "thinned-experts", "thinned-delta-net"])
def test_early_starts_change_no_bit_of_a_graded_model(shim, name):
    checkpoint, early = tiny.graded_checkpoint(replace(CAST_CONFIGS[name], n_layers=1)), EarlyStarts(shim)
    assert run(early, checkpoint, 1) == run(shim, checkpoint, 1)
    assert not early.faults


def test_a_read_before_the_wait_shows(shim, monkeypatch):
    """Attention reads its tokens' positions early, so the launch that writes them must overlap with nothing."""
    checkpoint, early = tiny.checkpoint(tiny.config(n_layers=1), "int4"), EarlyStarts(shim)
    decoder = CudaDecoder(checkpoint, runtime=early)
    decoder.prefill(sequence := decoder.new_sequence(), [1, 2, 3])
    record = early.record
    monkeypatch.setattr(early, "record", lambda launches: record([each._replace(overlaps=True) for each in launches]))
    plain = CudaDecoder(checkpoint, runtime=shim)
    expected = plain.prefill(plain.new_sequence(), [1, 2, 3, 4, 5])
    assert not np.array_equal(decoder.prefill(sequence, [4, 5]), expected)
