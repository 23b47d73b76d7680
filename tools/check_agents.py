"""Runs a round of tool use through each of the server's three APIs, with thinking off and on, using their own clients.

    python tools/check_agents.py 'castref serve --model cast.safetensors'

Prints a JSON line for each. It fails unless every round calls the tool and then gives the tool's result in an answer.
"""

import argparse
import json
import shlex
import sys
from collections.abc import Iterator
from typing import Any, NamedTuple

import anthropic
import openai
from server_process import started

QUESTION = {"role": "user", "content": "What is the temperature in Tromsø now?"}
SCHEMA = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
TOOL = {"name": "get_temperature", "description": "Gives a city's current temperature."}
RESULT, FIGURE = '{"celsius": 17}', "17"
MOST_TURNS, TOKENS, BUDGET = 3, 400, 128
SAMPLING = {"model": "any", "extra_body": {"temperature": 0}}


class Turn(NamedTuple):
    thinking: str
    answer: str
    calls: list[Any]  # each one's arguments


def chat(url: str, think: bool) -> Iterator[Turn]:
    client, messages = openai.OpenAI(base_url=f"{url}/v1", api_key="none"), [QUESTION]
    options = {"tools": [{"type": "function", "function": TOOL | {"parameters": SCHEMA}}], "max_tokens": TOKENS}
    while True:
        effort = "minimal" if think else "none"
        reply = client.chat.completions.create(messages=messages, reasoning_effort=effort, **options, **SAMPLING)
        message, calls = reply.choices[0].message, reply.choices[0].message.tool_calls or []
        arguments = [json.loads(call.function.arguments) for call in calls]
        yield Turn(getattr(message, "reasoning_content", ""), message.content or "", arguments)
        messages += [message, *({"role": "tool", "tool_call_id": call.id, "content": RESULT} for call in calls)]


def responses(url: str, think: bool) -> Iterator[Turn]:
    client, items = openai.OpenAI(base_url=f"{url}/v1", api_key="none"), [QUESTION]
    options = {"tools": [TOOL | {"type": "function", "parameters": SCHEMA}], "max_output_tokens": TOKENS}
    while True:
        reasoning = {"effort": "minimal" if think else "none"}
        with client.responses.stream(input=items, reasoning=reasoning, **options, **SAMPLING) as stream:
            reply = stream.get_final_response()
        calls = [item for item in reply.output if item.type == "function_call"]
        thinking = "".join(item.content[0].text for item in reply.output if item.type == "reasoning")
        yield Turn(thinking, reply.output_text, [json.loads(call.arguments) for call in calls])
        items += reply.output
        items += [{"type": "function_call_output", "call_id": call.call_id, "output": RESULT} for call in calls]


def messages(url: str, think: bool) -> Iterator[Turn]:
    client, turns = anthropic.Anthropic(base_url=url, api_key="none"), [QUESTION]
    options = {"tools": [TOOL | {"input_schema": SCHEMA}], "max_tokens": TOKENS}
    while True:
        thinking = {"type": "enabled", "budget_tokens": BUDGET} if think else {"type": "disabled"}
        with client.messages.stream(messages=turns, thinking=thinking, **options, **SAMPLING) as stream:
            blocks = stream.get_final_message().content
        calls = [block for block in blocks if block.type == "tool_use"]
        texts = (
            "".join(getattr(block, kind) for block in blocks if block.type == kind) for kind in ("thinking", "text")
        )
        yield Turn(*texts, [call.input for call in calls])
        results = [{"type": "tool_result", "tool_use_id": call.id, "content": RESULT} for call in calls]
        turns += [{"role": "assistant", "content": blocks}, {"role": "user", "content": results}]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("command", help="that starts the server")
    all_passed = True
    with started(shlex.split(parser.parse_args().command)) as server:
        for think in (False, True):
            for api in (chat, responses, messages):
                source, turns = api(f"http://127.0.0.1:{server.port}", think), []
                while len(turns) < MOST_TURNS and (not turns or turns[-1].calls):
                    turns.append(next(source))
                passed = bool(turns[0].calls) and not turns[-1].calls and FIGURE in turns[-1].answer
                passed &= any(turn.thinking for turn in turns) == think
                all_passed &= passed
                record = {"api": api.__name__, "think": think, "passed": passed, "turns": [t._asdict() for t in turns]}
                print(json.dumps(record), flush=True)
    sys.exit(not all_passed)


if __name__ == "__main__":
    main()
