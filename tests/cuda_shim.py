"""A stand-in for `castref_gpu.runtime.Runtime` that runs the same kernel source on the CPU."""

import contextlib
import ctypes
import re
import subprocess
from pathlib import Path

import numpy as np
from ml_dtypes import bfloat16

from castref_gpu.launch import KERNELS, source


class ShimRuntime:
    # Small, so that small tests still have several blocks, several warps and more than one wave.
    name, multiprocessors, max_threads, max_shared, overlap = "CPU shim", 3, 64, 40_000, True
    xp, cooperative, copy_engine = np, True, True
    bandwidth = 1e6  # so that even a tiny matrix is worth skipping in

    def __init__(self, folder):
        self._folder, self._libraries, self.bytes_copied = folder, {}, 0

    def _library(self, *key):
        if key not in self._libraries:
            code = re.sub(r"extern __shared__ .*", "", source(*key))
            kernels = re.findall(r"^KERNEL\(.*?\) (\w+)", (KERNELS / f"{key[0]}.cu").read_text(), re.MULTILINE)
            code += "".join(f"EXPORT({name})\n" for name in kernels)
            out, header = self._folder / f"{len(self._libraries)}.so", Path(__file__).parent / "gpu/shim.h"
            flags = ["-std=c++17", "-O1", "-fno-strict-aliasing", "-D_XOPEN_SOURCE=700", "-shared", "-fPIC", "-w"]
            flags.append("-U_FORTIFY_SOURCE")  # which forbids jumps between stacks
            flags.append("-fvisibility=hidden")  # or libraries would share the static arrays of inline functions
            if key[0].startswith("persistent"):
                flags += ["-DBLOCKS_TOGETHER", "-pthread"]
            subprocess.run(
                ["c++", *flags, "-include", header, "-x", "c++", "-", "-o", out], input=code.encode(), check=True
            )
            self._libraries[key] = ctypes.CDLL(str(out))
        return self._libraries[key]

    def launch(self, launch, report=None):
        assert launch.shared <= self.max_shared
        file, name = launch.kernel.split(".")
        packed, shape = launch.packed(), (ctypes.c_uint * 3)(launch.blocks, launch.threads, launch.shared)
        library = self._library(file, launch.format, launch.defines)
        size = getattr(library, f"launch_{name}")(packed, len(packed), shape, report)
        self.bytes_copied += library.bytes_copied()
        assert size == len(packed), f"{launch.kernel} takes {size} bytes of arguments, not {len(packed)}"

    def record(self, launches):
        for launch in launches:
            launch.packed()  # a real runtime also refuses wrong arguments while it records
        return lambda: [self.launch(launch) for launch in launches]

    def capture(self, work):
        return work

    def matmul(self, a, b, out, add=False):
        a, b = (x.view(bfloat16).astype(np.float32) if x.dtype == np.uint16 else x for x in (a, b))
        out = out.view(bfloat16) if out.dtype == np.uint16 else out
        out[...] = a @ b + (out if add else 0)

    def seconds(self, work):
        work()
        return 0.0

    def free_bytes(self):
        return 1 << 30

    def pinned(self, words):
        return np.zeros(words, np.int64)

    def download(self, array, pinned=False):
        return array.copy()

    def synchronise(self):
        pass

    def in_use(self):
        return contextlib.nullcontext()
