"""The CPU kernel's inner loop, which turns a tile of one operand by the rows of the buffer.

It is compiled for each dtype, pairing and number of pairs, so that a head is straight code. It is kept apart from
`loop` because it takes a tenth of the time to compile.
"""

from collections.abc import Callable

from numba import types

from ...layout import FLOATS, ITEMSIZE
from . import job as j
from .emit import F32, I16, I32, I64, WIDTH, Emitter, Value, constant, like, real_type, step
from .halves import narrow, widen

SIGNATURE = types.void(*[types.int64] * 6)
_LINE = 64
_AHEAD = 2048
"""How many bytes ahead to prefetch. The processor's own prefetcher stops at the end of each page."""


def specialise(dtype: str, pairing: str, pairs: int) -> Callable[..., None]:
    """The source of one inner loop. Its closure holds only ints, since Numba's disk cache keys on it."""
    code, adjacent = FLOATS.index(dtype), int(pairing == "adjacent")

    def turn(operand: int, x: int, y: int, rows: int, tokens: int, heads: int) -> None:
        _turn_tile(code, adjacent, pairs, operand, x, y, rows, tokens, heads)

    return turn


@step(literals=3)
def _turn_tile(
    e: Emitter,
    code: int,
    adjacent: int,
    pairs: int,
    operand: Value,
    x: Value,
    y: Value,
    rows: Value,
    tokens: Value,
    heads: Value,
) -> None:
    """Walks the tile group by group of heads. `operand` is the address of its block in the job."""
    dtype, row_size = FLOATS[code], j.row_size(pairs, FLOATS[code])
    x_token, y_token, x_head, y_head, group = (
        e.word(operand, index) for index in (j.X_TOKEN, j.Y_TOKEN, j.X_HEAD, j.Y_HEAD, j.GROUP)
    )
    with e.loop(I64(0), heads, group) as first, e.loop(I64(0), tokens) as token:
        last = e.extern("llvm.smin.i64", I64, e.add(first, group), heads)
        with e.loop(first, last) as head:
            source, target = e.at(e.at(x, token, x_token), head, x_head), e.at(e.at(y, token, y_token), head, y_head)
            with e.loop(I64(_AHEAD), I64(_AHEAD + 2 * pairs * ITEMSIZE[dtype]), _LINE) as ahead:
                e.prefetch(e.add(source, ahead), write=False)
                e.prefetch(e.add(target, ahead), write=True)
            _turn_head(e, dtype, bool(adjacent), pairs, source, target, e.at(rows, token, row_size), row_size // 2)


def _turn_head(e: Emitter, dtype: str, adjacent: bool, pairs: int, x: Value, y: Value, row: Value, to_sin: int) -> None:
    size = ITEMSIZE[dtype]

    def turn(first: Value, width: int) -> None:
        source, target = (e.at(head, first, size * (1 + adjacent)) for head in (x, y))
        _turn(e, dtype, adjacent, width, I64(pairs * size), e.at(row, first, max(size, 4)), I64(to_sin), source, target)

    with e.loop(I64(0), I64(pairs & -WIDTH), WIDTH) as first:
        turn(first, WIDTH)
    for width in (8, 4, 2, 1):
        if pairs & width:
            turn(I64(pairs & -2 * width), width)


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
