"""The thresholds of a thinned model at its five sites, and a count of what they leave to be read."""

from collections.abc import Callable

import numpy as np

from castref.train.network.hooks import Hook, LayerHooks, Site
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


def weights_per_entry(config: ModelConfig) -> dict[Site, int]:
    """For each site, the weights of the matrix that comes next which a live entry reads."""
    return {
        Site.ATTENTION_INPUT: config.qkv_size,
        Site.ATTENTION_OUTPUT: config.d_model,
        Site.GATE_INPUT: config.gate_rank or config.active_units,
        Site.ACTIVATION: config.d_model,
        Site.PRODUCT: config.d_model,
    }


class Thinning(Hook):
    """It acts only if the config is thinned. Its arrays change in place, so that a device can replay a pass."""

    def __init__(self, ops: Ops, config: ModelConfig, read: Callable[[str], np.ndarray]) -> None:
        self._ops, self._config = ops, config
        self.sites = list(THRESHOLD_PARTS) if config.thinned else []
        self.thresholds = {  # each (layers, entries)
            site: ops.xp.asarray(
                np.stack([read(f"layers.{layer}.{THRESHOLD_PARTS[site]}") for layer in range(config.n_layers)]),
                ops.dtype,
            )
            for site in self.sites
        }
        self._counts = ops.xp.zeros(1 + len(THRESHOLD_PARTS), np.int64)  # tokens times layers, then live entries
        self._costs = ops.xp.asarray(list(weights_per_entry(config).values()), np.float64)
        self._never_spared = sum(spec.size for spec in config.layer_tensors(0) if spec.part in ("router", "gate_u"))

    def values(self, layer: int, site: Site, values: Array) -> Array:
        thinned, live = self._ops.thin(values, self.thresholds[site][layer], int(self._config.first_unthinned))
        place = 1 + list(THRESHOLD_PARTS).index(site)
        self._counts[place : place + 1] += live
        if site is Site.ATTENTION_INPUT:
            self._counts[:1] += values.shape[0] * values.shape[1]
        return thinned

    def gate(self, layer: int, g: Array, u: Array, threshold: Array, length: int) -> tuple[Array, Array, Array]:
        """The gated product with both of its sites at once. Returns ``g``, the product and the gate's zeros."""
        at_sites = (self.thresholds[site][layer] for site in (Site.ACTIVATION, Site.PRODUCT))
        g, hidden, live = self._ops.thinned_gate(self._config, g, u, (threshold, *at_sites), length)
        self._counts[-2:] += live
        return g, hidden, g.size - live[0]

    def tensors(self) -> dict[str, Array]:
        """Views of the thresholds, by their names in a cast file."""
        return {
            f"layers.{layer}.{THRESHOLD_PARTS[site]}": row
            for site, rows in self.thresholds.items()
            for layer, row in enumerate(rows)
        }

    def take_live(self, world: World) -> Array:
        """Each site's live entries for a token and a layer, over all ranks' passes since the last call.

        It is on the device, and nothing waits for it.
        """
        counts = self._counts.copy()
        self._counts[:] = 0
        world.add_up(counts)
        return counts[1:] / np.maximum(counts[:1], 1)

    def weights_read(self, live: Array) -> Array:
        """The layers' weights that a token needs with the entries of `take_live`, as a scalar on the device."""
        return self._config.n_layers * ((live * self._costs).sum() + self._never_spared)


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
