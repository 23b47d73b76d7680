"""Compares OpenAI-style servers under load: tokens a second, and the time to the first token.

    python tools/compare_servers.py --text book.txt \\
        --server castref 'castref serve --model cast.safetensors --batch 16 --threads 2' \\
        --server llama.cpp 'llama-server -m model.gguf -np 16 -c 8192 -t 2'

Each client sends its next request as soon as it has the last one's reply. Every prompt is a new piece of the text, so
no cache helps. The servers take turns within each round. Prints a JSON line for each server and number of clients.
The files' quality comes from compare_llama_cpp.py.
"""

import argparse
import json
import shlex
import sys
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path
from statistics import median
from typing import Any

import numpy as np
from compare_llama_cpp import processor_name
from server_process import Server, Timing, started

# llama.cpp's default sampling, stated so that every server does the same work.
SAMPLING = {"temperature": 0.8, "top_k": 40, "top_p": 0.95, "min_p": 0.05, "ignore_eos": True, "seed": 0}
LEAST_REQUESTS = 4  # in a pass


def run_pass(server: Server, prompts: Sequence[str], clients: int, tokens: int) -> tuple[float, list[Timing]]:
    """The new tokens a second over the whole pass, prompts' time included, and each request's timing."""
    bodies = [SAMPLING | {"prompt": prompt, "max_tokens": tokens} for prompt in prompts]
    began = time.perf_counter()
    with ThreadPoolExecutor(clients) as pool:
        timings = list(pool.map(lambda body: server.time_stream("/v1/completions", body), bodies))
    seconds = time.perf_counter() - began
    if any(timing.tokens != tokens for timing in timings):
        raise SystemExit(f"error: a reply did not have the {tokens} tokens asked for")
    time.sleep(0.2)  # until the server's threads have stopped spinning
    return len(prompts) * tokens / seconds, timings


def compare(servers: dict[str, Server], words: list[str], arguments: argparse.Namespace) -> list[dict[str, Any]]:
    size = arguments.prompt_words
    pieces = [" ".join(words[start : start + size]) for start in range(0, len(words) - size + 1, size)]
    if len(pieces) < 1 + arguments.rounds * sum(max(clients, LEAST_REQUESTS) for clients in arguments.clients):
        raise SystemExit("error: the text is too short to give every request a prompt of its own")
    for server in servers.values():
        run_pass(server, pieces[-1:], 1, 8)
    results = []
    for clients in arguments.clients:
        rates: dict[str, list[float]] = {name: [] for name in servers}
        timings: dict[str, list[Timing]] = {name: [] for name in servers}
        for round_ in range(arguments.rounds):
            print(f"{clients} clients, round {round_ + 1} of {arguments.rounds}", file=sys.stderr, flush=True)
            prompts = [pieces.pop(0) for _ in range(max(clients, LEAST_REQUESTS))]
            for name in list(servers)[:: -1 if round_ % 2 else 1]:
                rate, own = run_pass(servers[name], prompts, clients, arguments.tokens)
                rates[name].append(rate)
                timings[name] += own
        for name, own in timings.items():
            middle, late = np.percentile([timing.first_token for timing in own], [50, 95])
            result = {"name": name, "clients": clients, "tokens_per_s": median(rates[name])}
            result["ratios"] = {other: float(np.median(np.divide(rates[name], rates[other]))) for other in servers}
            result |= {"first_token_median": middle, "first_token_p95": late, "requests": len(own)}
            result |= {"prompt_tokens": median(timing.prompt_tokens for timing in own), "tokens": arguments.tokens}
            results.append(result | {"rounds": rates[name], "processor": processor_name()})
    return results


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--server", nargs=2, action="append", required=True, metavar=("NAME", "COMMAND"))
    parser.add_argument("--text", type=Path, required=True, help="that the prompts are cut from")
    parser.add_argument("--clients", nargs="+", type=int, default=[1, 4, 16])
    parser.add_argument("--prompt-words", type=int, default=48)
    parser.add_argument("--tokens", type=int, default=64, help="of each reply")
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    words = arguments.text.read_text(encoding="utf-8").split()
    with ExitStack() as stack:
        servers = {name: stack.enter_context(started(shlex.split(command))) for name, command in arguments.server}
        for line in compare(servers, words, arguments):
            print(json.dumps(line))


if __name__ == "__main__":
    main()
