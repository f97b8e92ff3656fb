"""Checks that a call may write its outputs. Kernels work on raw addresses, so no framework does it for them."""

from collections.abc import Callable
from functools import lru_cache
from types import SimpleNamespace
from typing import NamedTuple

import numpy as np

from .call import Call, converted, named_arrays, written
from .layout import Array


class Region(NamedTuple):
    """Where an array's elements lie. Strides are in bytes."""

    address: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    itemsize: int

    def bounds(self) -> tuple[int, int]:
        """The address of the first byte, and of the one past the last."""
        if 0 in self.shape:
            return 0, 0
        reaches = [(size - 1) * stride for size, stride in zip(self.shape, self.strides, strict=True)]
        low, high = sum(min(r, 0) for r in reaches), sum(max(r, 0) for r in reaches)
        return self.address + low, self.address + high + self.itemsize

    def is_same_view(self, other: "Region") -> bool:
        steps = zip(self.shape, self.strides, other.strides, strict=True)
        return self.address == other.address and all(size == 1 or a == b for size, a, b in steps)


def writer_of(call: Call) -> tuple[str, str]:
    """For errors: the argument that makes the call write the caller's arrays, and what to do about it."""
    if call.store is not None:
        return "rotate_and_cache", "give it memory of its own"
    return ("inplace=True", "pass a copy, or leave inplace out") if call.inplace else ("out=", "pass another array")


def check_overlap(call: Call, region_of: Callable[[Array], Region]) -> None:
    """No byte that the call writes may belong to two elements, except that an output may be its own input."""
    if not written(call):
        return
    writer, remedy = writer_of(call)
    call = converted(call, lambda _, array: region_of(array))
    own_inputs = call.xs if call.outs else ()
    for i, target in enumerate(written(call)):
        if not _elements_are_distinct(target):
            raise ValueError(
                f"{writer} cannot write an expanded or self-overlapping array, got the shape {target.shape} with "
                f"byte strides {target.strides}: {remedy}"
            )
        for _, other in named_arrays(call):
            if other is target or (own_inputs and other is own_inputs[i] and target.is_same_view(other)):
                continue
            if _share(target._replace(address=0), other._replace(address=other.address - target.address)):
                raise ValueError(
                    f"{writer} cannot write an array that overlaps another, but those of shapes {target.shape} and "
                    f"{other.shape} share memory: {remedy}"
                )


def _elements_are_distinct(region: Region) -> bool:
    reach = region.itemsize
    for stride, size in sorted((abs(stride), size) for stride, size in zip(region.strides, region.shape, strict=True)):
        if size > 1 and stride < reach:
            return 0 in region.shape
        reach += (size - 1) * stride
    return True


@lru_cache(maxsize=256)
def _share(first: Region, second: Region) -> bool:
    """Tells views of one fused qkv buffer apart, which a comparison of bounds cannot."""

    def ghost(region: Region) -> np.ndarray:
        """An array at a made-up address, never read."""
        interface = {"shape": region.shape, "strides": region.strides, "typestr": f"|V{region.itemsize}", "version": 3}
        return np.asarray(SimpleNamespace(__array_interface__={**interface, "data": (2**60 + region.address, True)}))

    try:
        return np.shares_memory(ghost(first), ghost(second), max_work=100_000)  # type: ignore[arg-type]
    except np.exceptions.TooHardError:
        return True
