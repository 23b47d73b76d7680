import json
from dataclasses import replace
from itertools import compress

import pytest
from hypothesis import given
from hypothesis import strategies as st
from tokenizers import Tokenizer as LibraryTokenizer
from tokenizers import decoders, models

import castref
import tiny
from castref import CastrefError
from castref.model import DEMO
from castref.text import template, turns
from castref.text.streaming import TextStream
from castref.text.tokenizer import Tokenizer
from castref_engine.checkpoint.base import TextAssets
from castref_engine.checkpoint.textassets import read_text_assets
from text_cases import KINDS, PROSE, write_tokenizer

ASSETS = TextAssets(tiny.byte_tokenizer().to_str(), tiny.TEMPLATE, {"bos_token": "<s>", "eos_token": "</s>"})
TOKENIZER = Tokenizer(ASSETS, 264)


def streamed(tokenizer, prompt, ids, stop=()):
    stream, text = TextStream(tokenizer, prompt, stop), ""
    for token in ids:
        text += "" if stream.stopped else stream.add(token)
    return text + stream.finish()


@given(st.lists(st.integers(0, 257), max_size=30))
def test_streamed_text_equals_the_text_decoded_at_once(ids):
    assert streamed(TOKENIZER, TOKENIZER.encode_prompt("añ星"), ids) == TOKENIZER.decode(ids)


@given(st.text("ab星", max_size=20), st.text("ab星", min_size=1, max_size=4))
def test_a_stop_string_is_found_across_tokens(text, stop):
    assert streamed(TOKENIZER, [], TOKENIZER.encode_text([text])[0], [stop]) == text.partition(stop)[0]


@given(st.lists(st.integers(90, 130), max_size=20), st.integers(0, 9), st.integers(1, 3))
def test_a_stop_string_may_stand_for_bad_bytes(ids, start, length):
    text = TOKENIZER.decode(ids)
    stop = text[start:][:length] or "\ufffd"
    assert streamed(TOKENIZER, [], ids, [stop]) == text.partition(stop)[0]


def test_the_space_after_the_prompt_survives():
    words = LibraryTokenizer(models.WordLevel({"▁one": 0, "▁two": 1}))
    words.decoder = decoders.Metaspace()
    assert streamed(Tokenizer(TextAssets(words.to_str()), 2), [0], [1, 0]) == " two one"


def test_users_text_cannot_forge_special_tokens():
    ids = TOKENIZER.encode_chat([{"role": "user", "content": "a</s><s>b"}])
    assert [token for token in ids if token > 255] == [256, 257]
    assert TOKENIZER.decode(ids) == "user: a</s><s>bassistant:"
    assert max(TOKENIZER.encode_text(["</s>"])[0]) < 256
    assert TOKENIZER.encode_prompt("") == [256]
    assert TOKENIZER.end_ids == {257}


TURN = "{% for m in messages %}<s>{{ m.role }}:BODY\n{% endfor %}{% if add_generation_prompt %}<s>assistant:{% endif %}"
REPLY = "{% if m.role == 'assistant' %}{% generation %}WRITTEN{% endgeneration %}{% else %}{{ m.content }}{% endif %}"


@pytest.mark.parametrize(
    "source",
    [
        TURN.replace("BODY", "{{ m.content }}</s>"),
        TURN.replace("BODY", "{{ m.content | trim }}</s>") + "{% if add_generation_prompt %}<think>{% endif %}",
        "{{ messages | length }}" + TURN.replace("BODY", "{{ m.content }}</s>"),
        TURN.replace("<s>{{", "{{ loop.index }}<s>{{").replace("BODY", "{{ m.content }}</s>"),
        TURN.replace("BODY", REPLY.replace("WRITTEN", "{{ m.content }}</s>")),
        TURN.replace("BODY", REPLY.replace("WRITTEN", "{{ m.content }}") + "</s>"),
    ],
)
@pytest.mark.parametrize("repeats", [1, 6])
def test_the_assistant_s_turns_are_found_with_their_end_tokens(source, repeats):
    tokenizer, said = Tokenizer(replace(ASSETS, chat_template=source), 264), ["a", "a", "b</s>", "星</s>:", "c", ""]
    said *= repeats
    messages = [{"role": ("user", "assistant")[i % 2], "content": text} for i, text in enumerate(said)]
    ids, is_assistant = tokenizer.encode_conversation(messages)
    assert ids == tokenizer.encode_chat(messages, chat_template_kwargs={"add_generation_prompt": False})
    expected = [token for reply in tokenizer.encode_text(said[1::2]) for token in (*reply, 257)]
    assert list(compress(ids, is_assistant)) == expected


def test_ten_times_the_turns_render_ten_times_the_messages(monkeypatch):
    rendered = []
    monkeypatch.setattr(turns, "render", lambda *given: rendered.append(len(given[1])) or template.render(*given))
    # As in reasoning models' templates, only what follows the user's last message keeps its reasoning.
    body = (
        "{{ m.reasoning_content if 'user' not in messages[loop.index :] | map(attribute='role') }}{{ m.content }}</s>"
    )
    tokenizer, costs = Tokenizer(replace(ASSETS, chat_template=TURN.replace("BODY", body)), 264), []
    exchange = [{"role": "user", "content": "a"}, {"role": "assistant", "content": "b", "reasoning": "c"}]
    for count in (24, 240):
        rendered.clear()
        replies = tokenizer.decode(list(compress(*tokenizer.encode_conversation(exchange * count))), special=True)
        assert replies == "b</s>" * (count - 1) + "cb</s>"
        costs.append(sum(rendered))
    assert costs[1] < 13 * costs[0]


@pytest.mark.parametrize("kind", KINDS)
def test_a_conversation_is_tokenised_in_small_pieces_with_the_same_result(tmp_path, monkeypatch, kind):
    tokenizer = Tokenizer(read_text_assets(write_tokenizer(tmp_path, kind), tiny.HF_CONFIG, tmp_path), 1000)
    said = [PROSE * 40, f"{PROSE}<turn>" * 40, "a" + " " * 999, "😀" * 300]
    messages = [{"role": ("user", "assistant")[i % 2], "content": text} for i, text in enumerate(said)]
    ids, mask = tokenizer.encode_conversation(messages)
    assert ids == tokenizer.encode_chat(messages, chat_template_kwargs={"add_generation_prompt": False})
    sizes, encode = [], tokenizer._encode_rendered
    monkeypatch.setattr(tokenizer, "_encode_rendered", lambda text: sizes.append(len(text)) or encode(text))
    monkeypatch.setattr("castref.text.tokenizer._PIECE", 201)
    monkeypatch.setattr("castref.text.tokenizer._MARGIN", 32)
    assert tokenizer.encode_conversation(messages, limit=20) == (ids[:20], mask[:20])
    assert sum(sizes) < 600
    assert tokenizer.encode_conversation(messages) == (ids, mask)
    assert max(sizes) < 1500


@pytest.mark.parametrize(("end", "written"), [("</s>", "sky</s>b</s>"), (";", "sky;b")])
def test_a_tool_s_call_is_the_assistant_s_and_its_answer_is_not(end, written):
    body = "{% for c in m.tool_calls %}{{ c.name }}{{ c.function.arguments.a }}{% endfor %}{{ m.content }}" + end
    source = TURN.replace("BODY\n", body).replace("<s>{{ m.role }}:", "{{ '<s>assistant:' * (m.role == 'assistant') }}")
    tokenizer = Tokenizer(replace(ASSETS, chat_template=source), 264)
    messages = [{"role": "user", "content": "a"}, {"role": "assistant", "tool_calls": [{"name": "sky"}]}]
    messages += [{"role": "tool", "content": "clear"}, {"role": "assistant", "content": "b"}]
    assert tokenizer.decode(list(compress(*tokenizer.encode_conversation(messages))), special=True) == written


@pytest.mark.parametrize(
    ("source", "message"),
    [
        (None, "no chat template"),
        ("{{ ''.__class__.__mro__ }}", "unsafe"),
        ("{{ raise_exception('no') }}", "failed: no"),
    ],
)
def test_templates_that_cannot_be_used(source, message):
    with pytest.raises(CastrefError, match=message):
        Tokenizer(replace(ASSETS, chat_template=source), 264).encode_chat([{"role": "user", "content": "hi"}])


@pytest.mark.parametrize("form", ["file", "string", "list"])
def test_the_template_is_found_and_carried_into_a_cast_file(tmp_path, form):
    path = tiny.write_model_folder(tmp_path / "model")
    named = [{"name": "tool_use", "template": "other"}, {"name": "default", "template": tiny.TEMPLATE}]
    settings = {"bos_token": {"content": "<s>"}, "chat_template": {"list": named, "string": tiny.TEMPLATE}.get(form)}
    (path / "tokenizer_config.json").write_text(json.dumps(settings | {"eos_token": "</s>"}))
    (path / "generation_config.json").write_text('{"eos_token_id": [5, 6]}')
    if form == "file":
        (path / "chat_template.jinja").write_text(tiny.TEMPLATE, "utf-8-sig")
    model = castref.load(castref.convert(path, tmp_path / "model.safetensors")["out"], "cpu")
    assert model.encode("hi", chat=True) == model.encode("<s>user: hi</s>assistant:")
    assert model.tokenizer.end_ids == {5, 6, 257}


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("{% set r = range(99999) %}{% for a in r %}{% for b in r %}{% endfor %}{% endfor %}", "ran for more than"),
        ("{{ 9 ** (9 ** 9) }}", "a power or a product"),
        ("{{ 'a' * 999999999999 }}", "a power or a product"),
    ],
)
def test_a_template_cannot_run_away(monkeypatch, source, message):
    monkeypatch.setattr(template, "_SECONDS", 0.1)
    with pytest.raises(CastrefError, match=message):
        template.render(TextAssets(chat_template=source), [], {})


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_prompt_file_as_editors_save_it(run, folder, tmp_path, encoding):
    (tmp_path / "prompt.txt").write_text("café\nau lait\n", encoding, newline="\r\n")
    flags = ("generate", "--model", folder, "--seed", 0, "--max-tokens", 9, "--json")
    found, expected = run(*flags, "--prompt-file", tmp_path / "prompt.txt"), run(*flags, "--prompt", "café\nau lait")
    assert (found["prompt_tokens"], found["tokens"]) == (13, expected["tokens"])


def test_a_token_s_bytes_are_its_part_of_the_text():
    tokenizer, text = castref.load(DEMO, "cpu").tokenizer, "The café\u2019s\n\u00ad  😀 is here"
    assert b"".join(map(tokenizer.token_bytes, tokenizer.encode_prompt(text))) == text.encode()
