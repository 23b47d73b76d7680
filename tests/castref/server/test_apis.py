"""OpenAI's Responses and Anthropic's Messages, through their own clients, whose types check each reply."""

import json
from contextlib import contextmanager
from unittest import mock

import anthropic
import openai
import pydantic
import pytest
from openai.types.responses import Response, ResponseStreamEvent

import castref
from castref.interop.server.apis.messages import MESSAGES
from castref.interop.server.apis.responses import RESPONSES
from castref.interop.server.protocol import ChatBody
from serving import HELLO, ask, send, serving

CITY = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
FUNCTION = {"name": "weather", "description": "Looks.", "parameters": CITY}
OPENAI_TOOLS = [{"type": "function"} | FUNCTION]
CLAUDE_TOOLS = [{"name": "weather", "description": "Looks.", "input_schema": CITY}]
CALL = '<tool_call>{"name": "weather", "arguments": {"city": "é"}}</tool_call>'
SCRIPT = f"<think>hm</think>So.{CALL}{CALL}"
THINKING = {"type": "enabled", "budget_tokens": 1024}
ASKED = {"model": "claude", "max_tokens": 300, "messages": HELLO}


@contextmanager
def claude(client, api_key="key"):
    # The client would set these on its sockets, and Wine 8 refuses them.
    with mock.patch.multiple("socket", create=True, TCP_KEEPCNT=None, TCP_KEEPIDLE=None, TCP_KEEPINTVL=None):
        url, direct = f"http://127.0.0.1:{client.base_url.port}", anthropic.DefaultHttpxClient(trust_env=False)
    with anthropic.Anthropic(base_url=url, api_key=api_key, max_retries=0, http_client=direct) as theirs:
        yield theirs


def events_of(client, path, body):
    with send(client, body | {"stream": True}, path) as connection:
        lines = connection.getresponse().read().decode().split("\n")
    events = [json.loads(line.removeprefix("data: ")) for line in lines[1::3]]
    assert lines[:-1:3] == [f"event: {event['type']}" for event in events]
    return events


def response_parts(response):
    Response.model_validate(response.to_dict(warnings=False))
    return [
        (item.name, item.arguments) if item.type == "function_call" else (item.type, item.content[0].text)
        for item in response.output
    ]


def respond(client, **options):
    """A response, whose stream must give the same."""
    whole = client.responses.create(**{"model": "gpt", "input": "Hi"} | options)
    with client.responses.stream(**{"model": "gpt", "input": "Hi"} | options) as stream:
        events = list(stream)
    assert (events[-1].type, response_parts(events[-1].response)) == (f"response.{whole.status}", response_parts(whole))
    deltas = "".join(event.delta for event in events if event.type.endswith(".delta"))
    assert deltas == "".join(text for _, text in response_parts(whole))
    return whole


def message_parts(message):
    anthropic.types.Message.model_validate(message.to_dict(warnings=False))
    blocks = [getattr(block, {"tool_use": "input"}.get(block.type, block.type)) for block in message.content]
    return blocks, message.stop_reason, message.stop_sequence


def message(client, **options):
    with claude(client) as theirs:
        whole = theirs.messages.create(**ASKED | options)
        with theirs.messages.stream(**ASKED | options) as stream:
            streamed = stream.get_final_message()
    assert (message_parts(streamed), streamed.usage.output_tokens) == (message_parts(whole), whole.usage.output_tokens)
    return whole


def test_a_response_has_thinking_text_and_calls_and_is_taken_back(scripted):
    with scripted("hermes", SCRIPT) as client:
        first = respond(client, tools=OPENAI_TOOLS)
        assert response_parts(first) == [("reasoning", "hm"), ("message", "So."), *[("weather", '{"city": "é"}')] * 2]
        results = [{"type": "function_call_output", "call_id": c.call_id, "output": "rain"} for c in first.output[2:]]
        second = respond(client, tools=OPENAI_TOOLS, input=[*HELLO, *first.output, *results], max_output_tokens=6)
        events = events_of(client, "/v1/responses", {"input": "Hi", "tools": OPENAI_TOOLS})
    assert (second.status, second.incomplete_details.reason) == ("incomplete", "max_output_tokens")
    assert (second.output_text, second.output[-1].status) == ("So", "incomplete")
    assert (second.usage.output_tokens, second.usage.output_tokens_details.reasoning_tokens) == (6, 3)
    assert [event["sequence_number"] for event in events] == list(range(len(events)))
    pydantic.TypeAdapter(list[ResponseStreamEvent]).validate_python(events)


def test_a_message_has_thinking_text_and_calls_and_is_taken_back(scripted):
    with scripted("hermes", SCRIPT) as client, claude(client) as theirs:
        options = {"tools": CLAUDE_TOOLS, "thinking": THINKING}
        first = message(client, **options)
        assert message_parts(first) == (["hm", "So.", {"city": "é"}, {"city": "é"}], "tool_use", None)
        results = [{"type": "tool_result", "tool_use_id": block.id, "content": "rain"} for block in first.content[2:]]
        history = [*HELLO, {"role": "assistant", "content": first.content}, {"role": "user", "content": results}]
        second = message(client, messages=history, max_tokens=6, **options)
        counted = theirs.messages.count_tokens(model="claude", messages=history, **options).input_tokens
        cut = theirs.messages.create(**ASKED | options | {"max_tokens": 53})
        events = events_of(client, "/v1/messages", ASKED | options)
    assert message_parts(second) == (["hm", "So"], "max_tokens", None)
    assert counted == second.usage.input_tokens + second.usage.cache_read_input_tokens > second.usage.input_tokens
    assert message_parts(cut) == (["hm", "So.", {"city": "é"}], "max_tokens", None)
    pydantic.TypeAdapter(list[anthropic.types.RawMessageStreamEvent]).validate_python(events)


def test_each_api_switches_and_limits_thinking(scripted):
    with scripted("hermes", "<think>abcdef</think>g; h") as client:
        assert response_parts(respond(client, reasoning={"effort": "none"}))[0][0] == "message"
        assert respond(client, extra_body={"thinking_budget": 2}).output[0].content[0].text == "ab"
        assert [block.type for block in message(client).content] == ["text"]
        limited = message(client, thinking=THINKING | {"budget_tokens": 3}, stop_sequences=["b", ";"])
        assert message_parts(limited) == (["abc", "g"], "stop_sequence", ";")
        hidden = message(client, thinking={"type": "adaptive", "display": "omitted"})
        assert message_parts(hidden) == (["", "g; h"], "end_turn", None)


def test_each_api_forces_a_call_or_a_schema(client):
    class Answer(pydantic.BaseModel):
        good: bool

    schema, seeded = Answer.model_json_schema(), {"extra_body": {"seed": 0}}
    assert client.responses.parse(model="a", input="a", text_format=Answer, **seeded).output_parsed.good in (0, 1)
    format = {"format": {"type": "json_schema", "schema": schema}}
    Answer.model_validate_json(message(client, output_config=format, **seeded).content[0].text)


def test_a_namespace_names_its_calls_and_hosted_tools_are_left_out(scripted):
    tools = [{"type": "namespace", "name": "mcp", "description": "", "tools": OPENAI_TOOLS}, {"type": "web_search"}]
    warned = pytest.warns(castref.CastrefWarning, match="web_search.*left out")
    with scripted("hermes", CALL.replace("weather", "mcp.weather")) as client, warned:
        response = respond(client, tools=tools)
    assert (response.output[0].namespace, response.output[0].name, len(response.tools)) == ("mcp", "weather", 1)


def test_the_three_apis_give_one_conversation():
    call = {"id": "c", "function": {"name": "weather", "arguments": '{"city": "é"}'}}
    turn = {"role": "assistant", "content": "So.", "reasoning_content": "hm", "tool_calls": [call]}
    late = {"role": "system", "content": "Hurry."}
    messages = [{"role": "system", "content": "A\n\nB"}, *HELLO, turn]
    messages += [{"role": "tool", "tool_call_id": "c", "content": "rain"}, {"role": "user", "content": "And?"}, late]
    named = {"type": "function", "function": {"name": "weather"}}
    chat = ChatBody.parse({"messages": messages, "tools": [{"function": FUNCTION}], "tool_choice": named})

    items = [*HELLO, {"type": "reasoning", "summary": [], "content": [{"type": "reasoning_text", "text": "hm"}]}]
    items.append({"role": "assistant", "content": [{"type": "output_text", "text": "So.", "annotations": []}]})
    items.append({"type": "function_call", "call_id": "c"} | call["function"])
    items += [{"type": "function_call_output", "call_id": "c", "output": "rain"}, messages[-2], late]
    responses = {"instructions": "A\n\nB", "input": items, "tools": OPENAI_TOOLS, "store": False}
    responses |= {"tool_choice": {"type": "function", "name": "weather"}, "include": ["reasoning.encrypted_content"]}

    def text(words):
        return {"type": "text", "text": words, "cache_control": {"type": "ephemeral"}}

    said = [{"type": "thinking", "thinking": "hm", "signature": ""}, text("So.")]
    said.append({"type": "tool_use", "id": "c", "name": "weather", "input": {"city": "é"}})
    answered = [{"type": "tool_result", "tool_use_id": "c", "content": [text("rain")]}, text("And?")]
    turns = [*HELLO, {"role": "assistant", "content": said}, {"role": "user", "content": answered}, late]
    claude_s = {"system": [text("x-anthropic-billing-header: cch=1;"), text("A"), text("B")], "messages": turns}
    claude_s |= {"max_tokens": 1, "tools": CLAUDE_TOOLS, "tool_choice": {"type": "tool", "name": "weather"}}

    for body in (RESPONSES.read(responses)[0], MESSAGES.read(claude_s)[0]):
        assert [each.for_template() for each in body.messages] == [each.for_template() for each in chat.messages]
        assert (body.tools, body.tool_choice) == (chat.tools, chat.tool_choice)


def test_a_last_message_of_the_assistant_is_continued(client, model):
    messages = [*HELLO, {"role": "assistant", "content": "It is"}]
    expected = model.generate(
        messages, chat_template_kwargs={"continue_final_message": True}, max_tokens=9, seed=0, temperature=1
    )
    assert message(client, messages=messages, max_tokens=9, extra_body={"seed": 0}).content[0].text == expected


@pytest.mark.parametrize(
    ("options", "param", "reason"),
    [
        ({"store": True}, "store", "stores no"),
        ({"previous_response_id": "resp_1"}, "previous_response_id", "stores no"),
        ({"conversation": "conv_1"}, "conversation", "stores no"),
        ({"input": [{"type": "item_reference", "id": "msg_1"}]}, "input", "stores no"),
        ({"input": [{"role": "user", "content": [{"type": "input_image"}]}]}, "input", "input_image"),
        ({"tools": [{"type": "custom", "name": "f"}]}, "tools", "custom"),
        ({"truncation": "auto"}, "truncation", "disabled"),
        ({"temperature": 3}, "temperature", "2"),
    ],
)
def test_a_response_that_cannot_be_given_is_refused(client, options, param, reason):
    with pytest.raises(openai.BadRequestError, match=reason) as error:
        client.responses.create(**{"model": "a", "input": "a"} | options)
    assert error.value.param == param


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ({"container": "c"}, "container"),
        ({"messages": [{"role": "user", "content": [{"type": "image"}]}]}, "image"),
        ({"messages": [{"role": "user", "content": [{"type": "tool_use", "id": "a", "name": "f"}]}]}, "tool_use"),
        ({"tools": [{"type": "web_search_20250305", "name": "web_search"}]}, "web_search_2025"),
        ({"stop_sequences": [""]}, "stop_sequences"),
        ({"system": "a" * 400}, "prompt is too long"),
    ],
)
def test_a_message_that_cannot_be_given_is_refused_in_anthropic_s_shape(client, options, reason):
    with claude(client) as theirs, pytest.raises(anthropic.BadRequestError, match=reason) as error:
        theirs.messages.create(**ASKED | options)
    assert (error.value.body["type"], error.value.body["error"]["type"]) == ("error", "invalid_request_error")


def test_a_stream_that_fails_says_so(client):
    schema = {"type": "array", "items": {"type": "string", "pattern": "^abc$", "maxLength": 2}, "minItems": 1}
    format = {"format": {"type": "json_schema", "name": "a", "schema": schema}}
    last = events_of(client, "/v1/responses", {"input": "a", "text": format})[-1]
    assert (last["type"], "cannot be enforced" in last["response"]["error"]["message"]) == ("response.failed", True)
    with pytest.raises(anthropic.APIStatusError, match="cannot be enforced"), claude(client) as theirs:
        list(theirs.messages.create(**ASKED, output_config=format, stream=True))


@pytest.mark.parametrize("path", ["/v1/responses", "/v1/messages", "/v1/messages/count_tokens"])
def test_host_origin_and_key_rules_hold(client, model, path):
    body = {"/v1/responses": {"input": "a", "max_output_tokens": 1}, "/v1/messages": ASKED | {"max_tokens": 1}}
    body = body.get(path, {"messages": HELLO})
    strangers = [{"Host": "a.test"}, {"Origin": "https://a.test"}]
    assert [ask(client, body, path, headers=headers)[0] for headers in [{}, *strangers]] == [200, 403, 403]
    keys = [{"x-api-key": "key"}, {"Authorization": "Bearer key"}, {"x-api-key": "other"}, {}]
    with serving(model, api_key="key") as guarded:
        assert [ask(guarded, body, path, headers=headers)[0] for headers in keys] == [200, 200, 401, 401]


def test_an_unknown_route_lists_the_real_ones(client):
    status, reply = ask(client, {}, "/chat/completions")
    assert (status, "POST /v1/chat/completions, POST /v1/responses" in reply["error"]["message"]) == (404, True)
    with pytest.raises(openai.NotFoundError, match="stores no"):
        client.responses.retrieve("resp_1")


def test_fields_of_other_servers_that_cannot_change_the_answer_are_accepted(client):
    body = {"messages": HELLO, "max_tokens": 5, "seed": 0}
    others = {"timings_per_token": True, "mirostat_tau": 5, "dry_base": 1.75, "repeat_last_n": 64, "min_keep": 0}
    assert (
        ask(client, body | others, "/v1/chat/completions")[1]["choices"]
        == ask(client, body, "/v1/chat/completions")[1]["choices"]
    )
    assert ask(client, body | others | {"repeat_penalty": 1.1}, "/v1/chat/completions")[0] == 400
