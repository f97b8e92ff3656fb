"""Finds which features of a dump were rotated together: a pair keeps its length, whatever its angle."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from ...rope import Rope
from .. import faults
from ..arrays import Flags, Floats, Indices, swap_heads_and_sequence
from ..pairs import BEYOND_ROUNDING, NotRope, Pairs, orient, paired_features
from .dump import Dump
from .tolerance import TOLERANCES, Tolerance, as_complex, changed_features, length_errors, magnitudes

_FIRST_TRIAL = 32
"""So many vectors are enough to reject nearly every candidate."""


def find_pairs(dump: Dump, expected: Rope | None) -> Pairs:
    """Raises `NotRope`, with the cause where one shows, if no known pairing keeps the lengths."""
    if not dump.finite[dump.positions == dump.positions.min()].any():
        raise NotRope(faults.not_finite_at(f"position {dump.positions.min():.10g}, the dump's first"))
    dump = dump.take(dump.finite)
    if (lost := np.flatnonzero(dump.before.any(axis=0) & ~dump.after.any(axis=0))).size:
        raise NotRope(faults.features_lost(lost))
    if found := _search(dump, expected):
        return found

    if expected and len((pairs := Pairs.of(expected)).inputs) and _keeps_lengths(dump, pairs):
        changed = changed_features(dump, _coarse(dump), pairs.gains).any(axis=0)
        raise NotRope(faults.features_lost(np.setdiff1d(np.flatnonzero(changed), pairs.inputs)))
    if "h" in dump.layout and _search(_after_in_other_layout(dump), expected):
        raise NotRope(
            f"The output is in layout {swap_heads_and_sequence(dump.layout)!r}, and the input in {dump.layout!r}: "
            "write and dump both in one layout."
        )
    _explain_first_pair(dump)
    raise NotRope(
        "The output is not a rotation of the input: no known pairing keeps the lengths of its pairs. Dump one tensor "
        "directly before and after RoPE, with no norm or projection between, and check the dumps' dtype and shape."
    )


def _coarse(dump: Dump) -> Tolerance:
    return replace(Tolerance.of(dump), relative=TOLERANCES["bfloat16"])


def _search(dump: Dump, expected: Rope | None) -> Pairs | None:
    gains = np.nan_to_num((dump.before * dump.after).sum(axis=0) / (dump.before**2).sum(axis=0), nan=1.0)
    if len(np.unique(dump.before, axis=0)) < 4:  # any change to so few vectors could pass for a gain
        gains[:] = 1
    moved_most = np.argsort(-np.abs(dump.after - dump.before).sum(axis=1))
    few = dump.take(moved_most[:_FIRST_TRIAL])
    floor = Tolerance.of(dump).floor
    for tolerance in dict.fromkeys((Tolerance.of(dump), _coarse(dump))):
        moved = np.asarray(changed_features(dump, tolerance, gains).any(axis=0))
        if not moved.any():
            return _pairs(np.zeros((0, 2), np.intp), np.zeros((0, 2), np.intp), gains)
        for inputs, outputs in _candidates(moved, expected):
            covered = np.isin(np.flatnonzero(moved), inputs).all()
            pairs = _pairs(inputs, outputs, gains)
            if covered and _keeps_lengths(few, pairs, floor) and _keeps_lengths(dump, pairs, floor):
                return _without_still_pairs(dump, pairs, moved)
    return None


def _candidates(moved: Flags, expected: Rope | None) -> Iterator[tuple[Indices, Indices]]:
    """The features of each pair in the input and in the output, with the likeliest first."""
    first, last = np.flatnonzero(moved)[[0, -1]].tolist()
    if expected and len(inputs := Pairs.of(expected).inputs):
        yield inputs, inputs
    # Slow pairs may not have moved visibly, so the slice may be wider than the features that did.
    starts = [start for start in dict.fromkeys((first, expected.rotary_start if expected else 0, 0)) if start <= first]
    slices = [(start, n) for start in starts for n in range((len(moved) - start) // 2, (last - start) // 2, -1)]
    if expected:
        slices.sort(key=lambda entry: entry != (expected.rotary_start, len(expected.frequencies())))
    for start, count in slices:
        for pairing in ("half", "adjacent"):
            yield (inputs := paired_features(pairing, start, [count])), inputs
    for start, count in slices:
        blocks = [[count // axes] * axes for axes in (2, 3) if count % axes == 0]
        if expected and expected.axes and sum(expected.axes.pairs) == count:
            blocks.append(list(expected.axes.pairs))
        for sizes in blocks:
            yield (inputs := paired_features("half_per_axis", start, sizes)), inputs
        # DeepSeek's code reads one pairing and writes the other.
        half, adjacent = (paired_features(pairing, start, [count]) for pairing in ("half", "adjacent"))
        yield from ((adjacent, half), (half, adjacent))


def _pairs(inputs: Indices, outputs: Indices, gains: Floats) -> Pairs:
    order = np.arange(len(gains))
    order[outputs] = inputs
    return Pairs(inputs, outputs, gains, order)


def _keeps_lengths(dump: Dump, pairs: Pairs, floor: float | None = None) -> bool:
    own = magnitudes(dump, pairs)  # infinite where zeros became something else
    errors = length_errors(dump, pairs, floor or Tolerance.of(dump).floor, own)
    return bool(errors.max() <= BEYOND_ROUNDING and not np.isinf(own).any())


def _without_still_pairs(dump: Dump, pairs: Pairs, moved: Flags) -> Pairs:
    """Drops the last pairs if they do not rotate, as opposed to rotating too slowly for this dump to show."""
    count = int(np.flatnonzero(moved[pairs.inputs].any(axis=1))[-1]) + 1
    last = slice(count - 1, count)
    before, after = as_complex(dump.before, pairs.inputs[last]), as_complex(dump.after, pairs.outputs[last])
    tolerance = Tolerance.of(dump, pairs)
    # Each frequency is a fair share of the one before it, so a pair would show if the one before it moved this much.
    moved_far = np.abs(np.angle(after / before)) > 4 * tolerance.relative * (1 + tolerance.floor / np.abs(before))
    return replace(pairs, inputs=pairs.inputs[:count], outputs=pairs.outputs[:count]) if moved_far.any() else pairs


def _after_in_other_layout(dump: Dump) -> Dump:
    axes = dump.layout.index("h"), dump.layout.index("s")
    shape = dump.all_after.swapaxes(*axes).shape
    return replace(dump, all_after=np.ascontiguousarray(dump.all_after.reshape(shape).swapaxes(*axes)))


def _explain_first_pair(dump: Dump) -> None:
    """Raises `NotRope` if the first feature that moved is mixed with one partner, but not by a rotation.

    Vectors at the same position share one 2 x 2 matrix. Two of them determine it, and a third confirms the partner.
    """
    moved = changed_features(dump, _coarse(dump), np.ones(dump.head_dim))
    first = int(moved.any(axis=0).argmax())
    groups = np.unique(dump.coordinates, axis=0, return_inverse=True)[1].ravel()
    same_position = [groups == group for group in np.unique(groups[moved[:, first]])[:12]]
    same_position = [members for members in same_position if members.sum() >= 3]
    for partner in range(first + 1, dump.head_dim if same_position else 0):
        features, blocks = [first, partner], []
        for members in same_position:
            before, after = dump.before[members][:, features], dump.after[members][:, features]
            block, _, _, singular_values = np.linalg.lstsq(before, after, rcond=None)
            if np.abs(before @ block - after).max() > BEYOND_ROUNDING * np.abs(after).max():
                break
            if singular_values[1] > singular_values[0] / 3:  # or else rounding would distort the matrix
                blocks.append(block.T)
        else:
            if blocks:
                orient(np.array(blocks), features, features)
                return
