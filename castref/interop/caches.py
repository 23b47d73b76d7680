"""The server's KV caches: their budget in bytes, and the finished ones that are kept for prompts that start alike."""

from bisect import bisect_right
from collections.abc import Sequence
from typing import Any, NamedTuple

from castref.text.prefixes import shared_length
from castref_engine.errors import CastrefError
from castref_engine.interface import Decoder

_UNKNOWN_SPARE_BYTES = 8 << 30  # where the system does not tell its memory
_LITTLE = 64  # tokens, which are quick to read again


class Cache(NamedTuple):
    sequence: Any
    tokens: list[int]  # those in the sequence, and perhaps more
    prefilled: int  # how many of them are the prompt's


class Caches:
    """``budget`` covers the running sequences and the kept ones. By default it is half of the spare memory."""

    def __init__(self, decoder: Decoder, budget: int | None, most_kept: int) -> None:
        self._decoder, self._most_kept = decoder, most_kept
        self._empty = decoder.new_sequence()
        self._kept: list[Cache] = []  # the least recently used first
        if budget is None:
            spare = decoder.spare_bytes() or _UNKNOWN_SPARE_BYTES
            budget = max(spare // 2, min(self.size(None, decoder.context), spare * 9 // 10))
        self.budget = budget
        # The longest text that fits alone.
        self.context = bisect_right(range(1, decoder.context + 1), budget, key=lambda length: self.size(None, length))
        if self.context < min(2, decoder.context):
            least = self.size(None, 2)
            raise CastrefError(f"{budget:,} bytes are too few for any KV cache; give --kv-memory {least} or more")

    def size(self, sequence: Any, length: int) -> int:
        """The bytes of a sequence, or of a new one, once it has that length."""
        return (sequence or self._empty).bytes_at(length)

    @property
    def kept_bytes(self) -> int:
        return sum(cache.sequence.bytes_at(0) for cache in tuple(self._kept))

    def keep(self, cache: Cache) -> None:
        self._kept = [*self._kept, cache][-self._most_kept :]

    def make_room(self, running_bytes: int) -> None:
        """Drop kept caches until those bytes fit beside the rest."""
        while self._kept and running_bytes + self.kept_bytes > self.budget:
            del self._kept[0]

    def start(self, prompt: list[int], running: Sequence[Cache], others_bytes: int, own_bytes: int) -> Any:
        """A sequence with as much of the prompt as another cache has, short of its last token.

        Room is made for its ``own_bytes``, beside those of the other running sequences.
        """
        lengths = [self.reusable(cache, prompt) for cache in (*running, *self._kept)]
        shared = max(lengths, default=0)
        place = lengths.index(shared) if shared else None
        if place is None or place < len(running):
            self.make_room(others_bytes + own_bytes)
            return self._decoder.new_sequence() if place is None else running[place].sequence.fork(shared)
        source = self._kept.pop(place - len(running))
        sequence, source_bytes = source.sequence, source.sequence.bytes_at(0)
        if others_bytes + source_bytes > self.budget:
            del sequence, source
            self.make_room(others_bytes + own_bytes)
            return self._decoder.new_sequence()
        room_for_both = others_bytes + own_bytes + source_bytes <= self.budget
        if room_for_both and sequence.length - shared > min(_LITTLE, shared):
            self._kept.append(source)
            self.make_room(others_bytes + own_bytes)
            return sequence.fork(shared)
        sequence.truncate(shared)  # a chat's next turn takes over the cache of its last, with no copy
        self.make_room(others_bytes + max(own_bytes, source_bytes))
        return sequence

    def reusable(self, cache: Cache, prompt: list[int]) -> int:
        if cache.sequence.long != self._decoder.config.is_long(len(prompt)):
            return 0
        shared = shared_length(cache.tokens[: cache.sequence.length], prompt[:-1])
        shared = self._decoder.reusable(shared, cache.prefilled)
        return shared if cache.sequence.holds(shared) else 0  # a fork would read it all again, and hold up the others
