"""Trains, casts, loads and serves a tiny model, with nothing installed but castref and its extra `serve`."""

import http.client
import json
import math
import random
import subprocess
import sys
import tempfile
from contextlib import closing
from pathlib import Path

import castref

WORDS = ["the", "moon", "is", "a", "star", "of", "light", "and", "water", "goes", "from", "one", "state", "in", "time"]
SCHEMA = {"type": "object", "properties": {"a": {"type": "boolean"}}, "required": ["a"]}
TEMPLATE = "{% for m in messages %}{{ m.role }}: {{ m.content }}\n{% endfor %}assistant:"


def make_cast(folder: Path) -> Path:
    """Through a Hugging Face folder, which is what users cast from."""
    text, source, cast = folder / "text.txt", folder / "source", folder / "cast.safetensors"
    text.write_text(" ".join(random.Random(0).choices(WORDS, k=20_000)))
    common = {"data": text, "tokens": 4096, "context": 1024, "device": "cpu", "threads": 1}
    castref.pretrain(folder / "trained.safetensors", size="100k", vocab_size=300, dtype="f32", **common)
    castref.export(folder / "trained.safetensors", source)
    (source / "chat_template.jinja").write_text(TEMPLATE)
    assert math.isfinite(castref.cast(source, cast, dtype="int4", read=0.8, **common)["kl"])
    return cast


def check_server(port: int, expected: str) -> None:
    def ask(path: str, body: dict | None = None, **headers: str) -> tuple[int, str]:
        with closing(http.client.HTTPConnection("127.0.0.1", port, timeout=120)) as connection:
            connection.request("POST" if body else "GET", path, body and json.dumps(body), headers)
            response = connection.getresponse()
            return response.status, response.read().decode()

    body = {"prompt": "the moon", "max_tokens": 8, "temperature": 0}
    assert json.loads(ask("/v1/completions", body)[1])["choices"][0]["text"] == expected
    assert ask("/v1/completions", body | {"stream": True}, Origin="https://a.test")[1].endswith("data: [DONE]\n\n")
    tool = {"type": "function", "function": {"name": "f", "parameters": SCHEMA}}
    chat = {"messages": [{"role": "user", "content": "a"}], "tools": [tool], "tool_choice": tool, "seed": 0}
    status, reply = ask("/v1/chat/completions", chat)
    assert status == 200, reply
    (call,) = json.loads(reply)["choices"][0]["message"]["tool_calls"]
    assert isinstance(json.loads(call["function"]["arguments"])["a"], bool)
    assert json.loads(ask("/v1/responses", {"input": "a", "max_output_tokens": 2})[1])["usage"]["output_tokens"]
    called = {"role": "assistant", "tool_calls": [{"function": {"name": "f", "arguments": '{"a": "cut'}}]}
    assert ask("/v1/chat/completions", {"messages": [*chat["messages"], called], "max_tokens": 1})[0] == 200
    assert json.loads(ask("/v1/messages/count_tokens", {"messages": chat["messages"]})[1])["input_tokens"]
    assert json.loads(ask("/v1/completions", body | {"stop": ["a"] * 17})[1])["error"]["param"] == "stop"
    assert [ask(path)[0] for path in ("/health", "/metrics", "/v1/models", "/other")] == [200, 200, 200, 404]
    assert ask("/health", Host="a.test")[0] == 403


with tempfile.TemporaryDirectory() as folder:
    cast = make_cast(Path(folder))
    expected = castref.load(cast, "cpu", threads=1).generate("the moon", max_tokens=8, temperature=0)
    command = [sys.executable, "-I", "-m", "castref", "serve", "--model", cast, "--port", "0", "--device", "cpu"]
    with subprocess.Popen([*command, "--cors-origin", "https://a.test"], stderr=subprocess.PIPE, text=True) as server:
        try:
            while not (line := server.stderr.readline()).startswith("serving"):
                assert line, "the server did not start"
                print(line, end="", file=sys.stderr)
            check_server(int(line.rpartition(":")[2].partition("/")[0]), expected)
        finally:
            server.terminate()
            print(log := server.stderr.read(), end="", file=sys.stderr)
    assert "Traceback" not in log
