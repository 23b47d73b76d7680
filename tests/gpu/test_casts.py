"""What whole-model casts add, on CUDA: five sites, biases, the low-bit head, and matrices that are widened."""

import functools
import itertools
import json
from dataclasses import replace

import numpy as np
import pytest

import castref
import decoder_cases
import ffn_cases
import tiny
import twin
from castref import reference
from castref.train.ops.cuda import CudaOps
from castref_engine.checkpoint.base import Checkpoint, from_arrays
from castref_engine.checkpoint.castfile import stored_bytes
from castref_engine.checkpoint.formats import BF16, F32, FORMATS, INT5, Matrix
from castref_engine.errors import CastrefError
from castref_engine.feedforward import FeedForwardWeights
from castref_engine.interface import Decoder
from castref_engine.sampling import Sampling
from castref_gpu.decoder import CudaDecoder
from castref_gpu.feedforward import CudaFeedForward
from castref_gpu.formats import widened
from castref_gpu.runtime import _STATIC_SHARED, Runtime
from decoder_cases import CAST_CONFIGS, CONFIGS, MIXED_FORMATS


def as_held(checkpoint):
    """The model as the twin must see it: widening to bf16 rounds weights, and prefill rounds by the held format."""
    config, held = checkpoint.config, widened(checkpoint)
    if config.exact_rows:
        held[config.head_name] = F32  # rescoring rounds nothing
    floats = {name: format for name, format in held.items() if format in (F32, BF16) and config.tensors[name].quantised}

    @functools.cache
    def source(name):
        return checkpoint.read_float(name) if name in floats else checkpoint.read(name)

    return replace(checkpoint, source=source, formats={**checkpoint.formats, **floats})


def check(runtime, config, dtype, formats=None, length=9, steps=3):
    """Scoring, prefill and then decode, and dense decode from position 0."""
    checkpoint, ids = tiny.checkpoint(config, dtype, formats, threshold=0.5), decoder_cases.tokens(length)
    decoder, held = CudaDecoder(checkpoint, runtime=runtime, trace=True), as_held(checkpoint)
    for prefilled, dense in ((length, False), (length - steps, False), (0, True)):
        sequence = decoder.new_sequence(dense=dense)
        if prefilled == length:
            rows = list(np.concatenate(list(decoder.score(sequence, ids))))
        else:
            rows = [decoder.prefill(sequence, ids[:prefilled])] if prefilled else []
        own = ids if prefilled else ids[:steps]
        rows += [decoder.decode([sequence], [token])[0] for token in own[prefilled:]]
        decoder_cases.assert_matches_twin(held, own, sequence, np.stack(rows), prefilled)
        if dtype == "f32" and not formats:
            decoder_cases.assert_close(np.stack(rows), reference.logits(checkpoint, own)[-len(rows) :])
            assert sequence.live_weights == twin.Twin(checkpoint, own).live_weights.sum()


@pytest.mark.parametrize("dtype", ["f32", "int5", "mixed"])
@pytest.mark.parametrize("name", CAST_CONFIGS)
def test_a_cast_matches_the_reference(runtime, name, dtype):
    if dtype == "mixed":
        check(runtime, CAST_CONFIGS[name], "int8", MIXED_FORMATS)
    else:
        check(runtime, CAST_CONFIGS[name], dtype)


@pytest.mark.parametrize("formats", [{"layers.1.up": "int5", "gate_v": "f32"}, {"down": "bf16", "qkv": "f32"}])
def test_a_model_without_sites_takes_a_format_for_each_matrix(runtime, formats):
    check(runtime, CONFIGS["lopa"], "int4", formats)


def test_a_second_activation_s_zeros_count_as_spared(runtime):
    check(runtime, CONFIGS["lopa"], "f32")


def test_only_position_0_passes_whole_when_prefill_goes_on_over_chunks(runtime, monkeypatch):
    monkeypatch.setattr(CudaDecoder, "chunk", 4)
    monkeypatch.setattr(CudaDecoder, "short", 1)
    check(runtime, tiny.light_config(), "f32", length=11)


@pytest.mark.parametrize("dtype", ["bf16", "int4"])
def test_wide_rows_and_a_large_vocabulary(runtime, dtype):
    sizes = {"d_ff": 13, "vocab_size": 301} if runtime.xp is np else {"d_ff": 3001, "vocab_size": 70_001}
    config = tiny.light_config(d_model=1101, n_layers=1, exact_rows=200, **sizes)
    check(runtime, config, dtype, length=4, steps=2)


@pytest.mark.parametrize(("dtype", "d_model"), [("f32", 70), ("int8", 300), ("int4", 33)])
def test_warps_share_rows_as_well_as_strips(runtime, dtype, d_model, monkeypatch):
    monkeypatch.setattr(runtime, "max_threads", 128)
    check(runtime, tiny.light_config(d_model=d_model, d_ff=421, n_layers=1), dtype, length=3, steps=2)


@pytest.mark.parametrize(("kibibytes", "dtype"), [(227, "int4"), (163, "f32"), (99, "int4"), (99, "bf16")])
def test_the_shim_runs_the_blocks_of_real_cards(shim, kibibytes, dtype, monkeypatch):
    """The shared memory of compute capability 9.0, 8.0 and 8.6, from which a block's threads and its ring follow."""
    monkeypatch.setattr(shim, "max_threads", Runtime.max_threads)
    monkeypatch.setattr(shim, "max_shared", 1024 * kibibytes - _STATIC_SHARED)
    check(shim, tiny.light_config(d_model=301, d_ff=421, n_layers=1), dtype, length=3, steps=1)


@pytest.mark.parametrize(("narrow", "wide"), list(itertools.combinations(["int4", "int5", "int8", "f32"], 2)))
def test_widening_keeps_every_weight(narrow, wide):
    matrix = Matrix.encode(np.random.default_rng(0).standard_normal((15, 77)) * (np.arange(77) > 40), F32)
    matrix = matrix.to(FORMATS[narrow], column_scaled=narrow != "int8")
    wider = matrix.widened(FORMATS[wide])
    assert wider.format.name == wide
    assert np.array_equal(wider.decode(), matrix.decode())


def test_rows_that_tie_with_the_last_of_the_best_are_exact_too(runtime):
    config = tiny.config(exact_rows=2, n_layers=1)
    arrays = tiny.arrays(config)
    arrays["rough_head"][:] = 0
    arrays["rough_head_bias"] = -(np.arange(config.vocab_size) // 5.0)
    checkpoint = Checkpoint(config, F32, from_arrays(arrays))
    decoder = CudaDecoder(checkpoint, runtime=runtime)
    decoder_cases.assert_close(decoder.decode([decoder.new_sequence()], [3]), reference.logits(checkpoint, [3]))


def test_sampling_on_the_device_follows_the_rescored_head_alone_and_in_bulk(runtime):
    checkpoint, sampling = tiny.checkpoint(tiny.light_config()), Sampling(1.0, top_k=20)
    decoder, draws = CudaDecoder(checkpoint, runtime=runtime), np.random.default_rng(0).random((3, 4))
    together = np.full((3, 5), -1)
    together[:, 0] = [1, 2, 3]
    alone = together.copy()
    decoder.complete(together, sampling, draws)
    Decoder.complete(decoder, alone, sampling, draws)
    assert together.tolist() == alone.tolist()
    sequence = decoder.new_sequence()
    sampled = [decoder.sample(sequence, token, sampling, draw) for token, draw in zip(alone[0], draws[0], strict=False)]
    assert sampled == alone[0, 1:].tolist()


@pytest.mark.parametrize("dtype", FORMATS)
def test_no_row_that_a_site_spares_is_read(runtime, dtype):
    checkpoint = tiny.checkpoint(replace(CAST_CONFIGS["thinned"], first_unthinned=False), dtype)

    def step(model, dense=False):
        decoder = CudaDecoder(model, runtime=runtime)
        sequence = decoder.new_sequence(dense=dense)
        return decoder.decode([sequence], [5]), sequence

    def source(name):
        tensor = checkpoint.read(name)
        return ffn_cases.with_nan(tensor, ~needed[name]) if name.startswith("layers") and name in needed else tensor

    clean, sequence = step(checkpoint)
    needed = decoder_cases.rows_of_cuda_step(checkpoint, sequence)
    assert not any(rows.all() for name, rows in needed.items() if name.startswith("layers"))
    assert np.array_equal(step(replace(checkpoint, source=source))[0], clean)
    assert np.array_equal(step(checkpoint, dense=True)[0], clean)
    assert np.isnan(step(replace(checkpoint, source=source), dense=True)[0]).all()


@pytest.mark.parametrize("dtype", ["bf16", "int8", "int4"])
def test_the_bytes_reported_are_those_fetched_whether_or_not_it_pays_to_skip(shim, dtype, monkeypatch):
    """Rows of whole strips, which have no padding to copy."""
    sizes = {"d_model": 256, "d_ff": 256, "n_heads": 4, "n_kv_heads": 2, "head_dim": 64, "n_layers": 1}
    checkpoint, found = tiny.checkpoint(tiny.config(thinned=True, **sizes), dtype), []
    for bandwidth in (1e6, 5e5 * checkpoint.read("layers.0.up").data.nbytes, 1e12):  # qkv is twice as large
        monkeypatch.setattr(shim, "bandwidth", bandwidth)
        decoder, shim.bytes_copied = CudaDecoder(checkpoint, runtime=shim), 0
        logits = decoder.decode([sequence := decoder.new_sequence()], [5])
        assert shim.bytes_copied == decoder.fixed_bytes + sequence.varying_bytes
        found.append((shim.bytes_copied, logits.tobytes(), sequence.read))
    (least, *result), (some, *with_some), (most, *with_all) = found
    assert result == with_some == with_all
    assert least < some < most


def test_the_memory_check_counts_the_widening(runtime, monkeypatch):
    checkpoint = tiny.checkpoint(tiny.light_config(), "int4", {"up": "bf16"})
    assert "int4 matrices widened to bf16" in CudaDecoder(checkpoint, runtime=runtime).description
    monkeypatch.setattr("castref_gpu.decoder._SCRATCH_BYTES", 0)
    monkeypatch.setattr(runtime, "free_bytes", lambda: stored_bytes(checkpoint))
    with pytest.raises(CastrefError, match="with int4 matrices widened to bf16, so use --device cpu"):
        CudaDecoder(checkpoint, runtime=runtime)


def test_the_trainer_quantises_to_int5_as_the_file_does(runtime):
    ops, values = CudaOps(runtime), np.random.default_rng(0).standard_normal((9, 77)).astype(np.float32)
    out = ops.xp.empty(values.shape, ops.operand_dtype)
    ops.quantise(ops.xp.asarray(values), INT5, out)
    expected = Matrix.encode(values, INT5).decode()
    np.testing.assert_allclose(ops.to_host(ops.wide(out)), expected, 2**-8, equal_nan=False)


@pytest.mark.parametrize("name", ["thinned", "thinned-lopa", "thinned-experts"])
def test_a_sparsified_layer_runs_on_its_own(runtime, name):
    """Outside a decoder there are no positions, so every token is sparsified."""
    config = replace(CAST_CONFIGS[name], first_unthinned=False)
    checkpoint, x = tiny.checkpoint(config), np.random.default_rng(0).standard_normal((2, config.d_model))
    layer = FeedForwardWeights.read(config, lambda part: checkpoint.read(f"layers.0.{part}"))
    plain = {spec.part: checkpoint.read_float(spec.name) for spec in config.layer_tensors(0)}
    decoder_cases.assert_close(CudaFeedForward([layer], runtime)(x), reference._feed_forward(config, plain, x))


def test_a_cast_s_stages_are_timed_without_changing_the_result(runtime):
    decoder = CudaDecoder(tiny.checkpoint(tiny.light_config(first_unthinned=False)), runtime=runtime)
    plain, decoder.stage_seconds = decoder.decode([decoder.new_sequence()], [1]), {}
    assert np.array_equal(plain, decoder.decode([decoder.new_sequence()], [1]))
    assert set(decoder.stage_seconds) == {"embedding", "qkv", "attention", "attention_out", "ffn", "head", "sampling"}


def test_a_deep_cast_is_as_good_as_one_on_the_cpu(runtime, folder, corpus, tmp_path, monkeypatch):
    """Four steps, so that the pass is replayed after the thresholds have been steered, measured again and scored."""
    monkeypatch.setattr("castref.train.run.HELD_OUT_TOKENS", 96)
    monkeypatch.setattr("castref.casting.budget.REMEASURING_TOKENS", 32)
    for module in ("runtime", "decoder"):
        monkeypatch.setattr(f"castref_gpu.{module}.cuda_runtime", lambda: runtime)
    changes = {"optimiser": "muon", "step_tokens": 32, "measuring_steps": 2, "exact_rows": 16}
    options = {"read": 0.4, "dtype": "int4", "tokens": 128, "context": 32, "data": corpus, "sampled": 0}
    options |= {"recipe": replace(castref.Recipe.named("distill", deep=True), **changes), "eval_every": 64}
    found = []
    for device in ("cpu", "cuda"):
        log = tmp_path / f"{device}.jsonl"
        made = castref.cast(folder, tmp_path / device, device=device, log=log, **options)
        found.append((made, json.loads(log.read_text().splitlines()[-1])))
    (on_cpu, cpu_line), (on_gpu, gpu_line) = found
    assert on_gpu["device"] == "cuda"
    assert (on_gpu["read"], gpu_line["read"]) == pytest.approx((on_cpu["read"], cpu_line["read"]), abs=0.01)
    assert (on_gpu["kl"], gpu_line["held_out_kl"]) == pytest.approx((on_cpu["kl"], cpu_line["held_out_kl"]), rel=0.15)
