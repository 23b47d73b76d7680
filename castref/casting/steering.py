"""Moves a deep cast's thresholds between its optimiser steps: their level, and how they are spread over the entries."""

import math

import numpy as np

from castref.casting import budget, importance
from castref.casting.calibrate import Calibration
from castref.casting.importance import Importance
from castref.casting.level import LEVEL_SPAN, Level, LevelController, Probe, SiteArrays
from castref.casting.presets import Preset
from castref.data.sequences import batches
from castref.train.network.hooks import Site
from castref.train.network.transformer import Network
from castref.train.recipes import DeepRecipe
from castref.train.run import Run

_LAST_MEASUREMENT = 0.8  # of the run. The weights need the rest to settle around the thresholds
_DENSITY_SHARE = 0.15  # of a step's error in the density that the next step corrects
_FIRST_CUT = 0.03  # of the density. Nearer to the dense model's, the level has next to no effect
_RAMP_POWER = 2.5
_KL_CHECKS, _KL_STRIDE = 100, 0.5  # in a run, and the most that one moves the level
_LOWEST_LEVEL = -6.0  # that a KL leads to, so that the way back is short


def blend(old: SiteArrays, new: SiteArrays, share: float) -> dict[Site, np.ndarray]:
    """Thresholds whose importance is that share of the way from the old ones' to the new ones', at the old ones' level.

    Importance goes with a threshold's inverse square. An old threshold of 0 or infinity says nothing of it.
    """
    known = {site: (old[site] > 0) & np.isfinite(old[site]) & (new[site] > 0) for site in new}
    logs = np.concatenate([np.log(old[site][known[site]] / new[site][known[site]]) for site in new])
    scale = math.exp(logs.mean()) if len(logs) else 1.0
    blended = {site: new[site].astype(np.float64) * scale for site in new}
    for site, both in known.items():
        mixed = (1 - share) / np.square(old[site][both], dtype=np.float64) + share / np.square(blended[site][both])
        blended[site][both] = 1 / np.sqrt(mixed)
    return blended


class Steering:
    """Call `aim_at_density` or `aim_at_kl`, and then give the trainer the `controller`."""

    def __init__(self, run: Run, preset: Preset, calibration: Calibration, found: Importance, student: Network) -> None:
        """A student that has thresholds keeps them."""
        assert isinstance(preset.recipe, DeepRecipe)
        self._student, self._calibration, self._recipe, self._world = student, calibration, preset.recipe, run.world
        self._prices = np.multiply(self._recipe.prices, importance.site_prices(preset.config, preset.options.price))
        self._sequences = calibration.sequences[: calibration.budget.quantising]  # that later measurements go round
        self._at_once = max(1, budget.REMEASURING_TOKENS // calibration.budget.plan.length)
        self.remeasured = min(self._at_once, len(self._sequences))
        own = self._on_host(student.parameters.sparsifier.thresholds)
        self.level = Level(student, blend(own, self._at_zero(found), 0.0), preset.source.source_weights, run.world)
        self.level.set(0.0 if any(thresholds.any() for thresholds in own.values()) else -LEVEL_SPAN)
        self._first_density = self._last_density = self._kl = 0.0
        self._probe: Probe | None = None

    def aim_at_density(self, goal: float) -> None:
        """Have the density fall to the goal, and set the level that it starts from."""
        own = self._calibration.batches(self.remeasured, self._world)
        self.level.take_density()
        for batch in own:
            self._student.last_residual(self._student.ops.xp.asarray(batch[:, :-1]))
        highest = min(goal + self._recipe.headroom * (1 - goal), self.level.take_density() - _FIRST_CUT)
        self._first_density, self._last_density = max(goal, highest), goal
        self.level.set(0.0)
        self.level.settle(own, self._density_after(0, self._calibration.budget.plan.steps))

    def aim_at_kl(self, kl: float, probe: Probe) -> None:
        """Have the level rise as fast as training can hold the probe's KL there."""
        self._kl, self._probe = kl, probe
        self.level.set(max(self.level.value, _LOWEST_LEVEL))

    def controller(self) -> LevelController:
        controller = LevelController(self.level, self._move)
        controller.state |= {f"at_zero.{site.value}": array for site, array in self.level.at_zero.items()}
        return controller

    def _move(self, done: int, steps: int) -> None:
        if self._probe is None:
            self.level.follow(self._density_after(done, steps), _DENSITY_SHARE)
        elif done % max(1, steps // _KL_CHECKS) == 0:
            stride = np.clip(math.log(self._kl / self._probe.kl(self._student)), -_KL_STRIDE, _KL_STRIDE)
            self.level.set(max(self.level.value + stride, _LOWEST_LEVEL))
        every = self._recipe.measuring_steps
        if every and done % every == 0 and done <= _LAST_MEASUREMENT * steps:
            self._measure(done // every)

    def _density_after(self, done: int, steps: int) -> float:
        """The density to aim at. It falls most slowly at the end of the ramp."""
        ramp = self._recipe.ramp * steps
        left = max(0.0, 1 - done / ramp) if ramp else 0.0
        return self._last_density + (self._first_density - self._last_density) * left**_RAMP_POWER

    def _measure(self, number: int) -> None:
        ops, places = self._student.ops, range(number * self._at_once, (number + 1) * self._at_once)
        sequences = [self._sequences[place % len(self._sequences)] for place in places]
        own = batches(sequences, self._calibration.budget.plan.micro_batch, self._world)
        # Layers are run again, since a device keeps the memory of the training pass for the next one.
        found = self._at_zero(importance.measure(self._student, own, self._world, recompute=True))
        for site, thresholds in blend(self._on_host(self.level.at_zero), found, self._recipe.new_worth).items():
            self.level.at_zero[site][...] = ops.xp.asarray(thresholds, ops.dtype)
        self.level.apply()
        self.level.take_density()  # so that the next step counts its own passes alone

    def _at_zero(self, found: Importance) -> SiteArrays:
        return importance.thresholds_at_zero(self._student.config, found, self._prices.tolist())

    def _on_host(self, arrays: SiteArrays) -> SiteArrays:
        return {site: self._student.ops.to_host(array) for site, array in arrays.items()}
