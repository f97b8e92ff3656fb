"""The CPU kernel's inner loop, which turns a tile of one operand by the rows of the buffer.

It is compiled for each dtype, pairing and number of pairs, so that a head is straight code. It is kept apart from
`loop` because it takes a tenth of the time to compile.
"""

import math
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

from numba import types

from ...layout import FLOATS, ITEMSIZE
from .. import REAL_SIZE
from . import job as j
from .emit import F32, I16, I32, I64, WIDTH, Emitter, Value, constant, like, real_type, step
from .halves import narrow, widen

SIGNATURE = types.void(*[types.int64] * 6)
_LINE = 64
_AHEAD = 2048
"""How many bytes ahead to prefetch. The processor's own prefetcher stops at the end of each page."""


def specialise(dtype: str, pairing: str, pairs: int, streams: bool) -> Callable[..., None]:
    """The source of one inner loop. Its closure holds only ints, since Numba's disk cache keys on it."""
    code, adjacent, stream = FLOATS.index(dtype), int(pairing == "adjacent"), int(streams)

    def turn(operand: int, x: int, y: int, rows: int, tokens: int, heads: int) -> None:
        _turn_tile(code, adjacent, pairs, stream, operand, x, y, rows, tokens, heads)

    return turn


class _Head(NamedTuple):
    dtype: str
    adjacent: bool
    pairs: int
    alignment: int = 0
    """Of each half of an output head, to write past the caches; 0 for plain writes."""


@step(literals=4)
def _turn_tile(
    e: Emitter, code: int, adjacent: int, pairs: int, streams: int, operand: Value, x: Value, y: Value, *tile: Value
) -> None:
    """`operand` is the address of its block in the job."""
    head = _Head(FLOATS[code], bool(adjacent), pairs)
    alignment = math.gcd(pairs * ITEMSIZE[head.dtype], 32)  # divides the offset of every write
    if not streams or alignment < 16:  # x86 streams no narrower vector
        _walk(e, head, operand, x, y, *tile)
        return
    bits = e.or_(y, e.or_(e.word(operand, j.Y_TOKEN), e.word(operand, j.Y_HEAD)))
    with e.if_else(e.icmp_signed("==", e.and_(bits, I64(alignment - 1)), I64(0))) as (aligned, unaligned):
        with aligned:
            _walk(e, head._replace(alignment=alignment), operand, x, y, *tile)
            e.fence("seq_cst")
        with unaligned:
            _walk(e, head, operand, x, y, *tile)


def _walk(
    e: Emitter, head: _Head, operand: Value, x: Value, y: Value, rows: Value, tokens: Value, heads: Value
) -> None:
    """Goes through the tile group by group of heads."""
    x_token, y_token, x_head, y_head, group = (
        e.word(operand, index) for index in (j.X_TOKEN, j.Y_TOKEN, j.X_HEAD, j.Y_HEAD, j.GROUP)
    )
    with e.loop(I64(0), heads, group) as first, e.loop(I64(0), tokens) as token:
        last = e.extern("llvm.smin.i64", I64, e.add(first, group), heads)
        with e.loop(first, last) as h:
            source, target = e.at(e.at(x, token, x_token), h, x_head), e.at(e.at(y, token, y_token), h, y_head)
            with e.loop(I64(_AHEAD), I64(_AHEAD + 2 * head.pairs * ITEMSIZE[head.dtype]), _LINE) as ahead:
                e.prefetch(e.add(source, ahead), write=False)
                if not head.alignment:
                    e.prefetch(e.add(target, ahead), write=True)
            row = e.at(rows, token, j.row_size(head.pairs, head.dtype))
            with e.loop(I64(0), I64(head.pairs & -WIDTH), WIDTH) as pair:
                _turn(e, head, pair, WIDTH, source, target, row)
            for width in (8, 4, 2, 1):
                if head.pairs & width:
                    _turn(e, head, I64(head.pairs & -2 * width), width, source, target, row)


def _turn(e: Emitter, head: _Head, first: Value, width: int, x: Value, y: Value, row: Value) -> None:
    """Turns `width` pairs, from the pair `first`."""
    dtype, size, lanes = head.dtype, ITEMSIZE[head.dtype], range(2 * width)
    x, y = (e.at(start, first, size * (1 + head.adjacent)) for start in (x, y))
    gap, row = I64(head.pairs * size), e.at(row, first, REAL_SIZE[dtype])
    kind = I16 if size == 2 else real_type(size)
    write = partial(e.stream, alignment=head.alignment) if head.alignment else e.write
    if head.adjacent and dtype == "bfloat16":  # a pair is one 32-bit word, which splits without a shuffle
        words = e.read(x, I32, width)
        a, b = e.shl(words, constant(words, 16)), e.and_(words, constant(words, -0x10000))
        a, b = e.bitcast(a, like(a, F32)), e.bitcast(b, like(b, F32))
    elif head.adjacent:
        both = e.read(x, kind, 2 * width)
        a, b = (widen(e, e.pick(both, both, lanes[i::2]), dtype) for i in (0, 1))
    else:
        a, b = (widen(e, e.read(start, kind, width), dtype) for start in (x, e.add(x, gap)))
    cos, sin = (e.read(e.add(row, I64(i * j.row_size(head.pairs, dtype) // 2)), a.type.element, width) for i in (0, 1))
    a, b = e.math("fmuladd", a, cos, e.fneg(e.fmul(b, sin))), e.math("fmuladd", b, cos, e.fmul(a, sin))
    both = narrow(e, e.pick(a, b, lanes), dtype)
    if head.adjacent:
        write(y, e.pick(both, both, [i // 2 + i % 2 * width for i in lanes]))
    else:
        write(y, e.pick(both, both, lanes[:width]))
        write(e.add(y, gap), e.pick(both, both, lanes[width:]))
