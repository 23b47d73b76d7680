"""The gate-only cast: retrain a model briefly so that most of its gates' outputs are exactly zero."""

import time
import warnings
from dataclasses import asdict, replace
from functools import partial
from typing import Any

import numpy as np
from tqdm import tqdm

from castref.model import Model
from castref.text.scoring import logits_of, score_windows
from castref.train.casts.base import Cast
from castref.train.casts.gate_fit import fit_gates
from castref.train.casts.options import Options
from castref.train.network.parameters import Parameters
from castref.train.network.transformer import Network
from castref.train.recipes import at_once
from castref.train.runs.data import SampledText, Text, sampling_bytes
from castref.train.runs.loop import train
from castref.train.steps import planning
from castref.train.steps.thresholds import set_quantiles
from castref.train.steps.trainer import Trainer
from castref_engine.checkpoint.base import Checkpoint
from castref_engine.checkpoint.castfile import stored_bytes
from castref_engine.checkpoint.formats import GroupedFormat, weight_format
from castref_engine.checkpoint.sources import Source
from castref_engine.errors import CastrefWarning

DEFAULT_SPARSITY = 0.9
_CALIBRATION_TOKENS, _FIT_TOKENS = 4096, 16_384
_SPARSITY_SLACK = 0.015  # held-out text is usually within a point of the training text
_ESTIMATED_STEPS = 16  # a shorter run is not worth a step to estimate its time


class GateOnlyCast(Cast):
    def __init__(self, model: Source, out: Source, options: Options) -> None:
        super().__init__(model, out, options)
        source, recipe = self.source, options.recipe_on(self.ops.device)
        self.sparsity = DEFAULT_SPARSITY if options.sparsity is None and recipe.control else options.sparsity
        config, self.sampled = options.config_from(source.config, recipe), options.sampled_share(recipe, source)
        self.new_gate = config.gate_rank != source.config.gate_rank
        self.recipe = recipe = options.recipe_on(self.ops.device, new_gate=self.new_gate)
        self.result = replace(source.in_format(weight_format(options.dtype or source.format.name)), config=config)
        self.quantised = isinstance(self.result.format, GroupedFormat) and options.tokens != 0

        tokens = planning.DEFAULT_TOKENS[self.ops.device] if options.tokens is None else options.tokens
        plan = planning.make_plan(tokens, self.length, self.sparsity or 0.0, self.ops.device)
        plan = replace(plan, router_sparsity=options.router_sparsity)
        beside = stored_bytes(source) + (self.sampled > 0) * sampling_bytes(config, self.length, self.ops.device)
        self.plan = planning.fit_memory(config, recipe, plan, self.ops, self.quantised, beside, self.world)
        # A resume file is written beside the one before it, and so is the scored result.
        size = stored_bytes(self.result)
        self.open_files(size + max(size, 2 * planning.state_bytes(config, recipe) * (tokens > 0)), recipe)
        self.settings |= {"sparsity": self.sparsity, "dtype": self.result.format.name}
        self.settings |= {"rank": config.gate_rank, "up_activation": config.up_activation}
        self.settings |= {"step": plan.step_tokens, "lr": options.lr, "l1": options.l1}
        if config.experts:
            self.settings |= {"experts": asdict(config.experts), "router_sparsity": options.router_sparsity}
        self.file.bind(self.settings | {"tokens": tokens if options.minutes is None else self.file.tokens})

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
        options, recipe = self.options, self.recipe
        student, teacher = self._networks()
        if self.original is not self.source and student.parameters.thresholds.any():
            recipe = replace(recipe, target=at_once)  # a cast model has no need to start from a half again
        original = self.open_model(self.original)
        tokens = self._budget(student, teacher, original)
        plan = self.plan
        calibration, fitting = (max(1, count // plan.length) for count in (_CALIBRATION_TOKENS, _FIT_TOKENS))
        self.settings["tokens"] = tokens
        self.say("reading the training text" if options.data else "sampling text from the model")
        windows = max(plan.steps * plan.windows, calibration, fitting if self.new_gate else 0)
        # With no training the file is for timing, and a rough figure for its quality is enough.
        text = self.open_text(original, windows, 1 if plan.steps else 0.25)
        before = score_windows(original.decoder, self.held_out)
        self.say(f"NLL {before['nll']:.3f} before casting, on {before['tokens']:,} tokens of {self.eval_text}")
        del original
        # Taken now, since sampled windows would have to be sampled again once training has moved past them.
        settling = self._batches(text, calibration) if recipe.control else []
        if self.new_gate:
            self.say("fitting the LoPA gates")
            fit_gates(student, self.source, self._batches(text, fitting))
        if teacher:
            batches = self._batches(text, min(fitting, plan.steps * plan.windows))
            recipe = recipe.calibrated(self.ops, partial(teacher.residuals, batches))
        if plan.steps:
            rate = planning.peak_rate(recipe, student, plan.steps) if options.lr is None else options.lr
            plan = replace(plan, rate=rate, l1=options.l1 or plan.l1)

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
        trained = student.parameters.as_checkpoint(replace(self.result, casting=casting))
        stored = {name: trained.read(name) for name in trained.config.tensors}
        return replace(trained, source=stored.__getitem__), seconds

    def _batches(self, text: Text, windows: int) -> list[np.ndarray]:
        size = self.plan.micro_windows
        return np.split(text.windows(0, windows), range(size, windows, size))

    def _networks(self) -> tuple[Network, Network | None]:
        config = self.result.config
        matrices = [name for name, shape in config.tensor_shapes().items() if len(shape) == 2 and self.quantised]
        formats: Any = {name: self.result.format_of(name) for name in matrices}
        shapes, known = config.tensor_shapes(), self.source.config.tensor_shapes()

        def read(name: str) -> np.ndarray:
            return self.source.read_float(name) if name in known else np.zeros(shapes[name], np.float32)  # fitted later

        student = Network(Parameters(self.ops, config, read, formats))
        if self.new_gate or (self.recipe.activation is not None and self.recipe.control != "threshold"):
            student.parameters.thresholds[:] = 0
        if not self.recipe.needs_teacher or not self.plan.steps:
            return student, None
        return student, Network(Parameters(self.ops, self.original.config, self.original.read_float))

    def _budget(self, student: Network, teacher: Network | None, original: Model) -> int:
        """Settle the tokens to train on, and say how long they will take."""
        options, plan, estimate = self.options, self.plan, ""
        tokens = self.file.tokens or (
            planning.DEFAULT_TOKENS[self.ops.device] if options.tokens is None else options.tokens
        )
        worth_showing = self.world.first(self.shown) and plan.steps >= _ESTIMATED_STEPS
        if not options.resume and (options.minutes or worth_showing):
            self.say("timing a step")
            seconds = 1 / planning.measure_pace(student, teacher, self.recipe, plan, self.world)
            if self.sampled:
                seconds += self.sampled * SampledText(original, plan.length, 0, 0, 0, self.world).seconds_per_token()
            seconds = self.world.first(seconds)
            if options.minutes:
                tokens = max(1, round(60 * options.minutes / seconds / plan.step_tokens)) * plan.step_tokens
            estimate = f", about {tqdm.format_interval(tokens * seconds)} at {1 / seconds:,.0f} tok/s"
        self.plan = replace(plan, steps=-(-tokens // plan.step_tokens))
        ranks = f" on each of {self.world.size} ranks" * (self.world.size > 1)
        self.say(
            f"casting with {self.recipe.name} on {original.decoder.description}{ranks}: {tokens:,} tokens{estimate}"
        )
        return tokens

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
