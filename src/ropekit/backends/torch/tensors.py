"""Turns a call's arguments into tensors, and checks what only PyTorch's tensors can get wrong."""

from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from ...core.call import PLACES, Call, named_arrays
from ...core.checks import check_call, check_position
from . import internals

PLAIN = (Tensor, torch.nn.Parameter)
_FEATURES = ("x", "out", "keys", "values", "input", "weight_grad")
"""The arrays that must be tensors on the call's device. Others may be lists, NumPy arrays or CPU tensors."""


def as_tensor(name: str, array: Any) -> Tensor:
    if isinstance(array, Tensor):
        return array.detach() if name in PLACES and array.is_floating_point() else array
    if name in _FEATURES:
        raise TypeError(f"arrays must be of one kind, got a tensor and a {type(array).__name__}")
    if isinstance(array, (np.integer, np.floating)):
        array = array.item()
    if isinstance(array, (int, float, torch.SymInt)) and not isinstance(array, bool):
        check_number(name, array)
        if isinstance(array, float):  # as a product, which a compiler can keep symbolic
            return torch.ones((), dtype=torch.float64, device="cpu") * array
        return torch.full((), array, dtype=torch.int64, device="cpu")  # type: ignore[arg-type]
    if is_dynamo_compiling():
        return torch.from_numpy(np.array(array))
    array = np.asarray(array)  # NumPy keeps Python's floats as float64, where PyTorch would round them
    if array.dtype.kind not in "iuf":
        raise TypeError(f"{name} must hold numbers, got {array.dtype.name}")
    return torch.from_numpy(np.array(array, array.dtype.newbyteorder("=")))


def check_number(name: str, value: Any) -> None:
    """An exported program's sizes may be unbounded, and comparing one would bound it."""
    if not isinstance(value, torch.SymInt) and (internals.is_compiling_to_run() or not is_dynamo_compiling()):
        check_position(name, value)


def has_memory(t: Tensor) -> bool:
    """False for sparse tensors, and for the batched gradients and the lazy zeros that autograd makes."""
    try:
        t.untyped_storage().data_ptr()
    except RuntimeError:
        return False
    return True


def check_tensors(call: Call) -> None:
    check_kinds(call)
    check_call(call)


def check_kinds(call: Call) -> None:
    device = call.xs[0].device
    for name, t in named_arrays(call):
        if t.layout != torch.strided or t.is_nested:
            raise TypeError(
                "tensors must be dense, not sparse or nested; for sequences of many lengths, see cu_seqlens"
            )
        if t.device != device and name in _FEATURES:
            raise ValueError(f"arrays must be on one device, got {device} and {t.device}")
        if t.device != device and t.device.type != "cpu":
            raise ValueError(f"{name} must be on the arrays' device ({device}) or the CPU, got {t.device}")
