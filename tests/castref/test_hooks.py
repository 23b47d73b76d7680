"""Hooks that wrap a layer's matrix products, tried with a format whose precision each entry chooses."""

import numpy as np
import pytest

import tiny
from castref.train.losses import CrossEntropy
from castref.train.network.hooks import Hook, Site
from castref.train.ops.cpu import CpuOps
from castref.train.ops.cuda import CudaOps
from castref.train.ops.plain import Ops
from castref_engine.features import Experts

TOKENS = np.random.default_rng(0).integers(67, size=(2, 8))
BIASES = {"qkv_bias": True, "attention_out_bias": True, "ffn_bias": True, "activation": "silu"}
MODELS = {
    "biases": tiny.config(**BIASES),
    "lopa": tiny.config(**BIASES, gate_rank=5),
    "mixture": tiny.config(**BIASES, experts=Experts(5, 2)),
    "sparse": tiny.light_config(),
    "gpt2": tiny.config(**tiny.FEATURES["gpt2"]),
    "output norms": tiny.config(**BIASES, output_norms=True),
}


def error_of(shape):
    """What a matrix's coarse version is off by."""
    return 0.1 * np.random.default_rng(shape).standard_normal(shape)


class TwoPrecisions(Hook):
    """An entry up to ``limit`` reads a coarse row. For `up`, the unit's activation chooses."""

    sites = (Site.ACTIVATION,)

    def __init__(self, ops, limit):
        self.ops, self.limit = ops, limit

    def values(self, layer, site, values):
        self.activation = values
        return values

    def product(self, layer, part, inner):
        return SumOfPrecisions(self.ops, inner, self.limit, self.activation if part == "up" else None)


class SumOfPrecisions:
    def __init__(self, ops, inner, limit, activation):
        self.ops, self.inner, self.limit, self.activation = ops, inner, limit, activation

    def terms(self, matrix):
        """For each precision: the mask of inputs, the matrix, and the mask of outputs."""
        coarse = self.ops.operand(self.ops.wide(matrix) + self.ops.xp.asarray(error_of(matrix.shape), self.ops.dtype))
        for mask, each in ((self.small, coarse), (~self.small, matrix)):
            yield (mask, each, 1) if self.activation is None else (1, each, mask)

    def forward(self, x, matrix):
        self.small = abs(x if self.activation is None else self.activation) <= self.limit
        return sum(self.inner.forward(x * inputs, each) * outputs for inputs, each, outputs in self.terms(matrix))

    def backward(self, d_y, matrix):
        return sum(self.inner.backward(d_y * outputs, each) * inputs for inputs, each, outputs in self.terms(matrix))


class Recorder(Hook):
    def __init__(self):
        self.products = {}

    def product(self, layer, part, inner):
        self.products[f"layers.{layer}.{part}"] = recorded = Recorded(inner)
        return recorded


class Recorded:
    def __init__(self, inner):
        self.inner = inner

    def forward(self, x, matrix):
        self.x, self.y = x.copy(), self.inner.forward(x, matrix)
        return self.y

    def backward(self, d_y, matrix):
        self.d_y = d_y.copy()
        return self.inner.backward(d_y, matrix)


def loss_and_gradient(network, hooks, **options):
    ops, flat = network.ops, network.ops.xp.zeros_like(network.parameters.values)
    views = network.parameters.views(flat)
    value, _ = network.add_gradient(ops.xp.asarray(TOKENS), [CrossEntropy()], views, hooks=hooks, **options)
    return float(value), ops.to_host(flat)


def test_replaced_products_give_what_plain_numpy_does():
    network = tiny.network(tiny.checkpoint(MODELS["biases"]))
    w, hook = network.parameters.layer(0), TwoPrecisions(network.ops, 0.4)
    (y, *_), (attention, ffn, *_) = network.layer(0, network.embed(TOKENS), hooks=[hook])

    def by_input(x, part):
        error = error_of(w[part].shape)
        matrix, error = (w[part], error) if part == "down" else (w[part].T, error.T)
        assert 0.05 < (abs(x) <= 0.4).mean() < 0.95
        return x @ matrix + np.where(abs(x) <= 0.4, x, 0) @ error + w[f"{part}_bias"]

    qkv = by_input(attention.linear.inputs["qkv"], "qkv")
    mixed, _ = Ops(np.float64).attention(network.config, qkv, network.rotations(0, 8), 8)
    x = attention.x + by_input(mixed, "attention_out")
    normed = x / np.sqrt(np.square(x).mean(axis=1, keepdims=True) + network.config.norm_eps) * w["ffn_norm"]
    g = by_input(normed, "gate")
    gated = g / (1 + np.exp(-g))
    u = normed @ w["up"].T + (abs(gated) <= 0.4) * (normed @ error_of(w["up"].shape).T) + w["up_bias"]
    assert ffn.u == pytest.approx(u, abs=1e-12)
    assert y == pytest.approx(x + by_input(gated * u, "down"), abs=1e-12)


@pytest.mark.parametrize("name", MODELS)
def test_gradients_through_replaced_products_match_finite_differences(name):
    network = tiny.network(tiny.checkpoint(MODELS[name]))
    parameters, hooks, random = network.parameters, [TwoPrecisions(network.ops, 0.4)], np.random.default_rng(1)
    loss, flat = loss_and_gradient(network, hooks)
    assert abs(loss - loss_and_gradient(network, [])[0]) > 0.01
    assert np.array_equal(flat, loss_and_gradient(network, hooks, recompute=True)[1])
    for tensor, gradient in parameters.views(flat).items():
        weights, step, losses = parameters.master[tensor], 1e-7 * random.standard_normal(gradient.shape), []
        for move in (step, -2 * step):
            weights += move
            losses.append(loss_and_gradient(network, hooks)[0])
        weights += step
        assert np.sum(gradient * step) == pytest.approx((losses[0] - losses[1]) / 2, rel=1e-5, abs=1e-13), tensor


@pytest.mark.parametrize("name", MODELS)
def test_a_hook_sees_every_matrix_s_input_output_and_output_gradient(name):
    network, recorder = tiny.network(tiny.checkpoint(MODELS[name])), Recorder()
    flat = loss_and_gradient(network, [recorder])[1]
    assert flat == pytest.approx(loss_and_gradient(network, [])[1], abs=1e-12)
    specs = [spec for spec in network.config.tensors.values() if spec.is_matrix and spec.layer is not None]
    assert recorder.products.keys() == {spec.name for spec in specs}
    for spec in specs:
        seen, arrays = recorder.products[spec.name], (network.parameters.master, network.parameters.views(flat))
        matrix, gradient = (each[spec.name] if spec.part == "down" else each[spec.name].T for each in arrays)
        taken = seen.y != 0 if name == "mixture" and spec.part in ("gate", "up") else 1
        assert seen.y == pytest.approx(seen.x @ matrix * taken, abs=1e-12)
        assert np.einsum("bti,bto->io", seen.x, seen.d_y) == pytest.approx(gradient, abs=1e-12)


@pytest.mark.parametrize("device", ["cpu", "shim", "cuda"])
def test_each_device_follows_numpy_through_replaced_products(request, device):
    fast, found = CpuOps(2) if device == "cpu" else CudaOps(request.getfixturevalue(device)), []
    for ops in (fast, Ops(np.float64)):  # every entry is small, so that rounding changes no choice
        network = tiny.network(tiny.checkpoint(MODELS["biases"]), ops)
        found.append(loss_and_gradient(network, [TwoPrecisions(ops, np.inf)])[1])
    assert np.linalg.norm(found[0] - found[1]) < 0.05 * np.linalg.norm(found[1])
