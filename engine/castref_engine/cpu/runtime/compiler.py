"""Compiles kernels to C functions, and keeps them on disk between runs."""

import functools
import hashlib
import sys
import threading
import types
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

import numba
from numba.core.caching import FunctionCache
from numba.core.ccallback import CFunc

from castref_engine.cpu.simd.target import HOST

_CONSTANTS = (
    "checkpoint/formats.py",
    "checkpoint/graded.py",
    "config.py",
    "features.py",
    "kvcache.py",
    "memory.py",
)  # that kernels compile in
_EVERY_START = "this happens at every start; set NUMBA_CACHE_DIR to a writable folder to keep them"
_compiled: dict[tuple[Any, ...], CFunc] = {}
_lock = threading.Lock()


def compile_kernel(function: Callable[..., None], *arguments: numba.types.Type, variant: str = "") -> CFunc:
    """``function`` as a C function of these types. ``variant`` names the constants that it closes over."""
    key = (function.__code__, variant, arguments)
    with _lock:
        if key not in _compiled:
            _compiled[key] = _compile(function, arguments, variant)
        return _compiled[key]


def _compile(function: Any, arguments: tuple[numba.types.Type, ...], variant: str) -> CFunc:
    # Numba names its cache files after the function, and would not notice a change in another file.
    name = "_".join([function.__name__, variant, HOST.name.replace("-", "_"), _sources_digest()])
    renamed = types.FunctionType(function.__code__, function.__globals__, name, None, function.__closure__)
    renamed.__qualname__ = name
    options = {"error_model": "numpy", "_nrt": False}
    kernel = CFunc(renamed, (arguments, numba.void), locals={}, options=options)
    try:
        kernel._cache = _ForgivingCache(renamed)
    except RuntimeError:  # no folder can be written
        _announce(_EVERY_START)
    with numba.core.event.install_listener("numba:run_pass", _Announcer()):
        kernel.compile()
    return kernel


class _ForgivingCache(FunctionCache):
    """Numba's cache, in which a damaged file or a full disk costs a compilation and no more."""

    def load_overload(self, signature: Any, context: Any) -> Any:
        try:
            return super().load_overload(signature, context)
        except Exception:  # unpickling damaged bytes can raise anything
            _announce(f"a file in {self.cache_path} cannot be read, and is made again")
            with suppress(OSError):
                self.flush()  # saving reads the index, which may be the damaged file
            return None

    def save_overload(self, signature: Any, compiled: Any) -> None:
        try:
            super().save_overload(signature, compiled)
        except Exception as error:  # also that of a damaged index which could not be replaced
            if not _unsaved.is_set():
                _unsaved.set()
                print(f"castref: cannot keep kernels in {self.cache_path} ({error}); {_EVERY_START}", file=sys.stderr)


class _Announcer(numba.core.event.Listener):
    """Tells the user that kernels are compiling. Numba runs compiler passes only for what is not cached on disk."""

    def on_start(self, event: Any) -> None:
        _announce("this happens once for each weight format, and takes under a minute")

    def on_end(self, event: Any) -> None:
        pass


_announced, _unsaved = threading.Event(), threading.Event()


def _announce(detail: str) -> None:
    if not _announced.is_set():
        _announced.set()
        print(f"castref: compiling kernels for this processor; {detail}", file=sys.stderr, flush=True)


@functools.cache
def _sources_digest() -> str:
    engine = Path(__file__).parents[2]
    files = [*sorted(engine.glob("cpu/*/*.py")), *(engine / name for name in _CONSTANTS)]
    return hashlib.sha256(b"".join(file.read_bytes() for file in files)).hexdigest()[:12]
