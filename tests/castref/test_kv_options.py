"""`kv_dtype` at each front end, and the reuse of a cache whose window has freed its start."""

import queue
from contextlib import closing

import pytest

import castref
import tiny
from castref import CastrefError
from castref.interop.server.scheduler import Job, Scheduler
from castref.model import DEMO
from castref.text.conversation import Conversation
from castref.text.generation import Completion


@pytest.fixture(scope="module")
def windowed(tmp_path_factory):
    changes = {"model_type": "mistral", "sliding_window": 20, "max_position_embeddings": 900}
    return castref.load(tiny.write_model_folder(tmp_path_factory.mktemp("windowed"), **changes), "cpu")


def test_the_flag_reaches_the_decoder(folder, run, tmp_path):
    (tmp_path / "text").write_text(tiny.prose(30), "utf-8")

    def both(key, *command):
        flags = ("--model", folder, "--device", "cpu", "--json", "--kv-dtype")
        return [run(*command, *flags, kv_dtype)[key] for kv_dtype in ("auto", "int8")]

    plain, small = both("nll", "evaluate", "--text", tmp_path / "text")
    assert 0 < abs(plain - small) < 0.01
    plain, small = both("bytes_per_token", "generate", "--prompt", "the", "--max-tokens", 3, "--ignore-eos")
    assert small < plain


def test_it_is_refused_where_it_would_not_apply(windowed, monkeypatch):
    with pytest.raises(CastrefError, match="unsupported kv_dtype 'int4'"):
        castref.load(DEMO, "cpu", kv_dtype="int4")
    with pytest.raises(CastrefError, match="already loaded"):
        castref.evaluate(windowed, __file__, kv_dtype="int8")
    with pytest.raises(CastrefError, match="without a KV cache"):
        castref.evaluate(DEMO, __file__, teal=0.5, kv_dtype="int8")
    monkeypatch.setattr("castref.devices.choose_device", lambda *arguments: "cuda")
    with pytest.raises(CastrefError, match="CUDA has no int8 KV cache"):
        castref.load(DEMO, kv_dtype="int8")


def test_a_chat_reads_a_freed_start_again(windowed):
    conversation = Conversation(windowed, "Be brief.", max_tokens=5, seed=1)
    list(conversation.say("a" * 500))
    conversation.clear()
    answer = conversation.say("b")
    messages = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "b"}]
    assert "".join(answer) == windowed.generate(messages, max_tokens=5, seed=1)
    assert answer.cached_tokens == 0


@pytest.mark.parametrize(("shared", "cached"), [(40, 0), (450, 448)])
def test_the_server_copies_only_what_a_window_kept(windowed, shared, cached):
    def last_of(*prompts):
        with closing(Scheduler(windowed.decoder, 1)) as scheduler:
            for prompt in prompts:
                completion, tokens = Completion(windowed.tokenizer, prompt, 900, max_tokens=1, seed=0), queue.Queue()
                scheduler.submit([job := Job(completion, 5, tokens.put)])
                token = tokens.get(timeout=120)
        return token.logprobs, job.cached_tokens

    first = [index % 200 for index in range(500)]
    second = [*first[:shared], 201, 202]
    assert last_of(first, second) == (last_of(second)[0], cached)
