"""JAX arrays, on the portable formula. It needs neither 64-bit mode nor rules of its own for JAX's transforms."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from ..layout import PLACES, TABLES, Array, Given, check_boundaries, check_call, check_offset
from ..plan import Plan, constants, parse
from . import portable


class _JaxArrays:
    xp: Any = jnp

    def cast(self, x: Array, dtype: str) -> Array:
        return x.astype(dtype)

    def arange(self, n: int) -> Array:
        return jnp.arange(n, dtype="int32")

    def join(self, parts: list[Array]) -> Array:
        return jnp.concatenate(parts, -1)

    def constants(self, plan: Plan, dtype: str) -> Array:
        return constants(plan.text).astype(dtype)

    def count_up_to(self, rising: Array, values: Array) -> Array:
        return jnp.searchsorted(rising, values, side="right")


def rotate(xs: Sequence[Array], plan: Plan, layout: str, offset: int, given: Given, inplace: bool) -> Sequence[Array]:
    if inplace:
        raise ValueError("inplace=True cannot be used on JAX arrays, which are immutable: leave inplace out")
    for x in xs:
        if not isinstance(x, jax.Array):
            raise TypeError(f"arrays must be of one kind, got a JAX array and a {type(x).__name__}")
    given = {name: _as_array(array) for name, array in given.items()}
    check_offset(offset)
    check_call(xs, plan, layout, given)
    if "cu_seqlens" in given and _on_host(given["cu_seqlens"]):
        check_boundaries(given["cu_seqlens"].tolist(), xs[0].shape[layout.index("s")])
    for name in PLACES:
        if isinstance(given.get(name), np.ndarray) and given[name].dtype.kind == "f":
            # JAX would round float64 to float32 on the way in, so the fraction travels by itself.
            with np.errstate(invalid="ignore"):
                whole, *given["fraction"] = portable.split_fraction(given[name])
                given[name] = whole.astype(np.int32)
    out: Sequence[Array] = _rotate(tuple(xs), plan.text, layout, offset, given)
    return out


def unit_rows(like: Array, rows: int, pairs: int, width: int, dtype: Any) -> Array:
    return jnp.broadcast_to((jnp.arange(width) < pairs).astype(jnp.float32 if dtype is None else dtype), (rows, width))


def compact(x: Array) -> Array:
    return x


def _as_array(array: Any) -> Array:
    if isinstance(array, jax.Array):
        return array
    traced = any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(array))
    return jnp.asarray(array) if traced else np.asarray(array)


def _on_host(array: Array) -> bool:
    if isinstance(array, np.ndarray):
        return True
    return not isinstance(array, jax.core.Tracer) and all(device.platform == "cpu" for device in array.devices())


@partial(jax.jit, static_argnums=(1, 2))
def _rotate(xs: tuple[Array, ...], text: str, layout: str, offset: Array, given: Given) -> list[Array]:
    plan, arrays = parse(text), _JaxArrays()
    given = {name: array if name in TABLES else jax.lax.stop_gradient(array) for name, array in given.items()}
    if "coords" in given:  # JAX 0.6 gives wrong results when it folds constant coordinates
        given = jax.lax.optimization_barrier(given)
    cos, sin, real = portable.tables(arrays, xs[0], plan, layout, offset, given)
    if plan.head_dim:  # or XLA on accelerators might compute the angles again for every head
        cos, sin = jax.lax.optimization_barrier((cos, sin))
    return [portable.turn(arrays, x, plan, layout, cos, sin, real) for x in xs]
