"""Exact cos and sin tables, in the form in which a vision tower's rotary module returns its own."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..patching.columns import arrange
from ..rope import Rope
from .tables import rounded


class TowerTables(NamedTuple):
    """What a rotary module returns for the coordinates of image patches. Pickles hold the fields in this order."""

    rope: Rope
    form: str
    """One of `columns.FORMS`."""
    order: tuple[int, ...]
    """For each axis of `rope`, the column of `position_ids` that holds its coordinate."""
    ids_ndim: int
    """2 if `position_ids` is `(tokens, axes)`, and 3 if it has a batch axis too."""
    adds_batch: bool
    """Whether the tables get a leading axis of size 1 that `position_ids` lacks."""
    follows_dtype: bool
    """Whether the tables take the dtype of half-precision hidden states, instead of staying float32."""


def blocks_of(rope: Rope) -> int:
    """The number of equal blocks of a head that are each paired by themselves: one for each axis, as in Gemma 4."""
    return len(rope.axes.pairs) if rope.axes and rope.pairing == "half_per_axis" else 1


def arrange_blocks(form: str, blocks: int, cos: Tensor, sin: Tensor) -> Any:
    """`columns.arrange`, for each block of the head by itself."""
    if blocks == 1:
        return arrange(form, cos, sin)
    cos, sin = arrange(form, cos.unflatten(-1, (blocks, -1)), sin.unflatten(-1, (blocks, -1)))
    return cos.flatten(-2), sin.flatten(-2)


def make(tables: TowerTables, x: Tensor, position_ids: Tensor) -> Any:
    """Stands in for the rotary module's `forward`."""
    rope, form, order, _, adds_batch, follows_dtype = tables
    dtype = torch.float64 if x.dtype == torch.float64 else torch.float32
    coords = position_ids.to(x.device)
    if coords.is_floating_point() and coords.itemsize < 4:  # SAM 3 keeps them in a buffer, which a cast rounds
        coords = coords.float()
    if list(order) != sorted(order):
        coords = torch.stack([coords[..., column] for column in order], -1)
    cos, sin = rope.cos_sin(coords=coords[None] if adds_batch else coords, dtype=dtype)
    cos, sin = arrange_blocks(form, blocks_of(rope), cos, sin)
    return (rounded(cos, x.dtype), rounded(sin, x.dtype)) if follows_dtype and x.dtype != dtype else (cos, sin)
