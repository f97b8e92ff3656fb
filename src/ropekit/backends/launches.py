"""Checked calls, remembered by their shapes, strides and dtypes: for a few tokens, the checks would cost the most."""

from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

from ..kernels import READABLE, Call, describe
from ..layout import TABLES, Array, Given, compute_dtype, dtype_name
from ..memory import InplaceGuard, Region
from ..plan import Plan

_LIMIT = 1024


class Prepared(NamedTuple):
    launch: Any
    """None where some array must first be copied into a form that the kernel reads."""
    guard: InplaceGuard | None
    """For a call in place."""
    reaches: tuple[int, ...]
    """For each input and given array, the bytes from its first element to the end of its last."""


known: dict[Hashable, Prepared] = {}


def prepare(
    key: Hashable,
    launch: Callable[[Call], Any] | None,
    xs: Sequence[Array],
    ys: Sequence[Array],
    plan: Plan,
    layout: str,
    given: Given,
    byte_strides: Callable[[Array], Sequence[int]],
) -> Prepared:
    """Remembers a call that `check_call` has passed. In place, `ys` is `xs`."""
    regions = [Region(tuple(a.shape), tuple(byte_strides(a)), a.itemsize) for a in (*xs, *given.values())]
    guard = InplaceGuard(regions, len(xs)) if ys is xs else None
    rows = (*xs, *ys, *(given[name] for name in TABLES if name in given))
    readable = all(a.shape[-1] == 1 or 0 in a.shape or byte_strides(a)[-1] == a.itemsize for a in rows) and all(
        dtype_name(a) == kernel_dtype(name, a, xs[0]) for name, a in given.items()
    )
    prepared = Prepared(
        launch(describe(xs, ys, plan, layout, given, byte_strides)) if launch and readable else None,
        guard,
        tuple(region.bounds()[1] for region in regions),
    )
    if len(known) >= _LIMIT:
        known.clear()
    known[key] = prepared
    return prepared


def kernel_dtype(name: str, array: Array, x: Array) -> str:
    """The dtype in which a kernel reads a given array."""
    if name in TABLES:
        return compute_dtype(x)
    return dtype_name(array) if dtype_name(array) in READABLE else "int64"


def cpu_launch(call: Call) -> Any:
    from ..kernels.cpu import Launch  # imports Numba

    return Launch(call)
