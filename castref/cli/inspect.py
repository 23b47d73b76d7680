"""`castref inspect`."""

import argparse
import json
from collections.abc import Iterator
from typing import Any

from castref.cli.common import add_command, add_context, add_device, add_model, one_line, options

_THRESHOLDS = {
    "threshold": "the gate",
    "attention_input_threshold": "A, attention's input",
    "attention_output_threshold": "O, attention's output",
    "input_threshold": "X, the gate's input",
    "activation_threshold": "G, its activation",
    "product_threshold": "P, the product",
}
_METRICS = {
    "bits": "{:.2f} bits a weight",
    "read": "density {:.3f}",
    "sparsity": "sparsity {:.3f}",
    "kl": "KL {:.4f}",
    "top1": "top-1 {:.3f}",
    "nll": "NLL {:.4f}",
    "nll_against": "the original's NLL {:.4f}",
    "bytes_per_token": "{:,.0f} bytes a token",
}


def register(commands: Any) -> None:
    example = "castref inspect --model cast.safetensors --text book.txt --plot cast.png"
    parser = add_command(commands, "inspect", run, "show what a model holds, and how sparse it is", example)
    add_model(parser)
    parser.add_argument("--text", help="also measure the bits, the density and each layer's sparsity on this text")
    parser.add_argument("--max-tokens", type=int, help="of the text (default: 8192)")
    parser.add_argument(
        "--sparsity",
        type=float,
        help="for the speed-up that the gate alone can give (default: the model's, or 0.9)",
    )
    parser.add_argument("--plot", metavar="FILE", help="draw it all in a .png, .svg or .pdf file")
    parser.add_argument("--log", help="a training log to draw as well")
    parser.add_argument("--force", action="store_true", help="replace --plot even if castref did not draw it")
    add_device(parser)
    add_context(parser, "512, and for a conversation the model's limit")


def run(arguments: argparse.Namespace) -> None:
    from castref.analysis.inspection import inspect

    report = inspect(**options(arguments))
    if arguments.json:
        print(json.dumps(report))
        return
    sections = (_model, _cast, _dial, _parts, _thresholds, _limits, _layers)
    print("\n\n".join(filter(None, ("\n".join(map(one_line, section(report))) for section in sections))))


def _model(report: dict[str, Any]) -> Iterator[str]:
    config = report["config"]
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
    if report["dtype"] == "graded":
        yield "each activation reads 0, 2, 4 or 6 bits of its row, and position 0 reads all"
    if config["thinned"] and report["thresholds"].keys() - {"threshold"}:
        yield f"activation sparsity at five sites, {'except at' if config['first_unthinned'] else 'also at'} position 0"
    if config["ffn_bias"]:
        yield "the FFN's matrices have biases"
    if config["exact_rows"]:
        yield f"a low-bit head, with its top {config['exact_rows']:,} rows rescored"


def _cast(report: dict[str, Any]) -> Iterator[str]:
    casting, quality = report["casting"] or {}, report["quality"] or {}
    if isinstance(recipe := casting.get("recipe"), dict):
        purpose = "; for timing only" if casting.get("timing_only") else ""
        yield f"trained by {recipe.get('name')!s:.80} on {casting.get('tokens')!s:.80} tokens{purpose}"
    if metrics := [text.format(quality[key]) for key, text in _METRICS.items() if key in quality]:
        tokens = f"{quality['tokens']:,.0f} tokens of " if "tokens" in quality else ""
        yield f"measured when it was cast, on {tokens}{quality.get('text', 'an unnamed text'):.200}:"
        yield "  " + ", ".join(metrics)
    if quality.get("ruined"):
        yield "this cast is ruined: it is too far from its original to be of use"


def _dial(report: dict[str, Any]) -> Iterator[str]:
    if report["dial"]:
        yield f"{'--bits':>6}{'KL':>10}"
        for row in report["dial"]:
            yield f"{row['bits']:>6.2f}{row['kl']:>10.4f}  {'measured' if row['measured'] else 'estimated'}"
        yield "the file's default is {default_bits:.2f} bits".format_map(report)
    elif report["dtype"] == "graded":
        yield "its table of bits is missing or damaged, so it takes no --bits"


def _parts(report: dict[str, Any]) -> Iterator[str]:
    yield f"{'part':<10}{'parameters':>16}{'MB':>12}{'share':>8}  format"
    for name, part in (report["parts"] | {"total": report}).items():
        counts = report["formats"].get(name, {"f32": 1} if name == "vectors" else {})
        formats = ", ".join(dtype if len(counts) == 1 else f"{count} in {dtype}" for dtype, count in counts.items())
        sizes = f"{part['parameters']:>16,}{part['bytes'] / 1e6:>12,.2f}{part['bytes'] / report['bytes']:>8.0%}"
        yield f"{name:<10}{sizes}  {formats}".rstrip()


def _thresholds(report: dict[str, Any]) -> Iterator[str]:
    if report["thresholds"]:
        yield f"{'thresholds of':<22}{'least':>12}{'median':>12}{'largest':>12}"
    for name, values in report["thresholds"].items():
        yield f"{_THRESHOLDS[name]:<22}{values['min']:>12.3g}{values['median']:>12.3g}{values['max']:>12.3g}"


def _limits(report: dict[str, Any]) -> Iterator[str]:
    if report["bits"] is None:
        yield "the file does not record its density; add --text to measure it, and the bits and bytes that it reads"
    else:
        line = "at " if report["assumed_read"] is None else "at density {assumed_read:.3f} and "
        line += "{bits:.2f} bits a weight, decoding reads {bytes_per_token:,} bytes of weights a token"
        if report["config"]["thinned"]:
            line += ", {speedup_limit:.2f}x fewer than " + ("at full depth" if report["dtype"] == "graded" else "dense")
        yield line.format_map(report)
    if not report["config"]["thinned"]:
        limit = "at sparsity {assumed_sparsity:.3f}, decoding reads {speedup_limit:.2f}x fewer weights than dense"
        if "lopa_speedup_limit" in report:
            limit += ", or {lopa_speedup_limit:.2f}x with a LoPA gate"
        yield limit.format_map(report)


def _layers(report: dict[str, Any]) -> Iterator[str]:
    if "layers" in report:
        yield f"layer  sparsity  units that never fire in {report['tokens']:,} tokens"
        for index, layer in enumerate(report["layers"]):
            yield f"{index:>5}{layer['sparsity']:>10.3f}{layer['never_fire']:>7,}"
    elif "tokens" in report:
        yield f"those bits are of {report['tokens']:,} tokens of the text; a graded file has no firing by layer"
