"""Reads one file or pipe, compressed or not: as text, or as a stream of JSON, CSV, Parquet or Arrow records."""

import bz2
import csv
import gzip
import io
import json
import lzma
import re
import sys
import zlib
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager, nullcontext
from functools import partial
from itertools import count
from pathlib import Path
from typing import IO, Any

from castref import extras
from castref_engine.checkpoint.sources import Source
from castref_engine.errors import CastrefError

Records = Iterator[tuple[str, Any]]  # each record, after its place for an error to name, such as "a.csv line 7"

MAX_RECORD = 64 << 20  # characters of a JSON record or a CSV line
_JSON_CHUNK = 1 << 16  # characters read at once
_JSON_LOOKAHEAD = 16  # characters; more than any JSON token that is not a string or a number has
_BATCH_ROWS = 64
_BUFFER = 1 << 20  # bytes of a Parquet column read at once; without it a whole row group is

_OPENERS: dict[str, Callable[..., Any]] = {".gz": gzip.open, ".xz": lzma.open, ".bz2": bz2.open}
_NOT_TEXT = re.compile("[\0\ud800-\udfff]")
_BLANK = re.compile(r"[\s\ufeff]*")  # files that were concatenated keep their byte-order marks
_DECODER = json.JSONDecoder()


def kind_of(path: Path) -> str:
    """The suffix that gives a file's format, under that of any compression."""
    return (Path(path.stem) if path.suffix.lower() in _OPENERS else path).suffix.lower()


@contextmanager
def opened(path: Path | None, name: str) -> Iterator[io.BufferedReader]:
    """The bytes of a file, decompressed, or with no path those of standard input. Errors give ``name``."""
    try:
        raw: Any = sys.stdin.buffer if path is None else _OPENERS.get(path.suffix.lower(), open)(path, "rb")
        # A second buffer's `peek` waits until it is full, where a pipe's own gives whatever has come.
        with io.BufferedReader(raw) as buffered:
            yield buffered
    except UnicodeError:
        raise CastrefError(f"{name} is not UTF-8 or UTF-16 text; save it as UTF-8") from None
    except (OSError, EOFError, lzma.LZMAError, zlib.error) as error:
        raise CastrefError(f"cannot read {name} ({error}); check that it is whole, and what its name says") from None


def decoded(raw: Any) -> IO[str]:
    """A binary stream as text. Invalid bytes become surrogates, so that `check_text` can say where they are."""
    return io.TextIOWrapper(raw, json.detect_encoding(raw.peek(4)), "surrogateescape")


def check_text(text: str, place: str, first_line: int | None = None) -> str:
    """Refuse NULs and invalid bytes. With ``first_line``, the error adds the line to ``place``."""
    if not (found := _NOT_TEXT.search(text)):
        return text
    if first_line is not None:
        place += " line " + str(first_line + text.count("\n", 0, found.start()))
    if found[0] == "\0":
        raise CastrefError(f"{place} holds NUL bytes, so it is not text; save it as UTF-8")
    raise CastrefError(f"{place} is not UTF-8 or UTF-16 text; unpack it if it is compressed, or save it as UTF-8")


def read_prompt(source: Source, limit: int) -> str:
    """A text file of at most ``limit`` characters, or standard input for "-", less the line end that editors add."""
    try:
        with nullcontext(sys.stdin.buffer) if source == "-" else Path(source).expanduser().open("rb") as raw:
            text = check_text(decoded(raw).read(limit + 1), str(source), 1)
    except UnicodeError:
        raise CastrefError(f"{source} is not UTF-8 or UTF-16 text; save it as UTF-8") from None
    if len(text) > limit:
        raise CastrefError(f"{source} has more than {limit:,} characters, which cannot fit the model's context")
    return text.removesuffix("\n")


def _json(raw: io.BufferedReader, name: str, columns: Collection[str]) -> Records:
    """Any series of records and of arrays of records. A record's place is its line, or in an array its number."""
    with decoded(raw) as text:
        stream, numbers = _JsonStream(text), count(1)
        while stream.peek():
            if not stream.take("["):
                next(numbers)
                yield stream.record(f"{name} line {stream.line}")
            elif not stream.take("]"):
                while True:
                    yield stream.record(place := f"{name} record {next(numbers)}")
                    if stream.take("]"):
                        break
                    if not stream.take(","):
                        raise _invalid_json(place, f"Expecting ',' or ']' after it, on line {stream.line}")


class _JsonStream:
    """Parses JSON values one at a time, from a buffer that holds little more than the current one."""

    def __init__(self, text: IO[str]) -> None:
        self._text, self._buffer, self._position = text, "", 0
        self.line = 1

    def peek(self) -> str:
        """Skip white space, and return the next character, or "" at the end."""
        while True:
            self._advance(_BLANK.match(self._buffer, self._position).end())  # type: ignore[union-attr]
            if self._position < len(self._buffer) or not self._read_more():
                return self._buffer[self._position : self._position + 1]

    def take(self, character: str) -> bool:
        """Consume the character if it comes next."""
        found = self.peek() == character
        self._position += found
        return found

    def record(self, place: str) -> tuple[str, Any]:
        self.peek()
        while True:
            try:
                (value, end), problem = _DECODER.raw_decode(self._buffer, self._position), None
            except json.JSONDecodeError as error:
                end = len(self._buffer) if error.msg.startswith("Unterminated string") else error.pos
                problem = error.msg.removesuffix(" at").removesuffix(" starting")
            except (ValueError, RecursionError) as error:  # a huge integer, or deep nesting
                raise _invalid_json(place, str(error)) from None
            if end - self._position > MAX_RECORD:
                raise CastrefError(f"{place} is longer than {MAX_RECORD:,} characters; split it into several records")
            # Near the buffer's end, the value or the error may be due only to where the buffer was cut.
            if end + _JSON_LOOKAHEAD < len(self._buffer) or not self._read_more():
                break
        check_text(self._buffer[self._position : end + bool(problem)], place)
        self._advance(end)
        if problem:
            raise _invalid_json(place, f"{problem} on line {self.line}")
        return place, value

    def _advance(self, position: int) -> None:
        self.line += self._buffer.count("\n", self._position, position)
        self._position = position

    def _read_more(self) -> bool:
        """Double what is unparsed, so that parsing a long record again after each read takes linear time in all."""
        more = self._text.read(max(_JSON_CHUNK, len(self._buffer) - self._position))
        if more:
            self._buffer, self._position = self._buffer[self._position :] + more, 0
        return bool(more)


def _invalid_json(place: str, reason: str) -> CastrefError:
    return CastrefError(f"{place} is not valid JSON ({reason}); mend or remove that record")


def _table(delimiter: str, raw: io.BufferedReader, name: str, columns: Collection[str]) -> Records:
    cure = f"save it with a header row first, {delimiter!r} between cells, and quotes around text"
    with decoded(raw) as text:
        rows = _rows(text, delimiter, name, cure)
        place, header = next(rows, (name, []))
        keys = [key if key in columns or key.lower() not in columns else key.lower() for key in map(str.rstrip, header)]
        if twice := [column for column in columns if keys.count(column) > 1]:
            raise CastrefError(f"{place} has two columns named {twice[0]}; rename one")
        for place, row in rows:
            if len(row) != len(header):
                raise CastrefError(f"{place} has {len(row)} cells under the header {header!s:.80}; {cure}")
            if row != header:  # files that were concatenated repeat it
                yield place, dict(zip(keys, row, strict=True))


def _rows(text: IO[str], delimiter: str, name: str, cure: str) -> Iterator[tuple[str, list[str]]]:
    """The rows that are not blank, each with the place where it starts."""
    csv.field_size_limit(max(csv.field_size_limit(), MAX_RECORD))
    rows, line = csv.reader(_lines(text, name), delimiter=delimiter, strict=True), 1
    try:
        for row in rows:
            if any(map(str.strip, row)):
                yield f"{name} line {line}", row
            line = rows.line_num + 1
    except csv.Error as error:
        raise CastrefError(f"{name} line {line} is not valid CSV ({error}); {cure}") from None


def _lines(text: IO[str], name: str) -> Iterator[str]:
    for number, line in enumerate(iter(lambda: text.readline(MAX_RECORD + 1), ""), 1):
        if len(line) > MAX_RECORD:
            raise CastrefError(f"{name} line {number} is longer than {MAX_RECORD:,} characters; put one row on a line")
        yield check_text(line.removeprefix("\ufeff"), name, number)  # a concatenated file's byte-order mark


def _columnar(parquet: bool, raw: io.BufferedReader, name: str, columns: Collection[str]) -> Records:
    """Only ``columns`` are read, since others may hold images. The others' values are given as None."""
    try:
        extras.require("arrow")
    except CastrefError as error:
        raise CastrefError(f"cannot read {name}: {error}") from None
    import pyarrow
    import pyarrow.parquet

    number = 0
    try:
        if parquet:
            file = pyarrow.parquet.ParquetFile(raw, buffer_size=_BUFFER, pre_buffer=False)
            names = file.schema_arrow.names
            batches = file.iter_batches(_BATCH_ROWS, columns=[each for each in names if each in columns])
        elif raw.peek().startswith(b"ARROW1"):  # Arrow's file format; `datasets` writes its stream format
            file = pyarrow.ipc.open_file(raw)
            names, batches = file.schema.names, map(file.get_batch, range(file.num_record_batches))
        else:
            batches = pyarrow.ipc.open_stream(raw)
            names = batches.schema.names
        for batch in batches:
            batch = batch.select([each for each in names if each in columns])
            for start in range(0, len(batch), _BATCH_ROWS):
                for row in batch.slice(start, _BATCH_ROWS).to_pylist():
                    number += 1
                    yield f"{name} row {number}", dict.fromkeys(names) | _without_nulls(row)
    except (pyarrow.ArrowException, OSError) as error:
        reason = " ".join(str(error).split())
        raise CastrefError(f"cannot read {name} at row {number + 1} ({reason}); download or save it again") from None


def _without_nulls(value: Any) -> Any:
    """A table gives each object the keys of all the others in its column, as nulls."""
    if isinstance(value, dict):
        return {key: _without_nulls(item) for key, item in value.items() if item is not None}
    return list(map(_without_nulls, value)) if isinstance(value, list) else value


# By suffix. Each takes a file's bytes, its name, and the columns that may be needed.
READERS: dict[str, Callable[[io.BufferedReader, str, Collection[str]], Records]] = {
    ".jsonl": _json,
    ".ndjson": _json,
    ".json": _json,
    ".csv": partial(_table, ","),
    ".tsv": partial(_table, "\t"),
    ".parquet": partial(_columnar, True),
    ".arrow": partial(_columnar, False),
    ".feather": partial(_columnar, False),
}
