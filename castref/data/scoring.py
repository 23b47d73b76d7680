"""Cuts a text into windows of tokens, and scores a decoder on them."""

import math
from collections.abc import Callable, Iterable, Iterator
from itertools import chain
from typing import Any

import numpy as np

from castref.data.corpus import Corpus, Sources
from castref.data.layouts import Chat
from castref.data.marks import is_scored, marked_chat, scored_windows, unmarked
from castref.text.tokenizer import Tokenizer
from castref_engine.errors import CastrefError
from castref_engine.interface import Decoder
from castref_engine.sampling import broken_logits

DEFAULT_CONTEXT = 512
_PIECE = 1 << 18  # characters tokenised at once
_BLOCK = 1 << 16  # logits scored at once: so few that every pass after the first finds them in the cache

Logits = Callable[[np.ndarray], Iterable[np.ndarray]]  # from a window's T inputs to (rows, vocab) pieces, T rows in all


def text_windows(
    tokenizer: Tokenizer, text: Sources | Corpus, context: int, max_tokens: int | None, *, marked: bool = False
) -> Iterator[np.ndarray]:
    """The first ``max_tokens`` of the text in windows of ``context``. The last may be as short as two tokens.

    A conversation has windows of its own. If they are ``marked``, only its assistant's turns are to be scored.
    """
    corpus, empty = Corpus.of(text), True
    for window in _windows(tokenizer, corpus, context, max_tokens or math.inf):
        empty = False
        yield window if marked else unmarked(window)
    if empty:
        cure = "give more text" if max_tokens is None else f"give more text, or score more than {max_tokens:,} tokens"
        raise CastrefError(f"{corpus} has fewer than 2 tokens, or no assistant's turn, so nothing is scored; {cure}")


def _windows(tokenizer: Tokenizer, corpus: Corpus, context: int, left: float) -> Iterator[np.ndarray]:
    pending = np.zeros(0, np.int64)
    for piece in corpus.pieces(_PIECE):
        ids = marked_chat(tokenizer, piece) if isinstance(piece, Chat) else tokenizer.encode_text([piece.text])[0]
        tokens = np.array(ids[: int(min(left, len(ids)))], np.int64)
        if isinstance(piece, Chat):
            yield from scored_windows(tokens, context)
        else:
            pending = np.concatenate([pending, tokens])
            whole = len(pending) // context * context
            yield from pending[:whole].reshape(-1, context)
            pending = pending[whole:]
        if (left := left - len(tokens)) == 0:
            break
    if len(pending) > 1:
        yield pending


def logits_of(decoder: Decoder) -> Logits:
    """What `score_windows` takes as ``against``, to compare with this decoder."""
    return lambda tokens: decoder.score(decoder.new_sequence(), tokens)


def score_windows(
    decoder: Decoder, windows: Iterable[np.ndarray], *, dense: bool = False, against: Logits | None = None
) -> dict[str, Any]:
    """The decoder's ``nll``, ``perplexity``, ``sparsity`` and ``read``, over the ``tokens`` that follow another.

    ``against`` gives the original's logits for a window's inputs, in pieces of any height, which are left unchanged.
    It adds the means ``kl`` (from the original's distribution), ``top1``, ``nll_against`` and ``nll_rise``. Those and
    ``nll`` then have standard errors, named as in ``kl_se``; see `standard_error`.

    Marked tokens are not scored, but count towards ``sparsity`` and ``read``.
    """
    config, sequence = decoder.config, decoder.new_sequence(dense=dense)
    sums, lengths = [], []  # of each window
    gates, dead_gates, read, run = 0, 0, 0.0, 0
    for window in windows:
        sequence.truncate(0)
        inputs, targets = unmarked(window[:-1]), window[1:]
        original = None if against is None else against(inputs)
        sums.append(_window_sums(decoder.score(sequence, inputs), original, targets))
        lengths.append(int(is_scored(targets).sum()))
        gates, dead_gates = gates + sequence.gates, dead_gates + sequence.dead_gates
        read, run = read + sequence.read * len(inputs), run + len(inputs)
    scored = sum(lengths)
    totals = {name: np.array([window[name] for window in sums]) for name in sums[0]}
    means = {name: float(values.sum() / scored) for name, values in totals.items()}
    result: dict[str, Any] = {
        "nll": means["nll"],
        "perplexity": math.exp(min(means["nll"], 700)),
        "sparsity": dead_gates / max(gates, 1),
        "read": read / run,
        "tokens": scored,
    }
    if config.experts:
        result["experts_per_token"] = config.experts_per_token(gates, run)
    if against is not None:
        for name, values in totals.items():
            result |= {name: means[name], f"{name}_se": standard_error(values, np.array(lengths))}
    return result


def standard_error(sums: np.ndarray, lengths: np.ndarray) -> float | None:
    """The standard error of a mean over tokens, from each window's sum and length. One window gives None.

    A window's tokens share a subject and a context, so they are not independent. Each window counts as one sample
    instead, weighted by its length: the cluster-robust estimate.
    """
    count = len(sums)
    if count < 2:
        return None
    residuals = sums - lengths * sums.sum() / lengths.sum()
    return float(np.sqrt(count / (count - 1) * np.sum(residuals**2)) / lengths.sum())


def _window_sums(
    pieces: Iterable[np.ndarray], original: Iterable[np.ndarray] | None, targets: np.ndarray
) -> dict[str, float]:
    """Each figure of `_token_figures`, added up over a window's scored targets."""
    original_rows = chain.from_iterable(original if original is not None else ())
    sums: dict[str, float] = {}
    done = 0
    for piece in pieces:
        height = max(1, _BLOCK // piece.shape[1])
        for start in range(0, len(piece), height):
            logits = piece[start : start + height]
            beside = None if original is None else _next_rows(original_rows, logits)
            own = targets[done : done + len(logits)]
            for name, values in _token_figures(logits, beside, unmarked(own)).items():
                sums[name] = sums.get(name, 0.0) + float(values[is_scored(own)].sum(dtype=np.float64))
            done += len(logits)
    if next(original_rows, None) is not None:
        raise _mismatch()
    return sums


def _next_rows(rows: Iterator[np.ndarray], like: np.ndarray) -> np.ndarray:
    """A copy of as many rows as ``like`` has."""
    block = np.empty_like(like)
    for place in block:
        row = next(rows, None)
        if row is None or row.shape != place.shape:
            raise _mismatch()
        place[:] = row
    return block


def _mismatch() -> CastrefError:
    return CastrefError("the original must give one row of logits for each token, as wide as the model's vocabulary")


def _token_figures(logits: np.ndarray, original: np.ndarray | None, targets: np.ndarray) -> dict[str, np.ndarray]:
    """(rows,) figures by name, from (rows, vocab) logits, which are overwritten."""
    rows = np.arange(len(logits))
    best = _shift_to_best(logits)
    log_total = np.log(np.exp(logits).sum(axis=1), dtype=np.float64)
    nll = log_total - logits[rows, targets]
    if original is None:
        return {"nll": nll}
    original_best = _shift_to_best(original)
    weights = np.exp(original)
    original_total = weights.sum(axis=1).astype(np.float64)
    nll_against = np.log(original_total) - original[rows, targets]
    gaps = np.subtract(original, logits, out=original)
    kl = np.einsum("tv,tv->t", weights, gaps) / original_total + log_total - np.log(original_total)
    return {
        "nll": nll,
        "nll_against": nll_against,
        "nll_rise": nll - nll_against,
        "kl": np.maximum(kl, 0),  # rounding can take it just below
        "top1": best == original_best,
    }


def _shift_to_best(logits: np.ndarray) -> np.ndarray:
    """Subtract each row's largest logit in place, and return where it was."""
    if not np.isfinite(logits).all():
        raise broken_logits()
    best = logits.argmax(axis=1)
    logits -= logits[np.arange(len(logits)), best, None]
    return best
