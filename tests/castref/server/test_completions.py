"""The fields of a request, through the official client."""

import json

import numpy as np
import openai
import pytest

from castref.text.conversation import Conversation
from castref_engine import sampling
from serving import HELLO, ask, serving

pytestmark = pytest.mark.filterwarnings("ignore:deprecated:DeprecationWarning")  # the client, of /completions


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
    chat = [{"role": "user", "content": "a" * 64}]
    first = client.chat.completions.create(messages=chat, **options)
    again = client.chat.completions.create(messages=[*chat, first.choices[0].message, *HELLO], **options)
    assert again.usage.prompt_tokens_details.cached_tokens >= 64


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
        ({"n": 129}, 400, "n"),
        ({"n": 2, "best_of": 3}, 400, "best_of"),
        ({"n": 65, "prompt": ["a", "b"]}, 400, "prompt"),
        ({"n": 128, "logprobs": 20, "max_tokens": 300}, 400, "logprobs"),
        ({"frequency_penalty": 2.5}, 400, "frequency_penalty"),
        ({"logit_bias": {"258": 1}}, 400, "logit_bias"),
        ({"logit_bias": {"word": 1}}, 400, "logit_bias"),
        ({"logit_bias": {"3": 101}}, 400, "logit_bias"),
        ({"echo": 1}, 400, "echo"),
        ({"suffix": "b"}, 400, "suffix"),
        ({"modalities": ["text", "audio"]}, 400, "modalities"),
        ({"stream_options": {"continuous_usage_stats": True}}, 400, "stream_options"),
        ({"max_tokens": 3, "n_predict": 4}, 400, "max_tokens"),
        ({"response_format": {"type": "json_object"}, "ignore_eos": True}, 400, "ignore_eos"),
        ({"made_up": 1}, 400, "made_up"),
        ({"prompt": ["text", 1]}, 400, "prompt"),
        ({"prompt": [1, 258]}, 400, "prompt"),
        ({"prompt": "\ud800"}, 400, "prompt"),
        ({"prompt": "a" * 400}, 400, "prompt"),
        ({"temperature": float("nan")}, 400, "temperature"),
        ({"temperature": 10**400}, 400, "temperature"),
        ({"max_tokens": "9"}, 400, "max_tokens"),
        ({"logprobs": 21}, 400, "logprobs"),
        ({"stream": "yes"}, 400, "stream"),
        ({"stop": [1]}, 400, "stop"),
        ({"stop": ["a"] * 17}, 400, "stop"),
        ({"stop": ""}, 400, "stop"),
        ({"seed": True}, 400, "seed"),
        ({"prompt": None}, 400, "prompt"),
        ({"prompt": []}, 400, "prompt"),
        ({"cache_prompt": "no"}, 400, "cache_prompt"),
        ({"prompt": "a" * 20_000}, 413, None),
    ],
)
def test_what_cannot_be_honoured_is_refused_by_name(client, changes, status, param):
    assert ask(client, {"prompt": "a", "n": 1, "presence_penalty": 0.0, "logit_bias": None})[0] == 200
    found, body = ask(client, {"prompt": "a"} | changes)
    assert (found, body["error"]["param"], body["error"]["type"]) == (status, param, "invalid_request_error")


def test_other_errors_have_openai_s_shape(client):
    for messages in ([], [{"role": "judge", "content": "x"}], [{"role": "user", "content": [{"type": "image_url"}]}]):
        with pytest.raises(openai.BadRequestError) as error:
            client.chat.completions.create(model="tiny", messages=messages)
        assert error.value.param == "messages"
    replies = [ask(client, b"[" * 9000), ask(client, path="/v2"), ask(client), ask(client, iter([b" " * 9000] * 3))]
    assert [(status, set(body)) for status, body in replies] == [(status, {"error"}) for status in (400, 404, 405, 413)]


def test_fields_that_cannot_change_an_answer_are_accepted(client):
    body = {"messages": HELLO, "seed": 1, "max_tokens": 9}
    more = {"metadata": {"a": "b"}, "service_tier": "flex", "modalities": ["text"], "top_k": -1, "tool_choice": "auto"}
    more |= {"store": True, "user": "u", "parallel_tool_calls": False, "tools": [], "reasoning_effort": "high"}
    more |= {"stream_options": {"include_obfuscation": False}, "cache_prompt": True, "n_predict": 9, "best_of": 1}
    more |= {"messages": [HELLO[0] | {"name": "Ann"}], "response_format": {"type": "text"}}
    plain, full = (ask(client, each, "/v1/chat/completions")[1]["choices"] for each in (body, body | more))
    assert plain == full


def test_any_model_name_is_answered(client):
    assert client.completions.create(model="gpt-4o", prompt="a").model == client.models.retrieve("a/b").id == "tiny"


@pytest.mark.parametrize(
    "option",
    [{"frequency_penalty": 1.5}, {"presence_penalty": -2}, {"logit_bias": {"7": 9}}, {"repetition_penalty": 3}],
)
def test_penalties_and_biases_reach_every_front_end(client, model, folder, run, option):
    plain = {"max_tokens": 40, "temperature": 0.3, "seed": 0}
    expected = model.generate(HELLO, **plain, **option)
    assert expected != model.generate(HELLO, **plain)
    reply = client.chat.completions.create(model="tiny", messages=HELLO, extra_body=option, **plain)
    assert reply.choices[0].message.content == expected
    assert "".join(Conversation(model, **plain, **option).say("Héllo")) == expected
    flags = [f"--{key.replace('_', '-')}={json.dumps(value)}" for key, value in (plain | option).items()]
    assert run("generate", "--model", folder, "--chat", "--prompt", "Héllo", *flags, "--json")["text"] == expected


def test_each_choice_of_each_prompt_is_what_it_would_be_alone(client, model):
    prompts, options = ["the star " * 9, "a river"], {"max_tokens": 12, "temperature": 1}
    alone = [model.stream(prompt, seed=5 + index, **options) for prompt in prompts for index in range(3)]
    expected = ["".join(each) for each in alone]
    reply = client.completions.create(model="tiny", prompt=prompts, n=3, seed=5, **options)
    assert [(choice.index, choice.text) for choice in reply.choices] == list(enumerate(expected))
    assert len(set(expected)) == 6
    assert (reply.usage.prompt_tokens, reply.usage.completion_tokens) == (88, sum(len(each.tokens) for each in alone))
    streamed = [""] * 6
    ids = [model.encode(prompt) for prompt in prompts]
    for chunk in client.completions.create(model="tiny", prompt=ids, n=3, seed=5, stream=True, **options):
        streamed[chunk.choices[0].index] += chunk.choices[0].text
    assert streamed == expected
    with client.chat.completions.stream(model="tiny", messages=HELLO, n=2, seed=5, **options) as stream:
        stream.until_done()
        chats = [choice.message.content for choice in stream.current_completion_snapshot.choices]
    assert chats == [model.generate(HELLO, seed=seed, **options) for seed in (5, 6)]


@pytest.mark.parametrize("max_tokens", [0, 2])
def test_echo_scores_the_prompt_even_if_it_is_cached(client, model, max_tokens):
    text = "café " + "the star runs " * 10  # several chunks
    options = {"model": "tiny", "prompt": text, "max_tokens": max_tokens, "temperature": 0}
    plain = client.completions.create(**options).choices[0]
    choice = client.completions.create(echo=True, logprobs=2, **options).choices[0]
    assert (choice.text, choice.finish_reason) == (text + plain.text, "length")
    ids = model.encode(text)
    logits = model.logits(ids)[:-1, :258].astype(float)
    logits -= np.logaddexp.reduce(logits, axis=1, keepdims=True)
    found = choice.logprobs
    assert (found.token_logprobs[0], found.top_logprobs[0], len(found.tokens)) == (None, None, len(ids) + max_tokens)
    assert found.token_logprobs[1 : len(ids)] == pytest.approx(logits[range(len(logits)), ids[1:]], abs=1e-5)
    assert [max(best.values()) for best in found.top_logprobs[1 : len(ids)]] == pytest.approx(logits.max(1), abs=1e-5)
    assert [text[offset] for offset in found.text_offset[5 : len(ids)]] == found.tokens[5 : len(ids)]
    chunks = list(client.completions.create(echo=True, logprobs=2, stream=True, **options))
    assert [value for chunk in chunks for value in chunk.choices[0].logprobs.token_logprobs] == found.token_logprobs


def test_a_huge_prompt_is_refused_without_being_tokenised_whole(model, monkeypatch):
    sizes, encode = [], model.tokenizer._encode_rendered
    monkeypatch.setattr(model.tokenizer, "_encode_rendered", lambda text: sizes.append(len(text)) or encode(text))
    monkeypatch.setattr(model.tokenizer, "encode", None)
    text = "a b " * 250_000
    with serving(model) as client:
        chat = ask(client, {"messages": [{"role": "user", "content": text}]}, "/v1/chat/completions")
        for status, body in (chat, ask(client, {"prompt": text}), ask(client, {"prompt": [1] * 250_000})):
            assert (status, body["error"]["code"]) == (400, "context_length_exceeded")
    assert 0 < sum(sizes) < 100_000


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"messages": [*HELLO, {"role": "user"}]}, "messages.1: a message of the user needs content"),
        ({"messages": [HELLO[0] | {"audio": "a"}]}, "messages.0: castref does not support 'audio' in a message of"),
        ({"messages": [{"role": "user", "content": [{"type": "image_url"}]}]}, "messages.0.content.0.type: Input"),
        ({"tools": [{"function": {"name": 3}}]}, "tools.0.function.name: Input should be a valid string; got 3"),
        ({"tool_choice": "any"}, "tool_choice: Input should be 'none', 'auto' or 'required'; got 'any'"),
    ],
)
def test_an_error_gives_the_path_to_the_fault(client, changes, message):
    assert ask(client, {"messages": HELLO} | changes, "/v1/chat/completions")[1]["error"]["message"].startswith(message)


def test_a_seed_of_minus_one_is_random_and_others_repeat(client):
    def texts(seed):
        body = {"prompt": "a", "n": 2, "max_tokens": 30, "temperature": 2, "ignore_eos": True, "seed": seed}
        return {choice["text"] for _ in range(2) for choice in ask(client, body)[1]["choices"]}

    assert [len(texts(seed)) for seed in (-1, -2, 0)] == [4, 2, 2]


def test_a_logit_bias_is_checked_once_for_all_choices(client, monkeypatch):
    checked, check = [], sampling.check_number
    monkeypatch.setattr(sampling, "check_number", lambda name, *rest: checked.append(name) or check(name, *rest))
    body = {"prompt": "a", "n": 16, "max_tokens": 1, "logit_bias": {"64": 100, "65": -1}}
    assert [choice["text"] for choice in ask(client, body)[1]["choices"]] == ["a"] * 16
    assert checked.count("a bias in logit_bias") == 2
