"""The folder of a comparison: the peers' files of one model, and results that are slow to compute again."""

import hashlib
import json
import sys
from collections.abc import Callable, Sequence
from functools import cache, cached_property
from pathlib import Path
from typing import Any

from gguf_twin import write_twin
from peer_builds import Build

from castref.casting.teachers import fingerprint
from castref.data.builtin import BuiltinText
from castref.text.tokenizer import Tokenizer
from castref_engine.checkpoint.base import Checkpoint
from castref_engine.errors import CastrefError

_RECORD_TOKENS = 256  # that the importance matrix takes of each record of the built-in text
CALIBRATED = ("IQ4_NL", "IQ4_XS", "Q4_K_M", "Q3_K_M", "IQ3_S", "IQ3_XXS")  # with an importance matrix
FORMATS = ("Q8_0", "Q4_0", *CALIBRATED)


@cache
def checksum(path: Path) -> str:
    """The file's size and digest."""
    with path.open("rb") as file:
        return f"{path.stat().st_size}-{hashlib.file_digest(file, 'sha256').hexdigest()}"


def say(message: str) -> None:
    print(message, file=sys.stderr, flush=True)


class Folder:
    """A result's name holds a digest of what it depends on, so nothing stale is taken for new."""

    def __init__(self, root: Path, source: Checkpoint, builds: Sequence[Build], calibration: Path | None) -> None:
        self._root, self._source, self._builds, self._calibration = root, source, builds, calibration
        (root / "results").mkdir(parents=True, exist_ok=True)

    def kept(self, kind: str, key: object, suffix: str) -> Path:
        return self._root / "results" / f"{kind}-{_digest(key)}{suffix}"

    def remembered(self, kind: str, key: object, compute: Callable[[], Any] | None) -> Any:
        """The result that is kept under the key, or else the one computed now. None if neither is to be had."""
        path = self.kept(kind, key, ".json")
        if compute is not None:
            make(path, lambda out: out.write_text(json.dumps(compute())))
        return json.loads(path.read_text()) if path.exists() else None

    def path(self, format: str) -> Path:
        """Where the file in one of `FORMATS` goes. Every build runs the same one, as its users would."""
        return self._root / f"{format}{self._calibration_suffix * (format in CALIBRATED)}.gguf"

    def prepare(self, format: str) -> Path:
        def quantise(out: Path) -> None:
            options = ["--imatrix", self._importance()] if format in CALIBRATED else []
            twin = make(self._root / "BF16.gguf", lambda out: write_twin(self._source, out))
            say(f"quantising {format} with {self._maker.name}")
            self._maker.quantise(twin, out, format, *options)

        if make(self._root / "model", lambda out: out.write_text(self.fingerprint)).read_text() != self.fingerprint:
            raise CastrefError(f"{self._root} has the files of another model; give each model a folder of its own")
        return make(self.path(format), quantise)

    @cached_property
    def fingerprint(self) -> str:
        return fingerprint(self._source)

    @property
    def _maker(self) -> Build:
        if not self._builds:
            raise CastrefError("there is no build to make the peers' files; give --peer")
        return self._builds[0]

    @property
    def _calibration_suffix(self) -> str:
        return "" if self._calibration is None else f"-{_digest(checksum(self._calibration))}"

    def _importance(self) -> Path:
        """It is measured on Q8_0, which runs faster than BF16."""

        def measure(out: Path) -> None:
            text, model = self._calibration or make(self._root / "text.txt", self._write_text), self.prepare("Q8_0")
            say(f"measuring the importance matrix with {self._maker.name}")
            self._maker.measure_importance(model, text, out)

        return make(self._root / f"importance{self._calibration_suffix}.gguf", measure)

    def _write_text(self, out: Path) -> None:
        """Write the text that a graded cast measures on, with its special tokens by name."""
        tokenizer = Tokenizer(self._source.text, self._source.config.vocab_size)
        text = BuiltinText(tokenizer, _RECORD_TOKENS, held_out=0)
        records = [b"".join(map(tokenizer.token_bytes, ids.tolist())) for ids in text.sequences(0, len(text))]
        out.write_text("\n".join(record.decode(errors="ignore") for record in records), encoding="utf-8")


def _digest(key: object) -> str:
    return hashlib.sha256(json.dumps(key).encode()).hexdigest()[:12]


def make(path: Path, write: Callable[[Path], object]) -> Path:
    """Write the file unless it exists. A run that is stopped halfway leaves none."""
    if not path.exists():
        partial = path.with_name(f"partial-{path.name}")
        write(partial)
        partial.replace(path)
    return path
