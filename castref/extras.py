"""Optional dependencies."""

from importlib import import_module

from castref_engine.errors import CastrefError

_MODULES = {
    "serve": ("starlette", "uvicorn"),
    "plot": ("matplotlib",),
    "eval": ("lm_eval",),
    "test": ("hypothesis",),
    "mpi": ("mpi4py.MPI",),
}


def require(extra: str) -> None:
    for module in _MODULES[extra]:
        try:
            import_module(module)
        except (ImportError, RuntimeError) as error:  # mpi4py raises the second if it finds no MPI
            raise CastrefError(f"this needs {module} ({error!s:.100}); run `pip install 'castref[{extra}]'`") from None
