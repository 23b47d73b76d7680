"""The log-likelihood of a continuation, by which benchmark tasks are scored."""

import numpy as np

from castref.text.prefixes import shared_length
from castref_engine.errors import CastrefError
from castref_engine.interface import Decoder
from castref_engine.sampling import broken_logits


class ContinuationScorer:
    """Keeps the KV cache between requests that start alike."""

    def __init__(self, decoder: Decoder) -> None:
        self._decoder, self._sequence = decoder, decoder.new_sequence()
        self._cached: list[int] = []

    def score(self, context: list[int], continuation: list[int]) -> tuple[float, bool]:
        """The continuation's log-likelihood, and whether greedy decoding gives it. A long context loses its start."""
        decoder, sequence = self._decoder, self._sequence
        if not 0 < len(continuation) <= decoder.context:
            raise CastrefError(f"a continuation needs 1 to {decoder.context:,} tokens; got {len(continuation):,}")
        inputs = (context + continuation)[-decoder.context - 1 : -1]
        unscored = len(inputs) - len(continuation)
        sequence.truncate(shared_length(self._cached[: sequence.length], inputs[:unscored]))
        self._cached, sequence.branch = inputs, unscored  # the next request may be another choice
        if sequence.length < unscored:
            decoder.prefill(sequence, inputs[sequence.length : unscored], final_length=len(inputs), as_decode=True)
        total, greedy, targets = 0.0, True, iter(continuation)
        for logits in decoder.score(sequence, inputs[unscored:]):
            if not np.isfinite(logits).all():
                raise broken_logits()
            for row, target in zip(logits - logits.max(axis=1, keepdims=True), targets, strict=False):
                total += float(row[target] - np.log(np.exp(row).sum(dtype=np.float64)))
                greedy &= int(row.argmax()) == target
        return total, greedy
