"""The rotation in plain array operations. It serves every device without a kernel, and specifies the kernels.

It needs no float64, no 64-bit integer, no overflow and no matrix product: devices and compilers each lack one of
these, or round it in silence.
"""

from collections.abc import Sequence
from typing import Any, Protocol

from ..layout import INTEGERS, PLACES, Array, Given, bsh, compute_dtype, dtype_name, given_layout
from ..plan import COARSE, DIGIT_PLACES, FINE, INVERSE_MAGNITUDE, TAU, Plan


class Arrays(Protocol):
    """What the formula needs of a framework, beyond operators and the functions of `xp` that NumPy names."""

    xp: Any

    def cast(self, x: Array, dtype: str) -> Array:
        """`x` in that dtype, on the device of the rotated arrays."""

    def arange(self, n: int) -> Array: ...

    def join(self, parts: list[Array]) -> Array:
        """Along the last axis."""

    def constants(self, plan: Plan, dtype: str) -> Array:
        """`plan.constants`, on the device."""

    def count_up_to(self, rising: Array, values: Array) -> Array:
        """For each value, how many elements of `rising` are no greater."""


def rotate(arrays: Arrays, xs: Sequence[Array], plan: Plan, layout: str, offset: Any, given: Given) -> list[Array]:
    cos, sin, real = tables(arrays, xs[0], plan, layout, offset, given)
    return [turn(arrays, x, plan, layout, cos, sin, real) for x in xs]


def tables(
    arrays: Arrays, x: Array, plan: Plan, layout: str, offset: Any, given: Given
) -> tuple[Array, Array, Array | None]:
    """cos and sin as `(b or 1, s or 1, h or 1, pairs)`, and for packed sequences which tokens are not padding."""
    dtype = compute_dtype(x)
    if not plan.head_dim:
        cos, sin = (_spread(arrays.cast(given[name], dtype), name) for name in ("cos", "sin"))
        return cos, sin if plan.sign > 0 else -sin, None
    whole, fraction, offset, real = _positions(arrays, bsh(layout, x.shape, 1)[1], offset, given)
    digits = [arrays.cast(digit, dtype) for digit in (*_digits(whole, offset), *fraction)]
    if "coords" in given:
        digits = [digit[..., list(plan.axes)] for digit in digits]
    constants = arrays.constants(plan, dtype)
    exact = sum(digit * constants[COARSE + j] for j, digit in enumerate(digits[: len(DIGIT_PLACES)]))
    small = sum(digit * constants[FINE + j] for j, digit in enumerate(digits))
    # Whole half turns come off exactly, as a sign. The smaller angle that is left rounds less.
    halves = arrays.xp.round(2 * exact)
    angle = (constants[TAU] * (exact - halves / 2 + small))[:, :, None]
    sign = 1 - 2 * abs(halves - 2 * arrays.xp.round(halves / 2))
    # A division, because XLA on CPU would repeat any cheaper last step, with the sine before it, for every head.
    divisor = (sign * constants[INVERSE_MAGNITUDE])[:, :, None]
    return arrays.xp.cos(angle) / divisor, arrays.xp.sin(angle) / divisor, real


def turn(arrays: Arrays, x: Array, plan: Plan, layout: str, cos: Array, sin: Array, real: Array | None) -> Array:
    """Rotates `x` by the result of `tables`."""
    xp, dtype = arrays.xp, dtype_name(x)
    pairs = cos.shape[-1]
    cos, sin = align(cos, layout), align(sin, layout)
    a, b = (arrays.cast(part, compute_dtype(x)) for part in split_pairs(x, plan, pairs))
    parts = [arrays.cast(a * cos - b * sin, dtype), arrays.cast(a * sin + b * cos, dtype)]
    if plan.pairing == "adjacent":
        parts = [xp.stack(parts, -1).reshape((*x.shape[:-1], 2 * pairs))]
    end = plan.start + 2 * pairs
    before = [x[..., : plan.start]] if plan.start else []
    after = [x[..., end:]] if end < x.shape[-1] else []
    out = arrays.join([*before, *parts, *after])
    return out if real is None else xp.where(align(real[None, :, None, None], layout), out, x)


def split_pairs(x: Array, plan: Plan, pairs: int) -> tuple[Array, Array]:
    """Views of every pair's first and second feature."""
    start, end = plan.start, plan.start + 2 * pairs
    if plan.pairing == "adjacent":
        return x[..., start:end:2], x[..., start + 1 : end : 2]
    return x[..., start : start + pairs], x[..., start + pairs : end]


def split_fraction(places: Array) -> list[Array]:
    """The nearest integer, the two base-256 digits after the point, and what they leave. Every step is exact."""
    parts = []
    for _ in range(2):
        parts.append(places.round())
        places = (places - parts[-1]) * 256
    return [*parts, places.round(), places - places.round()]


def align(table: Array, layout: str) -> Array:
    """A view of a `(b, s, h, d)` array in `layout`. Axes that the layout lacks have size 1."""
    table = table[tuple(slice(None) if letter in layout else 0 for letter in "bsh")]
    letters = [letter for letter in "bshd" if letter in layout]
    return _permute(table, [letters.index(letter) for letter in layout])


def as_bshd(x: Array, layout: str) -> Array:
    """The reverse of `align`."""
    x = _permute(x, [layout.index(letter) for letter in "bshd" if letter in layout])
    return x[tuple(slice(None) if letter in layout else None for letter in "bsh")]


def _permute(x: Array, order: list[int]) -> Array:
    if order == sorted(order):
        return x
    return x.permute(order) if hasattr(x, "permute") else x.transpose(order)


def _spread(array: Array, name: str) -> Array:
    return as_bshd(array, given_layout(name, array.ndim))


def _positions(
    arrays: Arrays, length: int, offset: Any, given: Given
) -> tuple[Array, list[Array], Array, Array | None]:
    """Whole positions, their fractions' digits and offsets, all broadcasting to `(b, s, coordinates)`; real tokens."""
    if "offset" in given:
        offset = arrays.cast(given["offset"], "int32").reshape((-1, 1, 1))
    names = [name for name in PLACES if name in given]
    if names:
        parts = [given[names[0]], *given.get("fraction", ())]  # a back end may have split them already
        if dtype_name(parts[0]) not in INTEGERS:
            # Before any cast or move, so that float64 positions stay exact on a device without float64.
            parts = split_fraction(parts[0])
        whole, *fraction = (_spread(part, names[0]) for part in parts)
        return arrays.cast(whole, "int32"), fraction, offset, None
    whole, real = arrays.arange(length), None
    if "cu_seqlens" in given:
        boundaries = arrays.cast(given["cu_seqlens"], "int32")
        real = whole < boundaries[-1]
        if boundaries.shape[0] > 1:
            sequence = arrays.xp.where(real, arrays.count_up_to(boundaries[1:], whole), 0)
            whole = whole - boundaries[sequence]
            if "offset" in given and offset.shape[0] > 1:
                offset = offset[sequence].reshape((1, -1, 1))
        else:
            offset = 0
    return whole[None, :, None], [], offset, real


def _digits(whole: Array, offset: Any) -> tuple[Array, ...]:
    """The four base-256 digits of `whole + offset`, lowest first. The top one is signed."""
    low = whole % 65536 + offset % 65536  # added in halves, since the sum might not fit int32
    high = whole // 65536 + offset // 65536 + low // 65536
    return low % 256, low // 256 % 256, high % 256, high // 256
