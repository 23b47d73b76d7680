"""From the last layer's output to logits: the whole head, or a low-bit head whose top-k rows are rescored exactly."""

import numpy as np

from castref_engine.checkpoint.base import Checkpoint
from castref_engine.checkpoint.formats import F32, Matrix
from castref_engine.checkpoint.plane import PLANE
from castref_engine.cpu.graded.head import score_launch
from castref_engine.cpu.kernels.head import Rescoring, list_best_rows, rescore
from castref_engine.cpu.kernels.linear import Input, linear
from castref_engine.cpu.kernels.matrix import Weights
from castref_engine.cpu.kernels.workspace import OUTPUTS, Tracer, Workspace
from castref_engine.cpu.runtime.records import Rows
from castref_engine.cpu.runtime.team import Launch


class Head:
    """`launches` end the decoder's program, and `logits` then gives their result."""

    def __init__(
        self, checkpoint: Checkpoint, embedding: Matrix, space: Workspace, residual: Rows, tokens: int, trace: Tracer
    ) -> None:
        """At most so many ``tokens`` of a pass get logits."""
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
            scoring = [score_launch(space, x, low_bit, bias, self._logits, trace)]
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
