"""Top-p and TEAL, which zero small activations of the FFNs with no training.

They run on the trainer's forward pass, which gives their NLL and their count of multiply-adds, not their speed.
"""

import math
from collections import Counter
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np

from castref import flops
from castref.data.loss_mask import is_scored, token_ids
from castref.model import Model
from castref.train.network.hooks import Hook, Site
from castref.train.network.parameters import Parameters
from castref.train.network.transformer import Network
from castref.train.ops.activations import Array
from castref.train.ops.choice import open_ops
from castref_engine.checkpoint.castfile import stored_bytes
from castref_engine.checkpoint.formats import F32
from castref_engine.errors import CastrefError, check_choice, check_number
from castref_engine.host import require_memory
from castref_engine.sampling import broken_logits

_NAMES = {Site.FFN_INPUT: "input", Site.ACTIVATION: "gate", Site.PRODUCT: "product"}
SITES = tuple(_NAMES.values())
_CALIBRATION_TOKENS = 4096

Pruner = Callable[[int, str, Array], Array]  # (layer, site, its values by token) to those values with zeros


def network_of(model: Model) -> Network:
    """The trainer's network for a model that the baselines support."""
    if model.config.experts:
        raise CastrefError("the baselines do not support a mixture of experts")
    if model.config.thinned or model.config.exact_rows:
        kind = "graded" if model.config.graded else "light"
        raise CastrefError(f"top-p and TEAL do not support a {kind} cast; give the model that it was made from instead")
    require_memory("scoring a baseline", stored_bytes(model.checkpoint.in_format(F32)))
    ops = open_ops(model.device, getattr(model.decoder, "threads", None))
    return Network(Parameters(ops, model.config, model.checkpoint.read_float))


def top_p(share: float, site: str) -> Pruner:
    """At one site, keep each token's fewest entries that hold that share of its absolute sum."""
    check_number("top_p", share, 0, 1)
    check_choice("top-p site", site, SITES)

    def prune(layer: int, where: str, values: Array) -> Array:
        if where != site or share == 1:
            return values
        sizes = abs(values)
        falling = np.sort(sizes, axis=1)[:, ::-1]
        totals = falling.cumsum(axis=1)
        needed = totals - falling < share * totals[:, -1:]
        return values * (sizes >= np.where(needed, falling, np.inf).min(axis=1, keepdims=True))

    return prune


def teal(network: Network, sparsity: float, calibration: Iterable[np.ndarray]) -> Pruner:
    """Zero each projection's inputs below the threshold that gives that sparsity on the calibration sequences."""
    found: dict[tuple[int, str], list[Array]] = {}

    def measure(layer: int, site: str, values: Array) -> Array:
        if site != "gate":
            place = round(sparsity * values.size)
            found.setdefault((layer, site), []).append(np.sort(abs(values), axis=None)[place - 1] if place else -1.0)
        return values

    seen = 0
    for sequence in calibration:
        _Pruning(measure).run(network, sequence)
        if (seen := seen + len(sequence)) >= _CALIBRATION_TOKENS:
            break
    limits = {key: float(sum(values)) / len(values) for key, values in found.items()}
    return lambda layer, site, values: values if site == "gate" else values * (abs(values) > limits[layer, site])


def score_pruned(network: Network, sequences: Iterable[np.ndarray], prune: Pruner) -> dict[str, Any]:
    """As `score_sequences`, with the zeros at each site, and the FFN's speed-up in multiply-adds."""
    config, ops, total, scored, run = network.config, network.ops, 0.0, 0, 0
    pruning = _Pruning(prune)
    for sequence in sequences:
        places = ops.xp.asarray(np.flatnonzero(is_scored(sequence[1:])))
        x, targets = pruning.run(network, token_ids(sequence[:-1]))[places], ops.xp.asarray(sequence[1:])[places]
        for start, logits in zip(range(0, len(x), ops.head_tokens), network.logits(x), strict=True):
            total += float(ops.cross_entropy(logits, targets[start : start + len(logits)])[0])
        scored, run = scored + len(targets), run + len(sequence) - 1
    if not math.isfinite(total):
        raise broken_logits()
    sizes = dict(zip(SITES, (config.d_model, config.d_ff, config.d_ff), strict=True))
    shares = {site: pruning.zeros[site] / (run * config.n_layers * size) for site, size in sizes.items()}
    dense = flops.multiply_adds(config.d_model, config.d_ff, rank=config.gate_rank, gated=config.gated)
    after_input = (config.gate_rank or 0) * config.d_ff  # LoPA's U reads the latent vector, which stays dense
    reading = (dense.gate - after_input + dense.up * (1 - shares["gate"])) * (1 - shares["input"])
    cost = reading + after_input + dense.down * (1 - shares["product"])
    result = {"nll": total / scored, "sparsity": shares["gate"], "tokens": scored, "zeros": shares}
    return result | {"flop_speedup": dense.total / max(cost, 1), "perplexity": math.exp(min(total / scored, 700))}


class _Pruning(Hook):
    """Applies a pruner at the FFN's sites, and counts the zeros that it leaves at each."""

    sites = _NAMES.keys()

    def __init__(self, prune: Pruner) -> None:
        self._prune = prune
        self.zeros: Counter[str] = Counter()

    def values(self, layer: int, site: Site, values: Array) -> Array:
        pruned = self._prune(layer, _NAMES[site], values.reshape(-1, values.shape[2]))
        self.zeros[_NAMES[site]] += int((pruned == 0).sum())
        return pruned.reshape(values.shape)

    def run(self, network: Network, tokens: np.ndarray) -> Array:
        """The last residual stream of one sequence."""
        return network.forward(network.ops.xp.asarray(tokens[None]), hooks=[self]).residuals[-1]
