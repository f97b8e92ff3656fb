"""The frequency of each pair (`inv_freq` in most code), from a base, a scaling and the axes."""

import numpy as np

from .axes import Axes, Axial
from .scaling import Divisors, Frequencies, PerAxis, Scaling, Vector


def of_head(base: float, pairs: int, scaling: Scaling | None, axes: Axes | None) -> Vector:
    """With `Axial`, the frequencies and their scaling start anew for each axis. Otherwise they span the head."""
    counts = axes.pairs if isinstance(axes, Axial) else (pairs,)
    if isinstance(scaling, PerAxis):
        if not isinstance(axes, Axial) or len(scaling.scalings) != len(counts):
            raise ValueError(f"PerAxis has {len(scaling.scalings)} entries and needs Axial with as many, got {axes!r}")
        scalings = scaling.scalings
    elif len(counts) > 1 and isinstance(scaling, Divisors | Frequencies) and len(scaling.values) == pairs:
        return _scaled(of_head(base, pairs, None, axes), base, scaling)
    else:
        scalings = (scaling,) * len(counts)
    blocks = (_scaled(_unscaled(base, n), base, its) for n, its in zip(counts, scalings, strict=True) if n)
    return np.concatenate([np.empty(0), *blocks])


def _unscaled(base: float, pairs: int) -> Vector:
    # Python's power, because NumPy's vector one can be an ulp worse, and an ulp is 2e-7 radians at 2**31.
    try:
        return np.array([base ** (-i / pairs) for i in range(pairs)])
    except OverflowError:
        raise ValueError(f"base is too small for finite frequencies, got {base}") from None


def _scaled(frequencies: Vector, base: float, scaling: Scaling | None) -> Vector:
    if scaling is None:
        return frequencies
    try:
        with np.errstate(all="ignore"):
            scaled = np.asarray(scaling.scale(frequencies, base), np.float64)
    except ArithmeticError as error:
        raise ValueError(f"scaling {scaling!r} has a number too large or too small for float64: {error}") from None
    if scaled.shape != frequencies.shape or not np.isfinite(scaled).all():
        raise ValueError(f"scaling {scaling!r} must give {len(frequencies)} finite frequencies, got {scaled}")
    return scaled
