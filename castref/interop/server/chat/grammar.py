"""The parts that a reply may have, and the grammar that constrains a model to them."""

import json
from typing import NamedTuple

from castref.interop.server.chat.templates import ARGUMENTS_MARK, GAP, ID_MARK, JSON_CALL_START, CallFormat, Thinking
from castref.interop.server.protocol import Function
from castref.text.grammar import Grammar, json_rule, vocabulary
from castref.text.schemas import ANY_OBJECT, Schema
from castref.text.tokenizer import Tokenizer
from castref_engine.errors import CastrefError

MAX_CALLS = 16  # in one reply; a small model would repeat a call to the end of the context

_COMMA = 'GAP ","'
_LISTED_ID = ', ?"id": ?"[A-Za-z0-9]{1,32}"'  # Mistral's models may write one, which is not used


class ToolChoice(NamedTuple):
    tools: list[Function]  # that may be called
    required: bool
    parallel: bool


class ReplyFormat(NamedTuple):
    """A reply is the model's thinking, if it has any, and then an answer or calls. Prose may come before calls."""

    thinking: Thinking | None
    schema: Schema | None  # of the answer
    tool_choice: ToolChoice | None
    calls: CallFormat

    @property
    def allows_prose(self) -> bool:
        return self.schema is None and not (self.tool_choice and self.tool_choice.required)

    @property
    def allows_bare_call(self) -> bool:
        """Where the answer may be JSON, only its opening tells a call from it."""
        return self.tool_choice is not None and self.calls.bare and (self.schema is None or self.tool_choice.required)

    def mark_tokens(self, tokenizer: Tokenizer) -> set[int]:
        """The tokens that delimit the reply's parts. The parser must see them, even if they are special."""
        marks = [self.thinking.opening, self.thinking.closing] if self.thinking else []
        if self.tool_choice:
            marks += [self.calls.opening, self.calls.closing, ARGUMENTS_MARK, ID_MARK]
        return {token for mark in marks if (token := tokenizer.token_id(mark)) is not None}

    def grammar(self, tokenizer: Tokenizer) -> Grammar | None:
        if self.schema is None and self.tool_choice is None:
            return None
        return Grammar(tokenizer, _Writer(self, tokenizer).lark(), self.allows_prose)


class _Writer:
    """Writes a reply format's rules in Lark.

    The lexer never goes back, and takes the longest lexeme, which `TEXT` would always be. So whatever must end a run
    of text is a lazy rule, which wins as soon as it is whole.
    """

    def __init__(self, reply: ReplyFormat, tokenizer: Tokenizer) -> None:
        self._reply, self._tokenizer = reply, tokenizer
        self._lines = ["TEXT: /(?s:.*)/", r"BLANK: /[ \t\r\n]*/", f"GAP: /{GAP}/", f"CALL_START: /{JSON_CALL_START}/"]

    def lark(self) -> str:
        reply, thought = self._reply, ""
        if marks := reply.thinking:
            thought = self._after("TEXT", marks.closing)
            if not marks.started:
                thought = f"({self._after('BLANK' if reply.allows_prose else 'GAP', marks.opening)} {thought})?"
        endings = self._calls(reply.tool_choice) if reply.tool_choice else []
        if reply.allows_prose:
            endings.append("TEXT")
        elif reply.schema is not None and not (reply.tool_choice and reply.tool_choice.required):
            endings.append(("GAP " if marks else "") + self._rule(json_rule(reply.schema)))
        return "\n".join([f"start: {thought} ({' | '.join(endings)})", *self._lines])

    def _calls(self, choice: ToolChoice) -> list[str]:
        """The ways in which a reply can end in calls."""
        reply, format = self._reply, self._reply.calls
        more = MAX_CALLS - 1 if choice.parallel and format.parallel else 0
        closing = f"GAP {self._mark(format.closing)}" if format.closing else ""
        first = self._after("TEXT" if reply.allows_prose else "GAP", format.opening)
        endings = []
        if format.body == "named":
            call = self._rule(" | ".join(self._named_call(tool, choice) for tool in choice.tools))
        elif format.body == "xml" and not choice.required and not any(tool.strict for tool in choice.tools):
            # XML cannot be held to a schema, so where one must be kept, such a model writes Hermes's JSON.
            names = " | ".join(json.dumps(f"<function={tool.name}>") for tool in choice.tools)
            call = self._rule(f"GAP ({names}) {self._after('TEXT', '</function>')}")
        else:
            rest = self._rule(" | ".join(self._json_call_after_start(tool, choice) for tool in choice.tools))
            call = self._rule(f"GAP CALL_START {rest}")
            if reply.allows_bare_call:
                start = self._rule(f"{'BLANK' if reply.allows_prose else 'GAP'} CALL_START", lazy=True)
                endings.append(f"{start} {rest}" + (f" ({closing})?" if closing else ""))
        if format.body == "list":
            return [f'{first} GAP "[" {call} {_repeated(f"{_COMMA} {call}", more)} GAP "]"']
        again = _repeated(f"GAP {self._mark(format.opening)} {call} {closing}", more)
        return [*endings, f"{first} {call} {closing} {again}"]

    def _json_call_after_start(self, tool: Function, choice: ToolChoice) -> str:
        name, key = json.dumps(json.dumps(tool.name)), '/"(arguments|parameters)"/'
        head = self._terminal(f'GAP ":" GAP {name} GAP "," GAP {key} GAP ":" GAP')
        call_id = f"(GAP /{_LISTED_ID}/)?" if self._reply.calls.body == "list" else ""
        return f'{head} {self._arguments(tool, choice)} {call_id} GAP "}}"'

    def _named_call(self, tool: Function, choice: ToolChoice) -> str:
        call_id = f"({self._mark(ID_MARK)} /[A-Za-z0-9]{{1,32}}/)?"
        return f"{json.dumps(tool.name)} {call_id} {self._mark(ARGUMENTS_MARK)} {self._arguments(tool, choice)}"

    def _arguments(self, tool: Function, choice: ToolChoice) -> str:
        try:
            return self._rule(json_rule(tool.arguments_schema))
        except CastrefError as error:
            if choice.required or tool.strict:
                raise CastrefError(f"in the tool {tool.name!r}, {error}") from None
            return self._rule(json_rule(ANY_OBJECT))  # as in OpenAI's API, nothing more is promised of such a call

    def _mark(self, mark: str) -> str:
        """llguidance never takes a special token for its name, so that is given by its id."""
        token = self._tokenizer.token_id(mark)
        special = token is not None and vocabulary(self._tokenizer).is_special_token(token)
        return f"<[{token}]>" if special else json.dumps(mark)

    def _after(self, lead: str, mark: str) -> str:
        """The terminal ``lead`` and then the mark. A special token that free text spells out counts too."""
        written, spelled = self._mark(mark), json.dumps(mark)
        if written == spelled:
            return self._rule(f"{lead} {spelled}", lazy=True)
        if lead == "GAP":
            return f"GAP {written}"
        return f"({lead} {written} | {self._rule(f'{lead} {spelled}', lazy=True)})"

    def _rule(self, body: str, lazy: bool = False) -> str:
        name = f"rule_{len(self._lines)}"
        self._lines.append(f"{name}{'[lazy]' if lazy else ''}: {body}")
        return name

    def _terminal(self, body: str) -> str:
        name = f"TERMINAL_{len(self._lines)}"
        self._lines.append(f"{name}: {body}")
        return name


def _repeated(items: str, most: int) -> str:
    return f"({items}){{0,{most}}}" if most else ""
