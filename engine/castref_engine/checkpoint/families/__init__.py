"""Hugging Face model families. Each is one entry: its defaults, the features that it has, and its tensors' names."""

from castref_engine.checkpoint import tensornames
from castref_engine.checkpoint.families import gemma, qwen
from castref_engine.checkpoint.families.common import (
    LINEAR,
    Family,
    Features,
    Values,
    biases,
    last_of_each,
    layer_windows,
    mixture,
    one_window,
    text_of,
)
from castref_engine.config import with_nested
from castref_engine.errors import CastrefError, check_choice, check_integer, check_number
from castref_engine.features import QueryGrowth


def _no_window(values: Values) -> Features:
    """With a window, transformers scores such a model over every position, but generates from the window's alone."""
    window, context = values.get("sliding_window"), values["max_position_embeddings"]
    if isinstance(window, int) and 0 < window < context:
        cure = "remove it, or set model_type to mistral to use it" if values["model_type"] == "llama" else "remove it"
        raise CastrefError(f"a {values['model_type']} has no sliding_window; {cure}")
    return {}


def _llama(values: Values) -> Features:
    return _no_window(values) | biases(values)


def _mistral(values: Values) -> Features:
    """With layer_types, transformers runs it as Ministral."""
    return layer_windows(values, values.get("sliding_window"), [True] * values["num_hidden_layers"])


def _ministral3(values: Values) -> Features:
    rope = values.get("rope_scaling") or values["rope_parameters"]
    keys = ("llama_4_scaling_beta", "original_max_position_embeddings")
    if missing := [key for key in keys if key not in rope]:
        raise CastrefError(f"the rope_parameters of a ministral3 need {missing[0]}")
    return one_window(values) | {"query_growth": QueryGrowth(*(rope[key] for key in keys))}


def _ministral3_keys(stated: Values) -> Values:
    if stated.get("rope_scaling") or stated.get("rope_parameters"):
        return stated
    return {**stated, "rope_parameters": _MINISTRAL3_ROPE}


def _mixtral(values: Values) -> Features:
    return one_window(values) | mixture(values, "intermediate_size", True)


def _mistral3_text(stated: Values) -> Values:
    text = {"model_type": "mistral", "tie_word_embeddings": True} | text_of(stated)
    check_choice("the text model of a mistral3", text["model_type"], ("mistral", "ministral3"))
    return text


def _smollm3(values: Values) -> Features:
    count = values["num_hidden_layers"]
    rotated = values.get("no_rope_layers", [not last for last in last_of_each(values, "no_rope_layer_interval")])
    if not isinstance(rotated, list) or len(rotated) < count:
        raise CastrefError(f"no_rope_layers must list a 1 or a 0 for each of {count} layers; got {rotated!r:.80}")
    implied = [bool(values.get("use_sliding_window")) and not rotated[layer] for layer in range(count)]
    unrotated = {"unrotated_layers": [layer for layer in range(count) if not rotated[layer]]}
    return layer_windows(values, values.get("sliding_window"), implied) | unrotated | biases(values)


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
    *("query_growth", "mixer", "delta_net", "attention_gate", "value_norm", "layer_embedding_dim", "layer_scales"),
    *("scaled_router", "sets_aside", "layer_groups"),
)


def _exported(values: Values) -> Features:
    try:
        return qwen.windows(values, (LINEAR,)) | with_nested(
            {key: values[key] for key in EXPORTED_FIELDS if key in values}
        )
    except TypeError as error:
        raise CastrefError(f"a setting of the export lacks a key, or has an unknown one ({error})") from None


_LLAMA = Family({"max_position_embeddings": 2048}, _llama)
_MISTRAL = {"max_position_embeddings": 131_072, "num_key_value_heads": 8, "sliding_window": 4096}
_MINISTRAL3 = {"max_position_embeddings": 262_144, "num_key_value_heads": 8, "head_dim": 128, "rms_norm_eps": 1e-5}
_MINISTRAL3_ROPE = {"rope_type": "yarn", "rope_theta": 1e6, "factor": 16.0, "mscale": 1.0, "mscale_all_dim": 1.0}
_MINISTRAL3_ROPE |= {"original_max_position_embeddings": 16_384, "llama_4_scaling_beta": 0.1}
_MIXTRAL = {"max_position_embeddings": 131_072, "num_key_value_heads": 8, "rms_norm_eps": 1e-5, "rope_theta": 1e6}
_MIXTRAL |= {"num_experts": 8, "num_experts_per_tok": 2}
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
    **qwen.FAMILIES,
    **gemma.FAMILIES,
    "phi3": Family(
        _PHI, one_window, tensornames.PHI, rope_types={"su": "longrope", "yarn": "longrope"}, partial_rope=True
    ),
    "smollm3": Family(_SMOLLM3, _smollm3),
    "granite": Family({"max_position_embeddings": 2048}, _granite),
    "gpt2": Family(_GPT2, _gpt2, tensornames.GPT2, _gpt2_keys),
    "castref": Family(qwen.DEFAULTS, _exported, tensornames.EXPORT, partial_rope=True),  # what `castref export` writes
}

# Multimodal checkpoints whose language model names its own family: each gives that one's config.
WRAPPERS = {"mistral3": _mistral3_text}

# What castref lacks for some other families that people often have.
MISSING = {
    name: feature
    for feature, names in {
        "latent attention": ("deepseek_v2", "deepseek_v3", "minicpm3", "kimi_k2"),
        "state-space, convolution or other linear-attention layers": (
            *("mamba", "mamba2", "falcon_mamba", "falcon_h1", "jamba", "granitemoehybrid", "nemotron_h"),
            *("lfm2", "lfm2_moe", "rwkv"),
        ),
        "attention and the FFN side by side": ("phi", "gpt_neox", "gptj", "falcon", "cohere", "cohere2"),
        "a DeltaNet whose projections are interleaved by head": ("qwen3_next",),
        "a router with logistic scores": ("llama4", "llama4_text", "glm4_moe"),
        "norms over all heads together": ("olmo2", "olmo3", "olmoe"),
        "several residual streams": ("gemma3n", "gemma3n_text"),
        "the KV cache of another model": ("gemma4_assistant", "gemma4_unified_assistant"),
        "attention sinks and clamped experts": ("gpt_oss",),
        "ALiBi": ("bloom", "mpt"),
        "RoPE on neighbouring entries": ("glm", "glm4", "ernie4_5"),
        "an encoder": ("t5", "bart", "bert", "roberta", "whisper"),
    }.items()
    for name in names
}
