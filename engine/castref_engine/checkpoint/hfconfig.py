"""Reads and writes Hugging Face's config.json. What castref would compute differently from transformers is refused."""

from typing import Any, NamedTuple

from castref_engine.checkpoint.families import EXPORTED_FIELDS, FAMILIES, FULL, MISSING, SLIDING, Family, Values
from castref_engine.checkpoint.hfrope import read_rope, without_nulls, write_rope
from castref_engine.config import ACTIVATIONS, LIMITS, ModelConfig
from castref_engine.errors import CastrefError, check_choice, check_integer, check_number

_ACTIVATIONS = {
    "silu": "silu",
    "swish": "silu",
    "gelu": "gelu",
    "gelu_python": "gelu",
    "gelu_accurate": "gelu_tanh",
    "gelu_fast": "gelu_tanh",
    "gelu_new": "gelu_tanh",
    "gelu_python_tanh": "gelu_tanh",
    "gelu_pytorch_tanh": "gelu_tanh",
    "relu": "relu",
    "fatrelu": "relu",
}
_SIZES = {
    "vocab_size": "vocab_size",
    "d_model": "hidden_size",
    "d_ff": "intermediate_size",
    "n_layers": "num_hidden_layers",
    "n_heads": "num_attention_heads",
    "max_context": "max_position_embeddings",
}
# Each changes the result in a way that castref does not compute.
_REFUSED = {
    "use_bidirectional_attention": "tokens that see later ones",
    "add_cross_attention": "attention to an encoder",
    "scale_attn_by_inverse_layer_idx": "a scale of attention for each layer",
    "rope_interleaved": "RoPE on neighbouring entries",
    "per_layer_config": "layers with settings of their own",
    "attention_chunk_size": "attention in chunks",
    "kv_sharing_modes": "layers that share a KV cache",
    "num_kv_shared_layers": "layers that share a KV cache",
    "configuration_files": "another config for each version of transformers",
} | dict.fromkeys(("scale_emb", "scale_depth", "dim_model_base"), "MiniCPM's scaling")


class Interpreted(NamedTuple):
    family: Family
    config: ModelConfig
    threshold: float  # of every unit, if the family stores none
    stated: dict[str, Any]  # config.json under Llama's keys


def read_config(stated: Values) -> Interpreted:
    if (kind := str(stated.get("model_type"))) in MISSING:
        raise CastrefError(f"the model_type {kind!r} needs {MISSING[kind]}, which castref does not have")
    check_choice("model_type", stated.get("model_type"), FAMILIES)
    family = FAMILIES[kind]
    stated = family.restated(stated)
    values = family.values(stated)
    _refuse_other_functions(stated)
    activations = {name: name for name in ACTIVATIONS} if family is FAMILIES["castref"] else _ACTIVATIONS
    check_choice("hidden_act", values["hidden_act"], activations)
    threshold: Any = values.get("hidden_act_param") if values["hidden_act"] == "fatrelu" else 0.0
    check_number("fatrelu's hidden_act_param", threshold, 0, 1e30)
    for ours, theirs in _SIZES.items():
        check_integer(theirs, values.get(theirs), 1, LIMITS[ours])
    sizes = {ours: values[theirs] for ours, theirs in _SIZES.items()}
    check_integer("head_dim", head_dim := values.get("head_dim", sizes["d_model"] // sizes["n_heads"]), 1)
    rope = read_rope(values, family, head_dim)
    if (scaling := rope["rope_scaling"]) and scaling.kind == "yarn" and family is not FAMILIES["castref"]:
        # Model cards say to add rope_scaling alone, which leaves max_position_embeddings as it was.
        stretched = min(int(scaling.factor * scaling.original_context), LIMITS["max_context"])
        sizes["max_context"] = max(sizes["max_context"], stretched)
    config = ModelConfig(
        **sizes | rope | family.features(values),
        n_kv_heads=values.get("num_key_value_heads", sizes["n_heads"]),
        head_dim=head_dim,
        norm_eps=values["rms_norm_eps"],
        tied_embeddings=values["tie_word_embeddings"],
        activation=activations[values["hidden_act"]],
    )
    return Interpreted(family, config, threshold, dict(stated))


def _refuse_other_functions(stated: Values) -> None:
    for key in ("quantization_config", "quantization"):  # the second is MLX's
        if stated.get(key) is not None:
            method = without_nulls(key, stated[key]).get("quant_method")
            how = f" with {method}" if method else ""
            raise CastrefError(f"weights quantised{how} ({key}) are not supported; give the original model")
    if not stated.get("is_causal", True):  # transformers takes a null for false too
        raise CastrefError("is_causal is off, so tokens see later ones; give a model that generates text")
    for key, what in _REFUSED.items():
        if stated.get(key):
            raise CastrefError(f"{key} asks for {what}, which is not supported; give a model without it")


def write_config(config: ModelConfig) -> dict[str, Any]:
    """The inverse of `read_config`, for the family "castref"."""
    windows = config.windows or [None] * config.n_layers
    if len(sizes := set(windows) - {None}) > 1:
        raise CastrefError("transformers has one size of sliding window for a model, and this one has several")
    fields = config.to_dict()
    return {
        "model_type": "castref",
        **{theirs: getattr(config, ours) for ours, theirs in _SIZES.items()},
        **{key: fields[key] for key in EXPORTED_FIELDS},
        **write_rope(config),
        "head_dim": config.head_dim,
        "num_key_value_heads": config.n_kv_heads,
        "rms_norm_eps": float(config.norm_eps),
        "tie_word_embeddings": config.tied_embeddings,
        "hidden_act": config.activation,
        "attention_bias": config.qkv_bias or config.attention_out_bias,
        "use_sliding_window": bool(sizes),
        "sliding_window": next(iter(sizes), None),
        "layer_types": [SLIDING if window else FULL for window in windows],
    }
