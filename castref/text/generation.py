"""Generates text from a prompt."""

import time
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from castref.text.grammar import Grammar
from castref.text.settings import checked_bias, checked_stops
from castref.text.streaming import TextStream
from castref.text.tokenizer import Tokenizer
from castref_engine import interface
from castref_engine.errors import CastrefError, check_integer
from castref_engine.sampling import Sampling


class Completion:
    """The text that follows one prompt, as its tokens are chosen. Whoever runs the decoder calls `add`.

    ``finish_reason`` becomes "stop" at an end token or a stop string, and "length" at ``max_tokens`` or when the
    context is full. ``tokens`` are the new ids, an end token included. A ``reply`` in a chat is a text of its own,
    and not more of the prompt's. A ``grammar`` allows only its own texts, and stops at the end of one. The special
    tokens that are ``shown`` give their names to the text.
    """

    def __init__(
        self,
        tokenizer: Tokenizer,
        prompt: list[int],
        context: int,
        *,
        max_tokens: int = 128,
        temperature: float = 0.7,
        top_k: int = 0,
        top_p: float = 1.0,
        min_p: float = 0.0,
        repetition_penalty: float = 1.0,
        seed: int | None = None,
        stop: str | Sequence[str] | None = None,
        ignore_eos: bool = False,
        reply: bool = False,
        frequency_penalty: float = 0.0,
        presence_penalty: float = 0.0,
        logit_bias: Mapping[Any, float] | None = None,
        grammar: Grammar | None = None,
        shown: Collection[int] = (),
    ) -> None:
        check_integer("max_tokens", max_tokens, 0)
        check_integer("seed", 0 if seed is None else seed, 0)
        if len(prompt) >= context:
            raise CastrefError(
                f"the prompt has {len(prompt):,} tokens, which leaves no room in the context of {context:,}"
            )
        if grammar and ignore_eos:
            raise CastrefError("ignore_eos cannot go with a schema or with tools, whose text must end")
        stops = checked_stops(stop)
        self.prompt = prompt
        self.sampling = Sampling(
            temperature,
            top_k,
            top_p,
            tokenizer.size,
            min_p,
            repetition_penalty,
            frequency_penalty,
            presence_penalty,
            checked_bias(logit_bias),
        )
        self.draw = np.random.default_rng(seed).random  # one for each token
        self.text, self.finish_reason = "", None if max_tokens else "length"
        self.tokens: list[int] = []
        self.limit, self._end_ids = min(max_tokens, context - len(prompt)), () if ignore_eos else tokenizer.end_ids
        self._matcher = grammar.matcher() if grammar else None
        self.allows_prose = grammar.allows_prose if grammar else True
        if not self.allows_prose:
            stops = []  # one would cut the JSON short
        self._stream = TextStream(tokenizer, [] if reply else prompt, stops, shown)

    @property
    def is_plain(self) -> bool:
        """Whether a device's own sampler can choose its tokens."""
        return self.sampling.is_plain and not self._matcher

    def choose(self, logits: np.ndarray) -> int:
        """The next token, to be given to `add`."""
        earlier = self.prompt + self.tokens if self.sampling.has_penalties else []
        allowed = self._matcher.allowed() if self._matcher else None
        return self.sampling.choose(logits, self.draw(), earlier, self.tokens, allowed)

    def add(self, token: int) -> str:
        """Returns the text that the token releases, which may be none."""
        self.tokens.append(token)
        ended, stream = token in self._end_ids, self._stream
        piece = "" if ended else stream.add(token)
        if self._matcher and not ended:
            ended = self._matcher.advance(token)
        if ended or stream.stopped or len(self.tokens) == self.limit:
            piece += stream.finish()
            self.finish_reason = "stop" if ended or stream.stopped else "length"
        self.text += piece
        return piece


class Generation(Completion, Iterator[str]):
    """A completion that runs the decoder itself, and yields pieces of text.

    The sequence may already hold a part of the prompt, short of its last token.
    """

    def __init__(self, sequence: interface.Sequence, tokenizer: Tokenizer, prompt: list[int], **options: Any) -> None:
        super().__init__(tokenizer, prompt, sequence.decoder.context, **options)
        self._sequence, self.cached_tokens = sequence, sequence.length
        self._seconds = [0.0, 0.0]  # prefill, decode
        self._decode_bytes = 0.0

    def __next__(self) -> str:
        sequence, decoder = self._sequence, self._sequence.decoder
        while self.finish_reason is None:
            started = time.perf_counter()
            if self.tokens:
                token = self._decode()
            else:
                token = self.choose(decoder.prefill(sequence, self.prompt[sequence.length :]))
            self._seconds[bool(self.tokens)] += time.perf_counter() - started
            if piece := self.add(token):
                return piece
        raise StopIteration

    def _decode(self) -> int:
        """Choose the token after the last, and count the bytes of weights and KV cache that were read for it."""
        sequence, decoder = self._sequence, self._sequence.decoder
        before = sequence.varying_bytes
        if self.is_plain:
            token = decoder.sample(sequence, self.tokens[-1], self.sampling, self.draw())
        else:
            token = self.choose(decoder.decode([sequence], self.tokens[-1:])[0])
        weight_bytes = decoder.fixed_bytes + sequence.varying_bytes - before
        self._decode_bytes += weight_bytes + decoder.cache_bytes * sequence.length
        return token

    def summary(self) -> dict[str, Any]:
        """What `castref generate --json` prints. A figure is None if there was nothing to measure.

        ``sparsity`` and ``read`` count the prompt too; ``bytes_per_token`` counts only the decode steps.
        """
        prefill, decode = self._seconds
        steps = len(self.tokens) - 1  # the first token comes from the prefill
        return {
            "text": self.text,
            "tokens": self.tokens,
            "finish_reason": self.finish_reason,
            "prompt_tokens": len(self.prompt),
            "sparsity": self._sequence.sparsity,
            "read": self._sequence.read if self.tokens else None,
            "bytes_per_token": self._decode_bytes / steps if steps > 0 else None,
            "prefill_tokens_per_s": (len(self.prompt) - self.cached_tokens) / prefill if prefill else None,
            "decode_tokens_per_s": steps / decode if decode else None,
            "device": self._sequence.decoder.device,
        }
