"""The baselines of `evaluate`, and `inspect`."""

import json
import sys
from dataclasses import replace

import numpy as np
import pytest
from matplotlib.image import imread

import castref
import tiny
from castref import CastrefError
from castref.analysis import baselines
from castref.model import DEMO
from castref_engine.checkpoint.castfile import write_cast_file
from castref_engine.checkpoint.sources import open_checkpoint


@pytest.fixture(scope="module")
def score(folder, corpus):
    model = castref.load(folder, "cpu")
    return lambda **options: castref.evaluate(model, corpus, context=100, max_tokens=1000, **options)


def test_top_p_keeps_the_fewest_entries_that_hold_the_share():
    values = np.array([[1.0, -6.0, 0.0, 3.0], [4.0, 3.0, -2.0, 1.0]])
    assert baselines.top_p(0.6, "gate")(0, "gate", values).tolist() == [[0, -6, 0, 0], [4, 3, 0, 0]]
    assert baselines.top_p(0.6, "gate")(0, "input", values) is values


@pytest.mark.parametrize("options", [{"top_p": 1.0}, {"teal": 0.0}])
def test_a_baseline_that_prunes_nothing_is_the_model(score, options):
    result = score(**options)
    assert (result["nll"], result["flop_speedup"]) == pytest.approx((score()["nll"], 1), abs=2e-3)


@pytest.mark.parametrize(("site", "spared"), [("input", 2), ("gate", 2), ("product", 1)])
def test_top_p_counts_the_matrices_that_its_site_spares(score, site, spared):
    result = score(top_p=0.7, top_p_site=site)
    assert result["zeros"][site] > 0.4
    assert result["flop_speedup"] == pytest.approx(3 / (3 - spared * result["zeros"][site]))
    assert abs(result["nll"] - score()["nll"]) > 1e-3


def test_teal_reaches_its_sparsity_at_every_projection(score, run, folder, corpus):
    result = score(teal=0.4)
    assert (result["zeros"]["input"], result["zeros"]["product"]) == pytest.approx((0.4, 0.4), abs=0.04)
    assert result["flop_speedup"] == pytest.approx(1 / 0.6, rel=0.05)
    assert "x fewer FLOPs" in run("evaluate", "--model", folder, "--text", corpus, "--max-tokens", 99, "--teal", 0.4)[0]
    for options in ({"teal": 0.5, "top_p": 0.5}, {"top_p_site": "input"}, {"teal": 2}, {"top_p": -1}):
        with pytest.raises(CastrefError, match=r"top_p|teal"):
            score(**options)


@pytest.mark.parametrize("options", [{"top_p": 0.9}, {"teal": 0.4}], ids=str)
@pytest.mark.parametrize("part", [{"thinned": True}, {"exact_rows": 9}], ids=str)
def test_the_baselines_refuse_a_light_cast(folder, corpus, tmp_path, options, part):
    checkpoint = tiny.checkpoint(tiny.config(vocab_size=258, **part))
    write_cast_file(tmp_path / "cast", replace(checkpoint, text=open_checkpoint(folder).text))
    with pytest.raises(CastrefError, match="do not support a light cast; give the model that it was made from"):
        castref.evaluate(tmp_path / "cast", corpus, max_tokens=99, device="cpu", **options)


def test_inspect_counts_what_the_checkpoint_holds(run, folder):
    report, tensors = run("inspect", "--model", folder, "--json"), tiny.hf_tensors()
    assert report["parameters"] == sum(tensor.size for tensor in tensors.values())
    assert report["parts"]["up"] == {"parameters": 2 * 50 * 24, "bytes": 4 * 2 * 50 * 24}
    read = sum(tensor.size for tensor in tensors.values() if tensor.ndim == 2)
    assert report["speedup_limit"] == pytest.approx(read / (read - 0.9 * 2 * 2 * 50 * 24))
    assert report["lopa_speedup_limit"] > report["speedup_limit"]
    assert "LoPA gate of rank 28, rs+ and rs+" in run("inspect", "--model", DEMO)[0]


def test_inspect_finds_each_layer_s_sparsity_and_the_silent_units(corpus, tmp_path):
    tensors = tiny.hf_tensors()
    tensors["model.layers.1.mlp.gate_proj.weight"][:7] = 0
    path = tiny.write_model_folder(tmp_path, tensors, hidden_act="relu")
    report = castref.inspect(path, text=corpus, max_tokens=2000)
    assert [layer["never_fire"] for layer in report["layers"]] == [0, 7]
    assert report["sparsity"] == pytest.approx(castref.evaluate(path, corpus, max_tokens=2000)["sparsity"], abs=0.002)


@pytest.mark.usefixtures("short_steps")
def test_inspect_draws_the_layers_and_a_log(run, cast, corpus, tmp_path, monkeypatch):
    model = cast("$^$.safetensors", log=tmp_path / "log")["out"]
    log = tmp_path / "log"
    picture = tmp_path / "a.png"
    out, _ = run("inspect", "--model", model, "--text", corpus, "--log", log, "--plot", picture)
    assert "never fire" in out
    top, bottom = np.array_split(imread(picture)[..., :3], 2)
    assert np.mean(top[..., 2] > top[..., 0] + 0.5) > 0.05  # blue bars
    assert np.mean(bottom[..., 0] > bottom[..., 2] + 0.5) > 0.001  # orange curves
    assert "not a log" in run("inspect", "--model", model, "--log", corpus, "--plot", picture, status=1)[1]
    assert "must end in .png" in run("inspect", "--model", model, "--plot", model, status=1)[1]
    monkeypatch.setitem(sys.modules, "matplotlib", None)
    assert "pip install '.[plot]'" in run("inspect", "--model", model, "--plot", picture, status=1)[1]


def test_inspect_takes_a_conversation_whole(folder, tmp_path, monkeypatch):
    monkeypatch.setattr("castref.analysis.inspection.DEFAULT_CONTEXT", 16)
    messages = [{"role": "user", "content": "a" * 40}, {"role": "assistant", "content": "b" * 40}]
    (tmp_path / "chat.jsonl").write_text(json.dumps({"messages": messages}))
    assert castref.inspect(folder, text=tmp_path / "chat.jsonl", device="cpu")["tokens"] > 80
