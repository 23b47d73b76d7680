import sys
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import numpy as np
import pytest

import castref
import tiny
from castref import CastrefError, CastrefWarning
from castref_gpu.runtime import cuda_runtime


@pytest.fixture(scope="module")
def model(folder):
    return castref.load(folder, "cpu", threads=2)


def finished(model, prompt="the star", **options):
    generation = model.stream(prompt, **{"max_tokens": 40, "ignore_eos": True} | options)
    assert "".join(generation) == generation.text
    return generation


def test_greedy_text_follows_the_logits(model):
    prompt, generation = model.tokenizer.encode_prompt("the star"), finished(model, temperature=0)
    logits = model.logits(prompt + generation.tokens)
    assert logits.dtype == np.float32
    assert logits[len(prompt) - 1 : -1, :258].argmax(axis=1).tolist() == generation.tokens
    assert (generation.text, generation.finish_reason) == (model.tokenizer.decode(generation.tokens), "length")
    assert finished(model, top_k=1).tokens == finished(model, top_p=0.0).tokens == generation.tokens


def test_seeds_repeat_also_from_several_threads(model):
    alone = [finished(model, seed=seed).tokens for seed in range(6)]
    assert len(set(map(tuple, alone))) == 6
    with ThreadPoolExecutor(3) as pool:
        assert list(pool.map(lambda seed: finished(model, seed=seed).tokens, range(6))) == alone


def test_every_way_to_end(model, tmp_path):
    full = finished(model, seed=1, temperature=3.0, max_tokens=10**9)
    assert (len(full.tokens), full.finish_reason) == (320 - len("the star"), "length")
    assert max(full.tokens) < 258  # the embedding has padding rows
    stopped = finished(model, seed=1, temperature=3.0, stop=full.text[9:12])
    assert (stopped.text, stopped.finish_reason) == (full.text.partition(full.text[9:12])[0], "stop")
    other = castref.load(tiny.write_model_folder(tmp_path, eos_token_id=[257, full.tokens[2]]), "cpu", threads=2)
    ended = finished(other, seed=1, temperature=3.0, ignore_eos=False)
    assert (ended.tokens, ended.finish_reason) == (full.tokens[:3], "stop")
    assert model.generate("a", max_tokens=0) == ""


def test_chat_uses_the_template(model):
    expected = finished(model, "<s>user: hi</s>assistant:", seed=0).tokens
    assert finished(model, "hi", chat=True, seed=0).tokens == expected
    assert finished(model, [{"role": "user", "content": "hi"}], seed=0).tokens == expected


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda model: model.stream("a" * 400), "400 tokens.*context of 320"),
        (lambda model: model.stream("a" * 10**7), "10,000,000 characters"),
        (lambda model: model.stream("\ud800"), "not valid Unicode"),
        (lambda model: model.stream("a", temperature=-1), "temperature"),
        (lambda model: model.stream("a", top_p=2), "top_p"),
        (lambda model: model.stream("a", stop=""), "not empty"),
        (lambda model: model.stream([1, 2]), "each message needs"),
        (lambda model: model.logits([1, 264]), "token id 264"),
        (lambda model: model.logits([-1]), "token id -1"),
        (lambda model: model.logits([[1]]), "flat list"),
        (lambda model: model.logits([1.5]), "flat list"),
        (lambda model: model.logits([1] * 321), "321 tokens do not fit"),
    ],
)
def test_bad_input_is_refused(model, call, message):
    with pytest.raises(CastrefError, match=message):
        call(model)


def test_evaluate_scores_all_but_each_window_s_first_token(model, corpus):
    ids = np.array(model.tokenizer.encode_text([corpus.read_text("utf-8")])[0][:250])
    losses = []
    for window in (ids[:100], ids[100:200], ids[200:]):
        logits = model.logits(window).astype(np.float64)
        losses += [np.logaddexp.reduce(row) - row[target] for row, target in zip(logits, window[1:], strict=False)]
    result = castref.evaluate(model, corpus, context=100, max_tokens=250)
    assert (result["tokens"], result["sparsity"]) == (247, 0)
    assert (result["nll"], result["perplexity"]) == pytest.approx((np.mean(losses), np.exp(np.mean(losses))))


def fake_cupy(devices=lambda: 1, capability="90"):
    def kernel(*arguments, **options):
        raise RuntimeError("CuPy failed to load libnvrtc.so")

    attributes = {"MultiProcessorCount": 1}
    runtime = SimpleNamespace(
        getDeviceCount=devices,
        getDeviceProperties=lambda device: {"name": b"Card"},
        deviceGetAttribute=lambda *arguments: 1 << 16,
        driverGetVersion=lambda: 13000,
    )
    device = SimpleNamespace(id=0, compute_capability=capability, attributes=attributes)
    return SimpleNamespace(cuda=SimpleNamespace(runtime=runtime, Device=lambda: device), RawKernel=kernel, __spec__=1)


def no_driver():
    raise RuntimeError("cudaErrorInsufficientDriver")


@pytest.mark.parametrize(
    ("cupy", "message"),
    [
        (None, r"needs CuPy.*pip install '\.\[cuda12\]'` in castref's checkout"),
        (fake_cupy(no_driver), "install NVIDIA's driver"),
        (fake_cupy(capability="75"), "compute capability 7.5"),
        (fake_cupy(), "libnvrtc.*NVRTC comes with"),
    ],
)
def test_cuda_that_does_not_work_says_what_to_do(folder, monkeypatch, cupy, message):
    monkeypatch.setitem(sys.modules, "cupy", cupy)
    monkeypatch.setattr("castref_gpu.runtime._open_driver", lambda: None)
    monkeypatch.setattr("castref_gpu.runtime.cuda_runtime", cuda_runtime.__wrapped__)
    with pytest.raises(CastrefError, match=message):
        castref.load(folder, "cuda")
    if cupy:
        with pytest.warns(CastrefWarning, match=f"running on the CPU, because .*{message}"):
            assert castref.load(folder).device == "cpu"
