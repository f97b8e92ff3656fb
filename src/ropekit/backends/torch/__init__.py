"""PyTorch tensors. No single route to the kernels serves every caller, so this module picks one.

| route | for |
| --- | --- |
| `direct` | plain eager tensors without gradients |
| `gradients` | eager gradients, through an `autograd.Function` |
| `inlined` | `torch.compile`, which fuses plain operations with their neighbours |
| `formula` | `torch.func` and forward-mode gradients, for which an operator's own autograd is wrong |
| `operators` | export, tracers, fake tensors and other subclasses, to which a direct launch is invisible |
| `onnx` | `torch.onnx.export` |
| `sharded` | DTensors, whose shards then take one of the others |
"""

from typing import Any

import torch
from torch import Tensor, is_grad_enabled

from ...core.call import Call, converted, flatten, named_arrays, written
from ...core.checks import writer_of
from .. import formula
from . import autograd, compiled, direct, internals, onnx, operators
from .internals import is_watched
from .tensors import PLAIN, TorchArrays, as_tensor, check_tensors, has_memory, run_formula


def run(call: Call) -> tuple[Tensor, ...]:
    if is_watched():
        return _run_recorded(converted(call, as_tensor))
    tensors, form = flatten(call)
    needs_grad = False
    for t in tensors:
        if type(t) not in PLAIN:
            if all(isinstance(t, Tensor) for t in tensors):
                return _run_recorded(converted(call, as_tensor))
            return run(converted(call, as_tensor))
        if t.requires_grad:
            needs_grad = is_grad_enabled()
    if not needs_grad:
        return direct.launch(call, tensors, form)
    if not written(call):
        return autograd.run(call, tensors, form, run)
    _refuse_gradients(call)
    return run(converted(call, as_tensor))  # only positions asked for gradients, and they get none


def _run_recorded(call: Call) -> tuple[Tensor, ...]:
    """By operations that PyTorch's dispatcher sees."""
    tensors = [t for _, t in named_arrays(call)]
    if written(call):
        _refuse_gradients(call)
    if any([hasattr(t, "device_mesh") for t in tensors]):
        from . import sharded  # imports torch.distributed

        return sharded.run(call, run)

    check_tensors(call)
    arrays = TorchArrays(call.xs[0].device)
    if internals.is_transformed(tensors):
        return run_formula(call)
    if torch.onnx.is_in_onnx_export():
        return formula.run(arrays, call, onnx.rotate)
    if call.store is not None:
        return operators.rotate_and_cache(call)
    if internals.is_compiling_to_run():
        return compiled.run(call)
    return formula.run(arrays, call, operators.rotate)


def _refuse_gradients(call: Call) -> None:
    if is_grad_enabled() and any([t.requires_grad for _, t in named_arrays(converted(call, as_tensor))]):
        raise ValueError(
            f"{writer_of(call)[0]} cannot be used on tensors that need gradients: for inference, call under "
            "torch.no_grad(); for training, let the plain call return new tensors"
        )


def is_eager(*tensors: Tensor) -> bool:
    """Whether these tensors' memory may be read directly."""
    return not is_watched() and all(type(t) in PLAIN and has_memory(t) for t in tensors)


def unit_rows(like: Tensor, rows: int, pairs: int, width: int, dtype: Any) -> Tensor:
    if not isinstance(dtype, (torch.dtype, type(None))):
        raise TypeError(f"dtype must be a torch.dtype, since the positions are a tensor; got {dtype!r}")
    return (torch.arange(width, device=like.device) < pairs).to(dtype or torch.float32).expand(rows, width)


def compact(x: Tensor) -> Tensor:
    return x.contiguous()
