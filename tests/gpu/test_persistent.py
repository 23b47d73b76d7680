"""A model of many layers runs them in one launch, or in launches compiled for its sizes. No bit may change."""

from dataclasses import replace

import numpy as np
import pytest

import decoder_cases
import tiny
from castref.analysis import synthetic
from castref.analysis.bench_ffn import synthetic_layers
from castref_engine.checkpoint.formats import FORMATS
from castref_engine.features import DeltaNet, Experts, LayerGroup
from castref_gpu import persistent
from castref_gpu.decoder import CudaDecoder
from castref_gpu.feedforward import CudaFeedForward

LOPA = {"gate_rank": 12, "activation": "rs+", "up_activation": "rs+"}
CASES = {  # a config and a format
    "plain": (tiny.config(n_layers=4, d_model=68, d_ff=171, activation="silu", qk_norm=True), "int8"),
    "keys-as-values": (tiny.config(n_layers=4, d_model=36, mixer="keys_as_values", value_norm=True), "bf16"),
    "gate-only": (tiny.config(n_layers=5, d_model=36, d_ff=421), "bf16"),
    "lopa": (tiny.config(n_layers=4, d_model=36, d_ff=150, **LOPA), "f32"),
    "thinned": (tiny.light_config(n_layers=5, d_model=300, d_ff=171), "int4"),
    "thinned-lopa": (tiny.light_config(n_layers=4, d_model=68, d_ff=2, **LOPA), "int5"),
}


@pytest.fixture
def kernels(runtime, monkeypatch):
    """The names of the kernels in the graphs that are recorded."""
    names, record = set(), runtime.record
    monkeypatch.setattr(
        runtime, "record", lambda launches: names.update(each.kernel for each in launches) or record(launches)
    )
    return names


def steps(runtime, checkpoint, lengths, count=3, trace=False):
    """The logits and tallies of some steps, after prompts of those lengths."""
    decoder = CudaDecoder(checkpoint, runtime=runtime, trace=trace)
    sequences = [decoder.new_sequence() for _ in lengths]
    for sequence, length in zip(sequences, lengths, strict=True):
        decoder.prefill(sequence, decoder_cases.tokens(length, length))
    rows = [decoder.decode(sequences, decoder_cases.tokens(len(lengths), step)) for step in range(count)]
    assert np.isfinite(rows).all()
    return np.stack(rows).tobytes(), [(each.live_weights, each.dead_gates, each.varying_bytes) for each in sequences]


def plainly(monkeypatch, run):
    with monkeypatch.context() as patch:
        patch.setattr(persistent, "FEWEST_LAYERS", 1000)
        return run()


@pytest.mark.parametrize("name", CASES)
def test_one_launch_for_all_layers_changes_no_bit(runtime, name, kernels, monkeypatch):
    """Nor does the trace, by which other tests hold the separate launches to the twin."""
    checkpoint, lengths = tiny.checkpoint(*CASES[name], threshold=0.5), [7]
    expected = plainly(monkeypatch, lambda: steps(runtime, checkpoint, lengths, trace=True))
    assert "persistent.run_layers" not in kernels
    assert steps(runtime, checkpoint, lengths) == expected
    assert "persistent.run_layers" in kernels


@pytest.mark.parametrize("changes", [{"d_model": 68, "d_ff": 171}, {"d_model": 36, "d_ff": 101, "gated": False}])
def test_nor_does_it_change_a_bit_of_a_graded_model(runtime, changes, kernels, monkeypatch):
    checkpoint = tiny.graded_checkpoint(tiny.light_config(n_layers=5, **changes))
    expected = plainly(monkeypatch, lambda: steps(runtime, checkpoint, [2], 2, trace=True))
    assert "persistent_graded.run_layers" not in kernels
    assert steps(runtime, checkpoint, [2], 2) == expected
    assert "persistent_graded.run_layers" in kernels


def test_blocks_may_split_the_attention_of_only_some_layers(runtime, kernels, monkeypatch):
    config = tiny.config(
        n_layers=4, d_model=36, d_ff=13, n_heads=1, n_kv_heads=1, head_dim=12, windows=(200, 5, 131, 200)
    )
    checkpoint = tiny.checkpoint(config, "bf16")
    assert steps(runtime, checkpoint, [255]) == plainly(monkeypatch, lambda: steps(runtime, checkpoint, [255]))
    assert "persistent.run_layers" in kernels


@pytest.mark.parametrize(
    ("changes", "formats"),
    [
        ({"d_ff": 3 * 37, "experts": Experts(3, 2)}, None),
        ({}, {"layers.1.qkv": "bf16"}),
        ({"d_model": 33}, None),
        ({"layer_groups": (LayerGroup((2, 3), mixer="shared_kv"),)}, None),
        ({"mixer": "delta_net", "delta_net": DeltaNet(2, 6, 7, 19, 4)}, None),
    ],
)
def test_other_layers_take_launches_compiled_for_their_sizes(runtime, changes, formats, kernels, monkeypatch):
    checkpoint = tiny.checkpoint(replace(CASES["plain"][0], n_layers=5, **changes), "int8", formats)
    assert steps(runtime, checkpoint, [7], 1) == plainly(monkeypatch, lambda: steps(runtime, checkpoint, [7], 1))
    assert "persistent.run_layers" not in kernels


def test_nan_passes_the_stages_and_leaves_nothing_behind(runtime):
    decoder = CudaDecoder(tiny.checkpoint(*CASES["plain"]), runtime=runtime)
    clean = decoder.decode([decoder.new_sequence()], [3])
    gain = decoder._forward._layers[1].vectors["ffn_norm"]
    kept = gain.copy()
    gain[0] = np.nan
    assert np.isnan(decoder.decode([decoder.new_sequence()], [3])).all()
    gain[:] = kept
    assert np.array_equal(decoder.decode([decoder.new_sequence()], [3]), clean)


def test_its_stages_are_timed_without_changing_the_result(runtime):
    decoder = CudaDecoder(tiny.checkpoint(*CASES["plain"]), runtime=runtime)
    plain, decoder.stage_seconds = decoder.decode([decoder.new_sequence()], [1]), {}
    assert np.array_equal(plain, decoder.decode([decoder.new_sequence()], [1]))
    assert set(decoder.stage_seconds) == {"embedding", "qkv", "attention", "attention_out", "ffn", "head", "sampling"}
    assert runtime.xp is np or min(decoder.stage_seconds.values()) > 0


def test_the_ffn_benchmark_s_layers_run_in_one_launch_too(runtime, kernels, monkeypatch):
    config = synthetic.with_gate(tiny.config(d_model=68, d_ff=101, n_layers=5), "lopa", 12, None)
    layers, x = synthetic_layers(config, FORMATS["int8"], 0.7), next(synthetic.inputs(config, 0.7))
    together = CudaFeedForward(layers, runtime)
    expected = plainly(monkeypatch, lambda: CudaFeedForward(layers, runtime)(x))
    assert np.isfinite(expected).all()
    assert all(np.array_equal(together(x), expected) for _ in range(2))
    assert "persistent.run_layers" in kernels


@pytest.mark.parametrize(("dtype", "read"), [("int4", 0.5), ("int8", None), ("bf16", 0.5), ("graded", None)])
def test_a_large_model_on_cuda_repeats_its_bits(cuda, dtype, read, monkeypatch):
    """Every multiprocessor has work, the ring goes round, and the context grows past a page."""
    shape = replace(synthetic.SHAPES["360M"], n_layers=4, d_model=2084, d_ff=5001, vocab_size=67)
    if dtype == "graded":
        checkpoint = synthetic.graded_checkpoint(shape, 2.75)
    else:
        format = FORMATS[dtype]
        checkpoint = synthetic.light_checkpoint(shape, format, read) if read else synthetic.checkpoint(shape, format, 0)
    checkpoint = replace(checkpoint, source={name: checkpoint.read(name) for name in checkpoint.config.tensors}.get)
    for lengths in ([100], [100, 7, 300]):
        expected = plainly(monkeypatch, lambda lengths=lengths: steps(cuda, checkpoint, lengths, 60))
        assert steps(cuda, checkpoint, lengths, 60) == expected
