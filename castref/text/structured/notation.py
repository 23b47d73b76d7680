"""How a grammar spells the strings and keys of a value: as JSON does, or as Gemma 4 does."""

import json

from castref.text.structured.guidance import Lark

# A key that can be read with no quotes.
_BARE_KEY = r'/[^\s:{}<"]([^\r\n:{}<"]*[^\s:{}<"])?/'


class Notation:
    """JSON's. Each method takes a terminal from `strings`, and gives the terminal or rule that writes it."""

    raw = False  # as in `strings`

    def string(self, lark: Lark, terminal: str) -> str:
        return terminal

    def key(self, lark: Lark, terminal: str) -> str:
        return terminal


JSON = Notation()


class Quoted(Notation):
    """Strings are raw, between two of a ``quote`` that they cannot hold. Keys need no quotes.

    ``written`` is the quote in Lark, which is its id if it is a special token.
    """

    raw = True

    def __init__(self, quote: str, written: str) -> None:
        self._spelled, self._written = json.dumps(quote), written

    def string(self, lark: Lark, terminal: str) -> str:
        text = lark.terminal(f"{terminal} & ~(/(?s:.*)/ {self._spelled} /(?s:.*)/)")
        # The lexer never goes back, so a quote that is text must be in one lexeme with the string.
        join = lark.terminal if self._written == self._spelled else lark.rule
        return join(f"{self._written} {text} {self._written}")

    def key(self, lark: Lark, terminal: str) -> str:
        bare = lark.terminal(f"({terminal} & {_BARE_KEY}) / {{0,8}}/")  # or a space would commit it to a longer key
        return lark.rule(f"{bare} | {self.string(lark, terminal)}")
