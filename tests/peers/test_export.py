"""An export of a whole-model cast, run by transformers, against the reference."""

from functools import partial

import pytest
import torch
from transformers import AutoModelForCausalLM

import castref
import tiny
from castref import reference
from castref_engine.checkpoint.castfile import write_cast_file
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
    assert reference.logits(tmp_path, PROMPTS[0]) == pytest.approx(reference.logits(cast, PROMPTS[0]), abs=1e-9)
