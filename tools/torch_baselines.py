"""What castref's dense CUDA kernels are compared with: PyTorch's products, and a compiled model. Weights are random."""

from collections.abc import Callable
from statistics import median

import torch
from torch.nn import functional

from castref_engine.checkpoint.formats import GROUP
from castref_engine.config import ModelConfig

Weights = tuple[torch.Tensor, ...]
_KINDS = {"f32": torch.float32, "bf16": torch.bfloat16, "int4": torch.bfloat16}  # of the activations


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


def _weights(dtype: str, rows: int, columns: int) -> Weights:
    """int4 is PyTorch's weight-only format, in castref's groups of 32. Each has a zero point as well as a scale."""
    if dtype != "int4":
        return (_random(_KINDS[dtype], rows, columns),)
    codes = torch.randint(256, (rows, columns // 2), device="cuda", dtype=torch.uint8)
    scales = _random(torch.bfloat16, 2, rows * columns // GROUP).T.reshape(columns // GROUP, rows, 2).contiguous()
    return torch._convert_weight_to_int4pack(codes, 8), scales


def _linear(x: torch.Tensor, weights: Weights) -> torch.Tensor:
    if len(weights) == 1:
        return functional.linear(x, weights[0])
    return torch.ops.aten._weight_int4pack_mm(x, weights[0], GROUP, weights[1])


def torch_ffn_us(d_model: int, d_ff: int, dtype: str, layers: int) -> float:
    """The microseconds that PyTorch takes for one dense FFN, with gate and up as a single product."""
    weights = [(_weights(dtype, 2 * d_ff, d_model), _weights(dtype, d_model, d_ff)) for _ in range(layers)]
    x = _random(_KINDS[dtype], 1, d_model)

    def work() -> None:
        for both, down in weights:
            gate, up = _linear(x, both).chunk(2, dim=1)
            _linear(functional.silu(gate) * up, down)

    return 1e6 * _graph_seconds(work) / layers


def compiled_tokens_per_s(config: ModelConfig, context: int, dtype: str) -> float:
    """Tokens a second of greedy decode over a static cache of ``context`` positions, with no host sync."""
    from torch._inductor import config as inductor

    inductor.coordinate_descent_tuning = True  # which also turns products at batch 1 into tuned reductions
    kind, heads, size = torch.bfloat16, config.n_heads, config.head_dim
    if config.n_kv_heads != heads:
        raise ValueError("this baseline has no grouped-query attention")

    def norm(x: torch.Tensor, gain: torch.Tensor) -> torch.Tensor:
        return functional.rms_norm(x, gain.shape, gain, config.norm_eps)

    @torch.compile(fullgraph=True)
    def layer(x, position, w, keys, values, angles):
        q, k, v = _linear(norm(x, w["attention_norm"]), w["qkv"]).view(3, 1, heads, 1, size)
        cos, sin = angles[position].chunk(2, dim=1)
        q, k = (torch.cat([a * cos - b * sin, b * cos + a * sin], dim=3) for a, b in (q.chunk(2, 3), k.chunk(2, 3)))
        keys[:, :, position], values[:, :, position] = k, v
        seen = torch.arange(context, device="cuda") <= position
        weights = ((q * keys).sum(3).float() * size**-0.5).masked_fill(~seen, -torch.inf).softmax(2)
        x = x + _linear((weights.to(kind)[..., None] * values).sum(2).view(1, -1), w["attention_out"])
        normed = norm(x, w["ffn_norm"])
        hidden = functional.silu(_linear(normed, w["gate"])) * _linear(normed, w["up"])
        return x + _linear(hidden, w["down"])

    @torch.compile(fullgraph=True)
    def choose(x, gain, head):
        return _linear(norm(x, gain), head).argmax(1)

    shapes = config.layer_shapes() | {"down": (config.d_model, config.d_ff)}
    layers = [
        (
            {
                name: _weights(dtype, *shape) if len(shape) == 2 else _random(kind, *shape)
                for name, shape in shapes.items()
            },
            *(_random(kind, 1, heads, context, size) for _ in "kv"),
        )
        for _ in range(config.n_layers)
    ]
    embedding = _random(kind, config.vocab_size, config.d_model)
    head = _weights(dtype, config.vocab_size, config.d_model)
    gain, angles = _random(kind, config.d_model), _random(kind, context, size)
    token, position = torch.tensor([1], device="cuda"), torch.tensor([context - 1], device="cuda")

    def work() -> None:
        x = embedding[token]
        for state in layers:
            x = layer(x, position, *state, angles)
        token.copy_(choose(x, gain, head))

    return 1 / _graph_seconds(work)
