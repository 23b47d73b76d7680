"""Weights on the device, laid out as the kernels read them."""

from typing import Any, NamedTuple

import numpy as np

from castref_engine.checkpoint.formats import GROUP, GroupedFormat, Matrix
from castref_engine.config import Experts, ModelConfig, activation_codes
from castref_engine.feedforward import FeedForwardWeights
from castref_engine.memory import round_up
from castref_gpu.launch import THREADS, Launch
from castref_gpu.records import Array, Fields
from castref_gpu.runtime import Runtime
from castref_gpu.widening import FORMAT_OF_BITS, least_bits, matrix_bytes


class DeviceMatrix(NamedTuple):
    data: Array  # (rows, stride) bytes
    bits: int
    size: int  # the columns that are not padding
    nbytes: int  # likewise

    @classmethod
    def upload(cls, runtime: Runtime, matrix: Matrix, bits: int = 0, runs: int = 0) -> "DeviceMatrix":
        """Copy a matrix to the device, in ``bits`` or more. ``runs`` is its `TensorSpec.transposed_runs`."""
        bits = max(bits, _least_bits(matrix, runs))
        if runs or FORMAT_OF_BITS[bits] is not matrix.format:
            return cls._converted(runtime, matrix, bits, runs)
        rows, stride = matrix.data.view(np.uint8), _stride(bits, matrix.columns)
        parts = [rows]
        if isinstance(matrix.format, GroupedFormat):
            parts = [part.view(np.uint8) for part in reversed(matrix.format.unpack(rows, matrix.columns))]
        if len(parts) > 1 or stride > rows.shape[1]:
            rows = np.concatenate([*parts, np.zeros((len(rows), stride - rows.shape[1]), np.uint8)], axis=1)
        return cls(runtime.xp.array(rows), bits, matrix.columns, matrix.nbytes)

    @classmethod
    def _converted(cls, runtime: Runtime, matrix: Matrix, bits: int, runs: int) -> "DeviceMatrix":
        """A kernel does the work, since NumPy is slow to unpack and transpose a large model."""
        format, (rows, columns) = matrix.format, matrix.shape
        out_rows, out_columns = (runs * columns, rows // runs) if runs else (rows, columns)
        out = runtime.xp.zeros((out_rows, _stride(bits, out_columns)), np.uint8)
        stored = runtime.xp.array(np.ascontiguousarray(matrix.data).view(np.uint8))
        arguments = {
            "stored": stored,
            "stored_stride": stored.shape[1],
            "stored_bits": format.bits if isinstance(format, GroupedFormat) else 8 * format.dtype.itemsize,
            "column_scales": upload_vector(runtime, matrix.column_scales),
            "rows": rows,
            "columns": columns,
            "runs": runs,
            "out": out,
            "out_stride": out.shape[1],
        }
        threads = min(THREADS, runtime.max_threads)
        runtime.launch(Launch("convert.convert", bits, 4 * runtime.multiprocessors, threads, arguments))
        return cls(out, bits, out_columns, matrix_bytes(FORMAT_OF_BITS[bits], out_rows, out_columns))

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


def _least_bits(matrix: Matrix, runs: int) -> int:
    return least_bits(matrix.format, runs > 0, matrix.column_scales is not None)


def _stride(bits: int, columns: int) -> int:
    return round_up(matrix_bytes(FORMAT_OF_BITS[bits], 1, round_up(columns, GROUP)), 16)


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
    gate: DeviceMatrix  # with a row for each unit, also in a thinned layer
    up: DeviceMatrix | None
    down: DeviceMatrix
    activation: int  # as the kernels' enum
    up_activation: int
    gate_v: DeviceMatrix | None
    can_skip: bool
    router: DeviceMatrix | None
    experts: Experts | None
    expert_units: int
    threshold: Array
    gate_gain: Array  # this and the rest may be None
    gate_bias: Array
    up_bias: Array
    down_bias: Array
    input_threshold: Array
    activation_threshold: Array
    product_threshold: Array

    @classmethod
    def upload(cls, runtime: Runtime, layer: FeedForwardWeights, bits: int = 0) -> "DeviceFeedForward":
        """Copy a layer to the device, with the gate, ``up`` and ``down`` in one format, of ``bits`` or more."""
        gate_runs = len(layer.gate.data) // layer.down.columns if layer.thinned and not layer.gate_v else 0
        units = {"gate": (layer.gate, gate_runs), "down": (layer.down, 0)} | ({"up": (layer.up, 0)} if layer.up else {})
        bits = max(bits, *(_least_bits(matrix, runs) for matrix, runs in units.values()))
        fields: dict[str, Any] = {
            name: DeviceMatrix.upload(runtime, matrix, bits, runs) for name, (matrix, runs) in units.items()
        }
        fields.setdefault("up", None)
        fields["activation"], fields["up_activation"] = activation_codes(layer.activation, layer.up_activation)
        fields["gate_v"] = layer.gate_v and DeviceMatrix.upload(runtime, layer.gate_v, runs=1 if layer.thinned else 0)
        fields["router"] = layer.router and DeviceMatrix.upload(runtime, layer.router)
        fields |= {"can_skip": layer.can_skip, "experts": layer.experts, "expert_units": layer.expert_units}
        vectors = {name: upload_vector(runtime, getattr(layer, name)) for name in cls._fields if name not in fields}
        return cls(**fields, **vectors)

    @property
    def gate_bytes(self) -> int:
        """What every token reads: a router, or the whole gate, even if its input is thinned."""
        if self.router:
            return self.router.nbytes
        return self.gate.nbytes + (self.gate_v.nbytes if self.gate_v else 0)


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
    def upload(cls, runtime: Runtime, config: ModelConfig, parts: dict[str, Any], unit_bits: int) -> "DeviceLayer":
        """Copy one layer to the device. ``config`` is its own, and ``parts`` has its tensors by `TensorSpec.part`."""
        runs = {spec.part: spec.transposed_runs for spec in config.layer_tensors(0)}
        fields: dict[str, Any] = {
            name: DeviceMatrix.upload(runtime, parts[name], runs=runs[name]) for name in ("qkv", "attention_out")
        }
        fields["ffn"] = DeviceFeedForward.upload(runtime, FeedForwardWeights.read(config, parts.__getitem__), unit_bits)
        return cls(
            **fields, **{name: upload_vector(runtime, parts.get(name)) for name in cls._fields if name not in fields}
        )
