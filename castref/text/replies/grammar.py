"""The grammar that constrains a model to a reply's format.

Where prose is allowed, only what can be nothing but a call starts one: the opening as a special token, or as text that
a line's end or a call's first bracket follows, or else a call's start that names an offered tool. `parser` agrees.
"""

import json

from castref.text.call_formats import ARGUMENTS_MARK, CALL_PREFIX, FUNCTION_END, FUNCTION_START, ID_MARK, QUOTE
from castref.text.replies.format import ARGUMENTS_KEY, GAP, SPACES, TYPE_KEY, ReplyFormat, Tool, ToolChoice
from castref.text.structured.guidance import Grammar, Lark, vocabulary
from castref.text.structured.notation import JSON, Notation, Quoted
from castref.text.structured.objects import BLANKS
from castref.text.structured.rules import json_rule
from castref.text.structured.schemas import ANY_OBJECT, Asked
from castref.text.tokenizer import Tokenizer
from castref_engine.errors import CastrefError

MAX_CALLS = 16  # in one reply; a small model would repeat a call to the end of the context

_CALL_ID = "[A-Za-z0-9_-]{1,40}"  # Mistral's models may write one, which is not used


def reply_grammar(reply: ReplyFormat, tokenizer: Tokenizer) -> Grammar | None:
    if reply.schema is None and reply.tool_choice is None:
        return None
    return Grammar(tokenizer, _Writer(reply, tokenizer).text(), reply.allows_prose)


class _Writer:
    """The lexer never goes back, and takes the longest lexeme, which `TEXT` would always be.

    So whatever must end a run of text is a lazy rule, which wins as soon as it is whole.
    """

    def __init__(self, reply: ReplyFormat, tokenizer: Tokenizer) -> None:
        self._reply, self._tokenizer, self._lark = reply, tokenizer, Lark()
        for name, pattern in (("TEXT", "(?s:.*)"), ("BLANK", r"[ \t\r\n]*"), ("GAP", GAP), ("SPACES", SPACES)):
            self._lark.define(name, f"/{pattern}/")

    def text(self) -> str:
        reply, choice, thought = self._reply, self._reply.tool_choice, ""
        if marks := reply.thinking:
            thought = self._after("TEXT", marks.closing)
            if marks.state == "closed":
                thought = f"({self._after('BLANK' if reply.allows_prose else 'GAP', marks.opening)} {thought})?"
        endings = []
        if choice:
            more = MAX_CALLS - 1 if choice.parallel and reply.calls.parallel else 0
            call = self._lark.rule(" | ".join(self._calls(choice, more)))
            earlier = _repeated(call, 0 if reply.calls.body == "list" else more)
            endings.append(f"{earlier} ({call} | TEXT)" if reply.allows_prose else f"{earlier} {call}")
        if reply.schema is not None and not (choice and choice.required):
            endings.append(f"/{BLANKS}/ {json_rule(self._lark, reply.schema)}")
        return self._lark.text(f"{thought} ({' | '.join(endings)})")

    def _calls(self, choice: ToolChoice, more: int) -> list[str]:
        """The ways to write a call, or a list of them, with any prose before it."""
        format, prose, rule = self._reply.calls, self._reply.allows_prose, self._lark.rule
        lead, blank = ("TEXT", "BLANK") if prose else ("GAP", "GAP")
        notation = Quoted(QUOTE, self._mark(QUOTE)) if format.body == "quoted" else JSON
        arguments = {tool.name: self._arguments(tool, choice, notation) for tool in choice.tools}
        if format.body == "quoted":
            named = rule(" | ".join(f"{json.dumps(CALL_PREFIX + name)} {own}" for name, own in arguments.items()))
            return [f"{self._after(lead, format.opening)} {named} {self._mark(format.closing)}"]
        if format.body == "named":
            between = f"({self._mark(ID_MARK)} /{_CALL_ID}/)? {self._mark(ARGUMENTS_MARK)} GAP"
            named = rule(" | ".join(f"{json.dumps(name)} {between} {own}" for name, own in arguments.items()))
            return [f"{self._after(lead, format.opening)} {named}"]

        end = rule(f'(/{GAP},{GAP}"id"{GAP}:{GAP}"{_CALL_ID}"/)? /{GAP}\\}}/')
        one = rule(f"({' | '.join(self._object(tool, arguments[tool.name]) for tool in choice.tools)}) {end}")
        others = _repeated(f"/{GAP},{GAP}\\{{/ {one}", more) + f" /{GAP}\\]/"
        rests = {"{": one} | ({"[": rule(f"/{GAP}\\{{/ {one} {others}")} if format.body == "list" else {})
        bodies = [f"{json.dumps(bracket)} {rest}" for bracket, rest in rests.items()]
        closing = f"GAP {self._mark(format.closing)}" if format.closing else ""
        ways = []
        # XML cannot be held to a schema, so where one must be kept, such a model writes Hermes's JSON.
        if format.body == "xml" and not choice.required and not any(tool.strict for tool in choice.tools):
            names = self._lark.terminal(" | ".join(json.dumps(f"{FUNCTION_START}{name}>") for name in arguments))
            parameters = f"({self._after('TEXT', FUNCTION_END)} | {self._after('TEXT', format.closing)})"
            bodies.append(f"{names} {parameters}")
            ways += [f"{rule(f'TEXT {names}', lazy=True)} {parameters}"] if prose else []
            closing = "" if prose else f"({closing})?"  # in prose it is text, which the parser drops
        body = rule(f"GAP ({' | '.join(bodies)}) {closing}")

        opening, spelled = self._mark(format.opening), json.dumps(format.opening)
        for start, rest in {"\n": body, **{key: f"{rest} {closing}" for key, rest in rests.items()}}.items():
            if prose:
                ways.append(f"{rule(f'TEXT {spelled} SPACES {json.dumps(start)}', lazy=True)} {rest}")
            if prose and opening != spelled:
                ways.append(f"TEXT {opening} SPACES {json.dumps(start)} {rest}")
        ways += [] if prose else [f"GAP {opening} {body}"]
        if self._reply.allows_bare_call:
            bracket, rest = ('"[" GAP', others) if format.body == "list" else ("", "")
            for name, own in arguments.items():
                start = rule(f'{blank} {bracket} "{{" {self._head(name)}', lazy=True)
                ways.append(f"{start} GAP {own} {end} {rest}" + (f" ({closing})?" if closing and not prose else ""))
        return ways

    def _name(self, name: str) -> str:
        return f'/"name"{GAP}:{GAP}/ {json.dumps(json.dumps(name))}'

    def _head(self, name: str) -> str:
        return self._lark.terminal(f"/{GAP}{TYPE_KEY}/ {self._name(name)} /{GAP},{GAP}{ARGUMENTS_KEY}/")

    def _object(self, tool: Tool, arguments: str) -> str:
        """A call in JSON, between its braces. The name may come last, and needless arguments may be left out."""
        terminal, name = self._lark.terminal, self._name(tool.name)
        first = terminal(f"/{GAP}{TYPE_KEY}{ARGUMENTS_KEY}/")
        named = terminal(f"/{GAP}{TYPE_KEY}/ {name}")
        rest = f"{terminal(f'/{GAP},{GAP}{ARGUMENTS_KEY}/')} GAP {arguments}"
        needs_none = tool.schema.keys() <= {"type", "properties", "additionalProperties", "description", "title"}
        needs_none |= tool.schema.get("required") == []
        return f"{named} ({rest}){'?' * needs_none} | {first} GAP {arguments} {terminal(f'/{GAP},{GAP}/ {name}')}"

    def _arguments(self, tool: Tool, choice: ToolChoice, notation: Notation) -> str:
        """As in OpenAI's API, little is promised of a call that the model chooses to make and that is not strict."""
        strict = False if tool.strict is None and not choice.required else tool.strict
        try:
            return json_rule(self._lark, Asked(tool.schema, strict), notation)
        except CastrefError as error:
            if strict is not False:
                raise CastrefError(f"in the tool {tool.name!r}, {error}") from None
            return json_rule(self._lark, Asked(ANY_OBJECT), notation)  # the schema is malformed

    def _mark(self, mark: str) -> str:
        """llguidance never takes a special token for its name, so that is given by its id."""
        token = self._tokenizer.token_id(mark)
        special = token is not None and vocabulary(self._tokenizer).is_special_token(token)
        return f"<[{token}]>" if special else json.dumps(mark)

    def _after(self, lead: str, mark: str) -> str:
        """The terminal ``lead`` and then the mark. A special token that free text spells out counts too."""
        written, spelled = self._mark(mark), json.dumps(mark)
        if written == spelled:
            return self._lark.rule(f"{lead} {spelled}", lazy=True)
        if lead == "GAP":
            return f"GAP {written}"
        return f"({lead} {written} | {self._lark.rule(f'{lead} {spelled}', lazy=True)})"


def _repeated(items: str, most: int) -> str:
    return f"({items}){{0,{most}}}" if most else ""
