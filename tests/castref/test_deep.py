"""The deep cast, from the command to the file."""

import json
from dataclasses import replace

import numpy as np
import pytest

import castref
from cast_cases import IDS, fail_with, model_file
from castref import CastrefError, reference
from castref.analysis import plots
from castref.casting.steering import blend
from castref.train.network.hooks import Site
from castref_engine.checkpoint.sources import open_checkpoint
from castref_engine.features import Experts

pytestmark = pytest.mark.usefixtures("short_steps")

RECIPE = replace(castref.Recipe.named("distill", deep=True), exact_rows=16, measuring_steps=3, step_tokens=96)
MIXTURE = {"d_ff": 3 * 37, "experts": Experts(3, 2), "qk_norm": True}


@pytest.fixture
def deep(cast, monkeypatch):
    monkeypatch.setattr("castref.casting.budget.REMEASURING_TOKENS", 128)
    monkeypatch.setattr("castref.train.run.HELD_OUT_TOKENS", 512)
    monkeypatch.setattr("castref.casting.budget.CALIBRATION_TOKENS", {"cpu": 1024})

    def run(*out, **options):
        return cast(*out, **{"read": 0.4, "recipe": RECIPE, "tokens": 768, "sampled": 0, "threads": 1} | options)

    return run


def lines_of(log):
    return [json.loads(line) for line in log.read_text().splitlines()]


def test_the_command_writes_a_rounded_cast_and_a_log_that_agrees_with_evaluate(run, folder, corpus, tmp_path):
    out, before, log = (tmp_path / name for name in ("cast.safetensors", "before.safetensors", "log"))
    flags = ["--read", 0.4, "--recipe", "distill", "--dtype", "int4", "--tokens", 2048, "--context", 32]
    flags += ["--data", corpus, "--eval-text", corpus, "--log", log, "--eval-every", 768, "--device", "cpu"]
    made = run("cast", "--model", folder, "--out", out, *flags, "--snapshots", 1, "--unrounded", before, "--json")
    scoring = {"against": folder, "max_tokens": 2048, "context": 320, "device": "cpu"}
    found, config = castref.evaluate(out, corpus, **scoring), open_checkpoint(out).config
    assert (made["recipe"], made["dtype"], config.activation, config.thinned) == ("distill", "int4", "rs+", True)
    assert (made["kl"], made["read"]) == pytest.approx((found["kl"], found["read"]), abs=1e-3)
    assert made["read"] == pytest.approx(0.4, abs=0.02)
    assert open_checkpoint(before).casting["tokens"] == 2048
    assert {path.name for path in tmp_path.iterdir()} == {out.name, before.name, "log", "cast.snapshot1.safetensors"}
    assert [line["step"] for line in lines_of(log) if "held_out_kl" in line] == [3, 6, 8]
    curves = plots.read_log(log)
    assert (len(curves["loss"]), len(curves["live_P"])) == (8, 3)
    castref.inspect(out, plot=tmp_path / "log.svg", log=log)
    assert "Density at each site" in (tmp_path / "log.svg").read_text()


@pytest.mark.parametrize("shape", [{}, MIXTURE], ids=["plain", "experts"])
@pytest.mark.usefixtures("float32_products")
def test_the_log_s_figures_are_those_of_the_snapshot_at_that_step(deep, corpus, tmp_path, shape):
    model, log = model_file(tmp_path / "source.safetensors", **shape), tmp_path / "log"
    deep(model=model, log=log, eval_text=corpus, eval_every=384, snapshots=1)
    snapshot, line = tmp_path / "cast.snapshot1.safetensors", lines_of(log)[3]
    found = castref.evaluate(snapshot, corpus, against=model, max_tokens=512, device="cpu")
    expected = (found["nll"], found["kl"], found["read"], 1 - found["sparsity"])
    assert (line["held_out_nll"], line["held_out_kl"], line["read"], line["live_G"]) == pytest.approx(
        expected, abs=2e-3
    )
    assert open_checkpoint(snapshot).casting["tokens"] == line["tokens"] == 384


@pytest.mark.parametrize(
    ("shape", "options"),
    [({}, {}), ({}, {"gate": "lopa"}), (MIXTURE, {}), ({"tied_embeddings": False}, {"data": None, "sampled": 1})],
    ids=["plain", "lopa", "experts", "sampled"],
)
def test_each_shape_reaches_its_read_and_decodes_as_the_reference(deep, tmp_path, shape, options):
    made = deep(model=model_file(tmp_path / "source.safetensors", **shape), **options)
    assert made["read"] == pytest.approx(0.4, abs=0.02)
    errors = np.abs(castref.load(made["out"], "cpu").logits(IDS) - reference.logits(made["out"], IDS)).max(axis=1)
    assert np.median(errors) < 1e-4  # rounding may flip an entry, which later tokens feel a little


def test_training_wins_back_much_and_a_finished_cast_goes_on(deep, corpus, folder):
    options = {"eval_text": corpus, "tokens": 1536, "recipe": replace(RECIPE, relative_rate=0.02)}
    untrained, first = deep(**options, lr=0), deep("first.safetensors", **options)
    second = deep(model=first["out"], teacher=folder, **options)
    assert second["kl"] < first["kl"] < 0.8 * untrained["kl"]
    assert (second["tokens"], second["read"]) == (3072, pytest.approx(0.4, abs=0.02))
    assert second["nll_before"] == first["nll_before"]  # both are the original's
    kept = deep(model=first["out"], teacher=folder, eval_text=corpus, tokens=0)
    assert (kept["tokens"], kept["kl"]) == (1536, pytest.approx(first["kl"], rel=0.05))


def test_a_light_cast_is_trained_further_from_its_own_thresholds(deep, cast, folder):
    light = cast("light.safetensors", read=0.6, dtype="int4", sampled=0, tokens=512)
    made = deep(model=light["out"], teacher=folder, recipe=replace(RECIPE, measuring_steps=0))
    before, after = (open_checkpoint(each["out"]).read("layers.1.input_threshold") for each in (light, made))
    assert after / before == pytest.approx(after[0] / before[0], rel=1e-4)
    assert (made["dtype"], made["read"]) == ("int4", pytest.approx(0.4, abs=0.02))


def test_calibrated_rounding_beats_converting_the_unrounded_cast(deep, corpus, tmp_path):
    before, plain = tmp_path / "before.safetensors", tmp_path / "plain.safetensors"
    recipe = replace(RECIPE, tuning_rate=0, prices=(0, 0, 0, 1, 0))  # few thresholds, whose jumps would hide it
    made = deep(read=0.9, dtype="int4", unrounded=before, recipe=recipe)
    castref.convert(before, plain, "int4")
    ours, theirs = (
        castref.evaluate(each, corpus, against=before, max_tokens=1024)["kl"] for each in (made["out"], plain)
    )
    assert ours < 0.8 * theirs
    thresholds = castref.inspect(before)["thresholds"]
    assert thresholds["input_threshold"]["max"] == thresholds["product_threshold"]["max"] == 0


def test_max_kl_is_met_closely_and_a_looser_one_reads_less(deep):
    tight, loose = (deep(read=None, max_kl=limit) for limit in (0.15, 0.3))
    assert 0.135 < tight["kl"] <= 0.15
    assert 0.27 < loose["kl"] <= 0.3
    assert loose["bytes_per_token"] < tight["bytes_per_token"]


@pytest.mark.parametrize("goal", [{"dtype": "int4"}, {"read": None, "max_kl": 0.3}], ids=["read", "max-kl"])
def test_a_resumed_cast_writes_the_bytes_of_an_unbroken_one(deep, stop_at, monkeypatch, tmp_path, goal):
    log = tmp_path / "log"
    deep("whole.safetensors", **goal)  # with no log, which must change nothing
    options = goal | {"log": log, "eval_every": 384}
    stop_at(4, KeyboardInterrupt)
    with pytest.raises(KeyboardInterrupt):
        deep(**options)
    with pytest.raises(CastrefError, match="another recipe"):
        deep(**options, resume=True, recipe=replace(RECIPE, ramp=0.5))
    with monkeypatch.context() as patch, pytest.raises(MemoryError):
        patch.setattr("castref.casting.pipeline.quantise", fail_with(MemoryError))
        deep(**options, resume=True)
    monkeypatch.setattr("castref.casting.train.run_steps", None)
    deep(**options, resume=True)
    assert (tmp_path / "cast.safetensors").read_bytes() == (tmp_path / "whole.safetensors").read_bytes()
    assert [line["step"] for line in lines_of(log)] == list(range(1, 9))


def test_blending_mixes_importance_and_keeps_the_level():
    old = {Site.PRODUCT: np.array([[1.0, 4.0, 0.0, np.inf, 3.0]])}
    new = {Site.PRODUCT: np.array([[40.0, 10.0, 70.0, 50.0, 0.0]])}
    mixed = [(0.75 + 0.25 / 16) ** -0.5, (0.75 / 16 + 0.25) ** -0.5]
    assert blend(old, new, 0.25)[Site.PRODUCT][0] == pytest.approx([*mixed, 7, 5, 0])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"read": None}, "needs a goal"),
        ({"recipe": "light", "snapshots": 2}, "only a deep cast takes --snapshots"),
        ({"snapshots": 8}, "8 snapshots need 9 steps"),
        ({"snapshots": 0}, "snapshots must be"),
        ({"eval_every": 100}, "add --log"),
        ({"router_sparsity": 0.5}, "takes no --router-sparsity"),
        ({"read": None, "max_kl": 0.001, "dtype": "int4"}, "int4 alone costs"),
    ],
)
def test_what_cannot_be_done_is_refused_and_leaves_no_file(deep, tmp_path, options, message):
    with pytest.raises(CastrefError, match=message):
        deep(**options)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    "change", [{"prices": (0,) * 5}, {"prices": (1, 1)}, {"prices": (1, 1, -1, 1, 1)}, {"ramp": 2}, {"control": "l1"}]
)
def test_a_recipe_s_fields_are_checked(change):
    with pytest.raises(CastrefError, match=r"price|ramp|control"):
        replace(RECIPE, **change)


def test_the_unrounded_cast_replaces_no_other_file(deep, corpus, tmp_path):
    model = model_file(tmp_path / "source.safetensors")
    for name, message in ((tmp_path / "cast.safetensors", "twice"), (model, "the model being read"), (corpus, "text")):
        with pytest.raises(CastrefError, match=message):
            deep(model=model, unrounded=name, force=True)
