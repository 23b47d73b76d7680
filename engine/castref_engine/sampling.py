"""Chooses the next token from its logits."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from castref_engine.errors import CastrefError, check_integer, check_number

_FIRST_CANDIDATES = 256  # top-p sorts this many tokens, and more only if they hold too little of the mass


class LogitBias:
    """Numbers to add to some tokens' logits. They are checked and stored once, however many texts use them."""

    def __init__(self, biases: Mapping[int, float]) -> None:
        for token, bias in biases.items():
            check_integer("a token id in logit_bias", token, 0, (1 << 31) - 1)
            check_number("a bias in logit_bias", bias, -100, 100)
        self.ids, self.values = np.array(list(biases), np.intp), np.array(list(biases.values()), np.float32)
        self.largest_id = max(biases, default=0)


@dataclass(frozen=True)
class Sampling:
    """The bias and the penalties come first, then the temperature, top-k, top-p and min-p, as in transformers.

    Tokens that tie with the last one kept stay too.
    """

    temperature: float = 1.0  # 0 is greedy
    top_k: int = 0  # 0 keeps every token
    top_p: float = 1.0
    vocabulary: int | None = None  # ids from here on are padding, and never chosen
    min_p: float = 0.0  # the least probability that is kept, as a share of the largest
    repetition_penalty: float = 1.0  # divides an earlier token's logit, or multiplies it if it is negative
    # These two are OpenAI's. They are subtracted from a logit, and count the new tokens but not the prompt's.
    frequency_penalty: float = 0.0  # for each time that the token was chosen
    presence_penalty: float = 0.0  # once, if it was chosen at all
    logit_bias: LogitBias | None = None

    def __post_init__(self) -> None:
        check_number("temperature", self.temperature, 0)
        check_integer("top_k", self.top_k, 0)
        check_number("top_p", self.top_p, 0, 1)
        check_number("min_p", self.min_p, 0, 1)
        check_number("repetition_penalty", self.repetition_penalty, 0.001, 1000)
        check_number("frequency_penalty", self.frequency_penalty, -2, 2)
        check_number("presence_penalty", self.presence_penalty, -2, 2)
        if self.logit_bias and self.vocabulary:
            check_integer("a token id in logit_bias", self.logit_bias.largest_id, 0, self.vocabulary - 1)

    @property
    def is_plain(self) -> bool:
        """Whether `Decoder.sample` can apply it: a device's sampler has no min-p or bias, and no earlier tokens."""
        return self.min_p == 0 and not self.logit_bias and not self.has_penalties

    @property
    def has_penalties(self) -> bool:
        return self.repetition_penalty != 1 or self.frequency_penalty != 0 or self.presence_penalty != 0

    def choose(
        self,
        logits: np.ndarray,
        draw: float,
        earlier: Sequence[int] = (),
        new: Sequence[int] = (),
        allowed: np.ndarray | None = None,
    ) -> int:
        """The token at which the probabilities, added up in the order of ids, pass ``draw`` in [0, 1).

        ``earlier`` is the whole text so far, and ``new`` its part after the prompt. ``allowed`` is a (vocabulary,)
        mask of the tokens to choose from.
        """
        logits = logits[: self.vocabulary]
        if self.logit_bias or self.has_penalties:
            logits = self._adjusted(logits, earlier, new)
        if allowed is None:
            return self._draw(logits, draw)
        ids = np.flatnonzero(allowed)
        return int(ids[self._draw(logits[ids], draw)])

    def _adjusted(self, logits: np.ndarray, earlier: Sequence[int], new: Sequence[int]) -> np.ndarray:
        logits = logits.copy()
        if self.logit_bias:
            logits[self.logit_bias.ids] += self.logit_bias.values
        if self.repetition_penalty != 1:
            seen = np.array(earlier, np.intp)
            seen, penalty = seen[seen < len(logits)], np.float32(self.repetition_penalty)
            logits[seen] = np.where(logits[seen] < 0, logits[seen] * penalty, logits[seen] / penalty)
        chosen, counts = np.unique(np.array(new, np.intp), return_counts=True)
        logits[chosen] -= (counts * self.frequency_penalty + self.presence_penalty).astype(np.float32)
        return logits

    def _draw(self, logits: np.ndarray, draw: float) -> int:
        best = int(np.argmax(logits))  # finds a NaN, if there is one
        if not np.isfinite(logits[best]):
            raise broken_logits()
        if self.temperature == 0:
            return best
        with np.errstate(over="ignore"):
            weights = np.exp((logits - logits[best]) / np.float32(min(max(self.temperature, 1e-30), 1e30)))
        ids = None
        if 0 < self.top_k < len(weights):
            ids = np.flatnonzero(logits >= np.partition(logits, -self.top_k)[-self.top_k])
            weights = weights[ids]
        if self.top_p < 1 or self.min_p > 0:
            floor = _nucleus_floor(weights, self.top_p) if self.top_p < 1 else 0.0
            kept = np.flatnonzero(weights >= max(floor, self.min_p))  # the largest weight is 1
            ids, weights = kept if ids is None else ids[kept], weights[kept]
        totals = np.cumsum(weights, dtype=np.float64)
        place = int(np.searchsorted(totals, draw * totals[-1], side="right"))
        return place if ids is None else int(ids[place])


def broken_logits() -> CastrefError:
    return CastrefError("the model's logits hold NaN or infinity, so its weights are damaged")


def _nucleus_floor(weights: np.ndarray, top_p: float) -> float:
    """The smallest of the fewest weights that hold ``top_p`` of the total."""
    wanted, count = top_p * weights.sum(dtype=np.float64), _FIRST_CANDIDATES
    while True:
        count = min(count, len(weights))
        largest = np.sort(np.partition(weights, -count)[-count:])[::-1]
        place = int(np.searchsorted(np.cumsum(largest, dtype=np.float64), wanted))
        if place < count or count == len(weights):
            return largest[min(place, count - 1)]
        count *= 16
