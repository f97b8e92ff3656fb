"""Decides whether a dump that agrees with the expected `Rope` holds enough to show that the port is right."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from ...core.plan import POSITION_LIMIT
from ...rope import Rope
from .. import faults
from ..angles import FAILED_PRECISION, HALF_BITS, Angles, round_to
from ..findings import Findings
from ..pairs import Pairs
from ..text import ranges
from .dump import Dump
from .mistakes import Mistake, mistakes
from .tolerance import TOLERANCES, Tolerance, misfits, misfits_of_phases, pair_positions, wrong_vectors


def confirm(dump: Dump, tolerance: Tolerance, expected: Rope, length: int, found: Findings) -> None:
    """`length` is the length of sequence that the dump's positions imply."""
    fixed = expected.for_length(length)
    pairs, angles = Pairs.of(fixed), Angles.of(fixed, tolerance.noise)
    hidden = [mistake for mistake in mistakes(fixed, tolerance.noise) if explains(mistake, dump, tolerance)]
    names = [mistake.name for mistake in hidden]
    needed = max((_position_that_shows(mistake, angles, tolerance) for mistake in hidden), default=0)
    if longer := length_that_rescales(expected, length):
        names.append("no rescaling of long sequences")
        needed = max(needed, longer)
    if names:
        found.problems.append(_cannot_tell(list(dict.fromkeys(names)), needed, dump, tolerance))
        return

    found.add_pairs(pairs, fixed)
    if len(pairs.inputs):
        found.add_angles(pairs, angles, fixed)
        found.notes += _not_shown(dump, tolerance, pairs, angles)
        if expected.for_length(1) != fixed:
            found.notes.append(f"Its frequencies were checked for {length} tokens. Other lengths have other ones.")
        phases = pair_positions(dump.coordinates, angles) * angles.frequencies
        drifted = misfits_of_phases(dump, tolerance, pairs, angles.magnitude, phases, FAILED_PRECISION).any(axis=1)
        if drifted.any():
            found.facts["fails_from"] = int(dump.positions[drifted].min())
            found.notes.append(faults.float32_drift(found.facts["fails_from"]))


def explains(mistake: Mistake, dump: Dump, tolerance: Tolerance) -> bool:
    """Whether a port with this mistake could have written the dump. A few vectors rule out most mistakes quickly."""
    few = dump.take(slice(None, None, -max(len(dump.chosen) // 8, 1)))
    return not any(wrong_vectors(part, tolerance, mistake.pairs, mistake.angles).any() for part in (few, dump))


def length_that_rescales(expected: Rope, length: int) -> int:
    """A length at which dynamic NTK or LongRoPE has changed the frequencies, if it has not at `length`; or else 0."""
    short = expected.for_length(1)
    if short is expected or expected.for_length(length) != short:
        return 0
    return next((2**k for k in range(POSITION_LIMIT.bit_length()) if expected.for_length(2**k) != short), 0)


def _position_that_shows(mistake: Mistake, angles: Angles, tolerance: Tolerance) -> int:
    """A power of two at which the mistake moves some pair by several times the tolerance."""
    gaps = np.abs(np.append(angles.frequencies, mistake.angles.frequencies))
    if len(mistake.angles.frequencies) == len(angles.frequencies):
        difference = np.abs(mistake.angles.frequencies - angles.frequencies)
        gaps = difference if difference.any() else gaps
        if not difference.any() and np.any(moved := mistake.angles.axes != angles.axes):
            gaps = np.abs(angles.frequencies[moved])
    return int(2 ** np.ceil(np.log2(max(4 * tolerance.relative / gaps.max(), 16))))


def _cannot_tell(names: list[str], needed: int, dump: Dump, tolerance: Tolerance) -> str:
    listed = names[0] if len(names) == 1 else f"{', '.join(names[:-1][:4])} or {names[-1]}"
    low, high = dump.given.min(), dump.given.max()
    if dump.given.shape[-1] > 1:
        seen, wanted = "coordinates", f"tokens whose coordinates differ, and reach from 0 to {needed} on every axis"
    else:
        seen, wanted = "positions", f"tokens from position 0 to {needed} or beyond"
    seen = f"{seen} {low:.10g} to {high:.10g}" if low < high else f"{seen[:-1]} {low:.10g} alone"
    finer = ", in float32 if you can" if tolerance.relative > TOLERANCES["float32"] else ""
    nonzero = "" if dump.before.all() else " and with features that are not zero"
    return (
        f"Cannot tell whether it is right: at {seen}, the dump would look the same with {listed}. "
        f"Dump {wanted}{nonzero}{finer}, or run the port on the inputs that `ropekit vectors` writes."
    )


def _not_shown(dump: Dump, tolerance: Tolerance, pairs: Pairs, angles: Angles) -> Iterator[str]:
    doubled = replace(angles, frequencies=2 * angles.frequencies)
    if (slow := pairs.places()[~misfits(dump, tolerance, pairs, doubled).any(axis=0)]).size:
        yield f"Pairs {ranges(slow)} rotate too little in this dump for their own frequencies to be checked."
    if _hides_half_precision(dump, tolerance, pairs, angles):
        yield (
            f"The dump ends at position {dump.given.max():.10g}, and would look the same if positions or frequencies "
            "were in half precision. Consecutive tokens past position 2048 would show that."
        )
    if (dump.given == np.arange(dump.given.shape[1])[:, None]).all():
        yield "Its positions count from 0, so the dump cannot show a port that ignores them, as decoding would."


def _hides_half_precision(dump: Dump, tolerance: Tolerance, pairs: Pairs, angles: Angles) -> bool:
    """This is a note and no reason to withhold a pass, or no prompt under 2,049 tokens could pass."""
    ways = [(angles, round_to(dtype, dump.coordinates)) for dtype in HALF_BITS]
    for dtype in HALF_BITS:
        if not np.array_equal(rounded := round_to(dtype, angles.frequencies), angles.frequencies):
            ways.append((replace(angles, frequencies=rounded), dump.coordinates))
    return any(not misfits(dump, tolerance, pairs, *way).any() for way in ways)
