"""The gate-only cast: retrain a model briefly so that most of its gates' outputs are exactly zero."""

import time
import warnings
from dataclasses import asdict, replace
from typing import Any

from castref.casting.options import Options
from castref.casting.retraining import RetrainingCast
from castref.data.scoring import logits_of
from castref.train.recipes import at_once
from castref.train.runs.loop import train
from castref.train.steps import planning
from castref.train.steps.thresholds import set_quantiles
from castref.train.steps.trainer import Trainer
from castref_engine.checkpoint.base import Checkpoint
from castref_engine.checkpoint.formats import GroupedFormat, weight_format
from castref_engine.checkpoint.sources import Source
from castref_engine.errors import CastrefWarning

DEFAULT_SPARSITY = 0.9
_CALIBRATION_TOKENS = 4096
_SPARSITY_SLACK = 0.015  # held-out text is usually within a point of the training text


class GateOnlyCast(RetrainingCast):
    def __init__(self, model: Source, out: Source, options: Options) -> None:
        super().__init__(model, out, options)
        source, config = self.source, self.config
        self.sparsity = DEFAULT_SPARSITY if options.sparsity is None and self.recipe.control else options.sparsity
        self.result = replace(source.in_format(weight_format(options.dtype or source.format.name)), config=config)
        self.quantised = isinstance(self.result.format, GroupedFormat) and options.tokens != 0
        plan = planning.make_plan(self.tokens, self.length, self.sparsity or 0.0, self.ops.device)
        self.open_run(replace(plan, router_sparsity=options.router_sparsity), self.result)
        self.settings |= {"sparsity": self.sparsity, "dtype": self.result.format.name}
        self.settings |= {"rank": config.gate_rank, "up_activation": config.up_activation}
        self.settings |= {"step": plan.step_tokens, "lr": options.lr, "l1": options.l1}
        if config.experts:
            self.settings |= {"experts": asdict(config.experts), "router_sparsity": options.router_sparsity}
        self.bind_budget()

    def run(self) -> dict[str, Any]:
        checkpoint, seconds = self._train()
        self.ops.release()  # the networks' memory, before the original is opened again
        # Written before it is scored too, so that no failure in the scoring can lose hours of training.
        self.write(self.path, checkpoint)
        self.file.remove()
        scored = self.judge(checkpoint, logits_of(self.open_model(self.original).decoder))
        report = self.report(checkpoint, scored, self.write(self.path, self.with_quality(checkpoint, scored)))
        self._warn_if_short(scored)
        return report | {"training_seconds": seconds}

    def _train(self) -> tuple[Checkpoint, float]:
        """The cast model, held in its format on the host, and the seconds that the training loop took."""
        options = self.options
        student, teacher = self.networks(self.recipe.needs_teacher and self.plan.steps > 0)
        calibration = max(1, _CALIBRATION_TOKENS // self.length)
        text = self.start(student, teacher, calibration)
        # Taken now, since sampled windows would have to be sampled again once training has moved past them.
        settling = self.batches(text, calibration) if self.recipe.control else []
        from_a_cast = self.original is not self.source and student.parameters.thresholds.any()
        recipe, plan = self.prepare(student, teacher, text)
        if from_a_cast:
            recipe = replace(recipe, target=at_once)  # it has no need to start from a half again
        if plan.steps:
            plan = replace(plan, l1=options.l1 or plan.l1)

        trainer, started = Trainer(student, teacher, recipe, plan, self.world) if plan.steps else None, time.monotonic()
        if trainer:
            train(trainer, text, self.file, self.log, self.shown)
        seconds = time.monotonic() - started
        if recipe.control and (trainer is None or trainer.budget):
            self.say("setting the thresholds")
            if trainer and trainer.budget:
                trainer.budget.settle(settling, plan.sparsity)
            else:
                set_quantiles(student, settling, plan.sparsity)

        timing_only = not plan.steps and (recipe.activation is not None or self.new_gate)
        casting = self.record(lr=plan.rate, tokens=plan.steps * plan.step_tokens, timing_only=timing_only)
        return self.on_host(student, replace(self.result, casting=casting)), seconds

    def _warn_if_short(self, after: dict[str, Any]) -> None:
        if self.sparsity is not None and after["sparsity"] < self.sparsity - _SPARSITY_SLACK:
            cures = {"threshold": "train on text more like it", "l1": "train for longer, or raise --l1"}
            warnings.warn(
                f"the sparsity on held-out text is {after['sparsity']:.3f}, short of the {self.sparsity} asked for; "
                + cures.get(self.recipe.control or "", f"the recipe {self.recipe.name} does not steer sparsity"),
                CastrefWarning,
                stacklevel=4,
            )
        experts, goal = self.result.config.experts, self.options.router_sparsity or 0
        if experts and (idle := 1 - after["experts_per_token"] / experts.count) < goal - _SPARSITY_SLACK:
            message = f"{idle:.3f} of the experts are idle on held-out text, short of {goal}; train for longer"
            warnings.warn(message, CastrefWarning, stacklevel=4)
