"""Every use of PyTorch's private or recent functions. If a release lacks one, calls take the operator instead."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.autograd import forward_ad
from torch.compiler import is_dynamo_compiling

try:
    from torch._C import (
        DispatchKey,
        _are_functorch_transforms_active,
        _dispatch_tls_is_dispatch_key_included,
        _is_tracing,
        _len_torch_dispatch_stack,
    )

    _PRE_DISPATCH = DispatchKey.PreDispatch
    _FOUND = isinstance(forward_ad._current_level, int)
except (ImportError, AttributeError):
    _FOUND = False

_TELLS_EXPORT = hasattr(torch.compiler, "is_exporting")  # since PyTorch 2.7


def is_watched() -> object:
    """Whether anything may be following PyTorch's operations, and so would miss a kernel's direct launch."""
    return (
        is_dynamo_compiling()
        or not _FOUND
        or _are_functorch_transforms_active()
        or forward_ad._current_level >= 0
        or _len_torch_dispatch_stack()
        or _is_tracing()
        or _dispatch_tls_is_dispatch_key_included(_PRE_DISPATCH)
    )


def is_transformed(tensors: Sequence[Tensor]) -> bool:
    """Under `torch.func` or forward-mode gradients."""
    if _FOUND:
        return _are_functorch_transforms_active() or forward_ad._current_level >= 0
    # The operator would drop a tangent in silence. Under the other transforms it is right, or raises.
    return any(forward_ad.unpack_dual(t).tangent is not None for t in tensors)


def is_recorded() -> bool:
    """Whether a compiler, a tracer or a fake mode is at work, so that a tensor's values cannot be read."""
    return bool(is_dynamo_compiling() or not _FOUND or _len_torch_dispatch_stack() or _is_tracing())


def is_compiling_to_run() -> bool:
    """Under `torch.compile`, as opposed to `torch.export`."""
    return is_dynamo_compiling() and _TELLS_EXPORT and not torch.compiler.is_exporting()


def is_exporting() -> bool:
    return _TELLS_EXPORT and torch.compiler.is_exporting()
