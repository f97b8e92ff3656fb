"""Layouts, and the checks of a call that need only shapes and dtypes. `torch.compile` traces them."""

from collections.abc import Sequence
from itertools import pairwise, permutations
from numbers import Integral
from typing import Any, TypeAlias, TypeVar

from .plan import POSITION_LIMIT, Plan

T = TypeVar("T")
Array: TypeAlias = Any
Given: TypeAlias = dict[str, Array]
"""The arrays that a call's angles come from, under the names of the public arguments."""

FLOATS = ("float64", "float32", "float16", "bfloat16")
INTEGERS = ("int64", "int32", "int16", "int8", "uint64", "uint32", "uint16", "uint8")
ITEMSIZE = {"float64": 8, "float32": 4, "float16": 2, "bfloat16": 2, "int64": 8, "int32": 4}
PLACES = ("positions", "coords", "by")
"""The arguments that say where tokens stand. A call has one at most."""
TABLES = ("cos", "sin")

_LAYOUTS = tuple("".join(order) + "d" for letters in ("s", "bs", "hs", "bhs") for order in permutations(letters))


def bsh(layout: str, values: Sequence[T], absent: T) -> tuple[T, T, T]:
    """An array's sizes or strides, in the order batch, sequence, heads."""
    b, s, h = (values[layout.index(letter)] if letter in layout else absent for letter in "bsh")
    return b, s, h


def given_layout(name: str, ndim: int) -> str:
    """The layout of a given array. Coordinates take the place of heads, as the third axis that a kernel steps along."""
    if name in TABLES:
        return ("sd", "bsd", "bshd")[ndim - 2]
    if name == "coords":
        return ("sh", "bsh")[ndim - 2]
    return ("", "s", "bs")[ndim]


def dtype_name(x: Array) -> str:
    dtype = x.dtype
    return str(dtype.name) if hasattr(dtype, "name") else str(dtype).removeprefix("torch.")


def compute_dtype(x: Array) -> str:
    return "float64" if dtype_name(x) == "float64" else "float32"


def split_offset(offset: Any, given: Given) -> Any:
    """Returns an offset that is a number. One that is an array goes into `given`, and 0 is returned."""
    if isinstance(offset, Integral) and not isinstance(offset, bool):
        return int(offset)
    if type(offset).__name__ == "SymInt":  # an int of `torch.export`
        return offset
    if not hasattr(offset, "shape") and not isinstance(offset, (list, tuple)):
        raise TypeError(f"offset must be an int or an array of integers, got {offset!r}; fractions go in positions")
    given["offset"] = offset
    return 0


def check_offset(offset: int) -> None:
    if not -POSITION_LIMIT < offset < POSITION_LIMIT:
        raise ValueError(f"offset must lie within ±(2**31 - 1), where results are exact; got {offset}")


def check_boundaries(boundaries: list[int], length: int) -> None:
    """The contents of `cu_seqlens`, for callers that can read them without waiting for a device."""
    if boundaries[0] != 0:
        raise ValueError(f"cu_seqlens must start at 0, got {boundaries[0]}")
    if sorted(boundaries) != boundaries:
        before, after = next(step for step in pairwise(boundaries) if step[0] > step[1])
        raise ValueError(f"cu_seqlens must not fall, got {after} after {before}; it holds boundaries, not lengths")
    if boundaries[-1] > length:
        raise ValueError(f"cu_seqlens must end within the {length} tokens along s, got {boundaries[-1]}")


def check_call(xs: Sequence[Array], plan: Plan, layout: str, given: Given) -> None:
    """Raises unless every index that a kernel derives from these shapes lies inside its array."""
    _check_arrays(xs, plan, layout)
    batch, length, _ = bsh(layout, xs[0].shape, 1)
    sources = [name for name in (*PLACES, "cu_seqlens") if name in given]
    if len(sources) > 1:
        raise ValueError(f"{sources[0]} and {sources[1]} cannot be used together: each says where the tokens stand")
    if not plan.head_dim:
        _check_tables(xs, plan, layout, given)
    elif "cos" in given or "sin" in given:
        raise ValueError("cos and sin cannot be used together with a plan that holds frequencies")
    for name in PLACES:
        if name in given:
            _check_places(name, given[name], plan, batch, length)
    rows, row = batch, "batch row"
    if "cu_seqlens" in given:
        boundaries = given["cu_seqlens"]
        _check_integers("cu_seqlens", boundaries)
        if boundaries.ndim != 1 or boundaries.shape[0] == 0:
            raise ValueError(f"cu_seqlens must have the shape (sequences + 1,), got {tuple(boundaries.shape)}")
        rows, row = boundaries.shape[0] - 1, "packed sequence"
    if "offset" in given:
        offset = given["offset"]
        _check_integers("offset", offset)
        if offset.ndim > 1 or (offset.ndim == 1 and not _fits(offset.shape[0], rows)):
            raise ValueError(f"offset must be 0-d or hold one value for each {row} ({rows}), got {tuple(offset.shape)}")


def _fits(size: int, full: int) -> bool:
    return size == full or size == 1


def check_layout(layout: str) -> None:
    if not isinstance(layout, str):
        raise TypeError(f"layout must be a string such as 'bhsd', got {layout!r}")
    if layout not in _LAYOUTS:
        raise ValueError(
            "layout must name each axis once, with s (sequence), d (features, last) and optionally b (batch) and "
            f"h (heads), such as 'bhsd' or 'shd'; got {layout!r}"
        )


def _check_arrays(xs: Sequence[Array], plan: Plan, layout: str) -> None:
    check_layout(layout)
    first = xs[0]
    for x in xs:
        if dtype_name(x) not in FLOATS:
            raise TypeError(f"arrays must be float64, float32, float16 or bfloat16, got {dtype_name(x)}")
        if x.ndim != len(layout):
            raise ValueError(f"layout {layout!r} names {len(layout)} axes, got an array of shape {tuple(x.shape)}")
        if plan.head_dim and x.shape[-1] != plan.head_dim:
            raise ValueError(f"the last axis must be head_dim ({plan.head_dim}), got the shape {tuple(x.shape)}")
        if dtype_name(x) != dtype_name(first):
            raise TypeError(f"arrays must have one dtype, got {dtype_name(first)} and {dtype_name(x)}")
        for axis, letter in enumerate(layout):
            if letter != "h" and x.shape[axis] != first.shape[axis]:
                size = {"b": "batch size", "s": "sequence length", "d": "last axis"}[letter]
                raise ValueError(
                    f"arrays may differ only in their number of heads, but in layout {layout!r} the shapes "
                    f"{tuple(first.shape)} and {tuple(x.shape)} differ in their {size}"
                )
    if plan.head_dim and plan.start + 2 * plan.pairs > plan.head_dim:
        raise ValueError(f"the plan's {plan.pairs} pairs from {plan.start} must fit head_dim ({plan.head_dim})")


def _check_integers(name: str, array: Array) -> None:
    if dtype_name(array) not in INTEGERS:
        raise TypeError(f"{name} must hold integers, got {dtype_name(array)}")


def _check_places(name: str, places: Array, plan: Plan, batch: int, length: int) -> None:
    if dtype_name(places) not in (*INTEGERS, "float32", "float64"):
        raise TypeError(
            f"{name} must be integers, float32 or float64, got {dtype_name(places)}, which cannot hold them"
        )
    shape = tuple(places.shape)
    if name == "by":
        if shape and not (len(shape) == 2 and _fits(shape[0], batch) and _fits(shape[1], length)):
            raise ValueError(f"by must be a number or have the shape ({batch} or 1, {length} or 1), got {shape}")
        return
    tokens = shape
    if name == "coords":
        check_coordinates(plan, shape)
        tokens = shape[:-1]
    if not (len(tokens) in (1, 2) and tokens[-1] == length and (len(tokens) == 1 or _fits(tokens[0], batch))):
        last = f", {plan.coordinates}" if name == "coords" else ""
        raise ValueError(
            f"{name} must have the shape ({length}{last or ','}) or ({batch} or 1, {length}{last}), for a batch of "
            f"{batch} and {length} tokens; got {shape}"
        )


def check_coordinates(plan: Plan, shape: tuple[int, ...]) -> None:
    if not plan.coordinates:
        raise ValueError("coords needs a Rope with axes; without axes, pass positions")
    if not shape or shape[-1] != plan.coordinates:
        raise ValueError(f"coords must have its {plan.coordinates} coordinates as the last axis, got the shape {shape}")


def _check_tables(xs: Sequence[Array], plan: Plan, layout: str, given: Given) -> None:
    if len(given) != 2 or "cos" not in given or "sin" not in given:
        raise ValueError(f"a plan without frequencies takes cos and sin alone, got {list(given)}")
    shape = tuple(given["cos"].shape)
    for name in TABLES:
        if dtype_name(given[name]) not in FLOATS:
            raise TypeError(f"{name} must be float64, float32, float16 or bfloat16, got {dtype_name(given[name])}")
    if tuple(given["sin"].shape) != shape:
        raise ValueError(f"cos and sin must have one shape, got {shape} and {tuple(given['sin'].shape)}")
    if len(shape) not in (2, 3, 4):
        raise ValueError(f"cos and sin must be (s, pairs), (b or 1, s, pairs) or (b or 1, s, h, pairs), got {shape}")
    rows, tokens, table_heads = bsh(given_layout("cos", len(shape)), shape, 1)
    for x in xs:
        batch, length, heads = bsh(layout, x.shape, 1)
        if not (_fits(rows, batch) and tokens == length and _fits(table_heads, heads)):
            raise ValueError(
                f"cos and sin must be ({length}, pairs), ({batch} or 1, {length}, pairs) or ({batch} or 1, {length}, "
                f"{heads}, pairs) for an array {tuple(x.shape)} in layout {layout!r}, got {shape}"
            )
        if plan.start + 2 * shape[-1] > x.shape[-1]:
            raise ValueError(
                f"cos and sin have {shape[-1]} columns, but {x.shape[-1]} features from rotary_start={plan.start} "
                "hold fewer pairs: pass one column for each pair, not for each feature"
            )
