"""Ctrl-C may stop a pass between any two lines. The next pass must get nothing of it."""

import itertools
import sys
from pathlib import Path

import numpy as np
import pytest

import castref_gpu
import tiny
from castref_engine.errors import CastrefError
from castref_engine.sampling import Sampling
from castref_gpu.decoder import CudaDecoder
from decoder_cases import CAST_CONFIGS, tokens

PACKAGE = Path(castref_gpu.__file__).parent
WATCHED = {str(PACKAGE / f"{name}.py") for name in ("decoder", "forward", "products", "prefill", "feedforward", "head")}
PASSES = {
    "gemms": lambda decoder, sequence: decoder.prefill(sequence, tokens(8, 1)),
    "steps": lambda decoder, sequence: decoder.prefill(sequence, tokens(2, 1)),
    "sample": lambda decoder, sequence: decoder.sample(sequence, 9, Sampling(1.0), 0.5),
}


class Queueing:
    """The shim, which runs a launch at once. On a card it would wait, so the request must stay until a synchronise."""

    def __init__(self, shim):
        self._shim, self._request = shim, None

    def __getattr__(self, name):
        return getattr(self._shim, name)

    def launch(self, launch):
        if launch.kernel == "begin.begin":
            assert self._request is None, "a request was overwritten that a queued pass may still read"
            self._request = launch.arguments["host_request"]
        self._shim.launch(launch)

    def record(self, launches):
        return lambda: [self.launch(launch) for launch in launches]

    def synchronise(self):
        self._request = None


def interrupted(work, stops_here, seen):
    """Whether ``work`` was stopped. ``stops_here`` decides that at each line that is not yet among those ``seen``."""

    def on_line(frame, event, _):
        if event == "line" and (place := (frame.f_code.co_filename, frame.f_lineno)) not in seen:
            seen.add(place)
            if next(stops_here):
                raise KeyboardInterrupt
        return on_line

    before = sys.gettrace()
    sys.settrace(lambda frame, *_: on_line if frame.f_code.co_filename in WATCHED else None)
    try:
        work()
    except KeyboardInterrupt:
        return True
    finally:
        sys.settrace(before)
    return False


def outcome(decoder, length):
    logits = decoder.prefill(sequence := decoder.new_sequence(), tokens(length))
    assert np.isfinite(logits).all()
    return logits.tobytes(), sequence.gates, sequence.dead_gates, sequence.live_weights, sequence.varying_bytes


@pytest.mark.parametrize("kind", PASSES)
def test_the_next_pass_has_the_same_logits_and_tallies(shim, kind):
    config = CAST_CONFIGS["thinned-experts"]
    decoder = CudaDecoder(tiny.checkpoint(config, "f32"), runtime=Queueing(shim))
    expected = {length: outcome(decoder, length) for length in (1, 7)}
    stops_here, seen, stops = itertools.cycle([False] * 6 + [True]), set(), 0
    while interrupted(lambda: PASSES[kind](decoder, decoder.new_sequence()), stops_here, seen):
        stops += 1
        length = 7 if stops % 2 else 1
        assert outcome(decoder, length) == expected[length]
    assert stops > 5


def test_a_sequence_whose_sampling_was_stopped_is_refused_until_it_is_truncated(shim, monkeypatch):
    def ctrl_c():
        raise KeyboardInterrupt

    decoder = CudaDecoder(tiny.checkpoint(CAST_CONFIGS["thinned-experts"], "f32"), runtime=shim)
    expected, sequence = PASSES["sample"](decoder, decoder.new_sequence()), decoder.new_sequence()
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(shim, "synchronise", ctrl_c)
        PASSES["sample"](decoder, sequence)
    with pytest.raises(CastrefError, match="interrupted"):
        PASSES["sample"](decoder, sequence)
    sequence.truncate(0)
    assert PASSES["sample"](decoder, sequence) == expected
