"""The head on the device, in one pass or in two."""

from typing import Any

import numpy as np

from castref_engine.checkpoint.base import Checkpoint
from castref_gpu.launch import Launch
from castref_gpu.records import Array
from castref_gpu.runtime import Runtime
from castref_gpu.sites import Sites
from castref_gpu.weights import DeviceMatrix, Input, upload_vector


class Head:
    """The product with `first_pass`, plus `bias`, scores every row. `finish` then makes logits of the scores."""

    def __init__(self, runtime: Runtime, checkpoint: Checkpoint, embedding: DeviceMatrix, chunk: int) -> None:
        config = checkpoint.config
        read: Any = checkpoint.read
        self._runtime, self._config, self._exact_rows = runtime, config, config.exact_rows
        self._exact = embedding if config.tied_embeddings else DeviceMatrix.upload(runtime, read("head"))
        self.first_pass, self.bias = self._exact, None
        if config.exact_rows:
            self.first_pass = DeviceMatrix.upload(runtime, read("rough_head"))
            self.bias = upload_vector(runtime, read("rough_head_bias"))
            self._mean = upload_vector(runtime, read("head_mean"))
            self._floors = runtime.xp.zeros(chunk, np.uint32)
            self._mean_scores = runtime.xp.zeros(chunk, np.float32)

    def finish(self, sites: Sites, x: Input, scores: Array) -> list[Launch]:
        """The launches that finish (T, vocab or more) scores in place. A plain head has none."""
        config, launches = self._config, self._second_pass(sites, x, scores) if self._exact_rows else []
        if config.logit_scale == 1 and config.logit_cap is None:
            return launches
        scale, cap, threads = (
            float(config.logit_scale),
            float(config.logit_cap or 0),
            min(256, self._runtime.max_threads),
        )
        arguments = {"scores": scores, "count": scores.size, "scale": scale, "cap": cap}
        blocks = min(-(-scores.size // threads), 8 * self._runtime.multiprocessors)
        return [*launches, Launch("norms.finish_logits", 32, blocks, threads, arguments)]

    def _second_pass(self, sites: Sites, x: Input, scores: Array) -> list[Launch]:
        launches, normed = sites.normalise(x)
        (tokens, stride), head, most_threads = scores.shape, self._exact, self._runtime.max_threads
        threads = min(256, most_threads)
        token_blocks = -(-head.rows // threads)
        both = {"stride": stride, "x": normed.values, "floors": self._floors, "mean_scores": self._mean_scores}
        cut = {
            "rough": scores,
            "vocab_size": head.rows,
            "exact_rows": self._exact_rows,
            "x_stride": head.columns,
            "mean": self._mean,
        }
        rescore = {"head": head.fields, "logits": scores, "counts": sites.counts, "token_blocks": token_blocks}
        return [
            *launches,
            Launch("head.find_cut", head.bits, tokens, most_threads, both | cut),
            Launch("head.rescore", head.bits, tokens * token_blocks, threads, both | rescore),
        ]
