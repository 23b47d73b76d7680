import io
import json
import os
import select
import subprocess
import sys

import pytest

import castref
from castref import CastrefError
from castref.model import DEMO
from castref.text.conversation import Conversation
from chat_cases import follow, load_family


@pytest.fixture(scope="module")
def model(folder):
    return castref.load(folder, "cpu")


def test_a_turn_reads_only_what_is_new_and_answers_as_from_scratch(model):
    conversation, messages = Conversation(model, "Be brief.", max_tokens=9, seed=1), []
    messages.append({"role": "system", "content": "Be brief."})
    for turn, text in enumerate(("one", "two", "three")):
        answer, known = conversation.say(text), len(model.encode(messages[:-1])) if turn else 0
        messages.append({"role": "user", "content": text})
        assert "".join(answer) == model.generate(messages, max_tokens=9, seed=1)
        assert answer.cached_tokens >= known
        messages.append({"role": "assistant", "content": answer.text})
    assert known > 50


def test_a_full_context_drops_the_oldest_turns_but_not_the_system_message(model):
    conversation, dropped = Conversation(model, "Be brief.", max_tokens=5, temperature=0), []
    for letter in "ABCD":
        list(answer := conversation.say(letter * 90))
        dropped.append(conversation.dropped)
    shown = model.tokenizer.decode(answer.prompt)
    assert (dropped, shown.startswith("system: Be brief.user: CCC")) == ([0, 0, 1, 1], True)
    with pytest.raises(CastrefError, match="do not fit the context of 320"):
        conversation.say("E" * 400)
    assert "D" * 90 in model.tokenizer.decode(conversation.say("still there?").prompt)


def test_ctrl_c_stops_only_the_answer(run, folder, monkeypatch):
    shown = []

    def interrupted(piece):
        shown.append(piece)
        if len(shown) == 2:
            raise KeyboardInterrupt

    monkeypatch.setattr("castref.cli.common.show_piece", interrupted)
    monkeypatch.setattr("sys.stdin", io.StringIO(f"hi\n\n{'a' * 400}\n{'b' * 290}\n/clear\n/exit\nunread\n"))
    out, err = run("chat", "--model", folder, "--temperature", 0, "--max-tokens", 8)
    assert (out, len(shown) > 2) == ("\n\n", True)
    notes = ["not cast", "stopped", "do not fit", "dropped the oldest turn", "cut off"]
    assert [note in line for note, line in zip(notes, err.splitlines(), strict=True)] == [True] * 5


def test_a_model_without_a_template_is_refused_at_once(run):
    assert "no chat template" in run("chat", "--model", DEMO, status=1)[1]


@pytest.fixture
def thinker(tmp_path, monkeypatch):
    model = load_family(tmp_path, "hermes")
    follow(monkeypatch, model.tokenizer, "<think>\n" + "a; " * 200 + "b\n</think>\n\nFour; five")
    return model


def test_a_stream_keeps_its_marks_and_tells_thinking_from_the_answer(thinker):
    generation = thinker.stream("Hi", chat=True, thinking_budget=5, stop=";")
    assert "".join(generation) == generation.text == "<think>\na; a\n</think>\n\nFour"
    assert (generation.thinking, generation.answer, generation.finish_reason) == ("a; a", "Four", "stop")
    assert thinker.tokenizer.decode(thinker.stream("Hi", chat=True, think=False).prompt).endswith("<think></think>")


def test_a_conversation_lets_a_reply_finish_and_gives_the_template_its_thought_apart(thinker):
    conversation = Conversation(thinker)
    list(first := conversation.say("Hi"))
    assert (first.finish_reason, len(first.tokens) > 600) == ("stop", True)
    assert "assistant: Four; fivea; a;" in thinker.tokenizer.decode(conversation.say("So?").prompt)


def test_thinking_goes_to_standard_error_and_a_cut_is_reported(run, thinker, tmp_path, monkeypatch):
    command = ["generate", "--model", tmp_path, "--chat", "--prompt", "Hi"]
    out, err = run(*command, "--thinking-budget", 5)
    assert (out, err.startswith("Thinking: a; a\n"), "cut off" in err) == ("Four; five\n", True, False)
    out, err = run(*command)
    assert (out, "after 128 tokens; it was still thinking" in err) == ("\n", True)
    monkeypatch.setattr("sys.stdin", io.StringIO("Hi\n/no-think\nHi\n"))
    out, err = run("chat", "--model", tmp_path)
    assert (out.startswith("Four; five\n<think>"), err.count("Thinking: ")) == (True, 1)


def test_generate_suggests_chat_and_casting(run, tmp_path, monkeypatch):
    follow(monkeypatch, load_family(tmp_path, "plain").tokenizer, "")
    command = ["generate", "--model", tmp_path, "--prompt", "Hi"]
    assert ["give --chat" in run(*command, *more)[1] for more in ([], ["--chat"])] == [True, False]
    assert f"castref cast --model {tmp_path} --out" in run(*command)[1]
    assert "not cast" not in run("generate", "--max-tokens", 1)[1]


@pytest.mark.parametrize(
    ("flags", "reason"),
    [
        (["--chat", "--think"], "no thinking"),
        (["--no-think"], "give --chat"),
        (["--chat", "--thinking-budget", -1], "thinking_budget"),
    ],
)
def test_thinking_that_cannot_be_had_is_refused(run, folder, flags, reason):
    assert reason in run("generate", "--model", folder, *flags, status=1)[1]


# `castref chat`, with each message also written to a file.
RECORDING = """
import json, sys
from castref import cli
from castref.text.conversation import Conversation
say = Conversation.say
def recorded(self, text):
    with open(sys.argv[1], "a") as file:
        print(json.dumps(text), file=file)
    return say(self, text)
Conversation.say = recorded
sys.exit(cli.main(sys.argv[2:]))
"""
TYPED = [
    (b"\x1b[200~one\rtwo\rthree\x1b[201~\r", b"cut off", "one\ntwo\nthree"),  # a paste that the terminal marks
    (b"four\rfive\r", b"cut off", "four\nfive"),  # one that it does not
    (b"a\x1b\rb\nc\r", b"cut off", "a\nb\nc"),
    (b"/help\r", b"Alt-Enter", None),
    (b"dropped\x03", b"Ctrl-D ends", None),
    (b"/think\r", b"no thinking", None),
    ("é\r".encode(), b"cut off", "é"),
    (b"\x1b[A\x01x\r", b"cut off", "xé"),  # the message before, with a letter put at its start
]


@pytest.mark.skipif(not hasattr(os, "openpty"), reason="needs a pseudo-terminal")
def test_a_terminal_takes_pasted_lines_and_has_editing_history_and_help(folder, tmp_path):
    (ours, theirs), record = os.openpty(), tmp_path / "messages.jsonl"
    flags = ["chat", "--model", folder, "--max-tokens", "1", "--temperature", "0", "--device", "cpu"]
    command, environment = [sys.executable, "-c", RECORDING, record, *flags], os.environ | {"TERM": "xterm"}

    def wait_for_prompt(after):
        seen = b""
        while b">" not in seen.partition(after)[2].partition(b"\x1b[?2004h")[2]:  # that asks for pastes to be marked
            assert select.select([ours], [], [], 120)[0], seen
            seen += os.read(ours, 4096)

    environment["PROMPT_TOOLKIT_NO_CPR"] = "1"  # nothing here would say where the cursor is
    with subprocess.Popen(command, stdin=theirs, stdout=theirs, stderr=theirs, env=environment) as child:
        try:
            wait_for_prompt(b"/help lists")
            for keys, shown, _ in TYPED:
                os.write(ours, keys)
                wait_for_prompt(shown)
            os.write(ours, b"\x04")
            assert child.wait(60) == 0
        finally:
            child.kill()
            os.close(ours)
            os.close(theirs)
    assert list(map(json.loads, record.read_text().splitlines())) == [message for *_, message in TYPED if message]
