"""The server as its operator meets it: keys, load, failures, logs, metrics and shutdown."""

import json
import logging
import signal
import socket
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import numpy as np
import openai
import pytest
from prometheus_client.parser import text_string_to_metric_families

import castref
import tiny
from castref.interop.server import create_app, listen
from serving import LONG, ask, connect, running, send, serving, wait_for, wait_until

pytestmark = pytest.mark.filterwarnings("ignore:deprecated:DeprecationWarning")  # the client, of /completions


def test_an_api_key_guards_all_but_health(model):
    with serving(model, api_key="secret") as client:
        with pytest.raises(openai.AuthenticationError):
            client.models.list()
        assert [ask(client, LONG)[0], ask(client, path="/health")[0]] == [401, 200]
        assert client.with_options(api_key="secret").models.list().data


@pytest.mark.parametrize("stream", [False, True])
def test_a_full_queue_is_refused_and_clients_that_leave_free_it(model, monkeypatch, stream):
    decode, batches, go_on = model.decoder.decode, [], threading.Event()

    def slowly(sequences, tokens):
        batches.append(len(sequences))
        go_on.wait(0.05)
        return decode(sequences, tokens)

    monkeypatch.setattr(model.decoder, "decode", slowly)
    with serving(model, batch=2, queue=1) as client:
        with ExitStack() as clients:
            for _ in range(3):
                clients.enter_context(send(client, LONG | {"stream": stream}))
            wait_for(client, running=2, waiting=1)
            with pytest.raises(openai.RateLimitError):
                client.completions.create(model="tiny", prompt="a")
            while 2 not in batches:
                time.sleep(0.005)
        wait_for(client, running=0, waiting=0)
        assert len(batches) < 290  # nothing ran to its end
        go_on.set()
        assert ask(client, LONG)[1]["usage"]["completion_tokens"] == 300


def test_a_failure_is_a_500_and_the_server_goes_on(client, model, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(model.decoder, "decode", lambda sequences, tokens: np.full((1, 264), np.nan))
        assert ask(client, LONG)[0] == 500
        with pytest.raises(openai.APIError, match="NaN"):
            list(client.completions.create(model="tiny", prompt="a", stream=True, seed=0))
    assert ask(client, LONG)[0] == 200


def test_200_requests_from_16_clients_each_get_their_own_answer(client, model):
    def options(index):
        prompt = tiny.prose(25, seed=index % 3) + tiny.prose(index % 7, seed=index)
        return {"prompt": prompt, "seed": index, "max_tokens": 5 + index % 30, "temperature": index % 3 / 2}

    def request(index):
        if index % 10 == 0:
            assert ask(client, json.dumps(options(index))[:-5])[0] == 400
        elif index % 10 == 1:  # they leave at once, or in the middle of their body
            with send(
                client, LONG | {"stream": index % 4 == 1}, headers={"Content-Length": "999"} if index % 3 else {}
            ):
                pass
        elif index % 2:
            chunks = client.completions.create(model="tiny", stream=True, **options(index))
            return "".join(chunk.choices[0].text for chunk in chunks)
        else:
            reply = client.completions.create(model="tiny", **options(index))
            cached.append(reply.usage.prompt_tokens_details.cached_tokens)
            return reply.choices[0].text

    cached = []
    with ThreadPoolExecutor(16) as pool:
        answers = list(pool.map(request, range(200)))
    assert answers == [model.generate(**options(index)) if index % 10 > 1 else None for index in range(200)]
    assert np.median(cached) > 64
    wait_for(client, running=0, waiting=0)


def test_pages_of_named_origins_alone_may_call(model, client):
    def allowed(client, origin, **options):
        headers = {"Origin": origin, "Access-Control-Request-Method": "POST", "Access-Control-Request-Headers": "x-a"}
        with send(client, headers=headers, **options) as connection:
            return connection.getresponse().getheader("access-control-allow-origin")

    assert allowed(client, "https://a.test", body=LONG) is allowed(client, "https://a.test", method="OPTIONS") is None
    with serving(model, cors_origin=["https://a.test"], api_key="secret") as guarded:
        for options in ({"method": "OPTIONS"}, {"body": LONG}):  # a page can read why it was refused
            assert allowed(guarded, "https://a.test", **options) == "https://a.test"
            assert allowed(guarded, "https://b.test", **options) is None
    with pytest.raises(castref.CastrefError, match="no path"):
        create_app(model, "tiny", cors_origin="https://a.test/")


def test_each_request_is_logged_and_counted_without_its_text(model, caplog):
    with caplog.at_level(logging.INFO, "castref.requests"), serving(model) as client:
        ask(client, LONG | {"prompt": "private", "max_tokens": 3}, "/v1/completions?private")
        ask(client, {"private": 1})
        ask(client, path="/private")
        wait_until(lambda: len(caplog.messages) == 3)
        with send(client, path="/metrics") as connection:
            families = list(text_string_to_metric_families(connection.getresponse().read().decode()))
    lines = sorted(line.split()[1:] for line in caplog.messages)
    assert [line[:3] for line in lines] == [
        ["GET", "/metrics", "200"],
        ["GET", "other", "404"],
        ["POST", "/v1/completions", "200"],
        ["POST", "/v1/completions", "400"],
    ]
    assert lines[2][-3:] == ["prompt=7", "cached=0", "generated=3"]
    assert "private" not in caplog.text
    values = {(each.name, *each.labels.values()): each.value for family in families for each in family.samples}
    assert (
        values["castref_requests_total", "/v1/completions", "400"]
        == values[("castref_first_token_seconds_count",)]
        == 1
    )
    assert (values[("castref_prompt_tokens_total",)], values[("castref_generated_tokens_total",)]) == (7, 3)
    assert 0 < values[("castref_kv_cache_bytes",)] < values[("castref_kv_budget_bytes",)]


def test_connections_send_without_delay():
    listener = listen("127.0.0.1", 0)
    with listener, socket.create_connection(listener.getsockname()), listener.accept()[0] as accepted:
        assert accepted.getsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY)


@pytest.mark.parametrize("in_time", [True, False])
def test_at_shutdown_new_requests_get_503_and_running_ones_end_properly(model, monkeypatch, in_time, capfd):
    decode, go_on = model.decoder.decode, threading.Event()
    monkeypatch.setattr(model.decoder, "decode", lambda *batch: (go_on.wait(0.3), decode(*batch))[1])
    with running(model, shutdown_seconds=60) as (server, client), ExitStack() as stack:
        whole, stream = (stack.enter_context(send(client, LONG | {"stream": each})) for each in (False, True))
        if not in_time:
            stack.enter_context(send(client, b"{", headers={"Content-Length": "99"}))  # never finished
        wait_for(client, running=2, waiting=0)
        events = stream.getresponse()
        server.should_exit = True
        wait_until(lambda: ask(client, path="/health")[0] == 503)
        assert ask(client, LONG)[1]["error"]["code"] == "shutting_down"
        if in_time:
            go_on.set()
        else:
            server.force_exit = True
        response = whole.getresponse()
        body, (*_, last, done) = json.loads(response.read()), events.read().decode().strip().split("\n\n")
        last = json.loads(last.removeprefix("data: "))
        assert (response.status, done) == (200 if in_time else 503, "data: [DONE]")
        if in_time:
            assert body["choices"][0]["finish_reason"] == last["choices"][0]["finish_reason"] == "length"
        else:
            assert body["error"]["code"] == last["error"]["code"] == "shutting_down"
        wait_until(lambda: not server.server_state.connections)
    assert "Traceback" not in capfd.readouterr().err


def test_the_command_listens_on_loopback_and_says_where(folder, run, monkeypatch):
    command = [sys.executable, "-m", "castref", "serve", "--model", folder, "--port", "0", "--device", "cpu"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as child:
        try:
            line = next(line for line in child.stderr if line.startswith("serving"))
            port = int(line.partition("http://127.0.0.1:")[2].partition("/")[0])
            with connect(port) as client:
                assert client.completions.create(model=folder.name, prompt="a").usage.prompt_tokens == 1
            assert "give another --host or --port" in run("serve", "--model", folder, "--port", port, status=1)[1]
        finally:
            child.terminate()
        assert [line.split()[1:5] for line in child.stderr] == [["127.0.0.1", "POST", "/v1/completions", "200"]]
        assert child.wait() == -signal.SIGTERM
    monkeypatch.setitem(sys.modules, "uvicorn", None)
    message = run("serve", "--model", folder, status=1)[1]
    assert "`pip install '.[serve]'` in castref's checkout" in message
    assert "`pip install 'castref[serve] @ git+URL'`" in message
