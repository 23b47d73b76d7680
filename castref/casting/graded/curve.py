"""Estimates a graded model's bits and KL at every depth scale, from one pass of the model that it was made from.

Each plane that is not read saves some bits and adds the harm that its threshold was set by. So a count of how far the
entries are above their thresholds gives both. Measured settings then correct the estimates.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from castref.dial import FEWEST_BITS, MOST_BITS
from castref.train.network.grading import Thresholds
from castref.train.network.hooks import Product, Site
from castref.train.ops.activations import Array
from castref.train.ops.plain import Ops
from castref_engine.checkpoint.base import Checkpoint
from castref_engine.checkpoint.castfile import ungraded_bits
from castref_engine.checkpoint.graded import DEPTHS, ERRORS

# What a bit of each plane counts for when depths are chosen. The third takes longest: its rows are few and far apart,
# and its table is large. Counting it twice adds 1% to the bits at a given KL.
PLANE_COSTS = np.array([1.0, 1.0, 2.0])
# The leading 13 bits of a positive float32 are its bin: 16 to an octave, from 2^-32 to 2^32.
_SHIFT, _FIRST_BIN, _BINS = 19, (127 - 32) << 4, 1024
_EDGES = (np.arange(_FIRST_BIN, _FIRST_BIN + _BINS, dtype=np.int32) << _SHIFT).view(np.float32).astype(np.float64)
_STRIDE = 7  # between the positions that are counted
_ROWS = (FEWEST_BITS, 2.0, 2.3, 2.5, 2.75, 3.0, 3.2, 3.5, 4.0, 4.5, 5.0, 5.5)  # of a table, if no gate is ever zero
_CROWDED = 0.03  # bits: no two rows of a table are nearer than this


class Counting(Thresholds):
    """For each plane that an entry could read, notes the depth scale at which it stops reading it."""

    def __init__(self, ops: Ops, graded: Checkpoint) -> None:
        super().__init__(ops, graded)
        self._graded, self._tokens = graded, 0
        self._weights = ops.xp.zeros((DEPTHS, _BINS))

    def values(self, layer: int, site: Site, values: Array) -> Array:
        self._tokens += values[:, 1::_STRIDE, 0].size * (layer == 0)
        self._live = self._count(f"layers.{layer}.up", values)[0] if self.config.gated else np.inf
        return values

    def product(self, layer: int, part: str, inner: Product) -> Product:
        name = f"layers.{layer}.{part}"
        return _Counted(self, name, inner) if name in self.matrices and part != "up" else inner

    def count_input(self, name: str, x: Array) -> None:
        spec, runs = self.config.tensors[name], self.matrices[name].runs
        layer = self.config.layers[spec.layer or 0]
        if spec.part == "gate":
            self._count(name, np.tile(x, runs), share=layer.active_units / layer.d_ff)
        else:  # a unit that `up` has skipped has no product
            self._count(name, x, most=self._live if spec.part == "down" else np.inf)

    def _count(self, name: str, entries: Array, most: Array = np.inf, share: float = 1.0) -> Array:
        thresholds, factors = self.thresholds(name)
        scales = (abs(entries[:, 1::_STRIDE]) / factors[:, 1::_STRIDE]) / np.maximum(thresholds[:, None, None], 1e-30)
        scales = np.minimum(scales, most).astype(np.float32, copy=False)
        for weights, own in zip(self._weights, scales, strict=True):
            bins = np.clip((own[own > 0].view(np.int32) >> _SHIFT) - _FIRST_BIN, 0, _BINS - 1)
            if bins.size:
                weights += np.bincount(bins, minlength=_BINS) * (share * self.matrices[name].columns)
        return scales

    def curve(self, floor: float) -> "Curve":
        """``floor`` is the KL that the unquantised model has already."""
        model_weights = self._graded.source_weights
        bits = 2 * self.ops.to_host(self._weights) / (max(self._tokens, 1) * model_weights)
        harms = bits * PLANE_COSTS[:, None] * np.square(_EDGES)
        at_full_depth = harms[-1].sum() * ERRORS[-1] / (ERRORS[-2] - ERRORS[-1])
        read = bits.sum(axis=0)[::-1].cumsum()[::-1] + ungraded_bits(self._graded) / model_weights
        by_bin = harms.sum(axis=0)
        return Curve(read, at_full_depth + (by_bin.cumsum() - by_bin), floor)


class _Counted(NamedTuple):
    hook: Counting
    name: str
    inner: Product

    def forward(self, x: Array, matrix: Array) -> Array:
        self.hook.count_input(self.name, x)
        return self.inner.forward(x, matrix)

    def backward(self, d_y: Array, matrix: Array) -> Array:
        return self.inner.backward(d_y, matrix)


class Setting(NamedTuple):
    depth_scale: float
    bits: float
    kl: float


@dataclass(frozen=True)
class Curve:
    """The bits and the harm at each of `_EDGES`, as a depth scale."""

    bits: np.ndarray
    harms: np.ndarray
    floor: float
    scale_factor: float = 1.0
    harm_factor: float = 1.3  # as measured on SmolLM2: errors are not quite independent

    @property
    def most_bits(self) -> float:
        """With every plane read. It is less than 6 if some gates are zero."""
        return float(self.bits[0])

    @property
    def fewest_bits(self) -> float:
        return FEWEST_BITS * min(1.0, self.most_bits / MOST_BITS + 0.001)

    def at(self, bits: float) -> Setting:
        if bits >= min(self.most_bits, MOST_BITS) - 0.005:
            return Setting(0.0, round(self.most_bits, 2), self.floor + self.harm_factor * float(self.harms[0]))
        log_scale, harm = (float(np.interp(-bits, -self.bits, each)) for each in (np.log(_EDGES), self.harms))
        return Setting(self.scale_factor * float(np.exp(log_scale)), bits, self.floor + self.harm_factor * harm)

    def bits_within(self, kl: float) -> float:
        return max(float(np.interp((kl - self.floor) / self.harm_factor, self.harms, self.bits)), self.fewest_bits)

    def through(self, measured: Setting) -> "Curve":
        """The curve, stretched so that it passes through a measured setting."""
        estimate = Curve(self.bits, self.harms, 0.0, harm_factor=1.0).at(measured.bits)
        scale_factor = measured.depth_scale / estimate.depth_scale if estimate.depth_scale else 0.0
        added = max(measured.kl - self.floor, measured.kl / 100, 1e-12)
        return replace(
            self, scale_factor=scale_factor or self.scale_factor, harm_factor=added / max(estimate.kl, 1e-30)
        )

    def table(self, chosen: Setting, measured: Sequence[Setting]) -> list[dict[str, Any]]:
        """The rows of `castref.dial.table_of`. Noise can put near settings out of order, and then one is left out."""
        curve, share = self.through(chosen), self.fewest_bits / FEWEST_BITS
        last = next((setting for setting in measured if not setting.depth_scale), curve.at(MOST_BITS))
        rows = [chosen] if chosen is last else [chosen, last._replace(bits=max(last.bits, chosen.bits + _CROWDED))]
        for new in (*measured, *(curve.at(round(bits * share, 2)) for bits in _ROWS)):
            if all(_in_order(new, old) or _in_order(old, new) for old in rows):
                rows.append(new)
        return [row._asdict() | {"measured": row in measured} for row in sorted(rows, reverse=True)]


def _in_order(low: Setting, high: Setting) -> bool:
    return low.bits + _CROWDED < high.bits and low.depth_scale > high.depth_scale and low.kl >= high.kl
