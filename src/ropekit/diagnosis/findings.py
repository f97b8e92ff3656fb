"""Gathers measurements and sentences into a `Diagnosis`, whether they come from calls or from dumps."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from ..rope import Rope
from . import compare, faults
from .angles import Angles
from .base import BaseFit, axis_blocks, fit_base
from .pairs import Pairs
from .report import Diagnosis


@dataclass
class Findings:
    """The contents of a `Diagnosis`, while the checks add to them. Each `expected` has fixed frequencies."""

    problems: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    facts: dict[str, Any] = field(default_factory=dict)
    """The other fields of the `Diagnosis`."""

    def add_pairs(self, pairs: Pairs, expected: Rope | None) -> None:
        self.problems += compare.pair_differences(pairs, expected)
        self.facts["order"] = tuple(pairs.order.tolist())
        if not len(pairs.inputs):
            self.facts.update(rotary_start=0, rotary_dim=0, frequencies=())
        elif convention := pairs.convention():
            self.facts.update(zip(("pairing", "rotary_start", "rotary_dim"), convention, strict=True))
        else:
            first_pairs = ", ".join(map(str, pairs.inputs[:4].tolist()))
            self.notes.append(f"Its pairs follow no known pairing. They begin {first_pairs}.")

    def add_angles(self, pairs: Pairs, angles: Angles, expected: Rope | None) -> BaseFit | None:
        """Follows `add_pairs`. Returns the base that it found."""
        fit = fit_base(pairs, angles, expected)
        if expected:
            self.problems += compare.angle_differences(pairs, angles, fit, expected)
        elif fit and fit.dtype:
            self.problems.append(faults.frequencies_rounded(fit.dtype))
        if angles.offset is None:
            self.problems.append(
                "It rotates pairs at position 0, and not by an offset: is cos swapped with sin, or negated?"
            )
        self.notes += _notes(pairs, angles, fit, expected)

        count = self.facts.get("rotary_dim", 2 * len(pairs.inputs)) // 2
        frequencies, axes = np.zeros(count), np.full(count, -1)
        frequencies[pairs.places()] = angles.frequencies
        if angles.axes is not None:
            axes[pairs.places()] = angles.axes
        signs = set(np.sign(angles.frequencies[np.abs(angles.frequencies) > angles.uncertainty]))
        self.facts.update(
            direction=int(signs.pop()) if len(signs) == 1 else None,
            frequencies=tuple(frequencies.tolist()),
            axes=None if angles.axes is None else tuple(axes.tolist()),
            base=fit.base if fit else None,
            magnitude=angles.magnitude,
            offset=angles.offset,
        )
        return fit

    def diagnosis(self) -> Diagnosis:
        return Diagnosis(problems=tuple(self.problems), notes=tuple(self.notes), **self.facts)


def _notes(pairs: Pairs, angles: Angles, fit: BaseFit | None, expected: Rope | None) -> Iterator[str]:
    speeds = np.abs(angles.frequencies)
    if fit is None:
        yield "No base fits its frequencies." if len(speeds) > 1 else "One pair cannot show a base."
    elif not axis_blocks(pairs, expected):  # with those, the fit covers the pairs of one axis only
        if fit.factor != 1:
            yield f"Its frequencies are those of base {fit.base:.10g} divided by {fit.factor:.7g}."
        if fit.fitting < len(speeds):
            yield (
                f"The base fits the first {fit.fitting} of {fit.pairs} pairs, so the rest are scaled: the last "
                f"has {speeds[-1] / fit.frequencies()[len(speeds) - 1]:.4g} times its unscaled frequency."
            )
        if len(speeds) < fit.pairs:
            yield f"Only the first {len(speeds)} of its {fit.pairs} pairs rotate."
    if (doubt := (angles.uncertainty / np.maximum(speeds, angles.uncertainty)).max()) > 0.05:
        yield f"Its slowest frequencies could be measured only to {doubt:.0%}, so a smaller fault may be hidden."
    if expected and expected.softmax_factor != 1:
        yield f"Cannot tell whether attention multiplies its softmax scale by {expected.softmax_factor:.7g}."
