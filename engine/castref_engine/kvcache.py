"""A KV cache that grows a page at a time, so that nothing is reserved ahead and nothing is copied."""

from typing import Any, Self

import numpy as np

from castref_engine.errors import check_integer
from castref_engine.interface import Decoder, Sequence
from castref_engine.memory import aligned_zeros

PAGE = 64  # positions in one of the CPU's pages


class PagedSequence(Sequence):
    """In the host's memory. Another device overrides the page's size and the two allocations."""

    page = PAGE

    def __init__(self, decoder: Decoder, dense: bool) -> None:
        super().__init__(decoder, dense)
        self._pages: list[Any] = []
        self._table: tuple[Any, int] = (np.zeros(0), 0)

    def page_table(self, length: int) -> int:
        """Make room for ``length`` positions. Returns the address of the list of the pages' addresses."""
        if len(self._table[0]) * self.page < length:
            while len(self._pages) * self.page < length:
                self._pages.append(self._new_page(self.page * self.decoder.cache_bytes))
            self._table = self._new_table(self._pages)
        return self._table[1]

    def fork(self, length: int) -> Self:
        check_integer("the length to copy", length, 0, self.length)
        other = type(self)(self.decoder, self.dense)
        other.page_table(length)
        for target, source in zip(other._pages, self._pages, strict=False):
            target[:] = source
        other.length = length
        return other

    def _new_page(self, size: int) -> Any:
        return aligned_zeros((size,), np.uint8)

    def _new_table(self, pages: list[Any]) -> tuple[Any, int]:
        table = np.array([page.ctypes.data for page in pages], np.int64)
        return table, table.ctypes.data
