"""A model's weights as views of one buffer, so that the optimiser is one loop."""

import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import groupby

import numpy as np

from castref.train.network.sparsity import Sparsifier
from castref.train.network.split import Split
from castref.train.network.stacks import stacked, unstacked
from castref.train.ops.activations import Array
from castref.train.ops.plain import Ops
from castref_engine.checkpoint.base import Checkpoint, Tensor
from castref_engine.checkpoint.formats import WeightFormat
from castref_engine.config import ModelConfig
from castref_engine.memory import round_up
from castref_engine.tensors import TensorSpec
from castref_engine.world import ALONE, World

_ALIGNMENT = 64  # elements


class Views(dict[str, Array]):
    """Tensors or their gradients by name, as views of one buffer."""

    def layer(self, index: int) -> dict[str, Array]:
        prefix = f"layers.{index}."
        return {name.removeprefix(prefix): view for name, view in self.items() if name.startswith(prefix)}

    def finish_layer(self, index: int) -> None:
        """Called on a gradient once a pass has added all of that layer's."""


class Parameters:
    """The buffer holds the layers' matrices, then the gains, then the embedding and the head.

    So whatever is trained is one run from its start. Thresholds have no gradient, and are kept apart.

    In a world of several ranks, `values` and `master` have only this rank's layers' matrices, while `working` has
    all. Every rank must then make the same calls of `refresh`, `matrix_rms` and `as_checkpoint`.
    """

    def __init__(
        self,
        ops: Ops,
        config: ModelConfig,
        read: Callable[[str], np.ndarray],
        formats: Mapping[str, WeightFormat] | None = None,
        world: World = ALONE,
    ) -> None:
        """With a format for each matrix, the forward pass sees them quantised, and gradients pass straight through."""
        self.ops, self.config, self._formats = ops, config, formats
        specs = sorted((spec for spec in config.tensors.values() if spec.trained), key=_section)
        self._layer_layouts = [
            _lay_out(spec for spec in config.layer_tensors(layer) if spec.is_matrix) for layer in range(config.n_layers)
        ]
        self.split = split = Split(ops, world, [size for _, size in self._layer_layouts])
        self._whole_places, whole_size = _lay_out(specs)
        self._places, size = _lay_out(spec for spec in specs if _section(spec) or spec.layer in split.own)
        self.matrices_end = split.own_size
        self.gains_end = self.matrices_end + _lay_out(spec for spec in specs if _section(spec) == 1)[1]
        self.values = ops.xp.zeros(size, ops.dtype)
        self.master = self.views(self.values)
        for name, view in self.master.items():
            view[...] = ops.xp.asarray(read(name))
        self.thresholds = ops.xp.asarray(stacked(config, "threshold", read), ops.dtype)  # (layers, widest H)
        self.sparsifier = Sparsifier(ops, config, read)

        # What the forward pass reads: gains as they are, and matrices in the products' type.
        same = ops.operand_dtype == ops.dtype and not self._formats and world.size == 1
        self._operands = self.values if same else ops.xp.zeros(whole_size, ops.operand_dtype)
        operands = _views(self._whole_places, self._operands)
        self.working = Views({name: view if view.ndim == 2 else self.master[name] for name, view in operands.items()})
        self.layers = [self.working.layer(index) for index in range(config.n_layers)]
        self.refresh(size)

    def views(self, buffer: Array) -> Views:
        """Named views of a buffer that is laid out like `values`, as far as it reaches."""
        return _views(self._places, buffer)

    def gradient(self, buffer: Array) -> Views:
        """Like `views`, but a pass that adds to these sends other ranks the gradients of their layers."""
        if self.split.world.size == 1:
            return self.views(buffer)
        return _SplitGradient(self, buffer, [places for places, _ in self._layer_layouts])

    def stacks(self, buffer: Array) -> Iterator[tuple[TensorSpec, Array]]:
        """(layers, rows, columns) views of such a buffer: one for each matrix of each run of like layers."""
        start = 0
        for _, run in groupby(self.split.own, lambda layer: self.config.layers[layer]):
            first, *others = run
            places, size = self._layer_layouts[first]
            by_layer = buffer[start : start + (1 + len(others)) * size].reshape(-1, size)
            start += by_layer.size
            for spec, place in places.items():
                yield spec, by_layer[:, place : place + spec.size].reshape(-1, *spec.shape)

    def refresh(self, size: int) -> None:
        """Bring `working` up to date after a change to the first ``size`` of `values`, which has all the matrices."""
        split = self.split
        if self._formats:
            for name, format in self._formats.items():
                if self._places.get(self.config.tensors[name], size) >= size:
                    continue
                if format.quantised:
                    self.ops.quantise(self.master[name], format, self.working[name])
                else:
                    self.ops.operand(self.master[name], self.working[name])
        elif self._operands is not self.values:
            matrices, rest = self.values[: self.matrices_end], self.values[self.matrices_end : size]
            self.ops.operand(matrices, self._operands[split.own_span])
            self.ops.operand(rest, self._operands[split.whole_size :][: len(rest)])
        split.exchange(self._operands)

    def layer(self, index: int) -> Mapping[str, Array]:
        return self.layers[index]

    def square_sum(self, buffer: Array) -> float:
        """The sum of the squares of a buffer that is laid out like `values`, with the other ranks' layers."""

        def of(values: Array) -> float:
            return float(self.ops.square_sums(values[None])[0]) if len(values) else 0.0

        if self.split.world.size == 1:
            return of(buffer)
        return sum(self.split.world.gather(of(buffer[: self.matrices_end]))) + of(buffer[self.matrices_end :])

    def matrix_rms(self) -> float:
        return math.sqrt(self.square_sum(self.values[: self.matrices_end]) / self.split.whole_size)

    def as_checkpoint(self, like: Checkpoint) -> Checkpoint:
        """These weights, with the format and the tokenizer of ``like``."""
        whole = self.values if self.split.world.size == 1 else self.split.gather(self.values)
        arrays = _views(self._whole_places, whole) | self.sparsifier.tensors()
        arrays |= unstacked(self.config, "threshold", self.thresholds)

        def source(name: str) -> Tensor:
            return self.ops.to_host(arrays[name]).astype(np.float32, copy=False)

        return replace(like, config=self.config, source=source)


class _SplitGradient(Views):
    """The gradient of another rank's layer is kept only until the pass leaves that layer, so one buffer serves all."""

    def __init__(self, parameters: Parameters, buffer: Array, places: Sequence[Mapping[TensorSpec, int]]) -> None:
        super().__init__(parameters.views(buffer))
        self._split, self._buffer = parameters.split, buffer
        self._spare = parameters.ops.xp.zeros(self._split.largest_layer, buffer.dtype)
        self._spare_views = [_views(own, self._spare).layer(layer) for layer, own in enumerate(places)]

    def layer(self, index: int) -> dict[str, Array]:
        return self._spare_views[index] | super().layer(index)

    def finish_layer(self, index: int) -> None:
        self._split.add_up_at_owner(self._buffer, index, self._spare)
        if index not in self._split.own:
            self._spare[:] = 0


def _lay_out(specs: Iterable[TensorSpec]) -> tuple[dict[TensorSpec, int], int]:
    """Where each tensor starts in a buffer that holds them in turn, and its size."""
    places, size = {}, 0
    for spec in specs:
        places[spec] = size
        size += round_up(spec.size, _ALIGNMENT)
    return places, size


def _views(places: Mapping[TensorSpec, int], buffer: Array) -> Views:
    within = [(spec, start) for spec, start in places.items() if start < len(buffer)]
    return Views({spec.name: buffer[start : start + spec.size].reshape(spec.shape) for spec, start in within})


def _section(spec: TensorSpec) -> int:
    """The part of the buffer that a tensor lies in: 0 for a layer's matrix, 1 for a vector, and 2 for the rest."""
    if not spec.is_matrix:
        return 1
    return 2 if spec.layer is None else 0
