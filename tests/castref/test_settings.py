"""A model's generation_config.json, and the caller's variables for its chat template."""

import io
import json
import shutil
from pathlib import Path

import pytest
from starlette.testclient import TestClient

import castref
from castref import CastrefError, CastrefWarning
from castref.interop.server import create_app
from castref.text.conversation import Conversation

STATED = {"temperature": 1.9, "top_k": 9, "top_p": 0.9, "min_p": 0.3, "repetition_penalty": 1.5}
OURS = {"temperature": 0.7, "top_k": 0, "top_p": 1.0, "min_p": 0.0, "repetition_penalty": 1.0}
HELLO = [{"role": "user", "content": "Hello"}]
SWITCHED = "{{ messages[-1].content }}{% if enable_thinking is false %} at once{% endif %}"


@pytest.fixture
def stating(folder, tmp_path):
    def write(**settings):
        path = shutil.copytree(folder, tmp_path / "model", dirs_exist_ok=True)
        (path / "generation_config.json").write_text(json.dumps(settings))
        return path

    return write


def served(model, body, **options):
    with TestClient(create_app(model, "tiny", **options)) as client:
        return client.post("/v1/chat/completions", json={"messages": HELLO, "seed": 0} | body).json()


def test_stated_settings_travel_and_reach_every_front_end(stating, folder, tmp_path, run):
    path = stating(do_sample=True, max_new_tokens=20, **STATED)
    (path / "tokenizer_config.json").write_text(
        json.dumps({"chat_template": {"default": "{{ messages[0].content }}", "tool_use": "tools"}})
    )
    cast = castref.convert(path, tmp_path / "cast.safetensors")["out"]
    model = castref.load(castref.export(cast, tmp_path / "export")["out"], "cpu")
    assert model.encode(HELLO, tools=[]) == model.tokenizer.encode("tools", start=False)
    expected = model.generate(HELLO, seed=0, max_tokens=20, **STATED)
    assert model.generate(HELLO, seed=0) == expected
    assert "".join(Conversation(model, seed=0).say("Hello")) == expected
    assert served(model, {})["choices"][0]["message"]["content"] == expected
    assert run("generate", "--model", cast, "--chat", "--prompt", "Hello", "--seed", 0, "--json")["text"] == expected
    # The caller wins, even with the values that are castref's own defaults.
    plain = castref.load(folder, "cpu").generate("Hello", seed=0)
    assert model.generate("Hello", seed=0, max_tokens=128, **OURS) == plain != model.generate("Hello", seed=0)
    given = OURS | {"max_tokens": 9}
    assert served(model, given)["choices"][0]["message"]["content"] == model.generate(HELLO, seed=0, **given)


def test_what_the_file_leaves_out_keeps_our_default(stating):
    sampling = castref.load(stating(top_p=0.5, top_k=None), "cpu").stream("a").sampling
    assert (sampling.temperature, sampling.top_k, sampling.top_p) == (0.7, 0, 0.5)
    model = castref.load(stating(do_sample=False, temperature=0.6), "cpu")
    assert (model.stream("a").sampling.temperature, model.stream("a", temperature=2).sampling.temperature) == (0, 2)
    released = castref.load(Path(__file__).parents[1] / "fixtures/version1/chat.safetensors", "cpu")
    assert released.stream("a").sampling.temperature == 0.7


def test_the_penalty_counts_the_prompt_and_every_new_token(folder):
    generation = castref.load(folder, "cpu").stream(
        "abc", temperature=0, repetition_penalty=1000, max_tokens=40, ignore_eos=True
    )
    list(generation)
    assert len(set(generation.prompt + generation.tokens)) == len(generation.prompt) + 40


def test_no_setting_is_dropped_in_silence(stating):
    model = castref.load(stating(num_beams=4, typical_p=1.0, suppress_tokens=[5], max_length=10**6), "cpu")
    with pytest.warns(CastrefWarning, match=r"sets suppress_tokens=\[5\], num_beams=4, which"):
        model.stream("a")
    model = castref.load(stating(top_p=7), "cpu")
    with pytest.raises(CastrefError, match=r"generation_config\.json, top_p must be .* give --top-p"):
        model.stream("a")
    assert model.stream("a", top_p=1).sampling.top_p == 1


def test_the_caller_s_variables_reach_the_template(stating, run, monkeypatch):
    (path := stating()).joinpath("chat_template.jinja").write_text(SWITCHED)
    model, off = castref.load(path, "cpu"), {"enable_thinking": False}
    assert model.tokenizer.decode(model.encode(HELLO, chat_template_kwargs=off)) == "Hello at once"
    expected = model.generate(HELLO, chat_template_kwargs=off, seed=0, max_tokens=9)
    assert expected != model.generate(HELLO, seed=0, max_tokens=9)
    monkeypatch.setattr("sys.stdin", io.StringIO("Hello\n"))
    flags = ("chat", "--model", path, "--seed", 0, "--max-tokens", 9, "--chat-template-kwargs")
    assert run(*flags, json.dumps(off))[0] == expected + "\n"
    assert "give a JSON object" in run(*flags, "[]", status=2)[1]
    for own, asked, length in ((None, off, 13), (off, None, 13), (off, {"enable_thinking": True}, 5)):
        reply = served(model, {"max_tokens": 1, "chat_template_kwargs": asked}, chat_template_kwargs=own)
        assert reply["usage"]["prompt_tokens"] == length
    assert served(model, {"chat_template_kwargs": {"messages": []}})["error"]["param"] == "chat_template_kwargs"
    with pytest.raises(CastrefError, match="give --chat"):
        model.generate("Hello", chat_template_kwargs=off)
    with pytest.raises(CastrefError, match="only what JSON can hold"):
        model.encode(HELLO, chat_template_kwargs={"file": path})
