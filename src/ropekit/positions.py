"""Positions and coordinates for common arrangements of tokens, as NumPy arrays that any back end accepts."""

import math
from collections.abc import Sequence
from itertools import pairwise
from numbers import Integral
from typing import Any, NamedTuple, overload

import numpy as np
from numpy.typing import NDArray

from .core.checks import check_cu_seqlens
from .core.scalars import each, integer, positive

__all__ = ["Shard", "contiguous", "grid", "zigzag"]


class Shard(NamedTuple):
    """The tokens that one rank holds when a sequence is split across devices (context parallelism)."""

    rows: NDArray[np.int64]
    """Their indices along the whole `s` axis."""
    positions: NDArray[np.int64]
    """Their positions, each within its own sequence."""


@overload
def grid(*sizes: int, prefix: int = 0, merge: int = 1, center: bool = False) -> NDArray[np.int64]: ...


@overload
def grid(
    *sizes: int,
    prefix: int = 0,
    merge: int = 1,
    center: bool = False,
    normalize: bool = False,
    reference: Sequence[float] | None = None,
) -> NDArray[Any]: ...


def grid(
    *sizes: int,
    prefix: int = 0,
    merge: int = 1,
    center: bool = False,
    normalize: bool = False,
    reference: Sequence[float] | None = None,
) -> NDArray[Any]:
    """Coordinates `(prefix + tokens, len(sizes))` of an image's or a video's patches, row by row.

    The last two sizes are the rows and columns. The options act on those two, and leave earlier axes, such as a
    video's frames, counting from 0. The result is int64, or float64 with `normalize` or `reference`.

    Args:
        prefix: How many tokens come first with all coordinates 0, such as class and register tokens.
        merge: Lists the patches in windows of `merge` by `merge`, as Qwen2-VL does with `spatial_merge_size`.
        center: Counts from `-ceil(size / 2)`, as Qwen-Image does.
        normalize: Gives each patch's centre, on a scale where the image runs from -1 to 1, as DINOv3 does.
        reference: The rows and columns that the model was trained on. Multiplies by `reference / size`, as SAM 3
            and CogVideoX do.

    >>> grid(2, 2, prefix=1).tolist()
    [[0, 0], [0, 0], [0, 1], [1, 0], [1, 1]]
    >>> grid(1, 2, normalize=True).tolist()
    [[0.0, -0.5], [0.0, 0.5]]
    """
    sizes = each(integer, "sizes", sizes)
    if not sizes:
        raise ValueError("sizes must hold a size for each axis, got none")
    if bool(center) + bool(normalize) + (reference is not None) > 1:
        raise ValueError("center, normalize and reference each set the scale of the coordinates: give at most one")
    if len(sizes) < 2 and (merge != 1 or center or normalize or reference is not None):
        raise ValueError(f"merge, center, normalize and reference need rows and columns, got the sizes {sizes}")
    cells = _in_windows(sizes, integer("merge", merge, 1))
    sides = np.array(sizes[-2:])
    if center:
        cells[:, -2:] -= (sides + 1) // 2
    elif normalize:
        cells = cells.astype(np.float64)
        cells[:, -2:] = (2 * cells[:, -2:] + 1) / sides - 1
    elif reference is not None:
        if len(trained := each(positive, "reference", reference)) != 2:
            raise ValueError(f"reference must hold the rows and the columns, got {trained}")
        cells = cells.astype(np.float64)
        cells[:, -2:] = cells[:, -2:] * trained / sides
    return np.concatenate((np.zeros((integer("prefix", prefix), len(sizes)), cells.dtype), cells))


def contiguous(tokens: Any, rank: int, world_size: int, *, per_sequence: bool = False) -> Shard:
    """One rank's tokens when they are split into `world_size` chunks, as `torch.chunk` and DTensor split them.

    The last chunks may be short or empty. `tokens` is a length, or the `cu_seqlens` of packed sequences. With
    `per_sequence`, each of those sequences is split separately.

    >>> contiguous(8, rank=1, world_size=2).positions.tolist()
    [4, 5, 6, 7]
    """
    _check_rank(rank, world_size)
    return _shard(tokens, (rank,), world_size, per_sequence)


def zigzag(tokens: Any, rank: int, world_size: int, *, per_sequence: bool = True) -> Shard:
    """One rank's tokens in zigzag order, which balances the work of causal attention among the ranks.

    The tokens are split into `2 * world_size` chunks, and the rank gets the `rank`-th from each end. The arguments
    are those of `contiguous`, but by default each packed sequence is split separately, as in Megatron-LM.

    >>> zigzag(8, rank=0, world_size=2).positions.tolist()
    [0, 1, 6, 7]
    """
    _check_rank(rank, world_size)
    return _shard(tokens, (rank, 2 * world_size - 1 - rank), 2 * world_size, per_sequence)


def _in_windows(sizes: tuple[int, ...], merge: int) -> NDArray[Any]:
    """Each cell's indices `(cells, len(sizes))`, one window after the other."""
    cells = np.indices(sizes, np.int64)
    if merge > 1:
        *earlier, rows, columns = sizes
        if rows % merge or columns % merge:
            raise ValueError(f"merge must divide the {rows} rows and the {columns} columns, got {merge}")
        cells = cells.reshape(len(sizes), *earlier, rows // merge, merge, columns // merge, merge).swapaxes(-3, -2)
    return cells.reshape(len(sizes), math.prod(sizes)).T


def _check_rank(rank: int, world_size: int) -> None:
    if integer("rank", rank) >= integer("world_size", world_size, 1):
        raise ValueError(f"rank must be below world_size ({world_size}), got {rank}")


def _shard(tokens: Any, own: tuple[int, ...], pieces: int, per_sequence: bool) -> Shard:
    if getattr(tokens, "ndim", None) == 0:
        tokens = tokens.item()
    boundaries = [0, integer("tokens", tokens)] if isinstance(tokens, Integral) else [*each(integer, "tokens", tokens)]
    if not boundaries:
        raise ValueError("tokens must be a length, or boundaries that start at 0; got an empty sequence")
    check_cu_seqlens(boundaries, boundaries[-1])
    parts = [np.empty(0, np.int64)]
    for start, end in pairwise(boundaries) if per_sequence else [(0, boundaries[-1])]:
        size = -((start - end) // pieces)
        parts += [np.arange(start + size * i, min(start + size * (i + 1), end), dtype=np.int64) for i in own]
    rows, starts = np.concatenate(parts), np.array(boundaries, np.int64)
    return Shard(rows, rows - starts[np.searchsorted(starts, rows, side="right") - 1])
