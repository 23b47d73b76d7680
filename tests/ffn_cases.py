"""The properties that hold every FFN kernel to the oracle, on any device: `castref.testing`, in stored formats."""

from dataclasses import dataclass, replace

import numpy as np
from hypothesis import strategies as st

from castref import ffn, testing
from castref_engine.checkpoint.formats import BF16, FORMATS, GROUP, ROW_BLOCK, GroupedFormat, Matrix, from_bf16
from castref_engine.feedforward import FeedForwardWeights
from castref_engine.tensors import INPUT_MAJOR

SPARSE = ("relu", "rs+")


@dataclass
class Case:
    weights: FeedForwardWeights
    x: np.ndarray  # (T, D)
    rounds: bool | str  # whether the kernel rounds activations as the format's twin does; or "bf16", as CUDA does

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
        operands = testing.TOLERANCES["bf16"].operands
        if self.rounds == "bf16" and isinstance(format, GroupedFormat) and not self.weights.can_skip:
            operands *= 2  # tiles.cuh also rounds a factor's product with each scale
        format = BF16 if self.rounds == "bf16" else format
        if isinstance(format, GroupedFormat):
            return testing.Tolerance(latent_peak=0.5 / format.activation_levels, round_input=format.round_activations)
        return testing.Tolerance(operands=operands, round_input=format.round_activations)

    def down_error(self, unit_weights=1.0):
        """(T, D): the most that rounding int4's or int5's factors may add. test_combine.py is tighter."""
        plain, down = self.decoded(), self.weights.down
        error = np.zeros(self.x.shape)
        if self.rounds is not True or down.format.name not in ("int4", "int5"):
            return error
        g, g_error = plain.gate_values(self.tolerance)
        gated = np.abs(ffn.activate(g, plain.activation, plain.threshold))
        gated += 1.2 * g_error * ((gated != 0) | (plain.activation not in SPARSE))  # no activation is steeper
        lifted = self.tolerance.round_input(self.x) @ np.float64(plain.up).T
        hidden = gated * np.abs(ffn.activate(lifted, plain.up_activation) if plain.up_activation else lifted)
        hidden *= unit_weights  # (T, H)
        scales = from_bf16(down.format.scales(down.data))
        scales = np.abs(np.repeat(scales, GROUP, axis=1)[:, : down.columns])  # (H, D)
        levels = np.abs(plain.down.T) / np.where(scales == 0, 1, scales)
        for expert in np.split(np.arange(len(scales)), self.weights.experts.count if self.weights.experts else 1):
            for block in np.split(expert, range(ROW_BLOCK, len(expert), ROW_BLOCK)):
                half_step = (hidden[:, block, None] * scales[block]).max(axis=1) / 254
                error += half_step * ((hidden[:, block] != 0) @ levels[block])
        return error

    def poisoned(self):
        up, down = self.decoded().needed_rows(self.tolerance)
        return replace(self.weights, up=with_nan(self.weights.up, ~up), down=with_nan(self.weights.down, ~down))


def with_nan(matrix, rows):
    data = matrix.data.copy()
    data.view(np.uint8)[rows] = 0xFF  # NaN as a float, and as a scale
    return replace(matrix, data=data)


def unit_matrices(format, gate, up, down):
    """Three (H, D) arrays, as a model without activation sparsity stores them."""
    return Matrix.encode(gate, format), Matrix.encode(up, format), Matrix.encode(down, format, INPUT_MAJOR)


@st.composite
def cases(draw, dtype, *, rounds, max_tokens=9, activations=(*ffn.ACTIVATIONS, "rs+", "rs+")):
    kinds = {"gates": ("standard", "lopa"), "up_activations": (None, None, None, "rs+", *ffn.ACTIVATIONS)}
    drawn = draw(testing.cases(activations=activations, max_tokens=max_tokens, **kinds))
    gate, lopa = drawn.gate, ()
    if isinstance(gate, ffn.LoPAGate):
        gate, lopa = gate.u, (Matrix.encode(gate.v, FORMATS[dtype]), np.float32(gate.gain))
    matrices = unit_matrices(FORMATS[dtype], gate, drawn.up, drawn.down.T)
    weights = FeedForwardWeights(*matrices, drawn.threshold, drawn.activation, drawn.up_activation, *lopa)
    case = Case(weights, drawn.x, rounds)
    # Thresholds are moved clear of every gate's rounding, so that the zeros can be counted exactly.
    g, error = case.decoded().gate_values(case.tolerance)
    while drawn.activation in SPARSE and (near := (np.abs(g - weights.threshold) <= 2 * error).any(axis=0)).any():
        weights.threshold[near] += (error.max(axis=0)[near] + 1e-6).astype(np.float32)
    return case


def assert_within(y, plain, tolerance, further_error):
    """`castref.testing.Case.check`, once ``y`` is moved towards its bounds by up to a further error."""
    assert np.isfinite(y).all()
    nearest = np.clip(y, *plain.bounds(tolerance))
    plain.check(np.where(np.abs(y - nearest) <= further_error, nearest, y), tolerance)


def assert_matches(y, case):
    assert_within(y, case.decoded(), case.tolerance, case.down_error())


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


def _integer_case(dtype, gates, threshold, rounds=False):
    """Units whose gates are exactly ``gates``, in every format."""
    gate = np.zeros((len(gates), 5))
    gate[:, 0] = gates
    ones, format = np.ones_like(gate), FORMATS[dtype]
    matrices = unit_matrices(format, gate, ones, ones)
    weights = FeedForwardWeights(*matrices, np.full(len(gates), threshold, np.float32), "relu")
    return Case(weights, np.array([[1, 0, 0, 0, 0]], np.float32), rounds)


def check_ties_and_extremes(open_layer, dtype, rounds=False):
    everything = _integer_case(dtype, [1, 2, 4, 2, 1, 8, 4], 0, rounds)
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
