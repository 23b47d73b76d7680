"""Optional dependencies."""

from importlib import import_module

from castref_engine.errors import CastrefError

_MODULES = {
    "arrow": ("pyarrow.parquet",),
    "serve": ("starlette", "uvicorn", "llguidance", "prometheus_client", "pydantic", "referencing"),
    "plot": ("matplotlib",),
    "eval": ("lm_eval",),
    "test": ("hypothesis",),
    "mpi": ("mpi4py.MPI",),
}


def require(extra: str, *only: str) -> None:
    """Check that an extra's modules can be imported, or ``only`` those named."""
    for module in only or _MODULES[extra]:
        try:
            import_module(module)
        except (ImportError, RuntimeError) as error:  # mpi4py raises the second if it finds no MPI
            # castref is on no index, so its bare name would install whatever a stranger has published there.
            raise CastrefError(
                f"this needs {module} ({error!s:.100}); run `pip install '.[{extra}]'` in castref's checkout, "
                f"or `pip install 'castref[{extra}] @ git+URL'` with its repository's URL"
            ) from None
