"""Runs a kernel on the memory of plain tensors. For a few tokens, the speed of `launch` is the speed of the call."""

from functools import cache
from importlib.util import find_spec
from typing import Any

import torch
from torch import Tensor, empty_like
from torch.autograd.graph import increment_version

from ...core.call import Call, flatten, named_arrays, results_of, written
from ...core.checks import Region, check_call, writer_of
from ...core.plan import POSITION_LIMIT
from ...kernels import dlpack
from ...kernels.spec import describe
from .. import eager
from ..eager import kernel_slot
from .tensors import TorchArrays, check_kinds, has_memory, run_formula

_DESCRIBER = dlpack.describer_of(Tensor)  # 0 on older releases


def launch(
    call: Call, tensors: tuple[Tensor, ...], key: tuple[Any, ...], kernel_class: eager.KernelClass | None = None
) -> tuple[Tensor, ...]:
    """`tensors` and `key` are the result of `flatten`. `kernel_class` is as in `eager.Memory.launch`."""
    xs, _, _, offset, _, inplace, outs, _, store, _ = call
    words = [offset]
    try:
        for t in tensors:
            key += t.dtype, t.is_neg()
            words += t.untyped_storage().nbytes(), t.storage_offset()
        if not _DESCRIBER:  # with it, the gate compares these
            key += tuple([(t.is_cpu or t.device, len(t.shape)) for t in tensors])
        slot = kernel_slot(key, xs[0].is_cpu or xs[0].device)
    except (RuntimeError, TypeError):  # a tensor without strided memory, or an unhashable layout
        slot = []
    if kernel_class and not slot:
        slot.append(kernel_class(describe(call, strides_in_bytes=False, describer=_DESCRIBER)))

    if slot and -POSITION_LIMIT < offset < POSITION_LIMIT:
        new = () if inplace or outs else (empty_like(xs[0]),) if store else tuple(map(empty_like, xs))
        if not _DESCRIBER:
            words = _full_records(offset, tensors + new)
        if new and not store:
            if slot[0].run(words, tensors + new, kernel_class is not None):
                return new
        else:
            targets = written(call)
            _check_writable(call, targets)
            if slot[0].run(words, tensors + new, kernel_class is not None):
                increment_version(targets)  # or gradients of other operations that saved them would be wrong
                return new or outs or results_of(call)
    assert kernel_class is None, "the gate refused a call that passed its checks"
    return _run_with_checks(call)


def _full_records(offset: int, tensors: tuple[Tensor, ...]) -> list[int]:
    """For a gate that cannot ask DLPack."""
    words: list[Any] = [offset]
    for t in tensors:
        words += t.untyped_storage().nbytes(), t.storage_offset(), t.data_ptr(), *t.shape, *t.stride()
    return words


def _run_with_checks(call: Call) -> tuple[Tensor, ...]:
    check_kinds(call)
    memory, tensors = _Memory(call.xs[0].device), [t for _, t in named_arrays(call)]
    if call.xs[0].is_meta:
        check_call(call)
        return call.outs or tuple([x if call.inplace else empty_like(x) for x in results_of(call)])
    if not all(has_memory(t) for t in tensors):
        check_call(call)
        return run_formula(call)
    for t in tensors:
        storage = t.untyped_storage()
        if memory.region(t).bounds()[1] > storage.data_ptr() + storage.nbytes():
            raise ValueError(f"a tensor of shape {tuple(t.shape)} has lost its memory: its storage was freed or shrunk")
    _check_writable(call, written(call))
    return eager.run_with_checks(memory, call)


def _check_writable(call: Call, targets: tuple[Tensor, ...]) -> None:
    if not torch.is_inference_mode_enabled():
        for t in targets:
            if t.is_inference():
                raise ValueError(f"{writer_of(call)[0]} cannot write an inference tensor outside inference mode")


def kernel_for(call: Call) -> eager.KernelClass | None:
    """None where the formula must serve."""
    if call.xs[0].is_cpu:
        return eager.cpu_kernel()
    if call.xs[0].is_cuda and _has_triton() and eager.can_compile():  # ROCm's devices are "cuda" too
        from . import cuda

        return cuda.kernel_for(call)
    return None


@cache
def _has_triton() -> bool:
    return find_spec("triton") is not None


class _Memory(TorchArrays, eager.Memory):
    def kernel_class(self, call: Call) -> eager.KernelClass | None:
        return kernel_for(call)

    def launch(self, call: Call, kernel_class: eager.KernelClass | None = None) -> tuple[Tensor, ...]:
        return launch(call, *flatten(call), kernel_class)

    def region(self, array: Tensor) -> Region:
        return Region(
            array.data_ptr(), tuple(array.shape), tuple([s * array.itemsize for s in array.stride()]), array.itemsize
        )

    def is_on_host(self, array: Tensor) -> bool:
        return array.is_cpu

    def is_plain(self, array: Tensor) -> bool:
        return array.device == self.device and not array.is_neg()

    def plain_copy(self, array: Tensor, dtype: str) -> Tensor:
        return array.to(self.device, getattr(torch, dtype), copy=True, memory_format=torch.contiguous_format)

    def empty_like(self, x: Tensor) -> Tensor:
        return empty_like(x)
