"""The head on the device: a plain one, or a low-bit head with top-k rescoring."""

from typing import Any

import numpy as np

from castref_engine.checkpoint.base import Checkpoint
from castref_engine.checkpoint.formats import INT8
from castref_engine.checkpoint.plane import PLANE
from castref_gpu.launch import ANY_FORMAT, Launch
from castref_gpu.products import Pass, Site, Target
from castref_gpu.records import Array
from castref_gpu.runtime import Runtime
from castref_gpu.weights import DeviceMatrix, Input, upload_vector


class Head:
    def __init__(self, runtime: Runtime, checkpoint: Checkpoint, embedding: DeviceMatrix, chunk: int) -> None:
        self._config = config = checkpoint.config
        read: Any = checkpoint.read
        self._exact = embedding if config.tied_embeddings else DeviceMatrix.upload(runtime, read("head"))
        self.scorer, self._bias = self._exact, None  # the matrix that scores every row
        if config.exact_rows:
            low_bit = checkpoint.matrix("rough_head")  # no kernel reads a plane, and 8 bits add nothing to its error
            self.scorer = DeviceMatrix.upload(runtime, low_bit.to(INT8) if low_bit.format is PLANE else low_bit)
            self._bias = upload_vector(runtime, read("rough_head_bias"))
            self._mean = upload_vector(runtime, read("head_mean"))
            self._floors = runtime.xp.zeros(chunk, np.uint32)
            self._mean_scores = runtime.xp.zeros(chunk, np.float32)

    def __call__(self, run: Pass, x: Input, logits: Array) -> None:
        """Write (T, vocab or more) logits."""
        config, threads = self._config, min(256, run.runtime.max_threads)
        run.linear(x, self.scorer, Target(logits, self._bias), Site("head_input"))
        if config.exact_rows:
            self._rescore(run, run.sparsify(x).values, logits, threads)
        if config.logit_scale != 1 or config.logit_cap is not None:
            scale, cap = float(config.logit_scale), float(config.logit_cap or 0)
            arguments = {"scores": logits, "count": logits.size, "scale": scale, "cap": cap}
            blocks = min(-(-logits.size // threads), 8 * run.runtime.multiprocessors)
            run.add(Launch("norms.finish_logits", ANY_FORMAT, blocks, threads, arguments))

    def _rescore(self, run: Pass, normed: Array, scores: Array, threads: int) -> None:
        """Score the low-bit head's top k rows again, with the exact head."""
        (tokens, stride), head = scores.shape, self._exact
        token_blocks = -(-head.rows // threads)
        both = {"stride": stride, "x": normed, "floors": self._floors, "mean_scores": self._mean_scores}
        cutoff = {
            "scores": scores,
            "vocab_size": head.rows,
            "exact_rows": self._config.exact_rows,
            "x_stride": head.columns,
            "mean": self._mean,
        }
        rescore = {"head": head.fields, "logits": scores, "counts": run.counts, "token_blocks": token_blocks}
        rescore["trace"] = run.trace("head_rows", head.rows)
        run.add(Launch("head.find_cutoff", head.layout.code, tokens, run.runtime.max_threads, both | cutoff))
        run.add(Launch("head.rescore", head.layout.code, tokens * token_blocks, threads, both | rescore))
