"""Finds the model that a cast learns from, and recognises a model again."""

import zlib
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from castref_engine.checkpoint.base import Checkpoint
from castref_engine.checkpoint.formats import Matrix
from castref_engine.checkpoint.sources import Source, cached_model, hub_id, locate, open_checkpoint
from castref_engine.errors import CastrefError

_CHANGED_BY_CASTING = (
    "activation",
    "up_activation",
    "gate_rank",
    "experts",
    "thinned",
    "first_unthinned",
    "qkv_bias",
    "attention_out_bias",
    "ffn_bias",
    "exact_rows",
    "depth_scale",
    "max_context",  # earlier casts lack what YaRN adds to it
)


@dataclass(frozen=True)
class Teacher:
    checkpoint: Checkpoint
    path: Path
    name: Source

    @cached_property
    def record(self) -> dict[str, str]:
        """For the cast file, which may be shared: a fingerprint and any hub id, but no path. It reads every weight."""
        on_hub = hub_id(self.name)
        return ({"hub_id": on_hub} if on_hub else {}) | {"fingerprint": fingerprint(self.checkpoint)}


def fingerprint(checkpoint: Checkpoint) -> str:
    """A checksum of a model's tensors."""
    total = 0
    for name in checkpoint.config.tensor_shapes():
        tensor = checkpoint.read(name)
        total = zlib.crc32((tensor.data if isinstance(tensor, Matrix) else tensor).view(np.uint8).data, total)
    return f"{total:08x}"


def find_teacher(source: Checkpoint, model: Source, given: Source | None) -> Teacher:
    """The teacher that is given, or else the model that ``source`` was cast from, or else ``source`` itself."""
    recorded = (source.casting or {}).get("teacher")
    if given is not None:
        return _open(given, source, model)
    if not isinstance(recorded, dict):
        return Teacher(source, locate(model), model)
    if (name := _recorded_name(recorded)) is None:
        raise CastrefError(f"{model} was cast from a local model; say where that is with --teacher")
    try:
        teacher = _open(name, source, model)
    except CastrefError as error:
        raise CastrefError(f"{model} was cast from {name}; say where that is with --teacher ({error})") from None
    if recorded.get("fingerprint") not in (None, teacher.record["fingerprint"]):
        raise CastrefError(f"{name} has changed since {model} was cast from it; name the teacher with --teacher")
    return teacher


def _recorded_name(recorded: dict[str, Any]) -> str | None:
    """Files of version 0.2.0 and before have one name for paths and hub ids. The hub is never asked for that one."""
    if isinstance(name := recorded.get("hub_id"), str):
        return name
    name = recorded.get("name")
    return name if isinstance(name, str) and (Path(name).expanduser().exists() or cached_model(name)) else None


def _open(name: Source, source: Checkpoint, model: Source) -> Teacher:
    original = open_checkpoint(path := locate(name))
    changed = {field: source.config.to_dict()[field] for field in _CHANGED_BY_CASTING}
    if original.config.to_dict() | changed != source.config.to_dict():
        raise CastrefError(f"the teacher {name} has another shape than {model}")
    return Teacher(original, path, name)
