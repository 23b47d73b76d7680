"""`bench ffn`: one feed-forward layer with the skip, against the standard layer run dense."""

import time
from dataclasses import replace
from statistics import median
from typing import Any

from castref.analysis import synthetic
from castref.devices import choose_device, open_bandwidth, open_feed_forward
from castref_engine.checkpoint.formats import WeightFormat, weight_format
from castref_engine.config import ModelConfig
from castref_engine.errors import check_number
from castref_engine.features import Experts
from castref_engine.feedforward import FeedForwardWeights
from castref_engine.host import require_memory

# Even a LoPA gate alone, summed over this many bytes of layers, is larger than most caches.
WORKING_SET = {"cpu": 2_000_000_000, "cuda": 4_000_000_000}
_MAX_LAYERS = 1024


def synthetic_layers(config: ModelConfig, format: WeightFormat, sparsity: float) -> list[FeedForwardWeights]:
    read = synthetic.checkpoint(config, format, sparsity).read
    return [
        FeedForwardWeights.read(config, lambda part, layer=layer: read(f"layers.{layer}.{part}"))  # type: ignore[misc]
        for layer in range(config.n_layers)
    ]


def bench_ffn(
    *,
    d_model: int = 4096,
    d_ff: int = 11008,
    gate: str = "standard",
    rank: int | None = None,
    up_activation: str | None = None,
    experts: int | None = None,
    active_experts: int = 2,
    dtype: str = "bf16",
    sparsity: float = 0.9,
    seconds: float = 3.0,
    working_set: int | None = None,
    device: str = "auto",
    threads: int | None = None,
) -> dict[str, Any]:
    """Time synthetic layers at batch 1, with a new input each pass. Times are medians, for one layer.

    The dense layer, the sparse one and a plain read of memory take turns, so that noise reaches them alike. A
    mixture has ``experts`` of width ``d_ff``, and when dense it reads those that it takes whole.
    """
    check_number("sparsity", sparsity, 0, 1)
    check_number("seconds", seconds, 0, 3600)
    device, format = choose_device(device, threads), weight_format(dtype)
    mixture = None if experts is None else Experts(experts, active_experts)
    standard = ModelConfig(1, d_model, d_ff * (experts or 1), 1, 1, 1, 2, 1, activation="rs+", experts=mixture)
    row_bytes, routed = format.row_bytes(d_model), d_ff * mixture.active if mixture else 0
    layer_bytes = 3 * standard.d_ff * row_bytes
    count = min(max(2, -(-(working_set or WORKING_SET[device]) // layer_bytes)), _MAX_LAYERS)
    standard = replace(standard, n_layers=count)
    config = synthetic.with_gate(standard, gate, rank, up_activation)
    require_memory(f"timing {count} layers", (1 + (config != standard)) * count * layer_bytes)

    layers = synthetic_layers(config, format, sparsity)
    sparse = dense = open_feed_forward(layers, device, threads)
    if config != standard:
        dense = open_feed_forward(synthetic_layers(standard, format, sparsity), device, threads)
    read_memory, inputs = open_bandwidth(device, threads), synthetic.inputs(config, sparsity)
    rounds: list[tuple[float, ...]] = []
    deadline = time.monotonic() + seconds
    while len(rounds) < 6 or time.monotonic() < deadline:
        dense(next(inputs), dense=True)
        dense_seconds = dense.seconds
        sparse.take_counts()
        sparse(next(inputs))
        rounds.append((dense_seconds / count, sparse.seconds / count, read_memory(), *sparse.take_counts()))
    dense_times, sparse_times, peaks, dead, up_rows, down_rows = zip(*rounds[1:], strict=True)  # the first warms up

    passes = count * len(dead)
    dense_bytes = layers[0].gate_bytes + 3 * routed * row_bytes if mixture else layer_bytes
    sparse_bytes = layers[0].gate_bytes + row_bytes * (routed + (sum(up_rows) + sum(down_rows)) / passes)
    dense_time, sparse_time = median(dense_times), median(sparse_times)
    return {
        "dense_us": dense_time * 1e6,
        "sparse_us": sparse_time * 1e6,
        "speedup": dense_time / sparse_time,
        "byte_limit": dense_bytes / sparse_bytes,
        "dense_gb_per_s": dense_bytes / dense_time / 1e9,
        "sparse_gb_per_s": sparse_bytes / sparse_time / 1e9,
        "peak_gb_per_s": median(peaks) / 1e9,
        "sparsity": sum(dead) / (passes * (routed or config.d_ff)),
        "weights": "synthetic",
        "gate": gate,
        "d_model": d_model,
        "d_ff": d_ff,
        "sparse_d_ff": config.expert_units,
        "experts": experts,
        "rank": config.gate_rank,
        "dtype": dtype,
        "layers": count,
        "working_set_mb": count * layer_bytes / 1e6,
        "device": device,
        "hardware": sparse.description,
    }
