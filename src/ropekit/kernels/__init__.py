"""The one contract of the fused kernels.

A kernel is prepared from a `Call`, which holds no address and so serves every call of the same shapes. It trusts
the `Call`: `layout.check_call` and `memory` have made sure that each index stays inside its array.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from ..layout import FLOATS, ITEMSIZE, PLACES, TABLES, Array, Given, bsh, dtype_name, given_layout
from ..plan import Plan

Strides = tuple[int, int, int]
"""In bytes, along batch, sequence and heads (or coordinates); 0 broadcasts. Features always lie side by side."""


class Operand(NamedTuple):
    heads: int
    source: Strides
    target: Strides


class Source(NamedTuple):
    """An array that the angles come from."""

    dtype: str
    strides: Strides = (0, 0, 0)


class Call(NamedTuple):
    plan: Plan
    dtype: str
    batch: int
    length: int
    head_dim: int
    pairs: int
    inplace: bool
    operands: tuple[Operand, ...]
    sources: dict[str, Source]
    """By slot, in the order of `given`. An `offset` or `cu_seqlens` steps by its sequence stride."""
    sequences: int
    """How many are packed."""
    table_heads: int


SLOTS = ("positions", "offset", "cu_seqlens", *TABLES)
"""`coords` and `by` take the slot of `positions`."""

READABLE = ("int64", "int32", "float64", "float32")
"""The dtypes that kernels read positions and offsets in. Tables have the dtype that the kernel computes in."""

REAL_SIZE = {dtype: max(ITEMSIZE[dtype], 4) for dtype in FLOATS}
"""For each dtype of the arrays, the size of the floats that kernels compute in."""


def describe(
    xs: Sequence[Array],
    ys: Sequence[Array],
    plan: Plan,
    layout: str,
    given: Given,
    byte_strides: Callable[[Array], Sequence[int]],
) -> Call:
    """The `Call` that rotates `xs` into `ys`."""

    def strides(array: Array, layout: str) -> Strides:
        steps = zip(array.shape, byte_strides(array), strict=True)
        return bsh(layout, [0 if size == 1 else stride for size, stride in steps], 0)

    batch, length, _ = bsh(layout, xs[0].shape, 1)
    table: Sequence[int] = given["cos"].shape if "cos" in given else ()
    return Call(
        plan=plan,
        dtype=dtype_name(xs[0]),
        batch=batch,
        length=length,
        head_dim=xs[0].shape[-1],
        pairs=table[-1] if table else plan.pairs,
        inplace=xs[0] is ys[0],
        operands=tuple(
            Operand(bsh(layout, x.shape, 1)[2], strides(x, layout), strides(y, layout))
            for x, y in zip(xs, ys, strict=True)
        ),
        sources={
            "positions" if name in PLACES else name: Source(dtype_name(a), strides(a, given_layout(name, a.ndim)))
            for name, a in given.items()
        },
        sequences=given["cu_seqlens"].shape[0] - 1 if "cu_seqlens" in given else 0,
        table_heads=table[2] if len(table) == 4 else 1,
    )
