"""From the last layer's output to logits, in one pass or in two."""

import time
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
        arguments = Rescoring(
            space, x, Weights.of(head), row_bytes(head), self._best_rows, self._list_starts, self._logits
        )
        self._second_pass = Program([Step("head", rescore, arguments)])

    def finish(self, team: Team, stage_seconds: dict[str, float] | None) -> np.ndarray:
        """The logits of the run that just ended, (outputs, vocab)."""
        logits = self._logits.data[: self._space.counts[OUTPUTS], : self._vocab_size]
        if self._exact_rows and len(logits):
            started = time.perf_counter()
            self._list_best_rows(logits, self._exact_rows)
            logits += self._mean_scores.data[: len(logits), :1]
            team.run(self._second_pass)
            if stage_seconds is not None:
                stage_seconds["head"] += time.perf_counter() - started
        return logits.copy()

    def _list_best_rows(self, rough: np.ndarray, count: int) -> None:
        """List each token's best ``count`` rows, and any that tie with the last of them."""
        start = 0
        for token, scores in enumerate(rough):
            best = np.flatnonzero(scores >= np.partition(scores, -count)[-count])
            self._best_rows[start : start + len(best)] = best
            start += len(best)
            self._list_starts[token + 1] = start
