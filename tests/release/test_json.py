"""The commands, the training log and the server give every JSON key that the user docs have shown.

keys.toml is the record. Keys and routes may be added.
"""

import http.client
import json
import re
import shutil
import subprocess
import sys
import tomllib
from contextlib import closing
from pathlib import Path

import pytest

from castref.cli import main

HERE = Path(__file__).parent
RECORD = tomllib.loads((HERE / "keys.toml").read_text())
RUN = HERE.parent / "fixtures/version1/unfinished"


def keys_of(value, path=""):
    """The path of every key in a JSON value, such as "choices[].message.role"."""
    if isinstance(value, list):
        return {key for item in value for key in keys_of(item, f"{path}[]")}
    found = set()
    if isinstance(value, dict):
        for key, item in value.items():
            inner = f"{path}.{key}" if path else key
            found |= {inner} | keys_of(item, inner)
    return found


def run_commands(case, capsys):
    """Run a case's commands in the current folder. Returns the JSON objects that the last printed or logged."""
    for file in (*RUN.parent.glob("*.safetensors"), RUN / "source.safetensors", RUN / "text.txt"):
        shutil.copy(file, file.name)
    for command in case["run"]:
        capsys.readouterr()
        assert main(command.split()) == 0
    text = Path(case["log"]).read_text() if "log" in case else capsys.readouterr().out
    return [json.loads(line) for line in text.splitlines()]


@pytest.mark.parametrize("name", RECORD["command"])
def test_a_command_gives_the_keys_that_it_gave(name, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    case = RECORD["command"][name]
    (result,) = run_commands(case, capsys)
    assert set(case["keys"].split()) - keys_of(result) == set()


@pytest.fixture(scope="module")
def port():
    """The loopback port of a `castref serve` that was started with every one of its flags."""
    flags = "--host 127.0.0.1 --port 0 --api-key key --name tiny --batch 2 --queue 2 --max-body 2000"
    flags += " --device cpu --threads 1 --context 128"
    command = [sys.executable, "-m", "castref", "serve", "--model", str(RUN / "source.safetensors"), *flags.split()]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as server:
        try:
            said = ""
            while not (address := re.search(r"http://127\.0\.0\.1:(\d+)", said)):
                line = server.stderr.readline()
                assert line, f"the server ended, and said: {said}"
                said += line
            yield int(address[1])
        finally:
            server.kill()


def send_request(case, port):
    """Returns the reply's status, and its JSON objects: one, or those of a stream."""
    method, path = case["request"].split()
    headers = {"Authorization": f"Bearer {case.get('api_key', 'key')}"}
    with closing(http.client.HTTPConnection("127.0.0.1", port, timeout=120)) as connection:
        connection.request(method, path, case.get("body"), headers)
        reply = connection.getresponse()
        text = reply.read().decode()
    if not reply.getheader("Content-Type").startswith("text/event-stream"):
        return reply.status, [json.loads(text)]
    *events, end = (event.removeprefix("data: ") for event in text.strip().split("\n\n"))
    assert end == "[DONE]"
    return reply.status, [json.loads(event) for event in events]


@pytest.mark.parametrize("name", RECORD["server"])
def test_a_route_gives_the_keys_that_it_gave(name, port):
    case = RECORD["server"][name]
    status, replies = send_request(case, port)
    assert status == case["status"]
    assert set(case["keys"].split()) - set().union(*map(keys_of, replies)) == set()
