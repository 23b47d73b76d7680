"""The request parser's former address, for test_fuzz.py alone. It goes when that moves on."""

from typing import Any

from castref.interop.server.protocol import ApiError, ChatBody, CompletionBody
from castref.interop.server.requests import Request, prepare

__all__ = ["ApiError", "read_order"]


def read_order(body: Any, model: Any, names: Any, chat: bool) -> Request:
    return prepare((ChatBody if chat else CompletionBody).parse(body), model, model.decoder.context, {}, None)
