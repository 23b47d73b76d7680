"""Errors in the shape of OpenAI's."""

from collections.abc import Iterator
from contextlib import contextmanager

from castref.text.tokenizer import TooLong
from castref_engine.errors import CastrefError


class ApiError(Exception):
    def __init__(self, status: int, message: str, param: str | None = None, code: str | None = None) -> None:
        super().__init__(message)
        kind = {401: "authentication_error", 429: "rate_limit_error"}.get(status, "invalid_request_error")
        error = {"message": message, "type": "server_error" if status >= 500 else kind, "param": param, "code": code}
        self.status, self.body = status, {"error": error}


@contextmanager
def blaming(param: str) -> Iterator[None]:
    """Turns castref's complaints into a 400 that names the request's field."""
    try:
        yield
    except CastrefError as error:
        code = "context_length_exceeded" if isinstance(error, TooLong) else None
        raise ApiError(400, str(error), param, code) from None
