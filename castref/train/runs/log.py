"""The training log: one JSON object a step."""

import json
from collections.abc import Mapping
from pathlib import Path

from castref.train.steps.trainer import Report
from castref_engine.checkpoint.sources import Source
from castref_engine.errors import CastrefError

_OPENING = b'{"step": '


class Log:
    def __init__(self, path: Source | None, out: Path, other: Path | None = None) -> None:
        """With no path, nothing is written. An earlier log is replaced, but no other kind of file is."""
        self._path = None if path is None else Path(path).expanduser()
        if self._path is None:
            return
        if self._path.resolve() in (
            out.resolve(),
            out.with_name(out.name + ".resume").resolve(),
            other and other.resolve(),
        ):
            raise CastrefError(f"the log needs another name than {self._path}")
        with self._path.open("ab+") as file:
            file.seek(0)
            if file.read(len(_OPENING)) not in (b"", _OPENING):
                raise CastrefError(f"{self._path} is not a training log, so it is not replaced; give another name")

    def keep(self, steps: int) -> None:
        """Drop the log's records after the step that a run resumes from."""
        if self._path is not None:
            lines = self._path.read_bytes().splitlines(keepends=True)
            kept = [line for line in lines if line.endswith(b"\n") and json.loads(line)["step"] <= steps]
            self._path.write_bytes(b"".join(kept))

    def add(self, report: Report, more: Mapping[str, float] | None = None) -> None:
        if self._path is not None:
            with self._path.open("a", encoding="utf-8") as file:
                print(json.dumps({**report._asdict(), **(more or {})}), file=file)
