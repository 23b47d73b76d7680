"""A model on the device: its weights and buffers, and the launches of its forward pass."""

from typing import Any

import numpy as np

from castref_engine import rope
from castref_engine.checkpoint.base import Checkpoint
from castref_engine.memory import round_up
from castref_engine.sampling import Sampling
from castref_gpu.feedforward import COUNTS, FeedForwardLauncher, projection
from castref_gpu.head import Head
from castref_gpu.launch import BITS, THREADS, Launch, request_record
from castref_gpu.prefill import Prefill
from castref_gpu.records import Address
from castref_gpu.runtime import Runtime
from castref_gpu.sites import Sites, Thinned
from castref_gpu.weights import DeviceLayer, DeviceMatrix, Input, buffer, upload_vector
from castref_gpu.widening import held_formats

PAGE = 128  # positions, as in attention.cu
_TOKEN = np.dtype([("id", np.int64), ("draw", np.float64)])  # one for each token follows the request; see begin.cu


class Forward:
    def __init__(self, runtime: Runtime, checkpoint: Checkpoint, chunk: int) -> None:
        """Upload the model, and allocate buffers for runs of up to ``chunk`` tokens."""
        self._runtime, self._config, self._chunk = runtime, checkpoint.config, chunk
        self._upload(checkpoint)
        self._allocate(BITS[checkpoint.format.name])

    def _upload(self, checkpoint: Checkpoint) -> None:
        runtime, config = self._runtime, self._config
        read: Any = checkpoint.read
        self._embedding = DeviceMatrix.upload(runtime, read("embedding"))
        self._head = Head(runtime, checkpoint, self._embedding, self._chunk)
        self._final_norm = upload_vector(runtime, read("final_norm"))
        unit_bits = BITS[held_formats(checkpoint)["layers.0.up"].name]
        self._layers = []
        for index in range(config.n_layers):
            parts = {spec.part: read(spec.name) for spec in config.layer_tensors(index)}
            self._layers.append(DeviceLayer.upload(runtime, config, parts, unit_bits))
        self.unit_row_bytes, self.head_row_bytes = self._layers[0].ffn.up.nbytes // config.d_ff, self._head.row_bytes
        self.fixed_bytes = self._head.first_pass.nbytes
        self.fixed_bytes += sum(
            each.qkv.nbytes + each.attention_out.nbytes + each.ffn.gate_bytes for each in self._layers
        )

    def _allocate(self, bits: int) -> None:
        runtime, config, xp = self._runtime, self._config, self._runtime.xp
        self._cache_bits, self._width = max(bits, 16), round_up(config.head_dim, 8)
        self.cache_bytes = config.n_layers * config.n_kv_heads * 2 * self._width * self._cache_bits // 8
        self._splits = max(1, min(32, 4 * runtime.multiprocessors // config.n_heads))
        request_words = request_record().words
        self._host_request = runtime.pinned(request_words + 2 * self._chunk)
        self._host_tokens = self._host_request[request_words:].view(_TOKEN)  # (chunk,)
        self.reply = runtime.pinned(COUNTS + self._chunk)
        self._request, self._draws = xp.zeros(request_words, np.int64), xp.zeros(self._chunk, np.float64)
        self._rates = xp.array(rope.frequencies(config))
        self._rotations = xp.zeros((self._chunk, config.head_dim), np.float32)
        self._residual = buffer(runtime, self._chunk, config.d_model)
        self._qkv = buffer(runtime, self._chunk, config.qkv_size)
        self._mixed = buffer(runtime, self._chunk, config.query_size)
        self._split_parts = xp.zeros((config.n_heads, self._splits, self._width + 2), np.float32)
        self._arrived = xp.zeros(config.n_heads, np.uint32)
        self.logits, self._weights = buffer(runtime, 2, config.vocab_size)
        self.counts = xp.zeros(COUNTS, np.uint64)
        self._sites = Sites(runtime, self.counts, self._request if config.first_unthinned else None, self._chunk)
        self._ffn = FeedForwardLauncher(runtime, self._layers[0].ffn, self._sites)
        self._prefill = Prefill(runtime, config, self._sites, self._chunk)

    def ask(self, position: int, table: int, spread: int, tokens: np.ndarray, sampling: Sampling, draws: Any) -> None:
        """Write the next run's request, which is `Request` of common.cuh and then each token with its draw."""
        size, record = self._config.vocab_size, request_record()
        request = {
            "position": position,
            "pages": Address(table),
            "spread": spread,
            "top_k": min(sampling.top_k, size),
            "vocabulary": min(sampling.vocabulary or size, size),
            "temperature": float(sampling.temperature),
            "top_p": float(sampling.top_p),
        }
        self._host_request[: record.words] = np.frombuffer(record.pack(request, "begin.begin"), np.int64)
        asked = self._host_tokens[: len(tokens)]
        asked["id"] = tokens
        asked["draw"] = draws

    def step_launches(self, dense: bool) -> list[Launch]:
        runtime, residual, head = self._runtime, self._residual[:1], self._head
        launches = [self._begin(1)]
        for index, layer in enumerate(self._layers):
            (thin_x, x), (thin_mixed, mixed) = self._attention_inputs(layer, 1)
            launches += [
                *thin_x,
                projection(runtime, "qkv", x, layer.qkv, self._qkv, layer.qkv_bias),
                self._attention(index, 1, write=True, attend=True),
                *thin_mixed,
                projection(
                    runtime, "attention_out", mixed, layer.attention_out, residual, layer.attention_out_bias, add=True
                ),
                *self._ffn.launches(layer.ffn, self._normed(residual, layer.ffn_norm), residual, dense),
            ]
        launches[1] = launches[1]._replace(overlaps=False)  # attention reads what `begin` wrote before it waits
        x, logits = self._normed(residual, self._final_norm), self.logits[None]
        launches.append(projection(runtime, "head", x, head.first_pass, logits, head.bias))
        return [*launches, *head.second_pass(self._sites, x, logits), self.sampler(logits, self._weights)]

    def sampler(self, logits: Any, weights: Any) -> Launch:
        threads = self._runtime.max_threads
        arguments = {
            "request": self._request,
            "logits": logits,
            "weights": weights,
            "stride": logits.shape[1],
            "draws": self._draws,
            "counts": self.counts,
            "reply": self.reply,
        }
        return Launch("sample.sample", 32, len(logits), threads, arguments, 8 * threads, "sampling")

    def run_together(self, count: int, outputs: int, *, apart: bool = False) -> Any:
        """Run the ``count`` tokens given to `ask` through cuBLAS, and return the logits of the last ``outputs``.

        They follow each other in one sequence, or with ``apart`` each has its own.
        """
        runtime, config, prefill, residual = self._runtime, self._config, self._prefill, self._residual[:count]
        runtime.launch(self._begin(count))
        for index, layer in enumerate(self._layers):
            site_a, site_o = self._attention_inputs(layer, count)
            x = prefill.prepare(prefill.thin(site_a), layer.qkv)
            prefill.project(x, layer.qkv, self._qkv[:count], layer.qkv_bias)
            runtime.launch(self._attention(index, count, write=True, attend=apart))
            if not apart:
                runtime.launch(self._attention(index, count, write=False, attend=True))
            mixed = prefill.prepare(prefill.thin(site_o), layer.attention_out)
            prefill.project(mixed, layer.attention_out, residual, layer.attention_out_bias, add=True)
            prefill.feed_forward(layer.ffn, self._normed(residual, layer.ffn_norm), residual)
        logits = runtime.xp.empty((outputs, config.vocab_size), np.float32)
        if outputs:
            last, head = self._normed(residual[-outputs:], self._final_norm), self._head
            prefill.project(prefill.prepare(last, head.first_pass), head.first_pass, logits, head.bias)
            for launch in head.second_pass(self._sites, last, logits):
                runtime.launch(launch)
        return logits

    def _attention_inputs(self, layer: DeviceLayer, tokens: int) -> tuple[Thinned, Thinned]:
        """The inputs of ``qkv`` and of ``attention_out``, which are the sites A and O."""
        x = self._normed(self._residual[:tokens], layer.attention_norm)
        mixed = Input(self._mixed[:tokens], None, layer.attention_out.size)
        return (
            self._sites.thin("qkv", x, layer.attention_input_threshold, layer.qkv.rows),
            self._sites.thin("attention_out", mixed, layer.attention_output_threshold, layer.attention_out.rows),
        )

    def _normed(self, values: Any, gain: Any) -> Input:
        return Input(values, gain, self._config.d_model, float(self._config.norm_eps))

    def _begin(self, tokens: int) -> Launch:
        arguments = {
            "host_request": self._host_request,
            "request": self._request,
            "draws": self._draws,
            "counts": self.counts,
            "embedding": self._embedding.fields,
            "residual": self._residual,
            "rates": self._rates,
            "rotations": self._rotations,
            "head_dim": self._config.head_dim,
            "gain": self._config.rope_gain,
        }
        threads = min(THREADS, self._runtime.max_threads)
        return Launch("begin.begin", self._embedding.bits, tokens, threads, arguments, stage="embedding")

    def _attention(self, layer: int, tokens: int, *, write: bool, attend: bool) -> Launch:
        config, splits = self._config, self._splits if tokens == 1 else 1
        # Many small blocks hide each other's waits, but a block needs a thread for every 16 bytes of a head.
        threads = min(128 if tokens > 1 and self._width <= 512 else 256, self._runtime.max_threads)
        arguments = {
            "request": self._request,
            "qkv": self._qkv,
            "qkv_stride": self._qkv.shape[1],
            "rotations": self._rotations,
            "out": self._mixed,
            "out_stride": self._mixed.shape[1],
            "partials": self._split_parts,
            "arrived": self._arrived,
            "n_heads": config.n_heads,
            "n_kv_heads": config.n_kv_heads,
            "head_dim": config.head_dim,
            "width": self._width,
            "layer_offset": PAGE * self.cache_bytes // config.n_layers * layer,
            "window": config.window(layer),
            "query_gain": self._layers[layer].query_norm,
            "key_gain": self._layers[layer].key_norm,
            "eps": float(config.norm_eps),
            "splits": splits,
            "write": write,
            "attend": attend,
        }
        shared = 4 * (self._width + 8 * threads)
        return Launch(
            "attention.attention",
            self._cache_bits,
            config.n_heads * splits * tokens,
            threads,
            arguments,
            shared,
            "attention",
        )
