"""Compares a dump with the expected `Rope`, and looks for the cause if they differ."""

import math
from dataclasses import replace

import numpy as np

from ...rope import Rope
from .. import compare, faults
from ..angles import HALF_BITS, Angles
from ..arrays import Flags
from ..findings import Findings
from ..pairs import NotRope, Pairs
from ..report import Diagnosis
from ..text import ranges
from .angles import PairedDump, measure
from .confirm import confirm, explains
from .dump import Dump
from .mistakes import mistakes_to_name
from .pairs import find_pairs
from .positions import Explanation, explain_by_positions, misplacements
from .tolerance import Tolerance, length_errors, magnitudes, misfits, wrong_vectors


@np.errstate(all="ignore")  # dumps hold zeros, and a faulty one NaN and infinity
def examine_dump(dump: Dump, expected: Rope | None) -> Diagnosis:
    found = Findings()
    try:
        tolerance = _compare(dump, expected, found) if expected else _describe(dump, found)
    except NotRope as reason:
        return Diagnosis(problems=(str(reason),), notes=())
    if tolerance.widened:
        found.notes.append(
            f"Its output is less exact than {tolerance.dtype} would be, so errors up to {tolerance.relative:.2%} were "
            "allowed. Its input, cos or sin may be in half precision, or the dump may have few digits."
        )
    return found.diagnosis()


def _compare(dump: Dump, expected: Rope, found: Findings) -> Tolerance:
    length = max(math.floor(dump.given.max()) + 1, 1)
    fixed, short = expected.for_length(length), expected.for_length(1)
    pairs, sample = Pairs.of(fixed), dump.sample()
    tolerance = Tolerance.of(sample, pairs)
    angles = Angles.of(fixed, tolerance.noise)
    # The verdict rests on every vector. The search for a cause needs only a sample.
    wrong = np.concatenate([wrong_vectors(chunk, tolerance, pairs, angles) for chunk in dump.chunks()])
    if not wrong.any():
        confirm(sample, tolerance, expected, length, found)
        return tolerance

    sample, first = dump.sample(wrong), dump.positions[wrong].min()
    if short != fixed and not wrong_vectors(sample, tolerance, Pairs.of(short), Angles.of(short, 0.0)).any():
        found.add_pairs(Pairs.of(short), short)
        found.add_angles(Pairs.of(short), Angles.of(short, tolerance.noise), short)
        found.problems.append(f"In this sequence of {length} tokens, {faults.DOES_NOT_RESCALE}.")
        return tolerance
    usual = mistakes_to_name(fixed, tolerance.noise)
    if mistake := next((mistake for mistake in usual if explains(mistake, sample, tolerance)), None):
        found.add_pairs(mistake.pairs, fixed)
        if len(mistake.pairs.inputs):
            _add(Explanation(mistake.angles), mistake.pairs, fixed, found)
    else:
        _search(sample, fixed, found)
    if not found.problems:
        off = misfits(sample, tolerance, pairs, angles).any(axis=0)
        where = f"pairs {ranges(pairs.places()[off])}" if off.any() else "features that should only be copied"
        found.problems.append(
            f"Its result is wrong in {where}, first at position {first:.10g}, and no usual mistake explains that. "
            "Check its frequencies, and the dump's positions and layout. The inputs that `ropekit vectors` writes, or "
            "consecutive tokens from position 0, may show the cause."
        )
    if set(found.problems) & set(map(faults.frequencies_rounded, HALF_BITS)):
        found.facts.setdefault("fails_from", int(first))
    if found.facts.get("offset") and (dump.given.min() > 256 or not np.ptp(dump.given)):
        found.notes.append(
            "In this dump, rounded positions, a linear scaling or the end of a table can look like an offset. "
            "Consecutive tokens from position 0 would tell them apart."
        )
    return tolerance


def _describe(dump: Dump, found: Findings) -> Tolerance:
    """Without an expected `Rope`, only a dump that contradicts itself is wrong."""
    sample = dump.sample(~np.isfinite(dump.all_after).all(axis=-1).ravel())
    if not (np.diff(np.unique(sample.positions[sample.before.any(axis=1)])) <= 1).any():
        raise NotRope(
            "Cannot tell what it does without two tokens at neighbouring positions: dump 16 or more consecutive tokens "
            "whose features are not zero, or pass expected=."
        )
    data, explanation = _search(sample, None, found)
    if explanation is None and not found.problems:
        found.problems.append(
            "Its angles are not the positions times fixed frequencies: check the dump's positions and layout, and that "
            "angles are computed in float32. Pass expected= to learn more."
        )
    found.notes.append(f"Only positions {dump.given.min():.10g} to {dump.given.max():.10g} were seen.")
    if len(sample.chosen) < len(dump.chosen):
        found.notes.append("Only a sample of this large dump was read. With expected=, every number is checked.")
    return data.tolerance


def _search(dump: Dump, expected: Rope | None, found: Findings) -> tuple[PairedDump, Explanation | None]:
    """Measures the pairs and the angles, and adds what is wrong with them."""
    pairs = find_pairs(dump, expected)
    found.add_pairs(pairs, expected)
    data = PairedDump(dump, Tolerance.of(dump, pairs), pairs)
    if not len(pairs.inputs):
        return data, None
    if explanation := _explain(data, expected):
        _add(explanation, pairs, expected, found)
    elif expected:
        found.problems += compare.magnitude_difference(data.magnitude(), data.tolerance.noise, expected)
    return data, explanation


def _explain(data: PairedDump, expected: Rope | None) -> Explanation | None:
    """Tries explanations, from the simplest, until one covers every vector."""
    dump, wanted = data.dump, None
    if expected and np.count_nonzero(expected.frequencies()) == len(data.pairs.inputs):
        wanted = Angles.of(expected, data.tolerance.noise)
        if any(compare.magnitude_difference(data.magnitude(), wanted.noise, expected)):
            wanted = replace(wanted, magnitude=data.magnitude())
        if explanation := explain_by_positions(data, wanted):
            return explanation

    for sentence, coordinates in ((None, dump.coordinates), *misplacements(dump)):
        measured = measure(data, coordinates, wanted)
        if measured and not measured[1].any():
            angles = measured[0]
            # Any positions fit frequencies of zero, so those are no sign of misplaced ones.
            if sentence is None or (angles.offset == 0 and (abs(angles.frequencies) > angles.uncertainty).any()):
                return Explanation(angles, sentence)

    # The frequencies at the first positions of one head may explain the rest, with one more fault.
    one_head = data.take((dump.index("h") == dump.index("h").min()) & (dump.index("b") == dump.index("b").min()))
    measured = measure(one_head, one_head.dump.coordinates, wanted)
    near = measured[0] if measured and measured[0].offset == 0 else None
    if wanted and (explanation := _gradual_fault(data, wanted)):
        return explanation
    return (explain_by_positions(data, near) or _gradual_fault(data, near)) if near else None


def _gradual_fault(data: PairedDump, angles: Angles) -> Explanation | None:
    """A fault that grows with the position: a scale such as xPos's, or angles in half precision."""
    dump, tolerance, pairs = data.dump, data.tolerance, data.pairs

    def wrong(angles: Angles, dump: Dump = dump) -> Flags:
        return np.asarray(misfits(dump, tolerance, pairs, angles).any(axis=1))

    if not wrong(angles).any():
        return None
    first = float(dump.positions[wrong(angles)].min())
    resized = (length_errors(dump, pairs, tolerance.floor, angles.magnitude) > tolerance.relative).any(axis=1)
    own = magnitudes(dump, pairs)[:, 0]
    if resized.any():
        by_position = [own[(dump.positions == place) & np.isfinite(own)] for place in np.unique(dump.positions)]
        if any(np.ptp(group) > 2 * tolerance.relative * group.max() for group in by_position if group.size):
            raise NotRope(
                "Each head's length changes by a factor of its own, as if by a norm: dump the input after the QK norm."
            )
        return Explanation(angles, faults.from_position(first, faults.LENGTH_CHANGES), first)
    # Three roundings: of the position, the frequency and their product.
    loose = replace(
        angles, uncertainty=angles.uncertainty + 3 * 2.0 ** -min(HALF_BITS.values()) * abs(angles.frequencies)
    )
    return None if wrong(loose).any() else Explanation(angles, faults.from_position(first, faults.LOW_PRECISION), first)


def _add(explanation: Explanation, pairs: Pairs, expected: Rope | None, found: Findings) -> None:
    found.add_angles(pairs, explanation.angles, expected)
    if explanation.problem:
        found.problems.append(explanation.problem)
    if explanation.fails_from is not None:
        found.facts["fails_from"] = int(explanation.fails_from)
