"""Which matrices the device holds in more bits than the file does, because no kernel reads them as they are."""

from castref_engine.checkpoint.base import Checkpoint
from castref_engine.checkpoint.castfile import stored_bytes
from castref_engine.checkpoint.formats import BF16, F32, INT4, INT8, WeightFormat
from castref_gpu.launch import BITS

_UNIT_PARTS = ("gate", "gate_u", "up", "down")  # one kernel reads these, so they need one format
FORMAT_OF_BITS = {32: F32, 16: BF16, 8: INT8, 4: INT4}


def least_bits(format: WeightFormat, transposed: bool, column_scaled: bool) -> int:
    """The kernels read no column scales, and a group's scale cannot follow its weights through a transposition."""
    return max(BITS[format.name], 16) if transposed or column_scaled else BITS[format.name]


def held_formats(checkpoint: Checkpoint) -> dict[str, WeightFormat]:
    """Each matrix's format on the device. All layers' units share one, so their rows are of one size."""
    specs = [spec for spec in checkpoint.config.tensors.values() if spec.is_matrix]
    bits = {
        spec.name: least_bits(
            checkpoint.format_of(spec.name), spec.transposed_runs > 0, checkpoint.has_column_scales(spec.name)
        )
        for spec in specs
    }
    units = [spec.name for spec in specs if spec.part in _UNIT_PARTS]
    bits |= dict.fromkeys(units, max(bits[name] for name in units))
    return {name: FORMAT_OF_BITS[count] for name, count in bits.items()}


def widened(checkpoint: Checkpoint) -> dict[str, WeightFormat]:
    """The matrices whose format on the device is not the file's, with the former."""
    return {name: held for name, held in held_formats(checkpoint).items() if held is not checkpoint.format_of(name)}


def held_bytes(checkpoint: Checkpoint) -> int:
    """The size of the model's tensors on the device, but for padding."""
    total = stored_bytes(checkpoint)
    for name, held in widened(checkpoint).items():
        spec = checkpoint.config.tensors[name]
        total += matrix_bytes(held, *spec.shape) - matrix_bytes(checkpoint.format_of(name), *spec.stored_shape)
    return total


def matrix_bytes(format: WeightFormat, rows: int, columns: int) -> int:
    return rows * format.width(columns) * format.dtype.itemsize


def describe_widening(checkpoint: Checkpoint) -> str:
    """Such as "int4 and int5 matrices widened to bf16". It is empty if the device holds all as the file does."""
    sources: dict[str, set[str]] = {}
    for name, held in widened(checkpoint).items():
        sources.setdefault(held.name, set()).add(checkpoint.format_of(name).name)
    return ", ".join(f"{' and '.join(sorted(names))} matrices widened to {held}" for held, names in sources.items())
