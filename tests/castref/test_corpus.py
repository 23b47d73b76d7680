import bz2
import gzip
import io
import json
import lzma
import sys
import tracemalloc
from contextlib import nullcontext
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pyarrow
import pytest

import castref
import tiny
from castref import CastrefError, CastrefWarning
from castref.analysis import baselines
from castref.data.corpus import Corpus, open_corpora
from castref.data.scoring import text_sequences
from data_cases import SUFFIXES, turns, write, write_chat_model

pytestmark = pytest.mark.filterwarnings("error::castref.CastrefWarning")

TEXT = "Café first line\n\nsecond 星 line\n"
TEXTS = [TEXT, 'a "quoted", and\ta tab', "007", "long " * 30_000]
EXCHANGES = [("Name a star.", "In Orion", "Rigel, é"), ("Say\nhello", "", "hello " * 9)]
LAYOUTS = {
    "messages": lambda ask, reply, *_: {"messages": turns(ask, reply)},
    "parts": lambda ask, reply, *_: {"messages": turns(*([{"type": "text", "text": each}] for each in (ask, reply)))},
    "sharegpt": lambda ask, reply, *_: {
        "conversations": turns(ask, reply, roles=("human", "gpt"), keys=("from", "value"))
    },
    "alpaca": lambda _, reply, task, given: {"instruction": task, "input": given, "output": reply},
    "completion": lambda ask, reply, *_: {"id": 1, "prompt": ask, "completion": reply},
    "listed": lambda ask, reply, *_: {"prompt": turns(ask), "completion": turns(ask, reply)[1:]},
}


def read(source, column=None):
    return [getattr(piece, "messages", piece.text) for piece in Corpus(source, column).pieces(1 << 20)]


@pytest.fixture
def pipe(monkeypatch):
    return lambda raw: monkeypatch.setattr("sys.stdin", SimpleNamespace(buffer=raw))


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return castref.load(write_chat_model(tmp_path_factory.mktemp("chat")), "cpu")


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("plain.txt", TEXT.encode()),
        ("marked.TXT", TEXT.encode("utf-8-sig")),
        ("windows.txt", TEXT.replace("\n", "\r\n").encode("utf-16")),
        ("mac.txt", ("\ufeff" + TEXT).replace("\n", "\r").encode("utf-16-be")),
        ("wide.txt", TEXT.encode("utf-32")),
        ("token_ids.txt", TEXT.encode("utf-16-le")),
        ("packed.txt.gz", gzip.compress(TEXT.encode("utf-8-sig"))),
        ("records.jsonl.xz", lzma.compress(f"\r\n{json.dumps({'text': TEXT, 'id': 1})}\r\n\r\n".encode())),
        ("array.json.bz2", bz2.compress(f"\r\n{json.dumps([{'text': TEXT}], ensure_ascii=False)}".encode("utf-16"))),
        ("one.json", json.dumps({"text": TEXT.replace("\n", "\r\n")}, indent=2).encode()),
        ("sheet.csv", f'id,Text \n,\n1,"{TEXT}"\n\nid,Text \n'.replace("\n", "\r\n").encode("utf-8-sig")),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_files_as_people_save_them_give_the_same_text(tmp_path, name, content):
    (tmp_path / name).write_bytes(content)
    (tmp_path / "._hidden.txt").write_bytes(b"\0")
    for source in (tmp_path / name, tmp_path):
        pieces = list(Corpus(source).pieces(7))
        assert "".join(piece.text for piece in pieces) == TEXT
        assert [piece.first for piece in pieces] == [True] + [False] * (len(pieces) - 1)


@pytest.mark.parametrize("suffix", SUFFIXES)
def test_every_format_gives_the_column_that_is_named(tmp_path, suffix):
    path = write(tmp_path / f"a{suffix}", [{"text": "other", "body": text} for text in TEXTS])
    assert (read(path, "body"), read(path)) == (TEXTS, ["other"] * 4)
    assert read(path, "text,body") == [turns("other", text) for text in TEXTS]
    with pytest.raises(CastrefError, match=rf"a{suffix} (line|record|row) \d has no \"Body\".*'body'.*--column"):
        read(path, "Body")


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.usefixtures("float32_products")
def test_conversations_score_their_replies_alike_in_every_layout_and_format(model, tmp_path, layout):
    records, losses = [], []
    for task, given, reply in EXCHANGES:
        ask = f"{task}\n\n{given}" if given else task
        records.append(LAYOUTS[layout](ask, reply, task, given))
        ids, count = model.encode(f"<s>user:{ask}</s>assistant:{reply}</s>"), len(reply.encode()) + 1
        logits = model.logits(ids[:-1]).astype(np.float64)
        losses += list(np.log(np.exp(logits).sum(axis=1)) - logits[np.arange(len(logits)), ids[1:]])[-count:]
    for suffix in SUFFIXES:
        result = castref.evaluate(model, write(tmp_path / f"a{suffix}", records))
        assert (result["nll"], result["tokens"]) == (pytest.approx(np.mean(losses), abs=1e-5), len(losses))
    baseline = castref.evaluate(model, tmp_path / "a.json", top_p=1.0)
    assert (baseline["nll"], baseline["tokens"]) == (pytest.approx(np.mean(losses), abs=1e-4), len(losses))
    assert result["read"] == pytest.approx(1)


def test_the_context_fits_a_conversation_by_default(model, tmp_path, monkeypatch):
    path = write(tmp_path / "a.jsonl", [{"messages": turns("q" * 23, "r" * 39, "unanswered")}])
    whole = castref.evaluate(model, path, context=model.decoder.context)
    monkeypatch.setattr("castref.analysis.nll.DEFAULT_CONTEXT", 16)
    result = castref.evaluate(model, path)
    assert (result["nll"], result["tokens"], result["context"]) == (whole["nll"], 40, 80)


def test_a_conversation_beyond_the_context_loses_only_its_end(model, tmp_path):
    records = [turns("q" * 23, "r" * 39), turns("q" * 60, "r"), turns("q", "r")]  # the first reply is tokens 40 to 79
    path = write(tmp_path / "a.jsonl", [{"messages": messages} for messages in records])
    with pytest.warns(CastrefWarning, match="2 of 3 conversations exceed the context of 50 tokens"):
        found = [each.tolist() for each in text_sequences(model.tokenizer, path, 8, None, conversation_context=50)]
        assert castref.evaluate(model, path, context=50)["tokens"] == 10 + 2
    assert found == [model.tokenizer.encode_conversation(messages)[0][:50] for messages in records[::2]]
    with pytest.raises(CastrefError, match=r"no reply in .*a\.jsonl starts within the context of 16"):
        castref.evaluate(model, path, context=16)
    with pytest.raises(CastrefError, match=r"a\.jsonl .* no assistant's turn.* more than 30 tokens"):
        castref.evaluate(model, path, max_tokens=30)


def test_a_system_prompt_history_and_tools_are_kept(tmp_path):
    record = {"system": "be", "history": [["a", "b"]], "instruction": "c", "input": None, "output": "d"}
    call = {"role": "assistant", "content": None, "tool_calls": [{"function": {"name": "f", "arguments": {}}}]}
    path = write(tmp_path / "a.jsonl", [record, {"messages": [call | {"rating": 5}], "tools": '[{"name": "f"}]'}])
    first, second = Corpus(path).pieces(99)
    assert first.messages == [{"role": "system", "content": "be"}, *turns("a", "b", "c", "d")]
    assert (second.messages, second.tools) == ([call | {"content": ""}], [{"name": "f"}])


def test_text_beside_a_conversation_is_read_with_a_warning(tmp_path):
    path = write(tmp_path / "a.json", [{"instruction": "a", "input": "b", "output": "c", "text": "abc"}] * 2)
    with pytest.warns(CastrefWarning, match="--column instruction,input,output") as said:
        assert read(path) == ["abc"] * 2
    assert (len(said), read(path, "instruction,input,output")) == (1, [turns("a\n\nb", "c")] * 2)


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.jsonl", b'{"text": "a"}\n{"body": "b"}', r"line 2 .*\['body'\]"),
        ("a.jsonl", b"{", "line 1 is not valid JSON"),
        ("a.jsonl", b'{"text": null}', 'line 1: "text" is None'),
        ("a.jsonl", b'{"text": "\\ud83d"}', 'line 1: "text" is not UTF-8'),
        ("a.json", b'[{"text": "a"}, {"text": "b"}, {"te', "record 3 is not valid JSON"),
        ("a.json", b'[{"text": "a"}, {"text": "\xe9 b"}]', "record 2 is not UTF-8"),
        ("a.json", b'["a"]', "record 1 is 'a', and not an object"),
        ("a.json", b'{"messages": [{"role": "narrator", "content": ""}]}', "message 1 has the role 'narrator'"),
        ("a.json", b'{"messages": [{"role": "user"}]}', 'message 1 .*"content"'),
        ("a.json", b'{"messages": [{"role": "user", "content": [{"type": "image"}]}]}', "message 1 .* not text"),
        ("a.json", b'{"messages": [{"from": "gpt", "value": "", "weight": 0}]}', "message 1 has a weight"),
        ("a.csv", b"messages\n\"[{'role': 'user'}]\"", "line 2: .* not a list"),
        ("a.csv", b'id,text\n1,"a\nb"\n2,c,d', "line 4 has 3 cells"),
        ("a.csv", b'id,text\n1,"a\n2,b', "line 2 is not valid CSV"),
        ("a.csv", b"id;text\n1;a", "with commas"),
        ("a.csv", b"text,text\na,b", "two columns named text"),
        ("a.csv", b"text\na\ncaf\xe9", "line 3 is not UTF-8"),
        ("a.parquet", b"PAR1 cut off", "at row 1 .* again"),
        ("a.arrow", b"", "at row 1 .* again"),
        ("a.txt", b"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
        ("a.txt", b"a b\n" * 99 + "café".encode("cp1252"), "line 100 .*save it as UTF-8"),
        ("a.txt", b"\x7fELF\2\1\1\0\0", "NUL bytes"),
        ("a.json", b'[{"text": "a"}\n{"text": "b"}]', "record 1 is not valid JSON .*line 2"),
        ("a.json", b'[{"text": "a"},]', "record 2 is not valid JSON"),
        ("a.json", b'[{"text": "a"}', "record 1 is not valid JSON"),
        ("a.json", b'[{"text": "a"}]\n\nrest', "line 3 is not valid JSON"),
        ("a.txt.xz", lzma.compress(b"text")[:-20], "check that it is whole"),
        ("a.pdf", b"%PDF", "save its text as"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_files_get_one_line_with_the_file_and_the_place(tmp_path, name, content, message):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(CastrefError, match=f"{name}.*{message}") as caught:
        list(Corpus(tmp_path / name).pieces(100))
    assert "\n" not in str(caught.value)


@pytest.mark.parametrize("chunk", [1, 7, 1 << 16])
@pytest.mark.parametrize(
    ("other", "error"),
    [
        (b"18446744073709551615", None),
        (b"[NaN, -Infinity, 1e999, false]", None),
        (b'"\\ud83d \\ud83d\\ude00 ] }"', None),
        (b'0, "text": "\\ud83d"', '"text" is not UTF-8'),
        (b'"\xe9"', "is not UTF-8"),
        (b"'a'", r"is not valid JSON \(Expecting value on line 2\)"),
        (b'"open', r"is not valid JSON \(Invalid control character on line 2\)"),
        (b"[" * 5000, "is not valid JSON .*recursion"),
        (b'"%s"' % (b"a" * 9000), "is longer than 8,000 characters"),
    ],
    ids=lambda value: repr(value)[:30],
)
def test_an_array_and_lines_give_the_same_result(tmp_path, monkeypatch, chunk, other, error):
    monkeypatch.setattr("castref.data.files._JSON_CHUNK", chunk)
    monkeypatch.setattr("castref.data.files.MAX_RECORD", 8000)
    a, b, c = b'{"text": "a"}', b'{"text": "b", "id": %s}' % other, b'{"text": "c"}'
    for layout in (b"%s\n%s\n%s", b"[%s,\n%s\n,%s]", b"[%s]\n%s\n%s\n", b"%s[ ]\n\xef\xbb\xbf[%s\n][%s]"):
        (tmp_path / "a.json").write_bytes(layout % (a, b, c))
        with pytest.raises(CastrefError, match=f"a.json (line|record) 2:? {error}") if error else nullcontext():
            assert read(tmp_path / "a.json") == ["a", "b", "c"]


def test_parquet_without_pyarrow_names_the_extra(tmp_path, monkeypatch):
    path = write(tmp_path / "a.parquet", [{"text": "a"}])
    monkeypatch.setitem(sys.modules, "pyarrow.parquet", None)
    with pytest.raises(CastrefError, match=r"a\.parquet.*\[arrow\]"):
        read(path)


@pytest.mark.parametrize(
    ("files", "expected", "said"),
    [
        ({"README.md": "card", "data/a.json": '{"text": "a"}', "b.txt": "b"}, ["b", "a"], r"1 of the 3 .*README"),
        ({"a.csv": "text\na", "state.json": '{"a": 1}', "load.py": "x"}, ["a"], r"load\.py, state\.json"),
        ({"a.py": "a", "b.txt": "b", "package.json": "{}", "c.png": "c"}, ["a", "b"], r"c\.png, package\.json"),
        ({"README.md": "card", "a.csv": "body\na"}, None, r"a\.csv line 2 .*--column"),
        ({"README.md": "card", "a.jsonl.zst": "a"}, None, r"no text to read among a\.jsonl\.zst"),
        ({"a.txt": "a", "b.jsonl": ""}, ["a"], r"b\.jsonl holds no text"),
        ({"a.py": "a", "b.json": "[]"}, ["a"], r"b\.json holds no text"),
        ({}, None, "holds no files"),
    ],
)
def test_a_folder_says_what_it_leaves_out(tmp_path, files, expected, said):
    for name, content in files.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(content)
    with pytest.warns(CastrefWarning, match=said) if expected else pytest.raises(CastrefError, match=said):
        assert read(tmp_path) == expected


@pytest.mark.parametrize(
    ("trained", "evaluated", "neither"),
    [
        ("data/train-00000-of-00001.parquet", "data/test-00000-of-00001.parquet", "data/validation-0.parquet"),
        ("train/data-00000-of-00001.arrow", "validation/data-00000-of-00001.arrow", "train/state.json"),
        ("chats.jsonl latest.jsonl", "chats_Test.jsonl held_out.csv", "dev.jsonl README.md"),
        ("wiki.train.txt", "wiki.valid.txt", ""),
        ("train/blood_test.txt", "test/train_times.txt", ""),
        ("my_eval/train-01.jsonl", "my_eval/test_sft.json.gz", "train/val.jsonl"),
        ("train/a.py train/test_a.py", "test/b.py", ""),
    ],
)
def test_a_dataset_s_splits_are_kept_apart(tmp_path, trained, evaluated, neither):
    for name in f"{trained} {evaluated} {neither}".split():
        (path := tmp_path / name).parent.mkdir(exist_ok=True)
        if path.suffix in (".txt", ".md", ".py"):
            path.write_text(name)
        else:
            write(path, [{"text": name}])
    with pytest.warns(CastrefWarning, match="not training on|evaluating on|left out") as said:
        corpora = open_corpora(tmp_path, tmp_path, column=None, ranks=1)
    assert [[piece.text for piece in each.pieces(99)] for each in corpora] == [trained.split(), evaluated.split()]
    assert sum(str(Path(evaluated.split()[0])) in str(warning.message) for warning in said) == 2


def test_source_code_has_no_splits_and_a_test_split_alone_is_not_trained_on(tmp_path):
    (tmp_path / "eval").mkdir()
    for name in ("eval/run.py", "test.txt", "test_io.py"):
        (tmp_path / name).write_text(name)
    assert [len(each.files) for each in open_corpora(tmp_path, tmp_path, column=None, ranks=1)] == [3, 3]
    for path in tmp_path.rglob("*.py"):
        path.unlink()
    with pytest.raises(CastrefError, match=r"only test or validation data \(test\.txt\); name the files"):
        read(tmp_path)
    assert read(tmp_path / "test.txt") == ["test.txt"]


def test_teal_never_calibrates_on_the_text_that_it_scores(model, tmp_path, monkeypatch):
    seen, teal = [], baselines.teal

    def spy(network, sparsity, sequences):
        seen.append([each.tolist() for each in sequences])
        return teal(network, sparsity, np.array(seen[-1][:1]))

    monkeypatch.setattr(baselines, "teal", spy)
    for name, text in (("train", "one text"), ("test", "another")):
        (tmp_path / f"{name}.txt").write_text(text)
        assert castref.evaluate(model, tmp_path / f"{name}.txt", teal=0.5)["tokens"] == len(text) - 1
    assert seen[0] == seen[1]
    with pytest.warns(CastrefWarning, match="not training on|evaluating on"):
        assert castref.evaluate(model, tmp_path, teal=0.5, calibration_text=tmp_path)["tokens"] == len("another") - 1
    assert seen[2] == model.tokenizer.encode_text(["one text"])
    (tmp_path / "copy.txt").write_text("another")
    with pytest.raises(CastrefError, match=r"must not calibrate on .*copy\.txt"):
        castref.evaluate(model, tmp_path / "test.txt", teal=0.5, calibration_text=tmp_path / "copy.txt")


@pytest.mark.usefixtures("links")
def test_links_that_are_not_followed_are_named(tmp_path):
    (tmp_path / "a.txt").write_text("a")
    (tmp_path / "broken.txt").symlink_to("nowhere")
    (tmp_path / "loop").symlink_to(tmp_path)
    with pytest.warns(CastrefWarning, match=r"broken\.txt, loop"):
        assert read(tmp_path) == ["a"]


@pytest.mark.parametrize(("suffix", "column"), [(".jsonl", None), (".json", None), (".csv", "text"), (".txt", None)])
def test_standard_input_scores_as_the_file_does(run, folder, tmp_path, pipe, suffix, column):
    path = tmp_path / f"a{suffix}"
    path.write_text("[1] " + TEXT, "utf-8") if suffix == ".txt" else write(path, [{"text": TEXT}] * 3)
    flags = ("evaluate", "--model", folder, "--json", *(("--column", column) if column else ()), "--text")
    pipe(io.BytesIO(path.read_bytes()))
    assert run(*flags, "-") == run(*flags, path)


def test_what_texts_cannot_do_together_is_refused(corpus):
    for sources, column, ranks, message in (
        (("-", "-"), None, 1, "only once"),
        (("-", None), None, 2, "several ranks"),
        ((corpus,), "body", 1, "no file has columns"),
    ):
        with pytest.raises(CastrefError, match=message):
            open_corpora(*sources, column=column, ranks=ranks)


@pytest.mark.parametrize("name", ["a.json", "a.jsonl", "a.csv", "a.parquet", "a.arrow", "piped.json"])
def test_ten_times_the_records_take_the_same_memory(tmp_path, pipe, monkeypatch, name):
    monkeypatch.setattr("castref.data.files._BUFFER", 1 << 14)
    text, peaks = tiny.prose(400), []
    for count in (200, 2000):
        records = [{"text": f"{number} {text}"} for number in range(count)]
        pages = {"use_dictionary": False, "compression": None, "data_page_size": 1 << 14, "write_batch_size": 8}
        with write(tmp_path / name, records, **pages).open("rb") as raw:
            pipe(raw)
            before = pyarrow.total_allocated_bytes()
            tracemalloc.start()
            pieces = Corpus("-" if name.startswith("piped") else tmp_path / name).pieces(4096)
            held = max(pyarrow.total_allocated_bytes() for _ in pieces) - before
            peaks.append(held + tracemalloc.get_traced_memory()[1])
            tracemalloc.stop()
    assert peaks[1] < 1.3 * peaks[0]
