"""How the function differs from the `Rope` that it should be, and how to mend it."""

import math
from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from ..rope import Rope
from ..scaling import Proportional, Yarn
from .angles import Angles
from .ladder import Ladder, slack, stored_dtype
from .pairs import COARSE, Indices, Pairs
from .subject import Floats
from .text import ranges

_PAIRINGS = {"half": "features half the slice apart ('half')", "adjacent": "neighbours ('adjacent')"}


def differences(pairs: Pairs, angles: Angles, ladder: Ladder | None, expected: Rope) -> Iterator[str]:
    """`expected` has fixed frequencies."""
    misplaced = list(_geometry(pairs, expected))
    yield from misplaced
    turning = expected.frequencies() != 0
    if turning.sum() == len(pairs.inputs):
        wanted = expected.frequencies()[turning]
        if _reversed(angles, wanted):
            yield "It turns the other way: negate the sine, so that (a, b) becomes (a cos - b sin, a sin + b cos)."
            angles = replace(angles, frequencies=-angles.frequencies)
        if not (misplaced and isinstance(expected.scaling, Proportional)):
            yield from _frequencies(angles, ladder, expected)
    elif not misplaced:
        yield f"{len(pairs.inputs)} of its pairs turn, but {turning.sum()} should: check which frequencies are zero."

    if not math.isclose(angles.magnitude, expected.attention_factor, rel_tol=max(1e-5, 3 * angles.noise)):
        yield (
            f"Its magnitude is {angles.magnitude:.7g}, not {expected.attention_factor:.7g}: multiply cos and sin by "
            "the attention factor, once."
        )
    if angles.offset:
        yield (
            f"It adds {angles.offset:g} to every position: subtract that. Scores are the same only while q and k, "
            "cached keys included, share the offset."
        )
    if (pairs.order != np.arange(len(pairs.order))).any():
        yield (
            "It returns the features in another order: write each back to its own place. Scores are the same only "
            "while q and k, cached keys included, share the order."
        )


def scaled_outside(pairs: Pairs, expected: Rope | None) -> Iterator[str]:
    """Features outside the rotated slice should come back as they were."""
    gains, inside = pairs.gains(), np.zeros(len(pairs.order), bool)
    inside[pairs.inputs] = True
    found = pairs.slice()
    for start, width in (_slice(expected) if expected else (0, 0), found[1:] if found else (0, 0)):
        inside[start : start + width] = True
    if (scaled := np.flatnonzero(~inside & (np.abs(gains - 1) > COARSE / 10))).size:
        yield f"Features {ranges(scaled)} do not turn, yet are multiplied by {gains[scaled[0]]:.4g}: only copy them."


def matching(angles: Angles, expected: Rope) -> bool:
    """Whether the frequencies are the expected ones, but for rounding."""
    return _close(angles, expected, stored_dtype(angles)) or _close(angles, expected)


def _slice(rope: Rope) -> tuple[int, int]:
    return rope.rotary_start, 2 * len(rope.frequencies())


def _geometry(pairs: Pairs, expected: Rope) -> Iterator[str]:
    start, width = _slice(expected)
    features = start + np.arange(width)
    wanted = features.reshape(2, -1).T if expected.pairing == "half" else features.reshape(-1, 2)
    wanted = wanted[expected.frequencies() != 0]
    if np.array_equal(pairs.inputs, wanted):
        return
    if not len(wanted):
        yield f"It turns features {ranges(np.sort(pairs.inputs, axis=None))}, but none should turn: leave RoPE out."
        return
    if (found := pairs.slice()) is None:
        yield f"Its pairs follow neither pairing: it should pair {_PAIRINGS[expected.pairing]}."
        return
    pairing, found_start, found_width = found
    if pairing != expected.pairing and min(width, found_width) > 2:
        yield (
            f"It pairs {_PAIRINGS[pairing]}, but should pair {_PAIRINGS[expected.pairing]}: change the pairing, or "
            "reorder the q and k weights with ropekit.weights.convert."
        )
    if (found_start, found_width) != (start, width):
        mend = f"use rotary_start={start} and rotary_dim={width}"
        if isinstance(expected.scaling, Proportional):
            mend += f", and stop the slow pairs with frequencies of zero, as {expected.scaling!r} does"
        yield (
            f"Its pairs lie in features {found_start}-{found_start + found_width - 1}, but should lie in "
            f"{start}-{start + width - 1}: {mend}."
        )


def _reversed(angles: Angles, wanted: Floats) -> bool:
    seen = np.abs(angles.frequencies) > angles.blur
    return bool(seen.any() and (angles.frequencies * _wrap(wanted) < 0)[seen].all())


def _wrap(frequencies: Floats) -> Floats:
    """Whole positions show a frequency only up to whole turns."""
    return frequencies - math.tau * np.round(frequencies / math.tau)


def _off(angles: Angles, wanted: Floats, dtype: str | None = None) -> Indices:
    """The indices of the pairs that differ."""
    room = slack(replace(angles, frequencies=wanted), dtype)
    return np.flatnonzero(np.abs(_wrap(angles.frequencies - wanted)) > room)


def _close(angles: Angles, rope: Rope, dtype: str | None = None, factor: float = 1.0) -> bool:
    wanted = rope.frequencies()[rope.frequencies() != 0] / factor
    return len(wanted) == len(angles.frequencies) and not len(_off(angles, wanted, dtype))


def _frequencies(angles: Angles, ladder: Ladder | None, expected: Rope) -> Iterator[str]:
    if _close(angles, expected):
        return
    dtype, scaling = stored_dtype(angles), expected.scaling
    wanted = expected.frequencies()[expected.frequencies() != 0]
    factor = wanted[0] / angles.frequencies[0] if angles.frequencies[0] else 1.0
    missing = f"It leaves out the scaling: apply {_brief(expected)} to the frequencies."

    def close(**changes: object) -> bool:
        return _close(angles, replace(expected, **changes), dtype)  # type: ignore[arg-type]

    if close():
        yield rounded(dtype)
    elif close(scaling=None):
        yield missing
    elif isinstance(scaling, Yarn) and close(scaling=replace(scaling, truncate=not scaling.truncate)):
        mend = "round them outward to whole pairs" if scaling.truncate else "do not round them"
        yield f"The ends of its YaRN ramp are those of truncate={not scaling.truncate}: {mend}."
    elif _close(angles, expected, dtype, factor):
        yield f"Every pair turns {_ratio(1 / factor)}: check the linear scaling's factor, and that this layer has one."
    elif ladder and ladder.base > 1 and close(base=ladder.base):
        yield _base(ladder.base, expected)
    elif ladder and ladder.base > 1 and close(base=ladder.base, scaling=None):
        yield from (_base(ladder.base, expected), missing)
    elif close(base=1 / expected.base, scaling=None):
        yield "Its exponent lacks the minus: use base ** (-2i / rotary_dim)."
    elif not len(_off(angles, wanted[::-1], dtype)):
        yield "Its frequencies run from slow to fast: reverse them."
    elif expected.axes and close(axes=None):
        yield f"It has one ladder of frequencies, but {expected.axes!r} starts one for each axis: build them apart."
    else:
        off = _off(angles, wanted, dtype)
        worst = off[np.abs(angles.frequencies[off] / wanted[off] - 1).argmax()]
        yield (
            f"The frequencies of pairs {ranges(off)} differ, most of all pair {worst}'s: "
            f"{angles.frequencies[worst]:.6g}, not {wanted[worst]:.6g}. Compute them with base {expected.base:.10g} "
            f"and {_brief(expected) if scaling else 'no scaling'}, as expected.frequencies() does."
        )


def rounded(dtype: str | None) -> str:
    return f"Its frequencies are rounded to {dtype}, as a cast of the model does: keep them in float32 or better."


def _brief(rope: Rope) -> str:
    text = repr(rope.scaling)
    return text if len(text) < 200 else f"{type(rope.scaling).__name__}(...)"


def _ratio(ratio: float) -> str:
    return f"{ratio:.4g} times too fast" if ratio > 1 else f"{1 / ratio:.4g} times too slowly"


def _base(base: float, expected: Rope) -> str:
    # A wrong denominator in the exponent looks like a power of the right base.
    width = _slice(expected)[1]
    for power, exponent in ((width / expected.head_dim, "-2i / head_dim"), (0.5, "-i / rotary_dim"), (2, "doubled")):
        if math.isclose(math.log(base), power * math.log(expected.base), rel_tol=1e-3) and power != 1:
            return (
                f"Its base is in effect {base:.10g}, not {expected.base:.10g}, as if the exponent were {exponent}: "
                "use base ** (-2i / rotary_dim)."
            )
    return f"Its base is {base:.10g}, not {expected.base:.10g}: use the model's own rope_theta."
