"""The CPU decoder. Prefill, decode and batches are one program, run on one or more tokens."""

from collections import Counter
from dataclasses import replace
from typing import Any, cast

import numpy as np

from castref_engine import rope
from castref_engine.checkpoint.base import Checkpoint
from castref_engine.checkpoint.castfile import layouts_of, stored_bytes
from castref_engine.checkpoint.formats import F32, Matrix
from castref_engine.config import ModelConfig
from castref_engine.cpu.head import Head
from castref_engine.cpu.kernels.attention import Attention, Heads, attend, head_bytes, rotate_and_store
from castref_engine.cpu.kernels.begin import Beginning, begin
from castref_engine.cpu.kernels.cache_products import ELEMENT_BYTES, TILE_WIDTH, cache_product
from castref_engine.cpu.kernels.exchange import Exchange
from castref_engine.cpu.kernels.matrix import Weights
from castref_engine.cpu.kernels.outputs import Output, add_output
from castref_engine.cpu.kernels.partials import total_kernel, total_scales
from castref_engine.cpu.kernels.project import Input
from castref_engine.cpu.kernels.workspace import BYTES, DENSE, OUTPUTS, TOKENS, Workspace
from castref_engine.cpu.runtime.records import Packed, Rows, padded
from castref_engine.cpu.runtime.team import Program, Step, Team
from castref_engine.cpu.steps import FeedForwardSteps, describe, projection, summed_gates, thinned_product
from castref_engine.errors import check_choice, check_integer
from castref_engine.feedforward import FeedForwardWeights
from castref_engine.host import MAX_THREADS, default_threads, memory_limit, require_memory
from castref_engine.interface import Decoder
from castref_engine.kvcache import KV_DTYPES, PAGE, PagedSequence
from castref_engine.memory import Arena, aligned_zeros, round_up
from castref_engine.tensors import IN_EACH_LAYER
from castref_engine.world import ALONE, World

_CHUNK = 64  # enough arithmetic for each weight to hide its reading; more would push activations out of L2
_SCRATCH_BYTES = 128 << 20  # over all threads, beyond which chunks get shorter


class CpuDecoder(Decoder[PagedSequence]):
    device = "cpu"

    def __init__(
        self,
        checkpoint: Checkpoint,
        threads: int | None = None,
        context: int | None = None,
        world: World = ALONE,
        kv_dtype: str = "auto",
    ) -> None:
        """Ranks share the FFNs' units. Each must make the same calls, and gets the same results."""
        super().__init__(checkpoint, context)
        check_choice("kv_dtype", kv_dtype, KV_DTYPES)
        config, self._world = self.config, world
        self._windows = [min(config.window(layer), self.context) for layer in range(config.n_layers)]
        layouts = layouts_of(checkpoint)
        shared = sum(layouts[name].nbytes for name, spec in config.tensors.items() if spec.split)
        own_bytes = stored_bytes(checkpoint) - shared + shared // world.size
        self._host_bytes = own_bytes * world.local_size
        require_memory("the model", self._host_bytes)
        if threads is None:
            threads = min(default_threads(own_bytes), world.cores())
        check_integer("threads", threads, 1, MAX_THREADS)
        self.threads = threads
        self.description = describe(threads) + f" on each of {world.size} ranks" * (world.size > 1)

        widest_input, widest_sum = max(config.d_model, config.query_size, config.gate_rank or 1), config.d_model
        if config.thinned:
            gates = max(summed_gates(layer.gate_rank or layer.d_ff, layer.experts) for layer in config.layers)
            widest_sum = max(widest_sum, config.qkv_size, gates)
        token_bytes = 4 * (2 * widest_input + max(widest_input, widest_sum))
        self.chunk = max(4, min(_CHUNK, _SCRATCH_BYTES // (threads * token_bytes)))
        tallest = max(shape[0] for shape in config.tensor_shapes().values())
        self._space = Workspace.allocate(
            threads, self.chunk, widest_input=widest_input, widest_sum=widest_sum, tallest=tallest
        )
        self._residual = Rows.zeros(self.chunk, config.d_model)
        self._delta = Rows.zeros(self.chunk, config.d_model)
        self._ids, self._long = np.zeros(self.chunk, np.int32), np.zeros(self.chunk, np.int64)
        self._ropes = rope.Tables.of(config)
        if kv_dtype == "auto":
            kv_dtype = "f32" if checkpoint.format is F32 else "bf16"
        self._attention = self._attention_arguments(kv_dtype)
        self._block_output = self._delta if config.changes_outputs else self._residual
        summed, counts = self._block_output.data, self._space.counts
        self._exchange = Exchange(lambda: world.add_up(summed[: counts[TOKENS]]))
        embedding = cast(Matrix, checkpoint.read("embedding"))
        self.fixed_bytes = 0
        steps = [self._first_step(checkpoint, embedding), *self._layer_steps(checkpoint)]
        self._head = None  # the first rank alone reads the head, and so its logits are everyone's
        if world.rank == 0:
            self._head = Head(checkpoint, embedding, self._space, self._residual)
            self.fixed_bytes += self._head.fixed_bytes
            steps += self._head.steps
        self._program = Program(steps)
        self._team = Team(threads)

    @property
    def cache_parts(self) -> dict[int, int]:
        layer_bytes = self.cache_bytes // self.config.n_layers
        return {window: layers * layer_bytes for window, layers in Counter(self._windows).items()}

    def _attention_arguments(self, format: str) -> Attention:
        config = self.config
        group, width = config.n_heads // config.n_kv_heads, round_up(config.head_dim, TILE_WIDTH)
        page_bytes = head_bytes(config.head_dim, width, ELEMENT_BYTES[format])
        self.cache_bytes = config.n_layers * config.n_kv_heads * page_bytes // PAGE
        heads = [
            Heads(Rows.zeros(group, PAGE), Rows.zeros(group, width), aligned_zeros((group, 2)))
            for _ in range(self.threads)
        ]
        return Attention(
            self._space,
            Packed(*heads),
            qkv=Rows.zeros(self.chunk, config.qkv_size),
            out=Rows.zeros(self.chunk, config.query_size),
            rotations=Rows.zeros(self.chunk, len(self._ropes.gains) * config.head_dim),
            positions=np.zeros(self.chunk, np.int64),
            page_tables=np.zeros(self.chunk, np.int64),
            parts=len(self.cache_parts),
            part=0,
            layer_offset=0,
            window=0,
            normalise=config.qk_norm,
            query_gain=padded(None),
            key_gain=padded(None),
            eps=float(config.norm_eps),
            query_scale=config.query_scale,
            cap=float(config.attention_cap or 0),
            n_heads=config.n_heads,
            n_kv_heads=config.n_kv_heads,
            head_dim=config.head_dim,
            width=width,
            element_bytes=ELEMENT_BYTES[format],
            head_bytes=page_bytes,
            product=cache_product(format),
        )

    def _first_step(self, checkpoint: Checkpoint, embedding: Matrix) -> Step:
        config, positions = self.config, None
        if config.learned_positions:
            positions = checkpoint.read_float("positions").ravel()
        arguments = Beginning(
            self._space,
            self._ids,
            Weights.of(embedding),
            total=total_kernel(embedding.format.name),
            scales=total_scales(embedding, embedding.columns) * np.float32(config.embedding_scale),
            learned=config.learned_positions,
            by_position=padded(positions),
            residual=self._residual,
            positions=self._attention.positions,
            long=self._long,
            rates=self._ropes.rates,
            gains=self._ropes.gains,
            kinds=len(self._ropes.gains),
            pairs=config.head_dim // 2,
            rotations=self._attention.rotations,
        )
        return Step("qkv", begin, arguments)

    def _layer_steps(self, checkpoint: Checkpoint) -> list[Step]:
        """The steps of every layer. What they read whatever the token is added to `fixed_bytes`."""
        config, arena = self.config, Arena()
        steps: list[Step] = []
        ffn_steps: dict[ModelConfig, FeedForwardSteps] = {}
        for layer, own in enumerate(config.layers):
            parts: dict[str, Any] = {spec.part: checkpoint.read(spec.name) for spec in config.layer_tensors(layer)}
            for spec in config.layer_tensors(layer):
                if spec.is_matrix and not (spec.split and self._world.size > 1):  # a rank copies its own share
                    parts[spec.part] = replace(parts[spec.part], data=arena.hold(parts[spec.part].data))
            ffn = FeedForwardWeights.read(own, parts.__getitem__).share(self._world)
            if own not in ffn_steps:
                ffn_steps[own] = FeedForwardSteps(self._space, ffn)
            steps += self._attention_steps(layer, parts)
            steps += self._output_steps("attention_out", parts.get("attention_output_norm"))
            x = self._normed(parts, "ffn_norm")
            steps += ffn_steps[own](ffn, x, self._block_output, add=not config.changes_outputs)
            if self._world.size > 1:
                steps.append(self._exchange.step)
            steps += self._output_steps("ffn", parts.get("ffn_output_norm"))
            self.fixed_bytes += ffn.gate_bytes
            if not config.thinned:
                self.fixed_bytes += parts["qkv"].nbytes + parts["attention_out"].nbytes
        return steps

    def _normed(self, parts: dict[str, Any], norm: str) -> Input:
        return Input.of(self._residual, parts[norm], self.config.norm_eps, parts.get(f"{norm}_bias"))

    def _output_steps(self, stage: str, gain: np.ndarray | None) -> list[Step]:
        """There are none if a block adds its output to the residual stream itself."""
        config = self.config
        if not config.changes_outputs:
            return []
        y = Input.of(self._delta, gain, config.norm_eps)
        return [
            Step(
                stage, add_output, Output(self._space, y, config.d_model, float(config.residual_scale), self._residual)
            )
        ]

    def _attention_steps(self, layer: int, parts: dict[str, Any]) -> list[Step]:
        config, space, rotations = self.config, self._space, self._attention.rotations
        window = self._windows[layer]
        attention = self._attention._replace(
            rotations=Rows(rotations.data[:, self._ropes.kinds[layer] * config.head_dim :], rotations.stride),
            part=list(self.cache_parts).index(window),
            layer_offset=PAGE * self.cache_bytes // config.n_layers * self._windows[:layer].count(window),
            window=window,
            query_gain=padded(parts.get("query_norm")),
            key_gain=padded(parts.get("key_norm")),
        )

        def product(name: str, x: Input, out: Rows, *, add: bool) -> list[Step]:
            matrix, bias, site = parts[name], parts.get(f"{name}_bias"), IN_EACH_LAYER[name].site
            if site in parts:
                # Every rank computes attention, so the first alone counts what its zeros spare.
                spares = 0 if self._world.rank else matrix.columns
                return thinned_product(name, space, x, parts[site], matrix, out, spares=spares, bias=bias, add=add)
            if add:
                return [projection(name, space, x, matrix, self._delta, out, bias=bias)]
            return [projection(name, space, x, matrix, out, bias=bias)]

        return [
            *product("qkv", self._normed(parts, "attention_norm"), attention.qkv, add=False),
            Step("attention", rotate_and_store, attention),
            Step("attention", attend, attention),
            *product("attention_out", Input.of(attention.out), self._block_output, add=not config.changes_outputs),
        ]

    def new_sequence(self, *, dense: bool = False) -> PagedSequence:
        return PagedSequence(self, dense)

    def spare_bytes(self) -> int | None:
        limit = memory_limit()
        return None if limit is None else limit - self._host_bytes

    def _run(self, sequences: list[PagedSequence], tokens: np.ndarray, outputs: int) -> np.ndarray:
        config, attention, count = self.config, self._attention, len(tokens)
        lengths = {sequence: sequence.length for sequence in sequences}
        for index, sequence in enumerate(sequences):
            attention.positions[index], self._long[index] = lengths[sequence], sequence.long
            lengths[sequence] += 1
        tables = {sequence: sequence.page_table(length) for sequence, length in lengths.items()}
        attention.page_tables[:count] = [tables[sequence] for sequence in sequences]
        self._ids[:count] = tokens
        self._space.counts[[TOKENS, OUTPUTS, DENSE]] = count, outputs, sequences[0].dense
        if config.first_unthinned:
            self._space.unthinned[:count] = attention.positions[:count] == 0

        self._team.run(self._program, self.stage_seconds)
        logits = self._head.logits() if self._head else np.zeros((outputs, config.vocab_size), np.float32)

        tallies, traffic = self._space.take_counts(count)
        if self._world.size > 1:
            self._exchange.check()
            self._world.add_up(tallies)
            self._world.add_up(logits)
        bytes_each = int(traffic[BYTES]) // count  # of this rank, as `fixed_bytes` are
        for sequence, token, (dead_gates, routed, spared) in zip(sequences, tokens, tallies.tolist(), strict=True):
            sequence.tokens[sequence.length :] = [int(token)]
            sequence.advance(1, dead_gates, routed, bytes_each, spared)
        return logits
