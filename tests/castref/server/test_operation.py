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
from contextlib import ExitStack, suppress
from unittest import mock

import numpy as np
import openai
import pytest
from prometheus_client.parser import text_string_to_metric_families
from starlette.testclient import TestClient

import castref
import tiny
from castref.interop.server import create_app, listener
from castref.interop.server.listener import listen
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
    assert np.median(cached) >= 64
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


@pytest.mark.parametrize(
    ("options", "headers", "code"),
    [
        ({}, {"Origin": "https://a.test", "Content-Type": "text/plain"}, "origin_not_allowed"),
        ({}, {"Origin": "null"}, "origin_not_allowed"),
        ({"api_key": "key"}, {"Origin": "https://a.test"}, "origin_not_allowed"),
        ({"cors_origin": "https://a.test"}, {"Origin": "https://b.test"}, "origin_not_allowed"),
        ({"cors_origin": "https://a.test"}, {"Origin": "https://a.test"}, None),
        ({"cors_origin": "*"}, {"Origin": "https://b.test"}, None),
        ({}, {"Host": "a.test:8000"}, "host_not_allowed"),
        ({}, {"Host": "127.0.0.1.a.test"}, "host_not_allowed"),
        ({}, {"Host": "192.0.2.1"}, "host_not_allowed"),
        ({}, {"Host": "LocalHost:8000"}, None),
        ({}, {"Host": "[::1]:8000"}, None),
        ({}, {"Host": "[::1]"}, None),
        ({"allow_host": ["A.test"]}, {"Host": "a.test:8000"}, None),
        ({"allow_host": ["a.test"]}, {"Host": "b.test"}, "host_not_allowed"),
        ({"allow_host": "*"}, {"Host": "b.test"}, None),
        ({"api_key": "key"}, {"Host": "a.test"}, None),
    ],
)
def test_only_allowed_origins_and_hosts_are_answered(model, options, headers, code):
    with TestClient(create_app(model, "tiny", **options), "http://127.0.0.1") as client:  # within this process
        reply = client.post("/v1/completions", json={"prompt": "a"}, headers=headers | {"Authorization": "Bearer key"})
    assert (reply.status_code, reply.json().get("error", {}).get("code")) == (403 if code else 200, code)


def test_off_the_loopback_it_needs_a_key_or_a_flag(folder, model, run, monkeypatch):
    public, server = mock.MagicMock(), mock.Mock()  # nothing listens
    public.__enter__.return_value.getsockname.return_value = ("192.0.2.1", 8000)
    monkeypatch.setattr(listener, "listen", lambda host, port: public)
    monkeypatch.setattr(listener, "DrainingServer", server)
    monkeypatch.setattr(listener, "create_app", lambda model, *names, **options: options)
    monkeypatch.delenv("CASTREF_API_KEY", raising=False)
    command = ("serve", "--model", folder, "--device", "cpu", "--host", "192.0.2.1")
    assert "give --api-key, or --no-api-key" in run(*command, status=1)[1]
    monkeypatch.setenv("CASTREF_API_KEY", "secret")
    run(*command)
    run(*command, "--no-api-key", "--allow-host", "a.test")
    assert [call.args[0] for call in server.call_args_list] == [{"api_key": "secret"}, {"allow_host": ["a.test"]}]
    with pytest.raises(castref.CastrefError, match="no scheme, port or path"):
        create_app(model, "tiny", allow_host="a.test:8000")


def opened(client, data=b""):
    """A connection with a small receive buffer, which has sent ``data``."""
    connection = socket.socket()
    connection.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
    connection.settimeout(60)
    connection.connect(("127.0.0.1", client.base_url.port))
    connection.sendall(data)
    return connection


def post(body, missing=0):
    data = json.dumps(body).encode()
    return (
        b"POST /v1/completions HTTP/1.1\r\nHost: localhost\r\nContent-Length: %d\r\n\r\n" % (len(data) + missing) + data
    )


def is_hung_up(connection):
    with suppress(ConnectionResetError):
        return connection.recv(1) == b""
    return True


def test_a_stalled_request_is_hung_up_on_but_not_one_that_waits_for_the_model(model, monkeypatch):
    decode, go_on = model.decoder.decode, threading.Event()
    monkeypatch.setattr(model.decoder, "decode", lambda *batch: (go_on.wait(60), decode(*batch))[1])
    monkeypatch.setattr(listener, "_CLIENT_SECONDS", 1)
    with serving(model) as client, opened(client, post(LONG)) as patient:
        with ExitStack() as stack:
            stack.callback(go_on.set)
            stalled = [stack.enter_context(opened(client, data)) for data in (b"", b"POST /v1", post(LONG, missing=1))]
            assert all(map(is_hung_up, stalled))
        assert patient.recv(12) == b"HTTP/1.1 200"


@pytest.mark.parametrize("stream", [False, True])
def test_an_unread_reply_keeps_its_place_in_the_queue_until_it_is_hung_up_on(model, monkeypatch, stream):
    body = {"prompt": [[5] * 200] * 4, "max_tokens": 0, "echo": True, "logprobs": 20, "stream": stream}
    with running(model, batch=1, queue=0) as (server, client):
        wait_until(lambda: server.started)
        server.servers[0].sockets[0].setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 4096)
        with opened(client, post(body)) as unread:
            assert unread.recv(12) == b"HTTP/1.1 200"
            wait_for(client, running=0, waiting=0)
            assert ask(client, {"prompt": "a"})[0] == 429
            monkeypatch.setattr(listener, "_CLIENT_SECONDS", 0.5)
            taken = 0
            with suppress(ConnectionResetError):  # read on until the next piece is written, which has the shorter time
                while taken < 100_000 and (data := unread.recv(4096)):
                    taken += len(data)
            wait_until(lambda: ask(client, {"prompt": "a"})[0] == 200)


def test_beyond_the_limit_of_connections_the_oldest_idle_one_goes(model, monkeypatch):
    monkeypatch.setattr(listener, "_SPARE_CONNECTIONS", 3)
    monkeypatch.setattr(listener, "_CLIENT_SECONDS", 600)
    with running(model, batch=1, queue=0) as (server, client), ExitStack() as stack:
        idle = [stack.enter_context(opened(client)) for _ in range(40)]
        assert all(map(is_hung_up, idle[:36]))
        assert (ask(client, {"prompt": "a"})[0], len(server.server_state.connections) <= 4) == (200, True)


def test_large_uploads_are_limited_in_number_and_hold_up_no_small_one(model, monkeypatch):
    monkeypatch.setattr("castref.interop.server.app._MAX_LARGE_BODIES", 1)
    large = {"prompt": "a", "metadata": "b" * 70_000}
    with running(model) as (server, client):
        with opened(client, post(large, missing=1)):
            wait_until(lambda: server.config.app.state.service._large_bodies)
            assert [ask(client, large)[0], ask(client, {"prompt": "a"})[0]] == [429, 200]
        wait_until(lambda: ask(client, large)[0] == 200)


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
    own = listen("127.0.0.1", 0)
    with own, socket.create_connection(own.getsockname()), own.accept()[0] as accepted:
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
    killed = sys.platform == "win32"  # where `terminate` leaves no time to flush the log
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as child:
        try:
            line = next(line for line in child.stderr if line.startswith("serving"))
            port = int(line.partition("http://127.0.0.1:")[2].partition("/")[0])
            with connect(port) as client:
                assert client.completions.create(model=folder.name, prompt="a").usage.prompt_tokens == 1
            assert "give another --host or --port" in run("serve", "--model", folder, "--port", port, status=1)[1]
            log = [next(child.stderr)] if killed else []
        finally:
            child.terminate()
        log += child.stderr
        assert [line.split()[1:5] for line in log] == [["127.0.0.1", "POST", "/v1/completions", "200"]]
        assert child.wait() == (1 if killed else -signal.SIGTERM)
    monkeypatch.setitem(sys.modules, "uvicorn", None)
    message = run("serve", "--model", folder, status=1)[1]
    assert "`pip install '.[serve]'` in castref's checkout" in message
    assert "`pip install 'castref[serve] @ git+URL'`" in message
