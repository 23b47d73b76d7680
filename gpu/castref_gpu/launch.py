"""A kernel launch as plain data, and the source that it names."""

import functools
import re
from pathlib import Path
from typing import NamedTuple

from castref_gpu.records import Fields, Record

KERNELS = Path(__file__).parent / "kernels"
BITS = {"f32": 32, "bf16": 16, "int8": 8, "int5": 8, "int4": 4}  # on the device, where int5 becomes int8
THREADS = 512


class Launch(NamedTuple):
    kernel: str  # "file.function"
    bits: int  # the BITS that the file is compiled with
    blocks: int
    threads: int
    arguments: Fields  # every field of the struct that the kernel takes, by name
    shared: int = 0  # bytes
    stage: str = ""  # what its time is reported under
    # The percentage of a multiprocessor's memory to keep as shared while launches overlap. The rest is the L1 cache,
    # which holds the loads in flight. Left to the driver, the split costs a LoPA model a tenth of its speed.
    carve_out: int = 58
    overlaps: bool = True  # false makes it, and so all later ones, start only when all earlier ones have ended

    def packed(self) -> bytes:
        """The bytes of the kernel's struct. Arguments that do not match it raise a TypeError."""
        return kernel_record(self.kernel).pack(self.arguments, self.kernel)


@functools.cache
def kernel_record(kernel: str) -> Record:
    """The layout of the struct that "file.function" takes. It is the same for every BITS."""
    file, function = kernel.split(".")
    code = source(file, 32)
    signature = re.search(rf"^KERNEL\(.*?\) {function}\((\w+)", code, re.MULTILINE)
    if not signature:
        raise ValueError(f"{file}.cu has no kernel {function}")
    return Record(signature[1], code)


@functools.cache
def request_record() -> Record:
    """The layout of `Request` in common.cuh."""
    return Record("Request", (KERNELS / "common.cuh").read_text("utf-8"))


def source(file: str, bits: int) -> str:
    """A kernel file with its headers written out, so that CuPy's cache sees a change in any of them."""
    seen = set()

    def expand(name: str) -> str:
        if name in seen:
            return ""
        seen.add(name)
        text = (KERNELS / name).read_text("utf-8").replace("#pragma once\n", "")
        return re.sub(r'#include "(.+)"', lambda match: expand(match[1]), text)

    return f"#define BITS {bits}\n{expand(f'{file}.cu')}"
