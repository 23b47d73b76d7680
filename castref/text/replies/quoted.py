"""Turns the arguments of a call in Gemma 4's notation into JSON, as they come."""

import re

from castref.text.call_formats import QUOTE, as_json

_BARE_KEY = re.compile(r"([^:]*):")


class QuotedArguments:
    """The notation is JSON's, except that strings are raw between two of `QUOTE`, and keys need no quotes."""

    def __init__(self) -> None:
        self._brackets: list[str] = []  # that are open
        self._in_string = self._before_key = self.is_whole = False

    def read(self, text: str) -> tuple[int, str]:
        """How much of the text can be read yet, and its JSON. The rest must be given again."""
        place, pieces = 0, []
        while place < len(text) and not self.is_whole:
            count, piece = self._next(text[place:])
            if not count:
                break
            place += count
            pieces.append(piece)
        return place, "".join(pieces)

    def _next(self, text: str) -> tuple[int, str]:
        if text.startswith(QUOTE):
            self._in_string, self._before_key = not self._in_string, False
            return len(QUOTE), '"'
        if QUOTE.startswith(text):
            return 0, ""
        if self._in_string:
            run = text[0] + text[1:].partition(QUOTE[0])[0]
            return len(run), as_json(run)[1:-1]
        if (character := text[0]) in " \t\r\n":
            return 1, ""
        if self._before_key and character != "}":
            key = _BARE_KEY.match(text)
            self._before_key = not key
            return (key.end(), f"{as_json(key[1].rstrip())}:") if key else (0, "")
        if character in "{[":
            self._brackets.append(character)
        elif character in "}]":
            self._brackets.pop()
            self.is_whole = not self._brackets
        self._before_key = character in "{," and self._brackets[-1] == "{"
        return 1, character
