"""The base that fits measured frequencies."""

from dataclasses import dataclass

import numpy as np

from .angles import HALF_BITS, Angles, half_dtype
from .subject import Floats
from .text import roundest

FLOAT32_POWER = 5e-6
"""The relative error of a frequency that is computed in float32, by a power or by `exp` and `log`."""


@dataclass(frozen=True)
class Ladder:
    """Frequency `i` is `base ** (-i / pairs) / factor` for the first `fitting` pairs."""

    base: float
    factor: float
    pairs: int
    fitting: int
    dtype: str | None
    """The half-precision dtype whose rounding the fit had to allow for."""

    def frequencies(self) -> Floats:
        return np.asarray(self.base ** (-np.arange(self.pairs) / self.pairs) / self.factor)


def slack(angles: Angles, dtype: str | None = None) -> Floats:
    """How far each frequency may be from its formula's value, if computed in float32 or in `dtype`."""
    # Three roundings: of the base, the power and the reciprocal. Below 2**-14, float16 has fewer bits.
    relative = 3 * 2.0 ** -HALF_BITS[dtype] if dtype else FLOAT32_POWER
    return angles.blur + relative * np.abs(angles.frequencies) + (2.0**-25 if dtype == "float16" else 0.0)


def stored_dtype(angles: Angles) -> str | None:
    return half_dtype(angles.frequencies, angles.blur)


def fit(angles: Angles, pairs: int) -> Ladder | None:
    """The ladder of `pairs` steps that the most leading frequencies follow. Scalings leave the fastest pairs alone."""
    fits = (_fit(angles, pairs, dtype) for dtype in dict.fromkeys((None, stored_dtype(angles))))
    return max(filter(None, fits), key=lambda ladder: ladder.fitting, default=None)


def _fit(angles: Angles, pairs: int, dtype: str | None) -> Ladder | None:
    speeds, room = np.abs(angles.frequencies), slack(angles, dtype)
    if len(speeds) < 2 or speeds[0] <= room[0]:
        return None
    factor = roundest(1 / (speeds[0] + room[0]), 1 / (speeds[0] - room[0]))
    # Each pair confines the base to an interval.
    powers = -pairs / np.arange(1, len(speeds))
    with np.errstate(over="ignore", divide="ignore"):
        low = np.maximum.accumulate((factor * (speeds + room)[1:]) ** powers)
        high = np.minimum.accumulate((factor * np.maximum(speeds - room, 0)[1:]) ** powers)
    fitting = 1 + int((low <= high).sum())
    # Any two frequencies fit some base.
    if fitting < min(len(speeds), 4) or not np.isfinite(high[fitting - 2]):
        return None
    return Ladder(roundest(low[fitting - 2], high[fitting - 2]), factor, pairs, fitting, dtype)
