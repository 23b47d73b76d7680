"""Whatever a reader is given, it works or raises `CastrefError`. `--hypothesis-profile long` tries much more."""

import gzip
import json
import shutil
from contextlib import suppress
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

import castref
import tiny
from castref import CastrefError
from castref.cli import main
from castref.data.corpus import Corpus
from castref.interop.server.bodies import ApiError
from castref.interop.server.protocol import ChatBody, CompletionBody
from castref.interop.server.requests import Defaults, prepare
from castref_engine.checkpoint.castfile import write_cast_file
from castref_engine.checkpoint.formats import INT8
from castref_engine.checkpoint.sources import open_checkpoint
from castref_engine.checkpoint.tensorfile import with_checksums

LIGHT = Path(__file__).parents[1] / "fixtures/version2/chat.safetensors"

pytestmark = pytest.mark.filterwarnings("ignore::castref_engine.errors.CastrefWarning")

WORDS = ["llama", "mistral", "qwen2", "qwen3", "castref", "yarn", "llama3", "linear", "fatrelu", "rs+", "int4", "F16"]
WORDS += ["sliding_attention", "../x", "", "\ud800", "\0", "user", "{{ 1 / 0 }}"]
KEYS = [*tiny.HF_CONFIG, "head_dim", "hidden_act", "hidden_act_param", "rms_norm_eps", "rope_theta", "rope_scaling"]
KEYS += ["rope_parameters", "rope_type", "factor", "beta_fast", "mscale", "attention_factor", "sliding_window"]
KEYS += ["use_sliding_window", "layer_types", "max_window_layers", "attention_bias", "quantization_config"]
KEYS += ["chat_template", "bos_token", "weight_map", "name", "template", "content", "role", "text", "casting"]
CASTING_KEYS = ["teacher", "fine_tuned_from", "quality", "source_weights", "sparsity", "timing_only"]
NUMBERS = st.integers(-2, 70) | st.sampled_from([2**31, 2**63, 10**400]) | st.floats()
VALUES = st.recursive(
    st.none() | st.booleans() | NUMBERS | st.sampled_from(WORDS),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.sampled_from(KEYS), inner, max_size=4),
    max_leaves=5,
)


def mutated(data, value, keys=KEYS):
    """A copy of some JSON with one part replaced, added or removed."""
    if not isinstance(value, dict | list) or not value or data.draw(st.integers(0, 7)) == 5:
        return data.draw(VALUES)
    copy = value.copy()
    if isinstance(value, list):
        key = data.draw(st.integers(0, len(value) - 1))
        copy[key] = mutated(data, value[key])
    elif (key := data.draw(st.sampled_from([*value, *value, *keys]))) in value and data.draw(st.integers(0, 7)) == 5:
        del copy[key]
    else:
        copy[key] = mutated(data, value.get(key))
    return copy


def use(source):
    """Returns the error's message, or "works"."""
    try:
        main(["inspect", "--model", str(source)])
        castref.convert(source, source.with_name("converted"))
        shutil.rmtree(source.with_name("exported"), ignore_errors=True)
        castref.export(source, source.with_name("exported"))
        model = castref.load(source, "cpu", threads=2)
        assert model.logits([0, 1, 2]).shape == (3, model.config.vocab_size)
        for chat in (False, True):
            assert isinstance(model.generate("", chat=chat, max_tokens=2, seed=0), str)
    except CastrefError as error:
        return str(error)
    return "works"


@pytest.fixture(scope="module")
def scratch(tmp_path_factory):
    return tmp_path_factory.mktemp("fuzz")


@pytest.fixture(scope="module", params=["plain", "light"])
def parts(request, folder, scratch):
    """A cast file's description, the entries of its tensors, their checksums by name, and its data."""
    source = open_checkpoint(LIGHT) if request.param == "light" else open_checkpoint(folder).in_format(INT8)
    write_cast_file(path := scratch / "whole", source)
    content = path.read_bytes()
    entries = json.loads(content[8 : (end := 8 + int.from_bytes(content[:8], "little"))])
    metadata = entries.pop("__metadata__")
    sums = dict(zip(sorted(entries), metadata["castref_checksums"].split(), strict=True))
    return json.loads(metadata["castref"]), entries, sums, content[end:]


def cast_file(description, entries, sums, tensors):
    """The bytes of a file whose header passes its checksum, so that the parser sees it. With no sums it has none."""
    metadata = {"castref": json.dumps(description)}
    metadata = with_checksums(metadata, entries, sums) if sums else metadata
    header = json.dumps({"__metadata__": metadata} | entries if isinstance(entries, dict) else entries).encode()
    return len(header).to_bytes(8, "little") + header + tensors


def test_an_edited_file_reaches_the_parser(parts, scratch):
    description, entries, sums, tensors = parts
    for edit, outcome in (({}, "works"), ({"bos_id": 1}, "works"), ({"dtype": "int3"}, "int3")):
        for stated in (sums, None):
            (scratch / "a").write_bytes(cast_file(description | edit, entries, stated, tensors))
            assert outcome in use(scratch / "a")


@given(data=st.data())
def test_a_cast_file_s_description(parts, scratch, data):
    description, entries, sums, tensors = parts
    part = data.draw(st.sampled_from(["config", "casting", "description", "tensors"]))
    if part == "tensors":
        entries, sums = mutated(data, entries, []), None
    elif part == "description":
        description = mutated(data, description, ["named_templates", "generation"])
    else:
        description = description | {part: mutated(data, description[part], CASTING_KEYS * (part == "casting"))}
    (scratch / "a").write_bytes(cast_file(description, entries, sums, tensors))
    assert "checksum" not in use(scratch / "a")


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@given(data=st.data())
def test_a_cast_file_s_bytes(parts, scratch, data):
    description, entries, _, tensors = parts
    content = bytearray(cast_file(description, entries, None, tensors))
    for place, noise in data.draw(st.lists(st.tuples(st.integers(0, len(content)), st.binary(max_size=6)), max_size=4)):
        content[place : place + len(noise)] = noise
    (scratch / "b").write_bytes(content[: data.draw(st.none() | st.integers(0, len(content)))])
    assert "checksum" not in use(scratch / "b")


@given(data=st.data())
def test_a_folder_s_json(folder, scratch, data):
    shutil.rmtree(scratch / "folder", ignore_errors=True)
    copy = shutil.copytree(folder, scratch / "folder")
    names = ["config"] * 4 + ["tokenizer_config", "tokenizer", "generation_config", "model.safetensors.index"]
    for name in data.draw(st.lists(st.sampled_from(names), min_size=1, max_size=3)):
        path = copy / f"{name}.json"
        path.write_text(
            json.dumps(mutated(data, json.loads(path.read_bytes()) if path.exists() else {"weight_map": {}}))
        )
    use(copy)


@given(
    lines=st.lists(st.binary(max_size=9) | st.text().map(str.encode) | VALUES.map(lambda v: json.dumps(v).encode())),
    mark=st.sampled_from([b"", b"", b"\xff\xfe", b"\xef\xbb\xbf"]),
    name=st.sampled_from(["a.txt", "a.jsonl", "a.txt.gz", "a.jsonl.gz", "a.txt.xz", "a.txt.bz2", "a.json", "a.csv"]),
    kept=st.none() | st.integers(0, 40),
)
def test_a_corpus(scratch, lines, mark, name, kept):
    content = mark + b"\n".join(lines)
    (scratch / name).write_bytes((gzip.compress(content) if name.endswith(".gz") else content)[:kept])
    with suppress(CastrefError):
        assert all(0 < len(piece.text) <= 2 * 16 + len(content) for piece in Corpus(scratch / name).pieces(16))


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return castref.load(tiny.write_model_folder(tmp_path_factory.mktemp("roomy"), max_position_embeddings=999), "cpu")


SCHEMA = {"type": "object", "properties": {"a": {"type": "array", "items": {"enum": [1]}}}, "required": ["a"]}
TOOL = {"type": "function", "function": {"name": "f", "parameters": SCHEMA}}
CALL = {"role": "assistant", "tool_calls": [{"id": "a", "function": {"name": "f", "arguments": "{}"}}]}
USER = {"role": "user", "content": [{"type": "text", "text": "a"}]}
BODIES = [
    {"prompt": [1, 2]},
    {"prompt": ["a", [1]], "logit_bias": {"1": 2}, "echo": True},
    {"messages": [USER]},
    {"messages": [USER], "response_format": {"type": "json_schema", "json_schema": {"schema": SCHEMA}}},
    {"messages": [USER], "tools": [TOOL], "tool_choice": TOOL},
    {"messages": [CALL, {"role": "tool", "tool_call_id": "a", "content": "b"}]},
]
FIELDS = ["model", "max_tokens", "temperature", "top_p", "top_k", "seed", "stop", "stream_options", "logprobs", "n"]
FIELDS += ["presence_penalty", "best_of", "json_schema", "reasoning_effort", "parallel_tool_calls"]


@pytest.mark.parametrize("body", BODIES)
@given(data=st.data())
def test_a_request(model, body, data):
    with suppress(ApiError):
        parsed = (ChatBody if "messages" in body else CompletionBody).parse(mutated(data, body, FIELDS))
        completion = prepare(parsed, model, model.decoder.context, Defaults(), None).completions[0]
        assert completion.choose(model.logits(completion.prompt)[-1]) < 258
