"""`KVCache`: the caller's own buffers for keys and values, which `Rope.rotate_and_cache` writes."""

from dataclasses import KW_ONLY, dataclass
from numbers import Real

from .core.layout import FLOAT8_MAX, FLOATS, Array, dtype_name

_LAYOUTS = ("pshd", "phsd", "shd")
LEAST_SCALE, MOST_SCALE = 2.0**-126, 2.0**127  # the kernels divide in float32


@dataclass(frozen=True, eq=False)
class KVCache:
    """Describes a cache that you have allocated. It copies nothing and keeps no count of its own.

    Args:
        keys: An array with any strides. It has the dtype of the inputs, or is `float8_e4m3fn` or `float8_e5m2`.
        values: Likewise. Its head size may differ, and the two may be separate slices of one buffer.
        layout: `"pshd"` or `"phsd"`, where `p` counts pages and `s` the slots of a page; or `"shd"` for a flat pool.
        key_scale: A number or a 0-d array. A float8 cache stores `k / key_scale`, clamped to its range.
        value_scale: The same for `values`.

    >>> import numpy as np
    >>> keys, values = np.zeros((2, 100, 16, 8, 64), np.float16)  # 100 pages of 16 slots, 8 heads of 64
    >>> KVCache(keys, values, layout="pshd").keys is keys
    True
    """

    keys: Array
    values: Array
    _: KW_ONLY
    layout: str
    key_scale: Array = 1.0
    value_scale: Array = 1.0

    def __post_init__(self) -> None:
        if self.layout not in _LAYOUTS:
            raise ValueError(f"the cache's layout must be 'pshd', 'phsd' or 'shd', got {self.layout!r}")
        for name, pool, scale_name in (("keys", self.keys, "key_scale"), ("values", self.values, "value_scale")):
            if not hasattr(pool, "shape"):
                raise TypeError(f"{name} must be an array, got {type(pool).__name__}")
            object.__setattr__(self, scale_name, _checked_scale(scale_name, getattr(self, scale_name), pool))
        check_pools(self.keys, self.values, self.layout)


def check_pools(keys: Array, values: Array, layout: str) -> None:
    for name, pool in (("keys", keys), ("values", values)):
        if pool.ndim != len(layout):
            raise ValueError(f"the cache's layout names {len(layout)} axes, got {name} of shape {tuple(pool.shape)}")
        if dtype_name(pool) not in (*FLOATS, *FLOAT8_MAX):
            raise TypeError(
                f"the cache's {name} must be floats, float8_e4m3fn or float8_e5m2, got {dtype_name(pool)}; "
                "view a buffer of bytes as the float8 dtype that it holds"
            )
    if tuple(keys.shape[:-1]) != tuple(values.shape[:-1]):
        raise ValueError(
            f"the cache's keys and values may differ only in their head size, got the shapes {tuple(keys.shape)} "
            f"and {tuple(values.shape)}"
        )


def check_scale(name: str, scale: float) -> None:
    if not LEAST_SCALE <= scale <= MOST_SCALE:
        raise ValueError(f"{name} must be positive and within the range of float32, got {scale}")


def _checked_scale(name: str, scale: Array, pool: Array) -> Array:
    is_number = isinstance(scale, Real) and not isinstance(scale, bool)
    if is_number:
        scale = float(scale)
        check_scale(name, scale)
    elif not hasattr(scale, "shape") or dtype_name(scale) not in FLOATS:
        raise TypeError(f"{name} must be a number or a 0-d array of floats, got {scale!r}")
    elif scale.ndim:
        raise ValueError(f"{name} must be a number or a 0-d array, got the shape {tuple(scale.shape)}")
    if dtype_name(pool) in FLOATS and not (is_number and scale == 1):
        raise ValueError(f"{name} applies to a float8 cache only, but this one is {dtype_name(pool)}: leave it out")
    return scale
