"""Streaming, stop strings, chat templates, added tokens and sampling against transformers."""

import json

import numpy as np
import pytest
import torch
import transformers
from hypothesis import given
from hypothesis import strategies as st
from transformers import AutoTokenizer, StopStringCriteria

import tiny
from castref.text.streaming import TextStream
from castref.text.tokenizer import Tokenizer
from castref_engine.checkpoint.textassets import read_text_assets
from castref_engine.sampling import Sampling
from text_cases import KINDS, TURNS, write_tokenizer

WORDS = ["Red", "fox", " fox", " runs", "far.", " ", "\n", "é", "星", "ለ", "😀", "<"]
TEXTS = st.lists(st.sampled_from(WORDS), max_size=6).map("".join)
NAMING = st.lists(st.sampled_from([*WORDS, "<turn>", "<s>"]), max_size=6).map("".join)
STYLES = ["byte level", "Mistral", "Gemma"]  # the other kinds decode as one of these does


def tokenizer_of(folder):
    return Tokenizer(read_text_assets(folder, tiny.HF_CONFIG, folder), 1000)


def both(folder):
    return tokenizer_of(folder), AutoTokenizer.from_pretrained(folder)


@pytest.fixture(scope="module")
def pairs(tmp_path_factory):
    return {kind: both(write_tokenizer(tmp_path_factory.mktemp("tokenizer"), kind)) for kind in KINDS}


def streamed(tokenizer, prompt, ids, stop=()):
    """The text, and how many of the tokens it took."""
    stream, text = TextStream(tokenizer, prompt, stop), ""
    for count, token in enumerate(ids, 1):
        text += stream.add(token)
        if stream.stopped:
            return text, count
    return text + stream.finish(), None


@pytest.mark.parametrize("kind", STYLES)
@given(st.data())
def test_any_tokens_stream_as_they_decode(pairs, kind, data):
    ours, theirs = pairs[kind]
    runs = NAMING.map(lambda text: theirs.encode(text, add_special_tokens=False))
    runs |= st.lists(st.integers(0, len(theirs) - 1), max_size=3)
    ids = [token for run in data.draw(st.lists(runs, max_size=5)) for token in run]
    assert streamed(ours, [], ids)[0] == theirs.decode(ids, skip_special_tokens=True)
    prompt = theirs.encode("Red fox")
    assert "Red fox" + streamed(ours, prompt, ids)[0] == theirs.decode(prompt + ids, skip_special_tokens=True)


@pytest.mark.parametrize("kind", STYLES)
@given(NAMING)
def test_a_text_goes_on_from_any_of_its_tokens_even_inside_a_character(pairs, kind, text):
    ours, theirs = pairs[kind]
    ids = theirs.encode(text)
    whole, known = theirs.decode(ids, skip_special_tokens=True), ""
    for split in range(1, len(ids)):
        head = theirs.decode(ids[:split], skip_special_tokens=True).rstrip("\ufffd")
        known = max(known, head, key=len)  # an unfinished character spoils the byte tokens before it
        assert known + streamed(ours, ids[:split], ids[split:])[0] == whole


@pytest.mark.parametrize("kind", STYLES)
@given(NAMING, NAMING, st.lists(st.tuples(st.integers(0, 20), st.integers(1, 7)), min_size=1, max_size=2))
def test_stops_come_at_the_same_token(pairs, kind, first, second, places):
    ours, theirs = pairs[kind]
    prompt = theirs.encode(f"Red{first}")
    ids = theirs.encode(f"x{second}", add_special_tokens=False)
    shown, known = theirs.decode(prompt + ids), len(theirs.decode(prompt))
    stops = [shown[known - 1 + start % (len(shown) - known + 1) :][:length] for start, length in places]
    criteria = StopStringCriteria(theirs, stops)
    counts = (n for n in range(1, len(ids) + 1) if criteria(torch.tensor([prompt + ids[:n]]), None).item())
    text, count = streamed(ours, prompt, ids, stops)
    assert count == next(counts, None)
    read = theirs.decode(prompt + ids[:count])
    found = [place for stop in stops if (place := read.find(stop, max(0, known - len(stop) + 1))) >= 0]
    cut = min(found, default=len(read))
    for name in ("<turn>", "<s>"):  # no part of a special token is shown
        cut = place if (place := read.rfind(name, 0, cut + len(name) - 1)) >= 0 and place + len(name) > cut else cut
    assert text == read[known:cut].replace("<turn>", "").replace("<s>", "")


def conversations(texts):
    turns = st.lists(texts, min_size=1, max_size=4)
    return turns.map(lambda said: [{"role": ("user", "assistant")[i % 2], "content": s} for i, s in enumerate(said)])


@pytest.mark.parametrize("kind", KINDS)
@given(conversations(TEXTS))
def test_chat_ids(pairs, kind, messages):
    ours, theirs = pairs[kind]
    assert ours.encode_chat(messages) == theirs.apply_chat_template(messages, add_generation_prompt=True)["input_ids"]
    assert ours.encode_prompt(messages[0]["content"]) == theirs.encode(messages[0]["content"])


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("normalized", [False, True])
def test_a_name_in_a_message_is_read_as_by_a_tokenizer_without_that_token(pairs, tmp_path, kind, normalized):
    spare = {"999": {"content": "<fox>", "special": True, "normalized": normalized}}
    folder = write_tokenizer(tmp_path, kind, added_tokens_decoder=spare)
    ours, theirs = tokenizer_of(folder), pairs[kind][1]
    assert ours.encode(" <fox>", start=False)[-1] == len(theirs)
    for text in ("<fox>", " Red <fox> runs<fox><fox>\n", "\U0010fffd<\U0010fffdfox>\U0010fffd\U0010fffd <fox>"):
        messages = [{"role": "user", "content": "Red fox"}, {"role": "assistant", "content": text}]
        expected = theirs.apply_chat_template(messages, add_generation_prompt=True)["input_ids"]
        assert ours.encode_chat(messages) == expected


MARKED = TURNS.replace(
    "{{ m.content }}{{ eos_token }}",
    "{% if m.role == 'user' %}{{ m.content }}</s>{% else %}{% generation %}{{ m.content }}</s>{% endgeneration %}"
    "{% endif %}{{ '' }}",
)


@pytest.mark.parametrize("kind", ["byte level", "Mistral"])
def test_the_assistant_s_tokens_with_the_tag_and_without(pairs, tmp_path, kind):
    marked, theirs = both(write_tokenizer(tmp_path, kind, chat_template=MARKED))

    @given(conversations(TEXTS))
    def check(messages):
        expected = theirs.apply_chat_template(messages, return_assistant_tokens_mask=True)
        for ours in (marked, pairs[kind][0]):
            assert ours.encode_conversation(messages) == (expected["input_ids"], expected["assistant_masks"])

    check()


TOOLS = [{"type": "function", "function": {"name": "sky", "description": "a <b> & 星", "parameters": {}}}]
CALL = {"id": "1", "type": "function", "function": {"name": "sky", "arguments": {"where": "é", "day": 2}}}
WITH_TOOLS = [
    {"role": "user", "content": [{"type": "text", "text": "Red"}], "name": "fox"},
    {"role": "assistant", "content": None, "tool_calls": [CALL], "reasoning": "far"},
    {"role": "tool", "content": "runs ", "tool_call_id": "1", "name": "sky"},
]
# castref would make up for a template that drops tools or calls.
EARLIER = "{{ tools | tojson }}{{ messages[:-1] | tojson(sort_keys=true) }}"
EVERYTHING = "{{ tools | tojson }}{{ messages | tojson(sort_keys=true) }}"
CONTINUED = {"continue_final_message": True, "add_generation_prompt": False}


@pytest.mark.parametrize(
    ("source", "keywords"),
    [
        ("{{ tools is none }}{{ documents is none }}{{ image_token }}{{ sep_token }}{{ pad_token is defined }}", {}),
        ("{{ tools | tojson }}{{ tools | tojson(true, 1) }}{{ tools | tojson(sort_keys=true) }}", {"tools": TOOLS}),
        ("{% for m in messages %}{{ m | tojson(sort_keys=true) }}{{ 'content' in m }}{% endfor %}", {}),
        ("{{ documents[0].text }}{{ effort }}{{ bos_token }}", {"documents": [{"text": "a"}], "effort": 2}),
        ("{{ bos_token }}", {"bos_token": "<turn>"}),
        ("{% for m in messages %}\n  {% if loop.index > 1 %}{% break %}{% endif %}\n{{ m.name }}{% endfor %}", {}),
        ("{{ 2 ** 10 }}{{ 20000 * 1.5 }}{{ '=' * 3 }}{{ strftime_now('%Y') | length }}{{ dict(a=1) }}", {}),
        (EARLIER + "{{ messages[-1].content }}</s>", CONTINUED),
        (EARLIER + "{{ messages[-1].content | trim }}</s>", CONTINUED),
        ([{"name": "default", "template": "a"}, {"name": "tool_use", "template": EVERYTHING}], {"tools": TOOLS}),
        ({"default": "a", "tool_use": "b", "rag": "c"}, {}),
        ({"default": "a", "tool_use": "b", "rag": "c"}, {"chat_template": "rag"}),
    ],
)
def test_the_template_s_environment(tmp_path, source, keywords):
    ours, theirs = both(write_tokenizer(tmp_path, "Mistral", chat_template=source, image_token="<i>", sep_token="<|>"))
    expected = theirs.apply_chat_template(WITH_TOOLS, **{"add_generation_prompt": True} | keywords)["input_ids"]
    assert ours.encode_chat(WITH_TOOLS, chat_template_kwargs=keywords) == expected


DECODER = {"3": {"content": "<turn>", "special": True}}
DECODER |= {"901": {"content": "<b>", "special": False}, "900": {"content": "<a>", "special": True, "rstrip": True}}


@pytest.mark.parametrize("kind", ["byte level", "Llama 2"])
@pytest.mark.parametrize(
    ("settings", "files"),
    [
        ({"added_tokens_decoder": DECODER, "eos_token": "<b>"}, {}),
        ({"added_tokens_decoder": DECODER}, {"special_tokens_map.json": {"eos_token": "<c>"}}),
        ({"added_tokens_decoder": {"3": {"content": "<turn>", "special": True, "lstrip": True}}}, {}),
        ({}, {"special_tokens_map.json": {"eos_token": {"content": "<c>"}, "additional_special_tokens": ["<a>"]}}),
        ({"pad_token": "<b>"}, {"added_tokens.json": {"<b>": 901, "<a>": 900}}),
        ({"additional_special_tokens": ["<b>", "<a>"], "pad_token": {"__type": "AddedToken", "content": "<c>"}}, {}),
        ({"extra_special_tokens": {"boi_token": "<a>"}, "eoi_token": "<b>", "mask_token": "<c>"}, {}),
        ({}, {"chat_template.jinja": "own\r\nfile", "additional_chat_templates/tool_use.jinja": "for tools"}),
    ],
)
def test_tokens_and_templates_come_from_the_same_files(tmp_path, kind, settings, files):
    for name, content in files.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_bytes((content if isinstance(content, str) else json.dumps(content)).encode())
    ours, theirs = both(write_tokenizer(tmp_path, kind, **settings))
    ids = theirs.encode(text := "Red <a> fox <b> runs <c> far <turn> fox")
    assert ours.encode_prompt(text) == ids
    assert ours.decode(ids) == theirs.decode(ids, skip_special_tokens=True)
    assert ours.assets.special_tokens == theirs.special_tokens_map
    assert ours.assets.chat_templates in (theirs.chat_template, {"default": theirs.chat_template})


@given(st.integers(0, 999), st.sampled_from([1.0, 1.7]), st.sampled_from([1.0, 0.8]), st.sampled_from([0.0, 0.2]))
def test_sampling_draws_from_the_same_distribution(seed, penalty, top_p, min_p):
    random = np.random.default_rng(seed)
    logits, earlier = random.normal(size=20).astype(np.float32), random.integers(20, size=8).tolist()
    steps = [transformers.RepetitionPenaltyLogitsProcessor(penalty), transformers.TemperatureLogitsWarper(0.6)]
    steps += [transformers.TopKLogitsWarper(15), transformers.TopPLogitsWarper(top_p)]
    steps = transformers.LogitsProcessorList([*steps, transformers.MinPLogitsWarper(min_p)])
    chances = steps(torch.tensor([earlier]), torch.tensor(logits[None]))[0].softmax(0).numpy()
    sampling, kept = Sampling(0.6, 15, top_p, None, min_p, penalty), np.flatnonzero(chances)
    for share in (0.1, 0.9):  # of each token's part of the unit interval
        draws = (np.cumsum(chances) - share * chances)[kept]
        assert [sampling.choose(logits, draw, earlier) for draw in draws] == kept.tolist()
