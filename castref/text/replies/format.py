"""The parts that a reply may have."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from castref.text.call_formats import DESCRIBED, CallFormat
from castref.text.messages import Message, starts_a_reply
from castref.text.structured.schemas import Asked, Schema
from castref.text.thinking import Thinking, thinking_after, thinking_marks
from castref.text.tokenizer import Tokenizer

# Lark and Python read these alike. A gap may stand between the parts of a call.
GAP, SPACES = r"[ \t\r\n]{0,24}", r"[ \t]{0,12}"
TYPE_KEY = rf'("type"{GAP}:{GAP}"function"{GAP},{GAP})?'
ARGUMENTS_KEY = rf'"(arguments|parameters)"{GAP}:'
_PROMPT_END = 24  # tokens, which hold a mark of thinking even if each is a byte


class Tool(NamedTuple):
    name: str
    schema: Schema  # of its arguments
    strict: bool | None


class ToolChoice(NamedTuple):
    tools: list[Tool]  # that may be called
    required: bool
    parallel: bool


class ReplyFormat(NamedTuple):
    """A reply is the model's thinking, if it has any, and then an answer or calls. Prose may stand round calls."""

    thinking: Thinking | None = None
    schema: Asked | None = None  # of the answer
    tool_choice: ToolChoice | None = None
    calls: CallFormat = DESCRIBED

    @property
    def allows_prose(self) -> bool:
        return self.schema is None and not (self.tool_choice and self.tool_choice.required)

    @property
    def allows_bare_call(self) -> bool:
        """Where the answer may be JSON, only its opening tells a call from it."""
        return self.tool_choice is not None and self.calls.bare and (self.schema is None or self.tool_choice.required)

    @property
    def marks(self) -> list[str]:
        """What delimits the parts."""
        marks = [self.thinking.opening, self.thinking.closing] if self.thinking else []
        return marks + self.calls.marks if self.tool_choice else marks


def thinking_of(
    tokenizer: Tokenizer, prompt: list[int], messages: Sequence[Message], variables: Any, budget: int | None
) -> Thinking | None:
    """How the model may think after the prompt that those messages and template variables gave."""
    if not thinking_marks(tokenizer.assets):
        return None
    continued = None if starts_a_reply(variables) else messages[-1]
    end = tokenizer.decode(prompt if continued else prompt[-_PROMPT_END:], special=True)
    thinking = thinking_after(tokenizer.assets, end, continued)
    return thinking._replace(budget=budget) if thinking and thinking.budget is None else thinking
