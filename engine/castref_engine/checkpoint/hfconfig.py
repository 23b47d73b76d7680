"""Reads and writes Hugging Face's config.json. What castref would compute differently from transformers is refused."""

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

from castref_engine.checkpoint.families import EXPORTED_FIELDS, FAMILIES, MISSING, WRAPPERS
from castref_engine.checkpoint.families.common import FULL, LINEAR, SLIDING, Family, Features, Values
from castref_engine.config import ACTIVATIONS, ModelConfig
from castref_engine.errors import CastrefError, check_choice, check_integer, check_number
from castref_engine.features import LIMITS, RopeScaling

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
_ORIGINAL, _PARTIAL = "original_max_position_embeddings", "partial_rotary_factor"
_OF_WINDOWS = "window_rope_parameters"  # in an export
# For each kind of RoPE scaling, its keys in config.json and their fields in `RopeScaling`.
_SCALING_KEYS = {
    "linear": {},
    "llama3": {_ORIGINAL: "original_context"} | {key: key for key in ("low_freq_factor", "high_freq_factor")},
    "yarn": {_ORIGINAL: "original_context", "beta_slow": "low_freq_factor", "beta_fast": "high_freq_factor"}
    | {key: key for key in ("attention_factor", "truncate")},
    "longrope": {_ORIGINAL: "original_context", "short_factor": "short_factors", "long_factor": "long_factors"}
    | {"attention_factor": "attention_factor"},
}


class Interpreted(NamedTuple):
    family: Family
    config: ModelConfig
    threshold: float  # of every unit, if the family stores none
    stated: dict[str, Any]  # config.json under Llama's keys


def read_config(stated: Values) -> Interpreted:
    if unwrap := WRAPPERS.get(str(stated.get("model_type"))):
        stated = unwrap(stated)
    if (kind := str(stated.get("model_type"))) in MISSING:
        raise CastrefError(f"the model_type {kind!r} needs {MISSING[kind]}, which castref does not have")
    check_choice("model_type", stated.get("model_type"), [*FAMILIES, *WRAPPERS])
    family = FAMILIES[kind]
    stated = family.restated(stated)
    values = family.values(stated)
    _refuse_other_functions({key: value for key, value in stated.items() if key not in family.reads})
    activations = {name: name for name in ACTIVATIONS} if family is FAMILIES["castref"] else _ACTIVATIONS
    check_choice("hidden_act", values["hidden_act"], activations)
    threshold: Any = values.get("hidden_act_param") if values["hidden_act"] == "fatrelu" else 0.0
    check_number("fatrelu's hidden_act_param", threshold, 0, 1e30)
    for ours, theirs in _SIZES.items():
        check_integer(theirs, values.get(theirs), 1, LIMITS[ours])
    sizes = {ours: values[theirs] for ours, theirs in _SIZES.items()}
    check_integer("head_dim", head_dim := values.get("head_dim", sizes["d_model"] // sizes["n_heads"]), 1)
    rope = _read_rope(values, family, head_dim)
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
    config.check_layers()
    return Interpreted(family, config, threshold, dict(stated))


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
    windows = config.windows or [None] * config.n_layers
    if len(sizes := set(windows) - {None}) > 1:
        raise CastrefError("transformers has one size of sliding window for a model, and this one has several")
    fields = config.to_dict()
    return {
        "model_type": "castref",
        **{theirs: getattr(config, ours) for ours, theirs in _SIZES.items()},
        **{key: fields[key] for key in EXPORTED_FIELDS},
        **_write_rope(config),
        "head_dim": config.head_dim,
        "num_key_value_heads": config.n_kv_heads,
        "rms_norm_eps": float(config.norm_eps),
        "tie_word_embeddings": config.tied_embeddings,
        "hidden_act": config.activation,
        "attention_bias": config.qkv_bias or config.attention_out_bias,
        "use_sliding_window": bool(sizes),
        "sliding_window": next(iter(sizes), None),
        "layer_types": [
            LINEAR if own.is_delta else SLIDING if window else FULL
            for own, window in zip(config.layers, windows, strict=True)
        ],
    }


def _read_rope(values: Values, family: Family, head_dim: int) -> Features:
    """The RoPE settings, wherever one version of transformers or another puts them."""
    main, of_windows = _rope_by_layer_type(values) if family.window_rope else _shared_rope(values)
    features = {"rope_theta": main["rope_theta"], "rope_scaling": _rope_scaling(main, values, family)}
    if of_windows:
        features["window_rope_theta"] = of_windows.get("rope_theta", main["rope_theta"])
        features["window_rope_scaling"] = _rope_scaling(of_windows, values, family)
    share = main.get(_PARTIAL, values.get(_PARTIAL, 1))
    if not family.partial_rope and (share != 1 or of_windows.get(_PARTIAL, 1) != 1):
        raise CastrefError(f"{_PARTIAL} is not supported for {values['model_type']}")
    check_number(_PARTIAL, share, 0, 1)
    if (entries := int(head_dim * share)) < head_dim:
        if entries % 2:
            raise CastrefError(f"{_PARTIAL} leaves RoPE {entries} entries of a head, which do not make pairs")
        features["rotary_pairs"] = entries // 2
    return features


def _write_rope(config: ModelConfig) -> dict[str, Any]:
    """The inverse of `_read_rope`, for the family "castref"."""
    written = {"rope_parameters": _rope_parameters(config.rope_theta, config.rope_scaling)}
    if config.rotary_pairs:  # whoever reads it rounds its product with head_dim down
        share = math.nextafter(2 * config.rotary_pairs / config.head_dim, 1)
        written["rope_parameters"][_PARTIAL] = share
    if config.window_rope_theta is not None:
        written[_OF_WINDOWS] = _rope_parameters(config.window_rope_theta, config.window_rope_scaling)
    return written


def _without_nulls(name: str, values: Any) -> dict[str, Any]:
    if not isinstance(values, Mapping):
        raise CastrefError(f"{name} must be a JSON object; got {values!r}")
    return {key: value for key, value in values.items() if value is not None}


def _rope_parameters(theta: float, scaling: RopeScaling | None) -> dict[str, Any]:
    if scaling is None:
        return {"rope_type": "default", "rope_theta": theta}
    own = {theirs: getattr(scaling, ours) for theirs, ours in _SCALING_KEYS[scaling.kind].items()}
    return {"rope_type": scaling.kind, "rope_theta": theta, "factor": scaling.factor} | own


def _shared_rope(values: Values) -> tuple[Values, Values]:
    new, old = (_without_nulls(key, values.get(key, {})) for key in ("rope_parameters", "rope_scaling"))
    if old and new.get("rope_theta", values["rope_theta"]) != old.get("rope_theta", values["rope_theta"]):
        raise CastrefError("rope_scaling hides the rope_theta in rope_parameters; put both in one of the two")
    rope = {"rope_theta": values["rope_theta"]} | (old or new)
    if any(isinstance(value, Mapping) for value in rope.values()):
        raise CastrefError(f"RoPE parameters for each type of layer are not supported for {values['model_type']}")
    rope |= {_ORIGINAL: values[_ORIGINAL]} if _ORIGINAL in values else {}
    return rope, _without_nulls(_OF_WINDOWS, values.get(_OF_WINDOWS, {}) if values["model_type"] == "castref" else {})


def _rope_by_layer_type(values: Values) -> tuple[Values, Values]:
    """As Gemma 3 states them. The older keys, rope_theta and rope_scaling, are those of its layers with no window."""
    new, old = (_without_nulls(key, values.get(key, {})) for key in ("rope_parameters", "rope_scaling"))
    if unknown := new.keys() - {FULL, SLIDING}:
        raise CastrefError(f"rope_parameters must be given for {FULL} and {SLIDING}; got {min(unknown)!r:.80}")
    full, sliding = (_without_nulls(f"rope_parameters for {kind}", new.get(kind, {})) for kind in (FULL, SLIDING))
    if not new:  # transformers then starts from this, which an older "type" does not replace
        full["rope_type"] = "default"
    return {"rope_theta": values["rope_theta"]} | full | old, {"rope_theta": values["rope_local_base_freq"]} | sliding


def _rope_scaling(rope: Values, values: Values, family: Family) -> RopeScaling | None:
    kind, context = rope.get("rope_type", rope.get("type", "default")), values["max_position_embeddings"]
    check_choice("RoPE type", kind, ("default", *_SCALING_KEYS, *family.rope_types))
    kind, original = family.rope_types.get(kind, kind), rope.get(_ORIGINAL, context)
    try:
        if kind == "llama3":
            return RopeScaling(kind, rope["factor"], original, rope["low_freq_factor"], rope["high_freq_factor"])
        if kind in ("default", "linear"):
            return RopeScaling(kind, rope["factor"]) if kind == "linear" else None
        check_integer(_ORIGINAL, original, 2 if kind == "longrope" else 1)
        check_number("the RoPE factor", factor := rope.get("factor", context / original), 1e-3, 1e9)
        if kind == "yarn":
            betas = rope.get("beta_slow") or 1.0, rope.get("beta_fast") or 32.0
            return RopeScaling(kind, factor, original, *betas, _yarn_gain(rope, factor), rope.get("truncate", True))
        gain = rope.get("attention_factor", math.sqrt(1 + math.log(max(factor, 1), original)))
        factors = {"short_factors": rope["short_factor"], "long_factors": rope["long_factor"]}
        return RopeScaling(kind, factor, original, attention_factor=gain, **factors)
    except KeyError as key:
        raise CastrefError(f"{kind} RoPE scaling needs {key}") from None


def _yarn_gain(rope: Values, factor: float) -> float:
    above, below = rope.get("mscale"), rope.get("mscale_all_dim")
    above, below = (above, below) if above and below else (1, 0)
    for value in (above, below):
        check_number("YaRN's mscale", value, 0, 1e3)
    stretch = 0.1 * math.log(max(factor, 1))
    return rope.get("attention_factor", (1 + above * stretch) / (1 + below * stretch))
