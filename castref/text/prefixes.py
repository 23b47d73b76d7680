"""The common prefix of two sequences."""

from collections.abc import Sequence


def shared_length(a: Sequence[object], b: Sequence[object]) -> int:
    """The number of tokens or characters that both start with."""
    return next((i for i, (x, y) in enumerate(zip(a, b, strict=False)) if x != y), min(len(a), len(b)))
