"""Says how a measured rotation differs from the `Rope` that it should be, and how to fix that.

Every `expected` here has fixed frequencies: `for_length` has been applied.
"""

import math
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np

from ..axes import Axial, Interleaved, Sections
from ..rope import Rope
from ..scaling import Proportional, Yarn
from . import faults
from .angles import Angles
from .arrays import Floats, Indices
from .base import BaseFit, allowed_error, fit_base_under_scaling, stored_dtype
from .pairs import BEYOND_ROUNDING, Pairs
from .text import ranges

_PAIRINGS = {
    "half": "features half the rotated width apart ('half', NeoX style)",
    "adjacent": "neighbours ('adjacent', interleaved or GPT-J style)",
    "half_per_axis": "the two halves of each axis's block ('half_per_axis')",
}


def pair_differences(pairs: Pairs, expected: Rope | None) -> Iterator[str]:
    """The faults in which features rotate together, and in what happens to the others."""
    yield from _scaled_outside(pairs, expected)
    if not len(pairs.inputs):
        if expected is None or expected.frequencies().any() or pairs.reordered():
            yield faults.NOTHING_ROTATES
        return
    if expected is None:
        return
    misplaced = list(_misplaced(pairs, expected))
    yield from misplaced
    if not misplaced and (count := np.count_nonzero(expected.frequencies())) != len(pairs.inputs):
        yield f"{len(pairs.inputs)} of its pairs rotate, but {count} should: check which frequencies are zero."
    if pairs.reordered():
        yield (
            "It returns the features in another order: write each back to its own place. Attention scores are the "
            "same only while q and k, cached keys included, share the order."
        )


def angle_differences(pairs: Pairs, angles: Angles, fit: BaseFit | None, expected: Rope) -> Iterator[str]:
    """The faults in the direction, frequencies, axes, magnitude and offset."""
    wanted = Angles.of(expected, angles.noise)
    if len(wanted.frequencies) == len(pairs.inputs):
        if _reversed(angles, wanted.frequencies):
            yield "It rotates the other way: negate the sine, so that (a, b) becomes (a cos - b sin, a sin + b cos)."
            angles = replace(angles, frequencies=-angles.frequencies)
        # The sentence on a partial rotation in place of a proportional one covers its frequencies too.
        if not (isinstance(expected.scaling, Proportional) and any(_misplaced(pairs, expected))):
            yield from _frequencies(angles, fit, expected)
        if angles.axes is not None and wanted.axes is not None:
            yield from _axes(angles.axes, wanted.axes, expected)
    yield from magnitude_difference(angles.magnitude, angles.noise, expected)
    if angles.offset:
        yield (
            f"It adds {angles.offset:.10g} to every position: subtract that. Attention scores are the same only while "
            "q and k, cached keys included, share the offset."
        )


def magnitude_difference(magnitude: float, noise: float, expected: Rope) -> Iterator[str]:
    if not math.isclose(magnitude, expected.attention_factor, rel_tol=max(1e-5, 3 * noise)):
        yield (
            f"Its magnitude is {magnitude:.7g}, not {expected.attention_factor:.7g}: multiply cos and sin by "
            "the attention factor (mscale), once."
        )


def same_frequencies(angles: Angles, expected: Rope) -> bool:
    """Whether the frequencies are the expected ones, but for rounding to float32 or to half precision."""
    return _close(angles, expected, stored_dtype(angles)) or _close(angles, expected)


def _rotated_slice(rope: Rope) -> tuple[int, int]:
    return rope.rotary_start, 2 * len(rope.frequencies())


def _scaled_outside(pairs: Pairs, expected: Rope | None) -> Iterator[str]:
    """Features outside the rotated slice should come back as they were."""
    inside, found = np.zeros(len(pairs.order), bool), pairs.convention()
    inside[pairs.inputs] = True
    for start, width in (_rotated_slice(expected) if expected else (0, 0), found[1:] if found else (0, 0)):
        inside[start : start + width] = True
    if (scaled := np.flatnonzero(~inside & (np.abs(pairs.gains - 1) > BEYOND_ROUNDING / 10))).size:
        gain = pairs.gains[scaled[0]]
        yield f"Features {ranges(scaled)} do not rotate, yet are multiplied by {gain:.4g}: only copy them."


def _misplaced(pairs: Pairs, expected: Rope) -> Iterator[str]:
    start, width = _rotated_slice(expected)
    wanted = Pairs.of(expected).inputs
    if np.array_equal(pairs.inputs, wanted):
        return
    if not len(wanted):
        yield f"It rotates features {ranges(np.sort(pairs.inputs, axis=None))}, but none should rotate: leave RoPE out."
        return
    if (found := pairs.convention()) is None:
        yield f"Its pairs follow no known pairing: it should pair {_PAIRINGS[expected.pairing]}."
        return
    pairing, found_start, found_width = found
    if pairing != expected.pairing and min(width, found_width) > 2:
        yield (
            f"It pairs {_PAIRINGS[pairing]}, but should pair {_PAIRINGS[expected.pairing]}: change the pairing, or "
            "reorder the q and k weights with ropekit.weights.convert."
        )
    if (found_start, found_width) != (start, width):
        fix = f"use rotary_start={start} and rotary_dim={width}"
        if isinstance(expected.scaling, Proportional):
            fix += f", and stop the slow pairs with frequencies of zero, as {expected.scaling!r} does"
        yield (
            f"Its pairs lie in features {found_start}-{found_start + found_width - 1}, but should lie in "
            f"{start}-{start + width - 1}: {fix}."
        )
    elif pairing == expected.pairing == "half_per_axis":
        yield f"Its blocks of features have the wrong sizes: give each axis as many pairs as {expected.axes!r} does."


def _axes(found: Indices, wanted: Indices, expected: Rope) -> Iterator[str]:
    if not (wrong := np.flatnonzero(found != wanted)).size:
        return
    first = wrong[0]
    follows = f"coordinate {found[first]}" if found[first] >= 0 else "no single coordinate"
    rule = {Sections: "one block each (tthhww)", Interleaved: "in turn (thwthw)", Axial: "one block each"}
    yield (
        f"Pairs {ranges(wrong)} follow the wrong axis: pair {first} follows {follows}, not coordinate {wanted[first]}. "
        f"Check the order of the coordinates, and give the pairs to the axes "
        f"{next((text for kind, text in rule.items() if isinstance(expected.axes, kind)), 'just')}, "
        f"as {expected.axes!r} does."
    )


def _reversed(angles: Angles, wanted: Floats) -> bool:
    seen = np.abs(angles.frequencies) > angles.uncertainty
    return bool(seen.any() and (_wrap(angles.frequencies) * _wrap(wanted) < 0)[seen].all())


def _wrap(frequencies: Floats) -> Floats:
    """Into -pi to pi: at whole positions, frequencies that differ by 2 pi look the same."""
    return frequencies - math.tau * np.round(frequencies / math.tau)


def _differing_pairs(angles: Angles, wanted: Floats, dtype: str | None = None) -> Indices:
    allowed = allowed_error(replace(angles, frequencies=wanted), dtype)
    return np.flatnonzero(np.abs(_wrap(angles.frequencies - wanted)) > allowed)


def _close(angles: Angles, rope: Rope, dtype: str | None = None, factor: float = 1.0) -> bool:
    """Whether the frequencies are those of `rope` divided by `factor`, if computed in float32 or `dtype`."""
    wanted = rope.frequencies()[rope.frequencies() != 0] / factor
    return len(wanted) == len(angles.frequencies) and not len(_differing_pairs(angles, wanted, dtype))


def _frequencies(angles: Angles, fit: BaseFit | None, expected: Rope) -> Iterator[str]:
    if _close(angles, expected):
        return
    dtype, scaling = stored_dtype(angles), expected.scaling
    wanted = expected.frequencies()[expected.frequencies() != 0]
    factor = wanted[0] / angles.frequencies[0] if angles.frequencies[0] else 1.0
    missing = f"It leaves out the scaling (rope_scaling): apply {_scaling_text(expected)} to the frequencies."

    def close(**changes: Any) -> bool:
        """Whether these changes to `expected` give the measured frequencies."""
        try:
            return _close(angles, replace(expected, **changes), dtype)
        except ValueError:  # they make no valid Rope
            return False

    if close():
        yield faults.frequencies_rounded(dtype)
    elif close(scaling=None):
        yield missing
    elif isinstance(scaling, Yarn) and close(scaling=replace(scaling, truncate=not scaling.truncate)):
        fix = "round them outward to whole pairs" if scaling.truncate else "do not round them"
        yield f"The ends of its YaRN ramp are those of truncate={not scaling.truncate}: {fix}."
    elif factor > 0 and _close(angles, expected, dtype, factor):
        yield f"Every pair rotates {_speed(1 / factor)}: check the linear scaling's factor, if it has one here."
    elif isinstance(expected.axes, Axial) and close(axes=None, pairing="half"):
        yield (
            f"Its frequencies fall once across the whole head, but {expected.axes!r} starts them again for each axis: "
            "compute each axis's frequencies from that axis's own width."
        )
    elif fit and fit.base > 1 and close(base=fit.base):
        yield _wrong_base(fit.base, expected)
    elif (under := fit_base_under_scaling(angles, expected)) and under.base > 1 and close(base=under.base):
        yield _wrong_base(under.base, expected)
    elif fit and fit.base > 1 and close(base=fit.base, scaling=None):
        yield from (_wrong_base(fit.base, expected), missing)
    elif close(base=1 / expected.base, scaling=None):
        yield "Its exponent lacks the minus: use base ** (-2i / rotary_dim)."
    elif not len(_differing_pairs(angles, wanted[::-1], dtype)):
        yield "Its frequencies run from slow to fast: reverse them."
    else:
        off = _differing_pairs(angles, wanted, dtype)
        worst = off[np.abs(angles.frequencies[off] / wanted[off] - 1).argmax()]
        yield (
            f"The frequencies of pairs {ranges(off)} differ, most of all pair {worst}'s: "
            f"{angles.frequencies[worst]:.6g}, not {wanted[worst]:.6g}. Compute them with base {expected.base:.10g} "
            f"and {_scaling_text(expected) if scaling else 'no scaling'}, as Rope.frequencies() does."
        )


def _scaling_text(rope: Rope) -> str:
    text = repr(rope.scaling)
    return text if len(text) < 200 else f"{type(rope.scaling).__name__}(...)"


def _speed(ratio: float) -> str:
    return f"{ratio:.4g} times too fast" if ratio > 1 else f"{1 / ratio:.4g} times too slowly"


def _wrong_base(base: float, expected: Rope) -> str:
    # A wrong denominator in the exponent looks like a power of the right base.
    width = _rotated_slice(expected)[1]
    for power, exponent in ((width / expected.head_dim, "-2i / head_dim"), (0.5, "-i / rotary_dim"), (2, "doubled")):
        if math.isclose(math.log(base), power * math.log(expected.base), rel_tol=1e-3) and power != 1:
            return (
                f"Its base is in effect {base:.10g}, not {expected.base:.10g}, as if the exponent were {exponent}: "
                "use base ** (-2i / rotary_dim)."
            )
    return f"Its base is {base:.10g}, not {expected.base:.10g}: use the model's own rope_theta."
