"""Calls somebody's `fn(x, positions)` with the arrays that it takes, and hands back NumPy's."""

import sys
import warnings
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from itertools import product
from typing import Any

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float64]

RUN = 4
"""Tokens in a call. Their positions are consecutive, so that a function which takes only an offset can be probed."""

_LONGEST_INPUT = 2**13

DTYPES = {
    "numpy": ("float32", "float16", "float64"),
    "torch": ("float32", "bfloat16", "float16", "float64"),
    "jax": ("float32", "bfloat16", "float16"),
}
"""What `x` may be, in the order of trial. Each library's usual half precision comes second."""


class Refused(Exception):
    """The function raised, or returned something other than an array of its input's shape."""


@dataclass(frozen=True)
class Subject:
    """A function, and the way to call it."""

    fn: Callable[[Any, Any], Any]
    head_dim: int
    layout: str
    library: str
    dtype: str
    by_row: bool
    """It takes positions `(b, s)`, not `(s,)`."""
    counts: bool = False
    """It ignores `positions` and counts tokens itself, so only a long input reaches a far position."""

    def __call__(self, x: Floats, positions: NDArray[Any]) -> Floats:
        """`x` and the result are `(b, h, s, d)`, whatever the layout."""
        return self.answer(x, positions)[0]

    def answer(self, x: Floats, positions: NDArray[Any]) -> tuple[Floats, bool]:
        """The result, and whether it came as the kind of array that went in."""
        axes = ["bhsd".index(letter) for letter in self.layout]
        axes = [axis for axis in range(4) if axis not in axes] + axes
        moved = x.transpose(axes)
        shape = moved.shape[-len(self.layout) :]
        if self.by_row:
            positions = np.broadcast_to(positions, (len(x), x.shape[2]))
        given = self._array(moved.reshape(shape), self.dtype)
        places = self._array(positions, "float32" if positions.dtype == float else None)
        try:
            with np.errstate(all="ignore"):
                out = self.fn(given, places)
            out = given if out is None else out[0] if isinstance(out, tuple | list) else out
            values = np.array(out.detach().cpu().double().numpy() if hasattr(out, "detach") else out, np.float64)
        except Exception as error:
            raise Refused(f"{type(error).__name__}: {str(error).strip()[:200]}".splitlines()[0]) from error
        if values.shape != shape:
            raise Refused(f"it returned shape {values.shape} for x of shape {shape}")
        return values.reshape(moved.shape).transpose(np.argsort(axes)), isinstance(out, type(given))

    def at(self, vector: Floats, positions: NDArray[Any]) -> Floats:
        """`(s, d)`: what becomes of one vector at each position."""
        return self(np.tile(vector, (1, 1, len(positions), 1)), positions).reshape(len(positions), -1)

    def run(self, vector: Floats, start: int) -> Floats:
        """`(RUN, d)`: what becomes of one vector at the positions from `start`."""
        if self.counts and start > _LONGEST_INPUT:
            raise Refused("no longer input was tried")
        return self.at(vector, np.arange(0 if self.counts else start, start + RUN))[-RUN:]

    def _array(self, values: NDArray[Any], dtype: str | None) -> Any:
        """Always a copy, since the function may write into it."""
        module = sys.modules["jax.numpy" if self.library == "jax" else self.library]
        return module.asarray(values.copy(), dtype=dtype and getattr(module, dtype))

    def noise(self, *shape: int) -> Floats:
        """The same random features each time, which every float dtype holds exactly."""
        return np.random.default_rng(0).integers(16, 65, (*shape, self.head_dim)) / 64


def connect(fn: Callable[[Any, Any], Any], head_dim: int, layout: str) -> Subject:
    """The first way to call `fn` in which its result changes along the sequence; failing that, the first that works."""
    working: list[tuple[tuple[bool, ...], Subject]] = []
    refusals: dict[str, Refused] = {}
    for subject in _ways(fn, head_dim, layout):
        try:
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")  # those of the wrong kind of array would only mislead
                out, native = subject.answer(np.tile(subject.noise(), (1, 1, RUN, 1)), np.arange(RUN))
        except Refused as refusal:
            if (subject.layout, subject.dtype) == (layout, "float32"):
                positions = (1, RUN) if subject.by_row else (RUN,)
                refusals[f"{subject.library} arrays, positions {positions}"] = refusal
            continue
        flaws = (bool((out == out[:, :, :1]).all()), subject.layout != layout, subject.dtype != "float32", not native)
        working.append((flaws, subject))
        if not any(flaws):
            break
    if not working:
        tried = "".join(f"\n  {way}: {refusal}" for way, refusal in refusals.items())
        raise ValueError(
            f"fn(x, positions) must return an array like x, which has layout {layout!r}, one batch row, "
            f"one head, {RUN} tokens and {head_dim} features. Cast or reshape inside fn if it needs more. Tried:{tried}"
        ) from [*refusals.values()][-1].__cause__
    subject = min(working, key=lambda entry: entry[0])[1]
    return replace(subject, counts=_ignores_positions(subject))


def swapped(layout: str) -> str:
    return layout.translate(str.maketrans("hs", "sh"))


def _ways(fn: Callable[[Any, Any], Any], head_dim: int, layout: str) -> Iterator[Subject]:
    for order in (layout, swapped(layout)) if "h" in layout else (layout,):
        # A function cannot be written for a library that nobody has imported.
        for library in filter(sys.modules.get, DTYPES):
            for dtype, by_row in product(DTYPES[library], (False, True)):
                yield Subject(fn, head_dim, order, library, dtype, by_row)


def _ignores_positions(subject: Subject) -> bool:
    first = subject.run(subject.noise(), 0)
    try:
        return bool((first != first[0]).any()) and np.array_equal(first, subject.run(subject.noise(), 1))
    except Refused:
        return False
