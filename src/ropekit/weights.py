"""Moves a checkpoint from one pairing to the other, by reordering the features of its q and k projections."""

from dataclasses import replace
from typing import Any, TypeVar, cast

import numpy as np
from numpy.typing import NDArray

from .core.plan import check_pairing
from .core.scalars import integer
from .rope import Rope

__all__ = ["convert"]

X = TypeVar("X")


def convert(weight: X, rope: Rope, *, to: str, heads: int, axis: int = 0) -> X:
    """Reorders a q or k parameter that was made for `rope`, so that it serves `replace(rope, pairing=to)`.

    Attention scores stay the same once every parameter between the projections and the rotation is converted, for
    both q and k: weights, biases and QK-norms. Values are only moved, so converting back restores every bit.

    Args:
        weight: A NumPy array or a torch tensor of any dtype. The result is a new contiguous one of the same kind.
        rope: Gives the present pairing, `head_dim` and the slice that rotates. Other features stay in place.
        to: The pairing wanted, `"half"`, `"adjacent"` or, with `Axial`, `"half_per_axis"`.
        heads: How many heads lie along `axis`: the key-value heads for k, and 1 for a norm that the heads share.
            It is required because a fused qkv or a latent-attention weight would also divide into heads.
        axis: The axis of output features: 0 for a `torch.nn.Linear`, -1 for an `(in, out)` kernel.

    >>> convert(np.arange(6), Rope(6, pairing="adjacent"), to="half", heads=1)
    array([0, 2, 4, 1, 3, 5])
    """
    array: Any = weight
    if not (isinstance(array, np.ndarray) or hasattr(array, "contiguous")):
        raise TypeError(f"weight must be a NumPy array or a torch tensor, got {type(weight).__name__}")
    if not isinstance(rope, Rope):
        raise TypeError(f"rope must be the Rope that the weight was made for, such as Rope(128); got {rope!r}")
    check_pairing(to, "to")
    heads = integer("heads", heads, 1)
    shape = tuple(array.shape)
    if integer("axis", axis, -len(shape)) >= len(shape):
        raise ValueError(f"axis must be one of the {len(shape)} axes of weight {shape}, got {axis}")
    if shape[axis] != heads * rope.head_dim:
        raise ValueError(
            f"weight must have heads * head_dim = {heads} * {rope.head_dim} = {heads * rope.head_dim} features along "
            f"axis {axis}, got shape {shape}. Pass the key-value heads for k and heads=1 for a per-head norm; split a "
            "fused qkv first; for latent attention, give a rope with the whole head_dim and a rotary_start"
        )

    head = np.arange(rope.head_dim)
    head[_pairs(replace(rope, pairing=to))] = _pairs(rope)
    order = (rope.head_dim * np.arange(heads)[:, None] + head).ravel()
    if isinstance(array, np.ndarray):
        return cast(X, array.take(order, axis))
    import torch

    # Of a matrix, since older PyTorch releases cannot index float8, nor select from a vector of every dtype.
    moved = array[..., None].index_select(axis % len(shape), torch.tensor(order, device=array.device))
    return cast(X, moved[..., 0].contiguous())


def _pairs(rope: Rope) -> NDArray[np.intp]:
    """`(pairs, 2)`: where in a head each pair's two features lie."""
    features = rope.rotary_start + np.arange(rope._width)
    if rope.pairing == "adjacent":
        return features.reshape(-1, 2)
    ends = 2 * np.cumsum(rope.axes.pairs[:-1], dtype=int) if rope.axes and rope.pairing == "half_per_axis" else []
    return np.concatenate([block.reshape(2, -1).T for block in np.split(features, ends)])
