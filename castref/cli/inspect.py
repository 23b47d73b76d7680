"""`castref inspect`."""

import argparse
import json
from collections.abc import Iterator
from typing import Any

from castref.cli.common import add_command, add_context, add_device, add_model, one_line, options


def register(commands: Any) -> None:
    example = "castref inspect --model cast.safetensors --text book.txt --plot cast.png"
    parser = add_command(commands, "inspect", run, "show what a model holds, and how sparse it is", example)
    add_model(parser)
    parser.add_argument("--text", help="also measure each layer's sparsity on this text")
    parser.add_argument("--max-tokens", type=int, help="of the text (default: 8192)")
    parser.add_argument("--sparsity", type=float, help="for the speed-up to expect (default: the model's, or 0.9)")
    parser.add_argument("--plot", metavar="FILE", help="draw it all in a .png, .svg or .pdf file")
    parser.add_argument("--log", help="a training log to draw as well")
    add_device(parser)
    add_context(parser, "512")


def run(arguments: argparse.Namespace) -> None:
    from castref.analysis.inspection import inspect

    report = inspect(**options(arguments))
    print(json.dumps(report) if arguments.json else "\n".join(map(one_line, _lines(report))))


def _lines(report: dict[str, Any]) -> Iterator[str]:
    config, casting = report["config"], report["casting"] or {}
    gate = f"LoPA gate of rank {config['gate_rank']}" if config["gate_rank"] else "standard gate"
    second = f" and {config['up_activation']}" if config["up_activation"] else ""
    assets = [name.replace("_", " ") for name in ("tokenizer", "chat_template") if report[name]]
    yield f"{report['model']}: {report['dtype']}, with {' and '.join(assets) or 'no tokenizer'}"
    yield "{n_layers} layers, D {d_model}, H {d_ff}, {n_heads} heads, {n_kv_heads} KV heads".format_map(config)
    yield (
        "vocabulary {vocab_size:,}, context {max_context:,}, ".format_map(config)
        + f"{gate}, {config['activation']}{second}"
    )
    if config["experts"]:
        yield "H is {count} experts, of which a token takes up to {active}, by {scores} scores".format_map(
            config["experts"]
        )
    if isinstance(recipe := casting.get("recipe"), dict):
        yield f"trained by {recipe.get('name')} on {casting.get('tokens')} tokens" + "; for timing only" * bool(
            casting.get("timing_only")
        )
    yield ""
    yield f"{'part':<10}{'parameters':>16}{'MB':>12}{'share':>8}"
    for name, part in (report["parts"] | {"total": report}).items():
        yield f"{name:<10}{part['parameters']:>16,}{part['bytes'] / 1e6:>12,.2f}{part['bytes'] / report['bytes']:>8.0%}"
    yield ""
    limit = "at sparsity {assumed_sparsity:.3f}, decoding reads {speedup_limit:.2f}x fewer weights than dense"
    yield (limit + ", or {lopa_speedup_limit:.2f}x with a LoPA gate" * ("lopa_speedup_limit" in report)).format_map(
        report
    )
    if "layers" in report:
        yield ""
        yield f"layer  sparsity  units that never fire in {report['tokens']:,} tokens"
        for index, layer in enumerate(report["layers"]):
            yield f"{index:>5}{layer['sparsity']:>10.3f}{layer['never_fire']:>7,}"
