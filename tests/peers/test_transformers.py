"""Against transformers and PyTorch: tiny random models, and the real SmolLM2-135M and GPT-2."""

import json
from dataclasses import replace

import numpy as np
import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText, AutoTokenizer

import castref
import tiny
from castref import reference, testing
from castref.model import DEMO
from castref.train.losses import CrossEntropy
from castref.train.recipes import Recipe
from castref.train.trainer import Plan, Trainer
from castref_engine.checkpoint.families import FAMILIES
from castref_engine.checkpoint.sources import open_checkpoint
from castref_engine.tensors import Role

REAL = "HuggingFaceTB/SmolLM2-135M"
REAL_CHAT = "HuggingFaceTB/SmolLM2-360M-Instruct"
WINDOWS = np.random.default_rng(0).integers(101, size=(10, 3, 150))
COMMON = {"model_type": "llama", "initializer_range": 0.15, "vocab_size": 101}
SIZES = {"hidden_size": 36, "intermediate_size": 77, "num_hidden_layers": 2}
SIZES |= {"num_attention_heads": 6, "num_key_value_heads": 2, "max_position_embeddings": 256}
ORIGINAL = {"original_max_position_embeddings": 64}
LLAMA3 = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0, **ORIGINAL}
YARN = {"rope_type": "yarn", "factor": 4.0, **ORIGINAL}
WINDOW = {"use_sliding_window": True, "sliding_window": 70}
GEMMA = {"head_dim": 14, "query_pre_attn_scalar": 23, "sliding_window": 9, "pad_token_id": None}
GEMMA3 = GEMMA | {"sliding_window_pattern": 2, "rope_scaling": {"rope_type": "linear", "factor": 8.0}}
GEMMA3 |= {"rope_theta": 3e5, "rope_local_base_freq": 100.0}
MIXTURE = {"model_type": "qwen3_moe", "num_experts": 7, "num_experts_per_tok": 3, "moe_intermediate_size": 19}
MINISTRAL3 = {"model_type": "ministral3", "head_dim": 10, "pad_token_id": None}
MINISTRAL3["rope_parameters"] = YARN | {
    "rope_theta": 1e6,
    "mscale": 1.0,
    "mscale_all_dim": 1.0,
    "llama_4_scaling_beta": 0.7,
}
QWEN3_5 = {"model_type": "qwen3_5_text", "head_dim": 24, "layer_types": ["linear_attention", "full_attention"]}
QWEN3_5 |= {
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 6,
    "linear_key_head_dim": 7,
    "linear_value_head_dim": 11,
}
SHARED_EXPERT = MIXTURE | {"shared_expert_intermediate_size": 45}  # which fills two experts and a part of a third
QWEN3_5_MIXTURE = QWEN3_5 | SHARED_EXPERT | {"model_type": "qwen3_5_moe_text"}
GEMMA4 = {"model_type": "gemma4_text", "head_dim": 10, "global_head_dim": 18, "sliding_window": 9, "pad_token_id": None}
GEMMA4 |= {"layer_types": ["sliding_attention", "full_attention"], "hidden_size_per_layer_input": 0}
GEMMA4["rms_norm_eps"] = 0.1  # or the final norm would cancel the last layer's scalar, and leave it no gradient
KEYS_AS_VALUES = {"attention_k_eq_v": True, "num_global_key_value_heads": 1}
SHARED_KV = {"num_hidden_layers": 5, "num_kv_shared_layers": 2, "use_double_wide_mlp": True}
SHARED_KV["layer_types"] = [f"{kind}_attention" for kind in ("sliding", "full", "sliding", "sliding", "full")]
LAYER_EMBEDDINGS = {"hidden_size_per_layer_input": 7, "vocab_size_per_layer_input": 270}
GEMMA4_MIXTURE = GEMMA4 | {"enable_moe_block": True, "num_experts": 5, "top_k_experts": 2, "moe_intermediate_size": 19}


def long_factors(pairs):
    return {"short_factor": np.linspace(1, 2, pairs).tolist(), "long_factor": np.linspace(1.5, 9, pairs).tolist()}


# As config.json states them. Each is written as it stands, and not as transformers would save it.
VARIANTS = {
    "llama2": {"rope_scaling": None, "head_dim": None, "num_key_value_heads": None, "torch_dtype": "float32"},
    "llama3": {"rope_parameters": {"rope_theta": 5e4, **LLAMA3}, "hidden_act": "relu", "dtype": "float32"},
    "llama3-split": {"rope_theta": 5e4, "rope_parameters": LLAMA3},
    "llama3-old": {"rope_theta": 5e4, "rope_scaling": LLAMA3},
    "tied": {"tie_word_embeddings": True, "head_dim": 14, "num_key_value_heads": 1, "hidden_act": "gelu"},
    "linear": {"rope_scaling": {"type": "linear", "factor": 3.0}, "hidden_act": "gelu_pytorch_tanh"},
    "biases": {"attention_bias": True},
    "mistral": {"model_type": "mistral", "sliding_window": 9},
    "mistral-null": {"model_type": "mistral", "sliding_window": None, "head_dim": 16},
    "ministral": {
        "model_type": "mistral",
        "head_dim": 6,
        "sliding_window": 9,
        "layer_types": ["full_attention", "sliding_attention"],
        "hidden_act": "gelu_fast",
    },
    "ministral3": MINISTRAL3,
    "ministral3-defaults": {"model_type": "ministral3", "sliding_window": 9, "pad_token_id": None},
    "yarn-alone": {"max_position_embeddings": 64, "rope_scaling": YARN, "bos_token_id": -1, "is_causal": True},
    "qwen2-unused-window": {"model_type": "qwen2", "sliding_window": 9, "use_sliding_window": False},
    "qwen2-window": {"model_type": "qwen2", "max_window_layers": 1, "rope_scaling": YARN, **WINDOW},
    "qwen3": {"model_type": "qwen3", "tie_word_embeddings": True, "rope_scaling": YARN | {"attention_factor": 1.3}},
    "mixtral": {"model_type": "mixtral", "num_local_experts": 5, "sliding_window": 30},
    "qwen3-moe": MIXTURE,
    "qwen3-moe-normalised": {"model_type": "qwen3_moe", "num_local_experts": 9, "norm_topk_prob": True},
    "qwen3-layer-types": {
        "model_type": "qwen3",
        "head_dim": 32,
        "attention_bias": True,
        "layer_types": ["sliding_attention", "full_attention"],
        "rope_parameters": YARN | {"beta_fast": 4, "truncate": False, "mscale": 2.0, "mscale_all_dim": 0.5},
        **WINDOW,
    },
    "mlp-bias": {"mlp_bias": True},
    "llama-longrope": {"rope_scaling": {"rope_type": "longrope", "factor": 3.0, **long_factors(3), **ORIGINAL}},
    "gemma2": {"model_type": "gemma2", "attn_logit_softcapping": 1.5, "final_logit_softcapping": 2.0, **GEMMA},
    "gemma2-no-caps": {"model_type": "gemma2", "attn_logit_softcapping": None, "final_logit_softcapping": None}
    | GEMMA
    | {"hidden_act": "gelu", "attention_bias": True},
    "gemma3": {"model_type": "gemma3_text", **GEMMA3, "final_logit_softcapping": 2.0, "attn_logit_softcapping": 1.5},
    "gemma3-new-keys": {
        "model_type": "gemma3_text",
        "layer_types": ["full_attention", "sliding_attention"],
        "rope_parameters": {"full_attention": YARN, "sliding_attention": {"rope_type": "linear", "factor": 2.0}},
        **GEMMA,
    },
    "phi3": {"model_type": "phi3", "sliding_window": 9, "pad_token_id": None},
    "phi3-su": {
        "model_type": "phi3",
        "rope_scaling": {"type": "su", **long_factors(3)},
        "pad_token_id": None,
        **ORIGINAL,
    },
    "phi4-mini": {
        "model_type": "phi3",
        "hidden_size": 72,
        "partial_rotary_factor": 0.7,
        "rope_scaling": {"type": "longrope", **long_factors(4)},
        "tie_word_embeddings": True,
        "pad_token_id": None,
        **ORIGINAL,
    },
    "smollm3": {"model_type": "smollm3", "no_rope_layer_interval": 2, "pad_token_id": None, **WINDOW},
    "smollm3-listed": {"model_type": "smollm3", "no_rope_layers": [0, 1], "mlp_bias": True, "pad_token_id": None},
    "granite": {"model_type": "granite", "embedding_multiplier": 3.0, "logits_scaling": 1.7, "mlp_bias": True}
    | {"residual_multiplier": 0.4, "attention_multiplier": 0.2, "tie_word_embeddings": True},
    "qwen3-moe-dense-first": {**MIXTURE, "decoder_sparse_step": 2},
    "qwen3-moe-dense-listed": {**MIXTURE, "mlp_only_layers": [1], "num_hidden_layers": 3, "intermediate_size": 150},
    "qwen3-moe-all-dense": {**MIXTURE, "mlp_only_layers": [0, 1]},
    "gpt2": {"model_type": "gpt2", "n_embd": 36, "n_layer": 2, "n_head": 6, "n_positions": 256},
    "gpt2-relu": {"model_type": "gpt2", "n_embd": 36, "n_layer": 2, "n_head": 3, "n_inner": 77}
    | {"activation_function": "relu", "scale_attn_weights": False, "tie_word_embeddings": False},
    "qwen2-moe": SHARED_EXPERT | {"model_type": "qwen2_moe", "mlp_only_layers": [0]},
    "qwen3.5": QWEN3_5 | {"tie_word_embeddings": True},
    "qwen3.5-yarn": QWEN3_5
    | {"layer_types": None, "full_attention_interval": 2, "num_hidden_layers": 3, "linear_conv_kernel_dim": 3}
    | {"rope_parameters": YARN | {"partial_rotary_factor": 0.5, "mrope_section": [2, 2, 2]}, "attention_bias": True}
    | {"rms_norm_eps": 0.01},
    "qwen3.5-moe": QWEN3_5_MIXTURE,
    "gemma4": GEMMA4 | SHARED_KV | LAYER_EMBEDDINGS | {"final_logit_softcapping": 2.0},
    "gemma4-moe": GEMMA4_MIXTURE | KEYS_AS_VALUES | {"tie_word_embeddings": False},
    "gemma4-everything": GEMMA4_MIXTURE | KEYS_AS_VALUES | SHARED_KV | LAYER_EMBEDDINGS | {"attention_bias": True},
    "gemma4-unified": GEMMA4
    | {"model_type": "gemma4_unified_text", "layer_types": None, "num_global_key_value_heads": 1}
    | {
        "rope_parameters": {
            "full_attention": {
                "rope_type": "proportional",
                "rope_theta": 3e3,
                "partial_rotary_factor": 0.6,
                "factor": 2.0,
            },
            "sliding_attention": YARN | {"rope_theta": 100.0},
        }
    },
}


def random_model(path, kind=AutoModelForCausalLM, **changes):
    stated = json.dumps(COMMON | ({} if "n_embd" in changes or "text_config" in changes else SIZES) | changes)
    (path / "config.json").write_text(stated)
    torch.manual_seed(0)
    options = {"experts_implementation": "eager", "attn_implementation": "eager"}  # the default ignores a soft cap
    peer = kind.from_config(AutoConfig.from_pretrained(path), **options).eval()
    for module in peer.modules():
        if hasattr(module, "layer_scalar"):  # a buffer, which would get no gradient
            module.layer_scalar = torch.nn.Parameter(module.layer_scalar)
    for name, parameter in peer.named_parameters():
        if parameter.ndim == 1:
            is_factor = name.endswith(("weight", "scale", "scalar"))
            torch.nn.init.uniform_(parameter, *((0.5, 1.5) if is_factor else (-0.5, 0.5)))
        if name.endswith("k_norm.weight") and "gemma4" in peer.config.model_type:  # its scores have no other scale
            parameter.data /= len(parameter) ** 0.5
        if name.endswith("norm.weight") and "qwen3_5" in peer.config.model_type and "linear_attn" not in name:
            parameter.data -= 1  # it adds one to these
    peer.save_pretrained(path)
    (path / "config.json").write_text(stated)
    return peer


def logits_of(peer, ids):
    with torch.no_grad():
        return peer(torch.tensor(ids)[None]).logits[0].float().numpy()


def peer_loss(peer, windows):
    tokens = torch.tensor(windows)
    return torch.nn.functional.cross_entropy(peer(tokens[:, :-1]).logits.flatten(0, 1), tokens[:, 1:].flatten())


def assert_close(ours, peer, folder, tolerance):
    """Each of our tensors against the peer's, which take the way of any model's into our layout."""
    peer.save_pretrained(folder)
    theirs, names = open_checkpoint(folder), FAMILIES[peer.config.model_type].names
    config = theirs.config
    for name, values in ours.items():
        spec, expected = config.tensors[name], theirs.read_float(name)
        if not names.of(config, spec):  # biases that only the other kind of layer has
            continue
        if spec.role is Role.GAIN and spec.part != "delta_norm":
            expected = expected - names.gain_offset
        assert np.linalg.norm(values - expected) <= tolerance * np.linalg.norm(expected), name


def as_the_peer_s(gradient, config):
    """Each gradient as the loader gives the peer's: a factor acts on it the other way, and copies add theirs up."""
    for name, values in gradient.items():
        if name.endswith("router_norm"):
            values /= config.d_model
        if name.endswith("router"):
            values[config.experts.routed :] = values[config.experts.routed :].sum(axis=0)
    return gradient


@pytest.mark.parametrize("name", VARIANTS)
def test_logits_and_gradients(tmp_path, name):
    peer, ids = random_model(tmp_path, **VARIANTS[name]), WINDOWS[0, 0]
    expected, model = logits_of(peer, ids), castref.load(tmp_path, "cpu")
    assert model.logits(ids) == pytest.approx(expected, abs=1e-4)
    assert reference.logits(tmp_path, ids) == pytest.approx(expected, abs=1e-4)
    sequence = model.decoder.new_sequence()
    decoded = np.concatenate([model.decoder.decode([sequence], [token]) for token in ids])
    assert decoded[:64] == pytest.approx(logits_of(peer, ids[:64]), abs=1e-4)  # the original context of LongRoPE
    assert decoded[64:] == pytest.approx(expected[64:], abs=1e-4)

    network = tiny.network(open_checkpoint(tmp_path))
    gradient = network.parameters.views(np.zeros_like(network.parameters.values))
    value, _ = network.add_gradient(WINDOWS[0], [CrossEntropy()], gradient)
    (loss := peer_loss(peer, WINDOWS[0]) * WINDOWS[0, :, 1:].size).backward()
    assert value == pytest.approx(loss.item(), rel=1e-5)
    for parameter in peer.parameters():
        parameter.data = parameter.grad
    assert_close(as_the_peer_s(gradient, model.config), peer, tmp_path / "gradient", 1e-4)


@pytest.mark.parametrize("old_names", [True, False])
def test_the_text_of_a_multimodal_gemma(tmp_path, old_names):
    text = {"vocab_size": 101, "hidden_size": 40, "intermediate_size": 77, "num_hidden_layers": 2, **GEMMA3}
    text |= {"initializer_range": 0.15, "final_logit_softcapping": 2.0}
    vision = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
    vision |= {"image_size": 8, "patch_size": 4}
    peer = random_model(tmp_path, model_type="gemma3", text_config=text, vision_config=vision, mm_tokens_per_image=4)
    if not old_names:
        peer.save_pretrained(tmp_path, save_original_format=False)
    ids = WINDOWS[0, 0]
    assert castref.load(tmp_path, "cpu").logits(ids) == pytest.approx(logits_of(peer, ids), abs=1e-4)


@pytest.mark.parametrize(
    ("text", "tied", "old_names"), [(MINISTRAL3, True, True), (MINISTRAL3, False, False), ({}, False, True)]
)
def test_the_text_of_a_multimodal_mistral(tmp_path, text, tied, old_names):
    vision = {"model_type": "pixtral", "hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1}
    vision |= {"num_attention_heads": 1, "image_size": 8, "patch_size": 4}
    text = COMMON | SIZES | {"model_type": "mistral"} | text
    options = {"text_config": text, "vision_config": vision, "tie_word_embeddings": tied}
    peer = random_model(tmp_path, AutoModelForImageTextToText, model_type="mistral3", **options)
    if not old_names:
        peer.save_pretrained(tmp_path, save_original_format=False)
    ids = WINDOWS[0, 0]
    assert castref.load(tmp_path, "cpu").logits(ids) == pytest.approx(logits_of(peer, ids), abs=1e-4)


QWEN_TOWER = {
    "vision_config": {"depth": 1, "hidden_size": 8, "intermediate_size": 8, "num_heads": 1, "out_hidden_size": 36}
}
TOWER = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
GEMMA_TOWERS = {
    "vision_config": TOWER | {"intermediate_size": 8, "num_key_value_heads": 2, "head_dim": 8, "patch_size": 2},
    "audio_config": TOWER | {"output_proj_dims": 8},
}
EMBEDDERS = {"vision_config": {"mm_embed_dim": 8, "output_proj_dims": 8, "patch_size": 2}, "audio_config": {}}


@pytest.mark.parametrize(
    ("name", "outer"),
    [
        ("qwen3.5", QWEN_TOWER | {"tie_word_embeddings": True}),
        ("qwen3.5", QWEN_TOWER),
        ("qwen3.5-moe", QWEN_TOWER),
        ("gemma4", GEMMA_TOWERS | {"tie_word_embeddings": False}),
        ("gemma4-moe", GEMMA_TOWERS),
        ("gemma4-unified", EMBEDDERS),
    ],
)
def test_the_text_of_a_multimodal_qwen3_5_or_gemma4(tmp_path, name, outer):
    text, ids = COMMON | SIZES | VARIANTS[name] | {"pad_token_id": 0}, WINDOWS[0, 0]
    kind = text["model_type"].removesuffix("_text")
    peer = random_model(tmp_path, AutoModelForImageTextToText, model_type=kind, text_config=text, **outer)
    expected = pytest.approx(logits_of(peer, ids), abs=1e-4)
    assert reference.logits(tmp_path, ids) == expected
    peer.save_pretrained(tmp_path, save_original_format=False)  # with transformers' own keys in config.json
    assert reference.logits(tmp_path, ids) == expected


@pytest.mark.parametrize("name", ["mixtral", "qwen3-moe", "qwen2-moe", "qwen3.5-moe", "gemma4-moe"])
def test_fused_experts_in_shards(tmp_path, name):
    peer, ids = random_model(tmp_path, **VARIANTS[name]), WINDOWS[0, 0]
    peer.save_pretrained(tmp_path / "fused", save_original_format=False, max_shard_size="50KB")
    assert "gate_up_proj" in (tmp_path / "fused/model.safetensors.index.json").read_text()
    assert reference.logits(tmp_path / "fused", ids) == pytest.approx(logits_of(peer, ids), abs=1e-4)


@pytest.mark.filterwarnings("ignore:the sparsity")
@pytest.mark.parametrize("name", ["ministral3", "mistral", "qwen2-window", "qwen3-layer-types"])
def test_each_family_is_cast_and_exported(tmp_path, corpus, name):
    peer, ids = random_model(tmp_path, **VARIANTS[name], vocab_size=264), WINDOWS[0, 0]
    tiny.byte_tokenizer().save(str(tmp_path / "tokenizer.json"))
    out, options = tmp_path / "cast.safetensors", {"data": corpus, "context": 80, "device": "cpu"}
    castref.cast(tmp_path, out, recipe="dense", tokens=0, **options)
    assert castref.load(out, "cpu").logits(ids) == pytest.approx(logits_of(peer, ids), abs=1e-4)
    for gate, second in (("standard", None), ("lopa", "rs+")):
        made = castref.cast(tmp_path, out, tokens=4000, sparsity=0.9, gate=gate, up_activation=second, **options)
        assert made["sparsity"] == pytest.approx(0.9, abs=0.02)
        folder, ours = castref.export(out, tmp_path / gate)["out"], castref.load(out, "cpu").logits(ids)
        exported = AutoModelForCausalLM.from_pretrained(folder, trust_remote_code=True)
        assert np.quantile(np.abs(logits_of(exported, ids) - ours), 0.9) < 1e-4  # rounding may flip a unit
        assert np.array_equal(castref.load(folder, "cpu").logits(ids), ours)


@pytest.mark.filterwarnings("ignore::castref.CastrefWarning")
@pytest.mark.parametrize("recipe", ["light", "distill"])
@pytest.mark.parametrize(
    "name", ["gemma2", "gemma3", "phi4-mini", "smollm3", "granite", "qwen3-moe-dense-first", "gpt2"]
)
def test_each_family_is_sparsified_and_exported(tmp_path, corpus, name, recipe):
    peer, ids = random_model(tmp_path, **VARIANTS[name], vocab_size=264), WINDOWS[0, 0]
    tiny.byte_tokenizer().save(str(tmp_path / "tokenizer.json"))
    out, options = tmp_path / "cast.safetensors", {"data": corpus, "context": 80, "device": "cpu", "sampled": 0}
    made = castref.cast(tmp_path, out, recipe=recipe, read=0.7, dtype="int5", tokens=4000, **options)
    assert made["read"] == pytest.approx(0.7, abs=0.03)
    activation = castref.load(out, "cpu").config.activation
    assert (activation == "rg+") == (recipe == "distill" and name in ("gemma2", "gemma3", "gpt2"))
    assert (activation == "raised_gelu") == (recipe == "light" and name == "gpt2")

    expected, original = reference.logits(out, ids), logits_of(peer, ids)
    assert np.corrcoef(expected.ravel(), original.ravel())[0, 1] > 0.7
    folder = castref.export(out, tmp_path / "export")["out"]
    exported = AutoModelForCausalLM.from_pretrained(folder, trust_remote_code=True)
    assert np.quantile(np.abs(logits_of(exported, ids) - expected), 0.5) < 1e-4  # rounding may flip an entry
    assert reference.logits(folder, ids) == pytest.approx(expected, abs=1e-9)


@pytest.mark.filterwarnings("ignore::castref.CastrefWarning")
@pytest.mark.parametrize("name", ["qwen3.5-moe", "gemma4-everything"])
def test_a_graded_cast_of_each_family_is_exported(tmp_path, corpus, name):
    peer, ids = random_model(tmp_path, **VARIANTS[name], vocab_size=264), WINDOWS[0, 0]
    tiny.byte_tokenizer().save(str(tmp_path / "tokenizer.json"))
    out = tmp_path / "cast.safetensors"
    castref.cast(tmp_path, out, data=corpus, context=80, device="cpu", sampled=0, tokens=2000)
    assert open_checkpoint(out).config.graded
    expected = reference.logits(out, ids)
    assert np.corrcoef(expected.ravel(), logits_of(peer, ids).ravel())[0, 1] > 0.7
    folder = castref.export(out, tmp_path / "export")["out"]
    exported = AutoModelForCausalLM.from_pretrained(folder, trust_remote_code=True)
    assert np.quantile(np.abs(logits_of(exported, ids) - expected), 0.5) < 1e-4  # rounding may flip a depth
    assert reference.logits(folder, ids) == pytest.approx(expected, abs=1e-9)


def test_an_export_generates_in_transformers_but_only_as_itself(tmp_path):
    folder, prompt = castref.export(DEMO, tmp_path / "demo")["out"], "The history of astronomy"
    with pytest.raises(ValueError, match="trust_remote_code"):
        AutoModelForCausalLM.from_pretrained(folder, trust_remote_code=False)
    peer, tokenizer = (
        kind.from_pretrained(folder, trust_remote_code=True) for kind in (AutoModelForCausalLM, AutoTokenizer)
    )
    ids = peer.generate(**tokenizer(prompt, return_tensors="pt"), max_new_tokens=30, do_sample=False)[0]
    assert tokenizer.decode(ids) == prompt + castref.load(folder, "cpu").generate(prompt, max_tokens=30, temperature=0)


def test_a_head_that_differs_from_its_tie_is_used_as_transformers_uses_it(tmp_path):
    random_model(tmp_path)
    stated = json.loads((tmp_path / "config.json").read_text())
    (tmp_path / "config.json").write_text(json.dumps(stated | {"tie_word_embeddings": True}))
    with pytest.warns(castref.CastrefWarning, match="differs from the embedding"):
        found = castref.load(tmp_path, "cpu").logits([1, 2, 3])
    assert found == pytest.approx(logits_of(AutoModelForCausalLM.from_pretrained(tmp_path), [1, 2, 3]), abs=1e-4)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
def test_the_judge_takes_pytorch_s_tensors(dtype):
    torch.manual_seed(0)
    x, gate, up, down = (torch.randn(rows, 40).mul(0.3).to(dtype).requires_grad_() for rows in (3, 90, 90, 90))
    y = (torch.nn.functional.silu(x @ gate.T) * (x @ gate.T > 0.5) * (x @ up.T)) @ down
    testing.assert_matches(y, x, gate, up, down, threshold=0.5)
    with pytest.raises(AssertionError, match="outputs are wrong"):
        testing.assert_matches(y, x, gate, up, down, threshold=0.4)


def test_ten_optimiser_steps(tmp_path):
    peer, network = random_model(tmp_path), tiny.network(open_checkpoint(tmp_path))
    recipe = replace(Recipe.named("dense"), weight_decay=0.1, train_embeddings=True)
    trainer = Trainer(network, None, recipe, Plan(10, 3, 149, 2, learning_rate=1e-2, sparsity=0))
    groups = [
        {"params": [p for p in peer.parameters() if p.ndim == rank], "weight_decay": 0.1 * (rank - 1)}
        for rank in (1, 2)
    ]
    optimiser = torch.optim.AdamW(groups, lr=1e-2, betas=(0.9, 0.95))
    schedule = torch.optim.lr_scheduler.LambdaLR(optimiser, lambda step: recipe.schedule(step, 10))
    for windows in WINDOWS:
        optimiser.zero_grad()
        (loss := peer_loss(peer, windows)).backward()
        norm = torch.nn.utils.clip_grad_norm_(peer.parameters(), 1.0)
        optimiser.step()
        schedule.step()
        report = trainer.step(windows)
        assert (report.loss, report.gradient_norm) == pytest.approx((loss.item(), norm.item()), rel=1e-4)
    assert_close(network.parameters.master, peer, tmp_path / "trained", 1e-4)


@pytest.mark.parametrize("name", [REAL, "openai-community/gpt2"])
def test_a_real_model_in_f32_gives_the_logits_and_greedy_text_of_transformers(tmp_path, name):
    model = castref.load(castref.convert(name, tmp_path / "f32.safetensors", "f32")["out"], "cpu")
    peer = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    tokenizer = AutoTokenizer.from_pretrained(name)
    prompt = "The history of astronomy"
    given = tokenizer(prompt, return_tensors="pt")
    ids = peer.generate(**given, max_new_tokens=80, do_sample=False)[0]
    assert prompt + model.generate(prompt, max_tokens=80, temperature=0) == tokenizer.decode(ids)
    peer.double()  # GPT-2's logits reach 300, and on some processors PyTorch's own f32 is off by 3e-3
    with torch.no_grad():
        assert np.abs(model.logits(ids.numpy()) - peer(ids[None]).logits[0].numpy()).max() < 2e-3


def test_the_chat_template_gives_the_tokens_of_transformers():
    messages = [{"role": "user", "content": "Héllo\n there"}, {"role": "assistant", "content": "Hi"}] * 2
    expected = AutoTokenizer.from_pretrained(REAL_CHAT).apply_chat_template(messages, add_generation_prompt=True)
    assert castref.load(REAL_CHAT, "cpu").tokenizer.encode_chat(messages) == expected["input_ids"]
