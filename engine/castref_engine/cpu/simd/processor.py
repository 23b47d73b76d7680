"""The instructions that this process can use."""

import ctypes
import sys

from llvmlite.binding import get_process_triple
from numba import config
from numba.core.codegen import get_host_cpu_features

from castref_engine.cores import sysctl

# The process's, which under emulation is not the machine's.
ARCHITECTURE = get_process_triple().partition("-")[0].replace("arm64", "aarch64")

# For each feature that LLVM does not look for: Linux's auxiliary word and its bit, macOS's name and Windows's number.
_ARM_FEATURES = {"dotprod": (16, 20, "FEAT_DotProd", 43), "i8mm": (26, 13, "FEAT_I8MM", 66)}


def features() -> str:
    """As LLVM lists them. Numba compiles for NUMBA_CPU_FEATURES if that is set, so kernels must ask for no more."""
    if config.CPU_FEATURES is not None:
        return config.CPU_FEATURES
    found = arm_features() if ARCHITECTURE == "aarch64" else []
    return ",".join(filter(None, [get_host_cpu_features(), *(f"+{name}" for name in found)]))


def arm_features() -> list[str]:
    return [name for name, signs in _ARM_FEATURES.items() if _has(*signs)]


def _has(word: int, bit: int, name: str, number: int) -> bool:
    if sys.platform == "darwin":
        return sysctl(f"hw.optional.arm.{name}") == "1"
    if sys.platform == "win32":
        return bool(ctypes.windll.kernel32.IsProcessorFeaturePresent(number))
    getauxval = getattr(ctypes.CDLL(None), "getauxval", None)
    return getauxval is not None and bool(getauxval(ctypes.c_ulong(word)) >> bit & 1)
