"""What a kernel is told, and the exact forms of the frequencies that it computes angles from."""

import math
from dataclasses import dataclass, field, replace
from fractions import Fraction
from functools import cache, lru_cache
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from .scalars import integer

POSITION_LIMIT = 2**31
"""Accuracy is promised for positions of a smaller size than this."""

_VERSION = "ropekit-plan-1"


def check_pairing(pairing: str, name: str = "pairing") -> None:
    if pairing not in ("half", "adjacent"):
        raise ValueError(f"{name} must be 'half' or 'adjacent', got {pairing!r}")


@dataclass(eq=False)
class Plan:
    """A rotation without its positions. Never changed once made.

    `text` holds all of it. Caches use it as their key and exported programs store it, so every version of its
    format must stay readable.
    """

    pairing: str
    start: int
    sign: int = 1
    """-1 turns backward."""
    head_dim: int = 0
    """0 means that the call brings cos and sin tables, and that the fields below are unused."""
    magnitude: float = 1.0
    frequencies: tuple[float, ...] = ()
    coordinates: int = 0
    """How many a token has; 0 without axes."""
    axes: tuple[int, ...] = ()
    """The index of each pair's coordinate."""
    pairs: int = field(init=False)
    text: str = field(init=False)

    def __post_init__(self) -> None:
        check_pairing(self.pairing)
        self.pairs = len(self.frequencies)
        # Plain string formatting, because `torch.compile` traces this for `rotate`.
        self.text = f"{_VERSION};{self.pairing};{self.start};{self.sign}"
        if self.head_dim:
            frequencies, axes = ",".join(map(repr, self.frequencies)), ",".join(map(str, self.axes))
            self.text += f";{self.head_dim};{self.magnitude!r};{frequencies};{self.coordinates};{axes}"


@lru_cache(maxsize=256)
def parse(text: str) -> Plan:
    version, *fields = text.split(";")
    if version != _VERSION:
        raise ValueError(f"plan has the format {version[:40]!r}, but this ropekit reads {_VERSION!r}: upgrade ropekit")
    pairing, start, sign, *more = fields
    plan = Plan(pairing, integer("the plan's start", int(start)), int(sign))
    if not more:
        return plan
    head_dim, magnitude, frequencies, coordinates, axes = more
    plan = replace(
        plan,
        head_dim=int(head_dim),
        magnitude=float(magnitude),
        frequencies=tuple(float(f) for f in frequencies.split(",") if f),
        coordinates=int(coordinates),
        axes=tuple(int(axis) for axis in axes.split(",") if axis),
    )
    if not all(0 <= axis < plan.coordinates for axis in plan.axes):  # the GPU kernel indexes `coords` by them
        raise ValueError(f"the plan's axes must be among its {plan.coordinates} coordinates, got {plan.axes}")
    return plan


@lru_cache(maxsize=256)
def transposed(text: str) -> Plan:
    """The plan of the backward pass: the other direction, at the same magnitude."""
    plan = parse(text)
    return replace(plan, sign=-plan.sign)


class Phases(NamedTuple):
    """Each pair's signed turns per position, for kernels. Zeros pad each array to whole vectors."""

    whole: NDArray[np.uint64]
    """Modulo 1, in units of 2**-64. Its wrapping product with an integer position is the angle, unrounded."""
    rest: NDArray[np.float64]
    """As they are, for a position's fraction."""
    fixed_rest: NDArray[np.uint64]
    """The same in units of 2**-REST_BITS, for devices that are slow at float64."""
    axes: NDArray[np.int64]


PADDING = 16
REST_BITS = 29


@lru_cache(maxsize=256)
def phases(text: str) -> Phases:
    plan = parse(text)
    turns = _turns(plan)
    turns += [Fraction(0)] * (-len(turns) % PADDING)
    return Phases(
        np.array([round(t * 2**64) % 2**64 for t in turns], np.uint64),
        np.array([float(t) for t in turns], np.float64),
        np.array([round(t * 2**REST_BITS) % 2**64 for t in turns], np.uint64),
        np.array([*plan.axes, *[0] * (len(turns) - len(plan.axes))], np.int64),
    )


DIGIT_PLACES = (0, 1, 2, 3, -1, -2)
COARSE, FINE, TAU, INVERSE_MAGNITUDE, CONSTANT_ROWS = 0, 6, 13, 14, 15


@lru_cache(maxsize=256)
def constants(text: str) -> NDArray[np.float64]:
    """`(CONSTANT_ROWS, pairs)`, for array code, which must not overflow.

    Rows `COARSE + j` and `FINE + j` add up to the turn of one unit of the base-256 digit at `DIGIT_PLACES[j]`, modulo
    1 and centred on zero. The first is a multiple of 2**-14, so its sums of products with digits are exact in float32.
    One more fine row serves the fraction that the digits leave. The last two rows are plain numbers, which the ONNX
    exporter would round to float32 if they were scalars.
    """
    plan = parse(text)
    table = np.zeros((CONSTANT_ROWS, plan.pairs))
    for i, turn in enumerate(_turns(plan)):
        for j, place in enumerate(DIGIT_PLACES):
            unit = turn * Fraction(256) ** place
            unit -= round(unit)
            coarse = Fraction(round(unit * 2**14), 2**14)
            table[COARSE + j, i], table[FINE + j, i] = float(coarse), float(unit - coarse)
        table[FINE + len(DIGIT_PLACES), i] = float(turn * Fraction(256) ** DIGIT_PLACES[-1])
    table[TAU], table[INVERSE_MAGNITUDE] = math.tau, 1 / plan.magnitude
    return table


def _turns(plan: Plan) -> list[Fraction]:
    """`sign * frequency / 2 pi`, to 2**-128."""
    ratios = (frequency.as_integer_ratio() for frequency in plan.frequencies)
    return [Fraction(plan.sign * ((n << (_TAU_BITS + 128)) // (d * _tau())), 2**128) for n, d in ratios]


_TAU_BITS = 1200  # enough to reduce the largest float64 modulo a turn


@cache
def _tau() -> int:
    """`2 pi * 2**_TAU_BITS`, by Machin's formula."""

    def arccot(x: int) -> int:
        terms = range(_TAU_BITS // 4)
        return sum((-1) ** k * ((1 << _TAU_BITS) // ((2 * k + 1) * x ** (2 * k + 1))) for k in terms)

    return 32 * arccot(5) - 8 * arccot(239)
