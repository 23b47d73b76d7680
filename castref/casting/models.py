"""The models that a cast works with: those that it reads, and the student that it is making."""

from collections.abc import Mapping
from dataclasses import replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from castref.casting.level import Level, SiteArrays
from castref.casting.presets import Preset
from castref.text.tokenizer import Tokenizer
from castref.train.network.frozen import FrozenMatrices, FrozenWeights, plain_operand
from castref.train.network.parameters import Parameters
from castref.train.network.transformer import Network
from castref.train.ops.activations import Array
from castref.train.run import Run
from castref.train.trainer import Plan
from castref_engine.checkpoint.base import Checkpoint, Tensor
from castref_engine.checkpoint.formats import Matrix
from castref_engine.interface import Decoder


class FrozenModel:
    """A model that no stage changes. Each way of running it takes memory only once it is used."""

    def __init__(self, run: Run, checkpoint: Checkpoint) -> None:
        self.run, self.checkpoint, self.config, self.device = run, checkpoint, checkpoint.config, run.ops.device
        self.matrices = FrozenMatrices(run.ops, checkpoint)

    @cached_property
    def tokenizer(self) -> Tokenizer:
        return Tokenizer(self.checkpoint.text, self.config.vocab_size)

    @cached_property
    def network(self) -> Network:
        return Network(FrozenWeights(self.run.ops, self.config, self.matrices, self.checkpoint.read_float))

    @cached_property
    def decoder(self) -> Decoder:
        return self.run.open_model(self.checkpoint).decoder

    def close_decoder(self) -> None:
        vars(self).pop("decoder", None)

    def make_room(self) -> None:
        """Free what the network's passes took. A card keeps the weights, since later stages need them beside theirs."""
        if not self.run.ops.holds_frozen_weights:
            vars(self).pop("network", None)
            self.matrices = FrozenMatrices(self.run.ops, self.checkpoint)
        self.run.ops.release()


class Models(NamedTuple):
    """Two or all of these are one object, where they are one model."""

    source: FrozenModel  # that the cast starts from
    teacher: FrozenModel  # that it learns from
    original: FrozenModel  # the teacher as it is stored, which writes the sampled text


class Student:
    """A model's frozen matrices, as far as quantised ones have not replaced them, with thresholds and new vectors."""

    def __init__(self, base: FrozenModel, like: Checkpoint, at_zero: SiteArrays | None, level: float) -> None:
        """``like`` has the config and the formats to write. With no ``at_zero``, the base's thresholds are level 0."""
        self.source, self.like, ops = base.checkpoint, like, base.run.ops
        self.quantised: dict[str, Tensor] = {}  # matrices and the low-bit head, as they will be stored
        quantised, held = self.quantised, dict[str, Array]()

        def operand(name: str) -> Array:  # not a method, or a cycle would keep the weights alive
            if name in held:
                return held[name]
            if not isinstance(matrix := quantised.get(name), Matrix):
                return base.matrices(name)
            widened = plain_operand(ops, matrix)
            if ops.holds_frozen_weights:
                held[name] = widened
            return widened

        def first_vector(name: str) -> np.ndarray:
            if name in base.config.tensors:
                return base.checkpoint.read_float(name)
            return np.zeros(like.config.tensors[name].shape, np.float32)

        self.network = Network(FrozenWeights(ops, like.config, operand, first_vector))
        at_zero = self.network.parameters.sparsifier.thresholds if at_zero is None else at_zero
        self.level = Level(self.network, at_zero, like.source_weights, base.run.world)
        self.level.set(level)

    def keep(self, tensors: Mapping[str, Tensor]) -> None:
        """Use these in place of the source's from now on."""
        self.quantised.update(tensors)
        self.network.parameters.forget_layer()

    def as_checkpoint(self, casting: Mapping[str, Any]) -> Checkpoint:
        """The model as it is now."""
        weights, to_host, read = self.network.parameters, self.network.ops.to_host, self.source.read_float
        vectors = weights.views(weights.values) | weights.sparsifier.tensors()
        own = self.quantised | {name: to_host(view).astype(np.float32) for name, view in vectors.items()}
        return replace(self.like, source=lambda name: own[name] if name in own else read(name), casting=casting)


def open_models(run: Run, preset: Preset) -> Models:
    source, stored = FrozenModel(run, preset.source), preset.teacher.checkpoint
    original = source if stored is preset.source else FrozenModel(run, stored)
    return Models(source, source if preset.own_teacher else original, original)


def trainable_student(run: Run, preset: Preset, plan: Plan) -> Network:
    """The source's weights in the student's config. A new gate starts at zero, to be fitted."""
    config, source, like, recipe = preset.config, preset.source, preset.trained, preset.recipe
    quantised = like.format.quantised and plan.steps > 0  # so that the passes see what will be stored
    formats = {name: like.format_of(name) for name, spec in config.tensors.items() if spec.is_matrix and quantised}

    def read(name: str) -> np.ndarray:
        if name not in source.config.tensors:
            return np.zeros(config.tensors[name].shape, np.float32)
        return source.matrix(name, run.ops.xp).values() if config.tensors[name].is_matrix else source.read_float(name)

    student = Network(Parameters(run.ops, config, read, formats, run.world))
    if preset.new_gate or (recipe.activation is not None and recipe.control != "threshold"):
        student.parameters.thresholds[:] = 0
    return student
