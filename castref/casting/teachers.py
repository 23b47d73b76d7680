"""Finds the model that a cast learns from, and recognises a model again."""

import zlib

import numpy as np

from castref_engine.checkpoint.base import Checkpoint
from castref_engine.checkpoint.formats import Matrix
from castref_engine.checkpoint.sources import Source, open_checkpoint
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
    "max_context",  # earlier casts lack what YaRN adds to it
)


def fingerprint(checkpoint: Checkpoint) -> str:
    total = 0
    for name in checkpoint.config.tensor_shapes():
        tensor = checkpoint.read(name)
        total = zlib.crc32((tensor.data if isinstance(tensor, Matrix) else tensor).view(np.uint8).data, total)
    return f"{total:08x}"


def find_teacher(source: Checkpoint, model: Source, teacher: Source | None) -> tuple[Checkpoint, dict[str, str]]:
    """The teacher, and its record for the cast file. A cast model's teacher is the model that it was cast from."""
    recorded = (source.casting or {}).get("teacher")
    if teacher is None and not isinstance(recorded, dict):
        return source, {"name": str(model), "fingerprint": fingerprint(source)}
    if teacher is not None:
        original, name, expected = open_checkpoint(teacher), str(teacher), None
    else:
        name, expected = str(recorded.get("name")), recorded.get("fingerprint")  # type: ignore[union-attr]
        try:
            original = open_checkpoint(name)
        except CastrefError as error:
            raise CastrefError(f"{model} was cast from {name}; say where that is with --teacher ({error})") from None
    changed = {field: source.config.to_dict()[field] for field in _CHANGED_BY_CASTING}
    if original.config.to_dict() | changed != source.config.to_dict():
        raise CastrefError(f"the teacher {name} has another shape than {model}")
    found = fingerprint(original)
    if expected not in (None, found):
        raise CastrefError(f"{name} has changed since {model} was cast from it; name the teacher with --teacher")
    return original, {"name": name, "fingerprint": found}
