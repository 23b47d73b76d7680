"""The stages of a deep cast, in order: measure, train while the thresholds rise, round, tune and judge."""

import math
import time
import warnings
from collections.abc import Callable
from dataclasses import asdict, replace
from functools import cache
from typing import Any

import numpy as np

from castref.casting import choice
from castref.casting import importance as worth
from castref.casting import plan as light_plan
from castref.casting.files import SideFiles
from castref.casting.finish import Finish
from castref.casting.options import Options
from castref.casting.retraining import RetrainingCast
from castref.casting.state import DeadEndError
from castref.casting.steering import MEASURING_TOKENS, Steering
from castref.casting.student import light_checkpoint
from castref.casting.watching import Watch
from castref.data.marks import unmarked
from castref.data.prompts import PROMPTS
from castref.data.scoring import logits_of
from castref.data.sequences import Text, share_in_batches
from castref.train.network.frozen import FrozenWeights
from castref.train.network.transformer import Network
from castref.train.recipes import DeepRecipe
from castref.train.runs import loop
from castref.train.steps import planning
from castref.train.steps.trainer import Plan, Trainer
from castref_engine.checkpoint.base import Checkpoint
from castref_engine.checkpoint.castfile import stored_bytes
from castref_engine.checkpoint.formats import BF16, F32, GroupedFormat, WeightFormat, weight_format
from castref_engine.checkpoint.sources import Source, locate
from castref_engine.errors import CastrefWarning, check_integer

_FIRST_MEASURE_TOKENS = 16_384
_SETTLING_TOKENS = {"cpu": 4096, "cuda": 32_768}
_EVALUATIONS, _TRAINED_PER_HELD_OUT = 20, 16  # in a run by default, unless fewer tokens than that lie between two
_ROUNDING_SHARE = 1 / 3  # of max_kl, that a format may cost if none is given


class DeepCast(RetrainingCast):
    recipe: DeepRecipe

    def __init__(self, model: Source, out: Source, options: Options) -> None:
        super().__init__(model, out, options)
        source, device = self.source, self.ops.device
        self.config = config = replace(self.config, thinned=True, first_unthinned=True, exact_rows=None)
        self.earlier = (source.casting or {}).get("tokens", 0) if source.config.thinned and not self.fine_tunes else 0
        check_integer(f"the tokens that {model} was trained on", self.earlier, 0, 1 << 44)
        format = weight_format(options.dtype or source.format.name)  # max_kl may choose another
        self.unrounded = replace(source.in_format(F32 if format is F32 else BF16), config=config)
        self._choose(format)

        plan = planning.make_plan(self.tokens, self.length, 0.0, device)
        if self.recipe.step_tokens:
            windows = max(1, self.recipe.step_tokens // self.length)
            most = planning.make_plan(1 << 44, self.length, 0.0, device).micro_windows
            steps = -(-self.tokens // (windows * self.length))
            plan = replace(plan, steps=steps, windows=windows, micro_windows=min(windows, most))
        measured = min(MEASURING_TOKENS // self.world.size + plan.length, plan.micro_windows * plan.length)
        measuring = 8 * min(MEASURING_TOKENS, measured) * config.n_layers * config.d_model
        self.open_run(plan, self.unrounded, measuring + 12 * self.ops.head_tokens * config.vocab_size)
        models = [self._source_path, locate(self._teacher["name"])]
        self.side_files = SideFiles(options, self.path, models, stored_bytes(self.unrounded))
        self.settings |= {"read": options.read, "max_kl": options.max_kl, "dtype": options.dtype, "lr": options.lr}
        self.settings |= {"rank": config.gate_rank, "up_activation": config.up_activation, "step": plan.step_tokens}
        self.settings["experts"] = config.experts and asdict(config.experts)
        self.bind_budget()

    def _choose(self, format: WeightFormat) -> None:
        self.rounded = isinstance(format, GroupedFormat)
        self.result = self.unrounded.in_format(format)
        if self.rounded:
            self.result = light_checkpoint(self.unrounded, format, True, self.recipe.exact_rows)

    def run(self) -> dict[str, Any]:
        try:
            trained, seconds = self._train()
            self.ops.release()  # the student's memory
            if self.side_files.unrounded:
                self.write(self.side_files.unrounded, trained)
            checkpoint, scored = self._finish(trained)
        except DeadEndError:
            self.file.remove()
            raise
        report = self.report(checkpoint, scored, self.write(self.path, self.with_quality(checkpoint, scored)))
        self.file.remove()
        for message in choice.shortfalls(scored, self.options.read, self.options.max_kl, self.result.format):
            warnings.warn(message, CastrefWarning, stacklevel=3)
        return report | {"training_seconds": seconds}

    def _train(self) -> tuple[Checkpoint, float]:
        """The unrounded cast, on the host, and the seconds that the training loop took."""
        student, _ = self.networks(with_teacher=False)
        self.teacher = Network(FrozenWeights.of(self.ops, self.original))
        teacher = self.teacher if self.recipe.needs_teacher else None
        text = self._open_calibrated_text(student, teacher)
        recipe, plan = self.prepare(student, teacher, text)
        if self.earlier and self.options.lr is None:  # a short run at the full rate would undo more than it adds
            tokens = plan.steps * plan.step_tokens
            plan = replace(plan, rate=plan.rate * math.sqrt(tokens / (tokens + self.earlier)))
        self.plan = plan
        steering = self._first_thresholds(student)
        started = time.monotonic()
        if plan.steps:
            trainer = Trainer(student, teacher, recipe, plan, self.world)
            trainer.carried |= steering.state
            after_step = self._after_step(trainer, steering)
            loop.train(trainer, text, self.file, self.log, self.shown, after_step, steering.resume)
            if self.rounded and self.world.first(time.monotonic() - started > loop.SAVE_SECONDS):
                self.file.save(trainer)  # a run that stops in its rounding then trains no step again
        seconds = time.monotonic() - started
        if self.options.read:
            steering.level.settle(self._batches(_SETTLING_TOKENS[self.ops.device]), self.options.read)
        return self._snapshot(student, plan.steps), seconds

    def _open_calibrated_text(self, student: Network, teacher: Network | None) -> Text:
        """The training text. Its first windows are kept as `calibration`, for every other stage."""
        plan = light_plan.make_plan(light_plan.DEFAULT_TOKENS[self.ops.device], self.length, 0.0, self.ops.device)
        count = light_plan.windows_of(plan, calibrated=True).rounding
        if self.tokens and self.options.minutes is None:
            count = min(count, self.plan.steps * self.plan.windows)
        text = self.start(student, teacher, count, PROMPTS, self.earlier // self.length)
        self.calibration = unmarked(text.windows(0, count))
        return text

    def _batches(self, tokens: int) -> list[np.ndarray]:
        return share_in_batches(self.calibration[: max(1, tokens // self.length)], self.plan.micro_windows, self.world)

    def _first_thresholds(self, student: Network) -> Steering:
        """They follow the original's worths: the student, with its activation just swapped, is far from any use."""
        self.say("setting the thresholds")
        options, source, world = self.options, self.source, self.world
        measured = 1 if self.fine_tunes else _FIRST_MEASURE_TOKENS  # a fine-tune keeps the thresholds that it has
        self.measures = worth.measure(self.teacher, self._batches(measured), world, recompute=True)
        prices = np.multiply(self.recipe.prices, worth.site_prices(self.config, options.price))
        recipe = replace(self.recipe, prices=tuple(prices.tolist()))
        steering = Steering(student, self.measures, self.calibration, recipe, self.plan, source.source_weights, world)
        if options.max_kl is None:
            steering.aim_at_read(options.read or 1.0, self._batches(MEASURING_TOKENS))
        else:
            batch = self.calibration[: max(1, MEASURING_TOKENS // self.length)]
            probe = choice.Probe(self.teacher, batch, lambda: None, world)
            given = self.result.format if options.dtype else None
            costs = choice.rounding_costs(self.teacher, self.original, probe, 0.0, options.max_kl, given)
            self._choose(given or next(each for each in costs if costs[each] <= _ROUNDING_SHARE * options.max_kl))
            left = max(options.max_kl - costs[self.result.format], _ROUNDING_SHARE * options.max_kl)
            self.say(f"{self.result.format.name} leaves a KL of about {left:.3g} to thinning")
            steering.aim_at_kl(left, probe)
        self.ops.release()
        return steering

    def _after_step(self, trainer: Trainer, steering: Steering) -> Callable[[], dict[str, float] | None]:
        plan, student, watch = self.plan, trainer.student, None
        snapshots, every = self.side_files.snapshots(plan), self._steps_between_evaluations(plan)
        if self.options.log is not None:
            sizes = (plan.micro_windows * plan.length, self.source.source_weights)
            watch = Watch(self.teacher, self.held_out, *sizes, self.world)

        def after_step() -> dict[str, float] | None:
            steering.after_step(trainer.done)
            if trainer.done in snapshots:
                self.write(snapshots[trainer.done], self._snapshot(student, trainer.done))
            if watch and (trainer.done % every == 0 or trainer.done == plan.steps):
                return watch.figures(student)
            return None

        return after_step

    def _steps_between_evaluations(self, plan: Plan) -> int:
        usual = max(plan.steps * plan.step_tokens // _EVALUATIONS, _TRAINED_PER_HELD_OUT * sum(map(len, self.held_out)))
        return max(1, round((self.options.eval_every or usual) / plan.step_tokens))

    def _snapshot(self, student: Network, done: int) -> Checkpoint:
        """The student after so many steps, unrounded."""
        tokens = self.earlier + done * self.plan.step_tokens
        untrained = not done and (self.new_gate or self.config.activation != self.source.config.activation)
        casting = self.record(lr=self.plan.rate, tokens=tokens, dtype=self.unrounded.format.name, timing_only=untrained)
        return self.on_host(student, replace(self.unrounded, casting=casting))

    def _finish(self, trained: Checkpoint) -> tuple[Checkpoint, dict[str, Any]]:
        """The finished cast and its figures. With max_kl, the level is searched for on the held-out text."""
        options, record = self.options, {**(trained.casting or {}), "dtype": self.result.format.name}
        finish = Finish(self.ops, trained, self.result, self.recipe, self.world, self.shown)
        if self.rounded:
            finish.round(self.calibration, self.plan.micro_windows)
            if self.recipe.tuning_rate:
                finish.tune(self.teacher, self.measures, self.calibration, self.plan.recompute)
            if options.read:
                finish.level.settle(self._batches(_SETTLING_TOKENS[self.ops.device]), options.read)
        against = logits_of(self.open_model(self.original).decoder)

        @cache
        def judged(level: float) -> tuple[Checkpoint, dict[str, Any]]:
            finish.level.set(level)
            checkpoint = finish.student.as_checkpoint(self.result, record)
            return checkpoint, self.judge(checkpoint, against)

        if options.max_kl is None:
            return judged(finish.level.value)
        return judged(choice.search(lambda level: judged(level)[1]["kl"], 0.0, options.max_kl))
