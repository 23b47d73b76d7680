"""Reads and writes the RoPE settings of a config.json, wherever one version of transformers or another puts them."""

import math
from collections.abc import Mapping
from typing import Any

from castref_engine.checkpoint.families import FULL, SLIDING, Family, Features, Values
from castref_engine.config import ModelConfig, RopeScaling
from castref_engine.errors import CastrefError, check_choice, check_integer, check_number

_ORIGINAL, _PARTIAL = "original_max_position_embeddings", "partial_rotary_factor"
_OF_WINDOWS = "window_rope_parameters"  # in an export
# Their keys and our fields, for each kind of scaling.
_SCALING_KEYS = {
    "linear": {},
    "llama3": {_ORIGINAL: "original_context"} | {key: key for key in ("low_freq_factor", "high_freq_factor")},
    "yarn": {_ORIGINAL: "original_context", "beta_slow": "low_freq_factor", "beta_fast": "high_freq_factor"}
    | {key: key for key in ("attention_factor", "truncate")},
    "longrope": {_ORIGINAL: "original_context", "short_factor": "short_factors", "long_factor": "long_factors"}
    | {"attention_factor": "attention_factor"},
}


def read_rope(values: Values, family: Family, head_dim: int) -> Features:
    main, of_windows = _by_kind_of_layer(values) if family.window_rope else _for_all_layers(values)
    features = {"rope_theta": main["rope_theta"], "rope_scaling": _scaling(main, values, family)}
    if of_windows:
        features["window_rope_theta"] = of_windows.get("rope_theta", main["rope_theta"])
        features["window_rope_scaling"] = _scaling(of_windows, values, family)
    share = main.get(_PARTIAL, values.get(_PARTIAL, 1))
    if not family.partial_rope and (share != 1 or of_windows.get(_PARTIAL, 1) != 1):
        raise CastrefError(f"{_PARTIAL} is not supported for {values['model_type']}")
    check_number(_PARTIAL, share, 0, 1)
    if (entries := int(head_dim * share)) < head_dim:
        if entries % 2:
            raise CastrefError(f"{_PARTIAL} leaves RoPE {entries} entries of a head, which do not make pairs")
        features["rotary_pairs"] = entries // 2
    return features


def write_rope(config: ModelConfig) -> dict[str, Any]:
    """The inverse of `read_rope`, for the family "castref"."""
    written = {"rope_parameters": _parameters(config.rope_theta, config.rope_scaling)}
    if config.rotary_pairs:  # whoever reads it rounds its product with head_dim down
        share = math.nextafter(2 * config.rotary_pairs / config.head_dim, 1)
        written["rope_parameters"][_PARTIAL] = share
    if config.window_rope_theta is not None:
        written[_OF_WINDOWS] = _parameters(config.window_rope_theta, config.window_rope_scaling)
    return written


def without_nulls(name: str, values: Any) -> dict[str, Any]:
    if not isinstance(values, Mapping):
        raise CastrefError(f"{name} must be a JSON object; got {values!r}")
    return {key: value for key, value in values.items() if value is not None}


def _parameters(theta: float, scaling: RopeScaling | None) -> dict[str, Any]:
    if scaling is None:
        return {"rope_type": "default", "rope_theta": theta}
    own = {theirs: getattr(scaling, ours) for theirs, ours in _SCALING_KEYS[scaling.kind].items()}
    return {"rope_type": scaling.kind, "rope_theta": theta, "factor": scaling.factor} | own


def _for_all_layers(values: Values) -> tuple[Values, Values]:
    new, old = (without_nulls(key, values.get(key, {})) for key in ("rope_parameters", "rope_scaling"))
    if old and new.get("rope_theta", values["rope_theta"]) != old.get("rope_theta", values["rope_theta"]):
        raise CastrefError("rope_scaling hides the rope_theta in rope_parameters; put both in one of the two")
    rope = {"rope_theta": values["rope_theta"]} | (old or new)
    if any(isinstance(value, Mapping) for value in rope.values()):
        raise CastrefError(f"RoPE parameters for each type of layer are not supported for {values['model_type']}")
    rope |= {_ORIGINAL: values[_ORIGINAL]} if _ORIGINAL in values else {}
    return rope, without_nulls(_OF_WINDOWS, values.get(_OF_WINDOWS, {}) if values["model_type"] == "castref" else {})


def _by_kind_of_layer(values: Values) -> tuple[Values, Values]:
    """As Gemma 3 states them. The older keys, rope_theta and rope_scaling, are those of its layers with no window."""
    new, old = (without_nulls(key, values.get(key, {})) for key in ("rope_parameters", "rope_scaling"))
    if unknown := new.keys() - {FULL, SLIDING}:
        raise CastrefError(f"rope_parameters must be given for {FULL} and {SLIDING}; got {min(unknown)!r:.80}")
    full, sliding = (without_nulls(f"rope_parameters for {kind}", new.get(kind, {})) for kind in (FULL, SLIDING))
    if not new:  # transformers then starts from this, which an older "type" does not replace
        full["rope_type"] = "default"
    return {"rope_theta": values["rope_theta"]} | full | old, {"rope_theta": values["rope_local_base_freq"]} | sliding


def _scaling(rope: Values, values: Values, family: Family) -> RopeScaling | None:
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
