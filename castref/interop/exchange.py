"""One request's jobs, as the event loop sees them: their tokens come from the scheduler's thread."""

import asyncio
import time
from collections.abc import AsyncIterator
from contextlib import suppress
from functools import partial

from castref.interop.monitoring import Record
from castref.interop.openai_requests import Order
from castref.interop.scheduler import Job, Token


class Exchange:
    def __init__(self, order: Order, record: Record) -> None:
        self._streamed, self._record, self._loop = order.stream, record, asyncio.get_running_loop()
        self._events: asyncio.Queue[tuple[int, list[Token]] | Exception] = asyncio.Queue()
        self._held: list[list[Token]] = [[] for _ in order.completions]
        scores = order.echoes is not None and order.top_logprobs is not None
        self.jobs = [
            Job(completion, order.top_logprobs, partial(self._deliver, index), scores_prompt=scores)
            for index, completion in enumerate(order.completions)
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

    def _deliver(self, index: int, event: Token | Exception) -> None:
        with suppress(RuntimeError):  # the loop has closed
            if isinstance(event, Exception):
                self._loop.call_soon_threadsafe(self.end, event)
                return
            if self._record.first_token is None:
                self._record.first_token = time.perf_counter() - self._record.started
            self._held[index].append(event)
            if self._streamed or event.finish_reason:  # to wake the loop takes a core from the decoder
                tokens, self._held[index] = self._held[index], []
                self._loop.call_soon_threadsafe(self._events.put_nowait, (index, tokens))


def _ignore(event: Token | Exception) -> None:
    pass
