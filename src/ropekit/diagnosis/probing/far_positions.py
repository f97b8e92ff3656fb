"""Finds the position from which a function's results go wrong, and says why they do."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass

import numpy as np

from .. import faults
from ..angles import FAILED_PRECISION, FLOAT32_ANGLE_ERROR, Angles
from ..arrays import Floats, Rotations
from ..base import allowed_error, stored_dtype
from ..findings import Findings
from .angles import AngleReader, Sweep
from .function import TOKENS, Refused

# The sweep ends at 2**20, since some functions build a table up to the largest position. It also starts between the
# powers of two, because only there is the product of position and frequency rounded.
_STARTS = [int(2**octave * step) for octave in range(2, 20) for step in (1, 1.37, 1.74)] + [2**20]
_FARTHEST_REPEAT = 2**17
_DTYPE_BY_LAST_EXACT_INTEGER = {2**8: "bfloat16", 2**11: "float16 or TF32"}


def run_sweep(reader: AngleReader) -> Sweep:
    """Calls the function at ever farther positions, until it raises or its result is not finite."""
    sweep = {0: reader.starting_at(0)}
    with suppress(Refused):
        for start in _STARTS:
            if not np.isfinite(rotations := reader.starting_at(start)).all():
                break
            sweep[start] = rotations
    return sweep


def check_stateless(reader: AngleReader, sweep: Sweep, found: Findings) -> None:
    """Repeats the sweep's calls from far to near, which must give the same results."""
    for start in sorted(sweep, reverse=True):
        if start <= _FARTHEST_REPEAT and start.bit_count() <= 1 and not _same(reader.starting_at(start), sweep[start]):
            found.problems.append(
                f"It remembers earlier calls: position {start} gives another result after a longer call. Compute the "
                "frequencies from each call's own length, and keep none."
            )
            return


@dataclass(frozen=True)
class FailureSearch:
    reader: AngleReader
    sweep: Sweep
    angles: Angles
    intended: Callable[[int], tuple[Floats, float]]
    """For a sequence of this length: the right frequencies, and the magnitude relative to a short sequence's."""
    uncertainty: Floats
    """The uncertainty of the intended frequencies."""

    def first_failure(self) -> int | None:
        """A position that fails while the few before it do not. No earlier position of the sweep fails."""
        good = 0
        for bad in _STARTS:
            if bad not in self.sweep or not self._right(bad, self.sweep[bad]):
                break
            good = bad
        else:
            return None
        while bad - good > 1:
            middle = (good + bad) // 2
            try:
                right = self._right(middle, self._read_afresh(middle))
            except Refused:
                right = False
            good, bad = (middle, bad) if right else (good, middle)
        return bad + TOKENS - 1

    def explain(self, position: int, found: Findings, *, fixed: bool) -> int | None:
        """Says why `position` fails. Returns it, or None if the function only raises or rescales from there.

        `fixed` says that the frequencies should not change with the sequence's length up to that position.
        """
        try:
            tokens = self._read_afresh(position - TOKENS + 1)
        except Refused as refusal:
            found.notes.append(f"Positions from {position} could not be probed ({refusal}).")
            return None
        last = tokens[-1]
        error = np.abs(last - self._wanted(position - TOKENS + 1)[-1]).max() / self.angles.magnitude
        if not np.isfinite(tokens).all():
            cause = faults.NOT_FINITE
        elif _same(last, self.sweep[0][0]):
            cause = faults.TABLE_WRAPS
        elif _same(last, tokens[-2]):
            cause = self._why_repeated(position, last)
        elif error < FLOAT32_ANGLE_ERROR * position * np.abs(self.angles.frequencies).max():
            found.notes.append(faults.float32_drift(position))
            return position
        elif self._frequencies_are_rounded():
            return position  # that fault has its own sentence
        elif not np.array_equal(self.intended(position + 1)[0], self.intended(1)[0]):
            cause = faults.DOES_NOT_RESCALE
        elif self._rescales(position):
            if not fixed:
                found.notes.append(
                    f"Its frequencies change once a call reaches position {position}, as those of dynamic NTK and "
                    "LongRoPE do. To check farther positions, pass an expected Rope that is right up to there."
                )
                return None
            cause = "all its frequencies change, and the expected ones do not. Check the scaling and its trained length"
        elif np.abs(np.abs(last) / self.angles.magnitude - 1).max() > FAILED_PRECISION / 2 + self.angles.noise:
            cause = faults.LENGTH_CHANGES
        else:
            cause = faults.LOW_PRECISION
        found.problems.append(faults.from_position(position, cause))
        return position

    def _read_afresh(self, start: int) -> Rotations:
        self.reader.starting_at(0)  # dynamic NTK in transformers forgets its longest call after a short one
        return self.reader.starting_at(start)

    def _wanted(self, start: int) -> Rotations:
        frequencies, growth = self.intended(start + TOKENS)
        return np.asarray(growth * self.sweep[0][0] * np.exp(1j * np.outer(start + np.arange(TOKENS), frequencies)))

    def _right(self, start: int, tokens: Rotations) -> bool:
        allowed = FAILED_PRECISION + 2 * self.angles.noise + (start + TOKENS) * self.uncertainty
        return bool((np.abs(tokens - self._wanted(start)) <= allowed * self.angles.magnitude).all())

    def _frequencies_are_rounded(self) -> bool:
        """Whether the measured frequencies are the intended ones only after rounding to half precision."""
        error = np.abs(self.angles.frequencies - self.intended(1)[0])
        return bool(stored_dtype(self.angles) and (error > allowed_error(self.angles)).any())

    def _why_repeated(self, position: int, rotations: Rotations) -> str:
        """Why `position` has the same `rotations` as the position before it."""
        with suppress(Refused):
            if _same(self.reader.starting_at(position + TOKENS)[-1], rotations):
                return faults.table_ends(position - 1)
        return faults.positions_rounded(_DTYPE_BY_LAST_EXACT_INTEGER.get(position - 1, "too few bits"))

    def _rescales(self, position: int) -> bool:
        """Whether a far token changes the result for a nearer one in the same call."""
        near = position - TOKENS
        with suppress(Refused):
            alone = self._read_afresh(near)[0]
            beside_far_token = self.reader.at(near, near + 1, near + 2, position)[0]
            return not self.reader.function.ignores_positions and not _same(alone, beside_far_token)
        return False


def _same(a: Rotations, b: Rotations) -> bool:
    return bool(np.abs(a - b).max() <= 1e-5 * np.abs(b).max())
