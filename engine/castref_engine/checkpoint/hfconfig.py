"""Reads and writes Hugging Face's config.json. What castref would compute differently from transformers is refused."""

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

from castref_engine.checkpoint.families import EXPORTED_FIELDS, FAMILIES, Family, Values
from castref_engine.config import ACTIVATIONS, LIMITS, ModelConfig, RopeScaling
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
_ORIGINAL = {"original_max_position_embeddings": "original_context"}
_SCALING_KEYS = {
    "linear": {},
    "llama3": _ORIGINAL | {key: key for key in ("low_freq_factor", "high_freq_factor")},
    "yarn": _ORIGINAL
    | {"beta_slow": "low_freq_factor", "beta_fast": "high_freq_factor"}
    | {key: key for key in ("attention_factor", "truncate")},
}
# Each changes the result in a way that castref does not compute.
_REFUSED = {
    "mlp_bias": "biases in the FFN",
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


def read_config(stated: Values) -> Interpreted:
    check_choice("model_type", stated.get("model_type"), FAMILIES)
    family = FAMILIES[stated["model_type"]]
    values = family.values(stated)
    _refuse_other_functions(stated)
    activations = {name: name for name in ACTIVATIONS} if family is FAMILIES["castref"] else _ACTIVATIONS
    check_choice("hidden_act", values["hidden_act"], activations)
    threshold: Any = values.get("hidden_act_param") if values["hidden_act"] == "fatrelu" else 0.0
    check_number("fatrelu's hidden_act_param", threshold, 0, 1e30)
    for ours, theirs in _SIZES.items():
        check_integer(theirs, values.get(theirs), 1, LIMITS[ours])
    sizes = {ours: values[theirs] for ours, theirs in _SIZES.items()}
    rope = _rope_parameters(values)
    scaling = _rope_scaling(rope, sizes["max_context"])
    if scaling and scaling.kind == "yarn" and family is not FAMILIES["castref"]:
        # Model cards say to add rope_scaling alone, which leaves max_position_embeddings as it was.
        stretched = min(int(scaling.factor * scaling.original_context), LIMITS["max_context"])
        sizes["max_context"] = max(sizes["max_context"], stretched)
    config = ModelConfig(
        **sizes | family.features(values),
        n_kv_heads=values.get("num_key_value_heads", sizes["n_heads"]),
        head_dim=values.get("head_dim", sizes["d_model"] // sizes["n_heads"]),
        norm_eps=values["rms_norm_eps"],
        rope_theta=rope["rope_theta"],
        rope_scaling=scaling,
        tied_embeddings=values["tie_word_embeddings"],
        activation=activations[values["hidden_act"]],
    )
    return Interpreted(family, config, threshold)


def _refuse_other_functions(stated: Values) -> None:
    for key in ("quantization_config", "quantization"):  # the second is MLX's
        if stated.get(key) is not None:
            method = _without_nulls(key, stated[key]).get("quant_method")
            how = f" with {method}" if method else ""
            raise CastrefError(f"weights quantised{how} ({key}) are not supported; give the original model")
    if not stated.get("is_causal", True):  # transformers takes a null for false too
        raise CastrefError("is_causal is off, so tokens see later ones; give a model that generates text")
    for key, what in _REFUSED.items():
        if stated.get(key):
            raise CastrefError(f"{key} asks for {what}, which is not supported; give a model without it")


def write_config(config: ModelConfig) -> dict[str, Any]:
    """The inverse of `read_config`, for the family "castref"."""
    if config.experts:
        raise CastrefError("a mixture of experts cannot be exported")
    windows = config.windows or [None] * config.n_layers
    if len(sizes := set(windows) - {None}) > 1:
        raise CastrefError("transformers has one size of sliding window for a model, and this one has several")
    rope: dict[str, Any] = {"rope_type": "default", "rope_theta": config.rope_theta}
    if scaling := config.rope_scaling:
        rope |= {"rope_type": scaling.kind, "factor": scaling.factor}
        rope |= {theirs: getattr(scaling, ours) for theirs, ours in _SCALING_KEYS[scaling.kind].items()}
    return {
        "model_type": "castref",
        **{theirs: getattr(config, ours) for ours, theirs in _SIZES.items()},
        **{key: getattr(config, key) for key in EXPORTED_FIELDS},
        "head_dim": config.head_dim,
        "num_key_value_heads": config.n_kv_heads,
        "rms_norm_eps": float(config.norm_eps),
        "rope_parameters": rope,
        "tie_word_embeddings": config.tied_embeddings,
        "hidden_act": config.activation,
        "attention_bias": config.qkv_bias or config.attention_out_bias,
        "use_sliding_window": bool(sizes),
        "sliding_window": next(iter(sizes), None),
        "layer_types": ["sliding_attention" if window else "full_attention" for window in windows],
    }


def _rope_parameters(values: Values) -> dict[str, Any]:
    """Gathered from wherever one version of transformers or another puts them."""
    new, old = (_without_nulls(key, values.get(key, {})) for key in ("rope_parameters", "rope_scaling"))
    if old and new.get("rope_theta", values["rope_theta"]) != old.get("rope_theta", values["rope_theta"]):
        raise CastrefError("rope_scaling hides the rope_theta in rope_parameters; put both in one of the two")
    rope = {key: values[key] for key in ("rope_theta", "partial_rotary_factor") if key in values} | (old or new)
    if any(isinstance(value, Mapping) for value in rope.values()):
        raise CastrefError("RoPE parameters for each type of layer are not supported")
    if rope.get("partial_rotary_factor", 1) != 1:
        raise CastrefError("partial_rotary_factor is not supported")
    key = "original_max_position_embeddings"
    return rope | {key: values.get(key, rope.get(key, values["max_position_embeddings"]))}


def _rope_scaling(rope: Values, max_context: int) -> RopeScaling | None:
    kind, original = rope.get("rope_type", rope.get("type", "default")), rope["original_max_position_embeddings"]
    check_choice("RoPE type", kind, ("default", "linear", "llama3", "yarn"))
    if kind == "yarn":
        check_integer("original_max_position_embeddings", original, 1)
        factor = rope.get("factor", max_context / original)
        betas = rope.get("beta_slow") or 1.0, rope.get("beta_fast") or 32.0
        return RopeScaling(kind, factor, original, *betas, _yarn_gain(rope, factor), rope.get("truncate", True))
    try:
        if kind == "llama3":
            return RopeScaling(kind, rope["factor"], original, rope["low_freq_factor"], rope["high_freq_factor"])
        return RopeScaling(kind, rope["factor"]) if kind == "linear" else None
    except KeyError as key:
        raise CastrefError(f"{kind} RoPE scaling needs {key}") from None


def _yarn_gain(rope: Values, factor: float) -> float:
    check_number("the RoPE factor", factor, 1e-3, 1e9)
    above, below = rope.get("mscale"), rope.get("mscale_all_dim")
    above, below = (above, below) if above and below else (1, 0)
    for value in (above, below):
        check_number("YaRN's mscale", value, 0, 1e3)
    stretch = 0.1 * math.log(max(factor, 1))
    return rope.get("attention_factor", (1 + above * stretch) / (1 + below * stretch))


def _without_nulls(name: str, values: Any) -> dict[str, Any]:
    if not isinstance(values, Mapping):
        raise CastrefError(f"{name} must be a JSON object; got {values!r}")
    return {key: value for key, value in values.items() if value is not None}
