"""Positions and coordinates for common arrangements of tokens, as NumPy int64 arrays that any back end accepts."""

import math
from itertools import pairwise
from numbers import Integral
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from .checks import check_boundaries
from .scalars import each, integer

__all__ = ["Shard", "contiguous", "grid", "zigzag"]


class Shard(NamedTuple):
    """One rank's tokens."""

    rows: NDArray[np.int64]
    """Their indices along the whole `s` axis."""
    positions: NDArray[np.int64]
    """Their positions, each within its own sequence."""


def grid(*sizes: int, prefix: int = 0) -> NDArray[np.int64]:
    """Coordinates `(prefix + tokens, len(sizes))` of a grid, last axis fastest, after `prefix` tokens at the origin."""
    sizes = each(integer, "sizes", sizes)
    if not sizes:
        raise ValueError("sizes must hold a size for each axis, got none")
    cells = np.indices(sizes, np.int64).reshape(len(sizes), math.prod(sizes)).T
    return np.concatenate((np.zeros((integer("prefix", prefix), len(sizes)), np.int64), cells))


def contiguous(tokens: Any, rank: int, world_size: int, *, per_sequence: bool = False) -> Shard:
    """Piece `rank` of `world_size` pieces, cut as `torch.chunk` and DTensor cut: the last ones may be short or empty.

    `tokens` is a length, or the `cu_seqlens` of packed sequences. With `per_sequence`, each of those is cut by itself.
    """
    _check_rank(rank, world_size)
    return _shard(tokens, (rank,), world_size, per_sequence)


def zigzag(tokens: Any, rank: int, world_size: int, *, per_sequence: bool = True) -> Shard:
    """Of `2 * world_size` pieces, piece `rank` from each end, which balances the work of causal attention.

    The arguments are those of `contiguous`, but by default each packed sequence is cut by itself, as in Megatron-LM.
    """
    _check_rank(rank, world_size)
    return _shard(tokens, (rank, 2 * world_size - 1 - rank), 2 * world_size, per_sequence)


def _check_rank(rank: int, world_size: int) -> None:
    if integer("rank", rank) >= integer("world_size", world_size, 1):
        raise ValueError(f"rank must be below world_size ({world_size}), got {rank}")


def _shard(tokens: Any, own: tuple[int, ...], pieces: int, per_sequence: bool) -> Shard:
    if getattr(tokens, "ndim", None) == 0:
        tokens = tokens.item()
    boundaries = [0, integer("tokens", tokens)] if isinstance(tokens, Integral) else [*each(integer, "tokens", tokens)]
    if not boundaries:
        raise ValueError("tokens must be a length, or boundaries that start at 0; got an empty sequence")
    check_boundaries(boundaries, boundaries[-1])
    parts = [np.empty(0, np.int64)]
    for start, end in pairwise(boundaries) if per_sequence else [(0, boundaries[-1])]:
        size = -((start - end) // pieces)
        parts += [np.arange(start + size * i, min(start + size * (i + 1), end), dtype=np.int64) for i in own]
    rows, starts = np.concatenate(parts), np.array(boundaries, np.int64)
    return Shard(rows, rows - starts[np.searchsorted(starts, rows, side="right") - 1])
