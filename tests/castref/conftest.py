import json

import pytest

import castref
from castref.cli import main
from castref.train.steps.trainer import Trainer


@pytest.fixture
def run(capsys):
    def command(*words, status=0):
        try:
            assert main([str(word) for word in words]) == status
        except SystemExit as stop:
            assert stop.code == status
        out, err = capsys.readouterr()
        return json.loads(out) if "--json" in words else (out, err)

    return command


@pytest.fixture
def cast(folder, corpus, tmp_path):
    def run(out="cast.safetensors", model=folder, **options):
        return castref.cast(
            model, tmp_path / out, **{"data": corpus, "tokens": 2048, "context": 32, "device": "cpu"} | options
        )

    return run


@pytest.fixture
def short_steps(monkeypatch):
    monkeypatch.setattr("castref.train.steps.planning._STEP_TOKENS", 256)
    monkeypatch.setattr("castref.train.runs.job.HELD_OUT_TOKENS", 2048)


@pytest.fixture
def float32_products(monkeypatch):
    """For tests that hold the trainer to the decoder. With AVX-512 bf16, its products round their inputs."""

    def multiply(self, a, b, out, add):
        out[...] = a @ b + (out if add else 0)

    monkeypatch.setattr("castref.train.ops.cpu.CpuOps._multiply", multiply)


@pytest.fixture
def stop_at(monkeypatch):
    """Makes the next run that is about to take that step raise an error."""

    def arm(step, error):
        original = Trainer.step

        def interrupted(self, windows):
            if self.done == step:
                monkeypatch.setattr(Trainer, "step", original)
                raise error
            return original(self, windows)

        monkeypatch.setattr(Trainer, "step", interrupted)

    return arm
