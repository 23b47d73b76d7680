"""The text that a graded cast measures and evaluates on, unless it is given a corpus.

It was written for this purpose by a language model: prose, code, conversations, mathematics and several languages.
Each file's first records are already a fair mix.
"""

import json
from datetime import datetime
from importlib.resources import files
from itertools import count as counting
from typing import Any

import numpy as np

from castref.data.layouts import Chat
from castref.data.sequences import Text
from castref.text.tokenizer import Tokenizer
from castref_engine.errors import CastrefError

# Some templates would fill a sequence with advice on thinking, or make a cast depend on the day.
_TEMPLATE_VARIABLES = {"enable_thinking": False, "strftime_now": datetime(2026, 3, 14).strftime}


def _records(name: str) -> list[dict[str, Any]]:
    return [json.loads(line) for line in files(__name__).joinpath(name).read_bytes().splitlines()]


class BuiltinText:
    """A sequence for each record. Those after the last come from `further`, or else the records are repeated."""

    description = "castref's built-in held-out text"
    fingerprint = "built-in"

    def __init__(self, tokenizer: Tokenizer, length: int, held_out: int) -> None:
        self._tokenizer, self._length, self._held_out = tokenizer, length, held_out
        self._records = _records("measure.jsonl")
        self.further: Text | None = None

    def __len__(self) -> int:
        return len(self._records)

    def sequences(self, start: int, count: int) -> list[np.ndarray]:
        return [
            self.further.sequences(number - len(self), 1)[0]
            if self.further and number >= len(self)
            else self._sequence(self._records, number)
            for number in range(start, start + count)
        ]

    def held_out(self) -> list[np.ndarray]:
        records = _records("held_out.jsonl")
        return [self._sequence(records, number) for number in range(min(self._held_out, len(records)))]

    def _sequence(self, records: list[dict[str, Any]], number: int) -> np.ndarray:
        """A record's first tokens. If it is too short, the next records follow it."""
        ids: list[int] = []
        for place in counting(number):
            if len(ids) > self._length:
                break
            if not ids and place - number == len(records):
                raise CastrefError("the model's tokenizer makes no tokens of the built-in text; give --data")
            ids += self._encode(records[place % len(records)])
        return np.array(ids[: self._length + 1], np.int64)

    def _encode(self, record: dict[str, Any]) -> list[int]:
        tokenizer = self._tokenizer
        if "text" in record or tokenizer.assets.chat_template is None:
            return tokenizer.encode_text([record.get("text") or Chat(record["messages"], None, "").text])[0]
        from castref.text.template import render  # Jinja is slow to import

        try:
            return tokenizer.encode(render(tokenizer.assets, record["messages"], _TEMPLATE_VARIABLES), start=False)
        except CastrefError as error:
            raise CastrefError(f"{error}; to cast without conversations, give --data and --sampled 0") from None
