"""`cast`: retrain a model briefly so that most of its gates' outputs are exactly zero."""

import sys
import time
import warnings
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
from threadpoolctl import threadpool_limits
from tqdm import tqdm

from castref import __version__
from castref.analysis.nll import DEFAULT_CONTEXT, score_windows, text_windows
from castref.conversion import save
from castref.devices import choose_device, open_ops
from castref.model import Model
from castref.text.corpus import Sources, corpus_files
from castref.train import planning
from castref.train.data import CorpusText, SampledText, Text, sampling_bytes
from castref.train.log import Log
from castref.train.loop import train
from castref.train.network import Network
from castref.train.parameters import Parameters
from castref.train.recipes import Recipe, at_once
from castref.train.resume import ResumeFile
from castref.train.teachers import find_teacher, fingerprint
from castref.train.thresholds import set_quantiles
from castref.train.trainer import Trainer
from castref_engine.checkpoint.castfile import stored_bytes
from castref_engine.checkpoint.formats import GroupedFormat, weight_format
from castref_engine.checkpoint.sources import Source, locate, open_checkpoint, output_path
from castref_engine.errors import CastrefError, CastrefWarning, check_integer, check_number
from castref_engine.host import usable_cores

DEFAULT_SPARSITY = 0.9
_HELD_OUT_TOKENS, _CALIBRATION_TOKENS = 8192, 4096
_SPARSITY_SLACK = 0.015  # held-out text is usually within a point of the training text
_ESTIMATED_STEPS = 16  # a shorter run is not worth a step to estimate its time


@dataclass(frozen=True, kw_only=True)
class Options:
    """The keywords of `cast`. docs/casting.md describes them."""

    data: Sources | None = None
    sparsity: float | None = None
    tokens: int | None = None
    minutes: float | None = None
    recipe: str | Recipe = "distill"
    lr: float | None = None
    l1: float | None = None
    dtype: str | None = None
    teacher: Source | None = None
    eval_text: Sources | None = None
    log: Source | None = None
    seed: int = 0
    resume: bool = False
    context: int | None = None
    device: str = "auto"
    threads: int | None = None
    progress: bool = False

    def __post_init__(self) -> None:
        check_integer("seed", self.seed, 0)
        for name, low, high in (("tokens", 0, 1 << 44), ("context", 2, 1 << 24)):
            if getattr(self, name) is not None:
                check_integer(name, getattr(self, name), low, high)
        for name, *span in (("sparsity", 0, 0.999), ("minutes", 1e-3, 1e7), ("lr", 0, 1e6), ("l1", 1e-12, 1e6)):
            if getattr(self, name) is not None:
                check_number(name, getattr(self, name), *span)
        if self.tokens is not None and self.minutes is not None:
            raise CastrefError("give the budget as tokens or as minutes, not both")

    def text_files(self) -> list[Path]:
        return [
            file for sources in (self.data, self.eval_text) if sources is not None for file in corpus_files(sources)
        ]


def cast(model: Source, out: Source, **options: Any) -> dict[str, Any]:
    """Cast ``model`` and write it to ``out``. The keywords are the command's flags; see `Options`.

    Returns the held-out ``sparsity``, ``nll_before`` and ``nll_after``, and the ``eval_text`` that they are on.
    """
    job = _Job(model, out, Options(**options))
    with threadpool_limits(job.options.threads or usable_cores(), "blas"):
        report = job.train()
    return job.judge(report)


class _Job:
    def __init__(self, model: Source, out: Source, options: Options) -> None:
        """Everything that can be refused quickly is refused here."""
        self.options, recipe = options, options.recipe
        texts, target = options.text_files(), Path(out).expanduser()
        if target.exists() and any(map(target.samefile, texts)):
            raise CastrefError(f"writing {target} would replace text that is being read; give another name")
        self.ops = open_ops(choose_device(options.device, options.threads), options.threads)
        self.recipe = recipe = (recipe if isinstance(recipe, Recipe) else Recipe.named(recipe)).on(self.ops.device)
        if options.l1 is not None and recipe.control != "l1":
            raise CastrefError(f"the recipe {recipe.name} has no L1 penalty; leave out l1, or use the recipe paper")
        self.sparsity = DEFAULT_SPARSITY if options.sparsity is None and recipe.control else options.sparsity
        self.source = source = open_checkpoint(source_path := locate(model))
        config = replace(source.config, activation=recipe.activation or source.config.activation)
        self.result = replace(source, config=config, format=weight_format(options.dtype or source.format.name))
        self.quantised = isinstance(self.result.format, GroupedFormat) and options.tokens != 0
        if options.context is not None:
            check_integer("context", options.context, 2, config.max_context)

        tokens = planning.DEFAULT_TOKENS[self.ops.device] if options.tokens is None else options.tokens
        length = options.context or min(planning.LENGTH, config.max_context)
        plan = planning.make_plan(tokens, length, self.sparsity or 0.0, self.ops.device)
        beside = stored_bytes(source) + (options.data is None) * sampling_bytes(config, length, self.ops.device)
        self.plan = planning.fit_memory(config, recipe, plan, self.ops, self.quantised, beside)
        # A resume file is written beside the one before it.
        self.path = output_path(
            out, source_path, stored_bytes(self.result) + 2 * planning.state_bytes(config, recipe) * (tokens > 0)
        )
        self.file, self.log = ResumeFile(self.path, options.resume), Log(options.log, self.path)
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
        self.settings |= {"sparsity": self.sparsity, "dtype": self.result.format.name}
        self.settings |= {name: getattr(options, name) for name in ("lr", "l1", "seed", "minutes")}
        self.file.bind(self.settings | {"tokens": tokens if options.minutes is None else self.file.tokens})

    def say(self, message: str) -> None:
        if self.options.progress:
            print(message, file=sys.stderr, flush=True)

    def train(self) -> dict[str, Any]:
        options, recipe = self.options, self.recipe
        student, teacher = self._networks()
        if student.parameters.thresholds.any():  # a cast model has no need to start from a half again
            recipe = replace(recipe, target=at_once)
        original = Model(self.original, self.ops.device, options.threads)
        tokens = self._budget(student, teacher, original)
        plan = self.plan
        if plan.steps:
            rate = planning.peak_rate(recipe, student, plan.steps) if options.lr is None else options.lr
            plan = replace(plan, rate=rate, l1=options.l1 or plan.l1)
        calibration = range(0, max(1, _CALIBRATION_TOKENS // plan.length), plan.micro_windows)
        text = self._text(original, max(plan.steps * plan.windows, calibration.stop))
        self.settings |= {"tokens": tokens, "data": text.fingerprint}
        self.file.bind(self.settings)
        report = self._score_before(original, text)
        del original

        trainer, started = Trainer(student, teacher, recipe, plan) if plan.steps else None, time.monotonic()
        if trainer:
            train(trainer, text, self.file, self.log, options.progress)
        report["training_seconds"] = time.monotonic() - started
        if recipe.control and (trainer is None or trainer.budget):
            self.say("setting the thresholds")
            batches = [text.windows(start, plan.micro_windows) for start in calibration]
            if trainer and trainer.budget:
                trainer.budget.settle(batches, plan.sparsity)
            else:
                set_quantiles(student, batches, plan.sparsity)

        casting = self.settings | self.casting | {"lr": plan.rate, "tokens": plan.steps * plan.step_tokens}
        casting["timing_only"] = not plan.steps and recipe.activation is not None
        size = save(
            self.path, student.parameters.as_checkpoint(replace(self.result, casting=casting)), options.progress
        )
        self.file.remove()
        return {"out": str(self.path), "bytes": size, "recipe": recipe.name, "tokens": casting["tokens"]} | report

    def _networks(self) -> tuple[Network, Network | None]:
        config = self.result.config
        matrices = [name for name, shape in config.tensor_shapes().items() if len(shape) == 2 and self.quantised]
        formats: Any = {name: self.result.format_of(name) for name in matrices}
        student = Network(Parameters(self.ops, config, self.source.read_float, formats))
        if self.recipe.activation is not None and self.recipe.control != "threshold":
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
        if not options.resume and (options.minutes or (options.progress and plan.steps >= _ESTIMATED_STEPS)):
            self.say("timing a step")
            seconds = 1 / planning.measure_pace(student, teacher, self.recipe, plan)
            if options.data is None:
                seconds += SampledText(original, plan.length, 0, 0, 0).seconds_per_token()
            if options.minutes:
                tokens = max(1, round(60 * options.minutes / seconds / plan.step_tokens)) * plan.step_tokens
            estimate = f", about {tqdm.format_interval(tokens * seconds)} at {1 / seconds:,.0f} tok/s"
        self.plan = replace(plan, steps=-(-tokens // plan.step_tokens))
        self.say(f"casting with {self.recipe.name} on {original.decoder.description}: {tokens:,} tokens{estimate}")
        return tokens

    def _text(self, original: Model, windows: int) -> Text:
        options, length = self.options, self.plan.length
        # With no training the file is for timing, and a rough figure for its quality is enough.
        held_out = max(1, _HELD_OUT_TOKENS // (1 if self.plan.steps else 4) // length)
        sizes = (length, windows, 0 if options.eval_text else held_out, options.seed)
        self.say("sampling text from the model" if options.data is None else "reading the training text")
        return (
            SampledText(original, *sizes)
            if options.data is None
            else CorpusText(original.tokenizer, options.data, *sizes)
        )

    def _score_before(self, original: Model, text: Text) -> dict[str, Any]:
        if self.options.eval_text is None:
            self.held_out: list[np.ndarray] = list(text.held_out())
            described = text.description
        else:
            size = min(DEFAULT_CONTEXT, original.decoder.context)
            self.held_out = list(text_windows(original.tokenizer, self.options.eval_text, size, _HELD_OUT_TOKENS))
            described = ", ".join(map(str, corpus_files(self.options.eval_text)))
        before = score_windows(original.decoder, self.held_out)
        self.say(f"NLL {before['nll']:.3f} before casting, on {before['tokens']:,} tokens of {described}")
        return {"nll_before": before["nll"], "eval_text": described, "eval_tokens": before["tokens"]}

    def judge(self, report: dict[str, Any]) -> dict[str, Any]:
        """Score the file as it was written, through the decoder that will run it."""
        model = Model(open_checkpoint(self.path), self.ops.device, self.options.threads)
        after = score_windows(model.decoder, self.held_out)
        if self.sparsity is not None and after["sparsity"] < self.sparsity - _SPARSITY_SLACK:
            cures = {"threshold": "train on text more like it", "l1": "train for longer, or raise --l1"}
            warnings.warn(
                f"the sparsity on held-out text is {after['sparsity']:.3f}, short of the {self.sparsity} asked for; "
                + cures.get(self.recipe.control or "", f"the recipe {self.recipe.name} does not steer sparsity"),
                CastrefWarning,
                stacklevel=3,
            )
        return report | {"nll_after": after["nll"], "sparsity": after["sparsity"], "device": model.device}
