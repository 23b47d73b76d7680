"""The level: one number that scales all of a model's thresholds. It is steered to a density, or searched for a KL."""

import math
from collections.abc import Callable, Mapping, Sequence

import numpy as np

from castref.train.controllers import Controller
from castref.train.network.hooks import Site
from castref.train.network.transformer import Network
from castref.train.ops.activations import Array
from castref_engine.world import World

LEVEL_SPAN = 12.0  # this far from 0, next to nothing or next to everything is zeroed
_DENSITY_PER_LEVEL = 0.1  # about how fast the density falls as the level rises
_SETTLING_ROUNDS, _SETTLED = 6, 0.002
_SEARCH_ROUNDS, _CLOSE_ENOUGH = 8, 0.93

SiteArrays = Mapping[Site, Array]  # each (layers, entries)


class Level:
    """Sets a sparsified network's thresholds, to one multiple of those that it is given for a level of 0."""

    def __init__(self, network: Network, at_zero: SiteArrays, source_weights: int, world: World) -> None:
        self._network, self._source_weights, self._world = network, source_weights, world
        xp, self._sparsifier = network.ops.xp, network.parameters.sparsifier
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
        for site, thresholds in self._sparsifier.thresholds.items():
            thresholds[...] = self.at_zero[site] * factor

    def take_density(self) -> float:
        """The density of the network's passes since the last call."""
        return float(self._taken_density())

    def _taken_density(self) -> Array:
        return self._sparsifier.weights_read(self._sparsifier.take_live(self._world)) / self._source_weights

    def follow(self, goal: float, share: float) -> None:
        """Go that share of the way to the level at which the passes since `take_density` would have had that density.

        The host does not wait for the device.
        """
        self.held += ((self._taken_density() - goal) * (share / _DENSITY_PER_LEVEL)).astype(np.float32)
        self.apply()

    def settle(self, batches: Sequence[np.ndarray], goal: float, on_pass: Callable[[], object] = lambda: None) -> None:
        """Move the level until this rank's batches of (B, T + 1) tokens, with the others', have that density."""
        slope, last = _DENSITY_PER_LEVEL, None
        for _ in range(_SETTLING_ROUNDS):
            self.take_density()
            for batch in batches:
                self._network.last_residual(self._network.ops.xp.asarray(batch[:, :-1]))
            on_pass()
            density, level = self.take_density(), self.value
            if last is not None and level != last[1]:
                slope = max((last[0] - density) / (level - last[1]), _DENSITY_PER_LEVEL / 20)
            self.set(level + float(np.clip((density - goal) / slope, -4, 4)))
            if abs(density - goal) < (_SETTLED if last is None else 5 * _SETTLED):  # a secant step from here is exact
                return
            last = density, level


class LevelController(Controller):
    """Moves a level after each optimiser step, by ``move(done, steps)``."""

    def __init__(self, level: Level, move: Callable[[int, int], None]) -> None:
        super().__init__()
        self._level, self._move, self.state = level, move, {"level": level.held}

    def start(self) -> None:
        self._level.apply()
        self._level.take_density()  # so that the next step counts its own passes alone

    def after_step(self, done: int, steps: int, gates: int) -> None:
        self._move(done, steps)


class Probe:
    """Measures the KL of networks from the teacher on a few sequences of one length.

    Every rank runs all of it, and takes the first rank's result: ranks on unlike processors must choose alike.
    """

    def __init__(self, teacher: Network, sequences: Sequence[np.ndarray], world: World) -> None:
        self._teacher, self._tokens = teacher, teacher.ops.xp.asarray(np.stack(sequences)[:, :-1])
        self._theirs, self._world = teacher.last_residual(self._tokens), world

    def kl(self, network: Network) -> float:
        ours, theirs = network.logits(network.last_residual(self._tokens)), self._teacher.logits(self._theirs)
        total = sum(float(network.ops.divergence(*pair)[0]) for pair in zip(ours, theirs, strict=True))
        return max(self._world.first(total) / self._tokens.size, 1e-9)


def search(kl_at: Callable[[float], float], level: float, max_kl: float) -> float:
    """The highest level found whose KL is within ``max_kl``, or the lowest of all if even that one's is not."""
    aim = max_kl * (1 + _CLOSE_ENOUGH) / 2
    tried: dict[float, float] = {}
    for _ in range(_SEARCH_ROUNDS):
        kl = tried[level] = max(kl_at(level), 1e-9)
        if _CLOSE_ENOUGH * max_kl <= kl <= max_kl:
            break
        slope = 0.8  # of the KL's logarithm: sparsity's own is about 1.2, and quantisation's share does not move
        if len(tried) > 1:
            other = min((each for each in tried if each != level), key=lambda each: abs(math.log(tried[each] / aim)))
            slope = max(math.log(kl / tried[other]) / (level - other), 0.02)
        level = float(np.clip(level + np.clip(math.log(aim / kl) / slope, -4, 4), -LEVEL_SPAN, LEVEL_SPAN))
        if level in tried:
            break
    return max((each for each, kl in tried.items() if kl <= max_kl), default=-LEVEL_SPAN)
