"""Every CUDA kernel compiles with NVRTC, the compiler that CuPy uses. It needs no GPU."""

import ctypes
import itertools
import re
from importlib.metadata import files

import numpy as np
import pytest

import tiny
from castref_engine.checkpoint.formats import BF16, F32
from castref_gpu.decoder import CudaDecoder
from castref_gpu.formats import LAYOUTS
from castref_gpu.launch import ANY_FORMAT, KERNELS, kernel_record, source
from castref_gpu.tiling import Tiling
from cuda_shim import ShimRuntime

ARCHITECTURES = ["sm_80", "sm_90"]


class Card(ShimRuntime):
    """It has an H200's sizes, and only notes the launches of the last graph."""

    multiprocessors, max_threads, max_shared = 132, 1024, 227_000

    def __init__(self):
        self.launches = []

    def record(self, launches):
        self.launches = launches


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


def defines_of(file, text, layout, tokens):
    if kernel := re.search(r"^KERNEL\(BOUND, 1\) (\w+)", text, re.MULTILINE):
        return Tiling(Card()).launch(f"{file}.{kernel[1]}", layout, tokens, 1, {}, 0).defines
    if file.endswith("attention"):
        return (("WIDTH", 128), ("CACHE_BITS", layout.format.bits), ("THREADS", 128))
    return (("TOKENS", tokens), ("THREADS", 512)) if file == "partials" else ()


def complaints(nvrtc, file, format, defines, architecture, checks=""):
    code = source(file, format, defines) + size_checks(file, (KERNELS / f"{file}.cu").read_text()) + checks
    program, log = ctypes.c_void_p(), ctypes.create_string_buffer(1 << 20)
    assert nvrtc.nvrtcCreateProgram(ctypes.byref(program), code.encode(), None, 0, None, None) == 0
    options = (ctypes.c_char_p * 2)(b"--std=c++17", f"--gpu-architecture={architecture}".encode())
    status = nvrtc.nvrtcCompileProgram(program, len(options), options)
    nvrtc.nvrtcGetProgramLog(program, log)
    return status, log.value.decode()


@pytest.mark.parametrize("architecture", ARCHITECTURES)
@pytest.mark.parametrize("file", sorted({path.stem for path in KERNELS.glob("*.cu")} - {"persistent"}))
def test_compiles_without_warnings(nvrtc, file, architecture):
    text, whole = (KERNELS / f"{file}.cu").read_text(), source(file, ANY_FORMAT)
    formats = [F32, BF16] if file == "attention" else LAYOUTS if "struct Matrix" in whole else [F32]
    for layout, tokens in itertools.product(map(LAYOUTS.get, formats), [1, 8] if "TOKENS" in whole else [1]):
        assert complaints(nvrtc, file, layout.code, defines_of(file, text, layout, tokens), architecture) == (0, "")


@pytest.mark.parametrize("layout", LAYOUTS.values(), ids=lambda layout: layout.format.name)
def test_the_table_of_layouts_agrees_with_the_kernels(nvrtc, layout):
    names = ("strip_columns", "strips_together", "strip_bytes", "skew")
    facts = [
        f"FORMAT == {layout.format.name.upper()}",
        *(f"{name.upper()} == {getattr(layout, name)}" for name in names),
    ]
    facts.append(f"sizeof(Operand) == {np.dtype(layout.operand).itemsize}")
    checks = "".join(f"static_assert({fact});\n" for fact in facts)
    assert complaints(nvrtc, "prefill", layout.code, (), ARCHITECTURES[0], checks) == (0, "")


@pytest.mark.parametrize("architecture", ARCHITECTURES)
@pytest.mark.parametrize(("make", "dtype"), [(tiny.config, "f32"), (tiny.light_config, "int4")])
def test_the_persistent_kernel_compiles_without_warnings(nvrtc, make, dtype, architecture):
    CudaDecoder(tiny.checkpoint(make(n_layers=4, d_model=68), dtype), runtime=(card := Card()))
    (launch,) = (each for each in card.launches if each.kernel == "persistent.run_layers")
    assert complaints(nvrtc, "persistent", launch.format, launch.defines, architecture) == (0, "")
