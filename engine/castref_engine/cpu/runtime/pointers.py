"""What compiled code needs beyond plain Numba: pointer arithmetic, indirect calls and atomics."""

import ctypes
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from castref_engine.cpu.simd.processor import ARCHITECTURE

_ORDER = "seq_cst"


def function_address(function: Any) -> int:
    """Where compiled code can call a ctypes function."""
    return ctypes.cast(function, ctypes.c_void_p).value or 0


@intrinsic
def at(typing: Any, pointer: Any, index: Any) -> Any:
    """A pointer to ``pointer[index]``."""
    return pointer(pointer, types.int64), lambda context, builder, _, args: builder.gep(args[0], [args[1]])


@intrinsic
def pointer_to(typing: Any, address: Any, element: Any) -> Any:
    """An integer address, or another pointer, as a pointer to elements of a NumPy type."""
    result, is_pointer = types.CPointer(element.instance_type), isinstance(address, types.CPointer)

    def build(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        convert = builder.bitcast if is_pointer else builder.inttoptr
        return convert(args[0], context.get_value_type(result))

    return result(address if is_pointer else types.int64, element), build


@intrinsic
def call(typing: Any, address: Any, arguments: Any) -> Any:
    """Call the C function at an address with a tuple of pointers and 64-bit integers, ignoring its result."""

    def build(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        values = cgutils.unpack_tuple(builder, args[1])
        kind = ir.FunctionType(ir.VoidType(), [value.type for value in values])
        builder.call(builder.inttoptr(args[0], kind.as_pointer()), values)
        return context.get_dummy_value()

    return types.void(types.int64, arguments), build


@intrinsic
def atomic_load(typing: Any, pointer: Any) -> Any:
    return types.int64(pointer), lambda context, builder, _, args: builder.load_atomic(args[0], _ORDER, 8)


def _atomic(operation: str) -> Any:
    @intrinsic
    def update(typing: Any, pointer: Any, value: Any) -> Any:
        def build(context: Any, builder: Any, signature: Any, args: Any) -> Any:
            return builder.atomic_rmw(operation, *args, _ORDER)

        return types.int64(pointer, types.int64), build

    return update


atomic_add, atomic_swap = _atomic("add"), _atomic("xchg")  # both return the value from before


@intrinsic
def pause(typing: Any) -> Any:
    """Tell the processor that this is a spin loop."""

    def build(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        if ARCHITECTURE in ("x86_64", "aarch64"):
            # Arm's own hint, yield, does nothing on most cores; isb waits about as long as x86's pause.
            name, values = (
                ("aarch64.isb", [ir.IntType(32)(15)]) if ARCHITECTURE == "aarch64" else ("x86.sse2.pause", [])
            )
            kind = ir.FunctionType(ir.VoidType(), [value.type for value in values])
            builder.call(cgutils.get_or_insert_function(builder.module, kind, f"llvm.{name}"), values)
        return context.get_dummy_value()

    return types.void(), build
