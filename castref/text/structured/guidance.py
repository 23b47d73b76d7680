"""Constrained decoding, through llguidance. Grammars are written in its dialect of Lark."""

import itertools
import json
import re
import threading
import weakref
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np

from castref import extras
from castref.text.structured.schemas import Schema, SchemaError, check_limit, unenforceable
from castref.text.tokenizer import Tokenizer
from castref_engine.errors import CastrefError

_SPECIAL_BYTE = b"\xff"  # what llguidance puts before a special token, since no UTF-8 has it
# llguidance's defaults stop at 500 optional keys or 2,000 alternatives, which is below the limits in schemas.py.
_PARSER_LIMITS = {"max_items_in_row": 20_000, "step_max_items": 500_000, "verbose_errors": False}
_PARSER_LIMITS |= {"initial_lexer_fuel": 20_000_000, "step_lexer_fuel": 5_000_000}
_MAX_GRAMMAR = 20_000_000  # characters
# The deepest schemas within those limits take about 55 MB, and only that part takes memory. Windows refuses 256 MiB.
_STACK_BYTES = 255 << 20

_stack_size_lock = threading.Lock()
_vocabularies: weakref.WeakKeyDictionary[Tokenizer, Any] = weakref.WeakKeyDictionary()


class Lark:
    """The rules and terminals of a grammar that is being written."""

    def __init__(self) -> None:
        self._lines: list[str] = []
        self._terminals: dict[str, str] = {}
        self._numbers, self._size = itertools.count(), 0

    def name(self) -> str:
        return f"rule_{next(self._numbers)}"

    def define(self, name: str, body: str) -> None:
        self._size += len(body)
        check_limit(self._size, _MAX_GRAMMAR, "characters once it is written as a grammar")
        self._lines.append(f"{name}: {body}")

    def rule(self, body: str, lazy: bool = False) -> str:
        self.define((name := self.name()) + "[lazy]" * lazy, body)
        return name

    def terminal(self, body: str) -> str:
        if body not in self._terminals:
            self._terminals[body] = f"TERMINAL_{len(self._terminals)}"
            self.define(self._terminals[body], body)
        return self._terminals[body]

    def text(self, start: str) -> str:
        return "\n".join([f"start: {start}", *self._lines])


class Grammar:
    """A compiled grammar, which any number of texts can follow. ``allows_prose`` says whether it has free text."""

    def __init__(self, tokenizer: Tokenizer, lark: str, allows_prose: bool = False) -> None:
        self.vocabulary, llguidance = vocabulary(tokenizer), _llguidance()
        limits = llguidance.LLParserLimits(**_PARSER_LIMITS)
        self.start = _on_large_stack(llguidance.LLMatcher, self.vocabulary, lark, log_level=0, limits=limits)
        if self.start.is_error():
            raise _unenforceable(self.start.get_error())
        self.size, self.allows_prose = tokenizer.size, allows_prose
        self.matcher().allowed()  # a grammar that fails at its first token is refused now

    def matcher(self) -> "Matcher":
        return Matcher(self)


class Matcher:
    """One text's state in a grammar. It raises `SchemaError` where the text cannot go on."""

    def __init__(self, grammar: Grammar) -> None:
        self._grammar = grammar
        self._state: Any = None  # copied when it is first needed, so that a text takes no memory while it waits

    def allowed(self) -> np.ndarray:
        """Which tokens may come next, (vocabulary,) bool."""
        bits = np.frombuffer(self._started().compute_bitmask(), np.uint8)
        mask = np.unpackbits(bits, count=self._grammar.size, bitorder="little").view(bool)
        if self._state.is_error() or not mask.any():
            raise _unenforceable(self._state.get_error() or "the model has no token that can come next")
        if np.count_nonzero(mask) == 1 and self._grammar.vocabulary.is_special_token(int(mask.argmax())):
            self._spell_out(mask)
        return mask

    def advance(self, token: int) -> bool:
        """Take an allowed token. Returns whether the text is now whole, with nothing that could follow."""
        if not self._started().consume_token(token):
            raise _unenforceable(self._state.get_error())
        return self._state.is_stopped()

    def _spell_out(self, mask: np.ndarray) -> None:
        """Where the grammar forces a text that is a special token's name, llguidance offers that token in its place."""
        forced = self._state.compute_ff_bytes()
        if forced and not forced.startswith(_SPECIAL_BYTE):
            mask[:] = False
            mask[self._grammar.vocabulary.greedy_tokenize(forced.decode(errors="ignore"))[0]] = True

    def _started(self) -> Any:
        if self._state is None:
            self._state = self._grammar.start.deep_copy()
        return self._state


def vocabulary(tokenizer: Tokenizer) -> Any:
    """llguidance's view of the tokenizer. The first call takes about a second."""
    if tokenizer not in _vocabularies:
        llguidance = _llguidance()
        if not tokenizer.end_ids:
            raise CastrefError("the model has no end token, so its text cannot be held to a schema")
        try:
            known = llguidance.LLTokenizer(tokenizer.assets.tokenizer, eos_token=sorted(tokenizer.end_ids))
        except ValueError as error:
            raise CastrefError(f"llguidance cannot enforce a schema with the model's tokenizer ({error})") from None
        _vocabularies[tokenizer] = _with_added_tokens_as_text(known, tokenizer)
    return _vocabularies[tokenizer]


def _with_added_tokens_as_text(known: Any, tokenizer: Tokenizer) -> Any:
    """llguidance takes every added token in angle brackets, such as ``<code>``, for a special one, and bars it."""
    taken = list(filter(known.is_special_token, range(known.vocab_size)))
    special = list(filter(tokenizer.is_silent, taken))
    if special == taken:
        return known
    llguidance = _llguidance()
    wrapper = llguidance.TokenizerWrapper(_Tokens(known, special))
    mended = llguidance.LLTokenizer(wrapper, eos_token=sorted(tokenizer.end_ids))
    wrapper.tokens.clear()
    return mended


class _Tokens:
    """What llguidance needs of a tokenizer."""

    def __init__(self, known: Any, special: list[int]) -> None:
        self._known, self.special_token_ids = known, special
        self.eos_token_id, self.bos_token_id = known.eos_token, None
        self.tokens = [known.decode_bytes([token]) for token in range(known.vocab_size)]

    def __call__(self, text: bytes) -> list[int]:
        return self._known.tokenize_bytes(text)


def native_rule(schema: Schema) -> str:
    """llguidance's own rule for a schema, which takes no exponent or escape where it has a bound or a pattern."""
    rule = "%json " + json.dumps({**schema, "x-guidance": {"whitespace_flexible": False}})
    failed, messages = _on_large_stack(_llguidance().LLMatcher.validate_grammar_with_warnings, f"start: {rule}")
    if failed:
        raise _unenforceable(messages[0])
    return rule


def _on_large_stack(function: Callable[..., Any], *arguments: Any, **options: Any) -> Any:
    """llguidance compiles by recursion in native code, where an overflow of the stack would kill the process."""
    with ThreadPoolExecutor(1) as pool:
        with _stack_size_lock:
            usual = threading.stack_size(_STACK_BYTES)
            try:
                result = pool.submit(function, *arguments, **options)
            finally:
                threading.stack_size(usual)
        return result.result()


def _unenforceable(reason: str) -> SchemaError:
    """Gives llguidance's reason, which names the part, without its listing of the grammar or its advice."""
    reason = re.split(r"\n +\d+ \| |\. Enable |<backtrace>", reason)[0].rpartition("failed to compile JSON schema: ")[2]
    reason = reason.replace("<non-verbose/>", "").replace("NoExtensionBias", "no text can complete it")
    return unenforceable(" ".join(reason.split()))


def _llguidance() -> Any:
    extras.require("serve", "llguidance")
    import llguidance

    return llguidance
