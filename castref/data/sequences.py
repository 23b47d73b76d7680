"""Training text as numbered windows of tokens. A window depends only on its number and the seed."""

import hashlib
import time
import warnings
from collections.abc import Sequence
from typing import Protocol

import numpy as np

from castref.data.corpus import Corpus, Sources
from castref.data.marks import is_scored, packed, scored_windows, unmarked
from castref.data.passages import sample_tokens
from castref.text.tokenizer import Tokenizer
from castref_engine.config import ModelConfig
from castref_engine.errors import CastrefError, CastrefWarning
from castref_engine.interface import Decoder
from castref_engine.sampling import Sampling
from castref_engine.world import ALONE, World

_POOLS = {"cpu": (64, 1 << 30), "cuda": (512, 8 << 30)}  # the most windows sampled together, and bytes of cache

Windows = np.ndarray | list[np.ndarray]  # those of a list may differ in length


class Text(Protocol):
    description: str  # of the held-out windows
    fingerprint: str

    def windows(self, start: int, count: int) -> np.ndarray:
        """Consecutive training windows, as (count, length + 1) tokens."""

    def held_out(self) -> Windows:
        """Windows that training never sees."""


class Writer(Protocol):
    """What sampling needs of a `Model`."""

    config: ModelConfig
    device: str

    @property
    def tokenizer(self) -> Tokenizer: ...

    @property
    def decoder(self) -> Decoder: ...


def share_in_batches(windows: np.ndarray, size: int, world: World) -> list[np.ndarray]:
    """This rank's share of (windows, T + 1) tokens, in batches of that size."""
    own = windows[world.share(len(windows))]
    return [own[first : first + size] for first in range(0, len(own), size)]


class CorpusText:
    """A random sample of a corpus. Memory follows the token budget, not the corpus's size."""

    description = "held-out passages of the training text"

    def __init__(
        self, tokenizer: Tokenizer, data: Sources | Corpus, length: int, wanted: int, held_out: int, seed: int
    ) -> None:
        """``wanted`` and ``held_out`` count windows. At most a tenth of the text is held out."""
        documents = sample_tokens(tokenizer, Corpus.of(data), (wanted + held_out) * length, seed)
        self._held_out, self._windows = self._divide(documents, length + 1, held_out)
        self._seed = seed
        self._orders: dict[int, np.ndarray] = {}
        self.fingerprint = hashlib.sha256(np.concatenate(documents).data).hexdigest()[:16]
        if wanted > 2 * len(self._windows):
            warnings.warn(
                f"the training text has {self._windows.size:,} tokens, so it is repeated "
                f"{wanted / len(self._windows):.0f} times; more text would serve better",
                CastrefWarning,
                stacklevel=3,
            )

    def _divide(self, documents: list[np.ndarray], size: int, held_out: int) -> tuple[Windows, np.ndarray]:
        """The held-out windows and the others, of ``size`` tokens, from the documents' marked tokens."""
        tokens = unmarked(np.concatenate([np.zeros(0, np.int32), *documents]))
        count, least = len(tokens) // size, 2 if held_out else 1
        if count < least:
            raise CastrefError(
                f"the training text has {len(tokens):,} tokens, but needs at least {least * size:,}: "
                f"a sequence of {size}{' to train on and one to hold out' if held_out else ''}"
            )
        windows = tokens[: count * size].reshape(count, -1)
        held_out = min(held_out, max(count // 10, 1))
        return windows[:held_out], windows[held_out:]

    def windows(self, start: int, count: int) -> np.ndarray:
        places = (divmod(number, len(self._windows)) for number in range(start, start + count))
        return self._windows[[self._order(epoch)[place] for epoch, place in places]]

    def held_out(self) -> Windows:
        return self._held_out

    def _order(self, epoch: int) -> np.ndarray:
        if epoch not in self._orders:
            self._orders = {epoch: np.random.default_rng([self._seed, epoch]).permutation(len(self._windows))}
        return self._orders[epoch]


class PackedText(CorpusText):
    """For fine-tuning: the windows are marked, and each starts where a conversation does, so no reply lacks its prompt.

    What is held out is whole conversations, in windows as `evaluate` has them.
    """

    description = "held-out replies of the training text"

    def _divide(self, documents: list[np.ndarray], size: int, held_out: int) -> tuple[Windows, np.ndarray]:
        documents = [tokens for tokens in documents if is_scored(tokens[1:]).any()]
        if len(documents) < (2 if held_out else 1):
            raise CastrefError(
                f"the training text has {len(documents)} conversations with a reply; "
                "give one or more to train on, and another to hold out or --eval-text"
            )
        ends = np.cumsum([len(tokens) for tokens in documents])
        count = max(1, int(np.searchsorted(ends, min(held_out * size, ends[-1] // 10)))) if held_out else 0
        if long := sum(len(tokens) > size for tokens in documents if not is_scored(tokens[1:]).all()):
            message = f"{long:,} of {len(documents):,} conversations exceed the context of {size - 1:,} tokens"
            warnings.warn(f"{message}, so are cut in parts; raise --context", CastrefWarning, stacklevel=4)
        held = [part for tokens in documents[:count] for part in scored_windows(tokens, size)]
        return held, packed([part for tokens in documents[count:] for part in scored_windows(tokens, size)], size)


def _pool(config: ModelConfig, length: int, device: str) -> tuple[int, int]:
    """The windows that are sampled together, and about the bytes of their KV caches."""
    (most, room), each = _POOLS[device], 4 * length * config.n_layers * config.n_kv_heads * config.head_dim
    count = max(1, min(most, room // each))
    return count, count * each


def sampling_bytes(config: ModelConfig, length: int, device: str) -> int:
    return _pool(config, length, device)[1]


class SampledText:
    """Text that the original model writes itself, as it is needed.

    With a chat template, every other window opens a conversation, and the model writes both of its sides. With
    prompts, two windows in three continue one of those, and the third opens a conversation or a document.
    """

    description = "held-out text sampled from the original model"
    fingerprint = "sampled"

    def __init__(
        self,
        model: Writer,
        length: int,
        wanted: int,
        held_out: int,
        seed: int,
        world: World = ALONE,
        prompts: Sequence[str] = (),
    ) -> None:
        """Ranks share the sampling, so all must ask for the same windows."""
        self._world, tokenizer = world, model.tokenizer
        if tokenizer.start_id is None:
            raise CastrefError("the model has no start or end token to sample text from; give --data, and no --sampled")
        self._model = model
        self._length = length
        self._wanted = wanted
        self._held_out = held_out
        self._seed = seed
        self._sampling, self._pool = Sampling(vocabulary=tokenizer.size), _pool(model.config, length, model.device)[0]
        try:
            self._openings = [[tokenizer.start_id], *filter(None, [tokenizer.chat_opening()[: length // 2]])]
        except CastrefError as error:
            raise CastrefError(f"{error}; to cast without sampled text, give --data and --sampled 0") from None
        self._prompts = [ids[: length // 2] for ids in tokenizer.encode_text(prompts)]
        self._ready: tuple[int, np.ndarray] = (-1, np.zeros(0))

    def windows(self, start: int, count: int) -> np.ndarray:
        return np.stack([self._window(number) for number in range(start, start + count)])

    def _window(self, number: int) -> np.ndarray:
        # Pools have fixed edges, so that a resumed run samples each window beside the same others.
        first = number - number % self._pool
        if self._ready[0] != first or number - first >= len(self._ready[1]):
            self._ready = (
                first,
                self._sample(0, range(first, min(first + self._pool, max(self._wanted, number + 1))), self._length),
            )
        return self._ready[1][number - first]

    def held_out(self) -> np.ndarray:
        numbers = range(self._held_out)
        return np.concatenate(
            [self._sample(1, numbers[i : i + self._pool], self._length) for i in numbers[:: self._pool]]
        )

    def seconds_per_token(self) -> float:
        """An estimate of the time that sampling a token takes, from the first few positions of a pool."""
        for length in (1, min(8, self._length)):  # the first compiles
            started = time.perf_counter()
            self._sample(0, range(self._pool), length)
        return (time.perf_counter() - started) / (self._pool * length)

    def _opening(self, stream: int, number: int) -> list[int]:
        if not self._prompts:
            return self._openings[number % len(self._openings)]
        if number % 3 == 0:
            return self._openings[-1]
        # Held-out windows start halfway down the list.
        return self._prompts[(number - number // 3 + stream * len(self._prompts) // 2) % len(self._prompts)]

    def _sample(self, stream: int, numbers: range, length: int) -> np.ndarray:
        draws = np.stack([np.random.default_rng([self._seed, stream, number]).random(length) for number in numbers])
        windows = np.full((len(numbers), length + 1), -1, np.int64)
        for window, number in zip(windows, numbers, strict=True):
            opening = self._opening(stream, number)[:length]
            window[: len(opening)] = opening
        own, result = self._world.share(len(windows)), np.zeros_like(windows)
        if own.start < own.stop:
            self._model.decoder.complete(windows[own], self._sampling, draws[own])
            result[own] = windows[own]
        self._world.add_up(result)
        return result


class MixedText:
    """A corpus with sampled windows spread evenly through it. They keep up what the corpus does not exercise."""

    def __init__(self, corpus: Text, sampled: Text, share: float) -> None:
        self._corpus, self._sampled, self._share = corpus, sampled, share
        self.description, self.fingerprint = corpus.description, corpus.fingerprint

    def windows(self, start: int, count: int) -> np.ndarray:
        return np.concatenate([self._window(number) for number in range(start, start + count)])

    def _window(self, number: int) -> np.ndarray:
        before = int(number * self._share)
        if int((number + 1) * self._share) > before:
            return self._sampled.windows(before, 1)
        return self._corpus.windows(number - before, 1)

    def held_out(self) -> Windows:
        return self._corpus.held_out()


class LaterText:
    """A text without the first windows, which an earlier run has used."""

    def __init__(self, text: Text, first: int) -> None:
        self._text, self._first = text, first
        self.description, self.fingerprint, self.held_out = text.description, text.fingerprint, text.held_out

    def windows(self, start: int, count: int) -> np.ndarray:
        return self._text.windows(self._first + start, count)
