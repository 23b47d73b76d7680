"""What keeps a run's work: its lock, its saving on SIGTERM, and the checksums of its resume file."""

import os
import signal
from pathlib import Path

import pytest

import castref
from castref import CastrefError
from castref.train.resume_file import RESUME_VERSION, ResumeFile
from castref.train.store import Store
from castref.train.trainer import Trainer
from castref_engine.world import ALONE

pytestmark = [pytest.mark.usefixtures("short_steps"), pytest.mark.filterwarnings("ignore::castref.CastrefWarning")]


def before_each_call(monkeypatch, owner, method, action):
    original = getattr(owner, method)

    def call(self, *arguments):
        action(self)
        return original(self, *arguments)

    monkeypatch.setattr(owner, method, call)


def test_a_second_run_to_the_same_output_is_refused_but_a_dead_one_s_lock_is_not(cast, corpus, tmp_path, monkeypatch):
    def rivals(trainer):
        refused.append(trainer.done)
        for start in (lambda: cast(resume=True), lambda: castref.pretrain(out, data=corpus, size="30k")):
            with pytest.raises(CastrefError, match=r"another run is writing .*cast\.safetensors; wait"):
                start()

    out, refused = tmp_path / "cast.safetensors", []
    (tmp_path / ".cast.safetensors.lock").touch()
    before_each_call(monkeypatch, Trainer, "step", rivals)
    cast(tokens=512)
    assert (refused, list(tmp_path.iterdir())) == ([0, 1], [out])


@pytest.mark.skipif(os.name != "posix", reason="needs signals")
@pytest.mark.parametrize("light", [False, True])
def test_sigterm_saves_even_if_it_comes_twice(folder, corpus, tmp_path, run, monkeypatch, light):
    def terminate(_):
        assert signal.getsignal(signal.SIGTERM) != signal.SIG_DFL  # or it would end the tests
        signal.raise_signal(signal.SIGTERM)

    def at_second_step(worker):
        steps.append(worker)
        if len(steps) == 2:
            before_each_call(monkeypatch, Store, "_write", terminate)
            terminate(worker)

    out, steps = tmp_path / "out", []
    before_each_call(monkeypatch, Trainer, "step", at_second_step)
    flags = ("--data", corpus, "--sampled", 0, "--tokens", 1024, "--context", 32, "--device", "cpu")
    _, said = run("cast", "--model", folder, "--out", out, *flags, "--read" if light else "--sparsity", 0.7, status=143)
    assert "--resume goes on" in said
    assert Store(out, True, ALONE).number("tune.done" if light else "train.done") == 1
    assert signal.getsignal(signal.SIGTERM) == signal.SIG_DFL


@pytest.mark.parametrize("version", range(2, RESUME_VERSION + 1))  # tests/release resumes version 1
def test_resume_files_of_every_version_are_read(version):
    file = ResumeFile(Path(__file__).parents[1] / f"fixtures/version{version}.resume")
    assert (file.settings, file.read("train.done")[0]) == ({"tokens": 512}, 3)
    assert file.read("train.values").tolist() == list(range(7))


def test_a_trainer_s_resume_file_with_a_flipped_bit_is_refused(cast, stop_at, tmp_path):
    stop_at(1, KeyboardInterrupt)
    with pytest.raises(KeyboardInterrupt):
        cast()
    whole = bytearray((path := tmp_path / "cast.safetensors.resume").read_bytes())
    whole[whole.index(ResumeFile(path).read("train.mean").tobytes()) + 99] ^= 1
    path.write_bytes(whole)
    with pytest.raises(CastrefError, match=r"resume is damaged \(the checksum of .*; delete it to start over"):
        cast(resume=True)
