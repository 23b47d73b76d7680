"""Answers in JSON. The model is random, so whatever fits a schema does so by the grammar alone."""

import json
from typing import Literal

import jsonschema
import openai
import pydantic
import pytest

import castref
from castref_engine.checkpoint.sources import open_checkpoint
from castref_gpu.decoder import CudaDecoder
from serving import HELLO, ask, serving

SHORT = {"type": "string", "maxLength": 5}
DIGIT = {"type": "integer", "minimum": -3, "maximum": 9}
SCHEMAS = [
    {"type": "object", "properties": {"a": SHORT, "é": DIGIT, "c": {"type": "boolean"}}, "required": ["a", "é"]},
    {"type": "array", "items": {"anyOf": [DIGIT, {"type": "null"}]}, "minItems": 1, "maxItems": 4},
    {"type": "string", "pattern": "^[A-C]{2}-[0-9]$"},
    {"enum": ["</s>", 12, {"a": None}]},
    {"$defs": {"d": DIGIT}, "type": "object", "properties": {"x": {"$ref": "#/$defs/d"}}, "required": ["x"]},
    DIGIT,
]


@pytest.fixture(scope="module")
def roomy(model):
    with serving(model) as client:
        yield client


def nested(levels, schema):
    return nested(levels - 1, {"type": "array", "items": schema}) if levels else schema


def chain(links, levels=1):
    parts = {f"d{i}": nested(levels, {"$ref": f"#/$defs/d{i + 1}"}) for i in range(links)}
    return {"$defs": parts | {f"d{links}": DIGIT}, "$ref": "#/$defs/d0"}


def object_of(keys):
    return {"type": "object", "properties": {f"k{i}": {"type": "null"} for i in range(keys)}}


def format_of(schema):
    return {"type": "json_schema", "json_schema": {"name": "answer", "schema": schema}}


@pytest.mark.parametrize("schema", SCHEMAS)
def test_sampled_answers_fit_their_schema(client, model, schema):
    reply = client.chat.completions.create(
        model="tiny", messages=HELLO, response_format=format_of(schema), n=12, seed=0
    )
    for choice in reply.choices:
        assert choice.finish_reason == "stop"
        jsonschema.validate(json.loads(choice.message.content), schema)
    assert len({choice.message.content for choice in reply.choices}) > 1
    assert (
        model.generate(HELLO, json_schema=schema, seed=0, temperature=1, max_tokens=300)
        == reply.choices[0].message.content
    )


def test_the_client_parses_whole_and_streamed(client):
    class Star(pydantic.BaseModel):
        colour: Literal["red", "blue"]
        name: str = pydantic.Field(max_length=4)

    options = {"model": "tiny", "messages": HELLO, "response_format": Star, "seed": 3, "stop": ['"']}
    message = client.chat.completions.parse(**options).choices[0].message
    with client.chat.completions.stream(**options) as stream:
        assert stream.get_final_completion().choices[0].message.parsed == message.parsed is not None
    assert client.chat.completions.create(model="tiny", messages=[*HELLO, message, *HELLO], max_tokens=1).choices


def test_json_object_is_any_object_and_a_cut_is_reported(client, folder, run):
    closing = {"92": 6, "1": 6}  # the tokens } and "
    options = {"model": "tiny", "messages": HELLO, "response_format": {"type": "json_object"}, "seed": 0}
    choices = client.chat.completions.create(n=8, logit_bias=closing, **options).choices
    assert all(isinstance(json.loads(choice.message.content), dict) for choice in choices)
    assert client.chat.completions.create(max_tokens=1, **options).choices[0].finish_reason == "length"
    command = ["generate", "--model", folder, "--seed", 0]
    jsonschema.validate(json.loads(run(*command, "--json-schema", json.dumps(SCHEMAS[0]))[0]), SCHEMAS[0])
    assert "cut off" in run(*command, "--response-format", '{"type": "json_object"}', "--max-tokens", 1, status=1)[1]


def test_no_default_limit_cuts_json_short(roomy, model, run, folder):
    schema = {"const": "a" * 150}  # a token for each letter
    _, reply = ask(roomy, {"prompt": "a", "json_schema": schema, "seed": 0})
    printed, _ = run("generate", "--model", folder, "--json-schema", json.dumps(schema), "--seed", 0)
    for text in (reply["choices"][0]["text"], printed, model.generate("a", json_schema=schema, seed=0)):
        assert json.loads(text) == schema["const"]


@pytest.mark.parametrize(
    ("schema", "part"),
    [
        ({"properties": {"a": {"type": "array", "uniqueItems": True}}}, "uniqueItems"),
        ({"type": "array", "uniqueItems": True, "x-guidance": {"lenient": True}}, "uniqueItems"),
        ({"type": "string", "format": "colour"}, "colour"),
        ({"type": "string", "pattern": "(?=a)b"}, "look-ahead"),
        ({"oneOf": [{"type": "string"}, {"maxLength": 3}]}, "oneOf"),
        ({"$ref": "#/nowhere"}, "nowhere"),
        ({"type": "integer", "minimum": 3, "maximum": 1}, "minimum"),
        ([], "dictionary|JSON object"),
        ({"$ref": "#"}, "no text can complete it"),
        (chain(500), "500 distinct values of"),
        (nested(128, DIGIT), "128 levels"),
        (object_of(1001), "1,000 keys in one"),
        ({"anyOf": [{"required": list("a" * 1000)}] * 11}, "10,000 keys in all"),
        ({"anyOf": [{}] * 10_000}, "10,000 JSON objects"),
        ({"enum": [1] * 50_000}, "50,000 JSON keys and values"),
        ({"const": {"description": "a" * 4097}}, "4,096 characters"),
    ],
)
def test_a_schema_that_cannot_be_enforced_is_refused_by_its_part(roomy, model, schema, part):
    with pytest.raises(openai.BadRequestError, match=part) as error:
        roomy.chat.completions.create(model="tiny", messages=HELLO, response_format=format_of(schema))
    assert error.value.param == "response_format"
    with pytest.raises(castref.CastrefError, match=part):
        model.generate("a", json_schema=schema)


@pytest.mark.parametrize(
    "schema", [chain(499, levels=18), object_of(1000), {"const": "a" * 4096, "description": "b" * 9000}]
)
def test_a_schema_at_the_limits_is_enforced(roomy, schema):
    status, reply = ask(roomy, {"prompt": "a", "json_schema": schema, "max_tokens": 12, "seed": 0})
    assert (status, reply["choices"][0]["text"].strip()[0] in '[{"') == (200, True)


def test_a_schema_that_fails_in_mid_decode_ends_its_request_alone(client, model, caplog):
    schema = {"type": "array", "items": {"type": "string", "pattern": "^abc$", "maxLength": 2}, "minItems": 1}
    options = {"model": "tiny", "messages": HELLO, "response_format": format_of(schema), "seed": 0}
    with pytest.raises(openai.BadRequestError, match="cannot be enforced") as whole:
        client.chat.completions.create(**options)
    stream = client.chat.completions.create(stream=True, **options)
    with pytest.raises(openai.APIError, match="cannot be enforced") as streamed:
        list(stream)
    assert (whole.value.param, streamed.value.param, caplog.messages) == ("response_format", "response_format", [])
    assert ask(client, {"prompt": "a"})[0] == 200
    with pytest.raises(castref.CastrefError, match="cannot be enforced"):
        model.generate("a", json_schema=schema, seed=0)


def test_a_closed_object_does_not_gain_the_keys_of_what_it_extends(model):
    plain = {"properties": {"a": DIGIT}}
    both = {"$defs": {"a": plain}, "allOf": [{"$ref": "#/$defs/a"}], "type": "object", "additionalProperties": False}
    both |= {"properties": {"b": DIGIT}, "required": ["b"]}
    assert list(json.loads(model.generate("a", json_schema=both, seed=0))) == ["b"]


@pytest.mark.parametrize("option", [{"json_schema": SCHEMAS[2]}, {"logit_bias": {7: 9}}, {"frequency_penalty": 2}])
def test_cuda_applies_schemas_biases_and_penalties_as_the_cpu_does(runtime, model, folder, option):
    on_cuda = castref.load(folder, "cpu")
    on_cuda.decoder = CudaDecoder(open_checkpoint(folder), runtime=runtime)
    options = {"temperature": 0, "max_tokens": 8}
    assert on_cuda.generate("a", **options, **option) == model.generate("a", **options, **option)
    assert model.generate("a", **options, **option) != model.generate("a", **options)
