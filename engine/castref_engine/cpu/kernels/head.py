"""From the last layer's output to logits: the whole head, or a low-bit head whose top-k rows are rescored exactly."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from castref_engine.checkpoint.base import Checkpoint
from castref_engine.checkpoint.formats import F32, Matrix
from castref_engine.checkpoint.plane import PLANE
from castref_engine.cpu.kernels.linear import Input, linear, prepare_input
from castref_engine.cpu.kernels.matrix import Weights, dot
from castref_engine.cpu.kernels.tiles import TILE_ROWS
from castref_engine.cpu.kernels.workspace import BYTES, HELD_VALUES, OUTPUTS, TOKENS, Tracer, Workspace, record_listed
from castref_engine.cpu.runtime.pointers import at
from castref_engine.cpu.runtime.records import Packed, Rows, helper, row, share
from castref_engine.cpu.runtime.team import Launch

_GROUPS_A_ROW = 2


class Head:
    """`launches` end the decoder's program, and `logits` then gives their result."""

    def __init__(
        self,
        checkpoint: Checkpoint,
        embedding: Matrix,
        space: Workspace,
        residual: Rows,
        tokens: int,
        trace: Tracer,
        score_plane: Callable[..., Launch],
    ) -> None:
        """At most so many ``tokens`` of a pass get logits. ``score_plane`` is `graded.head.score_launch`."""
        config, read = checkpoint.config, checkpoint.read_float
        shift = read("final_norm_bias") if config.layer_norm else None
        x = Input.of(residual, read("final_norm"), config.norm_eps, shift).traced(trace("head_input", config.d_model))
        head = embedding if config.tied_embeddings else checkpoint.matrix("head")
        self._space, self._config = space, config
        self._logits = Rows.zeros(tokens, config.vocab_size)
        if config.exact_rows is None:
            self.fixed_bytes = head.nbytes
            self.launches = linear("head", space, x, head, self._logits, counter=OUTPUTS)
            return

        low_bit, mean_row = checkpoint.matrix("rough_head"), Matrix.encode(read("head_mean")[None], F32)
        mean_scores = Rows.zeros(tokens, 1)
        rescoring = Rescoring(
            space,
            x,
            Weights.of(head),
            config.exact_rows,
            self._logits,
            mean_scores,
            # Ties can put every row on a list. Memory that no list reaches is never touched.
            best_rows=np.zeros((tokens, config.vocab_size), np.int32),
            best_counts=np.zeros(tokens, np.int64),
            candidates=Rows.zeros(len(space.partials), config.vocab_size),
            trace=trace("head_rows", config.vocab_size),
        )
        self.fixed_bytes, bias = low_bit.nbytes, read("rough_head_bias")
        if low_bit.format is PLANE:
            scoring = [score_plane(space, x, low_bit, bias, self._logits, trace)]
        else:
            scoring = linear("head", space, x, low_bit, self._logits, bias=bias, counter=OUTPUTS)
        self.launches = [
            *linear("head", space, x, mean_row, mean_scores, counter=OUTPUTS),
            *scoring,
            Launch("head", list_best_rows, rescoring),
            Launch("head", rescore, rescoring),
        ]

    def logits(self) -> np.ndarray:
        """The logits of the pass that just ended, (outputs, vocab)."""
        config = self._config
        scores = self._logits.data[: self._space.counts[OUTPUTS], : config.vocab_size]
        if config.logit_cap is None:
            return scores.copy() if config.logit_scale == 1 else scores * np.float32(config.logit_scale)
        logits = scores * np.float32(config.logit_scale / config.logit_cap)
        np.tanh(logits, out=logits)
        logits *= np.float32(config.logit_cap)
        return logits


class Rescoring(NamedTuple):
    space: Workspace
    x: Input
    head: Weights  # (vocab, D)
    exact_rows: int
    logits: Rows  # (T, vocab), at first the low-bit head's scores
    mean_scores: Rows  # (T, 1): what those leave out
    best_rows: np.ndarray  # (T, vocab) int32, of which each token's list takes the start
    best_counts: np.ndarray  # (T,)
    candidates: Rows  # (threads, vocab)
    trace: Rows  # of the rescored rows


def list_best_rows(arguments: Packed, thread: int, threads: int) -> None:
    args = arguments[0]
    vocab_size, candidates = args.head.rows, row(args.candidates, thread)
    first, stop = share(args.space.counts[OUTPUTS], thread, threads, 1)
    for token in range(first, stop):
        scores, rows = row(args.logits, token), at(args.best_rows, token * vocab_size)
        args.best_counts[token] = best_rows(scores, vocab_size, args.exact_rows, candidates, rows)
        mean_score = row(args.mean_scores, token)[0]
        for i in range(vocab_size):
            scores[i] += mean_score


def rescore(arguments: Packed, thread: int, threads: int) -> None:
    args = arguments[0]
    space, scratch = args.space, args.space.scratch[thread]
    outputs = space.counts[OUTPUTS]
    prepare_input(args.x, space.counts[TOKENS] - outputs, outputs, args.head, scratch.normed, scratch.prepared)
    for token in range(outputs):
        x, logits = Rows(row(scratch.prepared, token), scratch.prepared.stride), row(args.logits, token)
        first, stop = share(args.best_counts[token], thread, threads, TILE_ROWS)
        for start in range(first, stop, HELD_VALUES):
            rows, count = at(args.best_rows, token * args.head.rows + start), min(HELD_VALUES, stop - start)
            dot(args.head, rows, count, x, 1, Rows(scratch.products, HELD_VALUES))
            for i in range(count):
                logits[rows[i]] = scratch.products[i]
            record_listed(args.trace, token, 0, rows, scratch.products, count)
            scratch.traffic[BYTES] += count * args.head.row_bytes


@helper
def best_rows(scores: np.ndarray, size: int, count: int, candidates: np.ndarray, rows: np.ndarray) -> int:
    """List the places of the highest ``count`` scores and of any that tie with the last, in order. NaN is left out.

    Returns the length of the list. ``candidates`` is scratch for ``size`` floats.
    """
    # The maxima of a few times `count` groups are some of the scores, so their own count-th highest is a floor. Few
    # scores that pass it are not among the best.
    groups = min(_GROUPS_A_ROW * count, size)
    for i in range(groups):
        candidates[i] = -np.inf
    for start in range(0, size - groups + 1, groups):
        run = at(scores, start)
        for i in range(groups):
            candidates[i] = run[i] if run[i] > candidates[i] else candidates[i]
    floor, passed = _highest(candidates, groups, count), 0
    for i in range(size):  # without a branch, which would be mispredicted at every score that passes
        rows[passed] = i
        passed += scores[i] >= floor
    for i in range(passed):
        candidates[i] = scores[rows[i]]
    floor, kept = _highest(candidates, passed, count), 0
    for i in range(passed):
        rows[kept] = rows[i]
        kept += candidates[i] >= floor
    return kept


@helper
def _highest(values: np.ndarray, size: int, count: int) -> np.float32:
    """The count-th highest value, or minus infinity if there are fewer. A bisection's counts are vector loops."""
    low, high = -0x7F800000, 0x7F800000
    while low < high:
        middle = (low + high + 1) >> 1
        floor, reaching = _float_at(middle), np.int32(0)
        for i in range(size):
            reaching = np.int32(reaching + (values[i] >= floor))
        low, high = (middle, high) if reaching >= count else (low, middle - 1)
    return _float_at(low)


@helper
def _float_at(place: int) -> np.float32:
    """The float that lies so many floats above zero."""
    magnitude = np.int32(abs(place)).view(np.float32)
    return magnitude if place >= 0 else -magnitude
