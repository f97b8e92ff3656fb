"""The plan: everything about a rotation except its positions, and the text in which exported programs store it.

After it come the exact forms of its frequencies, from which the kernels and the portable formula compute angles. They
count in full turns (2 pi radians), so that whole turns can be dropped without error. docs/accuracy.md explains.
"""

import math
from dataclasses import dataclass, field, replace
from fractions import Fraction
from functools import cache, lru_cache
from itertools import groupby
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from .scalars import integer

POSITION_LIMIT = 2**31
"""Accuracy is promised for positions of a smaller size than this."""

MAX_HEAD_DIM = 65_536
"""Far above any real head. Making the exact frequencies takes time and memory for each pair."""

PAIRINGS = ("half", "adjacent", "half_per_axis")

_VERSION = "ropekit-plan-1"


def check_pairing(pairing: str, name: str = "pairing") -> None:
    if pairing not in PAIRINGS:
        raise ValueError(
            f"{name} must be 'half' or 'adjacent', got {pairing!r}. NeoX style is 'half'; interleaved or GPT-J style "
            "is 'adjacent'. Axial also allows 'half_per_axis'"
        )


@dataclass(eq=False)
class Angles:
    """How a position becomes the cos and sin of each pair. Never changed once made."""

    head_dim: int
    magnitude: float
    """Multiplies cos and sin: the attention factor."""
    frequencies: tuple[float, ...]
    coordinates: int
    """How many coordinates a token has; 0 without axes."""
    axes: tuple[int, ...]
    """The index of each pair's coordinate; empty without axes."""
    pairs: int = field(init=False)
    pairs_by_axis: tuple[int, ...] = field(init=False)
    text: str = field(init=False)

    def __post_init__(self) -> None:
        self.pairs = len(self.frequencies)
        self.pairs_by_axis = tuple(len(list(run)) for _, run in groupby(self.axes))
        frequencies, axes = ",".join(map(repr, self.frequencies)), ",".join(map(str, self.axes))
        self.text = f"{self.head_dim};{self.magnitude!r};{frequencies};{self.coordinates};{axes}"


@dataclass(eq=False)
class Plan:
    """A rotation without its positions. Never changed once made.

    `text` holds all of it. Caches use it as their key and exported programs store it, so every version of its
    format must stay readable.
    """

    pairing: str
    start: int
    """The first feature that rotates."""
    sign: int = 1
    """-1 rotates backward."""
    angles: Angles | None = None
    """None if each call brings its own cos and sin tables."""
    undone: Angles | None = None
    """An earlier rotation, which is undone in the same pass."""
    only_axis: int | None = None
    """If given, only the pairs of this coordinate rotate."""
    text: str = field(init=False)

    def __post_init__(self) -> None:
        check_pairing(self.pairing)
        if self.pairing == "half_per_axis" and self.angles is None:
            raise ValueError("pairing must be 'half' or 'adjacent' with tables: 'half_per_axis' needs a Rope's axes")
        # Plain string formatting, because `torch.compile` traces this.
        self.text = f"{_VERSION};{self.pairing};{self.start};{self.sign}"
        for angles in (self.angles, self.undone):
            if angles is not None:
                self.text += f";{angles.text}"
        if self.only_axis is not None:
            self.text += f";{self.only_axis}"

    def blocks(self, pairs: int) -> tuple[int, ...]:
        """The number of pairs in each block of features that is paired by itself."""
        if self.pairing == "half_per_axis" and self.angles is not None:
            return self.angles.pairs_by_axis
        return (pairs,) if pairs else ()


@lru_cache(maxsize=256)
def parse(text: str) -> Plan:
    version, *fields = text.split(";")
    if version != _VERSION:
        raise ValueError(f"plan has the format {version[:40]!r}, but this ropekit reads {_VERSION!r}: upgrade ropekit")
    pairing, start, sign, *more = fields
    only_axis = int(more.pop()) if len(more) % 5 else None
    angles, undone = (_parse_angles(*more[i : i + 5]) if len(more) > i else None for i in (0, 5))
    return Plan(pairing, integer("the plan's start", int(start)), int(sign), angles, undone, only_axis)


def _parse_angles(head_dim: str, magnitude: str, frequencies: str, coordinates: str, axes: str) -> Angles:
    angles = Angles(
        int(head_dim),
        float(magnitude),
        tuple(float(f) for f in frequencies.split(",") if f),
        int(coordinates),
        tuple(int(axis) for axis in axes.split(",") if axis),
    )
    # Kernels index by the axes.
    if len(angles.axes) not in (0, angles.pairs) or not all(0 <= axis < angles.coordinates for axis in angles.axes):
        raise ValueError(f"the plan must give each pair one of its {coordinates} coordinates, got {angles.axes}")
    return angles


@lru_cache(maxsize=256)
def transposed(text: str) -> Plan:
    """The plan of the backward pass: the other direction, at the same magnitude."""
    plan = parse(text)
    return replace(plan, sign=-plan.sign)


class Phases(NamedTuple):
    """Each pair's signed turns per position, for kernels. Zeros pad each array to a multiple of `PADDING`."""

    whole: NDArray[np.uint64]
    """Modulo 1, in units of 2**-64. Its wrapping product with an integer position is the angle, unrounded."""
    rest: NDArray[np.float64]
    """In float64, not reduced. They multiply a position's fraction."""
    fixed_rest: NDArray[np.uint64]
    """`rest` in units of 2**-REST_BITS, for devices that are slow at float64."""
    axes: NDArray[np.int64]
    """The index of each pair's coordinate."""


PADDING = 16
REST_BITS = 29


@lru_cache(maxsize=256)
def phases(text: str) -> Phases:
    plan = parse(text)
    turns, axes = _turns(plan), plan.angles.axes if plan.angles else ()
    turns += [Fraction(0)] * (-len(turns) % PADDING)
    return Phases(
        np.array([round(t * 2**64) % 2**64 for t in turns], np.uint64),
        np.array([float(t) for t in turns], np.float64),
        np.array([round(t * 2**REST_BITS) % 2**64 for t in turns], np.uint64),
        np.array([*axes, *[0] * (len(turns) - len(axes))], np.int64),
    )


def magnitude(plan: Plan) -> float:
    """What multiplies cos and sin."""
    return (plan.angles.magnitude if plan.angles else 1.0) / (plan.undone.magnitude if plan.undone else 1.0)


DIGIT_PLACES = (0, 1, 2, 3, -1, -2)
COARSE, FINE, TAU, INVERSE_MAGNITUDE, CONSTANT_ROWS = 0, 6, 13, 14, 15


@lru_cache(maxsize=256)
def constants(text: str) -> NDArray[np.float64]:
    """`(CONSTANT_ROWS, pairs)`, for the portable formula, which must not overflow.

    Rows `COARSE + j` and `FINE + j` add up to the turn of one unit of the base-256 digit at `DIGIT_PLACES[j]`, modulo
    1 and centred on zero. The first is a multiple of 2**-14, so its sums of products with digits are exact in float32.
    One more fine row serves the fraction that the digits leave. The last two rows are plain numbers, which the ONNX
    exporter would round to float32 if they were scalars.
    """
    plan = parse(text)
    turns = _turns(plan)
    table = np.zeros((CONSTANT_ROWS, len(turns)))
    for i, turn in enumerate(turns):
        for j, place in enumerate(DIGIT_PLACES):
            unit = turn * Fraction(256) ** place
            unit -= round(unit)
            coarse = Fraction(round(unit * 2**14), 2**14)
            table[COARSE + j, i], table[FINE + j, i] = float(coarse), float(unit - coarse)
        table[FINE + len(DIGIT_PLACES), i] = float(turn * Fraction(256) ** DIGIT_PLACES[-1])
    table[TAU], table[INVERSE_MAGNITUDE] = math.tau, 1 / magnitude(plan)
    return table


def _turns(plan: Plan) -> list[Fraction]:
    """`sign * frequency / 2 pi`, to 2**-128."""
    frequencies = [Fraction(f) for f in plan.angles.frequencies] if plan.angles else []
    if plan.undone:
        frequencies = [f - Fraction(old) for f, old in zip(frequencies, plan.undone.frequencies, strict=True)]
    if plan.angles and plan.only_axis is not None:
        frequencies = [f * (axis == plan.only_axis) for f, axis in zip(frequencies, plan.angles.axes, strict=True)]
    ratios = (frequency.as_integer_ratio() for frequency in frequencies)
    return [Fraction(plan.sign * ((n << (_TAU_BITS + 128)) // (d * _tau())), 2**128) for n, d in ratios]


_TAU_BITS = 1200  # enough to reduce the largest float64 modulo a turn


@cache
def _tau() -> int:
    """`2 pi * 2**_TAU_BITS`, by Machin's formula."""

    def arccot(x: int) -> int:
        terms = range(_TAU_BITS // 4)
        return sum((-1) ** k * ((1 << _TAU_BITS) // ((2 * k + 1) * x ** (2 * k + 1))) for k in terms)

    return 32 * arccot(5) - 8 * arccot(239)
