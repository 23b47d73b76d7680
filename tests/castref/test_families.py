"""What only some families have. Their logits and gradients are held to those of transformers in tests/peers."""

import queue
from contextlib import closing
from dataclasses import replace

import numpy as np
import pytest

import castref
import decoder_cases
import ffn_cases
import tiny
from castref import CastrefError, ffn, flops, reference, testing
from castref.casting.sources import lowered, raised
from castref.interop.server.scheduler import Job, Scheduler
from castref.model import Model
from castref.text.generation import Completion
from castref.train.store import Store
from castref_engine.checkpoint.castfile import write_cast_file
from castref_engine.checkpoint.hfconfig import read_config, write_config
from castref_engine.checkpoint.sources import open_checkpoint
from castref_engine.checkpoint.tensorfile import TensorFile
from castref_engine.cpu.decoder import CpuDecoder
from castref_engine.sampling import Sampling
from castref_engine.world import ALONE
from castref_gpu.decoder import CudaDecoder

IDS = decoder_cases.tokens(14)
LONG_ROPE = tiny.checkpoint(tiny.config(activation="silu", rope_scaling=tiny.long_rope(5, 9), windows=(3, None)))
pytestmark = pytest.mark.filterwarnings("ignore::castref.CastrefWarning")


def assert_last_of(logits, length):
    decoder_cases.assert_close(logits[None], reference.logits(LONG_ROPE, IDS[:length])[-1:])


def check_long_rope(decoder):
    sequence, short = decoder.new_sequence(), decoder.new_sequence()
    decoder.prefill(sequence, IDS[:8])
    for length in (9, 10, 11):  # the second passes the original context, beside a text that does not
        ours, other = decoder.decode([sequence, short], [IDS[length - 1], IDS[length - 9]])
        assert_last_of(ours, length)
        assert_last_of(other, length - 8)
    assert_last_of(decoder.prefill(sequence.fork(4), IDS[4:6]), 6)
    assert_last_of(decoder.prefill(sequence.fork(4), IDS[4:]), 14)
    sequence.truncate(8)
    assert_last_of(decoder.decode([sequence], IDS[8:9])[0], 9)
    chosen = decoder.sample(sequence, IDS[9], Sampling(temperature=0), 0.0)
    assert chosen == reference.logits(LONG_ROPE, IDS[:10])[-1].argmax()
    assert_last_of(decoder.decode([sequence], IDS[10:11])[0], 11)


def test_long_rope_gives_the_logits_of_the_text_scored_whole():
    check_long_rope(CpuDecoder(LONG_ROPE, 2))


def test_long_rope_on_cuda(runtime):
    check_long_rope(CudaDecoder(LONG_ROPE, runtime=runtime))


def test_the_server_reads_a_long_prompt_once_and_scores_it_whole(folder):
    config = tiny.config(vocab_size=264, activation="silu", rope_scaling=tiny.long_rope(5, 100))
    checkpoint = replace(tiny.checkpoint(config), text=open_checkpoint(folder).text)
    model, prompt, events = Model(checkpoint, "cpu", 1), decoder_cases.tokens(150).tolist(), queue.Queue()
    with closing(Scheduler(model.decoder, 2)) as scheduler:
        jobs = [
            Job(Completion(model.tokenizer, ids, 600, max_tokens=1), 0, events.put, scores_prompt=scores)
            for ids, scores in ((prompt[:90], False), (prompt, False), (prompt, True), (prompt, False))
        ]
        for job in jobs:
            scheduler.submit([job])
            assert events.get(timeout=120).finish_reason
    assert [job.cached_tokens for job in jobs] == [0, 0, 0, 128]
    logits = reference.logits(checkpoint, prompt)[:-1, : model.tokenizer.size]
    expected = logits[np.arange(149), prompt[1:]] - np.log(np.exp(logits).sum(axis=1))
    assert [own[0][1] for own in jobs[2].prompt_logprobs] == pytest.approx(expected, abs=1e-4)


def test_a_two_matrix_layer_worked_by_hand():
    first, second = [[2, 0], [0, -1], [1, 1]], [[1, np.nan, 2], [-2, np.nan, 0]]
    assert ffn.sparse_forward([1, 2], first, None, second, activation="relu", down_bias=1).tolist() == [9, -3]
    assert ffn.activate([0.4, 1.0], "rg+", 0.5) == pytest.approx([0, 0.841192])
    assert flops.multiply_adds(10, 40, 0.75, gated=False) == (400, 0, 100)
    assert flops.parameters(10, 40, gated=False) == 800
    assert flops.speedup(10, 40, 0.75, gated=False) == 1.6
    for option in ({"up_bias": 1.0}, {"up_activation": "relu"}):
        with pytest.raises(ValueError, match="has no up"):
            ffn.dense_forward([1, 2], first, None, second, **option)


def test_the_judge_takes_a_two_matrix_layer():
    x, first, second = (np.random.default_rng(rows).standard_normal((rows, 19), np.float32) for rows in (3, 41, 41))
    y = np.where(x @ first.T > 0.5, x @ first.T, 0) @ second
    testing.assert_matches(y, x, first, None, second, activation="relu", threshold=0.5)
    with pytest.raises(AssertionError, match="outputs are wrong"):
        testing.assert_matches(y, x, first, None, second, activation="relu", threshold=1.5)


@pytest.mark.parametrize("device", ["cpu", "cuda"])
def test_a_zero_of_a_two_matrix_ffn_spares_its_row_of_down(runtime, device):
    checkpoint = tiny.checkpoint(tiny.config(gated=False, activation="rg+", n_layers=1))
    dead = np.arange(45) % 3 > 0

    def source(name, poisoned):
        if name.endswith("down") and poisoned:
            return ffn_cases.with_nan(checkpoint.read(name), dead)
        return np.float32(1e9) * dead if name.endswith("threshold") else checkpoint.source(name)

    def logits(poisoned, dense=False):
        model = replace(checkpoint, source=lambda name: source(name, poisoned))
        decoder = CpuDecoder(model, 2) if device == "cpu" else CudaDecoder(model, runtime=runtime)
        return decoder.decode([decoder.new_sequence(dense=dense)], [5])

    assert np.array_equal(logits(True), logits(False))
    assert np.isnan(logits(True, dense=True)).all()


@pytest.mark.parametrize("name", ["gemma", "gpt2", "narrow-dense-layer", "wide-dense-layer"])
def test_a_gate_only_cast_reaches_its_sparsity_and_can_be_inspected(folder, corpus, tmp_path, name):
    changes = tiny.FEATURES[name] | {"activation": "silu" if "dense" in name else "gelu_tanh", "vocab_size": 264}
    source, out = tmp_path / "source", tmp_path / "cast"
    write_cast_file(source, replace(tiny.checkpoint(tiny.config(**changes)), text=open_checkpoint(folder).text))
    options = {"data": corpus, "context": 32, "device": "cpu", "sampled": 0, "sparsity": 0.8}
    assert castref.cast(source, out, tokens=6000, **options)["sparsity"] == pytest.approx(0.8, abs=0.03)
    report = castref.inspect(out, text=corpus, max_tokens=500, context=32, device="cpu")
    assert report["config"]["activation"] == ("rs+" if "dense" in name else "rg+")
    assert report["sparsity"] == pytest.approx(0.8, abs=0.03)
    assert 1 < report["speedup_limit"] < 2
    if "dense" in name:
        assert castref.evaluate(out, corpus, max_tokens=200, device="cpu")["experts_per_token"] == 2


@pytest.mark.parametrize("ffn_bias", [False, True])
def test_raising_a_gelu_leaves_the_logits_as_they_are(ffn_bias):
    model = tiny.checkpoint(tiny.config(gated=False, activation="gelu_tanh", ffn_bias=ffn_bias))
    expected = reference.logits(model, IDS)
    for changed, activation in ((raised(model), "raised_gelu"), (lowered(raised(model)), "gelu_tanh")):
        assert changed.config.activation == activation
        assert reference.logits(changed, IDS) == pytest.approx(expected, abs=1e-5)
    assert ffn.activate([-1e4, -20, 0, 1], "raised_gelu") == pytest.approx([0, 0.125, 0.125, 0.966192])
    gated = tiny.checkpoint(tiny.config(activation="gelu_tanh"))
    assert raised(gated) is gated


def test_a_deep_cast_of_a_light_one_takes_the_rise_out_of_its_bias(folder, corpus, tmp_path):
    model = tiny.checkpoint(tiny.config(gated=False, activation="gelu_tanh", ffn_bias=True, vocab_size=264))
    source, light, deep = (tmp_path / name for name in ("source", "light", "deep"))
    write_cast_file(source, replace(model, text=open_checkpoint(folder).text))
    options = {"data": corpus, "context": 32, "device": "cpu", "sampled": 0, "tokens": 0, "dtype": "f32"}
    castref.cast(source, light, read=0.8, **options)
    castref.cast(light, deep, read=0.5, recipe="distill", teacher=source, **options)
    light, deep, name = open_checkpoint(light), open_checkpoint(deep), "layers.0.down_bias"
    assert (light.config.activation, deep.config.activation) == ("raised_gelu", "rg+")
    assert np.abs(light.read(name) - model.read(name)).max() > 0.01
    assert deep.read(name) == pytest.approx(model.read(name), abs=1e-5)


def test_a_gelu_cast_that_was_begun_with_rs_plus_resumes_with_it(corpus, tmp_path, stop_at, monkeypatch):
    folder, out = tiny.write_model_folder(tmp_path / "model", hidden_act="gelu"), tmp_path / "cast"
    options = {"data": corpus, "context": 32, "device": "cpu", "sampled": 0, "tokens": 6000, "sparsity": 0.9}
    with monkeypatch.context() as patch:
        patch.setattr("castref.casting.presets._GELUS", ())
        stop_at(1, KeyboardInterrupt)
        with pytest.raises(KeyboardInterrupt):
            castref.cast(folder, out, **options)
    assert Store(out, True, ALONE).resumed["recipe"]["activation"] == "rs+"
    castref.cast(folder, out, resume=True, **options)
    assert open_checkpoint(out).config.activation == "rs+"


@pytest.mark.parametrize("name", tiny.FEATURES)
def test_an_export_s_config_and_a_cast_file_s_give_the_config_back(tmp_path, name):
    config = tiny.light_config(**tiny.FEATURES[name])
    assert read_config(write_config(config)).config == config
    write_cast_file(tmp_path / "cast", tiny.checkpoint(config))
    assert open_checkpoint(tmp_path / "cast").config == config


@pytest.mark.parametrize(
    ("kind", "text", "unused"),
    [
        (
            "qwen3_5",
            {"full_attention_interval": 2},
            ["model.visual.pos_embed.weight", "mtp.layers.0.mlp.up_proj.weight"],
        ),
        (
            "gemma4",
            {"layer_types": ["full_attention"] * 2, "num_kv_shared_layers": 1},
            [f"model.{part}.weight" for part in ("vision_tower", "audio_tower", "embed_vision", "embed_audio")]
            + [f"model.language_model.layers.1.self_attn.{part}.weight" for part in ("k_proj", "v_proj", "k_norm")],
        ),
    ],
)
def test_what_the_text_does_not_need_is_not_read(tmp_path, monkeypatch, kind, text, unused):
    stated = {"model_type": kind, "text_config": tiny.HF_CONFIG | text}
    family, config, _, _ = read_config(tiny.HF_CONFIG | stated)
    shapes = {name: shape for spec in config.tensors.values() for name, shape in family.names.of(config, spec).items()}
    needed = {name.replace(".", ".language_model.", 1): np.ones(shape, np.float32) for name, shape in shapes.items()}
    tiny.write_model_folder(tmp_path, needed | dict.fromkeys(unused, np.ones(3, np.float32)), **stated)
    seen, read = set(), TensorFile.read
    monkeypatch.setattr(TensorFile, "read", lambda file, name: seen.add(name) or read(file, name))
    assert np.isfinite(reference.logits(tmp_path, IDS)).all()
    assert seen == needed.keys()


PHI, GEMMA = {"model_type": "phi3"}, {"model_type": "gemma3_text"}
QWEN3_5, QWEN3_5_MIXTURE = {"model_type": "qwen3_5_text"}, {"model_type": "qwen3_5_moe_text"}
GEMMA4, UNIFIED = {"model_type": "gemma4_text"}, {"model_type": "gemma4_unified_text"}
PROPORTIONAL = {"rope_type": "proportional", "rope_theta": 1e4}


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"model_type": "deepseek_v3"}, "'deepseek_v3' needs latent attention"),
        ({"model_type": "gpt2", "scale_attn_by_inverse_layer_idx": True}, "a scale of attention for each layer"),
        ({"model_type": "gpt2", "add_cross_attention": True}, "attention to an encoder"),
        ({"model_type": "gemma3", "text_config": [1]}, "text_config must be"),
        ({"model_type": "gemma3", "text_config": {}, "quantization_config": {}}, "quantised"),
        ({"model_type": "gemma3", "text_config": {"use_bidirectional_attention": True}}, "tokens that see later"),
        (GEMMA | {"rope_parameters": {"rope_type": "linear"}}, "must be given for full_attention"),
        (GEMMA | {"sliding_window_pattern": 0}, "sliding_window_pattern must be"),
        (GEMMA | {"final_logit_softcapping": -1}, "logit_cap must be"),
        (PHI | {"partial_rotary_factor": 0.5}, "3 entries of a head"),
        (PHI | {"rope_scaling": {"type": "longrope", "short_factor": [1] * 3}}, "needs 'long_factor'"),
        (PHI | {"rope_scaling": {"type": "su", "short_factor": [1], "long_factor": [1]}}, "3 short and 3 long"),
        ({"model_type": "smollm3", "no_rope_layers": [1]}, "no_rope_layers must list"),
        ({"model_type": "granite", "logits_scaling": 0}, "logits_scaling must be"),
        ({"model_type": "qwen3_moe", "mlp_only_layers": 3}, "mlp_only_layers must be a list"),
        ({"model_type": "qwen2_moe", "use_sliding_window": True}, "use_sliding_window is not supported"),
        ({"model_type": "qwen2_moe", "layer_types": ["sliding_attention"] * 2}, "layer type 'sliding_attention'"),
        ({"model_type": "qwen3_next"}, "interleaved by head"),
        ({"model_type": "qwen3_5", "text_config": {}, "quantization_config": {"quant_method": "fp8"}}, "with fp8"),
        (QWEN3_5 | {"attn_output_gate": False}, "attention with no gate"),
        (QWEN3_5 | {"output_gate_type": "sigmoid"}, "another activation in the DeltaNet's gate"),
        (QWEN3_5 | {"hidden_act": "gelu"}, "hidden_act 'gelu'"),
        (QWEN3_5 | {"use_sliding_window": True}, "a sliding window"),
        (QWEN3_5 | {"layer_types": ["linear_attention", "sliding_attention"]}, "layer type 'sliding_attention'"),
        (QWEN3_5 | {"linear_num_key_heads": 5}, "32 value heads cannot share 5"),
        (QWEN3_5 | {"rope_parameters": {"rope_type": "dynamic", "factor": 2}}, "RoPE type 'dynamic'"),
        (QWEN3_5_MIXTURE | {"norm_topk_prob": False}, "not normalised"),
        (QWEN3_5_MIXTURE | {"mlp_only_layers": [0]}, "layers with no experts"),
        (QWEN3_5_MIXTURE | {"decoder_sparse_step": 2}, "layers with no experts"),
        (QWEN3_5_MIXTURE | {"shared_expert_intermediate_size": 0}, "shared_expert_intermediate_size must be"),
        ({"model_type": "gemma4_assistant"}, "the KV cache of another model"),
        ({"model_type": "gemma4", "text_config": {"use_bidirectional_attention": "all"}}, "tokens that see later"),
        (GEMMA4 | {"use_bidirectional_attention": True}, "tokens that see later"),
        (GEMMA4 | {"attn_logit_softcapping": 50.0}, "a cap on attention"),
        (GEMMA4 | {"rope_scaling": {"rope_type": "linear", "factor": 2}}, "one RoPE for all layers"),
        (GEMMA4 | {"hidden_activation": "silu"}, "embeddings for each layer need gelu_pytorch_tanh"),
        (GEMMA4 | {"vocab_size_per_layer_input": 256}, "some tokens with no embedding"),
        (GEMMA4 | {"num_kv_shared_layers": 1}, "no earlier layer of its kind"),
        (GEMMA4 | {"num_kv_shared_layers": 2}, "num_kv_shared_layers must be"),
        (GEMMA4 | {"per_layer_config": {"0": {"head_dim": 8}}}, "per_layer_config may only"),
        (GEMMA4 | {"per_layer_config": {"1": {"intermediate_size": 8}}}, "per_layer_config may only"),
        (GEMMA4 | {"rope_parameters": {"sliding_attention": PROPORTIONAL}}, "RoPE type 'proportional'"),
        (GEMMA4 | {"rope_parameters": {"full_attention": {"partial_rotary_factor": 0.5}}}, "partial_rotary_factor is"),
        (GEMMA4 | {"enable_moe_block": True}, "num_experts must be"),
        (UNIFIED | {"enable_moe_block": True}, "a mixture of experts"),
        (UNIFIED | {"hidden_size_per_layer_input": 8}, "embeddings for each layer"),
    ],
)
def test_what_a_family_cannot_have_is_refused_by_name(changes, message):
    with pytest.raises(CastrefError, match=message):
        read_config(tiny.HF_CONFIG | changes)
