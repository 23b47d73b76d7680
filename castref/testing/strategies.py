"""Hypothesis strategies for feed-forward layers."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from hypothesis import strategies as st

from castref import ffn
from castref.testing.bounds import Case
from castref_engine.checkpoint.formats import BF16
from castref_engine.errors import check_choice

_ROUNDERS = {
    "f32": lambda values: values.astype(np.float32),
    "f16": lambda values: values.astype(np.float16).astype(np.float32),
    "bf16": BF16.round_activations,
}
_DEPTH_ERRORS = np.array([0.34, 0.1, 0.027])[:, None, None]  # of 2, 4 and 6 bits, as shares of the weights' size
_SITES = {"X": "input_threshold", "G": "activation_threshold", "P": "product_threshold"}


def sizes(largest: int, multiple: int = 1) -> st.SearchStrategy[int]:
    """Any multiple up to ``largest``, and often one at the edge of a vector or a block."""
    most = max(1, largest // multiple)
    edges = [edge + off for edge in (2, 16, 32, 64, 128, 256) for off in (-1, 0, 1) if edge + off <= most]
    return (st.integers(1, most) | st.sampled_from(edges)).map(lambda count: count * multiple)


@st.composite
def cases(
    draw: st.DrawFn,
    *,
    dtype: str = "f32",
    gates: Sequence[str] = ("standard",),
    activations: Sequence[str] = ("rs+",),
    up_activations: Sequence[str | None] = (None,),
    thresholds: bool = True,
    max_tokens: int = 4,
    max_size: int = 300,
    multiple: int = 1,
    sites: Sequence[str] = (),
    graded: Sequence[str] = (),
) -> Case:
    """Layers from all live to all dead, as float32 arrays whose values ``dtype`` holds exactly.

    D and H are multiples of ``multiple``. Without ``thresholds`` every threshold is 0, as in the paper.
    ``sites`` names those of "X", "G" and "P" that get thresholds too. ``graded`` names those of "gate" (or LoPA's
    v), "up" and "down" that are a `castref.ffn.GradedMatrix`, with entries from all at depth 3 to all at depth 0.
    """
    for site in sites:
        check_choice("site", site, _SITES)
    for name in graded:
        check_choice("graded matrix", name, ("gate", "up", "down"))
    check_choice("dtype", dtype, _ROUNDERS)
    check_choice("gate", kind := draw(st.sampled_from(gates)), ("standard", "lopa"))
    d_model = draw(sizes(max_size, multiple))
    d_ff = draw(sizes(max_size, multiple))
    tokens = draw(st.integers(1, max_tokens))
    activation, up_activation = draw(st.sampled_from(activations)), draw(st.sampled_from(up_activations))
    random, rounded = np.random.default_rng(draw(st.integers(0, 2**32))), _ROUNDERS[dtype]

    def matrix(rows: int, columns: int) -> np.ndarray:
        return rounded(random.standard_normal((rows, columns)) / np.sqrt(columns))

    x, threshold = rounded(random.standard_normal((tokens, d_model))), np.zeros(d_ff, np.float32)
    gate: np.ndarray | ffn.LoPAGate = matrix(d_ff, d_model)
    if kind == "lopa":
        rank = draw(sizes(40))
        gate = ffn.LoPAGate(matrix(d_ff, rank), matrix(rank, d_model), rounded(random.uniform(0.5, 1.5, rank)))
    elif sign := draw(st.sampled_from([0, 0, 0, 0, 1, -1])):  # at a threshold of 0, all live or all dead
        x, gate = np.abs(x), sign * np.abs(matrix(d_ff, d_model))
    if thresholds and activation in ("relu", "rs+", "rg+"):
        threshold = rounded(draw(st.sampled_from([0, 0.5, 1.3, 2.5, 100])) * random.uniform(0.8, 1.2, d_ff))
    up, down = matrix(d_ff, d_model), matrix(d_model, d_ff)

    def grade(name: str, weights: Any, entries: int, size: float) -> Any:
        """``size`` is that of a usual entry."""
        if name not in graded:
            return weights
        noise = _DEPTH_ERRORS * random.standard_normal((3, *weights.shape)) / np.sqrt(weights.shape[1])
        steps = draw(st.sampled_from([1, 0.3, 3, 0, 1000])) * size * random.random((3, entries))
        return ffn.GradedMatrix(rounded(weights + noise), rounded(np.cumsum(steps, axis=0)))

    first = grade("gate", gate.v if isinstance(gate, ffn.LoPAGate) else gate, d_model, 1)
    gate = replace(gate, v=first) if isinstance(gate, ffn.LoPAGate) else first
    case = Case(
        x, gate, grade("up", up, d_ff, 0.5), grade("down", down, d_ff, 0.3), threshold, activation, up_activation
    )
    at_sites: dict[str, Any] = {}
    for site in sites:
        size = draw(st.sampled_from([0.3, 0.1, 1, 0, 100]))
        at_sites[_SITES[site]] = rounded(size * random.uniform(0.5, 1.5, d_model if site == "X" else d_ff))
    return replace(case, **at_sites)
