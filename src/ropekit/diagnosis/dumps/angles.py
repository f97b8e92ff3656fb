"""Measures a dump's frequencies, offset and axes, from how each pair's angle grows from token to token."""

from dataclasses import dataclass, replace

import numpy as np

from ..angles import Angles, find_offset
from ..arrays import Flags, Floats, Rotations
from ..pairs import Pairs
from ..text import simplest_between
from .dump import Dump
from .tolerance import Tolerance, as_complex, float32_error, magnitudes, misfits_of_phases


@dataclass(frozen=True)
class PairedDump:
    """A dump whose pairs are known, so that each pair's angle can be read."""

    dump: Dump
    tolerance: Tolerance
    pairs: Pairs

    def take(self, which: Flags) -> "PairedDump":
        return replace(self, dump=self.dump.take(which))

    def magnitude(self) -> float:
        """What multiplies the pairs at the first positions."""
        own = magnitudes(self.dump, self.pairs)[np.argsort(np.abs(self.dump.positions)), 0]
        own = own[np.isfinite(own)][:16]
        median, noise = float(np.median(own)) if own.size else 1.0, self.tolerance.noise
        return simplest_between(median * (1 - noise), median * (1 + noise))

    def rotation(self, vectors: Flags) -> tuple[Rotations, Floats]:
        """Each pair's mean rotation over these vectors, and by how many radians rounding may have changed it."""
        before = as_complex(self.dump.before[vectors], self.pairs.inputs)
        products = as_complex(self.dump.after[vectors], self.pairs.outputs) * before.conj()
        lengths = np.abs(before)
        error = (lengths * (lengths + self.tolerance.floor)).sum(axis=0) / (lengths**2).sum(axis=0)
        return np.exp(1j * np.angle(products.sum(axis=0))), np.nan_to_num(self.tolerance.relative * error, nan=np.pi)


@dataclass(frozen=True)
class _Line:
    """Each pair's angle as a straight line over the position. Every field has one value for each pair."""

    anchor: Floats
    """The position from which the line was drawn."""
    rotation: Rotations
    """The rotation at the anchor."""
    error: Floats
    frequencies: Floats
    uncertainty: Floats


def measure(data: PairedDump, coordinates: Floats, wanted: Angles | None) -> tuple[Angles, Flags] | None:
    """The angles that the first positions show, and the vectors `(n,)` that do not follow them.

    None without two neighbouring positions: whole turns may pass unseen between tokens that lie farther apart.
    `wanted`, the expected angles, only settles what the dump leaves open.
    """
    count, magnitude = len(data.pairs.inputs), data.magnitude()
    lines, misfits = {}, {}
    for axis, positions in enumerate(coordinates.T):
        if line := _draw_line(data, positions, stop_together=coordinates.shape[1] == 1):
            steps = positions[:, None] - line.anchor
            phases = np.angle(line.rotation) + steps * line.frequencies
            drift = (np.abs(positions)[:, None] + np.abs(line.anchor)) * float32_error(line.frequencies)
            doubt = line.error + np.abs(steps) * line.uncertainty + drift
            lines[axis] = line
            misfits[axis] = misfits_of_phases(data.dump, data.tolerance, data.pairs, magnitude, phases, doubt)
    usual = wanted.axes if wanted and wanted.axes is not None else np.zeros(count, np.intp)
    if not set(usual) <= set(lines):
        return None
    # A pair follows the axis that explains the most vectors, and its usual axis where several explain as many.
    axes = [min(lines, key=lambda axis: (misfits[axis][:, i].sum(), axis != usual[i])) for i in range(count)]
    line = _Line(*(np.array([getattr(lines[a], name)[i] for i, a in enumerate(axes)]) for name in _Line.__match_args__))
    wrong = np.any([misfits[axis][:, i] for i, axis in enumerate(axes)], axis=0)

    offset = _offset(line, line.frequencies, line.uncertainty)
    if wanted and (np.abs(line.frequencies - wanted.frequencies) <= line.uncertainty).all():
        # The exact frequencies reach back from a far anchor to position 0 with less doubt.
        sharper = _offset(line, wanted.frequencies, wanted.uncertainty)
        offset = sharper if sharper and abs(sharper) > 0.25 else offset
    found_axes = np.array(axes) if coordinates.shape[1] > 1 else None
    return Angles(line.frequencies, line.uncertainty, magnitude, data.tolerance.noise, offset, found_axes), wrong


def _draw_line(data: PairedDump, positions: Floats, *, stop_together: bool) -> _Line | None:
    """Each farther token narrows the interval that holds a frequency, up to the first token that contradicts it.

    `stop_together` ends all pairs' lines there. With axes, the pairs of the other axes contradict theirs at once.
    """
    places = np.unique(positions[data.dump.before.any(axis=1) & data.dump.finite])
    if not (neighbours := np.flatnonzero(np.diff(places) <= 1)).size:
        return None
    anchor = places[neighbours[np.abs(places[neighbours]).argmin()]]
    origin, origin_error = data.rotation(positions == anchor)
    nearest_first = places[np.argsort(np.abs(places - anchor), kind="stable")[1:]]
    gap = abs(nearest_first[0] - anchor)
    limit = np.full(len(origin), np.pi / gap)  # no faster frequency can be told from a slower one
    low, high, stopped = -2 * limit, 2 * limit, np.zeros(len(origin), bool)
    for place in nearest_first:
        step, middle, doubt = place - anchor, (low + high) / 2, (high - low) / 2
        rotation, error = data.rotation(positions == place)
        estimate = middle + np.angle(rotation / origin * np.exp(-1j * step * middle)) / step
        error = error + origin_error + (abs(place) + abs(anchor)) * float32_error(estimate)
        # A token says nothing about a pair that may have made another number of whole turns on the way there.
        usable = np.where(doubt < limit, abs(step) * doubt + error < np.pi, (abs(step) <= gap) & (error < 1))
        new_low = np.where(usable, np.maximum(low, estimate - error / abs(step)), low)
        new_high = np.where(usable, np.minimum(high, estimate + error / abs(step)), high)
        stopped |= (new_low > new_high).any() if stop_together else new_low > new_high
        low, high = np.where(stopped, low, new_low), np.where(stopped, high, new_high)
    return _Line(np.full(len(origin), anchor), origin, origin_error, (low + high) / 2, (high - low) / 2)


def _offset(line: _Line, frequencies: Floats, uncertainty: Floats) -> float | None:
    at_zero = line.rotation * np.exp(-1j * line.anchor * frequencies)
    error = line.error + np.abs(line.anchor) * (uncertainty + float32_error(frequencies))
    return find_offset(at_zero, error, frequencies, uncertainty)
