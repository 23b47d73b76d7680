"""The properties that hold every FFN kernel to the oracle, whichever device it runs on."""

from dataclasses import dataclass, replace

import numpy as np
from hypothesis import strategies as st

from castref import ffn
from castref_engine.checkpoint.formats import FORMATS, Matrix
from castref_engine.feedforward import FeedForwardWeights

EPS = float(np.finfo(np.float32).eps)
SPARSE = ("relu", "rs+")


def sizes(largest):
    """Any size, and often one at the edge of a vector, a group or a step."""
    edges = [edge + off for edge in (16, 32, 64, 128, 256) for off in (-1, 0, 1) if edge + off <= largest]
    return st.integers(1, largest) | st.sampled_from(edges)


@dataclass
class Case:
    weights: FeedForwardWeights
    x: np.ndarray  # (T, D)
    rounds: bool  # whether the kernel rounds activations as the format's twin does

    def __repr__(self):
        w = self.weights
        return f"Case({w.up.format.name}, x {self.x.shape}, gate {w.gate.shape}, {w.activation}, {w.up_activation})"

    def rounded(self, x):
        return (self.weights.up.format.round_activations(x) if self.rounds else x).astype(np.float64)

    @property
    def bf16_rounding(self):
        """The relative error of values that the kernel both computes and rounds."""
        return 2.0**-8 * (self.rounds and self.weights.up.format.name == "bf16")

    def gate(self):
        """The gate's pre-activations in float64, and a bound on a kernel's error in them."""
        w, x = self.weights, self.rounded(self.x)
        matrix = w.gate.decode().astype(np.float64)
        if w.gate_v is None:
            return x @ matrix.T, 16 * EPS * np.abs(x) @ np.abs(matrix).T
        v = w.gate_v.decode().astype(np.float64)
        tiled = np.arange(len(matrix)) % x.shape[1]
        low_rank = ffn.LoPAGate(matrix, v, w.gate_gain)(x) - x[:, tiled]
        scale = np.abs(w.gate_gain) / np.sqrt(np.mean((x @ v.T) ** 2, axis=1, keepdims=True) + 1e-6)
        error = 64 * EPS * (np.abs(x) @ np.abs(v).T) * scale
        if self.rounds and hasattr(w.up.format, "activation_levels"):
            # The kernel rounds its own latent vector, where a last bit can tip the rounding either way.
            error += np.abs(x @ v.T * scale).max(axis=1, keepdims=True) / (2 * w.up.format.activation_levels)
        error += self.bf16_rounding * np.abs(x @ v.T * scale)
        return self.x[:, tiled] + low_rank, error @ np.abs(matrix).T + 16 * EPS * np.abs(self.x[:, tiled])

    def expected(self):
        """The oracle's output, and how far from it a correct kernel may be."""
        w, x, (g, g_error) = self.weights, self.rounded(self.x), self.gate()
        up, down = w.up.decode().astype(np.float64), w.down.decode().astype(np.float64)
        # The oracle takes one input, and LoPA's G x is not rounded. So g joins x, behind an identity gate.
        units, zeros = np.eye(len(up)), np.zeros((len(up), len(up)))
        y = ffn.sparse_forward(
            np.hstack([x, g]),
            np.hstack([0 * up, units]),
            np.hstack([up, zeros]),
            np.vstack([down.T, zeros]),
            activation=w.activation,
            up_activation=w.up_activation,
            threshold=w.threshold,
        )[:, : x.shape[1]]
        gated = np.abs(ffn.activate(g, w.activation, w.threshold))
        gated_error = 1.2 * g_error + 8 * EPS * np.abs(g)
        if w.activation in SPARSE:
            gated_error *= gated != 0
        bound = (
            gated_error * np.abs(x @ up.T) + 64 * EPS * (gated + gated_error) * (np.abs(x) @ np.abs(up).T)
        ) @ np.abs(down)
        return y, bound + self.bf16_rounding * ((gated + gated_error) * np.abs(x @ up.T)) @ np.abs(down) + 1e-30

    def gated(self):
        return ffn.activate(self.gate()[0], self.weights.activation, self.weights.threshold)

    def poisoned(self):
        """The weights, with NaN wherever no token needs them."""
        w, x = self.weights, self.rounded(self.x)
        dead = needless = self.gated() == 0
        if w.up_activation in SPARSE:
            needless = dead | (x @ w.up.decode().T < -64 * EPS * np.abs(x) @ np.abs(w.up.decode()).T)
        return replace(w, up=_with_nan(w.up, dead.all(axis=0)), down=_with_nan(w.down, needless.all(axis=0)))


def _with_nan(matrix, rows):
    data = matrix.data.copy()
    data.view(np.uint8)[rows] = 0xFF  # NaN as a float, and as a scale
    return Matrix(matrix.format, data, matrix.columns)


@st.composite
def cases(draw, dtype, *, rounds, max_tokens=9, max_size=300, activations=(*ffn.ACTIVATIONS, "rs+", "rs+")):
    d_model, d_ff, tokens = draw(sizes(max_size)), draw(sizes(max_size)), draw(st.integers(1, max_tokens))
    rank, activation = draw(st.none() | sizes(40)), draw(st.sampled_from(activations))
    up_activation = draw(st.none() | st.sampled_from(ffn.ACTIVATIONS) | st.just("rs+"))
    random = np.random.default_rng(draw(st.integers(0, 2**32)))

    def matrix(rows, columns):
        return Matrix.encode(random.standard_normal((rows, columns)) / np.sqrt(columns), FORMATS[dtype])

    lopa = () if rank is None else (matrix(rank, d_model), random.uniform(0.5, 1.5, rank).astype(np.float32))
    matrices = (matrix(d_ff, rank or d_model), matrix(d_ff, d_model), matrix(d_ff, d_model))
    weights = FeedForwardWeights(*matrices, np.zeros(d_ff, np.float32), activation, up_activation, *lopa)
    case = Case(weights, random.standard_normal((tokens, d_model)).astype(np.float32), rounds)
    if activation in SPARSE:
        # 100 leaves every unit dead. A threshold is a jump, so it is moved clear of every gate's rounding.
        weights.threshold[:] = draw(st.sampled_from([0, 0.5, 1.3, 2.5, 100])) * random.uniform(0.8, 1.2, d_ff)
        g, error = case.gate()
        while (near := (np.abs(g - weights.threshold) <= 2 * error).any(axis=0)).any():
            weights.threshold[near] += (error.max(axis=0)[near] + 1e-6).astype(np.float32)
    return case


def assert_matches(y, case):
    expected, bound = case.expected()
    assert y.shape == expected.shape
    assert np.all(np.abs(y - expected) <= bound), f"off by {np.max(np.abs(y - expected) / bound)} bounds"


def check_equals_oracle(open_layer, case):
    layer = open_layer([case.weights])
    assert_matches(layer(case.x), case)
    if case.weights.activation in SPARSE:
        assert layer.take_counts()[0] == np.sum(case.gated() == 0)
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
