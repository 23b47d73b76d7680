"""The weight formats on the device: the table of their layouts, which kernels/formats.cuh reads, and their sizes."""

from typing import NamedTuple

import numpy as np

from castref_engine.checkpoint.base import Checkpoint
from castref_engine.checkpoint.castfile import stored_bytes
from castref_engine.checkpoint.formats import BF16, F32, GRADED, GROUP, INT4, INT5, INT8, GroupedFormat, WeightFormat
from castref_engine.checkpoint.graded import BLOCK, DEPTHS
from castref_engine.memory import round_up

_UNIT_PARTS = ("gate", "gate_u", "up", "down")


class Layout(NamedTuple):
    """How a format's rows lie on the device: as strips, each with 128 bytes of words and then their scales."""

    format: WeightFormat
    code: int  # as `Format` of formats.cuh
    strip_columns: int
    strips_together: int = 1  # the fewest that a copy can move, since it takes multiples of 16 bytes
    skew: int = 16  # bytes, between neighbouring rows in shared memory
    operand: type = np.uint16  # what inputs are rounded to, and weights too for a GEMM; uint16 holds bf16

    @property
    def strip_bytes(self) -> int:
        return self.format.row_bytes(self.strip_columns)

    def strips(self, columns: int) -> int:
        return round_up(-(-columns // self.strip_columns), self.strips_together)

    def arrange(self, stored: np.ndarray, columns: int) -> np.ndarray:
        """The bytes of a matrix's stored rows in this layout, on the device that they are on."""
        runs, run_columns = self.strips(columns) // self.strips_together, self.strips_together * self.strip_columns
        if not isinstance(self.format, GroupedFormat):
            return _padded(stored.view(np.uint8), self.format.row_bytes(runs * run_columns))
        scales, words, *others = (
            _padded(section, runs * run_columns // GROUP * size).reshape(len(stored), runs, -1)
            for section, size in zip(self.format.sections(stored), self.format.section_bytes, strict=True)
        )
        return np.concatenate([words, scales, *others], axis=2).reshape(len(stored), -1)


LAYOUTS = {
    layout.format: layout
    for layout in (
        Layout(F32, 0, strip_columns=32, operand=np.float32),
        Layout(BF16, 1, strip_columns=64, skew=64),
        Layout(INT8, 2, strip_columns=128, strips_together=2),
        Layout(INT5, 3, strip_columns=256),
        Layout(INT4, 4, strip_columns=256),
    )
}
PLANES = Layout(GRADED, 0, strip_columns=BLOCK)  # planes.py lays these out


def _padded(rows: np.ndarray, width: int) -> np.ndarray:
    return rows if rows.shape[1] == width else np.pad(rows, ((0, 0), (0, width - rows.shape[1])))


def widest(formats: list[WeightFormat]) -> WeightFormat:
    return max(formats, key=lambda format: format.bits)


def widened(checkpoint: Checkpoint) -> dict[str, WeightFormat]:
    """The matrices that the device holds in a wider format than the file does, with that format.

    One kernel reads all of a layer's matrices that have a row for each hidden unit, so they share a format, unless
    the model is graded.
    """
    found: dict[str, WeightFormat] = {}
    for layer in range(0 if checkpoint.config.graded else checkpoint.config.n_layers):
        specs = checkpoint.config.layer_tensors(layer)
        names = [spec.name for spec in specs if spec.part in _UNIT_PARTS and not spec.orientation.transposed_runs]
        held = widest([checkpoint.format_of(name) for name in names])
        found |= {name: held for name in names if checkpoint.format_of(name) is not held}
    return found


def held_bytes(checkpoint: Checkpoint) -> int:
    """The size of the model's tensors on the device, but for padding."""
    total = stored_bytes(checkpoint)
    for name, held in widened(checkpoint).items():
        rows, columns = checkpoint.config.tensors[name].shape
        total += rows * (held.row_bytes(columns) - checkpoint.format_of(name).row_bytes(columns))
    return total


def expanded_bytes(checkpoint: Checkpoint) -> int:
    """The room in which a GEMM pass expands any one graded matrix, to bf16 at every depth."""
    config = checkpoint.config
    specs = [spec for name, spec in config.tensors.items() if spec.gradable and checkpoint.format_of(name) is GRADED]
    sizes = [spec.size for spec in specs if not (spec.split and config.layers[spec.layer or 0].experts)]
    return 2 * DEPTHS * max(sizes, default=0)


def describe_widening(checkpoint: Checkpoint) -> str:
    """Such as "int4 and int5 matrices widened to bf16". It is empty if the device holds all as the file does."""
    sources: dict[str, set[str]] = {}
    for name, held in widened(checkpoint).items():
        sources.setdefault(held.name, set()).add(checkpoint.format_of(name).name)
    return ", ".join(f"{' and '.join(sorted(names))} matrices widened to {held}" for held, names in sources.items())
