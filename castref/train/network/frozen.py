"""Weights whose matrices are not trained. They stay as they are stored, and are dequantised a layer at a time."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from functools import partial

import numpy as np

from castref.train.network.parameters import Views
from castref.train.network.sparsity import Sparsifier
from castref.train.network.stacks import stacked
from castref.train.ops.activations import Array
from castref.train.ops.plain import Ops
from castref_engine.checkpoint.base import Checkpoint
from castref_engine.checkpoint.formats import Matrix
from castref_engine.config import ModelConfig
from castref_engine.tensors import Role

_LARGEST_HELD = 1 << 26  # values of an embedding or a head that the CPU holds dequantised
_VALUES_AT_ONCE = 1 << 24


class StoredRows:
    """Stands for a large embedding or head, which is read for each use, and dequantised a piece at a time."""

    def __init__(self, ops: Ops, checkpoint: Checkpoint, name: str) -> None:
        self._ops, self._read, self._rows = ops, partial(checkpoint.matrix, name), partial(checkpoint.rows, name)
        self._height, self._width = checkpoint.config.tensors[name].shape

    def __getitem__(self, rows: np.ndarray | slice) -> Array:
        return self._ops.dequantise(self._rows(np.arange(self._height)[rows]))

    def _pieces(self) -> Iterator[tuple[slice, Array]]:
        matrix, step = self._read(), max(1, _VALUES_AT_ONCE // self._width)
        for start in range(0, self._height, step):
            rows = slice(start, start + step)
            yield rows, self._ops.dequantise(replace(matrix, data=matrix.data[rows]))

    def spread(self, x: Array) -> Array:
        """``x @ matrix.T``."""
        out = np.empty((len(x), self._height), self._ops.dtype)
        for rows, piece in self._pieces():
            out[:, rows] = self._ops.matmul(x, piece.T)
        return out

    def collect(self, h: Array) -> Array:
        """``h @ matrix``."""
        out = np.zeros((len(h), self._width), self._ops.dtype)
        for rows, piece in self._pieces():
            self._ops.matmul(np.ascontiguousarray(h[:, rows]), piece, out)
        return out


class FrozenMatrices:
    """A checkpoint's matrices as operands. On the CPU, those of the layers are read from its file for each use."""

    def __init__(self, ops: Ops, checkpoint: Checkpoint) -> None:
        self._ops, self._checkpoint = ops, checkpoint
        self._held: dict[str, Array] = {}

    def __call__(self, name: str) -> Array:
        if name in self._held:
            return self._held[name]
        spec = self._checkpoint.config.tensors[name]
        if (
            spec.role in (Role.EMBEDDING, Role.HEAD, Role.POSITIONS)
            and spec.size > _LARGEST_HELD
            and not self._ops.holds_frozen_weights
        ):
            operand = StoredRows(self._ops, self._checkpoint, name)
        else:
            operand = plain_operand(self._ops, self._checkpoint.matrix(name, self._ops.xp))
        if spec.layer is None or self._ops.holds_frozen_weights:
            self._held[name] = operand
        return operand


def plain_operand(ops: Ops, matrix: Matrix) -> Array:
    """A stored matrix as an operand of its plain shape."""
    operand = matrix.orientation.to_plain(ops.dequantise(matrix))
    return ops.xp.ascontiguousarray(operand) if ops.holds_frozen_weights else operand


class FrozenWeights:
    """What a `Network` runs on in place of `Parameters`. The gains and the biases are views of one buffer."""

    def __init__(
        self, ops: Ops, config: ModelConfig, matrices: Callable[[str], Array], read: Callable[[str], np.ndarray]
    ) -> None:
        """``matrices`` gives operands by name, and ``read`` the values of the vectors."""
        self.ops, self.config, self._matrices = ops, config, matrices
        self._vectors = [spec for spec in config.tensors.values() if spec.trained and not spec.is_matrix]
        self.values = ops.xp.asarray(np.concatenate([read(spec.name) for spec in self._vectors]), ops.dtype)
        self.working = self.views(self.values)
        for spec in config.tensors.values():
            if spec.is_end:
                self.working[spec.name] = matrices(spec.name)
        self.thresholds = ops.xp.asarray(stacked(config, "threshold", read), ops.dtype)  # (layers, widest H)
        self.sparsifier = Sparsifier(ops, config, read)
        self._latest: tuple[int, Mapping[str, Array]] | None = None

    @classmethod
    def of(cls, ops: Ops, checkpoint: Checkpoint) -> "FrozenWeights":
        return cls(ops, checkpoint.config, FrozenMatrices(ops, checkpoint), checkpoint.read_float)

    def views(self, buffer: Array) -> Views:
        """Named views of a buffer that is laid out like `values`."""
        views, start = Views(), 0
        for spec in self._vectors:
            views[spec.name] = buffer[start : start + spec.size]
            start += spec.size
        return views

    def layer(self, index: int) -> Mapping[str, Array]:
        """One layer's tensors. Only the latest layer is kept."""
        if self._latest is None or self._latest[0] != index:
            self.forget_layer()  # first, so that the new one can take its memory
            specs = [spec for spec in self.config.layer_tensors(index) if spec.trained]
            parts = {s.part: self._matrices(s.name) if s.is_matrix else self.working[s.name] for s in specs}
            self._latest = index, parts
        return self._latest[1]

    def forget_layer(self) -> None:
        """Call this when a matrix has changed."""
        self._latest = None
