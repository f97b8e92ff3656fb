"""The exact forms of a plan's frequencies, from which the kernels and the portable formula compute angles.

They count in full turns (2 pi radians), so that whole turns can be dropped without error. docs/accuracy.md explains.
"""

import math
from fractions import Fraction
from functools import cache, lru_cache
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from .plan import Plan, parse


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
