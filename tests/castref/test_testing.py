"""`castref.testing` passes correct kernels, and catches those that are broken on purpose."""

from dataclasses import replace

import numpy as np
import pytest
from hypothesis import Phase, given, settings
from hypothesis import strategies as st
from ml_dtypes import bfloat16

from castref import ffn, testing

TYPES = {"f32": np.float32, "f16": np.float16, "bf16": bfloat16}
MATRICES = ("gate", "up", "down")
EVERY_KIND = {"gates": ("standard", "lopa"), "activations": ffn.ACTIVATIONS, "up_activations": (None, "rs+", "gelu")}


def kernel(case, dtype="f32", fault=None):
    """It sums in float32, and rounds every result."""

    def rounded(values):
        return np.asarray(values).astype(TYPES[dtype]).astype(np.float32)

    def thin(values, site, threshold):
        return np.where(np.abs(values) <= threshold * (0.8 if fault == site else 1), 0, values)

    x, gate = thin(case.x, "X", case.input_threshold), case.gate
    inputs = x.any(axis=0) | (fault == "reads gate")
    if isinstance(gate, ffn.LoPAGate):
        raw = rounded(x[:, inputs] @ np.float32(gate.v)[:, inputs].T)
        latent = raw / np.sqrt(np.mean(raw * raw, axis=1, keepdims=True) + 1e-6) * (1 if fault == "gain" else gate.gain)
        tiled = np.minimum(np.arange(len(gate.u)), x.shape[1] - 1) if fault == "tiling" else np.arange(len(gate.u))
        g = rounded(rounded(rounded(latent) @ np.float32(gate.u).T) + x[:, tiled % x.shape[1]])
    else:
        g = rounded(x[:, inputs] @ gate[:, inputs].T)
    threshold = case.threshold * (0.9 if fault == "threshold" else 1)
    gated = rounded(ffn.activate(g, "relu" if fault == "activation" else case.activation, threshold))
    gated, rows = thin(gated, "G", case.activation_threshold), []
    at_p = np.broadcast_to(case.product_threshold, len(case.up))
    for token, gates in zip(x if fault == "thins up" else case.x, gated, strict=True):
        live = np.flatnonzero(gates if fault != "reads dead" else gates + 1e-30)[: -1 if fault == "last unit" else None]
        lifted = rounded(case.up[live] @ token)
        lifted = lifted if case.up_activation is None else rounded(ffn.activate(lifted, case.up_activation))
        hidden = thin(rounded(gates[live] * lifted), "P", at_p[live])
        kept = (hidden != 0) | (fault == "reads down")
        rows.append(case.down[:, live[kept]] @ hidden[kept])
    y = np.stack(rows)
    if fault in ("tail", "NaN") and x.shape[1] % 8:
        y[:, -1] = 0 if fault == "tail" else np.nan
    return y.astype(TYPES[dtype])


def graded_kernel(case, dtype="f32", fault=None):
    """The same for a layer whose three matrices are graded."""

    def rounded(values):
        return np.asarray(values).astype(TYPES[dtype]).astype(np.float32)

    def read(name, matrix, entries):
        """With a row for each entry."""
        depths = np.sum(np.abs(entries) > matrix.thresholds * (0.8 if fault == f"{name} thresholds" else 1), axis=0)
        depths = np.minimum(depths, 2 if fault == f"{name} too shallow" else 3)
        weights = np.float32(matrix.weights if name == "up" else matrix.weights.mT)
        rows = weights[depths - 1, np.arange(len(depths))]
        return rows * (depths > 0)[:, None] if fault == f"reads {name}" else np.where(depths[:, None] > 0, rows, 0)

    rows = []
    for x in case.x:
        gate, thinned = case.gate, np.float32(ffn.thin(x, case.input_threshold))
        if isinstance(gate, ffn.LoPAGate):
            raw = rounded(thinned @ read("gate", gate.v, thinned))
            latent = rounded(raw / np.sqrt(np.mean(raw * raw) + 1e-6) * gate.gain)
            g = rounded(rounded(np.float32(gate.u) @ latent) + np.resize(thinned, len(gate.u)))
        else:
            g = rounded(thinned @ read("gate", gate, thinned))
        gated = rounded(ffn.thin(rounded(ffn.activate(g, case.activation, case.threshold)), case.activation_threshold))
        up = rounded(read("up", case.up, gated) @ x)
        up = up if case.up_activation is None else rounded(ffn.activate(up, case.up_activation))
        product = rounded(ffn.thin(rounded(gated * up), case.product_threshold))
        rows.append(product @ read("down", case.down, product))
    return np.stack(rows).astype(TYPES[dtype])


def run_graded(case, dtype, fault=None):
    case.check(graded_kernel(case, dtype, fault))
    case.check(graded_kernel(case.poisoned(testing.TOLERANCES[dtype]), dtype, fault))


@pytest.mark.parametrize("dtype", TYPES)
@given(data=st.data())
def test_a_correct_graded_kernel_passes(dtype, data):
    sites = data.draw(st.sampled_from(["", "XGP"]))
    run_graded(data.draw(testing.cases(dtype=dtype, sites=sites, graded=MATRICES, max_size=70, **EVERY_KIND)), dtype)


@pytest.mark.parametrize("fault", ["{} thresholds", "{} too shallow", "reads {}"])
@pytest.mark.parametrize("matrix", MATRICES)
def test_a_graded_kernel_with_a_fault_is_caught(matrix, fault):
    @settings(phases=[Phase.generate])
    @given(testing.cases(graded=MATRICES, max_size=70))
    def check(case):
        run_graded(case, "f32", fault.format(matrix))

    with pytest.raises(AssertionError, match="outputs are wrong"):
        check()


@given(
    st.sets(st.sampled_from(MATRICES)).flatmap(
        lambda names: testing.cases(graded=sorted(names), max_size=40, **EVERY_KIND)
    )
)
def test_assert_matches_takes_any_mixture_of_plain_and_graded_matrices(case):
    x, down, options = case.x[None], case.down, {"activation": case.activation, "up_activation": case.up_activation}
    if isinstance(down, ffn.GradedMatrix):  # with thresholds of each token's own
        down = replace(down, thresholds=down.thresholds * np.arange(1, len(case.x) + 1)[None, :, None, None])
    y = ffn.dense_forward(x, case.gate, case.up, down, **options)
    testing.assert_matches(y, x, case.gate, case.up, down, down_layout="DH", **options)
    with pytest.raises(AssertionError, match="outputs are wrong"):
        testing.assert_matches(y + 1, x, case.gate, case.up, down, down_layout="DH", **options)


def run(case, dtype, fault=None):
    case.check(kernel(case, dtype, fault))
    case.check(kernel(case.poisoned(testing.TOLERANCES[dtype]), dtype, fault))


@pytest.mark.parametrize("dtype", TYPES)
@given(data=st.data())
def test_a_correct_kernel_passes(dtype, data):
    sites = data.draw(st.sampled_from(["", "XGP", "X", "G", "P"]))
    run(data.draw(testing.cases(dtype=dtype, sites=sites, **EVERY_KIND)), dtype)


@pytest.mark.parametrize("dtype", ["f32", "bf16"])
@pytest.mark.parametrize(
    "fault", ["gain", "tiling", "threshold", "activation", "reads dead", "last unit", "tail", "NaN"]
)
def test_a_broken_kernel_is_caught(dtype, fault):
    @settings(phases=[Phase.generate])
    @given(testing.cases(dtype=dtype, gates=("standard", "lopa")))
    def check(case):
        run(case, dtype, fault)

    with pytest.raises(AssertionError, match="outputs are wrong"):
        check()


@pytest.mark.parametrize(
    ("site", "fault"),
    [
        ("X", "X"),
        ("X", "thins up"),
        ("X", "reads gate"),
        ("G", "G"),
        ("G", "reads dead"),
        ("P", "P"),
        ("P", "reads down"),
    ],
)
def test_a_kernel_that_is_broken_at_a_site_is_caught(site, fault):
    @settings(phases=[Phase.generate])
    @given(testing.cases(dtype="bf16", activations=("silu",), sites=[site], max_size=20))
    def check(case):
        run(case, "bf16", fault)

    with pytest.raises(AssertionError, match="outputs are wrong"):
        check()


@pytest.mark.parametrize("name", ["input_threshold", "activation_threshold", "product_threshold"])
def test_own_tensors_with_a_threshold_for_each_token_at_a_site(name):
    layer = list(map(np.random.default_rng(0).standard_normal, [(2, 3, 5), (9, 5), (9, 5), (5, 9)]))
    for threshold in (0.6, np.random.default_rng(1).random((2, 3, 5 if name == "input_threshold" else 9))):
        y = ffn.dense_forward(*layer, activation="silu", **{name: threshold})
        testing.assert_matches(y, *layer, activation="silu", **{name: threshold})
        with pytest.raises(AssertionError, match="outputs are wrong"):
            testing.assert_matches(y, *layer, activation="silu")


@pytest.mark.parametrize("name", ["activation_threshold", "product_threshold"])
def test_a_value_within_rounding_of_a_site_s_threshold_may_go_either_way(name):
    one = np.ones((1, 1), np.float32)
    near, below, above = (testing.Case(*[one] * 4, np.zeros(1), "relu", **{name: at}) for at in (1, 0.999, 1.001))
    near.check(one), near.check(0 * one)
    for wrong, output in ((below, 0 * one), (above, one)):
        with pytest.raises(AssertionError):
            wrong.check(output)


@given(testing.cases())
def test_float32_s_tolerance_is_tight(case):
    if np.any(y := kernel(case)):
        with pytest.raises(AssertionError):
            case.check(y * np.float32(1.02))


def test_a_unit_within_rounding_of_its_threshold_may_go_either_way():
    one = np.ones((1, 1), np.float32)
    case = testing.Case(one, one, one, one, np.array([1 - 1e-7]), "relu")
    case.check(one), case.check(0 * one)
    for wrong, output in ((case, 1.001 * one), (replace(case, threshold=np.array([0.999])), 0 * one)):
        with pytest.raises(AssertionError):
            wrong.check(output)


class OnDevice:
    """Like a CuPy array, it gives its values only when asked."""

    __cuda_array_interface__ = None

    def __init__(self, array):
        self.get, self.dtype = lambda: array, array.dtype


def test_own_tensors_in_either_layout():
    x, gate, up, down = map(np.random.default_rng(0).standard_normal, [(2, 3, 5), (9, 5), (9, 5), (5, 9)])
    y = ffn.dense_forward(x, gate, up, down, threshold=0.3)
    testing.assert_matches(y, x, gate, up, down, threshold=0.3)
    testing.assert_matches(*map(OnDevice, (y, x, gate, up, down.T)), threshold=0.3)
    with pytest.raises(AssertionError, match="outputs are wrong"):
        testing.assert_matches(y, x, gate, up, down.T)
    square = gate[:5], up[:5], down[:, :5]
    testing.assert_matches(ffn.dense_forward(x, *square), x, *square[:2], square[2].T, down_layout="HD")
    with pytest.raises(ValueError, match="give down_layout"):
        testing.assert_matches(y, x, *square)
    testing.assert_matches(y * np.nan, x * np.nan, gate, up, down)
