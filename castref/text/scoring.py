"""Cuts a text into windows of tokens, and scores a decoder on them."""

import math
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

from castref.text.corpus import Sources, read_pieces
from castref.text.tokenizer import Tokenizer
from castref_engine.errors import CastrefError
from castref_engine.interface import Decoder
from castref_engine.sampling import broken_logits

DEFAULT_CONTEXT = 512
_PIECE = 1 << 18  # characters tokenised at once


def text_windows(tokenizer: Tokenizer, text: Sources, context: int, max_tokens: int | None) -> Iterator[np.ndarray]:
    """The first ``max_tokens`` of the text in windows of ``context``. The last may be as short as two tokens."""
    left, pending, seen = max_tokens or math.inf, np.zeros(0, np.int64), 0
    for piece in read_pieces(text, _PIECE):
        ids = tokenizer.encode_text([piece.text])[0]
        ids = ids[: int(min(left, len(ids)))]
        left, seen = left - len(ids), seen + len(ids)
        pending = np.concatenate([pending, np.array(ids, np.int64)])
        whole = len(pending) // context * context
        yield from pending[:whole].reshape(-1, context)
        pending = pending[whole:]
        if left == 0:
            break
    if seen < 2:
        raise CastrefError("the text has fewer than 2 tokens, so there is nothing to score")
    if len(pending) > 1:
        yield pending


def score_windows(decoder: Decoder, windows: Iterable[np.ndarray], *, dense: bool = False) -> dict[str, Any]:
    total, scored, gates, dead_gates, config = 0.0, 0, 0, 0, decoder.config
    sequence = decoder.new_sequence(dense=dense)
    for window in windows:
        sequence.truncate(0)
        for logits in decoder.score(sequence, window[:-1]):
            targets = window[sequence.length - len(logits) + 1 : sequence.length + 1]
            if not np.isfinite(logits).all():
                raise broken_logits()
            logits -= logits.max(axis=1, keepdims=True)
            total -= logits[np.arange(len(logits)), targets].sum(dtype=np.float64)
            total += np.log(np.exp(logits, out=logits).sum(axis=1)).sum(dtype=np.float64)
        scored += len(window) - 1
        gates, dead_gates = gates + sequence.gates, dead_gates + sequence.dead_gates
    nll = float(total / scored)
    result = {
        "nll": nll,
        "perplexity": math.exp(min(nll, 700)),
        "sparsity": dead_gates / max(gates, 1),
        "tokens": scored,
    }
    experts = gates / (scored * config.n_layers * config.expert_units)
    return result | ({"experts_per_token": experts} if config.experts else {})
