"""The light cast, from the command to the file."""

import json
from dataclasses import replace

import numpy as np
import pytest

import castref
import tiny
from cast_cases import IDS, fail_with, model_file
from castref import CastrefError, reference
from castref.casting.level import search
from castref.casting.quantise import Quantiser
from castref.train.run import Run
from castref.train.trainer import Trainer
from castref_engine.checkpoint.sources import open_checkpoint
from castref_engine.checkpoint.tensorfile import TensorFile
from castref_engine.features import Experts
from castref_engine.memory import CACHE_LINE

pytestmark = pytest.mark.usefixtures("short_steps")

TWO_PASSES = replace(castref.Recipe.named("light"), exact_rows=16)
SHAPES = {
    "lopa": {"gate_rank": 7, "up_activation": "silu", "tied_embeddings": False},
    "experts": {"d_ff": 3 * 37, "experts": Experts(3, 2), "qk_norm": True},
    "sparse": {"activation": "rs+", "qkv_bias": True},
}
FAMILIES = {name: tiny.FEATURES[name] for name in ("delta-net", "shared-kv", "side-by-side")}


def test_the_command_casts_with_no_corpus_and_the_file_keeps_what_evaluate_finds(run, folder, corpus, tmp_path):
    out = tmp_path / "cast.safetensors"
    flags = ["--read", 0.7, "--dtype", "int4", "--tokens", 2048, "--context", 32, "--device", "cpu"]
    made = run("cast", "--model", folder, "--out", out, *flags, "--eval-text", corpus, "--json")
    found = castref.evaluate(out, corpus, against=folder, max_tokens=2048, context=320, device="cpu")
    recorded = castref.inspect(out)["casting"]["quality"]
    for key in ("read", "kl", "top1"):
        assert made[key] == recorded[key] == pytest.approx(found[key], abs=1e-3)
    assert (made["recipe"], made["dtype"]) == ("light", "int4")
    assert made["nll_before"] == pytest.approx(found["nll_against"], abs=1e-4)
    assert not out.with_name(out.name + ".resume").exists()


@pytest.mark.parametrize("name", ["plain", *SHAPES, *FAMILIES])
def test_each_shape_reaches_its_read_and_decodes_as_the_reference(cast, tmp_path, name):
    model = model_file(tmp_path / "source.safetensors", **(SHAPES | FAMILIES).get(name, {}))
    made = cast(model=model, read=0.6, data=None)
    assert made["read"] == pytest.approx(0.6, abs=0.02)
    config = open_checkpoint(made["out"]).config
    assert (config.thinned, config.first_unthinned, config.exact_rows) == (True, True, None)
    errors = np.abs(castref.load(made["out"], "cpu").logits(IDS) - reference.logits(made["out"], IDS)).max(axis=1)
    assert np.median(errors) < 1e-4  # rounding may flip an entry, which later tokens feel a little


@pytest.mark.parametrize("name", ["plain", *SHAPES])
def test_calibrated_rounding_beats_plain_rounding(cast, corpus, tmp_path, name):
    model = model_file(tmp_path / "source.safetensors", **SHAPES.get(name, {}))
    plain = castref.convert(model, tmp_path / "plain.safetensors", "int4")["out"]
    plain_kl = castref.evaluate(plain, corpus, against=model, max_tokens=2048, device="cpu")["kl"]
    for read in (1, 0.999):  # the second stores matrices with a row for each input
        made = cast(model=model, read=read, dtype="int4", sampled=0, eval_text=corpus, recipe=TWO_PASSES)
        assert made["kl"] < 0.75 * plain_kl
        config = open_checkpoint(made["out"]).config
        assert (config.thinned, config.exact_rows) == (read < 1, 16)


def test_a_price_in_time_takes_more_from_long_rows_at_the_same_read(cast, tmp_path):
    model, thresholds = model_file(tmp_path / "source.safetensors"), {}
    for price in ("bytes", "time"):
        made = cast(f"{price}.safetensors", model, read=0.6, price=price)
        assert made["read"] == pytest.approx(0.6, abs=0.02)
        read = open_checkpoint(made["out"]).read
        thresholds[price] = np.array([read(f"layers.0.{site}_threshold").mean() for site in ("input", "product")])
    config = open_checkpoint(model).config
    assert config.d_ff > config.d_model  # so a row of the gate is longer than one of down
    long_rows, short_rows = thresholds["time"] / thresholds["bytes"]
    assert long_rows > 1.1 * short_rows
    with pytest.raises(CastrefError, match="--price; give --read"):
        castref.cast(model, tmp_path / "gate.safetensors", sparsity=0.9, price="time")


def test_a_wide_ffn_is_rounded_in_runs_which_costs_a_little(cast, tmp_path, monkeypatch):
    options = {"model": model_file(tmp_path / "source.safetensors"), "read": 1, "dtype": "int4", "sampled": 0}
    whole = cast(**options)["kl"]
    monkeypatch.setattr("castref.casting.quantise._LONGEST_RUN", 15)
    in_runs = cast(**options)["kl"]
    assert in_runs != whole
    assert in_runs == pytest.approx(whole, rel=0.3)


def test_less_read_costs_more_and_tuning_wins_some_back(cast):
    kls = {read: cast(read=read, sampled=0, lr=0.01)["kl"] for read in (1, 0.8, 0.5)}
    assert kls[1] < 1e-3 < kls[0.8] < kls[0.5] / 2
    assert kls[0.5] < 0.97 * cast(read=0.5, sampled=0, lr=0)["kl"]


def test_max_kl_is_met_closely_and_a_looser_one_reads_fewer_bytes(cast):
    tight, loose = (cast(max_kl=limit, sampled=0) for limit in (0.01, 0.1))
    assert 0.009 < tight["kl"] <= 0.01
    assert 0.09 < loose["kl"] <= 0.1
    assert loose["bytes_per_token"] < tight["bytes_per_token"]
    assert loose["dtype"] in ("int4", "int5")


def test_a_format_that_loses_too_much_is_refused_before_rounding_and_another_is_named(cast, monkeypatch, tmp_path):
    monkeypatch.setattr(Quantiser, "quantise_layer", None)
    with pytest.raises(CastrefError, match=r"int4 alone costs a KL of about .* give --dtype f32"):
        cast(max_kl=0.002, dtype="int4", sampled=0)
    assert cast(max_kl=0.002, dtype="f32", sampled=0)["kl"] <= 0.002  # nothing is left in its way


def test_a_format_whose_estimate_is_a_little_high_is_tried(cast):
    assert cast(max_kl=0.0025, dtype="int8", sampled=0, tokens=512)["kl"] <= 0.0025


def test_a_quantised_source_gets_a_format_for_any_limit(cast, folder, tmp_path):
    source = castref.convert(folder, tmp_path / "int4.safetensors", "int4")["out"]
    assert cast(model=source, max_kl=0.002, sampled=0, tokens=0)["kl"] <= 0.002


def test_tuning_that_breaks_the_limit_is_left_out(cast):
    made = cast(max_kl=0.01, dtype="f32", sampled=0, tokens=512, lr=10)
    assert (made["kl"] <= 0.01, made["read"] < 0.9, made["tokens"]) == (True, True, 0)


def test_a_run_that_cannot_or_need_not_be_resumed_leaves_nothing_in_the_way(cast, monkeypatch, tmp_path):
    monkeypatch.setattr("castref.train.store.SAVE_SECONDS", -1)
    with monkeypatch.context() as patch:
        patch.setattr("castref.casting.calibrate.CorpusText", fail_with(KeyboardInterrupt))
        with pytest.raises(KeyboardInterrupt):
            cast(read=0.7, sampled=0)
    with pytest.raises(CastrefError, match="lower --lr"):
        cast(read=0.7, sampled=0, recipe=replace(TWO_PASSES, gain_rate=1e38))
    assert not list(tmp_path.glob("*.resume"))


@pytest.mark.parametrize(("floor", "start"), [(0.0, -6.0), (0.0, 5.0), (0.08, 0.0)])
def test_the_search_ends_just_within_the_limit(floor, start):
    def kl_at(level):
        return floor + 0.05 * np.exp(1.2 * level)

    assert 0.093 <= kl_at(search(kl_at, start, 0.1)) <= 0.1


@pytest.mark.parametrize("goal", [{"read": 0.7, "dtype": "int5"}, {"max_kl": 0.1}], ids=str)
@pytest.mark.parametrize(("owner", "method"), [(Quantiser, "quantise_layer"), (Trainer, "step")])
def test_a_resumed_cast_writes_the_bytes_of_an_unbroken_one(cast, monkeypatch, tmp_path, goal, owner, method):
    options, original, calls = goal | {"recipe": TWO_PASSES, "log": tmp_path / "log"}, getattr(owner, method), []
    cast("whole.safetensors", **options)
    log = (tmp_path / "log").read_text()

    def interrupted(self, argument):
        calls.append(self.done if owner is Trainer else argument)
        if calls == [0, 1]:
            raise KeyboardInterrupt
        return original(self, argument)

    monkeypatch.setattr(owner, method, interrupted)
    with pytest.raises(KeyboardInterrupt):
        cast(**options)
    with pytest.raises(CastrefError, match="another seed"):
        cast(**options, resume=True, seed=1)
    cast(**options, resume=True)
    assert calls[:3] == [0, 1, 1]
    assert (tmp_path / "cast.safetensors").read_bytes() == (tmp_path / "whole.safetensors").read_bytes()
    assert (tmp_path / "log").read_text() == log
    assert [json.loads(line)["step"] for line in log.splitlines()] == [1, 2, 3, 4]


def flip_a_weight(path):
    whole = bytearray(path.read_bytes())
    whole[whole.index(TensorFile(path).read("quantise.layers.0.down").tobytes()) + 5] ^= 1
    return whole


@pytest.mark.parametrize(
    "damaged",
    [
        flip_a_weight,
        lambda path: path.read_bytes()[:-9],
        lambda path: b"",
        lambda path: path.read_bytes().replace(b'.layers.0.down"', b'.layers.0.dawn"'),
        lambda path: path.read_bytes().replace(rb"\"seed\": 0", rb"\"seed\": 3"),
    ],
    ids=["weight", "cut", "empty", "name", "setting"],
)
def test_a_damaged_resume_file_is_refused_with_its_cure(cast, monkeypatch, tmp_path, damaged):
    options, path = {"read": 0.7, "dtype": "int4", "sampled": 0, "tokens": 512}, tmp_path / "cast.safetensors.resume"
    with monkeypatch.context() as patch:
        patch.setattr(Trainer, "step", fail_with(KeyboardInterrupt))
        with pytest.raises(KeyboardInterrupt):
            cast(**options)
    path.write_bytes(damaged(path))
    with pytest.raises(CastrefError, match=r"\.resume is .*damaged.*; delete it to start over"):
        cast(**options, resume=True)


def test_a_log_gets_the_progress_in_whole_lines(cast, capsys):
    cast(read=0.7, sampled=0, tokens=512, progress=True)
    err = capsys.readouterr().err
    assert "\r" not in err
    assert {"measuring", "tuning", "evaluating"} <= {line.partition(":")[0] for line in err.split("\n")}


def test_minutes_set_the_budget(cast):
    assert cast(read=0.7, sampled=0, tokens=None, minutes=0.001)["tokens"] >= 32


def test_a_job_that_does_not_fit_is_refused_before_any_text_is_read(cast, monkeypatch):
    monkeypatch.setattr("castref.train.ops.plain.memory_limit", lambda: 100 << 20)
    monkeypatch.setattr("castref.casting.calibrate.CorpusText", None)
    with pytest.raises(CastrefError, match=r"needs about 0\.\d GB of memory, but this system allows 0\.1 GB"):
        cast(read=0.6)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"read": 0.6, "max_kl": 0.1}, "--read and --max-kl exclude"),
        ({"read": 0.6, "sparsity": 0.9}, "--read and --sparsity exclude"),
        ({"read": 60}, "read must be a number from 0.05 to 1"),
        ({"max_kl": float("nan")}, "max_kl must be"),
        ({"read": 0.6, "recipe": "paper"}, "takes no --read"),
        ({"recipe": "light", "gate": "lopa"}, "takes no --gate"),
        ({"read": 0.6, "l1": 0.1}, "no L1 penalty"),
    ],
)
def test_options_that_do_not_go_together_are_refused(cast, options, message):
    with pytest.raises(CastrefError, match=message):
        cast(**options)


@pytest.mark.usefixtures("float32_products")
def test_a_gate_only_cast_can_be_cast_lightly_but_a_light_one_is_final(cast, folder):
    gate_only = cast("gate.safetensors", sparsity=0.6, sampled=0)
    light = cast(model=gate_only["out"], teacher=folder, read=0.55, sampled=0)
    assert light["read"] == pytest.approx(0.55, abs=0.02)
    assert light["read"] < gate_only["read"] < 1
    assert light["nll_before"] == pytest.approx(gate_only["nll_before"], abs=1e-4)  # both are the original's
    with pytest.raises(CastrefError, match="already a light cast"):
        cast("again.safetensors", model=light["out"], read=0.5)


def test_a_cast_on_the_gpu_s_kernels_is_as_good_as_one_on_the_cpu(cast, runtime, monkeypatch):
    monkeypatch.setattr("castref.train.run.HELD_OUT_TOKENS", 256)
    options = {"read": 0.7, "dtype": "int4", "tokens": 1536, "sampled": 0, "recipe": TWO_PASSES}
    on_cpu = cast(**options)
    for module in ("runtime", "decoder"):
        monkeypatch.setattr(f"castref_gpu.{module}.cuda_runtime", lambda: runtime)
    on_gpu = cast(**options, device="cuda")
    assert on_gpu["device"] == "cuda"
    assert on_gpu["read"] == pytest.approx(on_cpu["read"], abs=0.01)
    assert on_gpu["kl"] == pytest.approx(on_cpu["kl"], rel=0.25)


@pytest.mark.parametrize("dtype", ["int8", "int4"])
def test_scoring_makes_no_second_copy_of_the_rounded_matrices(cast, monkeypatch, dtype):
    """The memory that a cast is allowed counts on this. The decoder copies what does not start on a cache line."""
    open_model, offsets = Run.open_model, []

    def watched(self, checkpoint):
        names = [spec.name for spec in checkpoint.config.tensors.values() if spec.quantised]
        offsets.extend(checkpoint.read(name).data.ctypes.data % CACHE_LINE for name in names)
        return open_model(self, checkpoint)

    monkeypatch.setattr(Run, "open_model", watched)
    cast(read=0.7, dtype=dtype, sampled=0)
    assert set(offsets) == {0}


def test_a_resumed_run_that_has_its_text_does_not_open_the_original(cast, monkeypatch):
    options = {"read": 0.7, "dtype": "int4", "data": None}
    whole = cast("whole.safetensors", **options)
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr("castref.casting.pipeline.tune", fail_with(KeyboardInterrupt))
        cast(**options)
    thinned, open_model = [], Run.open_model

    def opened(self, checkpoint):
        thinned.append(checkpoint.config.thinned)
        return open_model(self, checkpoint)

    monkeypatch.setattr(Run, "open_model", opened)
    assert cast(**options, resume=True)["kl"] == whole["kl"]
    assert thinned == [True]
