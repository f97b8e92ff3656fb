"""Which features rotate together, and where they come out."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate

import numpy as np

from ..rope import Rope
from .arrays import Floats, Indices

BEYOND_ROUNDING = 0.03
"""A relative difference that a few roundings to bfloat16 cannot explain."""


class NotRope(Exception):
    """What was seen is no rotation of pairs, so nothing more can be measured. The message says what was seen."""


@dataclass(frozen=True)
class Pairs:
    inputs: Indices
    """`(pairs, 2)`: the two features of each pair that rotates."""
    outputs: Indices
    """`(pairs, 2)`: where those two features come out."""
    gains: Floats
    """`(head_dim,)`: what multiplies each input feature at position 0."""
    order: Indices
    """For each output feature, its input feature."""

    @classmethod
    def of(cls, rope: Rope) -> "Pairs":
        """The pairs of a `Rope` with fixed frequencies, without those whose frequency is zero."""
        frequencies, features = rope.frequencies(), np.arange(rope.head_dim)
        blocks = rope.axes.pairs if rope.axes and rope.pairing == "half_per_axis" else [len(frequencies)]
        inputs = paired_features(rope.pairing, rope.rotary_start, blocks)
        gains = np.where(np.isin(features, inputs), rope.attention_factor, 1.0)
        return cls(inputs[frequencies != 0], inputs[frequencies != 0], gains, features)

    def convention(self) -> tuple[str, int, int] | None:
        """The `pairing`, `rotary_start` and `rotary_dim` of a `Rope` that has these pairs, if there is one."""
        if not len(self.inputs):
            return None
        first, second = self.inputs.T
        start, gap = int(first[0]), int(second[0] - first[0])
        if gap == 1 and (second - first == 1).all():
            return None if ((first - start) % 2).any() else ("adjacent", start, int(second[-1]) + 1 - start)
        # Pairs with a frequency of zero are not listed, and may lie at either end of the halves.
        half_start = min(start, len(self.order) - 2 * gap)
        if (second - first == gap).all() and half_start >= 0 and first[-1] < half_start + gap:
            return "half", half_start, 2 * gap
        if np.array_equal(self.inputs, paired_features("half_per_axis", start, self.blocks())):
            return "half_per_axis", start, 2 * len(first)
        return None

    def blocks(self) -> list[int]:
        """The number of pairs in each block that is paired by halves: there, the first features are consecutive."""
        first = self.inputs[:, 0]
        return [len(block) for block in np.split(first, np.flatnonzero(np.diff(first) != 1) + 1)]

    def places(self) -> Indices:
        """Each pair's index among all the pairs of its convention, those with a frequency of zero included."""
        pairing, start, _ = self.convention() or ("", 0, 0)
        if pairing in ("half", "adjacent"):
            return (self.inputs[:, 0] - start) // (1 if pairing == "half" else 2)
        return np.arange(len(self.inputs))

    def reordered(self) -> bool:
        return bool((self.order != np.arange(len(self.order))).any())


def paired_features(pairing: str, start: int, blocks: Sequence[int]) -> Indices:
    """`(pairs, 2)`: the features of blocks of so many pairs each, laid end to end from feature `start`."""
    if pairing == "adjacent":
        return start + np.arange(2 * sum(blocks)).reshape(-1, 2)
    starts = accumulate((2 * count for count in blocks), initial=start)
    return np.concatenate([s + np.arange(2 * n).reshape(2, n).T for s, n in zip(starts, blocks, strict=False)])


def orient(blocks: Floats, features: Sequence[int], targets: Sequence[int]) -> Sequence[int]:
    """The order of a pair's two outputs, `targets`, in which it is rotated. Raises `NotRope` if there is none.

    `blocks` is `(positions, 2, 2)`: the matrices that take the two `features` to the two `targets`.
    """
    allowed = BEYOND_ROUNDING * np.abs(blocks).max()
    (a, b), (c, d) = blocks.transpose(1, 2, 0)

    def zero(*values: Floats) -> bool:
        return bool(np.abs(values).max() <= allowed)

    if zero(a - d, b + c):
        return targets
    if zero(c - b, d + a):
        return targets[::-1]
    if zero(a - d, b - c):
        cause = "both sines have the same sign. Negate the one in the first feature: a * cos - b * sin"
    elif zero(c + a * b, d - a + b * b) or zero(b + c * d, a - d + c * c):
        cause = "one is computed from the other's new value. Read both before writing either"
    elif zero(np.hypot(a, b) - np.hypot(c, d)):
        cause = (
            "each gets its own angle. Lay out cos and sin for the pairing: concatenated for 'half', each value "
            "twice in a row for 'adjacent'"
        )
    else:
        cause = "their length changes. They should become a * cos - b * sin and a * sin + b * cos"
    raise NotRope(f"Features {features[0]} and {features[1]} are mixed but not rotated: {cause}.")
