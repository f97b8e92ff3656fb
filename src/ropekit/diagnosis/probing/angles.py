"""Measures a function's frequencies, magnitude, offset and axes, from what it does to the pair (1, 0)."""

from collections.abc import Mapping
from dataclasses import dataclass, replace

import numpy as np

from ..angles import FLOAT32_NOISE, HALF_BITS, Angles, find_offset, half_dtype
from ..arrays import Floats, Indices, Rotations
from ..pairs import BEYOND_ROUNDING, NotRope, Pairs
from ..text import simplest_between
from .function import Function

Sweep = Mapping[int, Rotations]
"""For each starting position, the rotations `(TOKENS, pairs)` of the tokens from there."""

_FARTHEST_COORDINATE = 1024


@dataclass(frozen=True)
class AngleReader:
    """Reads the rotation of every pair in one call."""

    function: Function
    pairs: Pairs

    def starting_at(self, start: int) -> Rotations:
        return self._read(self.function.starting_at(self._unit_pairs(), start))

    def at(self, *positions: float) -> Rotations:
        return self._read(self.function.at(self._unit_pairs(), np.array(positions)))

    def _unit_pairs(self) -> Floats:
        return np.isin(np.arange(self.function.head_dim), self.pairs.inputs[:, 0]).astype(np.float64)

    def _read(self, out: Floats) -> Rotations:
        return np.take(out, self.pairs.outputs, axis=1).view(np.complex128)[..., 0]


def measure(sweep: Sweep) -> Angles:
    """`sweep` starts at 0, and at as many powers of two as the function took."""
    near = sweep[0]
    lengths = np.abs(near)
    magnitude = float(np.median(lengths))
    if lengths.max() - lengths.min() > 2 * BEYOND_ROUNDING * magnitude:
        raise NotRope(
            f"Cannot tell what it does: it multiplies a pair's length by {lengths.min():.3g} to {lengths.max():.3g}, "
            "depending on the pair or the position. A rotation keeps one magnitude."
        )
    dtype = half_dtype(near.view(np.float64), 0.0)
    noise = max(float(np.abs(lengths / magnitude - 1).max()), 2.0 ** -HALF_BITS[dtype] if dtype else FLOAT32_NOISE)

    def angle_error(rotations: Rotations) -> Floats:
        # A small sine keeps its relative precision, down to float16's smallest number.
        return np.asarray(2 * noise * np.minimum(1, 2 * np.abs(rotations.imag) / magnitude) + 2.0**-25)

    # A float times a power of two is exact, so these positions show the stored frequencies even in half precision.
    frequencies, uncertainty = np.angle(near[1] / near[0]), angle_error(near[1]) + angle_error(near[0])
    at_powers_of_two = {2: near[2]} | {start: tokens[0] for start, tokens in sweep.items() if start.bit_count() == 1}
    for position, rotations in at_powers_of_two.items():
        missed = np.angle(rotations / near[0] * np.exp(-1j * position * frequencies))
        error = angle_error(rotations) + angle_error(near[0])
        if (np.abs(missed) > 0.01 + error + position * (uncertainty + FLOAT32_NOISE * np.abs(frequencies))).any():
            break
        frequencies, uncertainty = frequencies + missed / position, error / position

    magnitude = simplest_between(magnitude * (1 - noise), magnitude * (1 + noise))
    offset = find_offset(near[0], angle_error(near[0]), frequencies, uncertainty)
    return Angles(frequencies, uncertainty, magnitude, noise, offset)


def find_axes(reader: AngleReader, sweep: Sweep) -> Indices | None:
    """For each pair, the axis that rotates it alone as far as all axes together do, or -1. None without coordinates."""
    count = len(reader.function.moving_axes)
    if not count or reader.function.ignores_positions:
        return None
    start = max(start for start in sweep if start <= _FARTHEST_COORDINATE)
    misses = []
    for axis in range(count):
        function = replace(reader.function, moving_axes=tuple(other == axis for other in range(count)))
        misses.append(np.abs(replace(reader, function=function).starting_at(start) - sweep[start]).max(axis=0))
    movement = np.abs(sweep[start] - sweep[0][0]).max(axis=0)
    return np.where(np.min(misses, axis=0) <= BEYOND_ROUNDING * movement, np.argmin(misses, axis=0), -1)
