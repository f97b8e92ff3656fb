"""Replacements for functions such as `apply_rotary_pos_emb`, which run the fused kernel on the model's tables."""

import inspect
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..patching.columns import one_per_pair
from ..rope import rotate
from .pending import computed, split
from .tables import unrounded

Function = Callable[..., Any]


class Rotation(NamedTuple):
    """What one of a model's rotation functions does. Pickles hold the fields in this order."""

    form: str
    """The column order of cos and sin: one of `columns.FORMS`."""
    widths: tuple[int, ...]
    """The numbers of columns that the tables may have."""
    pairing: str
    """`half`, `adjacent`, or `regrouped`: adjacent pairs come in and go out as halves, as in DeepSeek V3."""
    sign: int
    """Multiplies sin."""
    trailing: bool
    """Whether a head that is wider than the tables has its last features rotated, not its first."""
    heads_axis: int
    """The axis of q and k that counts the heads, unless a call passes `unsqueeze_dim`."""


def parameters(function: Function) -> tuple[str, ...]:
    # With the `kernels` package installed, transformers wraps these functions in modules.
    return tuple(inspect.signature(function.forward if isinstance(function, torch.nn.Module) else function).parameters)


def rotate_pending(xs: tuple[Any, ...], cos: Tensor, sin: Tensor, layout: str, pairing: str, start: int = 0) -> Any:
    """`ropekit.rotate` for a query or a key or both. Each may be a `Pending`, whose norm the kernel then applies."""
    q, q_norm = split(xs[0], layout)
    if len(xs) == 1:
        return rotate(q, cos=cos, sin=sin, layout=layout, pairing=pairing, rotary_start=start, norm=q_norm)
    k, k_norm = split(xs[1], layout)
    if q.dtype != k.dtype:
        return tuple([rotate_pending((x,), cos, sin, layout, pairing, start) for x in xs])
    norms = (q_norm, k_norm) if q_norm or k_norm else None
    return rotate(q, k, cos=cos, sin=sin, layout=layout, pairing=pairing, rotary_start=start, norm=norms)


def replacement(own: Function, rotation: Rotation) -> Function | None:
    """A function with the parameters of the model's `own`, or None if those are not a known set."""
    form, widths, pairing, sign, trailing, heads_axis = rotation

    def fits(x: Tensor, cos: Tensor, axis: int) -> bool:
        shaped = x.ndim == 4 and cos.ndim == 3 and axis in (1, 2)
        return shaped and cos.shape[1] == x.shape[3 - axis] and cos.shape[2] in widths

    def fused(xs: tuple[Any, ...], cos: Tensor, sin: Tensor, axis: int) -> Any:
        if len(xs) == 2 and xs[0].shape[3] != xs[1].shape[3]:
            return fused(xs[:1], cos, sin, axis), fused(xs[1:], cos, sin, axis)
        cos, sin = one_per_pair(form, unrounded(cos), unrounded(sin))
        if pairing == "regrouped":
            xs = tuple(torch.cat((x[..., ::2], x[..., 1::2]), -1) for x in xs)
        return rotate_pending(
            xs,
            cos,
            sin if sign > 0 else -sin,
            "bhsd" if axis == 1 else "bshd",
            "adjacent" if pairing == "adjacent" else "half",
            xs[0].shape[3] - 2 * cos.shape[2] if trailing else 0,
        )

    # One function for each signature in transformers. A call with shapes that were never compared, such as one on a
    # slice of the tables, goes to the model's own function.
    def qk(
        q: Tensor, k: Tensor | None = None, cos: Any = None, sin: Any = None, unsqueeze_dim: int = heads_axis
    ) -> Any:
        if fits(q, cos, unsqueeze_dim):
            return fused((q,) if k is None else (q, k), cos, sin, unsqueeze_dim)
        return own(computed(q), computed(k), cos.to(q.dtype), sin.to(q.dtype), unsqueeze_dim=unsqueeze_dim)

    def qk_with_ids(
        q: Tensor, k: Tensor, cos: Tensor, sin: Tensor, position_ids: Any = None, unsqueeze_dim: int = heads_axis
    ) -> Any:
        return qk(q, k, cos, sin, unsqueeze_dim)

    def single(x: Tensor, cos: Tensor, sin: Tensor, unsqueeze_dim: int = heads_axis) -> Any:
        if fits(x, cos, unsqueeze_dim):
            return fused((x,), cos, sin, unsqueeze_dim)
        return own(computed(x), cos.to(x.dtype), sin.to(x.dtype), unsqueeze_dim=unsqueeze_dim)

    def single_sin_first(tensor: Tensor, sin: Tensor, cos: Tensor) -> Any:
        if fits(tensor, cos, heads_axis):
            return fused((tensor,), cos, sin, heads_axis)
        return own(computed(tensor), sin.to(tensor.dtype), cos.to(tensor.dtype))

    def qk_complex(xq: Tensor, xk: Tensor, freqs_cis: Tensor) -> Any:
        if fits(xq, freqs_cis, heads_axis):
            return fused((xq, xk), freqs_cis.real, freqs_cis.imag, heads_axis)
        return own(computed(xq), computed(xk), freqs_cis)

    known: tuple[Function, ...] = (qk, qk_with_ids, single, single_sin_first, qk_complex)
    return next((function for function in known if parameters(function) == parameters(own)), None)
