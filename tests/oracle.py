"""The truth, from mpmath. It shares no code with the library."""

from functools import lru_cache

import mpmath
import numpy as np

mp = mpmath.mp.clone()
mp.dps = 50


@lru_cache(maxsize=1024)
def ladder(base, pairs):
    return tuple(mp.mpf(base) ** (mp.mpf(-i) / pairs) for i in range(pairs))


def cos_sin(positions, frequencies):
    """`positions` is `(..., pairs)`, or `(..., 1)` for all pairs. Elements may be ints, floats or mpmath numbers."""
    positions = np.asarray(positions, object)
    positions = np.broadcast_to(positions, (*positions.shape[:-1], len(frequencies)))
    cos, sin = np.empty(positions.shape), np.empty(positions.shape)
    for index, position in np.ndenumerate(positions):
        cos[index], sin[index] = _cos_sin(position, frequencies[index[-1]])
    return cos, sin


@lru_cache(maxsize=200_000)
def _cos_sin(position, frequency):
    return tuple(map(float, mp.cos_sin(mp.mpf(position) * frequency)))


def turn(x, cos, sin, pairing="half", start=0, blocks=None):
    """The rotated float64 array, and the length of each feature's pair (0 for features that do not rotate).

    `blocks` are the axes' counts of pairs, for `half_per_axis`.
    """
    x = np.asarray(x, np.float64)
    out, lengths = x.copy(), np.zeros_like(x)
    pairs = cos.shape[-1]
    i = np.arange(pairs)
    first, second = (start + i, start + pairs + i) if pairing == "half" else (start + 2 * i, start + 2 * i + 1)
    if pairing == "half_per_axis":
        sizes, earlier = np.repeat(blocks, blocks), np.repeat(np.cumsum(blocks) - blocks, blocks)
        first, second = start + earlier + i, start + earlier + i + sizes
    a, b = x[..., first], x[..., second]
    out[..., first], out[..., second] = a * cos - b * sin, a * sin + b * cos
    lengths[..., first] = lengths[..., second] = np.hypot(a, b) * np.hypot(cos, sin)
    return out, lengths


def normalised(x, norm):
    """RMS norm of a `(b, s, h, d)` array, in NumPy's widest float."""
    x = np.asarray(x, np.float64).astype(np.longdouble)
    axes = (2, 3) if norm.across_heads else (3,)
    x = x / np.sqrt((x * x).sum(axes, keepdims=True) / max(np.prod([x.shape[axis] for axis in axes]), 1) + norm.eps)
    if norm.weight is not None:
        weight = np.asarray(norm.weight, np.float64).astype(np.longdouble) + norm.add_one
        x = x * (weight.reshape(x.shape[2:]) if norm.across_heads else weight)
    return x.astype(np.float64)


def rotated(x, positions, base=10000.0, pairing="half"):
    """Plain RoPE on the whole last axis. `positions` broadcasts against the other axes."""
    positions = np.asarray(np.asarray(positions).tolist(), object)[..., None]
    return turn(x, *cos_sin(positions, ladder(base, np.shape(x)[-1] // 2)), pairing)[0]


def tolerance(dtype, truth, lengths, positions=0, truncates=False):
    """The promise. Half precision adds one rounding: half a unit in the last place, or a whole one if it truncates."""
    if dtype == "float64":
        return 1e-15 * (1000 + np.abs(positions)) * lengths
    bound = 1e-6 * lengths
    if dtype == "float32":
        return bound
    digits, least_exponent = {"float16": (11, -13), "bfloat16": (8, -125)}[dtype]
    exponent = np.maximum(np.frexp(np.abs(truth) + bound)[1], least_exponent)
    return bound + np.where(lengths > 0, np.ldexp(1.0 if truncates else 0.5, exponent - digits), 0)
