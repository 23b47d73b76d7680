"""A cast model for transformers 5, which `castref export` copies beside the weights. It reads every weight.

Qwen3's classes have all that castref's attention can need, so this takes out what a model lacks and adds the gate.
"""

from copy import copy
from typing import Any

import torch
from torch import nn
from torch.nn import functional
from transformers import Qwen3Config, Qwen3ForCausalLM


def activate(name: str | None, g: torch.Tensor, threshold: torch.Tensor | float = 0.0) -> torch.Tensor:
    if name is None:
        return g
    if name in ("gelu", "gelu_tanh"):
        return functional.gelu(g, approximate="tanh" if name == "gelu_tanh" else "none")
    value = g if name == "relu" else functional.silu(g)
    return value if name == "silu" else value.masked_fill(g <= threshold, 0)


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
        self.threshold = nn.Parameter(torch.zeros(d_ff), requires_grad=False)
        self.up_proj, self.down_proj = nn.Linear(d_model, d_ff, bias=False), nn.Linear(d_ff, d_model, bias=False)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        if self.rank is None:
            g = self.gate_proj(x)
        else:
            tiled = torch.arange(len(self.threshold), device=x.device) % x.shape[-1]
            g = x[..., tiled] + self.gate_u(self.gate_norm(self.gate_v(x)))
        return self.down_proj(
            activate(self.activation, g, self.threshold) * activate(self.up_activation, self.up_proj(x))
        )


class CastrefForCausalLM(Qwen3ForCausalLM):
    config_class = CastrefConfig

    def __init__(self, config: Any) -> None:
        own = copy(config)
        config.hidden_act = "relu"  # for the layers that are replaced below
        super().__init__(config)
        config.hidden_act = own.hidden_act
        for layer in self.model.layers:
            layer.mlp = CastrefMLP(own)
            if not config.qk_norm:
                layer.self_attn.q_norm = layer.self_attn.k_norm = nn.Identity()
            if not config.qkv_bias:
                layer.self_attn.q_proj.bias = layer.self_attn.k_proj.bias = layer.self_attn.v_proj.bias = None
            if not config.attention_out_bias:
                layer.self_attn.o_proj.bias = None
        self.post_init()
