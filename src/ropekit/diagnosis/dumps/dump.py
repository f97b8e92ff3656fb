"""A dump: the input and output of one call of a RoPE, as a list of head vectors with their positions."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ...core.layout import FLOATS, dtype_name
from ...core.plan import POSITION_LIMIT
from ..arrays import Flags, Floats, Indices, as_numpy

_CHUNK_VALUES = 2**18
_SAMPLE_VECTORS = 1024
_VECTORS_PER_POSITION = 8


@dataclass(frozen=True)
class Dump:
    """A choice of `n` vectors from the two arrays. A vector holds the `d` features of one head of one token."""

    all_before: NDArray[np.float32]
    all_after: NDArray[np.float32]
    layout: str
    given: Floats
    """`(b, s, axes)`: each token's coordinates. Plain positions count as one axis."""
    chosen: Indices
    """`(n,)`: the indices of the chosen vectors, counted in the order of the layout."""

    @classmethod
    def read(cls, before: Any, after: Any, layout: str, positions: Any, offset: Any, axes: int) -> "Dump":
        """Checks the arguments of `diagnose_arrays`. `axes` is 0 for plain positions."""
        before, after = _features("before", before), _features("after", after)
        if before.ndim != len(layout):
            raise ValueError(f"layout {layout!r} names {len(layout)} axes, but before has the shape {before.shape}")
        if after.shape != before.shape:
            raise ValueError(
                f"before and after must have one shape and layout, got {before.shape} and {after.shape}. "
                "Dump the same tensor directly before and after the rotation"
            )
        if not before.size or before.shape[-1] < 2:
            raise ValueError(f"before must hold at least one token of two features, got the shape {before.shape}")
        if not np.isfinite(before).all():
            raise ValueError("before holds NaN or infinity, so the fault lies ahead of the rotation")
        sizes = dict(zip(layout, before.shape, strict=True))
        given = _coordinates(positions, offset, sizes.get("b", 1), sizes["s"], axes)
        return cls(before, after, layout, given, np.arange(math.prod(before.shape[:-1])))

    @property
    def head_dim(self) -> int:
        return int(self.all_before.shape[-1])

    @cached_property
    def before(self) -> Floats:
        """`(n, d)`."""
        return self.all_before.reshape(-1, self.head_dim)[self.chosen].astype(np.float64)

    @cached_property
    def after(self) -> Floats:
        """`(n, d)`."""
        return self.all_after.reshape(-1, self.head_dim)[self.chosen].astype(np.float64)

    @cached_property
    def coordinates(self) -> Floats:
        """`(n, axes)`."""
        return self.coordinates_in(self.layout)

    @cached_property
    def positions(self) -> Floats:
        """`(n,)`: each vector's position, or the largest of its coordinates."""
        return np.asarray(self.coordinates.max(axis=1))

    @cached_property
    def finite(self) -> Flags:
        """`(n,)`: the vectors whose output holds no NaN or infinity."""
        return np.asarray(np.isfinite(self.after).all(axis=1))

    def index(self, letter: str, layout: str | None = None) -> Indices:
        """`(n,)`: each vector's index along `b`, `h` or `s`, if the same memory is read in this layout."""
        letters = (layout or self.layout)[:-1]
        if letter not in letters:
            return np.zeros_like(self.chosen)
        shape = [self.all_before.shape[self.layout.index(other)] for other in letters]
        return np.unravel_index(self.chosen, shape)[letters.index(letter)]

    def coordinates_in(self, layout: str) -> Floats:
        """`(n, axes)`: each vector's coordinates, if the same memory is read in this layout."""
        return self.given[self.index("b", layout), self.index("s", layout)]

    def take(self, which: Flags | Indices | slice) -> "Dump":
        return replace(self, chosen=self.chosen[which])

    def chunks(self) -> Iterator["Dump"]:
        """All the vectors in order, a few at a time, so that a large dump needs little more memory."""
        step = max(_CHUNK_VALUES // self.head_dim, 1)
        return (self.take(slice(start, start + step)) for start in range(0, len(self.chosen), step))

    def sample(self, wrong: Flags | None = None) -> "Dump":
        """Few enough vectors to try many explanations on. They cover the positions, and include some `wrong` ones."""
        if len(self.chosen) <= _SAMPLE_VECTORS:
            return self
        tokens = np.unique(self.given.reshape(-1, self.given.shape[-1]), axis=0, return_inverse=True)[1]
        ranks = tokens.reshape(self.given.shape[:2])[self.index("b"), self.index("s")]
        shuffled, picks = np.random.default_rng(0).permutation(len(ranks)), []
        for among in (shuffled,) if wrong is None else (shuffled, shuffled[wrong[shuffled]]):
            by_rank = among[np.argsort(ranks[among], kind="stable")]
            groups = np.split(by_rank, np.flatnonzero(np.diff(ranks[by_rank])) + 1)
            per_group = max(_VECTORS_PER_POSITION, _SAMPLE_VECTORS // len(groups))
            picks += [groups[i][:per_group] for i in _spread(len(groups))]
        return self.take(np.unique(np.concatenate(picks)))


def _spread(count: int) -> Indices:
    """Up to 96 indices below `count`: the first and last few, some at growing steps, and some at even steps."""
    steps = (np.arange(16), count - 1 - np.arange(16), np.geomspace(1, count, 32), np.linspace(0, count, 32))
    return np.unique(np.concatenate(steps).astype(np.intp).clip(0, count - 1))


def _features(name: str, array: Any) -> NDArray[np.float32]:
    if not hasattr(array, "dtype") or not hasattr(array, "shape"):
        raise TypeError(f"{name} must be a NumPy, PyTorch or JAX array, got a {type(array).__name__}")
    if dtype_name(array) not in FLOATS:
        raise TypeError(f"{name} must be float64, float32, float16 or bfloat16, got {dtype_name(array)}")
    with np.errstate(over="ignore"):
        return as_numpy(array, "float32")  # the finest tolerance is far above float32's rounding


def _numbers(name: str, values: Any) -> Floats:
    array = values if hasattr(values, "dtype") else np.asarray(values)
    if not dtype_name(array).startswith(("int", "uint", "float32", "float64")):
        raise TypeError(f"{name} must be integers, float32 or float64, got {dtype_name(array)}")
    return as_numpy(array)


def _coordinates(positions: Any, offset: Any, batch: int, length: int, axes: int) -> Floats:
    given = np.arange(float(length)) if positions is None else _numbers("positions", positions)
    shape = given.shape
    if not axes or given.ndim < 2:
        given = np.repeat(given[..., None], axes or 1, axis=-1)
    if given.shape[-2:] != (length, axes or 1) or given.shape[:-2] not in ((), (1,), (batch,)):
        forms = f"({length}, {axes}) or ({batch}, {length}, {axes})" if axes else f"({batch}, {length})"
        raise ValueError(
            f"positions must have the shape ({length},) or {forms}, for a batch of {batch} and {length} tokens"
            f"{f' with {axes} coordinates each' if axes else ''}; got {shape}"
        )
    offsets = _numbers("offset", offset)
    if offsets.shape not in ((), (1,), (batch,)):
        raise ValueError(f"offset must be a number, or one for each batch row ({batch}); got the shape {offsets.shape}")
    given = np.broadcast_to(given + offsets.reshape(-1, 1, 1), (batch, length, axes or 1))
    if not (np.abs(given) < POSITION_LIMIT).all():
        raise ValueError(f"positions must lie within ±(2**31 - 1), offset included; got {np.abs(given).max():.10g}")
    return given
