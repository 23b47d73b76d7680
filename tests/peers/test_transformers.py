"""Against transformers and PyTorch: tiny random models, and the real SmolLM2-135M."""

import json
from dataclasses import replace

import numpy as np
import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

import castref
import tiny
from castref import reference, testing
from castref.model import DEMO
from castref.train.losses import CrossEntropy
from castref.train.recipes import Recipe
from castref.train.steps.trainer import Plan, Trainer
from castref_engine.checkpoint.families import FAMILIES
from castref_engine.checkpoint.sources import open_checkpoint

REAL = "HuggingFaceTB/SmolLM2-135M"
REAL_CHAT = "HuggingFaceTB/SmolLM2-360M-Instruct"
WINDOWS = np.random.default_rng(0).integers(101, size=(10, 3, 150))
ORIGINAL = {"original_max_position_embeddings": 64}
LLAMA3 = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0, **ORIGINAL}
YARN = {"rope_type": "yarn", "factor": 4.0, **ORIGINAL}
WINDOW = {"use_sliding_window": True, "sliding_window": 70}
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
    "yarn-alone": {"max_position_embeddings": 64, "rope_scaling": YARN, "bos_token_id": -1, "is_causal": True},
    "qwen2-unused-window": {"model_type": "qwen2", "sliding_window": 9, "use_sliding_window": False},
    "qwen2-window": {"model_type": "qwen2", "max_window_layers": 1, "rope_scaling": YARN, **WINDOW},
    "qwen3": {"model_type": "qwen3", "tie_word_embeddings": True, "rope_scaling": YARN | {"attention_factor": 1.3}},
    "mixtral": {"model_type": "mixtral", "num_local_experts": 5, "sliding_window": 30},
    "qwen3-moe": {"model_type": "qwen3_moe", "num_experts": 7, "num_experts_per_tok": 3, "moe_intermediate_size": 19},
    "qwen3-moe-normalised": {"model_type": "qwen3_moe", "num_local_experts": 9, "norm_topk_prob": True},
    "qwen3-layer-types": {
        "model_type": "qwen3",
        "head_dim": 32,
        "attention_bias": True,
        "layer_types": ["sliding_attention", "full_attention"],
        "rope_parameters": YARN | {"beta_fast": 4, "truncate": False, "mscale": 2.0, "mscale_all_dim": 0.5},
        **WINDOW,
    },
}


def random_model(path, **changes):
    sizes = {"vocab_size": 101, "hidden_size": 36, "intermediate_size": 77, "num_hidden_layers": 2}
    heads = {"num_attention_heads": 6, "num_key_value_heads": 2, "max_position_embeddings": 256}
    stated = json.dumps({"model_type": "llama", "initializer_range": 0.15} | sizes | heads | changes)
    (path / "config.json").write_text(stated)
    torch.manual_seed(0)
    peer = AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(path), experts_implementation="eager")
    for name, parameter in peer.named_parameters():
        if parameter.ndim == 1:
            torch.nn.init.uniform_(parameter, *((0.5, 1.5) if "norm" in name else (-0.5, 0.5)))
    peer.save_pretrained(path)
    (path / "config.json").write_text(stated)
    return peer


def logits_of(peer, ids):
    with torch.no_grad():
        return peer(torch.tensor(ids)[None]).logits[0].float().numpy()


def peer_loss(peer, windows):
    tokens = torch.tensor(windows)
    return torch.nn.functional.cross_entropy(peer(tokens[:, :-1]).logits.flatten(0, 1), tokens[:, 1:].flatten())


def assert_close(config, ours, peer, read, tolerance):
    """Each of our tensors against what ``read`` gives for the peer's parameters."""
    for name, values in ours.items():
        mlp, part = peer.model.layers[int(name.split(".")[1]) if "." in name else 0].mlp, name.split(".")[-1]
        if part == "router":
            theirs = read(mlp.gate.weight)
        elif hasattr(mlp, "experts") and part in ("gate", "up", "down"):  # fused in memory, though not on disk
            gate, up = read(mlp.experts.gate_up_proj).chunk(2, dim=1)
            theirs = {"gate": gate, "up": up, "down": read(mlp.experts.down_proj).mT}[part].flatten(0, 1)
        else:
            names = FAMILIES["llama"].their_tensors(config, config.tensors[name])
            theirs = torch.cat([read(peer.get_parameter(each)) for each in names])
            theirs = theirs.T if part == "down" else theirs
        theirs = theirs.detach().numpy()
        assert np.linalg.norm(values - theirs) <= tolerance * np.linalg.norm(theirs), name


@pytest.mark.parametrize("name", VARIANTS)
def test_logits_and_gradients(tmp_path, name):
    peer, ids = random_model(tmp_path, **VARIANTS[name]), WINDOWS[0, 0]
    expected, model = logits_of(peer, ids), castref.load(tmp_path, "cpu")
    assert model.logits(ids) == pytest.approx(expected, abs=1e-4)
    sequence = model.decoder.new_sequence()
    assert np.concatenate([model.decoder.decode([sequence], [token]) for token in ids]) == pytest.approx(
        expected, abs=1e-4
    )
    assert reference.logits(tmp_path, ids) == pytest.approx(expected, abs=1e-4)

    network = tiny.network(open_checkpoint(tmp_path))
    gradient = network.parameters.views(np.zeros_like(network.parameters.values))
    value, _ = network.add_gradient(WINDOWS[0], [CrossEntropy()], gradient)
    (loss := peer_loss(peer, WINDOWS[0]) * WINDOWS[0, :, 1:].size).backward()
    assert value == pytest.approx(loss.item(), rel=1e-5)
    assert_close(network.config, gradient, peer, lambda parameter: parameter.grad, 1e-4)


@pytest.mark.parametrize("name", ["mixtral", "qwen3-moe"])
def test_fused_experts_in_shards(tmp_path, name):
    peer, ids = random_model(tmp_path, **VARIANTS[name]), WINDOWS[0, 0]
    peer.save_pretrained(tmp_path / "fused", save_original_format=False, max_shard_size="50KB")
    assert "gate_up_proj" in (tmp_path / "fused/model.safetensors.index.json").read_text()
    assert reference.logits(tmp_path / "fused", ids) == pytest.approx(logits_of(peer, ids), abs=1e-4)


@pytest.mark.filterwarnings("ignore:the sparsity")
@pytest.mark.parametrize("name", ["mistral", "qwen2-window", "qwen3-layer-types"])
def test_each_family_is_cast_and_exported(tmp_path, corpus, name):
    peer, ids = random_model(tmp_path, **VARIANTS[name], vocab_size=264), WINDOWS[0, 0]
    tiny.byte_tokenizer().save(str(tmp_path / "tokenizer.json"))
    out, options = tmp_path / "cast.safetensors", {"data": corpus, "context": 80, "device": "cpu"}
    castref.cast(tmp_path, out, recipe="dense", tokens=0, **options)
    assert castref.load(out, "cpu").logits(ids) == pytest.approx(logits_of(peer, ids), abs=1e-4)
    for gate, second in (("standard", None), ("lopa", "rs+")):
        made = castref.cast(tmp_path, out, tokens=4000, gate=gate, up_activation=second, **options)
        assert made["sparsity"] == pytest.approx(0.9, abs=0.02)
        folder, ours = castref.export(out, tmp_path / gate)["out"], castref.load(out, "cpu").logits(ids)
        exported = AutoModelForCausalLM.from_pretrained(folder, trust_remote_code=True)
        assert np.quantile(np.abs(logits_of(exported, ids) - ours), 0.9) < 1e-4  # rounding may flip a unit
        assert np.array_equal(castref.load(folder, "cpu").logits(ids), ours)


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
    trainer = Trainer(network, None, recipe, Plan(10, 3, 149, 2, rate=1e-2, sparsity=0))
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
    assert_close(network.config, network.parameters.master, peer, lambda parameter: parameter, 1e-4)


def test_smollm2_in_f32_gives_the_logits_and_greedy_text_of_transformers(tmp_path):
    model = castref.load(castref.convert(REAL, tmp_path / "f32.safetensors", "f32")["out"], "cpu")
    peer = AutoModelForCausalLM.from_pretrained(REAL, dtype=torch.float32)
    tokenizer = AutoTokenizer.from_pretrained(REAL)
    prompt = "The history of astronomy"
    given = tokenizer(prompt, return_tensors="pt")
    ids = peer.generate(**given, max_new_tokens=80, do_sample=False)[0]
    assert prompt + model.generate(prompt, max_tokens=80, temperature=0) == tokenizer.decode(ids)
    with torch.no_grad():
        assert np.abs(model.logits(ids.numpy()) - peer(ids[None]).logits[0].numpy()).max() < 2e-3


def test_the_chat_template_gives_the_tokens_of_transformers():
    messages = [{"role": "user", "content": "Héllo\n there"}, {"role": "assistant", "content": "Hi"}] * 2
    expected = AutoTokenizer.from_pretrained(REAL_CHAT).apply_chat_template(messages, add_generation_prompt=True)
    assert castref.load(REAL_CHAT, "cpu").tokenizer.encode_chat(messages) == expected["input_ids"]
