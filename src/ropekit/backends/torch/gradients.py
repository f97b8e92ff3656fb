"""The backward pass, shared by the `autograd.Function` and the operator."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

from ...layout import TABLES, Given, compute_dtype, given_layout
from ...plan import Plan, transposed
from ..portable import as_bshd, split_pairs

_PIECE = 2**19


def save(
    ctx: Any, xs: Sequence[Tensor], out: Sequence[Tensor], plan: str, layout: str, offset: Any, given: Given
) -> None:
    """Saves the positions or tables. The inputs are saved only where the tables need gradients."""
    learned = any(array.requires_grad for array in given.values())
    ctx.save_for_backward(*map(_saveable, given.values()), *(xs if learned else ()))
    ctx.call = plan, layout, offset, tuple(given), [x.requires_grad for x in xs]
    ctx.set_materialize_grads(False)
    if not learned:
        ctx.mark_non_differentiable(*(y for x, y in zip(xs, out, strict=True) if not x.requires_grad))


def backward(
    ctx: Any, grads: Sequence[Tensor | None], rotate: Callable[..., Sequence[Tensor]]
) -> tuple[list[Tensor | None], dict[str, Tensor | None]]:
    """The gradients of the inputs, which are the same rotation turned backward, and those of any tables."""
    text, layout, offset, names, needed = ctx.call
    saved = ctx.saved_tensors
    given, xs = dict(zip(names, saved, strict=False)), saved[len(names) :]
    plan = transposed(text)
    wanted = {i: grad for i, grad in enumerate(grads) if grad is not None and needed[i]}
    turned = (
        dict(zip(wanted, rotate(tuple(wanted.values()), plan, layout, offset, given, False), strict=True))
        if wanted
        else {}
    )
    of_tables: dict[str, Tensor | None] = {name: None for name in TABLES if name in given}
    for x, grad in zip(xs, grads, strict=False):
        if grad is not None:
            for name, part in zip(TABLES, _table_gradients(x, grad, given["cos"], plan, layout), strict=True):
                total = of_tables[name]
                of_tables[name] = part if total is None else total + part
    return [turned.get(i) for i in range(len(grads))], of_tables


def _saveable(array: Tensor) -> Tensor:
    """Positions or tables made under inference mode cannot be saved as they are."""
    return array.clone() if type(array) is Tensor and array.is_inference() else array


def _table_gradients(x: Tensor, grad: Tensor, table: Tensor, back: Plan, layout: str) -> tuple[Tensor, Tensor]:
    dtype = getattr(torch, compute_dtype(x))
    batch, length, heads, pairs = as_bshd(table, given_layout("cos", table.ndim)).shape
    of_cos, of_sin = [], []
    for piece in _pieces(as_bshd(x, layout), as_bshd(grad, layout)):
        (a, b), (grad_a, grad_b) = (split_pairs(t.to(dtype), back, pairs) for t in piece)
        shape = batch, a.shape[1], heads, pairs
        of_cos.append(torch.addcmul(grad_a * a, grad_b, b).sum_to_size(shape))
        of_sin.append(torch.addcmul(grad_b * a, grad_a, b, value=-1).sum_to_size(shape))
    cos, sin = (torch.cat(t, 1).sum_to_size(batch, length, heads, pairs).reshape(table.shape) for t in (of_cos, of_sin))
    return cos, sin if back.sign < 0 else -sin


def _pieces(x: Tensor, grad: Tensor) -> Iterable[tuple[Tensor, Tensor]]:
    """Runs of tokens whose products stay in a CPU's caches. A compiler or a GPU does better with the whole."""
    if type(x) is not Tensor or not x.is_cpu or x.numel() <= _PIECE:
        return [(x, grad)]
    count = -(-x.numel() // _PIECE)
    return zip(x.chunk(count, 1), grad.chunk(count, 1), strict=True)
