"""Hugging Face model families. Each is one entry: its defaults, the features that it has, and its tensors' names."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from castref_engine.checkpoint import tensornames
from castref_engine.checkpoint.tensornames import TensorNames
from castref_engine.config import Experts, QueryGrowth
from castref_engine.errors import CastrefError, check_choice, check_integer, check_number

Values = Mapping[str, Any]  # a config.json, with the family's defaults and without nulls
Features = dict[str, Any]  # fields of `ModelConfig`

FULL, SLIDING = "full_attention", "sliding_attention"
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

    def values(self, stated: Values) -> dict[str, Any]:
        kept = {key: value for key, value in stated.items() if value is not None or key in _MEANINGFUL_NULLS}
        return {key: value for key, value in {**_DEFAULTS, **self.defaults, **kept}.items() if value is not None}


def _attention_biases(values: Values) -> Features:
    return dict.fromkeys(("qkv_bias", "attention_out_bias"), values.get("attention_bias", False))


def _biases(values: Values) -> Features:
    return _attention_biases(values) | {"ffn_bias": values.get("mlp_bias", False)}


def _windows(values: Values, window: Any, implied: Sequence[bool]) -> Features:
    """``implied`` says which layers have the window, unless layer_types does."""
    kinds = values.get("layer_types", [SLIDING if has and window is not None else FULL for has in implied])
    if not isinstance(kinds, list):
        raise CastrefError(f"layer_types must be a list; got {kinds!r}")
    for kind in kinds:
        check_choice("layer type", kind, (FULL,) if window is None else (FULL, SLIDING))
    return {"windows": tuple(window if kind == SLIDING else None for kind in kinds) if SLIDING in kinds else None}


def _one_window(values: Values) -> Features:
    if "layer_types" in values:
        raise CastrefError(f"layer_types is not supported for {values['model_type']}")
    return _windows(values, values.get("sliding_window"), [True] * values["num_hidden_layers"])


def _no_window(values: Values) -> Features:
    """With a window, transformers scores such a model over every position, but generates from the window's alone."""
    window, context = values.get("sliding_window"), values["max_position_embeddings"]
    if isinstance(window, int) and 0 < window < context:
        cure = "remove it, or set model_type to mistral to use it" if values["model_type"] == "llama" else "remove it"
        raise CastrefError(f"a {values['model_type']} has no sliding_window; {cure}")
    return {}


def _every(values: Values, key: str) -> list[bool]:
    """For each layer, whether it is the last of a run whose length that key gives."""
    check_integer(key, values[key], 1)
    return [(layer + 1) % values[key] == 0 for layer in range(values["num_hidden_layers"])]


def _llama(values: Values) -> Features:
    return _no_window(values) | _biases(values)


def _mistral(values: Values) -> Features:
    """With layer_types, transformers runs it as Ministral."""
    return _windows(values, values.get("sliding_window"), [True] * values["num_hidden_layers"])


def _ministral3(values: Values) -> Features:
    rope = values.get("rope_scaling") or values["rope_parameters"]
    keys = ("llama_4_scaling_beta", "original_max_position_embeddings")
    if missing := [key for key in keys if key not in rope]:
        raise CastrefError(f"the rope_parameters of a ministral3 need {missing[0]}")
    return _one_window(values) | {"query_growth": QueryGrowth(*(rope[key] for key in keys))}


def _ministral3_keys(stated: Values) -> Values:
    if stated.get("rope_scaling") or stated.get("rope_parameters"):
        return stated
    return {**stated, "rope_parameters": _MINISTRAL3_ROPE}


def _qwen_windows(values: Values) -> Features:
    check_integer("max_window_layers", first := values["max_window_layers"], 0)
    window = values.get("sliding_window") if values.get("use_sliding_window") else None
    return _windows(values, window, [layer >= first for layer in range(values["num_hidden_layers"])])


def _qwen2(values: Values) -> Features:
    return _qwen_windows(values) | {"qkv_bias": True}


def _qwen3(values: Values) -> Features:
    return _qwen_windows(values) | _attention_biases(values) | {"qk_norm": True}


def _experts(values: Values, width: str, normalise: bool) -> Features:
    experts = Experts(values.get("num_local_experts", values["num_experts"]), values["num_experts_per_tok"], normalise)
    check_integer(width, values.get(width), 1)
    return {"experts": experts, "d_ff": experts.count * values[width]}


def _mixtral(values: Values) -> Features:
    return _one_window(values) | _experts(values, "intermediate_size", True)


def _qwen3_moe(values: Values) -> Features:
    features = (_one_window(values) if values.get("use_sliding_window") else {}) | _attention_biases(values)
    features["qk_norm"] = True
    if not isinstance(listed := values.get("mlp_only_layers", []), list):
        raise CastrefError(f"mlp_only_layers must be a list; got {listed!r:.80}")
    mixed = _every(values, "decoder_sparse_step")
    dense = [layer for layer in range(len(mixed)) if layer in listed or not mixed[layer]]
    if len(dense) == len(mixed) or values.get("num_local_experts", values["num_experts"]) == 0:
        return features
    if dense:
        features |= {"dense_layers": dense, "dense_d_ff": values["intermediate_size"]}
    return features | _experts(values, "moe_intermediate_size", values.get("norm_topk_prob", False))


def _gemma(values: Values, full_layers: Sequence[bool]) -> Features:
    check_number("query_pre_attn_scalar", values["query_pre_attn_scalar"], 1e-9, 1e9)
    windows = _windows(values, values.get("sliding_window"), [not full for full in full_layers])
    scales = {
        "embedding_scale": values["hidden_size"] ** 0.5,
        "attention_scale": values["query_pre_attn_scalar"] ** -0.5,
    }
    others = {"output_norms": True, "logit_cap": values.get("final_logit_softcapping")}
    return windows | scales | others | _attention_biases(values)


def _gemma2(values: Values) -> Features:
    full_layers = [layer % 2 == 1 for layer in range(values["num_hidden_layers"])]
    return _gemma(values, full_layers) | {"attention_cap": values.get("attn_logit_softcapping")}


def _gemma3(values: Values) -> Features:
    """transformers gives it no cap on attention, whatever attn_logit_softcapping says."""
    return _gemma(values, _every(values, "sliding_window_pattern")) | {"qk_norm": True}


def _gemma_keys(stated: Values) -> Values:
    return {**stated, "hidden_act": stated.get("hidden_activation")}


def _text_of(stated: Values) -> dict[str, Any]:
    """The language model of a multimodal checkpoint, with what the outer config says of it."""
    if not isinstance(text := stated.get("text_config") or {}, Mapping):
        raise CastrefError(f"text_config must be a JSON object; got {text!r:.80}")
    outer = ("bos_token_id", "eos_token_id", "quantization_config", "quantization", "is_causal", "tie_word_embeddings")
    return {**text, **{key: stated[key] for key in outer if stated.get(key) is not None}}


def _gemma3_text(stated: Values) -> Values:
    """transformers never caps the head of a multimodal Gemma, and ties it as the outer config says."""
    outer = {key: stated.get(key) for key in ("model_type", "tie_word_embeddings")}
    return _gemma_keys(_text_of(stated) | outer | {"final_logit_softcapping": None})


def _mistral3_text(stated: Values) -> Values:
    text = {"model_type": "mistral", "tie_word_embeddings": True} | _text_of(stated)
    check_choice("the text model of a mistral3", text["model_type"], ("mistral", "ministral3"))
    return text


def _smollm3(values: Values) -> Features:
    count = values["num_hidden_layers"]
    rotated = values.get("no_rope_layers", [not last for last in _every(values, "no_rope_layer_interval")])
    if not isinstance(rotated, list) or len(rotated) < count:
        raise CastrefError(f"no_rope_layers must list a 1 or a 0 for each of {count} layers; got {rotated!r:.80}")
    implied = [bool(values.get("use_sliding_window")) and not rotated[layer] for layer in range(count)]
    unrotated = {"unrotated_layers": [layer for layer in range(count) if not rotated[layer]]}
    return _windows(values, values.get("sliding_window"), implied) | unrotated | _biases(values)


def _granite(values: Values) -> Features:
    check_number("logits_scaling", divisor := values.get("logits_scaling", 1.0), 1e-9, 1e9)
    scales = {f"{name}_scale": values.get(f"{name}_multiplier", 1.0) for name in ("embedding", "residual", "attention")}
    return _llama(values) | scales | {"logit_scale": 1 / divisor}


def _gpt2(values: Values) -> Features:
    biases = dict.fromkeys(("qkv_bias", "attention_out_bias", "ffn_bias"), True)
    positions = {"learned_positions": True, "unrotated_layers": list(range(values["num_hidden_layers"]))}
    scale = None if values.get("scale_attn_weights", True) else 1.0
    return biases | positions | {"gated": False, "layer_norm": True, "attention_scale": scale}


_GPT2_KEYS = {
    "hidden_size": ("n_embd", 768),
    "num_hidden_layers": ("n_layer", 12),
    "num_attention_heads": ("n_head", 12),
    "max_position_embeddings": ("n_positions", 1024),
}


def _gpt2_keys(stated: Values) -> Values:
    sizes = {key: stated.get(key, stated.get(own, default)) for key, (own, default) in _GPT2_KEYS.items()}
    check_integer("n_embd", sizes["hidden_size"], 1)
    others = {"hidden_act": stated.get("activation_function"), "rms_norm_eps": stated.get("layer_norm_epsilon")}
    others |= dict.fromkeys(("num_key_value_heads", "head_dim", "rope_scaling", "rope_parameters"))  # it reads none
    return {**stated, **sizes, **others, "intermediate_size": stated.get("n_inner") or 4 * sizes["hidden_size"]}


# The fields of `ModelConfig` that an export's config.json has under their own names. Those that it lacks keep their
# defaults, so that earlier exports load.
EXPORTED_FIELDS = (
    *("qk_norm", "qkv_bias", "attention_out_bias", "ffn_bias", "layer_norm", "output_norms"),
    *("gated", "gate_rank", "up_activation", "experts", "dense_layers", "dense_d_ff"),
    *("thinned", "first_unthinned", "depth_scale", "exact_rows", "learned_positions", "unrotated_layers"),
    *("embedding_scale", "residual_scale", "attention_scale", "logit_scale", "attention_cap", "logit_cap"),
    "query_growth",
)


def _exported(values: Values) -> Features:
    features = _qwen_windows(values) | {key: values[key] for key in EXPORTED_FIELDS if key in values}
    nested = {"experts": (Experts, "a count and the active ones"), "query_growth": (QueryGrowth, "a rate and a span")}
    for key in nested.keys() & values.keys():
        build, needed = nested[key]
        try:
            features[key] = build(**values[key])
        except TypeError:
            raise CastrefError(f"{key} must give {needed}; got {values[key]!r:.80}") from None
    return features


_LLAMA = Family({"max_position_embeddings": 2048}, _llama)
_MISTRAL = {"max_position_embeddings": 131_072, "num_key_value_heads": 8, "sliding_window": 4096}
_MINISTRAL3 = {"max_position_embeddings": 262_144, "num_key_value_heads": 8, "head_dim": 128, "rms_norm_eps": 1e-5}
_MINISTRAL3_ROPE = {"rope_type": "yarn", "rope_theta": 1e6, "factor": 16.0, "mscale": 1.0, "mscale_all_dim": 1.0}
_MINISTRAL3_ROPE |= {"original_max_position_embeddings": 16_384, "llama_4_scaling_beta": 0.1}
_MIXTRAL = {"max_position_embeddings": 131_072, "num_key_value_heads": 8, "rms_norm_eps": 1e-5, "rope_theta": 1e6}
_MIXTRAL |= {"num_experts": 8, "num_experts_per_tok": 2}
_QWEN = {"max_position_embeddings": 32_768, "num_key_value_heads": 32, "sliding_window": 4096, "max_window_layers": 28}
_QWEN_MIXTURE = _QWEN | {"num_key_value_heads": 4, "num_experts": 128, "num_experts_per_tok": 8}
_QWEN_MIXTURE |= {"moe_intermediate_size": 768, "decoder_sparse_step": 1}
# Multimodal checkpoints state only what differs from these.
_GEMMA: dict[str, Any] = {"hidden_size": 2304, "intermediate_size": 9216, "num_hidden_layers": 26, "head_dim": 256}
_GEMMA |= {"num_attention_heads": 8, "num_key_value_heads": 4, "query_pre_attn_scalar": 256, "sliding_window": 4096}
_GEMMA |= {"hidden_act": "gelu_pytorch_tanh", "tie_word_embeddings": True}
_GEMMA2 = _GEMMA | {"vocab_size": 256_000, "max_position_embeddings": 8192}
_GEMMA2 |= {"attn_logit_softcapping": 50.0, "final_logit_softcapping": 30.0}
_GEMMA3 = _GEMMA | {"vocab_size": 262_208, "max_position_embeddings": 131_072, "sliding_window_pattern": 6}
_GEMMA3 |= {"rope_theta": 1e6, "rope_local_base_freq": 10_000.0}
_PHI = {"max_position_embeddings": 4096, "original_max_position_embeddings": 4096, "rms_norm_eps": 1e-5}
_SMOLLM3 = {"max_position_embeddings": 32_768, "num_key_value_heads": 4, "rope_theta": 2e6}
_SMOLLM3 |= {"no_rope_layer_interval": 4, "tie_word_embeddings": True}
_GPT2 = {"vocab_size": 50_257, "hidden_act": "gelu_new", "rms_norm_eps": 1e-5, "tie_word_embeddings": True}

FAMILIES = {
    "llama": _LLAMA,
    "sparsellama": _LLAMA,  # ProSparse
    "mistral": Family(_MISTRAL, _mistral, tensornames.MISTRAL),
    "ministral": Family(_MISTRAL, _mistral),
    "ministral3": Family(_MINISTRAL3, _ministral3, tensornames.MISTRAL, _ministral3_keys),
    "mixtral": Family(_MIXTRAL, _mixtral, tensornames.MIXTRAL),
    "qwen2": Family(_QWEN, _qwen2),
    "qwen3": Family(_QWEN | {"head_dim": 128}, _qwen3),
    "qwen3_moe": Family(_QWEN_MIXTURE, _qwen3_moe, tensornames.QWEN_MIXTURE),
    "gemma2": Family(_GEMMA2, _gemma2, tensornames.GEMMA, _gemma_keys),
    "gemma3_text": Family(_GEMMA3, _gemma3, tensornames.GEMMA, _gemma_keys, window_rope=True),
    "gemma3": Family(_GEMMA3, _gemma3, tensornames.GEMMA, _gemma3_text, window_rope=True),
    "phi3": Family(
        _PHI, _one_window, tensornames.PHI, rope_types={"su": "longrope", "yarn": "longrope"}, partial_rope=True
    ),
    "smollm3": Family(_SMOLLM3, _smollm3),
    "granite": Family({"max_position_embeddings": 2048}, _granite),
    "gpt2": Family(_GPT2, _gpt2, tensornames.GPT2, _gpt2_keys),
    "castref": Family(_QWEN, _exported, tensornames.EXPORT, partial_rope=True),  # what `castref export` writes
}

# Multimodal checkpoints whose language model names its own family: each gives that one's config.
WRAPPERS = {"mistral3": _mistral3_text}

# What castref lacks for some other families that people often have.
MISSING = {
    name: feature
    for feature, names in {
        "latent attention": ("deepseek_v2", "deepseek_v3", "minicpm3", "kimi_k2"),
        "state-space, convolution or linear-attention layers": (
            *("mamba", "mamba2", "falcon_mamba", "falcon_h1", "jamba", "granitemoehybrid", "nemotron_h"),
            *("lfm2", "lfm2_moe", "qwen3_next", "qwen3_5", "qwen3_5_text", "qwen3_5_moe", "qwen3_5_moe_text", "rwkv"),
        ),
        "attention and the FFN side by side": ("phi", "gpt_neox", "gptj", "falcon", "cohere", "cohere2"),
        "shared experts": ("qwen2_moe", "llama4", "llama4_text", "glm4_moe"),
        "norms over all heads together": ("olmo2", "olmo3", "olmoe"),
        "embeddings for each layer": ("gemma3n", "gemma3n_text", "gemma4", "gemma4_text"),
        "attention sinks and clamped experts": ("gpt_oss",),
        "ALiBi": ("bloom", "mpt"),
        "RoPE on neighbouring entries": ("glm", "glm4", "ernie4_5"),
        "an encoder": ("t5", "bart", "bert", "roberta", "whisper"),
    }.items()
    for name in names
}
