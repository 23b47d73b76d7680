"""The training log: one JSON object an optimiser step."""

import json
from collections.abc import Mapping
from pathlib import Path

from castref_engine.checkpoint.sources import Source, writable_path
from castref_engine.errors import CastrefError

_OPENING = b'{"step": '


class Log:
    def __init__(self, path: Source | None, resume_file: Path, writes: bool) -> None:
        """With no path, nothing is written. An earlier log is replaced, but no other kind of file is."""
        self.path = None if path is None else Path(path).expanduser()
        self._written = self.path if writes else None
        if self._written is None:
            return
        if self._written.resolve() == resume_file.resolve():
            raise CastrefError(f"the log needs another name than {self.path}")
        if writable_path(self._written, 0).exists():
            with self._written.open("rb+") as file:
                if file.read(len(_OPENING)) not in (b"", _OPENING):
                    raise CastrefError(f"{self.path} is not a training log, so it is not replaced; give another name")

    def start(self, done: int) -> None:
        """Drop the lines after the step that a run goes on from."""
        if self._written is not None:
            lines = self._written.read_bytes().splitlines(keepends=True) if self._written.exists() else []
            kept = [line for line in lines if line.endswith(b"\n") and json.loads(line)["step"] <= done]
            self._written.write_bytes(b"".join(kept))

    def add(self, line: Mapping[str, float]) -> None:
        if self._written is not None:
            with self._written.open("a", encoding="utf-8") as file:
                print(json.dumps(line), file=file)
