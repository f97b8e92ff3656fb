"""How far a right result may lie from the exact one, and which pairs of a dump lie farther from a given rotation."""

from dataclasses import dataclass

import numpy as np

from ..angles import FLOAT32_ANGLE_ERROR, HALF_BITS, Angles, half_dtype
from ..arrays import Flags, Floats, Indices, Rotations
from ..pairs import Pairs
from .dump import Dump

_ROUNDINGS = 5
"""The input, the tables, the products and the sum may each be rounded, and the result may be truncated."""

TOLERANCES = {"float32": 1e-4} | {name: _ROUNDINGS * 2.0**-bits for name, bits in reversed(HALF_BITS.items())}
"""Relative to a pair's length, from the finest. That of float32 also covers numbers printed with six digits."""


@dataclass(frozen=True)
class Tolerance:
    relative: float
    """One of `TOLERANCES`."""
    dtype: str
    """The narrowest dtype that holds every number of the output."""
    floor: float
    """Added to every pair's length, since printed digits and subnormal numbers lose more of a short pair."""

    @classmethod
    def of(cls, dump: Dump, pairs: Pairs | None = None) -> "Tolerance":
        """From the output's dtype, and from how well the lengths of `pairs` are kept, which no angle affects."""
        dump = dump.take(dump.finite)
        dtype = half_dtype(dump.after, 0.0) or "float32"
        sizes = np.abs(dump.before[dump.before != 0])
        floor = (float(np.median(sizes)) / 2 if sizes.size else 1.0) + (2.0**-14 if dtype == "float16" else 0.0)
        scatter = _scatter(dump, pairs, floor) if pairs and len(pairs.inputs) and len(dump.chosen) else 0.0
        own = TOLERANCES[dtype]
        if dtype != "float32" and scatter <= own / 2:
            return cls(own, dtype, floor)
        enough = (tolerance for tolerance in TOLERANCES.values() if tolerance >= max(own, 6 * scatter))
        return cls(next(enough, TOLERANCES["bfloat16"]), dtype, floor)

    @property
    def noise(self) -> float:
        """The relative size of one rounding."""
        return self.relative / _ROUNDINGS

    @property
    def widened(self) -> bool:
        """Whether the output is noisier than its dtype explains."""
        return self.relative > TOLERANCES[self.dtype]


def as_complex(features: Floats, pairs: Indices) -> Rotations:
    """`(n, pairs)`: each pair (a, b) as a + 1j * b."""
    return np.take(features, pairs, axis=1).view(np.complex128)[..., 0]


def magnitudes(dump: Dump, pairs: Pairs) -> Floats:
    """`(n, 1)`: by how much each vector's pairs grew. NaN for a vector of zeros."""
    before, after = dump.before[:, pairs.inputs.ravel()], dump.after[:, pairs.outputs.ravel()]
    return np.asarray(np.linalg.norm(after, axis=1) / np.linalg.norm(before, axis=1))[:, None]


def length_errors(dump: Dump, pairs: Pairs, floor: float, magnitude: Floats | float) -> Floats:
    """`(n, pairs)`: the relative change of each pair's length, apart from `magnitude`."""
    before, after = np.abs(as_complex(dump.before, pairs.inputs)), np.abs(as_complex(dump.after, pairs.outputs))
    return np.asarray(np.nan_to_num(np.abs(after / magnitude - before) / (before + floor)))


def _scatter(dump: Dump, pairs: Pairs, floor: float) -> float:
    # A scale that changes from token to token is a fault, not noise. Telling the two apart takes several pairs.
    own = np.nan_to_num(magnitudes(dump, pairs))
    return float(
        np.quantile(length_errors(dump, pairs, floor, own if len(pairs.inputs) >= 8 else np.median(own)), 0.99)
    )


def float32_error(frequencies: Floats) -> Floats:
    """For each pair, the radians per position that a right port may lose by computing angles in float32."""
    speeds = np.abs(frequencies)
    return np.asarray(np.minimum(FLOAT32_ANGLE_ERROR * speeds.max(initial=0.0), 1e-4 * speeds))


def pair_positions(coordinates: Floats, angles: Angles) -> Floats:
    """`(n, pairs)` or `(n, 1)`: the position that rotates each pair, offset included."""
    return (coordinates[:, :1] if angles.axes is None else coordinates[:, angles.axes]) + (angles.offset or 0.0)


def misfits(dump: Dump, tolerance: Tolerance, pairs: Pairs, angles: Angles, coordinates: Floats | None = None) -> Flags:
    """`(n, pairs)`: the pairs that these angles do not explain, at the dump's own coordinates or at other ones."""
    positions = pair_positions(dump.coordinates if coordinates is None else coordinates, angles)
    doubt = np.abs(positions) * (angles.uncertainty + float32_error(angles.frequencies))
    return misfits_of_phases(dump, tolerance, pairs, angles.magnitude, positions * angles.frequencies, doubt)


def misfits_of_phases(
    dump: Dump, tolerance: Tolerance, pairs: Pairs, magnitude: float, phases: Floats, doubt: Floats | float
) -> Flags:
    """`(n, pairs)`: the pairs that were not rotated by `phases`, give or take `doubt`, both in radians."""
    before, after = magnitude * as_complex(dump.before, pairs.inputs), as_complex(dump.after, pairs.outputs)
    cos, sin, length = np.cos(phases), np.sin(phases), np.abs(before)
    error = after - before * (cos + 1j * sin)
    # Rounding errs in proportion to the two products that make each feature. So beside a large partner, a small
    # feature shows a far smaller angle than the pair's length would. Noise of another origin has no such shape.
    share = 1.0 if tolerance.widened or tolerance.dtype == "float32" else 1 / 8
    common = tolerance.relative * share * (length + magnitude * tolerance.floor) + doubt * length
    a, b, cos, sin = np.abs(before.real), np.abs(before.imag), np.abs(cos), np.abs(sin)
    rounding = tolerance.relative * (1 - share)
    fits = np.abs(error.real) <= common + rounding * (a * cos + b * sin)
    fits &= np.abs(error.imag) <= common + rounding * (a * sin + b * cos)
    # However large the doubt about its angle, a pair keeps its length.
    return np.asarray(~(fits & (np.abs(np.abs(after) - length) <= 2 * tolerance.relative * (length + tolerance.floor))))


def changed_features(dump: Dump, tolerance: Tolerance, gains: Floats) -> Flags:
    """`(n, d)`: the features that are not just their input times `gains`."""
    wanted = gains * dump.before
    allowed = tolerance.relative / 2 * (np.abs(wanted) + tolerance.floor * (1 if tolerance.widened else 1 / 8))
    return np.asarray(~(np.abs(dump.after - wanted) <= allowed))


def wrong_vectors(dump: Dump, tolerance: Tolerance, pairs: Pairs, angles: Angles) -> Flags:
    """`(n,)`: the vectors in which a pair or a copied feature is not as these pairs and angles would leave it."""
    copied = np.setdiff1d(pairs.order, pairs.inputs)
    wrong = misfits(dump, tolerance, pairs, angles).any(axis=1)
    return np.asarray(wrong | changed_features(dump, tolerance, pairs.gains)[:, copied].any(axis=1))
