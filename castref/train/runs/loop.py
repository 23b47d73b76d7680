"""Runs a trainer to the end of its plan, showing progress and saving as it goes."""

import signal
import sys
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager

from castref.progress import progress_bar
from castref.train.runs.data import Text
from castref.train.runs.log import Log
from castref.train.runs.resume import ResumeFile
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
        with bar, _interrupts_noted(trainer.split is not None) as interrupts:
            while trainer.done < plan.steps:
                report = trainer.step(text.windows(trainer.done * plan.windows, plan.windows))
                trainer.whole = False  # or Ctrl-C would save a state from which this never runs
                log.add(report, after_step() if after_step else None)
                trainer.whole = True
                bar.set_postfix_str(f"loss {report.loss:.3f}, sparsity {report.sparsity:.3f}", refresh=False)
                bar.update(plan.step_tokens)
                due, stopped = time.monotonic() - saved_at > SAVE_SECONDS, bool(interrupts)
                if trainer.split:  # saving takes every rank, so they must decide as one
                    due, stopped = map(any, zip(*trainer.split.world.gather((due, stopped)), strict=True))
                if due or stopped:
                    file.save(trainer)
                    saved_at = time.monotonic()
                if stopped:
                    raise KeyboardInterrupt
    except KeyboardInterrupt:
        if trainer.whole and not trainer.split:
            file.save(trainer)
        if progress:
            print(f"stopped; the same command with --resume goes on from {file.path}", file=sys.stderr)
        raise


@contextmanager
def _interrupts_noted(wanted: bool) -> Iterator[list[int]]:
    """If wanted, the first Ctrl-C is only added to the list, so that the step under way can end on every rank."""
    noted: list[int] = []
    if not wanted or threading.current_thread() is not threading.main_thread():
        yield noted
        return

    def note(number: int, frame: object) -> None:
        noted.append(number)
        signal.signal(signal.SIGINT, before)

    before = signal.signal(signal.SIGINT, note)
    try:
        yield noted
    finally:
        signal.signal(signal.SIGINT, before)
