"""The thresholds of a thinned model at its five sites, and a count of what they leave to be read."""

from collections.abc import Callable

import numpy as np

from castref.train.network.hooks import Hook, Site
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
        self._counts = ops.xp.zeros(2, np.int64)  # tokens times layers, and the weights that their live entries read
        self._costs = weights_per_entry(config)

    def values(self, layer: int, site: Site, values: Array) -> Array:
        thinned, live = self._ops.thin(values, self.thresholds[site][layer], int(self._config.first_unthinned))
        self._counts[1:] += live * self._costs[site]
        if site is Site.ATTENTION_INPUT:
            self._counts[:1] += values.shape[0] * values.shape[1]
        return thinned

    def tensors(self) -> dict[str, Array]:
        """Views of the thresholds, by their names in a cast file."""
        return {
            f"layers.{layer}.{THRESHOLD_PARTS[site]}": row
            for site, rows in self.thresholds.items()
            for layer, row in enumerate(rows)
        }

    def take_weights_read(self, world: World) -> float:
        """The layers' weights that a token has needed, on average over all ranks' passes since the last call."""
        config, counts = self._config, self._ops.to_host(self._counts).copy()
        self._counts[:] = 0
        world.add_up(counts)
        never_spared = sum(spec.size for spec in config.layer_tensors(0) if spec.part in ("router", "gate_u"))
        return config.n_layers * (counts[1] / max(counts[0], 1) + never_spared)
