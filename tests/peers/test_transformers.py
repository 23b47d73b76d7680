"""Against transformers and PyTorch: tiny random models, and the real SmolLM2-135M."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, LlamaConfig, LlamaForCausalLM

import castref
import tiny
from castref.train.losses import CrossEntropy
from castref.train.recipes import Recipe
from castref.train.trainer import Plan, Trainer
from castref_engine.checkpoint.families import FAMILIES
from castref_engine.checkpoint.sources import open_checkpoint

REAL = "HuggingFaceTB/SmolLM2-135M"
WINDOWS = np.random.default_rng(0).integers(101, size=(10, 3, 150))
LLAMA3 = {"factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0, "original_max_position_embeddings": 64}
VARIANTS = [
    {},
    {"tie_word_embeddings": True, "head_dim": 14, "num_key_value_heads": 1, "hidden_act": "gelu"},
    {"rope_parameters": {"rope_type": "llama3", "rope_theta": 5e4, **LLAMA3}, "hidden_act": "relu"},
    {"rope_parameters": {"rope_type": "linear", "rope_theta": 1e3, "factor": 3.0}, "hidden_act": "gelu_pytorch_tanh"},
]


def random_llama(path, **changes):
    torch.manual_seed(0)
    sizes = {"vocab_size": 101, "hidden_size": 36, "intermediate_size": 77, "num_hidden_layers": 2}
    heads = {"num_attention_heads": 6, "num_key_value_heads": 2}
    peer = LlamaForCausalLM(LlamaConfig(**sizes | heads | changes, initializer_range=0.15))
    for name, parameter in peer.named_parameters():
        if "norm" in name:
            torch.nn.init.uniform_(parameter, 0.5, 1.5)
    peer.save_pretrained(path)
    return peer


def peer_loss(peer, windows):
    tokens = torch.tensor(windows)
    return torch.nn.functional.cross_entropy(peer(tokens[:, :-1]).logits.flatten(0, 1), tokens[:, 1:].flatten())


def assert_close(ours, peer, read, tolerance):
    """Each of our tensors against what ``read`` gives for the peer's parameters."""
    for name, values in ours.items():
        theirs = (
            torch.cat([read(peer.get_parameter(part)) for part in FAMILIES["llama"].their_names(name)]).detach().numpy()
        )
        theirs = theirs.T if name.endswith("down") else theirs
        assert np.linalg.norm(values - theirs) <= tolerance * np.linalg.norm(theirs), name


@pytest.mark.parametrize("changes", VARIANTS, ids=range(len(VARIANTS)))
def test_logits_and_gradients(tmp_path, changes):
    peer, ids = random_llama(tmp_path, **changes), WINDOWS[0, 0]
    expected = peer(torch.tensor(ids[None])).logits[0].detach().numpy()
    assert castref.load(tmp_path, "cpu").logits(ids) == pytest.approx(expected, abs=1e-4)
    assert tiny.reference_logits(open_checkpoint(tmp_path), ids) == pytest.approx(expected, abs=1e-4)

    network = tiny.network(open_checkpoint(tmp_path))
    gradient = network.parameters.views(np.zeros_like(network.parameters.values))
    value, _ = network.add_gradient(WINDOWS[0], [CrossEntropy()], gradient)
    (loss := peer_loss(peer, WINDOWS[0]) * WINDOWS[0, :, 1:].size).backward()
    assert value == pytest.approx(loss.item(), rel=1e-5)
    assert_close(gradient, peer, lambda parameter: parameter.grad, 1e-4)


def test_ten_optimiser_steps(tmp_path):
    peer, network = random_llama(tmp_path), tiny.network(open_checkpoint(tmp_path))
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
    assert_close(network.parameters.master, peer, lambda parameter: parameter, 1e-4)


def test_smollm2_in_f32_gives_the_logits_and_greedy_text_of_transformers(tmp_path):
    model = castref.load(castref.convert(REAL, tmp_path / "f32.safetensors", "f32")["out"], "cpu")
    peer, tokenizer = (
        AutoModelForCausalLM.from_pretrained(REAL, dtype=torch.float32),
        AutoTokenizer.from_pretrained(REAL),
    )
    prompt = "The history of astronomy"
    given = tokenizer(prompt, return_tensors="pt")
    ids = peer.generate(**given, max_new_tokens=80, do_sample=False)[0]
    assert prompt + model.generate(prompt, max_tokens=80, temperature=0) == tokenizer.decode(ids)
    with torch.no_grad():
        assert np.abs(model.logits(ids.numpy()) - peer(ids[None]).logits[0].numpy()).max() < 2e-3


def test_the_chat_template_gives_the_tokens_of_transformers():
    messages = [{"role": "user", "content": "Héllo\n there"}, {"role": "assistant", "content": "Hi"}] * 2
    expected = AutoTokenizer.from_pretrained(f"{REAL}-Instruct").apply_chat_template(
        messages, add_generation_prompt=True
    )
    assert castref.load(f"{REAL}-Instruct", "cpu").tokenizer.encode_chat(messages) == expected["input_ids"]
