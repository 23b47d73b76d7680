"""A graded model's prompts are read at full depth, and its other tokens are not. No cache may mix the two up."""

import queue
from contextlib import closing
from dataclasses import replace

import numpy as np
import pytest

import tiny
from castref.interop.server.scheduler import Job, Scheduler
from castref.model import Model
from castref.text.conversation import Conversation
from castref.text.generation import Completion
from castref.text.likelihood import ContinuationScorer
from castref_engine.checkpoint.sources import open_checkpoint

PROMPT = [7 * index % 256 for index in range(40)]


@pytest.fixture(scope="module")
def model(folder):
    source = open_checkpoint(folder)
    return Model(replace(tiny.graded_checkpoint(source.config), text=source.text), "cpu", threads=1)


def served(model, scheduler, *prompts, max_tokens=40, **options):
    """The finished jobs, each with the log-probabilities of its tokens."""
    ended, results = queue.Queue(), []
    for prompt in prompts:
        completion, logprobs = (
            Completion(model.tokenizer, prompt, 320, max_tokens=max_tokens, seed=0, ignore_eos=True),
            [],
        )

        def deliver(token, logprobs=logprobs):
            logprobs.append(token.logprobs)
            if token.finish_reason:
                ended.put(None)

        results.append((Job(completion, 0, deliver, **options), logprobs))
    scheduler.submit([job for job, _ in results])
    for _ in prompts:
        ended.get(timeout=120)
    return results


def alone(model, prompt, **options):
    with closing(Scheduler(model.decoder, 1)) as scheduler:
        return served(model, scheduler, prompt, **options)[0]


def log_probabilities(model, ids, vocabulary=None):
    logits = np.float64(model.logits(ids[:-1]))[:, :vocabulary]
    return logits[np.arange(len(logits)), ids[1:]] - np.log(np.exp(logits).sum(axis=1))


def test_the_server_reuses_a_prompt_and_not_its_reply(model):
    with closing(Scheduler(model.decoder, 2)) as scheduler:
        ((first, _),) = served(model, scheduler, PROMPT)
        longer = [*PROMPT, *first.completion.tokens, 5]
        ((second, logprobs),) = served(model, scheduler, longer)
    assert second.cached_tokens == 32
    assert logprobs == alone(model, longer)[1]


def test_a_paused_job_goes_on_with_the_same_bits(model):
    prompts = [PROMPT, PROMPT[::-1]]
    with closing(Scheduler(model.decoder, 2, 3 * 64 * model.decoder.cache_bytes)) as scheduler:
        results = served(model, scheduler, *prompts)
    assert scheduler.pauses > 0
    assert [logprobs for _, logprobs in results] == [alone(model, prompt)[1] for prompt in prompts]


def test_a_prompt_s_logprobs_are_decode_s_and_change_no_answer(model):
    expected = alone(model, PROMPT)[1]
    with closing(Scheduler(model.decoder, 2)) as scheduler:
        ((job, logprobs),) = served(model, scheduler, PROMPT, scores_prompt=True)
        ((_, afterwards),) = served(model, scheduler, PROMPT)
    assert [each[0][1] for each in job.prompt_logprobs] == pytest.approx(
        log_probabilities(model, PROMPT, job.completion.sampling.vocabulary), abs=1e-4
    )
    assert logprobs == afterwards == expected


def test_a_continuation_is_scored_by_decode_s_function(model):
    total, _ = ContinuationScorer(model.decoder).score(PROMPT[:30], PROMPT[30:])
    assert total == pytest.approx(log_probabilities(model, PROMPT)[-10:].sum(), abs=1e-3)


def test_a_chat_reuses_its_last_prompt_and_not_the_reply(model):
    options = {"max_tokens": 9, "temperature": 0, "logit_bias": {model.tokenizer.encode(" ", start=False)[-1]: 100}}
    conversation = Conversation(model, **options)
    assert "".join(first := conversation.say("one")) == " " * 9
    second = conversation.say("two")
    assert second.prompt[: len(first.prompt) + 9] == first.prompt + first.tokens
    assert second.cached_tokens == len(first.prompt)


def test_a_generation_s_bits_are_those_of_its_decode_steps(model):
    summaries = []
    for tokens in (1, 30):
        list(generation := model.stream("The sky is blue because", max_tokens=tokens, seed=0, ignore_eos=True))
        summaries.append(generation.summary())
    assert summaries[0]["bits"] >= 6
    assert 0 < summaries[1]["bits"] < 0.7 * summaries[0]["bits"]
