"""Shards the layers' matrices, with their gradients and optimiser state, among ranks."""

from collections.abc import Sequence
from itertools import accumulate

import numpy as np

from castref.train.ops.activations import Array
from castref.train.ops.plain import Ops
from castref_engine.world import World


class Split:
    """Each rank owns a run of whole layers, since Muon needs whole matrices. It may own none.

    A *whole* flat array holds every layer's matrices, and then anything else. A rank's *part* of it holds its own
    layers' matrices, and then that same rest.
    """

    def __init__(self, ops: Ops, world: World, layer_sizes: Sequence[int]) -> None:
        self._ops, self.world, self.largest_layer, layers = ops, world, max(layer_sizes), len(layer_sizes)
        self._starts = [0, *accumulate(layer_sizes)]
        self._runs = [range(layers)[world.share(layers, rank)] for rank in range(world.size)]
        self._owners = [rank for rank, run in enumerate(self._runs) for _ in run]
        self.own = self._runs[world.rank]
        self.own_span = self._span(self.own)  # of a whole array
        self.own_size, self.whole_size = self.own_span.stop - self.own_span.start, self._starts[-1]  # of the matrices

    def _span(self, layers: range) -> slice:
        return slice(self._starts[layers.start], self._starts[layers.stop])

    def _layer_of(self, part: Array, layer: int, spare: Array) -> Array:
        """A layer's values in a rank's part, or ``spare`` if another rank owns it."""
        start, size = self._starts[layer] - self.own_span.start, self._starts[layer + 1] - self._starts[layer]
        return part[start : start + size] if layer in self.own else spare[:size]

    def whole_length(self, part: Array) -> int:
        return len(part) - self.own_size + self.whole_size

    def exchange(self, whole: Array) -> None:
        """Give every rank each owner's layers of a whole array."""
        for rank, run in enumerate(self._runs):
            if run:
                self.world.broadcast(whole[self._span(run)], rank)

    def add_up_at_owner(self, part: Array, layer: int, spare: Array) -> None:
        """Add the other ranks' ``spare`` to the owner's values for that layer."""
        self.world.add_up_at(self._layer_of(part, layer, spare), self._owners[layer])

    def gather(self, part: Array, *, wanted: bool = True) -> np.ndarray:
        """The whole array on the host, or an empty one if this rank does not want it. Every rank must call this."""
        whole = np.empty(self.whole_length(part) if wanted else 0, part.dtype)
        spare = self._ops.xp.empty(self.largest_layer, part.dtype)  # a device has no room for more
        for layer, owner in enumerate(self._owners):
            self.world.broadcast(values := self._layer_of(part, layer, spare), owner)
            if wanted:
                whole[self._span(range(layer, layer + 1))] = self._ops.to_host(values)
        if wanted:
            whole[self.whole_size :] = self._ops.to_host(part[self.own_size :])
        return whole
