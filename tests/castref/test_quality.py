"""What a cast cost: `evaluate --against`, the bytes that `generate` counts, and the record that a file keeps."""

import json
import warnings
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from safetensors import safe_open

import castref
import tiny
from castref import CastrefError, CastrefWarning
from castref.analysis.bench_decode import DecodeTimer
from castref.cli import main
from castref.data.scoring import logits_of, score_sequences, text_sequences
from castref.model import DEMO, warn_if_ruined
from castref.quality import OWN_TEXT, valid_metrics
from castref_engine.checkpoint.castfile import FORMAT_VERSION, write_cast_file
from castref_engine.checkpoint.formats import INT4, INT5, INT8
from castref_engine.checkpoint.sources import open_checkpoint

LIGHT = Path(__file__).parents[1] / "fixtures/version2/chat.safetensors"
QUALITY = open_checkpoint(LIGHT).casting["quality"]


def with_record(path, source=LIGHT, **casting):
    write_cast_file(path, replace(open_checkpoint(source), casting=casting))
    return path


def test_evaluate_against_scores_the_cast_beside_its_original(run, folder, corpus, tmp_path):
    cast = castref.convert(folder, tmp_path / "cast", "int4")["out"]
    flags = ("evaluate", "--model", cast, "--against", folder, "--text", corpus, "--device", "cpu", "--context", 50)
    result, (out, _) = run(*flags, "--max-tokens", 300, "--json"), run(*flags, "--max-tokens", 300)
    model, original = castref.load(cast, "cpu"), castref.load(folder, "cpu")
    windows = text_sequences(model.tokenizer, corpus, 50, 300)
    assert score_sequences(model.decoder, windows, against=logits_of(original.decoder)).items() < result.items()
    assert castref.evaluate(model, corpus, against=original, context=50, max_tokens=300) == result
    assert result["nll_against"] == pytest.approx(castref.evaluate(original, corpus, context=50, max_tokens=300)["nll"])
    assert result["kl"] > 3 * result["kl_se"] > 0
    assert f"KL {result['kl']:.4f} +/- {result['kl_se']:.4f}" in out
    assert "read 1.0000" in out
    assert "+/-" not in run(*flags, "--max-tokens", 50)[0]  # one window


def test_an_original_must_have_the_model_s_tokens(folder, corpus, tmp_path):
    def score(against, **options):
        return castref.evaluate(folder, corpus, against=against, max_tokens=99, device="cpu", **options)

    other = tiny.write_model_folder(tmp_path, max_position_embeddings=40)
    rules = json.loads((file := other / "tokenizer.json").read_text("utf-8"))
    file.write_text(json.dumps(rules, sort_keys=True))
    assert {"kl": 0, "context": 40}.items() < score(other).items()
    vocabulary = rules["model"]["vocab"]
    vocabulary["a"], vocabulary["b"] = vocabulary["b"], vocabulary["a"]
    file.write_text(json.dumps(rules))
    with pytest.raises(CastrefError, match="another tokenizer"):
        score(other)
    file.unlink()
    with pytest.raises(CastrefError, match="original has no tokenizer"):
        score(other)
    with pytest.raises(CastrefError, match="and the model one of 264"):
        score(DEMO)
    for baseline in ({"top_p": 0.9}, {"teal": 0.0}):
        with pytest.raises(CastrefError, match="baseline cannot"):
            score(folder, **baseline)


@pytest.mark.parametrize("dense", [False, True])
@pytest.mark.parametrize("source", [DEMO, LIGHT], ids=["gate only", "light"])
def test_generate_counts_bytes_as_the_benchmark_does(source, dense, monkeypatch):
    model = castref.load(source, "cpu")
    list(generation := model.stream("the river", max_tokens=6, seed=0, ignore_eos=True, dense=dense))
    text, summary = np.array(generation.prompt + generation.tokens[:-1]), generation.summary()
    monkeypatch.setattr(DecodeTimer, "text", lambda *_: text)
    timer = DecodeTimer(model, len(text), steps=5)
    timer.decode(dense)
    assert summary["bytes_per_token"] == pytest.approx(timer.bytes_per_token())
    assert summary["read"] == pytest.approx(score_sequences(model.decoder, [np.append(text, 0)])["read"], abs=0.005)
    assert summary["read"] < 0.9


def test_generate_gives_no_metric_that_it_did_not_measure(run, folder):
    flags = ("generate", "--model", folder, "--device", "cpu", "--max-tokens")
    assert {"read": 1, "bytes_per_token": None}.items() < run(*flags, 1, "--json").items()
    assert {"read": None, "bytes_per_token": None}.items() < run(*flags, 0, "--json").items()
    assert "density 1.000" in run(*flags, 1)[1]
    assert "density" not in run(*flags, 0)[1]


@pytest.mark.parametrize("kl", [1.01, 2, 10**400, np.inf, np.nan, np.float32(3)], ids=range(6))
def test_a_kl_above_1_is_ruin(kl):
    with pytest.warns(CastrefWarning, match="cast.safetensors is ruined"):
        warn_if_ruined("cast.safetensors", {"kl": kl})


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("quality", [None, [2], {}, {"kl": 1.0}, {"kl": "2"}, {"kl": None}, QUALITY])
def test_nothing_else_is(quality):
    warn_if_ruined("cast.safetensors", quality)


def test_a_ruined_cast_warns_in_every_format_that_it_is_given(run, folder, tmp_path):
    path = with_record(tmp_path / "ruined", folder, quality=QUALITY | {"kl": 1.5})
    with pytest.warns(CastrefWarning, match=r"ruined.* 1\.50"):
        castref.load(path, "cpu")
    for dtype in ("int4", "int8"):
        path = castref.convert(path, tmp_path / dtype, dtype)["out"]
    with pytest.warns(CastrefWarning, match="ruined"):
        assert castref.load(castref.export(path, tmp_path / "hf")["out"], "cpu").casting["quality"] == {"ruined": True}
    assert "ruined" in run("inspect", "--model", path)[0]


def test_convert_keeps_what_stays_true_and_says_what_quantises_better(run, tmp_path):
    def convert(*flags):
        _, err = run("convert", "--model", LIGHT, "--out", tmp_path / "out", *flags)
        return open_checkpoint(tmp_path / "out"), err

    def contents(path):
        with safe_open(path, "np") as file:
            metadata = json.loads(file.metadata()["castref"]) | {"config": open_checkpoint(path).config}
        stored = path.read_bytes()
        return metadata, stored[8 + int.from_bytes(stored[:8], "little") :]

    description, tensors = contents(LIGHT)
    description["casting"]["quality"]["text"], description["version"] = OWN_TEXT, FORMAT_VERSION
    for flags in ((), ("--dtype", "int5")):
        assert convert(*flags)[1] == ""
        assert contents(tmp_path / "out") == (description, tensors)
    assert convert("--dtype", "int8")[1] == ""
    smaller, err = convert("--dtype", "int4")
    assert "cast --dtype int4" in err
    assert smaller.casting == {"recipe": {"name": "light"}, "tokens": 0}
    name = "layers.0.attention_out"
    quantised = smaller.read(name)
    assert np.array_equal(
        quantised.data, INT4.encode(open_checkpoint(LIGHT).read(name).decode() / quantised.column_scales)
    )


def test_inspect_shows_the_parts_of_a_light_cast(run):
    report, (out, _) = run("inspect", "--model", LIGHT, "--json"), run("inspect", "--model", LIGHT)
    checkpoint = open_checkpoint(LIGHT)
    assert report["quality"] == QUALITY | {"ruined": False}
    assert report["formats"]["attention"] == {"int5": 1, "int8": 1}
    assert len(report["thresholds"]) == 5
    assert report["thresholds"]["input_threshold"]["max"] == checkpoint.read("layers.0.input_threshold").max()

    layers = (37 + 37 + 45 + 45) * INT5.width(45) + 24 * INT8.width(37)  # each row is two groups
    head = 259 * INT4.width(37) + checkpoint.config.exact_rows * INT8.width(37)
    assert report["bytes_per_token"] == pytest.approx(0.7 * layers + head, abs=1)
    assert report["speedup_limit"] == pytest.approx((layers + head) / (0.7 * layers + head), rel=1e-3)
    for words in (
        "by light",
        "KL 0.1250",
        "511 tokens of made up",
        "low-bit head",
        "1 in int5, 1 in int8",
        "P, the pro",
    ):
        assert words in out
    assert "activation sparsity" in run("inspect", "--model", LIGHT, "--sparsity", 0.5, status=1)[1]


def test_inspect_measures_a_density_that_no_record_gives(run, corpus, tmp_path):
    path = with_record(tmp_path / "cast")
    assert castref.inspect(path)["speedup_limit"] is None
    assert "add --text" in run("inspect", "--model", path)[0]
    report = castref.inspect(path, text=corpus, max_tokens=300, plot=tmp_path / "a.svg", device="cpu")
    scored = castref.evaluate(path, corpus, max_tokens=300, device="cpu")
    assert report["read"] == report["assumed_read"] == scored["read"] < 0.9
    assert report["sparsity"] == pytest.approx(scored["sparsity"], abs=0.005)
    assert scored["sparsity"] > 0.05
    shown = run("inspect", "--model", path, "--text", corpus, "--max-tokens", 300, "--device", "cpu", "--json")
    assert (shown["read"], shown["sparsity"]) == (report["read"], report["sparsity"])
    assert report["speedup_limit"] > 1


def test_inspect_gives_the_limits_of_a_gate_in_a_format_of_its_own(folder, tmp_path):
    write_cast_file(tmp_path / "cast", replace(open_checkpoint(folder), formats={"layers.0.gate": INT4}))
    report = castref.inspect(tmp_path / "cast")
    assert report["formats"]["gate"] == {"int4": 1, "f32": 1}
    assert report["lopa_speedup_limit"] > report["speedup_limit"] > 1


VALUES = st.none() | st.booleans() | st.floats() | st.sampled_from([0, 3, -1, 10**400, "\x1b[2J{0}", [], {"kl": 2}])


@given(quality=VALUES | st.dictionaries(st.sampled_from([*QUALITY, "ruined"]), VALUES))
def test_any_record_can_be_inspected(tmp_path_factory, capsys, quality):
    path = with_record(tmp_path_factory.getbasetemp() / "record", quality=quality, recipe={"name": quality})
    assert main(["inspect", "--model", str(path)]) == 0
    assert "\x1b" not in capsys.readouterr().out
    json.dumps(valid_metrics(quality), allow_nan=False)
    with warnings.catch_warnings(record=True, action="always") as warned:
        warn_if_ruined(path, quality)
    assert bool(warned) == valid_metrics(quality).get("ruined", False)
