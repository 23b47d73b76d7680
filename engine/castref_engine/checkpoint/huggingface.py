"""Reads a Hugging Face folder of safetensors weights. Nothing in the folder is ever run."""

import json
from pathlib import Path
from typing import Any

import numpy as np

from castref_engine.checkpoint.base import Checkpoint, Tensor, TextAssets
from castref_engine.checkpoint.formats import BF16, F32, Matrix, as_float32
from castref_engine.checkpoint.hfconfig import read_config
from castref_engine.checkpoint.tensorfile import TensorFile
from castref_engine.config import ModelConfig
from castref_engine.errors import CastrefError

_SINGLE_FILE = "model.safetensors"
_INDEX = "model.safetensors.index.json"


def open_folder(folder: Path) -> Checkpoint:
    if not (folder / "config.json").is_file():
        raise CastrefError(f"{folder} has no config.json, so it is not a Hugging Face model folder")
    stated = _read_json(folder / "config.json")
    try:
        family, config, threshold = read_config(stated)
    except CastrefError as error:
        raise CastrefError(f"{folder / 'config.json'}: {error}") from None
    files = _open_weights(folder)
    shapes = config.tensor_shapes()
    expected = {
        theirs: shape
        for name in shapes
        for theirs, shape in zip(family.their_names(name), their_shapes(config, name, shapes[name]), strict=False)
    }
    _check_tensors(folder, files, expected)
    # f16 has values that bf16 lacks, so it widens to f32.
    types = {files[name].layout(name).dtype for name, shape in expected.items() if len(shape) == 2}
    format = BF16 if types == {BF16.dtype} else F32

    def source(name: str) -> Tensor:
        parts = [files[theirs].read(theirs) for theirs in family.their_names(name)]
        if not parts:
            return np.full(shapes[name], threshold, np.float32)
        if len(shapes[name]) == 1:
            return np.concatenate([as_float32(part) for part in parts])
        parts = [part if part.dtype == format.dtype else as_float32(part) for part in parts]
        values = parts[0] if len(parts) == 1 else np.concatenate(parts)
        return Matrix(format, np.ascontiguousarray(values.T if name.endswith(".down") else values), shapes[name][1])

    return Checkpoint(config, format, source, _read_text_assets(folder, stated))


def their_shapes(config: ModelConfig, name: str, shape: tuple[int, ...]) -> list[tuple[int, ...]]:
    if name.endswith((".qkv", ".qkv_bias")):
        return [(rows.stop - rows.start, *shape[1:]) for rows in config.qkv_rows]
    return [shape[::-1] if name.endswith(".down") else shape]


def _open_weights(folder: Path) -> dict[str, TensorFile]:
    """The file that holds each tensor."""
    if (folder / _SINGLE_FILE).is_file():
        file = TensorFile(folder / _SINGLE_FILE)
        return dict.fromkeys(file.names, file)
    if not (folder / _INDEX).is_file():
        raise CastrefError(
            f"{folder} has no {_SINGLE_FILE} or {_INDEX}; "
            f"pickle and GGUF weights are not read, so save the model as safetensors"
        )
    shard_of = _read_json(folder / _INDEX).get("weight_map")
    if not isinstance(shard_of, dict):
        raise CastrefError(f"{folder / _INDEX} has no weight_map")
    shards: dict[str, TensorFile] = {}
    for shard in shard_of.values():
        if not isinstance(shard, str) or Path(shard).name != shard:
            raise CastrefError(f"{folder / _INDEX} names {shard!r}, which is not a file of its own folder")
        if not (folder / shard).is_file():
            raise CastrefError(f"the shard {folder / shard} is missing; download the model again")
        if shard not in shards:
            shards[shard] = TensorFile(folder / shard)
    return {name: shards[shard] for name, shard in shard_of.items()}


def _check_tensors(folder: Path, files: dict[str, TensorFile], expected: dict[str, tuple[int, ...]]) -> None:
    for name, shape in expected.items():
        if name not in files:
            raise CastrefError(f"{folder} lacks the tensor {name}")
        found = files[name].layout(name)
        if found.shape != shape or found.dtype == np.uint8:
            raise CastrefError(
                f"{files[name].path}: {name} is {found.dtype} {found.shape}, but config.json needs floats {shape}"
            )
    for name in sorted(files.keys() - expected.keys()):
        if name.endswith("rotary_emb.inv_freq"):  # older exports store it; it follows from the config
            continue
        if name != "lm_head.weight":
            raise CastrefError(f"{files[name].path} holds {name}, which castref's model has no place for")
        embedding = "model.embed_tokens.weight"
        if not np.array_equal(files[name].read(name), files[embedding].read(embedding)):
            raise CastrefError(
                f"{files[name].path}: {name} differs from the embedding that config.json ties it to; "
                f"set tie_word_embeddings to false to use it"
            )


def _read_text_assets(folder: Path, stated: dict[str, Any]) -> TextAssets:
    generation = _read_json(folder / "generation_config.json")
    settings = _read_json(folder / "special_tokens_map.json") | _read_json(folder / "tokenizer_config.json")
    template = _read_text(folder / "chat_template.jinja") or settings.get("chat_template")
    if isinstance(template, list):
        named = {entry.get("name"): entry.get("template") for entry in template if isinstance(entry, dict)}
        template = named.get("default")
    special_tokens = {}
    for name in ("bos_token", "eos_token", "unk_token", "pad_token"):
        token = settings.get(name)
        token = token.get("content") if isinstance(token, dict) else token
        if isinstance(token, str):
            special_tokens[name] = token
    end_ids: list[Any] = []
    for ids in (stated.get("eos_token_id"), generation.get("eos_token_id")):
        end_ids += [token for token in (ids if isinstance(ids, list) else [ids]) if token not in (None, *end_ids)]
    return TextAssets(
        tokenizer=_read_text(folder / "tokenizer.json"),
        chat_template=template,
        special_tokens=special_tokens,
        bos_id=stated.get("bos_token_id", generation.get("bos_token_id")),
        end_ids=tuple(end_ids),
    )


def _read_text(path: Path) -> str | None:
    try:
        return path.read_text("utf-8-sig") if path.is_file() else None
    except UnicodeDecodeError:
        raise CastrefError(f"{path} is not UTF-8 text") from None


def _read_json(path: Path) -> dict[str, Any]:
    """The file's JSON object, or an empty one if there is no such file."""
    try:
        values = json.loads(path.read_bytes()) if path.is_file() else {}
    except (ValueError, RecursionError) as error:
        raise CastrefError(f"{path} is not valid JSON ({error})") from None
    if not isinstance(values, dict):
        raise CastrefError(f"{path} must hold a JSON object")
    return values
