"""The stage that sets the thresholds of the five sites, and with them the format, for the quantiser to work on."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from castref.casting.calibrate import Calibration
from castref.casting.formats import formats_of, quantising_costs
from castref.casting.importance import Importance, site_prices, thresholds_at_zero
from castref.casting.level import LEVEL_SPAN, Probe, SiteArrays
from castref.casting.models import Models, Student
from castref.casting.presets import Preset
from castref.casting.train import Trained
from castref.quality import RUINOUS_KL
from castref.train.run import Run
from castref.train.trainer import DeadEndError
from castref_engine.checkpoint.formats import WeightFormat, weight_format

_AFTER_TUNING = 0.9  # the share of sparsity's KL that tuning leaves, as measured on SmolLM2
_LADDER_STEP = 1.0  # between the levels that are tried


@dataclass(frozen=True)
class Thresholds:
    at_zero: SiteArrays | None  # the thresholds at a level of 0; None for the model's own
    level: float
    density: float | None  # to hold while the cast is tuned
    format: WeightFormat


def set_thresholds(
    run: Run, preset: Preset, models: Models, calibration: Calibration, importance: Importance
) -> Thresholds:
    """A deep cast keeps those that it was trained with. A light one gets the level for its density, or for its KL."""
    options, store, config = preset.options, run.store, preset.source.config
    if preset.trains:
        return Thresholds(None, 0.0, options.read, _format(run, preset))
    run.progress.stage("setting thresholds")
    at_zero = thresholds_at_zero(config, importance, site_prices(config, options.price))
    if not preset.config.thinned:
        return Thresholds(at_zero, -LEVEL_SPAN, None, _format(run, preset))
    if not store.has_stage("thresholds"):
        student, count = Student(models.source, preset.result(preset.format), at_zero, 0.0), calibration.budget.settling
        if options.max_kl:
            probe = Probe(models.teacher.network, calibration.sequences[:count], run.world)
            format, level, density = _choose(run, preset, models, student, probe, options.max_kl)
            run.progress.say(f"a KL of {options.max_kl} allows {format.name} at a density of about {density:.2f}")
            store.put("format", {"name": format.name})
            store.put("thresholds", {"level": level, "density": float(np.float32(density))})
        else:
            own = calibration.batches(count, run.world)
            student.level.settle(own, options.read or 1.0, lambda: run.progress.advance(1 / 3))
            store.put("thresholds", {"level": student.level.value})
    density = options.read or store.number("thresholds.density")
    return Thresholds(at_zero, store.number("thresholds.level"), density, _format(run, preset))


def wider_format(
    run: Run, preset: Preset, models: Models, calibration: Calibration, trained: Trained, thresholds: Thresholds
) -> WeightFormat | None:
    """The format to try after a failure, unless the user named one, or the cast would fail unquantised too."""
    options, formats = preset.options, formats_of(preset.source)
    if options.dtype or options.tokens == 0 or not thresholds.format.quantised or not preset.recipe.needs_teacher:
        return None
    level = thresholds.level if options.max_kl is None else -LEVEL_SPAN
    student = Student(trained.model, preset.result(formats[-1]), thresholds.at_zero, level)
    sequences = calibration.sequences[: min(calibration.budget.settling, calibration.budget.plan.sequences)]
    kl = Probe(models.teacher.network, sequences, run.world).kl(student.network)
    return (
        formats[formats.index(thresholds.format) + 1] if kl <= min(options.max_kl or RUINOUS_KL, RUINOUS_KL) else None
    )


def _format(run: Run, preset: Preset) -> WeightFormat:
    """The latest that the run has chosen, or else the preset's."""
    name = run.store.text("format.name") if "format.name" in run.store else "source"
    return preset.format if name == "source" else weight_format(name)


def _choose(
    run: Run, preset: Preset, models: Models, student: Student, probe: Probe, max_kl: float
) -> tuple[WeightFormat, float, float]:
    """Estimate which format, level and density read the fewest bytes within ``max_kl``."""
    student.level.set(-LEVEL_SPAN)
    start = probe.kl(student.network)  # not zero if the source is itself a cast
    if start >= max_kl:
        raise DeadEndError(f"the model's KL from its original is already {start:.3g}; give a --max-kl above that")
    costs = quantising_costs(preset, models.source, probe, start, max_kl)
    levels, densities, kls = _ladder(run, student, probe, start, max_kl)
    choices = []
    for format in [preset.format] if preset.options.dtype else [each for each in costs if start + costs[each] < max_kl]:
        left = math.log(max(max_kl - start - costs[format], 1e-12) / _AFTER_TUNING)
        level, density = (float(np.interp(left, np.log(kls), each)) for each in (levels, densities))
        choices.append((format, level, density))
    return min(choices, key=lambda choice: choice[2] * choice[0].row_bytes(1024))


def _ladder(run: Run, student: Student, probe: Probe, start: float, max_kl: float) -> tuple[np.ndarray, ...]:
    """Rising levels, with the density at each and the KL that sparsity adds, from far below ``max_kl`` to above it."""

    def rungs(first: float, step: float) -> Iterator[tuple[float, float, float]]:
        for value in np.arange(first, math.copysign(LEVEL_SPAN, step), step).tolist():
            student.level.set(value)
            student.level.take_density()
            added = max(probe.kl(student.network) - start, 1e-9)
            run.progress.advance(1 / 5)
            yield value, student.level.take_density(), added
            if added > max_kl / _AFTER_TUNING if step > 0 else added < max_kl / 4:
                return

    found = list(rungs(-1.0, -_LADDER_STEP))[::-1]
    if found[-1][2] <= max_kl / _AFTER_TUNING:
        found += rungs(-1.0 + _LADDER_STEP, _LADDER_STEP)
    levels, densities, kls = np.array(found).T
    return levels, densities, np.maximum.accumulate(kls)
