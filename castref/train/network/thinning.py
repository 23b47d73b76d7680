"""The thresholds of a thinned model at its sites, and a count of what they leave to be read."""

from collections.abc import Callable

import numpy as np

from castref.train.network.hooks import Hook, LayerHooks, Site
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
    """The sites that the model has once it is thinned."""
    return [site for site in THRESHOLD_PARTS if config.gated or site is not Site.PRODUCT]


def weights_per_entry(config: ModelConfig) -> dict[Site, np.ndarray]:
    """For each site, (layers,): the weights of the matrix that comes next which a live entry reads."""
    sizes = {
        Site.ATTENTION_INPUT: config.qkv_size,
        Site.ATTENTION_OUTPUT: config.d_model,
        Site.GATE_INPUT: [layer.gate_rank or layer.active_units for layer in config.layers],
        Site.ACTIVATION: config.d_model,
        Site.PRODUCT: config.d_model,
    }
    return {site: np.full(config.n_layers, sizes[site], np.float64) for site in sites_of(config)}


class Thinning(Hook):
    """It acts only if the config is thinned. Its arrays change in place, so that a device can replay a pass."""

    def __init__(self, ops: Ops, config: ModelConfig, read: Callable[[str], np.ndarray]) -> None:
        self._ops, self._config, self._order = ops, config, sites_of(config)
        self.sites = self._order if config.thinned else []
        self.thresholds = {  # each (layers, entries)
            site: ops.xp.asarray(stacked(config, THRESHOLD_PARTS[site], read), ops.dtype) for site in self.sites
        }
        self._counts = ops.xp.zeros((config.n_layers, 1 + len(self._order)), np.int64)  # tokens, then live entries
        self._costs = ops.xp.asarray(np.stack(list(weights_per_entry(config).values()), axis=1))
        self._never_spared = sum(spec.size for spec in config.tensors.values() if spec.part in ("router", "gate_u"))

    def values(self, layer: int, site: Site, values: Array) -> Array:
        threshold = self.thresholds[site][layer, : values.shape[2]]
        thinned, live = self._ops.thin(values, threshold, int(self._config.first_unthinned))
        place = 1 + self._order.index(site)
        self._counts[layer, place : place + 1] += live
        if site is Site.ATTENTION_INPUT:
            self._counts[layer, :1] += values.shape[0] * values.shape[1]
        return thinned

    def gate(self, layer: int, g: Array, u: Array, threshold: Array, length: int) -> tuple[Array, Array, Array]:
        """The gated product with both of its sites at once. Returns ``g``, the product and the gate's zeros."""
        config, first = self._config.layers[layer], 1 + self._order.index(Site.ACTIVATION)
        at_g = self.thresholds[Site.ACTIVATION][layer, : config.d_ff]
        at_p = self.thresholds[Site.PRODUCT][layer, : config.d_ff] if config.gated else self._ops.xp.zeros_like(at_g)
        g, hidden, live = self._ops.thinned_gate(config, g, u, (threshold, at_g, at_p), length)
        self._counts[layer, first:] += live if config.gated else live[:1]
        return g, hidden, g.size - live[0]

    def tensors(self) -> dict[str, Array]:
        """Views of the thresholds, by their names in a cast file."""
        views: dict[str, Array] = {}
        for site, stack in self.thresholds.items():
            views |= unstacked(self._config, THRESHOLD_PARTS[site], stack)
        return views

    def take_live(self, world: World) -> Array:
        """(layers, sites): the live entries for a token, over all ranks' passes since the last call.

        It is on the device, and nothing waits for it.
        """
        counts = self._counts.copy()
        self._counts[:] = 0
        world.add_up(counts)
        return counts[:, 1:] / np.maximum(counts[:, :1], 1)

    def weights_read(self, live: Array) -> Array:
        """The layers' weights that a token needs with the entries of `take_live`, as a scalar on the device."""
        return (live * self._costs).sum() + self._never_spared


class ThinningAlone(LayerHooks):
    """The hooks of a pass that has only a `Thinning`. Nothing else looks at the sites, so nothing is widened."""

    def operand(self, ops: Ops, site: Site, operand: Array) -> Array:
        return self.values(site, operand) if self.wants(site) else operand

    def gate(self, ops: Ops, config: ModelConfig, g: Array, u: Array, threshold: Array) -> tuple[Array, Array, Array]:
        (thinning,) = self.hooks
        assert isinstance(thinning, Thinning)
        return thinning.gate(self.layer, g, u, threshold, self.length)

    def backward(self, ops: Ops, site: Site, gradient: Array, operand: Array) -> Array:
        return ops.where_live(operand, gradient, 0.0) if self.wants(site) else gradient
