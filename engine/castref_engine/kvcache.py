"""A KV cache that grows a page at a time, so that little is reserved ahead and nothing is copied.

Layers with the same window share their pages, and form a *part* of the cache. A part frees the pages that its window
has passed.

A DeltaNet's state cannot be cut back, so a sequence keeps a few snapshots of it. To go back, it starts from the latest
that is early enough and reads the tokens after that again.
"""

from collections.abc import Callable
from itertools import groupby, pairwise
from typing import Any, Self

import numpy as np

from castref_engine.checkpoint.base import Checkpoint
from castref_engine.checkpoint.formats import F32
from castref_engine.errors import check_integer
from castref_engine.interface import SNAPSHOTS_BACK, Decoder, Sequence
from castref_engine.memory import HUGE_PAGE, aligned_zeros, round_up

PAGE = 64  # positions in one of the CPU's pages
KV_DTYPES = ("auto", "int8")
SLACK = 256  # positions kept behind a window, since chats and multiple-choice tasks often step back a little

# The root mean square of a head's bias or gains from which 255 levels put noise of some 0.03 on a score.
_LARGE_HEAD = 4.0

_Runs = list[tuple[bool, list[int]]]  # a sequence's tokens, in runs that were read at full depth or not


def cache_formats(checkpoint: Checkpoint, kv_dtype: str) -> list[str]:
    """The format of each layer's keys and values on the CPU.

    A large bias or large gains of the keys, as in Qwen's first layers, would set a head's scale in int8 and leave few
    levels for what tells the positions apart. Such a layer stays in floats.
    """
    config, floats = checkpoint.config, "f32" if checkpoint.format is F32 else "bf16"

    def is_large(layer: int) -> bool:
        if not (own := config.layers[layer]).has_kv:
            return False
        heads = np.zeros((1, own.head_dim), np.float32)
        if config.qkv_bias:
            bias = checkpoint.read_float(f"layers.{layer}.qkv_bias")
            heads = bias[own.query_size : own.qkv_rows[2].stop].reshape(-1, own.head_dim)
        if config.qk_norm:
            heads = np.vstack([heads, checkpoint.read_float(f"layers.{layer}.key_norm")])
        return bool(np.square(heads).mean(axis=1).max() > _LARGE_HEAD**2)

    return [floats if kv_dtype == "auto" or is_large(layer) else kv_dtype for layer in range(config.n_layers)]


class PagedSequence(Sequence):
    """In the host's memory. Another device overrides the sizes and the two allocations."""

    page = PAGE
    run = 6  # pages that are allocated together, where one alone is too small for a huge page

    def __init__(self, decoder: Decoder, dense: bool) -> None:
        super().__init__(decoder, dense)
        self._spare: dict[int, list[np.ndarray]] = {}  # by size, the unused pages of the last run
        self._empty()

    def _empty(self) -> None:
        """Forget every token and free every page. Wherever Ctrl-C stops this, no table points at a freed page."""
        pages: dict[int, list[Any]] = {window: [] for window in self.decoder.cache_parts}  # None where freed
        self._room = self.length = 0  # positions
        self.tokens: list[int] = []  # the decoder lists them, so that they can be read again
        self._at_full_depth: set[int] = set()  # the positions of those that came as a prompt, where that differs
        self._pages = pages
        self._table: tuple[Any, int] = (None, 0)
        self._snapshots: dict[int, Any] = {}  # of the state, by position. They never change, so forks share them
        self._state: Any = None  # until it is first needed

    def add_prompt(self, tokens: list[int]) -> None:
        """List tokens that the decoder has added to the cache at full depth."""
        self.tokens[self.length :] = tokens
        self._at_full_depth.update(range(self.length, len(self.tokens)))
        self.length = len(self.tokens)

    def state(self) -> Any:
        """The bytes of the recurrent state, which the kernels change in place."""
        if self._state is None:
            self._state = self._new_zeros(self.decoder.state_bytes)
        return self._state

    def take_snapshot(self) -> None:
        """If there are too many, the one goes that spares the fewest tokens, unless it is at the `branch`."""
        if len(self._snapshots) == len(SNAPSHOTS_BACK):
            spared = {position: position - before for before, position in pairwise([0, *sorted(self._snapshots)])}
            del self._snapshots[min(spared.keys() - {self.branch}, key=spared.__getitem__)]
        self._snapshots[self.length] = self._copy_of(self._state, self._new_zeros)

    def page_table(self, length: int) -> int:
        """Make room for ``length`` positions. Returns the address of the pages' addresses, which are (pages, parts)."""
        if self._room < length:
            count = -(-length // self.page)
            for window, size in self.decoder.cache_parts.items():
                pages, passed = self._pages[window], self._oldest_page(window + SLACK, self.length)
                pages[:passed] = [None] * passed
                while len(pages) < count:
                    pages.append(self._new_page(self.page * size))
            by_position = [pages[index] for index in range(count) for pages in self._pages.values()]
            self._table, self._room = self._new_table(by_position), count * self.page
        return self._table[1]

    def bytes_at(self, length: int) -> int:
        snapshots = max(len(self._snapshots), min(len(SNAPSHOTS_BACK), length // self.decoder.snapshot_grain))
        total = (1 + snapshots) * self.decoder.state_bytes
        for window, size in self.decoder.cache_parts.items():
            run = self._run_of(self.page * size)
            # A window starts and ends inside runs, and its passed pages are freed only when a chunk needs new ones.
            positions = min(max(length, self._room), window + SLACK + self.decoder.prompt_chunk + 2 * run * self.page)
            total += round_up(positions, run * self.page) * size
        return total

    def held(self, length: int) -> int:
        if self.decoder.state_bytes and (length < self.length or self.interrupted):
            length = max((position for position in self._snapshots if position <= length), default=0)
        return length if self._has_windows(length) else 0

    def expect(self, length: int) -> None:
        if (long := self.decoder.config.is_long(length)) != self.long:
            runs = self._runs(0, self.length)
            self._empty()
            self.long = long
            self._prefill(runs, length)

    def fork(self, length: int) -> Self:
        check_integer("the length to copy", length, 0, self.length)
        other, start = type(self)(self.decoder, self.dense), self.held(length)
        if start:
            for window, pages in self._pages.items():
                other._pages[window] = [self._copy_of(page, self._new_page) for page in pages[: -(-start // self.page)]]
            other._state = self._copy_of(self._snapshots.get(start, self._state), self._new_zeros)
            other._snapshots = {position: state for position, state in self._snapshots.items() if position <= start}
            other.length, other.tokens, other.long = start, self.tokens[:start], self.long
            other.branch = self.branch if self.branch <= start else 0
            other._at_full_depth = {position for position in self._at_full_depth if position < start}
        other._read_again(self._runs(start, length), length)
        return other

    def truncate(self, length: int) -> None:
        check_integer("the length to keep", length, 0, self.length)
        start = self.held(length)
        runs, rewinds = self._runs(start, length), start < self.length or self.interrupted
        self.interrupted = True  # until the state and the length are in step again
        if not self._has_windows(start):
            self._empty()
        elif rewinds:
            self._snapshots = {position: state for position, state in self._snapshots.items() if position <= start}
            self._state = None  # first, so that the copy can take its memory
            self._state = self._copy_of(self._snapshots.get(start), self._new_zeros)
        self.branch = self.branch if self.branch <= length else 0
        super().truncate(start)
        self._at_full_depth.difference_update(range(start, len(self.tokens)))
        del self.tokens[start:]
        self._read_again(runs, length)

    def _has_windows(self, position: int) -> bool:
        """Whether no page has been freed that the token at that position attends to."""
        for window, pages in self._pages.items():
            oldest = self._oldest_page(window, position)
            if oldest < len(pages) and pages[oldest] is None:
                return False
        return True

    def _runs(self, start: int, stop: int) -> _Runs:
        runs = groupby(range(start, stop), self._at_full_depth.__contains__)
        return [(at_full_depth, [self.tokens[position] for position in run]) for at_full_depth, run in runs]

    def _prefill(self, runs: _Runs, final_length: int) -> None:
        for at_full_depth, tokens in runs:
            self.decoder.prefill(self, tokens, final_length=final_length, as_decode=not at_full_depth)

    def _read_again(self, runs: _Runs, length: int) -> None:
        self._prefill(runs, length)
        self._start_tally()

    def _copy_of(self, source: Any, allocate: Callable[[int], Any]) -> Any:
        if source is None:
            return None
        copy = allocate(len(source))
        copy[:] = source
        return copy

    def _oldest_page(self, window: int, position: int) -> int:
        """The first page that the token at ``position`` attends to."""
        return max(position + 1 - window, 0) // self.page

    def _run_of(self, page_bytes: int) -> int:
        return self.run if page_bytes < HUGE_PAGE <= self.run * page_bytes else 1

    def _new_zeros(self, size: int) -> Any:
        return aligned_zeros((size,), np.uint8)

    def _new_page(self, size: int) -> Any:
        if self._run_of(size) == 1:
            return self._new_zeros(size)
        if not self._spare.get(size):
            self._spare[size] = list(aligned_zeros((self.run, size), np.uint8))
        return self._spare[size].pop(0)

    def _new_table(self, pages: list[Any]) -> tuple[Any, int]:
        table = np.array([0 if page is None else page.ctypes.data for page in pages], np.int64)
        return table, table.ctypes.data
