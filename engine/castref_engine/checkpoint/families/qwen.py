"""Qwen2, Qwen3 and Qwen3.5, with their mixtures."""

from dataclasses import replace
from typing import Any

from castref_engine.checkpoint import tensornames
from castref_engine.checkpoint.families.common import (
    FULL,
    LINEAR,
    Family,
    Features,
    Values,
    attention_biases,
    last_of_each,
    layer_types,
    layer_windows,
    mixture,
    one_window,
    refuse_other_values,
    text_of,
)
from castref_engine.errors import CastrefError, check_choice, check_integer
from castref_engine.features import DeltaNet, Experts, LayerGroup
from castref_engine.memory import ceil_div


def windows(values: Values, others: tuple[str, ...] = ()) -> Features:
    check_integer("max_window_layers", first := values["max_window_layers"], 0)
    window = values.get("sliding_window") if values.get("use_sliding_window") else None
    return layer_windows(values, window, [layer >= first for layer in range(values["num_hidden_layers"])], others)


def _qwen2(values: Values) -> Features:
    return windows(values) | {"qkv_bias": True}


def _qwen3(values: Values) -> Features:
    return windows(values) | attention_biases(values) | {"qk_norm": True}


def _qwen2_moe(values: Values) -> Features:
    if values.get("use_sliding_window"):
        raise CastrefError("use_sliding_window is not supported for qwen2_moe")
    layer_types(values, [FULL] * values["num_hidden_layers"], (FULL,))
    return {"qkv_bias": values.get("qkv_bias", True)} | _with_shared_expert(values, _some_mixtures(values))


def _qwen3_moe(values: Values) -> Features:
    features = (one_window(values) if values.get("use_sliding_window") else {}) | attention_biases(values)
    return features | {"qk_norm": True} | _some_mixtures(values)


def _some_mixtures(values: Values) -> Features:
    """The experts, and the layers that have none."""
    if not isinstance(listed := values.get("mlp_only_layers", []), list):
        raise CastrefError(f"mlp_only_layers must be a list; got {listed!r:.80}")
    mixed = last_of_each(values, "decoder_sparse_step")
    dense = [layer for layer in range(len(mixed)) if layer in listed or not mixed[layer]]
    if len(dense) == len(mixed) or values.get("num_local_experts", values["num_experts"]) == 0:
        return {}
    features = {"dense_layers": dense, "dense_d_ff": values["intermediate_size"]} if dense else {}
    return features | mixture(values, "moe_intermediate_size", values.get("norm_topk_prob", False))


def _qwen3_5(values: Values) -> Features:
    check_choice("hidden_act", values["hidden_act"], ("silu", "swish"))  # which the DeltaNet's convolution has too
    refuse_other_values(values, _FIXED)
    implied = [FULL if last else LINEAR for last in last_of_each(values, "full_attention_interval")]
    kinds = layer_types(values, implied, (FULL, LINEAR))
    keys = ("num_key_heads", "num_value_heads", "key_head_dim", "value_head_dim", "conv_kernel_dim")
    group = LayerGroup(tuple(layer for layer, kind in enumerate(kinds) if kind == LINEAR), mixer="delta_net")
    delta = {"delta_net": DeltaNet(*(values[f"linear_{key}"] for key in keys)), "layer_groups": (group,)}
    return delta | attention_biases(values) | {"qk_norm": True, "attention_gate": True}


def _qwen3_5_moe(values: Values) -> Features:
    refuse_other_values(values, _FIXED_IN_MIXTURES)
    return _qwen3_5(values) | _with_shared_expert(values, mixture(values, "moe_intermediate_size", True))


def _with_shared_expert(values: Values, features: Features) -> Features:
    """The shared expert becomes as many of the others' width as it fills."""
    if not (routed := features.get("experts")):
        return features
    check_integer("shared_expert_intermediate_size", shared_width := values["shared_expert_intermediate_size"], 1)
    shared = ceil_div(shared_width, width := values["moe_intermediate_size"])
    experts = Experts(routed.count + shared, routed.active + shared, routed.normalise, shared=shared)
    return features | {"experts": experts, "d_ff": experts.count * width}


def _multimodal(stated: Values) -> Values:
    """Some fine-tuning tools save the text alone, under the multimodal model_type."""
    return text_of(stated) | {"model_type": stated["model_type"]} if "text_config" in stated else stated


DEFAULTS = {
    "max_position_embeddings": 32_768,
    "num_key_value_heads": 32,
    "sliding_window": 4096,
    "max_window_layers": 28,
}
_MIXTURE = DEFAULTS | {"num_key_value_heads": 4, "num_experts": 128, "num_experts_per_tok": 8}
_MIXTURE |= {"moe_intermediate_size": 768, "decoder_sparse_step": 1}
_QWEN2_MIXTURE = _MIXTURE | {"num_key_value_heads": 16, "num_experts": 60, "num_experts_per_tok": 4}
_QWEN2_MIXTURE |= {"moe_intermediate_size": 1408, "shared_expert_intermediate_size": 5632}
_QWEN3_5: dict[str, Any] = {
    "vocab_size": 248_320,
    "hidden_size": 4096,
    "intermediate_size": 12_288,
    "num_hidden_layers": 32,
}
_QWEN3_5 |= {"num_attention_heads": 16, "num_key_value_heads": 4, "head_dim": 256, "max_position_embeddings": 32_768}
_QWEN3_5 |= {"linear_num_key_heads": 16, "linear_num_value_heads": 32, "linear_conv_kernel_dim": 4}
_QWEN3_5 |= {"linear_key_head_dim": 128, "linear_value_head_dim": 128, "full_attention_interval": 4}
_QWEN3_5 |= {"partial_rotary_factor": 0.25}
_QWEN3_5_MIXTURE = _QWEN3_5 | {"hidden_size": 2048, "num_hidden_layers": 40, "num_key_value_heads": 2}
_QWEN3_5_MIXTURE |= {"num_experts": 256, "num_experts_per_tok": 8}
_QWEN3_5_MIXTURE |= {"moe_intermediate_size": 512, "shared_expert_intermediate_size": 512}
_FIXED = {
    "attn_output_gate": ((True,), "attention with no gate"),
    "output_gate_type": (("silu", "swish"), "another activation in the DeltaNet's gate"),
    "use_sliding_window": ((False,), "a sliding window"),
}
_FIXED_IN_MIXTURES = {
    "norm_topk_prob": ((True,), "experts' scores that are not normalised"),
    "mlp_only_layers": (([],), "layers with no experts"),
    "decoder_sparse_step": ((1,), "layers with no experts"),
}
_DENSE = Family(_QWEN3_5, _qwen3_5, tensornames.QWEN3_5, _multimodal, partial_rope=True)

FAMILIES = {
    "qwen2": Family(DEFAULTS, _qwen2),
    "qwen2_moe": Family(_QWEN2_MIXTURE, _qwen2_moe, tensornames.QWEN2_MIXTURE),
    "qwen3": Family(DEFAULTS | {"head_dim": 128}, _qwen3),
    "qwen3_moe": Family(_MIXTURE, _qwen3_moe, tensornames.QWEN_MIXTURE),
    **dict.fromkeys(("qwen3_5", "qwen3_5_text"), _DENSE),
    **dict.fromkeys(
        ("qwen3_5_moe", "qwen3_5_moe_text"), replace(_DENSE, defaults=_QWEN3_5_MIXTURE, features=_qwen3_5_moe)
    ),
}
