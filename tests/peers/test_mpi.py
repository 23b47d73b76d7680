"""Several ranks, under a real mpiexec."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import castref
import tiny
from castref.model import DEMO
from castref.train.run import locked
from castref.train.store import Store
from castref_engine.checkpoint.sources import open_checkpoint
from castref_engine.world import ALONE
from data_cases import chats, write, write_chat_model

MPIEXEC = shutil.which("mpiexec", path=f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}")
SHORT = """
from castref.train import planning, run, store
planning.TRAINING, store.SAVE_SECONDS, run.HELD_OUT_TOKENS = planning.TRAINING._replace(tokens=256), 0, 512
"""
FAULT = """
import os, signal
from mpi4py import MPI
from castref.train.trainer import Trainer
step = Trainer.step
def failing(self, sequences):
    if self.done == 3 and MPI.COMM_WORLD.rank == 1:
        {}
    return step(self, sequences)
Trainer.step = failing
"""
LOW_BIT_HEAD = """
from dataclasses import replace
from castref.train.recipes import RECIPES
RECIPES["light"] = replace(RECIPES["light"], exact_rows=16)
"""
OFTEN_MEASURED = """
from dataclasses import replace
from castref.train.recipes import DeepRecipe
usual = DeepRecipe.of
DeepRecipe.of = lambda recipe: replace(usual(recipe), measuring_steps=2)
"""
LIGHT_FAULT = """
import os, signal
from mpi4py import MPI
from castref.casting.quantise import Quantiser
from castref.train.trainer import Trainer
work = {0}
def failing(self, argument):
    if getattr(self, "done", argument) == 1 and MPI.COMM_WORLD.rank == 0:
        os.kill(os.getpid(), signal.SIGKILL)
    return work(self, argument)
{0} = failing
"""


def launch(ranks, *words):
    paths = [str(Path(__file__).parents[1]), *filter(None, [os.environ.get("PYTHONPATH")])]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(paths)}
    command = [MPIEXEC, "-n", str(ranks), sys.executable, *map(str, words)]
    return subprocess.run(
        command, capture_output=True, text=True, timeout=300, env=environment, stdin=subprocess.DEVNULL
    )


def castref_on(ranks, *words, before=""):
    return launch(ranks, "-c", f"{before}\nfrom castref.cli import main\nraise SystemExit(main())", *words)


def result_of(child):
    assert child.returncode == 0, child.stderr
    return json.loads(child.stdout)  # which only one rank may have written


def assert_alike(*paths):
    found, expected = (open_checkpoint(path) for path in paths)
    for name in expected.config.tensor_shapes():
        error = np.linalg.norm(found.read_float(name) - expected.read_float(name))
        assert error <= 0.03 * np.linalg.norm(expected.read_float(name)), name


@pytest.mark.parametrize("ranks", [2, 3])
def test_ranks_give_the_logits_and_gradients_of_one_process(ranks, tmp_path):
    child = launch(ranks, "-m", "mpi4py", Path(__file__).with_name("on_ranks.py"), tmp_path)
    assert (child.returncode, child.stdout.count("checked")) == (0, ranks), child.stderr


def test_generate_and_evaluate(corpus, tmp_path):
    model = castref.convert(DEMO, tmp_path / "f32.safetensors", "f32")["out"]
    flags = ("generate", "--model", model, "--prompt", "The Moon", "--max-tokens", 12, "--json")
    greedy = result_of(castref_on(3, *flags, "--temperature", 0))
    assert greedy["text"] == castref.load(model, "cpu").generate("The Moon", max_tokens=12, temperature=0)
    assert len(result_of(castref_on(2, *flags, "--ignore-eos"))["tokens"]) == 12  # with a seed that they must share
    scored = result_of(castref_on(2, "evaluate", "--model", model, "--text", corpus, "--max-tokens", 300, "--json"))
    assert scored["nll"] == pytest.approx(castref.evaluate(model, corpus, max_tokens=300)["nll"], abs=0.01)


@pytest.mark.parametrize("fault", ["os.kill(os.getpid(), signal.SIGKILL)", "raise MemoryError('on one rank')"])
def test_a_dead_rank_ends_the_job_and_other_ranks_resume_it(folder, tmp_path, fault):
    out, alone, log = tmp_path / "cast.safetensors", tmp_path / "alone.safetensors", tmp_path / "log"
    flags = ("cast", "--model", folder, "--sparsity", 0.9, "--tokens", 2048, "--context", 32, "--json", "--out")
    child = castref_on(2, *flags, out, "--log", log, before=SHORT + FAULT.format(fault))
    assert (child.returncode != 0, out.exists()) == (True, False)
    assert "kill" in fault or "out of memory (on one rank)" in child.stderr
    resumed = result_of(castref_on(3, *flags, out, "--log", log, "--resume", before=SHORT))
    expected = result_of(castref_on(1, *flags, alone, before=SHORT))
    assert resumed["nll_after"] == pytest.approx(expected["nll_after"], abs=0.03)
    assert [json.loads(line)["step"] for line in log.read_text().splitlines()] == list(range(1, 9))
    assert_alike(out, alone)
    assert {path.name for path in tmp_path.iterdir()} == {out.name, alone.name, log.name}


@pytest.mark.parametrize("name", ["SIGINT", "SIGTERM"])
def test_a_signal_to_one_rank_saves_a_deep_cast_that_other_ranks_finish(folder, corpus, tmp_path, name):
    out, alone, log = tmp_path / "cast.safetensors", tmp_path / "alone.safetensors", tmp_path / "log"
    flags = ("cast", "--model", folder, "--data", corpus, "--sampled", 0, "--read", 0.6, "--recipe", "distill")
    flags += ("--gate", "lopa", "--tokens", 2048, "--context", 32, "--json", "--out")
    short = SHORT + "store.SAVE_SECONDS = 1e9\nfrom castref.cli import ranks\nranks._LEAD_SECONDS = 0"
    child = castref_on(3, *flags, out, "--log", log, before=short + FAULT.format(f"signal.raise_signal(signal.{name})"))
    assert (child.returncode != 0, out.exists()) == (True, False)
    assert Store(out, True, ALONE).number("train.done") == 4
    if name == "SIGTERM":
        return  # the file is the same
    resumed = result_of(castref_on(2, *flags, out, "--log", log, "--resume", before=SHORT))
    expected = result_of(castref_on(1, *flags, alone, before=SHORT))
    assert (resumed["read"], resumed["kl"]) == pytest.approx((expected["read"], expected["kl"]), rel=0.1)
    assert [json.loads(line)["step"] for line in log.read_text().splitlines()] == list(range(1, 9))


@pytest.mark.parametrize(
    ("ranks", "goal", "context", "broken"),
    [
        ((2, 3), ("--read", 0.7, "--dtype", "int4"), 32, "Quantiser.quantise_layer"),
        ((3, 2), ("--max-kl", 0.1), 32, "Trainer.step"),
        ((3, 3), ("--read", 0.7, "--dtype", "int5"), 512, "Trainer.step"),  # two sequences in all, and one in a step
    ],
    ids=["read", "graded", "idle-ranks"],
)
def test_a_light_cast_resumes_and_comes_close_to_one_process_s(corpus, tmp_path, ranks, goal, context, broken):
    model, short = tiny.write_model_folder(tmp_path / "model", max_position_embeddings=512), SHORT + LOW_BIT_HEAD
    out, alone, log = tmp_path / "cast.safetensors", tmp_path / "alone.safetensors", tmp_path / "log"
    flags = ("cast", "--model", model, *goal, "--tokens", 1024, "--context", context, "--eval-text", corpus, "--json")
    child = castref_on(ranks[0], *flags, "--out", out, "--log", log, before=short + LIGHT_FAULT.format(broken))
    assert (child.returncode != 0, out.exists()) == (True, False)
    resumed = result_of(castref_on(ranks[1], *flags, "--out", out, "--log", log, "--resume", before=short))
    expected = result_of(castref_on(1, *flags, "--out", alone, before=short))
    assert resumed["dtype"] == expected["dtype"]
    assert resumed["read"] == pytest.approx(expected["read"], abs=0.01)
    assert resumed["kl"] == pytest.approx(expected["kl"], rel=0.1)
    steps = [json.loads(line)["step"] for line in log.read_text().splitlines()]
    assert steps == [1, 2]
    assert set(tmp_path.iterdir()) == {model, out, alone, log}


def test_a_deep_cast_resumes_on_other_ranks_and_comes_close_to_one_process_s(folder, corpus, tmp_path):
    flags = ("cast", "--model", folder, "--read", 0.4, "--recipe", "distill", "--dtype", "int4", "--tokens", 1536)
    flags += ("--context", 32, "--data", corpus, "--sampled", 0, "--eval-every", 512, "--snapshots", 1, "--json")
    shared, alone = (("--out", tmp_path / name, "--log", tmp_path / f"{name}.log") for name in ("shared", "alone"))
    short = SHORT + OFTEN_MEASURED
    child = castref_on(2, *flags, *shared, before=short + FAULT.format("os.kill(os.getpid(), signal.SIGKILL)"))
    assert child.returncode != 0
    resumed = result_of(castref_on(3, *flags, *shared, "--resume", before=short))
    expected = result_of(castref_on(1, *flags, *alone, before=short))
    assert resumed["read"] == pytest.approx(expected["read"], abs=0.01)
    assert resumed["kl"] == pytest.approx(expected["kl"], rel=0.1)
    ours, theirs = (json.loads(files[-1].read_text().splitlines()[-1]) for files in (shared, alone))
    assert ours == pytest.approx(theirs, rel=0.1)
    assert_alike(tmp_path / "shared.snapshot1", tmp_path / "alone.snapshot1")


@pytest.mark.parametrize("goal", [{"sparsity": 0.7}, {"read": 0.6}])
def test_fine_tuning_resumes_on_other_ranks_and_comes_close_to_one_process_s(corpus, tmp_path, goal):
    model, talk = tmp_path / "cast", write(tmp_path / "talk.json", chats(60))
    castref.cast(write_chat_model(tmp_path / "model"), model, data=corpus, tokens=0, context=32, device="cpu", **goal)
    flags = ("cast", "--model", model, "--recipe", "finetune", "--data", talk, "--tokens", 1536, "--context", 64)
    flags += ("--lr", 0.01, "--json", "--out")
    killed = SHORT + FAULT.format("os.kill(os.getpid(), signal.SIGKILL)")
    assert castref_on(2, *flags, tmp_path / "shared", before=killed).returncode != 0
    resumed = result_of(castref_on(3, *flags, tmp_path / "shared", "--resume", before=SHORT))
    expected = result_of(castref_on(1, *flags, tmp_path / "alone", before=SHORT))
    assert resumed["nll_after"] == pytest.approx(expected["nll_after"], abs=0.05)
    assert resumed["nll_after"] < resumed["nll_before"] - 0.5


def test_pretraining_a_mixture(corpus, tmp_path):
    flags = ("pretrain", "--data", corpus, "--size", "30k", "--experts", 4, "--tokens", 2048, "--context", 32, "--json")
    two, one = (
        result_of(castref_on(n, *flags, "--out", tmp_path / f"{n}", "--undecayed", tmp_path / f"held{n}", before=SHORT))
        for n in (2, 1)
    )
    assert two["nll"] == pytest.approx(one["nll"], abs=0.02)
    assert_alike(tmp_path / "held2", tmp_path / "held1")


def test_every_rank_is_refused_an_output_that_another_run_holds(folder, tmp_path):
    with locked(tmp_path / "out"):
        child = castref_on(2, "cast", "--model", folder, "--out", tmp_path / "out")
    assert (child.returncode, child.stderr.count("another run is writing")) == (1, 1)


def test_errors_are_reported_once(tmp_path):
    child = castref_on(3, "generate", "--model", tmp_path / "missing.safetensors")
    assert (child.returncode, child.stderr.count("no model at")) == (1, 1)
    assert "as several ranks castref runs only" in castref_on(2, "chat", "--model", DEMO).stderr
    assert "'.[mpi]'" in castref_on(2, "generate", before="import sys; sys.modules['mpi4py'] = None").stderr
