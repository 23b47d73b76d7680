"""The decoder interface that every device implements. It validates all that the kernels take on trust."""

import os
import threading
from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Generic, Self, TypeVar

import numpy as np
from numpy.typing import ArrayLike

from castref_engine.checkpoint.base import Checkpoint
from castref_engine.checkpoint.castfile import stored_bits, ungraded_bits
from castref_engine.errors import CastrefError, check_integer
from castref_engine.sampling import Sampling

# How far before a prompt's end a recurrent state is copied. A chat's next turn may differ in the last few tokens, which
# open the reply, and another request in all that follows a common start.
SNAPSHOTS_BACK = (16, 256, 2048)


class Sequence(ABC):
    """The KV cache and any recurrent state of one text, and counts of its work since it was last truncated."""

    def __init__(self, decoder: "Decoder", dense: bool) -> None:
        self.decoder, self.dense = decoder, dense
        self.length = 0
        self.long = False  # whether its keys were rotated with LongRoPE's long factors
        self.interrupted = False  # whether a forward pass raised, so that the caller cannot know what was appended
        self.branch = 0  # a position at which other texts are known to part from this one, which gets a snapshot
        self._start_tally()

    def _start_tally(self) -> None:
        self.tallied = 0  # tokens
        self.gates = self.dead_gates = 0
        self.live_weights = 0  # of the layers' matrices, those not skipped; a dense run counts the same
        self.plane_weights = 0  # of graded matrices, the weights that were read, each times its depth
        # Of weights that this process read beyond `Decoder.fixed_bytes`, shared evenly among tokens computed together.
        self.varying_bytes = 0

    @property
    def sparsity(self) -> float:
        return self.dead_gates / max(self.gates, 1)

    @property
    def read(self) -> float:
        """The density: the mean share of the source model's layer weights that a token needed."""
        return self.live_weights / (max(self.tallied, 1) * self.decoder.source_weights)

    @property
    def bits(self) -> float:
        """The mean bits that a token needed for each of the source model's layer weights."""
        decoder = self.decoder
        if not decoder.config.graded:
            return self.read * decoder.stored_bits
        return (2 * self.plane_weights / max(self.tallied, 1) + decoder.ungraded_bits) / decoder.source_weights

    def advance(
        self, tokens: int, dead_gates: int, routed: int, varying_bytes: int, spared: int = 0, plane_weights: int = 0
    ) -> None:
        """Count tokens that the decoder has added to the cache. Of a mixture, only ``routed`` gates were computed.

        A dead gate skips its rows of ``up`` and ``down``. ``spared`` counts the weights that any other zeros skip.
        """
        config = self.decoder.config
        gates = routed + tokens * config.unrouted_units
        dense = tokens * config.unitless_weights + gates * config.unit_weights
        self.live_weights += dense - config.unit_matrices * config.d_model * dead_gates - spared
        self.plane_weights += plane_weights
        self.length += tokens
        self.tallied += tokens
        self.gates += gates
        self.dead_gates += dead_gates
        self.varying_bytes += varying_bytes

    @abstractmethod
    def bytes_at(self, length: int) -> int:
        """The most memory that the cache takes once it has room for ``length`` positions. Truncating frees none."""

    @abstractmethod
    def held(self, length: int) -> int:
        """The most positions, up to ``length``, that the sequence can go back to without reading any token again.

        A sliding window frees what it has passed, and a recurrent state is kept only at a few snapshots. To go back to
        any other position, `fork` and `truncate` prefill again.
        """

    def snapshot_positions(self, final_length: int) -> list[int]:
        """Where a prefill that ends at that length is to pause, and to call `take_snapshot`."""
        grain = self.decoder.snapshot_grain
        positions = {self.branch, *((final_length - back) // grain * grain for back in SNAPSHOTS_BACK)}
        return sorted(position for position in positions if position > 0) if self.decoder.state_bytes else []

    @abstractmethod
    def take_snapshot(self) -> None:
        """Keep a copy of the recurrent state as it is now."""

    @abstractmethod
    def expect(self, length: int) -> None:
        """Prepare to grow to that length. If that changes LongRoPE's factors, the tokens are prefilled again."""

    @abstractmethod
    def fork(self, length: int) -> Self:
        """A new sequence with a copy of the first ``length`` positions."""

    def truncate(self, length: int) -> None:
        """Forget the tokens from ``length`` on, and reset the counts. An interrupted sequence is usable again."""
        check_integer("the length to keep", length, 0, self.length)
        self._start_tally()
        self.length, self.interrupted = length, False


S = TypeVar("S", bound=Sequence)


class Decoder(ABC, Generic[S]):
    """Runs a model. Python threads may share it, each with sequences of its own; they take turns."""

    device: str  # "cpu" or "cuda"
    description: str  # the device in words
    chunk: int  # the most tokens that `_run` takes
    # Whether `prefill` reads every plane of a graded model. Its tokens are then not what decode gives, nor counted.
    full_depth_prompts = False
    fixed_bytes: int  # of the matrices that this process reads whole for every token, whatever its zeros and experts
    cache_bytes: int  # for each position
    state_bytes: int  # of a sequence's recurrent state, whatever its length
    snapshot_grain = 32  # snapshots of that state are at multiples of this, as the server reuses prompts

    def __init__(self, checkpoint: Checkpoint, context: int | None) -> None:
        self.config = config = checkpoint.config
        self.context = config.max_context if context is None else context
        self.source_weights = checkpoint.source_weights
        self.stored_bits = stored_bits(checkpoint)
        self.ungraded_bits = ungraded_bits(checkpoint)
        check_integer("context", self.context, 1)
        if self.context > config.max_context:
            raise CastrefError(f"a context of {self.context:,} is more than the model's {config.max_context:,}")
        self.stage_seconds: dict[str, float] | None = None  # set it to a dict to have stages timed into it
        self._locks: dict[int, threading.Lock] = {}

    @property
    def prompt_chunk(self) -> int:
        """The most tokens that `_run_prompt` takes."""
        return self.chunk

    @property
    def cache_parts(self) -> dict[int, int]:
        """For each attention window, in positions, the part of `cache_bytes` that the layers with it take."""
        return {self.context: self.cache_bytes}

    @abstractmethod
    def new_sequence(self, *, dense: bool = False) -> S:
        """An empty sequence. A dense one reads dead units' weights too, and computes the same."""

    @abstractmethod
    def spare_bytes(self) -> int | None:
        """The device's memory that the model leaves for caches, or None if the system does not tell."""

    @abstractmethod
    def _run(self, sequences: list[S], tokens: np.ndarray, outputs: int) -> np.ndarray:
        """Append ``tokens[i]`` to ``sequences[i]``, and return the logits of the last ``outputs`` tokens."""

    def _run_prompt(self, sequence: S, tokens: np.ndarray, outputs: int) -> np.ndarray:
        return self._run([sequence] * len(tokens), tokens, outputs)

    def prefill(self, sequence: S, tokens: ArrayLike, *, final_length: int = 0, as_decode: bool = False) -> np.ndarray:
        """Append one or more tokens. Returns the last one's logits, (vocab,).

        A caller that prefills a text in parts gives its ``final_length``, which decides LongRoPE's factors. With
        ``as_decode``, a graded model's tokens take the depths that they take in `decode` and `score`.
        """
        ids = self._checked([sequence], tokens, each=False)
        if not len(ids):
            raise CastrefError("there are no tokens to read")
        with self._appending([sequence]):
            final_length = max(final_length, sequence.length + len(ids))
            sequence.expect(final_length)
            pauses = sequence.snapshot_positions(final_length)
            while len(ids):
                to_pauses = (pause - sequence.length for pause in pauses if pause > sequence.length)
                part, ids = np.split(ids, [min([self.chunk if as_decode else self.prompt_chunk, *to_pauses])])
                outputs = int(not len(ids))
                with self._turn():
                    if as_decode:
                        logits = self._run([sequence] * len(part), part, outputs)
                    else:
                        logits = self._run_prompt(sequence, part, outputs)
                    if sequence.length in pauses:
                        sequence.take_snapshot()
        return logits[0]

    def score(self, sequence: S, tokens: ArrayLike, *, final_length: int = 0) -> Iterator[np.ndarray]:
        """Append tokens, and yield every one's logits in chunks of (T, vocab). ``final_length`` is as in `prefill`."""
        ids = self._checked([sequence], tokens, each=False)
        with self._appending([sequence]):
            sequence.expect(max(final_length, sequence.length + len(ids)))
            for start in range(0, len(ids), self.chunk):
                part = self._checked([sequence], ids[start : start + self.chunk], each=False)
                with self._turn():
                    logits = self._run([sequence] * len(part), part, len(part))
                yield logits

    def decode(self, sequences: list[S], tokens: ArrayLike) -> np.ndarray:
        """Append one token to each sequence. Returns (B, vocab) logits, each as it would be alone."""
        ids = self._checked(sequences, tokens, each=True)
        parts = [slice(start, start + self.chunk) for start in range(0, len(ids), self.chunk)]
        with self._appending(sequences):
            for sequence in sequences:
                sequence.expect(sequence.length + 1)
            with self._turn():
                logits = [self._run(sequences[part], ids[part], len(ids[part])) for part in parts]
            return logits[0] if len(logits) == 1 else np.concatenate(logits)

    def sample(self, sequence: S, token: int, sampling: Sampling, draw: float) -> int:
        """Append a token, and choose the next. The sampling must be plain; see `Sampling.is_plain`."""
        return sampling.choose(self.decode([sequence], [token])[0], draw)

    def complete(self, windows: np.ndarray, sampling: Sampling, draws: np.ndarray) -> None:
        """Fill each -1 in (B, T + 1) token ids with a sampled token, from (B, T) uniform draws.

        This is for sampling training text in bulk: on a GPU, a row's tokens depend on the size of the batch.
        """
        sequences = [self.new_sequence() for _ in windows]
        for position in range(draws.shape[1]):
            logits = self.decode(sequences, windows[:, position])
            for row in np.flatnonzero(windows[:, position + 1] < 0):
                windows[row, position + 1] = sampling.choose(logits[row], draws[row, position])

    def reusable(self, shared: int, prefilled: int) -> int:
        """How many of the ``shared`` first positions of a cache have the bits that a new prefill would give them.

        The cache's first ``prefilled`` tokens came from `prefill`, and the rest from `decode`.
        """
        return min(shared, prefilled) if self.full_depth_prompts else shared

    def context_bytes(self, length: float) -> float:
        """What a token after so many reads of its sequence: keys and values, and a state, which it also writes."""
        return self.cache_bytes * length + 2 * self.state_bytes

    def shared_by(self, batch: int) -> float:
        """How many tokens of a batch share one pass over the weights."""
        return batch / -(-batch // self.chunk)

    @contextmanager
    def _appending(self, sequences: list[S]) -> Iterator[None]:
        """Marks the sequences if the work stops early, as on Ctrl-C: a retry might append their tokens twice."""
        try:
            yield
        except GeneratorExit:  # a caller of `score` that has had enough, between two chunks
            raise
        except BaseException:
            for sequence in sequences:
                sequence.interrupted = True
            raise

    def _turn(self) -> threading.Lock:
        # A forked child needs a lock of its own: the parent's may have been held by a thread that it lacks.
        return self._locks.setdefault(os.getpid(), threading.Lock())

    def _checked(self, sequences: list[S], tokens: ArrayLike, *, each: bool) -> np.ndarray:
        ids = checked_token_ids(tokens, self.config.vocab_size)
        if each and not 0 < len(ids) == len(sequences) == len(set(sequences)):
            raise CastrefError("a batch needs one or more distinct sequences, and one token for each")
        for sequence in sequences:
            if sequence.decoder is not self or sequence.dense != sequences[0].dense:
                raise CastrefError("sequences must come from this model, and all be dense or all sparse")
            if sequence.interrupted:
                raise CastrefError("a forward pass on this sequence was interrupted; truncate it, or start a new one")
            if (total := sequence.length + (1 if each else len(ids))) > self.context:
                raise CastrefError(f"{total:,} tokens do not fit the context of {self.context:,}")
        return ids


def checked_token_ids(tokens: ArrayLike, vocab_size: int) -> np.ndarray:
    """The tokens as a flat int64 array, or an error if any is not in the vocabulary."""
    ids = np.asarray(tokens)
    if ids.ndim != 1 or (ids.size and ids.dtype.kind not in "iu"):
        raise CastrefError(f"token ids must be a flat list of integers; got {ids.dtype} {ids.shape}")
    if ids.size and not 0 <= ids.min() <= ids.max() < vocab_size:
        wrong = ids.min() if ids.min() < 0 else ids.max()
        raise CastrefError(f"token id {wrong} is outside the vocabulary of {vocab_size:,}")
    return ids.astype(np.int64)
