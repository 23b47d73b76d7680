"""What holds for every kind of cast: the goal that the flags imply, and that no bad or stopped run loses anything."""

import json
import shutil
from dataclasses import replace
from pathlib import Path

import pytest

import castref
import tiny
from cast_cases import fail_at_call
from castref import CastrefError, CastrefWarning
from castref.casting import evaluate, formats
from castref.casting.options import with_defaults
from castref.casting.quantise import Quantiser
from castref.data.sequences import SampledText
from castref.model import DEMO
from castref.train.log import Log
from castref.train.recipes import DeepRecipe, LightRecipe, Recipe
from castref.train.run import Run
from castref.train.trainer import Trainer
from castref_engine.checkpoint.sources import open_checkpoint
from castref_engine.checkpoint.tensorfile import TensorFile

GRADED = {"dtype": "graded"}
KINDS = {
    "light": {"read": 0.7, "dtype": "int4", "tokens": 1024},
    "deep": {"read": 0.6, "dtype": "int4", "recipe": "distill", "tokens": 1024},
    "gate": {"sparsity": 0.8, "tokens": 512},
}


@pytest.fixture(autouse=True)
def short(short_steps, monkeypatch):
    monkeypatch.setattr("castref.train.run.HELD_OUT_TOKENS", 512)
    monkeypatch.setattr("castref.casting.budget.GATE_SETTLING_TOKENS", 1024)


@pytest.mark.parametrize(
    ("given", "kind", "goal"),
    [
        ({}, LightRecipe, GRADED),
        ({"gate": "standard"}, LightRecipe, GRADED),
        ({"max_kl": 0.2}, LightRecipe, GRADED | {"max_kl": 0.2}),
        ({"bits": 2.5}, LightRecipe, GRADED | {"bits": 2.5}),
        ({"recipe": "light", "dtype": "graded"}, LightRecipe, GRADED),
        ({"gate": "lopa", "bits": 2}, Recipe, GRADED | {"sparsity": 0.9, "bits": 2}),
        ({"recipe": "distill", "read": 0.4, "dtype": "graded"}, DeepRecipe, GRADED | {"read": 0.4}),
        ({"recipe": "light", "max_kl": 0.2}, LightRecipe, {"max_kl": 0.2}),
        ({"price": "time"}, LightRecipe, {"max_kl": 0.1}),
        ({"dtype": "bf16"}, LightRecipe, {"max_kl": 0.1}),
        ({"dtype": "int4"}, LightRecipe, {"read": 1}),
        ({"dtype": "int8", "max_kl": 0.3}, LightRecipe, {"max_kl": 0.3}),
        ({"recipe": "light", "dtype": "int4"}, LightRecipe, {"read": 0.6}),
        ({"sparsity": 0.8}, Recipe, {"sparsity": 0.8}),
        ({"gate": "lopa"}, Recipe, {"sparsity": 0.9}),
        ({"recipe": "paper", "dtype": "int4"}, Recipe, {"sparsity": 0.9}),
        ({"recipe": "swap"}, Recipe, {}),
        ({"gate": "lopa", "read": 0.4}, DeepRecipe, {"read": 0.4}),
        ({"recipe": "distill", "max_kl": 0.2}, DeepRecipe, {"max_kl": 0.2}),
    ],
    ids=str,
)
def test_the_flags_choose_the_kind_and_the_goal(given, kind, goal):
    options = with_defaults(given, DEMO, {})
    assert type(options.recipe_on("cpu")) is kind
    found = {name: value for name in ("bits", "read", "max_kl", "sparsity") if (value := getattr(options, name))}
    assert found | (GRADED if options.dtype == "graded" else {}) == goal


def test_with_no_goal_the_command_stays_within_a_kl_and_read_alone_quantises(run, folder, tmp_path):
    flags = ("cast", "--model", folder, "--out", tmp_path / "out", "--tokens", 512, "--context", 32, "--device", "cpu")
    made = run(*flags, "--json")
    assert (made["recipe"], made["dtype"], made["kl"] <= 0.06) == ("light", "graded", True)
    made = run(*flags, "--recipe", "light", "--max-kl", 0.1, "--json")
    assert (made["dtype"], 0.09 < made["kl"] <= 0.1) == ("int4", True)
    made = run(*flags, "--read", 1, "--json")
    assert (made["dtype"], made["read"]) == ("int4", 1)


def test_the_bundled_model_is_its_own_teacher(tmp_path):
    made = castref.cast(DEMO, tmp_path / "out", sparsity=0.9, tokens=0, context=8, device="cpu")
    assert (
        open_checkpoint(made["out"]).casting["model"] == open_checkpoint(made["out"]).casting["teacher"]["fingerprint"]
    )


def test_a_missed_kl_leads_to_a_wider_format_unless_one_was_named(cast, monkeypatch, tmp_path):
    monkeypatch.setattr(formats, "_AFTER_CALIBRATION", 0.0)  # so that int4 seems to fit
    options, out = {"max_kl": 0.004, "sampled": 0, "tokens": 512}, tmp_path / "cast.safetensors"
    made = cast(**options)
    assert (made["dtype"] in ("int5", "int8"), made["kl"] <= 0.004) == (True, True)
    good = out.read_bytes()
    for name in ("cast.failed.safetensors", "cast.failed2.safetensors"):
        with pytest.raises(CastrefError, match=rf"above 0.004, so it is kept as .*{name} .* a wider --dtype"):
            cast(**options, dtype="int4")
        assert open_checkpoint(tmp_path / name).casting["quality"]["kl"] > 0.004
    assert (out.read_bytes(), len(list(tmp_path.iterdir()))) == (good, 3)


def test_a_kl_from_few_tokens_is_warned_of(cast, tmp_path):
    (short := tmp_path / "short.txt").write_text(tiny.prose(20), "utf-8")
    with pytest.warns(CastrefWarning, match=r"only \d+ held-out tokens"):
        cast(max_kl=0.1, sampled=0, tokens=512, eval_text=short)


@pytest.mark.parametrize("goal", [("--read", 0.05), ("--sparsity", 0.999), ("--recipe", "dense", "--lr", 30)], ids=str)
def test_a_ruined_cast_fails_and_is_kept_aside(run, corpus, tmp_path, goal):
    tensors = tiny.hf_tensors()
    tensors["model.norm.weight"] *= 1 if "dense" in goal else 8
    model, out, kept = tiny.write_model_folder(tmp_path / "sharp", tensors), tmp_path / "out", tmp_path / "out.failed"
    flags = ("cast", "--model", model, "--out", out, "--data", corpus, "--sampled", 0, "--context", 32, *goal)
    _, said = run(*flags, "--device", "cpu", "--tokens", 512, status=1)
    assert ("the cast is ruined" in said, f"kept as {kept}" in said, "trying" in said) == (True, True, False)
    assert set(tmp_path.iterdir()) == {model, kept}
    with pytest.warns(CastrefWarning, match="ruined"):
        castref.load(kept, "cpu")
    if "dense" not in goal:  # one that is for timing is written
        assert ("warning: the cast is ruined" in run(*flags, "--device", "cpu", "--tokens", 0)[1], out.exists()) == (
            True,
            True,
        )


def test_a_recipe_that_learns_the_text_may_leave_its_original(cast, recwarn):
    made = cast(recipe="dense", lr=0.03, tokens=8192)
    assert (made["kl"] > 1, made["nll_after"] < made["nll_before"]) == (True, True)
    castref.load(made["out"], "cpu")
    assert not recwarn


def test_only_castref_s_own_files_are_replaced_without_force(cast, corpus, tmp_path):
    (thesis := tmp_path / "thesis").write_text("mine")
    runs = [
        lambda **more: cast("thesis", tokens=0, **more),
        lambda **more: cast(**KINDS["deep"] | {"tokens": 0}, unrounded=thesis, **more),
        lambda **more: castref.pretrain(thesis, data=corpus, size="20k", tokens=64, context=32, device="cpu", **more),
    ]
    for start in runs:
        with pytest.raises(CastrefError, match="--force"):
            start()
        assert thesis.read_text() == "mine"
        start(force=True)
        assert open_checkpoint(thesis).casting
        thesis.write_text("mine")


def test_a_file_that_takes_the_output_s_name_during_a_run_is_kept_and_so_is_the_run(cast, monkeypatch, tmp_path):
    out = tmp_path / "cast.safetensors"
    fail_at_call(monkeypatch, Log, "add", 1, lambda: out.write_text("mine"))
    with pytest.raises(CastrefError, match="--force"):
        cast(**KINDS["gate"])
    assert out.read_text() == "mine"
    monkeypatch.setattr(Trainer, "step", None)
    assert cast(**KINDS["gate"], resume=True, force=True)["tokens"] == 512


@pytest.mark.parametrize("kind", KINDS)
def test_a_cast_file_names_no_local_path(cast, folder, corpus, kind):
    made = cast(**KINDS[kind], eval_text=corpus)
    header = json.dumps(TensorFile(Path(made["out"])).metadata)
    assert [path for path in (folder, corpus) if path.parent.name in header or path.name in header.split('"')] == []
    assert made["eval_text"] == str(corpus)


@pytest.mark.parametrize("kind", KINDS)
def test_a_cast_that_is_stopped_in_every_stage_in_turn_writes_the_bytes_of_an_unbroken_one(
    cast, folder, monkeypatch, tmp_path, kind
):
    options = KINDS[kind] | {"data": None}
    with monkeypatch.context() as patch:
        steps, layers = fail_at_call(patch, Trainer, "step", 0), fail_at_call(patch, Quantiser, "quantise_layer", 0)
        cast("whole.safetensors", **options)
    whole = len(steps), len(layers)

    a_step, a_layer = (Trainer, "step", 2), (Quantiser, "quantise_layer", 2)
    middle = {"light": [a_layer, a_step], "deep": [a_step, a_layer, a_step], "gate": [a_step]}[kind]
    stops = [(SampledText, "held_out", 1), (SampledText, "sequences", 1), *middle]
    stops += [(evaluate, "bytes_per_token", 1), (Run, "write", 1)]
    steps, layers = (
        fail_at_call(monkeypatch, Trainer, "step", 0),
        fail_at_call(monkeypatch, Quantiser, "quantise_layer", 0),
    )
    for number, stop in enumerate(stops):
        with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
            fail_at_call(patch, *stop)
            cast(**options, resume=number > 0)
        assert not (tmp_path / "cast.safetensors").exists()
    castref.cast(folder, tmp_path / "cast.safetensors", resume=True, device="cpu")
    assert (tmp_path / "cast.safetensors").read_bytes() == (tmp_path / "whole.safetensors").read_bytes()
    assert (len(steps), len(layers)) == whole  # so no finished work was done again


@pytest.mark.parametrize("kind", KINDS)
def test_a_source_that_changes_is_an_error_and_the_run_goes_on_once_it_is_back(
    cast, folder, monkeypatch, tmp_path, kind
):
    source, newer = (
        shutil.copytree(folder, tmp_path / "source"),
        tiny.write_model_folder(tmp_path / "newer", tiny.hf_tensors(1)),
    )
    options = KINDS[kind] | {"model": source, "sampled": 0}
    cast("whole.safetensors", **options)
    with monkeypatch.context() as patch, pytest.raises(CastrefError, match=r"model\.safetensors was overwritten"):
        fail_at_call(
            patch, Log, "add", 1, lambda: shutil.copyfile(newer / "model.safetensors", source / "model.safetensors")
        )
        cast(**options)
    with pytest.raises(CastrefError, match="another model"):
        cast(**options, resume=True)
    tiny.write_model_folder(source, rope_theta=50.0)
    with pytest.raises(CastrefError, match=r"another config \(with the rope_theta 10000.0, not 50.0\)"):
        cast(**options, resume=True)
    tiny.write_model_folder(source)
    (source / "chat_template.jinja").write_text("another")
    with pytest.raises(CastrefError, match="another tokenizer or chat template"):
        cast(**options, resume=True)
    (source / "chat_template.jinja").unlink()
    cast(**options, resume=True)
    assert (tmp_path / "cast.safetensors").read_bytes() == (tmp_path / "whole.safetensors").read_bytes()


def test_a_failure_after_training_keeps_the_trained_weights(cast, tmp_path):
    recipe = replace(Recipe.named("distill", deep=True), tuning_rate=1e38)
    with pytest.raises(CastrefError, match="NaN or infinite"):
        cast(**KINDS["deep"] | {"recipe": recipe})
    assert "trained.layers.0.down" in TensorFile(tmp_path / "cast.safetensors.resume").names


def test_a_deep_cast_keeps_its_unquantised_weights_but_not_over_its_source_nor_if_it_fails(cast, folder, tmp_path):
    options, kept = KINDS["deep"] | {"sampled": 0, "tokens": 256}, tmp_path / "cast.unrounded.safetensors"
    cast(**options)
    first = kept.read_bytes()
    assert not open_checkpoint(kept).format.quantised
    cast(**options, model=kept, teacher=folder)
    with pytest.raises(CastrefError, match="ruined"):
        cast(**options, lr=30)
    names = {path.name.removesuffix(".safetensors") for path in tmp_path.iterdir()}
    assert names == {"cast", "cast.unrounded", "cast.unrounded2", "cast.failed", "cast.failed.unrounded"}
    assert kept.read_bytes() == first
