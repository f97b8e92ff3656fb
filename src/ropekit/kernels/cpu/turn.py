"""The intrinsics that turn heads by rows of the buffer, and copy the features that do not turn."""

from numba.core import cgutils

from ...layout import FLOATS, ITEMSIZE
from .emit import F32, I16, I32, I64, POINTER, WIDTH, Emitter, Value, constant, like, real_type, step
from .halves import narrow, widen


@step(literals=2)
def turn_heads(
    e: Emitter,
    dtype_index: int,
    adjacent: int,
    pairs: Value,
    count: Value,
    x: Value,
    x_step: Value,
    y: Value,
    y_step: Value,
    row: Value,
    row_step: Value,
    to_sin: Value,
) -> None:
    """Turns `count` heads from `x` into `y`. Each lies its step, in bytes, after the last."""
    dtype = FLOATS[dtype_index]
    size = ITEMSIZE[dtype]
    gap = e.mul(pairs, I64(size))
    with e.loop(I64(0), count) as n:
        source, target, cos = e.at(x, n, x_step), e.at(y, n, y_step), e.at(row, n, row_step)

        def turn(i: Value, width: int) -> None:
            addresses = (e.at(head, i, size * (1 + adjacent)) for head in (source, target))
            _turn(e, dtype, bool(adjacent), width, gap, e.at(cos, i, max(size, 4)), to_sin, *addresses)

        with e.loop(I64(0), e.and_(pairs, I64(-WIDTH)), WIDTH) as i:
            turn(i, WIDTH)
        with e.nonzero(e.and_(pairs, I64(WIDTH - 1))):
            for width in (8, 4, 2, 1):
                with e.nonzero(e.and_(pairs, I64(width))):
                    turn(e.and_(pairs, I64(-2 * width)), width)


@step()
def copy_heads(e: Emitter, size: Value, count: Value, x: Value, x_step: Value, y: Value, y_step: Value) -> None:
    """Copies `size` bytes of each of `count` heads."""
    with e.nonzero(size), e.loop(I64(0), count) as n:
        target, source = e.inttoptr(e.at(y, n, y_step), POINTER), e.inttoptr(e.at(x, n, x_step), POINTER)
        cgutils.raw_memcpy(e.builder, target, source, size, 1)


def _turn(
    e: Emitter, dtype: str, adjacent: bool, width: int, gap: Value, row: Value, to_sin: Value, x: Value, y: Value
) -> None:
    """Turns `width` pairs. Half pairing finds the partners `gap` bytes on."""
    lanes = range(2 * width)
    if not adjacent:
        a, b = _load(e, x, dtype, width), _load(e, e.add(x, gap), dtype, width)
    elif dtype == "bfloat16":  # a pair is one 32-bit word, which splits without a shuffle
        words = e.read(x, I32, width)
        a, b = e.shl(words, constant(words, 16)), e.and_(words, constant(words, -0x10000))
        a, b = e.bitcast(a, like(a, F32)), e.bitcast(b, like(b, F32))
    else:
        both = _load(e, x, dtype, 2 * width)
        a, b = e.pick(both, both, lanes[0::2]), e.pick(both, both, lanes[1::2])
    cos, sin = e.read(row, a.type.element, width), e.read(e.add(row, to_sin), a.type.element, width)
    a, b = e.math("fmuladd", a, cos, e.fneg(e.fmul(b, sin))), e.math("fmuladd", b, cos, e.fmul(a, sin))
    if adjacent:
        e.write(y, _round(e, e.pick(a, b, [i // 2 + i % 2 * width for i in lanes]), dtype))
    else:
        both = _round(e, e.pick(a, b, lanes), dtype)
        e.write(y, e.pick(both, both, lanes[:width]))
        e.write(e.add(y, gap), e.pick(both, both, lanes[width:]))


def _load(e: Emitter, address: Value, dtype: str, count: int) -> Value:
    if ITEMSIZE[dtype] == 2:
        return widen(e, e.read(address, I16, count), dtype)
    return e.read(address, real_type(ITEMSIZE[dtype]), count)


def _round(e: Emitter, value: Value, dtype: str) -> Value:
    return narrow(e, value, dtype) if ITEMSIZE[dtype] == 2 else value
