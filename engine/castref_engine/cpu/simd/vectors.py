"""A small SIMD vocabulary. Code written in it runs at compile time, and emits LLVM vector instructions.

A Python loop in such code is unrolled; `Emitter.loop` emits a real one. Nothing is reassociated, so the order
of every sum is the order in the source.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from llvmlite import ir
from numba.core import cgutils

from castref_engine.cpu.simd.target import Target

F32, I8, I16, I32, I64 = ir.FloatType(), *map(ir.IntType, (8, 16, 32, 64))
BYTE_POINTER = I8.as_pointer()
# Adding this to a small float rounds it to the nearest integer, which is then the sum's low bits.
ROUNDER = 1.5 * 2**23


class _BFloat(ir.Type):
    """LLVM's bf16, which llvmlite has no class for."""

    def _to_string(self) -> str:
        return "bfloat"


_PAIRS = ir.VectorType(_BFloat(), 32)


class Value:
    """A scalar, a vector or a byte address. Python numbers beside it take its type."""

    def __init__(self, builder: ir.IRBuilder, raw: ir.Value) -> None:
        self.builder, self.raw, self.type = builder, raw, raw.type
        self.element = getattr(self.type, "element", self.type)

    def __len__(self) -> int:
        return self.type.count

    def like(self, other: "Operand") -> ir.Value:
        if isinstance(other, Value):
            return other.raw
        return ir.Constant(self.type, [other] * len(self) if self.element != self.type else other)

    def _apply(self, on_floats: str, on_integers: str, other: "Operand") -> "Value":
        operation = getattr(self.builder, on_floats if self.element == F32 else on_integers)
        return Value(self.builder, operation(self.raw, self.like(other)))

    def __add__(self, other: "Operand") -> "Value":
        if self.type.is_pointer:
            offset = other.raw if isinstance(other, Value) else I64(other)
            return Value(self.builder, self.builder.gep(self.raw, [offset]))
        return self._apply("fadd", "add", other)

    def __sub__(self, other: "Operand") -> "Value":
        return self._apply("fsub", "sub", other)

    def __mul__(self, other: "Operand") -> "Value":
        return self._apply("fmul", "mul", other)

    def __truediv__(self, other: "Operand") -> "Value":
        return self._apply("fdiv", "", other)

    def __floordiv__(self, other: "Operand") -> "Value":
        return self._apply("", "udiv", other)

    def __mod__(self, other: "Operand") -> "Value":
        return self._apply("", "urem", other)

    def __and__(self, other: "Operand") -> "Value":
        return self._apply("", "and_", other)

    def __or__(self, other: "Operand") -> "Value":
        return self._apply("", "or_", other)

    def __xor__(self, other: "Operand") -> "Value":
        return self._apply("", "xor", other)

    def __lshift__(self, bits: int) -> "Value":
        return self._apply("", "shl", bits)

    def __rshift__(self, bits: "Operand") -> "Value":
        return self._apply("", "ashr", bits)

    def _compare(self, relation: str, other: "Operand") -> "Value":
        compare = self.builder.fcmp_ordered if self.element == F32 else self.builder.icmp_signed
        return Value(self.builder, compare(relation, self.raw, self.like(other)))

    def __lt__(self, other: "Operand") -> "Value":
        return self._compare("<", other)

    def __le__(self, other: "Operand") -> "Value":
        return self._compare("<=", other)

    def __gt__(self, other: "Operand") -> "Value":
        return self._compare(">", other)

    def is_nan(self) -> "Value":
        return Value(self.builder, self.builder.fcmp_unordered("uno", self.raw, self.raw))

    def is_zero(self) -> "Value":
        return self._compare("==", 0)

    def any(self) -> "Value":
        """Whether a condition holds in some lane."""
        bits = self.builder.bitcast(self.raw, ir.IntType(len(self)))
        return Value(self.builder, self.builder.icmp_unsigned("!=", bits, bits.type(0)))

    def unless(self, condition: "Value", other: "Operand") -> "Value":
        """``other`` where the condition holds, and this value elsewhere."""
        return Value(self.builder, self.builder.select(condition.raw, self.like(other), self.raw))

    def maximum(self, other: "Operand") -> "Value":
        return self.unless(self < other, other)

    def minimum(self, other: "Value") -> "Value":
        return self.unless(other < self, other)

    def view(self, element: ir.Type) -> "Value":
        """The same bits, as a vector of another element."""
        count = len(self) * _bits(self.element) // _bits(element)
        return Value(self.builder, self.builder.bitcast(self.raw, ir.VectorType(element, count)))

    def to(self, element: ir.Type) -> "Value":
        """Convert signed integers to floats, or to integers of another width."""
        if element == F32:
            convert = self.builder.sitofp
        else:
            convert = self.builder.trunc if _bits(element) < _bits(self.element) else self.builder.sext
        kind = element if self.element == self.type else ir.VectorType(element, len(self))
        return Value(self.builder, convert(self.raw, kind))

    def pick(self, lanes: Sequence[int], other: "Operand" = 0) -> "Value":
        """A vector of the listed lanes. The lanes of ``other`` are numbered after this vector's own."""
        order = ir.Constant(ir.VectorType(I32, len(lanes)), list(lanes))
        return Value(self.builder, self.builder.shuffle_vector(self.raw, self.like(other), order))

    def zip(self, other: "Value", upper: bool) -> "Value":
        """Alternate the lanes of two vectors, from the lower or the upper half of each 128-bit part."""
        half = 64 // _bits(self.element)
        lanes = [lane for lane in range(len(self)) if lane // half % 2 == upper]
        return self.pick([lane + side for lane in lanes for side in (0, len(self))], other)

    def weave(self, other: "Value") -> "Value":
        """Alternate all the lanes of two vectors, in one of twice the length."""
        return self.pick([lane + side for lane in range(len(self)) for side in (0, len(self))], other)


Operand = Value | int | float


class Variable:
    """A value that a loop carries. LLVM keeps it in a register."""

    def __init__(self, start: Value) -> None:
        self._builder, self._slot = start.builder, cgutils.alloca_once(start.builder, start.type)
        self.value = start

    @property
    def value(self) -> Value:
        return Value(self._builder, self._builder.load(self._slot))

    @value.setter
    def value(self, new: Value) -> None:
        self._builder.store(new.raw, self._slot)


class Emitter:
    """Memory access, control flow and the instructions that differ between processors."""

    def __init__(self, builder: ir.IRBuilder, target: Target) -> None:
        self.builder, self.target, self.lanes = builder, target, target.lanes
        if target.features:  # Numba's own setting is the whole process's, and llvmlite knows no such attribute
            set.add(builder.function.attributes, f'"target-features"="{target.features}"')

    def constant(self, values: float | Sequence[float], element: ir.Type = F32) -> Value:
        lanes = list(values) if isinstance(values, Sequence) else [values] * self.lanes
        return Value(self.builder, ir.Constant(ir.VectorType(element, len(lanes)), lanes))

    def integer(self, value: int) -> Value:
        return Value(self.builder, I64(value))

    def splat(self, scalar: Value, count: int = 0) -> Value:
        single = self.builder.insert_element(ir.VectorType(scalar.type, 1)(None), scalar.raw, I32(0))
        return Value(self.builder, single).pick([0] * (count or self.lanes))

    def below(self, limit: Value, count: int = 0) -> Value:
        """A mask of the lanes whose number is under ``limit``."""
        count = count or self.lanes
        return self.constant(range(count), I32) < self.splat(limit.to(I32), count)

    def load(self, address: Value, element: ir.Type = F32, count: int = 0, mask: Value | None = None) -> Value:
        """Load a vector. Lanes outside the mask are zero, and their memory is not touched."""
        kind = ir.VectorType(element, count or self.lanes)
        if mask is None:
            return self.load_scalar(address, kind)
        name = f"llvm.masked.load.v{kind.count}{element.intrinsic_name}.p0"
        return self.call(name, kind, address.raw, I32(1), mask.raw, kind(None))

    def load_scalar(self, address: Value, kind: ir.Type = F32) -> Value:
        pointer = self.builder.bitcast(address.raw, kind.as_pointer())
        return Value(self.builder, self.builder.load(pointer, align=1))

    def load_by_part(self, address: Value, first: Value) -> Value:
        """Load consecutive words, each into all four lanes of a 128-bit part. ``first`` is a multiple of the parts."""
        parts = [lane // 4 for lane in range(self.lanes)]
        if self.lanes != 8:
            return self.load(address + first * 4, I32, self.lanes // 4).pick(parts)
        # Given a constant order, LLVM would shuffle across the parts, which AMD's processors do slowly.
        words = self.load(address + (first & -4) * 4, F32, 4).pick([0, 1, 2, 3] * 2)
        order = self.splat(first.to(I32)) + self.constant(parts, I32)
        return self.call("llvm.x86.avx.vpermilvar.ps.256", words.type, words.raw, order.raw).view(I32)

    def stack_vectors(self, count: int) -> Value:
        """The address of room for some vectors, which lasts as long as the function that this is part of."""
        with self.builder.goto_entry_block():  # Numba's own helper would clear it at every use
            room = self.builder.alloca(ir.ArrayType(I8, count * self.target.vector_bytes))
        room.align = self.target.vector_bytes
        return Value(self.builder, self.builder.bitcast(room, BYTE_POINTER))

    def store(self, address: Value, value: Value, mask: Value | None = None) -> None:
        if mask is None:
            self.builder.store(value.raw, self.builder.bitcast(address.raw, value.type.as_pointer()), align=1)
        else:
            name = f"llvm.masked.store.v{len(value)}{value.element.intrinsic_name}.p0"
            self.call(name, ir.VoidType(), value.raw, address.raw, I32(1), mask.raw)

    def prefetch(self, address: Value, *, soon: bool = True) -> None:
        """Start fetching a line. Only one that is read ``soon`` may take room in L1. Any address is safe."""
        locality = 3 if soon and self.target.streams_to_l1 else 2
        self.call("llvm.prefetch.p0", ir.VoidType(), address.raw, I32(0), I32(locality), I32(1))

    @contextmanager
    def loop(self, stop: Value, step: int = 1, start: Value | None = None, *, unroll: bool = True) -> Iterator[Value]:
        """``unroll`` lets LLVM unroll it, which only adds branches and spills to a loop of a few long turns."""
        first = I64(0) if start is None else start.raw
        with cgutils.for_range_slice(self.builder, first, stop.raw, I64(step)) as (index, _):
            yield Value(self.builder, index)
            last_block = self.builder.block
        if not unroll:
            module = self.builder.module
            node = ir.MDValue(module, [module.add_metadata(["llvm.loop.unroll.disable"])], str(len(module.metadata)))
            node.operands = (node, *node.operands)  # LLVM knows a loop's node by its naming itself first
            last_block.terminator.set_metadata("llvm.loop", node)

    @contextmanager
    def when(self, condition: Value) -> Iterator[None]:
        with self.builder.if_then(condition.raw):
            yield

    def call(self, name: str, result: ir.Type, *arguments: Any) -> Value:
        kind = ir.FunctionType(result, [argument.type for argument in arguments])
        function = cgutils.get_or_insert_function(self.builder.module, kind, name)
        return Value(self.builder, self.builder.call(function, arguments))

    def fma(self, a: Value, b: Operand, c: Operand) -> Value:
        """``a * b + c``, rounded once where the processor can."""
        return self.call(f"llvm.fmuladd.v{len(a)}f32", a.type, a.raw, a.like(b), a.like(c))

    def exchange(self, a: Value, b: Value, mask: int) -> tuple[Value, Value]:
        """The two with the bits of the mask swapped. AVX-512 and NEON choose bits in one instruction."""
        if self.lanes == 16 or self.target.byte_dot == "sdot":
            return a & ~mask | b & mask, b & ~mask | a & mask
        differing = (a ^ b) & mask
        return a ^ differing, b ^ differing

    def upper_nibbles(self, bytes_: Value) -> Value:
        """Each byte's upper four bits, moved down. Only NEON shifts bytes, so elsewhere other bits lie above them."""
        if self.lanes > 4:
            return (bytes_.view(I16) >> 4).view(I8)
        bytes_ = bytes_.view(I8)
        return Value(self.builder, self.builder.lshr(bytes_.raw, bytes_.like(4)))

    def lookup(self, table: Sequence[int], indices: Value) -> Value:
        """Of a table of 16 bytes, or with `Target.wide_lookup` of 64, the entry for the low bits of each byte.

        LLVM drops the mask where the other bits are known to be clear.
        """
        indices, signed = indices.view(I8), [(entry + 128) % 256 - 128 for entry in table]
        if self.target.wide_lookup and self.lanes == 16:  # this instruction needs no mask
            repeated = self.constant(signed * (64 // len(table)), I8)
            return self.call("llvm.x86.avx512.permvar.qi.512", indices.type, repeated.raw, indices.raw)
        if self.target.byte_dot == "shifts":  # with no such instruction, each bit of the index halves the table
            choices = [self.constant([entry] * len(indices), I8) for entry in signed]
            for bit in range(4):
                clear = (indices & 1 << bit).is_zero()
                choices = [odd.unless(clear, even) for even, odd in zip(choices[::2], choices[1::2], strict=True)]
            return choices[0]
        parts = [self.constant(signed[i : i + 16] * (self.lanes // 4), I8).raw for i in range(0, len(table), 16)]
        names = {8: "llvm.x86.avx2.pshuf.b", 16: "llvm.x86.avx512.pshuf.b.512"}
        name = names.get(self.lanes, f"llvm.aarch64.neon.tbl{len(parts)}.v16i8")
        return self.call(name, indices.type, *parts, (indices & len(table) - 1).raw)

    def byte_dot(self, total: Value, codes: Value, levels: Value) -> Value:
        """Add the four products of each lane's bytes to ``total``. See `Target.signed_codes`."""
        if self.target.byte_dot == "vnni":
            name = f"llvm.x86.avx512.vpdpbusd.{32 * self.lanes}"
            return self.call(name, total.type, total.raw, codes.raw, levels.raw)
        if self.target.byte_dot == "sdot":
            name = "llvm.aarch64.neon.sdot.v4i32.v16i8"
            return self.call(name, total.type, total.raw, codes.view(I8).raw, levels.view(I8).raw)
        return total + self.whole_total(self._byte_pairs(codes, levels))

    def matrix_dot(self, total: Value, tokens: Value, outputs: Value) -> Value:
        """Each half of a vector holds eight bytes. Add the first token's two products, and then the second's."""
        name = "llvm.aarch64.neon.smmla.v4i32.v16i8"
        return self.call(name, total.type, total.raw, tokens.view(I8).raw, outputs.view(I8).raw)

    def short_total(self) -> Value:
        """Zeros for `short_dot` to add to."""
        return self.constant(0, I32).view(I16 if self.target.short_sums else I32)

    def short_dot(self, total: Value, codes: Value, levels: Value) -> Value:
        """A cheaper `byte_dot`, for sums in which the share of each half of a lane ends up within 16 bits."""
        return total + self._byte_pairs(codes, levels) if total.element == I16 else self.byte_dot(total, codes, levels)

    def whole_total(self, total: Value) -> Value:
        """A total of `short_dot` as one integer a lane."""
        if total.element == I32:
            return total
        if self.target.byte_dot == "maddubs":
            name = "llvm.x86.avx512.pmaddw.d.512" if self.lanes == 16 else "llvm.x86.avx2.pmadd.wd"
            return self.call(name, ir.VectorType(I32, self.lanes), total.raw, total.like(1))
        return (total.view(I32) << 16 >> 16) + (total.view(I32) >> 16)

    def _byte_pairs(self, codes: Value, levels: Value) -> Value:
        """The sums of neighbouring bytes' products, in 16 bits."""
        a, b = codes.view(I16), levels.view(I16)
        if self.target.byte_dot == "maddubs":
            name = "llvm.x86.avx512.pmaddubs.w.512" if self.lanes == 16 else "llvm.x86.avx2.pmadd.ub.sw"
            return self.call(name, a.type, codes.view(I8).raw, levels.view(I8).raw)
        return (a << 8 >> 8) * (b << 8 >> 8) + (a >> 8) * (b >> 8)

    def pairs(self, low: Value, high: Value) -> Value:
        """Words that hold two floats, each rounded to the nearest bf16, ties to even."""

        def rounded(x: Value) -> Value:
            bits = x.view(I32)
            return (bits + 0x7FFF + (bits >> 16 & 1)).unless(x.is_nan(), 0x7FC00000)

        return rounded(low) >> 16 & 0xFFFF | rounded(high) & -0x10000

    def pair_dot(self, total: Value, a: Value, b: Value) -> Value:
        """Add the two products of each lane's bf16 pairs to ``total``. See `Target.pair_dot`."""
        operands = (self.builder.bitcast(words.raw, _PAIRS) for words in (a, b))
        return self.call("llvm.x86.avx512bf16.dpbf16ps.512", total.type, total.raw, *operands)

    def sums(self, vectors: Sequence[Value]) -> Value:
        """The sum of each vector's lanes, as one short vector. A sum does not depend on its neighbours."""
        pending, width = list(vectors), self.lanes  # each vector holds runs of `width` partial sums
        while width > 1:
            width //= 2
            pairs = list(zip(pending[::2], pending[1::2], strict=False))
            size = 2 * len(pending[0]) if pairs else len(pending[0])
            low = [lane for lane in range(size) if lane // width % 2 == 0]
            high = [lane + width for lane in low]
            pending = [a.pick(low, b) + a.pick(high, b) for a, b in pairs or [(pending[0], pending[0])]]
        return pending[0]


def _bits(element: ir.Type) -> int:
    return 32 if element == F32 else element.width
