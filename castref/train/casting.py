"""`cast`: retrain a model briefly so that most of its gates' outputs are exactly zero."""

import time
import warnings
from dataclasses import asdict, replace
from functools import partial
from typing import Any

import numpy as np
from threadpoolctl import threadpool_limits
from tqdm import tqdm

from castref.model import Model
from castref.text.scoring import score_windows
from castref.train.casts.gate_fit import fit_gates
from castref.train.casts.options import Options
from castref.train.casts.teachers import find_teacher, fingerprint
from castref.train.network.parameters import Parameters
from castref.train.network.transformer import Network
from castref.train.recipes import at_once
from castref.train.runs import job
from castref.train.runs.data import CorpusText, MixedText, SampledText, Text, sampling_bytes
from castref.train.runs.job import Job
from castref.train.runs.loop import train
from castref.train.steps import planning
from castref.train.steps.thresholds import set_quantiles
from castref.train.steps.trainer import Trainer
from castref.version import __version__
from castref_engine.checkpoint.castfile import stored_bytes
from castref_engine.checkpoint.formats import GroupedFormat, weight_format
from castref_engine.checkpoint.sources import Source, locate, open_checkpoint, output_path
from castref_engine.errors import CastrefError, CastrefWarning, check_integer

DEFAULT_SPARSITY = 0.9
_CALIBRATION_TOKENS, _FIT_TOKENS = 4096, 16_384
_SPARSITY_SLACK = 0.015  # held-out text is usually within a point of the training text
_ESTIMATED_STEPS = 16  # a shorter run is not worth a step to estimate its time


def cast(model: Source, out: Source, **options: Any) -> dict[str, Any]:
    """Cast ``model`` and write it to ``out``. The keywords are the command's flags; see `Options`.

    Returns the held-out ``sparsity``, ``nll_before`` and ``nll_after``, and the ``eval_text`` that they are on.
    """
    run = _Cast(model, out, Options(**options))
    with threadpool_limits(run.threads, "blas"):
        report = run.train()
    return run.judge(report)


class _Cast(Job[Options]):
    def __init__(self, model: Source, out: Source, options: Options) -> None:
        """Everything that can be refused quickly is refused here."""
        super().__init__(options, out)
        recipe = options.recipe_on(self.ops.device)
        if options.l1 is not None and recipe.control != "l1":
            raise CastrefError(f"the recipe {recipe.name} has no L1 penalty; leave out l1, or use the recipe paper")
        self.sparsity = DEFAULT_SPARSITY if options.sparsity is None and recipe.control else options.sparsity
        self.source = source = open_checkpoint(source_path := locate(model))
        config, self.sampled = options.config_from(source.config, recipe), options.sampled_share(recipe, source)
        self.new_gate = config.gate_rank != source.config.gate_rank
        self.recipe = recipe = options.recipe_on(self.ops.device, new_gate=self.new_gate)
        self.result = replace(source, config=config, format=weight_format(options.dtype or source.format.name))
        self.quantised = isinstance(self.result.format, GroupedFormat) and options.tokens != 0
        if options.context is not None:
            check_integer("context", options.context, 2, config.max_context)

        tokens = planning.DEFAULT_TOKENS[self.ops.device] if options.tokens is None else options.tokens
        length = options.context or min(planning.LENGTH, config.max_context)
        plan = planning.make_plan(tokens, length, self.sparsity or 0.0, self.ops.device)
        plan = replace(plan, router_sparsity=options.router_sparsity)
        beside = stored_bytes(source) + (self.sampled > 0) * sampling_bytes(config, length, self.ops.device)
        self.plan = planning.fit_memory(config, recipe, plan, self.ops, self.quantised, beside, self.world)
        # A resume file is written beside the one before it.
        self.path = output_path(
            out, source_path, stored_bytes(self.result) + 2 * planning.state_bytes(config, recipe) * (tokens > 0)
        )
        self.file, self.log = self.open_records()
        self.original, teacher = find_teacher(source, model, options.teacher)
        if self.original is not source:
            output_path(out, locate(teacher["name"]), 0)
        own = teacher["fingerprint"] if self.original is source else fingerprint(source)
        self.casting: dict[str, Any] = {"teacher": teacher, "castref": __version__}
        self.settings = {
            "model": own,
            "teacher": teacher["fingerprint"],
            "recipe": recipe.describe(),
            "context": length,
        }
        self.settings |= {"sparsity": self.sparsity, "dtype": self.result.format.name, "step": plan.step_tokens}
        self.settings |= {"rank": config.gate_rank, "up_activation": config.up_activation, "sampled": self.sampled}
        self.settings |= {name: getattr(options, name) for name in ("lr", "l1", "seed", "minutes")}
        if config.experts:
            self.settings |= {"experts": asdict(config.experts), "router_sparsity": options.router_sparsity}
        self.file.bind(self.settings | {"tokens": tokens if options.minutes is None else self.file.tokens})

    def train(self) -> dict[str, Any]:
        options, recipe = self.options, self.recipe
        student, teacher = self._networks()
        if self.original is not self.source and student.parameters.thresholds.any():
            recipe = replace(recipe, target=at_once)  # a cast model has no need to start from a half again
        original = self.open_model(self.original)
        tokens = self._budget(student, teacher, original)
        plan = self.plan
        calibration, fitting = (max(1, count // plan.length) for count in (_CALIBRATION_TOKENS, _FIT_TOKENS))
        text = self._text(original, max(plan.steps * plan.windows, calibration, self.new_gate * fitting))
        self.settings |= {"tokens": tokens, "data": text.fingerprint}
        self.file.bind(self.settings)
        report = self._score_before(original, text)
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
        report["training_seconds"] = time.monotonic() - started
        if recipe.control and (trainer is None or trainer.budget):
            self.say("setting the thresholds")
            if trainer and trainer.budget:
                trainer.budget.settle(settling, plan.sparsity)
            else:
                set_quantiles(student, settling, plan.sparsity)

        casting = self.settings | self.casting | {"lr": plan.rate, "tokens": plan.steps * plan.step_tokens}
        casting["timing_only"] = not plan.steps and (recipe.activation is not None or self.new_gate)
        size = self.write(self.path, student.parameters.as_checkpoint(replace(self.result, casting=casting)))
        self.file.remove()
        return {"out": str(self.path), "bytes": size, "recipe": recipe.name, "tokens": casting["tokens"]} | report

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

    def _text(self, original: Model, windows: int) -> Text:
        options, length = self.options, self.plan.length
        # With no training the file is for timing, and a rough figure for its quality is enough.
        held_out = max(1, job.HELD_OUT_TOKENS // (1 if self.plan.steps else 4) // length)
        held_out = 0 if options.eval_text else held_out
        if options.data is None:
            self.say("sampling text from the model")
            return SampledText(original, length, windows, held_out, options.seed, self.world)
        self.say("reading the training text")
        sampled = int(windows * self.sampled)
        corpus = CorpusText(original.tokenizer, options.data, length, windows - sampled, held_out, options.seed)
        if not sampled:
            return corpus
        return MixedText(corpus, SampledText(original, length, sampled, 0, options.seed, self.world), self.sampled)

    def _score_before(self, original: Model, text: Text) -> dict[str, Any]:
        described = self.hold_out(text, original.tokenizer, original.decoder.context)
        before = score_windows(original.decoder, self.held_out)
        self.say(f"NLL {before['nll']:.3f} before casting, on {before['tokens']:,} tokens of {described}")
        return {"nll_before": before["nll"], "eval_text": described, "eval_tokens": before["tokens"]}

    def judge(self, report: dict[str, Any]) -> dict[str, Any]:
        after = self.score()
        if self.sparsity is not None and after["sparsity"] < self.sparsity - _SPARSITY_SLACK:
            cures = {"threshold": "train on text more like it", "l1": "train for longer, or raise --l1"}
            warnings.warn(
                f"the sparsity on held-out text is {after['sparsity']:.3f}, short of the {self.sparsity} asked for; "
                + cures.get(self.recipe.control or "", f"the recipe {self.recipe.name} does not steer sparsity"),
                CastrefWarning,
                stacklevel=3,
            )
        experts, goal = self.result.config.experts, self.options.router_sparsity or 0
        if experts and (idle := 1 - after["experts_per_token"] / experts.count) < goal - _SPARSITY_SLACK:
            message = f"{idle:.3f} of the experts are idle on held-out text, short of {goal}; train for longer"
            warnings.warn(message, CastrefWarning, stacklevel=3)
        kept = {key: after[key] for key in ("sparsity", "experts_per_token", "device") if key in after}
        return report | {"nll_after": after["nll"]} | kept
