"""A pytest plug-in that runs the CPU kernels as they are written for another processor, on this one.

    CASTREF_EMULATED=+avx512f,+avx512bw,+avx512vnni PYTHONPATH=tests pytest -p emulated tests/engine

Vectors get that processor's width, and the few instructions that only it has are spelt out from their definitions.
"""

import os
from dataclasses import replace
from functools import reduce

from castref_engine.cpu.simd import target
from castref_engine.cpu.simd.vectors import I8, I16, I32, I64, Emitter, Value

REAL, wanted = target.HOST, target.target_for(os.environ["CASTREF_EMULATED"])
target.HOST = replace(wanted, name=f"emulated-{wanted.name}", features="")  # the kernel cache goes by this name
real_call, real_lookup = Emitter.call, Emitter.lookup


def products(a, b, element, together, unsigned):
    """The sums of so many neighbouring products, in 32 bits."""
    a, b = a.view(element).to(I32), b.view(element).to(I32)
    each = (a & 0xFF if unsigned else a) * b
    return reduce(Value.__add__, (each.pick(range(first, len(each), together)) for first in range(together)))


def call(e, name, result, *arguments):
    values = [Value(e.builder, argument) for argument in arguments]
    if "vpdpbusd" in name or "sdot" in name:
        return values[0] + products(*values[1:], I8, 4, unsigned="sdot" not in name)
    if "smmla" in name:
        tokens = values[1].view(I64)
        rows = [products(tokens.pick([row] * 2), values[2], I8, 8, unsigned=False) for row in (0, 1)]
        return values[0] + rows[0].pick(range(4), rows[1])
    if name.endswith("pmaddubs.w.512"):
        sums = products(*values, I8, 2, unsigned=True).maximum(-32768)
        return sums.unless(sums > 32767, 32767).to(I16)
    if name.endswith("pmaddw.d.512"):
        return products(*values, I16, 2, unsigned=False)
    return real_call(e, name, result, *arguments)


def lookup(e, table, indices):
    """By this processor's own look-up, on pieces of its width and tables of 16."""
    indices, real, width = indices.view(I8), Emitter(e.builder, REAL), REAL.vector_bytes
    if len(table) > 16:
        low, high = (lookup(e, half, indices) for half in (table[: len(table) // 2], table[len(table) // 2 :]))
        return high.unless((indices & len(table) // 2).is_zero(), low)
    places = [[(first + lane) % len(indices) for lane in range(width)] for first in range(0, len(indices), width)]
    pieces = [real_lookup(real, table, indices.pick(each)) for each in places]
    while len(pieces) > 1:
        pieces = [a.pick(range(2 * len(a)), b) for a, b in zip(pieces[::2], pieces[1::2], strict=True)]
    return pieces[0].pick(range(len(indices)))


Emitter.call, Emitter.lookup = call, lookup
