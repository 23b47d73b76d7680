"""The documented keywords that go through ``**options``, which no signature shows, and their defaults."""

import io
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from safetensors import safe_open

import castref
from castref.analysis.bench_decode import bench_decode
from castref.text.conversation import Conversation
from castref.train.losses import Loss

RUN = Path(__file__).parent.parent / "fixtures/version1/unfinished"
SOURCE, TEXT = RUN / "source.safetensors", RUN / "text.txt"

SAMPLING = {"temperature": 0.7, "top_k": 0, "top_p": 1.0, "seed": None, "stop": None, "ignore_eos": False}
TRAINING = {
    "data": None,
    "column": None,
    "tokens": None,
    "gate": None,
    "rank": None,
    "lr": None,
    "dtype": None,
    "eval_text": None,
    "log": None,
    "seed": 0,
    "resume": False,
    "force": False,
    "context": None,
    "device": "auto",
    "threads": None,
    "comm": None,
    "active_experts": None,
    "progress": False,
}
CAST = TRAINING | {
    "read": None,
    "max_kl": None,
    "sparsity": None,
    "price": "bytes",
    "minutes": None,
    "sampled": None,
    "recipe": None,
    "l1": None,
    "up_activation": None,
    "router_sparsity": None,
    "teacher": None,
    "eval_every": None,
    "snapshots": None,
    "unrounded": None,
}
PRETRAIN = TRAINING | {"size": "4M", "vocab_size": None, "experts": None, "undecayed": None}

# Runs this short miss their sparsity.
pytestmark = pytest.mark.filterwarnings("ignore::castref.CastrefWarning")


@pytest.fixture
def settings_of(tmp_path_factory, monkeypatch):
    """Gives the settings in a run's resume file. The run is stopped, as by Ctrl-C, as soon as it has written that."""

    def settings_of(run, **options):
        folder = tmp_path_factory.mktemp("run")

        class Stopper(io.StringIO):
            stopped = False

            def write(self, text):
                if not self.stopped and (folder / "out.resume").exists():
                    self.stopped = True
                    raise KeyboardInterrupt
                return super().write(text)

        monkeypatch.setattr("sys.stderr", Stopper())
        with pytest.raises(KeyboardInterrupt):
            run(folder / "out", **options | {"data": TEXT, "device": "cpu", "progress": True})
        with safe_open(folder / "out.resume", "numpy") as file:
            return file.metadata()["castref_resume"]

    return settings_of


@pytest.mark.parametrize(
    ("given", "defaults"),
    [
        ({}, {"dtype": "graded", "recipe": "light", "tokens": 0, "lr": 0.0015, "context": 256}),
        ({"read": 0.6}, {"recipe": "light", "tokens": 16_384, "lr": 0.0015, "sampled": 0.25, "context": 256}),
        ({"dtype": "int5"}, {"read": 1.0}),
        ({"recipe": "light"}, {"read": 0.6}),
        ({"sparsity": 0.9}, {"recipe": "distill", "tokens": 131_072, "sampled": 0.25, "dtype": "f32"}),
        ({"recipe": "paper"}, {"sparsity": 0.9, "sampled": 0}),
    ],
)
def test_cast_takes_its_keywords_and_keeps_their_defaults(given, defaults, settings_of):
    cast = partial(castref.cast, SOURCE)
    implied = settings_of(cast, **given)
    assert settings_of(cast, **CAST | given | defaults) == implied
    assert settings_of(cast, **given, seed=1) != implied


def test_pretrain_takes_its_keywords_and_keeps_their_defaults(settings_of):
    defaults = {"tokens": 8_388_608, "context": 256, "gate": "standard", "dtype": "bf16"}
    implied = settings_of(castref.pretrain)
    assert settings_of(castref.pretrain, **PRETRAIN | defaults) == implied
    assert settings_of(castref.pretrain, size="2M") != implied


def test_generate_and_a_conversation_take_the_keywords_of_stream():
    model, seeded = castref.load(SOURCE, "cpu"), {"seed": 0, "ignore_eos": True}
    stated = model.generate("the", **SAMPLING | seeded, chat=False, max_tokens=128, dense=False)
    assert model.generate("the", **seeded) == stated != ""
    stated = "".join(Conversation(model, max_tokens=128, **SAMPLING | seeded).say("the"))
    assert "".join(Conversation(model, max_tokens=128, **seeded).say("the")) == stated != ""


@pytest.mark.parametrize(
    "shape", [{"gate": "other"}, {"gate": "lopa", "rank": -1}, {"dtype": "other"}, {"sparsity": 2}, {"read": 2}]
)
def test_bench_decode_takes_the_keywords_of_a_synthetic_shape(shape):
    """A value that is refused shows that its keyword is known, and costs no time to build a model."""
    with pytest.raises(castref.CastrefError):
        bench_decode(synthetic="135M", device="cpu", **shape)


def test_the_trainer_calls_each_hook_of_a_loss_as_it_did(tmp_path):
    seen = {}

    @dataclass(frozen=True)
    class Watcher(Loss):
        needs_teacher = True

        def calibrated(self, ops, teacher_residuals):
            seen["calibrated"] = (ops.xp, next(iter(teacher_residuals))[0].shape)
            return self

        def on_logits(self, ops, logits, targets, teacher_logits):
            seen["on_logits"] = (ops.xp, logits.shape, targets.shape, teacher_logits.shape)
            return (logits * logits).sum(), 2 * logits

        def on_residual(self, ops, layer, layers, residual, teacher_residual):
            seen["on_residual", layer] = (ops.xp, layers, residual.shape, teacher_residual.shape)

        def on_gate(self, ops, layer, layers, gated):
            seen["on_gate", layer] = (ops.xp, layers, gated.shape)

        def on_router(self, ops, layer, layers, logits, weights):
            seen["on_router", layer] = (ops.xp, layers, logits.shape, weights.shape)

    given = {"data": TEXT, "tokens": 32, "context": 16, "device": "cpu"}
    recipe = replace(castref.Recipe.named("swap"), name="watch", losses=(Watcher(),))
    castref.pretrain(tmp_path / "mixture", size="20k", experts=3, **given)
    report = castref.inspect(castref.cast(tmp_path / "mixture", tmp_path / "cast", recipe=recipe, **given)["out"])
    assert report["dtype"] == "bf16"

    config = SimpleNamespace(**report["config"])
    residual, logits, router = (32, config.d_model), (32, config.vocab_size), (2, 16, 3)
    expected = {"calibrated": (np, residual), "on_logits": (np, logits, (32,), logits)}
    for layer in range(config.n_layers):
        expected["on_residual", layer] = (np, config.n_layers, residual, residual)
        expected["on_gate", layer] = (np, config.n_layers, (32, config.d_ff))
        expected["on_router", layer] = (np, config.n_layers, router, router)
    assert seen == expected
