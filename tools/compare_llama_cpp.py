"""Times castref's dense engine in turn with llama.cpp, on the same model, tokens and threads.

    CMAKE_ARGS=-DGGML_NATIVE=ON pip install --no-binary llama-cpp-python llama-cpp-python gguf
    python tools/compare_llama_cpp.py --model HuggingFaceTB/SmolLM2-360M-Instruct --folder files --text book.txt

Prints a JSON line for each format. llama.cpp is timed with and without flash attention, and the faster counts.
"""

import argparse
import json
import time
from pathlib import Path
from statistics import median

import numpy as np
from gguf_twin import TYPES, gguf_file, weight_bytes
from llama_cpp import Llama

import castref
from castref.analysis.bench_decode import DecodeTimer
from castref.text.scoring import score_windows, text_windows
from castref_engine.checkpoint.castfile import stored_bytes
from castref_engine.checkpoint.sources import open_checkpoint

PREFILL, STEPS, WINDOW = 256, 16, 512


def open_peer(path: Path, threads: int, context: int, **options: bool) -> Llama:
    sizes = {"n_ctx": context, "n_threads": threads, "n_threads_batch": threads}
    return Llama(str(path), use_mmap=False, verbose=False, **sizes, **options)


def peer_rate(peer: Llama, kept: int, runs: list[list[int]]) -> float:
    """Tokens a second over runs of tokens, after the first ``kept`` of those that it has seen."""
    peer.n_tokens, started = kept, time.perf_counter()
    for tokens in runs:
        peer.eval(tokens)
    return sum(map(len, runs)) / (time.perf_counter() - started)


def in_turn(ours, theirs, rounds: int) -> dict[str, float]:
    rates = []
    for _ in range(rounds):
        rates.append([])
        for run in (ours, *theirs):
            time.sleep(0.05)  # until the other engine's threads have stopped spinning
            rates[-1].append(run())
    own, *peers = map(median, zip(*rates, strict=True))
    return {"castref": own, "llama.cpp": max(peers), "ratio": own / max(peers)}


def speeds(model: castref.Model, path: Path, arguments: argparse.Namespace) -> dict[str, object]:
    result, longest = {}, max(PREFILL, *arguments.contexts)
    peers = [open_peer(path, arguments.threads, longest, flash_attn=flash) for flash in (False, True)]
    for context in arguments.contexts:
        timer = DecodeTimer(model, context, STEPS)
        tokens, kept = timer.tokens[0].tolist(), context - STEPS
        for peer in peers:
            peer_rate(peer, 0, [tokens[:kept]])
        steps = [[token] for token in tokens[kept:]]
        theirs = [lambda peer=peer, kept=kept, steps=steps: peer_rate(peer, kept, steps) for peer in peers]
        result[f"decode_{context}"] = in_turn(lambda timer=timer: timer.decode(dense=True), theirs, arguments.rounds)
    theirs = [lambda peer=peer: peer_rate(peer, 0, [timer.text(PREFILL).tolist()]) for peer in peers]
    return result | {"prefill": in_turn(lambda: timer.prefill(PREFILL, dense=True), theirs, arguments.rounds)}


def likelihoods(model: castref.Model, path: Path, arguments: argparse.Namespace) -> dict[str, float]:
    windows = list(text_windows(model.tokenizer, arguments.text, WINDOW, arguments.max_tokens))
    peer, losses = open_peer(path, arguments.threads, WINDOW, logits_all=True), []
    for window in windows:
        peer_rate(peer, 0, [window.tolist()])
        logits = peer.scores[: len(window) - 1]
        logits = logits - logits.max(axis=1, keepdims=True)
        losses += list(np.log(np.exp(logits).sum(axis=1)) - logits[np.arange(len(logits)), window[1:]])
    return {"castref": score_windows(model.decoder, windows)["nll"], "llama.cpp": float(np.mean(losses))}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", required=True)
    parser.add_argument("--folder", type=Path, required=True, help="where converted files are kept")
    parser.add_argument("--dtypes", nargs="+", default=list(TYPES), choices=TYPES)
    parser.add_argument("--contexts", nargs="*", type=int, default=[64, 2048], help="none skips the timing")
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--text", help="also compare NLL on this")
    parser.add_argument("--max-tokens", type=int, default=8192)
    arguments = parser.parse_args()
    arguments.folder.mkdir(exist_ok=True)
    source, stem = open_checkpoint(arguments.model), arguments.folder / Path(arguments.model).name
    for dtype in arguments.dtypes:
        ours, theirs = stem.with_name(f"{stem.name}-{dtype}.safetensors"), gguf_file(source, stem, dtype)
        if not ours.exists():
            castref.convert(arguments.model, ours, dtype)
        model = castref.load(ours, "cpu", arguments.threads)
        result = {"model": arguments.model, "dtype": dtype, "hardware": model.decoder.description}
        result["bytes"] = {"castref": stored_bytes(open_checkpoint(ours)), "llama.cpp": weight_bytes(theirs)}
        if arguments.contexts:
            result |= speeds(model, theirs, arguments)
        if arguments.text:
            result["nll"] = likelihoods(model, theirs, arguments)
        print(json.dumps(result), flush=True)


if __name__ == "__main__":
    main()
