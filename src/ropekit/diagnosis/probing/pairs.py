"""Finds which features a function rotates together, from what it does to each basis vector."""

from contextlib import suppress

import numpy as np

from .. import faults
from ..arrays import Flags, Floats
from ..pairs import BEYOND_ROUNDING, NotRope, Pairs, orient
from ..text import ranges
from .function import TOKENS, Function, Refused


def read_matrices(function: Function, start: int = 0) -> Floats:
    """`(TOKENS, d, d)`: the function at the positions from `start`, as matrices `[position, output, input]`."""
    return np.stack([function.starting_at(vector, start) for vector in np.eye(function.head_dim)], axis=-1)


def agrees(out: Floats, matrices: Floats, x: Floats) -> bool:
    """Whether `out` is `x` `(b, h, s, d)` times `matrices` `(s, d, d)` or `(b, 1, s, d, d)`."""
    wanted = (matrices @ x[..., None])[..., 0]
    return bool(np.abs(out - wanted).max() <= BEYOND_ROUNDING * np.abs(wanted).max())


def find_pairs(function: Function, matrices: Floats) -> Pairs:
    """`matrices` are those of `read_matrices` from position 0."""
    _check_linear(function, matrices)
    reaches = (matrices != 0).any(axis=0)  # [output, input]: whether that input ever reaches that output
    if (reaches.sum(axis=0) == 1).any():
        reaches |= _reaches_at_far_positions(function)
    if (lost := np.flatnonzero(~reaches.any(axis=0))).size:
        raise NotRope(faults.features_lost(lost))

    features_by_targets: dict[tuple[int, ...], list[int]] = {}
    for feature, column in enumerate(reaches.T):
        features_by_targets.setdefault(tuple(np.flatnonzero(column)), []).append(feature)
    order, gains = np.zeros(function.head_dim, np.intp), matrices[0].sum(axis=0)
    inputs, outputs = [], []
    for reached, features in features_by_targets.items():
        targets = list(reached)
        if len(targets) != len(features) or len(targets) > 2 or reaches[targets].sum() != len(targets) ** 2:
            raise NotRope(
                f"Cannot tell what it does: feature {features[0]} reaches outputs {ranges(targets)}, so the features "
                "do not rotate in separate pairs. Pass the rotation alone, without a projection."
            )
        if len(features) == 2:
            targets = list(orient(matrices[:, targets][:, :, features], features, targets))
            gains[features] = np.linalg.norm(matrices[0][:, features], axis=0)
            inputs.append(features)
            outputs.append(targets)
        order[targets] = features
    return Pairs(np.array(inputs, np.intp).reshape(-1, 2), np.array(outputs, np.intp).reshape(-1, 2), gains, order)


def _reaches_at_far_positions(function: Function) -> Flags:
    """At the first positions, a slow pair's sine is zero in float16, so the pair looks like two copied features."""
    for start in (1000, 100):
        with suppress(Refused):
            if np.isfinite(far := read_matrices(function, start)).all():
                return np.asarray((far != 0).any(axis=0))
    return np.zeros((function.head_dim, function.head_dim), bool)


def _check_linear(function: Function, matrices: Floats) -> None:
    if not np.isfinite(matrices).all():
        raise NotRope(faults.not_finite_at(f"positions 0 to {TOKENS - 1}"))
    x = function.random_input(1, 1, TOKENS)
    if not agrees(function(x, np.arange(TOKENS)), matrices, x):
        raise NotRope(
            "Cannot tell what it does: the result is not a linear function of each token alone. Pass the rotation "
            "without any norm, bias or dropout."
        )
