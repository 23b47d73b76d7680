"""Finds the assistant's turns in a conversation that a chat template has rendered."""

import re
from collections.abc import Collection, Mapping, Sequence
from itertools import accumulate
from typing import Any

from castref.text.messages import Message
from castref.text.prefixes import shared_length
from castref.text.template import PLACE, chosen_template, render
from castref_engine.checkpoint.base import TextAssets

Span = tuple[int, int]  # of characters, the second past the end

_GENERATION_TAG = re.compile(r"\{%[-+]?\s*generation\s*[-+]?%\}")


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
    whole = {**variables, "add_generation_prompt": False}
    text = render(assets, messages, whole)
    if _GENERATION_TAG.search(chosen_template(assets, whole)):
        parts = render(assets, messages, whole, mark_generation=True).split(PLACE)
        if "".join(parts) == text:  # or else the marks changed it, as they do inside text that is then trimmed
            edges = list(accumulate(map(len, parts[:-1])))
            return text, [_closed(text, span, ends, ends) for span in zip(edges[::2], edges[1::2], strict=False)]
    turns = [index for index, message in enumerate(messages) if message["role"] == "assistant"]
    # A base model's end tokens may lack the one with which its template closes a turn.
    return text, [_closed(text, _span(assets, messages, whole, text, turn, ends), special, ends) for turn in turns]


def _span(
    assets: TextAssets,
    messages: Sequence[Message],
    variables: Mapping[str, Any],
    text: str,
    turn: int,
    ends: Collection[str],
) -> Span:
    """A turn starts where its prompt ends, and covers what changes in ``text`` when it says something else."""

    def with_message(index: int, message: Message) -> str:
        return render(assets, [*messages[:index], {**message, "content": PLACE}, *messages[index + 1 :]], variables)

    prompt = render(assets, messages[:turn], {**variables, "add_generation_prompt": True}) if turn else None
    # Some templates write earlier turns otherwise once more follow, or prompt with more than they keep.
    start = len(prompt) if prompt is not None and text.startswith(prompt) else None
    if start is not None and messages[turn].get("tool_calls") and turn + 1 < len(messages):
        # The tool's answer may not render without the call, so this turn ends before the answer or at an end token.
        answer = shared_length(text, with_message(turn + 1, messages[turn + 1]))
        return start, min([answer, *(place for name in ends if (place := text.find(name, start)) >= 0)])
    other = with_message(turn, {"role": "assistant"})
    start = shared_length(text, other) if start is None else start
    return start, len(text) - shared_length(text[start:][::-1], other[::-1])


def _closed(text: str, span: Span, closers: Collection[str], ends: Collection[str]) -> Span:
    """The span through one of ``closers`` and an end token just after it, if it has no end token yet."""
    start, end = span
    if text[start:end].rstrip().endswith(tuple(ends)):
        return span
    following = len(text) - len(text[end:].lstrip())
    closer = max((name for name in closers if text.startswith(name, following)), key=len, default=None)
    if closer is None:
        return span
    end = following + len(closer)
    last = [] if closer in ends else [name for name in ends if text.startswith(name, end)]
    return start, end + max(map(len, last), default=0)
