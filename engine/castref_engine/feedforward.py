"""One feed-forward layer's weights, as every device takes them."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from castref_engine.checkpoint.formats import GRADED, GROUP, ROW_BLOCK, Matrix
from castref_engine.config import ACTIVATIONS, SPARSE_ACTIVATIONS, ModelConfig
from castref_engine.errors import CastrefError, check_choice
from castref_engine.features import Experts
from castref_engine.memory import round_up
from castref_engine.world import World

_BIASES = ("gate_bias", "up_bias", "down_bias")
_SITES = ("input_threshold", "activation_threshold", "product_threshold")
_SCALED_ROUTER = ("router_norm", "expert_scales")
_UNIT_VECTORS = ("threshold", "gate_bias", "up_bias", "activation_threshold", "product_threshold")


@dataclass(frozen=True, eq=False)
class FeedForwardWeights:
    """An FFN's tensors as they are stored. Their shapes are checked here, since kernels check nothing."""

    gate: Matrix  # (H, D), or LoPA's U (H, r). If it is input-major, (D, units) for each expert in turn.
    up: Matrix | None  # (H, D); a two-matrix FFN has none, nor its bias or site P
    down: Matrix  # (H, D)
    threshold: np.ndarray  # (H,)
    activation: str = "rs+"
    up_activation: str | None = None
    gate_v: Matrix | None = None  # (r, D), or (D, r) if input-major
    gate_gain: np.ndarray | None = None  # (r,)
    router: Matrix | None = None  # (E, D)
    router_norm: np.ndarray | None = None  # (D,); a scaled router has these two
    expert_scales: np.ndarray | None = None  # (E,)
    experts: Experts | None = None
    first_unit: int = 0  # these are the units from there on, of a layer that has `whole_units`
    whole_units: int | None = None
    gate_bias: np.ndarray | None = None  # (H,); a layer has all three biases or none
    up_bias: np.ndarray | None = None  # (H,)
    down_bias: np.ndarray | None = None  # (D,)
    input_threshold: np.ndarray | None = None  # (D,), site X; a layer has all three sites or none
    activation_threshold: np.ndarray | None = None  # (H,), site G
    product_threshold: np.ndarray | None = None  # (H,), site P

    def __post_init__(self) -> None:
        check_choice("activation", self.activation, ACTIVATIONS)
        check_choice("up_activation", self.up_activation, (None, *ACTIVATIONS))
        d_ff, d_model = self.down.shape
        if not self.up and (self.gate_v or self.up_activation or self.experts):
            raise CastrefError("a two-matrix FFN takes no LoPA gate, second activation or experts")
        if (self.router and self.router.shape) != (self.experts and (self.experts.count, d_model)):
            raise CastrefError(f"{self.experts} needs a router of width {d_model} with a row for each expert")
        if self.experts and (self.gate_v or (self.whole_units or d_ff) % self.experts.count):
            raise CastrefError("experts must be of equal width, with a standard gate")
        if not self.down.input_major or (self.gate_v or self.gate).input_major != self.sparsified:
            raise CastrefError("an FFN's down must be input-major, and its gate too if and only if it has site X")
        for name, expected in self._shapes().items():
            if (found := getattr(getattr(self, name), "shape", None)) != expected:
                raise CastrefError(f"an FFN with down {self.down.shape} needs {name} {expected}; got {found}")

    def _shapes(self) -> dict[str, tuple[int, ...] | None]:
        """The shape that each part must have, given that of ``down``. None is a part that must be missing."""
        (d_ff, d_model), rank = self.down.shape, self.gate.columns
        shapes: dict[str, tuple[int, ...] | None] = {"up": (d_ff, d_model), "threshold": (d_ff,), "gate_gain": None}
        if self.gate_v:
            v = (d_model, rank) if self.gate_v.input_major else (rank, d_model)
            shapes |= {"gate": (d_ff, rank), "gate_v": v, "gate_gain": (rank,)}
        elif not self.gate.input_major:
            shapes["gate"] = (d_ff, d_model)
        elif self.experts:
            shapes["gate"] = (d_ff // self.expert_units * d_model, self.expert_units)
        elif self.graded:  # a row is rotated whole, so every rank has the whole gate
            shapes["gate"] = (d_model, self.expert_units)
        else:
            stop = min(round_up(self.first_unit + d_ff, GROUP), self.expert_units)
            shapes["gate"] = (d_model, stop - self.first_unit + self.first_gate_column)
        for names in (_BIASES, _SITES):
            if any(getattr(self, name) is not None for name in names):
                shapes |= {name: (d_ff,) if name in _UNIT_VECTORS else (d_model,) for name in names}
        if self.experts and any(getattr(self, name) is not None for name in _SCALED_ROUTER):
            shapes |= {"router_norm": (d_model,), "expert_scales": (self.experts.count,)}
        return shapes if self.up else shapes | dict.fromkeys(("up", "up_bias", "product_threshold"))

    @classmethod
    def read(cls, config: ModelConfig, part: Callable[[str], Any]) -> "FeedForwardWeights":
        """Gather the FFN's weights from a layer's tensors, which ``part`` gives by their names in the table.

        ``config`` is that layer's own; see `ModelConfig.layers`.
        """
        optional = config.layer_shapes().keys() & {"gate_v", "gate_gain", "router", *_SCALED_ROUTER, *_BIASES, *_SITES}
        return cls(
            gate=part("gate" if config.standard_gate else "gate_u"),
            up=part("up") if config.gated else None,
            activation=config.activation,
            up_activation=config.up_activation,
            experts=config.experts,
            **{name: part(name) for name in ("down", "threshold", *sorted(optional))},
        )

    @property
    def sparsified(self) -> bool:
        """Whether thresholds zero the small entries at the sites X, G and P."""
        return self.input_threshold is not None

    @property
    def graded(self) -> bool:
        return self.down.format is GRADED

    @property
    def can_skip(self) -> bool:
        return self.sparsified or self.activation in SPARSE_ACTIVATIONS or self.up_activation in SPARSE_ACTIVATIONS

    @property
    def matrices(self) -> list[Matrix]:
        return [matrix for matrix in (self.gate_v, self.gate, self.up, self.down) if matrix is not None]

    @property
    def expert_units(self) -> int:
        """The hidden units of one expert, or of the whole layer if it is no mixture."""
        return (self.whole_units or self.down.shape[0]) // (self.experts.count if self.experts else 1)

    @property
    def gate_bytes(self) -> int:
        """What every token reads, whatever its zeros: a router, or the gate's output-major matrices."""
        matrices = [self.router] if self.router else [self.gate, self.gate_v]
        return sum(matrix.nbytes for matrix in matrices if matrix and not matrix.input_major)

    @property
    def first_gate_column(self) -> int:
        """The column of ``first_unit`` in an input-major gate. Ranks cut one between groups, and no graded one."""
        if self.experts:
            return 0
        return self.first_unit if self.graded else self.first_unit % GROUP

    def share(self, world: World) -> "FeedForwardWeights":
        """A copy of this rank's units alone. Experts stay whole."""
        if world.size == 1:
            return self
        size, kind = (self.expert_units, "experts") if self.experts else (1, "hidden units")
        if (count := len(self.threshold) // size) < world.size:
            raise CastrefError(f"{world.size} ranks cannot share a layer's {count} {kind}; start fewer")
        # Where each can have one, ranks take whole blocks of rows, so that they round as a single process does.
        if not self.experts and (blocks := round_up(count, ROW_BLOCK) // ROW_BLOCK) >= world.size:
            size, count = ROW_BLOCK, blocks
        own = world.share(count)
        part = self._units(own.start * size, min(own.stop * size, len(self.threshold)))
        names = ("gate", "up", "down") if self.up else ("gate", "down")
        copies: dict[str, Any] = {name: getattr(part, name).copy() for name in names}
        return replace(part, **copies)

    def each_expert(self) -> list["FeedForwardWeights"]:
        """Views of the experts that are here, one by one. A layer that is no mixture gives itself."""
        if not self.experts:
            return [self]
        size = self.expert_units
        return [self._units(start, start + size) for start in range(0, len(self.threshold), size)]

    def _units(self, start: int, stop: int) -> "FeedForwardWeights":
        """A run of the units, which in a mixture must be whole experts."""
        vectors = {name: v[start:stop] for name in _UNIT_VECTORS if (v := getattr(self, name)) is not None}
        return replace(
            self,
            gate=self.gate.take(start, stop),
            up=self.up and self.up.take(start, stop),
            down=self.down.take(start, stop),
            first_unit=self.first_unit + start,
            whole_units=self.whole_units or len(self.threshold),
            **vectors,
        )
