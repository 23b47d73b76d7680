"""The model that a light cast is making: the source's matrices, as far as they are not rounded yet, and new vectors."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from castref.train.network.frozen import FrozenMatrices, FrozenWeights, plain_operand
from castref.train.network.transformer import Network
from castref.train.ops.activations import Array
from castref.train.ops.plain import Ops
from castref_engine.checkpoint.base import Checkpoint, Tensor
from castref_engine.checkpoint.formats import INT8, GroupedFormat, Matrix, WeightFormat
from castref_engine.config import ModelConfig

_ROUGH_HEAD_GAIN = 16  # a vocabulary must be this many times the exact rows for two passes to pay


def light_checkpoint(source: Checkpoint, format: WeightFormat, thinned: bool, exact_rows: int) -> Checkpoint:
    """The config and the formats of a light cast of the source. It has no tensors to read yet."""
    quantised = isinstance(format, GroupedFormat)
    two_passes = quantised and 0 < _ROUGH_HEAD_GAIN * exact_rows <= source.config.vocab_size
    config = replace(
        source.config,
        qkv_bias=True,
        attention_out_bias=True,
        ffn_bias=True,
        thinned=thinned,
        first_unthinned=thinned,
        exact_rows=exact_rows if two_passes else None,
    )
    # A token reads one row of the embedding, so fewer bits there would cost quality and gain no speed.
    return replace(source, config=config, format=format, formats={"embedding": INT8} if quantised else {})


class Student:
    def __init__(self, ops: Ops, source: Checkpoint, matrices: FrozenMatrices, config: ModelConfig) -> None:
        """``matrices`` are the source's, which a teacher may share."""
        self.source, self._ops, self._source_matrices = source, ops, matrices
        self._config = config
        self.fitted: dict[str, Tensor] = {}  # rounded matrices and the rough head, as they will be stored
        self._held: dict[str, Array] = {}
        self.network = Network(FrozenWeights(ops, config, self._operand, self._first_vector))

    def _first_vector(self, name: str) -> np.ndarray:
        if name in self.source.config.tensors:
            return self.source.read_float(name)
        return np.zeros(self._config.tensors[name].shape, np.float32)

    def _operand(self, name: str) -> Array:
        if name in self._held:
            return self._held[name]
        matrix = self.fitted.get(name)
        if not isinstance(matrix, Matrix):
            return self._source_matrices(name)
        operand = plain_operand(self._ops, self._config.tensors[name], matrix)
        if self._ops.holds_frozen_weights:
            self._held[name] = operand
        return operand

    def keep(self, tensors: Mapping[str, Tensor]) -> None:
        """Use these in place of the source's from now on."""
        self.fitted |= tensors
        self.network.parameters.forget_layer()

    def as_checkpoint(self, like: Checkpoint, casting: Mapping[str, Any]) -> Checkpoint:
        """The model as it is now, with the config, the formats and the tokenizer of ``like``."""
        weights = self.network.parameters
        vectors = weights.views(weights.values) | weights.thinning.tensors()
        own = self.fitted | {name: self._ops.to_host(view).astype(np.float32) for name, view in vectors.items()}
        read = self.source.read_float
        return replace(like, source=lambda name: own[name] if name in own else read(name), casting=casting)
