"""Flags that mean the same in every command, and the printing of results."""

import argparse
import json
import os
import re
import shlex
import subprocess
import sys
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any

DTYPES = ("f32", "bf16", "int8", "int5", "int4")
TEXT_HELP = "text, JSON, CSV, Parquet or Arrow, as a file or a folder, or - for standard input"
_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def add_command(
    commands: Any,
    name: str,
    run: Callable[[argparse.Namespace], None],
    summary: str,
    example: str,
    has_result: bool = True,
) -> argparse.ArgumentParser:
    """Flags that are not given stay out of the namespace, so that the library's defaults are the only ones."""
    parser = commands.add_parser(
        name, help=summary, description=summary, epilog=f"example: {example}", argument_default=argparse.SUPPRESS
    )
    if has_result:
        parser.add_argument("--json", action="store_true", default=False, help="print the result as one JSON object")
    parser.set_defaults(run=run)
    return parser


def add_model(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--model", required=True, help="a cast file, a Hugging Face folder or a hub id")


def add_device(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--device", choices=("auto", "cpu", "cuda"), help="default: auto, which is CUDA where it works")
    parser.add_argument("--threads", type=int, help="CPU threads (default: the usable performance cores)")


def add_kv_dtype(parser: argparse.ArgumentParser) -> None:
    meaning = "int8 about halves the KV cache, on the CPU (default: auto, which is bf16, or float32 for an f32 file)"
    parser.add_argument("--kv-dtype", choices=("auto", "int8"), help=meaning)


def add_bits(parser: argparse.ArgumentParser) -> None:
    meaning = "of a graded file, the mean bits to read for each weight, from 1.8 to 6; fewer are faster and worse"
    parser.add_argument("--bits", type=float, help=f"{meaning} (default: the file's setting)")


def add_context(parser: argparse.ArgumentParser, default: str) -> None:
    parser.add_argument("--context", type=int, help=f"the most tokens that the model sees at once (default: {default})")


def add_column(parser: argparse.ArgumentParser) -> None:
    meaning = "the column of text or messages, or PROMPT,REPLY (default: text, or a conversation in a usual layout)"
    parser.add_argument("--column", help=meaning)


def add_sampling(parser: argparse.ArgumentParser, max_tokens: str) -> None:
    group = parser.add_argument_group("sampling", "the model's generation_config.json overrides these defaults")
    group.add_argument("--max-tokens", type=int, help=f"default: {max_tokens}")
    group.add_argument("--temperature", type=float, help="0 is greedy (default: 0.7)")
    group.add_argument("--top-k", type=int, help="sample from this many tokens (default: all)")
    group.add_argument("--top-p", type=float, help="sample from this share of the probability (default: 1)")
    group.add_argument("--min-p", type=float, help="drop tokens under this share of the best's chance (default: 0)")
    group.add_argument("--repetition-penalty", type=float, help="above 1 makes earlier tokens rarer (default: 1)")
    group.add_argument("--frequency-penalty", type=float, help="off a logit for each time it was chosen (default: 0)")
    group.add_argument("--presence-penalty", type=float, help="off a logit once it was chosen (default: 0)")
    meaning = """added to the logits of token ids, such as '{"42": -100}'"""
    group.add_argument("--logit-bias", type=_json_object, metavar="JSON", help=meaning)
    group.add_argument("--seed", type=int, help="default: a new one each time")
    group.add_argument("--stop", action="append", help="end before this string; may be repeated")


def add_structured_output(parser: argparse.ArgumentParser) -> None:
    group = parser.add_mutually_exclusive_group()
    meaning = """as in OpenAI's API, such as '{"type": "json_object"}'"""
    group.add_argument("--response-format", type=_json_object, metavar="JSON", help=meaning)
    group.add_argument("--json-schema", type=_json_object, metavar="JSON", help="a schema that the text must fit")


def add_chat_template(parser: argparse.ArgumentParser) -> None:
    meaning = "whether the model thinks before it answers (default: as its chat template has it)"
    parser.add_argument("--think", action=argparse.BooleanOptionalAction, help=meaning)
    meaning = "close a thought after so many tokens, so that the answer follows (default: no limit)"
    parser.add_argument("--thinking-budget", type=int, metavar="TOKENS", help=meaning)
    meaning = """variables for the chat template, such as '{"documents": []}'"""
    parser.add_argument("--chat-template-kwargs", type=_json_object, metavar="JSON", help=meaning)


def _json_object(text: str) -> dict[str, Any]:
    with suppress(ValueError, RecursionError):
        if isinstance(value := json.loads(text), dict):
            return value
    raise argparse.ArgumentTypeError(f"""give a JSON object, such as '{{"name": false}}'; got {text!r:.80}""")


def take_model(given: dict[str, Any]) -> Any:
    """Load the model, and remove its flags from those given."""
    from castref.model import load

    flags = ("device", "threads", "context", "comm", "kv_dtype", "bits")
    return load(given.pop("model"), **{key: given.pop(key) for key in flags if key in given})


def add_training(parser: argparse.ArgumentParser, shape: Any, text: Any) -> None:
    """The flags of `cast` and `pretrain` alike. ``shape`` and ``text`` are the groups for those that they concern."""
    shape.add_argument("--rank", type=int, help="of a LoPA gate (default: an eighth of the model's width)")
    meaning = "that a token takes in a mixture (default: the source's, or 2)"
    shape.add_argument("--active-experts", type=int, help=meaning)
    text.add_argument("--eval-text", help="text to evaluate the result on (default: held-out training text)")
    add_column(text)
    add_context(text, "256, or in a fine-tune each whole conversation")
    parser.add_argument("--lr", type=float, help="the peak learning rate (default: follows the weights' size)")
    parser.add_argument("--log", help="a file for one JSON line a step")
    parser.add_argument("--seed", type=int, help="default: 0")
    parser.add_argument("--resume", action="store_true", help="go on with the unfinished run for this --out")
    parser.add_argument("--force", action="store_true", help="replace a file that castref did not write")
    add_device(parser)


def options(arguments: argparse.Namespace) -> dict[str, Any]:
    """The flags that were given, as keywords for the library."""
    return {key: value for key, value in vars(arguments).items() if key not in ("run", "json", "command", "benchmark")}


def show(arguments: argparse.Namespace, result: Mapping[str, Any], text: str) -> None:
    """Print the result as JSON, or ``text`` with the result's values filled in."""
    print(json.dumps(result) if arguments.json else text.format_map(result))


def show_piece(text: str) -> None:
    """Print a model's text as it comes. A terminal would obey control codes, so it gets none."""
    print(_CONTROL.sub("\ufffd", text) if sys.stdout.isatty() else text, end="", flush=True)


def show_reply(generation: Any) -> None:
    """Print a generation as it comes. Its thinking goes to standard error, and is dim on a terminal."""
    in_thought = False
    for kind, text in generation.parts():
        if kind == "thinking":
            text = _CONTROL.sub("\ufffd", text if in_thought else f"Thinking: {text}")
            dim = sys.stderr.isatty() and not os.environ.get("NO_COLOR") and os.environ.get("TERM") != "dumb"
            print(f"\x1b[2m{text}\x1b[0m" if dim else text, end="", file=sys.stderr, flush=True)
        elif in_thought:
            print("\n", file=sys.stderr, flush=True)
        if kind == "answer":
            show_piece(text)
        in_thought = kind == "thinking"
    print(end="\n" * in_thought, file=sys.stderr)


def report_cut(generation: Any) -> None:
    if generation.finish_reason == "length":
        where = f"--max-tokens or the end of the context, after {len(generation.tokens):,} tokens"
        cure = "; it was still thinking, so give --thinking-budget or --no-think" * generation.ends_in_thought
        report("note", f"the reply was cut off at {where}{cure}")


def suggest_casting(source: object, model: Any) -> None:
    if model.casting is None and model.dtype in ("f32", "bf16"):
        # Windows's cmd takes single quotes for part of the name.
        quoted = subprocess.list2cmdline([str(source)]) if sys.platform == "win32" else shlex.quote(str(source))
        command = f"castref cast --model {quoted} --out cast.safetensors"
        report("note", f"this model is not cast, so it reads every weight; `{command}` makes a faster one")


def one_line(message: object) -> str:
    return "".join(c if c.isprintable() else repr(c)[1:-1] for c in str(message))


def report(kind: str, message: object) -> None:
    print(f"castref: {kind}: {one_line(message)}", file=sys.stderr)
