"""Random weights with a chosen sparsity, for timing shapes that no cast model has. They compute nothing useful."""

import math
from collections.abc import Iterator
from dataclasses import replace
from statistics import NormalDist

import numpy as np

from castref import flops
from castref_engine.checkpoint.base import Checkpoint, Tensor
from castref_engine.checkpoint.formats import Matrix, WeightFormat
from castref_engine.config import ModelConfig
from castref_engine.errors import CastrefError, check_choice, check_integer, check_number
from castref_engine.memory import aligned_zeros
from castref_engine.tensors import Role, TensorSpec

SHAPES = {
    "135M": ModelConfig(49152, 576, 1536, 30, 9, 3, 64, 8192),
    "360M": ModelConfig(49152, 960, 2560, 32, 15, 5, 64, 8192),
    "1.7B": ModelConfig(49152, 2048, 8192, 24, 32, 32, 64, 8192),
    "7B": ModelConfig(32000, 4096, 11008, 32, 32, 32, 128, 8192, tied_embeddings=False),
}
_DISTINCT_ROWS = 509  # of matrices whose values do not decide which rows are read
_DISTINCT_GATES = 16_381


def with_gate(config: ModelConfig, gate: str, rank: int | None, up_activation: str | None) -> ModelConfig:
    """The shape with a sparse gate. A LoPA layer is widened to the standard one's parameters."""
    check_choice("gate", gate, ("standard", "lopa"))
    config = replace(config, activation="rs+", up_activation=up_activation)
    if gate == "standard":
        if rank is not None:
            raise CastrefError("a rank belongs to the gate lopa")
        return config
    rank = max(1, config.d_model // 8) if rank is None else rank
    check_integer("rank", rank, 1, min(config.d_model, config.d_ff))
    return replace(config, gate_rank=rank, d_ff=flops.lopa_width(config.d_model, config.d_ff, rank))


def _gate_quantile(config: ModelConfig, sparsity: float) -> float:
    """For inputs of unit variance, a gate is normal with variance 1, or 2 with LoPA's G x."""
    return NormalDist(0, math.sqrt(2 if config.gate_rank else 1)).inv_cdf(min(max(sparsity, 1e-9), 1 - 1e-9))


def inputs(config: ModelConfig, sparsity: float) -> Iterator[np.ndarray]:
    """Ever new (1, D) inputs. A threshold cannot be negative, so under a half their mean lifts the gates."""
    random, lift = np.random.default_rng(1), max(0.0, -_gate_quantile(config, sparsity))
    while True:
        x = random.standard_normal((1, config.d_model), np.float32)
        yield (x - x.mean()) / (x.std() or 1) + lift


def checkpoint(config: ModelConfig, format: WeightFormat, sparsity: float) -> Checkpoint:
    """Every layer has the same rows in another order, in memory of its own."""
    check_number("sparsity", sparsity, 0, 1)
    random = np.random.default_rng(0)
    pools: dict[str, np.ndarray] = {}

    def pool(spec: TensorSpec) -> np.ndarray:
        rows, columns = spec.shape
        distinct = _DISTINCT_GATES if spec.role is Role.GATE else _DISTINCT_ROWS
        values = random.standard_normal((min(rows, distinct), columns), np.float32)
        if spec.part in ("gate", "gate_v"):  # so that an input's mean reaches each gate with a weight of one
            values -= values.mean(axis=1, keepdims=True) - (spec.part == "gate") / math.sqrt(columns)
        # Small outputs leave the residual stream near the embedding, and so different for each token.
        size = 0.1 if spec.kind.writes_residual else 1
        scale = 1 if spec.role is Role.EMBEDDING else size / math.sqrt(columns)
        return result.format_of(spec.name).encode(values * np.float32(scale))

    def source(name: str) -> Tensor:
        spec = config.tensors[name]
        if not spec.is_matrix:
            value = max(0.0, _gate_quantile(config, sparsity)) if spec.role is Role.THRESHOLD else 1
            return np.full(spec.shape, value, np.float32)
        if spec.part not in pools:
            pools[spec.part] = pool(spec)
        rows = pools[spec.part]
        data = aligned_zeros((spec.shape[0], rows.shape[1]), rows.dtype)
        np.take(rows, random.permutation(spec.shape[0]), axis=0, out=data, mode="wrap")
        return Matrix(result.format_of(name), data, spec.shape[1])

    result = Checkpoint(config, format, source)
    return result
