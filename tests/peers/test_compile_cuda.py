"""Every CUDA kernel compiles with NVRTC, the compiler that CuPy uses. It needs no GPU."""

import ctypes
import itertools
import re
from dataclasses import replace
from importlib.metadata import files

import numpy as np
import pytest

import tiny
from castref.analysis import synthetic
from castref_engine.checkpoint.formats import BF16, F32
from castref_engine.config import ModelConfig
from castref_engine.features import LayerGroup
from castref_gpu.decoder import CudaDecoder
from castref_gpu.formats import LAYOUTS
from castref_gpu.launch import ANY_FORMAT, KERNELS, kernel_record, source
from castref_gpu.tiling import Tiling
from cuda_shim import ShimRuntime

ARCHITECTURES = ["sm_80", "sm_90"]
# An RTX 3060, a 4090 and a 5090: their multiprocessors, and whether they have a copy engine.
OWNED_CARDS = {"sm_86": (28, False), "sm_89": (128, False), "sm_120": (170, True)}


class Card(ShimRuntime):
    """It has an H200's sizes, and only notes the launches of the last graph."""

    multiprocessors, max_threads, max_shared = 132, 1024, 227_000

    def __init__(self):
        self.launches = []

    def free_bytes(self):
        return 1 << 37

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
    if file == "delta":
        return (("KEY_DIM", 128), ("VALUE_DIM", 128), ("TAPS", 4), ("RUN", 8), ("THREADS", 256))
    if "QUEUE" in source(file, ANY_FORMAT):
        return Tiling(Card()).launch_with_queue(file, 1, {}, 0).defines
    return (("TOKENS", tokens), ("THREADS", 512)) if file in ("partials", "graded_gemm") else ()


def complaints(nvrtc, *arguments):
    return compiled(nvrtc, *arguments)[:2]


def compiled(nvrtc, file, format, defines, architecture, checks=""):
    """The status, the log and the PTX."""
    code = source(file, format, defines) + size_checks(file, (KERNELS / f"{file}.cu").read_text()) + checks
    program, log = ctypes.c_void_p(), ctypes.create_string_buffer(1 << 20)
    assert nvrtc.nvrtcCreateProgram(ctypes.byref(program), code.encode(), None, 0, None, None) == 0
    options = (ctypes.c_char_p * 3)(
        b"--std=c++17", b"--device-as-default-execution-space", f"--gpu-architecture={architecture}".encode()
    )
    status = nvrtc.nvrtcCompileProgram(program, len(options), options)
    nvrtc.nvrtcGetProgramLog(program, log)
    size = ctypes.c_size_t()
    nvrtc.nvrtcGetPTXSize(program, ctypes.byref(size))
    nvrtc.nvrtcGetPTX(program, ptx := ctypes.create_string_buffer(size.value + 1))
    return status, log.value.decode(), ptx.value.decode()


@pytest.mark.parametrize("architecture", ARCHITECTURES)
@pytest.mark.parametrize(
    "file", sorted({path.stem for path in KERNELS.glob("*.cu")} - {"persistent", "persistent_graded"})
)
def test_compiles_without_warnings(nvrtc, file, architecture):
    text, whole = (KERNELS / f"{file}.cu").read_text(), source(file, ANY_FORMAT)
    formats = [F32, BF16] if file == "attention" else LAYOUTS if "struct Matrix" in whole else [F32]
    for layout, tokens in itertools.product(
        map(LAYOUTS.get, formats), [1, 8] if "TOKENS" in whole and "QUEUE" not in whole else [1]
    ):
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


@pytest.mark.parametrize("architecture", OWNED_CARDS)
def test_a_graded_model_of_14b_s_width_fits_a_small_card(architecture):
    card = Card()
    card.max_shared, (card.multiprocessors, card.copy_engine) = 96_256, OWNED_CARDS[architecture]
    shape = ModelConfig(70_000, 5120, 13_824, 1, 8, 8, 128, 64)
    assert CudaDecoder(synthetic.graded_checkpoint(shape, 2.75), runtime=card).shared_by(8) == 8
    assert max(launch.shared for launch in card.launches) <= card.max_shared


def test_a_delta_net_and_heads_of_512_compile_and_fit_a_small_card(nvrtc):
    card, groups = Card(), (LayerGroup((0,), mixer="delta_net"), LayerGroup((1,), head_dim=512))
    card.max_shared, (card.multiprocessors, card.copy_engine) = 96_256, OWNED_CARDS["sm_86"]
    shape = replace(synthetic.SHAPES["qwen3.5-4b"], vocab_size=67, d_ff=64, n_layers=2, layer_groups=groups)
    assert CudaDecoder(synthetic.graded_checkpoint(shape, 2.75), runtime=card).shared_by(8) == 4  # f32 gates
    for launch in card.launches:
        if launch.kernel in ("delta.recur", "attention.attention"):
            assert complaints(nvrtc, launch.kernel.split(".")[0], launch.format, launch.defines, "sm_86") == (0, "")


@pytest.mark.parametrize(
    ("dtype", "architecture"), [("f32", "sm_80"), *itertools.product(["int4", "graded"], ["sm_90", *OWNED_CARDS])]
)
def test_the_persistent_kernel_compiles_without_warnings_and_fits(nvrtc, dtype, architecture):
    card, make = Card(), tiny.config if dtype == "f32" else tiny.light_config
    if architecture in OWNED_CARDS:
        card.max_shared, (card.multiprocessors, card.copy_engine) = 96_256, OWNED_CARDS[architecture]
    CudaDecoder(tiny.checkpoint(make(n_layers=4, d_model=68), dtype), runtime=card)
    (launch,) = (each for each in card.launches if each.cooperative)
    status, log, ptx = compiled(nvrtc, launch.kernel.split(".")[0], launch.format, launch.defines, architecture)
    assert (status, log) == (0, "")
    targets = set(re.findall(r"cp\.async\.bulk\.shared::(\w+)", ptx))
    assert targets == {("int4", "sm_90"): {"cluster"}, ("int4", "sm_120"): {"cta"}}.get((dtype, architecture), set())
