"""From the last layer's output to logits, in one pass or in two."""

import time
from itertools import accumulate
from typing import Any

import numpy as np

from castref_engine.checkpoint.base import Checkpoint
from castref_engine.checkpoint.formats import F32, Matrix
from castref_engine.cpu.kernels.matrix import Weights
from castref_engine.cpu.kernels.project import Input
from castref_engine.cpu.kernels.rescore import Rescoring, rescore
from castref_engine.cpu.kernels.workspace import OUTPUTS, Workspace
from castref_engine.cpu.runtime.records import Rows
from castref_engine.cpu.runtime.team import Program, Step, Team
from castref_engine.cpu.steps import projection, row_bytes

_GROUPS_A_ROW = 4


class Head:
    """`steps` end the decoder's program and score every row. `finish` then gives the logits."""

    def __init__(self, checkpoint: Checkpoint, embedding: Matrix, space: Workspace, residual: Rows) -> None:
        config, tokens = checkpoint.config, len(residual.data)
        read: Any = checkpoint.read
        x = Input.of(residual, read("final_norm"), config.norm_eps)
        head = embedding if config.tied_embeddings else read("head")
        self._space, self._vocab_size, self._exact_rows = space, config.vocab_size, config.exact_rows
        self._logits = Rows.zeros(tokens, config.vocab_size)
        if config.exact_rows is None:
            self.fixed_bytes = head.nbytes
            self.steps = [projection("head", space, x, head, self._logits, count=OUTPUTS)]
            return

        rough, mean_row = read("rough_head"), Matrix.encode(read("head_mean")[None], F32)
        self._mean_scores = Rows.zeros(tokens, 1)
        self.fixed_bytes = rough.nbytes
        self.steps = [
            projection("head", space, x, mean_row, self._mean_scores, count=OUTPUTS),
            projection("head", space, x, rough, self._logits, bias=read("rough_head_bias"), count=OUTPUTS),
        ]
        # Ties can put every row on a list. Memory that no list reaches is never touched.
        self._best_rows = np.zeros(tokens * config.vocab_size, np.int32)
        self._list_starts = np.zeros(tokens + 1, np.int64)
        self._exact_scores = np.zeros(tokens * config.vocab_size, np.float32)
        lists = (self._best_rows, self._list_starts, self._exact_scores)
        arguments = Rescoring(space, x, Weights.of(head), row_bytes(head), *lists)
        self._second_pass = Program([Step("head", rescore, arguments)])

    def finish(self, team: Team, stage_seconds: dict[str, float] | None) -> np.ndarray:
        """The logits of the run that just ended, (outputs, vocab)."""
        scores = self._logits.data[: self._space.counts[OUTPUTS], : self._vocab_size]
        if self._exact_rows is None or len(scores) == 0:
            return scores.copy()
        started = time.perf_counter()
        lists = [best_rows(rough, self._exact_rows) for rough in scores]
        starts = [0, *accumulate(map(len, lists))]
        self._list_starts[: len(starts)] = starts
        self._best_rows[: starts[-1]] = np.concatenate(lists)
        team.run(self._second_pass)
        logits = scores + self._mean_scores.data[: len(scores), :1]
        for token, rows in enumerate(lists):
            logits[token][rows] = self._exact_scores[starts[token] : starts[token + 1]]
        if stage_seconds is not None:
            stage_seconds["head"] += time.perf_counter() - started
        return logits


def best_rows(scores: np.ndarray, count: int) -> np.ndarray:
    """The places of the highest ``count`` scores and of any that tie with the last of them, in order."""
    # A partition of every score is slow. The maxima of a few times `count` groups are some of the scores, so their
    # own count-th highest is a floor, and few scores that pass it are not among the best.
    groups = min(_GROUPS_A_ROW * count, len(scores))
    maxima = scores[: len(scores) // groups * groups].reshape(-1, groups).max(axis=0)
    rows = np.flatnonzero(scores >= np.partition(maxima, -count)[-count])
    if len(rows) <= count:
        return rows
    passed = scores[rows]
    return rows[passed >= np.partition(passed, -count)[-count]]
