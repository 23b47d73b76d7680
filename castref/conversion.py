"""`convert`: write a model as a cast file, in any weight format."""

from dataclasses import replace
from pathlib import Path
from typing import Any

from castref.progress import progress_bar
from castref.quality import without_metrics, without_paths
from castref_engine.checkpoint.base import Checkpoint
from castref_engine.checkpoint.castfile import stored_bytes, write_cast_file
from castref_engine.checkpoint.formats import GRADED, weight_format
from castref_engine.checkpoint.sources import Source, locate, open_checkpoint, output_path
from castref_engine.errors import CastrefError


def convert(
    model: Source, out: Source, dtype: str | None = None, *, force: bool = False, progress: bool = False
) -> dict[str, Any]:
    """Write ``model`` to ``out`` a tensor at a time, as "f32", "bf16", "int8", "int5", "int4" or its own format.

    Quantisation is uncalibrated. In the model's own format every matrix stays as it is. In another, all follow the
    new one, and a cast's quality metrics are dropped. Graded weights go into it at full depth, and lose their dial.
    A file that castref did not write is replaced only by ``force``.

    Returns ``out``, ``dtype``, ``source_dtype`` and the file's ``bytes``.
    """
    source = locate(model)
    checkpoint = open_checkpoint(source)
    own, format = checkpoint.format, weight_format(dtype or checkpoint.format.name)
    if format is not own:
        if format is GRADED:
            raise CastrefError("graded weights need calibration, so convert cannot make them; use `castref cast`")
        checkpoint = replace(checkpoint.in_format(format), casting=without_metrics(checkpoint.casting))
    path = output_path(out, source, stored_bytes(checkpoint), force)
    size = save(path, replace(checkpoint, casting=without_paths(checkpoint.casting)), progress)
    return {"out": str(path), "dtype": format.name, "source_dtype": own.name, "bytes": size}


def save(path: Path, checkpoint: Checkpoint, progress: bool) -> int:
    with progress_bar(progress, "writing", total=stored_bytes(checkpoint), unit="B", unit_scale=True, delay=2) as bar:
        return write_cast_file(path, checkpoint, bar.update)
