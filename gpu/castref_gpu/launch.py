"""A kernel launch as plain data, and the source that it names."""

import functools
import re
from pathlib import Path
from typing import NamedTuple

from castref_gpu.records import Array, Fields, Record

KERNELS = Path(__file__).parent / "kernels"
ANY_FORMAT = 0  # for a kernel that reads no weight matrix
THREADS = 512

Defines = tuple[tuple[str, int | str], ...]


class Counts(NamedTuple):
    """What a token tallies, as `Count` of common.cuh."""

    dead: int
    up_rows: int  # or in a graded model, the weights that were read, each times its depth
    down_rows: int
    routed: int
    spared: int
    bytes_read: int


COUNTS = len(Counts._fields)


class Launch(NamedTuple):
    kernel: str  # "file.function"
    format: int  # the `Layout.code` that the file is compiled for
    blocks: int
    threads: int
    arguments: Fields  # every field of the struct that the kernel takes, by name
    shared: int = 0  # bytes
    stage: str = ""  # what its time is reported under
    defines: Defines = ()  # the file's other macros
    overlaps: bool = True  # false makes it, and so all later ones, start only when all earlier ones have ended
    cooperative: bool = False  # whether all its blocks must be on the card at once
    # For the persistent kernel:
    beside_ring: int = 0  # the bytes of shared memory that it needs as a stage
    sent: tuple[Array, ...] = ()  # the buffers that it sends to later stages
    inner_stages: tuple[str, ...] = ()  # in place of `stage`: one for each of its own readings of the clock

    def packed(self) -> bytes:
        """The bytes of the kernel's struct. Arguments that do not match it raise a TypeError."""
        return kernel_record(self.kernel).pack(self.arguments, self.kernel)

    def specialised(self) -> "Launch":
        """The launch of a kernel that is compiled for these sizes, and without the parts that it leaves unused."""
        facts = [field.fact for field in kernel_record(self.kernel).flat_fields(self.arguments, "p")]
        return self._replace(defines=(*self.defines, ("KNOWN_FIELDS", " ".join(facts))))


@functools.cache
def kernel_record(kernel: str) -> Record:
    """The layout of the struct that "file.function" takes. It is the same for every format."""
    file, function = kernel.split(".")
    code = source(file, ANY_FORMAT)
    signature = re.search(rf"^KERNEL\(.*?\) {function}\((\w+)", code, re.MULTILINE)
    if not signature:
        raise ValueError(f"{file}.cu has no kernel {function}")
    return Record(signature[1], code)


@functools.cache
def common_record(name: str) -> Record:
    """The layout of a struct of common.cuh."""
    return Record(name, (KERNELS / "common.cuh").read_text("utf-8"))


def source(file: str, format: int, defines: Defines = ()) -> str:
    """A kernel file with its headers written out, so that CuPy's cache sees a change in any of them."""
    seen = set()

    def expand(name: str) -> str:
        if name in seen:
            return ""
        seen.add(name)
        text = (KERNELS / name).read_text("utf-8").replace("#pragma once\n", "")
        return re.sub(r'#include "(.+)"', lambda match: expand(match[1]), text)

    return "".join(f"#define {name} {value}\n" for name, value in (("FORMAT", format), *defines)) + expand(f"{file}.cu")
