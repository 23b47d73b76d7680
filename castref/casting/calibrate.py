"""The first stage: settle the budget, open the text, and measure the importance of each entry."""

import warnings
from collections.abc import Iterable
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np

from castref.casting import budget as budgets
from castref.casting import importance as measuring
from castref.casting import memory
from castref.casting.budget import Budget
from castref.casting.importance import Importance
from castref.casting.models import Models, trainable_student
from castref.casting.presets import Preset
from castref.data.builtin import BuiltinText
from castref.data.loss_mask import token_ids
from castref.data.prompts import PROMPTS
from castref.data.sequences import ConversationText, CorpusText, MixedText, SampledText, Sequences, Text, batches
from castref.train import planning
from castref.train.network.hooks import Site
from castref.train.run import HeldOut, Run
from castref_engine.checkpoint.castfile import stored_bytes
from castref_engine.errors import CastrefError, CastrefWarning
from castref_engine.world import ALONE, World

_SEQUENCES_AT_ONCE = 64  # between two chances to save the sampled text


@dataclass(frozen=True)
class Calibration:
    budget: Budget
    text: Text
    skipped: int  # the text's first sequences, which an earlier run has trained on
    sequences: list[np.ndarray]  # those that come next, with no loss mask, for every stage to take its share of
    held_out: HeldOut
    snapshots: dict[int, Path]  # by the step that each follows
    unrounded: Path | None  # if the user named one

    def batches(self, count: int, world: World = ALONE) -> list[np.ndarray]:
        """A rank's share of the first so many sequences, in micro-batches."""
        return batches(self.sequences[:count], self.budget.plan.micro_batch, world)

    def training_sequences(self, start: int, count: int) -> Sequences:
        return self.text.sequences(self.skipped + start, count)


def calibrate(run: Run, preset: Preset, models: Models) -> Calibration:
    """All that can be refused quickly is refused before any text is read."""
    options, store, device, length = preset.options, run.store, run.ops.device, budgets.default_length(preset)
    tokens = budgets.default_tokens(preset, device) if options.tokens is None else options.tokens
    budget = memory.fit_memory(run, preset, budgets.make_budget(preset, tokens, length, device))
    snapshots, unrounded = _check_outputs(run, preset, budget)
    if options.minutes:
        tokens = store.resumed.get("tokens") or _tokens_in_time(run, preset, models, budget)
        budget = memory.fit_memory(run, preset, budgets.make_budget(preset, tokens, length, device))
    run.progress.say(budgets.describe(run, preset, budget))  # before the settings, which read the whole model
    context = options.context if preset.recipe.fine_tunes else length
    store.bind(preset.settings | preset.source_settings | {"context": context, "tokens": tokens})
    run.progress.expect(budgets.work_of(preset, budget))

    run.progress.stage("preparing text")
    skipped = preset.earlier_tokens // length
    text, corpus = _open_text(run, preset, models, budget, skipped)
    store.bind({"data": text.fingerprint})
    if isinstance(corpus, ConversationText):  # a step takes as many conversations as have its tokens on average
        budget = budgets.make_budget(preset, tokens, round(corpus.lengths.mean()), device)
        budget = memory.fit_memory(
            run, preset, budget, longest=max(corpus.lengths.max(), length * (preset.sampled > 0))
        )
    by_step = _snapshot_steps(snapshots, budget)
    held_out = run.held_out(text, models.original.tokenizer, preset.config.max_context)
    sequences = store.sequences("text")
    while (missing := budget.calibration - len(sequences)) > 0:
        more = text.sequences(skipped + len(sequences), min(_SEQUENCES_AT_ONCE, missing))
        store.put_sequences("text", sequences := [*sequences, *map(token_ids, more)])
        run.progress.advance(len(more) / budget.calibration)
    if not preset.trains:
        models.original.close_decoder()
    return Calibration(budget, text, skipped, sequences, held_out, by_step, unrounded)


def measure_importance(run: Run, preset: Preset, models: Models, calibration: Calibration) -> Importance:
    """A deep cast measures its teacher, since a student whose activation was just swapped is far from any use."""
    run.progress.stage("measuring")
    model, budget = models.teacher if preset.trains else models.source, calibration.budget
    shapes = measuring.site_shapes(model.config)
    if not run.store.has_stage("importance"):
        own = run.progress.each(calibration.batches(budget.importance, run.world))
        found = measuring.measure(model.network, own, run.world, preset.trains or budget.plan.recompute)
        arrays = {f"{kind}.{site.value}": each[site] for kind, each in found._asdict().items() for site in shapes}
        run.store.put("importance", arrays)
        run.ops.release()
    stored = (
        {site: run.store.array(f"importance.{kind}.{site.value}", shape) for site, shape in shapes.items()}
        for kind in Importance._fields
    )
    importance = Importance(*stored)
    squares, layers = importance.mean_square[Site.ACTIVATION], model.config.layers
    warn_of_unreached(
        own[: layer.d_ff].reshape(layer.n_experts, -1).any(axis=1) for own, layer in zip(squares, layers, strict=True)
    )
    return importance


def warn_of_unreached(taken: Iterable[np.ndarray]) -> None:
    """``taken`` has, for each layer, whether any token took each of its experts."""
    missed = [f"{layer}.{expert}" for layer, own in enumerate(taken) for expert in np.flatnonzero(own == 0)]
    if missed:
        warnings.warn(
            f"the calibration text reaches none of {len(missed):,} experts (by layer: {', '.join(missed[:8])}"
            f"{', ...' * (len(missed) > 8)}), so they may lose more than the others; give --data like your own text",
            CastrefWarning,
            stacklevel=2,
        )


def _check_outputs(run: Run, preset: Preset, budget: Budget) -> tuple[list[Path], Path | None]:
    """Check every file that the cast will write. Returns the paths of the snapshots and of the unquantised cast."""
    options, count = preset.options, preset.options.snapshots or 0
    snapshots = [run.out.with_stem(f"{run.out.stem}.snapshot{number + 1}") for number in range(count)]
    unrounded = options.unrounded or preset.unrounded_beside(run.out)
    others = [*snapshots, *([] if unrounded is None else [unrounded])]
    size = memory.disk_bytes(preset, budget) + len(others) * stored_bytes(preset.trained)
    paths = run.check_outputs([run.out, *others], [preset.path, preset.teacher.path], size)
    if options.minutes is None and not preset.recipe.fine_tunes:
        _snapshot_steps(snapshots, budget)
    return snapshots, None if options.unrounded is None else paths[-1]


def _snapshot_steps(snapshots: list[Path], budget: Budget) -> dict[int, Path]:
    """The snapshots divide the run evenly, and none is at its end."""
    plan, parts = budget.plan, len(snapshots) + 1
    if snapshots and plan.steps < parts:
        raise CastrefError(f"{parts - 1} snapshots need {parts} steps of {plan.step_tokens:,}; give more --tokens")
    return {plan.steps * number // parts: path for number, path in enumerate(snapshots, 1)}


def _tokens_in_time(run: Run, preset: Preset, models: Models, budget: Budget) -> int:
    """The budget that takes about the minutes asked for, by the pace of a pass or a step."""
    plan, world, seconds = budget.plan, run.world, 60 * (preset.options.minutes or 0)
    if not preset.trains:
        pace = world.first(planning.forward_pace(models.source.network, plan))
        return budgets.tokens_within(preset, seconds * world.size * pace, plan.length, run.ops.device)
    run.progress.say("timing a step")
    teacher = models.teacher.network if preset.recipe.needs_teacher else None
    per_token = 1 / planning.training_pace(trainable_student(run, preset, plan), teacher, preset.recipe, plan, world)
    run.ops.release()
    if preset.sampled:
        per_token += preset.sampled * SampledText(models.original, plan.length, 0, 0, 0, world).seconds_per_token()
    return max(1, round(seconds / world.first(per_token) / plan.step_tokens)) * plan.step_tokens


def _open_text(
    run: Run, preset: Preset, models: Models, budget: Budget, skipped: int
) -> tuple[Text, CorpusText | None]:
    """The training text, and the part of it that comes from ``--data``."""
    options, plan, original = preset.options, budget.plan, models.original
    count = skipped + max(plan.steps * plan.sequences, budget.calibration)
    held_out = run.held_out_count(plan.length, budgets.held_out_share(preset))

    def sampled_text(count: int, held_out: int) -> Text:
        prompts = PROMPTS if preset.sparsifies or not preset.trains else ()
        sampler = partial(SampledText, original, plan.length, seed=options.seed, world=run.world, prompts=prompts)
        if not preset.built_in_text:
            return sampler(count, held_out)
        text = BuiltinText(original.tokenizer, plan.length, held_out)
        text.further = sampler(count - len(text), 0) if count > len(text) else None
        return text

    if options.data is None:
        return sampled_text(count, held_out), None
    sampled = int(count * preset.sampled)
    sample = (original.tokenizer, run.data, plan.length, count - sampled, held_out, options.seed)
    if preset.recipe.fine_tunes:
        corpus: CorpusText = ConversationText(*sample, limit=options.context or preset.config.max_context)
    else:
        corpus = CorpusText(*sample)
    return MixedText(corpus, sampled_text(sampled, 0), preset.sampled) if sampled else corpus, corpus
