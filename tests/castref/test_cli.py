import subprocess
import sys

import pytest

import castref
import tiny
from castref.analysis import synthetic
from castref.cli import COMMANDS


def test_cast_convert_evaluate_and_generate(run, folder, corpus, tmp_path):
    cast, small = tmp_path / "cast.safetensors", tmp_path / "small é.safetensors"
    made = run(
        "cast", "--model", folder, "--out", cast, "--tokens", 4096, "--eval-text", corpus, "--data", corpus, "--json"
    )
    scored = run("evaluate", "--model", cast, "--text", corpus, "--max-tokens", 8192, "--json")
    assert (made["nll_after"], made["sparsity"], made["eval_text"]) == (scored["nll"], scored["sparsity"], str(corpus))
    assert run("convert", "--model", cast, "--out", small, "--dtype", "int4", "--json")["bytes"] == small.stat().st_size

    flags = (
        "generate",
        "--model",
        small,
        "--prompt",
        "the",
        "--seed",
        3,
        "--max-tokens",
        9,
        "--ignore-eos",
        "--device",
        "cpu",
    )
    sparse, dense, (out, err) = run(*flags, "--json"), run(*flags, "--dense", "--json"), run(*flags)
    assert sparse["tokens"] == dense["tokens"]
    assert (len(sparse["tokens"]), sparse["finish_reason"], sparse["device"]) == (9, "length", "cpu")
    assert min(sparse["prefill_tokens_per_s"], sparse["decode_tokens_per_s"]) > 0
    assert out == sparse["text"] + "\n"
    assert f"tok/s, sparsity {sparse['sparsity']:.3f}, int4 on cpu" in err


@pytest.mark.parametrize(("gate", "sparsity"), [("standard", 0.9), ("lopa", 0.8), ("standard", 0.2), ("lopa", 0.0)])
def test_bench_ffn_times_the_sparsity_asked_for(run, gate, sparsity):
    sizes = ("--d-model", 128, "--d-ff", 512, "--working-set", 10**7, "--seconds", 0)
    result = run("bench", "ffn", *sizes, "--gate", gate, "--sparsity", sparsity, "--json")
    assert result["sparsity"] == pytest.approx(sparsity, abs=0.02)
    expected = castref.flops.speedup(128, 512, result["sparsity"], rank=result["rank"])
    assert result["byte_limit"] == pytest.approx(expected, rel=0.05)  # rows are padded to 32 columns
    assert result["speedup"] == pytest.approx(result["dense_us"] / result["sparse_us"])
    assert min(result["dense_gb_per_s"], result["peak_gb_per_s"]) > 0


def test_bench_decode_counts_the_bytes_read(run, folder, monkeypatch):
    monkeypatch.setitem(synthetic.SHAPES, "tiny", tiny.config(d_model=128, d_ff=512, vocab_size=999, head_dim=64))
    result = run("bench", "decode", "--synthetic", "tiny", "--rounds", 1, "--json")
    assert result["sparsity"] == pytest.approx(0.9, abs=0.02)
    skipped = result["dense_bytes_per_token"] - result["bytes_per_token"]
    assert skipped == pytest.approx(result["sparsity"] * 2 * 2 * 512 * 128 * 2, rel=1e-3)
    assert {"qkv", "attention", "ffn", "head"} <= set(result["stage_ms"])
    assert "dense  prefill" in run("bench", "decode", "--model", folder, "--batch", 3, "--rounds", 1)[0]


@pytest.mark.parametrize(
    ("words", "status", "message"),
    [
        (["generate", "--model", "no\x1b[2J\nsuch.safetensors"], 1, r"no model at no\x1b[2J\nsuch"),
        (["generate", "--model", "x", "--max-tokens", "many"], 2, "invalid int value"),
        (["bench", "decode"], 1, "give either a model"),
        (["bench", "ffn", "--threads", "0"], 1, "threads must be"),
        ([], 2, "COMMAND"),
    ],
)
def test_an_error_is_one_line(run, words, status, message):
    out, err = run(*words, status=status)
    assert (out, err.count("\n")) == ("", 1)
    assert message in err


@pytest.mark.parametrize("command", ["", *COMMANDS, "bench ffn", "bench decode"])
def test_help_has_an_example(run, command):
    assert "example: castref" in run(*command.split(), "--help")[0]


def test_a_closed_pipe_is_a_quiet_exit(folder):
    castref.load(folder, "cpu")  # so that the child finds the kernels compiled
    command = [sys.executable, "-m", "castref.generate", "--model", folder, "--ignore-eos", "--device", "cpu"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as child:
        child.stdout.close()
        assert (child.stderr.read(), child.wait()) == (b"", 141)
