"""The stage that tunes a student's biases and gains to its teacher. The matrices need no gradient and no optimiser."""

import math
from collections.abc import Callable
from dataclasses import replace

import numpy as np

from castref.casting.calibrate import Calibration
from castref.casting.importance import Importance
from castref.casting.level import LevelController
from castref.casting.models import Models, Student
from castref.casting.presets import Preset
from castref.casting.thresholds import Thresholds
from castref.train import planning
from castref.train.controllers import Controller
from castref.train.loop import run_steps
from castref.train.network.hooks import Site
from castref.train.network.split import Split
from castref.train.network.transformer import Network
from castref.train.ops.activations import Array
from castref.train.ops.plain import AdamStep
from castref.train.recipes import LIGHT, DeepRecipe, LightRecipe
from castref.train.run import Run
from castref.train.trainer import Plan, Trainer
from castref_engine.tensors import Role

_STEERING_SHARE = 0.2  # of a step's error in the density that the next step corrects, at the peak learning rate

_INPUTS = {  # the site of each matrix's inputs
    "qkv": Site.ATTENTION_INPUT,
    "attention_out": Site.ATTENTION_OUTPUT,
    "gate": Site.GATE_INPUT,
    "up": Site.GATE_INPUT,
    "down": Site.PRODUCT,
}


def tune(
    run: Run,
    preset: Preset,
    models: Models,
    calibration: Calibration,
    importance: Importance,
    thresholds: Thresholds,
    student: Student,
) -> Array | None:
    """Tune the student, and leave it at the density. Returns its vectors from before, or None if they are the same."""
    recipe, plan = _recipe_and_plan(run, preset, calibration, student)
    level, density, untuned = student.level, thresholds.density, None
    if plan.steps:
        run.progress.stage("tuning")

        def mean_square(layer: int, part: str) -> np.ndarray:
            return importance.mean_square.get(_INPUTS[part], importance.mean_square[Site.ACTIVATION])[layer]

        rates = peak_rates(student.network, mean_square, plan.learning_rate, recipe.gain_rate)
        weights = Vectors(student.network, rates)
        controller, untuned = Controller(), weights.start
        if density and not preset.trains:

            def follow(done: int, steps: int) -> None:
                level.follow(density, _STEERING_SHARE * recipe.schedule(done - 1, steps))

            controller = LevelController(level, follow)

        tune_vectors(run, preset, models, calibration, recipe, plan, student, weights, controller)
    elif not preset.trains:
        run.log.start(0)
    if density and preset.trains and thresholds.format.quantised:
        level.settle(calibration.batches(calibration.budget.settling, run.world), density)
    return untuned


def tune_vectors(
    run: Run,
    preset: Preset,
    models: Models,
    calibration: Calibration,
    recipe: LightRecipe,
    plan: Plan,
    student: Student,
    weights: "Vectors",
    controller: Controller,
) -> None:
    """Take the plan's steps, as far as the store lacks them."""

    def sequences(start: int, count: int) -> list[np.ndarray]:
        return calibration.sequences[start : start + count]

    trainer = Trainer(student.network, models.teacher.network, recipe, plan, run.world, controller, weights)
    run_steps(run, "tune", trainer, sequences, logged=not preset.trains)
    run.store.save_trainer("tune", trainer)


def _recipe_and_plan(run: Run, preset: Preset, calibration: Calibration, student: Student) -> tuple[LightRecipe, Plan]:
    """A light cast spends its budget here. A deep one goes once through what it was quantised on, if it was."""
    own, budget = preset.recipe, calibration.budget
    if isinstance(own, LightRecipe):
        return own, budget.plan
    assert isinstance(own, DeepRecipe)
    plan = planning.make_plan(
        budget.quantising * budget.plan.length, budget.plan.length, run.ops.device, planning.TUNING
    )
    steps = budget.quantising // plan.sequences if own.tuning_rate and student.quantised else 0
    plan = replace(plan, steps=steps, learning_rate=own.tuning_rate, recompute=budget.plan.recompute)
    return replace(LIGHT, gain_rate=own.tuning_rate), plan


class Vectors:
    """A network's biases and gains, as a `Trainable`.

    Adam moves every entry at about one rate, so it works on offsets in units of each entry's own peak learning rate.
    """

    split: Split | None = None
    split_state: tuple[str, ...] = ()

    def __init__(self, network: Network, units: Array) -> None:
        self._ops, self._values, self._units = network.ops, network.parameters.values, units
        self.start, self.gradient = self._values.copy(), self._ops.xp.zeros_like(units)
        self.views = network.parameters.views(self.gradient)
        self.state = {name: self._ops.xp.zeros_like(units) for name in ("offsets", "mean", "square")}

    def gradient_norm(self) -> float:
        """That for the offsets, into whose units it first puts `gradient`."""
        self.gradient *= self._units
        return math.sqrt(float(self._ops.square_sums(self.gradient[None])[0]))

    def update(self, step: int, share: float, norm: float, tokens: int) -> None:
        normalised = AdamStep(share, 1 / (norm + 1e-30), step)  # every step's gradient counts the same
        self._ops.adamw(self.state["offsets"], self.gradient, self.state["mean"], self.state["square"], normalised)
        self.restored()

    def restored(self) -> None:
        self._values[:] = self.start + self._units * self.state["offsets"]


def peak_rates(
    student: Network, mean_square: Callable[[int, str], np.ndarray], bias_rate: float, gain_rate: float
) -> Array:
    """The peak learning rate of each entry of the student's vectors. ``mean_square`` is that of a matrix's inputs."""
    ops, weights = student.ops, student.parameters
    rates = abs(weights.values) * gain_rate
    views = weights.views(rates)
    for spec in student.config.tensors.values():
        if spec.role is Role.BIAS and spec.layer is not None:
            w, part = weights.layer(spec.layer), spec.part.removesuffix("_bias")
            part = part if part in w else "up"  # a LoPA gate's outputs are of about that size
            by_input = np.square(ops.wide(w[part])).mean(axis=1 if part == "down" else 0)
            size = math.sqrt(float(ops.to_host(by_input) @ mean_square(spec.layer, part)[: len(by_input)]))
            views[spec.name][:] = bias_rate * size
    return rates
