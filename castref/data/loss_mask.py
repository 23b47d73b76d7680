"""Loss masks, kept in the tokens' signs: one that is an input but not a target is stored as ``~id``, which is negative.

So a sequence and its mask are one array, to be shuffled, shared among ranks and sent to a device.
"""

from collections.abc import Iterator
from typing import Any

import numpy as np

from castref.data.layouts import Chat
from castref.text.tokenizer import Tokenizer
from castref_engine.errors import CastrefError


def token_ids(tokens: Any) -> Any:
    """The ids of a NumPy or CuPy array of tokens, without their loss mask."""
    return np.maximum(tokens, ~tokens)


def is_scored(tokens: Any) -> Any:
    return tokens >= 0


def masked_chat(tokenizer: Tokenizer, chat: Chat, limit: int | None = None) -> np.ndarray:
    """A conversation's tokens, or the first ``limit`` of them, with a loss mask that scores the assistant's turns."""
    try:
        ids, is_assistant = tokenizer.encode_conversation(chat.messages, tools=chat.tools, limit=limit)
    except CastrefError as error:
        raise CastrefError(f"{chat.place}: {error}") from None
    tokens = np.array(ids, np.int32)
    return np.where(is_assistant, tokens, ~tokens)


def scored_sequences(tokens: np.ndarray, length: int) -> Iterator[np.ndarray]:
    """The tokens in sequences of up to that length, each cut after its last target. Those with none are left out."""
    for start in range(0, len(tokens), length):
        sequence = tokens[start : start + length]
        if len(targets := np.flatnonzero(is_scored(sequence[1:]))):
            yield sequence[: targets[-1] + 2]
