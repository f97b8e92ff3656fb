"""Fixed inputs for a port, chosen so that one call on them shows every fault that one call can."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from ...rope import Rope

_ROWS, _TOKENS, _HEADS = 2, 16, 3
_ROUNDED_IN_HALF_PRECISION = (257, 2049)
"""The first integers that bfloat16 and float16 cannot hold."""


def make_inputs(rope: Rope, length: int, layout: str) -> tuple[NDArray[np.float32], NDArray[Any]]:
    """`x` in `layout`, and its positions below `length`: `(b, s)` or `(s,)`, and a last axis for any coordinates.

    Positions are int32, unless a pair makes over half a turn per position. Such a model, as DINOv3, takes fractions,
    and whole numbers could hide that pair. Its positions are float32, from -1 to 1.
    """
    rows = _ROWS if "b" in layout else 1
    sizes = {"b": rows, "s": _ROWS * _TOKENS // rows, "h": _HEADS, "d": rope.head_dim}
    random = np.random.RandomState(0)  # unlike NumPy's newer generators, it gives the same numbers in every release

    # Multiples of 1/128 up to 1 are exact in float16 and bfloat16. Small ones beside large ones reveal small angles.
    shape = [sizes[letter] for letter in layout]
    x = random.randint(1, 129, shape) * random.choice([-1, 1], shape) / 128

    positions = _positions(length)
    # Each row gets near and far positions. The second has them in falling order.
    positions = np.concatenate([positions[:4], positions[4::2][:-2], positions[:3:-2], positions[4::2][-2:]])
    if rope.axes:
        positions = np.stack([np.roll(positions, 5 * axis) for axis in range(len(rope.axes.pairs))], axis=-1)
    if "b" in layout:
        positions = positions.reshape(rows, sizes["s"], *positions.shape[1:])
    if np.abs(rope.for_length(length).frequencies()).max(initial=0.0) > np.pi:
        return x.astype(np.float32), (2 * positions / length - 1).astype(np.float32)
    return x.astype(np.float32), positions.astype(np.int32)


def _positions(length: int) -> NDArray[Any]:
    """Ascending: 0 to 3, odd numbers at growing steps, and the last two. Odd ones are the first to be rounded."""
    fixed = [0, 1, 2, 3, *_ROUNDED_IN_HALF_PRECISION, length - 2, length - 1]
    steps = np.geomspace(5, max(length, 5), _ROWS * _TOKENS - len(fixed), endpoint=False).astype(np.int64) | 1
    return np.sort(np.concatenate([fixed, steps]) % length)
