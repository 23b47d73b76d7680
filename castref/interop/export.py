"""`export`: a Hugging Face folder that transformers loads with ``trust_remote_code=True``, and castref reads back."""

import json
import shutil
import uuid
from collections.abc import Mapping
from dataclasses import replace
from functools import lru_cache
from pathlib import Path
from typing import Any

import numpy as np

from castref.quality import valid_metrics, without_paths
from castref_engine.checkpoint.base import Checkpoint
from castref_engine.checkpoint.castfile import stored_bytes
from castref_engine.checkpoint.formats import BF16, F32, Matrix
from castref_engine.checkpoint.graded import GradedWeights
from castref_engine.checkpoint.hfconfig import write_config
from castref_engine.checkpoint.hub import HUB_ID
from castref_engine.checkpoint.sources import Source, open_checkpoint, writable_path
from castref_engine.checkpoint.tensorfile import Layout, write_tensors
from castref_engine.checkpoint.tensornames import EXPORT, graded_names
from castref_engine.errors import CastrefError
from castref_engine.tensors import TensorSpec

_CODE = Path(__file__).with_name("modeling_castref.py")
_CLASSES = {"AutoConfig": "CastrefConfig", "AutoModelForCausalLM": "CastrefForCausalLM"}
_CARD_ROWS = {
    "bits": "Mean bits that a token reads for each of the original's layer weights",
    "read": "Density: the share of the original's layer weights that a token reads",
    "sparsity": "Share of the FFN's units skipped",
    "kl": "KL divergence from the original, in nats a token",
    "top1": "Share of tokens with the original's first choice",
    "nll": "NLL, in nats a token",
    "nll_against": "The original's NLL",
}
_CARD = """\
---
library_name: transformers
pipeline_tag: text-generation
tags:
- castref
---

# A model exported by castref

{origin}castref skips the weights that a token does not need.
transformers computes the same function, but reads them all.

```bash
castref generate --model OWNER/NAME --prompt "The history of astronomy"
```

```python
from transformers import AutoModelForCausalLM

model = AutoModelForCausalLM.from_pretrained("OWNER/NAME", trust_remote_code=True)
```

## Quality

{quality}
"""


def export(model: Source, out: Source) -> dict[str, Any]:
    """Write ``model`` to the new folder ``out``. Quantised weights become the float32 values that they stand for.

    A graded matrix keeps its planes, from which the folder's code computes the same function as castref.
    Returns ``out``, ``dtype`` and the weights' ``bytes``.
    """
    folder = Path(out).expanduser().resolve()
    if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        raise CastrefError(f"{folder} exists and is not an empty folder; give a new name")
    checkpoint = _in_floats(open_checkpoint(model))
    partial = folder.with_name(f".{folder.name[:100]}.{uuid.uuid4().hex[:8]}.partial")
    writable_path(partial, stored_bytes(checkpoint))
    try:
        partial.mkdir()
        for name, text in _texts(checkpoint).items():
            (partial / name).write_bytes(text.encode())
        size = _write_weights(partial / "model.safetensors", checkpoint)
        if folder.exists():
            folder.rmdir()
        partial.rename(folder)
    finally:
        shutil.rmtree(partial, ignore_errors=True)
    return {"out": str(folder), "dtype": checkpoint.format.name, "bytes": size}


def _in_floats(checkpoint: Checkpoint) -> Checkpoint:
    """The weights that are not graded in the narrowest float format that holds them, and a record fit to publish."""
    graded = graded_names(checkpoint)
    names = [name for name, spec in checkpoint.config.tensors.items() if spec.quantised and name not in graded]
    formats = {checkpoint.format_of(name) for name in names}
    format, casting = BF16 if formats == {BF16} and not graded else F32, without_paths(checkpoint.casting)
    if formats != {format} and casting and isinstance(quality := casting.get("quality"), Mapping):
        stale = ("bytes_per_token",) if graded else ("bytes_per_token", "bits")  # the function is the same
        casting = {**casting, "quality": {key: quality[key] for key in quality if key not in stale}}
    if graded:
        return replace(checkpoint, formats=dict.fromkeys(names, format), casting=casting)
    return replace(checkpoint.in_format(format), casting=casting)


def _texts(checkpoint: Checkpoint) -> dict[str, str]:
    text = checkpoint.text
    tokens = {"bos_token_id": text.bos_id, "eos_token_id": list(text.end_ids) or None}
    config = write_config(checkpoint.config) | tokens | {"casting": checkpoint.casting}
    config["dtype"] = "bfloat16" if checkpoint.format is BF16 else "float32"
    config["architectures"] = [_CLASSES["AutoModelForCausalLM"]]
    config["auto_map"] = {auto: f"{_CODE.stem}.{name}" for auto, name in _CLASSES.items()}
    settings: dict[str, Any] = {"tokenizer_class": "PreTrainedTokenizerFast", **text.special_tokens}
    if text.named_templates:  # here, because their names may be unfit for files
        settings["chat_template"] = [{"name": name, "template": each} for name, each in text.chat_templates.items()]
    generation = {**text.generation, **tokens}
    objects = {"config.json": config, "generation_config.json": generation, "tokenizer_config.json": settings}
    files = {
        "tokenizer.json": text.tokenizer,
        "chat_template.jinja": None if text.named_templates else text.chat_template,
        _CODE.name: _CODE.read_text("utf-8"),
        "README.md": _model_card(checkpoint.casting or {}),
    }
    files |= {name: json.dumps(value, indent=2) + "\n" for name, value in objects.items()}
    return {name: content for name, content in files.items() if content is not None}


def _model_card(casting: Mapping[str, Any]) -> str:
    """The text of README.md: where the model came from, how to load it, and what the cast cost."""
    teacher = casting.get("teacher") or casting.get("fine_tuned_from")
    named = HUB_ID.fullmatch(str(teacher.get("hub_id"))) if isinstance(teacher, Mapping) else None
    origin = f"It was made from `{named['repo']}`, whose licence applies.\n\n" if named else ""
    metrics, paragraphs = valid_metrics(casting.get("quality")), []
    if metrics.get("ruined") or casting.get("timing_only"):
        paragraphs.append("**This cast is far from its original, and its text will be poor.**")
    if rows := [f"| {label} | {metrics[key]:.3f} |" for key, label in _CARD_ROWS.items() if key in metrics]:
        amount = f"{metrics['tokens']:,.0f} tokens of " if "tokens" in metrics else ""
        paragraphs.append(f"Measured on {amount}held-out text when the cast was made.")
        paragraphs.append("\n".join(["| Metric | Value |", "|---|---|", *rows]))
    else:
        paragraphs.append("None is recorded for these weights. `castref evaluate --against ORIGINAL` measures it.")
    return _CARD.format(origin=origin, quality="\n\n".join(paragraphs))


def _write_weights(path: Path, checkpoint: Checkpoint) -> int:
    layouts: dict[str, Layout] = {}
    places: dict[str, tuple[TensorSpec, slice]] = {}
    graded = graded_names(checkpoint)
    for spec in checkpoint.config.tensors.values():
        if spec.name in graded:
            layouts |= graded[spec.name].layouts()
            places |= dict.fromkeys(graded[spec.name].layouts(), (spec, slice(None)))
            continue
        start = 0
        for theirs, shape in EXPORT.of(checkpoint.config, spec).items():
            layouts[theirs] = Layout(checkpoint.format_of(spec.name).dtype, shape)
            places[theirs] = spec, slice(start, start + shape[0])
            start += shape[0]

    @lru_cache(1)  # several of their tensors may come from one of ours
    def read(name: str) -> Any:
        tensor = checkpoint.read(name)
        if isinstance(tensor, GradedWeights):
            return graded[name].as_theirs(tensor)
        return tensor.orientation.to_plain(tensor.data) if isinstance(tensor, Matrix) else tensor

    def produce(theirs: str) -> np.ndarray:
        spec, rows = places[theirs]
        values = read(spec.name)
        if spec.name in graded:
            return values[theirs]
        return values.T if spec.kind.by_input else values[rows]

    # Other programs edit such files and keep their metadata, which would leave checksums stale.
    return write_tensors(path, layouts, produce, {"format": "pt"}, checksums=False)
