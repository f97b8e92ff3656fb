"""Checks that arrays can be written in place. Kernels work on raw addresses, so no framework does it for them."""

from collections.abc import Sequence
from functools import lru_cache
from itertools import combinations
from types import SimpleNamespace
from typing import NamedTuple

import numpy as np


class Region(NamedTuple):
    """Where an array's elements lie, from its first one. Strides are in bytes."""

    shape: tuple[int, ...]
    strides: tuple[int, ...]
    itemsize: int

    def bounds(self) -> tuple[int, int]:
        """The first byte, and the one past the last."""
        if 0 in self.shape:
            return 0, 0
        reaches = [(size - 1) * stride for size, stride in zip(self.shape, self.strides, strict=True)]
        return sum(min(r, 0) for r in reaches), sum(max(r, 0) for r in reaches) + self.itemsize


class InplaceGuard:
    """For calls of the same shapes and strides. The first `written` regions are written, the others only read."""

    def __init__(self, regions: Sequence[Region], written: int) -> None:
        for region in regions[:written]:
            _check_elements_are_distinct(region)
        self._pairs = []
        for (i, first), (j, second) in combinations(enumerate(regions), 2):
            if i < written:
                (low, high), (other_low, other_high) = first.bounds(), second.bounds()
                self._pairs.append((i, j, low - other_high, high - other_low, first, second))

    def check(self, addresses: Sequence[int]) -> None:
        for i, j, below, above, first, second in self._pairs:
            gap = addresses[j] - addresses[i]
            if below < gap < above and _share(first, second, gap):
                raise ValueError(
                    f"inplace=True needs arrays that do not overlap, but those of shapes {first.shape} and "
                    f"{second.shape} share memory: pass a copy, or leave inplace out"
                )


def _check_elements_are_distinct(region: Region) -> None:
    if 0 in region.shape:
        return
    reach = region.itemsize
    for stride, size in sorted((abs(stride), size) for stride, size in zip(region.strides, region.shape, strict=True)):
        if size > 1 and stride < reach:
            raise ValueError(
                f"inplace=True cannot write an expanded or self-overlapping array, got the shape {region.shape} with "
                f"byte strides {region.strides}: pass a copy, or leave inplace out"
            )
        reach += (size - 1) * stride


@lru_cache(maxsize=256)
def _share(first: Region, second: Region, gap: int) -> bool:
    """Tells views of one fused qkv buffer apart, which a comparison of bounds cannot."""

    def ghost(region: Region, address: int) -> np.ndarray:
        """An array at a made-up address, never read."""
        interface = {"shape": region.shape, "strides": region.strides, "typestr": f"|V{region.itemsize}", "version": 3}
        return np.asarray(SimpleNamespace(__array_interface__={**interface, "data": (address, True)}))

    try:
        return np.shares_memory(ghost(first, 2**56), ghost(second, 2**56 + gap), max_work=100_000)  # type: ignore[arg-type]
    except np.exceptions.TooHardError:
        return True
