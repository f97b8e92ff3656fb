"""Shorthands for writing Numba intrinsics as LLVM vector code.

LLVM lowers the code to AVX-512, AVX2 or NEON. Pointers are integers, and only writes past the caches assume any
alignment.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, TypeAlias

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

Value: TypeAlias = Any
I8, I16, I32, I64 = (ir.IntType(bits) for bits in (8, 16, 32, 64))
F32, F64 = ir.FloatType(), ir.DoubleType()
POINTER, VOID = I8.as_pointer(), ir.VoidType()

WIDTH = 16
"""The lanes of a full vector. `phases.PADDING` is a multiple of it."""


class Emitter:
    """An `IRBuilder`, with shorthands for addresses, vectors and loops."""

    def __init__(self, context: Any, builder: Any) -> None:
        self.context = context
        self.builder = builder

    def __getattr__(self, name: str) -> Any:
        return getattr(self.builder, name)

    def triple(self) -> str:
        return str(self.context.codegen().magic_tuple()[0])

    def features(self) -> str:
        """Of the processor that the code is for, such as `+avx2,-avx512f`."""
        return str(self.context.codegen().magic_tuple()[2])

    def at(self, address: Value, index: Value | int, size: Value | int) -> Value:
        return self.add(address, self.mul(_word(index), _word(size)))

    def read(self, address: Value, kind: Any, count: int = 0, invariant: bool = False) -> Value:
        """`invariant` promises that the function never writes there, so the value may stay in a register."""
        kind = ir.VectorType(kind, count) if count else kind
        load = self.load(self.inttoptr(address, kind.as_pointer()), align=1)
        if invariant:
            load.set_metadata("invariant.load", self.module.add_metadata([]))
        return load

    def word(self, address: Value, index: Value | int) -> Value:
        return self.read(self.at(address, _word(index), 8), I64)

    def prefetch(self, address: Value) -> None:
        """A hint, which is harmless at any address."""
        self.extern("llvm.prefetch.p0", VOID, self.inttoptr(address, POINTER), I32(0), I32(3), I32(1))

    def write(self, address: Value, value: Value, alignment: int = 0) -> None:
        """With an `alignment` it writes past the caches, which needs a fence afterwards."""
        store = self.store(value, self.inttoptr(address, value.type.as_pointer()), align=alignment or 1)
        if alignment:
            store.set_metadata("nontemporal", self.module.add_metadata([I32(1)]))

    def variable(self, value: Value) -> Value:
        """A place on the stack that holds `value` from here on."""
        place = cgutils.alloca_once(self.builder, value.type)
        self.store(value, place)
        return place

    def scratch(self, kind: Any, count: int) -> Value:
        return cgutils.alloca_once(self.builder, kind, count)

    def least(self, a: Value, b: Value) -> Value:
        return self.extern("llvm.smin.i64", I64, a, b)

    def greatest(self, a: Value, b: Value) -> Value:
        return self.extern("llvm.smax.i64", I64, a, b)

    def absolute(self, a: Value) -> Value:
        return self.greatest(a, self.neg(a))

    def divide_up(self, a: Value, b: Value) -> Value:
        return self.sdiv(self.add(a, self.sub(b, I64(1))), b)

    def pick(self, first: Value, second: Value, lanes: Sequence[int]) -> Value:
        return self.shuffle_vector(first, second, ir.Constant(ir.VectorType(I32, len(lanes)), list(lanes)))

    def splat(self, scalar: Value, count: int = WIDTH) -> Value:
        vector = self.insert_element(ir.Constant(ir.VectorType(scalar.type, count), ir.Undefined), scalar, I32(0))
        return self.pick(vector, vector, [0] * count)

    def in_lanes(self, vector: Value) -> list[Value]:
        """As vectors of `WIDTH` lanes, padded with zeros."""
        count, zeros = vector.type.count, ir.Constant(vector.type, None)
        return [self.pick(vector, zeros, [min(i + n, count) for n in range(WIDTH)]) for i in range(0, count, WIDTH)]

    def add_lanes(self, vector: Value) -> Value:
        while (half := vector.type.count // 2) > 0:
            vector = self.fadd(*(self.pick(vector, vector, range(i, i + half)) for i in (0, half)))
        return self.extract_element(vector, I32(0))

    def extern(self, name: str, returns: Any, *args: Value) -> Value:
        kind = ir.FunctionType(returns, [arg.type for arg in args])
        return self.call(cgutils.get_or_insert_function(self.module, kind, name), args)

    def call_address(self, address: Value, returns: Any, *args: Value) -> Value:
        return self.call(self.inttoptr(address, ir.FunctionType(returns, [a.type for a in args]).as_pointer()), args)

    def math(self, name: str, *args: Value) -> Value:
        kind = args[0].type
        return self.extern(f"llvm.{name}.v{kind.count}{kind.element.intrinsic_name}", kind, *args)

    def is_nan(self, value: Value) -> Value:
        return self.fcmp_unordered("uno", value, value)

    def nonzero(self, value: Value) -> Any:
        return self.if_then(self.icmp_signed("!=", value, I64(0)))

    @contextmanager
    def loop(self, start: Value, stop: Value, stride: Value | int = 1, unroll: bool = True) -> Iterator[Value]:
        """Unrolled only if its bounds are constants: elsewhere that costs time, both to compile and to run."""
        with cgutils.for_range_slice(self.builder, start, stop, _word(stride), I64) as (index, _):
            yield index
            end = self.block
        if not (unroll and isinstance(stop, ir.Constant)):
            # LLVM wants a loop's metadata to list itself first. The name keeps llvmlite from sharing the node.
            node = self.module.add_metadata([f"loop {len(self.module.metadata)}"])
            node.operands = (node, self.module.add_metadata(["llvm.loop.unroll.disable"]))
            end.terminator.set_metadata("llvm.loop", node)


def _word(value: Value | int) -> Value:
    return I64(value) if isinstance(value, int) else value


def like(value: Value, element: Any) -> Any:
    return ir.VectorType(element, value.type.count)


def constant(value: Value, number: float) -> Value:
    """`number` in each lane of a vector of the type of `value`."""
    return ir.Constant(value.type, [number] * value.type.count)


def real_type(size: int) -> Any:
    return F64 if size == 8 else F32


def step(literals: int = 0, returns: Any = types.void) -> Callable[[Callable[..., Value]], Any]:
    """Makes `emit(emitter, *arguments)` an intrinsic. Its first `literals` arguments arrive as Python values."""

    def decorate(emit: Callable[..., Value]) -> Any:
        def typer(typing_context: Any, *arguments: Any) -> Any:
            kinds = tuple(arguments[0]) if isinstance(arguments[0], types.BaseTuple) else arguments
            if not all(isinstance(kind, types.Literal) for kind in kinds[:literals]):
                return None

            def generate(context: Any, builder: Any, signature: Any, packed: Any) -> Value:
                values = cgutils.unpack_tuple(builder, packed[0])[literals:]
                values = [builder.ptrtoint(v, I64) if isinstance(v.type, ir.PointerType) else v for v in values]
                result = emit(Emitter(context, builder), *(kind.literal_value for kind in kinds[:literals]), *values)
                return context.get_dummy_value() if returns is types.void else result

            return returns(types.StarArgTuple.from_types(kinds)), generate

        return intrinsic(prefer_literal=True)(typer)

    return decorate
