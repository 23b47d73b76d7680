"""A kernel launch as plain data, and the source that it names."""

import re
import struct
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

Array = Any  # on the device

KERNELS = Path(__file__).parent / "kernels"
BITS = {"f32": 32, "bf16": 16, "int8": 8, "int4": 4}


class Launch(NamedTuple):
    kernel: str  # "file.function"
    bits: int  # the BITS that the file is compiled with
    blocks: int
    threads: int
    arguments: tuple[Any, ...]  # the fields of its struct: arrays, None, numbers and tuples of these
    shared: int = 0  # bytes
    stage: str = ""  # what its time is reported under
    # The percentage of a multiprocessor's memory to keep as shared while launches overlap. The rest is the L1 cache,
    # which holds the loads in flight. Left to the driver, the split costs a LoPA model a tenth of its speed.
    carve_out: int = 58
    overlaps: bool = True  # false makes it, and so all later ones, start only when all earlier ones have ended

    def packed(self) -> bytes:
        return b"".join(_words(self.arguments))


def address(array: Array) -> int:
    return array.ctypes.data if isinstance(array, np.ndarray) else array.data.ptr


def _words(fields: tuple[Any, ...]) -> Iterator[bytes]:
    for field in fields:
        if isinstance(field, tuple):
            yield from _words(field)
        elif isinstance(field, float):
            yield struct.pack("d", field)
        elif field is None or isinstance(field, int | np.integer):
            yield struct.pack("q", field or 0)
        else:
            yield struct.pack("q", address(field))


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
