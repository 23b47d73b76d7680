"""The stage that finds a graded model's default setting, by evaluating it through its decoder, and makes its dial."""

from collections.abc import Collection
from dataclasses import replace
from typing import NamedTuple

from castref.casting.calibrate import Calibration
from castref.casting.evaluate import Reference, Result, evaluate
from castref.casting.graded.curve import Counting, Curve, Setting
from castref.casting.models import FrozenModel, Models
from castref.casting.options import GRADED_MAX_KL
from castref.casting.presets import Preset
from castref.dial import MOST_BITS, with_depth_scale
from castref.train.run import Run
from castref_engine.checkpoint.base import Checkpoint

_ROUNDS = 8
_CLOSE_ENOUGH, _AIM = 0.92, 0.96  # of the KL that is allowed
_CLOSE_BITS = 0.02


class Yardstick(NamedTuple):
    """What a graded model's settings are measured against, and what they are expected to give."""

    reference: Reference
    curve: Curve


def estimate(
    run: Run, preset: Preset, models: Models, calibration: Calibration, model: FrozenModel, graded: Checkpoint
) -> Yardstick:
    """``model`` was graded. If it has learnt from text, it is its own reference: it was free to leave its original."""
    run.progress.stage("estimating")
    sequences, counting = calibration.held_out.sequences, Counting(run.ops, graded)
    reference = own = Reference(model, sequences, [counting])
    if preset.recipe.needs_teacher and models.teacher is not model:
        reference = Reference(models.teacher, sequences)
    return Yardstick(reference, run.world.first(counting.curve(0.0 if reference is own else reference.kl_of(own))))


def set_level(run: Run, preset: Preset, calibration: Calibration, graded: Checkpoint, yardstick: Yardstick) -> Result:
    """The model at the bits that were asked for, or else at the fewest whose KL is within the limit."""
    run.progress.stage("evaluating")
    curve, wanted = yardstick.curve, preset.options.bits
    max_kl = _max_kl(preset, yardstick)
    tried: dict[Setting, Result] = {}
    for _ in range(_ROUNDS):
        # Until one setting is within the limit, each miss lowers the aim.
        misses = 0 if any(setting.kl <= max_kl for setting in tried) else max(0, len(tried) - 1)
        bits = wanted or _between(tried, max_kl, curve.bits_within(max_kl * _AIM ** (1 + misses**2)))
        scale = curve.at(bits).depth_scale
        scale = scale if wanted or misses < _ROUNDS - 2 else 0.0
        if any(scale == setting.depth_scale for setting in tried):
            break
        model = with_depth_scale(graded, scale)
        result = evaluate(run, preset, calibration.held_out, model, yardstick.reference, share=1 / 2)
        tried[last := Setting(scale, result.metrics["bits"], result.metrics["kl"])] = result
        curve = curve.through(last)
        if _is_final(last, wanted, max_kl, curve.fewest_bits):
            break
    chosen = min(tried, key=lambda setting: _shortfall(setting.bits, setting.kl, wanted, max_kl))
    checkpoint = tried[chosen].checkpoint
    record = {**(checkpoint.casting or {}), "dial": curve.table(chosen, list(tried))}
    return replace(tried[chosen], checkpoint=replace(checkpoint, casting=record))


def _between(tried: Collection[Setting], max_kl: float, bits: float) -> float:
    """Those bits if they lie between the settings that missed the limit and those that met it, or else the middle.

    The curve misleads where much of the KL is there at any depth, as when rounding makes a router choose differently.
    """
    missed = [setting.bits for setting in tried if setting.kl > max_kl]
    met = [min(setting.bits, MOST_BITS) for setting in tried if setting.kl <= max_kl]
    if not missed or not met or max(missed) + _CLOSE_BITS < bits < min(met) - _CLOSE_BITS:
        return bits
    return (max(missed) + min(met)) / 2


def _is_final(setting: Setting, wanted: float | None, max_kl: float, fewest_bits: float) -> bool:
    if wanted:
        return abs(setting.bits - wanted) <= _CLOSE_BITS
    at_the_end = setting.bits <= fewest_bits + _CLOSE_BITS
    return setting.kl <= max_kl and (setting.kl >= _CLOSE_ENOUGH * max_kl or at_the_end)


def better(preset: Preset, yardstick: Yardstick, *results: Result) -> Result:
    """The one that best meets the goal."""
    goal = preset.options.bits, _max_kl(preset, yardstick)
    return min(results, key=lambda result: _shortfall(result.metrics["bits"], result.metrics["kl"], *goal))


def _max_kl(preset: Preset, yardstick: Yardstick) -> float:
    return preset.options.max_kl or yardstick.curve.floor + GRADED_MAX_KL


def _shortfall(bits: float, kl: float, wanted: float | None, max_kl: float) -> tuple[float, float]:
    """Orders settings from the best to the worst."""
    return (max(abs(bits - wanted), _CLOSE_BITS), kl) if wanted else (max(kl, max_kl), bits)
