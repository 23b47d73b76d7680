"""The CPU decoder. Prefill, decode and batches are one program, run on one or more tokens.

Prompts may have programs of their own: a graded model's read every plane, and last layers that only share a KV cache
take no token but the one that gets logits.
"""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from typing import Any, assert_never

import numpy as np

from castref_engine.checkpoint.base import Checkpoint
from castref_engine.checkpoint.castfile import layouts_of, stored_bytes
from castref_engine.checkpoint.formats import Matrix
from castref_engine.checkpoint.graded import GradedWeights
from castref_engine.config import SPARSE_ACTIVATIONS, ModelConfig
from castref_engine.cpu.feedforward import FeedForwardLaunches, describe, summed_gates
from castref_engine.cpu.graded.launches import GradedLaunches, for_prompt
from castref_engine.cpu.graded.matrix import on_cache_lines
from castref_engine.cpu.head import Head
from castref_engine.cpu.kernels.attention import HeadGates, gate_heads
from castref_engine.cpu.kernels.linear import Input, linear, total_scales
from castref_engine.cpu.kernels.matrix import Weights
from castref_engine.cpu.kernels.residual import Embedding, LayerEmbedding, Output, add_output, embed, gate_embedding
from castref_engine.cpu.kernels.workspace import BYTES, DENSE, NO_TRACE, OUTPUTS, TOKENS, Tracer, Workspace
from castref_engine.cpu.mixers import Mixers
from castref_engine.cpu.runtime.records import Rows, padded
from castref_engine.cpu.runtime.team import HostCall, Launch, Program, Team
from castref_engine.errors import check_choice, check_integer
from castref_engine.feedforward import FeedForwardWeights
from castref_engine.host import MAX_THREADS, default_threads, memory_limit, require_memory
from castref_engine.interface import Decoder
from castref_engine.kvcache import KV_DTYPES, PagedSequence
from castref_engine.memory import Arena
from castref_engine.operations import (
    AddOutput,
    Attend,
    BeginBlock,
    Buffer,
    FeedForward,
    GateEmbedding,
    GateHeads,
    Project,
    Recur,
    Sum,
    buffer_size,
    layer_operations,
)
from castref_engine.world import ALONE, World

_CHUNK = 64  # enough arithmetic for each weight to hide its reading; more would push activations out of L2
_GRADED_PROMPT_CHUNK = 256  # tokens that share the unpacking of every plane
_SCRATCH_BYTES = 128 << 20  # over all threads, beyond which chunks get shorter


def _held(arena: Arena, matrix: Matrix) -> Matrix:
    data = on_cache_lines(matrix.data) if isinstance(matrix, GradedWeights) else matrix.data
    return replace(matrix, data=arena.hold(data)[..., : matrix.data.shape[-1]])


def _keep_last_token(by_token: list[np.ndarray], counts: np.ndarray) -> None:
    """Make the rest of a pass one of its last token alone."""
    for values in by_token:
        values[0] = values[counts[TOKENS] - 1]
    counts[TOKENS] = 1


def _prompt_layers(config: ModelConfig) -> int:
    """The first so many layers take every token of a prompt. The rest leave nothing for later tokens.

    Where the work of a prompt's tokens is counted and depends on them, every layer takes them.
    """
    count = config.n_layers
    while config.layers[count - 1].mixer == "shared_kv":
        count -= 1
    sparse = config.thinned or config.experts or {config.activation, config.up_activation} & {*SPARSE_ACTIVATIONS}
    return config.n_layers if sparse and not config.graded else count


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

        mixed = max(own.query_size for own in config.layers)
        widest_input = max(config.d_model, mixed, config.gate_rank or 1, config.layer_embedding_dim or 1)
        widest_sum = max(
            config.d_model, config.layer_embedding_size, config.delta_net.value_dim if config.delta_net else 1
        )
        for spec in config.tensors.values():
            if spec.layer is not None and spec.orientation.transposed_runs and not config.graded:
                experts = config.layers[spec.layer].experts if spec.split else None
                widest_sum = max(widest_sum, summed_gates(spec.shape[0], experts))
        token_bytes = 4 * (2 * widest_input + max(widest_input, widest_sum))
        self.chunk = max(4, min(_CHUNK, _SCRATCH_BYTES // (threads * token_bytes)))
        self.full_depth_prompts = config.graded
        tallest = max(spec.shape[0] for spec in config.tensors.values())
        self._space = Workspace.allocate(
            threads, self.prompt_chunk, widest_input=widest_input, widest_sum=widest_sum, tallest=tallest
        )
        self._graded = None
        if config.depth_scale is not None:
            widest = max(widest_input, *(max(own.qkv_size, own.expert_units) for own in config.layers))
            active = config.experts.active if config.experts else 1
            self._graded = GradedLaunches(
                self._space, config.depth_scale, widest=widest, batch=self.chunk, active_experts=active
            )
        self._residual = Rows.zeros(self.prompt_chunk, config.d_model)
        self._ids = np.zeros(self.prompt_chunk, np.int32)
        self._buffers: dict[tuple[object, int], Rows] = {}
        self._mixers = Mixers(checkpoint, self._space, self.context, kv_dtype)
        self.cache_bytes, self.state_bytes = sum(self.cache_parts.values()), self._mixers.state_bytes
        self._block_output = Rows.zeros(self.prompt_chunk, config.d_model) if config.changes_outputs else self._residual
        summed, counts = self._block_output.data, self._space.counts
        self._all_reduce = HostCall("all-reduce", lambda: world.add_up(summed[: counts[TOKENS]]))
        embedding = checkpoint.matrix("embedding")
        self.fixed_bytes = 0
        self._ffn_launches: dict[ModelConfig, Callable[..., list[Launch]]] = {}  # which layers of one shape share
        arena, cut = Arena(), config.n_layers if trace else _prompt_layers(config)
        first = [*self._first_launches(checkpoint, embedding), *self._layer_launches(checkpoint, range(cut), arena)]
        rest = self._layer_launches(checkpoint, range(cut, config.n_layers), arena)
        self._head = None  # the first rank alone reads the head, and so its logits are everyone's
        if world.rank == 0:
            self._head = Head(checkpoint, embedding, self._space, self._residual, self.chunk, partial(self._trace, ""))
            self.fixed_bytes += self._head.fixed_bytes
            rest += self._head.launches
        self._program = Program(first + rest)
        self._prompt_programs = self._programs_for_prompts(first, rest, narrows=cut < config.n_layers)
        self._team = Team(threads)

    @property
    def prompt_chunk(self) -> int:
        return _GRADED_PROMPT_CHUNK if self.full_depth_prompts else self.chunk

    @property
    def cache_parts(self) -> dict[int, int]:
        return self._mixers.cache_parts

    def _programs_for_prompts(
        self, first: list[Launch | HostCall], rest: list[Launch | HostCall], *, narrows: bool
    ) -> list[Program]:
        """For a chunk that gives no logits, and for one that gives its last token's."""
        if self.full_depth_prompts:
            first, rest = ([each for launch in part for each in for_prompt(launch)] for part in (first, rest))
        if not narrows:
            return [Program(first + rest) if self.full_depth_prompts else self._program] * 2
        by_token = [rows.data for rows in (self._residual, *self._buffers.values())]
        by_token += [*self._mixers.by_token, self._space.exempt]
        narrow = HostCall("qkv", partial(_keep_last_token, by_token, self._space.counts))
        return [Program(first), Program([*first, narrow, *rest])]

    def _buffer(self, name: object, columns: int) -> Rows:
        """Rows that all layers share. Each width has its own, so that their padding stays zero."""
        if (name, columns) not in self._buffers:
            self._buffers[name, columns] = Rows.zeros(self.prompt_chunk, columns)
        return self._buffers[name, columns]

    def _first_launches(self, checkpoint: Checkpoint, embedding: Matrix) -> list[Launch]:
        config, mixers, ropes = self.config, self._mixers, self._mixers.ropes
        positions = checkpoint.read_float("positions").ravel() if config.learned_positions else None
        arguments = Embedding(
            self._space,
            self._ids,
            Weights.of(embedding),
            scales=total_scales(embedding, embedding.columns) * np.float32(config.embedding_scale),
            learned=config.learned_positions,
            by_position=padded(positions),
            residual=self._residual,
            positions=mixers.positions,
            long=mixers.long,
            rates=ropes.rates,
            gains=ropes.gains,
            columns=ropes.columns,
            pairs=len(ropes.gains),
            rotations=mixers.rotations,
        )
        if not config.layer_embedding_dim:
            return [Launch("qkv", embed, arguments)]
        table, projection = (checkpoint.matrix(name) for name in ("layer_embedding", "layer_projection"))
        rows, projected = (self._buffer(name, table.columns) for name in ("layer rows", "layer projections"))
        scales = total_scales(table, table.columns) * np.float32(config.layer_embedding_dim**0.5)
        of_layers = arguments._replace(
            embedding=Weights.of(table), scales=scales, learned=False, residual=rows, pairs=0
        )
        self._projection_gain = padded(checkpoint.read_float("layer_projection_norm"))
        self.fixed_bytes += projection.nbytes
        x = Input.of(self._residual).traced(self._trace("", "layer_projection_input", config.d_model))
        return [
            Launch("qkv", embed, arguments),
            Launch("layer_embedding", embed, of_layers),
            *linear("layer_embedding", self._space, x, projection, projected),
        ]

    def _layer_launches(self, checkpoint: Checkpoint, layers: range, arena: Arena) -> list[Launch | HostCall]:
        """What they read whatever the token is added to `fixed_bytes`."""
        config = self.config
        launches: list[Launch | HostCall] = []
        for layer in layers:
            parts: dict[str, Any] = {spec.part: checkpoint.read(spec.name) for spec in config.layer_tensors(layer)}
            for spec in config.layer_tensors(layer):
                if spec.is_matrix and not (spec.split and self._world.size > 1):  # a rank copies its own share
                    parts[spec.part] = _held(arena, parts[spec.part])
            launches += self._lowered(layer, parts)
        return launches

    def _lowered(self, layer: int, parts: dict[str, Any]) -> Iterator[Launch | HostCall]:
        """The launches of a layer's operations."""
        config, own, trace = self.config, self.config.layers[layer], partial(self._trace, f"layers.{layer}.")

        def rows(name: Buffer | Sum) -> Rows:
            if name in (Buffer.OUTPUT, Sum.RESIDUAL):
                return self._block_output if name is Buffer.OUTPUT else self._residual
            return self._buffer(name, buffer_size(own, name))

        for operation in layer_operations(config, layer):
            match operation:
                case BeginBlock(_, gain, bias):
                    block = Input.of(self._residual, parts.get(gain or ""), config.norm_eps, parts.get(bias or ""))
                case Project(source=source, target=target):
                    x = block if source is Buffer.NORMED else Input.of(rows(source))
                    yield from self._project(operation, parts, block, x, rows(target), trace)
                case Attend(kv_layer):
                    yield from self._mixers.attend(layer, kv_layer, parts, rows(Buffer.QKV), rows(Buffer.ATTENDED))
                case GateHeads():
                    gates = rows(Buffer.QKV).starting_at(own.qkv_rows[3].start)
                    yield Launch(
                        "attention", gate_heads, HeadGates(self._space, rows(Buffer.ATTENDED), gates, own.query_size)
                    )
                case Recur():
                    buffers = map(rows, (Buffer.QKV, Buffer.DELTA_GATES, Buffer.ATTENDED))
                    yield from self._mixers.recur(operation, parts, *buffers)
                case FeedForward():
                    yield from self._feed_forward(own, parts, block, trace)
                case GateEmbedding(start):
                    yield self._gate_embedding(rows(Buffer.EMBEDDING_GATES), start)
                case AddOutput(stage, gain, scale, added, total, adds, then):
                    y = Input.of(rows(added), parts.get(gain or ""), config.norm_eps)
                    factor = float(parts[then][0]) if then else 1.0
                    yield Launch(
                        stage, add_output, Output(self._space, y, config.d_model, scale, rows(total), adds, factor)
                    )
                case _:
                    assert_never(operation)

    def _gate_embedding(self, gates: Rows, start: int) -> Launch:
        """The projection lacks its scale of 1 / sqrt(D), which under a norm only changes the epsilon."""
        config, names = self.config, ("layer rows", "layer projections")
        rows, projected = (self._buffer(name, config.layer_embedding_size).starting_at(start) for name in names)
        eps, size = float(config.norm_eps * config.d_model), config.layer_embedding_dim or 0
        arguments = LayerEmbedding(self._space, gates, rows, projected, self._projection_gain, eps, size)
        return Launch("layer_embedding", gate_embedding, arguments)

    def _project(
        self, operation: Project, parts: dict[str, Any], block: Input, x: Input, out: Rows, trace: Tracer
    ) -> list[Launch]:
        matrix = parts[operation.matrix]
        x = x.traced(trace(operation.site, matrix.shape[not matrix.input_major]))
        options: dict[str, Any] = {"threshold": parts.get(operation.thresholds), "bias": parts.get(operation.bias)}
        options["add"] = out is self._residual
        options["tallied"] = 0 if self._world.rank else None  # every rank computes it, so the first alone counts it
        if self._graded is None or not isinstance(matrix, GradedWeights):
            self.fixed_bytes += 0 if matrix.input_major else matrix.nbytes
            return linear(operation.stage, self._space, x, matrix, out, **options)
        self.fixed_bytes += matrix.fixed_bytes
        depths = trace(f"{operation.matrix}_depths", matrix.shape[0])
        return self._graded.linear(operation.stage, block, x, matrix, out, depth_trace=depths, **options)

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

    def new_sequence(self, *, dense: bool = False) -> PagedSequence:
        return PagedSequence(self, dense)

    def spare_bytes(self) -> int:
        return memory_limit() - self._host_bytes

    def _run_prompt(self, sequence: PagedSequence, tokens: np.ndarray, outputs: int) -> np.ndarray:
        arguments = self._prompt_programs[outputs], [sequence] * len(tokens), tokens, outputs
        if not self.full_depth_prompts:
            return self._counted(*arguments)
        logits = self._forward(*arguments)
        self._world.add_up(logits)
        sequence.add_prompt(tokens.tolist())
        return logits

    def _run(self, sequences: list[PagedSequence], tokens: np.ndarray, outputs: int) -> np.ndarray:
        return self._counted(self._program, sequences, tokens, outputs)

    def _counted(
        self, program: Program, sequences: list[PagedSequence], tokens: np.ndarray, outputs: int
    ) -> np.ndarray:
        logits = self._forward(program, sequences, tokens, outputs)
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
        config, count = self.config, len(tokens)
        self._mixers.place(sequences)
        self._ids[:count] = tokens
        self._space.counts[[TOKENS, OUTPUTS, DENSE]] = count, outputs, sequences[0].dense
        if config.first_unthinned:
            self._space.exempt[:count] = self._mixers.positions[:count] == 0

        self._space.clear_tallies()  # here, since the pass before may have been interrupted
        for rows in self._traced.values():
            rows.data[:] = 0
        self._team.run(program, self.stage_seconds)
        logits = self._head.logits() if self._head else np.zeros((outputs, config.vocab_size), np.float32)

        if self.traces is not None:
            heights = {site: outputs if site.startswith("head") else count for site in self._traced}
            self.traces.append({site: rows.data[: heights[site]].copy() for site, rows in self._traced.items()})
        return logits
