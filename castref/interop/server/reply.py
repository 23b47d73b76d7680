"""A request's reply, whose tokens come from the scheduler's thread."""

import asyncio
import time
from collections.abc import AsyncIterator
from contextlib import suppress
from functools import partial

from castref.interop.server.bodies import ApiError
from castref.interop.server.monitoring import Record, Usage
from castref.interop.server.requests import Request
from castref.interop.server.scheduler import Job, Token
from castref.text.structured.schemas import SchemaError


class Reply:
    """It lives on the event loop, and has one of the scheduler's ``jobs`` for each choice."""

    def __init__(self, request: Request, record: Record) -> None:
        self.request, self._record, self._loop = request, record, asyncio.get_running_loop()
        self._events: asyncio.Queue[tuple[int, list[Token]] | Exception] = asyncio.Queue()
        self._held: list[list[Token]] = [[] for _ in request.completions]
        scores_prompt = request.echoes is not None and request.top_logprobs is not None
        self.jobs = [
            Job(completion, request.top_logprobs, partial(self._deliver, index), scores_prompt, request.cache_scope)
            for index, completion in enumerate(request.completions)
        ]

    async def parts(self) -> AsyncIterator[tuple[int, list[Token]]]:
        """A choice's index with its next token, or with all of them if the reply is not streamed."""
        unfinished = len(self.jobs)
        while unfinished:
            event = await self._events.get()
            if isinstance(event, Exception):
                raise event
            unfinished -= event[1][-1].finish_reason is not None
            yield event

    def end(self, error: Exception) -> None:
        """Stop the jobs. `parts` gives what has come, and then raises the error."""
        for job in self.jobs:
            job.cancelled = True
        self._events.put_nowait(error)

    def release(self) -> None:
        """The jobs refer to this and this to them, which would keep their tokens until a full garbage collection."""
        for job in self.jobs:
            job.cancelled, job.deliver = True, _ignore

    def usage(self) -> Usage:
        """A prompt counts once, however many choices it has."""
        firsts = self.jobs[:: self.request.n]
        return Usage(
            sum(len(job.completion.prompt) for job in firsts),
            sum(job.cached_tokens for job in firsts),
            sum(len(job.completion.tokens) for job in self.jobs),
            sum(job.completion.thinking_tokens for job in self.jobs),
        )

    def _deliver(self, index: int, event: Token | Exception) -> None:
        with suppress(RuntimeError):  # the loop has closed
            if isinstance(event, SchemaError):
                event = ApiError(400, str(event), self.request.grammar_field)
            if isinstance(event, Exception):
                self._loop.call_soon_threadsafe(self.end, event)
                return
            if self._record.first_token is None:
                self._record.first_token = time.perf_counter() - self._record.started
            self._held[index].append(event)
            if self.request.stream or event.finish_reason:  # to wake the loop takes a core from the decoder
                tokens, self._held[index] = self._held[index], []
                self._loop.call_soon_threadsafe(self._events.put_nowait, (index, tokens))


def _ignore(event: Token | Exception) -> None:
    pass
