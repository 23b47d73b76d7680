"""Training text as numbered windows of tokens. A window depends only on its number and the seed."""

import hashlib
import heapq
import warnings
from collections.abc import Iterator
from typing import Protocol

import numpy as np

from castref.model import Model
from castref.text.corpus import Sources, read_pieces
from castref.text.tokenizer import Tokenizer
from castref_engine.errors import CastrefError, CastrefWarning
from castref_engine.sampling import Sampling

_PASSAGE = 4096  # characters; a corpus is shuffled in passages of about this size
_CHARACTERS_KEPT = 8  # for each token wanted: about twice what English needs
_LEAST_KEPT = 4 << 20
_POOL, _POOL_BYTES = 64, 2 << 30  # windows sampled together, and a bound on their KV caches


class Text(Protocol):
    description: str  # of the held-out windows
    fingerprint: str

    def windows(self, start: int, count: int) -> np.ndarray:
        """(count, length + 1) tokens."""

    def held_out(self) -> np.ndarray:
        """Windows that training never sees."""


class CorpusText:
    """A random sample of a corpus. Memory follows the token budget, not the corpus's size."""

    description = "held-out passages of the training text"

    def __init__(
        self, tokenizer: Tokenizer, data: Sources, length: int, wanted: int, held_out: int, seed: int
    ) -> None:
        """``wanted`` and ``held_out`` count windows. At most a tenth of the text is held out."""
        budget = _LEAST_KEPT + _CHARACTERS_KEPT * (wanted + held_out) * length
        passages = _sample_passages(data, budget, np.random.default_rng(seed))
        separator = [] if tokenizer.start_id is None else [tokenizer.start_id]
        parts = [np.zeros(0, np.int32)]
        for start in range(0, len(passages), 256):
            documents = [document for passage in passages[start : start + 256] for document in passage]
            parts += [np.array(separator + ids, np.int32) for ids in tokenizer.encode_text(documents)]
        tokens = np.concatenate(parts)
        count, least = len(tokens) // (length + 1), 2 if held_out else 1
        if count < least:
            raise CastrefError(
                f"the training text has {len(tokens):,} tokens, but needs at least {least * (length + 1):,}: "
                f"a sequence of {length + 1}{' to train on and one to hold out' if held_out else ''}"
            )
        windows = tokens[: count * (length + 1)].reshape(count, -1)
        held_out = min(held_out, max(count // 10, 1))
        self._held_out, self._windows, self._seed = windows[:held_out], windows[held_out:], seed
        self._orders: dict[int, np.ndarray] = {}
        self.fingerprint = hashlib.sha256(tokens.data).hexdigest()[:16]
        if wanted > 2 * len(self._windows):
            warnings.warn(
                f"the training text has {self._windows.size:,} tokens, so it is repeated "
                f"{wanted / len(self._windows):.0f} times; without --data the model samples fresh text",
                CastrefWarning,
                stacklevel=3,
            )

    def windows(self, start: int, count: int) -> np.ndarray:
        places = (divmod(number, len(self._windows)) for number in range(start, start + count))
        return self._windows[[self._order(epoch)[place] for epoch, place in places]]

    def held_out(self) -> np.ndarray:
        return self._held_out

    def _order(self, epoch: int) -> np.ndarray:
        if epoch not in self._orders:
            self._orders = {epoch: np.random.default_rng([self._seed, epoch]).permutation(len(self._windows))}
        return self._orders[epoch]


def _passages(data: Sources) -> Iterator[list[str]]:
    """Parts of long documents, or runs of short ones."""
    passage, size = [], 0
    for piece in read_pieces(data, _PASSAGE):
        passage.append(piece.text)
        size += len(piece.text)
        if size > _PASSAGE // 2:
            yield passage
            passage, size = [], 0
    if passage:
        yield passage


def _sample_passages(data: Sources, characters: int, random: np.random.Generator) -> list[list[str]]:
    """A uniform sample of about that many characters, in random order, from one pass."""
    kept: list[tuple[float, list[str]]] = []
    size = 0
    for passage in _passages(data):
        heapq.heappush(kept, (random.random(), passage))
        size += sum(map(len, passage))
        while size > characters:
            size -= sum(map(len, heapq.heappop(kept)[1]))
    return [passage for _, passage in sorted(kept, reverse=True)]


class SampledText:
    """Text that the original model writes itself, as it is needed."""

    description = "held-out text sampled from the original model"
    fingerprint = "sampled"

    def __init__(self, model: Model, length: int, wanted: int, held_out: int, seed: int) -> None:
        if model.tokenizer.start_id is None:
            raise CastrefError("the model has no start or end token to sample text from; give --data")
        self._model, self._length, self._wanted, self._held_out, self._seed = (
            model,
            length,
            wanted,
            held_out,
            seed,
        )
        self._pool = max(1, min(_POOL, _POOL_BYTES // (model.decoder.cache_bytes * length)))
        self._ready: dict[int, np.ndarray] = {}

    def windows(self, start: int, count: int) -> np.ndarray:
        numbers = range(start, start + count)
        self._ready = {number: window for number, window in self._ready.items() if number >= start}
        for number in numbers:
            if number not in self._ready:
                more = range(number, min(number + self._pool, max(self._wanted, numbers.stop)))
                self._ready |= zip(more, self._sample(0, more), strict=True)
        return np.stack([self._ready[number] for number in numbers])

    def held_out(self) -> np.ndarray:
        numbers = range(self._held_out)
        return np.concatenate([self._sample(1, numbers[i : i + self._pool]) for i in numbers[:: self._pool]])

    def _sample(self, stream: int, numbers: range) -> np.ndarray:
        decoder, tokenizer = self._model.decoder, self._model.tokenizer
        sampling, sequences = Sampling(vocabulary=tokenizer.size), [decoder.new_sequence() for _ in numbers]
        draws = np.stack(
            [np.random.default_rng([self._seed, stream, n]).random(self._length) for n in numbers]
        )
        windows = np.full((len(numbers), self._length + 1), tokenizer.start_id, np.int32)
        for position in range(self._length):
            logits = decoder.decode(sequences, windows[:, position])
            windows[:, position + 1] = list(map(sampling.choose, logits, draws[:, position]))
        return windows
