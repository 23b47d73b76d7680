"""The stage that quantises a model a layer at a time, on the inputs that each matrix really gets."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from castref.casting.budget import quantising_batch
from castref.casting.calibrate import Calibration
from castref.casting.gptq import Hessian, quantise_input_major, quantise_output_major
from castref.casting.head import quantise_ends
from castref.casting.models import Student
from castref.casting.presets import Preset
from castref.casting.thresholds import Thresholds
from castref.casting.train import Trained
from castref.data.sequences import batches
from castref.train.ops.activations import Array
from castref.train.ops.plain import Ops
from castref.train.run import Run
from castref_engine.checkpoint.base import Checkpoint, Tensor
from castref_engine.checkpoint.formats import F32, INT8, GroupedFormat, Matrix
from castref_engine.config import ModelConfig
from castref_engine.tensors import Role, TensorSpec
from castref_engine.world import World

_LONGEST_RUN = 8192  # of inputs. The work grows with its cube, and a short text says little of so many pairs
_LONGEST_INPUT = 3.0  # times the usual length. Attention's sinks are far longer, and would be all that counts


def quantise(run: Run, preset: Preset, calibration: Calibration, trained: Trained, thresholds: Thresholds) -> Student:
    """The model with those thresholds, in their format."""
    store, budget, result = run.store, calibration.budget, preset.result(thresholds.format)
    student = Student(trained.model, result, thresholds.at_zero, thresholds.level)
    if not result.format.quantised:
        return student
    run.progress.stage("quantising")
    names: dict[int | None, list[str]] = {}
    for spec in result.config.tensors.values():
        if spec.quantised or spec.role is Role.LOW_BIT_HEAD:
            names.setdefault(spec.layer, []).append(spec.name)
    if "quantise.embedding" not in store:  # which comes last
        head_only = result.format is INT8 and not preset.trains  # only the low-bit head is calibrated
        sequences = calibration.sequences[: budget.importance if head_only else budget.quantising]
        own = batches(sequences, quantising_batch(budget.plan, run.ops.device), run.world)
        quantiser = Quantiser(student, result, own, preset.calibrated_recipe.damping, run.world)
        for layer in run.progress.each(range(result.config.n_layers)):
            if f"quantise.{names[layer][0]}" in store:
                quantiser.pass_layer(layer)
            else:
                store.put("quantise", quantiser.quantise_layer(layer))
            student.keep(store.tensors("quantise", result, names[layer]))
        run.ops.release()
        store.put("quantise", quantiser.quantise_ends())
    student.keep(store.tensors("quantise", result, [name for each in names.values() for name in each]))
    return student


class Quantiser:
    def __init__(
        self, student: Student, result: Checkpoint, batches: Sequence[np.ndarray], damping: float, world: World
    ) -> None:
        """``result`` has the formats to quantise to, and ``batches`` are this rank's (B, T + 1) tokens."""
        self._student, self._result, self._damping, self._world = student, result, damping, world
        self._network, self._ops = student.network, student.network.ops
        self._streams = [self._network.embed(self._ops.xp.asarray(batch[:, :-1])) for batch in batches]

    def quantise_layer(self, layer: int) -> dict[str, Tensor]:
        """Pass the text through the next layer, and return its matrices as they will be stored."""
        specs = [spec for spec in self._result.config.layer_tensors(layer) if spec.quantised]
        # At 8 bits, calibration has nothing to gain.
        hessians = self.pass_layer(layer, [spec for spec in specs if self._result.format_of(spec.name) is not INT8])
        return {spec.name: self._quantise(spec, hessians.pop(spec.part, None)).on(np) for spec in specs}

    def pass_layer(self, layer: int, specs: Sequence[TensorSpec] = ()) -> dict[str, Array]:
        """Pass the text through the next layer, sparsified but not yet quantised.

        Returns those matrices' Hessians: for each run of n inputs, the (n, n) sums of their products.
        """
        ops, hessians = self._ops, {}
        for spec in specs:
            inputs = spec.shape[0 if spec.kind.by_input else 1]
            runs = _runs_of_units(self._network.config.layers[layer]) if spec.kind.by_input else 1
            hessians[spec.part] = ops.xp.zeros((runs, inputs // runs, inputs // runs), ops.dtype)
        for index, stream in enumerate(self._streams):
            self._streams[index], passed = self._network.layer(layer, stream)
            seen = passed.inputs
            for part, totals in hessians.items():
                for x, total in zip(np.split(_shortened(ops, seen[part]), len(totals), axis=1), totals, strict=True):
                    x = ops.operand(ops.xp.ascontiguousarray(x))
                    ops.matmul(x.T, x, total)
        for totals in hessians.values():
            self._world.add_up(totals)
        return hessians

    def quantise_ends(self) -> dict[str, Tensor]:
        """The embedding, the head and any low-bit head, once the text has passed every layer."""
        source, residuals = self._student.source, [stream.x for stream in self._streams]
        return quantise_ends(self._network, source, self._result, residuals, self._damping, self._world)

    def _quantise(self, spec: TensorSpec, hessians: Array | None) -> Matrix:
        format, orientation, _, column_scaled, *_ = self._result.storage(spec.name)
        # First, since a factorisation takes the most memory.
        calibrations = [] if hessians is None else [Hessian.of(self._ops, each, self._damping) for each in hessians]
        weights = self._student.source.matrix(spec.name, self._ops.xp).values()
        if not calibrations:
            return Matrix.encode(weights, F32, orientation).to(format, column_scaled)
        assert isinstance(format, GroupedFormat)
        if not orientation.input_major:
            return quantise_output_major(self._ops, weights, calibrations[0], format)
        calibrations *= orientation.transposed_runs or 1  # the experts' gates all read the same input
        matrix = quantise_input_major(self._ops, orientation.to_stored(weights), calibrations, format, column_scaled)
        return replace(matrix, orientation=orientation)


def _runs_of_units(config: ModelConfig) -> int:
    """How many equal runs of `down`'s rows are quantised apart: each expert's, cut shorter where they divide evenly."""
    fewest = -(-config.expert_units // _LONGEST_RUN)
    cuts = next((count for count in range(fewest, 2 * fewest) if config.expert_units % count == 0), 1)
    return config.n_experts * cuts


def _shortened(ops: Ops, operand: Array) -> Array:
    """(N, entries) inputs as floats, with the longest scaled down."""
    x = ops.wide(operand)
    lengths = np.sqrt(np.square(x).sum(axis=1, keepdims=True)) + 1e-30
    usual = np.exp(np.log(lengths + 1e-6 * lengths.mean()).mean())  # a geometric mean, which the sinks hardly move
    return x * np.minimum(_LONGEST_INPUT * usual / lengths, 1)
