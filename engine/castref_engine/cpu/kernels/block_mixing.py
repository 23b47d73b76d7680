"""The sum of a block of rows for many tokens, with the bits that `blocks.spread_block` gives each."""

from __future__ import annotations

from castref_engine.checkpoint.formats import ROW_BLOCK
from castref_engine.cpu.kernels.blocks import QUADS, ROUNDED_VECTORS, Block, Prefetcher
from castref_engine.cpu.kernels.codecs import NIBBLE_CODECS
from castref_engine.cpu.simd.primitive import Address, primitive
from castref_engine.cpu.simd.vectors import I32, Emitter, Value

_ROUNDED_TOKENS = 6  # that are rounded before any is used, so that their divisions overlap


@primitive
def mix_block(
    e: Emitter,
    format: str,
    rows: Address,
    count: Value,
    columns: Value,
    factors: Address,
    factor_stride: Value,
    tokens: Value,
    out: Address,
    out_stride: Value,
    panel: Address,
    coming: Address,
    depth: Value,
    span: Value,
) -> None:
    """`spread_block` for many tokens. Each chunk's codes are interleaved once, into the panel."""
    codec, size = NIBBLE_CODECS[format], e.target.vector_bytes
    block, scales = Block(e, codec, rows, count, columns), e.stack_vectors(ROW_BLOCK)
    rounded, rounded_bytes = e.stack_vectors(_ROUNDED_TOKENS * ROUNDED_VECTORS), ROUNDED_VECTORS * size
    tall = e.target.registers // codec.planes - 1  # the tokens whose sums the registers have room for
    turns = ((columns - 1) // block.chunk_columns + 1) * tokens + (columns - 1) // block.step_columns + 1
    prefetcher = Prefetcher(e, coming, depth, span, turns)

    def places(within: Value, quad: Value) -> list[Value]:
        first = panel + (within // block.step_columns * QUADS + quad) * (codec.planes * size)
        return [first + index * size for index in range(codec.planes)]

    def add_tile(chunk: Value, width: Value, first: Value, token: Value, height: int) -> None:
        own = [rounded + (token + i) * rounded_bytes for i in range(height)]
        with e.loop(width, block.step_columns, unroll=False) as within:
            outs = [out + (first + token + i) * out_stride + (chunk + within) * 4 for i in range(height)]
            block.add_step(lambda quad: [e.load(place, I32) for place in places(within, quad)], within, own, outs)

    with e.loop(columns, block.chunk_columns) as chunk:
        stop = columns.minimum(chunk + block.chunk_columns)
        with e.loop(count) as index:
            e.store(scales + index * size, block.scales(chunk, index))
        for step in codec.steps(e, stop, chunk):
            prefetcher.take_turn()
            with e.loop(block.quads, unroll=False) as quad:
                for place, vector in zip(places(step.column - chunk, quad), block.codes(step, quad), strict=True):
                    e.store(place, vector)
        with e.loop(tokens, _ROUNDED_TOKENS) as first:
            held = (tokens - first).minimum(e.integer(_ROUNDED_TOKENS))
            with e.loop(held, unroll=False) as token:
                prefetcher.take_turn()
                own_factors = factors + (first + token) * factor_stride
                block.round_factors(own_factors, lambda i: e.load(scales + i * size), rounded + token * rounded_bytes)
            with e.loop(held // tall * tall, tall, unroll=False) as token:
                add_tile(chunk, stop - chunk, first, token, tall)
            if tall > 1:
                with e.loop(held, 1, held // tall * tall, unroll=False) as token:
                    add_tile(chunk, stop - chunk, first, token, 1)
