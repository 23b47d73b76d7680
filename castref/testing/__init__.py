"""Test your own FFN kernel against the oracle, or your own loss against finite differences. See docs/kernels.md.

`cases` and `sizes` need Hypothesis.
"""

from typing import TYPE_CHECKING, Any

from castref.testing.bounds import TOLERANCES, Case, Tolerance, assert_matches

__all__ = ["TOLERANCES", "Case", "Tolerance", "assert_matches", "cases", "check_gradient", "sizes"]

if TYPE_CHECKING:
    from castref.testing.gradients import check_gradient
    from castref.testing.strategies import cases, sizes


def __getattr__(name: str) -> Any:
    if name == "check_gradient":
        from castref.testing import gradients

        return gradients.check_gradient
    if name in ("cases", "sizes"):
        from castref import extras

        extras.require("test")
        from castref.testing import strategies

        return getattr(strategies, name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
