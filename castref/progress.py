"""Progress bars, on stderr."""

import io
import sys
from collections.abc import Iterator, Sequence
from typing import Any, Self, TypeVar

from tqdm import tqdm

Item = TypeVar("Item")


class _Lines(io.TextIOBase):
    """Gives each drawing of a bar a line of stderr, since a log's viewer shows nothing until a line ends."""

    def __init__(self) -> None:
        self._last = ""

    def write(self, text: str) -> int:
        if (line := text.strip()) not in ("", self._last):
            print(line, file=sys.stderr, flush=True)
            self._last = line
        return len(text)


def progress_bar(shown: bool, description: str, **options: Any) -> tqdm:
    """A terminal gets a live bar, and a log a line now and then."""
    options |= {"mininterval": 0.5} if shown and sys.stderr.isatty() else {"mininterval": 10, "file": _Lines()}
    return tqdm(desc=description, maxinterval=60, disable=not shown, **options)


class StageBar:
    """One bar, with the time left, over stages whose work is known only roughly."""

    def __init__(self, shown: bool, total: float) -> None:
        layout = "{desc}: {percentage:3.0f}%|{bar}| {elapsed} gone, about {remaining} left"
        self._shown = shown
        self._bar = progress_bar(shown, "starting", total=total, bar_format=layout, smoothing=0.02, miniters=0)
        self._start = self._work = self._done = 0.0  # of the stage under way

    def __enter__(self) -> Self:
        return self

    def __exit__(self, error: object, *_: object) -> None:
        if error is None:
            self._bar.total = self._bar.n
        self._bar.close()

    def stage(self, name: str, work: float) -> None:
        """Start the next stage. Work that the last one did not need, as in a resumed run, comes off the total."""
        self._bar.total -= self._work - self._done
        self._start, self._work, self._done = self._start + self._done, work, 0.0
        self._bar.set_description_str(name)

    def advance(self, work: float) -> None:
        """Count work of this stage, up to what was expected of it."""
        self._done = min(self._done + work, self._work)
        self._bar.update(min(self._start + self._done, self._bar.total) - self._bar.n)

    def each(self, items: Sequence[Item]) -> Iterator[Item]:
        """The items, which share this stage's work equally."""
        for item in items:
            yield item
            self.advance(self._work / len(items))

    def say(self, message: str) -> None:
        if self._shown:
            self._bar.write(message, file=sys.stderr)
