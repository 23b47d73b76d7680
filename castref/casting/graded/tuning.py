"""The stage that gives a graded model biases, and tunes them and its gains to its teacher."""

from dataclasses import replace

import numpy as np

from castref.casting.budget import GRADED_TUNING_WORK, tuning_plan
from castref.casting.calibrate import Calibration
from castref.casting.evaluate import Result
from castref.casting.graded.sensitivity import Sensitivities
from castref.casting.graded.setting import Yardstick
from castref.casting.models import Models, Student
from castref.casting.options import GRADED_MAX_KL
from castref.casting.presets import WITH_BIASES, Preset
from castref.casting.tune import Vectors, peak_rates, tune_vectors
from castref.train.controllers import Controller
from castref.train.network.grading import Grading
from castref.train.recipes import LightRecipe
from castref.train.run import Run
from castref_engine.checkpoint.base import Checkpoint

_TROUBLE = 2.0  # times the KL that was expected


def is_wanted(run: Run, preset: Preset, calibration: Calibration, result: Result, yardstick: Yardstick) -> bool:
    """Whether the user has asked for tuning, or the errors add up as if they had one sign, which biases can mend."""
    if preset.trains:
        return False
    if calibration.budget.plan.steps:
        return True
    kl, expected = result.metrics["kl"], yardstick.curve.at(result.metrics["bits"]).kl
    if needed := preset.options.tokens != 0 and kl > max(_TROUBLE * expected, GRADED_MAX_KL / 2):
        run.progress.say(
            f"the KL is {kl:.3f} where {expected:.3f} was expected, so the biases are tuned; --tokens 0 would not"
        )
    else:
        run.log.start(0)
    return needed


def tune(
    run: Run, preset: Preset, models: Models, calibration: Calibration, measured: Sensitivities, graded: Checkpoint
) -> Checkpoint:
    """At the model's own setting, on the tokens that were asked for, or else on all that were prepared."""
    recipe, budget = preset.recipe, calibration.budget
    assert isinstance(recipe, LightRecipe)
    plan = budget.plan
    if not plan.steps:
        needed = tuning_plan(preset, budget.tuning * plan.length, plan.length, run.ops.device)
        plan = replace(needed, steps=budget.tuning // needed.sequences, micro_batch=1, recompute=True)
    run.progress.stage("tuning", unexpected=GRADED_TUNING_WORK * (plan.tokens - budget.plan.tokens))
    student = Student(models.source, replace(graded, config=replace(graded.config, **WITH_BIASES)), None, 0.0)
    student.network.hooks = [Grading(run.ops, graded)]

    def mean_square(layer: int, part: str) -> np.ndarray:
        return measured.matrices[f"layers.{layer}.{part}"].mean_square

    weights = Vectors(student.network, peak_rates(student.network, mean_square, plan.learning_rate, recipe.gain_rate))
    tune_vectors(run, preset, models, calibration, recipe, plan, student, weights, Controller())
    student.keep({name: graded.source(name) for name, spec in graded.config.tensors.items() if spec.quantised})
    student.keep({name: graded.source(name) for name in ("rough_head_bias", "head_mean") if graded.config.exact_rows})
    return student.as_checkpoint({**(graded.casting or {}), "tokens": plan.tokens})
