"""A request's reply: its tokens come from the scheduler's thread, and go out in the shapes of OpenAI's API."""

import asyncio
import time
import uuid
from collections.abc import AsyncIterator, Sequence
from contextlib import suppress
from functools import cache, partial
from typing import Any

from castref.interop.server.chat.parser import ReplyParser
from castref.interop.server.monitoring import Record
from castref.interop.server.protocol import ApiError
from castref.interop.server.requests import Request
from castref.interop.server.scheduler import NO_TOKEN, Job, Logprobs, Token
from castref.text.schemas import SchemaError
from castref.text.tokenizer import Tokenizer

_LEAST_LOGPROB = -9999.0  # as OpenAI's; JSON has no infinity


class Reply:
    """It lives on the event loop, and has one of the scheduler's ``jobs`` for each choice."""

    def __init__(self, request: Request, tokenizer: Tokenizer, model: str, record: Record) -> None:
        self.request, self._record, self._loop = request, record, asyncio.get_running_loop()
        self._chat = request.reply_format is not None
        self._head = {
            "id": f"{'chat' * self._chat}cmpl-{uuid.uuid4().hex}",
            "created": int(time.time()),
            "model": model,
        }
        self._events: asyncio.Queue[tuple[int, list[Token]] | Exception] = asyncio.Queue()
        self._held: list[list[Token]] = [[] for _ in request.completions]
        self.jobs: list[Job] = []
        self._choices: list[_ChatChoice | _TextChoice] = []
        scores_prompt = request.echoes is not None and request.top_logprobs is not None
        for index, completion in enumerate(request.completions):
            job = Job(
                completion, request.top_logprobs, partial(self._deliver, index), scores_prompt, request.cache_scope
            )
            self.jobs.append(job)
            if request.reply_format:
                self._choices.append(_ChatChoice(job, tokenizer, ReplyParser(request.reply_format)))
            else:
                echo = request.echoes[index // request.n] if request.echoes else None
                self._choices.append(_TextChoice(job, tokenizer, echo))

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

    def whole(self, tokens: Sequence[Sequence[Token]]) -> dict[str, Any]:
        """Takes each choice's tokens."""
        choices = [self._choices[index].part(index, own, whole=True) for index, own in enumerate(tokens)]
        return self._head | {"object": self._kind(""), "choices": choices, "usage": self.usage()}

    def chunk(self, index: int, tokens: Sequence[Token]) -> dict[str, Any]:
        choice = self._choices[index].part(index, tokens, whole=False)
        return self._head | {"object": self._kind(".chunk"), "choices": [choice]}

    def usage_chunk(self) -> dict[str, Any]:
        return self._head | {"object": self._kind(".chunk"), "choices": [], "usage": self.usage()}

    def usage(self) -> dict[str, Any]:
        """A prompt counts once, however many choices it has."""
        firsts = self.jobs[:: self.request.n]
        prompt = sum(len(job.completion.prompt) for job in firsts)
        new = sum(len(job.completion.tokens) for job in self.jobs)
        counts = {"prompt_tokens": prompt, "completion_tokens": new, "total_tokens": prompt + new}
        return counts | {"prompt_tokens_details": {"cached_tokens": sum(job.cached_tokens for job in firsts)}}

    def _kind(self, part: str) -> str:
        return f"chat.completion{part}" if self._chat else "text_completion"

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


class _ChatChoice:
    def __init__(self, job: Job, tokenizer: Tokenizer, parser: ReplyParser) -> None:
        self._job, self._bytes, self._parser = job, cache(tokenizer.token_bytes), parser
        self._role = {"role": "assistant"}  # only the first part has it

    def part(self, index: int, tokens: Sequence[Token], whole: bool) -> dict[str, Any]:
        text, finish_reason = "".join(token.piece for token in tokens), tokens[-1].finish_reason
        delta = self._parser.add(text, final=finish_reason is not None)
        if finish_reason == "stop" and self._parser.has_calls:
            finish_reason = "tool_calls"
        message, self._role = self._role | (self._parser.message() if whole else delta), {}
        choice = {"index": index, "finish_reason": finish_reason, "logprobs": self._logprobs(tokens)}
        return choice | {"message" if whole else "delta": message}

    def _logprobs(self, tokens: Sequence[Token]) -> dict[str, Any] | None:
        if self._job.top_logprobs is None:
            return None
        rows = [[self._entry(*pair) for pair in token.logprobs] for token in tokens]
        return {"content": [own | {"top_logprobs": best} for own, *best in rows]}

    def _entry(self, token: int, logprob: float) -> dict[str, Any]:
        raw = self._bytes(token)
        return {"token": _name(raw), "logprob": max(logprob, _LEAST_LOGPROB), "bytes": list(raw)}


class _TextChoice:
    def __init__(self, job: Job, tokenizer: Tokenizer, echo: str | None) -> None:
        self._job, self._bytes = job, cache(tokenizer.token_bytes)
        self._echo = echo  # only the first part has it
        self._offset = 0  # of the next token, in characters

    def part(self, index: int, tokens: Sequence[Token], whole: bool) -> dict[str, Any]:
        text = (self._echo or "") + "".join(token.piece for token in tokens)
        logprobs = None if self._job.top_logprobs is None else self._logprobs(tokens)
        self._echo = None
        return {"index": index, "finish_reason": tokens[-1].finish_reason, "logprobs": logprobs, "text": text}

    def _logprobs(self, tokens: Sequence[Token]) -> dict[str, Any]:
        rows = [token.logprobs for token in tokens if token.id != NO_TOKEN]
        ids = [row[0][0] for row in rows]
        scored: list[Logprobs | None] = [*rows]
        if self._echo is not None:
            prompt = self._job.completion.prompt
            ids, scored = prompt + ids, [None, *self._job.prompt_logprobs, *rows]  # nothing predicts the first token
            # Counted back from the prompt's end, since a start token or a leading space may not be in its text.
            self._offset = len(self._echo) - sum(map(self._characters, prompt))
        offsets = []
        for token in ids:
            offsets.append(max(self._offset, 0))
            self._offset += self._characters(token)
        return {
            "tokens": [_name(self._bytes(token)) for token in ids],
            "token_logprobs": [row and max(row[0][1], _LEAST_LOGPROB) for row in scored],
            "top_logprobs": [row and self._by_name(row) for row in scored],
            "text_offset": offsets,
        }

    def _by_name(self, row: Logprobs) -> dict[str, float]:
        """The likeliest tokens and then the chosen one. Of two that have the same text, the likelier stays."""
        named: dict[str, float] = {}
        for token, logprob in (*row[1:], row[0]):
            named.setdefault(_name(self._bytes(token)), max(logprob, _LEAST_LOGPROB))
        return named

    def _characters(self, token: int) -> int:
        return sum(byte & 0xC0 != 0x80 for byte in self._bytes(token))  # the bytes that start one


def _name(raw: bytes) -> str:
    return raw.decode(errors="backslashreplace")
