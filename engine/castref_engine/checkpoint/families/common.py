"""What a family is, and the readers of the keys that several families have."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from castref_engine.checkpoint import tensornames
from castref_engine.checkpoint.tensornames import TensorNames
from castref_engine.errors import CastrefError, check_choice, check_integer
from castref_engine.features import Experts

Values = Mapping[str, Any]  # a config.json, with the family's defaults and without nulls
Features = dict[str, Any]  # fields of `ModelConfig`

FULL, SLIDING, LINEAR = "full_attention", "sliding_attention", "linear_attention"
_DEFAULTS = {"hidden_act": "silu", "rms_norm_eps": 1e-6, "rope_theta": 10_000.0, "tie_word_embeddings": False}
# A null in these does not bring the default back. It means no window, no cap, or as many KV heads as query heads.
_MEANINGFUL_NULLS = ("sliding_window", "num_key_value_heads", "attn_logit_softcapping", "final_logit_softcapping")


@dataclass(frozen=True)
class Family:
    defaults: Values  # what transformers assumes where config.json is silent
    features: Callable[[Values], Features]
    names: TensorNames = tensornames.LLAMA
    restated: Callable[[Values], Values] = dict  # its config.json, under Llama's keys
    rope_types: Mapping[str, str] = field(default_factory=dict)  # its own names for some
    partial_rope: bool = False  # whether it reads partial_rotary_factor
    window_rope: bool = False  # whether its layers with a window have a RoPE of their own
    reads: tuple[str, ...] = ()  # keys that any other family refuses

    def values(self, stated: Values) -> dict[str, Any]:
        kept = {key: value for key, value in stated.items() if value is not None or key in _MEANINGFUL_NULLS}
        return {key: value for key, value in {**_DEFAULTS, **self.defaults, **kept}.items() if value is not None}


def refuse_other_values(values: Values, fixed: Mapping[str, tuple[tuple[Any, ...], str]]) -> None:
    """For keys that transformers does not read: the values that mean what it computes, and what others ask for."""
    for key, (usual, what) in fixed.items():
        if key in values and values[key] not in usual:
            raise CastrefError(
                f"{key} {values[key]!r:.80} asks for {what}, which is not supported for {values['model_type']}"
            )


def attention_biases(values: Values) -> Features:
    return dict.fromkeys(("qkv_bias", "attention_out_bias"), values.get("attention_bias", False))


def biases(values: Values) -> Features:
    return attention_biases(values) | {"ffn_bias": values.get("mlp_bias", False)}


def layer_types(values: Values, implied: list[str], allowed: tuple[str, ...]) -> list[str]:
    """Each layer's type: as stated, or else as ``implied``."""
    if not isinstance(kinds := values.get("layer_types", implied), list) or len(kinds) != len(implied):
        raise CastrefError(f"layer_types must be a list for {len(implied)} layers; got {kinds!r:.80}")
    for kind in kinds:
        check_choice("layer type", kind, allowed)
    return kinds


def layer_windows(values: Values, window: Any, implied: Sequence[bool], others: tuple[str, ...] = ()) -> Features:
    """``implied`` says which layers have the window, unless layer_types does. That may also name ``others``."""
    usual = [SLIDING if has and window is not None else FULL for has in implied]
    kinds = layer_types(values, usual, (FULL, *others) if window is None else (FULL, SLIDING, *others))
    return {"windows": tuple(window if kind == SLIDING else None for kind in kinds) if SLIDING in kinds else None}


def one_window(values: Values) -> Features:
    if "layer_types" in values:
        raise CastrefError(f"layer_types is not supported for {values['model_type']}")
    return layer_windows(values, values.get("sliding_window"), [True] * values["num_hidden_layers"])


def last_of_each(values: Values, key: str) -> list[bool]:
    """For each layer, whether it is the last of a run whose length that key gives."""
    check_integer(key, values[key], 1)
    return [(layer + 1) % values[key] == 0 for layer in range(values["num_hidden_layers"])]


def mixture(values: Values, width: str, normalise: bool) -> Features:
    experts = Experts(values.get("num_local_experts", values["num_experts"]), values["num_experts_per_tok"], normalise)
    check_integer(width, values.get(width), 1)
    return {"experts": experts, "d_ff": experts.count * values[width]}


def text_of(stated: Values) -> dict[str, Any]:
    """The language model of a multimodal checkpoint, with what the outer config says of it."""
    if not isinstance(text := stated.get("text_config") or {}, Mapping):
        raise CastrefError(f"text_config must be a JSON object; got {text!r:.80}")
    outer = ("bos_token_id", "eos_token_id", "quantization_config", "quantization", "is_causal", "tie_word_embeddings")
    return {**text, **{key: stated[key] for key in outer if stated.get(key) is not None}}
