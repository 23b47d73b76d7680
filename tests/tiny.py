"""Tiny random models, and text for them."""

import json
from dataclasses import replace

import numpy as np
from safetensors.numpy import save_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from castref.train.network.parameters import Parameters
from castref.train.network.transformer import Network
from castref.train.ops.plain import Ops
from castref_engine.checkpoint.base import Checkpoint, from_arrays
from castref_engine.checkpoint.formats import FORMATS, GRADED
from castref_engine.checkpoint.graded import GradedWeights
from castref_engine.config import SPARSE_ACTIVATIONS, ModelConfig
from castref_engine.features import DeltaNet, Experts, LayerGroup, QueryGrowth, RopeScaling
from castref_engine.tensors import Role

TEMPLATE = "{{ bos_token }}{% for m in messages %}{{ m.role }}: {{ m.content }}{{ eos_token }}{% endfor %}assistant:"
HF_CONFIG = {
    "model_type": "llama",
    "vocab_size": 264,  # the tokenizer has 258
    "hidden_size": 24,
    "intermediate_size": 50,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 320,
    "tie_word_embeddings": True,
    "bos_token_id": 256,
    "eos_token_id": 257,
}
# The largest threshold of each site. These zero about a third of its entries.
SITE_THRESHOLDS = {
    "attention_input_threshold": 0.9,
    "attention_output_threshold": 0.7,
    "input_threshold": 0.9,
    "activation_threshold": 0.25,
    "product_threshold": 0.2,
}


def config(**changes):
    sizes = {"vocab_size": 67, "d_model": 26, "d_ff": 45, "n_layers": 2, "n_heads": 6, "n_kv_heads": 2}
    return ModelConfig(**sizes | {"head_dim": 10, "max_context": 600, "activation": "rs+"} | changes)


def light_config(**changes):
    """All that a light cast has: five sites, biases and a low-bit head."""
    biases = {"qkv_bias": True, "attention_out_bias": True, "ffn_bias": True}
    light = {"activation": "silu", "thinned": True, "first_unthinned": True, "exact_rows": 9}
    return config(**light | biases | changes)


def long_rope(pairs, original_context):
    short, long = np.linspace(1, 1.5, pairs).tolist(), np.linspace(1.2, 9, pairs).tolist()
    return RopeScaling("longrope", 4.0, original_context, attention_factor=1.2, short_factors=short, long_factors=long)


GEMMA4 = {"output_norms": True, "qk_norm": True, "value_norm": True, "layer_scales": True, "embedding_scale": 5.1}
FULL_HEADS = {"mixer": "keys_as_values", "n_kv_heads": 1, "head_dim": 18, "rotary_pairs": 2}
# The features that only some families have, as changes to a config.
FEATURES = {
    "gemma": {"output_norms": True, "embedding_scale": 5.1, "attention_scale": 0.4, "attention_cap": 2.0}
    | {"logit_cap": 3.0, "windows": (7, None), "window_rope_theta": 50.0, "activation": "rg+"}
    | {"rope_scaling": RopeScaling("linear", 8.0)},
    "gpt2": {"gated": False, "layer_norm": True, "learned_positions": True, "unrotated_layers": (0, 1)}
    | {"ffn_bias": True, "activation": "raised_gelu"},
    "granite-phi": {"residual_scale": 0.6, "logit_scale": 0.7, "rotary_pairs": 3, "rope_scaling": long_rope(3, 20)}
    | {"unrotated_layers": (1,), "query_growth": QueryGrowth(0.4, 3)},
    "narrow-dense-layer": {"d_ff": 3 * 37, "experts": Experts(3, 2), "dense_layers": (0,), "dense_d_ff": 45},
    "wide-dense-layer": {"d_ff": 3 * 11, "experts": Experts(3, 2), "dense_layers": (1,), "dense_d_ff": 75}
    | {"layer_norm": True, "output_norms": True},
    "delta-net": {"delta_net": DeltaNet(2, 6, 7, 19, 4), "layer_groups": (LayerGroup((0,), mixer="delta_net"),)}
    | {"attention_gate": True, "qk_norm": True, "rotary_pairs": 2, "d_ff": 5 * 11, "experts": Experts(5, 4, shared=2)},
    "shared-kv": GEMMA4
    | {"n_layers": 4, "windows": (7, None, 7, None), "layer_embedding_dim": 9}
    | {"layer_groups": (LayerGroup((1, 3), **FULL_HEADS), LayerGroup((2, 3), mixer="shared_kv", d_ff=61))},
    "side-by-side": GEMMA4
    | {"d_ff": 3 * 11, "experts": Experts(3, 2), "dense_layers": (0,), "dense_d_ff": 45, "scaled_router": True}
    | {"layer_groups": (LayerGroup((0,), sets_aside=True, **FULL_HEADS), LayerGroup((1,), mixer="none"))},
}


def arrays(config, seed=0, threshold=0.0, thinning=1.0):
    """``threshold`` is the largest of a sparse activation's. ``thinning`` scales those of the five sites."""
    random, result = np.random.default_rng(seed), {}
    for name, spec in config.tensors.items():
        shape = spec.shape
        values = random.standard_normal(shape)
        if spec.part in SITE_THRESHOLDS:
            result[name] = random.random(shape) * SITE_THRESHOLDS[spec.part] * thinning
        elif spec.role is Role.THRESHOLD:
            result[name] = random.random(shape) * threshold * (config.activation in SPARSE_ACTIVATIONS)
        elif spec.role is Role.SHIFT or spec.part in ("gate_bias", "up_bias", "down_bias", "rough_head_bias"):
            result[name] = 0.2 * values
        else:
            result[name] = values / np.sqrt(shape[1]) if len(shape) == 2 else 1 + 0.2 * values
        if config.thinned and spec.orientation.input_major:  # so that column scales differ widely
            sizes = np.random.default_rng([seed, len(result)]).uniform(0.2, 1.7, spec.stored_shape[1])
            result[name] = spec.orientation.to_plain(spec.orientation.to_stored(result[name]) * sizes)
    if config.exact_rows:
        head = result[config.head_name]
        result["head_mean"] = head.mean(axis=0)
        result["rough_head"] = head - result["head_mean"] + 0.1 * result["rough_head"]
    return result


def checkpoint(config, dtype="f32", formats=None, **options):
    """``formats`` names a dtype for some matrices: by their whole names, or by their part for every layer."""
    if dtype == "graded":
        return replace(graded_checkpoint(config, **options), formats=_formats(config, formats))
    return Checkpoint(config, FORMATS[dtype], from_arrays(arrays(config, **options)), formats=_formats(config, formats))


def _formats(config, formats):
    dtypes = {name: (formats or {}).get(name, (formats or {}).get(spec.part)) for name, spec in config.tensors.items()}
    return {name: FORMATS[dtype] for name, dtype in dtypes.items() if dtype}


def graded(matrix, spec, storage, seed):
    """Plain values as a graded matrix with random scales, probe and outliers, whose entries take every depth."""
    random, (rows, columns) = np.random.default_rng(seed), storage.shape
    scales = random.uniform(0.5, 2, (storage.runs, columns)) * random.choice([-1, 1], (storage.runs, columns))
    outliers = np.sort(random.choice(rows, storage.outliers, replace=False))
    stored = storage.orientation.to_stored(matrix.astype(np.float32))
    weights = GradedWeights.quantise(stored, scales.astype(np.float32), outliers, storage.orientation, storage.d_model)
    size = {"up": 0.4, "down": 0.15}.get(spec.part, 1.0)
    thresholds = size * np.cumsum(random.random((3, rows)) * [[0.5], [1], [1.5]], axis=0)
    probe = [*random.standard_normal(storage.d_model) / np.sqrt(storage.d_model), 0.3, -0.2, -1.0, 1.2]
    return replace(weights, thresholds=thresholds.astype(np.float32), probe=np.array(probe, np.float32))


def graded_checkpoint(config, **options):
    """A graded model of that config. Unless the config has activation sparsity, its sites' thresholds are zero."""
    options |= {} if config.thinned else {"thinning": 0.0}
    config = replace(config, thinned=True, first_unthinned=True, depth_scale=0.9)
    like = Checkpoint(config, GRADED, from_arrays(values := arrays(config, **options)))
    names = [name for name, spec in config.tensors.items() if spec.gradable]
    own = {name: graded(values[name], config.tensors[name], like.storage(name), i) for i, name in enumerate(names)}
    return replace(like, source=lambda name: own[name] if name in own else like.source(name))


def network(checkpoint, ops=None):
    return Network(Parameters(ops or Ops(np.float64), checkpoint.config, checkpoint.read_float))


def byte_tokenizer():
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    tokenizer = Tokenizer(models.BPE({character: i for i, character in enumerate(alphabet)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(["<s>", "</s>"])
    return tokenizer


def hf_tensors(seed=0):
    random, d, h = np.random.default_rng(seed), HF_CONFIG["hidden_size"], HF_CONFIG["intermediate_size"]
    shapes = {"model.embed_tokens.weight": (HF_CONFIG["vocab_size"], d), "model.norm.weight": (d,)}
    for layer in range(HF_CONFIG["num_hidden_layers"]):
        parts = {"input_layernorm": (d,), "post_attention_layernorm": (d,), "mlp.down_proj": (d, h)}
        parts |= {f"mlp.{name}_proj": (h, d) for name in ("gate", "up")}
        parts |= {f"self_attn.{name}_proj": (d // 2 if name in "kv" else d, d) for name in "qkvo"}
        shapes |= {f"model.layers.{layer}.{name}.weight": shape for name, shape in parts.items()}
    return {
        name: (random.standard_normal(shape) * 0.2 + (len(shape) == 1)).astype(np.float32)
        for name, shape in shapes.items()
    }


def write_model_folder(path, tensors=None, **changes):
    path.mkdir(exist_ok=True)
    (path / "config.json").write_text(json.dumps(HF_CONFIG | changes))
    settings = {"chat_template": TEMPLATE, "bos_token": "<s>", "eos_token": "</s>"}
    (path / "tokenizer_config.json").write_text(json.dumps(settings))
    byte_tokenizer().save(str(path / "tokenizer.json"))
    save_file(tensors or hf_tensors(), path / "model.safetensors")
    return path


def prose(words, seed=0):
    vocabulary = ["the", "a", "river", "star", "runs", "shines", "over", "under", "café", "and", "slowly.\n"]
    return " ".join(np.random.default_rng(seed).choice(vocabulary, words))
