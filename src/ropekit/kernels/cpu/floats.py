"""Conversions between the floats that the kernel computes in and those that arrays hold.

Rounding is to nearest, ties to even. float16, bfloat16 and float8 values travel as integers of their bits.
"""

from typing import Any

from llvmlite import ir

from ...core.layout import FLOAT8_MAX, ITEMSIZE
from .emit import F32, F64, I8, I16, I32, Emitter, Value, constant, like

_FORMATS = {"float16": (10, 15), "float8_e4m3fn": (3, 7), "float8_e5m2": (2, 15)}
"""The bits after the point, and the exponent's bias."""


def storage_type(dtype: str) -> Any:
    return {1: I8, 2: I16, 4: F32, 8: F64}[ITEMSIZE[dtype]]


def as_real(e: Emitter, value: Value, real: Any) -> Value:
    """A vector of float32 or float64 as the other, or as it is."""
    return (e.fpext if real == F64 else e.fptrunc)(value, like(value, real))


def widen(e: Emitter, bits: Value, dtype: str) -> Value:
    if dtype in ("float32", "float64"):
        return bits
    if dtype == "float16" and _converts_float16(e):
        return e.fpext(e.bitcast(bits, like(bits, ir.HalfType())), like(bits, F32))
    words = e.zext(bits, like(bits, I32))
    words = e.shl(words, constant(words, 16))
    if dtype == "bfloat16":
        return e.bitcast(words, like(words, F32))
    sign, size = _sign_and_size(e, words)
    value = e.bitcast(e.lshr(size, constant(size, 3)), like(size, F32))
    scaled = e.bitcast(e.fmul(value, constant(value, 2.0**112)), size.type)  # moves the exponent's bias
    finite = e.icmp_signed("<", size, constant(size, 0x7C000000))
    return e.bitcast(e.or_(sign, e.select(finite, scaled, e.or_(scaled, constant(size, 0x7F800000)))), value.type)


def narrow(e: Emitter, value: Value, dtype: str) -> Value:
    if dtype in ("float32", "float64"):
        return value
    if dtype in FLOAT8_MAX:
        return _to_float8(e, as_real(e, value, F32), dtype)
    if dtype == "bfloat16":
        return _to_bfloat16(e, value)
    if _converts_float16(e):
        return e.bitcast(e.fptrunc(value, like(value, ir.HalfType())), like(value, I16))
    sign, size = _sign_and_size(e, e.bitcast(value, like(value, I32)))
    bits = _rounded_size(e, size, dtype)
    bits = e.select(e.icmp_signed("<", size, constant(size, 143 << 23)), bits, constant(size, 0x7C00))
    bits = e.select(e.is_nan(value), constant(size, 0x7E00), bits)
    return e.trunc(e.or_(bits, e.lshr(sign, constant(sign, 16))), like(value, I16))


def _to_bfloat16(e: Emitter, value: Value) -> Value:
    """By the processor's own conversion where it has one. That flushes subnormals, so any zero is rounded again."""
    count = value.type.count
    if count < 8 or not has_bfloat16(e):
        return _to_bfloat16_in_integers(e, value)
    width = min(count // 2, 16)
    parts = [e.pick(value, value, range(i, i + width)) for i in range(0, count, width)]
    name, kind = f"llvm.x86.avx512bf16.cvtne2ps2bf16.{32 * width}", ir.VectorType(I16, 2 * width)
    halves = [e.extern(name, kind, high, low) for low, high in zip(parts[0::2], parts[1::2], strict=True)]
    zeros = [e.icmp_signed("==", e.and_(half, constant(half, 0x7F80)), constant(half, 0)) for half in halves]
    lanes = e.bitcast(e.or_(zeros[0], zeros[-1]), ir.IntType(2 * width))
    result = e.variable(e.pick(halves[0], halves[-1], range(count)))
    with e.if_then(e.icmp_signed("!=", lanes, lanes.type(0)), likely=False):
        e.store(_to_bfloat16_in_integers(e, value), result)
    return e.load(result)


def _to_bfloat16_in_integers(e: Emitter, value: Value) -> Value:
    # A NaN would break only if its low half were set, and none is: inputs are bfloat16, and other NaNs are made plain.
    lanes = range(2 * value.type.count)
    halves = e.bitcast(value, ir.VectorType(I16, len(lanes)))
    low, high = e.pick(halves, halves, lanes[0::2]), e.pick(halves, halves, lanes[1::2])
    up = e.icmp_unsigned(">", e.or_(low, e.and_(high, constant(high, 1))), constant(low, -0x8000))
    return e.sub(high, e.sext(up, high.type))


def _to_float8(e: Emitter, value: Value, dtype: str) -> Value:
    """Saturating: what is too large becomes the largest value, infinity included."""
    sign, size = _sign_and_size(e, e.bitcast(value, like(value, I32)))
    largest = e.bitcast(constant(value, FLOAT8_MAX[dtype]), size.type)
    bits = _rounded_size(e, e.select(e.icmp_signed("<", size, largest), size, largest), dtype)
    bits = e.select(e.is_nan(value), constant(size, 0x7F), bits)
    return e.trunc(e.or_(bits, e.lshr(sign, constant(sign, 24))), like(value, I8))


def _rounded_size(e: Emitter, size: Value, dtype: str) -> Value:
    """The bits of a positive float32 that `dtype` has room for, rounded to that. Bits above the result's are junk."""
    digits, bias = _FORMATS[dtype]
    dropped = 23 - digits
    odd = e.and_(e.lshr(size, constant(size, dropped)), constant(size, 1))
    rebiased = e.add(e.add(size, odd), constant(size, (1 << dropped - 1) - 1 - (127 - bias << 23)))
    # Adding a power of two whose last bit is the smallest step of `dtype` rounds a subnormal to a count of those steps.
    value = e.bitcast(size, like(size, F32))
    subnormal = e.bitcast(e.fadd(value, constant(value, 2.0 ** (24 - bias - digits))), size.type)
    is_subnormal = e.icmp_signed("<", size, constant(size, 128 - bias << 23))
    return e.select(is_subnormal, subnormal, e.lshr(rebiased, constant(size, dropped)))


def _sign_and_size(e: Emitter, words: Value) -> tuple[Value, Value]:
    return e.and_(words, constant(words, -(2**31))), e.and_(words, constant(words, 2**31 - 1))


def has_bfloat16(e: Emitter) -> bool:
    return "+avx512bf16" in e.features()


def _converts_float16(e: Emitter) -> bool:
    """Elsewhere, as on some virtual processors, LLVM would call a helper function that Numba does not provide."""
    return "+f16c" in e.features() or e.triple().startswith(("aarch64", "arm64"))
