"""Adapters as files. tests/peers/test_peft.py has their logits."""

import json
import shutil
from dataclasses import replace

import numpy as np
import pytest
from safetensors.numpy import save_file
from tokenizers import Tokenizer

import castref
import tiny
from castref_engine.checkpoint.sources import open_checkpoint
from castref_engine.checkpoint.textassets import read_text_assets
from castref_engine.errors import CastrefError

UP = "model.layers.1.mlp.up_proj"


def write_adapter(path, base, module=UP, **changes):
    path.mkdir(exist_ok=True)
    about = {"peft_type": "LORA", "r": 2, "lora_alpha": 3, "target_modules": ["up_proj"], "a_later_option": None}
    (path / "adapter_config.json").write_text(json.dumps(about | {"base_model_name_or_path": str(base)} | changes))
    shapes = {"A": (2, 24), "B": (50, 2)}
    matrices = {f"base_model.model.{module}.lora_{key}.weight": np.ones(shapes[key], np.float16) for key in shapes}
    save_file(matrices, path / "adapter_model.safetensors")
    return path


def test_the_tokenizer_is_the_adapter_s_own_or_else_its_base_s(folder, tmp_path):
    assert open_checkpoint(write_adapter(tmp_path, folder)).text == open_checkpoint(folder).text
    (tmp_path / "chat_template.jinja").write_text("tuned")
    assert open_checkpoint(tmp_path).text == replace(open_checkpoint(folder).text, chat_template="tuned")
    shutil.copy(folder / "tokenizer.json", tmp_path)
    text = open_checkpoint(tmp_path).text
    assert (text.chat_template, text.end_ids) == ("tuned", (257,))


def test_an_adapter_with_no_vocabulary_keeps_its_own_template_and_tokens(folder, tmp_path):
    base = open_checkpoint(folder).text
    assert read_text_assets(folder, tiny.HF_CONFIG, tmp_path) == base
    (tmp_path / "chat_template.jinja").write_text("tuned")
    assert read_text_assets(folder, tiny.HF_CONFIG, tmp_path) == replace(base, chat_template="tuned")
    (tmp_path / "tokenizer_config.json").write_text(json.dumps({"eos_token": "<end>"}))
    text = read_text_assets(folder, tiny.HF_CONFIG, tmp_path)
    assert (text.special_tokens, Tokenizer.from_str(text.tokenizer).token_to_id("<end>")) == (
        {"eos_token": "<end>"},
        258,
    )


@pytest.mark.parametrize("base", ["~nobody-at-all/base", "x" * 5000], ids=["unknown user", "too long"])
def test_a_base_that_cannot_be_a_path_is_refused(tmp_path, base):
    with pytest.raises(CastrefError, match="no model at"):
        open_checkpoint(write_adapter(tmp_path, base))


def test_an_adapter_beside_a_model_changes_that_model(tmp_path):
    with pytest.warns(castref.CastrefWarning, match="if it is merged, remove"):
        found = open_checkpoint(write_adapter(tiny.write_model_folder(tmp_path), "/gone")).read_float("layers.1.up")
    assert np.array_equal(found, tiny.hf_tensors()[f"{UP}.weight"] + 3)


def test_an_adapter_that_was_saved_empty_is_not_taken_for_its_base(folder, tmp_path):
    save_file({}, write_adapter(tmp_path, folder) / "adapter_model.safetensors")
    with pytest.raises(CastrefError, match="holds no tensors"):
        open_checkpoint(tmp_path)


def test_lora_on_what_is_no_matrix_is_refused(folder, tmp_path):
    with pytest.raises(CastrefError, match="which is no linear layer, is not supported; merge"):
        open_checkpoint(write_adapter(tmp_path, folder, "model.norm", target_modules=["norm"]))


def test_neither_the_adapter_nor_its_base_is_written_over(folder, tmp_path):
    for out in (write_adapter(tmp_path, folder) / "adapter_model.safetensors", folder / "model.safetensors"):
        with pytest.raises(CastrefError, match="would replace the model"):
            castref.convert(tmp_path, out)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"peft_type": "IA3"}, "peft_type 'IA3' is not supported; merge"),
        ({"task_type": "SEQ_CLS"}, "task_type 'SEQ_CLS'"),
        ({"a_later_option": True}, "a_later_option is not supported"),
        ({"base_model_name_or_path": "/gone"}, "no model at /gone.*set base_model_name_or_path"),
        ({"base_model_name_or_path": None}, "names no base model"),
        ({"r": 4}, r"lora_A.weight is float16 \(2, 24\), not floats \(4, 24\)"),
        ({"r": "2"}, "must be a whole number"),
        ({"alpha_pattern": {"(": 2}}, "is damaged"),
        ({"rank_pattern": [2]}, "is damaged"),
        ({"use_dora": True}, "its config needs .*lora_magnitude_vector"),
        ({"layers_to_transform": 0}, f"does not target {UP}"),
        ({"exclude_modules": ".*up_proj"}, f"does not target {UP}"),
        ({"module": "model.layers.2.mlp.up_proj"}, "which its base lacks"),
    ],
)
def test_an_adapter_is_never_run_as_something_else(folder, tmp_path, changes, message):
    with pytest.raises(CastrefError, match=f"adapter_(config.json|model.safetensors).*{message}"):
        open_checkpoint(write_adapter(tmp_path, folder, **changes))
