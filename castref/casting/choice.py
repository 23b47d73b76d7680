"""`--max-kl`: the format and the level of the fastest cast within a loss."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from castref.casting.importance import LEVEL_SPAN, Level
from castref.casting.state import DeadEndError
from castref.train.network.frozen import FrozenWeights
from castref.train.network.transformer import Network
from castref.train.ops.activations import Array
from castref_engine.checkpoint.base import Checkpoint
from castref_engine.checkpoint.formats import BF16, INT4, INT5, INT8, GroupedFormat, WeightFormat
from castref_engine.world import World

# Shares of the KL that are left in a finished cast, as measured on SmolLM2.
_AFTER_CALIBRATION = 0.42  # of that of plain rounding
_AFTER_TUNING = 0.9  # of that of thinning
_QUANTISED_KL = 0.003  # of the head in two passes and of rounded activations, in any quantised format
_DOUBT = 1.5  # the factor by which the estimate for a format may be too high
_WIDER: dict[WeightFormat, WeightFormat] = {INT4: INT5, INT5: INT8, INT8: BF16}
_FEWEST_TOKENS = 256
_READ_SLACK = 0.04
_LADDER_STEP = 1.0  # between the levels that are tried
_SEARCH_ROUNDS, _CLOSE_ENOUGH = 8, 0.93


class Choice(NamedTuple):
    format: WeightFormat
    level: float
    read: float
    floor: float  # the KL with nothing skipped


class Probe:
    """Measures networks against the teacher on one batch of (B, T + 1) tokens.

    Every rank runs all of it, and takes the first rank's figure: ranks on unlike processors must choose alike.
    """

    def __init__(self, teacher: Network, batch: np.ndarray, on_pass: Callable[[], object], world: World) -> None:
        self._teacher, self._on_pass, self._tokens = teacher, on_pass, teacher.ops.xp.asarray(batch[:, :-1])
        self._theirs, self._world = teacher.last_residual(self._tokens), world

    def kl(self, network: Network) -> float:
        pairs = zip(
            network.logits(network.last_residual(self._tokens)), self._teacher.logits(self._theirs), strict=True
        )
        total = sum(float(network.ops.divergence(ours, theirs)[0]) for ours, theirs in pairs)
        self._on_pass()
        return max(self._world.first(total) / self._tokens.size, 1e-9)


def choose(
    student: Network, source: Checkpoint, level: Level, probe: Probe, max_kl: float, given: WeightFormat | None
) -> Choice:
    """Estimate, before any calibration, which format and level read the fewest bytes within ``max_kl``."""
    level.set(-LEVEL_SPAN)
    start = probe.kl(student)  # not zero if the source is itself a cast
    if start >= max_kl:
        raise DeadEndError(f"the model's KL from its original is already {start:.3g}; give a --max-kl above that")
    costs = rounding_costs(student, source, probe, start, max_kl, given)
    fitting = [format for format, cost in costs.items() if start + cost < max_kl]
    levels, reads, kls = _ladder(student, level, probe, start, max_kl)
    choices = []
    for format in [given] if given else fitting:
        left = math.log(max(max_kl - start - costs[format], 1e-12) / _AFTER_TUNING)
        value, read = (float(np.interp(left, np.log(kls), each)) for each in (levels, reads))
        choices.append(Choice(format, value, read, start + costs[format]))
    return min(choices, key=lambda choice: choice.read * choice.format.width(1024) * choice.format.dtype.itemsize)


def rounding_costs(
    student: Network, source: Checkpoint, probe: Probe, start: float, max_kl: float, given: WeightFormat | None
) -> dict[WeightFormat, float]:
    """The KL that each format would add to ``start``, the narrowest first. A given one must be able to fit."""
    unrounded = BF16 if isinstance(source.format, GroupedFormat) else source.format
    costs = dict.fromkeys([INT4, INT5, INT8, unrounded, given or INT8], 0.0)
    if given is None or isinstance(given, GroupedFormat):
        plain = probe.kl(Network(FrozenWeights.of(student.ops, source.in_format(INT4)))) - start
        for grouped in (INT4, INT5, INT8):  # each further bit quarters the squared error
            costs[grouped] = _QUANTISED_KL + _AFTER_CALIBRATION * max(plain, 0) / 4 ** (grouped.bits - 4)
    fitting = [format for format, cost in costs.items() if start + cost < max_kl]
    if given and given not in fitting:
        # A format that was asked for gets the benefit of the doubt, since the held-out text judges it in the end.
        sure_cost = costs[given] - (0 if student.config.exact_rows else _QUANTISED_KL)
        if start + sure_cost / _DOUBT >= max_kl:
            raise DeadEndError(
                f"{given.name} alone costs a KL of about {start + costs[given]:.3g}, more than the {max_kl} asked for; "
                f"give --dtype {fitting[0].name}, or a larger --max-kl"
            )
    return costs


def _ladder(student: Network, level: Level, probe: Probe, start: float, max_kl: float) -> Sequence[Array]:
    """Rising levels, with the read at each and the KL that thinning adds, from far below ``max_kl`` to above it."""

    def rungs(first: float, step: float) -> Iterator[tuple[float, float, float]]:
        for value in np.arange(first, math.copysign(LEVEL_SPAN, step), step).tolist():
            level.set(value)
            level.take_read()
            added = max(probe.kl(student) - start, 1e-9)
            yield value, level.take_read(), added
            if added > max_kl / _AFTER_TUNING if step > 0 else added < max_kl / 4:
                return

    found = list(rungs(-1.0, -_LADDER_STEP))[::-1]
    if found[-1][2] <= max_kl / _AFTER_TUNING:
        found += rungs(-1.0 + _LADDER_STEP, _LADDER_STEP)
    levels, reads, kls = np.array(found).T
    return levels, reads, np.maximum.accumulate(kls)


def search(kl_at: Callable[[float], float], level: float, max_kl: float) -> float:
    """The highest level found whose KL is within ``max_kl``, or the lowest of all if even that one's is not."""
    aim = max_kl * (1 + _CLOSE_ENOUGH) / 2
    tried: dict[float, float] = {}
    for _ in range(_SEARCH_ROUNDS):
        kl = tried[level] = max(kl_at(level), 1e-9)
        if _CLOSE_ENOUGH * max_kl <= kl <= max_kl:
            break
        slope = 0.8  # of the KL's logarithm: thinning's own is about 1.2, and rounding's share does not move
        if len(tried) > 1:
            other = min((each for each in tried if each != level), key=lambda each: abs(math.log(tried[each] / aim)))
            slope = max(math.log(kl / tried[other]) / (level - other), 0.02)
        level = float(np.clip(level + np.clip(math.log(aim / kl) / slope, -4, 4), -LEVEL_SPAN, LEVEL_SPAN))
        if level in tried:
            break
    return max((each for each, kl in tried.items() if kl <= max_kl), default=-LEVEL_SPAN)


def shortfalls(
    scored: Mapping[str, float], read: float | None, max_kl: float | None, format: WeightFormat
) -> Iterator[str]:
    """Warnings for a finished cast with those figures. Its goal was ``max_kl`` if that is given, or else ``read``."""
    kl, tokens = scored["kl"], scored["tokens"]
    if max_kl is None:
        if read and scored["read"] > read + _READ_SLACK:
            yield f"the read on held-out text is {scored['read']:.3f}, above {read}; give --data more like it"
        return
    if kl > max_kl:
        wider = f"--dtype {_WIDER[format].name}, or " if format in _WIDER else ""
        yield f"even with nothing skipped the KL is {kl:.3g}, above {max_kl}; give {wider}a larger --max-kl"
    if tokens < _FEWEST_TOKENS:
        yield f"only {tokens} held-out tokens judged the KL, so it is rough; give more --data or --eval-text"
