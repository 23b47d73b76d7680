"""Training text as numbered sequences of tokens. A sequence depends only on its number and the seed."""

import hashlib
import time
import warnings
from collections.abc import Sequence
from itertools import groupby
from typing import Protocol

import numpy as np

from castref.data.corpus import Corpus, Sources
from castref.data.loss_mask import is_scored, scored_sequences, token_ids
from castref.data.passages import sample_tokens
from castref.text.tokenizer import Tokenizer
from castref_engine.config import ModelConfig
from castref_engine.errors import CastrefError, CastrefWarning
from castref_engine.interface import Decoder
from castref_engine.sampling import Sampling
from castref_engine.world import ALONE, World

_POOLS = {"cpu": (64, 1 << 30), "cuda": (512, 8 << 30)}  # the most sequences sampled together, and bytes of cache

Sequences = np.ndarray | list[np.ndarray]  # each of T + 1 tokens; those of a list may differ in length


class Text(Protocol):
    description: str  # of the held-out sequences
    fingerprint: str

    def sequences(self, start: int, count: int) -> Sequences:
        """Consecutive training sequences."""

    def held_out(self) -> Sequences:
        """Sequences that training never sees."""


class Writer(Protocol):
    """What sampling needs of a `Model`."""

    config: ModelConfig
    device: str

    @property
    def tokenizer(self) -> Tokenizer: ...

    @property
    def decoder(self) -> Decoder: ...


def batches(sequences: Sequences, size: int, world: World = ALONE) -> list[np.ndarray]:
    """This rank's share of the sequences, as (B, T + 1) arrays of up to ``size`` neighbours that have one length."""
    runs = [list(run) for _, run in groupby(sequences[world.share(len(sequences))], len)]
    return [np.stack(run[first : first + size]) for run in runs for first in range(0, len(run), size)]


class CorpusText:
    """A random sample of a corpus, cut into sequences of one length. Memory follows the budget, not the corpus."""

    description = "held-out passages of the training text"

    def __init__(
        self, tokenizer: Tokenizer, data: Sources | Corpus, length: int, wanted: int, held_out: int, seed: int
    ) -> None:
        """``wanted`` and ``held_out`` count sequences of that length. At most a tenth of the text is held out."""
        documents = sample_tokens(tokenizer, Corpus.of(data), (wanted + held_out) * length, seed)
        self._held_out, self._sequences = self._divide(documents, length + 1, held_out)
        self._seed = seed
        self._orders: dict[int, np.ndarray] = {}
        self.fingerprint = hashlib.sha256(np.concatenate(documents).data).hexdigest()[:16]
        self.lengths = np.array([len(sequence) - 1 for sequence in self._sequences])  # the tokens that each predicts
        if (repeats := wanted * length / self.lengths.sum()) > 2:
            message = f"the training text has {self.lengths.sum():,} tokens, so it is repeated {repeats:.0f} times"
            warnings.warn(f"{message}; more text would serve better", CastrefWarning, stacklevel=3)

    def _divide(self, documents: list[np.ndarray], size: int, held_out: int) -> tuple[Sequences, Sequences]:
        """The held-out sequences and the others, of ``size`` tokens, from documents that have loss masks."""
        tokens = token_ids(np.concatenate([np.zeros(0, np.int32), *documents]))
        count, least = len(tokens) // size, 2 if held_out else 1
        if count < least:
            raise CastrefError(
                f"the training text has {len(tokens):,} tokens, but needs at least {least * size:,}: "
                f"a sequence of {size}{' to train on and one to hold out' if held_out else ''}"
            )
        sequences = tokens[: count * size].reshape(count, -1)
        held_out = min(held_out, max(count // 10, 1))
        return sequences[:held_out], sequences[held_out:]

    def sequences(self, start: int, count: int) -> Sequences:
        places = (divmod(number, len(self._sequences)) for number in range(start, start + count))
        return [self._sequences[self._order(epoch)[place]] for epoch, place in places]

    def held_out(self) -> Sequences:
        return self._held_out

    def _order(self, epoch: int) -> np.ndarray:
        if epoch not in self._orders:
            self._orders = {epoch: np.random.default_rng([self._seed, epoch]).permutation(len(self._sequences))}
        return self._orders[epoch]


class ConversationText(CorpusText):
    """For fine-tuning. Each conversation is a sequence of its own, with a loss mask, so it attends to itself alone.

    One of more than ``limit`` tokens loses its end, and so no reply lacks its prompt. Plain text is cut as usual.
    """

    description = "held-out replies of the training text"

    def __init__(
        self,
        tokenizer: Tokenizer,
        data: Sources | Corpus,
        length: int,
        wanted: int,
        held_out: int,
        seed: int,
        limit: int,
    ) -> None:
        self._limit = limit
        super().__init__(tokenizer, data, length, wanted, held_out, seed)

    def _divide(self, documents: list[np.ndarray], size: int, held_out: int) -> tuple[Sequences, Sequences]:
        documents = [tokens for tokens in documents if is_scored(tokens[1:]).any()]
        ends = np.cumsum([0, *map(len, documents)])[1:]
        count = max(1, int(np.searchsorted(ends, min(held_out * size, ends.max(initial=0) // 10)))) if held_out else 0
        held = [part for tokens in documents[:count] for part in self._parts(tokens, size)]
        # A sequence with one input tells nothing of the thresholds, since position 0 is not sparsified.
        trained = [part for tokens in documents[count:] for part in self._parts(tokens, size) if len(part) > 2]
        if not trained or (held_out and not held):
            raise CastrefError(
                f"the training text has {len(held) + len(trained)} conversations with a reply within the context of "
                f"{self._limit:,} tokens; give one or more to train on, and another to hold out or --eval-text"
            )
        if long := sum(len(tokens) > self._limit + 1 and not is_scored(tokens[1:]).all() for tokens in documents):
            message = f"{long:,} of {len(documents):,} conversations exceed the context of {self._limit:,} tokens"
            warnings.warn(f"{message}, so their ends are left out", CastrefWarning, stacklevel=4)
        return held, trained

    def _parts(self, tokens: np.ndarray, size: int) -> list[np.ndarray]:
        if is_scored(tokens[1:]).all():
            return list(scored_sequences(tokens, size))
        return list(scored_sequences(tokens[: self._limit + 1], self._limit + 1))


def _pool(config: ModelConfig, length: int, device: str) -> tuple[int, int]:
    """How many sequences are sampled together, and about the bytes of their KV caches and states."""
    (most, room), each = _POOLS[device], 0
    for layer in config.layers:
        each += 4 * length * layer.has_kv * layer.n_kv_heads * layer.head_dim
        if layer.is_delta and (sizes := layer.delta_net):
            each += 4 * (sizes.key_dim * sizes.value_size + sizes.taps * sizes.channels)
    count = max(1, min(most, room // each))
    return count, count * each


def sampling_bytes(config: ModelConfig, length: int, device: str) -> int:
    return _pool(config, length, device)[1]


class SampledText:
    """Text that the original model writes itself, as it is needed.

    With a chat template, every other sequence opens a conversation, and the model writes both of its sides. With
    prompts, two sequences in three continue one of those, and the third opens a conversation or a document.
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
        """Ranks share the sampling, so all must ask for the same sequences."""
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

    def sequences(self, start: int, count: int) -> np.ndarray:
        return np.stack([self._sequence(number) for number in range(start, start + count)])

    def _sequence(self, number: int) -> np.ndarray:
        # Pools have fixed edges, so that a resumed run samples each sequence beside the same others.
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
        # Held-out sequences start halfway down the list.
        return self._prompts[(number - number // 3 + stream * len(self._prompts) // 2) % len(self._prompts)]

    def _sample(self, stream: int, numbers: range, length: int) -> np.ndarray:
        draws = np.stack([np.random.default_rng([self._seed, stream, number]).random(length) for number in numbers])
        sequences = np.full((len(numbers), length + 1), -1, np.int64)
        for sequence, number in zip(sequences, numbers, strict=True):
            opening = self._opening(stream, number)[:length]
            sequence[: len(opening)] = opening
        own, result = self._world.share(len(sequences)), np.zeros_like(sequences)
        if own.start < own.stop:
            self._model.decoder.complete(sequences[own], self._sampling, draws[own])
            result[own] = sequences[own]
        self._world.add_up(result)
        return result


class MixedText:
    """A corpus with sampled sequences spread evenly through it. They keep up what the corpus does not exercise."""

    def __init__(self, corpus: Text, sampled: Text, share: float) -> None:
        self._corpus, self._sampled, self._share = corpus, sampled, share
        self.description, self.fingerprint = corpus.description, corpus.fingerprint

    def sequences(self, start: int, count: int) -> Sequences:
        return [self._sequence(number) for number in range(start, start + count)]

    def _sequence(self, number: int) -> np.ndarray:
        before = int(number * self._share)
        if int((number + 1) * self._share) > before:
            return self._sampled.sequences(before, 1)[0]
        return self._corpus.sequences(number - before, 1)[0]

    def held_out(self) -> Sequences:
        return self._corpus.held_out()
