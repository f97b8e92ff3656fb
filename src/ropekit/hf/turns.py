"""Stand-ins for a model's `apply_rotary_pos_emb` and its kin, which run the fused kernel on the model's tables."""

import inspect
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..rope import rotate

Function = Callable[..., Any]


class Turn(NamedTuple):
    """What one such function does. Pickles hold the fields in this order."""

    form: str
    """That of the tables that it is given."""
    widths: tuple[int, ...]
    """The tables' last axes."""
    pairing: str
    """`half`, `adjacent`, or `regrouped`: adjacent pairs come in and go out as halves, as in DeepSeek V3."""
    sign: int
    last: bool
    """Whether the end of a wider head turns, not its start."""
    heads: int
    """The axis of the heads, unless a call names it."""


def parameters(function: Function) -> tuple[str, ...]:
    # With the `kernels` package installed, transformers wraps these functions in modules.
    return tuple(inspect.signature(function.forward if isinstance(function, torch.nn.Module) else function).parameters)


def stand_in(own: Function, turn: Turn) -> Function | None:
    """A function that is called as `own` is, or None if its parameters are not known."""
    form, widths, pairing, sign, last, heads = turn

    def fits(x: Tensor, cos: Tensor, axis: int) -> bool:
        shaped = x.ndim == 4 and cos.ndim == 3 and axis in (1, 2)
        return shaped and cos.shape[1] == x.shape[3 - axis] and cos.shape[2] in widths

    def fused(xs: tuple[Tensor, ...], cos: Tensor, sin: Tensor, axis: int) -> Any:
        if len(xs) == 2 and (xs[0].dtype != xs[1].dtype or xs[0].shape[3] != xs[1].shape[3]):
            return fused(xs[:1], cos, sin, axis), fused(xs[1:], cos, sin, axis)
        if form == "halves":
            pairs = cos.shape[2] // 2
            cos, sin = cos[..., :pairs], sin[..., :pairs]
        elif form == "neighbours":
            cos, sin = cos[..., ::2], sin[..., ::2]
        if pairing == "regrouped":
            xs = tuple(torch.cat((x[..., ::2], x[..., 1::2]), -1) for x in xs)
        return rotate(
            *xs,
            cos=cos,
            sin=sin if sign > 0 else -sin,
            layout="bhsd" if axis == 1 else "bshd",
            pairing="adjacent" if pairing == "adjacent" else "half",
            rotary_start=xs[0].shape[3] - 2 * cos.shape[2] if last else 0,
        )

    # A call of a shape that was never compared, such as one on a slice of the tables, goes to the model's function.
    def two(q: Tensor, k: Tensor | None = None, cos: Any = None, sin: Any = None, unsqueeze_dim: int = heads) -> Any:
        if fits(q, cos, unsqueeze_dim):
            return fused((q,) if k is None else (q, k), cos, sin, unsqueeze_dim)
        return own(q, k, cos.to(q.dtype), sin.to(q.dtype), unsqueeze_dim=unsqueeze_dim)

    def two_with_ids(
        q: Tensor, k: Tensor, cos: Tensor, sin: Tensor, position_ids: Any = None, unsqueeze_dim: int = heads
    ) -> Any:
        return two(q, k, cos, sin, unsqueeze_dim)

    def one(x: Tensor, cos: Tensor, sin: Tensor, unsqueeze_dim: int = heads) -> Any:
        if fits(x, cos, unsqueeze_dim):
            return fused((x,), cos, sin, unsqueeze_dim)
        return own(x, cos.to(x.dtype), sin.to(x.dtype), unsqueeze_dim=unsqueeze_dim)

    def one_swapped(tensor: Tensor, sin: Tensor, cos: Tensor) -> Any:
        if fits(tensor, cos, heads):
            return fused((tensor,), cos, sin, heads)
        return own(tensor, sin.to(tensor.dtype), cos.to(tensor.dtype))

    def two_complex(xq: Tensor, xk: Tensor, freqs_cis: Tensor) -> Any:
        if fits(xq, freqs_cis, heads):
            return fused((xq, xk), freqs_cis.real, freqs_cis.imag, heads)
        return own(xq, xk, freqs_cis)

    known: tuple[Function, ...] = (two, two_with_ids, one, one_swapped, two_complex)
    return next((function for function in known if parameters(function) == parameters(own)), None)
