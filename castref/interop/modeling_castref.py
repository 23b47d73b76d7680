"""A cast model for transformers 5, which `castref export` copies beside the weights. It reads every weight.

Qwen3's classes have all that castref's attention can need, so this takes out what a model lacks and adds the gate,
the thresholds and the head in two passes. B is the batch, T the tokens and D the model's width.
"""

from copy import copy
from inspect import signature
from typing import Any, ClassVar

import torch
from torch import nn
from torch.nn import functional
from transformers import Qwen3Config, Qwen3ForCausalLM
from transformers.models.qwen3.modeling_qwen3 import Qwen3DecoderLayer


def activate(name: str | None, g: torch.Tensor, threshold: torch.Tensor | float = 0.0) -> torch.Tensor:
    if name is None:
        return g
    if name in ("gelu", "gelu_tanh"):
        return functional.gelu(g, approximate="tanh" if name == "gelu_tanh" else "none")
    value = g if name == "relu" else functional.silu(g)
    return value if name == "silu" else value.masked_fill(g <= threshold, 0)


def thin(values: torch.Tensor, threshold: torch.Tensor, thinned: torch.Tensor) -> torch.Tensor:
    """Zero the entries whose magnitude is at or below the threshold, in the tokens that (B, T, 1) ``thinned`` marks."""
    return values.masked_fill((values.abs() <= threshold) & thinned, 0)


def fitted(*shape: int) -> nn.Parameter:
    """A tensor that the weights' file fills, and that no gradient changes."""
    return nn.Parameter(torch.zeros(shape), requires_grad=False)


class CastrefConfig(Qwen3Config):
    model_type = "castref"


class CastrefMLP(nn.Module):
    def __init__(self, config: Any) -> None:
        super().__init__()
        d_model, d_ff, self.rank = config.hidden_size, config.intermediate_size, config.gate_rank
        self.activation, self.up_activation = config.hidden_act, config.up_activation
        if self.rank is None:
            self.gate_proj = nn.Linear(d_model, d_ff, bias=False)
        else:
            self.gate_v, self.gate_u = nn.Linear(d_model, self.rank, bias=False), nn.Linear(self.rank, d_ff, bias=False)
            self.gate_norm = nn.RMSNorm(self.rank, eps=1e-6)
        self.gate_bias = nn.Parameter(torch.zeros(d_ff)) if config.ffn_bias else None
        self.threshold = fitted(d_ff)
        self.up_proj = nn.Linear(d_model, d_ff, bias=config.ffn_bias)
        self.down_proj = nn.Linear(d_ff, d_model, bias=config.ffn_bias)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return self.down_proj(self.gated(x) * self.lifted(x))

    def gated(self, x: torch.Tensor) -> torch.Tensor:
        if self.rank is None:
            g = self.gate_proj(x)
        else:
            tiled = torch.arange(len(self.threshold), device=x.device) % x.shape[-1]
            g = x[..., tiled] + self.gate_u(self.gate_norm(self.gate_v(x)))
        return activate(self.activation, g if self.gate_bias is None else g + self.gate_bias, self.threshold)

    def lifted(self, x: torch.Tensor) -> torch.Tensor:
        return activate(self.up_activation, self.up_proj(x))


class ThinnedMLP(CastrefMLP):
    """An FFN with thresholds on the gate's input, on its activation and on the product."""

    def __init__(self, config: Any) -> None:
        super().__init__(config)
        self.input_threshold = fitted(config.hidden_size)
        self.activation_threshold = fitted(config.intermediate_size)
        self.product_threshold = fitted(config.intermediate_size)

    def forward(self, x: torch.Tensor, thinned: torch.Tensor) -> torch.Tensor:  # type: ignore[override]
        gated = thin(self.gated(thin(x, self.input_threshold, thinned)), self.activation_threshold, thinned)
        return self.down_proj(thin(gated * self.lifted(x), self.product_threshold, thinned))


class ThinnedLayer(Qwen3DecoderLayer):
    """A layer with thresholds on attention's input and output, which tells its FFN which tokens to thin."""

    def __init__(self, config: Any, index: int) -> None:
        super().__init__(config, index)
        self.first_thinned = 1 if config.first_unthinned else 0
        self.attention_input_threshold = fitted(config.hidden_size)
        self.attention_output_threshold = fitted(config.num_attention_heads * config.head_dim)
        # A threshold comes between the heads and their projection, so the layer takes that out of attention.
        self.attention_out = nn.Linear(self.self_attn.o_proj.in_features, config.hidden_size, config.attention_out_bias)
        self.self_attn.o_proj = nn.Identity()

    def forward(self, hidden_states: torch.Tensor, *, position_ids: torch.Tensor, **options: Any) -> torch.Tensor:
        thinned = (position_ids >= self.first_thinned)[..., None]  # (B, T, 1)
        x = thin(self.input_layernorm(hidden_states), self.attention_input_threshold, thinned)
        heads, _ = self.self_attn(hidden_states=x, position_ids=position_ids, **options)
        hidden_states = hidden_states + self.attention_out(thin(heads, self.attention_output_threshold, thinned))
        return hidden_states + self.mlp(self.post_attention_layernorm(hidden_states), thinned)


def count_positions_past_padding(model: nn.Module, arguments: tuple, options: dict[str, Any]) -> tuple[tuple, dict]:
    """Make a text's first token position 0. `generate` does so, but a plain call would count the padding before it."""
    options = dict(zip(signature(model.forward).parameters, arguments, strict=False)) | options
    mask = options.get("attention_mask")
    if options.get("position_ids") is None and isinstance(mask, torch.Tensor) and mask.ndim == 2:
        inputs = options["inputs_embeds"] if options.get("input_ids") is None else options["input_ids"]
        positions = (mask.long().cumsum(-1) - 1).clamp(min=0)  # (B, those in the cache + T)
        options["position_ids"] = positions[:, -inputs.shape[1] :]
    return (), options


class TwoPassHead(nn.Linear):
    """Rough scores, but exact ones for the best ``exact_rows`` and any that tie with the last of them."""

    def __init__(self, config: Any) -> None:
        super().__init__(config.hidden_size, config.vocab_size, bias=False)
        self.exact_rows = config.exact_rows
        self.rough_weight = fitted(config.vocab_size, config.hidden_size)
        self.rough_bias = fitted(config.vocab_size)
        self.mean = fitted(config.hidden_size)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        rough = functional.linear(x, self.rough_weight, self.rough_bias)
        last = rough.topk(self.exact_rows).values[..., -1:]
        return torch.where(rough >= last, super().forward(x), rough + x @ self.mean[:, None])


class CastrefForCausalLM(Qwen3ForCausalLM):
    config_class = CastrefConfig
    _no_split_modules: ClassVar = ["Qwen3DecoderLayer", "ThinnedLayer"]

    def __init__(self, config: Any) -> None:
        own = copy(config)
        config.hidden_act = "relu"  # for the FFNs that are replaced below
        super().__init__(config)
        if config.thinned:
            self.model.layers = nn.ModuleList(ThinnedLayer(config, index) for index in range(config.num_hidden_layers))
            self.model.register_forward_pre_hook(count_positions_past_padding, with_kwargs=True)
        config.hidden_act = own.hidden_act
        for layer in self.model.layers:
            layer.mlp = ThinnedMLP(own) if config.thinned else CastrefMLP(own)
            if not config.qk_norm:
                layer.self_attn.q_norm = layer.self_attn.k_norm = nn.Identity()
            if not config.qkv_bias:
                layer.self_attn.q_proj.bias = layer.self_attn.k_proj.bias = layer.self_attn.v_proj.bias = None
            if not config.attention_out_bias:
                layer.self_attn.o_proj.bias = None
        if config.exact_rows is not None:
            self.lm_head = TwoPassHead(config)
        self.post_init()
