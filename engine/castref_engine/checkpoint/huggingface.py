"""Reads a Hugging Face folder of safetensors weights. Nothing in the folder is ever run."""

import warnings
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

import numpy as np

from castref_engine.checkpoint.adapterconfig import AdapterConfig
from castref_engine.checkpoint.adapters import with_adapter
from castref_engine.checkpoint.base import Checkpoint, TableSource, Tensor
from castref_engine.checkpoint.families import FAMILIES
from castref_engine.checkpoint.families.common import Family
from castref_engine.checkpoint.formats import BF16, F32, GRADED, Matrix, as_float32
from castref_engine.checkpoint.hfconfig import read_config
from castref_engine.checkpoint.hfweights import Stored, open_weights
from castref_engine.checkpoint.tensorfile import Layout
from castref_engine.checkpoint.tensornames import EMBEDDING, HEAD, LAYER_EMBEDDING, graded_names
from castref_engine.checkpoint.textassets import read_text_assets
from castref_engine.checkpoint.textfile import read_json
from castref_engine.config import ModelConfig
from castref_engine.errors import CastrefError, CastrefWarning
from castref_engine.tensors import transpose_runs

_MISMATCH = "check that config.json and the weights belong to the same causal language model"


def open_folder(folder: Path, adapter: AdapterConfig | None = None) -> Checkpoint:
    """The folder's model, with the adapter merged into it if there is one."""
    if not (folder / "config.json").is_file():
        raise CastrefError(f"{folder} has no config.json, so it is not a Hugging Face model folder")
    stated = read_json(folder / "config.json")
    try:
        family, config, threshold, stated = read_config(stated)
    except CastrefError as error:
        raise CastrefError(f"{folder / 'config.json'}: {error}") from None
    files = open_weights(folder, family.names)
    if config.tied_embeddings and HEAD in files:
        config = _settle_tie(files, config)
    if adapter:
        files, config = _adapted(files, config, adapter, family)
    files = _needed(files, config, family)
    if sum(layer.n_experts for layer in config.layers) > 1024 + len(files):  # before they are all listed
        raise CastrefError(f"{folder} has {len(files)} tensors, far too few for its config.json")

    def source(name: str) -> Tensor:
        spec = config.tensors[name]
        if name in graded:
            return graded[name].as_ours(lambda part: files[part].read())
        parts = [files[part].read() for part in theirs[name]]
        if not parts:
            return np.full(spec.shape, threshold, np.float32)
        if not spec.is_matrix:
            return family.names.as_ours(config, spec, np.concatenate([as_float32(part) for part in parts]))
        parts = [part if part.dtype == format.dtype else as_float32(part) for part in parts]
        parts = [transpose_runs(part) if spec.kind.by_input else part for part in parts]
        values = family.names.as_ours(config, spec, parts[0] if len(parts) == 1 else np.concatenate(parts))
        return Matrix(format, spec.orientation.to_stored(values), spec.stored_shape[1], None, spec.orientation)

    graded = graded_names(Checkpoint(config, GRADED, source)) if config.graded else {}
    shared_units = family.values(stated).get("shared_expert_intermediate_size", 0) if config.experts else 0
    specs = [spec for name, spec in config.tensors.items() if name not in graded]
    theirs = {spec.name: family.names.of(config, spec, shared_units) for spec in specs}
    floats = {name: Layout(F32.dtype, shape) for parts in theirs.values() for name, shape in parts.items()}
    _check_tensors(folder, files, floats | dict(item for each in graded.values() for item in each.layouts().items()))
    # f16 has values that bf16 lacks, so it widens to f32.
    types = {files[name].layout.dtype for name, layout in floats.items() if len(layout.shape) == 2}
    format = BF16 if types == {BF16.dtype} else F32
    casting = stated.get("casting") if stated["model_type"] == "castref" else None
    text = read_text_assets(folder, stated, adapter.path.parent if adapter else folder)
    tensors: Callable[[str], Tensor] = source
    if LAYER_EMBEDDING in files and (read_rows := files[LAYER_EMBEDDING].read_rows):
        tensors = TableSource(source, lambda ids: Matrix.encode(as_float32(read_rows(ids)), F32))
    if not graded:
        return Checkpoint(config, format, tensors, text, casting)
    formats = {name: format for name in theirs if config.tensors[name].quantised}
    return Checkpoint(config, GRADED, tensors, text, casting, formats)


def _needed(files: dict[str, Stored], config: ModelConfig, family: Family) -> dict[str, Stored]:
    """Gemma 4 may store keys and values for layers that share a cache, and embeddings beyond its vocabulary."""
    sharing = [
        family.names.prefix(config, index) for index, own in enumerate(config.layers) if own.mixer == "shared_kv"
    ]
    unused = tuple(f"{prefix}self_attn.{kind}_" for prefix in sharing for kind in "kv")
    files = {name: stored for name, stored in files.items() if not name.startswith(unused)}
    if (table := files.get(LAYER_EMBEDDING)) and table.layout.shape[:1] > (config.vocab_size,):
        layout = table.layout._replace(shape=(config.vocab_size, *table.layout.shape[1:]))
        files[LAYER_EMBEDDING] = table._replace(layout=layout, read=lambda: table.read()[: config.vocab_size])
    return files


def _settle_tie(files: dict[str, Stored], config: ModelConfig) -> ModelConfig:
    """A tied model may store its one matrix under either name, or both. Two that differ are not tied."""
    if EMBEDDING not in files:
        files[EMBEDDING] = files[HEAD]
    elif not _same_values(files[HEAD].read(), files[EMBEDDING].read()):
        message = f"{HEAD} differs from the embedding that config.json ties it to; both are used, as transformers does"
        warnings.warn(message, CastrefWarning, stacklevel=2)
        return replace(config, tied_embeddings=False)
    del files[HEAD]
    return config


def _adapted(
    files: dict[str, Stored], config: ModelConfig, adapter: AdapterConfig, family: Family
) -> tuple[dict[str, Stored], ModelConfig]:
    """An adapter may undo a tie, and one that adds tokens holds larger embeddings."""
    if family is FAMILIES["castref"]:
        raise CastrefError(f"{adapter.path} has a cast for its base; cast the adapter of the original model instead")
    if EMBEDDING not in files:
        return files, config  # which is refused for what it lacks
    files = with_adapter(files, adapter, family.names, config.tied_embeddings)
    tied = config.tied_embeddings and (
        files[HEAD] is files[EMBEDDING] or _same_values(files[HEAD].read(), files[EMBEDDING].read())
    )
    if tied:
        del files[HEAD]
    rows = next(iter(files[EMBEDDING].layout.shape), config.vocab_size)
    return files, replace(config, tied_embeddings=tied, vocab_size=rows)


def _same_values(a: np.ndarray, b: np.ndarray) -> bool:
    return np.array_equal(a, b) if a.dtype == b.dtype else np.array_equal(as_float32(a), as_float32(b))


def _check_tensors(folder: Path, files: dict[str, Stored], expected: dict[str, Layout]) -> None:
    """Floats of any width may stand for the float32 that is expected."""
    for name, (dtype, shape) in expected.items():
        if name not in files:
            raise CastrefError(f"{folder} lacks the tensor {name}; {_MISMATCH}")
        found = files[name].layout
        if found.shape != shape or (found.dtype == np.uint8) != (dtype == np.uint8):
            kind = "bytes" if dtype == np.uint8 else "floats"
            wrong = f"{name} is {found.dtype} {found.shape}, but config.json needs {kind} {shape}"
            raise CastrefError(f"{files[name].path}: {wrong}; {_MISMATCH}")
    if unknown := min(files.keys() - expected.keys(), default=None):
        raise CastrefError(f"{files[unknown].path} holds {unknown}, which config.json has no place for; {_MISMATCH}")
