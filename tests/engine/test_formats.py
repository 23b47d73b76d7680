import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from ml_dtypes import bfloat16

from castref_engine.checkpoint.formats import BF16, F32, INT4, INT5, INT8, Matrix, from_bf16
from castref_engine.errors import CastrefError
from castref_engine.tensors import INPUT_MAJOR, OUTPUT_MAJOR, Orientation

grouped = pytest.mark.parametrize("format", [INT8, INT5, INT4], ids=lambda format: format.name)


@st.composite
def matrices(draw):
    shape, scale = (draw(st.integers(1, 5)), draw(st.integers(1, 140))), draw(st.sampled_from([0, 1e-20, 1, 1e15]))
    return (np.random.default_rng(draw(st.integers(0, 2**32))).standard_t(3, shape) * scale).astype(np.float32)


@grouped
@given(values=matrices())
def test_each_weight_takes_the_nearest_level_of_a_scale_that_fits_its_group(format, values):
    matrix = Matrix.encode(values, format)
    assert matrix.nbytes == len(values) * -(-values.shape[1] // 32) * (2 + 4 * format.bits)
    scales = from_bf16(format.scales(matrix.data)).astype(np.float64)
    for start, scale in zip(range(0, values.shape[1], 32), scales.T, strict=True):
        group, stored = (x[:, start : start + 32].astype(np.float64) for x in (values, matrix.decode()))
        levels = scale[:, None, None] * np.arange(-format.zero, format.zero)
        least = np.abs(group[..., None] - levels).min(axis=-1)
        assert np.all(np.abs(stored - group) <= least + 1e-4 * np.abs(scale[:, None]))
        largest = np.abs(group).max(axis=1)
        assert np.all(np.abs(scale) * min(format.extremes) <= 1.004 * largest)  # a bf16 is within 0.4%
        assert np.all(np.abs(scale) * max(format.extremes) >= 0.996 * largest)


@pytest.mark.parametrize(
    ("format", "bound"), [(INT8, 0.29), (INT5, 0.264), (INT4, 0.248)], ids=["int8", "int5", "int4"]
)
def test_the_mean_error_is_that_of_rounding_or_less(format, bound):
    """Rounding leaves 0.289 of a step, the root of 1/12. The narrow formats gain on that by a search for a scale."""
    values = np.random.default_rng(0).standard_normal((2048, 32), np.float32)
    step = np.abs(values).max(axis=1, keepdims=True) / (format.zero - 1)
    error = (Matrix.encode(values, format).decode() - values) / step
    assert np.sqrt(np.mean(error**2)) < bound
    assert abs(error.mean()) < 0.005


@grouped
@given(x=matrices())
def test_activations_round_to_the_nearest_level(format, x):
    bound = 0.501 * np.abs(x).max(axis=1, keepdims=True) / format.activation_levels
    assert np.all(np.abs(format.round_activations(x) - x) <= bound)


def test_bf16_rounds_as_ml_dtypes_does():
    every = np.arange(1 << 16, dtype=np.uint32)[:, None] << 16
    values = (every | np.array([0, 1, 0x7FFF, 0x8000, 0x8001, 0xFFFF], np.uint32)).view(np.float32)
    with np.errstate(invalid="ignore"):
        expected = values.astype(bfloat16).astype(np.float32)
    assert np.array_equal(Matrix.encode(values, BF16).decode(), expected, equal_nan=True)


def test_the_stored_bytes_are_as_documented():
    row = np.array([[0x00, 0x40, 0x9F, 0x70] + [0x88] * 14], np.uint8)  # the scale 2.0, then codes 15, 9, 0, 7
    assert Matrix(INT4, row, 5).decode().tolist() == [[14, 2, -16, -2, 0]]
    row = np.array([[0x00, 0x3F, 130, 0] + [128] * 30], np.uint8)  # the scale 0.5
    assert Matrix(INT8, row, 3).decode().tolist() == [[1, -64, 0]]


@grouped
def test_nan_is_not_quantised_away(format):
    with pytest.raises(CastrefError, match="NaN"):
        Matrix.encode(np.array([[1.0, np.nan]]), format)


@pytest.mark.parametrize("format", [F32, INT8, INT5, INT4], ids=lambda format: format.name)
@pytest.mark.parametrize(
    ("orientation", "stored_shape", "taken", "given"),
    [
        (OUTPUT_MAJOR, (99, 7), (33, 70), (33, 70)),
        (INPUT_MAJOR, (99, 7), (33, 70), (33, 70)),
        (Orientation(True, 1), (7, 99), (33, 70), (32, 96)),
        (Orientation(True, 3), (21, 33), (33, 99), (33, 99)),
    ],
)
def test_a_matrix_gives_its_plain_values_whole_and_in_part(format, orientation, stored_shape, taken, given):
    plain = np.random.default_rng(0).standard_normal((99, 7), np.float32)
    matrix = Matrix.encode(plain, F32, orientation).to(format, format.takes_column_scales(orientation))
    assert matrix.shape == stored_shape
    assert np.std(matrix.values() - plain) < 2.0 ** (1 - format.bits)
    assert np.array_equal(orientation.to_plain(matrix.decode()), matrix.values())
    assert np.array_equal(matrix.take(*taken).values(), matrix.values()[slice(*given)])
    assert np.array_equal(matrix.widened(INT8 if format.quantised else F32).values(), matrix.values())
