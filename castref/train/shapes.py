"""The shape of a new model, from the number of its parameters."""

import math
import re
from dataclasses import replace

from castref import flops
from castref_engine.config import ModelConfig
from castref_engine.errors import CastrefError, check_integer
from castref_engine.features import Experts

_UNITS = {"": 1, "k": 10**3, "m": 10**6, "b": 10**9}
_WIDTH_PER_LAYER = 48


def parse_size(size: int | str) -> int:
    """A number of parameters, such as 4000000 or "4M"."""
    if not (match := re.fullmatch(r"(\d{1,12}(?:\.\d+)?)([kmb]?)", str(size).strip().lower())):
        raise CastrefError(f"size must be a number of parameters, such as 500k or 10M; got {size!r}")
    check_integer("size", count := round(float(match[1]) * _UNITS[match[2]]), 10**4, 10**10)
    return count


def parameter_count(config: ModelConfig) -> int:
    return sum(spec.size for spec in config.tensors.values() if spec.trained)


def shape_for(size: int, vocab_size: int | None, context: int) -> ModelConfig:
    """A Llama with tied embeddings and about that many parameters. H is 8/3 of D, and depth grows with width."""
    vocab_size = vocab_size or min(1 << 15, max(1 << 9, 1 << round(math.log2(2 * math.sqrt(size)))))

    def of_width(d_model: int) -> ModelConfig:
        head_dim = min(d_model, 32 if d_model <= 256 else 64)
        heads, layers = d_model // head_dim, max(1, round((size / d_model - vocab_size) / (12 * d_model)))
        return ModelConfig(
            vocab_size, d_model, round(d_model / 12) * 32, min(layers, 1024), heads, heads, head_dim, context
        )

    def misfit(config: ModelConfig) -> float:
        depth = math.log(config.n_layers / (1 + config.d_model / _WIDTH_PER_LAYER))
        return abs(depth) + 4 * abs(math.log(parameter_count(config) / size))

    return min(map(of_width, [16, *range(32, 256, 32), *range(256, 1024, 64), *range(1024, 4097, 256)]), key=misfit)


def with_lopa(config: ModelConfig, rank: int) -> ModelConfig:
    """The config with a LoPA gate and a second activation, its FFN widened to keep the number of parameters."""
    width = flops.lopa_width(config.d_model, config.d_ff, rank)
    return replace(config, gate_rank=rank, d_ff=width, up_activation=config.activation)


def with_experts(config: ModelConfig, experts: Experts) -> ModelConfig:
    """The config as a mixture. A token's experts together have as many units as the FFN had."""
    return replace(config, experts=experts, d_ff=max(1, config.d_ff // experts.active) * experts.count)
