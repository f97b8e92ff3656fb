"""One back end for each kind of array, imported when its first array arrives.

Each has `rotate(xs, plan, layout, offset, given, inplace)`, which checks the call and returns the results, and the
two helpers of `cos_sin`: `unit_rows` and `compact`.
"""

import math
from collections.abc import Sequence
from importlib import import_module
from typing import Any

import numpy as np

from ..layout import FLOATS, Array, check_coordinates, dtype_name
from ..plan import Plan


def __getattr__(name: str) -> Any:
    if name not in ("numpy", "torch", "jax"):
        raise AttributeError(name)
    return import_module(f"{__name__}.{name}")


def of(xs: Sequence[Array]) -> Any:
    """The back end of the first array. Arrays are known by their attributes, so that no framework is imported."""
    if not xs:
        raise TypeError("there is no array to rotate: pass one or more as positional arguments")
    x = xs[0]
    if hasattr(x, "is_cuda"):
        return _package.torch
    if isinstance(x, np.ndarray):
        return _package.numpy
    if hasattr(x, "aval"):
        return _package.jax
    raise TypeError(f"arrays must be NumPy arrays, PyTorch tensors or JAX arrays, got {type(x).__name__}")


def cos_sin(plan: Plan, name: str, places: Array, dtype: Any) -> tuple[Array, Array]:
    """Tables are the rotation of the pair (1, 0), so each back end makes them as it rotates."""
    if isinstance(places, (int, float, list, tuple, range, np.generic)):
        places = np.asarray(places)
    backend = of((places,))
    shape = tuple(places.shape)
    last: tuple[int, ...] = ()
    if name == "coords":
        check_coordinates(plan, shape)
        shape, last = shape[:-1], shape[-1:]
    tokens, pairs = math.prod(shape), plan.pairs
    rows = backend.unit_rows(places, tokens, pairs, plan.head_dim, dtype)
    if dtype_name(rows) not in FLOATS:
        raise TypeError(f"dtype must be float64, float32, float16 or bfloat16, got {dtype_name(rows)}")
    (out,) = backend.rotate((rows,), plan, "sd", 0, {name: places.reshape((tokens, *last))}, False)
    cos, sin = (backend.compact(out[:, first : first + pairs]).reshape((*shape, pairs)) for first in (0, pairs))
    return cos, sin


# Looking a back end up as an attribute costs nothing once it is imported, and `torch.compile` can trace it.
_package = import_module(__name__)
