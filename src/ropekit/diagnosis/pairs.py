"""Which features turn together, read from what the function does to each basis vector."""

from contextlib import suppress
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from .subject import RUN, Floats, Refused, Subject
from .text import ranges

Indices = NDArray[np.intp]

COARSE = 0.03
"""A relative difference that a few roundings to bfloat16 cannot explain."""


class NotRope(Exception):
    """The function is no rotation of pairs, so nothing more can be measured. The message says what was seen."""


@dataclass(frozen=True)
class Pairs:
    matrices: Floats
    """`(RUN, d, d)`: the function at the first positions, as matrices `[position, output, input]`."""
    inputs: Indices
    """`(pairs, 2)`: the features of each pair that turns."""
    outputs: Indices
    """`(pairs, 2)`: where they come out."""
    order: Indices
    """For each output feature, its input feature."""

    def slice(self) -> tuple[str, int, int] | None:
        """The pairing, `rotary_start` and `rotary_dim`, if these pairs are among those of some `Rope`."""
        if not len(self.inputs):
            return None
        first, second = self.inputs.T
        start, gap = int(first[0]), int(second[0] - first[0])
        if (second - first != gap).any():
            return None
        if gap == 1:
            return None if ((first - start) % 2).any() else ("adjacent", start, int(second[-1]) + 1 - start)
        # Pairs that stand still may lie at either end of the halves.
        start = min(start, len(self.order) - 2 * gap)
        return ("half", start, 2 * gap) if start >= 0 and first[-1] < start + gap else None

    def gains(self) -> Floats:
        """What multiplies each input feature at position 0."""
        gains: Floats = np.linalg.norm(self.matrices[0], axis=0)
        still = np.setdiff1d(self.order, self.inputs)
        gains[still] = self.matrices[0].sum(axis=0)[still]
        return gains


def find_pairs(subject: Subject) -> Pairs:
    matrices = _matrices(subject, 0)
    _check_linear(subject, matrices)
    reached = (matrices != 0).any(axis=0)
    if (reached.sum(axis=0) == 1).any():
        reached |= _reached_far(subject)
    if (lost := np.flatnonzero(~reached.any(axis=0))).size:
        raise NotRope(f"Features {ranges(lost)} never reach the result: copy those that do not turn to the output.")

    groups: dict[tuple[int, ...], list[int]] = {}
    for feature, column in enumerate(reached.T):
        groups.setdefault(tuple(np.flatnonzero(column)), []).append(feature)
    order = np.zeros(subject.head_dim, np.intp)
    inputs, outputs = [], []
    for targets, features in groups.items():
        if len(targets) != len(features) or len(targets) > 2 or reached[list(targets)].sum() != len(targets) ** 2:
            raise NotRope(
                f"Cannot tell what it does: feature {features[0]} reaches outputs {ranges(targets)}, so the features "
                "do not turn in separate pairs. Pass the rotation alone, without a projection."
            )
        if len(features) == 2:
            targets = _orient(matrices, features, targets)
            inputs.append(features)
            outputs.append(targets)
        order[list(targets)] = features
    return Pairs(matrices, np.array(inputs, np.intp).reshape(-1, 2), np.array(outputs, np.intp).reshape(-1, 2), order)


def _matrices(subject: Subject, start: int) -> Floats:
    return np.stack([subject.run(vector, start) for vector in np.eye(subject.head_dim)], axis=-1)


def _reached_far(subject: Subject) -> NDArray[np.bool_]:
    """At the first positions, a slow pair's sine is zero in float16."""
    for start in (1000, 100):
        with suppress(Refused):
            if np.isfinite(far := _matrices(subject, start)).all():
                return np.asarray((far != 0).any(axis=0))
    return np.zeros((subject.head_dim, subject.head_dim), bool)


def _check_linear(subject: Subject, matrices: Floats) -> None:
    if not np.isfinite(matrices).all():
        raise NotRope(
            f"It returns NaN or infinity at positions 0 to {RUN - 1}: check that its frequencies are initialised, "
            "which they are not after the meta device and to_empty()."
        )
    x = subject.noise(1, 1, RUN)
    if not agrees(subject(x, np.arange(RUN)), matrices, x):
        raise NotRope(
            "Cannot tell what it does: the result is not a linear function of each token alone. Pass the rotation "
            "without any norm, bias or dropout."
        )


def agrees(out: Floats, matrices: Floats, x: Floats) -> bool:
    """Whether `out` is `x` `(b, h, s, d)` times `matrices` `(s, d, d)` or `(b, 1, s, d, d)`."""
    want = (matrices @ x[..., None])[..., 0]
    return bool(np.abs(out - want).max() <= COARSE * np.abs(want).max())


def _orient(matrices: Floats, features: list[int], targets: tuple[int, ...]) -> tuple[int, ...]:
    """The order of a pair's two outputs in which it rotates."""
    block = matrices[:, list(targets)][:, :, features]
    slack = COARSE * np.abs(block).max()
    (a, b), (c, d) = block.transpose(1, 2, 0)

    def zero(*values: Floats) -> bool:
        return bool(np.abs(values).max() <= slack)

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
