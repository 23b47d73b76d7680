"""A conversation with a model, whose KV cache is kept from turn to turn."""

from collections.abc import Mapping, Sequence
from typing import Any, Protocol

from castref.text.generation import Generation
from castref.text.messages import Message
from castref.text.prefixes import shared_length
from castref.text.replies.format import ReplyFormat, thinking_of
from castref.text.settings import settle
from castref.text.thinking import chosen_budget, with_thinking
from castref.text.tokenizer import Tokenizer
from castref_engine.errors import CastrefError, check_integer
from castref_engine.interface import Decoder


class ChatModel(Protocol):
    """What a conversation needs of a `castref.Model`."""

    @property
    def decoder(self) -> Decoder: ...

    @property
    def tokenizer(self) -> Tokenizer: ...

    @property
    def generation_config(self) -> Mapping[str, Any]: ...

    def encode(
        self, prompt: Sequence[Message], *, tools: Any = None, chat_template_kwargs: Any = None
    ) -> list[int]: ...


class Conversation:
    """``system`` is a first message that is never dropped. The options are those of `Model.stream`.

    Only the context limits an answer, unless ``max_tokens`` is given.
    """

    def __init__(
        self, model: ChatModel, system: str | None = None, *, max_tokens: int | None = None, **options: Any
    ) -> None:
        self._model, self._think = model, options.pop("think", None)
        self._budget = options.pop("thinking_budget", None)
        self._tools, self._variables = (options.pop(key, None) for key in ("tools", "chat_template_kwargs"))
        self._options = settle(model.generation_config, options | {"max_tokens": max_tokens, "reply": True})
        check_integer("max_tokens", self._options.setdefault("max_tokens", model.decoder.context), 1)
        self._opening = [] if system is None else [{"role": "system", "content": system}]
        self._sequence = model.decoder.new_sequence()
        self._turns: list[tuple[str, Generation]] = []
        self._last: Generation | None = None
        self.dropped = 0  # the turns that the latest `say` forgot, to make room
        self._generation(self._prompt([], ""))  # fails early

    def say(self, text: str) -> Generation:
        """The answer, as an iterator over its pieces. The next `say` ends it, and keeps what it has yielded."""
        context = self._model.decoder.context
        room, dropped = min(self._options["max_tokens"], context // 4), 0
        while len(prompt := self._prompt(self._turns[dropped:], text)) + room > context and dropped < len(self._turns):
            dropped += 1
        if len(prompt) >= context:
            raise CastrefError(
                f"that message takes {len(prompt):,} tokens, which do not fit the context of {context:,}"
            )
        cached: list[int] = []
        if self._last:
            self._last.close()
            reply = [] if self._model.decoder.full_depth_prompts else self._last.tokens
            cached = (self._last.prompt + reply)[: self._sequence.length]
        shared = shared_length(cached, prompt[:-1])
        self._sequence.truncate(self._sequence.held(shared))  # any prefill is left to the answer
        self._last = self._generation(prompt)
        self._turns, self.dropped = [*self._turns[dropped:], (text, self._last)], dropped
        return self._last

    def clear(self) -> None:
        self._turns = []

    def set_thinking(self, think: bool) -> None:
        with_thinking(self._model.tokenizer.assets, self._variables, think)  # refuses what the model cannot do
        self._think = think

    def _generation(self, prompt: list[int]) -> Generation:
        tokenizer = self._model.tokenizer
        thinking = thinking_of(tokenizer, prompt, [], None, chosen_budget(self._think, self._budget))
        return Generation(self._sequence, tokenizer, prompt, format=ReplyFormat(thinking), **self._options)

    def _prompt(self, turns: list[tuple[str, Generation]], text: str) -> list[int]:
        messages: list[Message] = list(self._opening)
        for asked, reply in turns:
            said = {"role": "assistant", "content": reply.answer, "reasoning_content": reply.thinking or None}
            messages += [{"role": "user", "content": asked}, said]
        variables = with_thinking(self._model.tokenizer.assets, self._variables, self._think)
        messages.append({"role": "user", "content": text})
        return self._model.encode(messages, tools=self._tools, chat_template_kwargs=variables)
