"""Finds the assistant's turns in a conversation that a chat template has rendered, for a loss mask."""

import re
from bisect import bisect
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from itertools import accumulate
from typing import Any

from castref.text.messages import Message
from castref.text.prefixes import shared_length
from castref.text.template import PLACE, TemplateFailed, chosen_template, render
from castref_engine.checkpoint.base import TextAssets

Span = tuple[int, int]  # of characters, the second past the end

_GENERATION_TAG = re.compile(r"\{%[-+]?\s*generation\s*[-+]?%\}")
_SPACE = re.compile(r"\s*")
_EXCERPT = 8  # assistant's turns that are located in one excerpt of a conversation


def render_with_turns(
    assets: TextAssets,
    messages: Sequence[Message],
    variables: Mapping[str, Any],
    special: Collection[str],
    ends: Collection[str],
) -> tuple[str, list[Span]]:
    """The whole conversation, and where the assistant writes in it, each time through the token that ends its turn.

    ``special`` are the names of the special tokens, and ``ends`` those of the end tokens.
    """
    variables = {**variables, "add_generation_prompt": False}
    whole = _Rendered(assets, messages, variables, ends)
    text = whole.text
    if _GENERATION_TAG.search(chosen_template(assets, variables)):
        parts = render(assets, messages, variables, mark_generation=True).split(PLACE)
        if "".join(parts) == text:  # or else the marks changed it, as they do inside text that is then trimmed
            edges = list(accumulate(map(len, parts[:-1])))
            return text, [_closed(text, span, ends, ends) for span in zip(edges[::2], edges[1::2], strict=False)]
    # A base model's end tokens may lack the one with which its template closes a turn.
    return text, [_closed(text, span, special, ends) for span in whole.spans()]


class _Rendered:
    """A conversation and its text. A turn is located by rendering the conversation again without it."""

    def __init__(
        self, assets: TextAssets, messages: Sequence[Message], variables: Mapping[str, Any], ends: Collection[str]
    ) -> None:
        self._assets, self._messages, self._variables, self._ends = assets, messages, variables, ends
        self._turns = [index for index, message in enumerate(messages) if message["role"] == "assistant"]
        # Templates move tools, drop reasoning and open lists by the last messages, the last user's and the first call.
        users = [index for index, message in enumerate(messages) if message["role"] == "user"]
        calls = [index for index in self._turns if messages[index].get("tool_calls")]
        self._landmarks = {bisect(self._turns, index) - 1 for index in (len(messages), *users[-1:], *calls[:1])}
        self.text = render(assets, messages, variables)

    def spans(self) -> list[Span]:
        """Each of the assistant's turns. Rendering all of a long conversation for each would take quadratic time."""
        count, spans = len(self._turns), list[Span]()
        for first in range(0, count, _EXCERPT):
            block, found = range(first, min(first + _EXCERPT, count)), None
            if count > _EXCERPT:
                with suppress(TemplateFailed):
                    found = self._spans_from_excerpt(block, spans[-1][1] if spans else 0)
            spans += found or map(self._span, block)
        return spans

    def _spans_from_excerpt(self, block: range, start: int) -> list[Span] | None:
        """The spans of consecutive turns, given where the turn before them ends.

        The excerpt has the opening messages, and then those turns and the landmarks, each with what answers it. The
        result is None if the excerpt's text is not the conversation's, as when a template numbers the turns.
        """
        turns = self._turns
        kept = sorted({block[0] - 1, *block, *self._landmarks} - {-1})
        messages = list(self._messages[: turns[0]])
        for number in kept:
            messages += self._messages[turns[number] : turns[number + 1] if number + 1 < len(turns) else None]
        excerpt = _Rendered(self._assets, messages, self._variables, self._ends)
        spans = [excerpt._span(kept.index(number)) for number in block]
        before = excerpt._span(kept.index(block[0] - 1))[1] if block[0] else 0
        if not self.text.startswith(excerpt.text[before : spans[-1][1]], start):
            return None
        return [(a - before + start, b - before + start) for a, b in spans]

    def _span(self, number: int) -> Span:
        """A turn starts where its prompt ends, and covers what changes in the text when it says something else."""
        messages, text, turn = self._messages, self.text, self._turns[number]

        def with_message(index: int, message: Message) -> str:
            changed = [*messages[:index], {**message, "content": PLACE}, *messages[index + 1 :]]
            return render(self._assets, changed, self._variables)

        prompting = {**self._variables, "add_generation_prompt": True}
        prompt = render(self._assets, messages[:turn], prompting) if turn else None
        # Some templates write earlier turns otherwise once more follow, or prompt with more than they keep.
        start = len(prompt) if prompt is not None and text.startswith(prompt) else None
        if start is None and turn and messages[turn].get("tool_calls"):
            # The template may not take speech in this turn's place, so the prompt's end is found by the message before.
            changed = [*messages[: turn - 1], {**messages[turn - 1], "content": PLACE}]
            _, found, ending = render(self._assets, changed, prompting).rpartition(PLACE)
            following = with_message(turn - 1, messages[turn - 1]).rpartition(PLACE)[2]
            if found and following.startswith(ending) and text.endswith(following):
                start = len(text) - len(following) + len(ending)
        is_answered, end = bool(messages[turn].get("tool_calls")) and turn + 1 < len(messages), len(text)
        if start is None or not is_answered:
            other = with_message(turn, {"role": "assistant"})
            start = shared_length(text, other) if start is None else start
            end -= shared_length(text[start:][::-1], other[::-1])
        if is_answered:
            # The tool's answer may not render without the call, so this turn ends before the answer or at an end token.
            answer = shared_length(text, with_message(turn + 1, messages[turn + 1]))
            end = min(end, answer, *(place for name in self._ends if (place := text.find(name, start)) >= 0))
        return start, end


def _closed(text: str, span: Span, closers: Collection[str], ends: Collection[str]) -> Span:
    """The span through one of ``closers`` and an end token just after it, if it has no end token yet."""
    start, end = span
    if text[start:end].rstrip().endswith(tuple(ends)):
        return span
    following = _SPACE.match(text, end).end()  # type: ignore[union-attr]
    closer = max((name for name in closers if text.startswith(name, following)), key=len, default=None)
    if closer is None:
        return span
    end = following + len(closer)
    last = [] if closer in ends else [name for name in ends if text.startswith(name, end)]
    return start, end + max(map(len, last), default=0)
