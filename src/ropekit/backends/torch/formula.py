"""The portable formula on PyTorch's own operations."""

from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from ...core.call import Call
from ...core.checks import check_boundaries
from ...core.plan import Plan, constants
from .. import portable, stages
from . import internals
from .tensors import check_number


class TorchArrays(portable.Arrays):
    xp: Any = torch

    def __init__(self, device: torch.device) -> None:
        self.device = device

    def cast(self, x: Tensor, dtype: str) -> Tensor:
        return x.to(getattr(torch, dtype)).to(self.device)

    def divisible(self, x: Tensor) -> Tensor:
        return x.to(torch.int64)

    def arange(self, n: int) -> Tensor:
        return torch.arange(n, dtype=torch.int32, device=self.device)

    def join(self, parts: list[Tensor]) -> Tensor:
        return torch.cat(parts, -1)

    def cut(self, x: Tensor, sizes: list[int]) -> list[Tensor]:
        # The gradient of a split is one concatenation, where each slice would have its own padded copy.
        return list(x.split(sizes, -1))

    def constants(self, plan: Plan, dtype: str) -> Tensor:
        if is_dynamo_compiling():  # which cannot trace the exact arithmetic
            return self.cast(torch.ops.ropekit.constants(plan.text), dtype)
        return torch.tensor(constants(plan.text).astype(dtype), device=self.device)

    def pick(self, x: Tensor, columns: tuple[int, ...]) -> Tensor:
        return x[..., torch.tensor(columns, dtype=torch.int64, device=self.device)]  # a list would stay on the CPU

    def count_up_to(self, rising: Tensor, values: Tensor) -> Tensor:
        return torch.searchsorted(rising.contiguous(), values, right=True)

    def assign(self, target: Tensor, value: Tensor) -> Tensor:
        return target.copy_(value)


def run(call: Call) -> tuple[Tensor, ...]:
    check_number("offset", call.offset)
    boundaries = call.sources.cu_seqlens
    if boundaries is not None and boundaries.is_cpu and not internals.is_recorded():
        _CheckBoundaries.apply(boundaries, call.xs[0].shape[call.layout.index("s")])
    arrays = TorchArrays(call.xs[0].device)
    return stages.run(arrays, call, partial(portable.rotate, arrays))


class _CheckBoundaries(torch.autograd.Function):
    """Under `torch.func`, only a function of this kind gets to see a tensor's values."""

    @staticmethod
    def forward(boundaries: Tensor, length: int) -> None:
        check_boundaries(boundaries.tolist(), length)

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: None) -> None:
        pass

    @staticmethod
    def vmap(info: Any, dims: tuple[int, None], boundaries: Tensor, length: int) -> tuple[None, None]:
        for row in boundaries.unbind(dims[0]):
            _CheckBoundaries.apply(row, length)
        return None, None
