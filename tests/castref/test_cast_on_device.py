"""The parts of a cast that run on a card, against the same work on the host."""

import numpy as np
import pytest

import tiny
from cast_cases import model_file
from castref import CastrefError
from castref.casting.gptq import Hessian, quantise_input_major, quantise_output_major
from castref.casting.graded.measure import FisherNoise
from castref.casting.graded.planes import grade
from castref.casting.graded.probe import fit_probes
from castref.casting.graded.sensitivity import Sensitivity
from castref.casting.sources import balanced
from castref.data.scoring import logits_of, score_sequences
from castref.train.ops.cuda import CudaOps
from castref.train.ops.plain import Ops
from castref_engine.arrays import module_of, on_host
from castref_engine.checkpoint.base import Checkpoint, from_arrays
from castref_engine.checkpoint.castfile import open_cast_file
from castref_engine.checkpoint.formats import F32, FORMATS, GRADED, INT4, INT5, INT8, Matrix, to_bf16
from castref_engine.checkpoint.graded import DEPTHS, PROBE_EXTRAS, GradedStorage
from castref_engine.checkpoint.plane import PLANE
from castref_engine.cpu.decoder import CpuDecoder
from castref_engine.tensors import INPUT_MAJOR, Orientation

HOST = Ops()


@pytest.fixture(params=["cuda"])
def card(request, monkeypatch):
    """Its pieces are small, so that a test has several."""
    monkeypatch.setattr("castref_engine.arrays.DEVICE_VALUES", 5000)
    return CudaOps(request.getfixturevalue(request.param))


def weights_of(*shape):
    random = np.random.default_rng(0)
    return np.float32(random.standard_normal(shape) * random.lognormal(sigma=0.5, size=shape[-1]))


def share_alike(found, expected):
    """Sums in another order tip a few roundings, so quantised weights agree only nearly all."""
    return np.isclose(found, expected, rtol=1e-4, atol=1e-6).mean()


@pytest.mark.parametrize("column_scaled", [False, True])
@pytest.mark.parametrize("format", FORMATS.values(), ids=FORMATS)
def test_a_matrix_is_dequantised_to_the_same_bits(runtime, monkeypatch, format, column_scaled):
    monkeypatch.setattr("castref_engine.arrays.DEVICE_VALUES", 5000)
    matrix = Matrix.encode(weights_of(150, 70), F32).to(format, column_scaled)
    assert np.array_equal(on_host(CudaOps(runtime).dequantise(matrix)), to_bf16(matrix.decode()))


@pytest.mark.parametrize("column_scaled", [False, True])
@pytest.mark.parametrize("format", [*FORMATS.values(), PLANE], ids=[*FORMATS, "plane"])
def test_a_matrix_is_converted_as_on_the_host(card, format, column_scaled):
    source = Matrix.encode(weights_of(150, 70), F32, Orientation(True, 2))
    there, here = (source.on(xp).to(format, column_scaled) for xp in (card.xp, np))
    assert module_of(there.data) is card.xp
    assert share_alike(there.on(np).values(), here.values()) > 0.99
    assert on_host(there.values()) == pytest.approx(there.on(np).values(), abs=1e-5)


def test_large_gains_are_moved_into_the_same_weights(card):
    config = tiny.config()
    arrays = tiny.arrays(config)
    arrays["layers.0.attention_norm"][3] *= 100
    arrays["layers.0.qkv"][:, 3] /= 100
    model = Checkpoint(config, INT8, from_arrays(arrays))
    there, here = (balanced(model, xp).matrix("layers.0.qkv", xp).on(np) for xp in (card.xp, np))
    assert np.array_equal(there.data, here.data)
    assert not np.array_equal(there.data, model.matrix("layers.0.qkv").data)


def by_gptq(ops, weights, hessian, format, input_major):
    calibration, xp = Hessian.of(ops, ops.xp.asarray(hessian), 0.05), ops.xp
    if input_major:
        return quantise_input_major(ops, xp.asarray(weights), [calibration], format, True).on(np).decode()
    return quantise_output_major(ops, xp.asarray(weights.T.copy()), calibration, format).on(np).decode().T


@pytest.mark.parametrize("format", [INT4, INT5], ids=["int4", "int5"])
@pytest.mark.parametrize("input_major", [False, True])
@pytest.mark.parametrize(("inputs", "outputs"), [(1, 3), (45, 70), (400, 97)])
def test_gptq_gives_the_host_s_weights(runtime, format, input_major, inputs, outputs):
    x, weights = weights_of(1000, inputs) @ weights_of(inputs, inputs), weights_of(inputs, outputs)
    weights[1:2], weights[:, 2] = 0, 0
    there, here = (by_gptq(ops, weights, x.T @ x, format, input_major) for ops in (CudaOps(runtime), HOST))
    assert share_alike(there, here) > 0.9  # one tipped rounding changes the later ones of its group
    assert np.std(x @ (there - weights)) == pytest.approx(np.std(x @ (here - weights)), rel=0.01)


@pytest.mark.parametrize("input_major", [False, True])
def test_gptq_refuses_weights_that_are_not_finite(runtime, input_major):
    weights = weights_of(40, 40)
    weights[7, 9] = np.nan
    with pytest.raises(CastrefError, match="NaN or infinity cannot be stored as int4"):
        by_gptq(CudaOps(runtime), weights, np.eye(40, dtype=np.float32), INT4, input_major)


@pytest.mark.parametrize(("runs", "outliers"), [(1, 8), (3, 0)])
def test_a_matrix_is_graded_and_decoded_as_on_the_host(card, runs, outliers):
    (rows, columns), random = (150, 170), np.random.default_rng(1)
    storage = GradedStorage(GRADED, INPUT_MAJOR, (rows, columns), True, runs, outliers, 26)
    shapes = (rows, (runs, columns), rows, rows, rows, 26 + PROBE_EXTRAS)
    costs, weights = Sensitivity(*(random.random(shape, np.float32) for shape in shapes)), weights_of(rows, columns)
    there, here = (grade(xp.asarray(weights), costs, storage, 10**6, np.random.default_rng(0)) for xp in (card.xp, np))
    assert (there.data == here.data).mean() > 0.999
    for ending, array in here.arrays().items():
        assert not ending or there.arrays()[ending] == pytest.approx(array, rel=1e-4)
    for depth in range(1, DEPTHS + 1):
        assert on_host(here.on(card.xp).values(depth)) == pytest.approx(here.values(depth), abs=1e-4)


def test_the_probes_are_the_host_s(card):
    normed, random = weights_of(500, 26), np.random.default_rng(1)
    log_sizes, importance = (
        random.random(500, np.float32),
        np.exp(normed[:, :2].T + random.random((2, 500), np.float32)),
    )
    there, here = (fit_probes(xp.asarray(normed), log_sizes, importance) for xp in (card.xp, np))
    for found, expected in zip(there, here, strict=True):
        assert found.stored == pytest.approx(expected.stored, abs=1e-4)
        assert found.gain == pytest.approx(expected.gain, rel=1e-4)


def test_the_fisher_noise_is_the_host_s(card):
    logits = weights_of(40, 300)
    there, here = (FisherNoise([0]).on_logits(ops, ops.xp.asarray(logits), None, None)[1] for ops in (card, HOST))
    assert on_host(there) == pytest.approx(here, abs=1e-5)


def test_the_metrics_are_the_host_s(card):
    ours, theirs = (CpuDecoder(tiny.checkpoint(tiny.config(), dtype), 1) for dtype in ("int4", "f32"))
    sequences = list(np.random.default_rng(0).integers(67, size=(2, 100)))
    sequences[1][20:50] = ~sequences[1][20:50]
    expected = score_sequences(ours, sequences, against=logits_of(theirs))
    for against in (logits_of(theirs), lambda tokens: map(card.xp.asarray, logits_of(theirs)(tokens))):
        assert score_sequences(ours, sequences, against=against, xp=card.xp) == pytest.approx(expected, abs=1e-5)


@pytest.mark.parametrize(
    "options", [{"dtype": "int4"}, {"dtype": "int5", "read": 0.7}, {"bits": 3}], ids=["int4", "int5", "graded"]
)
def test_a_cast_with_a_low_bit_head_is_as_good_as_the_host_s(card, cast, tmp_path, monkeypatch, options):
    monkeypatch.setattr("castref.train.run.HELD_OUT_TOKENS", 512)
    model = model_file(tmp_path / "source", vocab_size=8192)
    options = {"model": model, "recipe": "light", "dtype": None, "tokens": 1024, "sampled": 0} | options
    there, here = (cast(device, device=device, **options) for device in ("cuda", "cpu"))
    assert there["kl"] == pytest.approx(here["kl"], rel=0.25)
    ours, theirs = (open_cast_file(tmp_path / device) for device in ("cuda", "cpu"))
    for name in ("embedding", "head_mean"):
        assert ours.read_float(name) == pytest.approx(theirs.read_float(name), abs=1e-6)
    centred = ours.read_float(ours.config.head_name) - ours.read_float("head_mean")
    errors = [np.std(each.read_float("rough_head") - centred) for each in (ours, theirs)]
    assert errors[0] == pytest.approx(errors[1], rel=0.02)
