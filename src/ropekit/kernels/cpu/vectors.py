"""Reads and writes the vectors of one `Piece` of a head: two for pairs, one for features that do not rotate."""

from collections.abc import Sequence

from ...core.layout import ITEMSIZE
from .emit import F32, I32, Emitter, Value, constant, like
from .floats import narrow, storage_type, widen
from .head import Piece


def load(e: Emitter, piece: Piece, head: Value, dtype: str, *, invariant: bool = False) -> list[Value]:
    """As float32, or float64 if they are that. `head` is the address of the head's first feature."""
    address, kind, width = e.at(head, piece.feature, ITEMSIZE[dtype]), storage_type(dtype), piece.width
    if not piece.adjacent:
        return [widen(e, e.read(at, kind, width, invariant), dtype) for at in _runs(e, piece, address, dtype)]
    if dtype == "bfloat16":  # a pair is one 32-bit word, which splits without a shuffle
        words = e.read(address, I32, width, invariant)
        halves = e.shl(words, constant(words, 16)), e.and_(words, constant(words, -0x10000))
        return [e.bitcast(half, like(half, F32)) for half in halves]
    both = e.read(address, kind, 2 * width, invariant)
    return [widen(e, e.pick(both, both, range(i, 2 * width, 2)), dtype) for i in (0, 1)]


def store(e: Emitter, piece: Piece, head: Value, dtype: str, vectors: Sequence[Value], alignment: int = 0) -> None:
    """Rounds to `dtype`. With an `alignment`, it writes past the caches."""
    address, width = e.at(head, piece.feature, ITEMSIZE[dtype]), piece.width
    rounded = narrow(e, e.pick(vectors[0], vectors[1], range(2 * width)) if piece.gap else vectors[0], dtype)
    if piece.adjacent:
        e.write(address, e.pick(rounded, rounded, [i // 2 + i % 2 * width for i in range(2 * width)]), alignment)
        return
    for i, at in enumerate(_runs(e, piece, address, dtype)):
        e.write(at, e.pick(rounded, rounded, range(i * width, (i + 1) * width)), alignment)


def copy(e: Emitter, piece: Piece, source: Value, target: Value, dtype: str, alignment: int) -> None:
    """Bit for bit, for features that do not rotate."""
    source, target = (e.at(head, piece.feature, ITEMSIZE[dtype]) for head in (source, target))
    e.write(target, e.read(source, storage_type(dtype), piece.width), alignment)


def _runs(e: Emitter, piece: Piece, address: Value, dtype: str) -> list[Value]:
    return [address, e.at(address, piece.gap, ITEMSIZE[dtype])] if piece.gap else [address]
