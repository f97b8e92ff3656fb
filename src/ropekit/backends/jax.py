"""JAX arrays, on the portable formula. It needs neither 64-bit mode nor rules of its own for JAX's transforms."""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from ..core.call import PLACES, Call, Sources, as_numbers, converted, present
from ..core.checks import check_call, check_position, check_values
from ..core.layout import Array
from ..core.plan import parse
from ..norm import RMSNorm
from . import formula


class _JaxArrays(formula.Arrays):
    xp = jnp

    def computed_once(self, table: Array) -> Array:
        return jax.lax.optimization_barrier(table)


class _HostArrays(formula.Arrays):
    xp = np


def run(call: Call) -> tuple[Array, ...]:
    if call.store is not None:
        raise TypeError("rotate_and_cache cannot be used on JAX arrays, which are immutable: use the call and .at[]")
    if call.inplace or call.outs is not None:
        argument = "inplace=True" if call.inplace else "out"
        raise ValueError(f"{argument} cannot be used on JAX arrays, which are immutable: leave it out")
    call = converted(call, _as_array)
    check_position("offset", call.offset)
    check_call(call)
    check_values(call, _is_on_host)
    sources = present(call.sources)
    for name in (*PLACES, "offset"):
        if isinstance(sources.get(name), np.ndarray):  # JAX would cut 64 bits to 32 on the way in
            with np.errstate(invalid="ignore"):
                sources[name] = formula.split(_HostArrays(), sources[name])
    norms = call.norms or ()
    options = tuple(norm and (norm.eps, norm.add_one, norm.across_heads) for norm in norms)
    weights = [norm and norm.weight for norm in norms]
    results: tuple[Array, ...] = _run(call.plan.text, call.layout, options, call.xs, call.offset, sources, weights)
    return results


def unit_rows(like: Array, rows: int, pairs: int, width: int, dtype: Any) -> Array:
    return jnp.broadcast_to((jnp.arange(width) < pairs).astype(jnp.float32 if dtype is None else dtype), (rows, width))


def compact(x: Array) -> Array:
    return x


def _as_array(name: str, array: Any) -> Array:
    if isinstance(array, jax.Array):
        return array
    if name == "x":
        raise TypeError(f"arrays must be of one kind, got a JAX array and a {type(array).__name__}")
    if name == "by" and isinstance(array, int | float | np.integer | np.floating):
        check_position(name, array)
    if any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(array)):
        return jnp.asarray(array)
    return as_numbers(name, array)


def _is_on_host(array: Array) -> bool:
    if isinstance(array, np.ndarray):
        return True
    return not isinstance(array, jax.core.Tracer) and all(device.platform == "cpu" for device in array.devices())


@partial(jax.jit, static_argnums=(0, 1, 2))
def _run(
    plan: str, layout: str, options: Any, xs: tuple[Array, ...], offset: Array, sources: dict[str, Any], weights: Any
) -> tuple[Array, ...]:
    """The norms arrive as their static `options` and their traced `weights`."""
    if "coords" in sources:  # JAX 0.6 gives wrong results when it folds constant coordinates
        sources = jax.lax.optimization_barrier(sources)
    norms = tuple(
        o and RMSNorm(w, o[0], add_one=o[1], across_heads=o[2]) for o, w in zip(options, weights, strict=True)
    )
    call, arrays = Call(xs, parse(plan), layout, offset, Sources(**sources), norms=norms or None), _JaxArrays()
    return formula.run(arrays, call)
