"""The head on the device: a plain one, or a low-bit head with top-k rescoring."""

from typing import Any

import numpy as np

from castref_engine.checkpoint.base import Checkpoint
from castref_engine.checkpoint.plane import PLANE
from castref_gpu import planes
from castref_gpu.graded import block_input
from castref_gpu.launch import ANY_FORMAT, Launch
from castref_gpu.products import Pass, Site, Target
from castref_gpu.records import Array, Fields
from castref_gpu.runtime import Runtime
from castref_gpu.weights import DeviceMatrix, Input, upload_vector

_DIGIT_BITS = 11  # as in head.cu


class Head:
    def __init__(self, runtime: Runtime, checkpoint: Checkpoint, embedding: DeviceMatrix, chunk: int) -> None:
        self._config = config = checkpoint.config
        read: Any = checkpoint.read
        self._exact = embedding if config.tied_embeddings else DeviceMatrix.upload(runtime, read("head"))
        self._scorer, self._bias, self.fixed_bytes = self._exact, None, self._exact.nbytes  # of what scores every row
        self._plane: Fields | None = None
        if not config.exact_rows:
            return
        low_bit = checkpoint.matrix("rough_head")
        if low_bit.format is PLANE:
            gain = None if config.layer_norm else read("final_norm")
            self._plane, self._row_scales = planes.upload_plane(runtime, low_bit, gain)
            self.fixed_bytes = low_bit.data.nbytes
        else:
            self._scorer = DeviceMatrix.upload(runtime, low_bit)
            self.fixed_bytes = self._scorer.nbytes
        self._bias = upload_vector(runtime, read("rough_head_bias"))
        self._mean = upload_vector(runtime, read("head_mean"))
        self._bins = runtime.xp.zeros((chunk, (1 << _DIGIT_BITS) + 2), np.uint32)
        self._floors = runtime.xp.zeros(chunk, np.uint32)
        self._mean_scores = runtime.xp.zeros(chunk, np.float32)

    def __call__(self, run: Pass, x: Input, logits: Array) -> None:
        """Write (T, vocab or more) logits."""
        config, threads = self._config, min(256, run.runtime.max_threads)
        if self._plane:
            self._score_plane(run, self._plane, x, logits)
        else:
            run.linear(x, self._scorer, Target(logits, self._bias), Site("head_input"))
        if config.exact_rows:
            self._rescore(run, run.sparsify(x).values, logits, config.exact_rows, threads)
        if config.logit_scale != 1 or config.logit_cap is not None:
            scale, cap = float(config.logit_scale), float(config.logit_cap or 0)
            arguments = {"scores": logits, "count": logits.size, "scale": scale, "cap": cap}
            blocks = min(-(-logits.size // threads), 8 * run.runtime.multiprocessors)
            run.add(Launch("norms.finish_logits", ANY_FORMAT, blocks, threads, arguments))

    def _score_plane(self, run: Pass, matrix: Fields, x: Input, scores: Array) -> None:
        run.trace_input("head_input", x)

        def shared(rows: int) -> int:
            digits = 4 * planes.STRIP_COLUMNS * planes.strips_of(matrix)
            return planes.lists_bytes(rows) + planes.dots_bytes(matrix, rows) + digits

        _, rows = run.tiling.blocks(matrix["rows"], run.tiling.most_listed(2 * run.tiling.threads, shared))
        arguments = {
            "matrix": matrix,
            "x": block_input(run, x.values, x, 0),
            "tokens": x.tokens,
            "block_rows": rows,
            "row_scales": self._row_scales,
            "bias": self._bias,
            "scores": scores,
            "stride": scores.shape[1],
        }
        blocks = x.tokens * -(-matrix["rows"] // rows)
        run.add(run.tiling.launch_with_queue("plane_head.score", blocks, arguments, shared(rows)))

    def _rescore(self, run: Pass, normed: Array, scores: Array, k: int, threads: int) -> None:
        """Score the low-bit head's top k rows again, with the exact head."""
        (tokens, stride), head = scores.shape, self._exact
        token_blocks = -(-max(head.rows, 32 * k) // threads)  # about one of the k for each warp
        both = {"stride": stride, "x": normed, "floors": self._floors, "mean_scores": self._mean_scores}
        cutoff = {
            "scores": scores,
            "vocab_size": head.rows,
            "exact_rows": k,
            "x_stride": head.columns,
            "mean": self._mean,
            "bins": self._bins,
            "token_blocks": (counters := -(-head.rows // (4 * run.runtime.max_threads))),
        }
        rescore = {"head": head.fields, "logits": scores, "counts": run.counts, "token_blocks": token_blocks}
        rescore["trace"] = run.trace("head_rows", head.rows)
        for shift in reversed(range(0, 32, _DIGIT_BITS)):
            arguments = {**both, **cutoff, "shift": shift}
            run.add(
                Launch("head.narrow_cutoff", head.layout.code, tokens * counters, run.runtime.max_threads, arguments)
            )
        run.add(
            Launch("head.rescore", head.layout.code, tokens * token_blocks, threads, both | rescore, 4 * head.columns)
        )
