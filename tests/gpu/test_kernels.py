"""The CUDA kernels against the oracle, through the CPU shim and, where there is one, on a GPU."""

from functools import partial

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import decoder_cases
import ffn_cases
import mixture_cases
import tiny
from castref.analysis import synthetic
from castref.analysis.bench_ffn import synthetic_layers
from castref_engine.checkpoint.formats import FORMATS
from castref_engine.errors import CastrefError
from castref_engine.interface import Decoder
from castref_engine.sampling import Sampling
from castref_engine.world import ALONE
from castref_gpu.decoder import CudaDecoder
from castref_gpu.feedforward import CudaFeedForward
from castref_gpu.nccl import Nccl

every_format = pytest.mark.parametrize("dtype", FORMATS)
fewer = settings(max_examples=settings().max_examples // 2)


@every_format
@fewer
@given(data=st.data())
def test_ffn_equals_the_oracle(runtime, dtype, data):
    case = data.draw(ffn_cases.cases(dtype, rounds="bf16", max_tokens=3))
    ffn_cases.check_equals_oracle(partial(CudaFeedForward, runtime=runtime), case)


@every_format
@fewer
@given(data=st.data())
def test_dead_weights_are_not_read(runtime, dtype, data):
    case = data.draw(ffn_cases.cases(dtype, rounds="bf16", max_tokens=2, activations=ffn_cases.SPARSE))
    ffn_cases.check_dead_weights_are_not_read(partial(CudaFeedForward, runtime=runtime), case)


@every_format
@settings(max_examples=settings().max_examples // 4)
@given(data=st.data())
def test_a_mixture_equals_the_oracle_and_reads_only_its_experts_live_units(runtime, dtype, data):
    case = data.draw(mixture_cases.cases(dtype, rounds="bf16", max_tokens=3))
    mixture_cases.check(partial(CudaFeedForward, runtime=runtime), case)


def test_the_earlier_expert_wins_a_tie(runtime):
    mixture_cases.check_the_earlier_expert_wins_a_tie(partial(CudaFeedForward, runtime=runtime))


@every_format
def test_ties_nan_and_all_live_or_dead(runtime, dtype):
    ffn_cases.check_ties_and_extremes(partial(CudaFeedForward, runtime=runtime), dtype)


@every_format
@pytest.mark.parametrize("gate", ["standard", "lopa"])
def test_rows_of_several_segments(runtime, dtype, gate):
    """On a GPU also with enough units to fill every block."""
    d_ff = 13 if runtime.xp is np else 3001
    config = synthetic.with_gate(
        tiny.config(d_model=4131, d_ff=d_ff, n_layers=1), gate, 9 if gate == "lopa" else None, None
    )
    case = ffn_cases.Case(synthetic_layers(config, FORMATS[dtype], 0.5)[0], next(synthetic.inputs(config, 0.5)), "bf16")
    layer = CudaFeedForward([case.weights], runtime)
    ffn_cases.assert_matches(y := layer(case.x), case)
    assert all(np.array_equal(y, layer(case.x)) for _ in range(3))


@every_format
@pytest.mark.parametrize("name", decoder_cases.CONFIGS)
def test_decoder_matches_the_reference(runtime, name, dtype):
    length = 9 if runtime.xp is np and dtype != "f32" else 260  # the shim is slow
    decoder_cases.check_matches_reference(
        partial(CudaDecoder, runtime=runtime), decoder_cases.CONFIGS[name], dtype, length, 5
    )


def test_a_bf16_cache_goes_on_over_pages(runtime):
    """The shim's other long runs have an f32 cache. The decode steps here cross into the second page."""
    config = decoder_cases.CONFIGS["windows-biases-norms"]
    decoder_cases.check_matches_reference(partial(CudaDecoder, runtime=runtime), config, "int4", 134, 8)


@pytest.mark.parametrize("dtype", ["f32", "bf16", "int8", "int4"])
def test_thresholds_keep_their_precision(runtime, dtype):
    decoder_cases.check_thresholds_keep_their_precision(partial(CudaDecoder, runtime=runtime), dtype)


def test_prefill_goes_on_over_chunks(runtime, monkeypatch):
    monkeypatch.setattr(CudaDecoder, "chunk", 4)
    monkeypatch.setattr(CudaDecoder, "short", 1)
    monkeypatch.setattr("castref_gpu.products.DEQUANTISED_VALUES", 512)
    decoder_cases.check_matches_reference(partial(CudaDecoder, runtime=runtime), tiny.config(), "int8", 11, 2)


@pytest.mark.parametrize(
    "sampling",
    [
        Sampling(0),
        Sampling(1e-40),
        Sampling(1.0),
        Sampling(0.6, top_k=5),
        Sampling(2.0, top_p=0.4),
        Sampling(1.0, top_p=0.0),
        Sampling(1.5, top_k=40, top_p=0.8, vocabulary=90),
    ],
)
def test_the_device_samples_what_the_host_would(runtime, sampling):
    decoder = CudaDecoder(
        tiny.checkpoint(tiny.config(vocab_size=1333, n_layers=1, tied_embeddings=False)), runtime=runtime
    )
    sequence = decoder.new_sequence()
    logits = decoder.decode([sequence], [3])[0]
    for draw in (0.0, 0.13, 0.5, 0.77, 1 - 2**-53):
        sequence.truncate(0)
        assert decoder.sample(sequence, 3, sampling, draw) == sampling.choose(logits, draw)


def test_bulk_sampling_follows_each_sequence_alone(runtime, monkeypatch):
    monkeypatch.setattr(CudaDecoder, "chunk", 3)
    decoder, sampling = CudaDecoder(tiny.checkpoint(tiny.config()), runtime=runtime), Sampling(0.3, top_k=9)
    given, draws = np.full((4, 6), -1), np.random.default_rng(0).random((4, 5))
    given[:, 0], given[2, 1:3] = [1, 2, 3, 4], [7, 8]
    together, alone = given.copy(), given.copy()
    decoder.complete(together, sampling, draws)
    Decoder.complete(decoder, alone, sampling, draws)
    assert together.tolist() == alone.tolist()
    assert together[2, :3].tolist() == [3, 7, 8]


def test_nan_logits_are_an_error(runtime):
    config = tiny.config(n_layers=1)
    arrays = tiny.arrays(config)
    arrays["embedding"][5, 0] = np.nan
    decoder = CudaDecoder(tiny.Checkpoint(config, FORMATS["f32"], tiny.from_arrays(arrays)), runtime=runtime)
    with pytest.raises(CastrefError, match="NaN"):
        decoder.sample(decoder.new_sequence(), 1, Sampling(), 0.5)


def test_stages_are_timed_without_changing_the_result(runtime):
    decoder = CudaDecoder(tiny.checkpoint(tiny.config()), runtime=runtime)
    plain, decoder.stage_seconds = decoder.decode([decoder.new_sequence()], [1]), {}
    assert np.array_equal(plain, decoder.decode([decoder.new_sequence()], [1]))
    assert {"qkv", "attention", "ffn", "head", "sampling"} < set(decoder.stage_seconds)


def test_a_model_too_large_for_the_card_is_refused(runtime, monkeypatch):
    monkeypatch.setattr(runtime, "free_bytes", lambda: 10**8)
    with pytest.raises(CastrefError, match=r"0\.1 GB free; convert it to int8"):
        CudaDecoder(tiny.checkpoint(tiny.config()), runtime=runtime)


@pytest.mark.parametrize("dtype", ["float32", "int64"])
def test_nccl_on_one_cuda_card_adds_nothing(cuda, dtype):
    pytest.importorskip("cupy_backends.cuda.libs.nccl")
    values = cuda.xp.arange(1001, dtype=dtype)
    Nccl(ALONE).add_up(values)
    assert cuda.download(values).tolist() == list(range(1001))


def test_a_graph_s_cuda_memory_lasts_as_long_as_the_graph(cuda):
    places = []

    def work():
        places.append(cuda.xp.empty(1 << 24, np.uint8).data.ptr)
        parts = [cuda.xp.zeros(1000, np.uint8) for _ in range(3)]  # which split that block
        places.append(parts[1])

    def allocated():
        cuda.free_bytes()
        return cuda.xp.cuda.runtime.pointerGetAttributes(places[0]).type == cuda.xp.cuda.runtime.memoryTypeDevice

    graph = cuda.capture(work)
    assert allocated()
    del graph, places[1]
    assert not allocated()
