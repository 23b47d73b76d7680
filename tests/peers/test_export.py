"""An export of a whole-model cast, run by transformers, against the reference."""

import copy
from functools import partial

import pytest
import torch
from transformers import AutoModelForCausalLM

import castref
import tiny
from castref import reference
from castref_engine.checkpoint.castfile import write_cast_file
from castref_engine.checkpoint.sources import open_checkpoint
from castref_engine.features import Experts

VARIANTS = {
    "light": ("int5", tiny.light_config()),
    "lopa": ("int4", tiny.config(thinned=True, gate_rank=5, up_activation="rs+", ffn_bias=True, qk_norm=True)),
    "window": ("f32", tiny.config(thinned=True, first_unthinned=True, windows=(4, None), qkv_bias=True)),
    "unthinned": ("int8", tiny.light_config(thinned=False, first_unthinned=False, tied_embeddings=False)),
    "cast-router": ("f32", tiny.config(d_ff=3 * 7, experts=Experts(3, 2, False, "rs+"))),
    **{name: ("f32", tiny.light_config(**features)) for name, features in tiny.FEATURES.items()},
    "graded": ("graded", tiny.light_config(d_model=70, d_ff=190)),
    "graded-lopa": ("graded", tiny.config(gate_rank=5, up_activation="rs+", tied_embeddings=False, qk_norm=True)),
    "graded-gpt2": ("graded", tiny.config(**tiny.FEATURES["gpt2"])),
    "graded-experts": ("graded", tiny.light_config(**tiny.FEATURES["wide-dense-layer"] | {"dense_d_ff": 7})),
    **{f"graded-{name}": ("graded", tiny.config(**tiny.FEATURES[name])) for name in ("shared-kv", "side-by-side")},
    "graded-delta-net": ("graded", tiny.light_config(**tiny.FEATURES["delta-net"])),
    "plain-delta-net": ("f32", tiny.config(**tiny.FEATURES["delta-net"])),
}
PROMPTS = [[3, 41, 59, 26, 5, 35, 8], [66, 1, 32], [38]]


@pytest.fixture(scope="module", params=VARIANTS)
def exported(request, tmp_path_factory):
    """A cast file, and its export as transformers loads it."""
    (dtype, config), folder = VARIANTS[request.param], tmp_path_factory.mktemp("export")
    make = tiny.graded_checkpoint if dtype == "graded" else partial(tiny.checkpoint, dtype=dtype)
    write_cast_file(folder / "cast", make(config, threshold=0.3))
    castref.export(folder / "cast", folder / "hf")
    peer, report = AutoModelForCausalLM.from_pretrained(folder / "hf", trust_remote_code=True, output_loading_info=True)
    assert not any(report.values())
    return folder / "cast", peer.requires_grad_(False)


def left_padded():
    width = max(map(len, PROMPTS))
    ids = torch.tensor([[0] * (width - len(prompt)) + prompt for prompt in PROMPTS])
    return {"input_ids": ids, "attention_mask": (ids != 0).long()}


def test_the_logits_are_the_reference_s_alone_and_behind_padding(exported):
    cast, peer = exported
    for prompt, padded in zip(PROMPTS, peer(**left_padded()).logits.numpy(), strict=True):
        expected = pytest.approx(reference.logits(cast, prompt), abs=1e-4)
        assert peer(torch.tensor([prompt])).logits[0].numpy() == expected
        assert padded[-len(prompt) :] == expected
    assert torch.equal(peer.model(*left_padded().values())[0], peer.model(**left_padded())[0])


@pytest.mark.parametrize("cache", [{}, {"use_cache": False}, {"cache_implementation": "static"}], ids=str)
def test_greedy_generation_of_a_padded_batch_is_the_reference_s(exported, cache):
    cast, peer = exported
    options = {"max_new_tokens": 6, "pad_token_id": 0, "output_logits": True, "return_dict_in_generate": True}
    made = peer.generate(**left_padded(), do_sample=False, **options, **cache)
    for prompt, ids, logits in zip(PROMPTS, made.sequences[:, -6:].tolist(), torch.stack(made.logits, 1), strict=True):
        expected = reference.logits(cast, prompt + ids[:-1])[-6:]
        assert logits.numpy() == pytest.approx(expected, abs=1e-4)
        assert ids == expected.argmax(axis=1).tolist()


def test_a_plain_call_with_a_cache_goes_on_from_its_position(exported):
    cast, peer = exported
    ids = torch.tensor(PROMPTS[:1])
    cache = peer(ids[:, :3], use_cache=True).cache
    found = peer(ids[:, 3:], cache=cache).logits[0].numpy()
    assert found == pytest.approx(reference.logits(cast, PROMPTS[0])[3:], abs=1e-4)


HANDING_ON = ["delta-net", "shared-kv", "side-by-side"]  # whose layers keep or share more than their own KV


@pytest.mark.parametrize("exported", HANDING_ON, indirect=True)
def test_beams_and_drafts_move_the_cache_as_they_should(exported):
    peer, ids = exported[1], torch.tensor([PROMPTS[0] * 3])
    generate = partial(peer.generate, ids, max_new_tokens=12, do_sample=False, pad_token_id=0)
    assert torch.equal(generate(num_beams=3), generate(num_beams=3, use_cache=False))
    assert torch.equal(generate(prompt_lookup_num_tokens=3), generate())
    assert torch.equal(generate(prefill_chunk_size=8, cache_implementation="static"), generate())


@pytest.mark.parametrize("exported", HANDING_ON, indirect=True)
def test_gradients_pass_between_checkpointed_layers(exported):
    peer, ids, gradients = copy.deepcopy(exported[1]).requires_grad_().train(), torch.tensor(PROMPTS[:1]), []
    for _ in range(2):
        peer.zero_grad()
        peer(ids, labels=ids, use_cache=False).loss.backward()
        gradients.append(torch.cat([each.grad.ravel() for each in peer.parameters() if each.grad is not None]))
        peer.gradient_checkpointing_enable()
    torch.testing.assert_close(*gradients)


@pytest.mark.parametrize("exported", HANDING_ON, indirect=True)
def test_it_runs_in_bf16_and_shows_its_layers(exported):
    options = {"trust_remote_code": True, "dtype": torch.bfloat16, "attn_implementation": "eager"}
    peer = AutoModelForCausalLM.from_pretrained(exported[0].with_name("hf"), **options)
    found = peer(**left_padded(), output_hidden_states=True, output_attentions=True)
    assert found.logits.dtype == torch.bfloat16 and found.logits.isfinite().all()
    config = open_checkpoint(exported[0]).config
    assert len(found.hidden_states) == config.n_layers + 1
    assert len(found.attentions) == sum(layer.attends for layer in config.layers)


@pytest.mark.parametrize("exported", ["shared-kv"], indirect=True)
def test_embeddings_for_each_layer_need_the_tokens_ids(exported):
    with pytest.raises(ValueError, match="give input_ids"):
        exported[1](inputs_embeds=torch.zeros(1, 3, 26))


def test_a_cache_that_long_rope_outdates_is_refused(tmp_path):
    write_cast_file(tmp_path / "cast", tiny.checkpoint(tiny.config(rope_scaling=tiny.long_rope(5, 9))))
    peer = AutoModelForCausalLM.from_pretrained(
        castref.export(tmp_path / "cast", tmp_path / "hf")["out"], trust_remote_code=True
    )
    ids, options = torch.tensor(PROMPTS[:1]), {"max_new_tokens": 6, "do_sample": False}
    with pytest.raises(ValueError, match="use_cache=False"):
        peer.generate(ids, **options)
    made = peer.generate(ids, use_cache=False, **options)
    assert reference.logits(tmp_path / "cast", made[0, :-1].numpy())[-1].argmax() == made[0, -1]


def test_what_transformers_saves_of_it_castref_reads(exported, tmp_path):
    cast, peer = exported
    peer.save_pretrained(tmp_path)
    assert open_checkpoint(tmp_path).config == open_checkpoint(cast).config
    assert reference.logits(tmp_path, PROMPTS[0]) == pytest.approx(reference.logits(cast, PROMPTS[0]), abs=1e-9)
