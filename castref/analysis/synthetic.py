"""Random weights with a chosen sparsity or density, for timing shapes that no cast has. They compute nothing useful."""

import math
from collections.abc import Iterator
from dataclasses import replace
from statistics import NormalDist

import numpy as np

from castref import ffn, flops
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
_EXACT_ROWS = 512
# A sparsified model's qkv is so much larger. Each head then takes about one position's value, so that the size of
# attention's output, and with it the share that site O leaves, hardly depends on the length of the text.
_SHARPNESS = 4.0
_ATTENDED_SIZE = 0.9  # of that output, as a share of a value's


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
    """Ever new (1, D) inputs. A threshold cannot be negative, so under a half their mean raises the gates."""
    random, mean = np.random.default_rng(1), max(0.0, -_gate_quantile(config, sparsity))
    while True:
        x = random.standard_normal((1, config.d_model), np.float32)
        yield (x - x.mean()) / (x.std() or 1) + mean


def checkpoint(config: ModelConfig, format: WeightFormat, sparsity: float) -> Checkpoint:
    """A model whose sparse activation leaves about that share of its gates dead."""
    check_number("sparsity", sparsity, 0, 1)
    return _random_checkpoint(config, format, {"threshold": max(0.0, _gate_quantile(config, sparsity))})


def thinned_checkpoint(shape: ModelConfig, format: WeightFormat, read: float) -> Checkpoint:
    """A model with all the parts of a light cast, at about the density ``read``."""
    check_number("a synthetic model's read", read, 0.05, 1)
    config = replace(
        shape,
        activation="silu",
        qkv_bias=True,
        attention_out_bias=True,
        ffn_bias=True,
        thinned=True,
        first_unthinned=True,
        exact_rows=min(_EXACT_ROWS, shape.vocab_size),
    )
    return _random_checkpoint(config, format, {"threshold": 0.0, **_site_thresholds(read)})


def _site_thresholds(read: float) -> dict[str, float]:
    """Thresholds for normal values, found on a sample. As in a real cast, more of up is read than of down."""

    def leaving(live: float, values: np.ndarray) -> float:
        return float(np.quantile(np.abs(values), 1 - live)) if live < 1 else 0.0

    x, g, up = np.random.default_rng(0).standard_normal((3, 1 << 16))
    lead = 0.3 * min(read, 1 - read)
    at_input = leaving(read, x)
    kept = float(ffn.thin(x, at_input).std())  # the size of a product with a sparsified input
    gated = ffn.activate(kept * g, "silu")
    at_gate = leaving(read + lead, gated)
    return {
        "attention_input_threshold": at_input,
        "attention_output_threshold": at_input * kept * _SHARPNESS * _ATTENDED_SIZE,
        "input_threshold": at_input,
        "activation_threshold": at_gate,
        "product_threshold": leaving(read - lead, ffn.thin(gated, at_gate) * up),
    }


def _random_checkpoint(config: ModelConfig, format: WeightFormat, thresholds: dict[str, float]) -> Checkpoint:
    """Every layer has the same rows in another order, in memory of its own."""
    random = np.random.default_rng(0)
    pools: dict[str, np.ndarray] = {}

    def pool(spec: TensorSpec) -> np.ndarray:
        (rows, columns), width = spec.stored_shape, spec.shape[1]
        distinct = _DISTINCT_GATES if spec.role is Role.GATE else _DISTINCT_ROWS
        values = random.standard_normal((min(rows, distinct), columns), np.float32)
        if spec.part in ("gate", "gate_v") and not spec.orientation.input_major:
            # An input's mean then reaches each gate with a weight of one.
            values -= values.mean(axis=1, keepdims=True) - (spec.part == "gate") / math.sqrt(columns)
        # Small outputs leave the residual stream near the embedding, and so different for each token.
        size = 0.1 if spec.kind.writes_residual else 1
        if config.thinned and spec.role is Role.ATTENTION:
            size *= _SHARPNESS if spec.part == "qkv" else 1 / _SHARPNESS
        scale = 1 if spec.role is Role.EMBEDDING else size / math.sqrt(width)
        return result.format_of(spec.name).encode(values * np.float32(scale))

    def source(name: str) -> Tensor:
        spec = config.tensors[name]
        if spec.part == "rough_head_bias":  # or the copies of a row would tie, and all be scored exactly
            return random.standard_normal(spec.shape, np.float32)
        if spec.role is Role.THRESHOLD:
            return np.full(spec.shape, thresholds[spec.part], np.float32)
        if not spec.is_matrix:
            return np.full(spec.shape, 1 if spec.role is Role.GAIN else 0, np.float32)
        if spec.part not in pools:
            pools[spec.part] = pool(spec)
        rows, (height, columns) = pools[spec.part], spec.stored_shape
        data = aligned_zeros((height, rows.shape[1]), rows.dtype)
        np.take(rows, random.permutation(height), axis=0, out=data, mode="wrap")
        return Matrix(result.format_of(name), data, columns, None, spec.orientation)

    result = Checkpoint(config, format, source)
    return result
