"""The portable formula on PyTorch's own operations."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ...layout import Given, check_offset
from ...plan import Plan, constants
from .. import portable


class TorchArrays:
    xp: Any = torch

    def __init__(self, device: torch.device) -> None:
        self.device = device

    def cast(self, x: Tensor, dtype: str) -> Tensor:
        return x.to(getattr(torch, dtype)).to(self.device)

    def arange(self, n: int) -> Tensor:
        return torch.arange(n, dtype=torch.int32, device=self.device)

    def join(self, parts: list[Tensor]) -> Tensor:
        return torch.cat(parts, -1)

    def constants(self, plan: Plan, dtype: str) -> Tensor:
        if torch.compiler.is_dynamo_compiling():  # which cannot trace the exact arithmetic
            return self.cast(torch.ops.ropekit.constants(plan.text), dtype)
        return self.cast(torch.tensor(constants(plan.text), device="cpu"), dtype)

    def count_up_to(self, rising: Tensor, values: Tensor) -> Tensor:
        return torch.searchsorted(rising.contiguous(), values, right=True)


def rotate(xs: Sequence[Tensor], plan: Plan, layout: str, offset: Any, given: Given) -> list[Tensor]:
    if type(offset) is int:
        check_offset(offset)
    return portable.rotate(TorchArrays(xs[0].device), xs, plan, layout, offset, given)


def in_order_of(x: Tensor, result: Tensor) -> Tensor:
    """`result`, in the memory order of `x`."""
    out = torch.empty_like(x)
    return result if out.stride() == result.stride() else out.copy_(result)
