"""How a model marks its thinking, and how that is switched and limited."""

import re
from collections.abc import Mapping
from typing import Any, Literal, NamedTuple

from castref.text.messages import checked_variables
from castref_engine.checkpoint.base import TextAssets
from castref_engine.errors import CastrefError, check_choice, check_integer

# The tokens of thinking for each ``reasoning_effort``, where the template has no use for that.
EFFORTS = {"none": 0, "minimal": 128, "low": 512, "medium": 2048, "high": 8192, "xhigh": None, "max": None}
# The variables that switch thinking, each with what shows that a template reads it. The second is Granite's.
_SWITCHES = {"enable_thinking": "enable_thinking", "thinking": r"\b(if|elif|and|or|not) thinking\b"}


class Thinking(NamedTuple):
    opening: str
    closing: str
    # Whether the model may open a thought, or the prompt ends with the opening, or further inside a thought.
    state: Literal["closed", "opened", "continued"] = "closed"
    budget: int | None = None  # tokens, after which `ending` is written for the model
    label: str = ""  # a word that follows the opening, and is no part of the thought
    reopens: bool = False  # whether the model may open a thought though the prompt ends with an empty one

    @property
    def beginning(self) -> str:
        return f"{self.opening}{self.label}\n" if self.opening.startswith("<") else self.opening

    @property
    def ending(self) -> str:
        return f"\n{self.closing}" if self.closing.startswith("<") else self.closing


_MARKS = (
    Thinking("<think>", "</think>"),
    Thinking("[THINK]", "[/THINK]"),
    Thinking("<|channel>", "<channel|>", label="thought", reopens=True),  # Gemma 4's
)


def thinking_marks(assets: TextAssets) -> Thinking | None:
    sources = assets.chat_templates.values()
    return next((marks for marks in _MARKS if any(marks.opening in s or marks.closing in s for s in sources)), None)


def switched(assets: TextAssets, think: bool) -> dict[str, Any]:
    """The template's variables that turn its thinking on or off, if it has any."""
    sources = assets.chat_templates.values()
    return {name: think for name, sign in _SWITCHES.items() if any(re.search(sign, source) for source in sources)}


def with_thinking(assets: TextAssets, chat_template_kwargs: Any, think: bool | None) -> Any:
    """A caller's variables for the template, with those that ``think`` asks for."""
    if think is None:
        return chat_template_kwargs
    if not isinstance(think, bool):
        raise CastrefError(f"think must be True or False; got {think!r:.80}")
    if think and not thinking_marks(assets):
        raise CastrefError("the model's chat template has no thinking to turn on; leave out --think")
    return checked_variables(chat_template_kwargs) | switched(assets, think)


def for_effort(assets: TextAssets, effort: str) -> tuple[dict[str, Any], int | None]:
    """The template's variables and the budget for a ``reasoning_effort``."""
    if effort != "none" and any("reasoning_effort" in source for source in assets.chat_templates.values()):
        return {"reasoning_effort": effort}, None
    if not thinking_marks(assets):
        return {}, None
    check_choice("reasoning_effort", effort, EFFORTS)
    return switched(assets, effort != "none"), EFFORTS[effort]


def chosen_budget(think: bool | None, budget: int | None) -> int | None:
    """A model that thinks though it is told not to has its thought closed at once."""
    if budget is not None:
        check_integer("thinking_budget", budget, 0)
    return 0 if think is False else budget


def thinking_after(assets: TextAssets, prompt: str, continued: Mapping[str, Any] | None) -> Thinking | None:
    """How the model may think after a prompt, or None if it will not. That may end inside a ``continued`` message."""
    if not (marks := thinking_marks(assets)):
        return None
    if prompt.rstrip().endswith(marks.opening + marks.label):
        return marks._replace(state="opened")
    if continued is None and prompt.rstrip().endswith(marks.closing):
        return marks._replace(budget=0) if marks.reopens else None
    if continued is None:
        return marks
    # The template itself may have opened a thought just before the message.
    text = continued["content"]
    own = prompt[-len(text) - len(marks.opening + marks.label) - 2 :]
    if own.rfind(marks.opening) > own.rfind(marks.closing):
        return marks._replace(state="continued")
    return None if text.strip() or marks.closing in own else marks
