"""Every command on a graded file, and its ``--bits``."""

import math
from dataclasses import replace

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

import castref
import tiny
from castref import dial, reference
from castref.analysis import synthetic
from castref.analysis.bench_decode import bench_decode
from castref.model import DEMO
from castref_engine.checkpoint.castfile import stored_arrays, write_cast_file
from castref_engine.checkpoint.graded import depths_of
from castref_engine.checkpoint.sources import open_checkpoint
from serving import ask, serving

TABLE = [
    {"bits": 1.8, "depth_scale": 1.8, "kl": 0.3, "measured": False},
    {"bits": 2.8, "depth_scale": 0.9, "kl": 0.06, "measured": True},
    {"bits": 4.0, "depth_scale": 0.3, "kl": 0.02, "measured": False},
    {"bits": 6.1, "depth_scale": 0.0, "kl": 0.004, "measured": False},
]
SCORED = {"max_tokens": 96, "context": 32, "device": "cpu"}


@pytest.fixture(scope="module")
def checkpoint(folder):
    source, casting = open_checkpoint(folder), {"dial": TABLE, "quality": {"bits": 2.83, "read": 0.8, "kl": 0.06}}
    return replace(tiny.graded_checkpoint(source.config), text=source.text, casting=casting)


@pytest.fixture(scope="module")
def graded(checkpoint, tmp_path_factory):
    write_cast_file(path := tmp_path_factory.mktemp("graded") / "graded.safetensors", checkpoint)
    return path


def test_bits_set_the_scale_between_the_table_s_entries(checkpoint):
    for bits, scale in ((1.8, 1.8), (2.3, math.sqrt(1.8 * 0.9)), (2.8, 0.9), (5.05, 0.15)):
        tuned = dial.at_bits(checkpoint, bits)
        assert (tuned.config.depth_scale, dial.expected_bits(tuned)) == pytest.approx((scale, bits))
    assert dial.at_bits(checkpoint, 6).config.depth_scale == 0
    with pytest.warns(castref.CastrefWarning, match="starts at 2.80 bits"):
        assert dial.at_bits(replace(checkpoint, casting={"dial": TABLE[1:]}), 2).config.depth_scale == pytest.approx(
            0.9
        )


def test_more_bits_are_read_and_the_original_is_left_as_it_is(run, graded, corpus):
    flags = ("evaluate", "--model", graded, "--against", graded, "--text", corpus, "--max-tokens", 96, "--json")
    few, usual, most = run(*flags, "--bits", 1.8), run(*flags), run(*flags, "--bits", 6)
    assert few["bits"] < usual["bits"] < most["bits"] == pytest.approx(6, abs=0.01)
    assert few["nll_against"] == most["nll_against"] == usual["nll"]
    assert usual["kl"] < 1e-6 < min(few["kl"], most["kl"])
    assert f"{usual['bits']:.2f} bits a weight" in run(*flags[:-1])[0]


def test_generate_chat_bench_and_the_server_take_bits(run, graded, monkeypatch):
    flags = ("--model", graded, "--bits", 6)
    assert run("generate", *flags, "--temperature", 0, "--max-tokens", 3, "--json")["bits"] == pytest.approx(
        6, abs=0.01
    )
    assert "6.00 bits a weight" in run("generate", *flags, "--temperature", 0, "--max-tokens", 3)[1]
    result = run("bench", "decode", *flags, "--rounds", 1, "--prefill", 2, "--json")
    assert result["bits"] == pytest.approx(6, abs=0.01)
    assert not {"speedup", "dense_decode_tokens_per_s"} & result.keys()
    with serving(castref.load(graded, "cpu", bits=2.3)) as client:
        (entry,) = ask(client, path="/v1/models")[1]["data"]
    assert (entry["dtype"], entry["bits"]) == ("graded", pytest.approx(2.3))
    monkeypatch.setattr("castref.interop.server.listener.DrainingServer.run", lambda *_: None)
    assert (
        "graded at 2.30 bits on cpu"
        in run("serve", "--model", graded, "--bits", 2.3, "--port", 0, "--device", "cpu")[1]
    )


@pytest.mark.parametrize("command", ["generate", "chat", "serve --port 0", "evaluate --text TEXT", "bench decode"])
def test_bad_bits_get_one_line(run, command, graded, folder, corpus):
    words = [corpus if word == "TEXT" else word for word in command.split()]
    for model, bits, message in ((graded, 1.7, "from 1.8 to 6"), (graded, "nan", "got nan"), (folder, 3, "is f32")):
        out, err = run(*words, "--model", model, "--bits", bits, status=1)
        assert (out, err.count("\n")) == ("", 1)
        assert message in err


@pytest.mark.parametrize("table", [None, [], "text", TABLE[::-1], TABLE[:-1], [TABLE[-1] | {"kl": math.nan}]])
def test_a_damaged_table_only_stops_bits(run, checkpoint, table, tmp_path):
    write_cast_file(path := tmp_path / "cast", replace(checkpoint, casting={"dial": table}))
    assert "missing or damaged" in run("generate", "--model", path, "--bits", 3, status=1)[1]
    assert "missing or damaged" in run("inspect", "--model", path)[0]
    assert run("generate", "--model", path, "--max-tokens", 1, "--json")["bits"] > 0


def test_a_loaded_model_takes_no_other_bits_and_no_baseline(graded, corpus):
    model = castref.load(graded, "cpu", bits=2.3)
    assert castref.evaluate(model, corpus, bits=2.3, **SCORED) == castref.evaluate(graded, corpus, bits=2.3, **SCORED)
    with pytest.raises(castref.CastrefError, match="already loaded"):
        castref.evaluate(model, corpus, bits=3, **SCORED)
    with pytest.raises(castref.CastrefError, match="do not support a graded cast"):
        castref.evaluate(model, corpus, top_p=0.9, **SCORED)


def test_inspect_shows_and_draws_the_dial(run, graded, corpus, tmp_path):
    report = castref.inspect(graded)
    assert (report["dial"], report["default_bits"], report["bits"]) == (TABLE, pytest.approx(2.8), 2.83)
    shown, _ = run("inspect", "--model", graded, "--text", corpus, "--max-tokens", 64, "--plot", tmp_path / "dial.svg")
    for line in ("  1.80    0.3000  estimated", "  2.80    0.0600  measured", "the file's default is 2.80 bits"):
        assert line in shown.splitlines()
    assert "bits read for each weight" in (tmp_path / "dial.svg").read_text()
    measured = castref.inspect(graded, text=corpus, **SCORED)
    assert measured["bits"] == castref.evaluate(graded, corpus, **SCORED)["bits"]
    assert "layers" not in measured


def test_every_format_has_bits(run, folder, corpus, tmp_path):
    assert castref.inspect(folder)["bits"] == castref.evaluate(folder, corpus, **SCORED)["bits"] == 32
    assert run("generate", "--model", folder, "--max-tokens", 1, "--json")["bits"] == 32
    gate_only = replace(source := open_checkpoint(folder), config=replace(source.config, activation="rs+"))
    measured = castref.evaluate(castref.Model(gate_only, "cpu"), corpus, **SCORED)
    write_cast_file(tmp_path / "old", replace(gate_only, casting={"sparsity": measured["sparsity"]}))
    assert castref.inspect(tmp_path / "old")["bits"] == pytest.approx(measured["bits"])
    light = tiny.checkpoint(tiny.light_config(d_model=32, d_ff=64, head_dim=16), "int4")
    for casting, bits in (({"quality": {"read": 0.6}}, pytest.approx(0.6 * 4.5)), (None, None)):
        write_cast_file(tmp_path / "light", replace(light, casting=casting))
        assert castref.inspect(tmp_path / "light")["bits"] == bits


def test_convert_copies_a_graded_file_or_takes_its_full_depth(run, graded, checkpoint, tmp_path):
    assert castref.convert(graded, tmp_path / "copy")["dtype"] == "graded"
    assert (tmp_path / "copy").read_bytes() == graded.read_bytes()
    assert "full depth" in run("convert", "--model", graded, "--out", tmp_path / "f32", "--dtype", "f32")[1]
    report, ids = castref.inspect(tmp_path / "f32"), [5, 80, 3, 201]
    assert (report["casting"], report["dial"], report["bits"]) == ({}, None, 32)
    deepest = reference.logits(dial.at_bits(checkpoint, 6), ids)
    assert reference.logits(tmp_path / "f32", ids) == pytest.approx(deepest, abs=1e-5)
    with pytest.raises(castref.CastrefError, match="convert cannot make them"):
        castref.convert(DEMO, tmp_path / "graded", "graded")


def test_an_export_is_read_back_whole(graded, checkpoint, tmp_path):
    back = open_checkpoint(castref.export(graded, tmp_path / "hf")["out"])
    assert (back.config, back.casting, back.format) == (checkpoint.config, checkpoint.casting, checkpoint.format)
    for name, spec in checkpoint.config.tensors.items():
        if spec.gradable:
            np.testing.assert_equal(stored_arrays(name, back.read(name)), stored_arrays(name, checkpoint.read(name)))
        np.testing.assert_array_equal(back.read_float(name), checkpoint.read_float(name))
    castref.convert(tmp_path / "hf", tmp_path / "again")
    ours, again = (castref.load(path, "cpu", bits=6).logits([5, 80, 3]) for path in (graded, tmp_path / "again"))
    assert again == pytest.approx(ours, abs=0.05)  # an int8 head rounds its input, and a float32 one does not


@pytest.mark.parametrize(
    ("name", "change", "message"),
    [("is_outlier", np.ones_like, "must mark 6 rows"), ("planes", np.float32, "needs bytes")],
)
def test_a_damaged_export_is_refused(graded, tmp_path, name, change, message):
    file = f"{castref.export(graded, tmp_path / 'hf')['out']}/model.safetensors"
    tensors, name = load_file(file), f"model.layers.1.mlp.down_proj.{name}"
    save_file(tensors | {name: change(tensors[name])}, file)
    with pytest.raises(castref.CastrefError, match=message):
        castref.load(tmp_path / "hf", "cpu")


@pytest.mark.parametrize("bits", [1.8, None, 4.5, 6])
def test_synthetic_planes_are_read_at_the_bits_asked_for(run, bits, monkeypatch):
    monkeypatch.setitem(synthetic.SHAPES, "tiny", shape := tiny.config(d_model=256, d_ff=512, head_dim=64))
    flags = ("bench", "decode", "--synthetic", "tiny", "--dtype", "graded", "--rounds", 1, "--prefill", 2, "--json")
    result = run(*flags, *(("--bits", bits) if bits else ()))
    assert (result["weights"], result["bits"]) == ("synthetic", pytest.approx(bits or 2.8, abs=0.1))
    assert result["bytes_per_token"] > result["bits"] / 8 * shape.dense_weights


def test_synthetic_depths_are_mixed_as_in_a_real_cast():
    thresholds = synthetic.graded_checkpoint(tiny.config(), 2.8).read("layers.0.qkv").thresholds
    depths = depths_of(np.random.default_rng(5).standard_normal((2000, 26)), thresholds)
    assert np.bincount(depths.ravel()) / depths.size == pytest.approx([0.2, 0.27, 0.49, 0.05], abs=0.01)
    for options in ({"bits": 3}, {"dtype": "graded", "read": 0.6}, {"dtype": "graded", "bits": 7}):
        with pytest.raises(castref.CastrefError, match="bits"):
            bench_decode(synthetic="135M", **options)
