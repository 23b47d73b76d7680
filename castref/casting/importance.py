"""Fisher importance, and the thresholds that follow from it.

Zeroing an entry x raises the loss by about ``F x^2 / 2``, where F, its Fisher importance, is the mean square of the
loss's gradient for it. Keeping it costs the weights that it reads. So it lives where ``F x^2 > exp(level) * cost``,
with one level for the whole model, and every site and layer gives up its least useful weights first.
"""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from castref.train.losses import CrossEntropy
from castref.train.network.hooks import Hook, Site
from castref.train.network.parameters import Views
from castref.train.network.sparsity import THRESHOLD_PARTS, sites_of, weights_per_entry
from castref.train.network.stacks import own_entries
from castref.train.network.transformer import Network
from castref.train.ops.activations import Array
from castref_engine.config import ModelConfig
from castref_engine.sampling import broken_logits
from castref_engine.world import World

_SHARED_IMPORTANCE = 0.05  # of its site's mean, for every entry: one that the text never lit still matters
_UNIT_COST = 1.5  # a live unit reads its row of `up`, and about half the time its row of `down`
_OVERRUN = 1400  # about the int4 weights that a Zen 3 fetches in vain after a live row


class Importance(NamedTuple):
    """Each is (layers, entries) for a site, as a mean over tokens. Position 0 is left out."""

    fisher: dict[Site, np.ndarray]  # F
    mean_square: dict[Site, np.ndarray]  # of x


def site_shapes(config: ModelConfig) -> dict[Site, tuple[int, ...]]:
    """For each site, the layers and the entries."""
    return {site: own.shape for site, own in site_entries(config).items()}


def site_entries(config: ModelConfig) -> dict[Site, np.ndarray]:
    """For each site, (layers, widest) bool: the entries that each layer has."""
    thinned = replace(config, thinned=True)
    return {site: own_entries(thinned, THRESHOLD_PARTS[site]) for site in sites_of(config)}


class _Measuring(Hook):
    """Sums over sequences, so that each counts the same however ranks and batches divide them."""

    def __init__(self, network: Network) -> None:
        shapes = site_shapes(network.config)
        self.sites = tuple(shapes)
        self.sums = {site: network.ops.xp.zeros((3, *shape), np.float64) for site, shape in shapes.items()}
        self.passes = 0  # of sequences through the first layer, which may be run again for the backward pass

    def values(self, layer: int, site: Site, values: Array) -> Array:
        self.sums[site][0, layer, : values.shape[2]] += np.square(values[:, 1:]).mean(axis=1).sum(axis=0)
        if layer == 0 and site is Site.ACTIVATION:
            self.passes += len(values)
        return values

    def gradient(self, layer: int, site: Site, gradient: Array) -> None:
        squares = np.square(gradient[:, 1:])
        by_token = squares.mean(axis=2, keepdims=True)
        # A few tokens have most of the gradient, so each gets an equal say in how it is spread over the entries.
        self.sums[site][1, layer, : gradient.shape[2]] += (squares / (by_token + 1e-30)).mean(axis=1).sum(axis=0)
        self.sums[site][2, layer] += by_token.mean(axis=1).sum()


def measure(network: Network, batches: Iterable[np.ndarray], world: World, recompute: bool) -> Importance:
    """From this rank's batches of (B, T + 1) tokens, through a network whose weights it leaves as they are."""
    ops, config, hook, count = network.ops, network.config, _Measuring(network), 0
    vectors = [spec for spec in config.tensors.values() if spec.trained and not spec.is_matrix]
    unused = Views({spec.name: ops.xp.zeros(spec.shape, ops.dtype) for spec in vectors})
    with np.errstate(all="ignore"):
        for batch in batches:
            network.add_gradient(ops.xp.asarray(batch), [CrossEntropy()], unused, recompute=recompute, hooks=[hook])
            count += len(batch)
    count, passes = np.sum(world.gather((count, hook.passes)), axis=0)
    result = Importance({}, {})
    for site in hook.sites:
        sums = ops.to_host(hook.sums[site])
        world.add_up(sums)
        mean_square, shares, size = sums
        if not np.isfinite([mean_square, shares, size]).all():
            raise broken_logits()
        if site in (Site.ACTIVATION, Site.PRODUCT):
            _fill_in_unreached(config, shares, mean_square)
        fisher = (shares / count * (1 - _SHARED_IMPORTANCE) + _SHARED_IMPORTANCE) * size / count
        if site is Site.ACTIVATION:  # it has a gradient only where its expert is taken
            fisher *= np.array([[layer.d_ff / layer.active_units] for layer in config.layers])
        result.fisher[site] = np.maximum(fisher, 1e-30).astype(np.float32)
        result.mean_square[site] = (mean_square / passes).astype(np.float32)
    return result


def _fill_in_unreached(config: ModelConfig, shares: np.ndarray, mean_square: np.ndarray) -> None:
    """An expert that no token took is no less important to the tokens that will, so it gets its layer's mean."""
    for layer, own in enumerate(config.layers):
        by_expert, squares = (each[layer, : own.d_ff].reshape(own.n_experts, -1) for each in (shares, mean_square))
        if (reached := squares.any(axis=1)).any():
            by_expert[~reached] = by_expert[reached].mean()


def site_prices(config: ModelConfig, price: str) -> tuple[float, ...]:
    """What sparing a weight is worth at each site, for a price of "bytes" or "time".

    A processor fetches some way past the end of a live row, so a dead row that is short spares little time.
    """
    lengths = {site: float(each[each > 0].mean()) for site, each in weights_per_entry(config).items()}
    overrun = _OVERRUN if price == "time" else 0
    return tuple(lengths[site] / (lengths[site] + overrun) if site in lengths else 0.0 for site in THRESHOLD_PARTS)


def thresholds_at_zero(config: ModelConfig, importance: Importance, prices: Sequence[float]) -> dict[Site, np.ndarray]:
    """Each site's (layers, entries) thresholds at a level of 0, which zeros an entry of the usual size and F."""
    costs, own = weights_per_entry(config), site_entries(config)
    if config.gated:
        costs[Site.ACTIVATION] *= _UNIT_COST
    squares = {site: cost[:, None] / importance.fisher[site].astype(np.float64) for site, cost in costs.items()}
    having = {site: entries.any(axis=1) for site, entries in own.items()}  # the layers
    ratios = [importance.mean_square[site][layers] / squares[site][layers] for site, layers in having.items()]
    usual = np.log(np.concatenate([each.mean(axis=1) for each in ratios]) + 1e-60).mean()
    priced = dict(zip(THRESHOLD_PARTS, prices, strict=True))
    return {site: np.sqrt(np.exp(usual) * priced[site] * squares[site]) * own[site] for site in squares}
