"""A schema's grammar takes the JSON that `jsonschema` finds valid, however it is spelled, and no other."""

import json
import random
from dataclasses import replace

import jsonschema
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import tiny
from castref.text.structured import strings
from castref.text.structured.rules import json_grammar
from castref.text.structured.schemas import Asked, SchemaError
from castref.text.tokenizer import Tokenizer
from castref_engine.checkpoint.base import TextAssets

END = 257
TEXT, WHOLE, NULL = {"type": "string"}, {"type": "integer"}, {"type": "null"}
SHORT_ESCAPES = dict(zip('"\\/\b\f\n\r\t', '"\\/bfnrt', strict=True))


def tokenizer_with(*added):
    inner = tiny.byte_tokenizer()
    inner.add_tokens(list(added))
    return Tokenizer(replace(TextAssets(inner.to_str()), end_ids=(END,)), 300)


TOKENIZER = tokenizer_with("<code>")


def takes(grammar, text):
    """Whether each of the text's tokens is allowed in its turn, and then its end."""
    matcher, (tokens,) = grammar.matcher(), TOKENIZER.encode_text([text])
    for place, token in enumerate(tokens, 1):
        if not matcher.allowed()[token]:
            return False
        if matcher.advance(token):
            return place == len(tokens)
    return bool(matcher.allowed()[END])


def grammar_of(schema, strict=None):
    return json_grammar(TOKENIZER, Asked(schema, strict))


def object_of(required=None, **properties):
    return {"type": "object", "properties": properties, "required": list(properties) if required is None else required}


def spelled(value, rng):
    """The value as JSON, with its keys in any order, and any escapes, blanks and forms of numbers."""

    def blank():
        return rng.choice(["", "", " ", "  ", "\n", "\r\n\t\t", "\n" + " " * 30])

    def character(each):
        units = each.encode("utf-16-be").hex()
        ways = ["".join(f"\\u{case(units[i : i + 4])}" for i in range(0, len(units), 4)) for case in (str, str.upper)]
        ways += ["\\" + SHORT_ESCAPES[each]] if each in SHORT_ESCAPES else []
        return rng.choice(ways + [each] * 3 * (each >= " " and each not in '"\\'))

    if isinstance(value, str):
        return f'"{"".join(map(character, value))}"'
    if isinstance(value, list):
        return f"[{blank()}{f'{blank()},{blank()}'.join(spelled(item, rng) for item in value)}{blank() * bool(value)}]"
    if isinstance(value, dict):
        items = rng.sample(list(value.items()), len(value))
        members = (f"{spelled(key, rng)}{blank()}:{blank()}{spelled(item, rng)}" for key, item in items)
        return f"{{{blank()}{f'{blank()},{blank()}'.join(members)}{blank() * bool(value)}}}"
    if isinstance(value, float) and value % 1:
        return rng.choice(
            [repr(value), np.format_float_scientific(value, trim="-"), np.format_float_positional(value) + "0"]
        )
    return json.dumps(value) + rng.choice(["", ".0"]) * (type(value) is int)


TEXTS = st.text(st.sampled_from('ab/"\\\n\x01é星😀') | st.characters(codec="utf-8"), max_size=4) | st.just("<code></s>")
INTEGERS = st.integers(-1200, 1200)
FLOATS = st.floats(-1e3, 1e3, allow_subnormal=False).filter(lambda x: x % 1) | st.sampled_from([1e-5, -2.5e-7, 0.5])
SCALARS = st.none() | st.booleans() | TEXTS | INTEGERS | FLOATS
VALUES = st.recursive(SCALARS, lambda inner: st.lists(inner, max_size=2) | st.dictionaries(TEXTS, inner, max_size=2))
PATTERNED = {r"^[a-cé😀/]{2,3}$": ["a/", "é😀c"], r"\d[\n ]": ["x1\n", "2 "], r'^$|^(ü|[^a-z"])+\.': ["", "ü星.x"]}


@st.composite
def cases(draw, depth=2):
    """A schema and a value that fits it."""
    kind = draw(st.sampled_from(["text", "pattern", "number", "enum", "any", *["list", "object", "choice"] * depth]))
    if kind == "text":
        text = draw(TEXTS)
        return TEXT | draw(st.sampled_from([{}, {"maxLength": len(text)}, {"minLength": len(text)}])), text
    if kind == "pattern":
        pattern = draw(st.sampled_from(list(PATTERNED)))
        return TEXT | {"pattern": pattern, "maxLength": 9}, draw(st.sampled_from(PATTERNED[pattern]))
    if kind == "number":
        low, value, high = sorted(draw(st.lists(INTEGERS | FLOATS, min_size=3, max_size=3)))
        bounds = [{}, {"minimum": value}, {"maximum": value}, {"minimum": low, "maximum": high}]
        bounds += [{"exclusiveMinimum": low, "exclusiveMaximum": high}] * (low < value < high)
        return {"type": "number" if value % 1 else "integer"} | draw(st.sampled_from(bounds)), value
    if kind in ("enum", "any"):
        values = draw(st.lists(VALUES, min_size=1, max_size=3))
        return {"enum": values} if kind == "enum" else {}, values[-1]
    inner = draw(st.lists(cases(depth - 1), min_size=1, max_size=4))
    if kind == "choice":
        return {"anyOf": [schema for schema, _ in inner]}, draw(st.sampled_from(inner))[1]
    if kind == "list":
        *firsts, (rest, item) = inner
        value = [value for _, value in firsts] + [item] * draw(st.integers(0, 2))
        counts = draw(st.sampled_from([{}, {"minItems": len(value)}, {"maxItems": len(value)}]))
        return {"type": "array", "prefixItems": [schema for schema, _ in firsts], "items": rest} | counts, value
    members = dict(zip(draw(st.lists(TEXTS, min_size=4, max_size=4, unique=True)), inner, strict=False))
    value = {key: item for key, (_, item) in members.items() if draw(st.booleans())}
    parts = [
        {"properties": {key: schema}, "required": [key] * (key in value and draw(st.booleans()))}
        for key, (schema, _) in members.items()
    ]
    counts = draw(st.sampled_from([{}, {}, {"minProperties": len(value)}, {"maxProperties": len(value)}]))
    return {"type": "object", "allOf": parts[1:]} | parts[0] | counts, value


@settings(max_examples=250)
@given(cases(), st.integers(0, 1 << 30))
def test_valid_json_passes_in_any_order_and_with_any_escapes(case, seed):
    schema, value = case
    jsonschema.Draft202012Validator(schema).validate(value)
    text = spelled(value, random.Random(seed))
    assert json.loads(text) == value
    assert takes(grammar_of(schema), text)


def sampled(grammar, rng):
    """A random text of the grammar, which likes to close what it has opened."""
    weights, matcher, tokens = np.ones(TOKENIZER.size), grammar.matcher(), []
    weights[[*TOKENIZER.encode_text(['"}]'])[0], END]] = 30
    while True:
        chances = weights * matcher.allowed()
        tokens.append(int(rng.choice(len(chances), p=chances / chances.sum())))
        if tokens[-1] == END or matcher.advance(tokens[-1]):
            return TOKENIZER.decode(tokens)


@settings(max_examples=120)
@given(cases(), st.sampled_from([None, True]), st.integers(0, 1 << 30))
def test_whatever_a_model_writes_is_valid(case, strict, seed):
    text = sampled(grammar_of(case[0], strict), np.random.default_rng(seed))
    jsonschema.Draft202012Validator(case[0]).validate(json.loads(text))


@settings(max_examples=60)
@given(INTEGERS | FLOATS, st.sampled_from(["minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum"]), st.data())
def test_a_bound_divides_the_numbers_exactly(bound, keyword, data):
    schema = {"type": "number", keyword: bound}
    grammar, validator = grammar_of(schema), jsonschema.Draft202012Validator(schema)
    near = [bound, -bound, 0, bound * 10, bound / 10, *(float(np.nextafter(bound, end)) for end in (-9e9, 9e9))]
    for number in [*near, *data.draw(st.lists(INTEGERS | FLOATS, max_size=4))]:
        for text in (json.dumps(number), np.format_float_scientific(number, trim="-")) if number else ("0",):
            assert takes(grammar, text) == validator.is_valid(number), text


def tagged(name):
    return object_of(kind={"const": name}, **{name: WHOLE})


ROWS = {"type": "array", "items": {"allOf": [{"$ref": "#/$defs/Base"}, object_of(note=TEXT)]}}
TREE = object_of([], children={"type": "array", "items": {"$ref": "#"}}, never=False)
MANY = {f"k{number}": None for number in range(70)}
FIRST_BACKWARDS = dict.fromkeys([*list(MANY)[53::-1], *list(MANY)[54:]])


@pytest.mark.parametrize(
    ("schema", "valid", "others"),
    [
        (ROWS | {"$defs": {"Base": object_of(id=WHOLE)}}, [[{"note": "a", "id": 1}]], [[{"id": 1}]]),
        (TREE, [{"children": [{}, {"children": []}]}], [{"never": 1}, {"children": [1]}]),
        ({"oneOf": [tagged("a"), tagged("b"), NULL]}, [{"b": 1, "kind": "b"}, None], [{"kind": "a", "b": 1}]),
        ({"oneOf": [{"const": str(number)} for number in range(99)]}, ["98"], ["99"]),
        ({"$ref": "#leaf", "$defs": {"a": {"$anchor": "leaf"} | WHOLE}}, [1], [1.5, "1"]),
        ({"$id": "http://a.test/a", "$ref": "b", "$defs": {"b": {"$id": "b"} | NULL}}, [None], [1]),
        (object_of(a=WHOLE), [{"a": 1}], [{"a": 1, "b": 2}]),
        (object_of(["a", "b"], a=WHOLE), [{"b": [], "a": 1}], [{"a": 1}]),
        (object_of(a=WHOLE) | {"additionalProperties": TEXT}, [{"b": "", "a": 1}], [{"a": ""}, {"a": 1, "b": 1}]),
        ({"patternProperties": {"^x": WHOLE}, "properties": {"xa": {"minimum": 1}}}, [{"xb": 0}], [{"xa": ""}]),
        ({"propertyNames": {"pattern": "^a"}, "maxProperties": 1}, [{"ab": 1}], [{"b": 1}, {"a": 1, "ab": 1}]),
        ({"propertyNames": {"enum": ["a"]}, "minProperties": 1}, [{"a": 1}], [{"b": 1}, {}]),
        (object_of(**dict.fromkeys(MANY, NULL)), [MANY, FIRST_BACKWARDS], [dict.fromkeys(list(MANY)[:-1])]),
        (object_of([], **dict.fromkeys(MANY, NULL)), [dict.fromkeys(reversed(MANY)), {}], []),
        ({"items": [WHOLE], "additionalItems": False}, [[], [1]], [[1, 1]]),
        ({"type": ["integer", "null"], "multipleOf": 5, "maximum": 20}, [15, None], [25, 7]),
        ({"minimum": 1, "exclusiveMinimum": True}, [1.5], [1]),
        ({"enum": ["a", "bb", 1, 7, True], "maxLength": 1, "maximum": 3}, ["a", 1, True], ["bb", 7, False]),
        ({"type": "array", "items": TEXT | {"pattern": r"^\p{Lu}$"}}, [["A", "B"]], [["a"]]),
        ({"maximum": 1.7976931348623157e308, "minimum": -(2**63)}, [1e300, -(2**63)], [-(2**63) - 1]),
    ],
)
def test_keywords(schema, valid, others):
    grammar = grammar_of(schema)
    assert [takes(grammar, json.dumps(value)) for value in valid + others] == [True] * len(valid) + [False] * len(
        others
    )


FORMATS = {
    "date": (["2024-02-29", "2000-02-29"], ["2023-02-29", "1900-02-29", "2024-04-31"]),
    "time": (["23:59:01.5+01:00"], ["24:00:00Z", "12:00:00"]),
    "date-time": (["2026-12-31T01:02:03Z"], ["2026-12-31"]),
    "duration": (["P1Y2DT3M", "P2W"], ["P", "P1H"]),
    "email": (["a.b+c@d-e.fg"], ["a@", "a..b@c"]),
    "hostname": (["a-1.b"], ["-a"]),
    "ipv4": (["0.10.199.255"], ["256.1.1.1", "01.1.1.1"]),
    "ipv6": (["::", "1::", "a:b::1", "1:2:3:4:5:6:7:8", "::ffff:1.2.3.4"], ["1:2", "1::2::3", "1:2:3:4::5:6:7:8"]),
    "uri": (["https://a.test/b?c=%20#d"], ["a b", "//a"]),
    "uuid": (["123e4567-e89b-12d3-a456-426614174000"], ["123"]),
}


@pytest.mark.parametrize("name", strings.FORMATS)
def test_formats(name):
    grammar, (valid, others), rng = grammar_of({"format": name}), FORMATS[name], random.Random(0)
    assert [text for text in valid + others if takes(grammar, spelled(text, rng))] == valid


def test_a_key_comes_once():
    assert not takes(grammar_of(object_of([], a=WHOLE, b=WHOLE)), '{"a": 1, "a": 2}')


def test_strict_keeps_the_order_of_required_keys_and_integers_plain_but_drops_no_key():
    grammar = grammar_of(object_of(["c", "a"], a=WHOLE, b=WHOLE, c=WHOLE), strict=True)
    texts = ['{"a": 1, "c": 1, "b": 1}', '{"c": 1, "a": 1}', '{"a": 1.0, "c": 1}']
    assert [takes(grammar, text) for text in texts] == [True, False, False]


@pytest.mark.parametrize(
    ("part", "valid", "other"),
    [
        ({"type": "array", "uniqueItems": True, "items": WHOLE}, [1], ["a"]),
        (TEXT | {"format": "colour", "maxLength": 3}, "red", "blue"),
        (TEXT | {"pattern": "(?=a)b"}, "a", 1),
        ({"oneOf": [TEXT, TEXT | {"maxLength": 3}]}, "long", 1),
        (WHOLE | {"not": {"const": 3}}, 2, "a"),
    ],
)
def test_what_cannot_be_enforced_is_left_out_only_if_strict_is_false(part, valid, other):
    grammar = grammar_of(object_of(a=part), strict=False)
    assert [takes(grammar, json.dumps(value)) for value in ({"a": valid}, {"a": other}, {})] == [True, False, False]
    for strict in (None, True):
        with pytest.raises(SchemaError, match="cannot be enforced"):
            grammar_of(object_of(a=part), strict)


@pytest.mark.parametrize(
    ("schema", "reason"),
    [
        (object_of(a={"$ref": "#"}), "no text can complete it"),
        ({"allOf": [{"anyOf": [{"title": "a"}, {"title": "b"}]} for _ in range(40)]}, "multiplied out"),
        ({"$ref": "https://a.test/schema"}, "leads nowhere"),
        ({"maxLength": "3"}, "maxLength cannot be"),
        ({"properties": {"a": 1}}, "must be a JSON object"),
    ],
)
def test_a_schema_that_is_broken_is_refused(schema, reason):
    with pytest.raises(SchemaError, match=reason):
        grammar_of(schema, strict=False)
