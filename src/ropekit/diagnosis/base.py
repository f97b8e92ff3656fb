"""Finds the base (`rope_theta`) behind measured frequencies."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from ..axes import Axial
from ..rope import Rope
from .angles import HALF_BITS, Angles, half_dtype
from .arrays import Floats
from .pairs import Pairs
from .text import simplest_between

_FLOAT32_POWER_ERROR = 5e-6
"""The relative error of a frequency that is computed in float32, by a power or by `exp` and `log`."""


@dataclass(frozen=True)
class BaseFit:
    """Of `pairs` frequencies, the first `fitting` follow the formula `base ** (-i / pairs) / factor`."""

    base: float
    factor: float
    pairs: int
    fitting: int
    dtype: str | None
    """The half-precision dtype whose rounding the fit had to allow for."""

    def frequencies(self) -> Floats:
        return np.asarray(self.base ** (-np.arange(self.pairs) / self.pairs) / self.factor)


def allowed_error(angles: Angles, dtype: str | None = None) -> Floats:
    """How far each measured frequency may be from its formula's value, if that was computed in float32 or `dtype`."""
    # Three roundings: of the base, the power and the reciprocal. Below 2**-14, float16 has fewer bits.
    relative = 3 * 2.0 ** -HALF_BITS[dtype] if dtype else _FLOAT32_POWER_ERROR
    return angles.uncertainty + relative * np.abs(angles.frequencies) + (2.0**-25 if dtype == "float16" else 0.0)


def stored_dtype(angles: Angles) -> str | None:
    """The half-precision dtype that the frequencies may have been stored in."""
    return half_dtype(angles.frequencies, angles.uncertainty)


def axis_blocks(pairs: Pairs, expected: Rope | None) -> Sequence[int]:
    """The number of pairs of each axis, if each axis's frequencies start again from 1. Otherwise empty."""
    if expected and isinstance(expected.axes, Axial) and sum(expected.axes.pairs) == len(pairs.inputs):
        return expected.axes.pairs
    return pairs.blocks() if (found := pairs.convention()) and found[0] == "half_per_axis" else ()


def fit_base(pairs: Pairs, angles: Angles, expected: Rope | None) -> BaseFit | None:
    """The base that explains the most frequencies, counted from the first: scalings leave the fastest pairs alone."""
    count = len(pairs.inputs)
    if blocks := axis_blocks(pairs, expected):
        count = max(blocks)  # the axis with the most pairs shows the base best
        start = sum(blocks[: blocks.index(count)])
        block = slice(start, start + count)
        angles = replace(angles, frequencies=angles.frequencies[block], uncertainty=angles.uncertainty[block])
    elif convention := pairs.convention():
        if pairs.places()[-1] >= count:  # a pair with a frequency of zero comes before one that rotates
            return None
        count = convention[2] // 2
    fits = (_fit(angles, count, dtype) for dtype in dict.fromkeys((None, stored_dtype(angles))))
    return max(filter(None, fits), key=lambda fit: fit.fitting, default=None)


def fit_base_under_scaling(angles: Angles, expected: Rope) -> BaseFit | None:
    """The base that remains once the expected scaling is divided out, for those that change the fast pairs too."""
    scaled = expected.frequencies()
    divisors = replace(expected, scaling=None).frequencies()[scaled != 0] / scaled[scaled != 0]
    plain = replace(angles, frequencies=angles.frequencies * divisors, uncertainty=angles.uncertainty * abs(divisors))
    return _fit(plain, len(scaled), None)


def _fit(angles: Angles, pairs: int, dtype: str | None) -> BaseFit | None:
    speeds, error = np.abs(angles.frequencies), allowed_error(angles, dtype)
    if len(speeds) < 2 or speeds[0] <= error[0]:
        return None
    factor = simplest_between(1 / (speeds[0] + error[0]), 1 / (speeds[0] - error[0]))
    # Each pair confines the base to an interval.
    powers = -pairs / np.arange(1, len(speeds))
    with np.errstate(over="ignore", divide="ignore"):
        low = np.maximum.accumulate((factor * (speeds + error)[1:]) ** powers)
        high = np.minimum.accumulate((factor * np.maximum(speeds - error, 0)[1:]) ** powers)
    fitting = 1 + int((low <= high).sum())
    # Any two frequencies fit some base, so it takes a few more to count as a fit.
    if fitting < min(len(speeds), 4) or not np.isfinite(high[fitting - 2]):
        return None
    return BaseFit(simplest_between(low[fitting - 2], high[fitting - 2]), factor, pairs, fitting, dtype)
