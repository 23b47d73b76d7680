"""Finds the model that a user names, and checks where they want a model written."""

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
from castref_engine.checkpoint.hub import HUB_ID, download
from castref_engine.checkpoint.huggingface import open_folder
from castref_engine.errors import CastrefError, CastrefWarning

Source = str | os.PathLike[str]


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
    path = Path(source).expanduser()
    if path.is_dir() and not any((path / name).exists() for name in ("config.json", ADAPTER_CONFIG)):
        files = list(path.glob("*.safetensors"))  # a clone of a repository that shares a cast
        return files[0] if len(files) == 1 and is_cast_file(files[0]) else path
    if path.is_file() or path.is_dir():
        return path
    named = HUB_ID.fullmatch(source) if isinstance(source, str) else None
    if named and not named["repo"].endswith((".safetensors", ".gguf")):
        return download(**named.groupdict())
    raise CastrefError(f"no model at {path}; give a cast file, a Hugging Face folder or a hub id (owner/name)")


def _base_of(adapter: AdapterConfig) -> Path:
    """The folder of an adapter's base model: its own if that holds a model too, and otherwise the one it names."""
    folder, cure = adapter.path.parent, "set base_model_name_or_path to the base model's folder or hub id"
    if (folder / "config.json").is_file() and weight_files(folder):
        return folder
    name, revision = adapter.values.get("base_model_name_or_path"), adapter.values.get("revision")
    if not name or not isinstance(name, str):
        raise CastrefError(f"{adapter.path} names no base model; {cure}")
    try:
        base = locate(f"{name}@{revision}" if revision and not Path(name).expanduser().exists() else name)
    except CastrefError as error:
        raise CastrefError(f"{adapter.path}: {error}; or {cure}") from None
    if not (base / "config.json").is_file() or (base / ADAPTER_CONFIG).is_file():
        raise CastrefError(f"{adapter.path} names {name}, which is not a plain Hugging Face model; {cure}")
    return base


def output_path(out: Source, model: Path | None, size: int) -> Path:
    """Check, before any work is done, that ``size`` bytes can be written there without harm to the model."""
    path = Path(out).expanduser()
    if path.is_symlink() and not path.exists():
        raise CastrefError(f"{path} is a broken link; give another file name to write")
    if path.exists():
        if not path.is_file():
            raise CastrefError(f"{path} is not a regular file; give a file name to write")
        if model and any(file.exists() and path.samefile(file) for file in _files_of(model)):
            raise CastrefError(f"writing {path} would replace the model being read; give another name")
    try:
        tempfile.TemporaryFile(dir=path.parent).close()
    except OSError as error:
        raise CastrefError(f"cannot write in {path.parent}: {error.strerror}") from None
    if size > (free := shutil.disk_usage(path.parent).free):
        raise CastrefError(f"{path} needs {size / 1e9:.2f} GB, but its disk has {free / 1e9:.2f} GB free")
    return path


def _files_of(model: Path) -> list[Path]:
    """The files that the model is read from. A cast file that lies in its folder is not one of them."""
    if not model.is_dir():
        return [model]
    files = [*model.glob("*.json"), *model.glob("*.jinja"), *(model / name for name in weight_files(model))]
    if (model / ADAPTER_CONFIG).is_file():
        base = _base_of(AdapterConfig(model))
        files += [model / ADAPTER_WEIGHTS, *(_files_of(base) if base != model else ())]
    return files
