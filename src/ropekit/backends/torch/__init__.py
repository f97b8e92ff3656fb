"""PyTorch tensors. No single route to the kernels serves every caller, so this module picks one.

| route | for |
| --- | --- |
| `direct` | plain eager tensors without gradients |
| `_Rotate`, an `autograd.Function` | eager gradients |
| `operator` | compilers, export, tracers, fake tensors and other subclasses, to which a raw call is invisible |
| `formula` | `torch.func` and forward-mode gradients, for which an operator's own autograd is wrong |
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch._C import _are_functorch_transforms_active, _has_storage, _is_tracing, _len_torch_dispatch_stack
from torch.autograd import forward_ad
from torch.compiler import is_dynamo_compiling

from ...layout import TABLES, Given
from ...plan import Plan
from . import direct, formula, gradients, operator


def rotate(xs: Sequence[Tensor], plan: Plan, layout: str, offset: Any, given: Given, inplace: bool) -> Sequence[Tensor]:
    transformed = _are_functorch_transforms_active() or forward_ad._current_level >= 0
    watched = transformed or is_dynamo_compiling() or _len_torch_dispatch_stack() or _is_tracing()
    if not watched:
        out = direct.rotate(xs, plan, layout, offset, given, inplace)
        if out is not None:
            return out

    for x in xs:
        if not isinstance(x, Tensor):
            raise TypeError(f"arrays must be of one kind, got a tensor and a {type(x).__name__}")
    given = {name: _as_tensor(name, array) for name, array in given.items()}
    tensors = (*xs, *given.values())
    needs_grad = torch.is_grad_enabled() and any(t.requires_grad for t in tensors)
    if inplace and needs_grad:
        raise ValueError("inplace=True cannot be used on tensors that need gradients: leave inplace out")
    if not watched and all(type(t) in direct.PLAIN and _has_storage(t) for t in tensors):
        if needs_grad:
            return _Rotate.apply((plan, layout, offset, given), *xs, *(given[name] for name in TABLES if name in given))
        return direct.rotate_plain(xs, plan, layout, offset, given, inplace)

    direct.check_tensors(xs, plan, layout, given)
    if transformed or (not watched and not all(_has_storage(t) for t in tensors)):
        out = formula.rotate(xs, plan, layout, offset, given)
    else:
        out = operator.rotate(xs, plan, layout, offset, given)
    return [x.copy_(y) for x, y in zip(xs, out, strict=True)] if inplace else out


def unit_rows(like: Tensor, rows: int, pairs: int, width: int, dtype: Any) -> Tensor:
    if not isinstance(dtype, torch.dtype | None):
        raise TypeError(f"dtype must be a torch.dtype, since the positions are a tensor; got {dtype!r}")
    return (torch.arange(width, device=like.device) < pairs).to(dtype or torch.float32).expand(rows, width)


def compact(x: Tensor) -> Tensor:
    return x.contiguous()


def _as_tensor(name: str, array: Any) -> Tensor:
    if isinstance(array, Tensor):
        return array if name in TABLES or not array.is_floating_point() else array.detach()
    if isinstance(array, int | float) and not isinstance(array, bool):
        return torch.full((), array, dtype=torch.int64 if isinstance(array, int) else torch.float64, device="cpu")
    array = np.array(array)  # NumPy keeps Python's floats as float64, where PyTorch would round them
    if not is_dynamo_compiling() and array.dtype.kind not in "iuf":
        raise TypeError(f"{name} must hold numbers, got {array.dtype.name}")
    return torch.from_numpy(array)


class _Rotate(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, call: tuple[Plan, str, int, Given], *inputs: Tensor) -> tuple[Tensor, ...]:
        plan, layout, offset, given = call
        xs = inputs if plan.head_dim else inputs[:-2]
        out = direct.rotate_plain(xs, plan, layout, offset, given, False)
        gradients.save(ctx, xs, out, plan.text, layout, offset, given)
        return tuple(out)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        of_xs, of_tables = gradients.backward(ctx, grads, rotate)
        return None, *of_xs, *of_tables.values()
