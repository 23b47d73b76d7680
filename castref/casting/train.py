"""The training stage of gate-only casts, deep casts and fine-tunes, which changes every weight of the layers."""

import math
import time
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from castref.casting.calibrate import Calibration
from castref.casting.formats import format_within
from castref.casting.gate_fit import fit_gates
from castref.casting.importance import Importance
from castref.casting.level import Probe
from castref.casting.models import FrozenModel, Models, trainable_student
from castref.casting.presets import Preset
from castref.casting.steering import Steering
from castref.casting.watching import Watch
from castref.train import planning
from castref.train.controllers import SparsityBudget, set_quantiles
from castref.train.loop import run_steps
from castref.train.network.transformer import Network
from castref.train.ops.by_layer import map_layers
from castref.train.recipes import at_once
from castref.train.run import Run
from castref.train.trainer import Plan, Trainer
from castref_engine.checkpoint.base import Checkpoint, Tensor

_EVALUATIONS, _TRAINED_PER_HELD_OUT = 20, 16  # in a run by default, unless fewer tokens than that lie between two


@dataclass(frozen=True)
class Trained:
    model: FrozenModel  # with its thresholds
    record: dict[str, Any]  # of how it was cast
    seconds: float  # that its steps took, in the run that finished them

    @classmethod
    def untouched(cls, run: Run, preset: Preset, models: Models, calibration: Calibration) -> "Trained":
        """The source of a cast that does not train."""
        return cls(models.source, preset.record(run.store.settings, tokens=calibration.budget.plan.tokens), 0.0)


def train(run: Run, preset: Preset, models: Models, calibration: Calibration, importance: Importance | None) -> Trained:
    """With ``importance``, all five sites are sparsified while the weights train."""
    store, plan, like = run.store, calibration.budget.plan, preset.trained
    run.progress.stage("training")
    if not store.has_stage("trained"):
        store.put("trained", _train(run, preset, models, calibration, importance), replacing=("train",))
        store.save()  # so that no later failure can lose hours of training
    models.original.close_decoder()
    run.ops.release()
    record = _record(run, preset, replace(plan, learning_rate=store.number("trained.learning_rate")), plan.steps)
    checkpoint = replace(like, source=store.tensors("trained", like, like.config.tensors).__getitem__, casting=record)
    if calibration.unrounded:
        run.write(calibration.unrounded, checkpoint)
    return Trained(FrozenModel(run, checkpoint), record, store.number("trained.seconds"))


def _train(
    run: Run, preset: Preset, models: Models, calibration: Calibration, importance: Importance | None
) -> dict[str, Tensor | float]:
    """The trained tensors, on the host, with the peak learning rate and the seconds that the steps took."""
    recipe, budget, plan = preset.recipe, calibration.budget, calibration.budget.plan
    student = trainable_student(run, preset, plan)
    teacher = models.teacher.network if recipe.needs_teacher and plan.steps else None
    if not preset.own_teacher and student.parameters.thresholds.any():
        recipe = replace(recipe, target=at_once)  # a cast has no need to start from a half again
    if preset.new_gate:
        run.progress.say("fitting the LoPA gates")
        fit_gates(student, preset.source, calibration.batches(budget.gate_fitting))
    if teacher:
        recipe = recipe.calibrated(run.ops, partial(teacher.residuals, calibration.batches(budget.loss_fitting)))
    if plan.steps:
        plan = replace(plan, learning_rate=_peak_learning_rate(preset, student, plan))
    steering = importance and _steering(run, preset, models, calibration, importance, student)

    started, controller = time.monotonic(), None
    if plan.steps:
        trainer = Trainer(student, teacher, recipe, plan, run.world, steering.controller() if steering else None)
        after_step = _after_step(run, preset, models, calibration, trainer) if steering else lambda done: None
        run_steps(run, "train", trainer, calibration.training_sequences, after_step)
        controller = trainer.controller
    seconds = time.monotonic() - started

    if steering and preset.options.read:
        steering.level.settle(calibration.batches(budget.settling, run.world), preset.options.read)
    elif isinstance(controller, SparsityBudget):
        controller.settle(calibration.batches(budget.settling))
    elif recipe.control and not plan.steps:
        set_quantiles(student, calibration.batches(budget.settling), plan.sparsity)
    return {**_on_host(student, preset.trained), "learning_rate": plan.learning_rate, "seconds": seconds}


def _peak_learning_rate(preset: Preset, student: Network, plan: Plan) -> float:
    if preset.options.lr is not None:
        return preset.options.lr
    rate = planning.peak_learning_rate(preset.recipe, student, plan.steps)
    # After an earlier run, a short one at the full rate would undo more than it adds.
    return rate * math.sqrt(plan.tokens / (plan.tokens + preset.earlier_tokens))


def _steering(
    run: Run, preset: Preset, models: Models, calibration: Calibration, importance: Importance, student: Network
) -> Steering:
    """Set a deep cast's first thresholds. With max_kl, the format is chosen first, and sparsity gets what it leaves."""
    options, steering = preset.options, Steering(run, preset, calibration, importance, student)
    if options.max_kl is None:
        steering.aim_at_density(options.read or 1.0)
    else:
        probe = Probe(models.teacher.network, calibration.sequences[: steering.remeasured], run.world)
        format, left = format_within(preset, models.teacher, probe, options.max_kl)
        run.store.put("format", {"name": format.name})
        run.progress.say(f"{format.name} leaves a KL of about {left:.3g} to sparsity")
        steering.aim_at_kl(left, probe)
    run.ops.release()
    return steering


def _after_step(
    run: Run, preset: Preset, models: Models, calibration: Calibration, trainer: Trainer
) -> Callable[[int], dict[str, float] | None]:
    """What writes a deep cast's snapshots, and evaluates it now and then for the log."""
    plan, student, held_out = trainer.plan, trainer.student, calibration.held_out.sequences
    usual = max(plan.tokens // _EVALUATIONS, _TRAINED_PER_HELD_OUT * sum(map(len, held_out)))
    every, watch = max(1, round((preset.options.eval_every or usual) / plan.step_tokens)), None
    if run.log.path:
        batch_tokens = plan.micro_batch * plan.length
        watch = Watch(models.teacher.network, held_out, batch_tokens, preset.source.source_weights, run.world)

    def after_step(done: int) -> dict[str, float] | None:
        if path := calibration.snapshots.get(done):
            tensors, record = _on_host(student, preset.trained), _record(run, preset, plan, done)
            run.write(path, replace(preset.trained, source=tensors.__getitem__, casting=record))
        return watch.metrics(student) if watch and (done % every == 0 or done == plan.steps) else None

    return after_step


def _record(run: Run, preset: Preset, plan: Plan, done: int) -> dict[str, Any]:
    """How the model was cast, after so many steps."""
    swapped = preset.config.activation != preset.source.config.activation
    changed = preset.new_gate or (swapped if preset.sparsifies else preset.recipe.activation is not None)
    fields = {
        "lr": plan.learning_rate,
        "step": plan.step_tokens,
        "tokens": preset.earlier_tokens + done * plan.step_tokens,
    }
    return preset.record(
        run.store.settings, **fields, dtype=preset.trained.format.name, timing_only=changed and not done
    )


def _on_host(student: Network, like: Checkpoint) -> dict[str, Tensor]:
    """The student's tensors as they are now, in the formats of ``like``. Every rank must call this."""
    trained = student.parameters.as_checkpoint(like)
    names = list(trained.config.tensors)

    def stored(named: tuple[str, Tensor]) -> Tensor:
        return replace(trained, source=dict([named]).__getitem__).read(named[0])

    return dict(zip(names, map_layers(stored, ((name, trained.source(name)) for name in names)), strict=True))
