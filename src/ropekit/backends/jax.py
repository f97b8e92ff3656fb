"""JAX arrays, on the portable formula. It needs neither 64-bit mode nor rules of its own for JAX's transforms."""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp

from ..core.call import Call, Sources, converted, present
from ..core.layout import Array
from ..core.plan import parse
from ..norm import RMSNorm
from . import formula, immutable


class _JaxArrays(formula.Arrays):
    xp = jnp

    def computed_once(self, table: Array) -> Array:
        return jax.lax.optimization_barrier(table)


def run(call: Call) -> tuple[Array, ...]:
    call = immutable.prepared(converted(call, _stack_tracers), "JAX", jax.Array, _is_on_host)
    sources = present(call.sources)
    norms = call.norms or ()
    options = tuple(norm and (norm.eps, norm.add_one, norm.across_heads) for norm in norms)
    weights = [norm and norm.weight for norm in norms]
    results: tuple[Array, ...] = _run(call.plan.text, call.layout, options, call.xs, call.offset, sources, weights)
    return results


def unit_rows(like: Array, rows: int, pairs: int, width: int, dtype: Any) -> Array:
    return jnp.broadcast_to((jnp.arange(width) < pairs).astype(jnp.float32 if dtype is None else dtype), (rows, width))


def compact(x: Array) -> Array:
    return x


def _stack_tracers(name: str, value: Any) -> Any:
    """NumPy cannot read a list of traced numbers."""
    is_traced = any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(value))
    return jnp.asarray(value) if is_traced and name != "x" else value


def _is_on_host(array: Array) -> bool:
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
