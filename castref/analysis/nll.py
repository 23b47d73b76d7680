"""`evaluate`: the negative log-likelihood of a text, and the sparsity on it."""

import math
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

from castref.model import Model, load
from castref.progress import progress_bar
from castref.text.corpus import Sources, corpus_files, read_pieces
from castref.text.tokenizer import Tokenizer
from castref_engine.checkpoint.sources import Source
from castref_engine.errors import CastrefError, check_integer, check_number
from castref_engine.interface import Decoder
from castref_engine.sampling import broken_logits

DEFAULT_CONTEXT = 512
_PIECE = 1 << 18  # characters tokenised at once


def evaluate(
    model: Source | Model,
    text: Sources,
    *,
    context: int | None = None,
    max_tokens: int | None = None,
    dense: bool = False,
    top_p: float | None = None,
    top_p_site: str | None = None,
    teal: float | None = None,
    calibration_text: Sources | None = None,
    device: str = "auto",
    threads: int | None = None,
    comm: Any = None,
    progress: bool = False,
) -> dict[str, Any]:
    """Score the first ``max_tokens`` of the text files in windows of ``context`` that do not overlap.

    No special token is added, and each window's first token is not scored. Returns ``nll`` in nats a token,
    ``perplexity``, ``sparsity``, the ``tokens`` scored, ``context`` and ``device``.

    ``top_p`` or ``teal`` scores a baseline that needs no training, and adds its ``flop_speedup``; see docs/lopa.md.
    """
    corpus_files(text)  # before the slow part
    if max_tokens is not None:
        check_integer("max_tokens", max_tokens, 2)
    if context is not None:
        check_integer("context", context, 2)
    if (top_p_site and top_p is None) or (calibration_text and teal is None) or None not in (top_p, teal):
        raise CastrefError("give either top_p, with its site, or teal, with its calibration text")
    check_number("teal", teal or 0, 0, 1)
    if not isinstance(model, Model):
        model = load(model, device, threads, context=context, comm=comm)
    check_integer(
        "context", context := context or min(DEFAULT_CONTEXT, model.decoder.context), 2, model.decoder.context
    )
    windows = text_windows(model.tokenizer, text, context, max_tokens)
    total = None if max_tokens is None else -(-max_tokens // context)
    with progress_bar(progress, "scoring", iterable=windows, total=total, unit="window", delay=2, leave=False) as shown:
        if top_p is None and teal is None:
            return score_windows(model.decoder, shown, dense=dense) | {"context": context, "device": model.device}
        from castref.analysis import baselines  # which needs the trainer

        network = baselines.network_of(model)
        if top_p is not None:
            prune = baselines.top_p(top_p, top_p_site or "gate")
        else:
            prune = baselines.teal(
                network, teal or 0, text_windows(model.tokenizer, calibration_text or text, context, None)
            )
        return baselines.score_pruned(network, shown, prune) | {"context": context, "device": model.device}


def text_windows(tokenizer: Tokenizer, text: Sources, context: int, max_tokens: int | None) -> Iterator[np.ndarray]:
    """One or more windows, each of two or more tokens."""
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
