"""Every primitive compiles for processors other than this one."""

import itertools

import llvmlite.binding as llvm
import pytest
from llvmlite import ir

from castref_engine.config import ACTIVATIONS
from castref_engine.cpu.graded import panels, planes, vectors  # noqa: F401
from castref_engine.cpu.kernels import attention, bandwidth, delta, elementwise, matrix  # noqa: F401
from castref_engine.cpu.kernels.codecs import CODECS, FLOAT_CODECS, NIBBLE_CODECS, WIDENED_CODECS
from castref_engine.cpu.simd.primitive import PRIMITIVES
from castref_engine.cpu.simd.target import target_for
from castref_engine.cpu.simd.vectors import F32, I64
from castref_engine.cpu.training import gemm, layers, sites, updates  # noqa: F401
from castref_engine.cpu.training.bulk import BULK_KERNELS

CONSTANTS = {"format": CODECS, "name": ACTIVATIONS, "tokens": [1], "height": [6], "size": [64], "vectors": [4]}
CONSTANTS |= {"depth": [1, 2, 3], "orientation": ["inputs", "outputs"], "quads": [1, 2]}
FLOATS = ("eps", "cap", "scale", "decay", "writing")
OWN_FORMATS = {"gemm_tile": FLOAT_CODECS, "gemv_tile": WIDENED_CODECS, "widen_row": WIDENED_CODECS}
OWN_FORMATS |= {"gemv_block": NIBBLE_CODECS, "gemm_block": NIBBLE_CODECS}
OWN_FORMATS |= {"cache_tile": attention.ELEMENT_BYTES}
BULK_CONSTANTS = {"pack_left": ["f32 rows", "f32 columns", "bf16 rows", "bf16 columns"]}
BULK_CONSTANTS |= {"multiply": ["f32 rows columns", "f32 columns rows", "bf16 rows columns", "bf16 columns rows"]}
BULK_CONSTANTS |= {"move_heads": ["split rotary"], "unit_costs": ["identity"], "count_scores": ["rs+"]}
BULK_CONSTANTS |= {"gate": ["rs+ identity"], "gate_backward": ["gelu gelu_tanh"]}
BULK_CONSTANTS |= {"activate_rows": ["silu"], "dequantise": ["bf16", "int8", "int5", "int4"]}
CONSTANTS["kernel"] = [f"{name} {rest}" for name in BULK_KERNELS for rest in BULK_CONSTANTS.get(name, [""])]


def module_of_primitives(target):
    module = ir.Module()
    for primitive in PRIMITIVES:
        choices = {name: CONSTANTS[name] for name, kind in primitive.kinds.items() if kind in ("str", "int")}
        if primitive.emit.__name__ in OWN_FORMATS:
            choices["format"] = OWN_FORMATS[primitive.emit.__name__]
        if "kernel" in choices and not target.pair_dot:
            choices["kernel"] = [kernel for kernel in choices["kernel"] if " bf16 " not in kernel]
        if primitive.emit.__name__ in ("pair_rows", "pair_factors") and not target.pair_dot:
            continue
        for values in itertools.product(*choices.values()):
            variables = [name for name in primitive.kinds if name not in choices]
            floats = {name for name in FLOATS if primitive.kinds.get(name) == "Value"}
            kind = ir.FunctionType(ir.VoidType(), [F32 if name in floats else I64 for name in variables])
            function = ir.Function(module, kind, module.get_unique_name(primitive.emit.__name__))
            given = dict(zip([*choices, *variables], [*values, *function.args], strict=True))
            builder = ir.IRBuilder(function.append_basic_block())
            primitive.build(builder, target, [given[name] for name in primitive.kinds])
            builder.ret_void()
    return llvm.parse_assembly(str(module))


@pytest.mark.parametrize(
    ("triple", "features", "instructions"),
    [
        ("aarch64-unknown-linux-gnu", "+neon", ["fmla", "prfm"]),
        ("arm64-apple-darwin", "+neon,+dotprod,+i8mm", ["fmla", "sdot", "smmla"]),
        ("x86_64-pc-windows-msvc", "+avx2,+fma,+avxvnni", ["vfmadd", "vpdpbusd"]),
        ("x86_64-unknown-linux-gnu", "+avx512f,+avx512bw", ["zmm", "vpmaddubsw"]),
        (
            "x86_64-unknown-linux-gnu",
            "+avx512f,+avx512bw,+avx512vnni,+avx512bf16,+avx512vbmi",
            ["vpdpbusd", "vdpbf16ps", "vpermb"],
        ),
    ],
)
def test_primitives_compile(triple, features, instructions):
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    module = module_of_primitives(target_for(features))
    module.verify()
    assembly = llvm.Target.from_triple(triple).create_target_machine(features=features).emit_assembly(module)
    assert [name for name in instructions if name not in assembly] == []


def test_only_amd_s_processors_prefetch_streams_into_l1():
    assert [target_for(f"+avx2,{sign}sse4a").streams_to_l1 for sign in "+-"] == [True, False]
