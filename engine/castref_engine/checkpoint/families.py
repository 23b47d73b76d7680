"""Hugging Face model families: how each one's config keys and tensor names map to ours."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from castref_engine.config import Experts, ModelConfig
from castref_engine.errors import CastrefError, check_choice, check_integer
from castref_engine.tensors import TensorSpec

Values = Mapping[str, Any]  # a config.json, with the family's defaults and without nulls


def _projections(kind: str) -> tuple[str, ...]:
    return tuple(f"self_attn.{name}_proj.{kind}" for name in "qkv")


# Our name, and theirs, whose rows are joined in this order. A layer's are below model.layers.N.
_TENSORS = {
    "embedding": ("model.embed_tokens.weight",),
    "final_norm": ("model.norm.weight",),
    "head": ("lm_head.weight",),
    "attention_norm": ("input_layernorm.weight",),
    "qkv": _projections("weight"),
    "qkv_bias": _projections("bias"),
    "query_norm": ("self_attn.q_norm.weight",),
    "key_norm": ("self_attn.k_norm.weight",),
    "attention_out": ("self_attn.o_proj.weight",),
    "attention_out_bias": ("self_attn.o_proj.bias",),
    "ffn_norm": ("post_attention_layernorm.weight",),
    "gate": ("mlp.gate_proj.weight",),
    "threshold": (),
    "up": ("mlp.up_proj.weight",),
    "down": ("mlp.down_proj.weight",),
}
_DEFAULTS = {"hidden_act": "silu", "rms_norm_eps": 1e-6, "rope_theta": 10_000.0, "tie_word_embeddings": False}


@dataclass(frozen=True)
class Family:
    defaults: Values  # what transformers assumes where config.json is silent
    features: Callable[[Values], dict[str, Any]]  # the fields of `ModelConfig` that families read differently
    tensors: Mapping[str, tuple[str, ...]] = field(default_factory=dict)  # names that differ from Llama's
    thinned_tensors: Mapping[str, tuple[str, ...]] = field(default_factory=dict)  # and again in a thinned model

    @property
    def ffn_module(self) -> str:
        """The name of a layer's FFN in the family's files."""
        return self.tensors.get("router", _TENSORS["gate"])[0].partition(".")[0]

    def values(self, stated: Values) -> dict[str, Any]:
        """A null does not bring the default back: it means no window, or as many KV heads as query heads."""
        kept = {key: value for key, value in stated.items() if value is not None or key in _MEANINGFUL_NULLS}
        return {key: value for key, value in {**_DEFAULTS, **self.defaults, **kept}.items() if value is not None}

    def their_tensors(self, config: ModelConfig, spec: TensorSpec) -> dict[str, tuple[int, ...]]:
        """The names and shapes of the tensors that make up ours, in order. Theirs have a row for each output."""
        names = self.tensors.get(spec.part) or _TENSORS[spec.part]
        if config.thinned:
            names = self.thinned_tensors.get(spec.part, names)
        if names and "{}" in names[0]:
            names = tuple(map(names[0].format, range(config.n_experts)))
        if spec.kind.sizes[0] == "qkv_size":
            heights = [rows.stop - rows.start for rows in config.qkv_rows]
        else:
            heights = [spec.shape[0] // len(names) for _ in names]
        prefix = "" if spec.layer is None else f"model.layers.{spec.layer}."
        shapes = {prefix + name: (height, *spec.shape[1:]) for name, height in zip(names, heights, strict=True)}
        return {name: shape[::-1] if spec.kind.by_input else shape for name, shape in shapes.items()}


_MEANINGFUL_NULLS = ("sliding_window", "num_key_value_heads")


def _biases(values: Values) -> dict[str, Any]:
    return dict.fromkeys(("qkv_bias", "attention_out_bias"), values.get("attention_bias", False))


def _llama(values: Values) -> dict[str, Any]:
    """With a window, transformers scores a Llama over every position, but generates from the window's alone."""
    window, context = values.get("sliding_window"), values["max_position_embeddings"]
    if isinstance(window, int) and 0 < window < context:
        raise CastrefError("a llama has no sliding_window; remove it, or set model_type to mistral to use it")
    return _biases(values)


def _mistral(values: Values) -> dict[str, Any]:
    """With layer_types, transformers runs it as Ministral."""
    return _window_by_layer({**values, "use_sliding_window": True, "max_window_layers": 0})


def _one_window(values: Values) -> dict[str, Any]:
    if "layer_types" in values:
        raise CastrefError(f"layer_types is not supported for {values['model_type']}")
    window = values.get("sliding_window")
    return {"windows": None if window is None else (window,) * values["num_hidden_layers"]}


def _window_by_layer(values: Values) -> dict[str, Any]:
    window = values.get("sliding_window") if values.get("use_sliding_window") else None
    check_integer("max_window_layers", first := values["max_window_layers"], 0)
    kinds = ("full_attention", "sliding_attention")
    implied = [kinds[window is not None and layer >= first] for layer in range(values["num_hidden_layers"])]
    if not isinstance(stated := values.get("layer_types", implied), list):
        raise CastrefError(f"layer_types must be a list; got {stated!r}")
    for kind in stated:
        check_choice("layer type", kind, kinds if window is not None else kinds[:1])
    return {"windows": tuple(window if kind == kinds[1] else None for kind in stated) if kinds[1] in stated else None}


def _mixtral(values: Values) -> dict[str, Any]:
    return _one_window(values) | _experts(values, "intermediate_size", True)


def _qwen3_moe(values: Values) -> dict[str, Any]:
    if values.get("mlp_only_layers") or values.get("decoder_sparse_step", 1) != 1:
        raise CastrefError("a mixture with dense layers (mlp_only_layers, decoder_sparse_step) is not supported")
    window = _one_window(values) if values.get("use_sliding_window") else {}
    experts = _experts(values, "moe_intermediate_size", values.get("norm_topk_prob", False))
    return window | experts | _biases(values) | {"qk_norm": True}


def _experts(values: Values, width: str, normalise: bool) -> dict[str, Any]:
    experts = Experts(values.get("num_local_experts", values["num_experts"]), values["num_experts_per_tok"], normalise)
    check_integer(width, values.get(width), 1)
    return {"experts": experts, "d_ff": experts.count * values[width]}


def _expert_tensors(block: str, *names: str) -> dict[str, tuple[str, ...]]:
    matrices = zip(("gate", "up", "down"), names, strict=True)
    return {"router": (f"{block}.gate.weight",)} | {
        ours: (f"{block}.experts.{{}}.{theirs}.weight",) for ours, theirs in matrices
    }


# The fields of `ModelConfig` that an export's config.json has under their own names. Those that it lacks keep their
# defaults, so that earlier exports load.
EXPORTED_FIELDS = (
    "qk_norm",
    "qkv_bias",
    "attention_out_bias",
    "gate_rank",
    "up_activation",
    "ffn_bias",
    "thinned",
    "first_unthinned",
    "exact_rows",
)


def _exported(values: Values) -> dict[str, Any]:
    return _window_by_layer(values) | {key: values[key] for key in EXPORTED_FIELDS if key in values}


_EXPORTED_TENSORS = {
    "gate_v": ("mlp.gate_v.weight",),
    "gate_gain": ("mlp.gate_norm.weight",),
    "gate_u": ("mlp.gate_u.weight",),
    "threshold": ("mlp.threshold",),
    "gate_bias": ("mlp.gate_bias",),
    "up_bias": ("mlp.up_proj.bias",),
    "down_bias": ("mlp.down_proj.bias",),
    "attention_input_threshold": ("attention_input_threshold",),
    "attention_output_threshold": ("attention_output_threshold",),
    "input_threshold": ("mlp.input_threshold",),
    "activation_threshold": ("mlp.activation_threshold",),
    "product_threshold": ("mlp.product_threshold",),
    "rough_head": ("lm_head.rough_weight",),
    "rough_head_bias": ("lm_head.rough_bias",),
    "head_mean": ("lm_head.mean",),
}
_THINNED_TENSORS = {"attention_out": ("attention_out.weight",), "attention_out_bias": ("attention_out.bias",)}
_LLAMA = Family({"max_position_embeddings": 2048}, _llama)
_MISTRAL = Family({"max_position_embeddings": 131_072, "num_key_value_heads": 8, "sliding_window": 4096}, _mistral)
_QWEN = {"max_position_embeddings": 32_768, "num_key_value_heads": 32, "sliding_window": 4096, "max_window_layers": 28}

FAMILIES = {
    "llama": _LLAMA,
    "sparsellama": _LLAMA,  # ProSparse
    "mistral": _MISTRAL,
    "ministral": _MISTRAL,
    "qwen2": Family(_QWEN, lambda values: _window_by_layer(values) | {"qkv_bias": True}),
    "qwen3": Family(
        _QWEN | {"head_dim": 128}, lambda values: _window_by_layer(values) | _biases(values) | {"qk_norm": True}
    ),
    "mixtral": Family(
        {"max_position_embeddings": 131_072, "num_key_value_heads": 8, "rms_norm_eps": 1e-5, "rope_theta": 1e6}
        | {"num_experts": 8, "num_experts_per_tok": 2},
        _mixtral,
        _expert_tensors("block_sparse_moe", "w1", "w3", "w2"),
    ),
    "qwen3_moe": Family(
        _QWEN | {"num_key_value_heads": 4, "num_experts": 128, "num_experts_per_tok": 8, "moe_intermediate_size": 768},
        _qwen3_moe,
        _expert_tensors("mlp", "gate_proj", "up_proj", "down_proj"),
    ),
    "castref": Family(_QWEN, _exported, _EXPORTED_TENSORS, _THINNED_TENSORS),  # what `castref export` writes
}
