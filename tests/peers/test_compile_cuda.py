"""Every CUDA kernel compiles with NVRTC, the compiler that CuPy uses. It needs no GPU."""

import ctypes
import itertools
import re
from importlib.metadata import files
from types import SimpleNamespace

import pytest

from castref_gpu.launch import BITS, KERNELS, kernel_record, source
from castref_gpu.tiling import Tiling


@pytest.fixture(scope="module")
def nvrtc():
    libraries = {file.name: str(file.locate()) for file in files("nvidia-cuda-nvrtc") if ".alt." not in file.name}
    for prefix in ("libnvrtc-builtins.so", "libnvrtc.so"):
        library = ctypes.CDLL(next(path for name, path in libraries.items() if name.startswith(prefix)))
    return library


def size_checks(file, text):
    """C++ that compiles only if each kernel's struct is as large as the record that Python packs for it."""
    return "".join(
        f'static_assert(sizeof({struct}) == {8 * kernel_record(f"{file}.{name}").words}, "{name}");\n'
        for name, struct in re.findall(r"^KERNEL\(.*?\) (\w+)\((.+?) p\)", text, re.MULTILINE)
    )


def defines_of(file, text, bits, tokens):
    if kernel := re.search(r"^KERNEL\(BOUND, 1\) (\w+)", text, re.MULTILINE):
        card = Tiling(SimpleNamespace(max_shared=227_000, max_threads=1024))
        return card.launch(f"{file}.{kernel[1]}", bits, tokens, 1, {}, 0).defines
    return (("WIDTH", 128),)


@pytest.mark.parametrize("architecture", ["sm_80", "sm_90"])
@pytest.mark.parametrize("file", sorted(path.stem for path in KERNELS.glob("*.cu")))
def test_compiles_without_warnings(nvrtc, file, architecture):
    text, whole = (KERNELS / f"{file}.cu").read_text(), source(file, 32)
    formats = [32, 16] if file == "attention" else BITS.values() if "struct Matrix" in whole else [32]
    for bits, tokens in itertools.product(formats, [1, 8] if "TOKENS" in whole else [1]):
        code = source(file, bits, defines_of(file, text, bits, tokens)) + size_checks(file, text)
        program, log = ctypes.c_void_p(), ctypes.create_string_buffer(1 << 20)
        assert nvrtc.nvrtcCreateProgram(ctypes.byref(program), code.encode(), None, 0, None, None) == 0
        options = (ctypes.c_char_p * 2)(b"--std=c++17", f"--gpu-architecture={architecture}".encode())
        status = nvrtc.nvrtcCompileProgram(program, len(options), options)
        nvrtc.nvrtcGetProgramLog(program, log)
        assert (status, log.value.decode()) == (0, "")
