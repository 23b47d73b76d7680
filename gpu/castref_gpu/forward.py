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
from castref_gpu.sites import Prepared, Sites
from castref_gpu.stream import Stream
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
        self._final_norm_bias = upload_vector(runtime, read("final_norm_bias") if config.layer_norm else None)
        self._positions = None
        if config.learned_positions:
            self._positions = buffer(runtime, config.max_context, config.d_model)
            self._positions[:, : config.d_model] = runtime.xp.asarray(checkpoint.read_float("positions"))
        unit_bits = BITS[held_formats(checkpoint)["layers.0.down"].name]
        self._layers = []
        for index, own in enumerate(config.layers):
            parts = {spec.part: read(spec.name) for spec in config.layer_tensors(index)}
            self._layers.append(DeviceLayer.upload(runtime, own, parts, unit_bits))
        down = self._layers[0].ffn.down
        self.unit_row_bytes, self.head_row_bytes = down.nbytes // down.rows, self._head.row_bytes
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
        ropes = rope.Tables.of(config)
        self._rope_kinds, self._rates, self._gains = ropes.kinds, xp.array(ropes.rates), xp.array(ropes.gains)
        self._rotations = xp.zeros((len(ropes.gains), self._chunk, config.head_dim), np.float32)
        self._stream = Stream(runtime, config, self._chunk)
        self._qkv = buffer(runtime, self._chunk, config.qkv_size)
        self._mixed = buffer(runtime, self._chunk, config.query_size)
        self._split_parts = xp.zeros((config.n_heads, self._splits, self._width + 2), np.float32)
        self._arrived = xp.zeros(config.n_heads, np.uint32)
        self.logits, self._weights = buffer(runtime, 2, config.vocab_size)
        self.counts = xp.zeros(COUNTS, np.uint64)
        self._sites = Sites(runtime, self.counts, self._request if config.first_unthinned else None, self._chunk)
        examples = dict(zip(config.layers, self._layers, strict=True))  # a layer for each shape of FFN
        self._ffns = {own: FeedForwardLauncher(runtime, layer.ffn, self._sites) for own, layer in examples.items()}
        self._prefill = Prefill(runtime, self._sites, self._chunk)

    def ask(
        self, position: int, table: int, spread: int, long: bool, tokens: np.ndarray, sampling: Sampling, draws: Any
    ) -> None:
        """Write the next run's request, which is `Request` of common.cuh and then each token with its draw."""
        size, record = self._config.vocab_size, request_record()
        request = {
            "position": position,
            "pages": Address(table),
            "spread": spread,
            "long_rope": long,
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
        runtime, stream, head, out = self._runtime, self._stream, self._head, self._stream.output[:1]
        launches = [self._begin(1)]
        for index, (layer, own) in enumerate(zip(self._layers, self._config.layers, strict=True)):
            (before_qkv, x), (thin_mixed, mixed) = self._attention_inputs(layer, 1)
            before_ffn, ffn_x = stream.normed("ffn", slice(1), layer.ffn_norm, layer.ffn_norm_bias)
            launches += [
                *before_qkv,
                projection(runtime, "qkv", x, layer.qkv, self._qkv, layer.qkv_bias),
                self._attention(index, 1, write=True, attend=True),
                *thin_mixed,
                projection(runtime, "attention_out", mixed, layer.attention_out, out, layer.attention_out_bias, True),
                *stream.join("attention_out", 1, layer.attention_output_norm),
                *before_ffn,
                *self._ffns[own].launches(layer.ffn, ffn_x, out, dense),
                *stream.join("ffn", 1, layer.ffn_output_norm),
            ]
        launches[1] = launches[1]._replace(overlaps=False)  # attention reads what `begin` wrote before it waits
        before_head, x = stream.normed("head", slice(1), self._final_norm, self._final_norm_bias)
        logits = self.logits[None]
        launches += [*before_head, projection(runtime, "head", x, head.first_pass, logits, head.bias)]
        return [*launches, *head.finish(self._sites, x, logits), self.sampler(logits, self._weights)]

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
        prefill, stream, head, out = self._prefill, self._stream, self._head, self._stream.output[:count]
        self._launch([self._begin(count)])
        for index, layer in enumerate(self._layers):
            site_a, site_o = self._attention_inputs(layer, count)
            x = prefill.prepare(prefill.run(site_a), layer.qkv)
            prefill.project(x, layer.qkv, self._qkv[:count], layer.qkv_bias)
            self._launch([self._attention(index, count, write=True, attend=apart)])
            if not apart:
                self._launch([self._attention(index, count, write=False, attend=True)])
            mixed = prefill.prepare(prefill.run(site_o), layer.attention_out)
            prefill.project(mixed, layer.attention_out, out, layer.attention_out_bias, add=True)
            self._launch(stream.join("attention_out", count, layer.attention_output_norm))
            x = prefill.run(stream.normed("ffn", slice(count), layer.ffn_norm, layer.ffn_norm_bias))
            prefill.feed_forward(layer.ffn, x, out)
            self._launch(stream.join("ffn", count, layer.ffn_output_norm))
        logits = self._runtime.xp.empty((outputs, self._config.vocab_size), np.float32)
        if outputs:
            x = prefill.run(
                stream.normed("head", slice(count - outputs, count), self._final_norm, self._final_norm_bias)
            )
            prefill.project(prefill.prepare(x, head.first_pass), head.first_pass, logits, head.bias)
            self._launch(head.finish(self._sites, x, logits))
        return logits

    def _launch(self, launches: list[Launch]) -> None:
        for launch in launches:
            self._runtime.launch(launch)

    def _attention_inputs(self, layer: DeviceLayer, tokens: int) -> tuple[Prepared, Prepared]:
        """The inputs of ``qkv`` and of ``attention_out``, which are the sites A and O."""
        norming, x = self._stream.normed("qkv", slice(tokens), layer.attention_norm, layer.attention_norm_bias)
        thinning, x = self._sites.thin("qkv", x, layer.attention_input_threshold, layer.qkv.rows)
        mixed = Input(self._mixed[:tokens], None, layer.attention_out.size)
        return (
            Prepared(norming + thinning, x),
            self._sites.thin("attention_out", mixed, layer.attention_output_threshold, layer.attention_out.rows),
        )

    def _begin(self, tokens: int) -> Launch:
        config, stream = self._config, self._stream
        arguments = {
            "host_request": self._host_request,
            "request": self._request,
            "draws": self._draws,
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

    def _attention(self, layer: int, tokens: int, *, write: bool, attend: bool) -> Launch:
        config, splits = self._config, self._splits if tokens == 1 else 1
        # Many small blocks hide each other's waits, but a block needs a thread for every 16 bytes of a head.
        threads = min(128 if tokens > 1 and self._width <= 512 else 256, self._runtime.max_threads)
        arguments = {
            "request": self._request,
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
            "width": self._width,
            "layer_offset": PAGE * self.cache_bytes // config.n_layers * layer,
            "window": config.window(layer),
            "query_gain": self._layers[layer].query_norm,
            "key_gain": self._layers[layer].key_norm,
            "eps": float(config.norm_eps),
            "query_scale": config.query_scale,
            "cap": float(config.attention_cap or 0),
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
