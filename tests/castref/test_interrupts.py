"""After Ctrl-C at any point, a model gives the right result or an error."""

import itertools
import sys
from pathlib import Path

import numpy as np
import pytest

import castref
from castref import CastrefError
from castref.text import template
from castref.text.conversation import Conversation
from castref_engine.checkpoint.base import TextAssets
from interrupt_cases import interrupted

SPARSE = Path(__file__).parents[1] / "fixtures/version2/chat.safetensors"
OPTIONS = {"max_tokens": 3, "seed": 0, "temperature": 2.0, "ignore_eos": True}


@pytest.fixture(scope="module")
def model():
    return castref.load(SPARSE, "cpu", threads=1)


def result(generation):
    """The error that ends a generation, or all of its summary that repeats."""
    try:
        list(generation)
    except CastrefError as error:
        return str(error)
    return {key: value for key, value in generation.summary().items() if not key.endswith("_per_s")}


@pytest.mark.parametrize("options", [OPTIONS, OPTIONS | {"presence_penalty": 1.0}], ids=["plain", "penalised"])
def test_a_stream_goes_on_with_the_same_tokens_or_not_at_all(model, options):
    expected = result(model.stream("the river", **options))
    assert 0 < expected["sparsity"] < 1
    for point in itertools.count():
        generation = model.stream("the river", **options)
        if not interrupted(lambda: list(generation), point):  # noqa: B023
            break
        assert generation.tokens == expected["tokens"][: len(generation.tokens)]
        assert 0 <= generation.summary()["sparsity"] < 1
        assert result(generation) in (expected, "this generation was interrupted and cannot go on; start another")
        assert result(model.stream("the river", **options)) == expected
    assert point > 100


def test_a_chat_template_s_deadline_ends_with_it():
    assets, tracer = TextAssets(chat_template="{{ messages | length }}"), sys.gettrace()
    for point in itertools.count():
        stopped = interrupted(lambda: template.render(assets, [], {}), point)
        left = sys.gettrace()
        sys.settrace(tracer)
        assert left is tracer
        if not stopped:
            break
    assert point > 5


def test_a_sequence_is_refused_until_it_is_truncated(model):
    decoder, refused = model.decoder, 0

    def started():
        sequences = [decoder.new_sequence(), decoder.new_sequence()]
        decoder.decode(sequences, [5, 6])
        return sequences

    expected = decoder.decode(started(), [7, 8])
    for point in itertools.count():
        sequences = started()
        if not interrupted(lambda: decoder.decode(sequences, [7, 8]), point):  # noqa: B023
            break
        if sequences[0].length > 1:
            refused += 1
            with pytest.raises(CastrefError, match="was interrupted; truncate it"):
                decoder.decode(sequences, [7, 8])
        for sequence in sequences:
            sequence.truncate(1)
        assert np.array_equal(decoder.decode(sequences, [7, 8]), expected)
    assert refused


def test_a_conversation_goes_on_from_what_was_said(model):
    def say(conversation, answers):
        answers.append(conversation.say("one"))
        list(answers[0])

    for point in itertools.count(step=3):
        conversation, answers = Conversation(model, **OPTIONS), []
        if not interrupted(lambda: say(conversation, answers), point):  # noqa: B023
            break
        earlier = [
            {"role": "user", "content": "one"},
            {"role": "assistant", "content": "".join(a.text for a in answers)},
        ]
        fresh = model.stream([*earlier * len(answers), {"role": "user", "content": "two"}], **OPTIONS)
        answer = conversation.say("two")
        assert (list(answer), answer.prompt, answer.tokens) == (list(fresh), fresh.prompt, fresh.tokens)
    assert point > 100


def test_a_later_turn_ends_an_unfinished_answer_and_leaves_its_metrics(model):
    conversation = Conversation(model, **OPTIONS | {"max_tokens": 12})
    next(first := conversation.say("one"))
    summary = first.summary()
    list(second := conversation.say("two"))
    assert first.summary() == summary
    with pytest.raises(CastrefError, match="cannot go on"):
        next(first)
    conversation.say("three")
    assert list(second) == []
