"""A server on a loopback port of its own, and ways to call it."""

import http.client
import json
import threading
import time
from contextlib import closing, contextmanager

import openai

from castref.interop.server import create_app
from castref.interop.server.listener import DrainingServer, listen

HELLO = [{"role": "user", "content": "Héllo"}]
LONG = {"prompt": "a", "max_tokens": 300, "ignore_eos": True}


@contextmanager
def running(model, shutdown_seconds=5, **options):
    server = DrainingServer(create_app(model, "tiny", **options), shutdown_seconds)
    with listen("127.0.0.1", 0) as listener:
        thread = threading.Thread(target=server.run, args=([listener],))
        thread.start()
        try:
            with connect(listener.getsockname()[1]) as client:
                yield server, client
        finally:
            server.should_exit = True
            thread.join()


@contextmanager
def serving(model, **options):
    with running(model, **options) as (_, client):
        yield client


def connect(port):
    direct = openai.DefaultHttpxClient(trust_env=False)
    return openai.OpenAI(base_url=f"http://127.0.0.1:{port}/v1", api_key="key", max_retries=0, http_client=direct)


def send(client, body=None, path="/v1/completions", method=None, **options):
    connection = http.client.HTTPConnection("127.0.0.1", client.base_url.port, timeout=60)
    body = json.dumps(body) if isinstance(body, dict) else body
    connection.request(method or ("GET" if body is None else "POST"), path, body, **options)
    return closing(connection)


def ask(client, *arguments, **options):
    with send(client, *arguments, **options) as connection:
        response = connection.getresponse()
        return response.status, json.loads(response.read())


def wait_until(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.005)


def wait_for(client, running, waiting):
    wait_until(lambda: ask(client, path="/health")[1] == {"status": "ok", "running": running, "waiting": waiting})
