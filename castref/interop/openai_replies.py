"""Puts a completion's tokens into the shapes of OpenAI's replies."""

import time
import uuid
from collections.abc import Sequence
from typing import Any

from castref.interop.scheduler import Job, Token
from castref.text.tokenizer import Tokenizer


class Reply:
    def __init__(self, job: Job, tokenizer: Tokenizer, model: str, chat: bool) -> None:
        self._job, self._tokenizer, self._chat = job, tokenizer, chat
        self._head = {"id": f"{'chat' * chat}cmpl-{uuid.uuid4().hex}", "created": int(time.time()), "model": model}
        self._tokens = self._offset = 0  # so far, the second in characters

    def whole(self, tokens: Sequence[Token]) -> dict[str, Any]:
        choice = self._choice(tokens, "message")
        return self._head | {"object": self._kind(""), "choices": [choice], "usage": self._usage()}

    def chunk(self, token: Token) -> dict[str, Any]:
        return self._head | {"object": self._kind(".chunk"), "choices": [self._choice([token], "delta")]}

    def usage_chunk(self) -> dict[str, Any]:
        return self._head | {"object": self._kind(".chunk"), "choices": [], "usage": self._usage()}

    def _kind(self, part: str) -> str:
        return f"chat.completion{part}" if self._chat else "text_completion"

    def _usage(self) -> dict[str, Any]:
        prompt, details = len(self._job.completion.prompt), {"cached_tokens": self._job.cached_tokens}
        counts = {"prompt_tokens": prompt, "completion_tokens": self._tokens, "total_tokens": prompt + self._tokens}
        return counts | {"prompt_tokens_details": details}

    def _choice(self, tokens: Sequence[Token], key: str) -> dict[str, Any]:
        text, role = "".join(token.piece for token in tokens), {} if self._tokens else {"role": "assistant"}
        self._tokens += len(tokens)
        choice = {"index": 0, "finish_reason": tokens[-1].finish_reason, "logprobs": self._logprobs(tokens)}
        return choice | ({key: role | {"content": text}} if self._chat else {"text": text})

    def _logprobs(self, tokens: Sequence[Token]) -> dict[str, Any] | None:
        if self._job.top_logprobs is None:
            return None
        rows = [[self._entry(*pair) for pair in token.logprobs] for token in tokens]
        if self._chat:
            return {"content": [own | {"top_logprobs": best} for own, *best in rows]}
        offsets = []
        for own, *_ in rows:
            offsets.append(self._offset)
            self._offset += sum(byte & 0xC0 != 0x80 for byte in own["bytes"])  # those that start a character
        return {
            "tokens": [row[0]["token"] for row in rows],
            "token_logprobs": [row[0]["logprob"] for row in rows],
            "top_logprobs": [{entry["token"]: entry["logprob"] for entry in (*row[1:], row[0])} for row in rows],
            "text_offset": offsets,
        }

    def _entry(self, token: int, logprob: float) -> dict[str, Any]:
        raw = self._tokenizer.token_bytes(token)
        return {"token": raw.decode(errors="backslashreplace"), "logprob": max(logprob, -9999.0), "bytes": list(raw)}
