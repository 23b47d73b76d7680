"""Measures how much the model's output depends on each entry, in one forward and one backward pass."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from castref.train.losses import Loss, Term
from castref.train.network.frozen import FrozenWeights
from castref.train.network.hooks import Hook, Product, Site
from castref.train.network.transformer import Network
from castref.train.ops.activations import Array
from castref.train.ops.plain import Ops
from castref.train.trainer import DeadEndError
from castref_engine.arrays import row_pieces, sum_products
from castref_engine.checkpoint.formats import CACHED_VALUES
from castref_engine.checkpoint.graded import PROBE_EPS
from castref_engine.config import ModelConfig
from castref_engine.memory import Arena
from castref_engine.sampling import broken_logits


class Measured(NamedTuple):
    """What a batch shows, by the name of a matrix or a block and then of the statistic. Position 0 is left out."""

    sums: dict[str, np.ndarray]  # over the tokens
    by_token: dict[str, np.ndarray]  # what the probes are fitted to


def block_of(layer: int, part: str) -> str:
    """The name of the block whose input a matrix's probe reads."""
    return f"layers.{layer}.{'attention' if part in ('qkv', 'attention_out') else 'ffn'}"


class FisherNoise(Loss):
    """Starts the backward pass from noise whose covariance is the Fisher matrix of the logits.

    A mean square gradient is then twice the KL that a unit of squared error causes, and no label adds its variance.
    """

    def __init__(self, seed: Sequence[int]) -> None:
        self._random = np.random.default_rng(seed)

    def on_logits(self, ops: Ops, logits: Array, targets: Array, teacher_logits: Array) -> Term:
        # Each token takes its signs from another place of one long run, which costs far less than drawing them all.
        tokens, size = logits.shape
        signs = ops.xp.asarray(self._random.choice(np.array([-1, 1], ops.dtype), 2 * size))
        starts, noise = self._random.integers(size, size=tokens).tolist(), ops.xp.empty_like(logits)
        for rows in row_pieces(ops.xp, tokens, size, CACHED_VALUES):
            roots = np.exp((logits[rows] - logits[rows].max(axis=1, keepdims=True)) / 2)
            roots /= np.sqrt(np.square(roots).sum(axis=1, keepdims=True))
            signed = roots * np.concatenate([signs[start : start + size] for start in starts[rows]]).reshape(-1, size)
            noise[rows] = signed - np.square(roots) * signed.sum(axis=1, keepdims=True)
        return ops.xp.zeros((), ops.dtype), noise


class _Measuring(Hook):
    """It sets each statistic and never adds to one, since a pass may run a layer twice."""

    sites = (Site.ACTIVATION,)

    def __init__(self, config: ModelConfig) -> None:
        self._config, self.found = config, Measured({}, {})

    def block_input(self, layer: int, site: Site, normed: Array, residual: Array) -> None:
        block, rows = block_of(layer, "qkv" if site is Site.ATTENTION_INPUT else "gate"), _rows(normed)
        scales = np.maximum(abs(rows).max(axis=0, keepdims=True) / 127, 1e-30)
        self.found.by_token[f"{block}.codes"] = (np.rint(rows / scales) + 128).astype(np.uint8)
        self.found.by_token[f"{block}.scales"] = scales
        self.found.by_token[f"{block}.log_sizes"] = np.log(np.square(_rows(residual)).mean(axis=1) + PROBE_EPS)

    def values(self, layer: int, site: Site, values: Array) -> Array:
        rows, experts = _rows(values), self._config.layers[layer].n_experts
        self.found.sums[f"layers.{layer}.taken"] = rows.reshape(len(rows), experts, -1).any(axis=2).sum(axis=0)
        self.found.sums[f"layers.{layer}.activation"] = _square_sums(rows)
        return values

    def gradient(self, layer: int, site: Site, gradient: Array) -> None:
        if self._config.gated:
            self.add_gradient(f"layers.{layer}.up", "entry", gradient)

    def product(self, layer: int, part: str, inner: Product) -> Product:
        spec = self._config.tensors[f"layers.{layer}.{part}"]
        return _Watched(self, spec.name, part, inner) if spec.gradable else inner

    def add_gradient(self, name: str, kind: str, gradient: Array) -> None:
        """A few tokens have most of the gradient, so each gets an equal say in how it is spread over the entries."""
        squares = np.square(_rows(gradient))
        by_token = squares.mean(axis=1)
        self.found.sums[f"{name}.{kind}_shares"] = np.einsum("t,te->e", 1 / (by_token + 1e-30), squares)
        self.found.sums[f"{name}.{kind}_size"] = by_token.sum(keepdims=True)
        if kind == "entry":
            self.found.by_token[f"{name}.importance"] = by_token


class _Watched(NamedTuple):
    hook: _Measuring
    name: str
    part: str
    inner: Product

    def forward(self, x: Array, matrix: Array) -> Array:
        self.hook.found.sums[f"{self.name}.input"] = _square_sums(_rows(x))
        self.hook.found.sums[f"{self.name}.first_input"] = _square_sums(x[:, 0])
        return self.inner.forward(x, matrix)

    def backward(self, d_y: Array, matrix: Array) -> Array:
        d_x = self.inner.backward(d_y, matrix)
        self.hook.add_gradient(self.name, "output", d_y)
        if self.part != "up":  # whose entries are the gate's activations
            self.hook.add_gradient(self.name, "entry", d_x)
        return d_x


def _rows(x: Array) -> Array:
    return x[:, 1:].reshape(-1, x.shape[2])


def _square_sums(rows: Array) -> Array:
    return sum_products(rows, rows, axis=0)


def measure_batch(network: Network[FrozenWeights], batch: np.ndarray, seed: Sequence[int], recompute: bool) -> Measured:
    """From (B, T + 1) tokens. ``by_token`` also has ``last_residual``, with position 0."""
    ops, weights, hook = network.ops, network.parameters, _Measuring(network.config)
    unused = weights.views(ops.xp.zeros_like(weights.values))  # the gradients of the gains and the biases
    with np.errstate(all="ignore"):
        tokens, losses = ops.xp.asarray(batch), [FisherNoise(seed)]
        passed = network.add_gradient(tokens, losses, unused, recompute=recompute, hooks=[hook])[1]
    hook.found.by_token["last_residual"] = ops.xp.array(passed.residuals[-1])
    sums = {name: ops.to_host(array).astype(np.float32) for name, array in hook.found.sums.items()}
    if not all(np.isfinite(array).all() for array in sums.values()):
        raise DeadEndError(str(broken_logits()))
    sums["tokens"] = np.array([batch[:, 2:].size], np.float32)
    arena = Arena()  # which gives its memory back to the system. The heap would keep that of so many small arrays
    return Measured(sums, {name: arena.hold(ops.to_host(array)) for name, array in hook.found.by_token.items()})
