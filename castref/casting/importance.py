"""What each entry is worth, and the one level that decides which entries are kept.

Zeroing an entry x raises the loss by about ``F x^2 / 2``, where F is the mean square of the loss's gradient for it.
Keeping it costs the weights that it reads. So it lives where ``F x^2 > exp(level) * cost``, with one level for the
whole model, and every site and layer gives up its least useful weights first.
"""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from castref.train.losses import CrossEntropy
from castref.train.network.hooks import Hook, Site
from castref.train.network.parameters import Views
from castref.train.network.stacks import own_entries
from castref.train.network.thinning import THRESHOLD_PARTS, sites_of, weights_per_entry
from castref.train.network.transformer import Network
from castref.train.ops.activations import Array
from castref_engine.config import ModelConfig
from castref_engine.sampling import broken_logits
from castref_engine.world import World

_SHARED_WORTH = 0.05  # of its site's mean, for every entry: one that the text never lit is not worthless
_UNIT_COST = 1.5  # a live unit reads its row of `up`, and about half the time its row of `down`
_OVERRUN = 1400  # about the int4 weights that a Zen 3 fetches in vain after a live row
_READ_PER_LEVEL = 0.1  # about how fast the read falls as the level rises
_SETTLING_ROUNDS, _SETTLED = 6, 0.002
LEVEL_SPAN = 12.0  # this far from the first level, next to nothing or next to everything is thinned


class Measures(NamedTuple):
    """Each is (layers, entries) for a site, as a mean over tokens. Position 0 is left out."""

    worth: dict[Site, np.ndarray]  # F
    energy: dict[Site, np.ndarray]  # x^2


def site_shapes(config: ModelConfig) -> dict[Site, tuple[int, int]]:
    """For each site, the layers and the entries."""
    return {site: (own.shape[0], own.shape[1]) for site, own in _entries(config).items()}


def _entries(config: ModelConfig) -> dict[Site, np.ndarray]:
    thinned = replace(config, thinned=True)
    return {site: own_entries(thinned, THRESHOLD_PARTS[site]) for site in sites_of(config)}


class _Measuring(Hook):
    """Sums over windows, so that each counts the same however ranks and batches divide them."""

    def __init__(self, network: Network) -> None:
        shapes = site_shapes(network.config)
        self.sites = tuple(shapes)
        self.sums = {site: network.ops.xp.zeros((3, *shape), np.float64) for site, shape in shapes.items()}
        self.passes = 0  # of windows through the first layer, which may be run again for the backward pass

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


def measure(network: Network, batches: Iterable[np.ndarray], world: World, recompute: bool) -> Measures:
    """From this rank's batches of (B, T + 1) tokens, through a network whose weights it leaves as they are."""
    ops, config, hook, count = network.ops, network.config, _Measuring(network), 0
    vectors = [spec for spec in config.tensors.values() if spec.trained and not spec.is_matrix]
    unused = Views({spec.name: ops.xp.zeros(spec.shape, ops.dtype) for spec in vectors})
    with np.errstate(all="ignore"):
        for batch in batches:
            network.add_gradient(ops.xp.asarray(batch), [CrossEntropy()], unused, recompute=recompute, hooks=[hook])
            count += len(batch)
    count, passes = np.sum(world.gather((count, hook.passes)), axis=0)
    result = Measures({}, {})
    for site in hook.sites:
        sums = ops.to_host(hook.sums[site])
        world.add_up(sums)
        energy, shares, size = sums
        if not np.isfinite([energy, shares, size]).all():
            raise broken_logits()
        worth = (shares / count * (1 - _SHARED_WORTH) + _SHARED_WORTH) * size / count
        if site is Site.ACTIVATION:  # it has a gradient only where its expert is taken
            worth *= np.array([[layer.d_ff / layer.active_units] for layer in config.layers])
        result.worth[site] = np.maximum(worth, 1e-30).astype(np.float32)
        result.energy[site] = (energy / passes).astype(np.float32)
    return result


def site_prices(config: ModelConfig, price: str) -> tuple[float, ...]:
    """What sparing a weight is worth at each site, for a price of "bytes" or "time".

    A processor fetches some way past the end of a live row, so a dead row that is short spares little time.
    """
    lengths = {site: float(by_layer.mean()) for site, by_layer in weights_per_entry(config).items()}
    overrun = _OVERRUN if price == "time" else 0
    return tuple(lengths[site] / (lengths[site] + overrun) if site in lengths else 0.0 for site in THRESHOLD_PARTS)


def thresholds_at_zero(config: ModelConfig, measures: Measures, prices: Sequence[float]) -> dict[Site, np.ndarray]:
    """Each site's (layers, entries) thresholds at a level of 0, which thins an entry of the usual size and worth."""
    costs, own = weights_per_entry(config), _entries(config)
    if config.gated:
        costs[Site.ACTIVATION] *= _UNIT_COST
    squares = {site: cost[:, None] / measures.worth[site].astype(np.float64) for site, cost in costs.items()}
    usual = np.mean([np.log((measures.energy[site] / squares[site]).mean(axis=1) + 1e-60) for site in squares])
    priced = dict(zip(THRESHOLD_PARTS, prices, strict=True))
    return {site: np.sqrt(np.exp(usual) * priced[site] * squares[site]) * own[site] for site in squares}


class Level:
    """Sets a thinned network's thresholds, to one multiple of those that it is given for a level of 0."""

    def __init__(self, network: Network, at_zero: Mapping[Site, Array], source_weights: int, world: World) -> None:
        self._network, self._source_weights, self._world = network, source_weights, world
        xp, self._thinning = network.ops.xp, network.parameters.thinning
        self.at_zero = {site: xp.array(thresholds, network.ops.dtype) for site, thresholds in at_zero.items()}
        self.held = xp.full(1, -LEVEL_SPAN, np.float32)  # the level, on the device

    @property
    def value(self) -> float:
        return float(self.held[0])

    def set(self, value: float) -> None:
        self.held[:] = value
        self.apply()

    def apply(self) -> None:
        """Bring the network's thresholds up to date with `held` and `at_zero`."""
        self.held[:] = self.held.clip(-LEVEL_SPAN, LEVEL_SPAN)
        factor = np.exp(self.held / 2) * (self.held > -LEVEL_SPAN)
        for site, thresholds in self._thinning.thresholds.items():
            thresholds[...] = self.at_zero[site] * factor

    def take_read(self) -> float:
        """The read of the network's passes since the last call."""
        return float(self._taken_read())

    def _taken_read(self) -> Array:
        return self._thinning.weights_read(self._thinning.take_live(self._world)) / self._source_weights

    def follow(self, goal: float, share: float) -> None:
        """Go that share of the way to the level at which the passes since `take_read` would have had that read.

        The host does not wait for the device.
        """
        self.held += ((self._taken_read() - goal) * (share / _READ_PER_LEVEL)).astype(np.float32)
        self.apply()

    def settle(self, batches: Sequence[np.ndarray], goal: float, on_pass: Callable[[], object] = lambda: None) -> None:
        """Move the level until this rank's batches of (B, T + 1) tokens, with the others', have that read."""
        slope, last = _READ_PER_LEVEL, None
        for _ in range(_SETTLING_ROUNDS):
            self.take_read()
            for batch in batches:
                self._network.last_residual(self._network.ops.xp.asarray(batch[:, :-1]))
            on_pass()
            read, level = self.take_read(), self.value
            if last is not None and level != last[1]:
                slope = max((last[0] - read) / (level - last[1]), _READ_PER_LEVEL / 20)
            self.set(level + float(np.clip((read - goal) / slope, -4, 4)))
            if abs(read - goal) < (_SETTLED if last is None else 5 * _SETTLED):  # a secant step from here is exact
                return
            last = read, level
