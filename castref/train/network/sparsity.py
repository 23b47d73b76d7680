"""Activation sparsity: a model's thresholds at its sites, and a count of the weights that they leave to be read."""

from collections.abc import Callable

import numpy as np

from castref.train.network.hooks import Hook, Site
from castref.train.network.stacks import stacked, unstacked
from castref.train.ops.activations import Array
from castref.train.ops.plain import Ops
from castref_engine.config import ModelConfig
from castref_engine.world import World

THRESHOLD_PARTS = {
    Site.ATTENTION_INPUT: "attention_input_threshold",
    Site.ATTENTION_OUTPUT: "attention_output_threshold",
    Site.GATE_INPUT: "input_threshold",
    Site.ACTIVATION: "activation_threshold",
    Site.PRODUCT: "product_threshold",
}


def sites_of(config: ModelConfig) -> list[Site]:
    """The sites that the model has with activation sparsity."""
    return [site for site in THRESHOLD_PARTS if config.gated or site is not Site.PRODUCT]


def weights_per_entry(config: ModelConfig) -> dict[Site, np.ndarray]:
    """For each site, (layers,): how many weights of the next matrix one nonzero entry reads."""
    sizes = {
        Site.ATTENTION_INPUT: [layer.qkv_size for layer in config.layers],
        Site.ATTENTION_OUTPUT: config.d_model,
        Site.GATE_INPUT: [layer.gate_rank or layer.active_units for layer in config.layers],
        Site.ACTIVATION: config.d_model,
        Site.PRODUCT: config.d_model,
    }
    return {site: np.full(config.n_layers, sizes[site], np.float64) for site in sites_of(config)}


class Sparsifier(Hook):
    """Zeroes each entry up to its threshold, and counts the live ones.

    A model without activation sparsity has no sites. Arrays change in place, so that a device can replay a pass.
    """

    def __init__(self, ops: Ops, config: ModelConfig, read: Callable[[str], np.ndarray]) -> None:
        self._ops, self._config, self._order = ops, config, sites_of(config)
        self.sites = self._order if config.thinned else []
        self.thresholds = {  # each (layers, entries)
            site: ops.xp.asarray(stacked(config, THRESHOLD_PARTS[site], read), ops.dtype) for site in self.sites
        }
        self._counts = ops.xp.zeros((config.n_layers, 1 + len(self._order)), np.int64)  # tokens, then live entries
        self._costs = ops.xp.asarray(np.stack(list(weights_per_entry(config).values()), axis=1))
        matrices = (spec for spec in config.tensors.values() if spec.is_matrix and spec.layer is not None)
        self._always_read = sum(spec.size for spec in matrices if not spec.gradable)

    def values(self, layer: int, site: Site, values: Array) -> Array:
        threshold = self.thresholds[site][layer, : values.shape[2]]
        sparse, live = self._ops.sparsify(values, threshold, int(self._config.first_unthinned))
        place = 1 + self._order.index(site)
        self._counts[layer, place : place + 1] += live
        if site is Site.GATE_INPUT:
            self._counts[layer, :1] += values.shape[0] * values.shape[1]
        return sparse

    def gate(self, layer: int, g: Array, u: Array, threshold: Array, length: int) -> tuple[Array, Array, Array]:
        """Pass the sites G and P in one kernel. Returns ``g``, the product and the gate's zeros."""
        config, first = self._config.layers[layer], 1 + self._order.index(Site.ACTIVATION)
        at_g = self.thresholds[Site.ACTIVATION][layer, : config.d_ff]
        at_p = self.thresholds[Site.PRODUCT][layer, : config.d_ff] if config.gated else self._ops.xp.zeros_like(at_g)
        g, hidden, live = self._ops.sparse_gate(config, g, u, (threshold, at_g, at_p), length)
        self._counts[layer, first:] += live if config.gated else live[:1]
        return g, hidden, g.size - live[0]

    def tensors(self) -> dict[str, Array]:
        """Views of the thresholds, by their names in a cast file."""
        views: dict[str, Array] = {}
        for site, stack in self.thresholds.items():
            views |= unstacked(self._config, THRESHOLD_PARTS[site], stack)
        return views

    def take_live(self, world: World) -> Array:
        """(layers, sites): the mean live entries of a token, over all ranks' passes since the last call.

        It is on the device, and nothing waits for it.
        """
        counts = self._counts.copy()
        self._counts[:] = 0
        world.add_up(counts)
        return counts[:, 1:] / np.maximum(counts[:, :1], 1)

    def weights_read(self, live: Array) -> Array:
        """The layers' weights that a token needs with the entries of `take_live`, as a scalar on the device."""
        return (live * self._costs).sum() + self._always_read
