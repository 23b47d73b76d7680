"""LoRA adapters that PEFT saved, against the logits that PEFT gives when it loads them."""

import pytest
import torch
from peft import LoraConfig, PeftModel, get_peft_model
from transformers import AutoConfig, AutoModelForCausalLM

import castref
from castref import reference

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
IDS = [3, 41, 59, 26, 5, 35, 8, 60, 1]
SIZES = {"vocab_size": 61, "hidden_size": 24, "intermediate_size": 35, "num_hidden_layers": 2}
SIZES |= {"num_attention_heads": 4, "num_key_value_heads": 2, "initializer_range": 0.15}
TIED, BIASED = {"tie_word_embeddings": True}, {"attention_bias": True}
MIXTRAL = {"model_type": "mixtral", "num_local_experts": 3}
GEMMA, GPT2 = {"model_type": "gemma3_text", "head_dim": 6, "pad_token_id": None}, {"model_type": "gpt2"}
QWEN3_5 = {"model_type": "qwen3_5_text", "head_dim": 16, "layer_types": ["linear_attention", "full_attention"]}
QWEN3_5 |= {
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 7,
    "linear_value_head_dim": 5,
}
EXPERTS = {"num_experts": 3, "moe_intermediate_size": 7}
QWEN3_5_MIXTURE = QWEN3_5 | EXPERTS | {"model_type": "qwen3_5_moe_text", "num_experts_per_tok": 2}
QWEN3_5_MIXTURE["shared_expert_intermediate_size"] = 9
GEMMA4 = {
    "model_type": "gemma4_text",
    "head_dim": 6,
    "global_head_dim": 16,
    "pad_token_id": None,
    "num_hidden_layers": 3,
}
GEMMA4 |= {"hidden_size_per_layer_input": 5, "vocab_size_per_layer_input": 70, "num_kv_shared_layers": 1}
GEMMA4["layer_types"] = ["full_attention", "sliding_attention", "full_attention"]
GEMMA4_MIXTURE = GEMMA4 | EXPERTS | {"enable_moe_block": True, "top_k_experts": 2, "attention_k_eq_v": True}
MULTIMODAL = {"model_type": "gemma4", "text_config": SIZES | GEMMA4 | {"pad_token_id": 0}}
MULTIMODAL["vision_config"] = SIZES | {"head_dim": 8, "patch_size": 2, "position_embedding_size": 4}
ENDS = ["embed_tokens", "lm_head"]
# The base's config, and the adapter's.
VARIANTS = {
    "default": (TIED, {}),
    "all-linear": ({}, {"target_modules": "all-linear", "use_rslora": True, "exclude_modules": ["k_proj"]}),
    "patterns": (
        {},
        {"target_modules": r".*\.(q|up|down)_proj", "rank_pattern": {"1.mlp.up_proj": 2}, "alpha_pattern": {"q_.*": 9}},
    ),
    "layers": ({}, {"layers_to_transform": [1], "layers_pattern": "layers", "fan_in_fan_out": True}),
    "dora": (BIASED, {"target_modules": ["k_proj", "down_proj", *ENDS], "use_dora": True}),
    "biases": (BIASED, {"bias": "all", "lora_bias": True}),
    "tied-embedding": (TIED, {"target_modules": ENDS[:1]}),
    "tied-head": (TIED, {"target_modules": ENDS[1:]}),
    "tied-both": (TIED, {"target_modules": ENDS}),
    "kept-tied": (TIED, {"target_modules": ENDS[:1], "ensure_weight_tying": True}),
    "saved": ({}, {"modules_to_save": [*ENDS, "norm"]}),
    "saved-head": (TIED, {"modules_to_save": ENDS[1:]}),
    "saved-embedding": (TIED, {"modules_to_save": ENDS[:1]}),
    "saved-tied": (TIED, {"modules_to_save": ENDS[:1], "ensure_weight_tying": True}),
    "tokens": ({}, {"trainable_token_indices": {"embed_tokens": [59, 3], "lm_head": [7]}}),
    "tokens-tied": (TIED, {"trainable_token_indices": [59, 3]}),
    "mixtral": (MIXTRAL, {"target_modules": ["q_proj", "o_proj"], "modules_to_save": ["gate"]}),
    "phi-fused": (
        {"model_type": "phi3", "pad_token_id": None, "partial_rotary_factor": 0.7},
        {"target_modules": "all-linear"},
    ),
    "gemma": (
        GEMMA,
        {"target_modules": ["q_proj", "up_proj", *ENDS], "modules_to_save": ["post_feedforward_layernorm"]},
    ),
    "gpt2": (GPT2, {"target_modules": ["c_attn", "c_proj"], "layers_to_transform": [1], "fan_in_fan_out": True}),
    "gpt2-saved": (GPT2, {"target_modules": ["wpe", "c_fc"], "modules_to_save": ["c_proj"], "fan_in_fan_out": True}),
    "qwen3.5": (QWEN3_5, {"target_modules": "all-linear", "use_dora": True, "modules_to_save": ["conv1d", "q_norm"]}),
    "qwen3.5-moe": (QWEN3_5_MIXTURE, {"target_modules": "all-linear"}),
    "gemma4": (GEMMA4, {"target_modules": "all-linear"}),
    "gemma4-embeddings": (GEMMA4, {"target_modules": ["embed_tokens_per_layer", *ENDS]}),
    "gemma4-tokens": (
        GEMMA4,
        {"target_modules": ["q_proj"], "trainable_token_indices": {"embed_tokens_per_layer": [59]}},
    ),
    "gemma4-moe": (GEMMA4_MIXTURE, {"target_modules": "all-linear"}),
    "gemma4-experts": (GEMMA4_MIXTURE, {"target_modules": ["up_proj"], "modules_to_save": ["experts", "router"]}),
    "gemma4-multimodal": (MULTIMODAL, {"target_modules": r".*language_model.*_proj|.*vision_tower.*q_proj.linear"}),
    **{start: ({}, {"init_lora_weights": start}) for start in ("gaussian", "orthogonal", "mica", "nora")},
}


def save_adapter(folder, base, adapter, vocabulary=None, dtype=torch.float32):
    torch.manual_seed(0)
    config = AutoConfig.for_model(**{"model_type": "llama"} | SIZES | base)
    AutoModelForCausalLM.from_config(config, dtype=dtype).save_pretrained(folder / "base")

    def load_base():
        model = AutoModelForCausalLM.from_pretrained(
            folder / "base", dtype=torch.float32, experts_implementation="eager"
        )
        if vocabulary:
            model.resize_token_embeddings(vocabulary)
        return model

    trained = get_peft_model(load_base(), LoraConfig(task_type="CAUSAL_LM", r=4, lora_alpha=6, **adapter))
    with torch.no_grad():
        for parameter in trained.parameters():
            parameter += 0.1 * torch.randn_like(parameter) * parameter.requires_grad
        trained.save_pretrained(folder / "adapter")
        return PeftModel.from_pretrained(load_base(), folder / "adapter")(torch.tensor([IDS])).logits[0].numpy()


@pytest.mark.parametrize("name", VARIANTS)
def test_an_adapter_gives_the_logits_of_peft(tmp_path, name):
    expected = save_adapter(tmp_path, *VARIANTS[name])
    assert reference.logits(tmp_path / "adapter", IDS) == pytest.approx(expected, abs=1e-4)
    assert reference.logits(tmp_path / "base", IDS) != pytest.approx(expected, abs=1e-2)


@pytest.mark.parametrize("name", ["default", "tied-head", "saved", "saved-head", "tokens-tied"])
def test_added_tokens_and_a_bf16_base(tmp_path, name):
    expected = save_adapter(tmp_path, *VARIANTS[name], vocabulary=64, dtype=torch.bfloat16)
    out = castref.convert(tmp_path / "adapter", tmp_path / "merged.safetensors")["out"]
    assert reference.logits(out, IDS) == pytest.approx(expected, abs=1e-4)


@pytest.mark.parametrize(
    ("base", "adapter", "key"),
    [
        ({}, {"init_lora_weights": "pissa"}, "init_lora_weights 'pissa'"),
        ({}, {"layer_replication": [(0, 2), (1, 2)]}, "layer_replication"),
        (MIXTRAL, {"target_parameters": ["experts.down_proj"]}, "target_parameters"),
    ],
)
def test_other_adapters_are_refused_by_name(tmp_path, base, adapter, key):
    save_adapter(tmp_path, base, adapter)
    with pytest.raises(castref.CastrefError, match=f"adapter_config.json: {key} is not supported; merge"):
        castref.load(tmp_path / "adapter")
