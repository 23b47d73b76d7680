"""Reads a Hugging Face folder of safetensors weights. Nothing in the folder is ever run."""

import warnings
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import numpy as np

from castref_engine.checkpoint.base import Checkpoint, Tensor
from castref_engine.checkpoint.formats import BF16, F32, Matrix, as_float32
from castref_engine.checkpoint.hfconfig import read_config
from castref_engine.checkpoint.tensorfile import Layout, TensorFile
from castref_engine.checkpoint.textassets import read_text_assets
from castref_engine.checkpoint.textfile import read_json
from castref_engine.config import ModelConfig
from castref_engine.errors import CastrefError, CastrefWarning
from castref_engine.tensors import transpose_runs

_SINGLE_FILE = "model.safetensors"
_INDEX = "model.safetensors.index.json"
_EMBEDDING, _HEAD = "model.embed_tokens.weight", "lm_head.weight"


class _Stored(NamedTuple):
    file: TensorFile
    name: str

    @property
    def layout(self) -> Layout:
        return self.file.layout(self.name)

    def read(self) -> np.ndarray:
        return self.file.read(self.name)


def open_folder(folder: Path) -> Checkpoint:
    if not (folder / "config.json").is_file():
        raise CastrefError(f"{folder} has no config.json, so it is not a Hugging Face model folder")
    stated = read_json(folder / "config.json")
    try:
        family, config, threshold = read_config(stated)
    except CastrefError as error:
        raise CastrefError(f"{folder / 'config.json'}: {error}") from None
    files = _open_weights(folder)
    if config.tied_embeddings and _HEAD in files:
        config = _settle_tie(files, config)
    if config.n_layers * config.n_experts > 1024 + len(files):  # before they are all listed
        raise CastrefError(f"{folder} has {len(files)} tensors, far too few for its config.json")
    theirs = {name: family.their_tensors(config, spec) for name, spec in config.tensors.items()}
    expected = {name: shape for parts in theirs.values() for name, shape in parts.items()}
    _check_tensors(folder, files, expected)
    # f16 has values that bf16 lacks, so it widens to f32.
    types = {files[name].layout.dtype for name, shape in expected.items() if len(shape) == 2}
    format = BF16 if types == {BF16.dtype} else F32

    def source(name: str) -> Tensor:
        spec = config.tensors[name]
        parts = [files[part].read() for part in theirs[name]]
        if not parts:
            return np.full(spec.shape, threshold, np.float32)
        if not spec.is_matrix:
            return np.concatenate([as_float32(part) for part in parts])
        parts = [part if part.dtype == format.dtype else as_float32(part) for part in parts]
        parts = [transpose_runs(part) if spec.kind.by_input else part for part in parts]
        values = parts[0] if len(parts) == 1 else np.concatenate(parts)
        return Matrix(format, spec.to_stored(values), spec.stored_shape[1])

    casting = stated.get("casting") if stated["model_type"] == "castref" else None
    return Checkpoint(config, format, source, read_text_assets(folder, stated), casting)


def _settle_tie(files: dict[str, _Stored], config: ModelConfig) -> ModelConfig:
    """A tied model may store its one matrix under either name, or both. Two that differ are not tied."""
    if _EMBEDDING not in files:
        files[_EMBEDDING] = files[_HEAD]
    elif not _same_values(files[_HEAD].read(), files[_EMBEDDING].read()):
        message = f"{_HEAD} differs from the embedding that config.json ties it to; both are used, as transformers does"
        warnings.warn(message, CastrefWarning, stacklevel=2)
        return replace(config, tied_embeddings=False)
    del files[_HEAD]
    return config


def _same_values(a: np.ndarray, b: np.ndarray) -> bool:
    return np.array_equal(a, b) if a.dtype == b.dtype else np.array_equal(as_float32(a), as_float32(b))


def weight_files(folder: Path) -> set[Path]:
    """The files in a folder that the model's weights may be read from."""
    shards = read_json(folder / _INDEX).get("weight_map") or {}
    return {folder / str(name) for name in (_SINGLE_FILE, *shards.values())}


def _open_weights(folder: Path) -> dict[str, _Stored]:
    """Where each tensor is. An index decides, unless it is left over from shards that are all gone."""
    single, shard_of = folder / _SINGLE_FILE, read_json(folder / _INDEX).get("weight_map")
    if (folder / _INDEX).is_file() and not isinstance(shard_of, dict):
        raise CastrefError(f"{folder / _INDEX} has no weight_map")
    present = {file.name for file in folder.iterdir()}
    if single.is_file() and not any(shard in present for shard in map(str, (shard_of or {}).values())):
        file = TensorFile(single)
        return {name: _Stored(file, name) for name in file.names}
    if shard_of is None:
        raise CastrefError(_no_weights(folder, present))
    if single.is_file() and _SINGLE_FILE not in shard_of.values():
        warnings.warn(f"{single} is not read, because {_INDEX} names other files", CastrefWarning, stacklevel=2)
    shards: dict[str, TensorFile] = {}
    for shard in shard_of.values():
        if not isinstance(shard, str) or Path(shard).name != shard:
            raise CastrefError(f"{folder / _INDEX} names {shard!r}, which is not a file of its own folder")
        if not (folder / shard).is_file():
            raise CastrefError(f"the shard {folder / shard} is missing; download the model again")
        if shard not in shards:
            shards[shard] = TensorFile(folder / shard)
    return {name: _Stored(shards[shard], name) for name, shard in shard_of.items()}


def _no_weights(folder: Path, present: set[str]) -> str:
    for name in sorted(present):
        if name.endswith(".gguf"):
            return f"{folder / name} is a GGUF file; give the model's safetensors folder or hub id instead"
        if name.endswith((".bin", ".pt", ".pth")):
            return f"{folder / name} is a pickle, which could run code; save the model as safetensors with transformers"
    return f"{folder} has no {_SINGLE_FILE} or {_INDEX}; pickle and GGUF weights are not read"


def _check_tensors(folder: Path, files: dict[str, _Stored], expected: dict[str, tuple[int, ...]]) -> None:
    for name, shape in expected.items():
        if name not in files:
            raise CastrefError(f"{folder} lacks the tensor {name}")
        found = files[name].layout
        if found.shape != shape or found.dtype == np.uint8:
            raise CastrefError(
                f"{files[name].file.path}: {name} is {found.dtype} {found.shape}, but config.json needs floats {shape}"
            )
    for name in sorted(files.keys() - expected.keys()):
        if not name.endswith("rotary_emb.inv_freq"):  # older exports store it; it follows from the config
            raise CastrefError(f"{files[name].file.path} holds {name}, which this model's config has no place for")
