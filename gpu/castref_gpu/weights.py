"""Weights on the device, laid out as the kernels read them."""

from dataclasses import replace
from types import MappingProxyType
from typing import Any, NamedTuple

import numpy as np

from castref_engine.checkpoint.formats import GROUP, Matrix
from castref_engine.checkpoint.graded import GradedWeights
from castref_engine.config import activation_codes
from castref_engine.features import Experts
from castref_engine.feedforward import FeedForwardWeights
from castref_engine.memory import round_up
from castref_engine.operations import BeginBlock, FeedForward, Operation, Project
from castref_gpu.formats import LAYOUTS, PLANES, Layout, widest
from castref_gpu.planes import upload_graded
from castref_gpu.records import Array, Fields
from castref_gpu.runtime import Runtime

_ARRANGED_BYTES = 128 << 20  # at a time, since arranging takes copies and an embedding table can have gigabytes


class DeviceMatrix(NamedTuple):
    data: Array  # (rows, stride) bytes
    layout: Layout
    size: int  # the columns that are not padding
    input_major: bool  # whether a row holds the weights of one input
    column_scales: Array  # or None
    graded: Fields = MappingProxyType({})  # a graded matrix as the struct ``Graded`` of depths.cuh

    @classmethod
    def upload(cls, runtime: Runtime, matrix: Matrix, gain: np.ndarray | None = None) -> "DeviceMatrix":
        """A graded matrix takes in the ``gain`` of its block's RMSNorm."""
        if isinstance(matrix, GradedWeights):
            graded = upload_graded(runtime, matrix, gain)
            data = graded["planes"]["data"].reshape(matrix.shape[0], -1)
            return cls(data, PLANES, matrix.columns, matrix.input_major, None, graded)
        layout = LAYOUTS[matrix.format]
        data = runtime.xp.empty((len(matrix.data), layout.strips(matrix.columns) * layout.strip_bytes), np.uint8)
        height = max(_ARRANGED_BYTES // data.shape[1], 1)
        for rows in (slice(start, start + height) for start in range(0, len(data), height)):
            data[rows] = layout.arrange(runtime.xp.asarray(matrix.data[rows]), matrix.columns)
        return cls(data, layout, matrix.columns, matrix.input_major, upload_vector(runtime, matrix.column_scales))

    @property
    def quantised(self) -> bool:
        return self.layout.format.quantised

    @property
    def row_bytes(self) -> int:
        """Without padding."""
        return self.layout.format.row_bytes(self.size)

    @property
    def rows(self) -> int:
        return len(self.data)

    @property
    def inputs(self) -> int:
        """Of a matrix of no mixture."""
        return self.rows if self.input_major else self.size

    @property
    def columns(self) -> int:
        return round_up(self.size, GROUP)

    @property
    def nbytes(self) -> int:
        return self.rows * self.row_bytes

    @property
    def strips(self) -> int:
        return self.layout.strips(self.size)

    @property
    def fields(self) -> Fields:
        """This matrix as the struct ``Matrix`` of formats.cuh."""
        sizes = {"stride": self.data.shape[1], "rows": self.rows, "columns": self.columns, "row_bytes": self.row_bytes}
        return {"data": self.data, **sizes}


def upload_vector(runtime: Runtime, vector: np.ndarray | None) -> Array:
    return None if vector is None else runtime.xp.array(np.pad(vector.astype(np.float32), (0, -len(vector) % GROUP)))


def buffer(runtime: Runtime, rows: int, columns: int, dtype: type = np.float32) -> Array:
    """A device array of zeros, with rows padded like those of a matrix. The padding must stay zero."""
    return runtime.xp.zeros((rows, round_up(columns, GROUP)), dtype)


class Input(NamedTuple):
    """The input of a matrix product. With a gain, the values pass through an RMSNorm."""

    values: Array  # (tokens, size padded to whole groups)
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
    router_norm: Array
    expert_scales: Array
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
    def upload(cls, runtime: Runtime, layer: FeedForwardWeights, gain: np.ndarray | None = None) -> "DeviceFeedForward":
        """Copy a layer to the device. One kernel reads the matrices whose rows are units, so they take one format."""
        matrices = {name: getattr(layer, name) for name in ("gate", "up", "down", "gate_v", "router")}
        if not layer.graded:
            units = ["down", *(name for name in ("gate", "up") if matrices[name] and not matrices[name].input_major)]
            format = widest([matrices[name].format for name in units])
            matrices |= {name: matrices[name].widened(format) for name in units}
            layer = replace(layer, **matrices)
        fields: dict[str, Any] = {
            name: each and DeviceMatrix.upload(runtime, each, gain) for name, each in matrices.items()
        }
        fields["activation"], fields["up_activation"] = activation_codes(layer.activation, layer.up_activation)
        fields |= {name: getattr(layer, name) for name in ("can_skip", "experts", "expert_units", "gate_bytes")}
        vectors = {name: upload_vector(runtime, getattr(layer, name)) for name in cls._fields if name not in fields}
        return cls(**fields, **vectors)


class DeviceLayer(NamedTuple):
    """The tensors that a layer's operations name."""

    matrices: dict[str, DeviceMatrix]
    vectors: dict[str, Array]
    ffn: DeviceFeedForward

    @property
    def fixed_bytes(self) -> int:
        """What every token reads, whatever its zeros."""
        return self.ffn.gate_bytes + sum(each.nbytes for each in self.matrices.values() if not each.input_major)

    @classmethod
    def upload(cls, runtime: Runtime, operations: list[Operation], parts: dict[str, Any]) -> "DeviceLayer":
        """Copy one layer to the device. ``parts`` has its tensors by `TensorSpec.part`."""
        matrices, left = {}, dict(parts)
        for operation in operations:
            match operation:
                case BeginBlock(_, name, bias):
                    gain = parts[name] if name and not bias else None
                case Project(matrix=name):
                    matrices[name] = DeviceMatrix.upload(runtime, left.pop(name), gain)
                case FeedForward(config):
                    ffn = DeviceFeedForward.upload(runtime, FeedForwardWeights.read(config, left.pop), gain)
        return cls(matrices, {name: upload_vector(runtime, vector) for name, vector in left.items()}, ffn)
