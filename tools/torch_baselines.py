"""What castref's dense CUDA kernels are compared with: cuBLAS, and a compiled PyTorch model. Weights are random."""

from collections.abc import Callable
from statistics import median

import torch
from torch.nn import functional

from castref_engine.config import ModelConfig


def _graph_seconds(work: Callable[[], object], repeats: int = 20) -> float:
    """The median time of ``work`` as one CUDA graph, replayed back to back."""
    stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    with torch.no_grad():
        with torch.cuda.stream(stream):
            for _ in range(2):
                work()
        stream.synchronize()
        with torch.cuda.graph(graph):
            work()
    events = [torch.cuda.Event(enable_timing=True) for _ in range(repeats + 1)]
    for event in events:
        graph.replay()
        event.record()
    torch.cuda.synchronize()
    return median(map(torch.cuda.Event.elapsed_time, events, events[1:])) / 1e3


def _random(dtype: torch.dtype, *shape: int) -> torch.Tensor:
    return torch.randn(shape, device="cuda", dtype=dtype) * shape[-1] ** -0.5


def cublas_ffn_us(d_model: int, d_ff: int, dtype: str, layers: int) -> float:
    """The microseconds that cuBLAS takes for one dense FFN, with gate and up as a single product."""
    kind = {"f32": torch.float32, "bf16": torch.bfloat16}[dtype]
    weights = [(_random(kind, 2 * d_ff, d_model), _random(kind, d_model, d_ff)) for _ in range(layers)]
    x = _random(kind, 1, d_model)

    def work() -> None:
        for both, down in weights:
            gate, up = functional.linear(x, both).chunk(2, dim=1)
            functional.linear(functional.silu(gate) * up, down)

    return 1e6 * _graph_seconds(work) / layers


def compiled_tokens_per_s(config: ModelConfig, context: int) -> float:
    """Tokens a second of greedy bf16 decode over a static cache of ``context`` positions, with no host sync."""
    from torch._inductor import config as inductor

    inductor.coordinate_descent_tuning = True  # which also turns products at batch 1 into tuned reductions
    kind, heads, size = torch.bfloat16, config.n_heads, config.head_dim
    if config.n_kv_heads != heads:
        raise ValueError("this baseline has no grouped-query attention")

    def norm(x: torch.Tensor, gain: torch.Tensor) -> torch.Tensor:
        return functional.rms_norm(x, gain.shape, gain, config.norm_eps)

    @torch.compile(fullgraph=True)
    def layer(x, position, w, keys, values, angles):
        q, k, v = functional.linear(norm(x, w["attention_norm"]), w["qkv"]).view(3, 1, heads, 1, size)
        cos, sin = angles[position].chunk(2, dim=1)
        q, k = (torch.cat([a * cos - b * sin, b * cos + a * sin], dim=3) for a, b in (q.chunk(2, 3), k.chunk(2, 3)))
        keys[:, :, position], values[:, :, position] = k, v
        seen = torch.arange(context, device="cuda") <= position
        weights = ((q * keys).sum(3).float() * size**-0.5).masked_fill(~seen, -torch.inf).softmax(2)
        x = x + functional.linear((weights.to(kind)[..., None] * values).sum(2).view(1, -1), w["attention_out"])
        normed = norm(x, w["ffn_norm"])
        hidden = functional.silu(functional.linear(normed, w["gate"])) * functional.linear(normed, w["up"])
        return x + functional.linear(hidden, w["down"])

    @torch.compile(fullgraph=True)
    def choose(x, gain, head):
        return functional.linear(norm(x, gain), head).argmax(1)

    shapes = config.layer_shapes() | {"down": (config.d_model, config.d_ff)}
    layers = [
        (
            {name: _random(kind, *shape) for name, shape in shapes.items()},
            *(_random(kind, 1, heads, context, size) for _ in "kv"),
        )
        for _ in range(config.n_layers)
    ]
    embedding, head = _random(kind, 2, config.vocab_size, config.d_model)
    gain, angles = _random(kind, config.d_model), _random(kind, context, size)
    token, position = torch.tensor([1], device="cuda"), torch.tensor([context - 1], device="cuda")

    def work() -> None:
        x = embedding[token]
        for state in layers:
            x = layer(x, position, *state, angles)
        token.copy_(choose(x, gain, head))

    return 1 / _graph_seconds(work)
