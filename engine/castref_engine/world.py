"""The processes that work together on one job. This base is a process on its own."""

from typing import Any, TypeVar

from castref_engine.errors import CastrefError
from castref_engine.host import usable_cores

T = TypeVar("T")


class World:
    """Every rank must make the same calls, in the same order, of all methods but `cores` and `share`."""

    rank, size = 0, 1
    local_rank, local_size = 0, 1  # among those on this machine

    def add_up(self, array: Any) -> None:
        """Replace a contiguous NumPy or CuPy array with its sum over the ranks."""

    def add_up_at(self, array: Any, rank: int) -> None:
        """Like `add_up`, but only that rank's array changes."""

    def broadcast(self, array: Any, rank: int) -> None:
        """Replace a contiguous NumPy or CuPy array with that rank's."""

    def gather(self, value: T) -> list[T]:
        return [value]

    def cores(self) -> int:
        """This rank's part of the usable cores."""
        return usable_cores()

    def first(self, value: T) -> T:
        """The first rank's."""
        return self.gather(value)[0]

    def agree(self, settings: dict[str, Any]) -> None:
        for rank, theirs in enumerate(every := self.gather(settings)):
            for key, value in every[0].items():
                if theirs.get(key) != value:
                    raise CastrefError(f"ranks 0 and {rank} have different {key} ({value} and {theirs.get(key)})")

    def share(self, count: int, rank: int | None = None) -> slice:
        """A rank's part of so many items; by default this one's."""
        rank = self.rank if rank is None else rank
        return slice(count * rank // self.size, count * (rank + 1) // self.size)


ALONE = World()
