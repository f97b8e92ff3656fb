"""One back end for each kind of array, imported when its first array arrives. Each module is a `Backend`."""

import math
import sys
from collections.abc import Sequence
from importlib import import_module
from typing import TYPE_CHECKING, Any, Protocol

import numpy as np

from .. import backends as _package  # an attribute costs nothing once imported, and `torch.compile` can trace it
from ..core.call import Call, Sources
from ..core.checks import check_coordinates
from ..core.layout import FLOATS, Array, dtype_name
from ..core.plan import Plan

if TYPE_CHECKING:
    from . import jax as jax
    from . import mlx as mlx
    from . import numpy as numpy
    from . import torch as torch


class Backend(Protocol):
    def run(self, call: Call, /) -> tuple[Array, ...]:
        """Checks the call, and returns its results."""

    def unit_rows(self, like: Array, rows: int, pairs: int, width: int, dtype: Any, /) -> Array:
        """`(rows, width)`, with 1 in the first `pairs` columns and 0 in the rest, on the device of `like`."""

    def compact(self, x: Array, /) -> Array:
        """`x`, contiguous."""


if not TYPE_CHECKING:

    def __getattr__(name: str) -> Backend:
        if name not in ("numpy", "torch", "jax", "mlx"):
            raise AttributeError(name)
        return import_module(f"{__name__}.{name}")


def of(xs: Sequence[object]) -> Backend:
    """The back end of the first array. Arrays are known by their attributes, so that no framework is imported."""
    if not xs:
        raise TypeError("there is no array to rotate: pass one or more as positional arguments")
    x = xs[0]
    if type(x) is not np.ndarray and hasattr(x, "is_cuda"):
        return _package.torch
    if isinstance(x, np.ndarray):
        if _is_torch_compiling():
            from .torch import from_numpy

            return from_numpy
        return _package.numpy
    if hasattr(x, "aval"):
        return _package.jax
    if hasattr(sys.modules.get("mlx.core"), "array") and isinstance(x, sys.modules["mlx.core"].array):
        return _package.mlx
    kind = f"{type(x).__module__}.{type(x).__qualname__}".removeprefix("builtins.")
    raise TypeError(f"arrays must be NumPy arrays, PyTorch tensors, JAX arrays or MLX arrays, got {kind}")


def _is_torch_compiling() -> bool:
    """There, a NumPy array is a tensor underneath, and does not tell its dtype."""
    torch = sys.modules.get("torch")
    return bool(torch is not None and torch.compiler.is_dynamo_compiling())


def cos_sin(plan: Plan, name: str, places: Array, dtype: Any) -> tuple[Array, Array]:
    """Tables are the rotation of the pair (1, 0), so each back end makes them as it rotates."""
    assert plan.angles is not None
    if isinstance(places, (int, float, list, tuple, range, np.generic)):
        places = np.asarray(places)
    backend = of((places,))
    shape = tuple(places.shape)
    last: tuple[int, ...] = ()
    if name == "coords":
        check_coordinates(plan.angles, shape)
        shape, last = shape[:-1], shape[-1:]
    tokens, pairs = math.prod(shape), plan.angles.pairs
    rows = backend.unit_rows(places, tokens, pairs, plan.angles.head_dim, dtype)
    if not (isinstance(rows, np.ndarray) and _is_torch_compiling()) and dtype_name(rows) not in FLOATS:
        raise TypeError(f"dtype must be float64, float32, float16 or bfloat16, got {dtype_name(rows)}")
    (out,) = backend.run(Call((rows,), plan, "sd", 0, Sources(**{name: places.reshape((tokens, *last))})))
    cos, sin = (backend.compact(out[:, first : first + pairs]).reshape((*shape, pairs)) for first in (0, pairs))
    return cos, sin
