"""The CPU's KV cache. It grows a page at a time, so nothing is reserved ahead and nothing is copied."""

import numpy as np

from castref_engine.interface import Decoder, Sequence
from castref_engine.kernels.attention import PAGE
from castref_engine.memory import aligned_zeros


class PagedSequence(Sequence):
    def __init__(self, decoder: Decoder, dense: bool) -> None:
        super().__init__(decoder, dense)
        self._pages: list[np.ndarray] = []
        self._table = np.zeros(0, np.int64)

    def page_table(self, length: int) -> int:
        """Make room for ``length`` positions. Returns the address of the list of the pages' addresses."""
        while len(self._table) * PAGE < length:
            self._pages.append(aligned_zeros((PAGE * self.decoder.cache_bytes,), np.uint8))
            self._table = np.array([page.ctypes.data for page in self._pages], np.int64)
        return self._table.ctypes.data
