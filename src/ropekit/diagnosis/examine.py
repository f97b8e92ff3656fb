"""Gives a dump its verdict: it compares every number, and then looks for the cause, or for what a pass could hide."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np

from ..rope import Rope
from . import mistakes, report
from .compare import Findings, magnitude_difference
from .dump import TOLERANCES, Dump, Tolerance, inexact_vectors, largest_error, pair_positions
from .measure import PairedDump, find_pairs, keeps_lengths
from .mistakes import Mistake
from .report import CANNOT_TELL, Diagnosis, Finding, NotRope, ranges, span
from .rotation import (
    FAILED_PRECISION,
    HALF_BITS,
    Angles,
    Criteria,
    Flags,
    Pairs,
    Target,
    half_dtype,
    longest_unscaled,
    round_to,
)

_LARGEST_NOISE = 0.1
"""Up to this relative error, an output that is no rotation is still the right one, with noise."""


@np.errstate(all="ignore")  # dumps hold zeros, and a faulty one NaN and infinity
def examine_dump(dump: Dump, criteria: Criteria) -> Diagnosis:
    tolerance = Tolerance.of(dump.sample(), criteria.precision)
    found = Findings(facts={"positions": (float(dump.given.min()), float(dump.given.max())), "dtype": tolerance.dtype})
    try:
        if criteria.expected:
            _compare(dump, tolerance, criteria, criteria.expected, found)
        else:
            _describe(dump, tolerance, found)
    except NotRope as reason:
        is_noise = reason.finding.kind == "unexplained" and found.facts.get("error", np.inf) < _LARGEST_NOISE
        kept = {name: found.facts.get(name) for name in ("positions", "dtype", "error", "error_position")}
        return Findings([_imprecise(tolerance, None) if is_noise else reason.finding], facts=kept).diagnosis()
    return found.diagnosis()


def _compare(dump: Dump, tolerance: Tolerance, criteria: Criteria, expected: Rope, found: Findings) -> None:
    sample, targets = dump.sample(), criteria.targets(1)
    sample = sample.take(sample.finite)
    in_order = (target for target in targets if keeps_lengths(sample, target.pairs, tolerance))
    parts = dump.by_length(next(in_order, targets[0]) if targets[1:] and len(sample.chosen) else targets[0], expected)
    found.facts.update(largest_error(parts))
    # The verdict rests on every vector. The search for a cause needs only a sample.
    for target, part in parts:
        if (wrong := tolerance.wrong_vectors(part, target.pairs, target.angles)).any():
            _find_cause(part, wrong, tolerance, target, criteria, found)
            return
    _confirm([(target, part.sample()) for target, part in parts], tolerance, expected, found)
    if criteria.exact:
        _hold_to_the_promise(parts, criteria.precision, found)


def _find_cause(
    whole: Dump, wrong: Flags, strict: Tolerance, target: Target, criteria: Criteria, found: Findings
) -> None:
    dump, first = whole.sample(wrong), whole.positions[wrong].min()
    tolerance = strict.fitted(dump, target.pairs)
    if tolerance != strict and not tolerance.wrong_vectors(whole, target.pairs, target.angles).any():
        mistake: Mistake | None = Mistake("noise", target.pairs, target.angles, _imprecise(strict, tolerance))
    else:
        assert criteria.expected is not None
        # A port that switches at the wrong length is right in the other calls, so only the wrong vectors count there.
        off = whole.take(wrong).sample()
        length = int(whole.lengths[off.index("s")].min())
        lengths = mistakes.wrong_lengths(target, criteria.expected, length, int(whole.lengths.max()))
        mistake = _first(lengths, off, tolerance) or _first(mistakes.nameable(target, criteria), dump, tolerance)
    if mistake:
        found.problems += [mistake.finding] if mistake.finding else []
        found.add_pairs(mistake.pairs, target, compare=not mistake.finding)
        found.add_angles(mistake.pairs, mistake.angles, target, compare=not mistake.finding)
        if mistake.name == "rounding":
            found.facts["fails_from"] = int(first)
    else:
        _search(dump, strict, target, found)
    if not found.problems and tolerance != strict and found.facts["error"] < _LARGEST_NOISE:
        found.problems.append(_imprecise(strict, None))  # its pairs change length, which no wrong angle does
    if not found.problems:
        pairs = target.pairs.places()[strict.misfits(dump, target.pairs, target.angles).any(axis=0)]
        where = f"pairs {ranges(pairs)}" if pairs.size else "features that should only be copied"
        text = (
            f"Its result is wrong in {where}, first at position {first:.10g}, and no usual mistake explains that. "
            "Check its frequencies, and the dump's positions and layout. The inputs that `ropekit vectors` writes, or "
            "consecutive tokens from position 0, may show the cause."
        )
        found.problems.append(Finding("unexplained", text))
    if found.facts.get("offset") and (dump.given.min() > 256 or not np.ptp(dump.given)):
        found.notes.append(
            "In this dump, rounded positions, a linear scaling or the end of a table can look like an offset. "
            "Consecutive tokens from position 0 would tell them apart."
        )


def _first(candidates: Iterator[Mistake], dump: Dump, tolerance: Tolerance) -> Mistake | None:
    return next((mistake for mistake in candidates if mistake.explains(dump, tolerance)), None)


def _imprecise(strict: Tolerance, enough: Tolerance | None) -> Finding:
    text = f"Its output is less exact than {strict.dtype} would be."
    if enough is None:
        return Finding("precision", f"{text} No dtype's rounding explains that much noise: check its cos and sin.")
    return Finding(
        "precision",
        f"{text} If its input, cos or sin are meant to be in half precision, or the dump has few digits, give "
        f"--precision {enough.dtype} (precision= in Python), which allows errors up to {enough.relative:.2%}.",
    )


def _describe(dump: Dump, tolerance: Tolerance, found: Findings) -> None:
    """Without an expected `Rope`, only a dump that contradicts itself is wrong."""
    sample = dump.sample(~np.isfinite(dump.all_after).all(axis=-1).ravel())
    if not (np.diff(np.unique(sample.positions[sample.before.any(axis=1)])) <= 1).any():
        raise NotRope(
            CANNOT_TELL,
            "Cannot tell what it does without two tokens at neighbouring positions: dump 16 or more consecutive tokens "
            "whose features are not zero, or pass expected=.",
        )
    needed = _search(sample, tolerance, None, found)
    if needed is None and not found.problems:
        text = (
            "Its angles are not the positions times fixed frequencies: check the dump's positions and layout, and that "
            "angles are computed in float32. Pass expected= to learn more."
        )
        found.problems.append(Finding("unexplained", text))
    if needed != tolerance and not found.problems:
        found.problems.append(_imprecise(tolerance, needed))
    if len(sample.chosen) < len(dump.chosen):
        found.notes.append("Only a sample of this large dump was read. With expected=, every number is checked.")


def _search(dump: Dump, tolerance: Tolerance, target: Target | None, found: Findings) -> Tolerance | None:
    """Measures the rotation, and adds what is wrong with it. Returns the tolerance within which it fits the dump."""
    pairs = find_pairs(dump, tolerance, target)
    found.add_pairs(pairs, target)
    if not len(pairs.inputs):
        return None
    data = PairedDump(dump, tolerance.fitted(dump, pairs), pairs)
    if (explanation := mistakes.explain(data, target)) is None:
        if target:
            found.problems += magnitude_difference(data.magnitude(), data.tolerance.noise, target)
        return None
    found.add_angles(pairs, explanation.angles, target)
    if explanation.problem:
        found.problems.append(explanation.problem)
    if explanation.fails_from is not None:
        found.facts["fails_from"] = int(explanation.fails_from)
    return data.tolerance


def _confirm(parts: Sequence[tuple[Target, Dump]], tolerance: Tolerance, expected: Rope, found: Findings) -> None:
    """The dump agrees with the expected `Rope`. It passes if it holds enough to rule out the usual mistakes."""
    target, dump = parts[0]
    hidden = [mistake for mistake in mistakes.usual(target) if mistake.explains(dump, tolerance)]
    if hidden and parts[1:]:  # the longest calls have other frequencies, and may show more
        last_target, last = parts[-1]
        others = list(mistakes.usual(last_target))
        shown = {one.name for one in others} - {one.name for one in others if one.explains(last, tolerance)}
        hidden = [mistake for mistake in hidden if mistake.name not in shown]
    names = [mistake.name for mistake in hidden]
    needed = max((_position_that_shows(mistake, target.angles, tolerance) for mistake in hidden), default=0)
    limit = longest_unscaled(expected)
    if limit and dump.lengths.max() <= limit:
        names.append("no rescaling of long sequences")
        needed = max(needed, 2 * limit)
    if names:
        found.problems.append(_cannot_tell(list(dict.fromkeys(names)), needed, dump, tolerance))
        return

    found.add_pairs(target.pairs, target)
    found.add_angles(target.pairs, target.angles, target)
    if not len(target.pairs.inputs):
        return
    found.notes += _not_shown(dump, tolerance, target)
    if limit and not parts[1:]:
        found.notes.append(
            f"Its frequencies were checked for a sequence of {dump.lengths.max()} tokens. Those for up to {limit} "
            "tokens are other ones: dump a short sequence too, or use `ropekit vectors`."
        )
    for own, part in parts:
        phases = pair_positions(part.coordinates, own.angles) * own.angles.frequencies
        drifted = tolerance.misfits_of_phases(part, own.pairs, own.angles.magnitude, phases, FAILED_PRECISION)
        if drifted.any():
            found.facts["fails_from"] = int(part.positions[drifted.any(axis=1)].min())
            found.notes.append(report.float32_drift(found.facts["fails_from"]))
            break


def _position_that_shows(mistake: Mistake, angles: Angles, tolerance: Tolerance) -> int:
    """A power of two at which the mistake moves some pair by several times the tolerance."""
    gaps = np.abs(np.append(angles.frequencies, mistake.angles.frequencies))
    if len(mistake.angles.frequencies) == len(angles.frequencies):
        difference = np.abs(mistake.angles.frequencies - angles.frequencies)
        gaps = difference if difference.any() else gaps
        if not difference.any() and np.any(moved := mistake.angles.axes != angles.axes):
            gaps = np.abs(angles.frequencies[moved])
    return int(2 ** np.ceil(np.log2(max(4 * tolerance.relative / gaps.max(), 16))))


def _cannot_tell(names: list[str], needed: int, dump: Dump, tolerance: Tolerance) -> Finding:
    listed = names[0] if len(names) == 1 else f"{', '.join(names[:-1][:4])} or {names[-1]}"
    if dump.given.shape[-1] > 1:
        seen, wanted = "coordinate", f"tokens whose coordinates differ, and reach from 0 to {needed} on every axis"
    else:
        seen, wanted = "position", f"tokens from position 0 to {needed} or beyond"
    finer = ", in float32 if you can" if tolerance.relative > TOLERANCES["float32"] else ""
    nonzero = "" if dump.before.all() else " and with features that are not zero"
    return Finding(
        CANNOT_TELL,
        f"Cannot tell whether it is right: at {span(dump.given.min(), dump.given.max(), seen)}, the dump would look "
        f"the same with {listed}. "
        f"Dump {wanted}{nonzero}{finer}, or run the port on the inputs that `ropekit vectors` writes.",
    )


def _not_shown(dump: Dump, tolerance: Tolerance, target: Target) -> Iterator[str]:
    pairs, angles = target.pairs, target.angles
    doubled = replace(angles, frequencies=2 * angles.frequencies)
    if (slow := pairs.places()[~tolerance.misfits(dump, pairs, doubled).any(axis=0)]).size:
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
    return any(not tolerance.misfits(dump, pairs, *way).any() for way in ways)


def _hold_to_the_promise(parts: Sequence[tuple[Target, Dump]], precision: str | None, found: Findings) -> None:
    """By the dtype of the output's array, and not by that of its values: only `precision` relaxes this."""
    sample, order = parts[0][1].sample(), ["float64", *TOLERANCES]
    dtype = found.facts["dtype"] = max(sample.dtype, precision or "float64", key=order.index)
    missed = np.concatenate([dump.positions[inexact_vectors(dump, target, dtype)] for target, dump in parts])
    if not missed.size:
        return
    promises = {"float64": "1e-15 * (1000 + position)", "float32": "1e-6"}
    promise = promises.get(dtype, "one rounding to nearest")
    text = f"It is not exact from position {missed.min():.10g}: {dtype} should be within {promise}."
    in_float32 = np.array_equal(sample.after, sample.after.astype(np.float32))
    narrowest = half_dtype(sample.after, 0.0) or ("float32" if in_float32 else "float64")
    if order.index(narrowest) > order.index(dtype) and dtype not in HALF_BITS:
        text += (
            f" All its numbers fit {narrowest}. If that is meant, give --precision {narrowest} (precision= in Python)."
        )
    else:
        text += (
            " Keep the frequencies, the angles, and their cos and sin in float64, as examples/port.c does, and round "
            "the result once. A dump in text needs 9 digits, or 17 for float64."
        )
    found.problems.append(Finding("precision", text))
