"""A model on the device: its weights and buffers, and the launches of its forward pass."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from castref_engine import rope
from castref_engine.checkpoint.base import Checkpoint
from castref_engine.memory import round_up
from castref_engine.sampling import Sampling
from castref_gpu import persistent, tiling
from castref_gpu.feedforward import feed_forward
from castref_gpu.head import Head
from castref_gpu.launch import BITS, COUNTS, THREADS, Launch, common_record
from castref_gpu.prefill import Prefill
from castref_gpu.products import Products, Site, Target
from castref_gpu.runtime import Runtime
from castref_gpu.sites import Sites
from castref_gpu.stream import Stream
from castref_gpu.weights import DeviceLayer, DeviceMatrix, Input, buffer, upload_vector

PAGE = 128  # positions, as in softmax.cuh


class Places(NamedTuple):
    """Where a run's tokens go. Each field has one entry for each token, or one for all."""

    position: ArrayLike
    pages: ArrayLike  # the address of the sequence's page table
    long_rope: ArrayLike


def _timed_as(stage: str, *lists: list[Launch]) -> list[Launch]:
    return [launch._replace(stage=stage) for each in lists for launch in each]


class Forward:
    def __init__(self, runtime: Runtime, checkpoint: Checkpoint, chunk: int) -> None:
        """Upload the model, and allocate buffers for runs of up to ``chunk`` tokens."""
        self._runtime, self._config, self._chunk = runtime, checkpoint.config, max(chunk, *tiling.WIDTHS)
        self._upload(checkpoint)
        self._allocate(BITS[checkpoint.format.name])
        self.width = tiling.widest_batch(
            runtime, lambda tokens: [*self._layer_launches(tokens, True, False, 1), self._head_launches(tokens)]
        )

    def _upload(self, checkpoint: Checkpoint) -> None:
        runtime, config = self._runtime, self._config
        read: Any = checkpoint.read
        self._embedding = DeviceMatrix.upload(runtime, read("embedding"))
        self._head = Head(runtime, checkpoint, self._embedding, self._chunk)
        self._final_norm = upload_vector(runtime, read("final_norm"))
        self._final_norm_bias = upload_vector(runtime, read("final_norm_bias") if config.layer_norm else None)
        self._positions = None
        if config.learned_positions:
            self._positions = buffer(runtime, config.max_context, config.d_model)
            self._positions[:, : config.d_model] = runtime.xp.asarray(checkpoint.read_float("positions"))
        self._layers = []
        for index, own in enumerate(config.layers):
            parts = {spec.part: read(spec.name) for spec in config.layer_tensors(index)}
            self._layers.append(DeviceLayer.upload(runtime, own, parts))
        self._fixed_layer_bytes = sum(each.ffn.gate_bytes for each in self._layers)
        if not config.thinned:
            self._fixed_layer_bytes += sum(each.qkv.nbytes + each.attention_out.nbytes for each in self._layers)
        self.fixed_bytes = self._fixed_layer_bytes + self._head.first_pass.nbytes

    def _allocate(self, bits: int) -> None:
        runtime, config, xp = self._runtime, self._config, self._runtime.xp
        self._cache_bits, self._width = max(bits, 16), round_up(config.head_dim, 8)
        self.cache_bytes = config.n_layers * config.n_kv_heads * 2 * self._width * self._cache_bits // 8
        self._splits = max(1, min(tiling.Tiling(runtime).threads // 32, runtime.multiprocessors // config.n_heads))
        request, token, most = common_record("Request"), common_record("Token"), max(tiling.WIDTHS)
        self._host_request = runtime.pinned(request.words + token.words * self._chunk)
        self._host_tokens = self._host_request[request.words :].view(token.dtype)  # (chunk,)
        self.reply = runtime.pinned(self._chunk * (COUNTS + 1)).reshape(self._chunk, -1)  # see sample.cu
        self._request, self._tokens = xp.zeros(request.words, np.int64), xp.zeros((self._chunk, token.words), np.int64)
        ropes = rope.Tables.of(config)
        self._rope_kinds, self._rates, self._gains = ropes.kinds, xp.array(ropes.rates), xp.array(ropes.gains)
        self._rotations = xp.zeros((len(ropes.gains), self._chunk, config.head_dim), np.float32)
        self._stream = Stream(runtime, config, self._chunk)
        self._qkv = buffer(runtime, self._chunk, config.qkv_size)
        self._mixed = buffer(runtime, self._chunk, config.query_size)
        self._split_parts = xp.zeros((most, config.n_heads, self._splits, self._width + 4), np.float32)
        self._arrived = xp.zeros((most, config.n_heads), np.uint32)
        self.logits, self._weights = (buffer(runtime, most, config.vocab_size) for _ in range(2))
        self.counts, sink = xp.zeros((self._chunk, COUNTS), np.uint64), self._tokens if config.first_unthinned else None
        self._sites = Sites(runtime, self.counts, sink, self._chunk)
        self._products = Products(runtime, self.counts, sink)
        self._prefill = Prefill(runtime, self._sites, self._chunk)

    def ask(self, tokens: np.ndarray, places: Places, sampling: Sampling, draws: ArrayLike) -> None:
        """Write the next run's `Request` and `Token`s, of common.cuh."""
        size, record = self._config.vocab_size, common_record("Request")
        request = {
            "top_k": min(sampling.top_k, size),
            "vocabulary": min(sampling.vocabulary or size, size),
            "temperature": float(sampling.temperature),
            "top_p": float(sampling.top_p),
        }
        self._host_request[: record.words] = np.frombuffer(record.pack(request, "begin.begin"), np.int64)
        asked = self._host_tokens[: len(tokens)]
        asked["id"], asked["draw"] = tokens, draws
        asked["position"], asked["pages"], asked["long_rope"] = places

    def splits_for(self, position: int) -> int:
        """The blocks to launch for each head of a step's attention. There are few sizes, since each needs a graph."""
        return 1 if position < PAGE else min(4, self._splits) if position < 4 * PAGE else self._splits

    def step_launches(self, tokens: int, *, apart: bool, dense: bool, splits: int = 1) -> list[Launch]:
        """For up to `width` tokens, which follow each other in one sequence, or with ``apart`` each have their own.

        ``splits`` is `splits_for` the last of their positions.
        """
        layers = self._layer_launches(tokens, apart, dense, splits)
        first, *rest = persistent.launches_of(self._runtime, layers)
        if not rest[0].cooperative:
            first = first._replace(overlaps=False)  # attention reads what `begin` wrote before it waits
        sampler = self.sampler(self.logits[:tokens], self._weights)
        return [self._begin(tokens), first, *rest, *self._head_launches(tokens), sampler]

    def _layer_launches(self, tokens: int, apart: bool, dense: bool, splits: int) -> list[list[Launch]]:
        product, stream = self._products.product, self._stream
        out, halfway, qkv = stream.output[:tokens], stream.halfway[:tokens], self._qkv[:tokens]

        def site(name: str, thresholds: Any) -> Site | None:
            return None if thresholds is None else Site(name, thresholds, not dense)

        def launches(index: int, layer: DeviceLayer) -> Iterator[Launch]:
            norming, x = stream.normed(slice(tokens), layer.attention_norm, layer.attention_norm_bias)
            site_a, site_o = site("A", layer.attention_input_threshold), site("O", layer.attention_output_threshold)
            yield from _timed_as("qkv", norming, product(x, layer.qkv, site_a, Target(qkv, layer.qkv_bias)))
            yield from _timed_as("attention", self._attention(index, tokens, apart, splits))
            target = Target(halfway, layer.attention_out_bias, residual=out)
            adding = product(self._mixed_input(tokens), layer.attention_out, site_o, target)
            yield from _timed_as("attention_out", adding, stream.join(tokens, layer.attention_output_norm))
            norming, x = stream.normed_halfway(tokens, layer.ffn_norm, layer.ffn_norm_bias)
            adding = feed_forward(self._products, layer.ffn, x, Target(out, residual=halfway), dense)
            yield from _timed_as("ffn", norming, adding, stream.join(tokens, layer.ffn_output_norm))

        return [list(launches(index, layer)) for index, layer in enumerate(self._layers)]

    def _head_launches(self, tokens: int) -> list[Launch]:
        head, logits = self._head, self.logits[:tokens]
        norming, x = self._stream.normed(slice(tokens), self._final_norm, self._final_norm_bias)
        scoring = self._products.product(x, head.first_pass, None, Target(logits, head.bias))
        return _timed_as("head", norming, scoring, head.finish(self._sites, x, logits))

    def sampler(self, logits: Any, weights: Any) -> Launch:
        threads = self._runtime.max_threads
        arguments = {
            "request": self._request,
            "logits": logits,
            "weights": weights,
            "stride": logits.shape[1],
            "tokens": self._tokens,
            "counts": self.counts,
            "reply": self.reply,
        }
        return Launch("sample.sample", 32, len(logits), threads, arguments, 8 * threads, "sampling")

    def run_together(self, count: int, outputs: int, *, apart: bool = False) -> tuple[Any, int]:
        """Run the ``count`` tokens given to `ask` through cuBLAS. ``apart`` is as in `step_launches`.

        Returns the logits of the last ``outputs``, and the bytes of the layers that were read beyond the fixed ones.
        """
        prefill, stream, head, out = self._prefill, self._stream, self._head, self._stream.output[:count]
        prefill.bytes_read = 0

        def thinned(x: Input, thresholds: Any, matrix: DeviceMatrix) -> Any:
            return prefill.prepare(prefill.run(self._sites.thin(x, thresholds, matrix.size)), matrix)

        self._launch([self._begin(count)])
        for index, layer in enumerate(self._layers):
            x = prefill.run(stream.normed(slice(count), layer.attention_norm, layer.attention_norm_bias))
            x = thinned(x, layer.attention_input_threshold, layer.qkv)
            prefill.project(x, layer.qkv, self._qkv[:count], layer.qkv_bias)
            self._launch(self._attention(index, count, apart, None))
            mixed = thinned(self._mixed_input(count), layer.attention_output_threshold, layer.attention_out)
            prefill.project(mixed, layer.attention_out, out, layer.attention_out_bias, add=True)
            self._launch(stream.join(count, layer.attention_output_norm))
            x = prefill.run(stream.normed(slice(count), layer.ffn_norm, layer.ffn_norm_bias))
            prefill.feed_forward(layer.ffn, x, out)
            self._launch(stream.join(count, layer.ffn_output_norm))
        varying_bytes = prefill.bytes_read - self._fixed_layer_bytes
        logits = self._runtime.xp.empty((outputs, self._config.vocab_size), np.float32)
        if outputs:
            x = prefill.run(stream.normed(slice(count - outputs, count), self._final_norm, self._final_norm_bias))
            prefill.project(prefill.prepare(x, head.first_pass), head.first_pass, logits, head.bias)
            self._launch(head.finish(self._sites, x, logits))
        return logits, varying_bytes

    def _launch(self, launches: list[Launch]) -> None:
        for launch in launches:
            self._runtime.launch(launch)

    def _mixed_input(self, tokens: int) -> Input:
        return Input(self._mixed[:tokens], None, self._config.query_size)

    def _begin(self, tokens: int) -> Launch:
        config, stream = self._config, self._stream
        arguments = {
            "host_request": self._host_request,
            "request": self._request,
            "tokens": self._tokens,
            "counts": self.counts,
            "embedding": self._embedding.fields,
            "scale": float(config.embedding_scale),
            "by_position": self._positions,
            "residual": stream.residual,
            "output": stream.output if config.changes_outputs else None,
            "rates": self._rates,
            "gains": self._gains,
            "rotations": self._rotations,
            "kinds": len(self._rotations),
            "chunk": self._chunk,
            "head_dim": config.head_dim,
        }
        threads = min(THREADS, self._runtime.max_threads)
        return Launch("begin.begin", self._embedding.bits, tokens, threads, arguments, stage="embedding")

    def _attention(self, layer: int, tokens: int, apart: bool, splits: int | None) -> list[Launch]:
        """``splits`` is None outside a step. Tokens of one sequence read each other's keys, so they write first."""
        if apart or tokens == 1:
            return [self._attend(layer, tokens, splits, write=True, attend=True)]
        return [self._attend(layer, tokens, splits, write=write, attend=not write) for write in (True, False)]

    def _attend(self, layer: int, tokens: int, splits: int | None, *, write: bool, attend: bool) -> Launch:
        config, launched = self._config, splits if splits and attend else 1
        threads = self._products.tiling.threads
        threads = threads if splits else min(128, threads)  # many small blocks hide each other's waits
        arguments = {
            "asked": self._tokens,
            "tokens": tokens,
            "qkv": self._qkv,
            "qkv_stride": self._qkv.shape[1],
            "rotations": self._rotations[self._rope_kinds[layer]],
            "out": self._mixed,
            "out_stride": self._mixed.shape[1],
            "partials": self._split_parts,
            "arrived": self._arrived,
            "n_heads": config.n_heads,
            "n_kv_heads": config.n_kv_heads,
            "head_dim": config.head_dim,
            "layer_offset": PAGE * self.cache_bytes // config.n_layers * layer,
            "window": config.window(layer),
            "query_gain": self._layers[layer].query_norm,
            "key_gain": self._layers[layer].key_norm,
            "eps": float(config.norm_eps),
            "query_scale": config.query_scale,
            "cap": float(config.attention_cap or 0),
            "splits": self._splits if splits and attend else 1,
            "launched": launched,
            "write": write,
            "attend": attend,
        }
        blocks = config.n_heads * launched * tokens
        shared = 4 * (7 * self._width + threads // 32 * (self._width + 4) + 1)  # for `Heads` of attention.cuh
        defines = (("CACHE_BITS", self._cache_bits), ("WIDTH", self._width), ("THREADS", threads))
        launch = Launch("attention.attention", 32, blocks, threads, arguments, shared, defines=defines)
        return launch._replace(beside_ring=shared, sent=(self._mixed[:tokens], self._split_parts[:tokens]))
