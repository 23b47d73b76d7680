"""One feed-forward layer's weights, as every device takes them."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from castref_engine.checkpoint.formats import Matrix
from castref_engine.config import ACTIVATIONS, SPARSE_ACTIVATIONS, Experts, ModelConfig
from castref_engine.errors import CastrefError, check_choice
from castref_engine.world import World


@dataclass(frozen=True, eq=False)
class FeedForwardWeights:
    """An FFN's tensors, whose shapes are checked against each other here since kernels check nothing."""

    gate: Matrix  # (H, D), or LoPA's U (H, r)
    up: Matrix  # (H, D)
    down: Matrix  # (H, D)
    threshold: np.ndarray  # (H,)
    activation: str = "rs+"
    up_activation: str | None = None
    gate_v: Matrix | None = None  # (r, D)
    gate_gain: np.ndarray | None = None  # (r,)
    router: Matrix | None = None  # (E, D)
    experts: Experts | None = None
    first_unit: int = 0  # these are the units from there on, of a layer that has `whole_units`
    whole_units: int | None = None

    def __post_init__(self) -> None:
        check_choice("activation", self.activation, ACTIVATIONS)
        check_choice("up_activation", self.up_activation, (None, *ACTIVATIONS))
        (d_ff, d_model), inner = self.up.shape, self.gate.columns
        found = [
            part.shape
            for part in (self.gate, self.down, self.threshold, self.gate_v, self.gate_gain)
            if part is not None
        ]
        if self.gate_v is None:
            expected = [(d_ff, d_model), (d_ff, d_model), (d_ff,)]
        else:
            expected = [(d_ff, inner), (d_ff, d_model), (d_ff,), (inner, d_model), (inner,)]
        if found != expected or len({matrix.format for matrix in self.matrices}) > 1:
            raise CastrefError(f"an FFN with up {self.up.shape} needs {expected} in one format; got {found}")
        if (self.router and self.router.shape) != (self.experts and (self.experts.count, d_model)):
            raise CastrefError(f"{self.experts} needs a router of width {d_model} with a row for each expert")
        if self.experts and (self.gate_v or (self.whole_units or d_ff) % self.experts.count):
            raise CastrefError("experts must be of equal width, with a standard gate")

    @classmethod
    def read(cls, config: ModelConfig, part: Callable[[str], Any]) -> "FeedForwardWeights":
        """Gather the FFN's weights from a layer's tensors, which ``part`` gives by their names in the table."""
        rest = (part("up"), part("down"), part("threshold"), config.activation, config.up_activation)
        if config.gate_rank is None:
            return cls(part("gate"), *rest, router=part("router") if config.experts else None, experts=config.experts)
        return cls(part("gate_u"), *rest, part("gate_v"), part("gate_gain"))

    @property
    def matrices(self) -> list[Matrix]:
        return [matrix for matrix in (self.gate_v, self.gate, self.up, self.down) if matrix is not None]

    @property
    def expert_units(self) -> int:
        """The hidden units of one expert, or of the whole layer if it is no mixture."""
        return (self.whole_units or len(self.threshold)) // (self.experts.count if self.experts else 1)

    @property
    def gate_bytes(self) -> int:
        """What every token reads: the gate, or of a mixture the router."""
        return self.router.nbytes if self.router else sum(matrix.nbytes for matrix in self.matrices[:-2])

    def share(self, world: World) -> "FeedForwardWeights":
        """A copy of this rank's units alone. Experts stay whole."""
        if world.size == 1:
            return self
        size, kind = (self.expert_units, "experts") if self.experts else (1, "hidden units")
        if (count := len(self.threshold) // size) < world.size:
            raise CastrefError(f"{world.size} ranks cannot share a layer's {count} {kind}; start fewer")
        own = world.share(count)
        rows = slice(own.start * size, own.stop * size)
        parts: dict[str, Any] = {name: getattr(self, name).copy_of(rows) for name in ("gate", "up", "down")}
        where: dict[str, Any] = {"first_unit": rows.start, "whole_units": len(self.threshold)}
        return replace(self, threshold=self.threshold[rows], **parts, **where)

    @property
    def can_skip(self) -> bool:
        return self.activation in SPARSE_ACTIVATIONS or self.up_activation in SPARSE_ACTIVATIONS
