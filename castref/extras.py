"""Optional dependencies."""

from importlib import import_module

from castref_engine.errors import CastrefError

_MODULES = {"serve": ("starlette", "uvicorn"), "plot": ("matplotlib",), "eval": ("lm_eval",), "test": ("hypothesis",)}


def require(extra: str) -> None:
    for module in _MODULES[extra]:
        try:
            import_module(module)
        except ImportError as error:
            raise CastrefError(f"this needs {module} ({error}); run `pip install 'castref[{extra}]'`") from None
