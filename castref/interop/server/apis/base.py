"""What the client APIs share."""

import json
import secrets
import string
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from operator import attrgetter
from typing import Any, Literal, NamedTuple

from castref.interop.server.bodies import ApiError
from castref.interop.server.protocol import Body, ChatBody
from castref.interop.server.reply import Reply
from castref.interop.server.scheduler import Token
from castref.text.call_formats import CALL_ID_LENGTH
from castref.text.tokenizer import Tokenizer

Event = dict[str, Any]


class Writer(ABC):
    """Writes one reply, whole or as server-sent events."""

    @abstractmethod
    def whole(self, tokens: Sequence[Sequence[Token]]) -> dict[str, Any]:
        """Takes each choice's tokens."""

    @abstractmethod
    def events(self, index: int, tokens: Sequence[Token]) -> list[Event]:
        """Takes a choice's next tokens."""

    @abstractmethod
    def ending(self, error: ApiError | None) -> bytes:
        """The last of a stream, which an error may have cut."""

    def encoded(self, events: Sequence[Event]) -> bytes:
        return "".join(f"event: {event['type']}\ndata: {json.dumps(event)}\n\n" for event in events).encode()


WriterFactory = Callable[[Reply, Tokenizer, str], Writer]  # the last is the model's name


class Api(NamedTuple):
    read: Callable[[Any], tuple[Body, WriterFactory]]  # a request's JSON
    error: Callable[[ApiError], dict[str, Any]] = attrgetter("body")


@dataclass
class Block:
    """A run of thinking or of the answer, or a call, whose text is its arguments."""

    kind: Literal["thinking", "answer", "call"]
    text: str = ""
    name: str = ""  # of a call that starts here


def blocks_of(tokens: Sequence[Token]) -> list[Block]:
    """The first block may continue that of earlier tokens."""
    blocks: list[Block] = []
    for kind, text in (part for token in tokens for part in token.parts):
        if kind == "call":
            blocks.append(Block("call", name=text))
        elif kind != "markup":
            block = Block("call" if kind == "arguments" else kind)
            if not blocks or blocks[-1].kind != block.kind:
                blocks.append(block)
            blocks[-1].text += text
    return blocks


class BlockWriter(Writer):
    """For an API whose reply is one list of blocks, each of which a stream opens, extends and closes."""

    def __init__(self, reply: Reply, tokenizer: Tokenizer, model: str) -> None:
        self.reply, self.model, self.completion = reply, model, reply.jobs[0].completion
        self.blocks: list[Block] = []
        self._has_started = False

    def whole(self, tokens: Sequence[Sequence[Token]]) -> dict[str, Any]:
        self.events(0, tokens[0])
        return self.result()

    def events(self, index: int, tokens: Sequence[Token]) -> list[Event]:
        events = [] if self._has_started else self.started()
        self._has_started = True
        for block in blocks_of(tokens):
            if block.name or not self.blocks or block.kind != self.blocks[-1].kind:
                events += self.closed(last=False) if self.blocks else []
                self.blocks.append(Block(block.kind, name=block.name))
                events += self.opened()
            self.blocks[-1].text += block.text
            events += self.extended(block.text) if block.text else []
        return events + (self.closed(last=True) if tokens[-1].finish_reason and self.blocks else [])

    @abstractmethod
    def started(self) -> list[Event]: ...

    @abstractmethod
    def opened(self) -> list[Event]: ...

    @abstractmethod
    def extended(self, text: str) -> list[Event]: ...

    @abstractmethod
    def closed(self, last: bool) -> list[Event]: ...

    @abstractmethod
    def result(self) -> dict[str, Any]: ...


def new_call_id() -> str:
    return "".join(secrets.choice(string.ascii_letters + string.digits) for _ in range(CALL_ID_LENGTH))


def translated(fields: dict[str, Any], names: dict[str, str]) -> ChatBody:
    """A chat's body. ``names`` are the client's for some of its fields, for errors."""
    try:
        return ChatBody.parse(fields)
    except ApiError as error:
        status, message, param, code = error.args
        raise ApiError(
            status, message.replace(param, names.get(param, param), 1), names.get(param, param), code
        ) from None


def add_to_turn(messages: list[dict[str, Any]], key: str, value: Any) -> None:
    """Add text or calls to the assistant's turn, which these APIs give in several pieces."""
    if not messages or messages[-1]["role"] != "assistant":
        messages.append({"role": "assistant"})
    earlier = messages[-1].get(key)
    messages[-1][key] = value if not earlier else earlier + ("\n\n" if isinstance(value, str) else []) + value
