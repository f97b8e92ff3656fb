"""Runs a kernel on the memory of plain tensors. For a few tokens, this module's own speed is the call's speed."""

from collections.abc import Callable, Hashable, Sequence
from functools import cache, partial
from importlib.util import find_spec
from typing import Any

import torch
from torch import Tensor, empty_like, is_grad_enabled
from torch.autograd.graph import increment_version

from ...kernels import Call
from ...layout import Given, check_boundaries, check_call, check_offset
from ...plan import POSITION_LIMIT, Plan
from .. import launches
from . import formula

PLAIN = (Tensor, torch.nn.Parameter)


def rotate(
    xs: Sequence[Tensor], plan: Plan, layout: str, offset: int, given: Given, inplace: bool
) -> Sequence[Tensor] | None:
    """None unless every array is a plain tensor that needs no gradient."""
    tensors = (*xs, *given.values()) if given else xs
    key: Any = (plan.text, layout, inplace, *given) if given else (plan.text, layout, inplace)
    addresses = []
    try:
        for t in tensors:
            if type(t) not in PLAIN or (t.requires_grad and is_grad_enabled()):
                return None
            key += t.shape, t.stride(), t.dtype, t.is_cpu or t.device, t.is_neg()
            addresses.append(t.data_ptr())
        prepared = launches.known.get(key)
    except (RuntimeError, TypeError):  # a tensor without strided memory, or an unhashable layout
        return None
    launch, guard, reaches = prepared or _prepare(key, xs, plan, layout, given, inplace)

    if not -POSITION_LIMIT < offset < POSITION_LIMIT:
        check_offset(offset)
    for t, address, reach in zip(tensors, addresses, reaches):  # noqa: B905 (a keyword would double the cost)
        storage = t.untyped_storage()
        if reach and address + reach > storage.data_ptr() + storage.nbytes():
            raise ValueError(f"a tensor of shape {tuple(t.shape)} has lost its memory: its storage was freed or shrunk")
    if "cu_seqlens" in given and given["cu_seqlens"].is_cpu:
        check_boundaries(given["cu_seqlens"].tolist(), xs[0].shape[layout.index("s")])
    if guard:
        guard.check(addresses)
        for x in xs:
            if x.is_inference() and not torch.is_inference_mode_enabled():
                raise ValueError("inplace=True cannot write an inference tensor outside inference mode: pass a clone")
    if launch is None:
        return _rotate_copies(xs, plan, layout, offset, given, inplace)

    ys: tuple[Tensor, ...] = ()
    if inplace:
        ys = tuple(xs)
        addresses += addresses[: len(xs)]
        increment_version(xs)  # or gradients of other operations that saved them would go wrong in silence
    else:
        for x in xs:  # a comprehension would cost a call before Python 3.12
            ys += (y := empty_like(x),)
            addresses.append(y.data_ptr())
    launch(offset, addresses, tensors, ys)
    return ys


def rotate_plain(
    xs: Sequence[Tensor], plan: Plan, layout: str, offset: int, given: Given, inplace: bool
) -> Sequence[Tensor]:
    """`rotate`, for callers that have ruled out subclasses and gradients."""
    out = rotate(xs, plan, layout, offset, given, inplace)
    if out is None:
        check_tensors(xs, plan, layout, given)
        raise TypeError(f"arrays must be plain tensors, got {[type(x).__name__ for x in xs]}")
    return out


def check_tensors(xs: Sequence[Tensor], plan: Plan, layout: str, given: Given) -> None:
    for t in (*xs, *given.values()):
        if t.layout != torch.strided or t.is_nested:
            raise TypeError(
                "tensors must be dense, not sparse or nested; for sequences of many lengths, see cu_seqlens"
            )
    device = xs[0].device
    for x in xs:
        if x.device != device:
            raise ValueError(f"arrays must be on one device, got {device} and {x.device}")
    for name, array in given.items():
        if array.device != device and array.device.type != "cpu":
            raise ValueError(f"{name} must be on the arrays' device ({device}) or the CPU, got {array.device}")
    check_call(xs, plan, layout, given)


def _prepare(
    key: Hashable, xs: Sequence[Tensor], plan: Plan, layout: str, given: Given, inplace: bool
) -> launches.Prepared:
    check_tensors(xs, plan, layout, given)
    device = xs[0].device
    ready = all(t.device == device and not t.is_neg() for t in (*xs, *given.values()))
    ys = xs if inplace else [empty_like(x, device="meta") for x in xs]
    return launches.prepare(key, _kernel(device) if ready else None, xs, ys, plan, layout, given, _byte_strides)


def _byte_strides(t: Tensor) -> list[int]:
    return [stride * t.itemsize for stride in t.stride()]


@cache
def _kernel(device: torch.device) -> Callable[[Call], Any] | None:
    if device.type == "cpu":
        return launches.cpu_launch
    # ROCm's devices are "cuda" too. Triton has no target below NVIDIA's Volta.
    if device.type == "cuda" and find_spec("triton") and torch.cuda.get_device_capability(device)[0] >= 7:
        from .cuda import Launch

        return partial(Launch, device)
    return None


def _rotate_copies(
    xs: Sequence[Tensor], plan: Plan, layout: str, offset: int, given: Given, inplace: bool
) -> Sequence[Tensor]:
    """For a device without a kernel, and for tensors that a kernel cannot read as they are."""
    device = xs[0].device
    out: Sequence[Tensor]
    if _kernel(device) is None:
        out = formula.rotate(xs, plan, layout, offset, given)
    else:
        given = {
            name: _packed(t.to(device, getattr(torch, launches.kernel_dtype(name, t, xs[0]))))
            for name, t in given.items()
        }
        if all(_is_packed(x) and _is_packed(empty_like(x, device="meta")) for x in xs):
            return rotate_plain(xs, plan, layout, offset, given, inplace)
        out = rotate_plain(
            [x.clone(memory_format=torch.contiguous_format) for x in xs], plan, layout, offset, given, True
        )
    if inplace:
        return [x.copy_(y) for x, y in zip(xs, out, strict=True)]
    return [formula.in_order_of(x, y) for x, y in zip(xs, out, strict=True)]


def _is_packed(t: Tensor) -> bool:
    """Whether its values lie side by side along the last axis."""
    return not t.is_neg() and (t.ndim == 0 or t.stride(-1) == 1)


def _packed(t: Tensor) -> Tensor:
    return t if _is_packed(t) else t.clone(memory_format=torch.contiguous_format)
