"""Explains a dump whose frequencies are known by what the port did with the positions."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import permutations

import numpy as np

from .. import faults
from ..angles import HALF_BITS, Angles, find_offset, round_to
from ..arrays import Flags, Floats, swap_heads_and_sequence
from .angles import PairedDump
from .dump import Dump
from .tolerance import float32_error, misfits


@dataclass(frozen=True)
class Explanation:
    angles: Angles
    problem: str | None = None
    """A fault beyond those that the angles themselves show."""
    fails_from: float | None = None


def misplacements(dump: Dump) -> Iterator[tuple[str, Floats]]:
    """Ways to give vectors the wrong positions: a sentence, and the coordinates `(n, axes)` that they would get."""
    rows, heads, tokens = (dump.index(letter) for letter in "bhs")
    every_axis, swapped = np.ones(dump.given.shape[-1]), swap_heads_and_sequence(dump.layout)
    ways = [(faults.ROWS_SHARE_POSITIONS, dump.given[0, tokens])]
    ways += [(faults.IGNORES_POSITIONS, tokens[:, None] * every_axis)]
    if "h" in dump.layout:
        ways += [(faults.wrong_layout(swapped, dump.layout), dump.coordinates_in(swapped))]
        ways += [(faults.wrong_layout(swapped, dump.layout), dump.given[rows, 0] + heads[:, None])]
        ways += [
            (f"{faults.wrong_layout(swapped, dump.layout)} {faults.IGNORES_POSITIONS}", heads[:, None] * every_axis)
        ]
    for layout in ("".join(letters) + "d" for letters in permutations(dump.layout[:-1])):
        ways += [(faults.wrong_layout(layout, dump.layout), dump.coordinates_in(layout))]
    seen = [dump.coordinates]
    for sentence, coordinates in ways:
        if not any(np.array_equal(coordinates, other) for other in seen):
            seen.append(coordinates)
            yield sentence, coordinates


def explain_by_positions(data: PairedDump, angles: Angles) -> Explanation | None:
    """The one fault, if there is one, that together with these frequencies explains every vector."""
    dump = data.dump

    def wrong_at(coordinates: Floats, angles: Angles = angles) -> Flags:
        return np.asarray(misfits(dump, data.tolerance, data.pairs, angles, coordinates).any(axis=1))

    wrong = wrong_at(dump.coordinates)
    if not wrong.any():
        return Explanation(angles)
    for sentence, coordinates in misplacements(dump):
        if not wrong_at(coordinates).any():
            return Explanation(angles, sentence)

    first = float(dump.positions[wrong].min())
    shift = _shift(data, angles, wrong & (dump.positions == first))
    shifted = replace(angles, offset=shift)
    is_offset = shift and not wrong_at(dump.coordinates, shifted).any()
    # One token's position may be rounded by any amount. If that amount is 1, an offset is the likelier cause.
    dtypes = () if is_offset and shift in (1, -1) else HALF_BITS
    causes = [(faults.positions_rounded(dtype), round_to(dtype, dump.coordinates)) for dtype in dtypes]
    if shift and shift < 0 and not is_offset:
        causes += [(faults.table_ends(first + shift), np.minimum(dump.coordinates, first + shift))]
        # The first wrong token may lie several lengths of the table past its end.
        causes += [(faults.TABLE_WRAPS, dump.coordinates % (-shift // laps)) for laps in (1, 2, 3, 4) if laps <= -shift]
    for cause, coordinates in causes if dump.finite[wrong].any() else [(faults.NOT_FINITE, dump.coordinates)]:
        if not wrong_at(coordinates)[dump.finite].any():  # positions in float16 also overflow
            return Explanation(angles, faults.from_position(first, cause), first)
    if is_offset:
        return Explanation(shifted)

    # Some heads or rows are right throughout, at positions where others are wrong.
    for letter, sentence in (("h", faults.HEADS_DIFFER), ("b", faults.ROWS_DIFFER)):
        in_right_one = ~np.isin(dump.index(letter), dump.index(letter)[wrong]) & dump.before.any(axis=1)
        if (dump.positions[in_right_one] >= first).any():
            return Explanation(angles, sentence)
    return None


def _shift(data: PairedDump, angles: Angles, vectors: Flags) -> float | None:
    """How far from its own position the first of these vectors seems to stand."""
    coordinates = data.dump.coordinates[vectors][0]
    rotation, error = data.rotation(vectors & (data.dump.coordinates == coordinates).all(axis=1))
    positions = coordinates[0 if angles.axes is None else angles.axes]
    error = error + np.abs(positions) * (angles.uncertainty + float32_error(angles.frequencies))
    rest = rotation * np.exp(-1j * positions * angles.frequencies)
    return find_offset(rest, error, angles.frequencies, angles.uncertainty)
