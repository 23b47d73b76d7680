"""Evaluates a student on the held-out text while it trains, for the log."""

from collections.abc import Sequence
from itertools import groupby

import numpy as np

from castref.casting.importance import site_entries
from castref.data.loss_mask import is_scored, token_ids
from castref.data.sequences import batches
from castref.train.network.hooks import Site
from castref.train.network.transformer import Network
from castref.train.ops.activations import Array
from castref_engine.world import World


class Watch:
    def __init__(
        self, teacher: Network, held_out: Sequence[np.ndarray], batch_tokens: int, source_weights: int, world: World
    ) -> None:
        """Ranks share the sequences. The teacher's layers are run once, here."""
        self._teacher, self._source_weights, self._world = teacher, source_weights, world
        self._tokens = sum(int(is_scored(sequence[1:]).sum()) for sequence in held_out)
        self._batches = [
            teacher.ops.xp.asarray(batch)
            for length, alike in groupby(held_out, len)
            for batch in batches(list(alike), max(1, batch_tokens // (length - 1)), world)
        ]
        self._theirs = [_scored_residual(teacher, batch) for batch in self._batches]

    def metrics(self, student: Network) -> dict[str, float]:
        """The NLL, the KL, the density and each site's live share. The student's count of live entries starts again."""
        ops, config, sparsifier, sums = student.ops, student.config, student.parameters.sparsifier, np.zeros(2)
        sparsifier.take_live(self._world)
        for batch, theirs in zip(self._batches, self._theirs, strict=True):
            targets, done = batch[:, 1:][is_scored(batch[:, 1:])], 0
            pieces = student.logits(_scored_residual(student, batch))
            for ours, original in zip(pieces, self._teacher.logits(theirs), strict=True):
                nll, kl = (
                    ops.cross_entropy(ours, targets[done : done + len(ours)])[0],
                    ops.divergence(ours, original)[0],
                )
                sums += float(nll), float(kl)
                done += len(ours)
        self._world.add_up(sums)
        (nll, kl), live = (sums / self._tokens).tolist(), sparsifier.take_live(self._world)
        read = float(sparsifier.weights_read(live)) / self._source_weights
        entries = {site: int(own.sum()) / config.n_layers for site, own in site_entries(config).items()}
        for site in entries.keys() & {Site.ACTIVATION, Site.PRODUCT}:
            entries[site] = sum(layer.active_units for layer in config.layers) / config.n_layers
        counts = zip(entries.items(), ops.to_host(live).mean(axis=0).tolist(), strict=True)
        shares = {f"live_{site.value}": count / size for (site, size), count in counts}
        return {"held_out_nll": nll, "held_out_kl": kl, "read": read, **shares}


def _scored_residual(network: Network, batch: Array) -> Array:
    """The rows of the last residual that predict the scored ones of (B, T + 1) tokens with a loss mask."""
    return network.last_residual(token_ids(batch[:, :-1]))[is_scored(batch[:, 1:]).ravel()]
