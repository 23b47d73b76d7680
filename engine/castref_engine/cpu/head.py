"""From the last layer's output to logits, in one pass or in two."""

from typing import Any

import numpy as np

from castref_engine.checkpoint.base import Checkpoint
from castref_engine.checkpoint.formats import F32, Matrix
from castref_engine.cpu.kernels.matrix import Weights
from castref_engine.cpu.kernels.project import Input
from castref_engine.cpu.kernels.rescore import Rescoring, list_best_rows, rescore
from castref_engine.cpu.kernels.workspace import OUTPUTS, Workspace
from castref_engine.cpu.runtime.records import Rows
from castref_engine.cpu.runtime.team import Step
from castref_engine.cpu.steps import projection, row_bytes


class Head:
    """`steps` end the decoder's program, and `logits` then gives their result."""

    def __init__(self, checkpoint: Checkpoint, embedding: Matrix, space: Workspace, residual: Rows) -> None:
        config, tokens = checkpoint.config, len(residual.data)
        read: Any = checkpoint.read
        x = Input.of(
            residual, read("final_norm"), config.norm_eps, read("final_norm_bias") if config.layer_norm else None
        )
        head = embedding if config.tied_embeddings else read("head")
        self._space, self._config = space, config
        self._logits = Rows.zeros(tokens, config.vocab_size)
        if config.exact_rows is None:
            self.fixed_bytes = head.nbytes
            self.steps = [projection("head", space, x, head, self._logits, count=OUTPUTS)]
            return

        rough, mean_row = read("rough_head"), Matrix.encode(read("head_mean")[None], F32)
        mean_scores = Rows.zeros(tokens, 1)
        second_pass = Rescoring(
            space,
            x,
            Weights.of(head),
            row_bytes(head),
            config.exact_rows,
            self._logits,
            mean_scores,
            # Ties can put every row on a list. Memory that no list reaches is never touched.
            best_rows=np.zeros((tokens, config.vocab_size), np.int32),
            best_counts=np.zeros(tokens, np.int64),
            candidates=Rows.zeros(len(space.partials), config.vocab_size),
        )
        self.fixed_bytes = rough.nbytes
        self.steps = [
            projection("head", space, x, mean_row, mean_scores, count=OUTPUTS),
            projection("head", space, x, rough, self._logits, bias=read("rough_head_bias"), count=OUTPUTS),
            Step("head", list_best_rows, second_pass),
            Step("head", rescore, second_pass),
        ]

    def logits(self) -> np.ndarray:
        """The logits of the run that just ended, (outputs, vocab)."""
        config = self._config
        scores = self._logits.data[: self._space.counts[OUTPUTS], : config.vocab_size]
        if config.logit_cap is None:
            return scores.copy() if config.logit_scale == 1 else scores * np.float32(config.logit_scale)
        logits = scores * np.float32(config.logit_scale / config.logit_cap)
        np.tanh(logits, out=logits)
        logits *= np.float32(config.logit_cap)
        return logits
