"""Whatever a chat template does with tools, calls, results and system messages, the model sees them all."""

import json
from itertools import compress

import pyarrow.feather
import pyarrow.parquet
import pytest

import castref
import tiny
from castref.interop.server.protocol import ChatBody
from castref.interop.server.requests import Defaults, chat_prompt
from chat_cases import load_family

PORT = {"type": "object", "properties": {"port": {"type": "string"}}}
TOOLS = [{"type": "function", "function": {"name": "tide", "description": "Tells it.", "parameters": PORT}}]


def said(role, content):
    return {"role": role, "content": content}


def round_of(*arguments):
    calls = [
        {"id": f"call_{number}", "type": "function", "function": {"name": "tide", "arguments": own}}
        for number, own in enumerate(arguments)
    ]
    results = [said("tool", f"result{call['id']}") | {"tool_call_id": call["id"]} for call in calls]
    return [said("assistant", "") | {"tool_calls": calls}, *results]


def template(sign="", calls="", skipped=(), checks=""):
    return (
        ("{% if tools %}{{ tools | tojson }}{% endif %}{# " + sign + " #}" if sign else "")
        + f"{{% for m in messages if m.role not in {list(skipped)} %}}{checks}{{{{ m.role }}}}: {{{{ m.content }}}}"
        + f"{{% for c in m.tool_calls %}}{calls}{{% endfor %}}"
        + "</s>{% endfor %}{% if add_generation_prompt %}assistant: {% endif %}"
    )


def refusing(condition):
    return f"{{{{ raise_exception('no') if {condition} }}}}"


SHOWN = "{{ c.function | tojson }}"
TEMPLATES = {
    "whole": template("<tool_call>", SHOWN),
    "no tools": template(),
    "no calls": template("<tool_call>"),
    "no calls, in XML": template("<function="),
    "no calls, in a list": template("<|tool_call|>"),
    "no calls, by name": template("[ARGS]"),
    "no results": template("<tool_call>", SHOWN, ["tool"]),
    "arguments as text": template("<tool_call>", "{{ c.function.name + c.function.arguments }}"),
    "one call": template("ipython", SHOWN, checks=refusing("m.tool_calls and m.tool_calls | length > 1")),
    "short ids": template("[TOOL_CALLS]", SHOWN + refusing("c.id | length != 9")),
    "no system": template(skipped=["system"], checks=refusing("(m.role == 'user') != (loop.index is odd)")),
    "one system": template("<tool_call>", SHOWN, checks=refusing("m.role == 'system' and not loop.first")),
}
CONVERSATION = [
    *(said("system", words) for words in ("first", "second")),
    said("user", "question"),
    *round_of('{"port": "north\\u003c/s>"}', {"port": "south"}),
    said("system", "third"),
    said("user", "again"),
]


@pytest.mark.parametrize("name", TEMPLATES)
def test_the_server_python_and_training_data_show_everything_alike(tmp_path, name):
    model = load_family(tmp_path, "plain", TEMPLATES[name])
    ids = model.encode(CONVERSATION, tools=TOOLS)
    text = model.tokenizer.decode(ids)
    order = ["first", "second", "question", "north</s>", "south", "resultcall_0", "resultcall_1", "third", "again"]
    assert (sorted(order, key=text.index), text.count("Tells it.")) == (order, 1)
    assert chat_prompt(ChatBody.parse({"messages": CONVERSATION, "tools": TOOLS}), model, None, Defaults())[0] == ids

    learnt, mask = model.tokenizer.encode_conversation([*CONVERSATION, said("assistant", "done")], tools=TOOLS)
    scored = model.tokenizer.decode(list(compress(learnt, mask)))
    assert learnt[: len(ids)] == ids
    assert [word for word in [*order, "done"] if word in scored] == ["north</s>", "south", "done"]


def test_a_call_that_is_written_in_has_the_model_s_own_tokens(tmp_path):
    model = load_family(tmp_path, "mistral", template("[TOOL_CALLS]"))
    ids = model.encode([said("user", "a"), *round_of({"port": "[TOOL_CALLS]"})], tools=TOOLS)
    assert ids.count(model.tokenizer.token_id("[TOOL_CALLS]")) == 1
    assert '[{"name": "tide", "arguments": {"port": "[TOOL_CALLS]"}}]' in model.tokenizer.decode(ids)


@pytest.mark.parametrize("shown", ["", "{{ m.reasoning_content }}"])
def test_the_thought_before_a_call_is_shown_once(tmp_path, shown):
    model = load_family(tmp_path, "plain", template("<tool_call> <think>", SHOWN, checks=shown))
    call, result = round_of({})
    text = model.tokenizer.decode(model.encode([said("user", "a"), call | {"reasoning_content": "hm"}, result]))
    assert (text.count("hm"), "<think>\nhm\n</think>" in text) == (1, not shown)


def test_only_the_server_replaces_a_format_that_castref_cannot_read(tmp_path):
    model, messages = load_family(tmp_path, "plain", template("other", SHOWN)), CONVERSATION[2:6]
    served = chat_prompt(ChatBody.parse({"messages": messages, "tools": TOOLS}), model, None, Defaults())[0]
    texts = map(model.tokenizer.decode, (model.encode(messages, tools=TOOLS), served))
    assert ["<tool_call>" in text for text in texts] == [False, True]


def test_calls_are_scored_where_the_template_moves_the_tools_and_counts_the_turns(tmp_path):
    source = (
        "{% set asked = messages | selectattr('role', 'eq', 'user') | list %}{% set spoken = namespace(count=0) %}"
        "{% for m in messages %}{% if m.role != 'tool' and not m.tool_calls %}"
        + refusing("(m.role == 'user') == (spoken.count is odd)")
        + "{% set spoken.count = spoken.count + 1 %}{% endif %}{{ tools | tojson if m is sameas asked[-1] }}"
        "{% if m.role == 'assistant' %}{{ m.content }}{% for c in m.tool_calls %}CALL" + SHOWN + "{% endfor %}</s>"
        "{% else %}[{{ m.content }}]{% endif %}{% endfor %}"
    )
    tokenizer = load_family(tmp_path, "plain", source).tokenizer
    messages = [said("user", "a"), *round_of({"port": "b"}), said("assistant", "c")] * 2
    scored = tokenizer.decode(list(compress(*tokenizer.encode_conversation(messages, tools=TOOLS))), special=True)
    assert scored == 'CALL{"name": "tide", "arguments": {"port": "b"}}</s>c</s>' * 2


@pytest.mark.parametrize("suffix", ["parquet", "arrow", "jsonl"])
def test_a_dataset_s_calls_are_the_same_however_it_is_saved(tmp_path, suffix):
    model = load_family(tmp_path / "model", "plain", TEMPLATES["whole"])

    def rows(write):
        own = ({"port": "north"}, {"zone": {"east": 1}})
        return [{"messages": [said("user", "a"), *round_of(write(each)), said("assistant", "b")]} for each in own]

    def scored(name, records):
        if name.endswith("jsonl"):
            (tmp_path / name).write_text("\n".join(map(json.dumps, records)))
        else:
            write = pyarrow.parquet.write_table if name.endswith("parquet") else pyarrow.feather.write_feather
            write(pyarrow.Table.from_pylist(records), tmp_path / name)
        return castref.evaluate(model, tmp_path / name)

    assert scored(f"other.{suffix}", rows(json.dumps if suffix == "jsonl" else dict)) == scored("a.jsonl", rows(dict))
    with pytest.raises(castref.CastrefError, match=r"bad.jsonl line 1.*not a JSON object"):
        scored("bad.jsonl", rows(str))


def test_a_template_s_own_refusal_is_still_reported(tmp_path):
    model = load_family(tmp_path, "plain", refusing("true") + tiny.TEMPLATE)
    with pytest.raises(castref.CastrefError, match="template failed: no"):
        model.encode(CONVERSATION, tools=TOOLS)


def test_a_reply_that_ended_in_its_thought_can_be_sent_back(tmp_path):
    tokenizer = load_family(tmp_path, "named", template(checks=refusing("not m.content"))).tokenizer
    prompt = tokenizer.encode_chat([said("user", "a"), said("assistant", ""), said("user", "b")])
    assert tokenizer.decode(prompt) == "user: aassistant:  user: bassistant: "
