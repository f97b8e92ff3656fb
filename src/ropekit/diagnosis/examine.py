"""Runs the probes in turn, and gathers what they find."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from ..rope import Rope
from . import compare, habits
from .angles import Angles, Dial, Turns, measure
from .ladder import Ladder, fit
from .pairs import NotRope, Pairs, find_pairs
from .reach import Reach, check_memory, sweep
from .report import Diagnosis, Findings
from .subject import RUN, Floats, Refused, Subject


def examine(subject: Subject, layout: str, expected: Rope | None) -> Diagnosis:
    found, facts = Findings(), {}
    if subject.layout != layout:
        found.problems.append(
            f"Its positions run along the heads axis: it is written for layout {subject.layout!r}, not {layout!r}. "
            "Transpose x, or broadcast cos and sin along the other axis."
        )
    if subject.counts:
        found.problems.append(
            "It ignores positions, which breaks decoding: pass them on, and put them in the key of any cache."
        )
    try:
        facts = _probe(subject, expected, found)
    except NotRope as reason:
        found.problems.append(str(reason))
    except Refused as refusal:
        found.problems.append(f"Cannot tell what it does: it failed on a call like one that it had taken ({refusal}).")
    return Diagnosis(problems=tuple(found.problems), notes=tuple(found.notes), **facts)


def _probe(subject: Subject, expected: Rope | None, found: Findings) -> dict[str, Any]:
    short = expected.for_length(RUN) if expected else None
    pairs = find_pairs(subject)
    order = tuple(pairs.order.tolist())
    found.problems += compare.scaled_outside(pairs, short)
    if not len(pairs.inputs):
        if short is None or short.frequencies().any() or order != tuple(sorted(order)):
            found.problems.append("No feature turns: check that its frequencies are set, and its result is returned.")
        return {"rotary_start": 0, "rotary_dim": 0, "order": order, "frequencies": ()}

    # Near calls come first, since a far one may change a function that keeps state.
    habits.check_shapes(subject, pairs, found)
    habits.check_rows_of_positions(subject, pairs, found)
    dial = Dial(subject, pairs)
    if not subject.counts:
        habits.check_odd_positions(dial, measure({0: dial.run(0)}), found)
    runs = sweep(dial)
    check_memory(dial, runs, found)

    angles = measure(runs)
    pairing, start, width = pairs.slice() or (None, None, None)
    frequencies = _spread(pairs, angles)
    ladder = fit(angles, len(frequencies)) if frequencies[: len(pairs.inputs)].all() else None
    if short:
        found.problems += compare.differences(pairs, angles, ladder, short)
    elif ladder and ladder.dtype:
        found.problems.append(compare.rounded(ladder.dtype))
    if angles.offset is None:
        found.problems.append(
            "It turns pairs at position 0, and not by an offset: is cos swapped with sin, or negated?"
        )
    found.notes += _notes(pairs, angles, ladder, short)

    reach = _reach(dial, runs, angles, ladder, expected)
    if (failure := reach.first_failure()) is not None:
        fixed = expected is not None and expected.for_length(failure + 1) == short
        failure = reach.explain(failure, found, fixed=fixed)
    habits.check_half_precision(dial, angles, found)
    signs = set(np.sign(angles.frequencies[np.abs(angles.frequencies) > angles.blur]))
    return {
        "pairing": pairing,
        "direction": int(signs.pop()) if len(signs) == 1 else None,
        "rotary_start": start,
        "rotary_dim": width,
        "order": order,
        "frequencies": tuple(frequencies.tolist()),
        "base": ladder.base if ladder else None,
        "magnitude": angles.magnitude,
        "offset": angles.offset,
        "fails_from": failure,
    }


def _spread(pairs: Pairs, angles: Angles) -> Floats:
    """A frequency for every pair of the slice: zero for those that stand still."""
    if (found := pairs.slice()) is None:
        return angles.frequencies
    pairing, start, width = found
    frequencies = np.zeros(width // 2)
    frequencies[(pairs.inputs[:, 0] - start) // (1 if pairing == "half" else 2)] = angles.frequencies
    return frequencies


def _reach(dial: Dial, runs: dict[int, Turns], angles: Angles, ladder: Ladder | None, expected: Rope | None) -> Reach:
    """Precision is judged by the frequencies that the function means to have, so other faults do not count twice."""
    exact = np.zeros_like(angles.blur)
    if expected and compare.matching(angles, short := expected.for_length(RUN)):
        turning = short.frequencies() != 0

        def truth(n: int) -> tuple[Floats, float]:
            rope = expected.for_length(n)
            return rope.frequencies()[turning], rope.attention_factor / short.attention_factor

        return Reach(dial, runs, angles, truth, exact)
    if ladder and ladder.dtype and ladder.fitting == ladder.pairs:
        unrounded = np.copysign(ladder.frequencies(), angles.frequencies)
        return Reach(dial, runs, angles, lambda n: (unrounded, 1.0), exact)
    return Reach(dial, runs, angles, lambda n: (angles.frequencies, 1.0), angles.blur)


def _notes(pairs: Pairs, angles: Angles, ladder: Ladder | None, expected: Rope | None) -> Iterator[str]:
    speeds = np.abs(angles.frequencies)
    if pairs.slice() is None:
        yield f"Its pairs follow neither pairing. They begin {', '.join(map(str, pairs.inputs[:4].tolist()))}."
    if ladder is None:
        yield "No base fits its frequencies." if len(speeds) > 1 else "One pair cannot show a base."
    else:
        if ladder.factor != 1:
            yield f"Its frequencies are those of base {ladder.base:.10g} divided by {ladder.factor:.7g}."
        if ladder.fitting < len(speeds):
            yield (
                f"The base fits the first {ladder.fitting} of {ladder.pairs} pairs, so the rest are scaled: the last "
                f"has {speeds[-1] / ladder.frequencies()[len(speeds) - 1]:.4g} times its plain frequency."
            )
        if len(speeds) < ladder.pairs:
            yield f"Only the first {len(speeds)} of its {ladder.pairs} pairs turn."
    if (doubt := (angles.blur / np.maximum(speeds, angles.blur)).max()) > 0.05:
        yield f"Its slowest frequencies could be measured only to {doubt:.0%}, so a smaller fault may be hidden."
    if expected and expected.axes:
        yield "Cannot tell which pair follows which axis: a position gives every axis the same coordinate."
    if expected and expected.softmax_factor != 1:
        yield f"Cannot tell whether attention multiplies its softmax scale by {expected.softmax_factor:.7g}."
