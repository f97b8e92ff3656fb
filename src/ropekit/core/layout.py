"""Layouts and dtypes, by the names that every framework shares.

A layout has a letter for each axis of an array: `b` batch, `s` sequence, `h` heads and `d` features.
"""

from collections.abc import Sequence
from itertools import permutations
from typing import Any, Protocol, TypeAlias, TypeVar

T = TypeVar("T")
Array: TypeAlias = Any
"""An array of any framework. Code that knows the framework names its type, and code that only looks takes `Shaped`."""


class Shaped(Protocol):
    @property
    def shape(self) -> Sequence[int]: ...

    @property
    def ndim(self) -> int: ...

    @property
    def dtype(self) -> object: ...

    def tolist(self) -> Any: ...


FLOATS = ("float64", "float32", "float16", "bfloat16")
INTEGERS = ("int64", "int32", "int16", "int8", "uint64", "uint32", "uint16", "uint8")
FLOAT8_MAX = {"float8_e4m3fn": 448.0, "float8_e5m2": 57344.0}
ITEMSIZE = {"float64": 8, "float32": 4, "float16": 2, "bfloat16": 2, "int64": 8, "int32": 4}
ITEMSIZE |= dict.fromkeys(FLOAT8_MAX, 1)

_LAYOUTS = tuple("".join(order) + "d" for letters in ("s", "bs", "hs", "bhs") for order in permutations(letters))


def check_layout(layout: str) -> None:
    if not isinstance(layout, str):
        raise TypeError(f"layout must be a string such as 'bhsd', got {layout!r}")
    if layout not in _LAYOUTS:
        raise ValueError(
            "layout must name each axis once, with s (sequence), d (features, last) and optionally b (batch) and "
            f"h (heads), such as 'bhsd' or 'shd'; got {layout!r}"
        )


def bsh(layout: str, values: Sequence[T], absent: T) -> tuple[T, T, T]:
    """An array's sizes or strides, in the order batch, sequence, heads."""
    b, s, h = [values[layout.index(letter)] if letter in layout else absent for letter in "bsh"]
    return b, s, h


def source_layout(name: str, ndim: int) -> str:
    """The layout of an array that goes with the tokens. The coordinates of `coords` take the place of heads."""
    if name in ("cos", "sin"):
        return ("sd", "bsd", "bshd")[ndim - 2]
    if name == "coords":
        return ("sh", "bsh")[ndim - 2]
    return ("", "s", "bs")[ndim]


def as_bshd(x: Array, layout: str) -> Array:
    """A view of `x` as `(b, s, h, d)`. Axes that the layout lacks get size 1."""
    x = _permute(x, [layout.index(letter) for letter in "bshd" if letter in layout])
    return _index(x, [slice(None) if letter in layout else None for letter in "bsh"])


def in_layout(x: Array, layout: str) -> Array:
    """The reverse of `as_bshd`."""
    x = _index(x, [slice(None) if letter in layout else 0 for letter in "bsh"])
    letters = [letter for letter in "bshd" if letter in layout]
    return _permute(x, [letters.index(letter) for letter in layout])


def _permute(x: Array, order: list[int]) -> Array:
    if order == sorted(order):
        return x
    return x.permute(order) if hasattr(x, "is_cuda") else x.transpose(order)


def _index(x: Array, index: list[Any]) -> Array:
    # PyTorch's batched gradients have no rule for an index that selects everything.
    return x if all(isinstance(part, slice) for part in index) else x[tuple(index)]


def dtype_name(x: Shaped) -> str:
    dtype = x.dtype
    return str(dtype.name) if hasattr(dtype, "name") else str(dtype).split(".")[-1]


def compute_dtype(x: Shaped) -> str:
    return "float64" if dtype_name(x) == "float64" else "float32"
