"""A recurrent state cannot be cut back. Whatever reuses a cache starts from a snapshot, and gives the same answers."""

import gc
import itertools
import queue
import weakref
from contextlib import closing
from dataclasses import replace

import numpy as np
import pytest

import tiny
from castref import CastrefError, CastrefWarning
from castref.interop.server.scheduler import Job, Scheduler
from castref.model import Model
from castref.text.conversation import Conversation
from castref.text.generation import Completion
from castref.text.likelihood import ContinuationScorer
from castref_engine.cpu.decoder import CpuDecoder
from castref_gpu.decoder import CudaDecoder
from chat_cases import load_family
from decoder_cases import CONFIGS, scored, tokens, with_rates
from interrupt_cases import interrupted
from serving import ask, serving

CONFIG = replace(CONFIGS["delta-net"], vocab_size=264, max_context=3000, activation="silu", experts=None)
DROPS_THINKING = tiny.TEMPLATE + "<think>\n{# </think> #}"
NEAR_THE_END = 16 + 32  # a prompt's last snapshot is fewer tokens than this before its end


def checkpoint_of(dtype="f32", **changes):
    return with_rates(tiny.checkpoint(replace(CONFIG, **changes), dtype))


@pytest.fixture(scope="module", params=["cpu", "cpu-graded", "cuda"])
def model(request, tmp_path_factory):
    device, _, dtype = request.param.partition("-")
    if device == "cuda":
        request.getfixturevalue("cuda")
    text = load_family(tmp_path_factory.mktemp("text"), "hermes", DROPS_THINKING).checkpoint.text
    with pytest.MonkeyPatch.context() as patch:
        for name in ("chunk", "snapshot_grain"):  # so that both devices reuse the same blocks
            patch.setattr(CudaDecoder, name, 32)
        yield Model(replace(checkpoint_of(dtype or "f32"), text=text), device, threads=1 if device == "cpu" else None)


@pytest.fixture
def prefilled(model, monkeypatch):
    """A function that gives the number of tokens prefilled since its last call, those read again included."""
    prefill, counts = model.decoder.prefill, []

    def counted(sequence, ids, **options):
        counts.append(len(ids))
        return prefill(sequence, ids, **options)

    monkeypatch.setattr(model.decoder, "prefill", counted)
    return lambda: sum(counts.pop() for _ in list(counts))


def text_of(length, seed=0):
    return tokens(length, seed).tolist()


def after(decoder, ids):
    sequence = decoder.new_sequence()
    decoder.prefill(sequence, ids)
    return sequence


@pytest.mark.parametrize("back", ["fork", "truncate"])
def test_going_back_gives_a_fresh_run_s_bits_from_the_nearest_snapshot(model, prefilled, back):
    decoder, ids = model.decoder, text_of(400)
    for length, start in ((400, 400), (399, 384), (384, 384), (383, 128), (127, 0), (0, 0)):
        whole, expected = after(decoder, ids), decoder.new_sequence()
        if length:
            decoder.prefill(expected, ids[:length])
        prefilled()
        assert whole.held(length) == start
        sequence = getattr(whole, back)(length) or whole
        assert (prefilled(), sequence.length, sequence.tallied) == (length - start, length, 0)
        assert np.array_equal(*(decoder.prefill(each, text_of(40, 1)) for each in (sequence, expected)))


def test_forks_change_neither_their_source_nor_its_snapshots(model):
    decoder, ids = model.decoder, text_of(100)
    source, untouched = after(decoder, ids), after(decoder, ids)
    for length in (100, 64):
        decoder.prefill(source.fork(length), text_of(300, 1))
    for length in (100, 64, 64):
        for sequence in (source, untouched):
            sequence.truncate(length)
        assert np.array_equal(*(decoder.decode([each], [5]) for each in (source, untouched)))


def test_going_back_on_cuda(runtime, monkeypatch):
    monkeypatch.setattr("castref_engine.interface.SNAPSHOTS_BACK", (1,))
    monkeypatch.setattr(CudaDecoder, "snapshot_grain", 4)
    decoder, ids = CudaDecoder(with_rates(tiny.checkpoint(CONFIGS["delta-net"])), runtime=runtime), tokens(7)
    sequence, expected = after(decoder, ids), scored(decoder, ids)
    assert [sequence.held(length) for length in (3, 6, 7)] == [0, 4, 7]
    forked = sequence.fork(5)
    sequence.truncate(2)
    assert np.array_equal(decoder.decode([forked, sequence], ids[[5, 2]]), expected[[5, 2]])


@pytest.mark.parametrize(
    "changes", [{"windows": (None, 5)}, {"rope_scaling": tiny.long_rope(2, 450)}], ids=["window", "LongRoPE"]
)
def test_any_walk_gives_a_fresh_run_s_bits(changes):
    decoder, random = CpuDecoder(checkpoint_of(**changes), 1), np.random.default_rng(0)
    sequence, ids = decoder.new_sequence(), []
    for step in range(40):
        length = max(len(ids) - int(random.choice([0, 1, 30, 100, 400])), 0)
        sequence = getattr(sequence, random.choice(["fork", "truncate"]))(length) or sequence
        ids = ids[:length] + text_of(random.choice([1, 50, 350]), step)
        assert np.array_equal(decoder.prefill(sequence, ids[length:]), decoder.prefill(decoder.new_sequence(), ids))


@pytest.mark.parametrize("action", ["prefill", "decode", "truncate"])
def test_ctrl_c_leaves_no_state_that_gives_a_wrong_answer(action):
    decoder, ids = CpuDecoder(checkpoint_of(), 1), text_of(90)
    expected, source, refused = scored(decoder, ids), after(decoder, ids[:50]), 0
    actions = {
        "prefill": lambda: decoder.prefill(sequence, ids[50:80]),
        "decode": lambda: decoder.decode([sequence], ids[50:51]),
        "truncate": lambda: sequence.truncate(40),
    }
    for point in itertools.count():
        sequence = source.fork(50)
        if not interrupted(actions[action], point):
            break
        length = sequence.length
        assert np.array_equal(decoder.decode([sequence.fork(length)], [ids[length]])[0], expected[length])
        if sequence.interrupted:
            refused += 1
            with pytest.raises(CastrefError, match="was interrupted"):
                decoder.decode([sequence], [ids[length]])
            sequence.truncate(length)
        assert np.array_equal(decoder.decode([sequence], [ids[length]])[0], expected[length])
    assert refused > 20


def test_a_chat_whose_template_drops_thinking_reuses_its_last_prompt(model, prefilled):
    options = {"max_tokens": 30, "thinking_budget": 12, "seed": 0, "ignore_eos": True}
    conversation, messages, last = Conversation(model, **options), [], []
    for turn in range(5):
        messages.append({"role": "user", "content": tiny.prose(25, turn)})
        list(fresh := model.stream(messages, **options))
        prefilled()
        list(answer := conversation.say(messages[-1]["content"]))
        assert (answer.prompt, answer.tokens) == (fresh.prompt, fresh.tokens)
        assert prefilled() == len(answer.prompt) - answer.cached_tokens
        assert not last or (answer.prompt[: len(last)] != last and 0 < len(last) - answer.cached_tokens < NEAR_THE_END)
        messages.append({"role": "assistant", "content": answer.answer})
        last = answer.prompt


def test_choices_of_a_task_read_their_context_once_and_questions_their_examples_twice(model, prefilled):
    scorer, examples, counts = ContinuationScorer(model.decoder), text_of(500), []
    for question in range(4):
        context = [*examples, 100 + question, *text_of(80, question)]
        for choice in range(3):
            request = context, text_of(1 + 30 * choice, choice)
            expected = ContinuationScorer(model.decoder).score(*request)
            prefilled()
            assert scorer.score(*request) == pytest.approx(expected, rel=1e-5)
            counts.append(prefilled())
    assert counts[1::3] == counts[2::3] == [0] * 4
    assert max(counts[6::3]) < 80 + NEAR_THE_END


def served(model, scheduler, *requests, max_tokens=8):
    """Submits each request's prompts at once. For each prompt: its tokens' log-probabilities, or its error."""
    replies = []
    with scheduler._changed:
        for prompts in requests:
            options, queues = (
                {"max_tokens": max_tokens, "seed": 0, "ignore_eos": True},
                [queue.Queue() for _ in prompts],
            )
            completions = (Completion(model.tokenizer, prompt, CONFIG.max_context, **options) for prompt in prompts)
            scheduler.submit([Job(each, 0, reply.put) for each, reply in zip(completions, queues, strict=True)])
            replies += queues
    events = [(reply.get(timeout=120), reply) for reply in replies]
    return [
        first if isinstance(first, Exception) else [first, *(reply.get(timeout=120) for _ in range(max_tokens - 1))]
        for first, reply in events
    ]


def alone(model, prompt, **options):
    with closing(Scheduler(model.decoder, 1)) as scheduler:
        return served(model, scheduler, [prompt], **options)[0]


def test_the_server_reuses_a_chat_s_last_prompt(model, prefilled):
    def reply(client, messages, **fields):
        body = {"messages": messages, "max_tokens": 8, "seed": 0, "logprobs": True} | fields
        answer = ask(client, body, path="/v1/chat/completions")[1]
        return answer["choices"], answer["usage"]

    messages, last = [], 0
    with serving(model) as client:
        for turn in range(3):
            messages.append({"role": "user", "content": tiny.prose(40, turn)})
            expected, _ = reply(client, messages, cache_prompt=False)
            prefilled()
            choices, usage = reply(client, messages)
            cached = usage["prompt_tokens_details"]["cached_tokens"]
            assert (choices, prefilled()) == (expected, usage["prompt_tokens"] - cached)
            assert 0 <= last - cached < NEAR_THE_END
            messages.append({"role": "assistant", "content": "Quite so."})
            last = usage["prompt_tokens"]


@pytest.mark.parametrize("together", [False, True])
def test_the_server_reads_a_common_start_twice_however_long_the_rest_is(model, prefilled, together):
    prompts = [[*text_of(170), 100 + seed, *text_of(length, seed)] for seed, length in enumerate([300, 2300, 310, 320])]
    expected = [alone(model, prompt) for prompt in prompts]
    prefilled()
    with closing(Scheduler(model.decoder, 4)) as scheduler:
        requests = [[[prompt] for prompt in prompts]] if together else [[[prompt]] for prompt in prompts]
        assert [reply for each in requests for reply in served(model, scheduler, *each)] == expected
    assert prefilled() == sum(map(len, prompts)) - 2 * 160


@pytest.mark.parametrize("batch", [1, 4])
def test_choices_share_their_prompt(model, prefilled, batch):
    expected = alone(model, text_of(300))
    prefilled()
    with closing(Scheduler(model.decoder, batch)) as scheduler:
        assert served(model, scheduler, [text_of(300)] * 6) == [expected] * 6
    assert prefilled() == 256 + 6 * 44


def test_states_and_snapshots_stay_within_the_budget(model, monkeypatch):
    decoder, alive, taken = model.decoder, weakref.WeakSet(), []
    prompts = [text_of(length, seed % 2) for seed, length in enumerate([20, 330, 60, 130, 10, 300])]
    expected, kind = [alone(model, prompt, max_tokens=90) for prompt in prompts], type(decoder.new_sequence())
    allocate, budget = kind._new_zeros, 2 * decoder.new_sequence().bytes_at(330)

    def watched(sequence, size):
        alive.add(sequence)
        pages = [page for each in alive for pages in each._pages.values() for page in pages]
        states = [state for each in alive for state in (each._state, *each._snapshots.values()) if state is not None]
        taken.append(size + sum({id(array): array.nbytes for array in pages + states}.values()))
        return allocate(sequence, size)

    monkeypatch.setattr(kind, "_new_zeros", watched)
    gc.disable()  # a state that only the collector would free is still memory
    try:
        with closing(Scheduler(decoder, 8, budget)) as scheduler:
            assert served(model, scheduler, *([prompt] for prompt in prompts), max_tokens=90) == expected
    finally:
        gc.enable()
    assert scheduler.pauses > 0
    assert budget / 2 < max(taken) <= budget


def test_a_budget_for_one_state_serves_short_texts_within_it(model):
    budget = model.decoder.new_sequence().bytes_at(2)
    assert budget > model.decoder.state_bytes
    with pytest.raises(CastrefError, match=f"--kv-memory {budget} "):
        Scheduler(model.decoder, 1, budget - 1)
    with pytest.warns(CastrefWarning, match="context to 31 tokens"), serving(model, kv_memory=budget) as client:
        assert ask(client, {"prompt": "a", "max_tokens": 99, "ignore_eos": True})[1]["usage"]["total_tokens"] == 31
    assert after(model.decoder, text_of(31)).bytes_at(31) == budget


def test_an_error_after_a_state_has_moved_spoils_no_later_request(model, monkeypatch):
    decoder, first, second = model.decoder, text_of(100), text_of(130)
    expected, run = alone(model, second), decoder._run_prompt

    def failing(sequence, ids, outputs):
        run(sequence, ids, outputs)
        raise MemoryError

    with closing(Scheduler(decoder, 2)) as scheduler:
        served(model, scheduler, [first])
        with monkeypatch.context() as patch:
            patch.setattr(decoder, "_run_prompt", failing)
            assert isinstance(served(model, scheduler, [second])[0], MemoryError)
        assert served(model, scheduler, [second]) == [expected]
