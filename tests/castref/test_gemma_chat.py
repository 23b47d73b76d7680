"""Gemma 4's thought channel, its notation for calls, and its results, which stand inside the model's turn."""

import json
from itertools import compress

import jsonschema
import numpy as np
import pytest

from castref.interop.server.protocol import ChatBody
from castref.interop.server.requests import Defaults, prepare
from castref.text.call_formats import GEMMA
from castref.text.generation import Completion
from castref.text.replies.format import ReplyFormat, Tool, ToolChoice
from castref.text.replies.grammar import reply_grammar
from castref.text.replies.parser import ReplyParser
from castref.text.thinking import thinking_marks
from castref_engine.errors import CastrefError
from chat_cases import follow, load_family

ASKED = [{"role": "user", "content": "Hi"}]
TOOLS = [{"type": "function", "function": {"name": "f", "parameters": {"type": "object"}}}]
ARGUMENTS = {"a b": 'é "\\n\n}, c:<|" <tool_call|><', "n": [1, -2.5e3, True, None, [], {"": ""}], "o": {"x:y": {}}}
CALL = (
    '<|tool_call>call:f{a b:<|"|>é "\\n\n}, c:<|" <tool_call|><<|"|>, n :[1,-2.5e3,true,null,[],'
    '{<|"|><|"|>:<|"|><|"|>}],o:{<|"|>x:y<|"|>:{ }}}<tool_call|>'
)
REPLY = f"<|channel>thought\nhm <\n<channel|>So.{CALL}<|tool_call>call:f{{}}<tool_call|>"
READ = ("hm <", "So.", [("f", ARGUMENTS), ("f", {})])


@pytest.fixture(scope="module", params=["gemma", "gemma, spelled"])
def any_model(tmp_path_factory, request):
    return load_family(tmp_path_factory.mktemp("gemma"), request.param)


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return load_family(tmp_path_factory.mktemp("gemma"), "gemma")


def read(parts):
    calls = []
    for kind, text in parts:
        if kind == "call":
            calls.append([text, ""])
        elif kind == "arguments":
            calls[-1][1] += text
    thinking, answer = ("".join(text for kind, text in parts if kind == each) for each in ("thinking", "answer"))
    return thinking, answer, [(name, json.loads(text)) for name, text in calls]


def started(model, messages=ASKED, **body):
    body = ChatBody.parse({"messages": messages, "tools": TOOLS} | body)
    return prepare(body, model, 4096, Defaults(), None).completions[0]


def finished(completion, size, seed=0):
    parts, random = [], np.random.default_rng(seed)
    while not completion.finish_reason:
        parts += completion.add(completion.choose(random.random(size)))
    return read(parts)


def round_of(speech="", **more):
    calls = [{"id": "1", "type": "function", "function": {"name": "f", "arguments": '{"a": "b"}'}}]
    asking = {"role": "assistant", "content": speech, "tool_calls": calls} | more
    return [asking, {"role": "tool", "tool_call_id": "1", "content": "rain"}]


def test_a_reply_is_read_alike_wherever_it_is_cut(model):
    tools = ToolChoice([Tool("f", {}, None)], False, True)
    format = ReplyFormat(thinking_marks(model.tokenizer.assets), None, tools, GEMMA)
    for pieces in [list(REPLY), *([REPLY[:cut], REPLY[cut:]] for cut in range(len(REPLY)))]:
        parser = ReplyParser(format)
        assert read([part for piece in [*pieces, None] for part in parser.add(piece or "", piece is None)]) == READ


def test_the_grammar_takes_a_reply_and_the_request_for_results_ends_it(any_model):
    completion, tokenizer, parts = started(any_model, reasoning_effort="max"), any_model.tokenizer, []
    spelled = "<tool_call|><"  # inside a string, where it is text
    before, _, after = REPLY.partition(spelled + "<")
    tokens = [*tokenizer.encode(before, start=False), *tokenizer.encode_text([spelled])[0]]
    for token in [*tokens, *tokenizer.encode("<" + after, start=False), tokenizer.token_id("<|tool_response>") or 257]:
        assert completion.choose(1000.0 * (np.arange(tokenizer.size) == token)) == token
        parts += completion.add(token)
    assert (read(parts), completion.finish_reason) == (READ, "stop")


SCHEMA = {
    "type": "object",
    "properties": {
        "a:b": {"enum": ["", '"\n', 3, {"k": ["v"]}]},
        "when": {"type": "string", "format": "date"},
        "list": {"type": "array", "items": {"type": "string", "minLength": 1, "maxLength": 2}, "maxItems": 2},
    },
    "patternProperties": {"^x[0-9 :]$": {"type": "boolean"}},
    "required": ["a:b", "when", "list"],
    "maxProperties": 5,
}


def test_whatever_the_grammar_allows_fits_the_schema(any_model):
    tokenizer = any_model.tokenizer
    format = ReplyFormat(None, None, ToolChoice([Tool("f", SCHEMA, None)], True, False), GEMMA)
    grammar = reply_grammar(format, tokenizer)
    for seed in range(15):
        completion = Completion(tokenizer, [0], 4096, max_tokens=4000, temperature=0, grammar=grammar, format=format)
        ((_, arguments),) = finished(completion, tokenizer.size, seed)[2]
        jsonschema.validate(arguments, SCHEMA, format_checker=jsonschema.FormatChecker())


def test_a_pattern_that_the_notation_cannot_keep_is_refused(model):
    tool = Tool("f", {"type": "object", "properties": {"a": {"type": "string", "pattern": r"^\p{L}$"}}}, True)
    with pytest.raises(CastrefError, match=r"'f'.*format of calls"):
        reply_grammar(ReplyFormat(None, None, ToolChoice([tool], False, True), GEMMA), model.tokenizer)


@pytest.mark.parametrize(
    ("options", "thinking"),
    [({"think": True}, "abcdef"), ({"think": True, "thinking_budget": 3}, "ab"), ({"think": False}, ""), ({}, "")],
)
def test_the_channel_s_name_is_no_part_of_the_thought(any_model, monkeypatch, options, thinking):
    follow(monkeypatch, any_model.tokenizer, "<|channel>thought\nabcdef<channel|>Four")
    reply = any_model.stream(ASKED, **options)
    assert "".join(reply).startswith("<|channel>thought\n")
    assert (reply.thinking, reply.answer) == (thinking, "Four")


def test_after_a_result_the_prompt_may_open_the_thought(any_model, monkeypatch):
    follow(monkeypatch, any_model.tokenizer, "wet<channel|>Rain")
    completion = started(any_model, ASKED + round_of(), reasoning_effort="high")
    assert finished(completion, any_model.tokenizer.size) == ("wet", "Rain", [])


def test_in_python_a_call_keeps_its_marks_and_ends_the_reply(model, monkeypatch):
    call = GEMMA.written([{"name": "f", "arguments": {"a": ["1", 1]}}])
    follow(monkeypatch, model.tokenizer, f"{call}<|tool_response>made up")
    assert "".join(model.stream(ASKED, tools=TOOLS)) == '<|tool_call>call:f{a:[<|"|>1<|"|>,1]}<tool_call|>'


WRITTEN = '<|tool_call>call:f{a:<|"|>b<|"|>}<tool_call|><|tool_response>'


def test_speech_with_a_call_does_not_close_the_turn(model):
    prompt = started(model, ASKED + round_of("I will look.", reasoning_content="hm")).prompt
    ending = f"<|channel>thought\nhm\n\nI will look.\n<channel|>{WRITTEN}rain<tool_response|>"
    assert model.tokenizer.decode(prompt, special=True).endswith(ending)


def test_a_result_whose_call_is_gone_is_still_shown(model):
    assert "rain" in model.tokenizer.decode(started(model, ASKED + round_of()[1:]).prompt)


@pytest.mark.parametrize("think", [False, True])
def test_the_loss_mask_leaves_out_results(model, think):
    messages = [*ASKED, *round_of(), {"role": "assistant", "content": "Wet"}]
    found = model.tokenizer.encode_conversation(messages, tools=TOOLS, chat_template_kwargs={"enable_thinking": think})
    assert model.tokenizer.decode(list(compress(*found)), special=True) == f"{WRITTEN}Wet<turn|>"
