"""The properties that hold every FFN kernel to the oracle, on any device: `castref.testing`, in stored formats."""

from dataclasses import dataclass, replace

import numpy as np
from hypothesis import strategies as st

from castref import ffn, testing
from castref_engine.checkpoint.formats import FORMATS, GroupedFormat, Matrix
from castref_engine.feedforward import FeedForwardWeights

SPARSE = ("relu", "rs+")


@dataclass
class Case:
    weights: FeedForwardWeights
    x: np.ndarray  # (T, D)
    rounds: bool  # whether the kernel rounds activations as the format's twin does

    def __repr__(self):
        return f"{self.weights.up.format.name} {self.decoded()}"

    def decoded(self):
        w = self.weights
        gate = w.gate.decode() if w.gate_v is None else ffn.LoPAGate(w.gate.decode(), w.gate_v.decode(), w.gate_gain)
        return testing.Case(self.x, gate, w.up.decode(), w.down.decode().T, w.threshold, w.activation, w.up_activation)

    @property
    def tolerance(self):
        format = self.weights.up.format
        if not self.rounds or format.name == "f32":
            return testing.TOLERANCES["f32"]
        if isinstance(format, GroupedFormat):
            return testing.Tolerance(latent_peak=0.5 / format.activation_levels, round_input=format.round_activations)
        return testing.Tolerance(operands=testing.TOLERANCES["bf16"].operands, round_input=format.round_activations)

    def poisoned(self):
        up, down = self.decoded().needed_rows(self.tolerance)
        return replace(self.weights, up=with_nan(self.weights.up, ~up), down=with_nan(self.weights.down, ~down))


def with_nan(matrix, rows):
    data = matrix.data.copy()
    data.view(np.uint8)[rows] = 0xFF  # NaN as a float, and as a scale
    return Matrix(matrix.format, data, matrix.columns)


@st.composite
def cases(draw, dtype, *, rounds, max_tokens=9, activations=(*ffn.ACTIVATIONS, "rs+", "rs+")):
    kinds = {"gates": ("standard", "lopa"), "up_activations": (None, None, None, "rs+", *ffn.ACTIVATIONS)}
    drawn = draw(testing.cases(activations=activations, max_tokens=max_tokens, **kinds))
    gate, lopa = drawn.gate, ()
    if isinstance(gate, ffn.LoPAGate):
        gate, lopa = gate.u, (Matrix.encode(gate.v, FORMATS[dtype]), np.float32(gate.gain))
    matrices = (Matrix.encode(values, FORMATS[dtype]) for values in (gate, drawn.up, drawn.down.T))
    weights = FeedForwardWeights(*matrices, drawn.threshold, drawn.activation, drawn.up_activation, *lopa)
    case = Case(weights, drawn.x, rounds)
    # Thresholds are moved clear of every gate's rounding, so that the zeros can be counted exactly.
    g, error = case.decoded().gate_values(case.tolerance)
    while drawn.activation in SPARSE and (near := (np.abs(g - weights.threshold) <= 2 * error).any(axis=0)).any():
        weights.threshold[near] += (error.max(axis=0)[near] + 1e-6).astype(np.float32)
    return case


def assert_matches(y, case):
    assert np.isfinite(y).all()
    case.decoded().check(y, case.tolerance)


def check_equals_oracle(open_layer, case):
    layer = open_layer([case.weights])
    assert_matches(layer(case.x), case)
    if case.weights.activation in SPARSE:
        assert layer.take_counts()[0] == np.sum(case.decoded().gate_values(case.tolerance)[0] <= case.weights.threshold)
    assert_matches(layer(case.x, dense=True), case)


def check_dead_weights_are_not_read(open_layer, case):
    clean, poisoned = open_layer([case.weights])(case.x), open_layer([case.poisoned()])(case.x)
    assert np.isfinite(poisoned).all()
    assert np.array_equal(clean, poisoned)


def _integer_case(dtype, gates, threshold):
    """Units whose gates are exactly ``gates``, in every format."""
    gate = np.zeros((len(gates), 5))
    gate[:, 0] = gates
    ones, format = np.ones_like(gate), FORMATS[dtype]
    matrices = (Matrix.encode(values, format) for values in (gate, ones, ones))
    weights = FeedForwardWeights(*matrices, np.full(len(gates), threshold, np.float32), "relu")
    return Case(weights, np.array([[1, 0, 0, 0, 0]], np.float32), rounds=False)


def check_ties_and_extremes(open_layer, dtype):
    everything = _integer_case(dtype, [1, 2, 4, 2, 1, 8, 4], 0)
    layer = open_layer([everything.weights])
    assert_matches(layer(everything.x), everything)
    assert layer.take_counts() == (0, 7, 7)

    assert np.isnan(layer(everything.x * np.nan)).all()  # a NaN gate is not dead
    assert layer.take_counts() == (0, 7, 7)

    assert not layer(0 * everything.x).any()  # a tie with the threshold 0
    assert layer.take_counts() == (7, 0, 0)
    if dtype in ("f32", "bf16"):
        layer = open_layer([_integer_case(dtype, [1, 2, 3, -2, 2, 4, 0], 2).weights])
        assert layer(everything.x).tolist() == [[7.0] * 5]
        assert layer.take_counts() == (5, 2, 2)
