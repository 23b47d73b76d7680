"""Models whose weights would make quantising lose far more than it usually does."""

from dataclasses import replace

import numpy as np
import pytest

import castref
import tiny
from cast_cases import IDS, fail_at_call
from castref.casting import presets, sources
from castref.train.run import Run
from castref_engine.checkpoint.base import Checkpoint, TextAssets, from_arrays
from castref_engine.checkpoint.castfile import write_cast_file
from castref_engine.checkpoint.formats import F32
from castref_engine.cpu.decoder import CpuDecoder
from castref_engine.features import Experts

GOALS = {"light": {"read": 0.7, "dtype": "int4", "tokens": 2048}, "graded": {"bits": 3.0}}
LETTERS, DIGITS = "abcdefghijklmnopqrstuvwxyz ", "0123456789"


def model_with(edit, **changes):
    config = tiny.config(vocab_size=258, d_model=64, activation="silu", **changes)
    edit(arrays := tiny.arrays(config))
    text = TextAssets(tiny.byte_tokenizer().to_str(), bos_id=256, end_ids=(257,))
    return Checkpoint(config, F32, from_arrays(arrays), text)


def logits_of(model, **options):
    return np.concatenate(list((decoder := CpuDecoder(model, 1, **options)).score(decoder.new_sequence(), IDS)))


@pytest.fixture
def cast(tmp_path):
    """Casts a model on text of one alphabet, and gives its KL on another."""

    def run(model, kind, calibrated=LETTERS, scored=LETTERS, **options):
        for name, alphabet, size in (("data.txt", calibrated, 9000), ("scored.txt", scored, 1024)):
            (tmp_path / name).write_text("".join(np.random.default_rng(size).choice(list(alphabet), size)))
        source, out, common = tmp_path / "source", tmp_path / "out", {"device": "cpu", "threads": 1, "context": 128}
        write_cast_file(source, model)
        castref.cast(source, out, data=tmp_path / "data.txt", sampled=0, **GOALS[kind] | common | options)
        return castref.evaluate(out, tmp_path / "scored.txt", against=source, **common)["kl"]

    return run


def enlarge_gains(arrays):
    """The function stays the same."""
    factors = np.ones(64)
    factors[[3, 40]] = -280, 30
    for name in arrays:
        part = name.rpartition(".")[2]
        if part in ("attention_norm", "ffn_norm", "final_norm") or part.endswith("norm_bias"):
            arrays[name] *= factors
        elif part in ("qkv", "router", "gate", "up", "head"):
            arrays[name] /= factors


@pytest.mark.parametrize("changes", [{}, tiny.FEATURES["narrow-dense-layer"], {"layer_norm": True}])
def test_balancing_evens_the_gains_and_keeps_every_bit_of_the_function(changes):
    model, even = (model_with(edit, tied_embeddings=False, **changes) for edit in (enlarge_gains, len))
    assert np.array_equal(logits_of(sources.balanced(model)), logits_of(model))
    assert (
        max(np.abs(sources.balanced(model).read_float(name)).max() for name in ("layers.1.ffn_norm", "final_norm")) < 3
    )
    assert sources.balanced(even) is even


@pytest.mark.parametrize("kind", GOALS)
def test_large_gains_do_not_multiply_a_cast_s_loss(cast, kind):
    large, even = (cast(model_with(edit, tied_embeddings=False), kind) for edit in (enlarge_gains, len))
    assert large < 1.5 * even


@pytest.mark.parametrize("began_balanced", [True, False])
def test_a_run_resumes_in_the_form_that_it_began_in(cast, monkeypatch, began_balanced):
    model = model_with(enlarge_gains, tied_embeddings=False)
    with monkeypatch.context() as patch:
        if not began_balanced:
            patch.setattr(presets, "balanced", lambda model, xp: model)
        unbroken = cast(model, "graded")
        fail_at_call(patch, Run, "write", 1)
        with pytest.raises(KeyboardInterrupt):
            cast(model, "graded")
    assert cast(model, "graded", resume=True) == unbroken


def route_digits(arrays):
    """Digits, and nothing else, take the last two experts."""
    arrays["embedding"] *= 32
    arrays["embedding"][:, 0] = -8
    arrays["embedding"][tiny.byte_tokenizer().encode(DIGITS).ids, 0] = 8
    for layer in ("layers.0", "layers.1"):
        arrays[f"{layer}.attention_out"][0] = arrays[f"{layer}.down"][:, 0] = 0
        arrays[f"{layer}.router"][:, 0] = -6, -6, 6, 6


@pytest.mark.parametrize("kind", GOALS)
def test_experts_that_no_text_reaches_are_named_and_stay_of_use(cast, kind):
    model = model_with(route_digits, d_ff=4 * 48, experts=Experts(4, 2), tied_embeddings=False)
    with pytest.warns(castref.CastrefWarning, match=r"4 experts \(by layer: 0.2, 0.3, 1.2, 1.3\)"):
        missed = cast(model, kind, LETTERS, DIGITS)
    assert missed < 3 * cast(model, kind, LETTERS + 2 * DIGITS, DIGITS)


def bias_keys(arrays):
    arrays["layers.1.qkv_bias"][[64, 69]] = 150, -150


def gain_keys(arrays):
    arrays["layers.1.key_norm"][[4, 9]] = 90
    arrays["layers.1.query_norm"][[4, 9]] = 1 / 90


@pytest.mark.parametrize("graded", [False, True])
@pytest.mark.parametrize(("edit", "changes"), [(bias_keys, {"qkv_bias": True}), (gain_keys, {"qk_norm": True})])
def test_only_a_layer_with_large_keys_stays_out_of_an_8_bit_cache(edit, changes, graded):
    models = [model_with(each, n_layers=3, windows=(None, 7, 7), **changes) for each in (edit, len)]
    if graded:
        own = tiny.checkpoint(models[0].config, "graded")
        vectors = ("layers.1.qkv_bias", "layers.1.key_norm", "layers.1.query_norm")
        own = replace(own, config=replace(own.config, depth_scale=0.0))
        models = [replace(own, source=lambda n, m=m: (m if n in vectors else own).source(n)) for m in models]
    large, usual = (np.abs(logits_of(model, kv_dtype="int8") - logits_of(model)).mean() for model in models)
    assert large < 2 * usual
    mixed, small, plain = (
        CpuDecoder(m, 1, kv_dtype=k).cache_bytes
        for m, k in zip([*models, models[0]], ["int8", "int8", "auto"], strict=True)
    )
    assert 3 * mixed == 2 * small + plain
