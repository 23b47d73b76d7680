"""Packs named values into the structs that kernels take. The layouts are read from the kernels' own source."""

import re
import struct
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np

Array = Any  # on the device
Fields = Mapping[str, Any]  # a struct's values by name; that of a nested struct is a mapping too

POINTER, INTEGER, DOUBLE = "an array or None", "an integer", "a float"  # the kinds of field, as errors name them
_NUMBER_TYPES = {"i64": INTEGER, "INT": INTEGER, "double": DOUBLE}
_INTEGERS = (int, np.integer)


def address(array: Array) -> int:
    """Where a NumPy or CuPy array starts."""
    return array.ctypes.data if isinstance(array, np.ndarray) else array.data.ptr


class FlatField(NamedTuple):
    """A field as the compiler may know it: a size, a float or a null pointer is constant."""

    path: str
    constant: str | None  # in C
    is_pointer: bool = False

    @property
    def fact(self) -> str:
        """The C statement that tells the compiler, if there is anything to tell."""
        if self.constant is not None:
            return f"{self.path} = {self.constant};"
        return f"__builtin_assume({self.path} != nullptr);" if self.is_pointer else ""


class Record:
    """The layout of one C struct. Every pointer and number in it takes one word of 8 bytes."""

    def __init__(self, name: str, code: str) -> None:
        """Read ``struct name`` from ``code``. It must declare one field a line, before any method."""
        found = re.search(rf"\bstruct {name} {{\n(.*?)^(?:}};|\s*INLINE )", code, re.DOTALL | re.MULTILINE)
        if not found:
            raise ValueError(f"the source has no struct {name}")
        self.name = name
        self.kinds: dict[str, str | Record] = {}
        self._sizes: set[str] = set()  # the fields declared as INT
        for line in found[1].splitlines():
            if declaration := line.partition("//")[0].strip():
                self._add_field(declaration, code)
        self._codes: str = "".join(
            kind._codes if isinstance(kind, Record) else "d" if kind == DOUBLE else "q" for kind in self.kinds.values()
        )
        self.words = len(self._codes)

    @property
    def dtype(self) -> np.dtype:
        """For an array of a struct that nests no other."""
        return np.dtype(list(zip(self.kinds, self._codes, strict=True)))

    def _add_field(self, declaration: str, code: str) -> None:
        parts = re.fullmatch(r"([\w *]+) (\w+);", declaration)
        if not parts:
            raise ValueError(f"struct {self.name} must declare one field a line; got `{declaration}`")
        c_type, field = parts.groups()
        if c_type.endswith("*"):
            self.kinds[field] = POINTER
        elif c_type in _NUMBER_TYPES:
            self.kinds[field] = _NUMBER_TYPES[c_type]
            if c_type == "INT":
                self._sizes.add(field)
        elif f"struct {c_type} {{" in code:
            self.kinds[field] = Record(c_type, code)
        else:
            raise ValueError(f"{self.name}.{field} must be a pointer, i64, INT, double or struct; got {c_type}")

    def pack(self, values: Fields, user: str) -> bytes:
        """The struct's bytes. A wrong name or kind raises a TypeError that names ``user``, the kernel that reads it."""
        words: list[Any] = []
        self._collect(values, words, user, "")
        return struct.pack(self._codes, *words)

    def flat_fields(self, values: Fields, path: str) -> Iterator[FlatField]:
        """Each word of the struct at ``path``, in order."""
        for name, kind in self.kinds.items():
            own, value = f"{path}.{name}", values[name]
            if isinstance(kind, Record):
                yield from kind.flat_fields(value, own)
            elif kind is POINTER:
                yield FlatField(own, "nullptr" if value is None else None, is_pointer=True)
            elif kind is DOUBLE:
                yield FlatField(own, value.hex())
            else:  # a batch's size stays open, or each would compile kernels of its own
                known = name in self._sizes and (name != "tokens" or value == 1)
                yield FlatField(own, str(int(value)) if known else None)

    def _collect(self, values: Fields, words: list[Any], user: str, path: str) -> None:
        if values.keys() != self.kinds.keys():
            faults = [f"field `{path}{name}` is missing" for name in self.kinds if name not in values]
            faults += [f"struct {self.name} has no field `{path}{name}`" for name in values if name not in self.kinds]
            raise TypeError(f"{user}: {'; '.join(faults)}")
        for name, kind in self.kinds.items():
            value = values[name]
            if kind is POINTER and (pointer := _pointer(value)) is not None:
                words.append(pointer)
            elif (kind is INTEGER and isinstance(value, _INTEGERS)) or (kind is DOUBLE and isinstance(value, float)):
                words.append(value)
            elif isinstance(kind, Record) and isinstance(value, Mapping):
                kind._collect(value, words, user, f"{path}{name}.")
            else:
                wanted = f"the fields of struct {kind.name} by name" if isinstance(kind, Record) else kind
                raise TypeError(f"{user}: field `{path}{name}` takes {wanted}; got {type(value).__name__}")


def _pointer(value: Any) -> int | None:
    """The word for a pointer field, or None if the value cannot be a pointer."""
    if value is None:
        return 0
    try:
        return address(value)
    except AttributeError:
        return None
