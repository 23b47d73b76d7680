"""The loop that generates text from a prompt."""

import time
from collections.abc import Iterator
from typing import Any

import numpy as np

from castref.text.streaming import TextStream
from castref.text.tokenizer import Tokenizer
from castref_engine.errors import CastrefError, check_integer
from castref_engine.interface import Sequence
from castref_engine.sampling import Sampling


class Generation(Iterator[str]):
    """Yields pieces of text. Its attributes describe what has been generated so far.

    ``finish_reason`` becomes "stop" at an end token or a stop string, and "length" at ``max_tokens`` or when the
    context is full. ``tokens`` are the new ids, an end token included.
    """

    def __init__(
        self,
        sequence: Sequence,
        tokenizer: Tokenizer,
        prompt: list[int],
        sampling: Sampling,
        *,
        max_tokens: int,
        seed: int | None,
        stop: list[str],
        end_ids: frozenset[int],
    ) -> None:
        check_integer("max_tokens", max_tokens, 0)
        check_integer("seed", seed or 0, 0)
        if not all(isinstance(text, str) and text for text in stop):
            raise CastrefError(f"stop strings must be text, and not empty; got {stop!r}")
        if len(prompt) >= (context := sequence.decoder.context):
            raise CastrefError(
                f"the prompt has {len(prompt):,} tokens, which leaves no room in the context of {context:,}"
            )
        self.text = ""
        self.tokens: list[int] = []
        self.finish_reason: str | None = None
        self._sequence, self._prompt = sequence, prompt
        self._seconds = [0.0, 0.0]  # prefill, decode
        tokens = self._sample(sampling, min(max_tokens, context - len(prompt)), np.random.default_rng(seed))
        self._pieces = self._as_text(tokens, TextStream(tokenizer.decode, prompt, stop), end_ids)

    def __next__(self) -> str:
        piece = next(self._pieces)
        self.text += piece
        return piece

    def summary(self) -> dict[str, Any]:
        """What `castref generate --json` prints. A rate is None if there was nothing to time."""
        prefill, decode = self._seconds
        return {
            "text": self.text,
            "tokens": self.tokens,
            "finish_reason": self.finish_reason,
            "prompt_tokens": len(self._prompt),
            "sparsity": self._sequence.sparsity,
            "prefill_tokens_per_s": len(self._prompt) / prefill if prefill else None,
            "decode_tokens_per_s": (len(self.tokens) - 1) / decode if decode else None,
            "device": self._sequence.decoder.device,
        }

    def _sample(self, sampling: Sampling, count: int, random: np.random.Generator) -> Iterator[int]:
        sequence, decoder = self._sequence, self._sequence.decoder
        for index in range(count):
            started = time.perf_counter()
            if index == 0:
                token = sampling.choose(decoder.prefill(sequence, self._prompt), random.random())
            else:
                token = decoder.sample(sequence, token, sampling, random.random())
            self._seconds[index > 0] += time.perf_counter() - started
            self.tokens.append(token)
            yield token

    def _as_text(self, tokens: Iterator[int], stream: TextStream, end_ids: frozenset[int]) -> Iterator[str]:
        ended = False
        for token in tokens:
            ended = token in end_ids
            if not ended and (piece := stream.add(token)):
                yield piece
            if ended or stream.stopped:
                break
        piece = stream.finish()
        self.finish_reason = "stop" if ended or stream.stopped else "length"
        if piece:
            yield piece
