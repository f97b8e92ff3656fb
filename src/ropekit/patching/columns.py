"""Converts between the cos and sin tables that models hold and those that `ropekit.rotate` takes."""

from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

FORMS = ("halves", "neighbours", "once", "swapped", "complex")
"""What a rotary module returns, for two pairs `a` and `b`. `halves`, `neighbours` and `once`: `(cos, sin)` with the
columns `abab`, `aabb` and `ab`. `swapped`: `(sin, cos)` with `ab`. `complex`: one tensor, `cos + i sin`."""


def arrange(form: str, cos: Tensor, sin: Tensor) -> Any:
    """Tables with one column for each pair, put into one of `FORMS`."""
    if form == "halves":
        return torch.cat((cos, cos), -1), torch.cat((sin, sin), -1)
    if form == "neighbours":
        return cos.repeat_interleave(2, -1), sin.repeat_interleave(2, -1)
    if form == "complex":
        return torch.complex(cos, sin)
    return (sin, cos) if form == "swapped" else (cos, sin)


def one_per_pair(form: str, cos: Tensor, sin: Tensor) -> tuple[Tensor, Tensor]:
    """Views of real tables without the columns that `form` repeats."""
    if form == "halves":
        pairs = cos.shape[-1] // 2
        return cos.narrow(-1, 0, pairs), sin.narrow(-1, 0, pairs)
    return (cos[..., ::2], sin[..., ::2]) if form == "neighbours" else (cos, sin)


def with_unrotated(cos: Tensor, sin: Tensor, before: int, after: int) -> tuple[Tensor, Tensor]:
    """The tables with rows of angle 0 around them, for class tokens or text that a model does not rotate."""
    return pad(cos, (0, 0, before, after), value=1.0), pad(sin, (0, 0, before, after))
