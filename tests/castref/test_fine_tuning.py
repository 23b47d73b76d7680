"""Training on conversations."""

import io
import json
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

import castref
import tiny
from castref import CastrefError, CastrefWarning
from castref.data.loss_mask import token_ids
from castref.data.sequences import ConversationText
from castref.testing import check_gradient
from castref.train import planning
from castref.train.losses import ReplyCrossEntropy
from castref.train.ops.choice import open_ops
from castref.train.ops.plain import Ops
from castref.train.trainer import Plan, Trainer
from castref_engine.checkpoint.sources import open_checkpoint
from data_cases import chats, turns, write, write_chat_model

pytestmark = pytest.mark.usefixtures("short_steps")

RECIPE = castref.Recipe.named("finetune")
LIGHT = replace(castref.Recipe.named("light"), exact_rows=16)
KINDS = {
    "gate": ("sparsity", {"sparsity": 0.7, "dtype": "int8"}),
    "light": ("read", {"read": 0.6, "dtype": "int4", "recipe": LIGHT}),
    "quantised": ("read", {"read": 1, "dtype": "int4", "recipe": LIGHT}),
    "deep": ("read", {"read": 0.5, "recipe": "distill"}),
}


@pytest.fixture(scope="module")
def chat_model(tmp_path_factory):
    return write_chat_model(tmp_path_factory.mktemp("chat"))


@pytest.fixture
def talk(tmp_path, monkeypatch):
    monkeypatch.setattr("castref.casting.budget.CALIBRATION_TOKENS", {"cpu": 512})
    monkeypatch.setattr("castref.train.run.HELD_OUT_TOKENS", 1024)
    monkeypatch.setattr("castref.casting.budget.GATE_SETTLING_TOKENS", 1024)
    return write(tmp_path / "talk.parquet", chats(60))


def test_the_gradient_is_right():
    check_gradient(RECIPE)
    check_gradient(RECIPE, tiny.light_config())


def test_only_replies_count_in_the_loss():
    random = np.random.default_rng(0)
    logits, targets, scored = random.standard_normal((9, 67)), random.integers(67, size=9), np.arange(9) % 3 > 0
    expected, rows = Ops(np.float64).cross_entropy(logits[scored], targets[scored])
    marked = np.where(scored, targets, ~targets)
    value, gradient = ReplyCrossEntropy().on_logits(open_ops("cpu", 1), logits.astype(np.float32), marked, None)
    assert (value, gradient[scored]) == (pytest.approx(expected, rel=1e-5), pytest.approx(rows, abs=1e-6))
    assert not gradient[~scored].any()


def test_a_step_s_loss_is_what_evaluate_finds_in_any_micro_batches(chat_model, tmp_path):
    path = write(tmp_path / "a.json", [{"messages": turns("q" * size, "r" * (20 - size))} for size in (2, 9, 17)])
    model = castref.load(chat_model, "cpu")
    sequences, reports = ConversationText(model.tokenizer, path, 50, 3, 0, seed=0, limit=50).sequences(0, 3), []
    for micro in (1, 3):
        trainer = Trainer(tiny.network(model.checkpoint), None, RECIPE, Plan(1, 3, 50, micro, 0.01, 0.0))
        reports.append(trainer.step(sequences))
    assert reports[0] == pytest.approx(reports[1])
    assert reports[0].loss == pytest.approx(castref.evaluate(model, path)["nll"], abs=1e-4)


def test_each_reply_is_trained_on_once_after_its_prompt_or_is_held_out(chat_model, tmp_path):
    tokenizer = castref.load(chat_model, "cpu").tokenizer
    path = write(tmp_path / "a.json", [{"messages": turns(f"q{n}" + "?" * n, f"r{n};")} for n in range(30)])
    text = ConversationText(tokenizer, path, 16, 1, 8, seed=0, limit=320)
    found = []
    for sequence in [*text.held_out(), *text.sequences(0, len(text.lengths))]:
        number = int(tokenizer.decode(sequence[sequence >= 0].tolist())[1:-1])
        assert tokenizer.decode(token_ids(sequence).tolist()) == f"user:q{number}{'?' * number}assistant:r{number};"
        found.append(number)
    assert (sorted(found), 0 < len(text.held_out()) < 9) == (list(range(30)), True)
    with pytest.warns(CastrefWarning, match="9 of 30 conversations exceed"):
        cut = ConversationText(tokenizer, path, 44, 1, 2, seed=0, limit=44)
    assert all(tokenizer.decode(token_ids(each).tolist()).startswith("user:") for each in cut.sequences(0, 30))


@pytest.mark.filterwarnings("ignore:the training text has")
def test_by_default_a_fine_tune_s_loss_is_that_of_each_whole_conversation_alone(tmp_path):
    """With a learning rate of 0 and one step over all the conversations, the log has what evaluate finds."""
    model = write_chat_model(tmp_path / "model")
    config = json.loads((model / "config.json").read_text())
    (model / "config.json").write_text(json.dumps(config | {"max_position_embeddings": 2048}))
    records = [{"messages": turns("q" * size, "the reply")} for size in (3, 30, 700)]
    path, log = write(tmp_path / "a.json", records), tmp_path / "log"
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(planning, "TRAINING", planning.TRAINING._replace(tokens=900))
        options = {"data": path, "eval_text": path, "tokens": 900, "lr": 0, "log": log, "device": "cpu"}
        tuned = castref.cast(model, tmp_path / "tuned", recipe="finetune", **options)
    expected = castref.evaluate(model, path, device="cpu")["nll"]
    assert json.loads(log.read_text().splitlines()[0])["loss"] == pytest.approx(expected, abs=0.02)
    assert (tuned["nll_after"], tuned["eval_tokens"]) == (pytest.approx(expected, abs=1e-4), 30)


@pytest.mark.parametrize("kind", KINDS)
def test_a_cast_learns_the_replies_holds_its_goal_and_resumes(cast, chat_model, talk, tmp_path, stop_at, kind):
    metric, goal = KINDS[kind]
    made = cast(model=chat_model, tokens=512, sampled=0, threads=1, **goal)
    options = {"model": made["out"], "recipe": "finetune", "data": talk, "eval_text": talk, "context": 64, "lr": 0.02}
    tuned = cast("tuned", **options, threads=1)
    assert tuned["nll_after"] < tuned["nll_before"] - 1
    assert (tuned[metric], tuned["dtype"]) == (pytest.approx(made[metric], abs=0.02), made["dtype"])
    found = castref.evaluate(tuned["out"], talk, max_tokens=1024, device="cpu")
    assert (found["nll"], found["tokens"]) == (pytest.approx(tuned["nll_after"]), tuned["eval_tokens"])
    casting = open_checkpoint(tuned["out"]).casting
    assert (casting["teacher"], "kl" in casting["quality"]) == (None, False)

    if kind not in ("gate", "light"):  # the others take the same run as a light cast
        return
    stop_at(3, KeyboardInterrupt)
    with pytest.raises(KeyboardInterrupt):
        cast("broken", **options, threads=1)
    assert (
        Path(cast("broken", **options, threads=1, resume=True)["out"]).read_bytes() == Path(tuned["out"]).read_bytes()
    )


def test_the_command_fine_tunes_with_named_columns_and_logs_the_replies_nll(run, cast, chat_model, tmp_path):
    path = write(tmp_path / "a.csv", [{"q": f"what is {n}?", "a": f"it is {n}"} for n in range(60)])
    model, log = cast(model=chat_model, tokens=0, read=0.7)["out"], tmp_path / "log"
    flags = ("--data", path, "--column", "q,a", "--tokens", 1024, "--context", 64, "--log", log, "--device", "cpu")
    tuned = run("cast", "--model", model, "--recipe", "finetune", "--out", tmp_path / "tuned", *flags, "--json")
    assert json.loads(log.read_text().splitlines()[-1])["held_out_nll"] == pytest.approx(tuned["nll_after"], abs=0.05)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"data": None}, "needs conversations"),
        ({"read": 0.5}, "takes no --read"),
        ({"max_kl": 0.1}, "takes no --max-kl"),
    ],
)
def test_what_fine_tuning_cannot_do_is_refused(cast, options, message):
    with pytest.raises(CastrefError, match=message):
        cast(recipe="finetune", **options)


def test_casts_and_pretraining_take_conversations_alike_from_a_file_and_a_pipe(cast, chat_model, talk, monkeypatch):
    def pretrain(out, **options):
        return castref.pretrain(talk.with_name(out), size="20k", context=32, device="cpu", **options)

    lines = write(talk.with_name("talk.jsonl"), chats(60)).read_bytes()
    for train in (lambda out, **options: cast(out, chat_model, sampled=0, **options), pretrain):
        monkeypatch.setattr("sys.stdin", SimpleNamespace(buffer=io.BytesIO(lines)))
        piped, named = (Path(train(out, data=data, tokens=512)["out"]) for out, data in (("a", "-"), ("b", talk)))
        assert piped.read_bytes() == named.read_bytes()
        assert castref.evaluate(named, talk, device="cpu")["tokens"] > 0  # which takes a template
