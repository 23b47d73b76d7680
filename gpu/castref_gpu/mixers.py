"""The launches of attention and of DeltaNets, and where each layer lies in a sequence's cache or state."""

import itertools
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from castref_engine import rope
from castref_engine.checkpoint.base import Checkpoint
from castref_engine.checkpoint.formats import F32
from castref_engine.config import ModelConfig
from castref_engine.features import DeltaNet
from castref_engine.memory import ceil_div, round_up
from castref_engine.operations import Recur
from castref_gpu import tiling
from castref_gpu.launch import ANY_FORMAT, Launch
from castref_gpu.products import Pass
from castref_gpu.records import Array, Fields
from castref_gpu.runtime import Runtime

PAGE = 128  # positions, as in attention.cu
_DELTA_THREADS, _COLUMN_LANES = 256, 8  # `THREADS` and `LANES` of delta.cu
_MOST_UPDATES, _CONVOLVED_TOGETHER = 64, 8  # its largest tile, and its `RUN` in a prompt


class Batch(NamedTuple):
    """A pass's tokens."""

    tokens: int
    apart: bool  # whether each has its own sequence, or they follow each other in one
    splits: int = 1  # `Mixers.splits_for` the last of their positions


def _width(layer: ModelConfig) -> int:
    """Of a key or a value in the cache."""
    return round_up(layer.head_dim, 8)


class Mixers:
    def __init__(self, runtime: Runtime, checkpoint: Checkpoint, asked: Array) -> None:
        """``asked`` is where each pass has its `Token`s."""
        self._config, self._asked, config, xp = checkpoint.config, asked, checkpoint.config, runtime.xp
        self._cache_bits = 32 if checkpoint.format is F32 else 16
        sizes = [own.has_kv * own.n_kv_heads * 2 * _width(own) * self._cache_bits // 8 for own in config.layers]
        *self._cache_starts, self.cache_bytes = itertools.accumulate(sizes, initial=0)  # for one position
        self._splits = max(1, min(tiling.Tiling(runtime).threads // 32, runtime.multiprocessors // config.n_heads))
        self._arrived = xp.zeros((max(tiling.WIDTHS), config.n_heads), np.uint32)

        ropes = rope.Tables.of(config)
        self._runs, self._rotations = ropes.runs, xp.zeros((len(asked), ropes.columns.size), np.float32)
        tables = {name: xp.array(getattr(ropes, name)) for name in ("rates", "gains", "columns")}
        self.ropes: Fields = tables | {"pairs": len(ropes.gains), "rotations": self._rotations}  # as in begin.cu

        self._delta_threads = min(_DELTA_THREADS, runtime.max_threads)
        deltas = (own.delta_net for own in config.layers if own.is_delta and own.delta_net)
        self.state_bytes = 4 * sum(map(self._state_floats, deltas))

    def splits_for(self, position: int) -> int:
        """The blocks for each head of a decode step's attention. There are few sizes, since each needs a graph."""
        return 1 if position < PAGE else min(4, self._splits) if position < 4 * PAGE else self._splits

    def attend(
        self, run: Pass, batch: Batch, layer: int, source: int, vectors: Mapping[str, Array], qkv: Array, out: Array
    ) -> None:
        """``source`` is the layer whose keys and values it reads."""
        own, width = self._config.layers[layer], _width(self._config.layers[layer])
        threads = min(128, run.tiling.threads) if run.gemm else run.tiling.threads  # small blocks hide others' waits
        partials = None if run.gemm else run.scratch("attention", batch.tokens, own.n_heads, self._splits, width + 4)
        arguments = {
            "asked": self._asked,
            "tokens": batch.tokens,
            "qkv": qkv,
            "qkv_stride": qkv.shape[1],
            "value_start": own.value_rows.start,
            "rotations": self._rotations[:, self._runs[layer]],
            "rotations_stride": self._rotations.shape[1],
            "out": out,
            "out_stride": out.shape[1],
            "partials": partials,
            "arrived": self._arrived,
            "n_heads": own.n_heads,
            "n_kv_heads": own.n_kv_heads,
            "head_dim": own.head_dim,
            "layer_offset": PAGE * self._cache_starts[source],
            "window": self._config.window(layer),
            "query_gain": vectors.get("query_norm"),
            "key_gain": vectors.get("key_norm"),
            "normalise_values": own.value_norm,
            "eps": float(own.norm_eps),
            "query_scale": own.query_scale,
            **own.growth_fields,
            "cap": float(own.attention_cap or 0),
        }
        shared = 4 * (9 * width + threads // 32 * (width + 4) + 1)  # for `Heads` of attention.cu
        defines = (("CACHE_BITS", self._cache_bits), ("WIDTH", width), ("THREADS", threads))

        def add(*, write: bool, attend: bool, splits: int, launched: int) -> None:
            fields = arguments | {"write": write, "attend": attend, "splits": splits, "launched": launched}
            blocks = own.n_heads * launched * batch.tokens
            launch = Launch("attention.attention", ANY_FORMAT, blocks, threads, fields, shared, defines=defines)
            run.add(launch._replace(beside_ring=shared, sent=(out, partials)))

        together = batch.apart or batch.tokens == 1
        if own.has_kv and not together:  # tokens of one sequence read each other's keys
            add(write=True, attend=False, splits=1, launched=1)
        add(write=own.has_kv and together, attend=True, splits=1 if run.gemm else self._splits, launched=batch.splits)

    def recur(
        self,
        run: Pass,
        batch: Batch,
        operation: Recur,
        vectors: Mapping[str, Array],
        qkv: Array,
        gates: Array,
        out: Array,
    ) -> None:
        sizes, threads, length = operation.sizes, self._delta_threads, 1 if batch.apart else batch.tokens
        update_bytes = 4 * (2 * round_up(sizes.key_dim, 32) + threads // _COLUMN_LANES + 4)  # of `Update`
        together = _CONVOLVED_TOGETHER if run.gemm and length > 1 else 1
        room = run.runtime.max_shared // (together * update_bytes) * together
        tile = min(round_up(length, together), _MOST_UPDATES, room)
        arguments = {
            "asked": self._asked,
            "length": length,
            "tile": tile,
            "qkv": qkv,
            "qkv_stride": qkv.shape[1],
            "gates": gates,
            "gates_stride": gates.shape[1],
            "out": out,
            "out_stride": out.shape[1],
            "layer_offset": operation.place * self._state_floats(sizes),
            **{name: vectors[f"delta_{name}"] for name in ("convolution", "log_rate", "time_bias")},
            "gain": vectors["delta_norm"],
            "eps": float(self._config.norm_eps),
            "key_heads": sizes.key_heads,
            "value_heads": sizes.value_heads,
        }
        blocks = batch.tokens // length * self._strips(sizes)
        defines = (("KEY_DIM", sizes.key_dim), ("VALUE_DIM", sizes.value_dim), ("TAPS", sizes.taps))
        launch = Launch(
            "delta.recur",
            ANY_FORMAT,
            blocks,
            threads,
            arguments,
            defines=(*defines, ("RUN", together), ("THREADS", threads)),
        )
        run.add(launch._replace(shared=tile * update_bytes))
        run.add(launch._replace(kernel="delta.finish", blocks=batch.tokens * sizes.value_heads))

    def _strips(self, sizes: DeltaNet) -> int:
        """Of all the matrices of a layer's state."""
        return sizes.value_heads * ceil_div(sizes.value_dim, self._delta_threads // _COLUMN_LANES)

    def _state_floats(self, sizes: DeltaNet) -> int:
        """Of one layer, in whole lines."""
        strip = round_up(sizes.key_dim, 32) * self._delta_threads // _COLUMN_LANES
        return self._strips(sizes) * strip + round_up(sizes.taps * sizes.channels, 32)
