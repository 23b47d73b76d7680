"""Weights on the device, laid out as the kernels read them."""

from typing import Any, NamedTuple

import numpy as np

from castref_engine.checkpoint.formats import GROUP, GroupedFormat, Matrix
from castref_engine.config import Experts, ModelConfig, activation_codes
from castref_engine.feedforward import FeedForwardWeights
from castref_engine.memory import round_up
from castref_gpu.launch import BITS
from castref_gpu.records import Array, Fields
from castref_gpu.runtime import Runtime


class DeviceMatrix(NamedTuple):
    data: Array  # (rows, stride) bytes
    bits: int
    size: int  # the columns that are not padding
    nbytes: int  # likewise

    @classmethod
    def upload(cls, runtime: Runtime, matrix: Matrix) -> "DeviceMatrix":
        bits, rows = BITS[matrix.format.name], matrix.data.view(np.uint8)
        stride = round_up(matrix.format.width(round_up(matrix.columns, GROUP)) * matrix.data.itemsize, 16)
        parts = [rows]
        if isinstance(matrix.format, GroupedFormat):
            parts = [part.view(np.uint8) for part in reversed(matrix.format.unpack(rows, matrix.columns))]
        if len(parts) > 1 or stride > rows.shape[1]:
            rows = np.concatenate([*parts, np.zeros((len(rows), stride - rows.shape[1]), np.uint8)], axis=1)
        return cls(runtime.xp.array(rows), bits, matrix.columns, matrix.nbytes)

    @property
    def rows(self) -> int:
        return len(self.data)

    @property
    def columns(self) -> int:
        return round_up(self.size, GROUP)

    @property
    def fields(self) -> Fields:
        """This matrix as the struct ``Matrix`` of formats.cuh."""
        return {"data": self.data, "stride": self.data.shape[1], "rows": self.rows, "columns": self.columns}


def upload_vector(runtime: Runtime, vector: np.ndarray | None) -> Array:
    return None if vector is None else runtime.xp.array(np.pad(vector.astype(np.float32), (0, -len(vector) % GROUP)))


def buffer(runtime: Runtime, rows: int, columns: int, dtype: type = np.float32) -> Array:
    """A device array of zeros, with rows padded like those of a matrix. The padding must stay zero."""
    return runtime.xp.zeros((rows, round_up(columns, GROUP)), dtype)


class Input(NamedTuple):
    """The input of a matrix product. With a gain, the values pass through an RMSNorm."""

    values: Array | None
    gain: Array | None
    size: int
    eps: float = 0.0

    @property
    def fields(self) -> Fields:
        """This input as the struct ``Input`` of matvec.cuh."""
        return self._asdict()


class DeviceFeedForward(NamedTuple):
    gate: DeviceMatrix
    up: DeviceMatrix
    down: DeviceMatrix
    threshold: Array
    activation: int  # as the kernels' enum
    up_activation: int
    gate_v: DeviceMatrix | None
    gate_gain: Array | None
    can_skip: bool
    gate_bytes: int
    router: DeviceMatrix | None
    experts: Experts | None
    expert_units: int

    @classmethod
    def upload(cls, runtime: Runtime, layer: FeedForwardWeights) -> "DeviceFeedForward":
        gate, up, down = (DeviceMatrix.upload(runtime, matrix) for matrix in layer.matrices[-3:])
        return cls(
            gate,
            up,
            down,
            upload_vector(runtime, layer.threshold),
            *activation_codes(layer.activation, layer.up_activation),
            None if layer.gate_v is None else DeviceMatrix.upload(runtime, layer.gate_v),
            upload_vector(runtime, layer.gate_gain),
            layer.can_skip,
            layer.gate_bytes,
            None if layer.router is None else DeviceMatrix.upload(runtime, layer.router),
            layer.experts,
            layer.expert_units,
        )


class DeviceLayer(NamedTuple):
    attention_norm: Array
    qkv: DeviceMatrix
    attention_out: DeviceMatrix
    ffn_norm: Array
    ffn: DeviceFeedForward
    qkv_bias: Array  # this and the rest may be None
    attention_out_bias: Array
    query_norm: Array
    key_norm: Array

    @classmethod
    def upload(cls, runtime: Runtime, config: ModelConfig, parts: dict[str, Any]) -> "DeviceLayer":
        """Copy one layer to the device. ``parts`` has its tensors by `TensorSpec.part`."""
        fields: dict[str, Any] = {name: DeviceMatrix.upload(runtime, parts[name]) for name in ("qkv", "attention_out")}
        fields["ffn"] = DeviceFeedForward.upload(runtime, FeedForwardWeights.read(config, parts.__getitem__))
        return cls(
            **fields, **{name: upload_vector(runtime, parts.get(name)) for name in cls._fields if name not in fields}
        )
