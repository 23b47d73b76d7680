import json
import os
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from ml_dtypes import bfloat16
from safetensors import safe_open
from safetensors.numpy import load_file, save_file

import castref
import tiny
from castref_engine.checkpoint.castfile import FORMAT_VERSION, write_cast_file
from castref_engine.checkpoint.formats import FORMATS, Matrix
from castref_engine.checkpoint.sources import open_checkpoint
from castref_engine.errors import CastrefError

FIXTURES = Path(__file__).parent.parent / "fixtures"
UP = "model.layers.1.mlp.up_proj.weight"


def assert_same(found, expected):
    assert (found.config, found.format, found.text) == (expected.config, expected.format, expected.text)
    for name in expected.config.tensor_shapes():
        assert np.array_equal(found.read_float(name), expected.read_float(name)), name


@pytest.mark.parametrize("dtype", FORMATS)
def test_a_cast_file_holds_the_whole_model_and_is_plain_safetensors(folder, tmp_path, dtype):
    path, source = tmp_path / "model.safetensors", replace(open_checkpoint(folder), format=FORMATS[dtype])
    castref.convert(folder, path, dtype)
    assert_same(open_checkpoint(path), source)
    for name, array in load_file(path).items():
        tensor = source.read(name) if name != "tokenizer" else np.frombuffer(source.text.tokenizer.encode(), np.uint8)
        expected = tensor.data if isinstance(tensor, Matrix) else tensor
        assert np.array_equal(array, expected.view(bfloat16) if expected.dtype == np.uint16 else expected), name
    assert (8 + int.from_bytes(path.read_bytes()[:8], "little")) % 4096 == 0


@pytest.mark.parametrize("version", range(1, FORMAT_VERSION + 1))
def test_files_of_every_version_open_whole(version):
    expected = json.loads((FIXTURES / f"version{version}.json").read_text())
    model = castref.load(FIXTURES / f"version{version}.safetensors", "cpu")
    assert model.tokenizer.encode_chat(expected["messages"]) == expected["tokens"]
    assert model.logits(expected["tokens"])[-1] == pytest.approx(expected["logits"], abs=0.1)
    assert (model.casting, model.tokenizer.end_ids) == (expected["casting"], {257})


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda tensors, about: about.update(version=FORMAT_VERSION + 1), f"format version {FORMAT_VERSION + 1}"),
        (lambda tensors, about: about["config"].update(d_ff=51), r"\(50, 24\), but the config needs"),
        (lambda tensors, about: about["config"].update(n_layers=10**9), "n_layers must be"),
        (lambda tensors, about: about["config"].update(sliding_window=4), "sliding_window"),
        (lambda tensors, about: tensors.pop("layers.1.up"), "lacks the tensor layers.1.up"),
        (lambda tensors, about: tensors.update(extra=np.ones(1)), "unknown tensor extra"),
        (lambda tensors, about: tensors["layers.0.threshold"].fill(-1), "must be 0 or more"),
    ],
)
def test_a_damaged_cast_file_is_refused(folder, tmp_path, damage, message):
    path = castref.convert(folder, tmp_path / "model.safetensors")["out"]
    with safe_open(path, "np") as file:
        tensors, about = load_file(path), json.loads(file.metadata()["castref"])
    damage(tensors, about)
    save_file(tensors, tmp_path / "damaged.safetensors", {"castref": json.dumps(about)})
    with pytest.raises(CastrefError, match=message):
        castref.load(tmp_path / "damaged.safetensors", "cpu")


def test_shards_and_a_config_saved_on_windows(folder, tmp_path):
    path, tensors = tiny.write_model_folder(tmp_path / "my modèle"), tiny.hf_tensors()
    (path / "model.safetensors").rename(path / "stray.safetensors")
    tensors["lm_head.weight"] = tensors["model.embed_tokens.weight"]
    shard_of = {name: f"model-{index % 2}.safetensors" for index, name in enumerate(tensors)}
    for shard in set(shard_of.values()):
        save_file({name: tensors[name] for name in tensors if shard_of[name] == shard}, path / shard)
    (path / "model.safetensors.index.json").write_text(json.dumps({"weight_map": shard_of}))
    (path / "config.json").write_text(json.dumps(tiny.HF_CONFIG, indent=1), "utf-8-sig", newline="\r\n")
    assert_same(open_checkpoint(path), open_checkpoint(folder))
    (path / "model-1.safetensors").unlink()
    with pytest.raises(CastrefError, match=r"model-1\.safetensors is missing"):
        open_checkpoint(path)


@pytest.mark.parametrize(("stored", "dtype"), [(np.float16, "f32"), (bfloat16, "bf16")])
def test_no_value_of_a_16_bit_source_is_changed(tmp_path, stored, dtype):
    tensors = {name: values.astype(stored) for name, values in tiny.hf_tensors().items()}
    checkpoint = open_checkpoint(tiny.write_model_folder(tmp_path, tensors))
    assert checkpoint.format.name == dtype
    assert np.array_equal(checkpoint.read_float("layers.1.up"), tensors[UP].astype(np.float32))


@pytest.mark.parametrize(
    ("tensors", "changes", "message"),
    [
        ({}, {"model_type": "gpt2"}, "model_type 'gpt2'"),
        ({}, {"hidden_act": "mish"}, "hidden_act 'mish'"),
        ({}, {"rope_scaling": {"type": "dynamic", "factor": 2}}, "RoPE type 'dynamic'"),
        ({}, {"quantization_config": {"quant_method": "gptq"}}, "gptq"),
        ({}, {"tie_word_embeddings": False}, "lacks the tensor lm_head"),
        ({UP: np.ones((3, 3), np.float32)}, {}, r"up_proj.weight is float32 \(3, 3\)"),
        ({"model.layers.0.mlp.up_proj.bias": np.ones(50, np.float32)}, {}, "up_proj.bias"),
    ],
)
def test_a_model_is_never_run_as_something_else(tmp_path, tensors, changes, message):
    with pytest.raises(CastrefError, match=message):
        open_checkpoint(tiny.write_model_folder(tmp_path, tiny.hf_tensors() | tensors, **changes))


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda whole: whole[:-9], "cut off"),
        (lambda whole: b"version https://git-lfs.github.com/spec/v1", "git lfs pull"),
    ],
)
def test_an_unfinished_download_is_named(tmp_path, damage, message):
    path = tiny.write_model_folder(tmp_path) / "model.safetensors"
    path.write_bytes(damage(path.read_bytes()))
    with pytest.raises(CastrefError, match=message):
        open_checkpoint(tmp_path)


def test_a_failed_write_leaves_the_earlier_file_and_nothing_else(tmp_path, monkeypatch):
    def disk_full(descriptor):
        raise OSError(28, "No space left on device")

    path = tmp_path / "model.safetensors"
    write_cast_file(path, tiny.checkpoint(tiny.config()))
    before = path.read_bytes()
    with pytest.raises(CastrefError, match="would replace the model being read"):
        castref.convert(path, path, "int8")
    monkeypatch.setattr(os, "fsync", disk_full)
    with pytest.raises(CastrefError, match="No space left"):
        write_cast_file(path, tiny.checkpoint(tiny.config(), seed=1))
    assert (list(tmp_path.iterdir()), path.read_bytes()) == ([path], before)
