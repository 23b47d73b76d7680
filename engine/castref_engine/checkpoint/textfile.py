"""Reads the text and JSON files of a model's folder."""

import json
from pathlib import Path
from typing import Any

from castref_engine.checkpoint.tensorfile import LFS_POINTER
from castref_engine.errors import CastrefError

MAX_TEXT_BYTES = 256 << 20  # of a tokenizer, a config or a template


def read_text(path: Path) -> str | None:
    if not path.is_file():
        return None
    if (size := path.stat().st_size) > MAX_TEXT_BYTES:
        raise CastrefError(f"{path} has {size:,} bytes, over the limit of {MAX_TEXT_BYTES:,}")
    data = path.read_bytes()
    if data.startswith(LFS_POINTER):
        raise CastrefError(f"{path} is a Git LFS pointer; fetch it with `git lfs pull`")
    try:
        return data.decode(json.detect_encoding(data))  # which knows byte-order marks
    except UnicodeDecodeError:
        raise CastrefError(f"{path} is not UTF-8 text") from None


def read_json(path: Path) -> dict[str, Any]:
    """The file's JSON object, or an empty one if there is no such file."""
    text = read_text(path)
    try:
        values = {} if text is None else json.loads(text)
    except (ValueError, RecursionError) as error:
        raise CastrefError(f"{path} is not valid JSON ({error})") from None
    if not isinstance(values, dict):
        raise CastrefError(f"{path} must hold a JSON object")
    return values
