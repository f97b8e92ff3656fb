"""The usual mistakes in porting a `Rope`, each as what the port would then compute.

A dump that fails is named after the first mistake that explains it. A dump passes only if none of the usual ones would.
"""

from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import combinations, permutations
from typing import Any

import numpy as np

from ..axes import Axial, Interleaved, Sections
from ..rope import Rope
from ..scaling import Linear, Llama3, Proportional, Yarn
from . import report
from .compare import magnitude_difference
from .dump import Dump, Tolerance, length_errors, magnitudes, swap_heads_and_sequence
from .measure import PairedDump, find_offset, measure
from .report import Finding, NotRope
from .rotation import HALF_BITS, Angles, Criteria, Flags, Floats, Pairs, Target, longest_unscaled, round_to

_USUAL_BASES = (1e4, 5e5, 1e6, 1e5)
_Change = tuple[str, dict[str, Any]]
"""A mistake's name, and the fields that it changes."""


@dataclass(frozen=True)
class Mistake:
    name: str
    """Completes "the dump would look the same with ..."."""
    pairs: Pairs
    angles: Angles
    finding: Finding | None = None
    """Its cause, where a list of what differs from the target would miss that."""

    def explains(self, dump: Dump, tolerance: Tolerance) -> bool:
        """Whether a port with this mistake could have written the dump. A few vectors rule out most mistakes."""
        few = dump.take(slice(None, None, -max(len(dump.chosen) // 8, 1)))
        return not any(tolerance.wrong_vectors(part, self.pairs, self.angles).any() for part in (few, dump))


def usual(target: Target) -> Iterator[Mistake]:
    """Those that a dump must rule out to pass."""
    yield from _changed(target, _other_ropes(target.rope), _other_angles(target.angles))
    pairs, angles = target.pairs, target.angles
    if angles.axes is not None:
        for moving in (angles.axes != axis for axis in np.unique(angles.axes)):
            yield Mistake(
                "an axis that stands still",
                replace(pairs, inputs=pairs.inputs[moving], outputs=pairs.outputs[moving]),
                Angles(
                    angles.frequencies[moving], angles.uncertainty[moving], angles.magnitude, 0, 0, angles.axes[moving]
                ),
            )


def nameable(target: Target, criteria: Criteria) -> Iterator[Mistake]:
    """Also those that a dump need not rule out: they are rare, or so slight that they show only at far positions."""
    rope, frequencies = target.rope, target.angles.frequencies
    yield from _changed(
        target, [], [("rounding", {"frequencies": round_to(dtype, frequencies)}) for dtype in HALF_BITS]
    )
    yield from mix_ups(target, criteria)
    yield from usual(target)
    ropes: list[_Change] = [("another base", {"base": rope.base ** (2 * len(rope.frequencies()) / rope.head_dim)})]
    ropes += [("another rotated slice", {"rotary_dim": other}) for other in range(8, rope.head_dim, 8)]
    yield from _changed(target, ropes, [("reversed frequencies", {"frequencies": frequencies[::-1]})])


def mix_ups(target: Target, criteria: Criteria) -> Iterator[Mistake]:
    """Right rotations in the wrong place. Each would otherwise pass for some wrong frequencies and magnitude."""
    pairs, angles, rope = target.pairs, target.angles, target.rope
    others: list[tuple[Target, str, str]] = []
    if target.inverse:
        text = "It applies the rotation where it should undo it: negate the sine, and divide by the attention factor."
        others.append((replace(target, inverse=False), "direction", text))
    for layer, words in criteria.other_layers.items():
        if layer.head_dim != rope.head_dim:
            continue
        theirs = layer.for_length(1)
        what = "the RoPE of" if theirs.frequencies().any() else "no RoPE, as is right for"
        text = f"It applies {what} {words}, and not this layer's: choose the RoPE by the layer, or correct --layer."
        others.append((replace(target, rope=theirs), "layer", text))
        if theirs.scaling and not rope.scaling:
            text = f"It applies the scaling of {words}, which this layer does not have: leave it out here."
            with suppress(ValueError):  # that scaling may not fit this layer's pairs
                others.append((replace(target, rope=replace(rope, scaling=theirs.scaling)), "scaling", text))
    mistakes = [Mistake(kind, other.pairs, other.angles, Finding(kind, text)) for other, kind, text in others]
    # A missing Linear(2) doubles the angles too, and is likelier.
    if not np.allclose(replace(rope, scaling=None).frequencies(), 2 * rope.frequencies()):
        twice = replace(angles, frequencies=2 * angles.frequencies, magnitude=angles.magnitude**2)
        text = "It rotates twice: apply RoPE once. Look for cached keys that are rotated again, or doubled positions."
        mistakes.append(Mistake("twice", pairs, twice, Finding("twice", text)))
    return (mistake for mistake in mistakes if _differs(mistake, target))


def wrong_lengths(target: Target, expected: Rope, length: int, longest: int) -> Iterator[Mistake]:
    """In a call of `length` tokens, the frequencies of other lengths, up to the `longest` that the port has seen."""
    if (limit := longest_unscaled(expected)) is None:
        return
    too_early = (
        "it uses the frequencies for longer sequences, such as LongRoPE's long factors, although they change only "
        f"past {limit} tokens. Choose them by each call's own length. If your engine chooses by its context size on "
        "purpose, give that size as --length (expected=rope.for_length(size) in Python)"
    )
    for other in (1, limit + 1, max(longest, limit + 1)):
        cause = too_early if other > length else report.DOES_NOT_RESCALE.text
        used = replace(target, rope=expected.for_length(other))
        finding = Finding("length", f"In a sequence of {length} tokens, {cause}.")
        if _differs(mistake := Mistake("another length", used.pairs, used.angles, finding), target):
            yield mistake


def _changed(target: Target, to_rope: Iterable[_Change], to_angles: Iterable[_Change]) -> Iterator[Mistake]:
    """Applies each change, and keeps those that make a difference."""
    for name, changes in to_rope:
        with suppress(ValueError, OverflowError):  # not every change makes a valid Rope
            other = replace(target, rope=replace(target.rope, **changes))
            if _differs(mistake := Mistake(name, other.pairs, other.angles), target):
                yield mistake
    others = (Mistake(name, target.pairs, replace(target.angles, **changes)) for name, changes in to_angles)
    yield from (other for other in others if _differs(other, target))


def _differs(other: Mistake, target: Target) -> bool:
    pairs, angles = target.pairs, target.angles
    if not np.array_equal(other.pairs.inputs, pairs.inputs):
        return True
    same_axes = other.angles.axes is None or angles.axes is None or np.array_equal(other.angles.axes, angles.axes)
    same_frequencies = np.allclose(other.angles.frequencies, angles.frequencies, rtol=1e-5, atol=0)
    same_rest = (other.angles.magnitude, other.angles.offset) == (angles.magnitude, angles.offset)
    return bool(len(pairs.inputs)) and not (same_axes and same_frequencies and same_rest)


def _other_ropes(rope: Rope) -> Iterator[_Change]:
    width, scaling = 2 * len(rope.frequencies()), rope.scaling
    plain = {"scaling": None, "axes": None, "rotary_start": 0}
    if not rope.frequencies().any():
        yield "a rotation where none belongs", plain | {"rotary_dim": rope.head_dim // 2 * 2}
        return
    yield "no rotation", plain | {"rotary_dim": 0, "pairing": "half"}
    for pairing in ("half", "adjacent", "half_per_axis"):
        yield "another pairing", {"pairing": pairing}

    if scaling is None:
        for unwanted in (Linear(2), Linear(8)) if rope.axes else (Linear(2), Linear(8), Llama3(8, 8192)):
            yield "a scaling that the model does not have", {"scaling": unwanted}
    else:
        yield "no scaling", {"scaling": None}
    if isinstance(scaling, Yarn):
        yield "another YaRN ramp", {"scaling": replace(scaling, truncate=not scaling.truncate)}
    if isinstance(scaling, Llama3 | Yarn):
        for factor in (scaling.factor / 4, scaling.factor * 4, scaling.factor * 2):
            yield "another scaling factor", {"scaling": replace(scaling, factor=factor)}
        yield "another trained length", {"scaling": replace(scaling, trained_length=2 * scaling.trained_length)}
    for base in (*_USUAL_BASES, 1.1 * rope.base, rope.base / 1.1, rope.base**0.5):
        if not 0.92 < base / rope.base < 1.08:
            yield "another base", {"base": base}

    for start, other_width in (
        (0, rope.head_dim // 2 * 2),
        (0, width // 4 * 2),
        (0, width),
        (rope.head_dim - width, width),
    ):
        yield "another rotated slice", {"rotary_start": start, "rotary_dim": other_width}
    if isinstance(scaling, Proportional):
        yield "another rotated slice", {"scaling": None, "rotary_dim": 2 * np.count_nonzero(rope.frequencies())}
    if rope.axes:
        for kind in (Sections, Interleaved, Axial):
            with suppress(ValueError):
                yield "another sharing of pairs among the axes", {"axes": kind(rope.axes.pairs)}


def _other_angles(angles: Angles) -> Iterator[_Change]:
    yield "the opposite direction", {"frequencies": -angles.frequencies}
    for offset in (1.0, -1.0):
        yield "positions that are off by one", {"offset": offset}
    for magnitude in (1.0, angles.magnitude**2):
        yield "another attention factor", {"magnitude": magnitude}
    if (axes := angles.axes) is not None:
        for a, b in combinations(np.unique(axes), 2):
            yield "two axes swapped", {"axes": np.where(axes == a, b, np.where(axes == b, a, axes))}
        for axis in np.unique(axes):
            yield "one axis's frequencies halved", {"frequencies": angles.frequencies / np.where(axes == axis, 2, 1)}


@dataclass(frozen=True)
class Explanation:
    angles: Angles
    problem: Finding | None = None
    """A fault beyond those that the angles themselves show."""
    fails_from: float | None = None


def explain(data: PairedDump, target: Target | None) -> Explanation | None:
    """Where no listed mistake fits: tries explanations, from the simplest, until one covers every vector."""
    dump, wanted = data.dump, None
    if target and len(target.pairs.inputs) == len(data.pairs.inputs):
        wanted = replace(target.angles, noise=data.tolerance.noise)
        if any(magnitude_difference(data.magnitude(), wanted.noise, target)):
            wanted = replace(wanted, magnitude=data.magnitude())
        if explanation := _by_positions(data, wanted):
            return explanation

    for finding, coordinates in ((None, dump.coordinates), *_misplacements(dump)):
        measured = measure(data, coordinates, wanted)
        if measured and not measured[1].any():
            angles = measured[0]
            # Any positions fit frequencies of zero, so those are no sign of misplaced ones.
            if finding is None or (angles.offset == 0 and (abs(angles.frequencies) > angles.uncertainty).any()):
                return Explanation(angles, finding)

    # The frequencies at the first positions of one head may explain the rest, with one more fault.
    one_head = data.take((dump.index("h") == dump.index("h").min()) & (dump.index("b") == dump.index("b").min()))
    measured = measure(one_head, one_head.dump.coordinates, wanted)
    near = measured[0] if measured and measured[0].offset == 0 else None
    if wanted and (explanation := _gradual_fault(data, wanted)):
        return explanation
    return (_by_positions(data, near) or _gradual_fault(data, near)) if near else None


def _gradual_fault(data: PairedDump, angles: Angles) -> Explanation | None:
    """A fault that grows with the position: a scale such as xPos's, or angles in half precision."""
    dump, tolerance, pairs = data.dump, data.tolerance, data.pairs

    def wrong(angles: Angles) -> Flags:
        return np.asarray(tolerance.misfits(dump, pairs, angles).any(axis=1))

    if not wrong(angles).any():
        return None
    first = float(dump.positions[wrong(angles)].min())
    resized = (length_errors(dump, pairs, tolerance.floor, angles.magnitude) > tolerance.relative).any(axis=1)
    own = magnitudes(dump, pairs)[:, 0]
    if resized.any():
        by_position = [own[(dump.positions == place) & np.isfinite(own)] for place in np.unique(dump.positions)]
        if any(np.ptp(group) > 2 * tolerance.relative * group.max() for group in by_position if group.size):
            raise NotRope(
                "not a rotation",
                "Each head's length changes by a factor of its own, as if by a norm: dump the input after the QK norm.",
            )
        return Explanation(angles, report.from_position(first, report.LENGTH_CHANGES), first)
    # Three roundings: of the position, the frequency and their product.
    loose = replace(
        angles, uncertainty=angles.uncertainty + 3 * 2.0 ** -min(HALF_BITS.values()) * abs(angles.frequencies)
    )
    return None if wrong(loose).any() else Explanation(angles, report.from_position(first, report.LOW_PRECISION), first)


def _misplacements(dump: Dump) -> Iterator[tuple[Finding, Floats]]:
    """Ways to give vectors the wrong positions: a finding, and the coordinates `(n, axes)` that they would get."""
    rows, heads, tokens = (dump.index(letter) for letter in "bhs")
    every_axis, swapped = np.ones(dump.given.shape[-1]), swap_heads_and_sequence(dump.layout)
    ways = [(report.ROWS_SHARE_POSITIONS, dump.given[0, tokens])]
    ways += [(report.IGNORES_POSITIONS, tokens[:, None] * every_axis)]
    if "h" in dump.layout:
        along_heads = report.wrong_layout(swapped, dump.layout)
        counts_heads = Finding("layout", f"{along_heads.text} {report.IGNORES_POSITIONS.text}")
        ways += [(along_heads, dump.coordinates_in(swapped)), (along_heads, dump.given[rows, 0] + heads[:, None])]
        ways += [(counts_heads, heads[:, None] * every_axis)]
    for layout in ("".join(letters) + "d" for letters in permutations(dump.layout[:-1])):
        ways += [(report.wrong_layout(layout, dump.layout), dump.coordinates_in(layout))]
    seen = [dump.coordinates]
    for finding, coordinates in ways:
        if not any(np.array_equal(coordinates, other) for other in seen):
            seen.append(coordinates)
            yield finding, coordinates


def _by_positions(data: PairedDump, angles: Angles) -> Explanation | None:
    """The one fault, if there is one, that together with these frequencies explains every vector."""
    dump = data.dump

    def wrong_at(coordinates: Floats, angles: Angles = angles) -> Flags:
        return np.asarray(data.tolerance.misfits(dump, data.pairs, angles, coordinates).any(axis=1))

    wrong = wrong_at(dump.coordinates)
    if not wrong.any():
        return Explanation(angles)
    for finding, coordinates in _misplacements(dump):
        if not wrong_at(coordinates).any():
            return Explanation(angles, finding)

    first = float(dump.positions[wrong].min())
    shift = _shift(data, angles, wrong & (dump.positions == first))
    shifted = replace(angles, offset=shift)
    is_offset = shift and not wrong_at(dump.coordinates, shifted).any()
    # One token's position may be rounded by any amount. If that amount is 1, an offset is the likelier cause.
    dtypes = () if is_offset and shift in (1, -1) else HALF_BITS
    causes = [(report.positions_rounded(dtype), round_to(dtype, dump.coordinates)) for dtype in dtypes]
    if shift and shift < 0 and not is_offset:
        causes += [(report.table_ends(first + shift), np.minimum(dump.coordinates, first + shift))]
        # The first wrong token may lie several lengths of the table past its end.
        causes += [(report.TABLE_WRAPS, dump.coordinates % (-shift // laps)) for laps in (1, 2, 3, 4) if laps <= -shift]
    for cause, coordinates in causes if dump.finite[wrong].any() else [(report.NOT_FINITE, dump.coordinates)]:
        if not wrong_at(coordinates)[dump.finite].any():  # positions in float16 also overflow
            return Explanation(angles, report.from_position(first, cause), first)
    if is_offset:
        return Explanation(shifted)

    # Some heads or rows are right throughout, at positions where others are wrong.
    for letter, finding in (("h", report.HEADS_DIFFER), ("b", report.ROWS_DIFFER)):
        in_right_one = ~np.isin(dump.index(letter), dump.index(letter)[wrong]) & dump.before.any(axis=1)
        if (dump.positions[in_right_one] >= first).any():
            return Explanation(angles, finding)
    return None


def _shift(data: PairedDump, angles: Angles, vectors: Flags) -> float | None:
    """How far from its own position the first of these vectors seems to stand."""
    coordinates = data.dump.coordinates[vectors][0]
    rotation, error = data.rotation(vectors & (data.dump.coordinates == coordinates).all(axis=1))
    positions = coordinates[0 if angles.axes is None else angles.axes]
    error = error + np.abs(positions) * (angles.uncertainty + data.tolerance.drift(angles.frequencies))
    rest = rotation * np.exp(-1j * positions * angles.frequencies)
    return find_offset(rest, error, angles.frequencies, angles.uncertainty)
