"""Random weights with a chosen sparsity, density or bits, for timing any shape. They compute nothing useful."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from functools import cache, partial
from statistics import NormalDist

import numpy as np

from castref import ffn, flops
from castref.dial import MOST_BITS, check_bits
from castref_engine.checkpoint.base import Checkpoint, Tensor
from castref_engine.checkpoint.formats import GRADED, Matrix, WeightFormat, to_bf16
from castref_engine.checkpoint.graded import DEPTHS, LEVEL_UNITS, LEVELS, PROBE_EXTRAS, GradedStorage, GradedWeights
from castref_engine.checkpoint.plane import plane_rows
from castref_engine.config import ModelConfig
from castref_engine.errors import CastrefError, check_choice, check_integer, check_number
from castref_engine.features import DeltaNet, LayerGroup
from castref_engine.memory import aligned_zeros
from castref_engine.tensors import Role, TensorSpec

_QWEN3_5 = replace(
    ModelConfig(248_320, 2560, 9216, 32, 16, 4, 256, 262_144, qk_norm=True, attention_gate=True, rotary_pairs=32),
    delta_net=DeltaNet(16, 32, 128, 128, 4),
    layer_groups=(LayerGroup(tuple(layer for layer in range(32) if layer % 4 < 3), mixer="delta_net"),),
)
_GEMMA4 = replace(
    ModelConfig(262_144, 2560, 10_240, 42, 8, 2, 256, 131_072, qk_norm=True, value_norm=True, output_norms=True),
    windows=(512, 512, 512, 512, 512, None) * 7,
    layer_embedding_dim=256,
    layer_scales=True,
    logit_cap=30.0,
    layer_groups=(
        LayerGroup(tuple(range(5, 42, 6)), head_dim=512, rotary_pairs=64),
        LayerGroup(tuple(range(24, 42)), mixer="shared_kv"),
    ),
)
SHAPES = {
    "135M": ModelConfig(49152, 576, 1536, 30, 9, 3, 64, 8192),
    "360M": ModelConfig(49152, 960, 2560, 32, 15, 5, 64, 8192),
    "1.7B": ModelConfig(49152, 2048, 8192, 24, 32, 32, 64, 8192),
    "3B": ModelConfig(128_256, 2048, 11008, 36, 16, 4, 128, 65_536, unrotated_layers=tuple(range(3, 36, 4))),
    "7B": ModelConfig(32000, 4096, 11008, 32, 32, 32, 128, 8192, tied_embeddings=False),
    "qwen3.5-4b": _QWEN3_5,
    "gemma4-e4b": _GEMMA4,
}
_DISTINCT_ROWS = 509  # of matrices whose values do not decide which rows are read
_DISTINCT_GATES = 16_381
_EXACT_ROWS = 512
# A sparsified model's qkv is so much larger. Each head then takes about one position's value, so that the size of
# attention's output, and with it the share that site O leaves, hardly depends on the length of the text.
_SHARPNESS = 4.0
_ATTENDED_SIZE = 0.9  # of that output, as a share of a value's
_OUTPUT_SIZE = 0.1  # small outputs leave the residual stream near the embedding, and so different for each token
# Other gains are 1, and other vectors 0. The gains of the heads bring back the sharpness that their norms take out.
_VECTORS = {"query_norm": _SHARPNESS, "key_norm": _SHARPNESS, "delta_convolution": 0.5, "delta_log_rate": -3.0}
_VECTORS |= {f"{block}_output_norm": _OUTPUT_SIZE for block in ("attention", "ffn", "embedding")}
# Thresholds of depth for standard normal entries. As in a real cast at 2.8 bits, they put 27%, 49% and 5% of the
# entries at depths 1, 2 and 3. A real dial multiplies all three by one factor, and so do other bits here.
_DEPTH_THRESHOLDS = (0.253, 0.643, 2.054)
# The root mean square of a row's levels at each depth from 0, if its codes are uniform.
_LEVEL_SIZES = np.array([0, *(unit * levels.std() for unit, levels in zip(LEVEL_UNITS, LEVELS, strict=True))])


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
    return _random_checkpoint(config, format, lambda _: {"threshold": max(0.0, _gate_quantile(config, sparsity))})


def light_checkpoint(shape: ModelConfig, format: WeightFormat, read: float) -> Checkpoint:
    """A model with all the parts of a light cast, at about the density ``read``."""
    check_number("a synthetic model's read", read, 0.05, 1)
    return _random_checkpoint(_like_a_light_cast(shape), format, cache(partial(_site_thresholds, read)))


def graded_checkpoint(shape: ModelConfig, bits: float) -> Checkpoint:
    """A model with all the parts of a graded cast, which reads about so many bits for each weight."""
    check_bits(bits)
    config = replace(_like_a_light_cast(shape), depth_scale=1.0, exact_rows=plane_rows(_EXACT_ROWS, shape.vocab_size))
    others = _random_checkpoint(config, GRADED, lambda _: defaultdict(float))
    thresholds, random = cache(partial(_depth_thresholds, bits)), np.random.default_rng(1)

    def source(name: str) -> Tensor:
        spec = config.tensors[name]
        if not spec.gradable:
            return others.source(name)
        storage = others.storage(name)
        assert isinstance(storage, GradedStorage)
        return _random_planes(random, storage, _weight_size(config, spec), thresholds(_layer(config, spec))[spec.part])

    return replace(others, source=source)


def _like_a_light_cast(shape: ModelConfig) -> ModelConfig:
    return replace(
        shape,
        activation="silu",
        qkv_bias=True,
        attention_out_bias=True,
        ffn_bias=True,
        thinned=True,
        first_unthinned=True,
        exact_rows=min(_EXACT_ROWS, shape.vocab_size),
    )


def _layer(config: ModelConfig, spec: TensorSpec) -> ModelConfig:
    return config.layers[spec.layer or 0]


def _mixed(layer: ModelConfig, size: float, x: np.ndarray, gates: np.ndarray) -> np.ndarray:
    """A sample of the mixer's output, from two standard normal ones and the size of the entries that qkv gives."""
    if layer.is_delta:
        return x * ffn.activate(size * gates, "silu")
    attended = x * _ATTENDED_SIZE * (1 if layer.value_norm else size)
    return attended / (1 + np.exp(-size * gates)) if layer.attention_gate else attended


def _depth_thresholds(bits: float, layer: ModelConfig) -> dict[str, np.ndarray]:
    """Each matrix's three thresholds, which give the same mix of depths in all. They are found on a sample."""
    x, g, up = np.random.default_rng(0).standard_normal((3, 1 << 16))
    factors = np.linspace(3, 0, 301)
    above = 1 - np.searchsorted(np.sort(np.abs(x)), np.outer(factors, _DEPTH_THRESHOLDS)) / len(x)  # (factors, DEPTHS)
    shares = np.array([np.interp(bits, 2 * above.sum(axis=1), column) for column in above.T])

    def split(entries: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The thresholds, and the size of each entry's row as a share of that at full depth."""
        limits = np.quantile(np.abs(entries), 1 - shares) * (bits < MOST_BITS)
        return limits, _LEVEL_SIZES[np.searchsorted(limits, np.abs(entries))] / _LEVEL_SIZES[-1]

    at_input, sizes = split(x)
    kept = math.sqrt(np.mean(np.square(x * sizes)))  # the size of a product with such an input
    at_gate, sizes = split(gated := ffn.activate(kept * g, "silu"))
    attended = split(_mixed(layer, kept * _SHARPNESS, x, g))[0]
    by_input = {"qkv": at_input, "attention_out": attended, "gate": at_input}
    return by_input | {"up": at_gate, "down": split(gated * up * sizes)[0]}


def _random_planes(
    random: np.random.Generator, storage: GradedStorage, size: float, thresholds: np.ndarray
) -> GradedWeights:
    """Uniform codes, for weights of that root mean square. The probe scales no token's thresholds."""
    (rows, columns), width = storage.shape, GRADED.width(storage.shape[1])
    planes = aligned_zeros((DEPTHS, rows, width), np.uint8)
    planes[:] = random.bit_generator.random_raw(planes.size // 8).view(np.uint8).reshape(planes.shape)
    return GradedWeights(
        GRADED,
        planes,
        columns,
        np.ones((storage.runs, columns), np.float32),
        storage.orientation,
        row_scales=np.full(rows, size / _LEVEL_SIZES[-1], np.float32),
        thresholds=np.repeat(thresholds[:, None], rows, axis=1).astype(np.float32),
        probe=np.zeros(storage.d_model + PROBE_EXTRAS, np.float32),
        outlier_rows=np.sort(random.choice(rows, storage.outliers, replace=False)).astype(np.float32),
        outliers=to_bf16(size * random.standard_normal((storage.outliers, columns), np.float32)),
    )


def _site_thresholds(read: float, layer: ModelConfig) -> dict[str, float]:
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
        "threshold": 0.0,
        "attention_input_threshold": at_input,
        "attention_output_threshold": leaving(read, _mixed(layer, kept * _SHARPNESS, x, g)),
        "input_threshold": at_input,
        "activation_threshold": at_gate,
        "product_threshold": leaving(read - lead, ffn.thin(gated, at_gate) * up),
    }


def _weight_size(config: ModelConfig, spec: TensorSpec) -> float:
    size = _OUTPUT_SIZE if spec.kind.writes_residual else 1
    if config.thinned and spec.role is Role.ATTENTION:
        size *= _SHARPNESS if spec.part == "qkv" else 1 / _SHARPNESS
    return 1 if spec.role is Role.EMBEDDING else size / math.sqrt(spec.shape[1])


def _random_checkpoint(
    config: ModelConfig, format: WeightFormat, thresholds: Callable[[ModelConfig], Mapping[str, float]]
) -> Checkpoint:
    """Like layers have the same rows in another order, in memory of their own. ``thresholds`` gives a layer's."""
    random = np.random.default_rng(0)
    pools: dict[tuple[str, tuple[int, ...]], np.ndarray] = {}

    def pool(spec: TensorSpec) -> np.ndarray:
        rows, columns = spec.stored_shape
        distinct = _DISTINCT_GATES if spec.role is Role.GATE else _DISTINCT_ROWS
        values = random.standard_normal((min(rows, distinct), columns), np.float32)
        if spec.part in ("gate", "gate_v") and not spec.orientation.input_major:
            # An input's mean then reaches each gate with a weight of one.
            values -= values.mean(axis=1, keepdims=True) - (spec.part == "gate") / math.sqrt(columns)
        return result.format_of(spec.name).encode(values * np.float32(_weight_size(config, spec)))

    def source(name: str) -> Tensor:
        spec = config.tensors[name]
        if spec.part == "rough_head_bias":  # or the copies of a row would tie, and all be scored exactly
            return random.standard_normal(spec.shape, np.float32)
        if spec.role is Role.THRESHOLD:
            return np.full(spec.shape, thresholds(_layer(config, spec))[spec.part], np.float32)
        if not spec.is_matrix:
            return np.full(spec.shape, _VECTORS.get(spec.part, spec.role is Role.GAIN), np.float32)
        if (key := (spec.part, spec.shape)) not in pools:
            pools[key] = pool(spec)
        rows, (height, columns) = pools[key], spec.stored_shape
        data = aligned_zeros((height, rows.shape[1]), rows.dtype)
        np.take(rows, random.permutation(height), axis=0, out=data, mode="wrap")
        return Matrix(result.format_of(name), data, columns, None, spec.orientation)

    result = Checkpoint(config, format, source)
    return result
