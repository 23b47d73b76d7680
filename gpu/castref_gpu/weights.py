"""Weights on the device, laid out as the kernels read them."""

from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from castref_engine.checkpoint.formats import GROUP, GroupedFormat, Matrix
from castref_engine.config import Experts, ModelConfig, activation_codes
from castref_engine.feedforward import FeedForwardWeights
from castref_engine.memory import round_up
from castref_gpu.launch import BITS
from castref_gpu.records import Array, Fields
from castref_gpu.runtime import Runtime
from castref_gpu.widening import widen, widest

STRIP_BYTES = {32: 128, 16: 128, 8: 136, 5: 176, 4: 144}  # by a format's bits, as in formats.cuh
STRIP_COLUMNS = {32: 32, 16: 64, 8: 128, 5: 256, 4: 256}


def least_strips(bits: int) -> int:
    """That a copy can move, since it takes multiples of 16 bytes."""
    return 2 if bits == 8 else 1


def strips_of(bits: int, columns: int) -> int:
    return round_up(-(-columns // STRIP_COLUMNS[bits]), least_strips(bits))


class DeviceMatrix(NamedTuple):
    data: Array  # (rows, stride) bytes, as formats.cuh describes them
    bits: int
    size: int  # the columns that are not padding
    row_bytes: int  # likewise
    by_input: bool  # whether a row holds the weights of one input
    column_scales: Array  # or None

    @classmethod
    def upload(cls, runtime: Runtime, matrix: Matrix, by_input: bool = False) -> "DeviceMatrix":
        format, stored, bits = matrix.format, matrix.data.view(np.uint8), BITS[matrix.format.name]
        parts, sizes, together = [stored], [128], least_strips(bits)
        if isinstance(format, GroupedFormat):
            scales, codes = format.unpack(stored, matrix.columns)
            words, fifths = np.split(codes, [scales.shape[1] * (GROUP if bits == 8 else GROUP // 2)], axis=1)
            parts, sizes = [words, scales.view(np.uint8), fifths], [128 * together, 16, 32 if bits == 5 else 0]
        runs = strips_of(bits, matrix.columns) // together
        parts = [
            _filled_up(part, runs * size).reshape(len(part), runs, size)
            for part, size in zip(parts, sizes, strict=True)
        ]
        rows = (np.concatenate(parts, axis=2) if len(parts) > 1 else parts[0]).reshape(len(stored), -1)
        column_scales = upload_vector(runtime, matrix.column_scales)
        return cls(runtime.xp.array(rows), bits, matrix.columns, stored.shape[1], by_input, column_scales)

    @property
    def quantised(self) -> bool:
        return self.bits <= 8

    @property
    def rows(self) -> int:
        return len(self.data)

    @property
    def columns(self) -> int:
        return round_up(self.size, GROUP)

    @property
    def nbytes(self) -> int:
        return self.rows * self.row_bytes

    @property
    def strips(self) -> int:
        return strips_of(self.bits, self.size)

    @property
    def fields(self) -> Fields:
        """This matrix as the struct ``Matrix`` of formats.cuh."""
        sizes = {"stride": self.data.shape[1], "rows": self.rows, "columns": self.columns, "row_bytes": self.row_bytes}
        return {"data": self.data, **sizes}


def _filled_up(rows: np.ndarray, width: int) -> np.ndarray:
    return rows if rows.shape[1] == width else np.pad(rows, ((0, 0), (0, width - rows.shape[1])))


def upload_vector(runtime: Runtime, vector: np.ndarray | None) -> Array:
    return None if vector is None else runtime.xp.array(np.pad(vector.astype(np.float32), (0, -len(vector) % GROUP)))


def buffer(runtime: Runtime, rows: int, columns: int, dtype: type = np.float32) -> Array:
    """A device array of zeros, with rows padded like those of a matrix. The padding must stay zero."""
    return runtime.xp.zeros((rows, round_up(columns, GROUP)), dtype)


class Input(NamedTuple):
    """The input of a matrix product. With a gain, the values pass through an RMSNorm."""

    values: Array  # (tokens, size filled up to whole groups)
    gain: Array | None
    size: int
    eps: float = 0.0

    @property
    def tokens(self) -> int:
        return len(self.values)

    @property
    def fields(self) -> Fields:
        """This input as the struct ``Input`` of batch.cuh."""
        return self._asdict() | {"stride": self.values.shape[1], "tokens": self.tokens}


class DeviceFeedForward(NamedTuple):
    gate: DeviceMatrix
    up: DeviceMatrix | None
    down: DeviceMatrix
    activation: int  # as the kernels' enum
    up_activation: int
    gate_v: DeviceMatrix | None
    can_skip: bool
    router: DeviceMatrix | None
    experts: Experts | None
    expert_units: int
    gate_bytes: int  # as `FeedForwardWeights.gate_bytes`
    threshold: Array
    gate_gain: Array  # this and the rest may be None
    gate_bias: Array
    up_bias: Array
    down_bias: Array
    input_threshold: Array
    activation_threshold: Array
    product_threshold: Array

    @property
    def tiled_down(self) -> bool:
        """Whether tensor cores add up `down`. They take every row, which would slow a gate-only cast."""
        return self.down.quantised and (self.input_threshold is not None or not self.can_skip)

    @classmethod
    def upload(cls, runtime: Runtime, layer: FeedForwardWeights) -> "DeviceFeedForward":
        """Copy a layer to the device. One kernel reads the matrices whose rows are units, so they take one format."""
        gate_by_input = layer.thinned and not layer.gate_v
        units = {"gate": None if gate_by_input else layer.gate, "up": layer.up, "down": layer.down}
        format = widest([matrix.format for matrix in units.values() if matrix])
        layer = replace(layer, **{name: widen(matrix, format) for name, matrix in units.items() if matrix})  # type: ignore[arg-type]
        by_input = {"gate": gate_by_input, "gate_v": layer.thinned, "up": False, "down": True, "router": False}
        fields: dict[str, Any] = {
            name: getattr(layer, name) and DeviceMatrix.upload(runtime, getattr(layer, name), by_input[name])
            for name in by_input
        }
        fields["activation"], fields["up_activation"] = activation_codes(layer.activation, layer.up_activation)
        fields |= {name: getattr(layer, name) for name in ("can_skip", "experts", "expert_units", "gate_bytes")}
        vectors = {name: upload_vector(runtime, getattr(layer, name)) for name in cls._fields if name not in fields}
        return cls(**fields, **vectors)


class DeviceLayer(NamedTuple):
    attention_norm: Array
    qkv: DeviceMatrix
    attention_out: DeviceMatrix
    ffn_norm: Array
    ffn: DeviceFeedForward
    qkv_bias: Array  # this and the rest may be None
    attention_out_bias: Array
    attention_norm_bias: Array
    ffn_norm_bias: Array
    attention_output_norm: Array
    ffn_output_norm: Array
    query_norm: Array
    key_norm: Array
    attention_input_threshold: Array
    attention_output_threshold: Array

    @classmethod
    def upload(cls, runtime: Runtime, config: ModelConfig, parts: dict[str, Any]) -> "DeviceLayer":
        """Copy one layer to the device. ``config`` is its own, and ``parts`` has its tensors by `TensorSpec.part`."""
        fields: dict[str, Any] = {
            name: DeviceMatrix.upload(runtime, parts[name], config.thinned) for name in ("qkv", "attention_out")
        }
        fields["ffn"] = DeviceFeedForward.upload(runtime, FeedForwardWeights.read(config, parts.__getitem__))
        return cls(
            **fields, **{name: upload_vector(runtime, parts.get(name)) for name in cls._fields if name not in fields}
        )
