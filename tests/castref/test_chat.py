import io
import os
import select
import subprocess
import sys

import pytest

import castref
from castref import CastrefError
from castref.model import DEMO
from castref.text.conversation import Conversation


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
    notes = ["stopped", "do not fit", "dropped the oldest turn", "cut off"]
    assert [note in line for note, line in zip(notes, err.splitlines(), strict=True)] == [True] * 4


def test_a_model_without_a_template_is_refused_at_once(run):
    assert "no chat template" in run("chat", "--model", DEMO, status=1)[1]


def test_a_terminal_has_line_editing_and_history(folder):
    pytest.importorskip("readline")
    ours, theirs = os.openpty()
    command = [sys.executable, "-m", "castref", "chat", "--model", folder, "--max-tokens", "1", "--device", "cpu"]
    with subprocess.Popen(
        command, stdin=theirs, stdout=theirs, stderr=theirs, env=os.environ | {"TERM": "vt100"}
    ) as child:
        try:
            for keys in (b"xit\r", b"\x1b[A\x01/e\r"):  # the line before, with "/e" put at its start
                seen = b""
                while not seen.endswith(b"> "):
                    assert select.select([ours], [], [], 120)[0], seen
                    seen += os.read(ours, 4096)
                os.write(ours, keys)
            assert child.wait(60) == 0
        finally:
            child.kill()
