"""`Head`: what the inner loop is compiled for, and how it cuts one head into vectors."""

import hashlib
import math
from collections.abc import Iterator
from typing import NamedTuple

from ...core.layout import ITEMSIZE
from ..spec import Operand, Spec
from .emit import I64, Emitter, Value


class Norm(NamedTuple):
    weight_dtype: str | None
    weight_by_head: bool
    add_one: bool
    across_heads: bool
    backward: bool


class Head(NamedTuple):
    dtype: str
    out_dtype: str
    features: int
    start: int = 0
    blocks: tuple[int, ...] = ()
    """As in `Plan.blocks`."""
    adjacent: bool = False
    norm: Norm | None = None
    paged: bool = False
    streams: bool = False
    """Whether it writes past the processor's caches."""

    def unrotated(self) -> "Head":
        return self._replace(start=0, blocks=(), adjacent=False)

    def name(self) -> str:
        return f"{self.dtype}_{self.features}_{hashlib.sha256(repr(self).encode()).hexdigest()[:16]}"

    def write_alignment(self) -> int:
        """The most bytes that divide the place in the head, and the size, of every write."""
        runs = (self.start, self.features, *(pairs * (1 + self.adjacent) for pairs in self.blocks))
        return min(math.gcd(*runs, _widest(self)) * ITEMSIZE[self.out_dtype], 32)


def head_of(spec: Spec, operand: Operand) -> Head:
    head, norm = Head(spec.dtype, operand.out.dtype, operand.x.shape[-1], paged=operand.paged), operand.norm
    if operand.rotates and spec.pairs:
        plan = spec.plan
        head = head._replace(start=plan.start, blocks=plan.blocks(spec.pairs), adjacent=plan.pairing == "adjacent")
    if norm is None:
        return head
    weight, backward = norm.weight, operand.normalised is not None
    by_head = bool(weight) and (norm.across_heads or "h" in weight.layout)
    form = Norm(weight and weight.dtype, by_head, bool(weight) and norm.add_one, norm.across_heads, backward)
    return head._replace(norm=form)


class Piece(NamedTuple):
    """One vector step: `width` pairs, or `width` features that do not rotate."""

    feature: Value
    """The index of the first one in the head."""
    width: int
    pair: Value = None
    """The index of the first pair; None if it does not rotate."""
    gap: int = 0
    """From a pair's first feature to its second: 1 for adjacent pairs. 0 if it does not rotate."""
    adjacent: bool = False


def rotating_pieces(e: Emitter, head: Head) -> Iterator[Piece]:
    """Each is yielded inside the loop that repeats it."""
    first_pair = 0
    for pairs in head.blocks:
        for index, width in _steps(e, pairs, _widest(head)):
            feature = e.at(I64(head.start + 2 * first_pair), index, 1 + head.adjacent)
            yield Piece(feature, width, e.add(I64(first_pair), index), 1 if head.adjacent else pairs, head.adjacent)
        first_pair += pairs


def still_pieces(e: Emitter, head: Head) -> Iterator[Piece]:
    """The features before and after the pairs."""
    for first, end in ((0, head.start), (head.start + 2 * sum(head.blocks), head.features)):
        for index, width in _steps(e, end - first, _widest(head)):
            yield Piece(e.add(I64(first), index), width)


def all_pieces(e: Emitter, head: Head) -> Iterator[Piece]:
    yield from rotating_pieces(e, head)
    yield from still_pieces(e, head)


def _widest(head: Head) -> int:
    """bfloat16 is rounded 32 values at a time."""
    return 32 if head.dtype == "bfloat16" else 16


def _steps(e: Emitter, count: int, widest: int) -> Iterator[tuple[Value, int]]:
    """The start and width of vectors that cover `count` items: the widest in a loop, then ever narrower ones."""
    if count >= widest:
        with e.loop(I64(0), I64(count & -widest), widest) as index:
            yield index, widest
    for width in (16, 8, 4, 2, 1):
        if width < widest and count & width:
            yield I64(count & -2 * width), width
