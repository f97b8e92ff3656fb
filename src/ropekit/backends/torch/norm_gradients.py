"""The backward pass of a call with norms: in the kernel, or in plain operations that specify it.

With `r = 1 / sqrt(mean(x**2) + eps)`, `n = x * r`, and `g` the gradient rotated back, the gradients are
`dx = r * (g * w - n * mean(g * w * n))` and `dw = sum(g * n)`. `r` is cheaper to compute again than to save.
"""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from ...core.call import Backward, Call, changed, flatten
from ...core.layout import as_bshd, bsh, compute_dtype
from ...norm import RMSNorm
from .. import formula
from . import direct
from .internals import is_watched
from .tensors import PLAIN, TorchArrays, has_memory

Gradients = list[tuple[Tensor, Tensor | None]]
"""For each input: its gradient, and that of its norm's weight."""


def backward(call: Call, inputs: tuple[Tensor | None, ...], run: Callable[[Call], Sequence[Tensor]]) -> Gradients:
    """`call` rotates the gradients backward and has the norms. `inputs` are what those normalised."""
    norms = call.norms or ()
    # Gradient mode is on here only if a second derivative is wanted.
    if not (torch.is_grad_enabled() or is_watched()) and all(type(g) in PLAIN and has_memory(g) for g in call.xs):
        return _in_kernel(call, inputs, norms)
    dtype = getattr(torch, compute_dtype(call.xs[0]))
    grads = run(changed(call, xs=tuple(g.to(dtype) for g in call.xs), norms=None))
    return [
        (g, None) if norm is None or x is None else _in_operations(g, x.to(dtype), norm, call.layout)
        for g, x, norm in zip(grads, inputs, norms, strict=True)
    ]


def _in_kernel(call: Call, inputs: tuple[Tensor | None, ...], norms: Sequence[RMSNorm | None]) -> Gradients:
    first, kernel_class = call.xs[0], direct.kernel_for(call)
    assert kernel_class is not None
    (batch, length, _), head_dim = bsh(call.layout, first.shape, 1), first.shape[-1]

    def zeros(norm: RMSNorm | None) -> Tensor | None:
        if norm is None or norm.weight is None:
            return None
        rows = kernel_class.weight_grad_rows(batch * length, head_dim, norm.across_heads or norm.weight.ndim == 2)
        shape = rows, norm.weight.numel() // max(head_dim, 1), head_dim
        return torch.zeros(shape, dtype=getattr(torch, compute_dtype(first)), device=first.device)

    terms = [zeros(norm) for norm in norms]
    call = changed(call, backward=Backward(inputs, tuple(terms)))
    return [
        (of_x, None if norm is None or rows is None else _like(rows.sum(0), norm.weight))
        for of_x, rows, norm in zip(direct.launch(call, *flatten(call)), terms, norms, strict=True)
    ]


def _in_operations(g: Tensor, x: Tensor, norm: RMSNorm, layout: str) -> tuple[Tensor, Tensor | None]:
    arrays = TorchArrays(x.device)
    r = formula.inverse_rms(arrays, x, norm, layout)
    n, weighted = x * r, formula.weighted(arrays, g, norm, layout)
    of_x = r * (weighted - n * formula.norm_mean(weighted * n, norm, layout))
    if norm.weight is None:
        return of_x, None
    by_head = as_bshd(g * n, layout).sum((0, 1))
    return of_x, _like(by_head if norm.across_heads or norm.weight.ndim == 2 else by_head.sum(0), norm.weight)


def _like(grad: Tensor, weight: Tensor) -> Tensor:
    return grad.reshape(weight.shape).to(weight.device)
