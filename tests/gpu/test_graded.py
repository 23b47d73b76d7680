"""Graded models on CUDA."""

from dataclasses import replace
from functools import partial

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import decoder_cases
import graded_cases
import roundings
import tiny
import twin
from castref import reference
from castref_engine.checkpoint import graded
from castref_engine.checkpoint.castfile import stored_bytes
from castref_engine.checkpoint.formats import F32
from castref_engine.cpu.decoder import CpuDecoder
from castref_engine.errors import CastrefError
from castref_engine.features import Experts
from castref_engine.feedforward import FeedForwardWeights
from castref_engine.interface import Decoder
from castref_engine.sampling import Sampling
from castref_gpu.decoder import CudaDecoder
from castref_gpu.feedforward import CudaFeedForward
from castref_gpu.formats import held_bytes
from decoder_cases import CAST_CONFIGS, CONFIGS

MODELS = {name: config for name, config in CAST_CONFIGS.items() if config.thinned and name != "thinned-bare"}
MODELS |= {name: CONFIGS[name] for name in ("cast-router", "two-matrix-relu")}
MODELS["deep"] = tiny.config(n_layers=4)  # whose other kernels are compiled for its sizes
MOST_FACTOR = 16383  # as in planes.cuh


class CudaTwin(twin.Twin):
    """Rounds as CUDA does.

    A GEMM takes bf16: each entry times its row's scale, and the rotated input of `up`. Other kernels make whole numbers
    of the first, at a scale for each block, which they trace, and keep all of the second.
    """

    def _is_gemm(self, name):
        spec = self._config.tensors[name]
        return bool(self._rounding.weights) and not (spec.split and self._config.layers[spec.layer].experts)

    def _graded_product(self, entries, name):
        matrix, depths = self._checkpoint.matrix(name), self._choose_depths(entries, name)
        scales = matrix.row_scales * np.float32([1, *graded.LEVEL_UNITS])[depths.astype(int)]
        exact = np.isin(np.arange(matrix.shape[0]), matrix.outlier_rows) & (depths == graded.DEPTHS)
        factors = np.float32(entries) * scales * ((depths > 0) & ~exact)
        factors = (
            roundings.rounded(np.float64(factors), roundings.bf16)
            if self._is_gemm(name)
            else self._whole(factors, name)
        )
        x, sums = np.where(exact, entries, factors / np.float64(scales)), []
        for rows in np.split(np.arange(matrix.shape[0]), matrix.runs):
            sums.append(sum(x[:, rows] * (depths[:, rows] == d) @ matrix.decode(rows, d) for d in (1, 2, 3)))
        return np.hstack(sums) if matrix.orientation.transposed_runs else sum(sums)

    def _whole(self, factors, name):
        raising = self._trace[f"{name}_raising"]
        traced, largest = raising > 0, np.float64(abs(factors)).max(axis=1, keepdims=True)
        assert (abs(factors) * raising < MOST_FACTOR + 0.5).all()
        assert (largest * raising > MOST_FACTOR - 0.5)[traced & (largest > 0)].all()
        return np.where(traced, np.rint(factors * raising) / np.float64(np.where(traced, raising, 1)), factors)

    def _graded_up(self, x, gated, name, taken):
        matrix, depths = self._checkpoint.matrix(name), self._choose_depths(gated, name)
        units = matrix.shape[0] // matrix.runs
        rotated = (graded.rotate(x[:, None] * matrix.column_scales) * taken[:, ::units, None]).reshape(len(x), -1)
        rotated = self._values(f"{name}_rotated", rotated, twin.rms(rotated))
        rotated = roundings.rounded(rotated, roundings.bf16 if self._is_gemm(name) else None)
        inputs, up = rotated.reshape(len(x), matrix.runs, -1).swapaxes(0, 1), 0  # (experts, T, padded columns)
        for depth, unit in enumerate(graded.LEVEL_UNITS, 1):
            rows = np.float64(matrix.levels(depth)).reshape(matrix.runs, units, -1)
            up += (depths == depth) * np.hstack(inputs @ rows.mT) * matrix.row_scales * unit
        return up


@pytest.fixture(autouse=True)
def cuda_twin(monkeypatch):
    monkeypatch.setattr(twin, "Twin", CudaTwin)


def as_held(checkpoint):
    """Rescoring rounds nothing, which the twin knows of an f32 head."""
    if not checkpoint.config.exact_rows:
        return checkpoint
    head = checkpoint.config.head_name
    values, formats = checkpoint.read_float(head), {**checkpoint.formats, head: F32}
    return replace(checkpoint, source=lambda name: values if name == head else checkpoint.read(name), formats=formats)


def check(runtime, config, length=7):
    check_checkpoint(runtime, tiny.graded_checkpoint(config, threshold=0.5), length)


def check_checkpoint(runtime, checkpoint, length=7):
    """Scoring by GEMMs and then a decode step; and a short prompt and a decode step that are dense."""
    decoder, ids = CudaDecoder(checkpoint, runtime=runtime, trace=True), decoder_cases.tokens(length + 1)
    for prefilled, dense in ((length, False), (2, True)):
        sequence = decoder.new_sequence(dense=dense)
        rows = [*decoder.score(sequence, ids[:prefilled]), decoder.decode([sequence], [ids[prefilled]])]
        own = ids[: prefilled + 1]
        decoder_cases.assert_matches_twin(as_held(checkpoint), own, sequence, np.concatenate(rows), prefilled)


@pytest.mark.parametrize("name", MODELS)
def test_a_graded_model_matches_the_twin(runtime, name):
    check(runtime, MODELS[name])


@pytest.mark.parametrize(("d_model", "d_ff"), [(580, 130), (1024, 37), (36, 1100)])
def test_rows_of_several_blocks_and_columns_of_several_strips(runtime, d_model, d_ff):
    """They are rotated in five parts of 128, in two strips that are one part, and in nine of 128."""
    check(runtime, tiny.light_config(d_model=d_model, d_ff=d_ff, n_layers=1))


@settings(max_examples=12)
@given(config=graded_cases.configs(), scale=st.sampled_from([1, 0, 0.3, 3, 1e9]), seed=st.integers(0, 2**32))
def test_any_sizes_and_depth_scale_match_the_twin(runtime, config, scale, seed):
    checkpoint = tiny.graded_checkpoint(config, seed=seed, threshold=0.5)
    check_checkpoint(runtime, replace(checkpoint, config=replace(checkpoint.config, depth_scale=scale)))


@pytest.mark.parametrize("part", graded_cases.SITES)
def test_an_entry_that_equals_a_threshold_does_not_exceed_it(runtime, part):
    graded_cases.check_ties_do_not_exceed(partial(CudaDecoder, runtime=runtime), part)


@pytest.mark.parametrize("name", ["thinned", "thinned-experts", "two-matrix-relu"])
def test_nan_reaches_the_logits_and_stays_in_its_own_sequence(runtime, name):
    graded_cases.check_nan_stays_in_its_sequence(
        partial(CudaDecoder, runtime=runtime), replace(MODELS[name], n_layers=1), 1
    )


@pytest.mark.parametrize("byte", [0x55, 0xFF])
def test_the_largest_levels_and_factors_overflow_no_sum(runtime, byte, monkeypatch):
    """One block takes all the rows that it can, and all have the largest factor and the lowest or the highest level."""
    monkeypatch.setattr(runtime, "multiprocessors", 1)
    checkpoint = tiny.graded_checkpoint(tiny.config(d_model=2 * runtime.max_threads, d_ff=8, n_layers=1))

    def extreme(name, matrix):
        data = np.full_like(matrix.data, 0xFF)
        data[0] = byte
        rows = {"row_scales": np.full_like(matrix.row_scales, 2**-20), "thresholds": 0 * matrix.thresholds}
        return replace(matrix, data=data, **rows) if name.endswith("qkv") else matrix

    checkpoint = graded_cases.changed(checkpoint, extreme)
    ones = {name: np.ones_like(checkpoint.read_float(name)) for name in ("embedding", "layers.0.attention_norm")}
    check_checkpoint(runtime, replace(checkpoint, source=lambda name: ones.get(name, checkpoint.source(name))), 2)


def test_a_head_of_several_blocks_matches_the_twin(runtime):
    check(runtime, tiny.config(d_model=70, vocab_size=701, n_layers=1, exact_rows=300), 2)


def test_a_large_batch_on_cuda_has_each_token_s_own_bits(cuda):
    config = tiny.light_config(d_model=2048, d_ff=11008, n_layers=4)
    decoder_cases.check_batch_equals_alone(partial(CudaDecoder, runtime=cuda), config, "graded", [1, 2, 3, 4, 5])


def test_a_card_with_less_shared_memory_and_fewer_multiprocessors_on_cuda(cuda, monkeypatch):
    for name, value in {"max_shared": 96_256, "multiprocessors": 28, "copy_engine": False}.items():
        monkeypatch.setattr(cuda, name, value)
    check(cuda, tiny.light_config(d_model=2048, d_ff=11008, n_layers=1), 2)


@pytest.mark.parametrize("name", ["thinned", "thinned-experts"])
def test_a_batch_copies_no_plane_beyond_an_entry_s_depth(shim, name, monkeypatch):
    checkpoint, copied, launch = tiny.graded_checkpoint(MODELS[name]), [], shim.launch

    def counting(each):
        before = shim.bytes_copied
        launch(each)
        copied.append((shim.bytes_copied - before) * each.kernel.startswith("graded"))

    decoder = CudaDecoder(checkpoint, runtime=shim, trace=True)
    sequences = [graded_cases.run(decoder, [token])[1] for token in (3, 4)]
    monkeypatch.setattr(shim, "launch", counting)
    decoder.decode(sequences, [5, 6])
    depths = {site.removesuffix("_depths"): each for site, each in decoder.traces[-1].items() if "_depths" in site}
    assert all(np.unique(each).tolist() == [0, 1, 2, 3] for each in depths.values())
    assert sum(copied) == sum(each.sum() * checkpoint.matrix(name).data.shape[2] for name, each in depths.items())


@pytest.mark.parametrize("changes", [{"d_ff": 11008}, {"d_ff": 4 * 1408, "experts": Experts(4, 2)}])
def test_a_large_graded_layer_on_cuda(cuda, changes, monkeypatch):
    """Tensor cores truncate their sum after every 16 terms, and that of `down` has three for each unit."""
    bound = 3 * 11008 / 16 * 2**-23
    monkeypatch.setattr(twin, "NEAR", bound)
    monkeypatch.setattr(decoder_cases, "TIGHT", bound)
    sizes = {"d_model": 2048, "n_layers": 1, "n_heads": 16, "n_kv_heads": 4, "head_dim": 128}
    check(cuda, tiny.light_config(**sizes | changes), length=40)


@pytest.mark.parametrize("name", ["thinned", "thinned-lopa", "thinned-experts"])
def test_the_reference_and_the_cpu_give_nearly_the_same(runtime, name):
    """Each rounds in its own way, which moves a few entries to the next depth.

    That would reach every later token, so the logits are those of many texts of two tokens.
    """
    checkpoint, ids = tiny.graded_checkpoint(replace(MODELS[name], exact_rows=None)), decoder_cases.tokens(12)
    decoders = CudaDecoder(checkpoint, runtime=runtime), CpuDecoder(checkpoint, threads=1)
    own, cpu = (decoder.new_sequence() for decoder in decoders)
    for sequence in (own, cpu):
        sequence.decoder.prefill(sequence, decoder_cases.tokens(96), as_decode=True)  # over which those moves even out
    texts = [[ids[0], token] for token in ids]
    logits = np.stack([own.decoder.prefill(own.decoder.new_sequence(), text) for text in texts])
    expected = np.stack([reference.logits(checkpoint, text)[-1] for text in texts])
    assert np.median(twin.rms(logits - expected) / twin.rms(expected)) < 0.03
    assert (own.bits, own.read, own.sparsity) == pytest.approx((cpu.bits, cpu.read, cpu.sparsity), rel=0.02)


@pytest.mark.parametrize(
    "config", [MODELS["thinned-lopa"], MODELS["thinned-experts"], tiny.config(d_ff=1500, n_layers=1)]
)
def test_each_sequence_of_a_batch_has_the_bits_and_tallies_of_its_run_alone(runtime, config):
    """In the last, a batch's blocks take more strips of the gate than a lone token's."""
    decoder, texts = CudaDecoder(tiny.graded_checkpoint(config), runtime=runtime), [[4], [5, 6], [7, 8, 9]]
    batch = [decoder.new_sequence() for _ in texts]
    for sequence, text in zip(batch[1:], texts[1:], strict=True):
        decoder.prefill(sequence, text[:-1])
    for sequence, text, logits in zip(batch, texts, decoder.decode(batch, [4, 6, 9]), strict=True):
        alone = decoder.new_sequence()
        assert np.array_equal([decoder.decode([alone], [token])[0] for token in text][-1], logits)
        assert (alone.bits, alone.read, alone.sparsity) == (sequence.bits, sequence.read, sequence.sparsity)


@pytest.mark.parametrize("name", ["thinned-lopa", "thinned-experts"])
def test_a_replayed_gemm_pass_has_the_bits_and_tallies_of_the_first(runtime, name):
    decoder, results = CudaDecoder(tiny.graded_checkpoint(replace(MODELS[name], n_layers=1)), runtime=runtime), []
    for seed in (0, 1, 0):  # the second is captured
        logits = decoder.prefill(sequence := decoder.new_sequence(), decoder_cases.tokens(7, seed))
        results.append((logits.tolist(), sequence.bits, sequence.varying_bytes))
    assert results[0] == results[2] != results[1]


@pytest.mark.parametrize("name", ["thinned", "thinned-experts"])
def test_sampling_on_the_device_alone_and_in_bulk(runtime, name):
    decoder, sampling = CudaDecoder(tiny.graded_checkpoint(MODELS[name]), runtime=runtime), Sampling(1.0, top_k=5)
    together, draws = np.array([[1, -1, -1, -1], [2, -1, 7, -1]]), np.random.default_rng(0).random((2, 3))
    alone, sequence = together.copy(), decoder.new_sequence()
    decoder.complete(together, sampling, draws)
    Decoder.complete(decoder, alone, sampling, draws)
    assert together.tolist() == alone.tolist()
    sampled = [decoder.sample(sequence, token, sampling, draw) for token, draw in zip(alone[0], draws[0], strict=False)]
    assert sampled == alone[0, 1:].tolist()


def test_a_step_reads_the_planes_that_it_needs_and_a_gemm_or_a_dense_step_all(runtime):
    checkpoint = tiny.graded_checkpoint(tiny.config(d_model=64, d_ff=128, n_heads=4, head_dim=16, n_layers=1))
    decoder, specs = CudaDecoder(checkpoint, runtime=runtime), checkpoint.config.layer_tensors(0)
    every_plane = sum(checkpoint.read(spec.name).data.nbytes for spec in specs if spec.gradable)
    sparse, dense, long = decoder.new_sequence(), decoder.new_sequence(dense=True), decoder.new_sequence()
    for sequence, length in ((sparse, 2), (dense, 2), (long, 7)):
        decoder.prefill(sequence, decoder_cases.tokens(length))
    assert sparse.varying_bytes == sparse.plane_weights // 4 < 2 * every_plane
    assert (dense.varying_bytes, long.varying_bytes) == (2 * every_plane, every_plane)
    assert held_bytes(checkpoint) == stored_bytes(checkpoint)


def test_a_graded_ffn_on_its_own_is_refused(runtime):
    checkpoint = tiny.graded_checkpoint(tiny.config())
    layer = FeedForwardWeights.read(checkpoint.config, lambda part: checkpoint.read(f"layers.0.{part}"))
    with pytest.raises(CastrefError, match="graded FFN runs only within a whole model"):
        CudaFeedForward([layer], runtime)
