"""How often each unit of a model fires on a text."""

from collections.abc import Iterable
from typing import Any

import numpy as np

from castref.train.network.hooks import Hook, Site
from castref.train.network.parameters import Parameters
from castref.train.network.stacks import own_entries
from castref.train.network.transformer import Network
from castref.train.ops.activations import Array
from castref.train.ops.choice import open_ops
from castref_engine.checkpoint.base import Checkpoint
from castref_engine.checkpoint.castfile import stored_bytes
from castref_engine.checkpoint.formats import F32
from castref_engine.host import require_memory


class _Firing(Hook):
    sites = (Site.ACTIVATION,)

    def __init__(self, counts: Array) -> None:
        self.counts = counts  # (layers, widest H)

    def values(self, layer: int, site: Site, values: Array) -> Array:
        self.counts[layer, : values.shape[2]] += (values != 0).sum(axis=(0, 1))
        return values


def measure_firing(
    checkpoint: Checkpoint, sequences: Iterable[np.ndarray], device: str, threads: int | None
) -> dict[str, Any]:
    """The sparsity on the sequences, and for each layer its own and the number of its units that never fire."""
    require_memory("finding each layer's sparsity", stored_bytes(checkpoint.in_format(F32)))
    config, ops = checkpoint.config, open_ops(device, threads)
    network = Network(Parameters(ops, config, checkpoint.read_float))
    firing = _Firing(ops.xp.zeros((config.n_layers, config.widest_d_ff), np.int64))
    gates, tokens = np.zeros(config.n_layers), 0
    for sequence in sequences:
        gates += list(map(int, network.forward(ops.xp.asarray(sequence[None]), hooks=[firing]).gates))
        tokens += len(sequence)
    fired = ops.to_host(firing.counts)
    live, silent = fired.sum(axis=1), ((fired == 0) & own_entries(config, "threshold")).sum(axis=1).tolist()
    sparsities = (1 - live / np.maximum(gates, 1)).tolist()
    layers = [{"sparsity": sparsity, "never_fire": count} for sparsity, count in zip(sparsities, silent, strict=True)]
    return {"tokens": tokens, "sparsity": float(1 - live.sum() / max(gates.sum(), 1)), "layers": layers}
