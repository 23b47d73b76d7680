import json
import shutil
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
import pytest

import castref
import tiny
from castref import CastrefError, CastrefWarning, reference
from castref.casting.teachers import fingerprint
from castref.data.sequences import CorpusText, MixedText, SampledText
from castref.train import loop, planning, store
from castref.train.losses import CrossEntropy, Loss
from castref.train.ops.plain import Ops
from castref_engine.checkpoint.base import TextAssets
from castref_engine.checkpoint.castfile import write_cast_file
from castref_engine.checkpoint.sources import open_checkpoint
from castref_engine.world import ALONE

pytestmark = pytest.mark.usefixtures("short_steps")


def divergence(model, original, ids):
    ours, theirs = (castref.load(source, "cpu").logits(ids) for source in (model, original))
    ours, theirs = (x - np.logaddexp.reduce(x, axis=1, keepdims=True) for x in (ours, theirs))
    return np.mean(np.sum(np.exp(theirs) * (theirs - ours), axis=1))


def test_distilling_reaches_the_sparsity_nearer_the_original_than_thresholds_alone(cast, folder):
    trained = cast(sparsity=0.8, tokens=24_000, lr=5e-3, sampled=0)  # a random model writes only noise
    untrained = cast("timing.safetensors", sparsity=0.8, tokens=0)
    assert trained["sparsity"] == pytest.approx(0.8, abs=0.015)
    assert untrained["sparsity"] == pytest.approx(0.8, abs=0.015)
    ids = tiny.byte_tokenizer().encode(tiny.prose(6, seed=5)).ids
    with pytest.warns(CastrefWarning, match="timing only"):
        baseline = divergence(untrained["out"], folder, ids)
    assert divergence(trained["out"], folder, ids) < 0.75 * baseline

    # The file's decoder and the trainer's forward pass are the same model.
    expected = reference.logits(open_checkpoint(trained["out"]), ids)
    assert castref.load(trained["out"], "cpu").logits(ids) == pytest.approx(expected, abs=1e-4)


@pytest.mark.parametrize(("recipe", "activation"), [("swap", "rs+"), ("relu", "relu"), ("dense", "silu")])
def test_recipes_without_a_target_learn_the_text(cast, recipe, activation):
    result = cast(recipe=recipe, lr=1e-2)
    assert result["nll_after"] < result["nll_before"] - 0.5
    assert (result["sparsity"] > 0.2) == (recipe != "dense")
    assert open_checkpoint(result["out"]).config.activation == activation


def test_the_penalty_raises_sparsity_and_a_miss_is_reported(cast):
    with pytest.warns(CastrefWarning, match="short of the 0.99 asked for"):
        weak, strong = (cast(recipe="paper", l1=l1, lr=1e-2, sparsity=0.99, tokens=4096) for l1 in (1e-6, 30.0))
    assert strong["sparsity"] > weak["sparsity"] + 0.1


@pytest.mark.filterwarnings("ignore:the held-out sparsity")
@pytest.mark.parametrize(
    ("options", "error"),
    [
        ({}, KeyboardInterrupt),
        ({"data": None, "dtype": "int8"}, SystemExit),
        ({"recipe": replace(castref.Recipe.named("paper"), optimiser="muon")}, SystemExit),
    ],
)
def test_a_resumed_run_writes_the_file_of_an_unbroken_one(cast, stop_at, tmp_path, monkeypatch, options, error):
    cast("whole.safetensors", log=tmp_path / "whole.jsonl", **options)
    monkeypatch.setattr(store, "SAVE_SECONDS", 0 if error is SystemExit else 1e9)  # Ctrl-C saves; a kill cannot
    stop_at(5, error)
    with pytest.raises(error):
        cast(log=tmp_path / "log.jsonl", **options)
    assert not (tmp_path / "cast.safetensors").exists()
    (tmp_path / ".cast.safetensors.resume.0123abcd.partial").write_bytes(b"left by a kill")
    stop_at(4, AssertionError("the run went back"))
    cast(resume=True, log=tmp_path / "log.jsonl", **options)
    assert (tmp_path / "cast.safetensors").read_bytes() == (tmp_path / "whole.safetensors").read_bytes()
    assert (tmp_path / "log.jsonl").read_text() == (tmp_path / "whole.jsonl").read_text()
    assert [json.loads(line)["step"] for line in (tmp_path / "log.jsonl").read_text().splitlines()] == list(range(1, 9))
    assert not list(tmp_path.glob("*.resume*"))


def test_unfinished_work_is_neither_changed_nor_lost(cast, stop_at, tmp_path):
    with pytest.raises(CastrefError, match="to resume from"):
        cast(resume=True)
    stop_at(2, KeyboardInterrupt)
    with pytest.raises(KeyboardInterrupt):
        cast()
    before = (tmp_path / "cast.safetensors.resume").read_bytes()
    with pytest.raises(CastrefError, match="add --resume"):
        cast()
    (tmp_path / "other.txt").write_text(tiny.prose(6000, seed=1), "utf-8")
    changes = {"data": tmp_path / "other.txt", "model": tiny.write_model_folder(tmp_path / "other", tiny.hf_tensors(1))}
    for key, value in (changes | {"sparsity": 0.8, "tokens": 4096, "lr": 0.1, "seed": 1, "recipe": "swap"}).items():
        with pytest.raises(CastrefError, match=f"another {key}"):
            cast(resume=True, **{key: value})
    assert (tmp_path / "cast.safetensors.resume").read_bytes() == before


def test_minutes_become_a_budget_that_a_resumed_run_keeps(cast, stop_at, monkeypatch):
    monkeypatch.setattr(planning, "training_pace", lambda *arguments: 256.0)
    stop_at(1, KeyboardInterrupt)
    with pytest.raises(KeyboardInterrupt):
        cast(tokens=None, minutes=0.1)
    monkeypatch.setattr(planning, "training_pace", lambda *arguments: 1e4)
    assert cast(tokens=None, minutes=0.1, resume=True)["tokens"] == 6 * 256


def test_progress_gives_the_budget_and_the_time_left_and_changes_nothing(cast, tmp_path, capsys):
    cast(tokens=4096), cast("shown.safetensors", tokens=4096, progress=True)
    said = capsys.readouterr().err
    assert ("4,096 tokens" in said, " left" in said) == (True, True)
    assert (tmp_path / "cast.safetensors").read_bytes() == (tmp_path / "shown.safetensors").read_bytes()


def test_a_loss_that_turns_nan_stops_the_run_and_keeps_the_checkpoint(cast, tmp_path, monkeypatch):
    calls = []

    @dataclass(frozen=True)
    class Failing(Loss):
        def on_logits(self, ops, logits, targets, teacher_logits):
            calls.append(1)
            return (np.nan if len(calls) > 3 else 0.0), 0 * logits

    monkeypatch.setattr(store, "SAVE_SECONDS", 0)
    recipe = castref.Recipe("failing", (CrossEntropy(), Failing()))
    with pytest.raises(CastrefError, match="NaN or infinite at step 4"):
        cast(recipe=recipe)
    calls[:] = []
    monkeypatch.setattr(Failing, "on_logits", Loss.on_logits)
    assert np.isfinite(cast(recipe=recipe, resume=True)["nll_after"])


def test_casting_further_asks_for_a_local_teacher(cast, folder, tmp_path):
    original = shutil.copytree(folder, tmp_path / "original")
    first = cast("first.safetensors", model=original)
    with pytest.raises(CastrefError, match="cast from a local model; say where that is with --teacher"):
        cast(model=first["out"])
    with pytest.raises(CastrefError, match="would replace the model"):
        cast("original/model.safetensors", model=first["out"], teacher=original, force=True)
    assert cast(model=first["out"], teacher=folder)["nll_before"] == first["nll_before"]


def test_casting_further_finds_a_teacher_on_the_hub_and_checks_it(cast, folder, tmp_path, monkeypatch):
    original = shutil.copytree(folder, tmp_path / "original")
    monkeypatch.setattr("castref_engine.checkpoint.sources.download", {"owner/name": original}.__getitem__)
    first = cast("first.safetensors", model="owner/name")
    assert open_checkpoint(first["out"]).casting["teacher"]["hub_id"] == "owner/name"
    assert cast(model=first["out"])["nll_before"] == first["nll_before"]
    tiny.write_model_folder(original, tiny.hf_tensors(1))
    with pytest.raises(CastrefError, match="has changed"):
        cast(model=first["out"])


def test_an_older_file_s_relative_path_is_never_sent_to_the_hub(cast, folder, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("castref_engine.checkpoint.sources.download", None)
    source = open_checkpoint(folder)
    record = {"teacher": {"name": "models/base", "fingerprint": fingerprint(source)}}
    write_cast_file(old := tmp_path / "old.safetensors", replace(source, casting=record))
    with pytest.raises(CastrefError, match="--teacher"):
        cast(model=old)
    shutil.copytree(folder, "models/base")
    assert open_checkpoint(cast(model=old)["out"]).casting["teacher"] == {"fingerprint": fingerprint(source)}


def test_a_quantised_cast_is_trained_on_the_weights_that_it_stores(cast, monkeypatch):
    seen = []
    monkeypatch.setattr(
        "castref.casting.train.run_steps", lambda *given: (loop.run_steps(*given), seen.append(given[2]))
    )
    stored = open_checkpoint(cast(dtype="int4")["out"])
    for name, working in seen[0].student.parameters.working.items():
        assert np.array_equal(stored.read_float(name), working), name


def test_a_job_is_made_to_fit_in_memory_or_refused_with_the_numbers(cast, monkeypatch):
    config, recipe = tiny.config(d_model=960, d_ff=2560, n_layers=32), castref.Recipe.named("distill")
    plan = planning.make_plan(10**6, 256, "cpu", planning.TRAINING)
    peak_bytes = partial(planning.memory_bytes, config, recipe, ops=Ops(), quantised=False)
    monkeypatch.setattr(Ops, "memory_limit", lambda self: peak_bytes(plan) - 1)
    assert planning.fit_memory(plan, peak_bytes, Ops(), ALONE).recompute
    monkeypatch.setattr(Ops, "memory_limit", lambda self: 10**5)
    with pytest.raises(CastrefError, match=r"needs about [\d.]+ GB of memory, but this system allows"):
        cast()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"sparsity": 1.0}, "sparsity must be"),
        ({"sparsity": float("nan")}, "sparsity must be"),
        ({"tokens": -1}, "tokens must be"),
        ({"minutes": 1}, "not both"),
        ({"recipe": "best"}, "unsupported recipe 'best'"),
        ({"sampled": 1.5}, "sampled must be"),
        ({"sampled": 0.5, "data": None}, "give the rest with --data"),
        ({"l1": 0.1}, "no L1 penalty"),
        ({"context": 999}, "from 2 to 320"),
        ({"data": "missing.txt"}, "no text at missing.txt"),
        ({"out": "missing/cast.safetensors"}, "cannot write in"),
    ],
)
def test_bad_options_are_refused_before_any_work(cast, tmp_path, options, message):
    with pytest.raises(CastrefError, match=message):
        cast(**options)
    assert not list(tmp_path.iterdir())


def test_no_output_replaces_the_training_text(cast, corpus):
    with pytest.raises(CastrefError, match="would replace text"):
        cast(out=corpus, force=True)
    with pytest.raises(CastrefError, match="not a training log"):
        cast(log=corpus)
    assert corpus.read_text("utf-8") == tiny.prose(6000)


def test_held_out_text_is_never_trained_on(folder, corpus, tmp_path):
    model = castref.load(folder, "cpu")
    for text in (CorpusText(model.tokenizer, corpus, 63, 500, 9, seed=0), SampledText(model, 63, 70, 9, seed=0)):
        trained = {sequence.tobytes() for sequence in text.sequences(0, 70)}
        assert len(trained) == 70
        assert [sequence.tobytes() in trained for sequence in text.held_out()] == [False] * 9
    assert [model.tokenizer.decode(sequence[:7]) == "user: " for sequence in text.sequences(0, 2)] == [False, True]
    (tmp_path / "short.txt").write_text("too short")
    with pytest.raises(CastrefError, match="has 10 tokens, but needs at least 128"):
        CorpusText(model.tokenizer, tmp_path / "short.txt", 63, 1, 1, seed=0)


def test_mixed_text_takes_each_source_in_order_and_in_its_share(folder, corpus):
    model = castref.load(folder, "cpu")
    written, sampled = CorpusText(model.tokenizer, corpus, 15, 14, 1, seed=0), SampledText(model, 15, 6, 0, seed=0)
    mixed = MixedText(written, sampled, 0.3)
    sequences, own = np.concatenate([mixed.sequences(0, 7), mixed.sequences(7, 13)]), [3, 6, 9, 13, 16, 19]
    assert np.array_equal(sequences[own], sampled.sequences(0, 6))
    assert np.array_equal(np.delete(sequences, own, axis=0), written.sequences(0, 14))


@pytest.mark.parametrize(("options", "share"), [({}, 0.25), ({"sampled": 0}, 0), ({"recipe": "swap"}, 0)])
def test_a_teacher_adds_its_own_text_to_a_corpus_unless_told_not_to(cast, monkeypatch, options, share):
    taken, sequences = [], SampledText.sequences
    monkeypatch.setattr(SampledText, "sequences", lambda self, *span: taken.append(span) or sequences(self, *span))
    assert open_checkpoint(cast(tokens=4096, **options)["out"]).casting["sampled"] == share
    assert len(set(taken)) == share * 4096 / 32


def test_a_model_that_cannot_start_a_text_trains_on_the_corpus_and_says_so(cast, folder, tmp_path):
    source = open_checkpoint(folder)
    write_cast_file(model := tmp_path / "mute.safetensors", replace(source, text=TextAssets(source.text.tokenizer)))
    with pytest.warns(CastrefWarning, match="--data alone"):
        assert open_checkpoint(cast(model=model)["out"]).casting["sampled"] == 0
    with pytest.raises(CastrefError, match="no start or end token"):
        cast(model=model, sampled=0.5)
