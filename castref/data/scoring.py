"""Cuts a text into sequences of tokens, and evaluates a decoder on them."""

import math
import sys
import warnings
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np

from castref.data.corpus import Corpus, Sources
from castref.data.layouts import Chat
from castref.data.loss_mask import is_scored, masked_chat, scored_sequences, token_ids
from castref.text.tokenizer import Tokenizer
from castref_engine.arrays import beside, module_of, on_host, row_pieces, sum_products
from castref_engine.errors import CastrefError, CastrefWarning
from castref_engine.interface import Decoder
from castref_engine.sampling import broken_logits

DEFAULT_CONTEXT = 512
_PIECE = 1 << 18  # characters tokenised at once
_BLOCK = 1 << 16  # logits scored at once: so few that every pass after the first finds them in the cache

Logits = Callable[[np.ndarray], Iterable[np.ndarray]]  # from T input tokens to (rows, vocab) pieces, T rows in all


def text_sequences(
    tokenizer: Tokenizer,
    text: Sources | Corpus,
    context: int,
    max_tokens: int | None,
    *,
    loss_mask: bool = False,
    conversation_context: int | None = None,
) -> Iterator[np.ndarray]:
    """The first ``max_tokens`` of the text as sequences of ``context`` tokens. The last may be as short as two.

    A conversation is one sequence, which ends with its last reply. One that is longer than ``conversation_context``
    (by default ``context``) loses its end, and a warning counts those. With ``loss_mask`` the sequences carry a loss
    mask, which scores only the assistant's turns of a conversation; see `castref.data.loss_mask`.
    """
    corpus, longest = Corpus.of(text, held_out=True), conversation_context or context
    pending, left, sequences, conversations, cut = np.zeros(0, np.int64), max_tokens or sys.maxsize, 0, 0, 0
    for piece in corpus.pieces(_PIECE):
        if isinstance(piece, Chat):
            tokens = masked_chat(tokenizer, piece, min(left, longest + 1)).astype(np.int64)
            conversations, cut, tokens = conversations + 1, cut + (len(tokens) > longest), tokens[:longest]
            ready = list(scored_sequences(tokens, longest))
        else:
            tokens = np.array(tokenizer.encode_text([piece.text])[0][:left], np.int64)
            pending = np.concatenate([pending, tokens])
            whole = len(pending) // context * context
            ready, pending = list(pending[:whole].reshape(-1, context)), pending[whole:]
        yield from ready if loss_mask else map(token_ids, ready)
        sequences, left = sequences + len(ready), left - len(tokens)
        if not left:
            break
    if len(pending) > 1:
        yield pending
    elif not sequences and cut:
        raise CastrefError(f"no reply in {corpus} starts within the context of {longest:,} tokens; give a longer one")
    elif not sequences:
        cure = "give more text" if max_tokens is None else f"give more text, or score more than {max_tokens:,} tokens"
        raise CastrefError(f"{corpus} has fewer than 2 tokens, or no assistant's turn, so nothing is scored; {cure}")
    if cut:
        message = f"{cut:,} of {conversations:,} conversations exceed the context of {longest:,} tokens"
        warnings.warn(f"{message}, so their ends are left out", CastrefWarning, stacklevel=2)


def logits_of(decoder: Decoder) -> Logits:
    """What `score_sequences` takes as ``against``, to compare with this decoder."""
    return lambda tokens: decoder.score(decoder.new_sequence(), tokens)


def score_sequences(
    decoder: Decoder,
    sequences: Iterable[np.ndarray],
    *,
    dense: bool = False,
    against: Logits | None = None,
    xp: Any = np,
) -> dict[str, Any]:
    """The decoder's ``nll``, ``perplexity``, ``sparsity``, density (``read``), ``bits``, and the ``tokens`` scored.

    ``against`` gives the original's logits for a sequence's inputs, in pieces of any height, which are not changed.
    It adds the means ``kl`` (from the original's distribution), ``top1``, ``nll_against`` and ``nll_rise``. Those and
    ``nll`` then have standard errors, named as in ``kl_se``; see `standard_error`.

    Each sequence's first token and its masked ones are not scored, but count towards ``sparsity`` and ``read``.
    With ``cupy`` for ``xp``, the logits are compared on the device, and the original's may come from there.
    """
    config, sequence = decoder.config, decoder.new_sequence(dense=dense)
    sums, lengths = [], []  # of each sequence
    gates, dead_gates, density, bits, run = 0, 0, 0.0, 0.0, 0
    for tokens in sequences:
        sequence.truncate(0)
        inputs, targets = token_ids(tokens[:-1]), tokens[1:]
        original = None if against is None else against(inputs)
        sums.append(_sequence_sums(decoder.score(sequence, inputs), original, targets, xp))
        lengths.append(int(is_scored(targets).sum()))
        gates, dead_gates = gates + sequence.gates, dead_gates + sequence.dead_gates
        density, bits = density + sequence.read * len(inputs), bits + sequence.bits * len(inputs)
        run += len(inputs)
    scored = sum(lengths)
    totals = {name: np.array([each[name] for each in sums]) for name in sums[0]}
    means = {name: float(values.sum() / scored) for name, values in totals.items()}
    result: dict[str, Any] = {
        "nll": means["nll"],
        "perplexity": math.exp(min(means["nll"], 700)),
        "sparsity": dead_gates / max(gates, 1),
        "read": density / run,
        "bits": bits / run,
        "tokens": scored,
    }
    if config.experts:
        result["experts_per_token"] = config.experts_per_token(gates, run)
    if against is not None:
        for name, values in totals.items():
            result |= {name: means[name], f"{name}_se": standard_error(values, np.array(lengths))}
    return result


def standard_error(sums: np.ndarray, lengths: np.ndarray) -> float | None:
    """The standard error of a mean over tokens, from each sequence's sum and length. One sequence gives None.

    A sequence's tokens share a subject and a context, so they are not independent. Each sequence counts as one sample
    instead, weighted by its length: the cluster-robust estimate.
    """
    count = len(sums)
    if count < 2:
        return None
    residuals = sums - lengths * sums.sum() / lengths.sum()
    return float(np.sqrt(count / (count - 1) * np.sum(residuals**2)) / lengths.sum())


def _sequence_sums(
    pieces: Iterable[np.ndarray], original: Iterable[np.ndarray] | None, targets: np.ndarray, xp: Any
) -> dict[str, float]:
    """Each metric of `_token_metrics`, added up over a sequence's scored targets."""
    original_rows = _Rows(original if original is not None else ())
    sums: dict[str, float] = {}
    done = 0
    for piece in pieces:
        for rows in row_pieces(xp, len(piece), piece.shape[1], _BLOCK):
            logits = xp.asarray(piece[rows])
            theirs = None if original is None else original_rows.take(logits)
            own = targets[done : done + len(logits)]
            for name, values in _token_metrics(logits, theirs, xp.asarray(token_ids(own))).items():
                sums[name] = sums.get(name, 0.0) + float(on_host(values)[is_scored(own)].sum(dtype=np.float64))
            done += len(logits)
    if original_rows.remain():
        raise _mismatch()
    return sums


class _Rows:
    """Hands out the rows of some pieces in order, in blocks of other heights."""

    def __init__(self, pieces: Iterable[np.ndarray]) -> None:
        self._pieces, self._left = (piece for piece in pieces if len(piece)), np.zeros(0)

    def remain(self) -> bool:
        if not len(self._left):
            self._left = next(self._pieces, self._left)
        return len(self._left) > 0

    def take(self, like: np.ndarray) -> np.ndarray:
        """A copy of as many rows as ``like`` has, on its device."""
        block, filled = np.empty_like(like), 0
        while filled < len(block):
            if not self.remain() or self._left.shape[1:] != block.shape[1:]:
                raise _mismatch()
            count = min(len(self._left), len(block) - filled)
            block[filled : filled + count], self._left = beside(block, self._left[:count]), self._left[count:]
            filled += count
        return block


def _mismatch() -> CastrefError:
    return CastrefError("the original must give one row of logits for each token, as wide as the model's vocabulary")


def _token_metrics(logits: np.ndarray, original: np.ndarray | None, targets: np.ndarray) -> dict[str, np.ndarray]:
    """(rows,) metrics by name, from (rows, vocab) logits, which are overwritten."""
    rows = module_of(logits).arange(len(logits))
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
    kl = sum_products(weights, gaps, axis=1) / original_total + log_total - np.log(original_total)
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
    logits -= logits[module_of(logits).arange(len(logits)), best][:, None]
    return best
