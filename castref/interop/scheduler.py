"""Runs many completions on one model: it decodes them together, and copies a prompt's start from an earlier one."""

import logging
import threading
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from castref.text.generation import Completion
from castref.text.prefixes import shared_length
from castref_engine.errors import CastrefError
from castref_engine.interface import Decoder

_FINISHED_KEPT = 4  # caches, for later prompts that start alike


class Busy(CastrefError):
    """The queue is full."""


class Token(NamedTuple):
    id: int
    piece: str
    finish_reason: str | None
    logprobs: list[tuple[int, float]]  # if asked for: its own, then the likeliest tokens'


@dataclass(eq=False)
class Job:
    completion: Completion
    top_logprobs: int | None
    deliver: Callable[[Token | Exception], object]  # on the scheduler's thread
    cancelled: bool = False
    cached_tokens: int = 0
    sequence: Any = field(default=None, repr=False)


class Scheduler:
    def __init__(self, decoder: Decoder, batch: int, queue: int) -> None:
        """``batch`` jobs run at once, and ``queue`` more may wait."""
        self._decoder, self._batch, self._queue = decoder, batch, queue
        self._waiting: deque[Job] = deque()
        self._running: list[Job] = []
        self._finished: deque[Job] = deque(maxlen=_FINISHED_KEPT)
        self._changed, self._closed = threading.Condition(), False
        self._thread = threading.Thread(target=self._serve, name="castref-scheduler", daemon=True)
        self._thread.start()

    def submit(self, job: Job) -> None:
        with self._changed:
            self._waiting = deque(other for other in self._waiting if not other.cancelled)
            if len(self._waiting) + len(self._running) >= self._batch + self._queue:
                raise Busy(f"the server has {self._batch + self._queue} requests in hand; try again shortly")
            self._waiting.append(job)
            self._changed.notify()

    def load(self) -> dict[str, int]:
        with self._changed:
            return {"running": len(self._running), "waiting": sum(not job.cancelled for job in self._waiting)}

    def close(self) -> None:
        with self._changed:
            self._closed = True
            self._changed.notify()
        self._thread.join()

    def _serve(self) -> None:
        while self._admit():
            # One chunk of one prompt for each step of the others, so that a long prompt holds nobody up for long.
            reading = [job for job in self._running if not job.completion.tokens]
            for work, jobs in (
                (self._read, reading[:1]),
                (self._decode, [j for j in self._running if j not in reading]),
            ):
                try:
                    if jobs:
                        work(jobs)
                except Exception as error:  # the thread must outlive any request
                    logging.getLogger(__name__).error("a request failed: %r", error)
                    for job in jobs:
                        job.cancelled, job.sequence = True, None
                        job.deliver(error)

    def _admit(self) -> bool:
        with self._changed:
            ended = [job for job in self._running if job.cancelled or job.completion.finish_reason]
            self._running = [job for job in self._running if job not in ended]
            self._finished.extend(job for job in ended if job.sequence)
            self._changed.wait_for(lambda: self._closed or self._running or self._waiting)
            while self._waiting and len(self._running) < self._batch:
                if not (job := self._waiting.popleft()).cancelled:
                    self._running.append(job)
            return not self._closed

    def _read(self, jobs: list[Job]) -> None:
        (job,), decoder = jobs, self._decoder
        prompt = job.completion.prompt
        if job.sequence is None:
            others = [other for other in (*self._finished, *self._running) if other.sequence]
            best = max(others, key=lambda other: self._reusable(other, prompt), default=None)
            job.sequence = best.sequence.fork(self._reusable(best, prompt)) if best else decoder.new_sequence()
            job.cached_tokens = job.sequence.length
        logits = decoder.prefill(job.sequence, prompt[job.sequence.length :][: decoder.chunk])
        if job.sequence.length == len(prompt):
            _choose(job, logits)

    def _reusable(self, other: Job, prompt: list[int]) -> int:
        held = (other.completion.prompt + other.completion.tokens)[: other.sequence.length]
        shared = self._decoder.reusable(shared_length(held, prompt[:-1]), len(other.completion.prompt))
        return shared if other.sequence.holds(shared) else 0  # a fork would read it all again, and hold up the others

    def _decode(self, jobs: list[Job]) -> None:
        rows = self._decoder.decode([job.sequence for job in jobs], [job.completion.tokens[-1] for job in jobs])
        for job, logits in zip(jobs, rows, strict=True):
            _choose(job, logits)


def _choose(job: Job, logits: np.ndarray) -> None:
    completion, logprobs = job.completion, []
    token = completion.choose(logits)
    if job.top_logprobs is not None:
        logits = logits[: completion.sampling.vocabulary].astype(np.float64)
        logits -= logits.max()
        logits -= np.log(np.exp(logits).sum())
        best = np.argpartition(-logits, min(job.top_logprobs, len(logits) - 1))[: job.top_logprobs]
        logprobs = [(int(each), float(logits[each])) for each in (token, *best[np.argsort(-logits[best])])]
    piece = completion.add(token)
    job.deliver(Token(token, piece, completion.finish_reason, logprobs))
