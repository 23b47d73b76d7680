"""Chooses the files to read from a folder, and says which it leaves out."""

import os
import warnings
from collections.abc import Callable
from pathlib import Path

from castref.data.files import kind_of
from castref.data.records import READERS
from castref_engine.errors import CastrefError, CastrefWarning

_PROSE = {".txt", ".md"}
_SOURCE = {".c", ".cc", ".cpp", ".cs", ".css", ".cu", ".go", ".h", ".hpp", ".hs", ".html", ".java", ".jl", ".js"}
_SOURCE |= {".jsx", ".kt", ".lua", ".php", ".pl", ".py", ".r", ".rb", ".rs", ".rst", ".scala", ".sh", ".sql"}
_SOURCE |= {".swift", ".tex", ".toml", ".ts", ".tsx", ".yaml", ".yml"}
_PERHAPS_DATA = {".json", ".csv", ".tsv"}  # as often settings or labels
_CARDS = {"readme", "license", "licence"}
_NAMED = 5  # files in a warning


def files_in(folder: Path, first_text: Callable[[Path], object]) -> list[Path]:
    """A dataset's records and prose, or else prose and source code. ``first_text`` reads the start of a file."""
    entries, refusals = _entries(folder), {}
    files = [entry for entry in entries if entry.is_file()]
    records = {file for file in files if kind_of(file) in READERS}
    for file in [file for file in files if kind_of(file) in _PERHAPS_DATA]:
        try:
            if first_text(file) is None:
                raise CastrefError(f"{file} holds no text; save it again")
        except CastrefError as error:
            refusals[file] = str(error)
            records.remove(file)
    cards = {file for file in files if file.name.lower().partition(".")[0] in _CARDS}
    if records:
        taken = [file for file in files if file in records or (kind_of(file) in _PROSE and file not in cards)]
    else:
        taken = [file for file in files if kind_of(file) in _PROSE | _SOURCE]

    left = sorted(set(entries) - set(taken))
    names = ", ".join(str(entry.relative_to(folder)) for entry in left[:_NAMED]) + ", ..." * (len(left) > _NAMED)
    # The largest is the likeliest to be the data.
    reason = refusals[max(refusals, key=lambda file: file.stat().st_size)] if refusals else ""
    if not taken or (set(taken) <= cards and set(left) - cards):
        found = f"has no text to read among {names}" if left else "holds no files"
        raise CastrefError(reason or f"{folder} {found}; name the files, or save them as .txt, .jsonl or .parquet")
    if left:
        message = f"left out {len(left):,} of the {len(entries):,} files in {folder} ({names}); name any to read it"
        warnings.warn(message + (f". {reason}" if reason else ""), CastrefWarning, stacklevel=2)
    return taken


def _entries(folder: Path) -> list[Path]:
    """All that is under a folder and not hidden. A link to another folder is listed, and not followed."""

    def refuse(error: OSError) -> None:
        raise CastrefError(f"cannot list {error.filename} ({error.strerror}); allow that, or name the files")

    entries = []
    for parent, folders, files in os.walk(folder, onerror=refuse):
        folders[:] = [name for name in folders if not name.startswith(".")]
        links = [name for name in folders if Path(parent, name).is_symlink()]
        entries += [Path(parent, name) for name in files + links if not name.startswith(".")]
    return sorted(entries)
