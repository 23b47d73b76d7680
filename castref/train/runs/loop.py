"""Runs a trainer to the end of its plan, showing progress and saving as it goes."""

import sys
import time
from collections.abc import Callable, Mapping

from castref.data.sequences import Text
from castref.progress import progress_bar
from castref.train.runs.log import Log
from castref.train.runs.resume import ResumeFile
from castref.train.runs.stopping import interrupts_noted
from castref.train.steps.trainer import Trainer

SAVE_SECONDS = 120.0


def train(
    trainer: Trainer,
    text: Text,
    file: ResumeFile,
    log: Log,
    progress: bool,
    after_step: Callable[[], Mapping[str, float] | None] | None = None,
    on_restored: Callable[[], None] | None = None,
) -> None:
    """``after_step`` may return further figures for the step's line of the log."""
    plan, saved_at = trainer.plan, time.monotonic()
    file.restore(trainer)
    if on_restored:
        on_restored()
    log.keep(trainer.done)
    bar = progress_bar(
        progress,
        "training",
        total=plan.steps * plan.step_tokens,
        initial=trainer.done * plan.step_tokens,
        unit="tok",
        unit_scale=True,
        smoothing=0.05,
    )
    try:
        with bar, interrupts_noted(trainer.split is not None) as interrupts:
            while trainer.done < plan.steps:
                report = trainer.step(text.windows(trainer.done * plan.windows, plan.windows))
                trainer.whole = False  # or Ctrl-C would save a state from which this never runs
                log.add(report, after_step() if after_step else None)
                trainer.whole = True
                bar.set_postfix_str(f"loss {report.loss:.3f}, sparsity {report.sparsity:.3f}", refresh=False)
                bar.update(plan.step_tokens)
                decisions = [(time.monotonic() - saved_at > SAVE_SECONDS, interrupts)]
                if trainer.split:  # saving takes every rank, so they must decide as one
                    decisions = trainer.split.world.gather(decisions[0])
                stop = next((noted[0] for _, noted in decisions if noted), None)
                if stop or any(due for due, _ in decisions):
                    file.save(trainer)
                    saved_at = time.monotonic()
                if stop:
                    raise stop
    except KeyboardInterrupt:
        if trainer.whole and not trainer.split:
            file.save(trainer)
        if progress:
            print(f"stopped; the same command with --resume goes on from {file.path}", file=sys.stderr)
        raise
