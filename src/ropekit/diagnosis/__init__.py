"""`diagnose`: finds out what somebody's own RoPE does, by calling it."""

from collections.abc import Callable
from typing import Any

from ..layout import check_layout
from ..rope import Rope
from ..scalars import integer
from .examine import examine
from .report import Diagnosis
from .subject import connect

__all__ = ["Diagnosis", "diagnose"]


def diagnose(fn: Callable[[Any, Any], Any], head_dim: int, *, layout: str, expected: Rope | None = None) -> Diagnosis:
    """Probes `fn(x, positions)` as a black box, and reports what it does and how that differs from `expected`.

    `x` is in `layout`, and float32 unless `fn` refuses that; `positions` are integers `(s,)`, or `(b, s)` if `fn`
    needs that. Both are NumPy, PyTorch or JAX arrays, whichever `fn` takes. To probe another dtype or device, move
    them inside `fn`. It may return the result, a tuple that starts with it, or None after writing into `x`.

    Positions go up to 2**20 and below zero, so `fn` must raise, not crash, outside any table that it holds.
    """
    if not callable(fn):
        raise TypeError(f"fn must be a function fn(x, positions), got {fn!r}")
    head_dim = integer("head_dim", head_dim, 2)
    check_layout(layout)
    if not isinstance(expected, Rope | None):
        raise TypeError(f"expected must be None or the Rope that fn should be, such as Rope(128); got {expected!r}")
    if expected and expected.head_dim != head_dim:
        raise ValueError(f"expected must have head_dim={head_dim}, as fn has; got {expected.head_dim}")
    return examine(connect(fn, head_dim, layout), layout, expected)
