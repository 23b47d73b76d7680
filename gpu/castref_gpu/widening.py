"""Which matrices the device holds in more bits than the file does, because one kernel reads them with wider ones."""

from dataclasses import replace

import numpy as np

from castref_engine.checkpoint.base import Checkpoint
from castref_engine.checkpoint.castfile import stored_bytes
from castref_engine.checkpoint.formats import GROUP, GroupedFormat, Matrix, WeightFormat, from_bf16
from castref_engine.memory import round_up
from castref_gpu.launch import BITS

_UNIT_PARTS = ("gate", "gate_u", "up", "down")


def widest(formats: list[WeightFormat]) -> WeightFormat:
    return max(formats, key=lambda format: BITS[format.name])


def widened(checkpoint: Checkpoint) -> dict[str, WeightFormat]:
    """The matrices whose format on the device is not the file's, with the former.

    A layer's matrices with a row for each unit share a format. A thinned gate has a row for each input instead.
    """
    found: dict[str, WeightFormat] = {}
    for layer in range(checkpoint.config.n_layers):
        specs = checkpoint.config.layer_tensors(layer)
        names = [spec.name for spec in specs if spec.part in _UNIT_PARTS and not spec.transposed_runs]
        held = widest([checkpoint.format_of(name) for name in names])
        found |= {name: held for name in names if checkpoint.format_of(name) is not held}
    return found


def widen(matrix: Matrix, format: WeightFormat) -> Matrix:
    """The matrix in a wider format. Codes keep their levels and scales, so only bf16 rounds anything."""
    narrow = matrix.format
    if format is narrow:
        return matrix
    if not (isinstance(format, GroupedFormat) and isinstance(narrow, GroupedFormat)):
        return matrix.to(format)
    scales = narrow.unpack(matrix.data, matrix.columns)[0]
    steps = np.repeat(from_bf16(scales), GROUP, axis=1)
    levels = narrow.decode(matrix.data, round_up(matrix.columns, GROUP)) / np.where(steps == 0, 1, steps)
    codes = (np.rint(np.nan_to_num(levels)) + format.zero).astype(np.uint8)
    return replace(matrix, format=format, data=format.pack(np.ascontiguousarray(scales), codes))


def held_bytes(checkpoint: Checkpoint) -> int:
    """The size of the model's tensors on the device, but for padding."""
    total = stored_bytes(checkpoint)
    for name, held in widened(checkpoint).items():
        rows, columns = checkpoint.config.tensors[name].shape
        total += rows * (row_bytes(held, columns) - row_bytes(checkpoint.format_of(name), columns))
    return total


def row_bytes(format: WeightFormat, columns: int) -> int:
    return format.width(columns) * format.dtype.itemsize


def describe_widening(checkpoint: Checkpoint) -> str:
    """Such as "int4 and int5 matrices widened to bf16". It is empty if the device holds all as the file does."""
    sources: dict[str, set[str]] = {}
    for name, held in widened(checkpoint).items():
        sources.setdefault(held.name, set()).add(checkpoint.format_of(name).name)
    return ", ".join(f"{' and '.join(sorted(names))} matrices widened to {held}" for held, names in sources.items())
