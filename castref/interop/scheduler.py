"""Runs many completions on one model: prompts take turns, a chunk at a time, and the rest are decoded together."""

import logging
import threading
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from castref.interop.caches import Cache, Caches
from castref.text.generation import Completion
from castref.text.prefixes import shared_length
from castref_engine.errors import CastrefError
from castref_engine.interface import Decoder
from castref_engine.sampling import broken_logits

NO_TOKEN = -1  # the id of the one event of a completion that asked for no tokens

_LEAST_KEPT = 4  # finished caches, or one for each place in the batch

Logprobs = list[tuple[int, float]]  # a token's own, then the likeliest tokens'


class Busy(CastrefError):
    """The queue is full."""


class Token(NamedTuple):
    id: int
    piece: str
    finish_reason: str | None
    logprobs: Logprobs  # if asked for


@dataclass(eq=False)
class Job:
    completion: Completion
    top_logprobs: int | None
    deliver: Callable[[Token | Exception], object]  # on the scheduler's thread
    cancelled: bool = False
    cached_tokens: int = 0
    sequence: Any = field(default=None, repr=False)
    scores_prompt: bool = False
    prompt_logprobs: list[Logprobs] = field(default_factory=list, repr=False)  # from the second token on
    request: object = None  # the same for the jobs that were submitted together
    done: bool = False

    @property
    def unread(self) -> int:
        """The prompt's tokens that are not yet in the cache."""
        return max(len(self.completion.prompt) - (self.sequence.length if self.sequence else 0), 0)

    @property
    def cache(self) -> Cache:
        completion = self.completion
        return Cache(self.sequence, completion.prompt + completion.tokens, len(completion.prompt))


class Scheduler:
    def __init__(self, decoder: Decoder, batch: int, queue: int, kv_memory: int | None = None) -> None:
        """``batch`` jobs run at once, in ``kv_memory`` bytes of cache. ``queue`` more requests may be in hand."""
        self._decoder, self._batch, self._queue = decoder, batch, queue
        self.caches = Caches(decoder, kv_memory, max(_LEAST_KEPT, batch))
        self.pauses = 0  # of running jobs, for want of memory
        self._waiting: list[Job] = []
        self._running: list[Job] = []  # the oldest first
        self._shortest_next = True
        self._changed, self._closed = threading.Condition(), False
        self._thread = threading.Thread(target=self._serve, name="castref-scheduler", daemon=True)
        self._thread.start()

    def submit(self, job: Job, *others: Job) -> None:
        """Take the jobs of one request, or none of them."""
        jobs, request = [job, *others], object()
        if (longest := max(len(each.completion.prompt) + each.completion.limit for each in jobs)) > self.caches.context:
            raise CastrefError(f"{longest:,} tokens do not fit the KV cache, which holds {self.caches.context:,}")
        with self._changed:
            in_hand = {each.request for each in (*self._waiting, *self._running) if not (each.cancelled or each.done)}
            if len(in_hand) >= self._batch + self._queue:
                raise Busy(f"the server has {self._batch + self._queue} requests in hand; try again shortly")
            for each in jobs:
                each.request = request
            self._waiting += jobs
            self._changed.notify()

    def load(self) -> dict[str, int]:
        with self._changed:
            return {"running": len(self._running), "waiting": sum(not job.cancelled for job in self._waiting)}

    def cache_bytes(self) -> int:
        with self._changed:
            return sum(map(self._size, self._running)) + self.caches.kept_bytes

    def close(self) -> None:
        with self._changed:
            self._closed = True
            self._changed.notify()
        self._thread.join()

    def _serve(self) -> None:
        while self._plan():
            self._step()

    def _step(self) -> None:
        """One chunk of one prompt, and one token of every other job, so that a long prompt holds nobody up for long."""
        reading = [job for job in self._running if job.unread]
        writing = [job for job in self._running if not job.unread]
        if reading:
            job = self._whose_turn(reading)
            with self._failing([job]):
                self._read(job)
        if writing:
            with self._failing(writing):
                self._decode(writing)

    def _plan(self) -> bool:
        """Wait for work, and settle which jobs run in the next step. Returns False once closed."""
        with self._changed:
            self._retire()
            self._changed.wait_for(lambda: self._closed or self._running or self._waiting)
            self._pause_beyond_budget()
            self._admit()
            self.caches.make_room(sum(self._size(job) for job in self._running if job.sequence))
            return not self._closed

    def _retire(self) -> None:
        for job in [job for job in self._running if job.cancelled or job.done]:
            self._running.remove(job)
            if job.sequence:
                self.caches.keep(job.cache)
                job.sequence = None  # or it would live until a slow client has read the reply

    def _pause_beyond_budget(self) -> None:
        """The youngest jobs give up their caches, and wait. The oldest always fits, and so every job ends."""
        while len(self._running) > 1 and sum(map(self._size, self._running)) > self.caches.budget:
            job = self._running.pop()
            job.sequence = None
            self._waiting.insert(0, job)
            self.pauses += 1

    def _admit(self) -> None:
        self._waiting = [job for job in self._waiting if not job.cancelled]
        while self._waiting and len(self._running) < self._batch:
            # First come, first served, but that a request with many choices gets no second place before others a first.
            places = Counter(job.request for job in self._running)
            job = min(self._waiting, key=lambda job: places[job.request])
            if sum(map(self._size, [*self._running, job])) > self.caches.budget:
                return
            self._waiting.remove(job)
            self._running.append(job)

    def _size(self, job: Job) -> int:
        """The bytes that a job's cache needs to choose the next token."""
        return self.caches.size(job.sequence, len(job.completion.prompt) + len(job.completion.tokens))

    def _whose_turn(self, reading: list[Job]) -> Job:
        """Turns go to the shortest prompt and the oldest alternately: a short one waits little, and none for ever."""
        job = min(reading, key=lambda job: job.unread) if self._shortest_next else reading[0]
        self._shortest_next = not self._shortest_next
        if job.sequence is None and not job.scores_prompt:
            # What two prompts share is read once, so one that is already on its way there gets the turn.
            for other in reading:
                if other.sequence and self._will_share(other, job) > other.sequence.length:
                    return other
        return job

    def _will_share(self, other: Job, job: Job) -> int:
        theirs, is_long = other.completion.prompt, self._decoder.config.is_long
        if is_long(len(theirs)) != is_long(len(job.completion.prompt)):
            return 0
        return self._decoder.reusable(shared_length(theirs, job.completion.prompt[:-1]), len(theirs))

    def _read(self, job: Job) -> None:
        decoder, completion = self._decoder, job.completion
        scoring = job.scores_prompt and not completion.tokens
        if completion.limit == 0 and not scoring:
            return _end_without_tokens(job)
        if job.sequence is None:
            self._start(job, [] if scoring else completion.prompt)
        start = job.sequence.length
        part = completion.prompt[start : start + decoder.chunk]
        if scoring:
            (rows,) = decoder.score(job.sequence, part, final_length=len(completion.prompt))
            following = completion.prompt[start + 1 : start + 1 + len(part)]
            job.prompt_logprobs[start:] = [_logprobs(job, *pair) for pair in zip(rows, following, strict=False)]
            logits = rows[-1]
        else:
            logits = decoder.prefill(job.sequence, part, final_length=len(completion.prompt))
        if job.unread or completion.tokens:
            return None
        return _choose(job, logits) if completion.limit else _end_without_tokens(job)

    def _start(self, job: Job, reusable: list[int]) -> None:
        others = [other for other in self._running if other is not job]
        running = [other.cache for other in others if other.sequence]
        job.sequence = self.caches.start(reusable, running, sum(map(self._size, others)), self._size(job))
        if not job.completion.tokens:
            job.cached_tokens = job.sequence.length

    def _decode(self, jobs: list[Job]) -> None:
        """A job that was paused decodes its own tokens again, which on any device gives the bits that it had."""
        places = [job.sequence.length - len(job.completion.prompt) for job in jobs]
        tokens = [job.completion.tokens[place] for job, place in zip(jobs, places, strict=True)]
        rows = self._decoder.decode([job.sequence for job in jobs], tokens)
        for job, place, logits in zip(jobs, places, rows, strict=True):
            if place == len(job.completion.tokens) - 1:
                with self._failing([job]):
                    _choose(job, logits)

    @contextmanager
    def _failing(self, jobs: Sequence[Job]) -> Iterator[None]:
        """An error ends these jobs. The thread must outlive any request."""
        try:
            yield
        except Exception as error:
            logging.getLogger(__name__).error("a request failed: %r", error)
            for job in jobs:
                job.cancelled, job.sequence = True, None
                job.deliver(error)


def _choose(job: Job, logits: np.ndarray) -> None:
    completion = job.completion
    token = completion.choose(logits)
    logprobs = _logprobs(job, logits, token)
    piece = completion.add(token)
    job.done = completion.finish_reason is not None
    job.deliver(Token(token, piece, completion.finish_reason, logprobs))


def _end_without_tokens(job: Job) -> None:
    job.done = True
    job.deliver(Token(NO_TOKEN, "", "length", []))


def _logprobs(job: Job, logits: np.ndarray, token: int) -> Logprobs:
    if job.top_logprobs is None:
        return []
    logits = logits[: job.completion.sampling.vocabulary]
    if not np.isfinite(largest := logits.max()):
        raise broken_logits()
    total = float(largest) + float(np.log(np.exp(logits - largest).sum(dtype=np.float64)))
    count = min(job.top_logprobs, len(logits))
    best = np.argpartition(logits, -count)[-count:] if count else np.zeros(0, np.intp)
    return [(int(each), float(logits[each]) - total) for each in (token, *best[np.argsort(-logits[best])])]
