"""How far each pair rotates: the measured frequencies, magnitude and offset."""

from dataclasses import dataclass

import numpy as np

from ..rope import Rope
from .arrays import Floats, Indices, Rotations
from .pairs import BEYOND_ROUNDING
from .text import simplest_between

HALF_BITS = {"bfloat16": 8, "float16": 11}
"""The bits of significand in each half-precision dtype."""

FLOAT32_NOISE = 2.0**-22
"""The relative error of a few operations in float32."""

FLOAT32_ANGLE_ERROR = 1e-6
"""What computing angles in float32 can cost any pair, relative to the angle of the fastest pair."""

FAILED_PRECISION = 0.01
"""Precision has failed where a pair is off by this part of its length, on top of the rounding of its dtype."""


@dataclass(frozen=True)
class Angles:
    frequencies: Floats
    """Radians per position, with their signs, for the pairs that rotate."""
    uncertainty: Floats
    """How far each frequency may be from the true one, given the rounding of the results."""
    magnitude: float
    """What multiplies cos and sin."""
    noise: float
    """The relative rounding error of the results."""
    offset: float | None
    """What is added to every position. None if pairs rotate at position 0, and no offset explains that."""
    axes: Indices | None = None
    """The index of the coordinate that each pair follows, or -1 for none. None if no coordinates were given."""

    @classmethod
    def of(cls, rope: Rope, noise: float) -> "Angles":
        """The exact angles of a `Rope` with fixed frequencies, for the pairs of `Pairs.of(rope)`."""
        rotating = rope.frequencies() != 0
        frequencies = rope.frequencies()[rotating]
        axes = np.array(rope.axes._coordinates(), np.intp)[rotating] if rope.axes else None
        return cls(frequencies, np.zeros_like(frequencies), rope.attention_factor, noise, 0.0, axes)


def round_to(dtype: str, values: Floats) -> Floats:
    """Rounds to the significand of a half-precision dtype, whatever its range."""
    step = np.ldexp(1.0, np.frexp(values)[1] - HALF_BITS[dtype])
    return np.asarray(np.round(values / step) * step)


def half_dtype(values: Floats, uncertainty: Floats | float) -> str | None:
    """The half-precision dtype that can hold all these values, if one can."""
    return next((name for name in HALF_BITS if (np.abs(round_to(name, values) - values) <= uncertainty).all()), None)


def find_offset(rotations: Rotations, error: Floats, frequencies: Floats, uncertainty: Floats) -> float | None:
    """The position at which pairs of these frequencies have these rotations, each known to `error` radians."""
    if (np.abs(np.angle(rotations)) <= error).all():
        return 0.0
    slowest_first = [
        i for i in np.argsort(np.abs(frequencies)) if abs(frequencies[i]) > 4 * uncertainty[i] and error[i] < 1
    ]
    # The slowest pair gives a first estimate, up to whole turns. It takes several more pairs to confirm a whole turn.
    for turns in (0, 1, -1, 2, -2, 3, -3, 4, -4) if len(slowest_first) >= 8 else (0,):
        offset, doubt = turns and turns * np.pi * 2 / frequencies[slowest_first[0]], 0.0
        for i in slowest_first:
            offset += np.angle(rotations[i] * np.exp(-1j * offset * frequencies[i])) / frequencies[i]
            doubt = (error[i] + abs(offset) * (uncertainty[i] + FLOAT32_NOISE)) / abs(frequencies[i])
        missed = np.angle(rotations * np.exp(-1j * offset * frequencies))
        if (np.abs(missed) <= BEYOND_ROUNDING + error + abs(offset) * uncertainty).all():
            return simplest_between(offset - doubt, offset + doubt)
    return None
