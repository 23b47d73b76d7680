"""Puts completions' tokens into the shapes of OpenAI's replies."""

import time
import uuid
from collections.abc import Sequence
from functools import cache
from typing import Any

from castref.interop.chat.reader import ReplyReader
from castref.interop.openai_requests import Order
from castref.interop.scheduler import NO_TOKEN, Job, Logprobs, Token
from castref.text.tokenizer import Tokenizer

_LEAST_LOGPROB = -9999.0  # as OpenAI's; JSON has no infinity


class Reply:
    """A request's reply. ``job`` is that of its first choice, and ``others`` follow in the order of ``order``."""

    def __init__(
        self,
        job: Job,
        tokenizer: Tokenizer,
        model: str,
        chat: bool,
        others: Sequence[Job] = (),
        order: Order | None = None,
    ) -> None:
        self._jobs, self._chat, self._n = [job, *others], chat, order.n if order else 1
        self._head = {"id": f"{'chat' * chat}cmpl-{uuid.uuid4().hex}", "created": int(time.time()), "model": model}
        self._choices: list[_Choice] = []
        for index, each in enumerate(self._jobs):
            if chat:
                choice: _Choice = _ChatChoice(
                    each, tokenizer, ReplyReader(order.shape) if order and order.shape else None
                )
            else:
                choice = _TextChoice(
                    each, tokenizer, order.echoes[index // order.n] if order and order.echoes else None
                )
            self._choices.append(choice)

    def whole(self, *tokens: Sequence[Token]) -> dict[str, Any]:
        """Takes each choice's tokens."""
        choices = [self._choices[index].part(index, own, whole=True) for index, own in enumerate(tokens)]
        return self._head | {"object": self._kind(""), "choices": choices, "usage": self.usage()}

    def chunk(self, token: Token, index: int = 0) -> dict[str, Any]:
        choice = self._choices[index].part(index, [token], whole=False)
        return self._head | {"object": self._kind(".chunk"), "choices": [choice]}

    def usage_chunk(self) -> dict[str, Any]:
        return self._head | {"object": self._kind(".chunk"), "choices": [], "usage": self.usage()}

    def usage(self) -> dict[str, Any]:
        """A prompt counts once, however many choices it has."""
        firsts = self._jobs[:: self._n]
        prompt = sum(len(job.completion.prompt) for job in firsts)
        new = sum(len(job.completion.tokens) for job in self._jobs)
        counts = {"prompt_tokens": prompt, "completion_tokens": new, "total_tokens": prompt + new}
        return counts | {"prompt_tokens_details": {"cached_tokens": sum(job.cached_tokens for job in firsts)}}

    def _kind(self, part: str) -> str:
        return f"chat.completion{part}" if self._chat else "text_completion"


class _ChatChoice:
    def __init__(self, job: Job, tokenizer: Tokenizer, reader: ReplyReader | None) -> None:
        self._job, self._bytes, self._reader = job, cache(tokenizer.token_bytes), reader
        self._role = {"role": "assistant"}  # only the first part has it

    def part(self, index: int, tokens: Sequence[Token], whole: bool) -> dict[str, Any]:
        text, finish_reason = "".join(token.piece for token in tokens), tokens[-1].finish_reason
        message = {"content": text}
        if self._reader:
            delta = self._reader.add(text, final=finish_reason is not None)
            message = self._reader.message() if whole else delta
            if finish_reason == "stop" and self._reader.has_calls:
                finish_reason = "tool_calls"
        message, self._role = self._role | message, {}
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


_Choice = _ChatChoice | _TextChoice


def _name(raw: bytes) -> str:
    return raw.decode(errors="backslashreplace")
