"""Progress bars, on stderr."""

import io
import sys
from collections.abc import Iterator, Mapping, Sequence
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


class Progress:
    """A run's messages, and one bar with the time left, over stages whose work is known only roughly."""

    def __init__(self, shown: bool) -> None:
        self.shown = shown
        self._bar: tqdm = tqdm(disable=True, total=0)
        self._expected: dict[str, float] = {}
        self._started: set[str] = set()
        self._work = self._left = 0.0  # of the stage under way

    def __enter__(self) -> Self:
        return self

    def __exit__(self, error: object, *_: object) -> None:
        if error is None:
            self._bar.total = self._bar.n
        self._bar.close()

    def expect(self, work: Mapping[str, float]) -> None:
        """Open the bar, for stages that take about so much work each."""
        layout = "{desc}: {percentage:3.0f}%|{bar}| {elapsed} gone, about {remaining} left{postfix}"
        self._expected = dict(work)
        options = {"total": sum(work.values()), "bar_format": layout, "smoothing": 0.02, "miniters": 0}
        self._bar = progress_bar(self.shown, "starting", **options)

    def stage(self, name: str, unexpected: float = 0.0) -> None:
        """Start a stage. Work that the last one did not need, as in a resumed run, comes off the total."""
        self._work = self._expected[name] + unexpected
        self._bar.total += (self._work if name in self._started else unexpected) - self._left
        self._left = self._work
        self._started.add(name)
        self._bar.set_postfix_str("", refresh=False)
        self._bar.set_description_str(name)

    def advance(self, share: float, note: str = "") -> None:
        """Count a share of this stage's work, up to all of it."""
        work = min(share * self._work, self._left)
        self._left -= work
        self._bar.set_postfix_str(note, refresh=False)
        self._bar.update(min(work, self._bar.total - self._bar.n))

    def each(self, items: Sequence[Item], share: float = 1.0) -> Iterator[Item]:
        """The items, which take equal parts of that share of this stage's work."""
        for item in items:
            yield item
            self.advance(share / len(items))

    def say(self, message: str) -> None:
        if self.shown:
            tqdm.write(message, file=sys.stderr)
