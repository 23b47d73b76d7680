"""Generates text from a prompt."""

import time
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from castref.text.replies.format import ReplyFormat
from castref.text.replies.parser import Part, ReplyParser
from castref.text.settings import checked_bias, checked_stops
from castref.text.streaming import TextStream
from castref.text.structured.guidance import Grammar
from castref.text.tokenizer import Tokenizer
from castref_engine import interface
from castref_engine.errors import CastrefError, check_integer
from castref_engine.sampling import Sampling

_PLAIN = ReplyFormat()


class Completion:
    """The text that follows one prompt, as its tokens are chosen. Whoever runs the decoder calls `add`.

    ``finish_reason`` becomes "stop" at an end token or a stop string, and "length" at ``max_tokens`` or when the
    context is full. ``tokens`` are the new ids, an end token included. A chat ``reply`` is detokenised alone, and
    not as a continuation of the prompt. A ``grammar`` constrains sampling, and stops it when its text is complete.

    The text is split by ``format``. If that has thinking or calls, a stop string counts only in the answer, unless it
    has one of their marks or a special token. Special tokens are left out of the text, except those marks and, in
    a ``reply``, the marks without which a call could not be read.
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
        format: ReplyFormat = _PLAIN,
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
        self.prompt, self._vocabulary = prompt, tokenizer.size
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
        self.text = self.thinking = self.answer = ""
        self.finish_reason = None if max_tokens else "length"
        self.tokens: list[int] = []
        self.limit, self._end_ids = min(max_tokens, context - len(prompt)), () if ignore_eos else tokenizer.end_ids
        self._matcher = grammar.matcher() if grammar else None
        self.allows_prose = grammar.allows_prose if grammar else True
        if not self.allows_prose:
            stops = []  # one would cut the JSON short
        marks = format.marks
        raw = [s for s in stops if not marks or any(mark in s for mark in marks) or tokenizer.names_special(s)]
        if reply and tokenizer.calls and tokenizer.calls.body in ("named", "quoted"):
            marks = [*marks, *tokenizer.calls.marks]
        shown = {token for mark in marks if (token := tokenizer.token_id(mark)) is not None}
        self._stream = TextStream(tokenizer, [] if reply else prompt, raw, shown)
        self._parser = ReplyParser(format, [stop for stop in stops if stop not in raw])
        self.thinking_tokens, self._budget = 0, format.thinking.budget if format.thinking else None
        self._ending = tokenizer.encode(format.thinking.ending, start=False) if format.thinking else []
        closing = tokenizer.token_id(format.thinking.closing) if format.thinking else None
        self._no_answer = [token for token in (*self._end_ids, closing) if token is not None and token < tokenizer.size]
        self._forced: list[int] = []  # the rest of that ending, once it has begun

    @property
    def is_plain(self) -> bool:
        """Whether a device's own sampler can choose the next token."""
        return self.sampling.is_plain and not (self._matcher or self._must_close or self._parser.owes_answer)

    @property
    def stopped_by(self) -> str | None:
        """The stop string that ended it."""
        return self._parser.stopped_by or self._stream.stopped_by

    @property
    def ends_in_thought(self) -> bool:
        return self._parser.is_thinking

    @property
    def ends_in_call(self) -> bool:
        return self._parser.in_call

    @property
    def _must_close(self) -> bool:
        return self._parser.is_thinking and self._budget is not None and self.thinking_tokens >= self._budget

    def choose(self, logits: np.ndarray) -> int:
        """The next token, to be given to `add`."""
        allowed = self._matcher.allowed() if self._matcher else None
        if self._must_close:
            self._forced = self._forced or list(self._ending)
            if allowed is None or allowed[self._forced[0]]:  # a grammar lets a character end first
                return self._forced.pop(0)
        if self._parser.owes_answer:
            # A model that has put its answer in the thought may want to end, or close it again.
            allowed = np.ones(self._vocabulary, bool) if allowed is None else allowed
            allowed[self._no_answer] = False
        earlier = self.prompt + self.tokens if self.sampling.has_penalties else []
        return self.sampling.choose(logits, self.draw(), earlier, self.tokens, allowed)

    def add(self, token: int) -> list[Part]:
        """Returns the parts that the token releases, which may be none."""
        self.tokens.append(token)
        self.thinking_tokens += self._parser.is_thinking
        ended, stream = token in self._end_ids, self._stream
        piece = "" if ended else stream.add(token)
        if self._matcher and not ended:
            ended = self._matcher.advance(token)
        final = ended or stream.stopped or len(self.tokens) == self.limit
        parts = self._parser.add(piece + stream.finish() if final else piece, final)
        if final or self._parser.stopped_by:
            self.finish_reason = "stop" if ended or self.stopped_by else "length"
        text = self.text + "".join(part.text for part in parts)
        thinking = self.thinking + "".join(part.text for part in parts if part.kind == "thinking")
        answer = self.answer + "".join(part.text for part in parts if part.kind == "answer")
        self.text, self.thinking, self.answer = text, thinking, answer  # at once, so Ctrl-C leaves them in step
        return parts


class _Metrics(NamedTuple):
    """Of a generation's finished forward passes. It is replaced whole, so Ctrl-C cannot leave it half counted."""

    sparsity: float = 0.0
    density: float | None = None
    bits: float | None = None
    prefill_seconds: float = 0.0
    decode_steps: int = 0
    decode_seconds: float = 0.0
    decode_bytes: float = 0.0  # of weights and KV cache


class Generation(Completion, Iterator[str]):
    """A completion that runs the decoder itself, and yields pieces of text.

    The sequence may already hold a part of the prompt, short of its last token. After an exception inside `next`,
    such as Ctrl-C, the text so far stays and a further `next` is an error.
    """

    def __init__(self, sequence: interface.Sequence, tokenizer: Tokenizer, prompt: list[int], **options: Any) -> None:
        super().__init__(tokenizer, prompt, sequence.decoder.context, **options)
        self._sequence, self.cached_tokens = sequence, sequence.length
        self._can_go_on = True
        self._metrics = _Metrics()

    def __next__(self) -> str:
        if not (parts := self._next_parts()):
            raise StopIteration
        return "".join(part.text for part in parts)

    def parts(self) -> Iterator[Part]:
        """The same pieces, each with its kind."""
        while parts := self._next_parts():
            yield from parts

    def _next_parts(self) -> list[Part]:
        if not self._can_go_on:
            raise CastrefError("this generation was interrupted and cannot go on; start another")
        self._can_go_on = False  # until the cache, the draws and the text are in step again
        parts: list[Part] = []
        while not parts and self.finish_reason is None:
            parts = self.add(self._decode() if self.tokens else self._prefill())
        self._can_go_on = True
        return parts

    def close(self) -> None:
        """Give the sequence up to another user. If the text is unfinished, a further `next` is an error."""
        self._can_go_on &= self.finish_reason is not None

    def _prefill(self) -> int:
        sequence, started = self._sequence, time.perf_counter()
        token = self.choose(sequence.decoder.prefill(sequence, self.prompt[sequence.length :]))
        whole = (0.0, 1.0, sequence.decoder.stored_bits)
        counted = whole if sequence.decoder.full_depth_prompts else (sequence.sparsity, sequence.read, sequence.bits)
        self._metrics = _Metrics(*counted, time.perf_counter() - started)
        return token

    def _decode(self) -> int:
        sequence, decoder, so_far = self._sequence, self._sequence.decoder, self._metrics
        started, bytes_before = time.perf_counter(), sequence.varying_bytes
        if self.is_plain:
            token = decoder.sample(sequence, self.tokens[-1], self.sampling, self.draw())
        else:
            token = self.choose(decoder.decode([sequence], self.tokens[-1:])[0])
        weight_bytes = decoder.fixed_bytes + sequence.varying_bytes - bytes_before
        self._metrics = _Metrics(
            sequence.sparsity,
            sequence.read,
            sequence.bits,
            so_far.prefill_seconds,
            so_far.decode_steps + 1,
            so_far.decode_seconds + time.perf_counter() - started,
            so_far.decode_bytes + weight_bytes + decoder.context_bytes(sequence.length),
        )
        return token

    def summary(self) -> dict[str, Any]:
        """What `castref generate --json` prints. A metric is None if there was nothing to measure.

        ``sparsity``, ``read`` (the density) and ``bits`` count the prompt too, but one that was read at full depth only
        until the first decode step. ``bytes_per_token`` counts only decode steps.
        """
        sparsity, density, bits, prefill_seconds, steps, decode_seconds, decode_bytes = self._metrics
        prefilled = len(self.prompt) - self.cached_tokens
        return {
            "text": self.text,
            "thinking": self.thinking,
            "answer": self.answer,
            "tokens": self.tokens,
            "finish_reason": self.finish_reason,
            "prompt_tokens": len(self.prompt),
            "sparsity": sparsity,
            "read": density,
            "bits": bits,
            "bytes_per_token": decode_bytes / steps if steps else None,
            "prefill_tokens_per_s": prefilled / prefill_seconds if prefill_seconds else None,
            "decode_tokens_per_s": steps / decode_seconds if decode_seconds else None,
            "device": self._sequence.decoder.device,
        }
