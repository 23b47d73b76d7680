"""Reads files, folders and standard input as a stream of text and conversations, in the same memory at any size."""

import io
import json
import re
import shutil
import tempfile
import warnings
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import IO, NamedTuple

from castref.data.files import READERS, check_text, decoded, kind_of, opened
from castref.data.folders import files_in
from castref.data.layouts import TEXT, Chat, columns_read, layouts_of, read_record
from castref_engine.checkpoint.sources import Source
from castref_engine.checkpoint.tensorfile import LFS_POINTER
from castref_engine.errors import CastrefError, CastrefWarning

Sources = Source | Sequence[Source]

_UNREAD = (".xlsx", ".xls", ".docx", ".pdf", ".zip", ".tar", ".tgz", ".zst")
_JSON_RECORDS = re.compile(r'\s*(\[\s*)?\{\s*"')
_LAST_WORD_END = re.compile(r".*\w(?= \w)", re.DOTALL)  # tokenizers never join across this


class Piece(NamedTuple):
    text: str
    first: bool  # whether a document starts here


class _Input(NamedTuple):
    name: str
    path: Path | None  # None for standard input
    piped: bool = False  # if so it can be read only once, and no suffix gives its format


class Corpus:
    """The documents of some files and folders. A text file, or a record, is one document. "-" is standard input."""

    def __init__(self, sources: Sources, column: str | None = None, *, held_out: bool = False) -> None:
        """``column`` names the records' text or messages, or with commas between them a prompt and its reply.

        A dataset's folder gives all but its test and validation splits, or with ``held_out`` one of those.
        """
        if column is not None and not (isinstance(column, str) and column):
            raise CastrefError(f"column must be a name, or names with commas between them; got {column!r}")
        self._column, self._held_out, self._warned = column, held_out, False
        listed = sources if isinstance(sources, list | tuple) else [sources]
        self.inputs = [each for source in listed for each in self._inputs(source)]  # type: ignore[arg-type]

    @classmethod
    def of(cls, text: "Sources | Corpus", *, held_out: bool = False) -> "Corpus":
        return text if isinstance(text, Corpus) else cls(text, held_out=held_out)

    def __str__(self) -> str:
        return ", ".join(each.name for each in self.inputs)

    @property
    def files(self) -> list[Path]:
        return [each.path for each in self.inputs if each.path]

    def _inputs(self, source: Source) -> list[_Input]:
        if source == "-":
            return [_Input("standard input", None, piped=True)]
        path = Path(source).expanduser()
        if not path.exists():
            raise CastrefError(f"there is no text at {path}; give a file, a folder, or - for standard input")
        if path.is_dir():
            files = files_in(path, lambda file: next(self._read(_Input(str(file), file), 1), None), self._held_out)
            return [_Input(str(file), file) for file in files]
        if (kind := kind_of(path)) in _UNREAD:
            raise CastrefError(f"{path} is a {kind} file; unpack it, or save its text as .txt, .jsonl or .csv")
        return [_Input(str(path), path, piped=not path.is_file())]

    def pieces(self, size: int) -> Iterator[Piece | Chat]:
        """Text in pieces of about ``size`` characters, and conversations whole."""
        for each in self.inputs:
            pieces = self._read(each, size)
            if first := next(pieces, None):
                yield first
                yield from pieces
            elif kind_of(Path(each.name)) in READERS:
                warnings.warn(f"{each.name} holds no text; save it again", CastrefWarning, stacklevel=2)

    @contextmanager
    def rereadable(self) -> Iterator[None]:
        """Copy piped input to temporary files, so that within the block `pieces` can be called again."""
        with ExitStack() as folders:
            for number, each in enumerate(self.inputs):
                if each.piped:
                    path = Path(folders.enter_context(tempfile.TemporaryDirectory()), "piped")
                    with opened(each.path, each.name) as raw, path.open("wb") as copy:
                        shutil.copyfileobj(raw, copy)
                    self.inputs[number] = each._replace(path=path)
            yield

    def _read(self, source: _Input, size: int) -> Iterator[Piece | Chat]:
        with opened(source.path, source.name) as raw:
            start, kind = raw.peek(), kind_of(Path(source.name))
            if start.startswith(LFS_POINTER):
                raise CastrefError(f"{source.name} is a Git LFS pointer, and not the data; run `git lfs pull`")
            if source.piped and not kind:
                is_json = _JSON_RECORDS.match(start.decode(json.detect_encoding(start), "replace"))
                kind = ".json" if is_json else ".csv" if self._column else ".txt"
            if kind not in READERS:
                with decoded(raw) as text:
                    yield from _cut(source.name, text, size)
                return
            for place, record in READERS[kind](raw, source.name, columns_read(self._column)):
                layout, *others = layouts_of(record, self._column, place)
                if layout == TEXT and others and not self._column and not self._warned:
                    self._warned = True
                    message = f'{place} has a conversation too, but "text" is read; for that give --column '
                    warnings.warn(message + ",".join(others[0]), CastrefWarning, stacklevel=2)
                document = read_record(record, layout, place)
                if isinstance(document, str):
                    yield from _cut(place, io.StringIO(document), size)
                elif document.messages:
                    yield document


def open_corpora(*sources: Sources | None, column: str | None, ranks: int) -> list[Corpus]:
    """A corpus to train or calibrate on, and then those to evaluate on. None gives an empty one.

    A pipe that several corpora or ranks would read is refused, as is a ``column`` that no file could have.
    """
    corpora = [Corpus([] if each is None else each, column, held_out=i > 0) for i, each in enumerate(sources)]
    inputs = [each for corpus in corpora for each in corpus.inputs]
    pipes = [each.name for each in inputs if each.piped]
    if pipes and ranks > 1:
        raise CastrefError(f"only one of several ranks could read {pipes[0]}; save it to a file, and name that")
    if len(set(pipes)) < len(pipes):
        raise CastrefError(f"{pipes[-1]} can be read only once, but is needed twice; save it to a file, and name that")
    if column and not pipes and not any(kind_of(Path(each.name)) in READERS for each in inputs):
        raise CastrefError(f"no file has columns; leave out --column, or give files named {', '.join(READERS)}")
    return corpora


def _cut(name: str, document: IO[str], size: int) -> Iterator[Piece]:
    """A document in pieces of about ``size`` characters, cut between words."""
    first, line, text = True, 1, document.read(size)
    while text:
        check_text(text, name, line)
        more = document.read(size)
        word = _LAST_WORD_END.match(text) if more else None
        end = word.end() if word else len(text)
        yield Piece(text[:end], first)
        first, line, text = False, line + text.count("\n", 0, end), text[end:] + more
