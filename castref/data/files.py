"""Opens text files, compressed or not, and standard input."""

import bz2
import codecs
import gzip
import io
import lzma
import re
import sys
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import IO, Any

from castref_engine.checkpoint.sources import Source
from castref_engine.errors import CastrefError

_OPENERS: dict[str, Callable[..., Any]] = {".gz": gzip.open, ".xz": lzma.open, ".bz2": bz2.open}
_MARKS = [
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
]
_NOT_TEXT = re.compile("[\0\ud800-\udfff]")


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


def opening(raw: io.BufferedReader) -> str:
    """A stream's first characters, which stay unread."""
    return raw.peek().decode(_encoding(raw), "replace")


def decoded(raw: Any) -> IO[str]:
    """Bytes that are not UTF-8 become surrogates, so that `check_text` can say where they are."""
    return io.TextIOWrapper(raw, _encoding(raw), "surrogateescape")


def _encoding(raw: Any) -> str:
    start = raw.peek(4)
    return next((name for mark, name in _MARKS if start.startswith(mark)), "utf-8-sig")


def check_text(text: str, place: str, first_line: int | None = None) -> str:
    """Refuse what no text holds. With ``first_line``, the error adds the line to ``place``."""
    if not (found := _NOT_TEXT.search(text)):
        return text
    if first_line is not None:
        place += " line " + str(first_line + text.count("\n", 0, found.start()))
    if found[0] == "\0":
        raise CastrefError(f"{place} holds NUL bytes, so it is binary or unmarked UTF-16; save it as UTF-8")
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
