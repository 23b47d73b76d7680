"""Multiply-adds and parameters of one feed-forward layer, and the speed-up that skipping allows."""

from typing import NamedTuple

__all__ = ["Cost", "lopa_width", "multiply_adds", "parameters", "speedup"]


class Cost(NamedTuple):
    """Multiply-adds for one token. At batch 1 each is also one weight read from memory."""

    gate: float
    up: float
    down: float

    @property
    def total(self) -> float:
        return self.gate + self.up + self.down


def multiply_adds(
    d_model: int, d_ff: float, sparsity: float = 0.0, *, rank: int | None = None, gated: bool = True
) -> Cost:
    """The cost of a layer of width ``d_ff``, with a LoPA gate if ``rank`` is given.

    A layer that is not ``gated`` has two matrices: its first counts as the gate, and it has no ``up``.
    """
    _check_positive(d_model=d_model, d_ff=d_ff, rank=rank)
    if not 0 <= sparsity <= 1:
        raise ValueError(f"sparsity must be from 0 to 1; got {sparsity}")
    if rank is not None and not gated:
        raise ValueError("a two-matrix layer has no LoPA gate, so it takes no rank")
    live = (1 - sparsity) * d_ff * d_model
    return Cost(d_ff * d_model if rank is None else rank * (d_model + d_ff), live if gated else 0, live)


def parameters(d_model: int, d_ff: int, *, rank: int | None = None, gated: bool = True) -> int:
    """The weights in the layer's matrices."""
    return round(multiply_adds(d_model, d_ff, rank=rank, gated=gated).total)


def lopa_width(d_model: int, d_ff: float, rank: int) -> int:
    """H': the width at which a LoPA layer has the parameters of a standard one of width ``d_ff``."""
    _check_positive(d_model=d_model, d_ff=d_ff, rank=rank)
    width = round(d_model * (3 * d_ff - rank) / (rank + 2 * d_model))
    if width < 1:
        raise ValueError(f"a gate of rank {rank} alone outweighs a layer with D {d_model} and H {d_ff}")
    return width


def speedup(
    d_model: int,
    d_ff: float,
    sparsity: float,
    *,
    rank: int | None = None,
    lopa_d_ff: float | None = None,
    gated: bool = True,
) -> float:
    """How many times fewer multiply-adds the sparse layer needs than the standard dense one.

    With ``rank`` the sparse layer has a LoPA gate and width ``lopa_d_ff``, by default `lopa_width`.
    """
    _check_positive(lopa_d_ff=lopa_d_ff)
    if rank is not None:
        width = lopa_d_ff or lopa_width(d_model, d_ff, rank)
    elif lopa_d_ff is None:
        width = d_ff
    else:
        raise ValueError("lopa_d_ff is the width of a LoPA layer, so it needs a rank")
    sparse = multiply_adds(d_model, width, sparsity, rank=rank, gated=gated)
    return multiply_adds(d_model, d_ff, gated=gated).total / sparse.total


def _check_positive(**sizes: float | None) -> None:
    for name, size in sizes.items():
        if size is not None and not size > 0:
            raise ValueError(f"{name} must be positive; got {size}")
