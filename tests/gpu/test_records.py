"""Launch arguments are packed by name, and refused unless they match the kernel's struct."""

import re
import struct
from types import SimpleNamespace

import numpy as np
import pytest

from castref_gpu.launch import ANY_FORMAT, Launch, common_record, kernel_record
from castref_gpu.records import Record

HOST = np.zeros(4, np.float32)
DEVICE = SimpleNamespace(data=SimpleNamespace(ptr=1 << 46))  # as CuPy gives an array's address
X = {"eps": 0.5, "tokens": 1, "stride": 32, "size": np.int64(4), "gain": None, "values": HOST}
WEIGHTS = {"data": DEVICE, "stride": 128, "rows": 3, "columns": 32, "row_bytes": 16}
GOOD = {"ring_rows": 5, "block_rows": 2, "out_stride": -1, "out": HOST[1:], "residual": HOST, "bias": None}
GOOD |= {"warps": {"down": 8, "across": 2}, "gated": None, "gated_stride": 7, "weights": WEIGHTS, "x": X}


def pack(arguments):
    return Launch("output_major_gemv.gemv", ANY_FORMAT, 1, 32, arguments).packed()


def test_fields_take_the_order_of_the_struct():
    words = struct.unpack("5qd15q", pack(GOOD))
    x, weights = (HOST.ctypes.data, 0, 4, 32, 1, 0.5), (1 << 46, 128, 3, 32, 16)
    assert words == (*x, *weights, 2, 8, 0, HOST.ctypes.data, HOST.ctypes.data + 4, -1, 0, 7, 2, 5)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({name: value for name, value in GOOD.items() if name != "bias"}, "field `bias` is missing"),
        (GOOD | {"biass": None}, "struct OutputMajor has no field `biass`"),
        (GOOD | {"x": {name: X[name] for name in X if name != "eps"}}, "field `x.eps` is missing"),
        (GOOD | {"out": 64}, "field `out` takes an array or None; got int"),
        (GOOD | {"out": np.float32(1)}, "field `out` takes an array or None; got float32"),
        (GOOD | {"block_rows": 2.0}, "field `block_rows` takes an integer; got float"),
        (GOOD | {"block_rows": None}, "field `block_rows` takes an integer; got NoneType"),
        (GOOD | {"block_rows": HOST}, "field `block_rows` takes an integer; got ndarray"),
        (GOOD | {"x": X | {"eps": 0}}, "field `x.eps` takes a float; got int"),
        (GOOD | {"weights": (DEVICE, 128, 3, 32)}, "field `weights` takes the fields of struct Matrix by name"),
    ],
)
def test_a_mismatch_names_the_kernel_and_the_field(arguments, message):
    with pytest.raises(TypeError, match=re.escape(f"output_major_gemv.gemv: {message}")):
        pack(arguments)


def test_a_request_is_checked_too():
    with pytest.raises(TypeError, match="field `top_p` is missing"):
        common_record("Request").pack({"top_k": 0}, "begin.begin")


def test_an_unknown_kernel_is_refused():
    with pytest.raises(ValueError, match="has no kernel absent"):
        kernel_record("ffn.absent")


@pytest.mark.parametrize(
    ("line", "message"),
    [("i64 a, b;", "one field a line"), ("i64 a[2];", "one field a line"), ("float a;", "Odd.a must be a pointer")],
)
def test_a_struct_that_is_not_one_word_a_line_is_refused(line, message):
    with pytest.raises(ValueError, match=message):
        Record("Odd", f"struct Odd {{\n    {line}\n}};\n")
