"""Cast a language model so that it skips weights, and decode it without reading them."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from castref.version import __version__ as __version__

__all__ = [
    "CastrefError",
    "CastrefWarning",
    "Model",
    "Recipe",
    "cast",
    "convert",
    "evaluate",
    "export",
    "inspect",
    "load",
    "pretrain",
]

if TYPE_CHECKING:
    from castref.analysis.inspection import inspect
    from castref.analysis.nll import evaluate
    from castref.casting.pipeline import cast
    from castref.conversion import convert
    from castref.interop.export import export
    from castref.model import Model, load
    from castref.train.pretraining import pretrain
    from castref.train.recipes import Recipe
    from castref_engine.errors import CastrefError, CastrefWarning

# Imported on first use, so that the oracle needs NumPy alone and decoding does not wait for the trainer.
_HOMES = {
    "CastrefError": "castref_engine.errors",
    "CastrefWarning": "castref_engine.errors",
    "Model": "castref.model",
    "Recipe": "castref.train.recipes",
    "cast": "castref.casting.pipeline",
    "convert": "castref.conversion",
    "evaluate": "castref.analysis.nll",
    "export": "castref.interop.export",
    "inspect": "castref.analysis.inspection",
    "load": "castref.model",
    "pretrain": "castref.train.pretraining",
}
_ORACLES = ("ffn", "flops", "moe", "reference")


def __getattr__(name: str) -> Any:
    if name in _ORACLES:
        return import_module(f"castref.{name}")
    if name in _HOMES:
        return getattr(import_module(_HOMES[name]), name)
    raise AttributeError(f"module 'castref' has no attribute {name!r}")


def __dir__() -> list[str]:
    return [*__all__, *_ORACLES]
