"""Quantises a model's embedding and its head, and makes the low-bit head."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from castref.casting.gptq import OUTPUTS_AT_ONCE, Hessian, join_rows, quantise_output_major
from castref.train.network.transformer import Network
from castref.train.ops.activations import Array
from castref_engine.arrays import beside, on_host, row_pieces
from castref_engine.checkpoint.base import Checkpoint, Tensor
from castref_engine.checkpoint.formats import GroupedFormat, Matrix, WeightFormat
from castref_engine.memory import aligned_zeros
from castref_engine.world import World

_VALUES_AT_ONCE = 1 << 24
_SHARED_VARIANCE = 0.02  # of the mean column's, for every column: one that the text hardly moved still matters


def quantise_ends(
    network: Network, source: Checkpoint, result: Checkpoint, streams: Sequence[Array], damping: float, world: World
) -> dict[str, Tensor]:
    """The tensors in the formats of ``result``. ``streams`` are this rank's (N, D) residuals after the last layer."""
    config, ops = result.config, network.ops
    names = [spec.name for spec in config.tensors.values() if spec.is_end and spec.quantised]
    tensors: dict[str, Tensor] = {name: _converted(source, name, result.format_of(name), ops.xp) for name in names}
    if not config.exact_rows:
        return tensors
    format, (mean_input, covariance) = result.format_of("rough_head"), _input_statistics(network, streams, world)
    head = source.matrix(config.head_name, ops.xp)
    if isinstance(format, GroupedFormat):
        hessian = Hessian.of(ops, covariance, damping)
        return tensors | _low_bit_head(head, mean_input, lambda rows: quantise_output_major(ops, rows, hessian, format))
    scales = _plane_scales(head, ops.to_host(covariance).diagonal())
    return tensors | _low_bit_head(
        head, mean_input, lambda rows: Matrix(format, format.encode(rows / beside(rows, scales)), len(scales), scales)
    )


def _converted(source: Checkpoint, name: str, format: WeightFormat, xp: Any) -> Matrix:
    """On the host. A table that can be read in pieces is never held whole in its source's format."""
    if not source.reads_rows(name):
        return source.matrix(name, xp).to(format).on(np)
    height, columns = source.config.tensors[name].shape
    data = aligned_zeros((height, format.width(columns)), format.dtype)
    for rows in row_pieces(np, height, columns, _VALUES_AT_ONCE):
        data[rows] = source.rows(name, np.arange(height)[rows]).on(xp).to(format).on(np).data
    return Matrix(format, data, columns)


def _plane_scales(head: Matrix, variances: np.ndarray) -> np.ndarray:
    """The rotation spreads the error evenly over the scaled columns. These scales make it cost the logits least."""
    sizes = on_host(head.decode(slice(None, None, max(1, head.shape[0] // OUTPUTS_AT_ONCE))).var(axis=0))
    sizes, variances = (each + _SHARED_VARIANCE * each.mean() + 1e-20 for each in (sizes, variances))
    signs = np.random.default_rng(0).choice([-1, 1], head.columns)
    return (signs * (sizes / sizes.mean() * (variances.mean() / variances)) ** 0.25).astype(np.float32)


def _low_bit_head(head: Matrix, mean_input: Array, quantise: Callable[[Array], Matrix]) -> dict[str, Tensor]:
    """The head less its mean row, which moves all logits alike. A bias makes it exact for the mean input."""
    vocab_size = head.shape[0]
    pieces = [slice(start, start + OUTPUTS_AT_ONCE) for start in range(0, vocab_size, OUTPUTS_AT_ONCE)]
    totals = [on_host(head.decode(rows).sum(axis=0, dtype=np.float64)) for rows in pieces]
    mean_row = (np.sum(totals, axis=0) / vocab_size).astype(np.float32)
    stored, biases = [], []
    for rows in pieces:
        centred = head.decode(rows) - beside(head.data, mean_row)
        low_bit = quantise(centred)
        stored.append(on_host(low_bit.data))
        biases.append(on_host((centred - low_bit.decode()) @ mean_input))
    low_bit = replace(low_bit, data=join_rows(stored))
    return {"rough_head": low_bit, "rough_head_bias": np.concatenate(biases), "head_mean": mean_row}


def _input_statistics(network: Network, streams: Sequence[Array], world: World) -> tuple[Array, Array]:
    """The mean of what the head reads, and the sums of the products of its deviations."""
    ops, size = network.ops, network.config.d_model

    def inputs() -> Iterator[Array]:
        return (ops.wide(network.final_norm(x)) for x in streams)

    sums, covariance = ops.xp.zeros(size, ops.dtype), ops.xp.zeros((size, size), ops.dtype)
    for x in inputs():
        sums += x.sum(axis=0)
    world.add_up(sums)
    mean = sums / sum(world.gather(sum(map(len, streams))))
    for x in inputs():
        x = ops.operand(x - mean)
        ops.matmul(x.T, x, covariance)
    world.add_up(covariance)
    return mean.astype(np.float32), covariance
