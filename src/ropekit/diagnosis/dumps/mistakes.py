"""The usual mistakes in porting a `Rope`, each as the `Rope` that the port would then compute.

A dump that fails is named after the first mistake that explains it. A dump passes only if none of them would.
"""

from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import combinations
from typing import Any

import numpy as np

from ...axes import Axial, Interleaved, Sections
from ...rope import Rope
from ...scaling import Linear, Llama3, Proportional, Yarn
from ..angles import HALF_BITS, Angles, round_to
from ..pairs import Pairs

_USUAL_BASES = (1e4, 5e5, 1e6, 1e5)

_Change = tuple[str, dict[str, Any]]
"""A mistake's name, and the fields that it changes."""


@dataclass(frozen=True)
class Mistake:
    name: str
    """Completes "the dump would look the same with ..."."""
    pairs: Pairs
    angles: Angles


def mistakes(expected: Rope, noise: float) -> Iterator[Mistake]:
    """Those that a dump must rule out to pass. `expected` has fixed frequencies."""
    return _mistakes(expected, noise, _other_ropes(expected), _other_angles(Angles.of(expected, noise)))


def mistakes_to_name(expected: Rope, noise: float) -> Iterator[Mistake]:
    """Also those that a dump need not rule out: they are rare, or so slight that they show only at far positions."""
    frequencies, width = Angles.of(expected, noise).frequencies, 2 * len(expected.frequencies())
    rounded = [("rounded frequencies", {"frequencies": round_to(dtype, frequencies)}) for dtype in HALF_BITS]
    yield from _mistakes(expected, noise, [], rounded)
    yield from mistakes(expected, noise)
    ropes: list[_Change] = [("another base", {"base": expected.base ** (width / expected.head_dim)})]
    ropes += [("another rotated slice", {"rotary_dim": other}) for other in range(8, expected.head_dim, 8)]
    yield from _mistakes(expected, noise, ropes, [("reversed frequencies", {"frequencies": frequencies[::-1]})])


def _mistakes(
    expected: Rope, noise: float, to_rope: Iterable[_Change], to_angles: Iterable[_Change]
) -> Iterator[Mistake]:
    """Applies each change, and keeps those that make a difference."""
    pairs, angles = Pairs.of(expected), Angles.of(expected, noise)
    for name, changes in to_rope:
        with suppress(ValueError, OverflowError):  # not every change makes a valid Rope
            rope = replace(expected, **changes)
            other = Mistake(name, Pairs.of(rope), Angles.of(rope, noise))
            if _differs(other, pairs, angles):
                yield other
    others = (Mistake(name, pairs, replace(angles, **changes)) for name, changes in to_angles)
    yield from (other for other in others if _differs(other, pairs, angles))


def _differs(other: Mistake, pairs: Pairs, angles: Angles) -> bool:
    if not np.array_equal(other.pairs.inputs, pairs.inputs):
        return True
    same_axes = other.angles.axes is None or angles.axes is None or np.array_equal(other.angles.axes, angles.axes)
    same_frequencies = np.allclose(other.angles.frequencies, angles.frequencies, rtol=1e-5, atol=0)
    same_rest = (other.angles.magnitude, other.angles.offset) == (angles.magnitude, angles.offset)
    return bool(len(pairs.inputs)) and not (same_axes and same_frequencies and same_rest)


def _other_ropes(rope: Rope) -> Iterator[_Change]:
    width, scaling = 2 * len(rope.frequencies()), rope.scaling
    plain = {"scaling": None, "axes": None, "rotary_start": 0}
    if not rope.frequencies().any():
        yield "a rotation where none belongs", plain | {"rotary_dim": rope.head_dim // 2 * 2}
        return
    yield "no rotation", plain | {"rotary_dim": 0, "pairing": "half"}
    for pairing in ("half", "adjacent", "half_per_axis"):
        yield "another pairing", {"pairing": pairing}

    if scaling is None:
        for unwanted in (Linear(2), Linear(8)) if rope.axes else (Linear(2), Linear(8), Llama3(8, 8192)):
            yield "a scaling that the model does not have", {"scaling": unwanted}
    else:
        yield "no scaling", {"scaling": None}
    if isinstance(scaling, Yarn):
        yield "another YaRN ramp", {"scaling": replace(scaling, truncate=not scaling.truncate)}
    if isinstance(scaling, Llama3 | Yarn):
        for factor in (scaling.factor / 4, scaling.factor * 4, scaling.factor * 2):
            yield "another scaling factor", {"scaling": replace(scaling, factor=factor)}
        yield "another trained length", {"scaling": replace(scaling, trained_length=2 * scaling.trained_length)}
    for base in (*_USUAL_BASES, 1.1 * rope.base, rope.base / 1.1, rope.base**0.5):
        if not 0.92 < base / rope.base < 1.08:
            yield "another base", {"base": base}

    for start, other_width in (
        (0, rope.head_dim // 2 * 2),
        (0, width // 4 * 2),
        (0, width),
        (rope.head_dim - width, width),
    ):
        yield "another rotated slice", {"rotary_start": start, "rotary_dim": other_width}
    if isinstance(scaling, Proportional):
        yield "another rotated slice", {"scaling": None, "rotary_dim": 2 * np.count_nonzero(rope.frequencies())}
    if rope.axes:
        for kind in (Sections, Interleaved, Axial):
            with suppress(ValueError):
                yield "another sharing of pairs among the axes", {"axes": kind(rope.axes.pairs)}


def _other_angles(angles: Angles) -> Iterator[_Change]:
    yield "the opposite direction", {"frequencies": -angles.frequencies}
    for offset in (1.0, -1.0):
        yield "positions that are off by one", {"offset": offset}
    for magnitude in (1.0, angles.magnitude**2):
        yield "another attention factor", {"magnitude": magnitude}
    if (axes := angles.axes) is not None:
        for a, b in combinations(np.unique(axes), 2):
            yield "two axes swapped", {"axes": np.where(axes == a, b, np.where(axes == b, a, axes))}
        for axis in np.unique(axes):
            yield "one axis's frequencies halved", {"frequencies": angles.frequencies / np.where(axes == axis, 2, 1)}
