"""Finds the tensors of a Hugging Face folder, and gives them one set of names whichever layout they were saved in."""

import re
import warnings
from collections.abc import Callable, Collection, Mapping
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from castref_engine.checkpoint.tensorfile import Layout, TensorFile
from castref_engine.checkpoint.tensornames import TensorNames
from castref_engine.checkpoint.textfile import read_json
from castref_engine.errors import CastrefError, CastrefWarning
from castref_engine.features import MAX_EXPERTS
from castref_engine.tensors import transpose_runs

_SINGLE_FILE, _INDEX = "model.safetensors", "model.safetensors.index.json"
_FUSED = re.compile(r"(model\.layers\.\d+\.)(?:\w+\.)?experts\.(gate_up|down)_proj")


class Stored(NamedTuple):
    """A tensor that has not been read yet."""

    path: Path
    layout: Layout
    read: Callable[[], np.ndarray]
    read_rows: Callable[[np.ndarray], np.ndarray] | None = None  # if it lies in a file as it is

    @classmethod
    def of(cls, file: TensorFile, name: str) -> "Stored":
        return cls(file.path, file.layout(name), partial(file.read, name), partial(file.read_rows, name))

    def by_output(self, name: str, names: TensorNames) -> "Stored":
        """The matrix as (outputs, inputs), however the family stores the tensor of that name."""
        if not (names.by_input and re.search(names.by_input, name)) or len(self.layout.shape) != 2:
            return self
        layout = self.layout._replace(shape=self.layout.shape[::-1])
        return Stored(self.path, layout, lambda: transpose_runs(self.read()))


def entry_files(stated: Mapping[str, Any]) -> tuple[str, ...]:
    """The names that a config.json's weights, or the index of their shards, may have."""
    name = stated.get("transformers_weights")
    return (_SINGLE_FILE, _INDEX) if name is None else (str(name),)


def weight_files(folder: Path, present: Collection[str] | None = None) -> list[str]:
    """The files that hold a folder's weights, if it has those ``present``; by default those that are in it now."""
    return _place_of_weights(folder, present)[0]


def _place_of_weights(folder: Path, present: Collection[str] | None) -> tuple[list[str], dict[str, str] | None]:
    """The files, and the index's map from tensors to them. An index decides, unless its shards are all gone."""
    present = {file.name for file in folder.iterdir() if file.is_file()} if present is None else present
    names = [name for name in entry_files(read_json(folder / "config.json")) if name in present]
    single = [name for name in names if not name.endswith(".json")]
    if names == single:
        return single, None
    index = folder / names[-1]
    if not isinstance(shard_of := read_json(index).get("weight_map"), dict):
        raise CastrefError(f"{index} has no weight_map; download the model again")
    for shard in shard_of.values():
        if not isinstance(shard, str) or Path(shard).name != shard:
            raise CastrefError(f"{index} names {shard!r:.80}, which is not a file of its own folder")
    if single and not any(shard in present for shard in shard_of.values()):
        return single, None
    return sorted(set(shard_of.values())), shard_of


def open_weights(folder: Path, theirs: TensorNames) -> dict[str, Stored]:
    """Every tensor of the folder that text needs, by the names that `TensorNames.of` gives."""
    names, shard_of = _place_of_weights(folder, None)
    if not names:
        raise CastrefError(no_weights(str(folder), [file.name for file in folder.iterdir()]))
    if shard_of and _SINGLE_FILE not in names and (folder / _SINGLE_FILE).is_file():
        message = f"{folder / _SINGLE_FILE} is not read, because the index names other files"
        warnings.warn(message, CastrefWarning, stacklevel=2)
    for name in names:
        if not (folder / name).is_file():
            raise CastrefError(f"the shard {folder / name} is missing; download the model again")
    files = {name: TensorFile(folder / name) for name in names}
    weights: dict[str, Stored] = {}
    for name, shard in (shard_of or dict.fromkeys(files[names[0]].names, names[0])).items():
        if theirs.is_unused(name):
            continue
        for usual, stored in unfused(files[shard], name, theirs.usual_name(name), theirs).items():
            if usual in weights:
                raise CastrefError(f"{stored.path} holds {usual} under two names; save the model again")
            weights[usual] = stored
    return weights


def unfused(file: TensorFile, name: str, usual: str, theirs: TensorNames) -> dict[str, Stored]:
    """A tensor under its usual name, or the matrices of transformers 5's one tensor for all of a layer's experts."""
    stored = Stored.of(file, name).by_output(usual, theirs)
    fused, (dtype, shape) = _FUSED.fullmatch(usual), stored.layout  # (experts, outputs, inputs)
    if not fused or not theirs.in_mixtures:
        return {usual: stored}
    parts = fused[2].split("_")
    if len(shape) != 3 or shape[0] > MAX_EXPERTS or shape[1] % len(parts):
        raise CastrefError(f"{file.path}: {name} is {shape}, not (experts, outputs, inputs); save the model again")
    layout = Layout(dtype, (shape[1] // len(parts), shape[2]))
    size = layout.shape[0] * layout.shape[1]

    def read(index: int) -> np.ndarray:
        return file.read_span(name, slice(index * size, (index + 1) * size)).reshape(layout.shape)

    names = [fused[1] + theirs.in_mixtures[part][0].format(expert) for expert in range(shape[0]) for part in parts]
    return {each: Stored(file.path, layout, partial(read, index)) for index, each in enumerate(names)}


def no_weights(place: str, present: Collection[str]) -> str:
    """What to say of a folder or a repository that has these files, and no weights that castref reads."""
    for name in sorted(present):
        if name.endswith(".gguf"):
            return f"{place}/{name} is a GGUF file; give the model's safetensors folder or hub id instead"
        if name.endswith((".bin", ".pt", ".pth")) and name != "training_args.bin":
            return f"{place}/{name} is a pickle, which could run code; save the weights as safetensors"
    return f"{place} has no safetensors weights under the expected name; download the model again"
