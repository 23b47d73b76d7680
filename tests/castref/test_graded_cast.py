"""The graded cast, from its flags to its file."""

import json
import re
from itertools import pairwise

import numpy as np
import pytest

import castref
import tiny
from cast_cases import fail_at_call, model_file
from castref import CastrefError, reference
from castref.casting import evaluate
from castref.casting.graded import planes, sensitivity, tuning
from castref.train.run import Run
from castref.train.trainer import Trainer
from castref_engine.checkpoint.formats import INT8
from castref_engine.checkpoint.sources import open_checkpoint
from castref_engine.checkpoint.tensorfile import TensorFile
from castref_engine.features import Experts

FAMILIES = {
    "lopa": {"gate_rank": 5, "activation": "rs+", "up_activation": "rs+"},
    "mixture": {"experts": Experts(5, 2)},
    "gpt2": tiny.FEATURES["gpt2"] | {"activation": "gelu_tanh"},
    **{name: tiny.FEATURES[name] for name in ("gemma", "wide-dense-layer", "delta-net", "shared-kv", "side-by-side")},
}


@pytest.fixture(autouse=True)
def short(short_steps, monkeypatch):
    for name, tokens in {"_GRADING_TOKENS": 512, "_GRADING_AT_ONCE": 128, "_NEEDED_TUNING_TOKENS": 1024}.items():
        monkeypatch.setattr(f"castref.casting.budget.{name}", tokens)


@pytest.fixture
def graded(folder, tmp_path):
    def run(out="cast.safetensors", model=folder, **options):
        return castref.cast(model, tmp_path / out, **{"context": 64, "device": "cpu"} | options)

    return run


def scored(model, against, corpus, **options):
    return castref.evaluate(model, corpus, against=against, max_tokens=1024, context=64, device="cpu", **options)


def test_the_default_is_the_fewest_bits_within_its_kl_and_its_dial_holds(run, folder, corpus, tmp_path):
    out = tmp_path / "cast.safetensors"
    _, said = run("cast", "--model", folder, "--out", out, "--context", 64, "--device", "cpu")
    assert re.search(r"making a graded cast on cpu, at the fewest bits within a KL of 0.06: \d+ MB, in about", said)
    assert list(tmp_path.iterdir()) == [out]
    record = open_checkpoint(out).casting
    quality, table = record["quality"], record["dial"]
    assert (0.05 < quality["kl"] <= 0.06, record["tokens"], quality["text"]) == (
        True,
        0,
        "castref's built-in held-out text",
    )
    assert [row["kl"] for row in table if row["bits"] == quality["bits"] and row["measured"]] == [quality["kl"]]
    assert (table[0]["bits"], table[-1]["bits"]) == (1.8, 6)
    found = [scored(out, folder, corpus, bits=bits) for bits in (2, 3, 4, 6)]
    assert [each["bits"] for each in found] == pytest.approx([2, 3, 4, 6], abs=0.2)
    assert all(fewer["kl"] > 1.5 * more["kl"] for fewer, more in pairwise(found))


def test_a_tiny_cast_generates_the_reference_s_likeliest_tokens(run, folder, tmp_path):
    """.ci/run also runs this one under QEMU and Wine."""
    out = tmp_path / "cast.safetensors"
    made = run("cast", "--model", folder, "--out", out, "--bits", 6, "--context", 64, "--device", "cpu", "--json")
    assert made["kl"] < 0.01
    generation = castref.load(out, "cpu").stream("The", temperature=0, max_tokens=6, ignore_eos=True)
    assert "".join(generation) == generation.text
    logits = reference.logits(out, [*generation.prompt, *generation.tokens[:-1]])[-6:]
    # The decoder's rounding moves a logit by up to 0.06, and so may swap two that nearly tie.
    assert logits[range(6), generation.tokens] == pytest.approx(logits.max(axis=1), abs=0.15)


def test_depths_chosen_by_their_harm_beat_int4_at_its_own_bits(graded, folder, corpus, tmp_path):
    made = graded(bits=4)
    castref.convert(folder, tmp_path / "int4", dtype="int4")
    assert made["bits"] == pytest.approx(4, abs=0.02)
    assert scored(made["out"], folder, corpus)["kl"] < scored(tmp_path / "int4", folder, corpus)["kl"]


@pytest.mark.parametrize("family", FAMILIES)
def test_every_kind_of_layer_is_graded_and_tuned(graded, tmp_path, family):
    source = model_file(tmp_path / "source", **FAMILIES[family])
    made = graded(model=source, max_kl=0.03, tokens=512, log=(log := tmp_path / "log"))
    full = open_checkpoint(made["out"]).casting["dial"][-1]["bits"]
    assert (made["dtype"], 0.02 < made["kl"] <= 0.03, made["bits"] < 0.85 * full) == ("graded", True, True)
    assert json.loads(log.read_text())["tokens"] == 512


def test_a_kl_that_no_depth_removes_does_not_send_the_search_to_full_depth(graded, tmp_path):
    """Rounding makes this mixture's routers choose differently, which the curve knows nothing of."""
    made = graded(model=model_file(tmp_path / "source", **FAMILIES["delta-net"], vocab_size=264), context=32, tokens=0)
    assert (0.04 < made["kl"] <= 0.06, made["bits"] < 5) == (True, True)


@pytest.mark.parametrize("exported", [False, True], ids=["file", "folder"])
def test_the_layers_embeddings_are_read_whole_only_for_the_fingerprint(graded, tmp_path, monkeypatch, exported):
    source = model_file(tmp_path / "source", **FAMILIES["shared-kv"])
    expected = open_checkpoint(source).matrix("layer_embedding").to(INT8).data
    if exported:
        source = castref.export(source, tmp_path / "export")["out"]
    monkeypatch.setattr("castref.train.network.frozen._LARGEST_HELD", 8000)  # this table alone is larger
    monkeypatch.setattr("castref.casting.head._VALUES_AT_ONCE", 1000)
    reads = fail_at_call(monkeypatch, TensorFile, "read", 0)
    made = graded(model=source, bits=4, tokens=0)
    assert sum("layer_embedding" in name or "tokens_per_layer" in name for _, name in reads) == 1
    assert made["kl"] < 0.03
    assert np.array_equal(open_checkpoint(made["out"]).matrix("layer_embedding").data, expected)


def test_a_corpus_is_used_if_it_is_given(graded, corpus):
    own, given = graded("own", bits=2.5), graded(bits=2.5, data=corpus)
    assert given["eval_text"] == "held-out passages of the training text"
    assert open_checkpoint(given["out"]).casting["data"] != open_checkpoint(own["out"]).casting["data"] == "built-in"


def test_tuning_lowers_the_kl_and_runs_unasked_only_if_the_model_needs_it(graded, monkeypatch, capsys):
    plain, asked = graded(bits=2), graded(bits=2, tokens=4096, lr=0.01)
    assert (plain["tokens"], asked["tokens"], asked["kl"] < plain["kl"]) == (0, 4096, True)
    assert graded(bits=2, tokens=512, lr=3.0)["kl"] == plain["kl"]  # tuning that does harm is left out
    monkeypatch.setattr(tuning, "_TROUBLE", 0.01)
    steps = fail_at_call(monkeypatch, Trainer, "step", 0)
    graded(bits=2, tokens=0)
    assert not steps
    graded(bits=2, progress=True)
    assert (len(steps), "so the biases are tuned" in capsys.readouterr().err) == (2, True)


def test_a_cast_that_is_stopped_in_every_stage_in_turn_writes_the_bytes_of_an_unbroken_one(
    graded, folder, monkeypatch, tmp_path
):
    options = {"bits": 2.5, "tokens": 1024, "lr": 0.01}
    graded("whole.safetensors", **options)
    passes, steps = (
        fail_at_call(monkeypatch, sensitivity, "measure_batch", 0),
        fail_at_call(monkeypatch, Trainer, "step", 0),
    )
    stops = [(sensitivity, "measure_batch", 2), (sensitivity, "fit_probes", 2), (planes, "grade", 3)]
    stops += [(evaluate, "bytes_per_token", 1), (Trainer, "step", 2), (Run, "write", 1)]
    for number, stop in enumerate(stops):
        with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
            fail_at_call(patch, *stop)
            graded(**options, resume=number > 0)
    with pytest.raises(CastrefError, match=r"another bits \(2.5, not 3\)"):
        graded(bits=3, resume=True)
    castref.cast(folder, tmp_path / "cast.safetensors", resume=True, device="cpu")
    assert (tmp_path / "cast.safetensors").read_bytes() == (tmp_path / "whole.safetensors").read_bytes()
    assert (len(passes), len(steps)) == (4, 2)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (("--bits", 1.7), "bits must be"),
        (("--bits", "nan"), "bits must be"),
        (("--bits", 3, "--max-kl", 0.1), "exclude each other"),
        (("--bits", 3, "--sparsity", 0.5), "exclude each other"),
        (("--bits", 3, "--dtype", "int4"), "only a graded cast takes --bits"),
        (("--dtype", "graded", "--read", 0.5), "--read only with --recipe distill"),
        (("--dtype", "graded", "--price", "time"), "takes --price"),
    ],
    ids=str,
)
def test_flags_that_do_not_go_together_get_one_line(run, folder, tmp_path, flags, message):
    _, said = run("cast", "--model", folder, "--out", tmp_path / "out", *flags, status=1)
    assert (message in said, said.count("\n"), list(tmp_path.iterdir())) == (True, 1, [])


@pytest.mark.parametrize("name", ["model.layers.1.mlp.up_proj.weight", "model.norm.weight"])
def test_a_model_of_nan_is_refused_and_the_old_output_stays(graded, tmp_path, name):
    tensors, good = tiny.hf_tensors(), graded(bits=3)["bytes"]
    tensors[name].flat[3] = np.nan
    with pytest.raises(CastrefError, match="NaN or infinity"):
        graded(model=(broken := tiny.write_model_folder(tmp_path / "broken", tensors)))
    assert {path: path.stat().st_size for path in tmp_path.iterdir() if path != broken} == {
        tmp_path / "cast.safetensors": good
    }


def test_a_kl_that_six_bits_cannot_meet_is_an_error_and_a_graded_file_is_not_graded_again(graded, tmp_path):
    with pytest.raises(CastrefError, match=r"above 0.0001, so it is kept as .* a larger --max-kl"):
        graded(max_kl=1e-4)
    with pytest.raises(CastrefError, match="already a graded cast; give --bits when you load it"):
        graded(model=tmp_path / "cast.failed.safetensors")


@pytest.mark.parametrize("goal", [{"sparsity": 0.7}, {"recipe": "paper"}, {"recipe": "distill", "read": 0.6}], ids=str)
@pytest.mark.filterwarnings("ignore:the held-out sparsity")
def test_the_zeros_of_a_trained_cast_stay_skips_at_every_setting(graded, folder, corpus, tmp_path, goal):
    options = goal | {"data": corpus, "sampled": 0, "tokens": 1024}
    floats, made = graded("floats", **options, dtype="bf16"), graded(**options, dtype="graded")
    plain, full = scored(floats["out"], folder, corpus), scored(made["out"], folder, corpus, bits=6)
    assert (full["read"], full["bits"]) == pytest.approx((plain["read"], 6 * plain["read"]), rel=0.02)
    assert (made["bits"] < full["bits"], made["kl"] < floats["kl"] + 0.1) == (True, True)
    unrounded = {path.name for path in tmp_path.glob("*unrounded*")}
    assert unrounded == ({"cast.unrounded.safetensors"} if "read" in goal else set())


def test_a_deep_graded_cast_meets_its_kl(graded, corpus):
    assert (
        0.07 < graded(recipe="distill", dtype="graded", max_kl=0.08, data=corpus, sampled=0, tokens=1024)["kl"] <= 0.08
    )


def test_a_fine_tune_of_a_graded_file_holds_its_bits(graded, corpus):
    first = graded("first", bits=3)
    tuned = graded(model=first["out"], recipe="finetune", data=corpus, tokens=4096, lr=0.01)
    assert (tuned["dtype"], tuned["bits"]) == ("graded", pytest.approx(first["bits"], abs=0.02))
    assert tuned["nll_after"] < tuned["nll_before"] - 0.2
    assert graded(model=first["out"], recipe="distill", read=0.7, teacher=first["out"], tokens=0)["dtype"] == "graded"


@pytest.mark.parametrize("family", ["lopa", "mixture", "gpt2"])
def test_cuda_makes_a_cast_as_good_as_the_cpu_s(cuda, graded, corpus, tmp_path, family):
    options = {"model": model_file(tmp_path / "source", **FAMILIES[family]), "bits": 2.5, "tokens": 2048}
    here, there = graded("cpu", **options), graded(**options, device="cuda")
    assert (there["bits"], there["kl"]) == (pytest.approx(2.5, abs=0.03), pytest.approx(here["kl"], rel=0.25))
