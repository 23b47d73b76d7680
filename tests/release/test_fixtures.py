"""Files that earlier releases wrote still open, give the logits that they gave, and resume where they stopped.

tools/make_fixture.py wrote them: those of version 1 with the code of commit 842a4d8, and of version 2 with 59514e1.
Never write them again to make a test pass.
"""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from safetensors import safe_open
from safetensors.numpy import load_file

import castref
import decoder_cases
from castref import reference
from castref_engine.checkpoint.sources import open_checkpoint
from castref_engine.cpu.decoder import CpuDecoder

FIXTURES = Path(__file__).parent.parent / "fixtures/version1"
CASTS = FIXTURES.with_name("version2") / "casts"
GRADED = FIXTURES.with_name("version3")
RUNS = {  # the options of each run there, and the logged steps that it has still to take
    "light": ({"read": 0.7, "dtype": "int4", "tokens": 2048}, [3, 4]),
    "light-floats": ({"read": 0.7, "tokens": 1024}, [2]),  # which in that release did not quantise
    "light-kl": ({"max_kl": 0.1, "tokens": 1024}, [1, 2]),  # stopped while it quantised
    "deep": ({"read": 0.5, "recipe": "distill", "dtype": "int4", "tokens": 12288}, [4, 5, 6]),
}

# The most that a logit may differ by; their root mean square is about 1. In f32 only the order of sums depends on the
# processor. The other formats round the KV cache and the activations, and a sum's last bit can tip such a rounding.
# Only a processor with AVX-512 bf16 rounds the activations of a bf16 model, which moves its logits by 0.02.
# Release 0.1.0 took int4's down in floats. Rounding its factors to bytes moves the logits by up to 0.045.
TOLERANCES = {"f32": 1e-4, "bf16": 0.05, "int8": 0.02, "int4": 0.07}
MODELS = {
    "f32.safetensors": "f32",
    "bf16.safetensors": "bf16",
    "int8.safetensors": "int8",
    "int4.safetensors": "int4",
    "lopa.safetensors": "int8",
    "experts.safetensors": "int4",
    "export": "f32",
    "unfinished/finished.safetensors": "f32",
}


def read_log(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


def read_metadata(path):
    with safe_open(path, "np") as file:
        return json.loads(file.metadata()["castref"])


@pytest.mark.parametrize("dense", [False, True], ids=["sparse", "dense"])
@pytest.mark.parametrize("name", MODELS)
def test_a_model_gives_the_logits_that_it_gave(name, dense):
    with np.load((FIXTURES / name).with_suffix(".npz")) as kept:
        tokens, expected = kept["tokens"], kept["logits"]
    model = castref.load(FIXTURES / name, "cpu", threads=2)
    assert model.dtype == MODELS[name]

    prefilled = model.logits(tokens, dense=dense)
    sequence = model.decoder.new_sequence(dense=dense)
    decoded = np.concatenate([model.decoder.decode([sequence], [token]) for token in tokens])
    for logits in (prefilled, decoded):
        assert (logits.shape, logits.dtype) == (expected.shape, np.float32)
        assert np.abs(logits - expected).max() < TOLERANCES[model.dtype]


@pytest.mark.parametrize("name", ["two-matrix", "features"])
def test_a_file_of_version_2_keeps_its_family_s_features(name):
    path = FIXTURES.with_name("version2") / f"{name}.safetensors"
    with np.load(path.with_suffix(".npz")) as kept:
        assert np.abs(castref.load(path, "cpu").logits(kept["tokens"]) - kept["logits"]).max() < TOLERANCES["f32"]


@pytest.mark.parametrize("ending", [".safetensors", ""], ids=["file", "export"])
@pytest.mark.parametrize("name", ["delta-net", "shared-kv", "side-by-side"])
def test_version_3_keeps_its_kinds_of_layer(name, ending):
    with np.load(GRADED / f"layers/{name}.npz") as kept:
        logits = reference.logits(GRADED / f"layers/{name}{ending}", kept["tokens"])
        assert np.abs(logits - kept["logits"]).max() < TOLERANCES["f32"]


def test_an_export_keeps_its_tokenizer_and_template():
    chat = json.loads((FIXTURES / "chat.json").read_text())
    assert castref.load(FIXTURES / "export", "cpu").encode(chat["messages"]) == chat["tokens"]


def test_an_unfinished_run_resumes_and_ends_where_the_unbroken_run_ended(tmp_path, monkeypatch):
    run = shutil.copytree(FIXTURES / "unfinished", tmp_path / "run")
    monkeypatch.chdir(run)
    options = json.loads((run / "options.json").read_text())
    castref.cast(
        "source.safetensors",
        "cast.safetensors",
        data="text.txt",
        log="cast.jsonl",
        resume=True,
        device="cpu",
        threads=2,
        **options,
    )
    assert not (run / "cast.safetensors.resume").exists()

    # A run that started over would end in the same place, but would log all six steps.
    steps, expected_steps = read_log(run / "cast.jsonl"), read_log(run / "finished.jsonl")[3:]
    assert [step["step"] for step in steps] == [4, 5, 6]
    for step, expected in zip(steps, expected_steps, strict=True):
        assert {key: step[key] for key in expected} == pytest.approx(expected, rel=0.06)

    # With AVX-512 bf16 the trainer's products are in bf16, so a tensor is judged by how far the cast moved it.
    # That rounding changes a weight tensor by up to 0.05 of its move, and the thresholds by 0.003. Losing Adam's
    # first moment changes the weights by 0.3, and losing the units' costs changes the thresholds by 0.04.
    source, found, finished = (load_file(run / f"{name}.safetensors") for name in ("source", "cast", "finished"))
    assert found.keys() == finished.keys()
    for name in finished:
        if np.array_equal(finished[name], source[name]):
            assert np.array_equal(found[name], finished[name]), name
        else:
            moved = np.linalg.norm(finished[name] - source[name])
            share = 0.015 if name.endswith("threshold") else 0.12
            assert np.linalg.norm(found[name] - finished[name]) < share * moved, name

    casting, expected = (read_metadata(run / f"{name}.safetensors")["casting"] for name in ("cast", "finished"))
    for key in ("tokens", "sparsity", "lr", "seed", "data"):
        assert casting[key] == expected[key], key
    assert casting["teacher"] == {"fingerprint": expected["teacher"]["fingerprint"]}


@pytest.mark.parametrize("name", ["light", "deep"])
def test_a_cast_of_version_2_gives_the_logits_that_it_gave(name):
    with np.load(CASTS / f"{name}.npz") as kept:
        tokens, expected = kept["tokens"], kept["logits"]
    assert np.abs(castref.reference.logits(CASTS / f"{name}.safetensors", tokens) - expected).max() < 1e-5
    # A decoder rounds its activations, which tips thresholds, so the twin of that same model judges it.
    checkpoint = open_checkpoint(CASTS / f"{name}.safetensors")
    decoder = CpuDecoder(checkpoint, 2, trace=True)
    logits = np.concatenate(list(decoder.score(sequence := decoder.new_sequence(), tokens)))
    decoder_cases.assert_matches_twin(checkpoint, tokens, sequence, logits, len(tokens))


@pytest.mark.usefixtures("float32_products")
@pytest.mark.parametrize("repeated", [True, False], ids=["same-command", "no-flags"])
@pytest.mark.parametrize("name", RUNS)
def test_an_unfinished_cast_of_version_2_ends_where_the_unbroken_one_ended(tmp_path, name, repeated):
    options, steps_left = RUNS[name]
    out, log = tmp_path / "cast.safetensors", tmp_path / "log"
    shutil.copy(CASTS / f"{name}.resume", tmp_path / "cast.safetensors.resume")
    given = options | {"sampled": 0, "context": 32} if repeated else {}
    source, text = FIXTURES / "unfinished/source.safetensors", FIXTURES / "unfinished/text.txt"
    report = castref.cast(source, out, data=text, log=log, resume=True, device="cpu", threads=2, **given)
    assert [line["step"] for line in read_log(log)] == steps_left

    expected = read_metadata(CASTS / f"{name}.safetensors")
    assert (report["dtype"], report["tokens"]) == (expected["dtype"], expected["casting"]["tokens"])
    quality = expected["casting"]["quality"]
    assert (report["read"], report["kl"]) == (
        pytest.approx(quality["read"], abs=0.01),
        pytest.approx(quality["kl"], rel=0.1),
    )
    found, finished = open_checkpoint(out), open_checkpoint(CASTS / f"{name}.safetensors")
    for tensor in finished.config.tensors:  # another processor's sums can tip a threshold or a code
        ours, theirs = found.read_float(tensor), finished.read_float(tensor)
        assert np.linalg.norm(ours - theirs) <= 0.15 * np.linalg.norm(theirs) + 1e-3, tensor


@pytest.mark.parametrize("name", ["graded.safetensors", "graded-export"])
def test_a_graded_model_of_version_3_gives_the_logits_that_it_gave_and_keeps_its_dial(name):
    with np.load(GRADED / "graded.npz") as kept:
        tokens, expected = kept["tokens"], kept["logits"]
    assert np.abs(castref.reference.logits(GRADED / name, tokens) - expected).max() < 1e-5
    checkpoint = castref.load(GRADED / name, "cpu", bits=2.3).checkpoint
    decoder = CpuDecoder(checkpoint, 2, trace=True)
    logits = np.concatenate(list(decoder.score(sequence := decoder.new_sequence(), tokens)))
    decoder_cases.assert_matches_twin(checkpoint, tokens, sequence, logits, prefilled=0)


def test_an_unfinished_graded_cast_of_version_3_ends_where_the_unbroken_one_ended(tmp_path, monkeypatch):
    monkeypatch.setattr("castref.casting.budget._GRADING_TOKENS", 128)
    monkeypatch.setattr("castref.casting.budget._NEEDED_TUNING_TOKENS", 128)
    monkeypatch.setattr("castref.casting.graded.sensitivity.measure_batch", None)  # the file has every pass
    shutil.copy(GRADED / "graded.resume", tmp_path / "out.resume")
    report = castref.cast(FIXTURES / "unfinished/source.safetensors", tmp_path / "out", resume=True, device="cpu")
    quality = read_metadata(GRADED / "graded.safetensors")["casting"]["quality"]
    assert (report["bits"], report["kl"]) == (pytest.approx(3, abs=0.02), pytest.approx(quality["kl"], rel=0.2))
