"""The stage that measures a model on some text, and sums up what an error in each of its matrices costs."""

from collections.abc import Iterator, Mapping
from typing import NamedTuple

import numpy as np

from castref.casting.calibrate import Calibration, warn_of_unreached
from castref.casting.graded.measure import block_of, measure_batch
from castref.casting.graded.probe import Probe, fit_probes
from castref.casting.models import FrozenModel
from castref.casting.presets import Preset
from castref.data.sequences import batches
from castref.train.ops.plain import Ops
from castref.train.run import Run
from castref.train.store import Store
from castref_engine.config import ModelConfig
from castref_engine.tensors import TensorSpec

_PRIOR_TOKENS = 8  # at the layer's mean, that each expert is taken to have had beside its own


class Sensitivity(NamedTuple):
    """What errors in one matrix cost, in its stored shape. A cost times an error's square is twice the KL."""

    skipping: np.ndarray  # (rows,) the cost of an error in an entry
    by_column: np.ndarray  # (runs, columns) that of an error in a weight, for an entry of 1, is this times...
    by_row: np.ndarray  # (rows,) ...this
    first_entries: np.ndarray  # (rows,) the entries' squares at position 0; zeros if no row can be an outlier
    mean_square: np.ndarray  # (inputs,)
    probe: np.ndarray


class Sensitivities(NamedTuple):
    matrices: Mapping[str, Sensitivity]
    last_residual: np.ndarray  # (tokens, d_model), for the low-bit head


def measure(run: Run, preset: Preset, calibration: Calibration, model: FrozenModel) -> Sensitivities:
    store, config = run.store, model.config
    run.progress.stage("measuring for depths")
    if not store.has_stage("sensitivity"):
        count = _run_passes(run, preset, calibration, model)
        warn_of_unreached(store.array(f"measure.layers.{layer}.taken") for layer in range(config.n_layers))
        run.progress.stage("fitting the probes")
        probes = run.ops.map_matrices(lambda block: _probes(run.ops, *block), _blocks(run, config, count))
        probe_of = {name: probe for of_block in probes for name, probe in of_block.items()}
        arrays = {"last_residual": _joined(store, count, "last_residual")}
        for spec in _gradable(config):
            found = _sensitivity(store, config.layers[spec.layer or 0], spec, probe_of[spec.name])
            arrays |= {f"{spec.name}.{field}": each.astype(np.float32) for field, each in found._asdict().items()}
        store.put("sensitivity", dict(run.world.first(arrays)), replacing=("measure",))
        store.save()  # which also frees the tokens' features
    matrices = {
        spec.name: Sensitivity(*(store.array(f"sensitivity.{spec.name}.{field}") for field in Sensitivity._fields))
        for spec in _gradable(config)
    }
    return Sensitivities(matrices, store.array("sensitivity.last_residual"))


def _gradable(config: ModelConfig) -> list[TensorSpec]:
    return [spec for spec in config.tensors.values() if spec.gradable]


def _run_passes(run: Run, preset: Preset, calibration: Calibration, model: FrozenModel) -> int:
    """Add what the sequences show to the store's ``measure`` stage, as far as it lacks it. Returns the batches."""
    store, world, budget = run.store, run.world, calibration.budget
    sequences = [sequence for sequence in calibration.sequences[: budget.grading.sequences] if len(sequence) > 2]
    done, count = (
        int(store.number(f"measure.{n}")) if f"measure.{n}" in store else 0 for n in ("sequences", "batches")
    )
    left = batches(sequences[done:], budget.grading.micro_batch)
    while left:
        turn, left, found = left[: world.size], left[world.size :], None
        if world.rank < len(turn):
            seed = preset.options.seed, count + world.rank
            found = measure_batch(model.network, turn[world.rank], seed, budget.grading.recompute)
        for batch, (sums, by_token) in zip(turn, filter(None, world.gather(found)), strict=True):
            values = {name: each + (store.array(f"measure.{name}") if count else 0) for name, each in sums.items()}
            values |= {f"{count}.{name}": each for name, each in by_token.items()}
            done, count = done + len(batch), count + 1
            store.put("measure", {**values, "sequences": done, "batches": count})
            run.progress.advance(len(batch) / len(sequences))
    model.make_room()
    return count


def _joined(store: Store, count: int, name: str) -> np.ndarray:
    return np.concatenate([store.array(f"measure.{batch}.{name}") for batch in range(count)])


_Block = tuple[list[tuple[np.ndarray, np.ndarray]], np.ndarray, dict[str, np.ndarray]]


def _blocks(run: Run, config: ModelConfig, count: int) -> Iterator[_Block]:
    """For each block: its batches' normed inputs as codes and scales, the log sizes, and its matrices' importance."""
    store, names = run.store, dict[str, list[str]]()
    for spec in _gradable(config):
        names.setdefault(block_of(spec.layer or 0, spec.part), []).append(spec.name)
    for block in run.progress.each(list(names)):
        stems = [f"measure.{batch}.{block}" for batch in range(count)]
        inputs = [(store.array(f"{stem}.codes"), store.array(f"{stem}.scales")) for stem in stems]
        importance = {name: _joined(store, count, f"{name}.importance") for name in names[block]}
        yield inputs, _joined(store, count, f"{block}.log_sizes"), importance


def _probes(
    ops: Ops, inputs: list[tuple[np.ndarray, np.ndarray]], log_sizes: np.ndarray, importance: dict[str, np.ndarray]
) -> dict[str, Probe]:
    xp = ops.xp
    normed = np.concatenate([(xp.asarray(codes) - np.float32(128)) * xp.asarray(scales) for codes, scales in inputs])
    return dict(zip(importance, fit_probes(normed, log_sizes, np.stack(list(importance.values()))), strict=True))


def _sensitivity(store: Store, layer: ModelConfig, spec: TensorSpec, probe: Probe) -> Sensitivity:
    """``layer`` is the config of the matrix's layer."""
    tokens, experts = store.number("measure.tokens"), layer.n_experts

    def mean(part: str, statistic: str) -> np.ndarray:
        return store.array(f"measure.layers.{spec.layer}.{part}{statistic}").astype(np.float64) / tokens

    def gradient(part: str, kind: str) -> np.ndarray:
        return mean(part, f".{kind}_shares") * mean(part, f".{kind}_size")

    def where_taken(by_unit: np.ndarray) -> np.ndarray:
        """From a mean over all tokens to (experts, units) means over those that took the expert."""
        shares, prior = mean("taken", "")[:, None], _PRIOR_TOKENS / tokens
        usual = by_unit.mean() / max(shares.mean(), prior)
        return (by_unit.reshape(experts, -1) + prior * usual) / (shares + prior)

    skipping, output, inputs = gradient(spec.part, "entry"), gradient(spec.part, "output"), mean(spec.part, ".input")
    by_column = output[None]
    if spec.part == "gate":  # each expert has rows of its own for the inputs
        skipping, by_column = np.tile(skipping, experts) * layer.expert_units / layer.active_units, where_taken(output)
    elif spec.split:
        skipping, by_column = (
            where_taken(skipping).ravel(),
            np.tile(inputs if spec.part == "up" else output, (experts, 1)),
        )
    by_row = where_taken(gradient("down", "entry")).ravel() if spec.part == "up" else np.ones_like(skipping)
    if spec.part == "up" and (layer.experts or layer.up_activation):  # a weight or a slope lies before the product
        by_row *= output.sum() / (by_row @ mean("activation", "") + 1e-60)
    first = mean(spec.part, ".first_input") if spec.part in ("qkv", "down") else np.zeros_like(skipping)
    return Sensitivity(probe.gain * skipping, by_column, probe.gain * by_row, first, inputs, probe.stored)
