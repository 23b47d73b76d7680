"""`castref chat`."""

import argparse
import sys
from contextlib import suppress
from typing import Any

from castref.cli import common
from castref_engine.errors import CastrefError


def register(commands: Any) -> None:
    example = "castref chat --model HuggingFaceTB/SmolLM2-135M-Instruct --system 'Answer briefly.'"
    parser = common.add_command(commands, "chat", run, "talk with a model in the terminal", example, has_result=False)
    common.add_model(parser)
    parser.add_argument("--system", help="a system message (default: the template's own)")
    common.add_chat_template_kwargs(parser)
    common.add_sampling(parser, "512")
    common.add_bits(parser)
    common.add_device(parser)
    common.add_kv_dtype(parser)
    common.add_context(parser, "the model's limit")


def run(arguments: argparse.Namespace) -> None:
    from castref.text.conversation import Conversation

    given, typed = common.options(arguments), sys.stdin.isatty()
    model = common.take_model(given)
    conversation = Conversation(model, **given)
    if typed:
        with suppress(ImportError):  # Windows lacks it, and its console edits lines by itself
            import readline  # noqa: F401  (importing it gives `input` line editing and history)
        keys = "Ctrl-C stops an answer, /clear forgets the conversation, and /exit or Ctrl-D ends"
        print(f"{model.description}. {keys}.", file=sys.stderr)
    while (line := _read(typed)).strip() != "/exit":
        if line.strip() == "/clear":
            conversation.clear()
        elif line.strip():
            _answer(conversation, line)


def _read(typed: bool) -> str:
    try:
        return input("> " if typed else "")
    except UnicodeDecodeError:
        raise CastrefError(f"standard input is not {sys.stdin.encoding} text") from None
    except EOFError:
        print(end="\n" * typed)
        return "/exit"
    except KeyboardInterrupt:
        if not typed:
            raise
        print("\n/exit or Ctrl-D ends", file=sys.stderr)
        return ""


def _answer(conversation: Any, line: str) -> None:
    try:
        answer = conversation.say(line)
        if count := conversation.dropped:
            common.report(
                "note", f"the context is full; dropped the oldest {f'{count} turns' if count > 1 else 'turn'}"
            )
        for piece in answer:
            common.show_piece(piece)
        print(flush=True)
        if answer.finish_reason == "length":
            common.report("note", "the answer was cut off at --max-tokens or the end of the context")
    except KeyboardInterrupt:
        print(flush=True)
        common.report("note", "stopped")
    except CastrefError as error:
        common.report("error", error)
