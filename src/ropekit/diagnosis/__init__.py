"""Finds out what somebody's own RoPE does: `diagnose` calls it, and `diagnose_arrays` reads its input and output.

`probing/` and `dumps/` take the measurements. The other modules compare them with a `Rope` and write the sentences.
"""

from collections.abc import Callable
from typing import Any

from ..core.layout import check_layout
from ..core.scalars import integer
from ..rope import Rope
from .dumps.dump import Dump
from .dumps.examine import examine_dump
from .probing.examine import examine_function
from .probing.function import connect
from .report import Diagnosis

__all__ = ["Diagnosis", "diagnose", "diagnose_arrays"]


def diagnose(fn: Callable[[Any, Any], Any], head_dim: int, *, layout: str, expected: Rope | None = None) -> Diagnosis:
    """Calls `fn(x, positions)` as a black box, and reports what it does and how that differs from `expected`.

    `x` is in `layout`, and float32 unless `fn` refuses that; `positions` are integers `(s,)`, or `(b, s)` if `fn`
    needs that. If `expected` has axes, they are coordinates, with the axes last or first. Both are NumPy, PyTorch or
    JAX arrays, whichever `fn` takes. To probe another dtype or device, move them inside `fn`. It may return the
    result, a tuple that starts with it, or None after writing into `x`.

    Positions go up to 2**20 and below zero, so `fn` must raise, not crash, outside any table that it holds.

    >>> import numpy as np
    >>> def mine(x, positions):
    ...     angles = positions[:, None] * 10_000.0 ** (-np.arange(4) / 4)
    ...     pairs = (x[:, :4] + 1j * x[:, 4:]) * np.exp(1j * angles)
    ...     return np.concatenate([pairs.real, pairs.imag], axis=-1)
    >>> diagnose(mine, 8, layout="sd", expected=Rope(8, base=500_000)).problems
    ("Its base is 10000, not 500000: use the model's own rope_theta.",)
    """
    if not callable(fn):
        raise TypeError(f"fn must be a function fn(x, positions), got {fn!r}")
    head_dim = integer("head_dim", head_dim, 2)
    check_layout(layout)
    axes = _count_axes(expected)
    _check_head_dim(expected, head_dim)
    return examine_function(connect(fn, head_dim, layout, axes), layout, expected)


def diagnose_arrays(
    before: Any, after: Any, *, layout: str, positions: Any = None, offset: Any = 0, expected: Rope | None = None
) -> Diagnosis:
    """Reports what rotation took `before` to `after`, and how it differs from `expected`.

    The two are NumPy, PyTorch or JAX arrays of one shape, in `layout`: q or k directly before and after RoPE.
    `positions` is `(s,)` or `(b, s)`, and `0 .. s - 1` by default. If `expected` has axes, it is `(s,)`, or coordinates
    `(s, axes)` or `(b, s, axes)`. `offset`, a number or one for each batch row, is added to it.

    If the arrays would look the same with a usual mistake, the problem starts "Cannot tell" and says what to dump.

    >>> import numpy as np
    >>> x = np.random.default_rng(0).normal(size=(32, 8))
    >>> pairs = (x[:, :4] + 1j * x[:, 4:]) * np.exp(1j * np.arange(32)[:, None] * 10_000.0 ** (-np.arange(4) / 4))
    >>> rotated = np.concatenate([pairs.real, pairs.imag], axis=-1)
    >>> diagnose_arrays(x, rotated, layout="sd", expected=Rope(8)).verdict
    'right'
    >>> diagnose_arrays(x[:1], rotated[:1], layout="sd", expected=Rope(8)).verdict
    'cannot tell'
    """
    check_layout(layout)
    dump = Dump.read(before, after, layout, positions, offset, _count_axes(expected))
    _check_head_dim(expected, dump.head_dim)
    return examine_dump(dump, expected)


def _count_axes(expected: Rope | None) -> int:
    """0 for plain positions."""
    if not isinstance(expected, Rope | None):
        raise TypeError(f"expected must be None or the Rope to compare with, such as Rope(128); got {expected!r}")
    return len(expected.axes.pairs) if expected and expected.axes else 0


def _check_head_dim(expected: Rope | None, head_dim: int) -> None:
    if expected and expected.head_dim != head_dim:
        raise ValueError(f"expected must have head_dim={head_dim}, as the input has; got {expected.head_dim}")
