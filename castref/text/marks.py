"""Marked tokens: one that is read but not scored is kept as its id's complement, which is negative.

So a window of a conversation is still one array, to be shuffled, shared among ranks and sent to a device.
"""

from collections.abc import Iterator
from typing import Any

import numpy as np

from castref.text.layouts import Chat
from castref.text.tokenizer import Tokenizer
from castref_engine.errors import CastrefError


def unmarked(tokens: Any) -> Any:
    """The ids of a NumPy or CuPy array of tokens."""
    return np.maximum(tokens, ~tokens)


def is_scored(tokens: Any) -> Any:
    return tokens >= 0


def marked_chat(tokenizer: Tokenizer, chat: Chat) -> np.ndarray:
    """A conversation in the model's template, with only the assistant's turns scored."""
    try:
        ids, is_assistant = tokenizer.encode_conversation(chat.messages, tools=chat.tools)
    except CastrefError as error:
        raise CastrefError(f"{chat.place}: {error}") from None
    tokens = np.array(ids, np.int32)
    return np.where(is_assistant, tokens, ~tokens)


def scored_windows(tokens: np.ndarray, length: int) -> Iterator[np.ndarray]:
    """The tokens in windows of up to that length, each cut after its last scored one. Those with none are left out."""
    for start in range(0, len(tokens), length):
        window = tokens[start : start + length]
        if len(targets := np.flatnonzero(is_scored(window[1:]))):
            yield window[: targets[-1] + 2]
