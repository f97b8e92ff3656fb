"""Eager gradients, and the backward pass that they share with the operator."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypeAlias

import torch
from torch import Tensor

from ...core.call import NO_SOURCES, Call, Sources, changed
from ...core.layout import as_bshd, compute_dtype, source_layout
from ...core.plan import Plan, transposed
from .. import eager, formula
from . import direct, norm_gradients
from .tensors import TorchArrays, check_tensors

Run: TypeAlias = Callable[[Call], Sequence[Tensor]]
_PIECE = 2**19


def run(call: Call, tensors: tuple[Tensor, ...], form: tuple[Any, ...], run_again: Run) -> tuple[Tensor, ...]:
    """For plain tensors, of which some need gradients. `run_again` routes the calls that this one leads to."""
    tables = () if call.sources.cos is None else (call.sources.cos, call.sources.sin)
    weights = [None if norm is None else norm.weight for norm in call.norms or ()]
    if call.norms and (
        any(t.requires_grad for t in tables) or eager.has_norm_and_tables_by_head(call) or not direct.kernel_for(call)
    ):
        check_tensors(call)
        return formula.run(TorchArrays(call.xs[0].device), call, run_again)
    results: tuple[Tensor, ...] = _Rotation.apply((call, tensors, form, run_again), *call.xs, *tables, *weights)
    return results


class _Rotation(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, arguments: Any, *differentiable: Tensor | None) -> tuple[Tensor, ...]:
        call, tensors, form, ctx.run = arguments
        results = direct.launch(call, tensors, form)
        save(ctx, call, results)
        return results

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        of_xs, of_tables, of_weights = backward(ctx, grads, ctx.run)
        return None, *of_xs, *of_tables, *of_weights


def save(ctx: Any, call: Call, results: Sequence[Tensor]) -> None:
    """Saves the positions or tables. An input is saved only if it has a norm, or if the tables need gradients."""
    xs, sources, norms = call.xs, call.sources, call.norms
    ctx.learned = sources.cos is not None and (sources.cos.requires_grad or sources.sin.requires_grad)
    ctx.needed = [x.requires_grad for x in xs]
    if norms or sources is not NO_SOURCES:
        inputs = [x if ctx.learned or (norms and norms[i]) else None for i, x in enumerate(xs)]
        weights = [None if norm is None else norm.weight for norm in norms or ()]
        ctx.save_for_backward(*map(_saveable, (*sources, *inputs, *weights)))
        for i, weight in enumerate(weights):
            ctx.needed[i] |= weight is not None and weight.requires_grad
    # Without its arrays, which autograd's hooks must be free to move or drop.
    ctx.call = Call(
        (), call.plan, call.layout, call.offset, norms=norms and tuple(n and n._with_weight(None) for n in norms)
    )
    ctx.set_materialize_grads(False)
    if not (ctx.learned or all(ctx.needed)):
        ctx.mark_non_differentiable(*(y for y, needed in zip(results, ctx.needed, strict=True) if not needed))


def backward(ctx: Any, grads: Sequence[Tensor | None], run: Run) -> tuple[list[Tensor | None], ...]:
    """The gradients of the inputs, of cos and sin if the call has them, and of the norms' weights if it has norms."""
    saved, count, forward = ctx.saved_tensors, len(Sources._fields), ctx.call
    sources = Sources(*saved[:count]) if saved else NO_SOURCES
    inputs, weights = saved[count : count + len(grads)], saved[count + len(grads) :]
    wanted = [i for i, grad in enumerate(grads) if grad is not None and ctx.needed[i]]
    call = Call(
        tuple([grads[i] for i in wanted]), transposed(forward.plan.text), forward.layout, forward.offset, sources
    )
    of_xs: list[Tensor | None] = [None] * len(grads)
    of_weights: list[Tensor | None] = [None] * len(weights)
    if wanted and weights:
        norms = tuple(forward.norms[i] and forward.norms[i]._with_weight(weights[i]) for i in wanted)
        both = norm_gradients.backward(changed(call, norms=norms), tuple(inputs[i] for i in wanted), run)
        for i, (of_x, of_weight) in zip(wanted, both, strict=True):
            of_xs[i], of_weights[i] = of_x, of_weight
    elif wanted:
        for i, of_x in zip(wanted, run(call), strict=True):
            of_xs[i] = of_x
    of_tables: list[Tensor | None] = [] if sources.cos is None else [None, None]
    for x, grad in zip(inputs, grads, strict=True) if ctx.learned else ():
        if grad is not None:
            parts = _table_gradients(x, grad, sources.cos, call.plan, call.layout)
            of_tables = [part if total is None else total + part for total, part in zip(of_tables, parts, strict=True)]
    return of_xs, of_tables, of_weights


def _saveable(array: Tensor | None) -> Tensor | None:
    """Positions or tables made under inference mode cannot be saved as they are."""
    return array.clone() if type(array) is Tensor and array.is_inference() else array


def _table_gradients(x: Tensor, grad: Tensor, table: Tensor, back: Plan, layout: str) -> tuple[Tensor, Tensor]:
    dtype, arrays = getattr(torch, compute_dtype(x)), TorchArrays(x.device)
    batch, length, heads, pairs = as_bshd(table, source_layout("cos", table.ndim)).shape
    of_cos, of_sin = [], []
    for piece in _pieces(as_bshd(x, layout), as_bshd(grad, layout)):
        (_, a, b, _), (_, grad_a, grad_b, _) = (formula.cut_head(arrays, t.to(dtype), back, pairs) for t in piece)
        shape = batch, a.shape[1], heads, pairs
        of_cos.append(torch.addcmul(grad_a * a, grad_b, b).sum_to_size(shape))
        of_sin.append(torch.addcmul(grad_b * a, grad_a, b, value=-1).sum_to_size(shape))
    cos, sin = (torch.cat(t, 1).sum_to_size(batch, length, heads, pairs).reshape(table.shape) for t in (of_cos, of_sin))
    return cos.to(table.device), (sin if back.sign < 0 else -sin).to(table.device)


def _pieces(x: Tensor, grad: Tensor) -> Iterable[tuple[Tensor, Tensor]]:
    """Runs of tokens whose products stay in a CPU's caches. A compiler or a GPU does better with the whole."""
    if type(x) is not Tensor or not x.is_cpu or x.numel() <= _PIECE:
        return [(x, grad)]
    count = -(-x.numel() // _PIECE)
    return zip(x.chunk(count, 1), grad.chunk(count, 1), strict=True)
