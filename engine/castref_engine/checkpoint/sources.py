"""Finds the model that a user names, and checks where they want a model written."""

import json
import os
import shutil
import tempfile
import warnings
from pathlib import Path

from castref_engine.checkpoint.adapterconfig import ADAPTER_CONFIG, AdapterConfig
from castref_engine.checkpoint.adapters import ADAPTER_WEIGHTS
from castref_engine.checkpoint.base import Checkpoint
from castref_engine.checkpoint.castfile import is_cast_file, open_cast_file
from castref_engine.checkpoint.hfweights import weight_files
from castref_engine.checkpoint.hub import HUB_ID, cached_copy, download
from castref_engine.checkpoint.huggingface import open_folder
from castref_engine.checkpoint.tensorfile import MAX_HEADER_BYTES
from castref_engine.errors import CastrefError, CastrefWarning

Source = str | os.PathLike[str]

_NAME_THE_BASE = "set base_model_name_or_path to the base model's folder or hub id"
# A cast file never takes the name of another model format, and takes that of a document only by force.
_MODEL_SUFFIXES = (".bin", ".ckpt", ".ggml", ".gguf", ".h5", ".npy", ".npz", ".onnx", ".pkl", ".pt", ".pth", ".tflite")
_DOCUMENT_SUFFIXES = (".csv", ".gz", ".json", ".jsonl", ".md", ".parquet", ".pdf", ".png", ".py", ".txt", ".zip")


def open_checkpoint(source: Source) -> Checkpoint:
    """Open a cast file, a Hugging Face folder of a model or a LoRA adapter, or a hub id."""
    path = locate(source)
    if not path.is_dir():
        return open_cast_file(path)
    if not (path / ADAPTER_CONFIG).is_file():
        return open_folder(path)
    adapter = AdapterConfig(path)
    if (base := _base_of(adapter)) == path:
        message = f"{path} holds a model and an adapter, which is added to it; if it is merged, remove {ADAPTER_CONFIG}"
        warnings.warn(message, CastrefWarning, stacklevel=2)
    return open_folder(base, adapter)


def locate(source: Source) -> Path:
    """The file or folder that holds the model. A hub id, ``owner/name[@revision][:file]``, is downloaded first."""
    if name := hub_id(source):
        return download(name)
    if not (path := _existing(source)) or not (path.is_file() or path.is_dir()):
        raise CastrefError(
            f"no model at {source!s:.300}; give a cast file, a Hugging Face folder or a hub id (owner/name)"
        )
    if path.is_dir() and not any((path / name).exists() for name in ("config.json", ADAPTER_CONFIG)):
        files = list(path.glob("*.safetensors"))  # a clone of a repository that shares a cast
        return files[0] if len(files) == 1 and is_cast_file(files[0]) else path
    return path


def _existing(source: Source) -> Path | None:
    """pathlib would raise for an unknown ``~user``, and for a name that is too long."""
    path = os.path.expanduser(source)  # noqa: PTH111
    return Path(path) if os.path.exists(path) else None  # noqa: PTH110


def hub_id(source: Source) -> str | None:
    """The source, with any revision and file, if `locate` takes it from the hub. None for a local path."""
    if not isinstance(source, str) or not (named := HUB_ID.fullmatch(source)):
        return None
    is_local = named["repo"].endswith((".safetensors", ".gguf")) or _existing(source)
    return None if is_local else source


def cached_model(name: str) -> Path | None:
    """The model of a hub id, if it is whole in the hub client's cache, with any adapter's base. It uses no network."""
    path = cached_copy(name)
    if path and (path / ADAPTER_CONFIG).is_file():
        try:
            base = _base_named_by(AdapterConfig(path))
        except CastrefError:
            return None
        return path if (cached_copy(base) if hub_id(base) else _existing(base)) else None
    return path


def _base_named_by(adapter: AdapterConfig) -> str:
    name, revision = adapter.values.get("base_model_name_or_path"), adapter.values.get("revision")
    if not name or not isinstance(name, str):
        raise CastrefError(f"{adapter.path} names no base model; {_NAME_THE_BASE}")
    return f"{name}@{revision}" if revision and hub_id(name) else name


def _base_of(adapter: AdapterConfig) -> Path:
    """The folder of an adapter's base model: its own if that holds a model too, and otherwise the one it names."""
    folder = adapter.path.parent
    if (folder / "config.json").is_file() and weight_files(folder):
        return folder
    name = _base_named_by(adapter)
    try:
        base = locate(name)
    except CastrefError as error:
        raise CastrefError(f"{adapter.path}: {error}; or {_NAME_THE_BASE}") from None
    if not (base / "config.json").is_file() or (base / ADAPTER_CONFIG).is_file():
        raise CastrefError(f"{adapter.path} names {name}, which is not a plain Hugging Face model; {_NAME_THE_BASE}")
    return base


def output_path(out: Source, model: Path | None, size: int, force: bool = False) -> Path:
    """Check, before any work is done, that a cast file of ``size`` bytes can be written there with nothing lost.

    It may replace another cast file or an empty one. With ``force`` it may replace any file but those of ``model``.
    """
    path = writable_path(out, size, model)
    suffix = path.suffix.lower()
    if suffix not in _MODEL_SUFFIXES and not force and path.exists() and not _is_replaceable(path):
        raise CastrefError(f"{path} exists, and castref did not write it; give another name, or --force to replace it")
    if suffix in _MODEL_SUFFIXES or (suffix in _DOCUMENT_SUFFIXES and not force):
        raise CastrefError(f"{path} would be a safetensors file, not {suffix}; give a name that ends in .safetensors")
    return path


def writable_path(out: Source, size: int, model: Path | None = None) -> Path:
    """Check that a file of ``size`` bytes can be written there, and would not replace one of ``model``'s."""
    path = Path(out).expanduser()
    if path.is_symlink() and not path.exists():
        raise CastrefError(f"{path} is a broken link; give another file name to write")
    if path.exists() and not path.is_file():
        raise CastrefError(f"{path} is not a regular file; give a file name to write")
    if model and path.exists() and any(file.exists() and path.samefile(file) for file in _files_of(model)):
        raise CastrefError(f"writing {path} would replace the model being read; give another name")
    try:
        tempfile.TemporaryFile(dir=path.parent).close()
    except OSError as error:
        raise CastrefError(f"cannot write in {path.parent}: {error.strerror}") from None
    if size > (free := shutil.disk_usage(path.parent).free):
        raise CastrefError(f"{path} needs {size / 1e9:.2f} GB, but its disk has {free / 1e9:.2f} GB free")
    return path


def _is_replaceable(path: Path) -> bool:
    """Whether the file is empty or has a cast file's header. `is_cast_file` would refuse one that is cut off."""
    try:
        with path.open("rb") as file:
            if not (start := file.read(8)):
                return True
            length = int.from_bytes(start, "little")
            return length <= MAX_HEADER_BYTES and "castref" in json.loads(file.read(length))["__metadata__"]
    except (OSError, ValueError, LookupError, TypeError, RecursionError):
        return False


def _files_of(model: Path) -> list[Path]:
    """The files that the model is read from. A cast file that lies in its folder is not one of them."""
    if not model.is_dir():
        return [model]
    files = [*model.glob("*.json"), *model.glob("*.jinja"), *(model / name for name in weight_files(model))]
    if (model / ADAPTER_CONFIG).is_file():
        base = _base_of(AdapterConfig(model))
        files += [model / ADAPTER_WEIGHTS, *(_files_of(base) if base != model else ())]
    return files
