"""Hugging Face model families: how each one's config keys and tensor names map to ours."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from castref_engine.config import ModelConfig, RopeScaling
from castref_engine.errors import CastrefError, check_choice, check_integer


@dataclass(frozen=True)
class Family:
    defaults: Mapping[str, Any]  # what transformers assumes where config.json is silent
    model_tensors: Mapping[str, tuple[str, ...]]  # our name: theirs, whose rows are joined in this order
    layer_tensors: Mapping[str, tuple[str, ...]]  # likewise, below model.layers.N

    def their_names(self, name: str) -> tuple[str, ...]:
        if not name.startswith("layers."):
            return self.model_tensors[name]
        _, layer, part = name.split(".")
        return tuple(f"model.layers.{layer}.{theirs}" for theirs in self.layer_tensors[part])


FAMILIES = {
    "llama": Family(
        defaults={
            "hidden_act": "silu",
            "max_position_embeddings": 2048,
            "rms_norm_eps": 1e-6,
            "rope_theta": 10_000.0,
            "tie_word_embeddings": False,
        },
        model_tensors={
            "embedding": ("model.embed_tokens.weight",),
            "final_norm": ("model.norm.weight",),
            "head": ("lm_head.weight",),
        },
        layer_tensors={
            "attention_norm": ("input_layernorm.weight",),
            "qkv": ("self_attn.q_proj.weight", "self_attn.k_proj.weight", "self_attn.v_proj.weight"),
            "attention_out": ("self_attn.o_proj.weight",),
            "ffn_norm": ("post_attention_layernorm.weight",),
            "gate": ("mlp.gate_proj.weight",),
            "threshold": (),
            "up": ("mlp.up_proj.weight",),
            "down": ("mlp.down_proj.weight",),
        },
    )
}

_ACTIVATIONS = {
    "silu": "silu",
    "swish": "silu",
    "gelu": "gelu",
    "gelu_new": "gelu_tanh",
    "gelu_pytorch_tanh": "gelu_tanh",
    "relu": "relu",
}
_SIZES = {
    "vocab_size": "vocab_size",
    "d_model": "hidden_size",
    "d_ff": "intermediate_size",
    "n_layers": "num_hidden_layers",
    "n_heads": "num_attention_heads",
    "max_context": "max_position_embeddings",
}


def read_config(stated: Mapping[str, Any]) -> tuple[Family, ModelConfig]:
    """Interpret a config.json. What castref would compute differently from transformers is refused."""
    check_choice("model_type", stated.get("model_type"), FAMILIES)
    family = FAMILIES[stated["model_type"]]
    values = {**family.defaults, **_without_nulls("the config", stated)}
    if "quantization_config" in values:
        method = _without_nulls("quantization_config", values["quantization_config"]).get("quant_method")
        raise CastrefError(f"weights quantised with {method} are not supported; give the original model")
    for key in ("attention_bias", "mlp_bias", "rope_interleaved"):
        if values.get(key):
            raise CastrefError(f"{key} is not supported")
    check_choice("hidden_act", values["hidden_act"], _ACTIVATIONS)
    for key in _SIZES.values():
        check_integer(key, values.get(key), 1)
    sizes = {ours: values[theirs] for ours, theirs in _SIZES.items()}
    rope = _without_nulls("rope_parameters", values.get("rope_scaling") or values.get("rope_parameters", {}))
    if rope.get("partial_rotary_factor", values.get("partial_rotary_factor", 1)) != 1:
        raise CastrefError("partial_rotary_factor is not supported")
    return family, ModelConfig(
        **sizes,
        n_kv_heads=values.get("num_key_value_heads", sizes["n_heads"]),
        head_dim=values.get("head_dim", sizes["d_model"] // sizes["n_heads"]),
        norm_eps=values["rms_norm_eps"],
        rope_theta=rope.get("rope_theta", values["rope_theta"]),
        rope_scaling=_rope_scaling(rope, sizes["max_context"]),
        tied_embeddings=values["tie_word_embeddings"],
        activation=_ACTIVATIONS[values["hidden_act"]],
    )


def _rope_scaling(rope: Mapping[str, Any], max_context: int) -> RopeScaling | None:
    kind = rope.get("rope_type", rope.get("type", "default"))
    check_choice("RoPE type", kind, ("default", "linear", "llama3"))
    try:
        if kind == "llama3":
            original = rope.get("original_max_position_embeddings", max_context)
            return RopeScaling(kind, rope["factor"], original, rope["low_freq_factor"], rope["high_freq_factor"])
        return RopeScaling(kind, rope["factor"]) if kind == "linear" else None
    except KeyError as key:
        raise CastrefError(f"{kind} RoPE scaling needs {key}") from None


def _without_nulls(name: str, values: Any) -> dict[str, Any]:
    if not isinstance(values, Mapping):
        raise CastrefError(f"{name} must be a JSON object; got {values!r}")
    return {key: value for key, value in values.items() if value is not None}
