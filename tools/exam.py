"""Scores files by their KL from the original, as `castref evaluate --against` does, and keeps the results."""

import math
from collections.abc import Callable, Iterable
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
from peer_files import Folder, checksum, make, say

from castref.data.scoring import score_sequences, text_sequences
from castref.dial import FEWEST_BITS, MOST_BITS
from castref.model import Model
from castref.text.tokenizer import Tokenizer
from castref_engine.checkpoint.base import Checkpoint
from castref_engine.errors import CastrefError

WINDOW = 512
_STEP = 0.02  # between the settings that are tried, in bits


class Exam:
    def __init__(
        self, original: Checkpoint, text: Path, max_tokens: int, folder: Folder, device: str | None, threads: int
    ) -> None:
        """With no ``device``, it gives only the results that are kept."""
        self._original, self._text, self._max_tokens = original, text, max_tokens
        self._folder, self._device, self._threads = folder, device, threads
        self._key = [folder.fingerprint, checksum(text), max_tokens, WINDOW]

    @cached_property
    def windows(self) -> list[np.ndarray]:
        tokenizer = Tokenizer(self._original.text, self._original.config.vocab_size)
        return list(text_sequences(tokenizer, self._text, WINDOW, self._max_tokens))

    def score(
        self, name: str, key: object, weights: Callable[[], Checkpoint], kv_dtype: str = "auto"
    ) -> dict[str, Any]:
        def compute() -> dict[str, Any]:
            originals = iter(np.split(self._logits(), np.cumsum([len(window) - 1 for window in self.windows])))
            say(f"scoring {name}")
            model = Model(weights(), self._device or "cpu", self._threads, WINDOW, kv_dtype=kv_dtype)
            result = score_sequences(model.decoder, self.windows, against=lambda inputs: [next(originals)])
            kept = ("kl", "kl_se", "top1", "nll", "bits", "tokens")
            return {metric: result[metric] for metric in kept} | {"scored_on": model.decoder.description}

        result = self._folder.remembered("kl", [key, kv_dtype, self._key], compute if self._device else None)
        if result is None:
            raise CastrefError(f"{name} has not been scored; add score to --stages")
        return result

    def _logits(self) -> np.ndarray:
        """The original's, for every scored token. They are kept in float16, less each token's largest."""

        def write(out: Path) -> None:
            say("scoring the original")
            decoder = Model(self._original, self._device or "cpu", self._threads, WINDOW).decoder
            pieces = (rows for window in self.windows for rows in decoder.score(decoder.new_sequence(), window[:-1]))
            np.save(out, np.concatenate([np.float16(rows - rows.max(axis=1, keepdims=True)) for rows in pieces]))

        return np.load(make(self._folder.kept("logits", self._key, ".npy"), write), mmap_mode="r")


def setting_within(kl: float, kl_at: Callable[[float], float], known: Iterable[float]) -> float:
    """A setting of a graded file that is measured to be within the KL. The search starts from those ``known``."""
    settings = sorted(known, reverse=True)
    guess = np.interp(math.log(kl), [math.log(kl_at(bits)) for bits in settings], settings)
    for step in range(math.ceil(max(guess, FEWEST_BITS) / _STEP - 1e-6), round(MOST_BITS / _STEP) + 1):
        if kl_at(bits := round(step * _STEP, 2)) <= kl:
            return bits
    raise CastrefError(f"no setting of the graded file has a KL of {kl:.3g} or less; leave that format out")
