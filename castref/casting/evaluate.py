"""The last stage: evaluate a cast through the decoder that will run it, and write it if it is fit for use."""

import itertools
import warnings
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np

from castref.casting.calibrate import Calibration
from castref.casting.level import search
from castref.casting.models import FrozenModel, Models, Student
from castref.casting.presets import Preset
from castref.casting.train import Trained
from castref.data.loss_mask import token_ids
from castref.data.scoring import Logits, logits_of, score_sequences
from castref.data.sequences import batches
from castref.quality import RUINOUS_KL
from castref.train.network.hooks import Hook
from castref.train.ops.activations import Array
from castref.train.run import HeldOut, Run
from castref_engine.checkpoint.base import Checkpoint
from castref_engine.checkpoint.castfile import bytes_per_token
from castref_engine.errors import CastrefError, CastrefWarning

_RECORDED = ("read", "bits", "sparsity", "kl", "top1", "nll", "nll_against", "tokens", "bytes_per_token")
_AGAINST_THE_ORIGINAL = ("kl", "top1", "nll_against")  # which a fine-tune is meant to leave behind
_REPORTED = ("read", "bits", "sparsity", "kl", "kl_se", "top1", "bytes_per_token", "experts_per_token")
_FEWEST_TOKENS, _TOKENS_AT_ONCE = 256, 1100
_DENSITY_SLACK, _SPARSITY_SLACK, _BITS_SLACK = 0.04, 0.015, 0.1  # held-out text is usually this near the training text


@dataclass(frozen=True)
class Result:
    checkpoint: Checkpoint  # with its quality in its record
    metrics: dict[str, Any]
    held_out: HeldOut
    failure: str | None  # why it is not fit for use


class Reference:
    """A model's `Logits` on some sequences. It runs a layer at a time, once, and keeps only its last residuals."""

    def __init__(self, model: FrozenModel, sequences: Sequence[np.ndarray], hooks: Sequence[Hook] = ()) -> None:
        self._network, self._residuals = model.network, dict[bytes, Array]()
        at_once = max(1, _TOKENS_AT_ONCE // max(map(len, sequences)))
        for batch in model.run.progress.each(batches(list(sequences), at_once), 1.0 if hooks else 0.0):
            inputs = token_ids(batch[:, :-1]).astype(np.int64)
            residual = self._network.last_residual(model.run.ops.xp.asarray(inputs), hooks).copy()
            self._residuals |= zip((row.tobytes() for row in inputs), np.split(residual, len(inputs)), strict=True)
        self._network.parameters.forget_layer()

    def __call__(self, tokens: np.ndarray) -> Iterator[Array]:
        return self._logits(tokens.astype(np.int64).tobytes())

    def _logits(self, key: bytes) -> Iterator[Array]:
        return self._network.logits(self._residuals[key])

    def kl_of(self, other: "Reference") -> float:
        """The mean KL of another model from this one, on the same sequences."""
        pairs = (pair for key in self._residuals for pair in zip(other._logits(key), self._logits(key), strict=True))
        total = sum(float(self._network.ops.divergence(*pair)[0]) for pair in pairs)
        return max(total / sum(map(len, self._residuals.values())), 0.0)


def evaluate_checkpoint(
    run: Run, preset: Preset, models: Models, calibration: Calibration, checkpoint: Checkpoint
) -> Result:
    run.progress.stage("evaluating")
    return evaluate(run, preset, calibration.held_out, checkpoint, _original(preset, models, calibration.held_out))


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
    held_out, max_kl, first = calibration.held_out, preset.options.max_kl, student.level.value
    against, share = _original(preset, models, held_out), 1 / 3 if max_kl else 1.0  # a search takes about three

    def best(record: dict[str, Any]) -> Result:
        @cache
        def at(level: float) -> Result:
            student.level.set(level)
            return evaluate(run, preset, held_out, student.as_checkpoint(record), against, share)

        return at(first if max_kl is None else search(lambda level: at(level).metrics["kl"], first, max_kl))

    results = [best(record := trained.record | {"dtype": student.like.format.name})]
    if max_kl and results[0].metrics["kl"] > max_kl and untuned is not None:
        run.progress.say(f"the tuned cast is above {max_kl}, so the untuned one is tried too")
        student.network.parameters.values[:] = untuned  # tuning's own noise can be more than a tight limit
        results.append(best(record if preset.trains else record | {"tokens": 0}))
    return min(results, key=lambda result: result.metrics["kl"])


def deliver(run: Run, preset: Preset, result: Result, trained: Trained) -> dict[str, Any]:
    """Write the cast and return its report. One that has failed is kept under another name, and is an error."""
    checkpoint, metrics, for_timing = result.checkpoint, result.metrics, preset.options.tokens == 0
    out = run.world.first(_free_name(run.out)) if result.failure and not for_timing else run.out
    size = run.write(out, checkpoint)
    if checkpoint.format.quantised and (unrounded := preset.unrounded_beside(out)):
        run.write(unrounded, trained.model.checkpoint)
        run.progress.say(f"kept the unquantised weights as {unrounded}; fine-tune or train further from those")
    run.store.remove()
    if out != run.out:
        cure = _cure(preset, checkpoint)
        raise CastrefError(f"{result.failure}, so it is kept as {out} and not written to --out; {cure}")
    for message in filter(None, [result.failure, *_shortfalls(preset, metrics)]):
        warnings.warn(message, CastrefWarning, stacklevel=3)
    report = {"out": str(run.out), "bytes": size, "dtype": checkpoint.format.name, "device": run.ops.device}
    report |= {"recipe": preset.recipe.name, "tokens": (checkpoint.casting or {})["tokens"]}
    report |= {"nll_before": metrics["nll_against"], "nll_after": metrics["nll"]}
    report |= {"eval_text": result.held_out.name, "eval_tokens": metrics["tokens"]}
    return report | {key: metrics[key] for key in _REPORTED if key in metrics}


def _original(preset: Preset, models: Models, held_out: HeldOut) -> Logits:
    """The teacher's logits. A light cast has no room for a second decoder."""
    return logits_of(models.original.decoder) if preset.trains else Reference(models.teacher, held_out.sequences)


def evaluate(
    run: Run, preset: Preset, held_out: HeldOut, checkpoint: Checkpoint, against: Logits, share: float = 1.0
) -> Result:
    """It counts for that share of the stage's work."""
    run.ops.release()
    metrics = {}
    if run.world.rank == 0:
        sequences = run.progress.each(held_out.sequences, share)
        metrics = score_sequences(run.open_model(checkpoint).decoder, sequences, against=against, xp=run.ops.xp)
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
    cures = ["a wider --dtype"] if checkpoint.format.quantised and options.dtype and not preset.graded else []
    cures += ["more --bits"] if options.bits else []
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
    if options.bits and metrics["bits"] > options.bits + _BITS_SLACK:
        yield f"the model reads {metrics['bits']:.2f} bits on held-out text, above the {options.bits} asked for"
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
