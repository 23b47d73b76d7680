"""Pretraining, the three ways of casting, and the model in the box."""

import json
import runpy
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from safetensors import safe_open
from safetensors.numpy import load_file, save_file

import castref
import tiny
from castref import CastrefError, ffn, reference
from castref.casting.gate_fit import fit_gate
from castref.casting.options import Options
from castref.model import DEMO
from castref.testing import check_gradient
from castref.train.losses import GateL1
from castref.train.shapes import parameter_count, shape_for, with_lopa
from castref_engine.checkpoint.sources import open_checkpoint
from castref_gpu.decoder import CudaDecoder

pytestmark = [pytest.mark.usefixtures("short_steps"), pytest.mark.filterwarnings("ignore:the training text has")]
PROSE = (
    "The planets move around the Sun, and the Moon moves around the Earth. People have watched them for a long time."
)


@pytest.fixture
def pretrain(corpus, tmp_path):
    def run(out="new.safetensors", **options):
        defaults = {"data": corpus, "size": "30k", "tokens": 10_240, "context": 32, "device": "cpu", "dtype": "f32"}
        return castref.pretrain(tmp_path / out, **defaults | options)

    return run


def assert_decodes_as_trained(path):
    model = castref.load(path, "cpu")
    ids = model.tokenizer.encode_prompt(tiny.prose(5, seed=3))
    assert model.logits(ids) == pytest.approx(reference.logits(open_checkpoint(path), ids), abs=1e-3)


def test_a_lopa_model_learns_from_scratch_and_is_cast_from_before_its_decay(pretrain, cast, tmp_path):
    result = pretrain(gate="lopa", undecayed=tmp_path / "held.safetensors", log=tmp_path / "log.jsonl")
    assert result["nll"] == pytest.approx(np.log(11) * 11 / 13, abs=0.1)  # 11 words at random, one of three tokens
    held = open_checkpoint(tmp_path / "held.safetensors")
    assert (held.casting["tokens"], held.config.activation, held.config.up_activation) == (8192, "silu", "silu")
    made = cast(model=tmp_path / "held.safetensors", sparsity=0.8, tokens=8192)
    config = open_checkpoint(made["out"]).config
    assert config == replace(held.config, activation="rs+", up_activation="rs+")
    assert made["sparsity"] == pytest.approx(0.8, abs=0.02)
    assert_decodes_as_trained(made["out"])
    with pytest.raises(CastrefError, match="LoPA gate of rank"):
        cast(model=result["out"], gate="standard")


def forget_later_fields(path):
    """Give a resume file the shape that release 0.1.0 wrote, whose last field was `experts`."""
    with safe_open(path, "np") as file:
        state = json.loads(file.metadata()["castref_resume"])
    fields = list(state["settings"]["shape"].items())
    state["settings"]["shape"] = dict(fields[: [name for name, _ in fields].index("experts") + 1])
    save_file(load_file(path), path, {"castref_resume": json.dumps(state)})


@pytest.mark.parametrize("step", [20, 35])
def test_resumed_pretraining_writes_both_files_of_an_unbroken_run(pretrain, stop_at, tmp_path, step):
    pretrain("whole.safetensors", undecayed=tmp_path / "whole-held.safetensors")
    stop_at(step, KeyboardInterrupt)
    with pytest.raises(KeyboardInterrupt):
        pretrain(undecayed=tmp_path / "new-held.safetensors")
    forget_later_fields(tmp_path / "new.safetensors.resume")
    with pytest.raises(CastrefError, match="another shape"):
        pretrain(undecayed=tmp_path / "new-held.safetensors", resume=True, gate="lopa")
    pretrain(undecayed=tmp_path / "new-held.safetensors", resume=True)
    for name in ("{}.safetensors", "{}-held.safetensors"):
        assert (tmp_path / name.format("new")).read_bytes() == (tmp_path / name.format("whole")).read_bytes()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"data": None}, "needs text"),
        ({"size": "big"}, "such as 500k"),
        ({"size": "999B"}, "size must be"),
        ({"rank": 4}, "add --gate lopa"),
        ({"gate": "lopa", "rank": 999}, "rank must be"),
        ({"tokens": 0}, "tokens must be"),
    ],
)
def test_bad_pretraining_options_are_refused(pretrain, tmp_path, options, message):
    with pytest.raises(CastrefError, match=message):
        pretrain(**options)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("size", [10**5, 10**6, 10**7, 3 * 10**7, 10**9])
def test_both_gates_get_the_parameters_asked_for(size):
    config = shape_for(size, None, 256)
    assert parameter_count(config) == pytest.approx(size, rel=0.25 if size < 10**6 else 0.1)
    assert parameter_count(with_lopa(config, config.d_model // 8)) == pytest.approx(parameter_count(config), rel=0.002)


def test_the_fit_recovers_a_gate_that_lopa_can_express():
    random = np.random.default_rng(0)
    u, v, x = (random.standard_normal(shape) for shape in ((70, 4), (4, 20), (3000, 20)))
    x /= np.linalg.norm(x @ v.T, axis=1, keepdims=True)  # so that the norm need discard nothing
    gate = u @ v + np.eye(20)[np.arange(70) % 20]
    fitted = ffn.LoPAGate(*fit_gate(x, gate, 4, random.uniform(0.1, 1, 70)), np.ones(4))
    assert np.linalg.norm(fitted(x) - x @ gate.T) < 0.02 * np.linalg.norm(x @ gate.T)


def test_architecture_casting_starts_nearer_the_original_at_a_higher_rank(cast, folder):
    ids, errors = tiny.byte_tokenizer().encode(tiny.prose(6, seed=5)).ids, []
    for rank in (2, 24):
        made = open_checkpoint(cast(f"{rank}.safetensors", gate="lopa", rank=rank, recipe="dense", tokens=0)["out"])
        assert (made.config.gate_rank, made.config.d_ff) == (rank, 50)
        errors.append(np.std(reference.logits(made, ids) - reference.logits(open_checkpoint(folder), ids)))
    assert errors[1] < 0.2 * errors[0]


def test_architecture_casting_trains_and_can_be_cast_further(cast, folder):
    first = cast("first.safetensors", gate="lopa", up_activation="rs+", tokens=4096)
    assert first["sparsity"] == pytest.approx(0.9, abs=0.015)
    assert open_checkpoint(first["out"]).config.gate_rank == 3
    assert_decodes_as_trained(first["out"])
    assert cast(model=first["out"], teacher=folder)["nll_before"] == first["nll_before"]


def test_only_a_named_recipe_on_cuda_takes_the_settings_for_a_new_gate():
    usual, for_new_gate = (castref.Recipe.named("distill", new_gate=new) for new in (False, True))
    named = Options(recipe="distill")
    assert named.recipe_on("cuda", new_gate=True) == for_new_gate.on("cuda") != usual.on("cuda")
    assert named.recipe_on("cuda") == Options(recipe=usual).recipe_on("cuda", new_gate=True) == usual.on("cuda")
    assert named.recipe_on("cpu", new_gate=True) == usual.on("cpu")


def test_the_example_recipe_has_a_right_gradient_and_casts(cast):
    recipe = runpy.run_path(str(Path(__file__).parents[2] / "examples/custom_recipe.py"))["RECIPE"]
    check_gradient(recipe)
    assert cast(recipe=recipe)["sparsity"] == pytest.approx(0.9, abs=0.015)

    class Wrong(GateL1):
        def on_gate(self, *arguments):
            value, gradient = super().on_gate(*arguments)
            return value, 1.01 * gradient

    with pytest.raises(AssertionError, match="gives a slope of"):
        check_gradient(replace(recipe, losses=(Wrong(1.0),)))


def test_generate_with_no_model_runs_the_demonstration(run, tmp_path):
    out, err = run("generate", "--prompt", "The Earth", "--temperature", 0, "--max-tokens", 20)
    assert "tiny demonstration" in err
    assert "castref cast --model" in err
    assert " the " in out
    (tmp_path / "prose.txt").write_text(PROSE)
    scored = castref.evaluate(DEMO, tmp_path / "prose.txt")
    assert scored["nll"] < 4
    assert scored["sparsity"] >= 0.88
    assert DEMO.stat().st_size <= 5e6


def test_the_demonstration_gives_the_trainer_s_nll_on_both_devices(runtime):
    checkpoint, model = open_checkpoint(DEMO), castref.load(DEMO, "cpu")
    ids = model.tokenizer.encode_prompt(PROSE)[: 6 if runtime.xp is np else None]  # the shim is slow

    def nll(logits):
        return np.mean(np.logaddexp.reduce(logits, axis=1) - logits[np.arange(len(logits)), ids[1:]])

    for decoder in (model.decoder, CudaDecoder(checkpoint, runtime=runtime)):
        sequence = decoder.new_sequence()
        logits = np.concatenate([decoder.decode([sequence], [token]) for token in ids[:-1]])
        assert nll(logits) == pytest.approx(nll(reference.logits(checkpoint, ids[:-1])), abs=0.1)


@pytest.mark.parametrize("baseline", [{"top_p": 0.6, "top_p_site": "input"}, {"teal": 0.6}], ids=["top-p", "teal"])
def test_a_baseline_on_cuda_scores_as_on_the_cpu(cuda, corpus, baseline):
    text, calibration = DEMO.with_name("README.md"), {"calibration_text": corpus} if "teal" in baseline else {}
    ours, theirs = (
        castref.evaluate(DEMO, text, max_tokens=512, device=on, **baseline | calibration) for on in ("cuda", "cpu")
    )
    assert ours["nll"] == pytest.approx(theirs["nll"], rel=0.015)  # bf16 moves entries across the cut
    assert ours["flop_speedup"] == pytest.approx(theirs["flop_speedup"], rel=0.01)
