"""Compiles the CPU's hottest loops for several processors, and counts their instructions. It runs none of them.

    python tools/count_instructions.py [--show 'int4 decode' 'Apple M1']

Prints a table of instructions for each 32 products of a weight and a token. In brackets are those among them that
spill or reload a register, or load a constant.
"""

import argparse
import re
from collections.abc import Callable
from typing import NamedTuple

import llvmlite.binding as llvm
from llvmlite import ir

from castref_engine.cpu.graded import panels, planes  # noqa: F401  (importing them lists their primitives)
from castref_engine.cpu.kernels import dots  # noqa: F401
from castref_engine.cpu.kernels.codecs import CODECS
from castref_engine.cpu.simd.primitive import PRIMITIVES
from castref_engine.cpu.simd.target import Target, target_for

# LLVM's triple, processor and features.
PROCESSORS = {
    "AVX2": ("x86_64-unknown-linux-gnu", "znver3", "+avx2,+fma"),
    "Neoverse N1": ("aarch64-unknown-linux-gnu", "neoverse-n1", "+dotprod"),
    "Apple M1": ("arm64-apple-darwin", "apple-m1", "+dotprod"),
    "Apple M2": ("arm64-apple-darwin", "apple-m2", "+dotprod,+i8mm"),
}
_PRODUCTS = {"vpmaddubsw": 32, "sdot": 16, "smmla": 32}  # that one instruction makes
_STACK_OR_CONSTANT = re.compile(r"\[sp\b|\[x29\b|\(%rsp\)|LCPI|lCPI")


class Loop(NamedTuple):
    primitive: str
    constants: Callable[[Target], dict[str, object]]


def _dot_tile(format: str, most_tokens: int) -> Loop:
    def constants(target: Target) -> dict[str, object]:
        tiles = CODECS[format].tiles(target)
        tokens = max(each for each in tiles if each <= most_tokens)
        return {"format": format, "tokens": tokens}

    return Loop("dot_run", constants)


LOOPS = {
    "Graded `down`, depth 1": Loop("add_rows", lambda target: {"depth": 1, "quads": 2}),
    "Graded `down`, depth 2": Loop("add_rows", lambda target: {"depth": 2, "quads": 1}),
    "Graded `down`, depth 3": Loop("add_rows", lambda target: {"depth": 3, "quads": 1}),
    "Graded `up`, depth 2": Loop("dot_rows", lambda target: {"depth": 2}),
    "Graded `up`, depth 3": Loop("dot_rows", lambda target: {"depth": 3}),
    "Graded prefill": Loop("multiply_tile", lambda target: {}),
    "int4 decode": _dot_tile("int4", 1),
    "int4 prefill": _dot_tile("int4", 8),
    "int8 decode": _dot_tile("int8", 1),
    "int8 prefill": _dot_tile("int8", 8),
}


def assembly(loop: Loop, triple: str, processor: str, features: str) -> str:
    target, module = target_for(features), ir.Module()
    primitive = next(each for each in PRIMITIVES if each.emit.__name__ == loop.primitive)
    constants = loop.constants(target)
    variables = [name for name in primitive.kinds if name not in constants]
    function = ir.Function(module, ir.FunctionType(ir.VoidType(), [ir.IntType(64)] * len(variables)), "kernel")
    given = constants | dict(zip(variables, function.args, strict=True))
    builder = ir.IRBuilder(function.append_basic_block())
    primitive.build(builder, target, [given[name] for name in primitive.kinds])
    builder.ret_void()
    module.triple = triple
    machine = llvm.Target.from_triple(triple).create_target_machine(cpu=processor, features=features, opt=3)
    parsed, passes = (
        llvm.parse_assembly(str(module)),
        llvm.create_pass_builder(machine, llvm.create_pipeline_tuning_options(3)),
    )
    passes.getModulePassManager().run(parsed, passes)
    return machine.emit_assembly(parsed)


def products_in(lines: list[str]) -> int:
    return sum(_PRODUCTS.get(re.split(r"[\s.]", line)[0], 0) for line in lines)


def hottest_loop(text: str) -> list[str]:
    """Of the loops that have products and no loop inside, the one with the most."""
    lines: list[str] = []
    labels: dict[str, int] = {}
    spans = []
    for line in map(str.strip, text.splitlines()):
        if line.endswith(":"):
            labels[line[:-1]] = len(lines)
        elif line and not line.startswith((".", ";", "#")):
            lines.append(line)
            if (start := labels.get(line.split()[-1])) is not None and products_in(lines[start:]):
                spans.append((start, len(lines)))
    inner = [(a, b) for a, b in spans if not any(a <= c and d <= b and (c, d) != (a, b) for c, d in spans)]
    return max((lines[a:b] for a, b in inner), key=products_in)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--show", nargs=2, metavar=("LOOP", "PROCESSOR"), help="print that loop instead")
    show = parser.parse_args().show
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    if show:
        print(*hottest_loop(assembly(LOOPS[show[0]], *PROCESSORS[show[1]])), sep="\n")
        return
    print("| Loop |", " | ".join(PROCESSORS), "|\n" + "|---" * (len(PROCESSORS) + 1) + "|")
    for name, loop in LOOPS.items():
        cells = []
        for processor in PROCESSORS.values():
            lines = hottest_loop(assembly(loop, *processor))
            wasted, share = sum(bool(_STACK_OR_CONSTANT.search(line)) for line in lines), 32 / products_in(lines)
            cells.append(f"{len(lines) * share:.1f}" + f" ({wasted * share:.1f})" * bool(wasted))
        print(f"| {name} |", " | ".join(cells), "|")


if __name__ == "__main__":
    main()
