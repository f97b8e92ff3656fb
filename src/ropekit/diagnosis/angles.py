"""How far each pair turns: the frequencies, the magnitude and the offset."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from .pairs import COARSE, NotRope, Pairs
from .subject import Floats, Subject
from .text import roundest

Turns = NDArray[np.complex128]
"""`(s, pairs)`: what the pair (1, 0) becomes, as `cos + 1j * sin`."""

HALF_BITS = {"bfloat16": 8, "float16": 11}
"""Bits of significand."""

_FLOAT32_NOISE = 2.0**-22


@dataclass(frozen=True)
class Dial:
    """Reads every pair's angle in one call."""

    subject: Subject
    pairs: Pairs

    def run(self, start: int) -> Turns:
        return self._read(self.subject.run(self._vector(), start))

    def at(self, *positions: float) -> Turns:
        return self._read(self.subject.at(self._vector(), np.array(positions)))

    def _vector(self) -> Floats:
        return np.isin(np.arange(self.subject.head_dim), self.pairs.inputs[:, 0]).astype(np.float64)

    def _read(self, out: Floats) -> Turns:
        return np.take(out, self.pairs.outputs, axis=1).view(np.complex128)[..., 0]


@dataclass(frozen=True)
class Angles:
    frequencies: Floats
    """With their signs, for the pairs that turn."""
    blur: Floats
    """How far each may be from the truth, given the rounding of the results."""
    magnitude: float
    noise: float
    """The relative rounding error of the results."""
    offset: float | None
    """None where no offset explains the angles at position 0."""


def measure(runs: Mapping[int, Turns]) -> Angles:
    """`runs` holds the turns of the tokens from each start: 0, and as many powers of two as the function took."""
    near = runs[0]
    lengths = np.abs(near)
    magnitude = float(np.median(lengths))
    if lengths.max() - lengths.min() > 2 * COARSE * magnitude:
        raise NotRope(
            f"Cannot tell what it does: it multiplies a pair's length by {lengths.min():.3g} to {lengths.max():.3g}, "
            "depending on the pair or the position. A rotation keeps one magnitude."
        )
    dtype = half_dtype(near.view(np.float64), 0.0)
    noise = max(float(np.abs(lengths / magnitude - 1).max()), 2.0 ** -HALF_BITS[dtype] if dtype else _FLOAT32_NOISE)

    def error(turns: Turns) -> Floats:
        # A small sine keeps its relative precision, down to float16's smallest number.
        return np.asarray(2 * noise * np.minimum(1, 2 * np.abs(turns.imag) / magnitude) + 2.0**-25)

    # A float times a power of two is exact, so these positions show the stored frequencies even in half precision.
    frequencies, blur = np.angle(near[1] / near[0]), error(near[1]) + error(near[0])
    ladder = {2: near[2]} | {start: run[0] for start, run in runs.items() if start.bit_count() == 1}
    for position, turns in ladder.items():
        missed = np.angle(turns / near[0] * np.exp(-1j * position * frequencies))
        slack = error(turns) + error(near[0])
        if (np.abs(missed) > 0.01 + slack + position * (blur + _FLOAT32_NOISE * np.abs(frequencies))).any():
            break
        frequencies, blur = frequencies + missed / position, slack / position

    magnitude = roundest(magnitude * (1 - noise), magnitude * (1 + noise))
    return Angles(frequencies, blur, magnitude, noise, _offset(near[0], error(near[0]), frequencies, blur))


def half_dtype(values: Floats, blur: Floats | float) -> str | None:
    """The half-precision dtype that holds all these values, if one does."""
    exponents = np.frexp(values)[1]
    for name, bits in HALF_BITS.items():
        step = np.ldexp(1.0, exponents - bits)
        if (np.abs(np.round(values / step) * step - values) <= blur).all():
            return name
    return None


def _offset(turns: Turns, error: Floats, frequencies: Floats, blur: Floats) -> float | None:
    if (np.abs(np.angle(turns)) <= error).all():
        return 0.0
    # The slowest pair has not wrapped round; each faster one sharpens the estimate.
    offset = slack = 0.0
    for i in np.argsort(np.abs(frequencies)):
        if abs(frequencies[i]) > 4 * blur[i]:
            offset += np.angle(turns[i] * np.exp(-1j * offset * frequencies[i])) / frequencies[i]
            slack = (error[i] + abs(offset) * (blur[i] + _FLOAT32_NOISE)) / abs(frequencies[i])
    missed = np.angle(turns * np.exp(-1j * offset * frequencies))
    fits = (np.abs(missed) <= COARSE + abs(offset) * blur).all()
    return roundest(offset - slack, offset + slack) if fits else None
