"""A model's weights as views of one buffer, so that the optimiser is one loop."""

import math
from collections.abc import Callable, Mapping
from dataclasses import replace

import numpy as np

from castref.train.network.thinning import Thinning
from castref.train.ops.activations import Array
from castref.train.ops.plain import Ops
from castref_engine.checkpoint.base import Checkpoint, Tensor
from castref_engine.checkpoint.formats import GroupedFormat, WeightFormat
from castref_engine.config import ModelConfig
from castref_engine.memory import round_up
from castref_engine.tensors import TensorSpec

_ALIGNMENT = 64  # elements


class Views(dict[str, Array]):
    def layer(self, index: int) -> dict[str, Array]:
        prefix = f"layers.{index}."
        return {name.removeprefix(prefix): view for name, view in self.items() if name.startswith(prefix)}


class Parameters:
    """The buffer holds the layers' matrices, then the gains, then the embedding and the head.

    So whatever is trained is one run from its start. Thresholds have no gradient, and are kept apart.
    """

    def __init__(
        self,
        ops: Ops,
        config: ModelConfig,
        read: Callable[[str], np.ndarray],
        formats: Mapping[str, WeightFormat] | None = None,
    ) -> None:
        """With a format for each matrix, the forward pass sees them quantised, and gradients pass straight through."""
        self.ops, self.config, self._formats = ops, config, formats
        self._places: dict[TensorSpec, int] = {}
        size, ends = 0, [0, 0, 0]
        for spec in sorted((spec for spec in config.tensors.values() if spec.trained), key=_section):
            self._places[spec] = size
            size = ends[_section(spec)] = size + round_up(spec.size, _ALIGNMENT)
        self.matrices_end, self.gains_end, _ = ends
        self.values = ops.xp.zeros(size, ops.dtype)
        self.master = self.views(self.values)
        for name, view in self.master.items():
            view[...] = ops.xp.asarray(read(name))
        thresholds = [read(f"layers.{layer}.threshold") for layer in range(config.n_layers)]
        self.thresholds = ops.xp.asarray(np.stack(thresholds), ops.dtype)  # (layers, H)
        self.thinning = Thinning(ops, config, read)

        # What the forward pass reads: gains as they are, and matrices in the products' type.
        same = ops.operand_dtype == ops.dtype and not self._formats
        self._operands = self.values if same else ops.xp.zeros(size, ops.operand_dtype)
        operands = self.views(self._operands)
        self.working = Views({name: view if view.ndim == 2 else self.master[name] for name, view in operands.items()})
        self.layers = [self.working.layer(index) for index in range(config.n_layers)]
        self.refresh(size)

    def views(self, buffer: Array) -> Views:
        """Named views of a buffer that is laid out like `values`, as far as it reaches."""
        places = [(spec, start) for spec, start in self._places.items() if start < len(buffer)]
        return Views({spec.name: buffer[start : start + spec.size].reshape(spec.shape) for spec, start in places})

    def stacks(self, buffer: Array) -> dict[TensorSpec, Array]:
        """For each matrix of the first layer, a (layers, rows, columns) view of every layer's in such a buffer."""
        by_layer = buffer[: self.matrices_end].reshape(self.config.n_layers, -1)
        return {
            spec: by_layer[:, start : start + spec.size].reshape(-1, *spec.shape)
            for spec, start in self._places.items()
            if spec.layer == 0 and spec.is_matrix
        }

    def refresh(self, size: int) -> None:
        """Bring `working` up to date after a change to the first ``size`` of `values`."""
        if self._formats:
            for name, format in self._formats.items():
                if self._places[self.config.tensors[name]] >= size:
                    continue
                if isinstance(format, GroupedFormat):
                    self.ops.quantise(self.master[name], format, self.working[name])
                else:
                    self.ops.operand(self.master[name], self.working[name])
        elif self._operands is not self.values:
            self.ops.operand(self.values[:size], self._operands[:size])

    def layer(self, index: int) -> Mapping[str, Array]:
        return self.layers[index]

    def embed(self, tokens: Array) -> Array:
        return self.ops.wide(self.working["embedding"][tokens])

    def matrix_rms(self) -> float:
        return math.sqrt(float(self.ops.square_sums(self.values[None, : self.matrices_end])[0]) / self.matrices_end)

    def as_checkpoint(self, like: Checkpoint) -> Checkpoint:
        """These weights, with the format and the tokenizer of ``like``."""

        arrays = self.master | self.thinning.tensors()
        arrays |= {f"layers.{layer}.threshold": row for layer, row in enumerate(self.thresholds)}

        def source(name: str) -> Tensor:
            return self.ops.to_host(arrays[name]).astype(np.float32, copy=False)

        return replace(like, config=self.config, source=source)


def _section(spec: TensorSpec) -> int:
    """The part of the buffer that a tensor lies in: 0 for a layer's matrix, 1 for a vector, and 2 for the rest."""
    if not spec.is_matrix:
        return 1
    return 2 if spec.layer is None else 0
