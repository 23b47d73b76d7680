"""Runs a trainer to the end of its plan, logging and saving as it goes."""

import time
from collections.abc import Callable, Mapping

from castref.data.sequences import Sequences
from castref.train.run import Run
from castref.train.signals import interrupts_noted
from castref.train.trainer import Trainer


def run_steps(
    run: Run,
    stage: str,
    trainer: Trainer,
    sequences: Callable[[int, int], Sequences],
    after_step: Callable[[int], Mapping[str, float] | None] = lambda done: None,
    logged: bool = True,
) -> None:
    """Take the steps that the store's ``stage`` lacks, on ``sequences(start, count)``.

    ``after_step`` gets the number of steps done, and may return further metrics for that step's line of the log.
    """
    plan, store, split = trainer.plan, run.store, trainer.weights.split
    store.restore_trainer(stage, trainer)
    trainer.controller.start()
    if logged:
        run.log.start(trainer.done)
    first, started = trainer.done, time.monotonic()
    saved = first
    try:
        with interrupts_noted(split is not None) as interrupts:
            while trainer.done < plan.steps:
                report = trainer.step(sequences(trainer.done * plan.sequences, plan.sequences))
                trainer.whole = False  # or Ctrl-C would save a state from which this never runs
                line = report._asdict() | dict(after_step(trainer.done) or {})
                if logged:
                    run.log.add(line)
                trainer.whole = True
                pace = (trainer.done - first) * plan.step_tokens / (time.monotonic() - started)
                run.progress.advance(
                    1 / plan.steps, f"loss {report.loss:.3f}, sparsity {report.sparsity:.3f}, {pace:,.0f} tok/s"
                )
                decisions = [(store.is_due, interrupts)]
                if split:  # saving takes every rank, so they must decide as one
                    decisions = run.world.gather(decisions[0])
                stop = next((noted[0] for _, noted in decisions if noted), None)
                if stop or any(due for due, _ in decisions):
                    store.save_trainer(stage, trainer)
                    saved = trainer.done
                if stop:
                    raise stop
    except BaseException:
        if trainer.whole and trainer.done > saved and not split:
            store.save_trainer(stage, trainer)
        raise
