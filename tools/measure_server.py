"""Measures how `castref serve` behaves with a real model. Prints a JSON line for each measure.

python tools/measure_server.py --model cast.safetensors schemas turns huge mixed

schemas  How many sampled answers fit their schemas, and what a schema costs in decode speed.
turns    How long a short prompt waits beside a long one, and a request on a connection that is kept alive.
huge     The memory that 20 prompts of 1 MB take to refuse, and the slowest /health meanwhile.
mixed    1,000 requests from 16 clients, some bad and some dropped: answers that changed, and the memory.
"""

import argparse
import json
import sys
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from statistics import median
from typing import Any

import jsonschema
from server_process import Server, started

CHAT, COMPLETION = "/v1/chat/completions", "/v1/completions"


def object_of(**properties: Any) -> dict[str, Any]:
    return {"type": "object", "properties": properties, "required": list(properties)}


WORD = {"type": "string", "maxLength": 30}
QUESTIONS = {
    "Invent a person, as JSON.": object_of(name=WORD, age={"type": "integer", "minimum": 0, "maximum": 120}),
    "List some colours, as JSON.": {"type": "array", "items": WORD, "minItems": 2, "maxItems": 4},
    "Judge 'The soup was cold', as JSON.": object_of(mood={"enum": ["good", "bad"]}, sure={"type": "boolean"}),
    "Invent a flight, as JSON.": object_of(
        code={"type": "string", "pattern": "^[A-Z]{2}[0-9]{3}$"}, day={"type": "string", "format": "date"}
    ),
    "Name a city and its country, as JSON.": object_of(
        city=object_of(name=WORD, country={"anyOf": [WORD, {"type": "null"}]})
    ),
}
LONG_ANSWER = {"type": "array", "items": object_of(name={"type": "string"}, fact={"type": "string"}), "minItems": 50}


def chat(question: str, schema: dict[str, Any] | None = None, **options: Any) -> dict[str, Any]:
    format = schema and {"type": "json_schema", "json_schema": {"name": "answer", "schema": schema}}
    return {"messages": [{"role": "user", "content": question}], "response_format": format, **options}


def schemas(server: Server) -> dict[str, Any]:
    answers = fitting = 0
    for question, schema in QUESTIONS.items():
        for choice in server.ask(CHAT, chat(question, schema, n=40, temperature=1, seed=0))[1]["choices"]:
            answers += 1
            if choice["finish_reason"] == "stop":
                fitting += jsonschema.Draft202012Validator(schema).is_valid(json.loads(choice["message"]["content"]))

    def decode_rate(schema: dict[str, Any] | None, seed: int) -> float:
        body = chat("List facts about planets, as JSON.", schema, max_tokens=48, seed=seed, ignore_eos=schema is None)
        timing = server.time_stream(CHAT, body)
        return (timing.tokens - 1) / (timing.end - timing.first_token)

    ratios = [decode_rate(LONG_ANSWER, seed) / decode_rate(None, seed) for seed in range(15)]
    return {"answers": answers, "fitting": fitting, "speed_with_schema": median(ratios)}


def turns(server: Server) -> dict[str, Any]:
    with ThreadPoolExecutor(1) as pool:
        long = pool.submit(server.time_stream, COMPLETION, {"prompt": list(range(100, 2100)), "max_tokens": 1})
        time.sleep(0.5)
        short = server.time_stream(COMPLETION, {"prompt": [7, 8, 9], "max_tokens": 1})
    delays = []
    with server.connect() as connection:
        for _ in range(50):
            began = time.perf_counter()
            connection.request("GET", "/v1/models")
            connection.getresponse().read()
            delays.append(time.perf_counter() - began)
    return {"long_seconds": long.result().first_token, "short_seconds": short.first_token, "kept_alive": median(delays)}


def huge(server: Server) -> dict[str, Any]:
    text = "The star, 42! " * 71_000
    requests = [(COMPLETION, json.dumps({"prompt": text}).encode()), (CHAT, json.dumps(chat(text)).encode())] * 10
    before, peak, slowest = server.megabytes(), 0.0, 0.0
    with ThreadPoolExecutor(len(requests)) as pool:
        replies = [pool.submit(server.ask, *request) for request in requests]
        while not all(reply.done() for reply in replies):
            began = time.perf_counter()
            server.ask("/health")
            slowest, peak = max(slowest, time.perf_counter() - began), max(peak, server.megabytes())
            time.sleep(0.002)
    codes = Counter(reply.result()[1]["error"]["code"] for reply in replies)
    return {"codes": codes, "more_mb": peak - before, "slowest_health": slowest}


def mixed(server: Server) -> dict[str, Any]:
    tool = {"type": "function", "function": {"name": "look_up", "parameters": object_of(word=WORD)}}
    kinds: list[tuple[str, dict[str, Any]]] = []
    for seed, (question, schema) in enumerate(QUESTIONS.items()):
        common = {"seed": seed, "max_tokens": 4 + 2 * seed}
        kinds += [(CHAT, chat(question, **common)), (CHAT, chat(question, schema, **common))]
        kinds += [(CHAT, chat(question, tools=[tool], tool_choice="required", logprobs=True, **common))]
        kinds += [(COMPLETION, {"prompt": question, "n": 2, "frequency_penalty": 1} | common)]
        kinds += [(COMPLETION, {"prompt": question, "echo": True, "logprobs": 1, "max_tokens": 0})]

    def answer(kind: int) -> list[Any]:
        choices = server.ask(*kinds[kind])[1]["choices"]
        return [(each.get("text"), each.get("message", {}).get("content"), each["logprobs"]) for each in choices]

    def request(index: int) -> str:
        kind = index // 10 % len(kinds) if index % 10 < 2 else index * 7 % len(kinds)
        path, body = kinds[kind]
        if index % 10 == 0:
            bad = [json.dumps(body).encode()[:-3], body | {"temperature": "hot"}, b"[" * 50_000][index % 3]
            return "refused" if server.ask(path, bad)[0] == 400 else "not refused"
        if index % 10 == 1:  # they leave in the middle of their body, at once, or after the first token
            with server.connect() as connection:
                unfinished = {"Content-Length": "99999"} if index % 3 == 0 else {}
                connection.request("POST", path, json.dumps(body | {"stream": True, "max_tokens": 500}), unfinished)
                if index % 3 == 1:
                    connection.getresponse().readline()
            return "dropped"
        return "same" if answer(kind) == alone[kind] else "changed"

    alone, outcomes, memory = [answer(kind) for kind in range(len(kinds))], Counter[str](), []
    with ThreadPoolExecutor(16) as pool:
        for start in range(0, 1000, 200):
            outcomes.update(pool.map(request, range(start, start + 200)))
            memory.append(round(server.megabytes()))
    return {"outcomes": outcomes, "mb_after_each_200": memory, "health": server.ask("/health")[1]}


MEASURES = {measure.__name__: measure for measure in (schemas, turns, huge, mixed)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", required=True, help="one with a chat template")
    parser.add_argument("measures", nargs="+", choices=MEASURES)
    arguments = parser.parse_args()
    with started([sys.executable, "-m", "castref", "serve", "--model", arguments.model, "--device", "cpu"]) as server:
        server.time_stream(CHAT, chat("Hello", max_tokens=2))
        for name in arguments.measures:
            print(json.dumps({"measure": name} | MEASURES[name](server)), flush=True)


if __name__ == "__main__":
    main()
