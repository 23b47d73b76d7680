"""Calls of tools and thinking, in each family's format. The templates are small ones with those families' marks."""

import json

import jsonschema
import openai
import pytest

import tiny
from castref.interop.server.protocol import ChatBody
from castref.interop.server.requests import Defaults, prepare
from castref.text.replies.xml import xml_arguments
from chat_cases import FAMILIES, load_family
from serving import HELLO, serving

CITY = {"type": "string", "maxLength": 9}
DAYS = {"type": "integer", "minimum": 1, "maximum": 12}
WEATHER = {"type": "object", "properties": {"city": CITY, "days": DAYS}, "required": ["city"]}
TOOLS = [
    {"type": "function", "function": {"name": "weather", "description": "Looks outside.", "parameters": WEATHER}},
    {"type": "function", "function": {"name": "time"}},
]
SCHEMAS = {"weather": WEATHER, "time": {"const": {}}}
FIRST, SECOND = '{"name": "weather", "arguments": {"city": "}\\"é", "days": 2}}', '{"name": "time", "arguments": {}}'
CALLS = [("weather", {"city": '}"é', "days": 2}), ("time", {})]
XML = "<function=weather>\n<parameter=city>\n12\n</parameter>\n<parameter=days>\n2\n</parameter>\n</function>"
XML_CALLS = [("weather", {"city": "12", "days": 2})]
OPENINGS = ("<think>", "[THINK]", "<|channel>")
BACKWARDS = r'{"arguments": {"days": 2, "city": "}\"\u00e9"}, "name": "weather"}'


def both_ways(client, **options):
    """The reply's thinking, content, calls and end, which its stream must give too."""

    def parts(choice):
        message = choice.message
        calls = [(call.function.name, json.loads(call.function.arguments)) for call in message.tool_calls or []]
        assert len({call.id for call in message.tool_calls or []}) == len(calls)
        return getattr(message, "reasoning_content", None), message.content or None, calls, choice.finish_reason

    options = {"model": "tiny", "messages": HELLO, "seed": 0} | options
    whole = parts(client.chat.completions.create(**options).choices[0])
    with client.chat.completions.stream(**options) as stream:
        stream.until_done()
        assert parts(stream.current_completion_snapshot.choices[0]) == whole
    return whole


@pytest.mark.parametrize(
    ("family", "text", "thinking", "content", "calls"),
    [
        ("hermes", f"<tool_call>\n{FIRST}\n</tool_call>\n<tool_call>\n{SECOND}\n</tool_call>", None, None, CALLS),
        ("hermes", f"<think>\nhm\n</think>\n\nSo <t\n<tool_call>{FIRST}</tool_call>", "hm", "So <t", CALLS[:1]),
        ("spelled", f"<think>a <tool_call></think>\n<tool_call>{SECOND}</tool_call>", "a <tool_call>", None, CALLS[1:]),
        ("hermes", f"{FIRST} <tool ", None, f"{FIRST} <tool ", []),
        ("coder", f"Ok.\n<tool_call>\n{XML}\n</tool_call>", None, "Ok.", XML_CALLS),
        ("mistral", f'[TOOL_CALLS] [{FIRST[:-1]}, "id": "a1"}}, {SECOND}]', None, None, CALLS),
        ("mistral", "[1] is all", None, "[1] is all", []),
        ("named", '[THINK]x[/THINK][TOOL_CALLS]weather[ARGS]{"city": "a"}', "x", None, [("weather", {"city": "a"})]),
        ("named", "[TOOL_CALLS]time[CALL_ID]a1[ARGS]{}[TOOL_CALLS]time[ARGS]{}", None, None, CALLS[1:] * 2),
        ("llama", FIRST.replace("arguments", "parameters"), None, None, CALLS[:1]),
        ("llama", '<|python_tag|>{"type": "function", "name": "time", "parameters": {}}', None, None, CALLS[1:]),
        ("llama", '{"names": 1}', None, '{"names": 1}', []),
        ("plain", '{"name": "Red Fox", "legs": 4}', None, '{"name": "Red Fox", "legs": 4}', []),
        ("llama", '{"name": "time", "zone": 1}', None, '{"name": "time", "zone": 1}', []),
        ("plain", f"{FIRST}\n{SECOND}\n</tool_call>", None, None, CALLS),
        ("hermes", "Type <code>a in <tool_call> tags", None, "Type <code>a in <tool_call> tags", []),
        ("hermes", f"A<tool_call>{FIRST}</tool_call>\nB\n<tool_call>{SECOND}</tool_call>", None, "A\n\nB", CALLS),
        ("hermes", f"<tool_call>\n{BACKWARDS}\n</tool_call>", None, None, CALLS[:1]),
        ("hermes", '<tool_call>{"name": "time"}</tool_call>', None, None, CALLS[1:]),
        ("coder", XML, None, None, XML_CALLS),
        (
            "coder",
            f"<tool_call>{XML.replace('</parameter>', '')}</tool_call>".replace("\n\n", "\n"),
            None,
            None,
            XML_CALLS,
        ),
        ("coder", f"<tool_call>\n{XML.removesuffix('</function>')}</tool_call>", None, None, XML_CALLS),
        ("coder", f"<tool_call>\n{FIRST}\n</tool_call>", None, None, CALLS[:1]),
        ("coder", "<function=other> is none", None, "<function=other> is none", []),
        ("granite", f"<|tool_call|>[{FIRST}, {SECOND}]", None, None, CALLS),
        ("granite", f"[{FIRST}]", None, None, CALLS[:1]),
        ("mistral", f"[TOOL_CALLS]{FIRST}", None, None, CALLS[:1]),
        ("plain", f"\n{FIRST}", None, None, CALLS[:1]),
        ("plain", f"Yes: <tool_call>\n{SECOND}\n</tool_call>", None, "Yes:", CALLS[1:]),
    ],
)
def test_each_family_s_calls_are_read(scripted, family, text, thinking, content, calls):
    with scripted(family, text) as client:
        assert both_ways(client, tools=TOOLS) == (thinking, content, calls, "tool_calls" if calls else "stop")


@pytest.mark.parametrize("family", FAMILIES)
def test_a_required_or_named_call_fits_its_schema_whatever_the_model(tmp_path, family):
    model = load_family(tmp_path, family)
    no_thinking = {str(token): -100 for mark in OPENINGS if (token := model.tokenizer.token_id(mark))}
    options = {"model": "tiny", "messages": HELLO, "tools": TOOLS, "n": 3, "seed": 0, "logit_bias": no_thinking}
    options |= {"stop": ["a"], "extra_body": {"chat_template_kwargs": {"enable_thinking": False}}}
    with serving(model) as client:
        for changes, names, most in (
            ({"tool_choice": "required"}, {"weather", "time"}, 16),
            ({"tool_choice": "required", "parallel_tool_calls": False}, {"weather", "time"}, 1),
            ({"tool_choice": TOOLS[0]}, {"weather"}, 1),
            (
                {"tool_choice": {"type": "allowed_tools", "allowed_tools": {"mode": "required", "tools": TOOLS[1:]}}},
                {"time"},
                16,
            ),
        ):
            for choice in client.chat.completions.create(**options, **changes).choices:
                assert (choice.finish_reason, choice.message.content) == ("tool_calls", None)
                assert 1 <= len(choice.message.tool_calls) <= most
                for call in choice.message.tool_calls:
                    assert call.function.name in names
                    jsonschema.validate(json.loads(call.function.arguments), SCHEMAS[call.function.name])


def test_a_call_that_the_model_starts_is_held_to_the_schema(scripted):
    with scripted("plain", '{"name": "weather", "arguments": {"city": "a", "days": 3000}}') as client:
        ((_, arguments),) = both_ways(client, tools=TOOLS, temperature=0)[2]
    assert arguments == {"city": "a", "days": 3}


@pytest.mark.parametrize("family", ["plain", "llama", "hermes"])
def test_an_answer_in_json_is_not_taken_for_a_call(scripted, family):
    text = '{"name": "<tool_call>"}' if family != "hermes" else '{"name": "time"}'
    with scripted(family, text) as client:
        assert both_ways(client, tools=TOOLS, response_format={"type": "json_object"}) == (None, text, [], "stop")


def test_with_tool_choice_none_a_call_is_only_text(scripted):
    with scripted("plain", FIRST) as client:
        assert both_ways(client, tools=TOOLS, tool_choice="none") == (None, FIRST, [], "stop")


@pytest.mark.parametrize(
    ("text", "options", "expected"),
    [
        ("<think>\n a\n\nb\n</think>\n\nc </think>", {}, ("a\n\nb", "c </think>")),
        ("a\n</think>b", {"extra_body": {"chat_template_kwargs": {"opened": True}}}, ("a", "b")),
        ("<think>a</think>b", {"reasoning_effort": "none"}, (None, "<think>a</think>b")),
        ("<thin ice", {}, (None, "<thin ice")),
        ("<think>never done</th", {}, ("never done</th", None)),
        ('<think>not JSON</think>\n\n{"a": 1}', {"response_format": {"type": "json_object"}}, ("not JSON", '{"a": 1}')),
    ],
)
@pytest.mark.parametrize("family", ["hermes", "spelled"])
def test_thinking_is_set_apart(scripted, family, text, options, expected):
    with scripted(family, text) as client:
        assert both_ways(client, **options)[:2] == expected


THOUGHT = "<think>" + "é" * 200 + "</think>Four"


@pytest.mark.parametrize("family", ["hermes", "spelled"])
@pytest.mark.parametrize(
    ("served", "options", "letters"),
    [
        ({}, {}, 200),
        ({}, {"thinking_budget": 6}, 3),
        ({}, {"thinking_token_budget": 5, "tools": TOOLS}, 3),
        ({}, {"reasoning_effort": "minimal"}, 64),
        ({}, {"reasoning_effort": "high", "max_tokens": 60}, 15),
        ({"thinking_budget": 8}, {}, 4),
        ({"thinking_budget": 8}, {"thinking_budget": -1}, 200),
    ],
)
def test_a_budget_closes_the_thought_and_the_answer_follows(scripted, family, served, options, letters):
    with scripted(family, THOUGHT, **served) as client:
        assert both_ways(client, extra_body=options) == ("é" * letters, "Four", [], "stop")


def test_thinking_that_the_template_cannot_switch_off_is_closed_at_once(scripted):
    with scripted("named", "[THINK]a[/THINK]b") as client:
        reply = client.chat.completions.create(model="tiny", messages=HELLO, reasoning_effort="none")
    assert not hasattr(reply.choices[0].message, "reasoning_content")
    assert (reply.usage.completion_tokens, reply.usage.completion_tokens_details.reasoning_tokens) == (4, 1)


@pytest.mark.parametrize("instead", ["", "</think>"])
def test_an_answer_follows_a_thought(scripted, instead):
    with scripted("hermes", f"<think>a</think>\n{instead}") as client:
        thinking, answer, *_ = both_ways(client)
    assert (thinking, bool(answer), answer.startswith("</think>")) == ("a", True, False)


@pytest.mark.parametrize(
    ("text", "stop", "expected"),
    [
        ("<think>a; b</think>c; d", ";", ("a; b", "c", [], "stop")),
        (f"a<tool_call>{FIRST}</tool_call>b é c", "é", (None, "a\n\nb ", CALLS[:1], "tool_calls")),
        (f"a; b<tool_call>{FIRST}</tool_call>", ";", (None, "a", [], "stop")),
        (f"ab<tool_call>{SECOND}</tool_call>", "bc", (None, "ab", CALLS[1:], "tool_calls")),
        (f"<tool_call>{FIRST}</tool_call>b", "</tool_call>", (None, None, CALLS[:1], "tool_calls")),
        ("<think>a</think>b", "</think>", ("a", None, [], "stop")),
    ],
)
def test_a_stop_string_counts_only_in_the_answer_unless_it_is_a_mark(scripted, text, stop, expected):
    with scripted("spelled", text) as client:
        assert both_ways(client, tools=TOOLS, stop=stop) == expected


@pytest.mark.parametrize(
    ("start", "expected"),
    [("<think>Two and", (" two.", "Four")), ("<think>a</think>b", (None, " two.</think>Four"))],
)
def test_a_continued_message_may_be_in_mid_thought(scripted, start, expected):
    messages = [{"role": "user", "content": "<think>"}, {"role": "assistant", "content": start}]
    with scripted("hermes", " two.</think>Four") as client:
        assert both_ways(client, messages=messages, extra_body={"continue_final_message": True})[:2] == expected


@pytest.mark.parametrize(("family", "call"), [("hermes", FIRST), ("coder", XML)])
def test_a_reply_that_is_cut_anywhere_is_taken_back(scripted, family, call):
    with scripted(family, f"<think>a</think>b<tool_call>\n{call}\n</tool_call>") as client:
        options = {"model": "tiny", "tools": TOOLS}
        for limit in range(1, 70, 2):
            choice = client.chat.completions.create(messages=HELLO, max_tokens=limit, **options).choices[0]
            results = [{"role": "tool", "tool_call_id": c.id, "content": ""} for c in choice.message.tool_calls or []]
            assert choice.finish_reason == "length"
            assert client.chat.completions.create(messages=[*HELLO, choice.message, *results], max_tokens=1, **options)
    assert results


RELEASE = {"$defs": {"r": {"enum": ["3.10"]}}, "properties": {"a": {"$ref": "#/$defs/r"}}}


@pytest.mark.parametrize(
    ("schema", "text", "value"),
    [
        (RELEASE, "3.10", "3.10"),
        ({"allOf": [{"properties": {"a": {"oneOf": [CITY, {"type": "null"}]}}}]}, "None", None),
        ({"properties": {"a": {"type": ["string", "integer"]}}}, " 12", " 12"),
        ({"properties": {"a": {"type": "object"}}}, "{'b': True}", {"b": True}),
        ({"properties": {"a": {"type": "number"}}}, "NaN", "NaN"),
        ({"properties": {"a": CITY}}, "<parameter=b> and </parameter> stay", "<parameter=b> and </parameter> stay"),
        ({}, "[1]", [1]),
    ],
)
def test_an_xml_value_has_its_parameter_s_type(schema, text, value):
    assert xml_arguments(f"\n<parameter=a>\n{text}\n</parameter>\n", schema) == {"a": value}


ROUND = [
    *HELLO,
    {
        "role": "assistant",
        "tool_calls": [{"id": "call_1", "function": {"name": "weather", "arguments": '{"city":"é"}'}}],
    },
    {"role": "tool", "tool_call_id": "call_1", "content": [{"type": "text", "text": "rain</s>"}]},
    {"role": "user", "content": "So?"},
]


def prompt_of(model, **body):
    ids = (
        prepare(ChatBody.parse({"messages": ROUND, "tools": TOOLS} | body), model, 4096, Defaults(), None)
        .completions[0]
        .prompt
    )
    return model.tokenizer.decode(ids, special=True), ids.count(257)


def test_a_round_of_tool_use_goes_through_the_template(tmp_path):
    text, ends = prompt_of(load_family(tmp_path, "mistral"))
    call_id = text.partition("[TOOL_CALLS]")[2][:9]
    assert json.loads(text.partition("user:")[0])[0] == TOOLS[0]
    assert (f'{call_id}{{"city": "é"}}</s>tool: rain</s>{call_id}</s>' in text, call_id.isalnum(), ends) == (
        True,
        True,
        4,
    )


@pytest.mark.parametrize("system_role", [True, False])
def test_a_template_that_ignores_tools_gets_them_as_text(tmp_path, system_role):
    refusal = "" if system_role else "{{ raise_exception('no') if messages[0].role == 'system' }}"
    model = load_family(tmp_path, "plain", "{# <tool_call> #}" + refusal + tiny.TEMPLATE)
    text, ends = prompt_of(model)
    assert text.startswith("<s>system: " if system_role else "<s>user: ")
    assert json.dumps(TOOLS[0]["function"]) in text
    assert '{"name": "weather", "arguments": {"city": "é"}}' in text
    assert (text.endswith("weather:\nrain</s>\n\nSo?</s>assistant:"), ends) == (True, 3 + system_role)
    assert "Looks outside" not in prompt_of(model, tool_choice="none")[0]


def tool_with(**function):
    return [{"type": "function", "function": {"name": "f"} | function}]


LOOSE = {"type": "object", "properties": {"a": {"type": "array", "uniqueItems": True}}}


@pytest.mark.parametrize(
    ("options", "param", "reason"),
    [
        ({"tools": tool_with(parameters=LOOSE), "tool_choice": "required"}, "tools", "'f'.*uniqueItems"),
        ({"tools": tool_with(parameters=LOOSE, strict=True)}, "tools", "uniqueItems"),
        ({"tools": tool_with(parameters={"required": ["a"] * 1001})}, "tools", "1,000 keys"),
        ({"tools": tool_with(parameters=CITY)}, "tools", "an object"),
        ({"tools": tool_with(name='a"b')}, "tools", "name must be"),
        ({"tools": tool_with() * 2}, "tools", "two tools"),
        ({"tools": [{"type": "custom", "custom": {"name": "f"}}]}, "tools", "custom"),
        ({"tools": TOOLS, "tool_choice": tool_with()[0]}, "tool_choice", "not among"),
        ({"tool_choice": "required"}, "tool_choice", "no tools"),
        (
            {"messages": [{"role": "assistant", "tool_calls": tool_with(arguments="[1]")}]},
            "messages",
            "not a JSON object",
        ),
        ({"reasoning_effort": "some"}, "reasoning_effort", "some"),
        ({"thinking_budget": -2}, "thinking_budget", "-1"),
    ],
)
def test_what_cannot_be_kept_is_refused(scripted, options, param, reason):
    with scripted("hermes", '<tool_call>{"name": "f", "arguments": {"a": [1]}}</tool_call>') as client:
        assert both_ways(client, tools=tool_with(parameters=LOOSE))[2] == [("f", {"a": [1]})]
        with pytest.raises(openai.BadRequestError, match=reason) as error:
            client.chat.completions.create(model="tiny", messages=HELLO, extra_body=options)
    assert error.value.param == param
