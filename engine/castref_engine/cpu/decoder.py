"""The CPU decoder. Prefill, decode and batches are one program, run on one or more tokens."""

from typing import Any

import numpy as np

from castref_engine import rope
from castref_engine.checkpoint.base import Checkpoint
from castref_engine.checkpoint.castfile import layouts_of, stored_bytes
from castref_engine.checkpoint.formats import BF16, F32
from castref_engine.cpu.kernels.attention import Attention, Heads, attend, rotate_and_store
from castref_engine.cpu.kernels.exchange import Exchange
from castref_engine.cpu.kernels.matrix import MIX_WIDTH, mix_kernel
from castref_engine.cpu.kernels.project import Input
from castref_engine.cpu.kernels.workspace import OUTPUTS, TOKENS, Workspace
from castref_engine.cpu.runtime.records import Packed, Rows, padded
from castref_engine.cpu.runtime.team import Step, Team
from castref_engine.cpu.steps import FeedForwardSteps, describe, programs, projection
from castref_engine.errors import check_integer
from castref_engine.feedforward import FeedForwardWeights
from castref_engine.host import MAX_THREADS, default_threads, require_memory
from castref_engine.interface import Decoder
from castref_engine.kvcache import PAGE, PagedSequence
from castref_engine.memory import aligned_zeros, round_up
from castref_engine.world import ALONE, World

_CHUNK = 64  # enough arithmetic for each weight to hide its reading; more would push activations out of L2
_SCRATCH_BYTES = 128 << 20  # over all threads, beyond which chunks get shorter


class CpuDecoder(Decoder[PagedSequence]):
    device = "cpu"

    def __init__(
        self, checkpoint: Checkpoint, threads: int | None = None, context: int | None = None, world: World = ALONE
    ) -> None:
        """Ranks share the FFNs' units. Each must make the same calls, and gets the same results."""
        super().__init__(checkpoint, context)
        config, self._world = self.config, world
        shared = sum(layout.nbytes for name, layout in layouts_of(checkpoint).items() if config.tensors[name].split)
        own_bytes = stored_bytes(checkpoint) - shared + shared // world.size
        require_memory("the model", own_bytes * world.local_size)
        if threads is None:
            threads = min(default_threads(own_bytes), world.cores())
        check_integer("threads", threads, 1, MAX_THREADS)
        self.threads = threads
        self.description = describe(threads) + f" on each of {world.size} ranks" * (world.size > 1)

        rank = config.gate_rank or 1
        widest = max(config.d_model, config.query_size, rank)
        self.chunk = max(4, min(_CHUNK, _SCRATCH_BYTES // (threads * 12 * widest)))
        tallest = max(shape[0] for shape in config.tensor_shapes().values())
        self._space = Workspace.allocate(
            threads, self.chunk, d_model=config.d_model, widest=widest, rank=rank, tallest=tallest
        )
        self._residual = Rows.zeros(self.chunk, config.d_model)
        self._logits = Rows.zeros(self.chunk, config.vocab_size)
        self._rates = rope.frequencies(config)
        self._attention = self._attention_arguments(checkpoint)
        residual, counts = self._residual.data, self._space.counts
        self._exchange = Exchange(lambda: world.add_up(residual[: counts[TOKENS]]))
        self._programs = programs(self._steps(checkpoint))
        self._team = Team(threads)

    def _attention_arguments(self, checkpoint: Checkpoint) -> Attention:
        config, format = self.config, F32 if checkpoint.format is F32 else BF16
        group, width = config.n_heads // config.n_kv_heads, round_up(config.head_dim, MIX_WIDTH)
        self.cache_bytes = config.n_layers * config.n_kv_heads * (config.head_dim + width) * format.dtype.itemsize
        heads = [
            Heads(Rows.zeros(group, PAGE), Rows.zeros(group, width), aligned_zeros((group, 2)))
            for _ in range(self.threads)
        ]
        return Attention(
            self._space,
            Packed(*heads),
            qkv=Rows.zeros(self.chunk, config.qkv_size),
            out=Rows.zeros(self.chunk, config.query_size),
            rotations=Rows.zeros(self.chunk, config.head_dim),
            positions=np.zeros(self.chunk, np.int64),
            page_tables=np.zeros(self.chunk, np.int64),
            layer_offset=0,
            window=0,
            normalise=config.qk_norm,
            query_gain=padded(None),
            key_gain=padded(None),
            eps=float(config.norm_eps),
            n_heads=config.n_heads,
            n_kv_heads=config.n_kv_heads,
            head_dim=config.head_dim,
            width=width,
            element_bytes=format.dtype.itemsize,
            mix=mix_kernel(format.name),
        )

    def _steps(self, checkpoint: Checkpoint) -> list[Step]:
        config, space, residual = self.config, self._space, self._residual
        delta, ffn_steps = Rows.zeros(self.chunk, config.d_model), None
        read: Any = checkpoint.read

        def normed(gain: np.ndarray) -> Input:
            return Input.of(residual, gain, config.norm_eps)

        self._embedding = read("embedding")
        head = self._embedding if config.tied_embeddings or self._world.rank else read("head")
        self.fixed_bytes, steps = head.nbytes, []
        for layer in range(config.n_layers):
            parts = {spec.part: read(spec.name) for spec in config.layer_tensors(layer)}
            ffn = FeedForwardWeights.read(config, parts.__getitem__).share(self._world)
            ffn_steps = ffn_steps or FeedForwardSteps(space, ffn)
            attention = self._attention._replace(
                layer_offset=PAGE * self.cache_bytes // config.n_layers * layer,
                window=config.window(layer),
                query_gain=padded(parts.get("query_norm")),
                key_gain=padded(parts.get("key_norm")),
            )
            x = normed(parts["attention_norm"])
            mixed = Input.of(attention.out)
            out_bias = parts.get("attention_out_bias")
            steps += [
                projection("qkv", space, x, parts["qkv"], attention.qkv, bias=parts.get("qkv_bias")),
                Step("attention", rotate_and_store, attention),
                Step("attention", attend, attention),
                projection("attention_out", space, mixed, parts["attention_out"], delta, residual, bias=out_bias),
                *ffn_steps(ffn, normed(parts["ffn_norm"]), residual),
                *[self._exchange.step] * (self._world.size > 1),
            ]
            self.fixed_bytes += parts["qkv"].nbytes + parts["attention_out"].nbytes + ffn.gate_bytes
            self._row_bytes = ffn.up.nbytes // ffn.up.shape[0]
        if self._world.rank:  # the first rank alone reads the head, and so its logits are everyone's
            return steps
        return [*steps, projection("head", space, normed(read("final_norm")), head, self._logits, count=OUTPUTS)]

    def new_sequence(self, *, dense: bool = False) -> PagedSequence:
        return PagedSequence(self, dense)

    def _run(self, sequences: list[PagedSequence], tokens: np.ndarray, outputs: int) -> np.ndarray:
        config, attention, count = self.config, self._attention, len(tokens)
        lengths = {sequence: sequence.length for sequence in sequences}
        for index, sequence in enumerate(sequences):
            attention.positions[index] = lengths[sequence]
            lengths[sequence] += 1
        tables = {sequence: sequence.page_table(length) for sequence, length in lengths.items()}
        attention.page_tables[:count] = [tables[sequence] for sequence in sequences]
        rotations = rope.rotations(self._rates, attention.positions[:count], config.rope_gain)
        attention.rotations.data[:count, : config.head_dim] = rotations
        self._residual.data[:count, : config.d_model] = self._embedding.decode(tokens)
        self._space.counts[[TOKENS, OUTPUTS]] = count, outputs

        self._team.run(self._programs[sequences[0].dense], self.stage_seconds)

        counts, logits = self._space.take_counts(count), self._logits.data[:outputs, : config.vocab_size].copy()
        if self._world.size > 1:
            self._exchange.check()
            for array in (*counts, logits):
                self._world.add_up(array)
        dead, routed, rows_read = counts
        ffn_bytes = int(rows_read.sum() + routed.sum()) * self._row_bytes // count
        for sequence, dead_gates, units in zip(sequences, dead.tolist(), routed.tolist(), strict=True):
            sequence.advance(1, dead_gates, units, ffn_bytes)
        return logits
