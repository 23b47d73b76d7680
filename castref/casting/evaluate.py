"""The last stage: evaluate a cast through the decoder that will run it, and write it if it is fit for use."""

import itertools
import warnings
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np

from castref.casting.calibrate import Calibration
from castref.casting.level import search
from castref.casting.models import Models, Student
from castref.casting.presets import Preset
from castref.casting.train import Trained
from castref.data.scoring import Logits, logits_of, score_windows
from castref.quality import RUINOUS_KL
from castref.train.ops.activations import Array
from castref.train.run import HeldOut, Run
from castref_engine.checkpoint.base import Checkpoint
from castref_engine.checkpoint.castfile import bytes_per_token
from castref_engine.errors import CastrefError, CastrefWarning

_RECORDED = ("read", "bits", "sparsity", "kl", "top1", "nll", "nll_against", "tokens", "bytes_per_token")
_AGAINST_THE_ORIGINAL = ("kl", "top1", "nll_against")  # which a fine-tune is meant to leave behind
_REPORTED = ("read", "bits", "sparsity", "kl", "kl_se", "top1", "bytes_per_token", "experts_per_token")
_FEWEST_TOKENS = 256
_DENSITY_SLACK, _SPARSITY_SLACK = 0.04, 0.015  # held-out text is usually this near the training text


@dataclass(frozen=True)
class Result:
    checkpoint: Checkpoint  # with its quality in its record
    metrics: dict[str, Any]
    held_out: HeldOut
    failure: str | None  # why it is not fit for use


def evaluate_trained(run: Run, preset: Preset, models: Models, calibration: Calibration, trained: Trained) -> Result:
    run.progress.stage("evaluating")
    return _evaluate(run, preset, calibration.held_out, trained.model.checkpoint, _original(run, preset, models))


def evaluate_student(
    run: Run,
    preset: Preset,
    models: Models,
    calibration: Calibration,
    trained: Trained,
    student: Student,
    untuned: Array | None,
) -> Result:
    """With max_kl, the level is first searched for on the held-out text."""
    run.progress.stage("evaluating")
    against, max_kl, first = _original(run, preset, models), preset.options.max_kl, student.level.value

    def best(record: dict[str, Any]) -> Result:
        @cache
        def at(level: float) -> Result:
            student.level.set(level)
            return _evaluate(run, preset, calibration.held_out, student.as_checkpoint(record), against)

        return at(first if max_kl is None else search(lambda level: at(level).metrics["kl"], first, max_kl))

    results = [best(record := trained.record | {"dtype": student.like.format.name})]
    if max_kl and results[0].metrics["kl"] > max_kl and untuned is not None:
        run.progress.say(f"the tuned cast is above {max_kl}, so the untuned one is tried too")
        student.network.parameters.values[:] = untuned  # tuning's own noise can be more than a tight limit
        results.append(best(record if preset.trains else record | {"tokens": 0}))
    return min(results, key=lambda result: result.metrics["kl"])


def deliver(run: Run, preset: Preset, result: Result) -> dict[str, Any]:
    """Write the cast and return its report. One that has failed is kept under another name, and is an error."""
    checkpoint, metrics, for_timing = result.checkpoint, result.metrics, preset.options.tokens == 0
    if result.failure and not for_timing:
        run.write(kept := run.world.first(_free_name(run.out)), checkpoint)
        run.store.remove()
        cure = _cure(preset, checkpoint)
        raise CastrefError(f"{result.failure}, so it is kept as {kept} and not written to --out; {cure}")
    size = run.write(run.out, checkpoint)
    run.store.remove()
    for message in filter(None, [result.failure, *_shortfalls(preset, metrics)]):
        warnings.warn(message, CastrefWarning, stacklevel=3)
    report = {"out": str(run.out), "bytes": size, "dtype": checkpoint.format.name, "device": run.ops.device}
    report |= {"recipe": preset.recipe.name, "tokens": (checkpoint.casting or {})["tokens"]}
    report |= {"nll_before": metrics["nll_against"], "nll_after": metrics["nll"]}
    report |= {"eval_text": result.held_out.name, "eval_tokens": metrics["tokens"]}
    return report | {key: metrics[key] for key in _REPORTED if key in metrics}


def _original(run: Run, preset: Preset, models: Models) -> Logits:
    """The teacher's logits. A light cast has no room for a second decoder, and runs the teacher a layer at a time."""
    if preset.trains:
        return logits_of(models.original.decoder)
    ops, teacher = run.ops, models.teacher.network

    @cache
    def last_residual(tokens: tuple[int, ...]) -> Array:
        return teacher.last_residual(ops.xp.asarray([tokens]))

    def logits(tokens: np.ndarray) -> Iterator[np.ndarray]:
        return map(ops.to_host, teacher.logits(last_residual(tuple(tokens.tolist()))))

    return logits


def _evaluate(run: Run, preset: Preset, held_out: HeldOut, checkpoint: Checkpoint, against: Logits) -> Result:
    run.ops.release()
    metrics, passes = {}, 3 if preset.options.max_kl else 1  # about so many, in a search
    if run.world.rank == 0:
        sequences = run.progress.each(held_out.sequences, 1 / passes)
        metrics = score_windows(run.open_model(checkpoint).decoder, sequences, against=against)
        metrics["bytes_per_token"] = bytes_per_token(checkpoint, metrics["bits"])
    metrics = run.world.first(metrics)

    # A recipe that learns from the text is free to leave the original, so its loss is the rise in NLL.
    kl, max_kl, learns_text = metrics["kl"], preset.options.max_kl, not preset.recipe.needs_teacher
    name, loss = ("rise in NLL", metrics["nll_rise"]) if learns_text else ("KL from the original", kl)
    failure, ruined = None, not loss <= RUINOUS_KL
    if ruined:
        failure = f"the cast is ruined: its {name} is {loss:.2f}, above {RUINOUS_KL:g}"
    elif max_kl and kl > max_kl:
        failure = f"even with nothing skipped the cast's KL is {kl:.3g}, above {max_kl}"
    left_out = _AGAINST_THE_ORIGINAL if preset.recipe.fine_tunes else ()
    quality = {key: metrics[key] for key in _RECORDED if key not in left_out} | {"text": held_out.description}
    quality |= {"ruined": ruined} if learns_text else {}
    return Result(
        replace(checkpoint, casting={**(checkpoint.casting or {}), "quality": quality}), metrics, held_out, failure
    )


def _cure(preset: Preset, checkpoint: Checkpoint) -> str:
    options = preset.options
    cures = ["a wider --dtype"] if checkpoint.format.quantised and options.dtype else []
    if options.max_kl:
        cures.append("a larger --max-kl" if options.max_kl <= RUINOUS_KL else "a smaller --max-kl")
    elif (options.read or 1) < 1 or options.sparsity:
        cures.append("a higher --read" if options.read else "a lower --sparsity")
    return "give " + " or ".join([*cures, "a lower --lr" if options.lr else "more --tokens"])


def _free_name(out: Path) -> Path:
    names = (out.with_stem(f"{out.stem}.failed{number if number > 1 else ''}") for number in itertools.count(1))
    return next(name for name in names if not name.exists() and not name.is_symlink())


def _shortfalls(preset: Preset, metrics: dict[str, Any]) -> Iterator[str]:
    """Where a cast that is fit for use differs from what was asked for."""
    options, recipe, experts = preset.options, preset.recipe, preset.config.experts
    if options.read and metrics["read"] > options.read + _DENSITY_SLACK:
        yield f"the density on held-out text is {metrics['read']:.3f}, above {options.read}; give --data more like it"
    if options.max_kl and metrics["tokens"] < _FEWEST_TOKENS:
        yield f"only {metrics['tokens']} held-out tokens measured the KL; give more --data or --eval-text"
    if options.sparsity and metrics["sparsity"] < options.sparsity - _SPARSITY_SLACK:
        cures = {"threshold": "train on text more like it", "l1": "train for longer, or raise --l1"}
        cure = cures.get(recipe.control or "", f"the recipe {recipe.name} does not steer sparsity")
        yield f"the held-out sparsity is {metrics['sparsity']:.3f}, short of the {options.sparsity} asked for; {cure}"
    if experts and (goal := options.router_sparsity):
        idle = 1 - metrics["experts_per_token"] / experts.count
        if idle < goal - _SPARSITY_SLACK:
            yield f"{idle:.3f} of the experts are idle on held-out text, short of {goal}; train for longer"
