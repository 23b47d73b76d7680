"""The grammar and the parser of a reply agree, whatever a model writes."""

import json

import jsonschema
import numpy as np
import pytest

from castref.text.adapt import readable_format
from castref.text.generation import Completion
from castref.text.replies.format import ReplyFormat, Tool, ToolChoice
from castref.text.replies.grammar import reply_grammar
from castref.text.thinking import thinking_marks
from chat_cases import FAMILIES, load_family

SCHEMA = {"type": "object", "properties": {"a": {"enum": ["}", 1]}}, "required": ["a"]}
# Whole calls, and scraps of them.
PIECES = [
    *(
        "<tool_call>",
        "</tool_call>",
        "[TOOL_CALLS]",
        "[ARGS]",
        "<|python_tag|>",
        "<|tool_call|>",
        "<think>",
        "</think>",
    ),
    *('{"name": "f", "arguments": {"a": 1}}', '{"name": "f", "arguments":', '{"name": "g"', '{"arguments": {"a"'),
    *("<function=f>", "<parameter=a>1", "</function>", "f", "[", "]", "{", "}", ",", " ", "\n", "\r", "word"),
]
GEMMA_PIECES = [
    *("<|tool_call>", "<tool_call|>", "<|channel>", "thought", "<channel|>", '<|"|>', '<|"', "call:f", "call:g{"),
    *(
        "<|tool_call>call:f{a:1}<tool_call|>",
        '<|tool_call>call:f{<|"|>a<|"|> : <|"|>',
        "a:",
        "{",
        "}",
        " ",
        "\n",
        "word",
    ),
]


@pytest.mark.parametrize("family", FAMILIES)
def test_a_call_that_the_parser_reads_was_held_to_its_schema_and_none_is_left_unread(tmp_path, family):
    tokenizer, random, count = load_family(tmp_path, family).tokenizer, np.random.default_rng(0), 0
    tools = ToolChoice([Tool("f", SCHEMA, None)], required=False, parallel=True)
    format = ReplyFormat(thinking_marks(tokenizer.assets), None, tools, readable_format(tokenizer.assets, {}))
    grammar, closers = reply_grammar(format, tokenizer), tokenizer.encode('"}]', start=False)
    pieces = GEMMA_PIECES if family.startswith("gemma") else PIECES
    for _ in range(150):
        wanted = tokenizer.encode("".join(random.choice(pieces, 8)), start=False)
        completion, parts = (
            Completion(tokenizer, [0], 500, max_tokens=400, temperature=0, grammar=grammar, format=format, reply=True),
            [],
        )
        while not completion.finish_reason:
            logits = random.random(tokenizer.size).astype(np.float32)
            logits[closers] += 1
            logits[wanted.pop(0) if wanted else 257] += 2
            parts += completion.add(completion.choose(logits))
        if completion.finish_reason == "length":  # in a thought, or in XML
            continue
        assert not completion.ends_in_call, tokenizer.decode(completion.tokens, special=True)
        calls = "".join("\0" if kind == "call" else text for kind, text in parts if kind in ("call", "arguments"))
        assert {text for kind, text in parts if kind == "call"} <= {"f"}
        for arguments in calls.split("\0")[1:]:
            jsonschema.validate(json.loads(arguments), {"type": "object"} if family == "coder" else SCHEMA)
            count += 1
    assert count > 5
