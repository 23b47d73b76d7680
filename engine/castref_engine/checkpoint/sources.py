"""Finds the model that a user names, and checks where they want a model written."""

import os
import re
import shutil
import tempfile
from pathlib import Path

from castref_engine.checkpoint.base import Checkpoint
from castref_engine.checkpoint.castfile import open_cast_file
from castref_engine.checkpoint.huggingface import open_folder, weight_files
from castref_engine.errors import CastrefError

Source = str | os.PathLike[str]

_HUB_ID = re.compile(r"\w[\w.-]*/\w[\w.-]*")
_HUB_FILES = [
    "config.json",
    "generation_config.json",
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "chat_template.jinja",
    "additional_chat_templates/*.jinja",
    "model*.safetensors",
    "model.safetensors.index.json",
]


def open_checkpoint(source: Source) -> Checkpoint:
    """Open a cast file, a Hugging Face folder or a hub id."""
    path = locate(source)
    return open_folder(path) if path.is_dir() else open_cast_file(path)


def locate(source: Source) -> Path:
    """The file or folder that holds the model; a hub id is downloaded first."""
    path = Path(source).expanduser()
    if path.is_file() or path.is_dir():
        return path
    if isinstance(source, str) and _HUB_ID.fullmatch(source) and path.suffix not in (".safetensors", ".gguf"):
        return _download(source)
    raise CastrefError(f"no model at {path}; give a cast file, a Hugging Face folder or a hub id (owner/name)")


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
    return [*model.glob("*.json"), *model.glob("*.jinja"), *weight_files(model)]


def _download(hub_id: str) -> Path:
    from huggingface_hub import snapshot_download  # slow to import, and most runs never need it

    try:
        return Path(snapshot_download(hub_id, allow_patterns=_HUB_FILES))
    except Exception as error:  # the client raises its own types and those of its HTTP library
        reason = str(error).strip().partition("\n")[0] or type(error).__name__
        raise CastrefError(f"{hub_id} is not a local path, and the hub did not supply it: {reason}") from error
