"""Every CUDA kernel compiles with NVRTC, the compiler that CuPy uses. It needs no GPU."""

import ctypes
from importlib.metadata import files

import pytest

from castref_gpu.launch import BITS, KERNELS, source


@pytest.fixture(scope="module")
def nvrtc():
    libraries = {file.name: str(file.locate()) for file in files("nvidia-cuda-nvrtc") if ".alt." not in file.name}
    for prefix in ("libnvrtc-builtins.so", "libnvrtc.so"):
        library = ctypes.CDLL(next(path for name, path in libraries.items() if name.startswith(prefix)))
    return library


@pytest.mark.parametrize("architecture", ["sm_80", "sm_90"])
@pytest.mark.parametrize("file", sorted(path.stem for path in KERNELS.glob("*.cu")))
def test_compiles_without_warnings(nvrtc, file, architecture):
    by_format = "formats.cuh" in (text := (KERNELS / f"{file}.cu").read_text()) or "matvec.cuh" in text
    for bits in [32, 16] if file == "attention" else BITS.values() if by_format else [32]:
        program, log = ctypes.c_void_p(), ctypes.create_string_buffer(1 << 20)
        assert nvrtc.nvrtcCreateProgram(ctypes.byref(program), source(file, bits).encode(), None, 0, None, None) == 0
        options = (ctypes.c_char_p * 2)(b"--std=c++17", f"--gpu-architecture={architecture}".encode())
        status = nvrtc.nvrtcCompileProgram(program, len(options), options)
        nvrtc.nvrtcGetProgramLog(program, log)
        assert (status, log.value.decode()) == (0, "")
