"""Reads text files and folders as a stream, in the same memory whatever their size."""

import bz2
import codecs
import gzip
import io
import json
import lzma
import re
import sys
import zlib
from collections.abc import Callable, Iterator, Sequence
from contextlib import nullcontext
from pathlib import Path
from typing import IO, Any, NamedTuple

from castref_engine.checkpoint.sources import Source
from castref_engine.errors import CastrefError

Sources = Source | Sequence[Source]

MAX_LINE = 64 << 20  # characters of one JSONL record
_OPENERS: dict[str, Callable[..., Any]] = {".gz": gzip.open, ".xz": lzma.open, ".bz2": bz2.open}
_RECORDS = (".jsonl", ".ndjson")
_TEXT = (".txt", ".md", *_RECORDS)  # what is taken from a folder
_NOT_PROSE = (".csv", ".tsv", ".json", ".parquet", ".arrow", ".xlsx", ".docx", ".pdf", ".zip", ".tar", ".zst")
_MARKS = [
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
]
_LAST_WORD_END = re.compile(r".*\w(?= \w)", re.DOTALL)  # tokenizers never join across this


class Piece(NamedTuple):
    text: str
    first: bool  # whether a document starts here


def corpus_files(sources: Sources) -> list[Path]:
    files = []
    for source in sources if isinstance(sources, list | tuple) else [sources]:
        path = Path(source).expanduser()  # type: ignore[arg-type]
        if not path.exists():
            raise CastrefError(f"there is no text at {path}")
        found = [path]
        if path.is_dir():
            shown = (
                file for file in path.rglob("*") if not any(p.startswith(".") for p in file.relative_to(path).parts)
            )
            found = sorted(file for file in shown if _kind(file) in _TEXT and file.is_file())
        if not found:
            raise CastrefError(f"{path} holds no {', '.join(_TEXT)} files, plain or compressed")
        if (kind := _kind(path)) in _NOT_PROSE and path.is_file():
            raise CastrefError(f'{path} is a {kind} file; save its text as .txt, or as .jsonl with a "text" key')
        files += found
    return files


def read_pieces(sources: Sources, size: int) -> Iterator[Piece]:
    """The text in pieces of about ``size`` characters. A text file, or a JSONL line, is one document."""
    for path in corpus_files(sources):
        try:
            with _OPENERS.get(path.suffix.lower(), open)(path, "rb") as raw:
                text = _decoded(raw)
                for document in _records(path, text) if _kind(path) in _RECORDS else [text]:
                    yield from _cut(path, document, size)
        except UnicodeError:
            raise CastrefError(f"{path} is not UTF-8 or UTF-16 text; save it as UTF-8") from None
        except (OSError, EOFError, lzma.LZMAError, zlib.error) as error:
            raise CastrefError(f"cannot read {path}: {error}") from None


def read_prompt(source: Source, limit: int) -> str:
    """A text file of at most ``limit`` characters, or standard input for "-", less the line end that editors add."""
    try:
        with nullcontext(sys.stdin.buffer) if source == "-" else Path(source).expanduser().open("rb") as raw:
            text = _decoded(raw).read(limit + 1)
    except UnicodeError:
        raise CastrefError(f"{source} is not UTF-8 or UTF-16 text; save it as UTF-8") from None
    _check_text(source, text)
    if len(text) > limit:
        raise CastrefError(f"{source} has more than {limit:,} characters, which cannot fit the model's context")
    return text.removesuffix("\n")


def _check_text(source: Source, text: str) -> None:
    if "\0" in text:
        raise CastrefError(f"{source} holds NUL bytes, so it is binary or unmarked UTF-16; save it as UTF-8")


def _kind(path: Path) -> str:
    return (Path(path.stem) if path.suffix.lower() in _OPENERS else path).suffix.lower()


def _decoded(raw: Any) -> IO[str]:
    start = raw.peek(4)
    return io.TextIOWrapper(raw, next((name for mark, name in _MARKS if start.startswith(mark)), "utf-8-sig"))


def _records(path: Path, text: IO[str]) -> Iterator[IO[str]]:
    for number, line in enumerate(iter(lambda: text.readline(MAX_LINE + 1), ""), 1):
        if len(line) > MAX_LINE:
            raise CastrefError(f"{path} line {number} is longer than {MAX_LINE:,} characters")
        if not (line := line.removeprefix("\ufeff")).strip():  # files that were joined keep their marks
            continue
        try:
            record = json.loads(line)
        except (ValueError, RecursionError) as error:
            raise CastrefError(f"{path} line {number} is not valid JSON ({error})") from None
        if not isinstance(record, dict) or not isinstance(record.get("text"), str):
            found = f"the keys {list(record)}" if isinstance(record, dict) else f"a {type(record).__name__}"
            found = f"{record['text']!r} there" if isinstance(record, dict) and "text" in record else found
            raise CastrefError(f'{path} line {number} needs a "text" string; it has {found:.200}')
        yield io.StringIO(record["text"], newline=None)


def _cut(path: Path, document: IO[str], size: int) -> Iterator[Piece]:
    first, text = True, document.read(size)
    while text:
        _check_text(path, text)
        more = document.read(size)
        word = _LAST_WORD_END.match(text) if more else None
        end = word.end() if word else len(text)
        yield Piece(text[:end], first)
        first, text = False, text[end:] + more
