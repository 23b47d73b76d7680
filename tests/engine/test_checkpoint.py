import json
import os
import re
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from ml_dtypes import bfloat16
from safetensors import safe_open
from safetensors.numpy import load_file, save_file

import castref
import tiny
from castref import reference
from castref.quality import without_paths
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
    expected = json.loads((FIXTURES / f"version{version}/chat.json").read_text())
    model = castref.load(FIXTURES / f"version{version}/chat.safetensors", "cpu")
    assert model.tokenizer.encode_chat(expected["messages"]) == expected["tokens"]
    assert model.logits(expected["tokens"])[-1] == pytest.approx(expected["logits"], abs=0.1)
    assert reference.logits(model.checkpoint, expected["tokens"])[-1] == pytest.approx(expected["logits"], abs=2e-3)
    assert (model.casting, model.tokenizer.end_ids) == (expected["casting"], {257})


@pytest.mark.parametrize("version", range(1, FORMAT_VERSION + 1))
def test_exports_of_every_version_give_their_logits(version):
    folder = FIXTURES / f"version{version}/export"
    with np.load(folder.with_suffix(".npz")) as kept:
        assert castref.load(folder, "cpu").logits(kept["tokens"]) == pytest.approx(kept["logits"], abs=1e-4)


def test_each_matrix_keeps_its_format_even_a_head_that_has_the_file_s(tmp_path):
    formats = {"embedding": FORMATS["int5"], "rough_head": FORMATS["int5"], "layers.1.up": FORMATS["bf16"]}
    source = replace(tiny.checkpoint(tiny.config(exact_rows=3), "int5"), formats=formats)
    write_cast_file(tmp_path / "cast", source)
    assert_same(back := open_checkpoint(tmp_path / "cast"), source)
    assert back.formats == formats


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
        (lambda tensors, about: about.pop("formats"), "formats must be a JSON object"),
        (lambda tensors, about: about.update(formats=["int4"]), "formats must be a JSON object"),
        (lambda tensors, about: about.update(formats={"layers.0.up": "int3"}), "format for layers.0.up: 'int3'"),
        (lambda tensors, about: about.update(formats={"layers.0.up": [4]}), r"format for layers.0.up: \[4\]"),
        (lambda tensors, about: about.update(formats={"layers.9.up": "int4"}), "'layers.9.up', which is no matrix"),
        (lambda tensors, about: about.update(formats={"final_norm": "int4"}), "'final_norm', which is no matrix"),
        (lambda tensors, about: about.update(formats={"layers.0.up": "int4"}), "layers.0.up is float32 .* needs uint8"),
        (lambda tensors, about: about["config"].update(thinned="yes"), "unsupported thinned 'yes'"),
        (lambda tensors, about: about["config"].update(first_unthinned=None), "unsupported first_unthinned"),
        (lambda tensors, about: about["config"].update(ffn_bias=True), "lacks the tensor layers.0.gate_bias"),
        (lambda tensors, about: about["config"].update(exact_rows=265), "exact_rows must be .* from 1 to 264"),
        (lambda tensors, about: about["config"].update(exact_rows=5), "lacks the tensor rough_head"),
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
        ({}, {"model_type": "opt"}, "model_type 'opt'"),
        ({}, {"hidden_act": "mish"}, "hidden_act 'mish'"),
        ({}, {"rope_scaling": {"type": "dynamic", "factor": 2}}, "RoPE type 'dynamic'"),
        ({}, {"quantization_config": {"quant_method": "gptq"}}, "gptq"),
        ({}, {"quantization_config": {"quant_method": "awq"}}, "awq"),
        ({}, {"rope_scaling": {"type": "linear", "factor": 2}, "rope_parameters": {"rope_theta": 5}}, "hides"),
        ({}, {"quantization_config": {"bits": 8}}, r"weights quantised \(quantization_config\)"),
        ({}, {"is_causal": False}, "is_causal is off"),
        ({}, {"is_causal": None}, "is_causal is off"),
        ({}, {"per_layer_config": {"1": {"rms_norm_eps": 1}}}, "per_layer_config asks for"),
        ({}, {"attention_chunk_size": 8}, "attention_chunk_size asks for"),
        ({}, {"sliding_window": 8}, "a llama has no sliding_window"),
        ({}, {"transformers_weights": "other.safetensors"}, "has no safetensors weights"),
        ({"norm.weight": np.ones(24, np.float32)}, {}, "model.norm.weight under two names"),
        ({}, {"model_type": "qwen2"}, "lacks the tensor .*q_proj.bias"),
        ({}, {"model_type": "mistral", "sliding_window": 0}, "sliding_window must be"),
        ({}, {"hidden_act": "fatrelu"}, "hidden_act_param"),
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


@pytest.mark.parametrize("names", [["model.embed_tokens.weight", "lm_head.weight"], ["lm_head.weight"]])
def test_a_tied_matrix_is_found_under_either_name(folder, tmp_path, names):
    tensors = tiny.hf_tensors()
    tensors |= dict.fromkeys(names, tensors.pop("model.embed_tokens.weight"))
    assert_same(open_checkpoint(tiny.write_model_folder(tmp_path, tensors)), open_checkpoint(folder))


def test_a_headless_model_in_the_file_that_its_config_names(folder, tmp_path):
    tensors = {name.removeprefix("model."): values.astype(np.float64) for name, values in tiny.hf_tensors().items()}
    path = tiny.write_model_folder(tmp_path, tiny.hf_tensors(1), transformers_weights="own.safetensors")
    save_file(tensors, path / "own.safetensors")
    assert_same(open_checkpoint(path), open_checkpoint(folder))


def test_a_folder_that_holds_one_cast_file_stands_for_it(folder, tmp_path):
    castref.convert(folder, tmp_path / "cast.safetensors")
    assert_same(open_checkpoint(tmp_path), open_checkpoint(folder))


@pytest.mark.parametrize(("original", "context"), [(320, 960), (None, 960), (50, 320)])
def test_yarn_extends_the_context_once(tmp_path, original, context):
    yarn = {"type": "yarn", "factor": 3.0, "original_max_position_embeddings": original}
    castref.export(tiny.write_model_folder(tmp_path / "model", rope_scaling=yarn), tmp_path / "out")
    assert open_checkpoint(tmp_path / "out").config.max_context == context


@pytest.mark.parametrize(
    ("quality", "said"),
    [({"kl": 0.125, "tokens": 5000}, "5,000 tokens .* 0.125"), ({"kl": 2}, "will be poor"), (None, "None is recorded")],
)
def test_an_export_s_card_has_its_quality_and_none_of_its_maker_s_paths(tmp_path, quality, said):
    casting = {"teacher": {"name": "/home/me/model"}, "quality": quality and quality | {"text": "/home/me/text"}}
    write_cast_file(tmp_path / "cast", replace(tiny.checkpoint(tiny.config()), casting=casting))
    castref.export(tmp_path / "cast", tmp_path / "out")
    card = (tmp_path / "out/README.md").read_text()
    assert re.search(said, card, re.DOTALL)
    assert "/home/me" not in card


def test_a_home_folder_and_utf16(folder, tmp_path, monkeypatch):
    path = tiny.write_model_folder(tmp_path / "real")
    for name in ("config.json", "tokenizer.json"):
        (path / name).write_bytes((path / name).read_bytes().decode().encode("utf-16"))
    monkeypatch.setenv("USERPROFILE" if os.name == "nt" else "HOME", str(tmp_path))
    assert_same(open_checkpoint("~/real"), open_checkpoint(folder))
    with pytest.raises(CastrefError, match="would replace the model"):
        castref.convert("~/real", "~/real/model.safetensors")


@pytest.mark.usefixtures("links")
def test_links_to_a_folder_and_to_its_weights(folder, tmp_path):
    path = tiny.write_model_folder(tmp_path / "real")
    (path / "model.safetensors").rename(tmp_path / "blob")
    (path / "model.safetensors").symlink_to(tmp_path / "blob")
    (tmp_path / "link").symlink_to(path)
    assert_same(open_checkpoint(tmp_path / "link"), open_checkpoint(folder))
    with pytest.raises(CastrefError, match="would replace the model"):
        castref.convert(tmp_path / "link", tmp_path / "blob")


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("pytorch_model.bin", b"PK\x03\x04", r"pytorch_model\.bin is a pickle"),
        ("tiny.gguf", b"GGUF", r"tiny\.gguf is a GGUF file"),
        ("model.safetensors", b"\xff" * 99, "not a safetensors file"),
        ("model.safetensors.index.json", b'{"weight_map": {"a": "../blob"}}', "not a file of its own folder"),
        ("config.json", b"version https://git-lfs.github.com/spec/v1", r"config\.json is a Git LFS pointer"),
        ("config.json", b'{"model_type": "llama",}', r"config\.json is not valid JSON"),
    ],
)
def test_other_files_in_the_weights_place_are_named(tmp_path, name, content, message):
    path = tiny.write_model_folder(tmp_path / "model")
    (path / "model.safetensors").rename(tmp_path / "blob")
    (path / name).write_bytes(content)
    with pytest.raises(CastrefError, match=message):
        open_checkpoint(path)


@pytest.mark.parametrize("name", ["model.safetensors", "tokenizer.json"])
def test_a_header_or_a_text_past_its_limit_is_not_read(tmp_path, name):
    with (tiny.write_model_folder(tmp_path) / name).open("wb") as file:
        file.write((1 << 29).to_bytes(8, "little"))
        file.truncate(1 << 30)
    with pytest.raises(CastrefError, match="over the limit of"):
        open_checkpoint(tmp_path)


@pytest.mark.parametrize(("activation", "threshold"), [("relu", 0), ("fatrelu", 0.4)])
def test_a_model_that_is_sparse_already_skips_with_no_casting(tmp_path, activation, threshold):
    changes = {"model_type": "sparsellama", "hidden_act": activation, "hidden_act_param": 0.4, "auto_map": {"a": "b.c"}}
    path = tiny.write_model_folder(tmp_path, **changes)
    (path / "b.py").write_text("raise SystemExit('a checkpoint must not run')")
    model = castref.load(path, "cpu")
    assert np.all(model.checkpoint.read("layers.1.threshold") == np.float32(threshold))
    sparse, dense = (model.decoder.new_sequence(dense=flag) for flag in (False, True))
    assert np.array_equal(*(model.decoder.decode([sequence], [5]) for sequence in (sparse, dense)))
    assert sparse.sparsity > 0.3
    assert sparse.varying_bytes == pytest.approx((1 - sparse.sparsity) * dense.varying_bytes)


@pytest.mark.parametrize("version", range(1, FORMAT_VERSION + 1))
def test_an_export_is_read_back_whole_and_replaces_nothing(tmp_path, version):
    path = FIXTURES / f"version{version}/chat.safetensors"
    castref.export(path, tmp_path / "out")
    source = open_checkpoint(path)
    assert_same(back := open_checkpoint(tmp_path / "out"), source.in_format(FORMATS["f32"]))
    source.casting.get("quality", {}).pop("bytes_per_token", None)  # the one metric that floats change
    assert back.casting == without_paths(source.casting)
    with pytest.raises(CastrefError, match="not an empty folder"):
        castref.export(tmp_path / "out", tmp_path / "out")
    assert [path.name for path in tmp_path.iterdir()] == ["out"]


@pytest.mark.parametrize(("formats", "dtype"), [({}, "bf16"), ({"layers.0.qkv": FORMATS["int8"]}, "f32")])
def test_an_export_is_in_bf16_only_if_that_holds_every_weight(tmp_path, formats, dtype):
    source = replace(tiny.checkpoint(tiny.config(thinned=True), "bf16", threshold=0.3), formats=formats)
    write_cast_file(tmp_path / "cast", source)
    assert castref.export(tmp_path / "cast", tmp_path / "out")["dtype"] == dtype
    assert_same(open_checkpoint(tmp_path / "out"), open_checkpoint(tmp_path / "cast").in_format(FORMATS[dtype]))
