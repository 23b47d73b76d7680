"""Turns, shared prompts and the budget of KV cache. The order of events is checked, and never their time."""

import gc
import queue
import threading
import weakref
from contextlib import closing

import pytest
from starlette.testclient import TestClient

import castref
import tiny
from castref.interop.server import create_app
from castref.interop.server.scheduler import Job, Scheduler
from castref.text.generation import Completion
from castref_engine.checkpoint.sources import open_checkpoint
from castref_gpu.decoder import CudaDecoder
from serving import ask, running, serving, wait_until


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    folder = tiny.write_model_folder(tmp_path_factory.mktemp("long"), max_position_embeddings=2100)
    return castref.load(folder, "cpu", threads=1)


def prompt_of(length, seed):
    return [seed] + [(seed + 7 * index) % 256 for index in range(1, length)]


def run_all(model, scheduler, requests, max_tokens=1):
    """Submits each request's prompts, all before any work starts. Returns the jobs in the order of their ends."""
    ended = queue.Queue()

    def job_of(prompt):
        options = {"max_tokens": max_tokens, "seed": 0, "ignore_eos": True}
        job = Job(Completion(model.tokenizer, prompt, 2100, **options), None, None)
        job.deliver = lambda event: ended.put(event) if isinstance(event, Exception) else job.done and ended.put(job)
        return job

    with scheduler._changed:
        for prompts in requests:
            scheduler.submit([job_of(prompt) for prompt in prompts])
    return [ended.get(timeout=120) for prompts in requests for _ in prompts]


@pytest.fixture
def chunks(model, monkeypatch):
    """The first token and the length of each sequence, after each of its prefills."""
    prefill, seen = model.decoder.prefill, []

    def watched(sequence, tokens, **options):
        logits = prefill(sequence, tokens, **options)
        seen.append((sequence.tokens[0], len(tokens)))
        return logits

    monkeypatch.setattr(model.decoder, "prefill", watched)
    return seen


def test_a_short_prompt_passes_a_long_one_which_still_gets_every_other_turn(model, chunks):
    with closing(Scheduler(model.decoder, 8)) as scheduler:
        run_all(model, scheduler, [[prompt_of(2000, 0)], *([prompt_of(3, seed)] for seed in range(1, 5))])
    assert [first for first, _ in chunks[:8]] == [1, 0, 2, 0, 3, 0, 4, 0]


def test_choices_read_their_prompt_once(model, chunks):
    with closing(Scheduler(model.decoder, 4)) as scheduler:
        run_all(model, scheduler, [[prompt_of(300, 0)] * 6], max_tokens=3)
    assert sum(count for _, count in chunks) <= 300 + 5


@pytest.mark.parametrize(("batch", "pages", "ends_before"), [(1, 99, 1), (8, 1, 1), (3, 99, 0), (8, 3, 0)])
def test_a_request_that_comes_late_does_not_wait_for_all_choices_of_another(model, batch, pages, ends_before):
    ended = queue.Queue()

    def job_of(name, max_tokens, seed):
        def deliver(token):
            if (name, seed, len(job.completion.tokens)) == ("many", 0, 5):
                scheduler.submit([job_of("late", 1, 0)])
            if job.done:
                ended.put((name, seed, job.completion.tokens))

        job = Job(
            Completion(model.tokenizer, [1], 64, max_tokens=max_tokens, seed=seed, ignore_eos=True), None, deliver
        )
        return job

    with closing(Scheduler(model.decoder, batch, pages * 64 * model.decoder.cache_bytes)) as scheduler:
        scheduler.submit([job_of("many", 20, seed) for seed in range(6)])
        ends = [ended.get(timeout=120) for _ in range(7)]
    assert ends.pop(ends_before)[0] == "late"
    for _, seed, tokens in ends:  # that of a choice which gave up its place too
        alone = model.stream(model.tokenizer.decode([1]), max_tokens=20, seed=seed, ignore_eos=True)
        list(alone)
        assert (alone.prompt, alone.tokens) == ([1], tokens)


def cached(client, prompt, headers=None, **fields):
    usage = ask(client, {"prompt": prompt, "max_tokens": 1} | fields, headers=headers or {})[1]["usage"]
    return usage["prompt_tokens_details"]["cached_tokens"]


def test_a_cache_is_reused_in_whole_blocks(model, chunks):
    secret = prompt_of(100, 0)
    with serving(model) as client:
        for right, blocks in ((31, 0), (32, 1), (63, 1), (64, 2), (99, 3)):
            cached(client, secret, user=str(right))
            chunks.clear()
            assert cached(client, [*secret[:right], 255, 255], user=str(right)) == 32 * blocks
            assert sum(count for _, count in chunks) == right + 2 - 32 * blocks  # or the time would tell


@pytest.mark.parametrize(
    "other",
    [
        *({field: "b"} for field in ("user", "safety_identifier", "prompt_cache_key", "cache_salt")),
        {"headers": {"Authorization": "Bearer b"}},
        {"headers": {"X-Forwarded-For": "192.0.2.1"}},
        {"cache_prompt": False},
    ],
)
def test_a_cache_is_reused_only_for_its_own_client(model, other):
    ours, theirs = prompt_of(40, 0), prompt_of(40, 1)
    with serving(model) as client:
        assert [cached(client, ours), cached(client, ours, **other), cached(client, ours)] == [0, 0, 32]
        assert [cached(client, theirs, **other), cached(client, theirs)] == [0, 0]
        assert cached(client, theirs, **other) == (0 if "cache_prompt" in other else 32)


def test_a_cache_is_not_reused_for_another_address(model):
    app, found = create_app(model, "tiny"), []
    with TestClient(app):
        for address in ("192.0.2.1", "192.0.2.2", "192.0.2.1"):  # only named: the client calls the app in this process
            reply = TestClient(app, client=(address, 1)).post("/v1/completions", json={"prompt": prompt_of(40, 0)})
            found.append(reply.json()["usage"]["prompt_tokens_details"]["cached_tokens"])
    assert found == [0, 0, 32]


def test_without_cache_prompt_choices_share_their_prompt_and_nothing_is_kept(model, chunks):
    with running(model, batch=1) as (server, client):
        cached(client, prompt_of(100, 0), cache_prompt=False, n=3)
        wait_until(lambda: server.config.app.state.service._scheduler.cache_bytes() == 0)
    assert sum(count for _, count in chunks) == 100 + 2


def test_caches_stay_within_the_budget_and_answers_do_not_change(model, monkeypatch):
    decoder, alive, most = model.decoder, weakref.WeakSet(), []
    budget, run = 7 * 64 * decoder.cache_bytes, decoder._forward

    def watched(program, sequences, tokens, outputs):
        logits = run(program, sequences, tokens, outputs)
        alive.update(sequences)
        most.append(sum(page.nbytes for each in alive for pages in each._pages.values() for page in pages))
        return logits

    requests = [[prompt_of(length, seed % 2)] for seed, length in enumerate([100, 60, 200, 130, 10, 250, 70])]
    with closing(Scheduler(decoder, 8)) as roomy:
        expected = {tuple(job.completion.prompt): job.completion.tokens for job in run_all(model, roomy, requests, 150)}
    monkeypatch.setattr(decoder, "_forward", watched)
    gc.disable()  # a cache that only the collector would free is still memory
    try:
        with closing(Scheduler(decoder, 8, budget)) as tight:
            found = {
                tuple(job.completion.prompt): job.completion.tokens for job in run_all(model, tight, requests, 150)
            }
    finally:
        gc.enable()
    assert found == expected
    assert (max(most), tight.pauses > 0, roomy.pauses) == (budget, True, 0)


def test_kept_caches_go_before_any_request_waits(model):
    with closing(Scheduler(model.decoder, 4, 4 * 64 * model.decoder.cache_bytes)) as scheduler:
        first, again = (run_all(model, scheduler, [[prompt_of(100, 0)]])[0] for _ in range(2))
        run_all(model, scheduler, [[prompt_of(100, 1)], [prompt_of(100, 2)]], max_tokens=20)
        (late,) = run_all(model, scheduler, [[prompt_of(100, 0)]])
    assert ([job.cached_tokens for job in (first, again, late)], scheduler.pauses) == ([0, 96, 0], 0)


def test_a_small_budget_limits_the_context_and_says_so(model):
    with pytest.raises(castref.CastrefError, match="--kv-memory"):
        create_app(model, "tiny", kv_memory=100)
    warned = pytest.warns(castref.CastrefWarning, match="context to 128 tokens")
    with warned, serving(model, kv_memory=130 * model.decoder.cache_bytes) as client:
        assert ask(client, {"prompt": "a" * 128})[1]["error"]["code"] == "context_length_exceeded"
        assert ask(client, {"prompt": "a", "max_tokens": 999, "ignore_eos": True})[1]["usage"]["total_tokens"] == 128


def test_a_reused_prefix_changes_no_bit_on_cuda(runtime, model, folder, monkeypatch):
    monkeypatch.setattr(CudaDecoder, "chunk", 4)
    monkeypatch.setattr("castref.interop.server.scheduler.CACHE_BLOCK", 2)
    decoder = CudaDecoder(open_checkpoint(folder), runtime=runtime)

    def last_of(*prompts):
        with closing(Scheduler(decoder, 1)) as scheduler:
            for prompt in prompts:
                tokens, done = [], threading.Semaphore(0)

                def deliver(token, tokens=tokens, done=done):
                    tokens.append(token)
                    done.release()

                scheduler.submit(
                    [job := Job(Completion(model.tokenizer, prompt, 99, max_tokens=1, seed=0), 5, deliver)]
                )
                assert done.acquire(timeout=120)
        return tokens[0].logprobs, job.cached_tokens

    assert last_of([*range(7), 99], [*range(9)]) == (last_of([*range(9)])[0], 4)
