"""MLX arrays, on the portable formula, which needs no float64: Metal has none.

It leaves `mx.compile` to the caller, since MLX would keep a graph for every sequence length that it meets.
"""

from typing import Any

import mlx.core as mx
import numpy as np

from ..core.call import Call, converted
from ..core.layout import Array, compute_dtype
from ..core.plan import Plan
from . import formula, immutable


class _MlxArrays(formula.Arrays):
    xp = mx

    def cast(self, x: Array, dtype: str) -> Array:
        if isinstance(x, mx.array):
            return x.astype(getattr(mx, dtype))
        return mx.array(np.array(x, dtype, order="C"), getattr(mx, dtype))

    def arange(self, n: int) -> Array:
        return mx.arange(n, dtype=mx.int32)

    def constants(self, plan: Plan, dtype: str) -> Array:
        return self.cast(super().constants(plan, dtype), dtype)

    def computed_once(self, table: Array) -> Array:
        return mx.contiguous(table)  # `mx.compile` fuses nothing across this operation


def run(call: Call) -> tuple[Array, ...]:
    # Reading an array waits for all that it depends on. Only wrong boundaries are worth that: far positions give NaN.
    boundaries = call.sources.cu_seqlens
    call = immutable.prepared(call, "MLX", mx.array, lambda array: array is boundaries and _has_values(array))
    arrays, dtype = _MlxArrays(), compute_dtype(call.xs[0])

    def moved(name: str, array: Array) -> Array:
        if not isinstance(array, formula.Split):
            return array
        fraction = tuple(arrays.cast(digit, dtype) for digit in array.fraction)
        return formula.Split(arrays.cast(array.high, "int32"), arrays.cast(array.low, "int32"), fraction)

    return formula.run(arrays, converted(call, moved))


def unit_rows(like: Array, rows: int, pairs: int, width: int, dtype: Any) -> Array:
    if not isinstance(dtype, mx.Dtype | None):
        raise TypeError(f"dtype must be one of MLX's, since the positions are an MLX array; got {dtype!r}")
    return mx.broadcast_to((mx.arange(width) < pairs).astype(mx.float32 if dtype is None else dtype), (rows, width))


def compact(x: Array) -> Array:
    return mx.contiguous(x)


def _has_values(array: Array) -> bool:
    """False under `mx.compile` and `mx.vmap`."""
    try:
        mx.eval(array)
    except ValueError:
        return False
    return True
