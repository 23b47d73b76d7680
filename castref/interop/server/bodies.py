"""Reads the JSON body of a request, in any of the APIs, and names the field at fault.

A field is applied, or ignored because it cannot change an answer, or refused by name.
"""

import re
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from typing import Annotated, Any, ClassVar, Self, TypeVar

from pydantic import BaseModel, ConfigDict, Field, ValidationError, model_validator

from castref.text.tokenizer import TooLong
from castref_engine.errors import CastrefError

_T = TypeVar("_T")
Items = Annotated[list[_T], Field(fail_fast=True)]  # or a long list of bad items would get an error for each
_UNION_MEMBER = re.compile(r"(str|int|_?[A-Z][a-z]\w*)$|.*\[")  # as pydantic names them in an error's path


class ApiError(Exception):
    """An HTTP status, with an error in OpenAI's shape. ``param`` names the field at fault."""

    def __init__(self, status: int, message: str, param: str | None = None, code: str | None = None) -> None:
        super().__init__(status, message, param, code)
        kind = {401: "authentication_error", 429: "rate_limit_error"}.get(status, "invalid_request_error")
        error = {"message": message, "type": "server_error" if status >= 500 else kind, "param": param, "code": code}
        self.status, self.body = status, {"error": error}


@contextmanager
def blaming(param: str) -> Iterator[None]:
    """Turns a `CastrefError` into a 400 that names the request's field."""
    try:
        yield
    except CastrefError as error:
        code = "context_length_exceeded" if isinstance(error, TooLong) else None
        raise ApiError(400, str(error), param, code) from None


class JsonObject(BaseModel):
    """No value is converted to another type, and a null is as if its field were not there."""

    model_config = ConfigDict(strict=True)

    @model_validator(mode="before")
    @classmethod
    def _without_nulls(cls, given: Any) -> Any:
        if not isinstance(given, dict):
            raise ValueError(f"give a JSON object; got {given!r:.80}")
        return {key: value for key, value in given.items() if value is not None}


class JsonBody(JsonObject):
    aliases: ClassVar[Mapping[str, str]] = {}  # other names of fields
    ignored: ClassVar[Collection[str]] = ()
    neutral: ClassVar[Mapping[str, list[Any]]] = {}  # fields that are accepted at the values that ask for nothing

    @classmethod
    def parse(cls, given: Any) -> Self:
        if not isinstance(given, dict):
            raise ApiError(400, "the body must be a JSON object")
        fields: dict[str, Any] = {}
        for name, value in given.items():
            key: str = cls.aliases.get(name) or name
            if value is None or key in cls.ignored or (key == "best_of" and value == given.get("n")):
                continue
            if key in cls.model_fields:
                if fields.setdefault(key, value) is not value and fields[key] != value:
                    raise ApiError(400, f"{key} is given under two names, with different values", key)
            elif value not in cls.neutral.get(key, ()):
                allowed = f" other than {cls.neutral[key][0]!r}" if key in cls.neutral else ""
                raise ApiError(400, f"castref does not support {key!r:.80}{allowed}", key[:80], "unsupported_parameter")
        try:
            return cls.model_validate(fields)
        except ValidationError as error:
            raise _first_fault(error) from None


def _first_fault(error: ValidationError) -> ApiError:
    """A union fails once for each of its members. The one that got deepest is likeliest to be what was meant."""
    faults = error.errors(include_url=False)
    param = faults[0]["loc"][0]
    fault = max((each for each in faults if each["loc"][0] == param), key=lambda each: len(each["loc"]))
    keys = [str(part)[:80] for part in fault["loc"]]
    path = ".".join(key for key in keys if not _UNION_MEMBER.match(key))
    got = "" if fault["type"] in ("value_error", "missing") else f"; got {fault['input']!r:.80}"
    return ApiError(400, f"{path}: {fault['msg'].removeprefix('Value error, ')}{got}", str(param))
