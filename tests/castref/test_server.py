"""The server, through the official client, on a loopback port of its own."""

import http.client
import json
import socket
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, contextmanager

import numpy as np
import openai
import pytest
import uvicorn

import castref
import tiny
from castref.interop.scheduler import Job, Scheduler
from castref.interop.server import create_app
from castref.text.generation import Completion
from castref_engine.checkpoint.sources import open_checkpoint
from castref_gpu.decoder import CudaDecoder

pytestmark = pytest.mark.filterwarnings("ignore:deprecated:DeprecationWarning")  # the client, of /completions

HELLO = [{"role": "user", "content": "Héllo"}]
LONG = {"prompt": "a", "max_tokens": 300, "ignore_eos": True}


@pytest.fixture(scope="module")
def model(folder):
    return castref.load(folder, "cpu", threads=1)


@contextmanager
def serving(model, **options):
    server = uvicorn.Server(uvicorn.Config(create_app(model, "tiny", **options), log_level="critical"))
    with socket.create_server(("127.0.0.1", 0)) as listener:
        thread = threading.Thread(target=server.run, args=([listener],))
        thread.start()
        try:
            with connect(listener.getsockname()[1]) as client:
                yield client
        finally:
            server.should_exit = True
            thread.join()


def connect(port):
    direct = openai.DefaultHttpxClient(trust_env=False)
    return openai.OpenAI(base_url=f"http://127.0.0.1:{port}/v1", api_key="key", max_retries=0, http_client=direct)


@pytest.fixture(scope="module")
def client(model):
    with serving(model, max_body=20_000) as client:
        yield client


def send(client, body=None, path="/v1/completions", **options):
    connection = http.client.HTTPConnection("127.0.0.1", client.base_url.port, timeout=60)
    body = json.dumps(body) if isinstance(body, dict) else body
    connection.request("GET" if body is None else "POST", path, body, **options)
    return closing(connection)


def ask(client, *arguments, **options):
    with send(client, *arguments, **options) as connection:
        response = connection.getresponse()
        return response.status, json.loads(response.read())


def wait_for(client, running, waiting):
    deadline = time.monotonic() + 60
    while ask(client, path="/health")[1] != {"status": "ok", "running": running, "waiting": waiting}:
        assert time.monotonic() < deadline
        time.sleep(0.005)


def test_a_completion_is_what_the_library_generates(client, model):
    assert [entry.id for entry in client.models.list()] == [client.models.retrieve("tiny").id] == ["tiny"]
    options = {"prompt": "the star", "max_tokens": 30, "temperature": 0.9, "top_p": 0.9, "seed": 4}
    expected = model.stream(**options)
    text, reply = "".join(expected), client.completions.create(model="tiny", **options)
    assert (reply.choices[0].text, reply.choices[0].finish_reason) == (text, expected.finish_reason)
    assert (reply.usage.prompt_tokens, reply.usage.total_tokens) == (8, 8 + len(expected.tokens))
    stop = text[7:10]
    chunks = list(client.completions.create(model="tiny", stream=True, stop=[stop], **options))
    assert "".join(chunk.choices[0].text for chunk in chunks) == text.partition(stop)[0]
    assert [chunk.choices[0].finish_reason for chunk in chunks] == [None] * (len(chunks) - 1) + ["stop"]
    assert client.completions.create(model="tiny", **options | {"prompt": expected.prompt}).choices[0].text == text


def test_a_chat_whole_and_streamed(client, model):
    options = {"model": "tiny", "max_completion_tokens": 12, "temperature": 0}
    reply = client.chat.completions.create(messages=HELLO, **options)
    assert reply.choices[0].message.content == model.generate(HELLO, max_tokens=12, temperature=0)
    parts = [{"role": "user", "content": [{"type": "text", "text": "Hé"}, {"type": "text", "text": "llo"}]}]
    *chunks, last = client.chat.completions.create(
        messages=parts, stream=True, stream_options={"include_usage": True}, **options
    )
    assert "".join(chunk.choices[0].delta.content for chunk in chunks) == reply.choices[0].message.content
    assert (chunks[0].choices[0].delta.role, last.usage.total_tokens) == ("assistant", reply.usage.total_tokens)
    again = client.chat.completions.create(messages=[*HELLO, reply.choices[0].message, *HELLO], **options)
    assert again.usage.prompt_tokens_details.cached_tokens >= reply.usage.prompt_tokens


def test_logprobs_are_the_model_s(client, model):
    expected = model.stream(HELLO, max_tokens=20, seed=2, temperature=1, ignore_eos=True)
    text, logits = "".join(expected), model.logits(expected.prompt + expected.tokens)[-21:-1, :258].astype(float)
    logits -= np.logaddexp.reduce(logits, axis=1, keepdims=True)
    options = {"model": "tiny", "max_tokens": 20, "seed": 2, "extra_body": {"ignore_eos": True}}
    chat = client.chat.completions.create(messages=HELLO, logprobs=True, top_logprobs=3, **options).choices[0].logprobs
    assert [entry.logprob for entry in chat.content] == pytest.approx(logits[range(20), expected.tokens])
    assert [best.logprob for best in chat.content[5].top_logprobs] == pytest.approx(np.sort(logits[5])[:-4:-1])
    assert bytes(byte for entry in chat.content for byte in entry.bytes).decode(errors="replace") == text
    plain = client.completions.create(prompt=expected.prompt, logprobs=0, **options).choices[0].logprobs
    assert plain.token_logprobs == [entry.logprob for entry in chat.content]


@pytest.mark.parametrize(
    ("changes", "status", "param"),
    [
        ({"n": 2}, 400, "n"),
        ({"frequency_penalty": 0.5}, 400, "frequency_penalty"),
        ({"echo": True}, 400, "echo"),
        ({"made_up": 1}, 400, "made_up"),
        ({"model": "other"}, 404, "model"),
        ({"prompt": ["two", "prompts"]}, 400, "prompt"),
        ({"prompt": [1, 258]}, 400, "prompt"),
        ({"prompt": "\ud800"}, 400, "prompt"),
        ({"prompt": "a" * 400}, 400, "prompt"),
        ({"temperature": float("nan")}, 400, "temperature"),
        ({"temperature": 10**400}, 400, "temperature"),
        ({"max_tokens": "9"}, 400, "max_tokens"),
        ({"logprobs": 21}, 400, "logprobs"),
        ({"stream": "yes"}, 400, "stream"),
        ({"stop": [1]}, 400, "stop"),
        ({"prompt": "a" * 20_000}, 413, None),
    ],
)
def test_what_cannot_be_honoured_is_refused_by_name(client, changes, status, param):
    assert ask(client, {"prompt": "a", "n": 1, "presence_penalty": 0.0, "logit_bias": None})[0] == 200
    found, body = ask(client, {"prompt": "a"} | changes)
    assert (found, body["error"]["param"], body["error"]["type"]) == (status, param, "invalid_request_error")


def test_other_errors_have_openai_s_shape(client):
    for messages in ([], [{"role": "tool", "content": "x"}], [{"role": "user", "content": [{"type": "image_url"}]}]):
        with pytest.raises(openai.BadRequestError) as error:
            client.chat.completions.create(model="tiny", messages=messages)
        assert error.value.param == "messages"
    replies = [ask(client, b"[" * 9000), ask(client, path="/v2"), ask(client), ask(client, iter([b" " * 9000] * 3))]
    assert [(status, set(body)) for status, body in replies] == [(status, {"error"}) for status in (400, 404, 405, 413)]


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


def test_a_reused_prefix_changes_no_bit_on_cuda(runtime, model, folder, monkeypatch):
    monkeypatch.setattr(CudaDecoder, "chunk", 4)
    decoder = CudaDecoder(open_checkpoint(folder), runtime=runtime)

    def last_of(*prompts):
        with closing(Scheduler(decoder, 1, 1)) as scheduler:
            for prompt in prompts:
                tokens, done = [], threading.Semaphore(0)

                def deliver(token, tokens=tokens, done=done):
                    tokens.append(token)
                    done.release()

                scheduler.submit(job := Job(Completion(model.tokenizer, prompt, 99, max_tokens=1, seed=0), 5, deliver))
                assert done.acquire(timeout=120)
        return tokens[0].logprobs, job.cached_tokens

    assert last_of([*range(7), 99], [*range(9)]) == (last_of([*range(9)])[0], 4)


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
    monkeypatch.setitem(sys.modules, "uvicorn", None)
    message = run("serve", "--model", folder, status=1)[1]
    assert "`pip install '.[serve]'` in castref's checkout" in message
    assert "`pip install 'castref[serve] @ git+URL'`" in message
