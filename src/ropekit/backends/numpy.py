"""NumPy arrays, on the CPU kernel."""

from collections.abc import Sequence
from operator import attrgetter
from typing import Any

import numpy as np

from ..layout import Array, Given, check_boundaries, check_call, check_offset
from ..plan import Plan
from . import launches


def rotate(xs: Sequence[Array], plan: Plan, layout: str, offset: int, given: Given, inplace: bool) -> Sequence[Array]:
    check_offset(offset)
    for x in xs:
        if not isinstance(x, np.ndarray):
            raise TypeError(f"arrays must be of one kind, got a NumPy array and a {type(x).__name__}")
        if inplace and not x.flags.writeable:
            raise ValueError("inplace=True cannot write a read-only array: pass a copy, or leave inplace out")
    given = {name: np.asarray(array) for name, array in given.items()}
    arrays = (*xs, *given.values())
    ys = xs if inplace else [_empty_like(x) for x in xs]

    key = (plan.text, repr(layout), inplace, *given, *[(a.shape, a.strides, a.dtype) for a in arrays])
    prepared = launches.known.get(key)
    if prepared is None:
        check_call(xs, plan, layout, given)
        kernel = launches.cpu_launch if all(a.dtype.isnative for a in arrays) else None
        prepared = launches.prepare(key, kernel, xs, ys, plan, layout, given, attrgetter("strides"))
    if "cu_seqlens" in given:
        check_boundaries(given["cu_seqlens"].tolist(), xs[0].shape[layout.index("s")])
    addresses = [a.ctypes.data for a in arrays]
    if prepared.guard:
        prepared.guard.check(addresses)

    if prepared.launch:
        prepared.launch(offset, addresses + (addresses[: len(xs)] if inplace else [y.ctypes.data for y in ys]))
        return ys
    copies = [np.array(x, x.dtype.newbyteorder("="), order="C") for x in xs]
    given = {name: np.array(a, launches.kernel_dtype(name, a, xs[0]), order="C") for name, a in given.items()}
    for y, rotated in zip(ys, rotate(copies, plan, layout, offset, given, True), strict=True):
        y[...] = rotated
    return ys


def unit_rows(like: Array, rows: int, pairs: int, width: int, dtype: Any) -> Array:
    return np.broadcast_to((np.arange(width) < pairs).astype(np.float32 if dtype is None else dtype), (rows, width))


def compact(x: Array) -> Array:
    return np.ascontiguousarray(x)


def _empty_like(x: Array) -> Array:
    return np.empty_like(x, order="C" if 0 in x.strides else "K")  # "K" would make a broadcast axis the innermost
