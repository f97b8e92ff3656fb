"""Runs the probes of a function in order, and gathers what they find."""

import math
from dataclasses import replace

import numpy as np

from ...rope import Rope
from .. import compare, faults
from ..angles import Angles
from ..arrays import Floats
from ..base import BaseFit
from ..findings import Findings
from ..pairs import NotRope
from ..report import Diagnosis
from . import calls
from .angles import AngleReader, Sweep, find_axes, measure
from .far_positions import FailureSearch, check_stateless, run_sweep
from .function import TOKENS, Function, Refused
from .pairs import find_pairs, read_matrices


def examine_function(function: Function, layout: str, expected: Rope | None) -> Diagnosis:
    found = Findings()
    if function.layout != layout:
        found.problems.append(faults.wrong_layout(function.layout, layout))
    if function.ignores_positions:
        found.problems.append(faults.IGNORES_POSITIONS)
    try:
        _probe(function, expected, found)
    except NotRope as reason:
        found.problems.append(str(reason))
        found.facts.clear()
    except Refused as refusal:
        found.problems.append(f"Cannot tell what it does: it failed on a call like one that it had taken ({refusal}).")
        found.facts.clear()
    return found.diagnosis()


def _probe(function: Function, expected: Rope | None, found: Findings) -> None:
    short = expected.for_length(TOKENS) if expected else None
    matrices = read_matrices(function)
    pairs = find_pairs(function, matrices)
    found.add_pairs(pairs, short)
    if not len(pairs.inputs):
        return

    # Near positions come first, since a far one may change a function that keeps state.
    calls.check_shapes(function, matrices, found)
    calls.check_rows_of_positions(function, matrices, found)
    reader = AngleReader(function, pairs)
    if not function.ignores_positions:
        calls.check_unusual_positions(reader, _with_whole_turns(measure({0: reader.starting_at(0)}), short), found)
    sweep = run_sweep(reader)
    check_stateless(reader, sweep, found)

    angles = replace(_with_whole_turns(measure(sweep), short), axes=find_axes(reader, sweep))
    fit = found.add_angles(pairs, angles, short)
    search = _failure_search(reader, sweep, angles, fit, expected)
    if (failure := search.first_failure()) is not None:
        fixed = expected is not None and expected.for_length(failure + 1) == short
        found.facts["fails_from"] = search.explain(failure, found, fixed=fixed)
    calls.check_half_precision(reader, angles, found)

    if expected and expected.axes and angles.axes is None and (count := len(expected.axes.pairs)) > 1:
        (found.notes if found.problems else found.problems).append(
            "Cannot tell which pair follows which axis, since fn took one position for each token and no coordinates. "
            f"Let its second argument be (s, {count}), (b, s, {count}), ({count}, s) or ({count}, b, s)."
        )


def _with_whole_turns(angles: Angles, expected: Rope | None) -> Angles:
    """Whole positions show a frequency only modulo 2 pi. If those are the expected ones, this restores the rest."""
    if expected is None or not compare.same_frequencies(angles, expected):
        return angles
    turns = np.round((Angles.of(expected, angles.noise).frequencies - angles.frequencies) / math.tau)
    return replace(angles, frequencies=angles.frequencies + math.tau * turns)


def _failure_search(
    reader: AngleReader, sweep: Sweep, angles: Angles, fit: BaseFit | None, expected: Rope | None
) -> FailureSearch:
    """Far positions are judged by the frequencies that the function means to have, so no fault counts twice."""
    exact = np.zeros_like(angles.uncertainty)
    if expected and compare.same_frequencies(angles, short := expected.for_length(TOKENS)):
        rotating = short.frequencies() != 0

        def intended(n: int) -> tuple[Floats, float]:
            rope = expected.for_length(n)
            return rope.frequencies()[rotating], rope.attention_factor / short.attention_factor

        return FailureSearch(reader, sweep, angles, intended, exact)
    if fit and fit.dtype and fit.fitting == fit.pairs == len(angles.frequencies):
        unrounded = np.copysign(fit.frequencies(), angles.frequencies)
        return FailureSearch(reader, sweep, angles, lambda n: (unrounded, 1.0), exact)
    return FailureSearch(reader, sweep, angles, lambda n: (angles.frequencies, 1.0), angles.uncertainty)
