"""A scale for each output, in the int4 and int5 matrices of a sparsified model that are input-major."""

import numpy as np
import pytest
from safetensors.numpy import load_file

import castref
import tiny
from castref.analysis import synthetic
from castref_engine.checkpoint.castfile import open_cast_file, write_cast_file
from castref_engine.checkpoint.formats import COLUMN_SCALES, F32, FORMATS, INT4, Matrix, choose_column_scales
from castref_engine.errors import CastrefError
from castref_engine.features import Experts


def test_a_scale_is_a_column_s_size_among_rows_of_one_size():
    weights = np.float32([[1, -7, 0, 0], [50, 50, 0, 0], [0, 0, 0, 0]])
    expected = np.sqrt([(0.08 + 2) / 3, (3.92 + 2) / 3, 1, 1])
    for blocks in ([weights], [weights[:1] * 1e-30, weights[1:] * 1e30]):
        assert choose_column_scales(blocks) == pytest.approx(expected)


def test_columns_of_very_different_sizes_are_all_rounded_finely():
    random = np.random.default_rng(0)
    weights = np.float32(random.standard_normal((200, 77)) * np.logspace(-2, 2, 77))
    without, scaled = (Matrix.encode(weights, F32).to(INT4, each).decode() for each in (False, True))
    assert np.max(np.std(scaled - weights, axis=0) / np.std(weights, axis=0)) < 0.15
    assert np.max(np.std(without - weights, axis=0) / np.std(weights, axis=0)) > 0.9


@pytest.mark.parametrize("broken", [np.nan, np.inf])
def test_weights_that_are_not_finite_are_refused(broken):
    with pytest.raises(CastrefError, match="NaN or infinity"):
        Matrix.encode(np.float32([[1, broken], [1, 2]]), F32).to(INT4, column_scaled=True)


@pytest.mark.parametrize(
    ("changes", "dtype", "formats", "scaled"),
    [
        ({}, "int4", None, {"qkv", "attention_out", "gate", "down"}),
        ({"gate_rank": 16}, "int5", {"qkv": "int8"}, {"attention_out", "gate_v", "down"}),
        ({"experts": Experts(3, 2)}, "int8", {"gate": "int4", "up": "int4"}, {"gate"}),
        ({"thinned": False, "first_unthinned": False}, "int4", None, set()),
    ],
)
def test_a_file_holds_the_scales_that_the_rule_gives_it(tmp_path, changes, dtype, formats, scaled):
    checkpoint, path = tiny.checkpoint(tiny.light_config(n_layers=1, **changes), dtype, formats), tmp_path / "cast"
    write_cast_file(path, checkpoint)
    arrays, opened = load_file(path), open_cast_file(path)
    assert arrays.keys() - checkpoint.config.tensors.keys() == {f"layers.0.{part}{COLUMN_SCALES}" for part in scaled}
    assert castref.inspect(path)["bytes"] == sum(array.nbytes for array in arrays.values())
    for name in (f"layers.0.{part}" for part in scaled):
        matrix, scales = checkpoint.read(name), arrays[name + COLUMN_SCALES]
        assert scales.max() > 2 * scales.min()
        assert np.array_equal(opened.read(name).decode(), matrix.format.decode(matrix.data, matrix.columns) * scales)
        assert np.array_equal(opened.in_format(F32).read_float(name), opened.read_float(name))


@pytest.mark.parametrize("dtype", ["int4", "int5"])
def test_a_synthetic_model_has_scales_to_time_and_keeps_its_weights(dtype):
    checkpoint = synthetic.light_checkpoint(tiny.config(), FORMATS[dtype], 0.6)
    assert np.array_equal(checkpoint.read("layers.0.down").column_scales, np.ones(checkpoint.config.d_model))
