"""Conversions between float32 vectors and the 16 bits of float16 and bfloat16. Rounding is to nearest, ties to even.

Wider dtypes pass through.
"""

from llvmlite import ir

from .emit import F32, I16, I32, Emitter, Value, constant, like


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
    if dtype == "bfloat16":
        # In integers, because the processors' own conversion flushes subnormals. A NaN would break only if its low
        # half were set, and none is: inputs are bfloat16, and the buffer holds plain NaNs.
        lanes = range(2 * value.type.count)
        halves = e.bitcast(value, ir.VectorType(I16, len(lanes)))
        low, high = e.pick(halves, halves, lanes[0::2]), e.pick(halves, halves, lanes[1::2])
        up = e.icmp_unsigned(">", e.or_(low, e.and_(high, constant(high, 1))), constant(low, -0x8000))
        return e.sub(high, e.sext(up, high.type))
    if _converts_float16(e):
        return e.bitcast(e.fptrunc(value, like(value, ir.HalfType())), like(value, I16))
    sign, size = _sign_and_size(e, e.bitcast(value, like(value, I32)))
    odd = e.and_(e.lshr(size, constant(size, 13)), constant(size, 1))
    bits = e.lshr(e.add(e.add(size, odd), constant(size, 0xFFF - (112 << 23))), constant(size, 13))
    # Adding 0.5 rounds to a multiple of 2**-24, float16's smallest step, and leaves the count in the low bits.
    subnormal = e.bitcast(e.fadd(e.bitcast(size, value.type), constant(value, 0.5)), size.type)
    bits = e.select(e.icmp_signed("<", size, constant(size, 113 << 23)), subnormal, bits)
    bits = e.select(e.icmp_signed("<", size, constant(size, 143 << 23)), bits, constant(size, 0x7C00))
    bits = e.select(e.is_nan(value), constant(size, 0x7E00), bits)
    return e.trunc(e.or_(bits, e.lshr(sign, constant(sign, 16))), like(value, I16))


def _sign_and_size(e: Emitter, words: Value) -> tuple[Value, Value]:
    return e.and_(words, constant(words, -(2**31))), e.and_(words, constant(words, 2**31 - 1))


def _converts_float16(e: Emitter) -> bool:
    """Elsewhere, as on some virtual processors, LLVM would call a helper function that Numba does not provide."""
    triple, _, features = e.context.codegen().magic_tuple()
    return "+f16c" in features or triple.startswith(("aarch64", "arm64"))
