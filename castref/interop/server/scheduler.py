"""Continuous batching on one decoder, with chunked prefill and a prefix cache."""

import logging
import threading
from bisect import bisect_right
from collections import Counter
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from castref.text.generation import Completion
from castref.text.prefixes import shared_length
from castref.text.replies.parser import Part
from castref.text.structured.schemas import SchemaError
from castref_engine.errors import CastrefError
from castref_engine.interface import Decoder
from castref_engine.sampling import broken_logits

NO_TOKEN = -1  # the id of the one event of a completion that asked for no tokens
CACHE_BLOCK = 32  # tokens; too many to guess at once

_LEAST_KEPT = 4  # finished caches, or one for each place in the batch
_UNKNOWN_SPARE_BYTES = 8 << 30  # where the system does not tell its memory
_LITTLE = 64  # tokens, which are quick to prefill again

Logprobs = list[tuple[int, float]]  # a token's own, then the likeliest tokens'


class Cache(NamedTuple):
    sequence: Any
    tokens: list[int]  # those in the sequence, and perhaps more
    prefilled: int  # how many of them come from `Decoder.prefill`
    scope: bytes | None
    request: object


class Token(NamedTuple):
    id: int
    parts: list[Part]
    finish_reason: str | None
    logprobs: Logprobs  # if asked for


@dataclass(eq=False)
class Job:
    """One choice of a request."""

    completion: Completion
    top_logprobs: int | None
    deliver: Callable[[Token | Exception], object]  # on the scheduler's thread
    scores_prompt: bool = False
    cache_scope: bytes | None = b""  # requests with the same one reuse each other's caches; None shares nothing
    scored: bool = False  # whether `prompt_logprobs` is whole
    cancelled: bool = False
    cached_tokens: int = 0
    sequence: Any = field(default=None, repr=False)
    prompt_logprobs: list[Logprobs] = field(default_factory=list, repr=False)  # from the second token on
    request: object = None  # the same for the jobs that were submitted together
    done: bool = False

    @property
    def unread(self) -> int:
        """The prompt's tokens that are not yet in the cache."""
        return max(len(self.completion.prompt) - (self.sequence.length if self.sequence else 0), 0)

    @property
    def is_scoring(self) -> bool:
        """Whether it still needs the logits of its whole prompt, which no cache has."""
        return self.scores_prompt and not self.scored

    @property
    def cache(self) -> Cache:
        prompt = self.completion.prompt
        prefilled = 0 if self.is_scoring else len(prompt)
        return Cache(self.sequence, prompt + self.completion.tokens, prefilled, self.cache_scope, self.request)


class Caches:
    """The budget in bytes for all KV caches, and the finished ones that are kept for prompts with the same prefix.

    By default the budget is half of the spare memory.
    """

    def __init__(self, decoder: Decoder, budget: int | None, most_kept: int) -> None:
        self._decoder, self._most_kept = decoder, most_kept
        self._empty = decoder.new_sequence()
        self._kept: list[Cache] = []  # the least recently used first
        if budget is None:
            spare = decoder.spare_bytes() or _UNKNOWN_SPARE_BYTES
            budget = max(spare // 2, min(self.size(None, decoder.context), spare * 9 // 10))
        self.budget = budget
        # The longest text that fits alone.
        self.context = bisect_right(range(1, decoder.context + 1), budget, key=lambda length: self.size(None, length))
        if self.context < min(2, decoder.context):
            least = self.size(None, 2)
            raise CastrefError(f"{budget:,} bytes are too few for any KV cache; give --kv-memory {least} or more")

    def size(self, sequence: Any, length: int) -> int:
        """The bytes of a sequence, or of a new one, once it has that length."""
        return (sequence or self._empty).bytes_at(length)

    @property
    def kept_bytes(self) -> int:
        return sum(cache.sequence.bytes_at(0) for cache in tuple(self._kept))

    def keep(self, cache: Cache) -> None:
        self._kept = [*self._kept, cache][-self._most_kept :]

    def drop_private(self, unfinished: Collection[object]) -> None:
        """Drop the caches that only a finished request could have used."""
        self._kept = [cache for cache in self._kept if cache.scope is not None or cache.request in unfinished]

    def make_room(self, running_bytes: int) -> None:
        """Drop kept caches until those bytes fit beside the rest."""
        while self._kept and running_bytes + self.kept_bytes > self.budget:
            del self._kept[0]

    def start(self, job: Job, running: Sequence[Cache], others_bytes: int, own_bytes: int) -> Any:
        """A sequence with as much of the job's prompt as another cache can give.

        Room is made for its ``own_bytes``, beside those of the other running sequences.
        """
        # A recurrent state has no snapshot where two prompts first part. This job takes one there, for a third.
        branch = max((self.reusable(cache, job, cache.prefilled) for cache in (*running, *self._kept)), default=0)
        sequence = self._longest_start(job, running, others_bytes, own_bytes)
        if branch - sequence.length > _LITTLE:
            sequence.branch = branch - branch % self._decoder.snapshot_grain
        return sequence

    def _longest_start(self, job: Job, running: Sequence[Cache], others_bytes: int, own_bytes: int) -> Any:
        lengths = [self._held(cache, job) for cache in (*running, *self._kept)]
        shared = max(lengths, default=0)
        place = lengths.index(shared) if shared else None
        if place is None or place < len(running):
            self.make_room(others_bytes + own_bytes)
            return self._decoder.new_sequence() if place is None else running[place].sequence.fork(shared)
        source = self._kept.pop(place - len(running))
        sequence, source_bytes = source.sequence, source.sequence.bytes_at(0)
        if others_bytes + source_bytes > self.budget:
            del sequence, source
            self.make_room(others_bytes + own_bytes)
            return self._decoder.new_sequence()
        room_for_both = others_bytes + own_bytes + source_bytes <= self.budget
        if room_for_both and sequence.length - shared > min(_LITTLE, shared):
            self._kept.append(source)
            self.make_room(others_bytes + own_bytes)
            return sequence.fork(shared)
        sequence.truncate(shared)  # a chat's next turn takes over the cache of its last, with no copy
        self.make_room(others_bytes + max(own_bytes, source_bytes))
        return sequence

    def reusable(self, cache: Cache, job: Job, length: int) -> int:
        """How many of a cache's first ``length`` tokens the job may take over. It prefills its last token itself.

        A client can tell what was reused, so other requests' caches must have its scope, and count in whole blocks.
        """
        own, prompt, is_long = cache.request is job.request, job.completion.prompt, self._decoder.config.is_long
        allowed = own or (job.cache_scope is not None and cache.scope == job.cache_scope)
        if not allowed or job.is_scoring or cache.sequence.long != is_long(len(prompt)):
            return 0
        shared = shared_length(cache.tokens[:length], prompt[:-1])
        return self._decoder.reusable(shared if own else shared - shared % CACHE_BLOCK, cache.prefilled)

    def _held(self, cache: Cache, job: Job) -> int:
        shared = self.reusable(cache, job, cache.sequence.length)
        return cache.sequence.held(shared)  # a fork would prefill the rest again, and hold up the others


class Scheduler:
    """Its thread owns the decoder. ``batch`` jobs run at once, in ``kv_memory`` bytes of cache."""

    def __init__(self, decoder: Decoder, batch: int, kv_memory: int | None = None) -> None:
        self._decoder, self._batch = decoder, batch
        self.caches = Caches(decoder, kv_memory, max(_LEAST_KEPT, batch))
        self.pauses = 0  # of running jobs, for want of memory or of a place
        self._waiting: list[Job] = []
        self._running: list[Job] = []  # the oldest first
        self._shortest_next = True
        self._changed, self._closed = threading.Condition(), False
        self._thread = threading.Thread(target=self._serve, name="castref-scheduler", daemon=True)
        self._thread.start()

    def submit(self, jobs: Sequence[Job]) -> None:
        """Take the jobs of one request. Each must fit ``caches.context``."""
        request = object()
        for job in jobs:
            job.request = request
        with self._changed:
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
        prefilling = [job for job in self._running if job.unread]
        decoding = [job for job in self._running if not job.unread]
        if prefilling:
            job = self._whose_turn(prefilling)
            with self._failing([job]):
                self._prefill(job)
        if decoding:
            with self._failing(decoding):
                self._decode(decoding)

    def _plan(self) -> bool:
        """Wait for work, and decide which jobs run in the next step. Returns False once closed."""
        with self._changed:
            self._retire()
            self._changed.wait_for(lambda: self._closed or self._running or self._waiting)
            while len(self._running) > 1 and not self._fit(self._running):
                self._pause(self._running[-1])  # the oldest always fits, and so every job ends
            self._admit()
            self.caches.make_room(sum(self._size(job) for job in self._running if job.sequence))
            return not self._closed

    def _retire(self) -> None:
        self._waiting = [job for job in self._waiting if not job.cancelled]
        for job in [job for job in self._running if job.cancelled or job.done]:
            self._running.remove(job)
            self._waiting.sort(key=lambda other: other.request is job.request)  # its request has had a turn
            if job.sequence and (job.cache_scope is not None or any(o.request is job.request for o in self._waiting)):
                self.caches.keep(job.cache)
            job.sequence = None  # or it would live until a slow client has read the reply
        self.caches.drop_private({job.request for job in (*self._running, *self._waiting)})

    def _admit(self) -> None:
        """First come, first served, but no request holds a second place while another waits for its first."""
        while self._waiting:
            places = Counter(job.request for job in self._running)
            job = min(self._waiting, key=lambda job: places[job.request])
            if len(self._running) < self._batch and self._fit([*self._running, job]):
                self._waiting.remove(job)
                self._running.append(job)
            elif not places[job.request] and len(places) < len(self._running):
                self._pause(max(reversed(self._running), key=lambda job: places[job.request]))
            else:
                return

    def _pause(self, job: Job) -> None:
        """The job gives up its cache and waits. It will compute the cache again."""
        self._running.remove(job)
        job.sequence = None
        self._waiting.insert(0, job)
        self.pauses += 1

    def _fit(self, jobs: Sequence[Job]) -> bool:
        return sum(map(self._size, jobs)) <= self.caches.budget

    def _size(self, job: Job) -> int:
        """The bytes that a job's cache needs to choose the next token."""
        return self.caches.size(job.sequence, len(job.completion.prompt) + len(job.completion.tokens))

    def _whose_turn(self, prefilling: list[Job]) -> Job:
        """Turns go to the shortest prompt and the oldest alternately: a short one waits little, and none for ever."""
        job = min(prefilling, key=lambda job: job.unread) if self._shortest_next else prefilling[0]
        self._shortest_next = not self._shortest_next
        if job.sequence is None:
            # A shared prefix is computed once, so a job that is already on its way there gets the turn.
            for other in filter(lambda other: other.sequence, prefilling):
                if self.caches.reusable(other.cache, job, len(other.completion.prompt)) > other.sequence.length:
                    return other
        return job

    def _prefill(self, job: Job) -> None:
        decoder, completion = self._decoder, job.completion
        if completion.limit == 0 and not job.is_scoring:
            return _end_without_tokens(job)
        if job.sequence is None:
            self._start(job)
        start = job.sequence.length
        alone = len(self._running) == 1 and not job.is_scoring  # a longer chunk is quicker, but holds others up
        part = completion.prompt[start : start + (decoder.prompt_chunk if alone else decoder.chunk)]
        if job.is_scoring:
            (rows,) = decoder.score(job.sequence, part, final_length=len(completion.prompt))
            following = completion.prompt[start + 1 : start + 1 + len(part)]
            job.prompt_logprobs[start:] = [_logprobs(job, *pair) for pair in zip(rows, following, strict=False)]
            logits, job.scored = rows[-1], not job.unread
            if job.scored and decoder.full_depth_prompts:
                job.sequence.truncate(0)  # the answer follows from a prefill, as it does when nothing is scored
        else:
            logits = decoder.prefill(job.sequence, part, final_length=len(completion.prompt))
        if job.unread or completion.tokens:
            return None
        return _choose(job, logits) if completion.limit else _end_without_tokens(job)

    def _start(self, job: Job) -> None:
        others = [other for other in self._running if other is not job]
        running = [other.cache for other in others if other.sequence]
        job.sequence = self.caches.start(job, running, sum(map(self._size, others)), self._size(job))
        if not job.completion.tokens:
            job.cached_tokens = job.sequence.length // CACHE_BLOCK * CACHE_BLOCK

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
            if not isinstance(error, SchemaError):  # that is the client's to hear of
                logging.getLogger(__name__).error("a request failed: %r", error)
            for job in jobs:
                job.cancelled, job.sequence = True, None
                job.deliver(error)


def _choose(job: Job, logits: np.ndarray) -> None:
    completion = job.completion
    token = completion.choose(logits)
    logprobs = _logprobs(job, logits, token)
    parts = completion.add(token)
    job.done = completion.finish_reason is not None
    job.deliver(Token(token, parts, completion.finish_reason, logprobs))


def _end_without_tokens(job: Job) -> None:
    job.done = True
    job.deliver(Token(NO_TOKEN, [], "length", []))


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
