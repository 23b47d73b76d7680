"""The CPU decoder. Prefill, decode and batches are one program, run on one or more tokens.

A graded model has a second program for prompts, which reads every plane.
"""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from typing import Any, assert_never

import numpy as np

from castref_engine import rope
from castref_engine.checkpoint.base import Checkpoint
from castref_engine.checkpoint.castfile import layouts_of, stored_bytes
from castref_engine.checkpoint.formats import Matrix
from castref_engine.checkpoint.graded import GradedWeights
from castref_engine.config import ModelConfig
from castref_engine.cpu.feedforward import FeedForwardLaunches, describe, summed_gates
from castref_engine.cpu.graded.head import score_launch
from castref_engine.cpu.graded.launches import GradedLaunches, for_prompt
from castref_engine.cpu.graded.matrix import on_cache_lines
from castref_engine.cpu.kernels.attention import (
    ELEMENT_BYTES,
    TILE_WIDTH,
    Attention,
    Heads,
    attend,
    cache_product,
    head_bytes,
    rotate_and_store,
)
from castref_engine.cpu.kernels.head import Head
from castref_engine.cpu.kernels.linear import Input, linear, total_scales
from castref_engine.cpu.kernels.matrix import Weights
from castref_engine.cpu.kernels.residual import Embedding, Output, add_output, embed
from castref_engine.cpu.kernels.workspace import BYTES, DENSE, NO_TRACE, OUTPUTS, TOKENS, Tracer, Workspace
from castref_engine.cpu.runtime.records import Packed, Rows, padded
from castref_engine.cpu.runtime.team import HostCall, Launch, Program, Team
from castref_engine.errors import check_choice, check_integer
from castref_engine.feedforward import FeedForwardWeights
from castref_engine.host import MAX_THREADS, default_threads, memory_limit, require_memory
from castref_engine.interface import Decoder
from castref_engine.kvcache import KV_DTYPES, PAGE, PagedSequence, cache_formats
from castref_engine.memory import Arena, aligned_zeros, round_up
from castref_engine.operations import AddOutput, Attend, BeginBlock, Buffer, FeedForward, Project, layer_operations
from castref_engine.world import ALONE, World

_CHUNK = 64  # enough arithmetic for each weight to hide its reading; more would push activations out of L2
_GRADED_PROMPT_CHUNK = 256  # tokens that share the unpacking of every plane
_SCRATCH_BYTES = 128 << 20  # over all threads, beyond which chunks get shorter


def _held(arena: Arena, matrix: Matrix) -> Matrix:
    data = on_cache_lines(matrix.data) if isinstance(matrix, GradedWeights) else matrix.data
    return replace(matrix, data=arena.hold(data)[..., : matrix.data.shape[-1]])


class CpuDecoder(Decoder[PagedSequence]):
    device = "cpu"

    def __init__(
        self,
        checkpoint: Checkpoint,
        threads: int | None = None,
        context: int | None = None,
        world: World = ALONE,
        kv_dtype: str = "auto",
        trace: bool = False,
    ) -> None:
        """Ranks share the FFNs' units. Each must make the same calls, and gets the same results.

        With ``trace``, each pass adds to `traces` what its products read, after their thresholds: for every site, a
        (tokens, entries) array. The head's sites have rows only for the tokens that got logits.
        """
        super().__init__(checkpoint, context)
        check_choice("kv_dtype", kv_dtype, KV_DTYPES)
        config, self._world = self.config, world
        self.traces: list[dict[str, np.ndarray]] | None = [] if trace else None
        self._traced: dict[str, Rows] = {}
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
        for spec in config.tensors.values():
            if spec.layer is not None and spec.orientation.transposed_runs and not config.graded:
                experts = config.layers[spec.layer].experts if spec.split else None
                widest_sum = max(widest_sum, summed_gates(spec.shape[0], experts))
        token_bytes = 4 * (2 * widest_input + max(widest_input, widest_sum))
        self.chunk = max(4, min(_CHUNK, _SCRATCH_BYTES // (threads * token_bytes)))
        self.full_depth_prompts = config.graded
        tallest = max(shape[0] for shape in config.tensor_shapes().values())
        self._space = Workspace.allocate(
            threads, self.prompt_chunk, widest_input=widest_input, widest_sum=widest_sum, tallest=tallest
        )
        self._graded = None
        if config.depth_scale is not None:
            widest = max(
                config.d_model, config.qkv_size, config.gate_rank or 1, *(own.expert_units for own in config.layers)
            )
            active = config.experts.active if config.experts else 1
            self._graded = GradedLaunches(
                self._space, config.depth_scale, widest=widest, batch=self.chunk, active_experts=active
            )
        self._residual = Rows.zeros(self.prompt_chunk, config.d_model)
        self._ids, self._long = np.zeros(self.prompt_chunk, np.int32), np.zeros(self.prompt_chunk, np.int64)
        self._ropes = rope.Tables.of(config)
        self._cache_formats = cache_formats(checkpoint, kv_dtype)
        self._attention = self._attention_arguments()
        width = self._attention.width
        page_bytes = (head_bytes(config.head_dim, width, ELEMENT_BYTES[format]) for format in self._cache_formats)
        self._layer_bytes = [config.n_kv_heads * size // PAGE for size in page_bytes]  # of a position
        self.cache_bytes = sum(self._layer_bytes)
        self._block_output = Rows.zeros(self.prompt_chunk, config.d_model) if config.changes_outputs else self._residual
        summed, counts = self._block_output.data, self._space.counts
        self._all_reduce = HostCall("all-reduce", lambda: world.add_up(summed[: counts[TOKENS]]))
        embedding = checkpoint.matrix("embedding")
        self.fixed_bytes = 0
        self._ffn_launches: dict[ModelConfig, Callable[..., list[Launch]]] = {}  # which layers of one shape share
        launches = [self._first_launch(checkpoint, embedding), *self._layer_launches(checkpoint)]
        self._head = None  # the first rank alone reads the head, and so its logits are everyone's
        if world.rank == 0:
            self._head = Head(
                checkpoint, embedding, self._space, self._residual, self.chunk, partial(self._trace, ""), score_launch
            )
            self.fixed_bytes += self._head.fixed_bytes
            launches += self._head.launches
        self._program = Program(launches)
        if self.full_depth_prompts:
            self._prompt_program = Program([each for launch in launches for each in for_prompt(launch)])
        self._team = Team(threads)

    @property
    def prompt_chunk(self) -> int:
        return _GRADED_PROMPT_CHUNK if self.full_depth_prompts else self.chunk

    @property
    def cache_parts(self) -> dict[int, int]:
        return {window: self._bytes_in_part(window, len(self._windows)) for window in dict.fromkeys(self._windows)}

    def _bytes_in_part(self, window: int, layers: int) -> int:
        """A position's bytes in those of the first layers that have the window."""
        return sum(self._layer_bytes[layer] for layer in range(layers) if self._windows[layer] == window)

    def _attention_arguments(self) -> Attention:
        """What all layers share."""
        config = self.config
        group, width = config.n_heads // config.n_kv_heads, round_up(config.head_dim, TILE_WIDTH)
        heads = [
            Heads(Rows.zeros(group, PAGE), Rows.zeros(group, width), aligned_zeros((group, 2)))
            for _ in range(self.threads)
        ]
        return Attention(
            self._space,
            Packed(*heads),
            qkv=Rows.zeros(self.prompt_chunk, config.qkv_size),
            out=Rows.zeros(self.prompt_chunk, config.query_size),
            rotations=Rows.zeros(self.prompt_chunk, len(self._ropes.gains) * config.head_dim),
            positions=np.zeros(self.prompt_chunk, np.int64),
            page_tables=np.zeros(self.prompt_chunk, np.int64),
            parts=len(set(self._windows)),
            part=0,
            layer_offset=0,
            window=0,
            normalise=config.qk_norm,
            query_gain=padded(None),
            key_gain=padded(None),
            eps=float(config.norm_eps),
            query_scale=config.query_scale,
            **config.growth_fields,
            cap=float(config.attention_cap or 0),
            n_heads=config.n_heads,
            n_kv_heads=config.n_kv_heads,
            head_dim=config.head_dim,
            width=width,
            element_bytes=0,
            head_bytes=0,
            product=0,
        )

    def _first_launch(self, checkpoint: Checkpoint, embedding: Matrix) -> Launch:
        config, positions = self.config, None
        if config.learned_positions:
            positions = checkpoint.read_float("positions").ravel()
        arguments = Embedding(
            self._space,
            self._ids,
            Weights.of(embedding),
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
        return Launch("qkv", embed, arguments)

    def _layer_launches(self, checkpoint: Checkpoint) -> list[Launch | HostCall]:
        """The launches of every layer. What they read whatever the token is added to `fixed_bytes`."""
        config, arena = self.config, Arena()
        launches: list[Launch | HostCall] = []
        for layer in range(config.n_layers):
            parts: dict[str, Any] = {spec.part: checkpoint.read(spec.name) for spec in config.layer_tensors(layer)}
            for spec in config.layer_tensors(layer):
                if spec.is_matrix and not (spec.split and self._world.size > 1):  # a rank copies its own share
                    parts[spec.part] = _held(arena, parts[spec.part])
            launches += self._lowered(layer, parts)
        return launches

    def _lowered(self, layer: int, parts: dict[str, Any]) -> Iterator[Launch | HostCall]:
        """The launches of a layer's operations."""
        trace = partial(self._trace, f"layers.{layer}.")
        for operation in layer_operations(self.config, layer):
            match operation:
                case BeginBlock(_, gain, bias):
                    block = Input.of(self._residual, parts[gain], self.config.norm_eps, parts.get(bias or ""))
                case Project():
                    yield from self._project(operation, parts, block, trace)
                case Attend():
                    attention = self._layer_attention(layer, parts)
                    yield from (Launch("attention", kernel, attention) for kernel in (rotate_and_store, attend))
                case FeedForward(own):
                    yield from self._feed_forward(own, parts, block, trace)
                case AddOutput(stage, gain, scale):
                    y = Input.of(self._block_output, parts.get(gain or ""), self.config.norm_eps)
                    yield Launch(stage, add_output, Output(self._space, y, self.config.d_model, scale, self._residual))
                case _:
                    assert_never(operation)

    def _project(self, operation: Project, parts: dict[str, Any], block: Input, trace: Tracer) -> list[Launch]:
        name, matrix = operation.matrix, parts[operation.matrix]
        buffers = {
            Buffer.QKV: self._attention.qkv,
            Buffer.ATTENDED: self._attention.out,
            Buffer.OUTPUT: self._block_output,
        }
        x = block if operation.source is Buffer.NORMED else Input.of(buffers[operation.source])
        x, out = x.traced(trace(operation.site, matrix.shape[not matrix.input_major])), buffers[operation.target]
        options: dict[str, Any] = {"threshold": parts.get(operation.thresholds), "bias": parts.get(operation.bias)}
        options["add"] = out is self._residual
        options["tallied"] = 0 if self._world.rank else None  # every rank computes it, so the first alone counts it
        if self._graded is None:
            self.fixed_bytes += 0 if matrix.input_major else matrix.nbytes
            return linear(name, self._space, x, matrix, out, **options)
        self.fixed_bytes += matrix.fixed_bytes
        depths = trace(f"{name}_depths", matrix.shape[0])
        return self._graded.linear(name, block, x, matrix, out, depth_trace=depths, **options)

    def _feed_forward(
        self, own: ModelConfig, parts: dict[str, Any], x: Input, trace: Tracer
    ) -> list[Launch | HostCall]:
        ffn = FeedForwardWeights.read(own, parts.__getitem__).share(self._world)
        if own not in self._ffn_launches:
            self._ffn_launches[own] = (
                self._graded.feed_forward if self._graded else FeedForwardLaunches(self._space, ffn)
            )
        launches = self._ffn_launches[own](ffn, x, self._block_output, trace, add=self._block_output is self._residual)
        self.fixed_bytes += ffn.gate_bytes + sum(m.fixed_bytes for m in ffn.matrices if isinstance(m, GradedWeights))
        return [*launches, self._all_reduce] if self._world.size > 1 else [*launches]

    def _trace(self, prefix: str, site: str, columns: int) -> Rows:
        if self.traces is None:
            return NO_TRACE
        return self._traced.setdefault(prefix + site, Rows(np.zeros((self.prompt_chunk, columns), np.float32), columns))

    def _layer_attention(self, layer: int, parts: dict[str, Any]) -> Attention:
        config, rotations = self.config, self._attention.rotations
        window, format = self._windows[layer], self._cache_formats[layer]
        return self._attention._replace(
            rotations=Rows(rotations.data[:, self._ropes.kinds[layer] * config.head_dim :], rotations.stride),
            part=list(self.cache_parts).index(window),
            layer_offset=PAGE * self._bytes_in_part(window, layer),
            element_bytes=ELEMENT_BYTES[format],
            head_bytes=PAGE * self._layer_bytes[layer] // config.n_kv_heads,
            product=cache_product(format),
            window=window,
            query_gain=padded(parts.get("query_norm")),
            key_gain=padded(parts.get("key_norm")),
        )

    def new_sequence(self, *, dense: bool = False) -> PagedSequence:
        return PagedSequence(self, dense)

    def spare_bytes(self) -> int:
        return memory_limit() - self._host_bytes

    def _run_prompt(self, sequence: PagedSequence, tokens: np.ndarray, outputs: int) -> np.ndarray:
        if not self.full_depth_prompts:
            return super()._run_prompt(sequence, tokens, outputs)
        logits = self._forward(self._prompt_program, [sequence] * len(tokens), tokens, outputs)
        self._world.add_up(logits)
        sequence.add_prompt(tokens.tolist())
        return logits

    def _run(self, sequences: list[PagedSequence], tokens: np.ndarray, outputs: int) -> np.ndarray:
        logits = self._forward(self._program, sequences, tokens, outputs)
        tallies, traffic = self._space.summed_tallies(len(tokens))
        if self._world.size > 1:
            self._world.add_up(tallies)
            self._world.add_up(logits)
        bytes_each = int(traffic[BYTES]) // len(tokens)  # of this rank, as `fixed_bytes` are
        for sequence, token, (dead_gates, routed, skipped, planes) in zip(
            sequences, tokens, tallies.tolist(), strict=True
        ):
            sequence.tokens[sequence.length :] = [int(token)]
            sequence.advance(1, dead_gates, routed, bytes_each, skipped, planes)
        return logits

    def _forward(
        self, program: Program, sequences: list[PagedSequence], tokens: np.ndarray, outputs: int
    ) -> np.ndarray:
        """Returns this rank's logits."""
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
            self._space.exempt[:count] = attention.positions[:count] == 0

        self._space.clear_tallies()  # here, since the pass before may have been interrupted
        for rows in self._traced.values():
            rows.data[:] = 0
        self._team.run(program, self.stage_seconds)
        logits = self._head.logits() if self._head else np.zeros((outputs, config.vocab_size), np.float32)

        if self.traces is not None:
            heights = {site: outputs if site.startswith("head") else count for site in self._traced}
            self.traces.append({site: rows.data[: heights[site]].copy() for site, rows in self._traced.items()})
        return logits
