"""`castref generate`."""

import argparse
import json
import sys
from typing import Any

from castref.cli import common
from castref_engine.errors import CastrefError

_DEMO_NOTE = (
    "this is the tiny demonstration model, which writes English and knows nothing; cast a real one with "
    "`castref cast --model HuggingFaceTB/SmolLM2-135M-Instruct --out cast.safetensors`, and name that with --model"
)


def register(commands: Any) -> None:
    example = "castref generate --model cast.safetensors --prompt 'The history of astronomy'"
    parser = common.add_command(commands, "generate", run, "continue a prompt", example)
    parser.add_argument(
        "--model", help="a cast file, a Hugging Face folder or a hub id (default: a tiny demonstration)"
    )
    prompt = parser.add_mutually_exclusive_group()
    prompt.add_argument("--prompt", help="default: none, so the model starts a text of its own")
    prompt.add_argument("--prompt-file", metavar="FILE", help="instead, a text file, or - for standard input")
    parser.add_argument("--chat", action="store_true", help="send the prompt through the model's chat template")
    common.add_chat_template(parser)
    common.add_sampling(parser, "128, or for JSON the context")
    common.add_structured_output(parser)
    parser.add_argument("--ignore-eos", action="store_true", help="go on past the model's end tokens")
    parser.add_argument("--dense", action="store_true", help="read every weight, even those that could be skipped")
    common.add_bits(parser)
    common.add_device(parser)
    common.add_kv_dtype(parser)
    common.add_context(parser, "the model's limit")


def run(arguments: argparse.Namespace) -> None:
    from castref.model import DEMO

    given = common.options(arguments)
    if (source := given.setdefault("model", DEMO)) is DEMO:
        common.report("note", _DEMO_NOTE)
    model = common.take_model(given)
    if "prompt_file" in given:
        from castref.data.files import read_prompt

        file = given.pop("prompt_file")  # only the first rank has standard input
        given["prompt"] = model.world.first("" if model.world.rank else read_prompt(file, model.max_characters))
    generation = model.stream(**given)
    if arguments.json:
        list(generation)
    else:
        common.show_reply(generation)
    summary = generation.summary()
    print(json.dumps(summary) if arguments.json else "", flush=True)
    if generation.finish_reason == "length" and not generation.allows_prose:
        raise CastrefError("the JSON was cut off at --max-tokens or the end of the context; allow more, or ask less")
    common.report_cut(generation)
    ended_at_once = generation.finish_reason == "stop" and not generation.text.strip() and not generation.stopped_by
    if ended_at_once and model.checkpoint.text.chat_templates and not given.get("chat"):
        common.report("note", "the model ended at once; it has a chat template, so give --chat")
    common.suggest_casting(source, model)
    parts = [f"{len(generation.tokens)} tokens"]
    if summary["read"] is not None:
        parts.append(f"{summary['bits']:.2f} bits a weight, density {summary['read']:.3f}")
    parts += [
        f"{stage} {speed:.1f} tok/s" for stage in ("decode", "prefill") if (speed := summary[f"{stage}_tokens_per_s"])
    ]
    parts.append(f"sparsity {summary['sparsity']:.3f}{' (not skipped)' if given.get('dense') else ''}")
    print(*parts, model.description, sep=", ", file=sys.stderr)
