"""One feed-forward layer's weights, as every device takes them."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from castref_engine.checkpoint.formats import Matrix
from castref_engine.config import ACTIVATIONS, SPARSE_ACTIVATIONS, ModelConfig
from castref_engine.errors import CastrefError, check_choice


@dataclass(frozen=True, eq=False)
class FeedForwardWeights:
    """Checked against each other, since kernels check nothing."""

    gate: Matrix  # (H, D), or LoPA's U (H, r)
    up: Matrix  # (H, D)
    down: Matrix  # (H, D)
    threshold: np.ndarray  # (H,)
    activation: str = "rs+"
    up_activation: str | None = None
    gate_v: Matrix | None = None  # (r, D)
    gate_gain: np.ndarray | None = None  # (r,)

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

    @classmethod
    def read(cls, config: ModelConfig, part: Callable[[str], Any]) -> "FeedForwardWeights":
        """From a layer's tensors, by their names in `ModelConfig.layer_shapes`."""
        rest = (part("up"), part("down"), part("threshold"), config.activation, config.up_activation)
        if config.gate_rank is None:
            return cls(part("gate"), *rest)
        return cls(part("gate_u"), *rest, part("gate_v"), part("gate_gain"))

    @property
    def matrices(self) -> list[Matrix]:
        return [matrix for matrix in (self.gate_v, self.gate, self.up, self.down) if matrix is not None]

    @property
    def gate_bytes(self) -> int:
        return sum(matrix.nbytes for matrix in self.matrices[:-2])

    @property
    def can_skip(self) -> bool:
        return self.activation in SPARSE_ACTIVATIONS or self.up_activation in SPARSE_ACTIVATIONS
