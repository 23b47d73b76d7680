"""Streams the records of JSON, CSV, Parquet and Arrow files, each with its place for an error to name."""

import csv
import io
import json
import re
from collections.abc import Callable, Collection, Iterator
from functools import partial
from itertools import count
from types import SimpleNamespace
from typing import IO, Any

from castref import extras
from castref.data.files import check_text, decoded, opening
from castref_engine.errors import CastrefError

Records = Iterator[tuple[str, Any]]  # a place, such as "a.csv line 7", and the record there

MAX_LINE = 64 << 20  # characters of a line of JSON or CSV
_BATCH_ROWS = 64
_BUFFER = 1 << 20  # bytes of a Parquet column read at once; without it a whole row group is


def _json(raw: io.BufferedReader, name: str, columns: Collection[str]) -> Records:
    start = opening(raw).lstrip()
    with decoded(raw) as text:
        if start.startswith("["):
            yield from _json_values(text, name, "item")
        elif re.match(r"\{ *\r?\n", start):
            yield from _json_values(text, name, "")
        else:
            yield from _json_lines(text, name)


def _json_lines(text: IO[str], name: str) -> Records:
    for number, line in enumerate(_lines(text, name), 1):
        if not line.strip():
            continue
        try:
            yield f"{name} line {number}", json.loads(line)
        except (ValueError, RecursionError) as error:
            reason = getattr(error, "msg", error)
            raise CastrefError(f"{name} line {number} is not valid JSON ({reason}); mend or remove that line") from None


def _json_values(text: IO[str], name: str, prefix: str) -> Records:
    """An array's items, or with no prefix objects that each take several lines."""
    import ijson

    utf8 = SimpleNamespace(read=lambda size: text.read(size).encode(errors="surrogateescape"))
    values = ijson.items(utf8, prefix, multiple_values=True, use_float=True)
    for number in count(1):
        try:
            yield f"{name} record {number}", next(values)
        except StopIteration:
            return
        except (ijson.JSONError, UnicodeError) as error:
            reason = re.split(r"\.?(?:\n|\\n)", str(error).removeprefix("b'"))[0]
            raise CastrefError(
                f"{name} record {number} is not valid JSON ({reason}); mend it, or save the file again as UTF-8"
            ) from None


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
            if row != header:  # files that were joined repeat it
                yield place, dict(zip(keys, row, strict=True))


def _rows(text: IO[str], delimiter: str, name: str, cure: str) -> Iterator[tuple[str, list[str]]]:
    """The rows that are not blank, each with the place where it starts."""
    csv.field_size_limit(max(csv.field_size_limit(), MAX_LINE))
    rows, line = csv.reader(_lines(text, name), delimiter=delimiter, strict=True), 1
    try:
        for row in rows:
            if any(map(str.strip, row)):
                yield f"{name} line {line}", row
            line = rows.line_num + 1
    except csv.Error as error:
        raise CastrefError(f"{name} line {line} is not valid CSV ({error}); {cure}") from None


def _lines(text: IO[str], name: str) -> Iterator[str]:
    for number, line in enumerate(iter(lambda: text.readline(MAX_LINE + 1), ""), 1):
        if len(line) > MAX_LINE:
            raise CastrefError(f"{name} line {number} is longer than {MAX_LINE:,} characters; put one record on a line")
        yield check_text(line.removeprefix("\ufeff"), name, number)  # files that were joined keep their marks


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
                    yield f"{name} row {number}", dict.fromkeys(names) | row
    except (pyarrow.ArrowException, OSError) as error:
        reason = " ".join(str(error).split())
        raise CastrefError(f"cannot read {name} at row {number + 1} ({reason}); download or save it again") from None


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
