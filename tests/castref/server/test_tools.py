"""Calls of tools and thinking, in each family's format. The templates are small ones with those families' marks."""

import json
from contextlib import contextmanager

import jsonschema
import numpy as np
import openai
import pytest

import castref
import tiny
from castref.interop.server.protocol import ChatBody
from castref.interop.server.requests import prepare
from castref.text.generation import Completion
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

# For each family: what its template writes before a call, its added tokens, and whether those are special.
FAMILIES = {
    "hermes": ("<tool_call>", ["<tool_call>", "</tool_call>", "<think>", "</think>"], False),
    "spelled": ("<tool_call>", [], False),
    "coder": ("<tool_call><function=", ["<tool_call>", "</tool_call>"], False),
    "mistral": ("[TOOL_CALLS]", ["[TOOL_CALLS]"], True),
    "named": ("[TOOL_CALLS][ARGS]", ["[TOOL_CALLS]", "[ARGS]", "[CALL_ID]", "[THINK]", "[/THINK]"], True),
    "llama": ("ipython", ["<|python_tag|>"], True),
    "plain": (None, [], False),
}
TEMPLATE = (
    "{% if tools %}{{ tools | tojson }}{% endif %}{% for m in messages %}{{ m.role }}: {{ m.content }}"
    "{% for call in m.tool_calls %}MARK{{ call.id }}{{ call.function.arguments | tojson }}{% endfor %}"
    "{{ m.tool_call_id }}{{ m.reasoning_content }}{{ eos_token }}{% endfor %}assistant:"
)
THINKING = "{% if enable_thinking is false %}<think></think>{% elif opened %}<think>\n{% endif %}"


def load_family(path, family, template=None):
    mark, added, special = FAMILIES[family]
    tokenizer = tiny.byte_tokenizer()
    (tokenizer.add_special_tokens if special else tokenizer.add_tokens)(added)
    if template is None:
        template = TEMPLATE.replace("MARK", mark) if mark else tiny.TEMPLATE
        template += {"hermes": THINKING, "spelled": THINKING, "named": "{# [THINK] #}"}.get(family, "")
    tiny.write_model_folder(path, max_position_embeddings=4096)
    tokenizer.save(str(path / "tokenizer.json"))
    (path / "chat_template.jinja").write_text(template)
    return castref.load(path, "cpu", threads=1)


@pytest.fixture
def scripted(tmp_path, monkeypatch):
    """Serves a model that writes a given text, wherever its grammar lets it."""

    @contextmanager
    def serve(family, text):
        model, choose = load_family(tmp_path / family, family), Completion.choose
        script = [*model.tokenizer.encode(text, start=False), 257]

        def following(self, logits):
            return choose(self, 1000.0 * (np.arange(len(logits)) == script[min(len(self.tokens), len(script) - 1)]))

        monkeypatch.setattr(Completion, "choose", following)
        with serving(model) as client:
            yield client

    return serve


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
        ("coder", f"Ok.\n<tool_call>\n{XML}\n</tool_call>", None, "Ok.", [("weather", {"city": "12", "days": 2})]),
        ("mistral", f'[TOOL_CALLS] [{FIRST[:-1]}, "id": "a1"}}, {SECOND}]', None, None, CALLS),
        ("mistral", "[1] is all", None, "[1] is all", []),
        ("named", '[THINK]x[/THINK][TOOL_CALLS]weather[ARGS]{"city": "a"}', "x", None, [("weather", {"city": "a"})]),
        ("named", "[TOOL_CALLS]time[CALL_ID]a1[ARGS]{}[TOOL_CALLS]time[ARGS]{}", None, None, CALLS[1:] * 2),
        ("llama", FIRST.replace("arguments", "parameters"), None, None, CALLS[:1]),
        ("llama", '<|python_tag|>{"type": "function", "name": "time", "parameters": {}}', None, None, CALLS[1:]),
        ("llama", '{"names": 1}', None, '{"names": 1}', []),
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
    no_thinking = {str(token): -100 for mark in ("<think>", "[THINK]") if (token := model.tokenizer.token_id(mark))}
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
        prepare(ChatBody.parse({"messages": ROUND, "tools": TOOLS} | body), model, 4096, {}, None).completions[0].prompt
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
    assert (text.endswith("weather:\nrain</s>\nSo?</s>assistant:"), ends) == (True, 3 + system_role)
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
            {"messages": [{"role": "assistant", "tool_calls": tool_with(arguments="{")}]},
            "messages",
            "not a JSON object",
        ),
        ({"reasoning_effort": "high"}, "reasoning_effort", "cannot set"),
    ],
)
def test_what_cannot_be_kept_is_refused(scripted, options, param, reason):
    with scripted("hermes", '<tool_call>{"name": "f", "arguments": {"a": [1]}}</tool_call>') as client:
        assert both_ways(client, tools=tool_with(parameters=LOOSE))[2] == [("f", {"a": [1]})]
        with pytest.raises(openai.BadRequestError, match=reason) as error:
            client.chat.completions.create(**{"model": "tiny", "messages": HELLO} | options)
    assert error.value.param == param
