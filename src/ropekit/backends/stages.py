"""A call as separate stages of plain array code: the norm, the rotation and the writes. The kernels fuse the three."""

import math
from collections.abc import Callable, Sequence

from ..core.call import Call, Store, results_of
from ..core.layout import FLOAT8_MAX, Array, as_bshd, bsh, compute_dtype, dtype_name, in_layout
from ..norm import RMSNorm
from .portable import Arrays


def run(arrays: Arrays, call: Call, rotate: Callable[[Call], Sequence[Array]]) -> tuple[Array, ...]:
    """`rotate` serves a call without norms or targets."""
    store, xs = call.store, list(call.xs if call.store is None else call.xs[:2])
    if call.norms is not None or (store is not None and dtype_name(store.keys) in FLOAT8_MAX):
        xs = [arrays.cast(x, compute_dtype(x)) for x in xs]  # so that each result is rounded only once
    for i, norm in enumerate(call.norms or ()):
        if norm is not None:
            xs[i] = weighted(arrays, xs[i] * inverse_rms(arrays, xs[i], norm, call.layout), norm, call.layout)
    ys = rotate(Call(tuple(xs), call.plan, call.layout, call.offset, call.sources))
    if store is not None:
        _write_cache(arrays, store, store.keys, store.key_scale, as_bshd(ys[1], call.layout))
        _write_cache(arrays, store, store.values, store.value_scale, as_bshd(call.xs[2], call.layout))
    results = [ys[i] for i in range(len(results_of(call)))]
    targets = results_of(call) if call.inplace else call.outs
    if targets is not None:
        return tuple([arrays.assign(target, results[i]) for i, target in enumerate(targets)])
    dtype = dtype_name(call.xs[0])
    return tuple([y if dtype_name(y) == dtype else arrays.cast(y, dtype) for y in results])


def norm_mean(x: Array, norm: RMSNorm, layout: str) -> Array:
    """Over the features that the norm takes together."""
    axes = (layout.index("h"), -1) if norm.across_heads and "h" in layout else (-1,)
    return x.sum(axes, keepdims=True) / max(math.prod([x.shape[axis] for axis in axes]), 1)


def inverse_rms(arrays: Arrays, x: Array, norm: RMSNorm, layout: str) -> Array:
    return 1 / arrays.xp.sqrt(norm_mean(x * x, norm, layout) + norm.eps)


def weighted(arrays: Arrays, x: Array, norm: RMSNorm, layout: str) -> Array:
    weight = norm.weight
    if weight is None:
        return x
    if norm.add_one:  # in the wider of the two dtypes
        weight = 1 + (weight if dtype_name(weight) == "float64" else arrays.cast(weight, dtype_name(x)))
    heads = bsh(layout, x.shape, 1)[2] if norm.across_heads or weight.ndim == 2 else 1
    return x * in_layout(arrays.cast(weight, dtype_name(x)).reshape((1, 1, heads, x.shape[-1])), layout)


def _write_cache(arrays: Arrays, store: Store, pool: Array, scale: Array, x: Array) -> None:
    """`x` is `(b, s, h, d)`. No shape depends on the slots' values, so a device is never waited for."""
    xp, dtype, pool = arrays.xp, dtype_name(pool), as_bshd(pool, store.layout)
    if 0 in x.shape or 0 in pool.shape:
        return
    x = x.reshape((-1, *x.shape[2:]))
    if dtype in FLOAT8_MAX:
        x = arrays.cast(x, compute_dtype(x))
        x = x / (scale if isinstance(scale, float) else arrays.cast(scale, dtype_name(x)))
        x = arrays.cast(arrays.cast(x.clip(-FLOAT8_MAX[dtype], FLOAT8_MAX[dtype]), "float32"), dtype)
        x, pool = x.view(xp.uint8), pool.view(xp.uint8)  # PyTorch has few operations for float8
    else:
        x = arrays.cast(x, dtype)
    # A skipped token repeats the write of the first that is not. If all are, they write back what slot 0 holds.
    slots, page_size = arrays.cast(store.slots, "int64").reshape(-1), pool.shape[1]
    kept = (slots >= 0) & (slots < pool.shape[0] * page_size)
    token = xp.where(kept, arrays.arange(len(slots)), arrays.cast(kept, "int32").argmax())
    slots = xp.where(kept.any(), slots[token], 0)
    pool[slots // page_size, slots % page_size] = xp.where(kept.any(), x[token], pool[0, 0])
