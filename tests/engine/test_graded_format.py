"""The graded format: its levels, rotation and packing, its matrices, and its files."""

from dataclasses import replace

import ml_dtypes  # noqa: F401  (so that safetensors can load bf16)
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from safetensors import safe_open
from safetensors.numpy import load_file, save_file

import castref
import decoder_cases
import tiny
from castref import reference, testing
from castref_engine.checkpoint import graded
from castref_engine.checkpoint.castfile import write_cast_file
from castref_engine.checkpoint.formats import F32, INT8, Matrix
from castref_engine.checkpoint.graded import GradedWeights
from castref_engine.checkpoint.plane import PLANE
from castref_engine.checkpoint.sources import open_checkpoint
from castref_engine.checkpoint.tensorfile import TensorFile
from castref_engine.errors import CastrefError
from castref_engine.tensors import INPUT_MAJOR

CONFIGS = decoder_cases.CONFIGS | decoder_cases.CAST_CONFIGS
DEPTHS, IDS = (1, 2, 3), decoder_cases.tokens(9)


def quantised(weights, column_scales=None, outliers=()):
    scales = np.ones((1, weights.shape[1])) if column_scales is None else column_scales
    return GradedWeights.quantise(np.float32(weights), np.float32(scales), np.array(outliers, int), INPUT_MAJOR, 4)


@pytest.mark.parametrize("kind", ["standard_normal", "laplace", "random"])
@pytest.mark.parametrize("depth", DEPTHS)
def test_each_depth_has_its_stated_error_whatever_the_weights_distribution(kind, depth):
    random = np.random.default_rng(0)
    signs, sizes = random.choice([-1, 1], (1, 960)), random.lognormal(0, 2, (300, 1))
    weights = getattr(random, kind)(size=(300, 960))
    if kind == "random":  # the signs spread a mean, which is otherwise one rotated column
        weights -= 0.4
    errors = quantised(weights * sizes, signs).values(depth) / sizes - weights
    assert np.mean(errors**2) / np.mean(weights**2) == pytest.approx(graded.ERRORS[depth - 1], rel=0.04)


def test_each_level_is_the_mean_of_the_finer_ones_in_its_cell_and_7_percent_more_at_depth_1():
    weights = quantised(np.random.default_rng(0).standard_normal((400, 512)))
    finest = weights.levels(3) * graded.LEVEL_UNITS[2]
    for depth, factor in ((1, 1.07), (2, 1)):
        levels = weights.levels(depth) * graded.LEVEL_UNITS[depth - 1]
        assert max(abs(factor * finest[levels == level].mean() - level) for level in np.unique(levels)) < 0.75


@pytest.mark.parametrize("columns", [1, 64, 65, 130, 256, 320, 384, 531, 1100])
def test_the_rotation_is_a_kronecker_product_and_its_own_inverse(columns):
    size, hadamard = -(-columns // 64) * 64, np.ones((1, 1))
    while size % (2 * len(hadamard)) == 0:
        hadamard = np.kron([[1, 1], [1, -1]], hadamard)
    fourier = np.fft.fft(np.eye(size // len(hadamard)))
    rotation = np.kron(fourier.real - fourier.imag, hadamard) / np.sqrt(size)
    assert np.abs(rotation @ rotation - np.eye(size)).max() < 1e-12
    assert np.abs(graded.rotate(np.eye(columns, dtype=np.float32)) - rotation[:columns]).max() < 1e-7


def test_the_planes_hold_the_nearest_codes_in_the_stated_layout():
    """Column 16 k + b of a block is field k of its byte b. The second plane has each pair of fields swapped."""
    weights = np.random.default_rng(0).standard_normal((5, 150)).astype(np.float32)
    matrix, codes = quantised(weights), np.zeros((5, 192), int)
    assert matrix.data.shape == (3, 5, 48)
    for plane in range(3):
        for column in range(192):
            block, field, byte = column // 64, column % 64 // 16 ^ (plane == 1), column % 16
            codes[:, column] = 4 * codes[:, column] + (matrix.data[plane, :, 16 * block + byte] >> 2 * field & 3)
        assert np.array_equal(matrix.levels(plane + 1), graded.LEVELS[plane][codes])
    wanted = graded.rotate(weights) / matrix.row_scales[:, None] / graded.LEVEL_UNITS[2]
    least = np.abs(wanted[..., None] - graded.LEVELS[2]).min(axis=-1)
    assert np.max(np.abs(wanted - matrix.levels(3)) - least) < 1e-4  # float32 may break a near tie either way


@pytest.mark.parametrize("columns", [1, 64, 130])
def test_a_plane_holds_rows_at_depth_1(columns):
    weights = np.random.default_rng(0).standard_normal((5, columns)).astype(np.float32)
    stored = Matrix.encode(weights, PLANE)
    assert stored.nbytes == 5 * (-(-columns // 64) * 16 + 4)
    np.testing.assert_allclose(stored.values(), quantised(weights).values(1), atol=1e-6)


def test_outlier_rows_are_bf16_at_depth_3_alone_and_zero_rows_stay_zero():
    weights = np.random.default_rng(0).integers(-100, 100, (6, 70)) * (np.arange(6) != 2)[:, None]
    matrix, plain = quantised(weights, outliers=[1, 4]), quantised(weights)
    assert (matrix.values() == weights).all(axis=1).tolist() == [False, True, True, False, True, False]
    assert np.array_equal(matrix.decode(np.array([4, 0, 4]))[[0, 2]], weights[[4, 4]])
    assert all(np.array_equal(matrix.values(depth), plain.values(depth)) for depth in (1, 2))


@pytest.mark.parametrize("value", [np.nan, np.inf])
def test_weights_that_are_not_finite_are_refused(value):
    with np.errstate(invalid="ignore"), pytest.raises(CastrefError, match="NaN or infinity"):
        quantised(np.array([[1, value]]))


@given(count=testing.sizes(100), seed=st.integers(0, 2**32), deep_size=st.sampled_from([1e-3, 1, 30, 1e4]))
def test_rounded_factors_and_inputs_are_within_half_a_step_and_fill_their_range(count, seed, deep_size):
    random = np.random.default_rng(seed)
    depths = np.append(random.integers(4, size=count), 1)
    factors = np.float32(random.standard_normal(count + 1) * np.where(depths == 3, deep_size, 1))
    whole, scale = graded.round_factors(factors, depths)
    steps = scale / np.array([1, *graded.LEVEL_UNITS])[depths]
    assert (np.abs(whole - factors * (depths > 0) / steps) < 0.502).all()
    assert np.max(np.abs(whole) / np.where(depths == 3, graded.LARGE_FACTOR, graded.SMALL_FACTOR)) == 1
    whole, scale = graded.round_input(factors)
    assert np.abs(whole - factors / scale).max() < 0.5001
    assert np.abs(whole).max() == graded.INPUT_LEVELS


@pytest.mark.parametrize(
    ("name", "part", "start", "stop"),
    [("grouped", part, start, stop) for part in ("up", "down") for start, stop in ((0, 45), (7, 30), (44, 45))]
    + [("experts", part, 37 * start, 37 * stop) for part in ("gate", "up", "down") for start, stop in ((0, 1), (2, 5))],
)
def test_a_part_of_a_matrix_has_the_same_weights_and_thresholds(name, part, start, stop):
    matrix = tiny.graded_checkpoint(CONFIGS[name]).matrix(f"layers.0.{part}")
    taken, entries = matrix.take(start, stop).copy(), np.s_[start // 37 * 26 : stop // 37 * 26]
    for depth in DEPTHS:
        np.testing.assert_allclose(taken.values(depth), matrix.values(depth)[start:stop], atol=1e-6)
    assert np.array_equal(taken.thresholds, matrix.thresholds[:, entries if part == "gate" else np.s_[start:stop]])


@pytest.mark.parametrize("name", ["thinned", "thinned-lopa", "thinned-experts", "gpt2", "wide-dense-layer"])
def test_a_file_holds_the_whole_model(name, tmp_path):
    source = tiny.graded_checkpoint(CONFIGS[name], threshold=0.5)
    write_cast_file(tmp_path / "cast", source)
    back = open_checkpoint(tmp_path / "cast")
    assert (back.config, back.format) == (source.config, source.format)
    assert np.array_equal(reference.logits(back, IDS), reference.logits(source, IDS))


@pytest.mark.parametrize("name", ["thinned", "thinned-lopa", "thinned-experts"])
def test_another_format_gets_the_weights_of_full_depth(name):
    source = tiny.graded_checkpoint(CONFIGS[name])
    deepest = replace(source, config=replace(source.config, depth_scale=0.0))
    plain = replace(source, source=source.read).in_format(F32)
    assert not plain.config.graded
    np.testing.assert_allclose(reference.logits(plain, IDS), reference.logits(deepest, IDS), atol=1e-9)
    found, expected = (each.read_float("layers.1.down") for each in (source.in_format(INT8), source))
    assert np.linalg.norm(found - expected) < 0.01 * np.linalg.norm(expected)


@pytest.fixture
def path(tmp_path):
    write_cast_file(tmp_path / "cast", tiny.graded_checkpoint(tiny.config()))
    return tmp_path / "cast"


@pytest.mark.parametrize("plane", range(3))
def test_a_flipped_bit_in_any_plane_is_found(path, plane):
    whole = bytearray(path.read_bytes())
    whole[whole.index(TensorFile(path).read("layers.1.up")[plane].tobytes()) + 9] ^= 1
    path.write_bytes(whole)
    with pytest.raises(CastrefError, match=r"cast is damaged \(the checksum of layers.1.up is wrong\)"):
        castref.load(path, "cpu")


def with_value(index, value):
    def damage(array):
        array[index] = value
        return array

    return damage


@pytest.mark.parametrize(
    ("suffix", "damage", "message"),
    [
        ("", lambda planes: planes[:2], r"layers.1.down is uint8 \(2, 45, 16\), but the config needs"),
        (".thresholds", with_value((0, 3), -1), "0 or more"),
        (".thresholds", with_value((1, 3), 1e9), "must not fall"),
        (".outlier_rows", with_value(-1, 45), "must be rows of it"),
        (".outlier_rows", with_value(0, -1), "must be rows of it"),
        (".outlier_rows", lambda rows: rows + 0.5 * (rows == rows[0]).astype(np.float32), "must be rows of it"),
        (".outlier_rows", lambda rows: rows[::-1].copy(), "ascending"),
        *(
            (f".{name}", with_value(0, value), "NaN or infinity")
            for name in ("row_scales", "column_scales", "thresholds", "probe", "outlier_rows", "outliers")
            for value in (np.nan, np.inf)
        ),
    ],
)
def test_a_damaged_matrix_is_refused_in_one_line(path, suffix, damage, message):
    with safe_open(path, "np") as file:
        tensors, metadata = load_file(path), {"castref": file.metadata()["castref"]}
    tensors[f"layers.1.down{suffix}"] = damage(tensors[f"layers.1.down{suffix}"])
    save_file(tensors, path.with_name("damaged"), metadata)
    with pytest.raises(CastrefError, match=message) as raised:
        castref.load(path.with_name("damaged"), "cpu")
    assert "\n" not in str(raised.value)
