"""Moves a student's thresholds between its training steps: their level, and how they are spread over the entries."""

import math
from collections.abc import Mapping, Sequence

import numpy as np

from castref.casting import importance as worth
from castref.casting.choice import Probe
from castref.data.sequences import share_in_batches
from castref.train.network.hooks import Site
from castref.train.network.transformer import Network
from castref.train.ops.activations import Array
from castref.train.recipes import DeepRecipe
from castref.train.steps.trainer import Plan
from castref_engine.world import World

MEASURING_TOKENS = 4096
_LAST_MEASUREMENT = 0.8  # of the run. The weights need the rest to settle around the thresholds
_READ_SHARE = 0.15  # of a step's error in the read that the next step corrects
_FIRST_CUT = 0.03  # of the read. Nearer to the unthinned model's, the level has next to no effect
_RAMP_POWER = 2.5
_KL_CHECKS, _KL_STRIDE = 100, 0.5  # in a run, and the most that one moves the level
_LOWEST_LEVEL = -6.0  # that a KL leads to, so that the way back is short

Thresholds = Mapping[Site, np.ndarray]  # each (layers, entries)


def blend(old: Thresholds, new: Thresholds, share: float) -> dict[Site, np.ndarray]:
    """Thresholds whose worth is that share of the way from the old ones' to the new ones', at the old ones' level.

    Worth goes with a threshold's inverse square. An old threshold of 0 or infinity says nothing of it.
    """
    known = {site: (old[site] > 0) & np.isfinite(old[site]) & (new[site] > 0) for site in new}
    logs = np.concatenate([np.log(old[site][known[site]] / new[site][known[site]]) for site in new])
    scale = math.exp(logs.mean()) if len(logs) else 1.0
    blended = {site: new[site].astype(np.float64) * scale for site in new}
    for site, both in known.items():
        worths = (1 - share) / np.square(old[site][both], dtype=np.float64) + share / np.square(blended[site][both])
        blended[site][both] = 1 / np.sqrt(worths)
    return blended


class Steering:
    """Call `aim_at_read` or `aim_at_kl` before the first step, and `after_step` after each."""

    def __init__(
        self,
        student: Network,
        measures: worth.Measures,
        windows: np.ndarray,
        recipe: DeepRecipe,
        plan: Plan,
        source_weights: int,
        world: World,
    ) -> None:
        """A student that has thresholds keeps them. Later measurements go round the (windows, T + 1) tokens."""
        self._student, self._windows, self._recipe, self._plan, self._world = student, windows, recipe, plan, world
        own = self._on_host(student.parameters.thinning.thresholds)
        self.level = worth.Level(student, blend(own, self._priced(measures), 0.0), source_weights, world)
        self.level.set(0.0 if any(thresholds.any() for thresholds in own.values()) else -worth.LEVEL_SPAN)
        self.state = {f"at_zero.{site.value}": array for site, array in self.level.at_zero.items()}
        self.state["level"] = self.level.held
        self._first_read = self._last_read = self._kl = 0.0
        self._probe: Probe | None = None

    def _on_host(self, arrays: Mapping[Site, Array]) -> Thresholds:
        return {site: self._student.ops.to_host(array) for site, array in arrays.items()}

    def _priced(self, measures: worth.Measures) -> Thresholds:
        return worth.thresholds_at_zero(self._student.config, measures, self._recipe.prices)

    def aim_at_read(self, goal: float, batches: Sequence[np.ndarray]) -> None:
        """Have the read fall to the goal, and set the level that it starts from on this rank's batches."""
        self.level.take_read()
        for batch in batches:
            self._student.last_residual(self._student.ops.xp.asarray(batch[:, :-1]))
        highest = min(goal + self._recipe.headroom * (1 - goal), self.level.take_read() - _FIRST_CUT)
        self._first_read, self._last_read = max(goal, highest), goal
        self.level.set(0.0)
        self.level.settle(batches, self.read_after(0))

    def aim_at_kl(self, kl: float, probe: Probe) -> None:
        """Have the level rise as fast as training can hold the probe's KL there."""
        self._kl, self._probe = kl, probe
        self.level.set(max(self.level.value, _LOWEST_LEVEL))

    def read_after(self, done: int) -> float:
        """The read to aim at after so many steps. It falls most slowly at the end of the ramp."""
        ramp = self._recipe.ramp * self._plan.steps
        left = max(0.0, 1 - done / ramp) if ramp else 0.0
        return self._last_read + (self._first_read - self._last_read) * left**_RAMP_POWER

    def resume(self) -> None:
        """Call this once `state` is that of the step to go on from."""
        self.level.apply()
        self.level.take_read()  # so that the next step counts its own passes alone

    def after_step(self, done: int) -> None:
        steps, every = self._plan.steps, self._recipe.measuring_steps
        if self._probe is None:
            self.level.follow(self.read_after(done), _READ_SHARE)
        elif done % max(1, steps // _KL_CHECKS) == 0:
            stride = np.clip(math.log(self._kl / self._probe.kl(self._student)), -_KL_STRIDE, _KL_STRIDE)
            self.level.set(max(self.level.value + stride, _LOWEST_LEVEL))
        if every and done % every == 0 and done <= _LAST_MEASUREMENT * steps:
            self._measure(done // every)

    def _measure(self, number: int) -> None:
        count = max(1, MEASURING_TOKENS // self._plan.length)
        windows = self._windows.take(range(number * count, (number + 1) * count), axis=0, mode="wrap")
        batches = share_in_batches(windows, self._plan.micro_windows, self._world)
        # Layers are run again, since a device keeps the memory of the training pass for the next one.
        found = self._priced(worth.measure(self._student, batches, self._world, recompute=True))
        for site, thresholds in blend(self._on_host(self.level.at_zero), found, self._recipe.new_worth).items():
            self.level.at_zero[site][...] = self._student.ops.xp.asarray(thresholds, self._student.ops.dtype)
        self.resume()
