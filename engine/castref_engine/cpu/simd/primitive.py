"""Makes code written in the SIMD vocabulary callable from Numba."""

import inspect
from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import types
from numba.extending import lower_builtin, type_callable

from castref_engine.cpu.simd.target import HOST, Target
from castref_engine.cpu.simd.vectors import BYTE_POINTER, Emitter, Value

Address = Value  # a parameter annotated so takes a pointer or an integer, and counts in bytes
PRIMITIVES: list["Primitive"] = []


class Primitive:
    """Wraps ``emit(emitter, ...)``, whose `str` and `int` parameters are constants, and the rest run-time values."""

    def __init__(self, emit: Callable[..., None]) -> None:
        self.emit = emit
        self.kinds = {name: p.annotation for name, p in inspect.signature(emit).parameters.items()}
        del self.kinds["e"]

    def build(self, builder: ir.IRBuilder, target: Target, arguments: list[Any]) -> None:
        def wrapped(kind: str, argument: Any) -> Any:
            if kind == "Address":
                convert = builder.bitcast if argument.type.is_pointer else builder.inttoptr
                return Value(builder, convert(argument, BYTE_POINTER))
            return Value(builder, argument) if kind == "Value" else argument

        self.emit(Emitter(builder, target), *map(wrapped, self.kinds.values(), arguments))


def primitive(emit: Callable[..., None]) -> Callable[..., None]:
    """Decorate an emitter, in a module that postpones annotations, to inline it into Numba code."""
    definition = Primitive(emit)
    PRIMITIVES.append(definition)
    constant = [kind in ("str", "int") for kind in definition.kinds.values()]

    def stub(*arguments: Any) -> None:
        raise TypeError(f"{emit.__name__} exists only in compiled code")

    def typer(*arguments: Any) -> Any:
        known = all(isinstance(a, types.Literal) for a, c in zip(arguments, constant, strict=True) if c)
        return types.void if known else None  # Numba then asks again, with the constants' values

    def lower(context: Any, builder: ir.IRBuilder, signature: Any, values: Any) -> Any:
        triples = zip(signature.args, values, constant, strict=True)
        definition.build(builder, HOST, [kind.literal_value if c else value for kind, value, c in triples])
        return context.get_dummy_value()

    # Numba folds a call's arguments by the typer's signature, so it gets one name for each.
    positional = inspect.Parameter.POSITIONAL_OR_KEYWORD
    names = [inspect.Parameter(name, positional) for name in definition.kinds]
    typer.__signature__ = inspect.Signature(names)  # type: ignore[attr-defined]
    stub.__name__ = stub.__qualname__ = emit.__name__
    type_callable(stub)(lambda context: typer)
    lower_builtin(stub, types.VarArg(types.Any))(lower)
    return stub
