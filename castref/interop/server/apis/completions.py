"""OpenAI's completions and chat completions."""

import json
import time
import uuid
from collections.abc import Sequence
from functools import cache
from typing import Any

from castref.interop.server.apis.base import Api, Block, Event, Writer, blocks_of, new_call_id
from castref.interop.server.bodies import ApiError
from castref.interop.server.protocol import ChatBody, CompletionBody
from castref.interop.server.reply import Reply
from castref.interop.server.scheduler import NO_TOKEN, Job, Logprobs, Token
from castref.text.tokenizer import Tokenizer

_LEAST_LOGPROB = -9999.0  # as OpenAI's; JSON has no infinity
_TEXT_KEYS = {"answer": "content", "thinking": "reasoning_content"}


class _Writer(Writer):
    def __init__(self, reply: Reply, tokenizer: Tokenizer, model: str) -> None:
        self._reply, request = reply, reply.request
        self._chat = request.is_chat
        self._head = {
            "id": f"{'chat' * self._chat}cmpl-{uuid.uuid4().hex}",
            "created": int(time.time()),
            "model": model,
        }
        self._choices = [
            _ChatChoice(job, tokenizer)
            if self._chat
            else _TextChoice(job, tokenizer, request.echoes[index // request.n] if request.echoes else None)
            for index, job in enumerate(reply.jobs)
        ]

    def whole(self, tokens: Sequence[Sequence[Token]]) -> dict[str, Any]:
        choices = [self._choices[index].part(index, own, whole=True) for index, own in enumerate(tokens)]
        return self._head | {"object": self._kind(""), "choices": choices, "usage": self._usage()}

    def events(self, index: int, tokens: Sequence[Token]) -> list[Event]:
        choice = self._choices[index].part(index, tokens, whole=False)
        return [self._head | {"object": self._kind(".chunk"), "choices": [choice]}]

    def ending(self, error: ApiError | None) -> bytes:
        usage = self._head | {"object": self._kind(".chunk"), "choices": [], "usage": self._usage()}
        return self.encoded([error.body] if error else [usage] * self._reply.request.stream_usage) + b"data: [DONE]\n\n"

    def encoded(self, events: Sequence[Event]) -> bytes:
        return "".join(f"data: {json.dumps(event)}\n\n" for event in events).encode()

    def _usage(self) -> dict[str, Any]:
        prompt, cached, generated, thinking = self._reply.usage()
        counts = {"prompt_tokens": prompt, "completion_tokens": generated, "total_tokens": prompt + generated}
        details = {"completion_tokens_details": {"reasoning_tokens": thinking}} if self._chat else {}
        return counts | {"prompt_tokens_details": {"cached_tokens": cached}} | details

    def _kind(self, part: str) -> str:
        return f"chat.completion{part}" if self._chat else "text_completion"


COMPLETIONS = Api(lambda given: (CompletionBody.parse(given), _Writer))
CHAT = Api(lambda given: (ChatBody.parse(given), _Writer))


class _ChatChoice:
    def __init__(self, job: Job, tokenizer: Tokenizer) -> None:
        self._job, self._bytes = job, cache(tokenizer.token_bytes)
        self._role = {"role": "assistant"}  # only the first part has it
        self._calls, self._latest = 0, ""  # how many there have been, and the kind of the last answer or call
        self._has_answer = False

    def part(self, index: int, tokens: Sequence[Token], whole: bool) -> dict[str, Any]:
        message: dict[str, Any] = self._role | {"content": ""}
        self._role = {}
        for block in blocks_of(tokens):
            self._add(message, block, whole)
        if whole and self._calls:
            message["content"] = message["content"] or None
        finish_reason = tokens[-1].finish_reason
        if finish_reason == "stop" and self._calls and not self._job.completion.ends_in_call:
            finish_reason = "tool_calls"
        choice = {"index": index, "finish_reason": finish_reason, "logprobs": self._logprobs(tokens)}
        return choice | {"message" if whole else "delta": message}

    def _add(self, message: dict[str, Any], block: Block, whole: bool) -> None:
        if key := _TEXT_KEYS.get(block.kind):
            resumes = block.kind == "answer" and self._has_answer and self._latest == "call"
            message[key] = message.get(key, "") + "\n\n" * resumes + block.text
            self._has_answer |= block.kind == "answer"
        else:
            call: dict[str, Any] = {"function": {"arguments": block.text}}
            if block.name:
                self._calls += 1
                call = {"id": new_call_id(), "type": "function", "function": {"name": block.name} | call["function"]}
            message.setdefault("tool_calls", []).append(call if whole else {"index": self._calls - 1} | call)
        self._latest = block.kind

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
        text = (self._echo or "") + "".join(part.text for token in tokens for part in token.parts)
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
