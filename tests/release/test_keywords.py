"""The keywords that release 0.1.0 took through ``**options``, which no signature shows, and their defaults."""

import io
import re
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pytest

import castref
from castref import moe
from castref.analysis.bench_decode import bench_decode
from castref.text.conversation import Conversation
from castref.train.losses import Loss

RUN = Path(__file__).parent.parent / "fixtures/version1/unfinished"
SOURCE, TEXT = RUN / "source.safetensors", RUN / "text.txt"

SAMPLING = {"temperature": 0.7, "top_k": 0, "top_p": 1.0, "seed": None, "stop": None, "ignore_eos": False}
TRAINING = {
    "data": None,
    "tokens": None,
    "gate": None,
    "rank": None,
    "lr": None,
    "dtype": None,
    "eval_text": None,
    "log": None,
    "seed": 0,
    "resume": False,
    "context": None,
    "device": "auto",
    "threads": None,
    "comm": None,
    "active_experts": None,
    "progress": False,
}
CAST = TRAINING | {
    "sparsity": None,
    "minutes": None,
    "sampled": None,
    "recipe": "distill",
    "l1": None,
    "up_activation": None,
    "router_sparsity": None,
    "teacher": None,
}
PRETRAIN = TRAINING | {"size": "4M", "vocab_size": None, "experts": None, "undecayed": None}

# Runs this short miss their sparsity, and those that are only announced would repeat their text.
pytestmark = pytest.mark.filterwarnings("ignore::castref.CastrefWarning")


def test_cast_takes_its_keywords_and_keeps_their_defaults(tmp_path):
    given = {"data": TEXT, "tokens": 1024, "device": "cpu", "recipe": "distill"}
    castref.cast(SOURCE, tmp_path / "implied", **given)
    castref.cast(SOURCE, tmp_path / "stated", **CAST | given)
    assert (tmp_path / "implied").read_bytes() == (tmp_path / "stated").read_bytes()
    casting = castref.inspect(tmp_path / "implied")["casting"]
    expected = {"sparsity": 0.9, "sampled": 0.25, "context": 256, "seed": 0, "dtype": "f32"}
    assert {key: casting[key] for key in expected} == expected


def test_pretrain_takes_its_keywords_and_keeps_their_defaults(tmp_path):
    given = {"data": TEXT, "tokens": 256, "size": "20k", "device": "cpu"}
    castref.pretrain(tmp_path / "implied", **given)
    castref.pretrain(tmp_path / "stated", **PRETRAIN | given)
    assert (tmp_path / "implied").read_bytes() == (tmp_path / "stated").read_bytes()
    report = castref.inspect(tmp_path / "implied")
    assert (report["dtype"], report["config"]["max_context"], report["config"]["gate_rank"]) == ("bf16", 256, None)


class StopAtTheBudget(io.StringIO):
    """A stderr that stops a run, as Ctrl-C would, when the run announces how many tokens it will train on."""

    def write(self, text):
        if re.search(r": [\d,]+ tokens", text):
            raise KeyboardInterrupt(text)
        return super().write(text)


def test_the_default_budgets_and_size_are_what_they_were(tmp_path, monkeypatch):
    monkeypatch.setattr("sys.stderr", StopAtTheBudget())
    with pytest.raises(KeyboardInterrupt, match="131,072 tokens"):
        castref.cast(
            SOURCE, tmp_path / "cast", data=TEXT, sparsity=0.9, sampled=0, context=32, device="cpu", progress=True
        )
    with pytest.raises(KeyboardInterrupt, match=r"3,966,368 parameters.* 8,388,608 tokens"):
        castref.pretrain(tmp_path / "pretrained", data=TEXT, device="cpu", progress=True)


def test_generate_and_a_conversation_take_the_keywords_of_stream():
    model, seeded = castref.load(SOURCE, "cpu"), {"seed": 0, "ignore_eos": True}
    stated = model.generate("the", **SAMPLING | seeded, chat=False, max_tokens=128, dense=False)
    assert model.generate("the", **seeded) == stated != ""
    stated = "".join(Conversation(model, max_tokens=128, **SAMPLING | seeded).say("the"))
    assert "".join(Conversation(model, max_tokens=128, **seeded).say("the")) == stated != ""


@pytest.mark.parametrize(
    ("shape", "blamed"),
    [
        ({"gate": "other"}, "gate"),
        ({"gate": "lopa", "rank": -1}, "rank"),
        ({"dtype": "other"}, "other"),
        ({"sparsity": 2}, "sparsity"),
    ],
)
def test_bench_decode_takes_the_keywords_of_a_synthetic_shape(shape, blamed):
    """A value that is refused shows that its keyword is known, and costs no time to build a model."""
    with pytest.raises(castref.CastrefError, match=blamed):
        bench_decode(synthetic="135M", device="cpu", **shape)


def test_a_synthetic_shape_keeps_its_defaults():
    result = bench_decode(synthetic="135M", context=2, prefill=1, steps=1, rounds=1, device="cpu")
    assert (result["dtype"], result["sparsity"]) == ("bf16", pytest.approx(0.9, abs=0.02))


@pytest.mark.parametrize("forward", [moe.sparse_forward, moe.dense_forward])
def test_the_oracle_of_a_mixture_takes_the_activations(forward):
    normal = np.random.default_rng(0).standard_normal
    layer = (normal((2, 5)), moe.Router(normal((3, 5)), 2), normal((3, 7, 5)), normal((3, 7, 5)), normal((3, 5, 7)))
    assert np.array_equal(forward(*layer), forward(*layer, activation="rs+", up_activation=None))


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
    castref.pretrain(tmp_path / "mixture", size="20k", experts=3, dtype="f32", **given)
    castref.cast(tmp_path / "mixture", tmp_path / "cast", recipe=castref.Recipe("watch", (Watcher(),)), **given)

    config = castref.load(tmp_path / "cast", "cpu").config
    residual, logits, router = (32, config.d_model), (32, config.vocab_size), (2, 16, 3)
    expected = {"calibrated": (np, residual), "on_logits": (np, logits, (32,), logits)}
    for layer in range(config.n_layers):
        expected["on_residual", layer] = (np, config.n_layers, residual, residual)
        expected["on_gate", layer] = (np, config.n_layers, (32, config.d_ff))
        expected["on_router", layer] = (np, config.n_layers, router, router)
    assert seen == expected
