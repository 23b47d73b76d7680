"""`castref bench ffn` and `castref bench decode`."""

import argparse
from typing import Any

from castref.cli.common import DTYPES, add_bits, add_command, add_context, add_device, add_kv_dtype, options, show


def register(commands: Any) -> None:
    bench = commands.add_parser("bench", help="measure speed", epilog="example: castref bench ffn --gate lopa")
    kinds = bench.add_subparsers(title="benchmarks", dest="benchmark", metavar="BENCHMARK", required=True)

    example = "castref bench ffn --d-model 4096 --d-ff 11008 --gate lopa --sparsity 0.9"
    ffn = add_command(kinds, "ffn", run_ffn, "time one synthetic feed-forward layer, sparse against dense", example)
    ffn.add_argument("--d-model", type=int, help="default: 4096")
    ffn.add_argument("--d-ff", type=int, help="the standard layer's width (default: 11008)")
    ffn.add_argument("--up-activation", help="a second activation, such as rs+ (default: none)")
    ffn.add_argument("--experts", type=int, help="a mixture of so many, each of width --d-ff")
    ffn.add_argument("--active-experts", type=int, help="that a token takes (default: 2)")
    ffn.add_argument("--seconds", type=float, help="how long to measure for (default: 3)")
    ffn.add_argument("--working-set", type=int, help="bytes of distinct layers (default: 2e9 on the CPU, 4e9 on CUDA)")

    example = "castref bench decode --model cast.safetensors --context 2048"
    decode = add_command(kinds, "decode", run_decode, "time a whole model's prefill and decode", example)
    decode.add_argument("--model", help="a cast file, a Hugging Face folder or a hub id")
    shapes = "135M, 360M, 1.7B, 3B, 7B, qwen3.5-4b or gemma4-e4b"
    decode.add_argument("--synthetic", metavar="SHAPE", help=f"instead, random weights: {shapes}")
    add_context(decode, "64")
    add_kv_dtype(decode)
    add_bits(decode)
    decode.add_argument("--prefill", type=int, help="the tokens of the prompt that is timed (default: 256)")
    decode.add_argument("--batch", type=int, help="sequences decoded together (default: 1)")
    decode.add_argument("--steps", type=int, help="decode steps in a round (default: 16)")
    decode.add_argument("--rounds", type=int, help="default: 5")

    for parser in (ffn, decode):
        weights = parser.add_argument_group("synthetic weights")
        weights.add_argument("--gate", choices=("standard", "lopa"), help="lopa widens the layer to equal parameters")
        weights.add_argument("--rank", type=int, help="of the LoPA gate (default: an eighth of the model's width)")
        if parser is decode:
            meaning = "graded reads 2.8 bits, or --bits (default: bf16)"
            weights.add_argument("--dtype", choices=(*DTYPES, "graded"), help=meaning)
        else:
            weights.add_argument("--dtype", choices=DTYPES, help="default: bf16")
        uncast = "0 is a model that was never cast; " if parser is decode else ""
        weights.add_argument("--sparsity", type=float, help=f"{uncast}default: 0.9")
        if parser is decode:
            weights.add_argument("--read", type=float, help="instead, sparsify five sites to this density")
        add_device(parser)


def run_ffn(arguments: argparse.Namespace) -> None:
    from castref.analysis.bench_ffn import bench_ffn

    text = (
        "{weights} {dtype} weights, D {d_model}, {layers} layers in {working_set_mb:.0f} MB, on {hardware}\n"
        "dense  {dense_us:10.1f} us {dense_gb_per_s:7.1f} GB/s  standard gate, H {d_ff}\n"
        "sparse {sparse_us:10.1f} us {sparse_gb_per_s:7.1f} GB/s  {gate} gate, H {sparse_d_ff}, "
        "sparsity {sparsity:.3f}\n"
        "speed-up {speedup:.2f}x of a byte limit of {byte_limit:.2f}x; memory bandwidth {peak_gb_per_s:.1f} GB/s"
    )
    show(arguments, bench_ffn(**options(arguments)), text)


def run_decode(arguments: argparse.Namespace) -> None:
    from castref.analysis.bench_decode import bench_decode

    result = bench_decode(**options(arguments))
    lines = [
        "{weights}: {dtype}, {bits:.2f} bits a weight, sparsity {sparsity:.3f}, read {read:.3f}, context {context}, "
        "batch {batch}, on {hardware}"
    ]
    alone = "graded" if result["dtype"] == "graded" else "dense"
    for label, prefix in (("sparse", ""), ("dense", "dense_")) if "speedup" in result else ((alone, ""),):
        prefill, decode, size, rate, share = (
            result[prefix + key]
            for key in ("prefill_tokens_per_s", "decode_tokens_per_s", "bytes_per_token", "gb_per_s", "bandwidth_share")
        )
        lines.append(
            f"{label:6} prefill {prefill:.1f} tok/s, decode {decode:.1f} tok/s, {size / 1e6:.1f} MB a token, "
            f"{rate:.1f} GB/s ({share:.0%} of memory bandwidth)"
        )
    if "speedup" in result:
        lines.append("speed-up {speedup:.2f}x of a byte limit of {byte_limit:.2f}x")
    lines.append("ms a decode step: " + ", ".join(f"{stage} {ms:.2f}" for stage, ms in result["stage_ms"].items()))
    show(arguments, result, "\n".join(lines))
