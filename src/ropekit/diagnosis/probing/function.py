"""Calls the user's `fn(x, positions)` with the kind of arrays that it takes, and returns NumPy's."""

import sys
import warnings
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from itertools import product
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..arrays import Floats, as_numpy, swap_heads_and_sequence

TOKENS = 4
"""The tokens in most calls. Their positions are consecutive, so a function that takes only an offset can be probed."""

_LONGEST_INPUT = 2**13

DTYPES = {
    "numpy": ("float32", "float16", "float64"),
    "torch": ("float32", "bfloat16", "float16", "float64"),
    "jax": ("float32", "bfloat16", "float16"),
}
"""The dtypes of `x` to try, in order. Each library's usual half precision comes second."""


class Refused(Exception):
    """The function raised, or returned something other than an array of its input's shape."""


@dataclass(frozen=True)
class Function:
    """The user's function, and the way to call it."""

    fn: Callable[[Any, Any], Any]
    head_dim: int
    layout: str
    library: str
    dtype: str
    by_row: bool
    """It takes positions `(b, s)`, not `(s,)`."""
    moving_axes: tuple[bool, ...] = ()
    """Empty unless it takes coordinates. Then, for each axis, whether its coordinate is the position or stays 0."""
    axes_first: bool = False
    """It takes coordinates `(axes, ..., s)`, as M-RoPE in transformers does, not `(..., s, axes)`."""
    ignores_positions: bool = False
    """It counts the tokens itself, so only a long input reaches a far position."""

    def __call__(self, x: Floats, positions: NDArray[Any]) -> Floats:
        """`x` and the result are `(b, h, s, d)`, whatever the layout."""
        return self.call(x, positions)[0]

    def call(self, x: Floats, positions: NDArray[Any]) -> tuple[Floats, bool]:
        """The result, and whether it came as the kind of array that went in."""
        axes = ["bhsd".index(letter) for letter in self.layout]
        axes = [axis for axis in range(4) if axis not in axes] + axes
        moved = x.transpose(axes)
        shape = moved.shape[-len(self.layout) :]
        if self.by_row:
            positions = np.broadcast_to(positions, (len(x), x.shape[2]))
        if self.moving_axes:
            positions = np.stack([positions * moves for moves in self.moving_axes], 0 if self.axes_first else -1)
        given = self._array(moved.reshape(shape), self.dtype)
        given_positions = self._array(positions, "float32" if positions.dtype == float else None)
        try:
            with np.errstate(all="ignore"):
                out = self.fn(given, given_positions)
            out = given if out is None else out[0] if isinstance(out, tuple | list) else out
            values = as_numpy(out)
        except Exception as error:
            raise Refused(f"{type(error).__name__}: {str(error).strip()[:200]}".splitlines()[0]) from error
        if values.shape != shape:
            raise Refused(f"it returned shape {values.shape} for x of shape {shape}")
        return values.reshape(moved.shape).transpose(np.argsort(axes)), isinstance(out, type(given))

    def at(self, vector: Floats, positions: NDArray[Any]) -> Floats:
        """`(s, d)`: the result for one vector at each position."""
        return self(np.tile(vector, (1, 1, len(positions), 1)), positions).reshape(len(positions), -1)

    def starting_at(self, vector: Floats, start: int) -> Floats:
        """`(TOKENS, d)`: the result for one vector at the positions from `start`."""
        if self.ignores_positions and start > _LONGEST_INPUT:
            raise Refused("no longer input was tried")
        return self.at(vector, np.arange(0 if self.ignores_positions else start, start + TOKENS))[-TOKENS:]

    def random_input(self, *shape: int) -> Floats:
        """The same random features each time, which every float dtype holds exactly."""
        return np.random.default_rng(0).integers(16, 65, (*shape, self.head_dim)) / 64

    def _array(self, values: NDArray[Any], dtype: str | None) -> Any:
        """Always a copy, since the function may write into it."""
        module = sys.modules["jax.numpy" if self.library == "jax" else self.library]
        return module.asarray(values.copy(), dtype=dtype and getattr(module, dtype))


def connect(fn: Callable[[Any, Any], Any], head_dim: int, layout: str, axes: int) -> Function:
    """Finds a way to call `fn`: with coordinates for so many `axes` if it takes them, or else with positions.

    It prefers a way in which the result changes along the sequence, and then the given layout and float32.
    """
    working: list[tuple[tuple[bool, ...], Function]] = []
    refusals: dict[str, Refused] = {}
    for function in _ways_to_call(fn, head_dim, layout, axes):
        # More tokens than axes, so that the function cannot take the one for the other.
        tokens = TOKENS + len(function.moving_axes)
        try:
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")  # warnings about the wrong kind of array would only mislead
                out, same_kind = function.call(np.tile(function.random_input(), (1, 1, tokens, 1)), np.arange(tokens))
        except Refused as refusal:
            if (function.layout, function.dtype, function.moving_axes) == (layout, "float32", ()):
                shape = (1, TOKENS) if function.by_row else (TOKENS,)
                refusals[f"{function.library} arrays, positions {shape}"] = refusal
            continue
        drawbacks = (
            bool((out == out[:, :, :1]).all()),
            function.layout != layout,
            len(function.moving_axes) != axes,
            function.dtype != "float32",
            not same_kind,
        )
        working.append((drawbacks, function))
        if not any(drawbacks):
            break
    if not working:
        tried = "".join(f"\n  {way}: {refusal}" for way, refusal in refusals.items())
        tried += f"\n  and coordinates with their {axes} axes last or first" if axes else ""
        raise ValueError(
            f"fn(x, positions) must return an array like x, which has layout {layout!r}, one batch row, one head, "
            f"{TOKENS} tokens and {head_dim} features. Cast or reshape inside fn if it needs more. Tried:{tried}"
        ) from [*refusals.values()][-1].__cause__
    function = min(working, key=lambda entry: entry[0])[1]
    return replace(function, ignores_positions=_ignores_positions(function))


def _ways_to_call(fn: Callable[[Any, Any], Any], head_dim: int, layout: str, axes: int) -> Iterator[Function]:
    coordinate_forms = [((True,) * axes, first) for first in (False, True) if axes]
    for order in (layout, swap_heads_and_sequence(layout)) if "h" in layout else (layout,):
        # A function cannot be written for a library that nobody has imported.
        for library in filter(sys.modules.get, DTYPES):
            for dtype, form, by_row in product(DTYPES[library], [*coordinate_forms, ((), False)], (False, True)):
                yield Function(fn, head_dim, order, library, dtype, by_row, *form)


def _ignores_positions(function: Function) -> bool:
    vector = function.random_input()
    first = function.starting_at(vector, 0)
    try:
        return bool((first != first[0]).any()) and np.array_equal(first, function.starting_at(vector, 1))
    except Refused:
        return False
