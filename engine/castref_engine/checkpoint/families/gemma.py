"""Gemma 2, 3 and 4."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from castref_engine.checkpoint import tensornames
from castref_engine.checkpoint.families.common import (
    FULL,
    SLIDING,
    Family,
    Features,
    Values,
    attention_biases,
    last_of_each,
    layer_types,
    layer_windows,
    refuse_other_values,
    text_of,
)
from castref_engine.errors import CastrefError, check_integer, check_number
from castref_engine.features import Experts, LayerGroup


def _gemma(values: Values, full_layers: Sequence[bool]) -> Features:
    check_number("query_pre_attn_scalar", values["query_pre_attn_scalar"], 1e-9, 1e9)
    windows = layer_windows(values, values.get("sliding_window"), [not full for full in full_layers])
    scales = {
        "embedding_scale": values["hidden_size"] ** 0.5,
        "attention_scale": values["query_pre_attn_scalar"] ** -0.5,
    }
    others = {"output_norms": True, "logit_cap": values.get("final_logit_softcapping")}
    return windows | scales | others | attention_biases(values)


def _gemma2(values: Values) -> Features:
    full_layers = [layer % 2 == 1 for layer in range(values["num_hidden_layers"])]
    return _gemma(values, full_layers) | {"attention_cap": values.get("attn_logit_softcapping")}


def _gemma3(values: Values) -> Features:
    """transformers gives it no cap on attention, whatever attn_logit_softcapping says."""
    return _gemma(values, last_of_each(values, "sliding_window_pattern")) | {"qk_norm": True}


def _gemma_keys(stated: Values) -> Values:
    return {**stated, "hidden_act": stated.get("hidden_activation")}


def _gemma3_text(stated: Values) -> Values:
    """transformers never caps the head of a multimodal Gemma, and ties it as the outer config says."""
    outer = {key: stated.get(key) for key in ("model_type", "tie_word_embeddings")}
    return _gemma_keys(text_of(stated) | outer | {"final_logit_softcapping": None})


def _gemma4_keys(stated: Values) -> Values:
    """Tokens see later ones only within an image, and a proportional RoPE is a partial one with a smaller base."""
    if "text_config" in stated:
        stated = text_of(stated) | {key: stated.get(key) for key in ("model_type", "tie_word_embeddings")}
    own = dict(_gemma_keys(stated))
    if own.get("use_bidirectional_attention") == "vision":
        del own["use_bidirectional_attention"]
    own["rope_parameters"] = ropes = stated.get("rope_parameters") or _GEMMA4_ROPES
    if (
        isinstance(ropes, Mapping)
        and isinstance(rope := ropes.get(FULL), Mapping)
        and rope.get("rope_type") == "proportional"
    ):
        linear = {"rope_type": "linear", "factor": rope["factor"]} if "factor" in rope else {}
        own |= {"rope_parameters": {**ropes, FULL: linear}, _PROPORTIONAL: rope}
    return own


def _gemma4(values: Values) -> Features:
    refuse_other_values(values, _FIXED)
    count = values["num_hidden_layers"]
    kinds = layer_types(values, [FULL if (layer + 1) % 6 == 0 else SLIDING for layer in range(count)], (FULL, SLIDING))
    kinds = [*kinds[:-1], FULL]  # whatever it says
    full = tuple(layer for layer, kind in enumerate(kinds) if kind == FULL)
    features = _gemma({**values, "layer_types": kinds, "query_pre_attn_scalar": 1}, [False] * count)
    features |= {"qk_norm": True, "value_norm": True, "layer_scales": True} | _layer_embeddings(values)

    heads = _full_heads(values, full)
    if rope := values.get(_PROPORTIONAL):
        check_number("partial_rotary_factor", share := rope.get("partial_rotary_factor", 1.0), 0, 1)
        check_number("rope_theta", theta := rope.get("rope_theta"), 1, 1e30)
        heads["rotary_pairs"] = pairs = int(share * heads["head_dim"] // 2)
        features["rope_theta"] = theta ** (2 * pairs / heads["head_dim"])
    groups = [LayerGroup(full, mixer="keys_as_values" if values.get("attention_k_eq_v") else None, **heads)]
    check_integer("num_kv_shared_layers", shared := values.get("num_kv_shared_layers", 0), 0, count - 1)
    if shared:
        width = 2 * values["intermediate_size"] if values.get("use_double_wide_mlp") else None
        groups.append(LayerGroup(tuple(range(count - shared, count)), mixer="shared_kv", d_ff=width))
    features["layer_groups"] = tuple(groups)
    return features | _with_experts(values, features) if values.get("enable_moe_block") else features


def _gemma4_unified(values: Values) -> Features:
    refuse_other_values(values, _FIXED_IF_UNIFIED)
    return _gemma4(values)


def _layer_embeddings(values: Values) -> Features:
    if not (size := values.get("hidden_size_per_layer_input")):
        return {}
    if values["hidden_act"] != "gelu_pytorch_tanh":
        raise CastrefError(f"embeddings for each layer need gelu_pytorch_tanh; got {values['hidden_act']!r}")
    check_integer("vocab_size_per_layer_input", rows := values["vocab_size_per_layer_input"], 1)
    if rows < values["vocab_size"]:
        raise CastrefError("vocab_size_per_layer_input leaves some tokens with no embedding for each layer")
    return {"layer_embedding_dim": size}


def _full_heads(values: Values, full: tuple[int, ...]) -> dict[str, Any]:
    """The heads of the layers with no window, under the keys of the releases or as transformers saves them."""
    if (stated := values.get("per_layer_config")) is None:
        count = values.get("num_global_key_value_heads") if values.get("attention_k_eq_v") else None
        heads = {"head_dim": values["global_head_dim"], "num_key_value_heads": count}
    else:
        listed = {str(key).lstrip("0") or "0": own for key, own in stated.items()} if isinstance(stated, dict) else {}
        heads = listed.get(str(full[0]), {})
        alike = isinstance(heads, dict) and listed == (dict.fromkeys(map(str, full), heads) if stated else {})
        if not alike or heads.keys() - {"head_dim", "num_key_value_heads"}:
            raise CastrefError(f"per_layer_config may only give all {FULL} layers other heads; got {stated!r:.80}")
    check_integer("global_head_dim", size := heads.get("head_dim", values["head_dim"]), 1)
    return {"head_dim": size, "n_kv_heads": heads.get("num_key_value_heads")}


def _with_experts(values: Values, dense: Features) -> Features:
    """Each layer becomes two. The first has the attention and the dense FFN, and the second has the experts."""
    for key in ("num_experts", "top_k_experts", "moe_intermediate_size"):
        check_integer(key, values.get(key), 1)
    experts, count = Experts(values["num_experts"], values["top_k_experts"]), 2 * values["num_hidden_layers"]
    first, second = tuple(range(0, count, 2)), tuple(range(1, count, 2))
    groups = [replace(group, layers=tuple(2 * layer for layer in group.layers)) for group in dense["layer_groups"]]
    return {
        "n_layers": count,
        "windows": dense["windows"] and tuple(dense["windows"][layer // 2] for layer in range(count)),
        "layer_groups": (*groups, LayerGroup(first, sets_aside=True), LayerGroup(second, mixer="none")),
        "dense_layers": first,
        "dense_d_ff": values["intermediate_size"],
        "experts": experts,
        "d_ff": experts.count * values["moe_intermediate_size"],
        "scaled_router": True,
    }


# Multimodal checkpoints state only what differs from these.
_GEMMA: dict[str, Any] = {"hidden_size": 2304, "intermediate_size": 9216, "num_hidden_layers": 26, "head_dim": 256}
_GEMMA |= {"num_attention_heads": 8, "num_key_value_heads": 4, "query_pre_attn_scalar": 256, "sliding_window": 4096}
_GEMMA |= {"hidden_act": "gelu_pytorch_tanh", "tie_word_embeddings": True}
_GEMMA2 = _GEMMA | {"vocab_size": 256_000, "max_position_embeddings": 8192}
_GEMMA2 |= {"attn_logit_softcapping": 50.0, "final_logit_softcapping": 30.0}
_GEMMA3 = _GEMMA | {"vocab_size": 262_208, "max_position_embeddings": 131_072, "sliding_window_pattern": 6}
_GEMMA3 |= {"rope_theta": 1e6, "rope_local_base_freq": 10_000.0}
_GEMMA4 = _GEMMA3 | {"vocab_size": 262_144, "num_hidden_layers": 30, "sliding_window": 512, "global_head_dim": 512}
_GEMMA4_ROPES = {FULL: {"rope_type": "proportional", "partial_rotary_factor": 0.25, "rope_theta": 1e6}, SLIDING: {}}
_PROPORTIONAL = "proportional_rope"  # a key of our own
_FIXED: Values = {
    "attn_logit_softcapping": ((), "a cap on attention"),
    "rope_scaling": (({},), "one RoPE for all layers"),
}
_FIXED_IF_UNIFIED = {
    "enable_moe_block": ((False,), "a mixture of experts"),
    "hidden_size_per_layer_input": ((0,), "embeddings for each layer"),
}
_USUAL = Family(
    _GEMMA4 | {"hidden_size_per_layer_input": 256, "vocab_size_per_layer_input": 262_144},
    _gemma4,
    tensornames.GEMMA4,
    _gemma4_keys,
    window_rope=True,
    reads=("per_layer_config", "num_kv_shared_layers"),
)
_UNIFIED = replace(
    _USUAL, defaults=_GEMMA4 | {"max_position_embeddings": 262_144, "sliding_window": 1024}, features=_gemma4_unified
)

FAMILIES = {
    "gemma2": Family(_GEMMA2, _gemma2, tensornames.GEMMA, _gemma_keys),
    "gemma3_text": Family(_GEMMA3, _gemma3, tensornames.GEMMA, _gemma_keys, window_rope=True),
    "gemma3": Family(_GEMMA3, _gemma3, tensornames.GEMMA, _gemma3_text, window_rope=True),
    **dict.fromkeys(("gemma4", "gemma4_text"), _USUAL),
    **dict.fromkeys(("gemma4_unified", "gemma4_unified_text"), _UNIFIED),
}
