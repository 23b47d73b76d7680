"""Constrained decoding, through llguidance. Grammars are written in its dialect of Lark."""

import json
import re
import threading
import weakref
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np

from castref import extras
from castref.text.schemas import Schema, SchemaError, closed
from castref.text.tokenizer import Tokenizer
from castref_engine.errors import CastrefError

# Enough to indent, but with an end: a model that is refused its next word would otherwise write spaces for ever.
_JSON_OPTIONS = {"whitespace_pattern": r"[ ]|\n[ \t]{0,20}"}
_SPECIAL_BYTE = b"\xff"  # what llguidance puts before a special token, since no UTF-8 has it
# llguidance's defaults stop at 500 optional keys or 2,000 alternatives, which is below the limits in schemas.py.
_PARSER_LIMITS = {"max_items_in_row": 20_000, "step_max_items": 500_000, "verbose_errors": False}
_STACK_BYTES = 1 << 29  # for the deepest schema within those limits. Only the part that is used takes memory

_stack_size_lock = threading.Lock()
_vocabularies: weakref.WeakKeyDictionary[Tokenizer, Any] = weakref.WeakKeyDictionary()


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


def json_grammar(tokenizer: Tokenizer, schema: Schema) -> Grammar:
    """The texts that are one JSON value which fits the schema."""
    return Grammar(tokenizer, f"start: {json_rule(schema)}")


def json_rule(schema: Schema) -> str:
    """The right-hand side of a rule for the schema's values. A schema that cannot be enforced is refused."""
    try:
        rule = _rule(schema)
        if fault := _fault(rule):
            raise _unenforceable(fault)
        tighter = _rule(closed(schema))
    except TypeError:
        raise SchemaError("the schema holds something that JSON cannot") from None
    return rule if _fault(tighter) else tighter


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
        _vocabularies[tokenizer] = known
    return _vocabularies[tokenizer]


def _rule(schema: Schema) -> str:
    # This replaces any options of the caller's, some of which would have keywords ignored.
    return "%json " + json.dumps({**schema, "x-guidance": _JSON_OPTIONS})


def _fault(rule: str) -> str:
    failed, messages = _on_large_stack(_llguidance().LLMatcher.validate_grammar_with_warnings, f"start: {rule}")
    return messages[0] if failed else ""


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
    return SchemaError(f"the schema cannot be enforced: {' '.join(reason.split()):.400}")


def _llguidance() -> Any:
    extras.require("serve", "llguidance")
    import llguidance

    return llguidance
