"""`castref chat`."""

import argparse
import sys
from collections.abc import Callable
from typing import Any

from castref.cli import common
from castref_engine.errors import CastrefError

_HELP = """/clear             forget the conversation
/think, /no-think  turn the model's thinking on or off
/exit              end, as Ctrl-D does
/help              show this

Enter sends a message, and Alt-Enter or Ctrl-J starts a new line in it. Pasted lines stay one message.
Ctrl-C stops an answer."""


def register(commands: Any) -> None:
    example = "castref chat --model cast.safetensors --system 'Answer briefly.'"
    parser = common.add_command(commands, "chat", run, "talk with a model in the terminal", example, has_result=False)
    common.add_model(parser)
    parser.add_argument("--system", help="a system message (default: the template's own)")
    common.add_chat_template(parser)
    common.add_sampling(parser, "the context")
    common.add_bits(parser)
    common.add_device(parser)
    common.add_kv_dtype(parser)
    common.add_context(parser, "the model's limit")


def run(arguments: argparse.Namespace) -> None:
    from castref.text.conversation import Conversation

    given, typed = common.options(arguments), sys.stdin.isatty()
    model = common.take_model(given)
    conversation = Conversation(model, **given)
    common.suggest_casting(arguments.model, model)
    read = _editor() if typed else input
    if typed:
        print(f"{model.description}. /help lists the commands and keys.", file=sys.stderr)
    while (command := (message := _read(read, typed)).strip()) != "/exit":
        try:
            if command == "/help":
                print(_HELP, file=sys.stderr)
            elif command == "/clear":
                conversation.clear()
            elif command in ("/think", "/no-think"):
                conversation.set_thinking(command == "/think")
            elif command:
                _answer(conversation, message)
        except CastrefError as error:
            common.report("error", error)


def _editor() -> Callable[[], str]:
    """Reads a message of any number of lines. Its history stays in memory."""
    from prompt_toolkit import PromptSession
    from prompt_toolkit.key_binding import KeyBindings
    from prompt_toolkit.output import create_output

    keys = KeyBindings()

    @keys.add("escape", "enter")
    @keys.add("c-j")
    def new_line(event: Any) -> None:
        event.current_buffer.newline(copy_margin=False)

    @keys.add("enter")
    def send(event: Any) -> None:
        if event.key_processor.input_queue:  # a paste, in a terminal that does not mark one
            new_line(event)
        else:
            event.current_buffer.validate_and_handle()

    output = create_output(always_prefer_tty=True)
    return PromptSession[str]("> ", multiline=True, prompt_continuation="  ", key_bindings=keys, output=output).prompt


def _read(read: Callable[[], str], typed: bool) -> str:
    try:
        return read()
    except UnicodeDecodeError:
        raise CastrefError(f"standard input is not {sys.stdin.encoding} text") from None
    except EOFError:
        return "/exit"
    except KeyboardInterrupt:
        if not typed:
            raise
        print("/exit or Ctrl-D ends", file=sys.stderr)
        return ""


def _answer(conversation: Any, message: str) -> None:
    try:
        answer = conversation.say(message)
        if count := conversation.dropped:
            common.report(
                "note", f"the context is full; dropped the oldest {f'{count} turns' if count > 1 else 'turn'}"
            )
        common.show_reply(answer)
        print(flush=True)
        common.report_cut(answer)
    except KeyboardInterrupt:
        print(flush=True)
        common.report("note", "stopped")
