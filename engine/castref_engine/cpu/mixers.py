"""The launches of attention and of DeltaNets, and where each layer lies in a sequence's cache or state."""

from typing import Any

import numpy as np

from castref_engine import rope
from castref_engine.checkpoint.base import Checkpoint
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
from castref_engine.cpu.kernels.delta import Delta, convolve, recur, state_parts
from castref_engine.cpu.kernels.workspace import Workspace
from castref_engine.cpu.runtime.records import Packed, Rows, padded
from castref_engine.cpu.runtime.team import Launch
from castref_engine.kvcache import PAGE, PagedSequence, cache_formats
from castref_engine.memory import aligned_zeros, round_up
from castref_engine.operations import Recur


class Mixers:
    def __init__(self, checkpoint: Checkpoint, space: Workspace, context: int, kv_dtype: str) -> None:
        self._config, self._space, config, tokens = checkpoint.config, space, checkpoint.config, len(space.exempt)
        self.ropes = rope.Tables.of(config)
        self.rotations = Rows.zeros(tokens, self.ropes.columns.size)
        self.positions, self.long, self._page_tables, self._states = np.zeros((4, tokens), np.int64)
        group = max(own.n_heads // own.n_kv_heads for own in config.layers)
        widths = [round_up(own.head_dim, TILE_WIDTH) for own in config.layers]
        heads = (
            Heads(Rows.zeros(group, PAGE), Rows.zeros(group, max(widths)), aligned_zeros((group, 2)))
            for _ in space.partials
        )
        self._heads = Packed(*heads)

        self.cache_formats = cache_formats(checkpoint, kv_dtype)
        self.cache_parts: dict[int, int] = {}  # as `Decoder.cache_parts`
        self._places: dict[int, dict[str, int]] = {}  # for each layer with keys and values, its fields of `Attention`
        for layer, (own, width, format) in enumerate(zip(config.layers, widths, self.cache_formats, strict=True)):
            if own.has_kv:
                window, size = (
                    min(config.window(layer), context),
                    head_bytes(own.head_dim, width, ELEMENT_BYTES[format]),
                )
                before = self.cache_parts.get(window, 0)
                self.cache_parts[window] = before + own.n_kv_heads * size // PAGE
                place = {"window": window, "part": list(self.cache_parts).index(window), "layer_offset": PAGE * before}
                self._places[layer] = place | {"width": width, "head_bytes": size}
        self.state_bytes = sum(
            sum(state_parts(own.delta_net)) for own in config.layers if own.is_delta and own.delta_net
        )

    @property
    def by_token(self) -> list[np.ndarray]:
        """What attention knows of each token of a pass."""
        return [self.rotations.data, self.positions, self._page_tables]

    def place(self, sequences: list[PagedSequence]) -> None:
        """Prepare a pass in which each token is the next of its sequence."""
        lengths = {sequence: sequence.length for sequence in sequences}
        for index, sequence in enumerate(sequences):
            self.positions[index], self.long[index] = lengths[sequence], sequence.long
            lengths[sequence] += 1
        tables = {sequence: sequence.page_table(length) for sequence, length in lengths.items()}
        self._page_tables[: len(sequences)] = [tables[sequence] for sequence in sequences]
        if self.state_bytes:
            self._states[: len(sequences)] = [sequence.state().ctypes.data for sequence in sequences]

    def attend(self, layer: int, source: int, parts: dict[str, Any], qkv: Rows, out: Rows) -> list[Launch]:
        """``source`` is the layer whose keys and values it reads."""
        own, format = self._config.layers[layer], self.cache_formats[source]
        arguments = Attention(
            self._space,
            self._heads,
            qkv,
            out,
            self.rotations.starting_at(self.ropes.runs[layer].start),
            self.positions,
            self._page_tables,
            parts=len(self.cache_parts),
            normalise=own.qk_norm,
            query_gain=padded(parts.get("query_norm")),
            key_gain=padded(parts.get("key_norm")),
            stores=own.has_kv,
            value_start=own.value_rows.start - own.query_size,
            normalise_values=own.value_norm,
            value_gain=padded(np.ones(own.head_dim)),
            eps=float(own.norm_eps),
            query_scale=own.query_scale,
            cap=float(own.attention_cap or 0),
            n_heads=own.n_heads,
            n_kv_heads=own.n_kv_heads,
            head_dim=own.head_dim,
            element_bytes=ELEMENT_BYTES[format],
            product=cache_product(format),
            **own.growth_fields | self._places[source],
        )
        return [Launch("attention", kernel, arguments) for kernel in (rotate_and_store, attend)]

    def recur(self, operation: Recur, parts: dict[str, Any], qkv: Rows, gates: Rows, out: Rows) -> list[Launch]:
        sizes, (inputs, matrices) = operation.sizes, state_parts(operation.sizes)
        arguments = Delta(
            self._space,
            qkv,
            gates,
            out,
            self.positions,
            self._states,
            inputs_offset=operation.place * (inputs + matrices),
            matrices_offset=operation.place * (inputs + matrices) + inputs,
            convolution=padded(parts["delta_convolution"]),
            rates=padded(np.exp(parts["delta_log_rate"])),
            time_bias=padded(parts["delta_time_bias"]),
            query_gain=padded(np.full(sizes.key_dim, 1 / sizes.key_dim)),
            key_gain=padded(np.full(sizes.key_dim, sizes.key_dim**-0.5)),
            gain=padded(parts["delta_norm"]),
            eps=float(self._config.norm_eps),
            channels=sizes.channels,
            **vars(sizes),
        )
        return [Launch("delta_net", kernel, arguments) for kernel in (convolve, recur)]
