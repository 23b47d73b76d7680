"""Chooses the files to read from a folder, keeps a dataset's splits apart, and says what it leaves out."""

import os
import re
import warnings
from collections.abc import Callable
from pathlib import Path

from castref.data.files import READERS, kind_of
from castref_engine.errors import CastrefError, CastrefWarning

_PROSE = {".txt", ".md"}
_SOURCE = {".c", ".cc", ".cpp", ".cs", ".css", ".cu", ".go", ".h", ".hpp", ".hs", ".html", ".java", ".jl", ".js"}
_SOURCE |= {".jsx", ".kt", ".lua", ".php", ".pl", ".py", ".r", ".rb", ".rs", ".rst", ".scala", ".sh", ".sql"}
_SOURCE |= {".swift", ".tex", ".toml", ".ts", ".tsx", ".yaml", ".yml"}
_PERHAPS_DATA = {".json", ".csv", ".tsv"}  # as often settings or labels
_CARDS = {"readme", "license", "licence"}
_ARROW_METADATA = {"dataset_dict.json", "dataset_info.json", "state.json"}  # of `save_to_disk`
_NAMED = 5  # files in a warning

# The words that name each split: those of Hugging Face's `datasets`, and "held out". A name with several has the first.
_SPLITS = {
    split: re.compile(f"(?<![a-z])({words})(set)?(?![a-z])")
    for split, words in (
        ("test", "test|testing|eval|evaluation|h[eo]ld[-_ ]?out"),
        ("validation", "validation|valid|val|dev"),
        ("train", "train|training"),
    )
}
_HELD_OUT = ("test", "validation")


def files_in(folder: Path, first_text: Callable[[Path], object], held_out: bool) -> list[Path]:
    """A dataset's records and prose, or else prose and source code. ``first_text`` reads the start of a file.

    The test and validation splits are left out. With ``held_out``, the first of them that exists is read alone.
    """
    entries, refusals = _entries(folder), {}
    if any(entry.suffix == ".arrow" for entry in entries):
        entries = [entry for entry in entries if entry.name not in _ARROW_METADATA]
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
    names = _names(folder, left)
    # The largest is the likeliest to be the data.
    reason = refusals[max(refusals, key=lambda file: file.stat().st_size)] if refusals else ""
    if not taken or (set(taken) <= cards and set(left) - cards):
        found = f"has no text to read among {names}" if left else "holds no files"
        raise CastrefError(reason or f"{folder} {found}; name the files, or save them as .txt, .jsonl or .parquet")
    if left:
        message = f"left out {len(left):,} of the {len(entries):,} files in {folder} ({names}); name any to read it"
        warnings.warn(message + (f". {reason}" if reason else ""), CastrefWarning, stacklevel=2)

    splits = _splits(folder, [file for file in taken if file not in cards])
    kept_out = [file for file, split in splits.items() if split in _HELD_OUT]
    if not kept_out:
        return taken
    if held_out:
        chosen = next(split for split in _HELD_OUT if split in splits.values())
        taken = [file for file in kept_out if splits[file] == chosen]
        message = f"evaluating on the {chosen} split of {folder} ({_names(folder, taken)})"
    elif len(kept_out) == len(splits):
        names = _names(folder, kept_out)
        raise CastrefError(f"{folder} has only test or validation data ({names}); name the files to train on them")
    else:
        taken = [file for file in taken if splits.get(file) not in _HELD_OUT]
        message = f"not training on the test and validation data in {folder} ({_names(folder, kept_out)})"
    warnings.warn(f"{message}; name the files to choose otherwise", CastrefWarning, stacklevel=2)
    return taken


def _splits(folder: Path, files: list[Path]) -> dict[Path, str | None]:
    """Each file's split, from its own name and those of its folders."""
    paths = {file: file.relative_to(folder).parts for file in files}
    if sum(file.stat().st_size * (1 if kind_of(file) in _SOURCE else -1) for file in files) > 0:
        # Source code is full of names like test_io.py and eval/. Only top folders beside a train/ are splits there.
        divided = any(parts[0].lower() == "train" for parts in paths.values())
        paths = {file: parts[:-1][:1] if divided else () for file, parts in paths.items()}
    return {file: _split_of([part.lower() for part in parts]) for file, parts in paths.items()}


def _split_of(parts: list[str]) -> str | None:
    """The split that a path's innermost telling name gives. A name that is nothing but a split's word comes first.

    So train/blood_test.txt and my_eval/train.jsonl are for training, and test/train_times.txt is not.
    """
    bare = [re.sub(r"[-_]\d+(-of-.*)?$", "", part.partition(".")[0]) for part in parts[::-1]]  # less any shard number
    exact = (split for name in bare for split, words in _SPLITS.items() if words.fullmatch(name))
    within = (split for part in parts[::-1] for split, words in _SPLITS.items() if words.search(part))
    return next(exact, None) or next(within, None)


def _names(folder: Path, files: list[Path]) -> str:
    return ", ".join(str(file.relative_to(folder)) for file in files[:_NAMED]) + ", ..." * (len(files) > _NAMED)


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
