"""Rounds a trained model as a light cast does its source, and tunes the biases to what rounding did."""

from dataclasses import replace

import numpy as np

from castref.casting import importance as worth
from castref.casting import plan
from castref.casting.rounding import Rounding
from castref.casting.student import Student
from castref.casting.tuning import Tuner
from castref.data.sequences import share_in_batches
from castref.progress import progress_bar
from castref.train.network.frozen import FrozenMatrices
from castref.train.network.transformer import Network
from castref.train.ops.plain import Ops
from castref.train.recipes import RECIPES, DeepRecipe, LightRecipe
from castref_engine.checkpoint.base import Checkpoint
from castref_engine.world import World


class Finish:
    def __init__(
        self, ops: Ops, trained: Checkpoint, result: Checkpoint, recipe: DeepRecipe, world: World, shown: bool
    ) -> None:
        """``result`` has the config and the formats to write. The trained thresholds are at a level of 0."""
        self._result, self._recipe, self._world, self._shown = result, recipe, world, shown
        self.student = Student(ops, trained, FrozenMatrices(ops, trained), result.config)
        network = self.student.network
        self.level = worth.Level(network, network.parameters.thinning.thresholds, result.source_weights, world)
        self.level.set(0.0)

    def round(self, windows: np.ndarray, batch_size: int) -> None:
        """Calibrate on (windows, T + 1) tokens."""
        batches, layers = share_in_batches(windows, batch_size, self._world), range(self._result.config.n_layers)
        rounding = Rounding(self.student, self._result, batches, self._recipe.damping, self._world)
        for layer in progress_bar(self._shown, "rounding", iterable=layers, unit="layer"):
            self.student.keep(rounding.round_layer(layer))
        self.student.network.ops.release()
        self.student.keep(rounding.round_ends())

    def tune(self, teacher: Network, measures: worth.Measures, windows: np.ndarray, recompute: bool) -> None:
        """Go once through (windows, T + 1) tokens. The thresholds stay as they are."""
        network, rate, length = self.student.network, self._recipe.tuning_rate, windows.shape[1] - 1
        steps = replace(plan.make_plan(len(windows) * length, length, rate, network.ops.device), recompute=recompute)
        steps = replace(steps, steps=len(windows) // steps.windows)
        recipe = RECIPES["light"]
        assert isinstance(recipe, LightRecipe)
        tuner = Tuner(network, teacher, replace(recipe, gain_rate=rate), measures, steps, self._world)
        for done in progress_bar(self._shown, "tuning", iterable=range(steps.steps), unit="step"):
            own = windows[done * steps.windows : (done + 1) * steps.windows]
            tuner.step(done, share_in_batches(own, steps.micro_windows, self._world))
