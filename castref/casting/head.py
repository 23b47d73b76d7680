"""Quantises a model's embedding and its head, and makes the low-bit head."""

from collections.abc import Iterator, Sequence

import numpy as np

from castref.casting.gptq import OUTPUTS_AT_ONCE, Hessian, join_rows, quantise_output_major
from castref.train.network.transformer import Network
from castref.train.ops.activations import Array
from castref_engine.checkpoint.base import Checkpoint, Tensor
from castref_engine.checkpoint.formats import GroupedFormat, Matrix
from castref_engine.tensors import Role
from castref_engine.world import World


def quantise_ends(
    network: Network, source: Checkpoint, result: Checkpoint, streams: Sequence[Array], damping: float, world: World
) -> dict[str, Tensor]:
    """The tensors in the formats of ``result``. ``streams`` are this rank's (N, D) residuals after the last layer."""
    config = result.config
    names = [spec.name for spec in config.tensors.values() if spec.role in (Role.EMBEDDING, Role.HEAD)]
    tensors: dict[str, Tensor] = {name: source.matrix(name).to(result.format_of(name)) for name in names}
    if not config.exact_rows:
        return tensors
    format, (mean_input, covariance) = result.format_of("rough_head"), _input_statistics(network, streams, world)
    assert isinstance(format, GroupedFormat)
    calibration = Hessian.of(network.ops, covariance, damping)
    return tensors | _low_bit_head(source.matrix(config.head_name), mean_input, calibration, format)


def _low_bit_head(
    head: Matrix, mean_input: np.ndarray, calibration: Hessian, format: GroupedFormat
) -> dict[str, Tensor]:
    """The head less its mean row, which moves all logits alike. A bias makes it exact for the mean input."""
    vocab_size, d_model = head.shape
    pieces = [slice(start, start + OUTPUTS_AT_ONCE) for start in range(0, vocab_size, OUTPUTS_AT_ONCE)]
    totals = [head.decode(rows).sum(axis=0, dtype=np.float64) for rows in pieces]
    mean_row = (np.sum(totals, axis=0) / vocab_size).astype(np.float32)
    stored, biases = [], []
    for rows in pieces:
        centred = head.decode(rows) - mean_row
        low_bit = quantise_output_major(centred, calibration, format)
        stored.append(low_bit.data)
        biases.append((centred - low_bit.decode()) @ mean_input)
    low_bit = Matrix(format, join_rows(stored), d_model)
    return {"rough_head": low_bit, "rough_head_bias": np.concatenate(biases), "head_mean": mean_row}


def _input_statistics(network: Network, streams: Sequence[Array], world: World) -> tuple[np.ndarray, Array]:
    """The mean of what the head reads, on the host, and the sums of the products of its deviations."""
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
    return ops.to_host(mean).astype(np.float32), covariance
