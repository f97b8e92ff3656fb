"""PyTorch tensors. No single route to the kernels serves every caller, so this module picks one.

| route | for |
| --- | --- |
| `direct` | plain eager tensors without gradients |
| `_Rotate`, an `autograd.Function` | eager gradients |
| `operator` | compilers, export, tracers, fake tensors and other subclasses, to which a raw call is invisible |
| `formula` | `torch.func` and forward-mode gradients, for which an operator's own autograd is wrong |
| `onnx` | `torch.onnx.export` |
| `sharded` | DTensors, whose shards then take one of the others |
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
from . import direct, formula, gradients, onnx, operator

_PRE_DISPATCH = torch._C.DispatchKey.PreDispatch
_is_dispatch_key_included = torch._C._dispatch_tls_is_dispatch_key_included


def rotate(xs: Sequence[Tensor], plan: Plan, layout: str, offset: Any, given: Given, inplace: bool) -> Sequence[Tensor]:
    if not _watched() and (out := direct.rotate(xs, plan, layout, offset, given, inplace)) is not None:
        return out

    for x in xs:
        if not isinstance(x, Tensor):
            raise TypeError(f"arrays must be of one kind, got a tensor and a {type(x).__name__}")
    given = {name: _as_tensor(name, array) for name, array in given.items()}
    tensors = (*xs, *given.values())
    needs_grad = torch.is_grad_enabled() and any(t.requires_grad for t in tensors)
    if inplace and needs_grad:
        raise ValueError("inplace=True cannot be used on tensors that need gradients: leave inplace out")
    if is_eager(tensors):
        if needs_grad:
            tables = (given[name] for name in TABLES if name in given)
            return _Rotate.apply((plan, layout, offset, given), *xs, *tables)  # type: ignore[no-any-return]
        return direct.rotate_plain(xs, plan, layout, offset, given, inplace)
    if any(hasattr(t, "device_mesh") for t in tensors):
        from . import sharded  # imports torch.distributed

        return sharded.rotate(rotate, xs, plan, layout, offset, given, inplace)

    direct.check_tensors(xs, plan, layout, given)
    # Plain tensors without storage are the batched gradients of `torch.autograd`, an older form of `vmap`.
    if _transformed() or not (_watched() or all(_has_storage(t) for t in tensors)):
        out = formula.rotate(xs, plan, layout, offset, given)
    elif torch.onnx.is_in_onnx_export():
        out = onnx.rotate(xs, plan, layout, offset, given)
    else:
        out = operator.rotate(xs, plan, layout, offset, given)
    return [x.copy_(y) for x, y in zip(xs, out, strict=True)] if inplace else out


def is_eager(tensors: Sequence[Tensor]) -> bool:
    """Whether these tensors' memory may be read directly."""
    return not _watched() and all(type(t) in direct.PLAIN and _has_storage(t) for t in tensors)


def _transformed() -> bool:
    return _are_functorch_transforms_active() or forward_ad._current_level >= 0


def _watched() -> bool:
    """Whether anything follows PyTorch's operations, and so would miss a raw call."""
    return bool(
        is_dynamo_compiling()
        or _are_functorch_transforms_active()
        or forward_ad._current_level >= 0
        or _len_torch_dispatch_stack()
        or _is_tracing()
        or _is_dispatch_key_included(_PRE_DISPATCH)
    )


def unit_rows(like: Tensor, rows: int, pairs: int, width: int, dtype: Any) -> Tensor:
    if not isinstance(dtype, (torch.dtype, type(None))):
        raise TypeError(f"dtype must be a torch.dtype, since the positions are a tensor; got {dtype!r}")
    return (torch.arange(width, device=like.device) < pairs).to(dtype or torch.float32).expand(rows, width)


def compact(x: Tensor) -> Tensor:
    return x.contiguous()


def _as_tensor(name: str, array: Any) -> Tensor:
    if isinstance(array, Tensor):
        return array if name in TABLES or not array.is_floating_point() else array.detach()
    if isinstance(array, (int, float)) and not isinstance(array, bool):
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
