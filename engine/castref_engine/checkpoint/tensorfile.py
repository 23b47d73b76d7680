"""The safetensors container: a reader that fills aligned memory, and a writer that streams.

castref's own files carry checksums in their metadata, which docs/format.md specifies.
"""

import gc
import glob
import json
import math
import os
import threading
import time
import uuid
import weakref
from collections.abc import Callable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import xxhash
from safetensors import SafetensorError, safe_open

from castref_engine.errors import CastrefError
from castref_engine.memory import CACHE_LINE, aligned_zeros

DTYPES: dict[str, np.dtype] = {
    "F64": np.dtype(np.float64),
    "F32": np.dtype(np.float32),
    "F16": np.dtype(np.float16),
    "BF16": np.dtype(np.uint16),  # NumPy has no bf16, so these are its bits
    "U8": np.dtype(np.uint8),
}
_DTYPE_NAMES = {dtype: name for name, dtype in DTYPES.items()}
_DATA_ALIGNMENT = 4096
_PIECE_BYTES = 1 << 20  # read at once, and summed while they are still in a cache

Checksum = xxhash.xxh3_64  # ten times as fast as the CRC of zlib, which would slow a load
_HEADER_KEY, _TENSORS_KEY = "castref_header_checksum", "castref_checksums"

MAX_HEADER_BYTES = 100_000_000  # the library's own limit
LFS_POINTER = b"version https://git-lfs"
_RENAME_WAITS = (0.1, 0.3, 1.0)  # seconds

_OTHER_FILES = {
    LFS_POINTER: "a Git LFS pointer, not the weights; fetch them with `git lfs pull`",
    b"GGUF": "a GGUF file; give the model's safetensors folder or hub id instead",
    b"PK\x03\x04": "a pickled checkpoint, which could run code; save the model as safetensors",
}


class Layout(NamedTuple):
    dtype: np.dtype
    shape: tuple[int, ...]

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize


class TensorFile:
    """An open safetensors file. It stays readable if another file takes its name; a change in place is an error.

    Checksums, if it has them, are checked as it is read. ``cure`` is what to tell the user to do about damage.
    """

    def __init__(self, path: Path, cure: str = "download or make it again") -> None:
        self.path, self._cure = path, cure
        self._file = path.open("rb")
        self._position = threading.Lock()  # of the file, which threads share
        weakref.finalize(self, self._file.close)
        self._opened_as = self._stamp()
        start = self._file.read(32)
        try:
            with safe_open(path, "np"):  # checks the header, and every offset against the file's size
                pass
        except SafetensorError as error:
            for magic, what in _OTHER_FILES.items():
                if start.startswith(magic):
                    raise CastrefError(f"{path} is {what}") from None
            if path.stat().st_size > int.from_bytes(start[:8], "little") > MAX_HEADER_BYTES:
                raise CastrefError(f"{path} has a header over the limit of {MAX_HEADER_BYTES:,} bytes") from None
            raise CastrefError(f"{path} is cut off, damaged or not a safetensors file ({error}); {cure}") from None
        self._data_start = 8 + int.from_bytes(start[:8], "little")
        self._file.seek(8)
        header = self._file.read(self._data_start - 8)
        self._check_unchanged()
        self._entries = json.loads(header)
        self.metadata: dict[str, str] = self._entries.pop("__metadata__", None) or {}
        self._verified: set[str] = set()
        try:
            self._checksums = _stated_checksums(self.metadata, self._entries)
        except ValueError as error:
            raise self.damaged(error) from None

    def damaged(self, cause: object) -> CastrefError:
        return CastrefError(f"{self.path} is damaged ({cause}); {self._cure}")

    @property
    def names(self) -> list[str]:
        return list(self._entries)

    def layout(self, name: str) -> Layout:
        if name not in self._entries:
            raise CastrefError(f"{self.path} lacks the tensor {name}")
        entry = self._entries[name]
        if entry["dtype"] not in DTYPES:
            raise CastrefError(f"{self.path}: {name} has the unsupported type {entry['dtype']}")
        return Layout(DTYPES[entry["dtype"]], tuple(entry["shape"]))

    def read(self, name: str) -> np.ndarray:
        """A private copy, which unlike a mapping cannot fault if the file is overwritten later."""
        dtype, shape = self.layout(name)
        array = aligned_zeros(shape, dtype)
        data = _bytes_of(array)
        self._read_through(name, lambda start: data[start : start + _PIECE_BYTES])
        return array

    def read_span(self, name: str, span: slice) -> np.ndarray:
        """A slice of a flattened tensor. Its checksum is not checked: `verify` does that for the whole."""
        dtype, shape = self.layout(name)
        run = range(math.prod(shape))[span]
        array = np.empty(len(run), dtype)
        self._fill(_bytes_of(array), name, run.start * dtype.itemsize)
        return array

    def read_rows(self, name: str, rows: np.ndarray) -> np.ndarray:
        """Those rows of a matrix. The first call checks the whole matrix's checksum."""
        if name not in self._verified:
            self.verify(name)
            self._verified.add(name)
        dtype, (_, width) = self.layout(name)
        array = np.empty((len(rows), width), dtype)
        for values, row in zip(array, rows.tolist(), strict=True):
            self._fill(_bytes_of(values), name, row * values.nbytes)
        return array

    def verify(self, name: str) -> None:
        """Check a tensor's checksum, if it has one, without keeping the tensor."""
        if name in self._checksums:
            size, piece = self.layout(name).nbytes, memoryview(bytearray(_PIECE_BYTES))
            self._read_through(name, lambda start: piece[: size - start])

    def _read_through(self, name: str, place: Callable[[int], memoryview]) -> None:
        """Read a tensor in pieces and check its checksum. ``place`` gives the buffer for a piece's first byte."""
        checksum, expected = Checksum(), self._checksums.get(name)
        for start in range(0, self.layout(name).nbytes, _PIECE_BYTES):
            self._fill(piece := place(start), name, start)
            if expected is not None:
                checksum.update(piece)
        if expected not in (None, checksum.hexdigest()):
            raise self.damaged(f"the checksum of {name} is wrong")

    def _fill(self, data: memoryview, name: str, start: int) -> None:
        with self._position:
            self._file.seek(self._data_start + self._entries[name]["data_offsets"][0] + start)
            size = self._file.readinto(data)
        self._check_unchanged()  # after the read, because a write changes the file's time before its bytes
        if size != len(data):
            raise CastrefError(f"{self.path} was cut short while it was being read")

    def _stamp(self) -> tuple[int, int]:
        """The open file's size and modification time. Its ctime would also change when it is renamed or replaced."""
        status = os.fstat(self._file.fileno())
        return status.st_size, status.st_mtime_ns

    def _check_unchanged(self) -> None:
        if self._stamp() != self._opened_as:
            raise CastrefError(
                f"{self.path} was overwritten while it was being read; run again, with a copy that nothing writes to"
            )


def write_tensors(
    path: Path,
    layouts: Mapping[str, Layout],
    produce: Callable[[str], np.ndarray],
    metadata: Mapping[str, str],
    checksums: bool = True,
) -> int:
    """Write one tensor at a time beside ``path``, and rename the file when it is whole. Returns its size.

    The library's writer needs every tensor in memory at once and aligns to 8 bytes only.
    """
    # The container allows no gaps, so tensors whose size would misalign the next ones go last.
    order = sorted(layouts, key=lambda name: -math.gcd(layouts[name].nbytes, CACHE_LINE))
    entries: dict[str, Any] = {}
    offset = 0
    for name in order:
        layout = layouts[name]
        span = [offset, offset + layout.nbytes]
        entries[name] = {"dtype": _DTYPE_NAMES[layout.dtype], "shape": layout.shape, "data_offsets": span}
        offset = span[1]
    sums = dict.fromkeys(order, Checksum().hexdigest())

    def header() -> bytes:
        stated = with_checksums(metadata, entries, sums) if checksums else dict(metadata)
        text = json.dumps({"__metadata__": stated} | entries, separators=(",", ":")).encode()
        text += b" " * (-(8 + len(text)) % _DATA_ALIGNMENT)
        return len(text).to_bytes(8, "little") + text

    partial = path.with_name(f".{path.name[:100]}.{uuid.uuid4().hex[:8]}.partial")
    try:
        with partial.open("xb") as file:
            file.seek(len(header()))  # which is written last, when the checksums are known
            for name in order:
                array = produce(name)
                if (array.dtype, array.shape) != layouts[name]:
                    raise CastrefError(f"{name} is {array.dtype} {array.shape}; expected {layouts[name]}")
                data = _bytes_of(np.ascontiguousarray(array))
                sums[name] = Checksum(data).hexdigest()
                file.write(data)
            file.seek(0)
            size = file.write(header()) + offset
            file.flush()
            os.fsync(file.fileno())
        _rename(partial, path)
    except OSError as error:
        raise CastrefError(f"cannot write {path}: {error.strerror or error}") from error
    finally:
        partial.unlink(missing_ok=True)
    remove_partial_files(path)
    return size


def _rename(whole: Path, path: Path) -> None:
    """Windows refuses to replace a file that a program has open or mapped, if only a virus scanner for a moment."""
    for wait in (0, *_RENAME_WAITS):
        time.sleep(wait)
        with suppress(PermissionError):
            whole.replace(path)
            return
        gc.collect()  # the program may be this one, with a dropped model that a cycle keeps alive
    kept = whole.rename(path.with_name(f"{path.stem[:100]}.{uuid.uuid4().hex[:8]}{path.suffix}"))
    raise CastrefError(f"cannot replace {path}, which may be open in another program; the new file is kept as {kept}")


def remove_partial_files(path: Path) -> None:
    """Delete what killed writers of ``path`` left behind."""
    for partial in path.parent.glob(f".{glob.escape(path.name[:100])}.{'[0-9a-f]' * 8}.partial"):
        with suppress(OSError):
            partial.unlink()


def _bytes_of(array: np.ndarray) -> memoryview:
    return array.reshape(-1).view(np.uint8).data


def with_checksums(metadata: Mapping[str, str], entries: Mapping[str, Any], sums: Mapping[str, str]) -> dict[str, str]:
    """The metadata, with the checksums of the tensors and of the header that has these entries."""
    sealed = {**metadata, _TENSORS_KEY: " ".join(sums[name] for name in sorted(entries))}
    return sealed | {_HEADER_KEY: _header_checksum(sealed, entries)}


def _stated_checksums(metadata: Mapping[str, str], entries: Mapping[str, Any]) -> dict[str, str]:
    """Each tensor's checksum, or none for a file without them. Raises ValueError if the header is damaged."""
    if _HEADER_KEY not in metadata and _TENSORS_KEY not in metadata:  # no flipped bit hides both
        return {}
    if metadata.get(_HEADER_KEY) != _header_checksum(metadata, entries):
        raise ValueError("the checksum of its header is wrong")
    return dict(zip(sorted(entries), metadata.get(_TENSORS_KEY, "").split(), strict=True))


def _header_checksum(metadata: Mapping[str, str], entries: Mapping[str, Any]) -> str:
    """It leaves out the order and the offsets, so that another program may save the same tensors again."""
    layouts = {name: [entry["dtype"], entry["shape"]] for name, entry in entries.items()}
    others = {key: value for key, value in metadata.items() if key != _HEADER_KEY}
    return Checksum(json.dumps([others, layouts], sort_keys=True).encode()).hexdigest()
