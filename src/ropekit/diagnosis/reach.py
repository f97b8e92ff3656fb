"""How far the function's results stay right, and what goes wrong there."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass

import numpy as np

from .angles import Angles, Dial, Turns
from .ladder import slack, stored_dtype
from .report import Findings
from .subject import RUN, Floats, Refused

TOLERANCE = 0.01
"""Precision has failed where a pair is off by this part of its length, on top of the rounding of its dtype."""

# No farther, since some functions build a table up to the largest position. The starts between the powers of two
# are where products are rounded.
_STARTS = [int(2**octave * step) for octave in range(2, 20) for step in (1, 1.37, 1.74)] + [2**20]
_FARTHEST_REPEAT = 2**17
_FLOAT32_ROUNDING = 1e-6
_ROUNDED_AFTER = {2**8: "bfloat16", 2**11: "float16 or TF32"}


def sweep(dial: Dial) -> dict[int, Turns]:
    """The runs from each start, up to the first that raises or is not finite."""
    runs = {0: dial.run(0)}
    with suppress(Refused):
        for start in _STARTS:
            if not np.isfinite(run := dial.run(start)).all():
                break
            runs[start] = run
    return runs


def check_memory(dial: Dial, runs: dict[int, Turns], found: Findings) -> None:
    """Repeats the sweep's calls from far to near."""
    for start in reversed(runs):
        if start <= _FARTHEST_REPEAT and start.bit_count() <= 1 and not _same(dial.run(start), runs[start]):
            found.problems.append(
                f"It remembers earlier calls: position {start} gives another result after a longer call. Compute the "
                "frequencies from each call's own length, and keep none."
            )
            return


@dataclass(frozen=True)
class Reach:
    dial: Dial
    runs: dict[int, Turns]
    angles: Angles
    truth: Callable[[int], tuple[Floats, float]]
    """For a sequence of this length: the right frequencies, and the magnitude over that of a short one."""
    blur: Floats
    """The uncertainty of those frequencies."""

    def first_failure(self) -> int | None:
        """A position that fails while the few before it do not. No earlier one of the sweep fails."""
        good = 0
        for bad in _STARTS:
            if bad not in self.runs or not self._right(bad, self.runs[bad]):
                break
            good = bad
        else:
            return None
        while bad - good > 1:
            middle = (good + bad) // 2
            try:
                right = self._right(middle, self._afresh(middle))
            except Refused:
                right = False
            good, bad = (middle, bad) if right else (good, middle)
        return bad + RUN - 1

    def explain(self, position: int, found: Findings, *, fixed: bool) -> int | None:
        """Says why `position` fails, and returns it unless the function merely ends or rescales there.

        `fixed` says that the frequencies are known not to change with the length up to there.
        """
        try:
            run = self._afresh(position - RUN + 1)
        except Refused as refusal:
            found.notes.append(f"Positions from {position} could not be probed ({refusal}).")
            return None
        rounding = np.abs(run[-1] - self._wanted(position - RUN + 1)[-1]).max() / self.angles.magnitude
        rounding /= position * np.abs(self.angles.frequencies).max()
        if not np.isfinite(run).all():
            cause = "it returns NaN or infinity. Keep positions and angles in float32 or better, within any table"
        elif _same(run[-1], self.runs[0][0]):
            cause = "it starts again at position 0. Lengthen its table, or raise an error past the end"
        elif _same(run[-1], run[-2]):
            cause = f"it gets the angles of position {position - 1}. " + self._why_merged(position, run[-1])
        elif rounding < _FLOAT32_ROUNDING:
            found.notes.append(f"From about position {position} it is off by over 1%, as float32 angles are.")
            return position
        elif self._drifts():
            return position  # the frequencies have their own sentence
        elif not np.array_equal(self.truth(position + 1)[0], self.truth(1)[0]):
            cause = "it does not rescale as the expected Rope does. Use the frequencies of for_length(n)"
        elif self._rescales(position):
            if not fixed:
                found.notes.append(
                    f"Its frequencies change once a call reaches position {position}, as those of dynamic NTK and "
                    "LongRoPE do. From there they can be checked only against an expected Rope that fits so far."
                )
                return None
            cause = "all its frequencies change, and the expected ones do not. Check the scaling and its trained length"
        elif np.abs(np.abs(run[-1]) / self.angles.magnitude - 1).max() > TOLERANCE / 2 + self.angles.noise:
            cause = "the length of its pairs changes. Remove any scale that depends on the position, such as xPos"
        else:
            cause = "its angles are off by over 1%. Keep frequencies, positions and angles in float32 or better"
        found.problems.append(f"From position {position}, {cause}.")
        return position

    def _afresh(self, start: int) -> Turns:
        self.dial.run(0)  # makes a function that remembers its longest call forget it, if it ever does
        return self.dial.run(start)

    def _wanted(self, start: int) -> Turns:
        frequencies, growth = self.truth(start + RUN)
        return np.asarray(growth * self.runs[0][0] * np.exp(1j * np.outer(start + np.arange(RUN), frequencies)))

    def _right(self, start: int, run: Turns) -> bool:
        allowed = TOLERANCE + 2 * self.angles.noise + (start + RUN) * self.blur
        return bool((np.abs(run - self._wanted(start)) <= allowed * self.angles.magnitude).all())

    def _drifts(self) -> bool:
        """Whether the measured frequencies are the true ones only after rounding to half precision."""
        drift = np.abs(self.angles.frequencies - self.truth(1)[0])
        return bool(stored_dtype(self.angles) and (drift > slack(self.angles)).any())

    def _why_merged(self, position: int, turns: Turns) -> str:
        with suppress(Refused):
            if _same(self.dial.run(position + RUN)[-1], turns):
                return "Its table ends there: lengthen it, or raise an error past the end"
        dtype = _ROUNDED_AFTER.get(position - 1, "too few bits")
        return f"Positions are rounded to {dtype}: multiply them by the frequencies in float32, outside autocast"

    def _rescales(self, position: int) -> bool:
        """Whether a far token changes the result for a near one in the same call."""
        near = position - RUN
        with suppress(Refused):
            before = self._afresh(near)[0]
            beside = self.dial.at(near, near + 1, near + 2, position)[0]
            return not self.dial.subject.counts and not _same(before, beside)
        return False


def _same(a: Turns, b: Turns) -> bool:
    return bool(np.abs(a - b).max() <= 1e-5 * np.abs(b).max())
