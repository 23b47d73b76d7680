"""The stage that turns each matrix into planes, and gives each entry its three thresholds.

An entry x takes the depth with the least ``x^2 * harm + depth_scale^2 * bits``. Harm is in nats, and bits are for each
weight of the model, times `PLANE_COSTS`. So the square of the depth scale is about the KL that one more bit would save.
"""

import zlib
from dataclasses import replace

import numpy as np

from castref.casting.graded.curve import PLANE_COSTS
from castref.casting.graded.sensitivity import Sensitivities, Sensitivity
from castref.casting.head import quantise_ends
from castref.casting.presets import Preset
from castref.casting.train import Trained
from castref.train.ops.activations import Array
from castref.train.run import Run
from castref_engine.arrays import module_of, on_host, row_pieces, sum_products
from castref_engine.checkpoint.base import Checkpoint, Tensor
from castref_engine.checkpoint.formats import GRADED, Matrix, choose_column_scales
from castref_engine.checkpoint.graded import DEPTHS, ERRORS, GradedStorage, GradedWeights
from castref_engine.world import ALONE

_SHARED_COST = 0.02  # of the median column's, for every column: one that the text hardly used still matters
_DOWN_BITS = 2.0  # about what a live unit reads of each weight of its row of `down`
_NEVER = 1e30  # the threshold of a depth that gains nothing
_VALUES_AT_ONCE = 1 << 18


def quantise(run: Run, preset: Preset, trained: Trained, measured: Sensitivities) -> Checkpoint:
    """The graded model, at full depth. Its tensors are in memory."""
    run.progress.stage("quantising")
    like, model = replace(preset.result(GRADED), casting=trained.record | {"dtype": GRADED.name}), trained.model
    source, residual = model.checkpoint, measured.last_residual
    streams = [run.ops.xp.asarray(part) for part in np.split(residual, range(1024, len(residual), 1024))]
    tensors = quantise_ends(model.network, source, like, streams, preset.calibrated_recipe.damping, ALONE)
    model.make_room()

    def convert(read: tuple[str, Matrix]) -> Tensor:
        (name, matrix), storage = read, like.storage(read[0])
        if not isinstance(storage, GradedStorage):
            return matrix.to(storage.format).on(np)
        same = matrix.orientation == storage.orientation
        stored = matrix.decode() if same else storage.orientation.to_stored(matrix.values())
        seed = preset.options.seed, zlib.crc32(name.encode())
        return grade(stored, measured.matrices[name], storage, like.source_weights, np.random.default_rng(seed))

    names = [spec.name for spec in like.config.tensors.values() if spec.quantised and spec.layer is not None]
    matrices = ((name, source.matrix(name, run.ops.xp)) for name in run.progress.each(names))
    tensors |= dict(zip(names, run.ops.map_matrices(convert, matrices), strict=True))
    for name, spec in like.config.tensors.items():
        if name not in tensors:  # what the source lacks are the thresholds of its sites
            tensors[name] = source.read(name) if name in source.config.tensors else np.zeros(spec.shape, np.float32)
    return replace(like, source=tensors.__getitem__)


def grade(
    stored: Array, costs: Sensitivity, storage: GradedStorage, model_weights: int, random: np.random.Generator
) -> GradedWeights:
    """A matrix of the stored shape, on any device, as planes on the host, with its thresholds and its probe."""
    by_column = costs.by_column + _SHARED_COST * np.median(costs.by_column, axis=1, keepdims=True) + 1e-30
    runs = zip(np.split(stored, storage.runs), by_column, strict=True)
    scales = np.stack([_column_scales(run, own, random) for run, own in runs])
    leaned_on = np.argsort(-costs.first_entries * on_host(sum_products(stored, stored, axis=1)), kind="stable")
    outliers = np.sort(leaned_on[: storage.outliers])
    matrix = GradedWeights.quantise(stored, scales, outliers, storage.orientation, storage.d_model)

    # The rotation spreads a row's error evenly, so each column gets it in proportion to its scale.
    of_run = np.repeat((by_column * np.square(scales, dtype=np.float64)).sum(axis=1), len(stored) // storage.runs)
    rounding = np.outer(ERRORS, matrix.row_mean_squares * of_run * costs.by_row)
    harms = np.vstack([np.maximum(costs.skipping, 2 * rounding[0]), rounding]) / 2
    bits = 2.0 * np.cumsum([0, *PLANE_COSTS]) * stored.shape[1]
    if not storage.orientation.input_major:
        bits[1:] += _DOWN_BITS * storage.d_model
    return replace(matrix, thresholds=best_thresholds(harms, bits / model_weights), probe=costs.probe)


def _column_scales(run: Array, costs: np.ndarray, random: np.random.Generator) -> np.ndarray:
    """They even out the columns' sizes, and shift some of the error to the columns where it costs least.

    Their random signs keep any pattern in a row from lining up with the rotation.
    """
    pieces = row_pieces(module_of(run), len(run), run.shape[1], _VALUES_AT_ONCE)
    sizes = choose_column_scales(run[rows] for rows in pieces).astype(np.float64)
    scales = sizes * (np.square(sizes) * costs) ** (-3 / 16)
    return (scales / scales.mean() * random.choice([-1, 1], len(scales))).astype(np.float32)


def best_thresholds(harms: np.ndarray, bits: np.ndarray) -> np.ndarray:
    """(`DEPTHS`, entries): above each, the least ``x^2 * harm + bits`` is at that depth or a greater one.

    ``harms`` is (`DEPTHS` + 1, entries) and ``bits`` (`DEPTHS` + 1,), both from depth 0.
    """

    def break_even(low: int, high: int) -> np.ndarray:
        return (bits[high] - bits[low]) / np.maximum(harms[low] - harms[high], 1e-300)

    def beats_all_below(depth: int, high: int) -> np.ndarray:
        return np.max([break_even(low, high) for low in range(depth)], axis=0)

    depths = range(1, DEPTHS + 1)
    squares = [np.min([beats_all_below(depth, high) for high in depths if high >= depth], axis=0) for depth in depths]
    return np.minimum(np.sqrt(squares), _NEVER).astype(np.float32)
