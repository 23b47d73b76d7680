import json

import pytest

import castref
from castref.cli import main
from castref.train import planning
from castref.train.trainer import Trainer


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
    """A short cast of a tiny model. Unless the options say otherwise, it is gate-only, or with a goal light."""

    def run(out="cast.safetensors", model=folder, **options):
        usual = {"data": corpus, "tokens": 2048, "context": 32, "device": "cpu"}
        if not options.keys() & {"read", "max_kl"}:
            usual["recipe"] = "distill"
        elif "max_kl" not in options and "recipe" not in options:
            usual["dtype"] = "f32"
        else:
            usual["recipe"] = "light"
        return castref.cast(model, tmp_path / out, **usual | options)

    return run


@pytest.fixture
def short_steps(monkeypatch):
    monkeypatch.setattr(planning, "TRAINING", planning.TRAINING._replace(tokens=256))
    monkeypatch.setattr("castref.train.run.HELD_OUT_TOKENS", 2048)


@pytest.fixture
def stop_at(monkeypatch):
    """Makes the next run that is about to take that step raise an error."""

    def arm(step, error):
        original = Trainer.step

        def interrupted(self, sequences):
            if self.done == step:
                monkeypatch.setattr(Trainer, "step", original)
                raise error
            return original(self, sequences)

        monkeypatch.setattr(Trainer, "step", interrupted)

    return arm
