"""The vLLM plugin. vLLM calls `register` in each of its processes, and `ROPEKIT_VLLM` says what it does.

`tables` fills each rotary layer's `cos_sin_cache` with exact values. `kernel` also replaces the layer's `forward`.

Layers are changed as they join a model, and keep their classes. vLLM's own way, to register a subclass, would switch
off the fused kernels that ask for an exact class, and would clash with the plugins of other hardware.
"""

from __future__ import annotations

import logging
import os
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any
from weakref import WeakSet

import numpy as np

from .axes import Interleaved, Sections
from .rope import Rope
from .scaling import Linear, Llama3, Scaling, Yarn

if TYPE_CHECKING:
    from torch import Tensor

__all__ = ["register"]

_VARIABLE = "ROPEKIT_VLLM"
_ANGLE_ERROR = 1e-4
"""The relative error that vLLM's float32 angles may have. Scalings that blend two frequencies lose two digits."""
_ROWS_AT_A_TIME = 2**16

_log = logging.getLogger("vllm.ropekit")  # vLLM prints only the loggers under its own name
_seen: WeakSet[Any] = WeakSet()  # vLLM shares one rotary layer among all attention layers with equal settings


def register() -> None:
    """The entry point. Without `ROPEKIT_VLLM` it does nothing."""
    mode = os.environ.get(_VARIABLE)
    if not mode:
        return
    if mode not in ("tables", "kernel"):
        raise ValueError(f"{_VARIABLE} must be 'tables' or 'kernel', or be unset; got {mode!r}")
    from torch.nn.modules.module import register_module_module_registration_hook
    from vllm.envs import environment_variables

    if _VARIABLE not in environment_variables:
        # These variables key vLLM's cache of compiled models, which would otherwise load another mode's code.
        environment_variables[_VARIABLE] = lambda: mode
        register_module_module_registration_hook(lambda parent, name, module: _visit(module, mode))


def _visit(layer: Any, mode: str) -> None:
    """Called for every module that is given a parent."""
    if not any("RotaryEmbedding" in cls.__name__ for cls in type(layer).__mro__) or layer in _seen:
        return
    _seen.add(layer)
    name = type(layer).__name__
    try:
        rope = _read_rope(layer)
        _check_table(layer.cos_sin_cache, rope)
    except (AttributeError, TypeError, ValueError) as reason:
        _log.warning("ropekit leaves %s alone: %s", name, reason)
        return
    _fill_tables(layer, rope)
    if mode == "kernel":
        ropes = {True: replace(rope, pairing="half"), False: replace(rope, pairing="adjacent")}
        # Where vLLM has enabled its own kernel, which works in place, some models ignore the result.
        forward = partial(_forward, layer, ropes, layer.enabled())
        if not _rotates_alike(layer, rope, forward):
            _log.warning("ropekit gives %s exact tables only: its rotation differs from that of %r", name, rope)
            return
        layer.forward = forward
    _log.info("ropekit (%s): %s is %r", mode, name, rope)


def _llama3(layer: Any) -> Scaling:
    return Llama3(
        layer.scaling_factor,
        layer.orig_max_position,
        low_freq_factor=layer.low_freq_factor,
        high_freq_factor=layer.high_freq_factor,
    )


def _yarn(layer: Any) -> Scaling | None:
    if layer.scaling_factor is None:  # M-RoPE has one class with YaRN and without
        return None
    return Yarn(
        layer.scaling_factor,
        layer.max_position_embeddings,
        beta_fast=layer.beta_fast,
        beta_slow=layer.beta_slow,
        truncate=getattr(layer, "truncate", True),
        attention_factor=layer.mscale,
    )


_SCALING_OF_CLASS: dict[str, Callable[[Any], Scaling | None]] = {
    "RotaryEmbedding": lambda layer: None,
    "LinearScalingRotaryEmbedding": lambda layer: Linear(layer.scaling_factors[0]),
    "Llama3RotaryEmbedding": _llama3,
    "YaRNScalingRotaryEmbedding": _yarn,
    "DeepseekScalingRotaryEmbedding": _yarn,
    "MRotaryEmbedding": _yarn,
}


def _read_rope(layer: Any) -> Rope:
    """What the layer's attributes say that it computes."""
    cls = type(layer)
    if cls.__name__ not in _SCALING_OF_CLASS or not cls.__module__.startswith("vllm.model_executor.layers."):
        raise TypeError("it does not know that class")
    axes = None
    if sections := getattr(layer, "mrope_section", None):
        axes = Interleaved(sections) if layer.mrope_interleaved else Sections(sections)
    return Rope(
        layer.head_size,
        layer.base,
        rotary_dim=layer.rotary_dim,
        pairing="half" if layer.is_neox_style else "adjacent",
        scaling=_SCALING_OF_CLASS[cls.__name__](layer),
        axes=axes,
    )


def _check_table(table: Tensor, rope: Rope) -> None:
    """Raises unless rows from the first to the last are the exact ones, but for rounding and float32's angles."""
    import torch

    if table.is_meta:
        raise ValueError("its table is on the meta device")
    positions = np.geomspace(1, len(table), 64).round().astype(np.int64) - 1
    ours = np.concatenate(rope.cos_sin(positions), -1)
    theirs = table[positions.tolist()].float().cpu().numpy()
    angles = np.tile(positions[:, None] * rope.frequencies(), 2)
    bound = rope.attention_factor * (_ANGLE_ERROR * angles + 2e-6) + torch.finfo(table.dtype).eps * abs(ours)
    if theirs.shape != ours.shape or not (abs(theirs - ours) <= bound).all():
        raise ValueError(f"its angles differ from those of {rope!r}")


def _fill_tables(layer: Any, rope: Rope) -> None:
    """In place, since other code may already hold the table. On ROCm a layer keeps a second one in bfloat16."""
    import torch

    length = len(layer.cos_sin_cache)
    for start in range(0, length, _ROWS_AT_A_TIME):
        stop = min(start + _ROWS_AT_A_TIME, length)
        rows = torch.from_numpy(np.concatenate(rope.cos_sin(np.arange(start, stop)), -1))
        for name, table in layer.named_buffers():
            if name.startswith("cos_sin_cache"):
                table[start:stop].copy_(rows)


def _forward(
    layer: Any,
    ropes: dict[bool, Rope],
    inplace: bool,
    positions: Tensor,
    query: Tensor,
    key: Tensor | None = None,
    offsets: Tensor | None = None,
) -> tuple[Tensor, Tensor | None]:
    """vLLM's `forward`. M-RoPE's positions may be `(axes, tokens)`, and the heads may be flattened into one axis."""
    rope = ropes[bool(layer.is_neox_style)]  # ERNIE sets this after the layer is built
    if offsets is not None:
        positions = positions + offsets
    has_coords = rope.axes is not None and positions.ndim == 2
    places = positions.T if has_coords else positions.flatten()
    heads = [x.view(places.shape[0], -1, rope.head_dim) for x in (query, key) if x is not None]
    where: dict[str, Any] = {"coords" if has_coords else "positions": places}
    rotated = rope(*heads, layout="shd", inplace=inplace, **where)
    if key is None:
        return rotated.reshape(query.shape), None
    return rotated[0].reshape(query.shape), rotated[1].reshape(key.shape)


def _rotates_alike(layer: Any, rope: Rope, forward: Callable[..., Any]) -> bool:
    """Whether `forward` has the layer's own pairing and axes. By now both have exact angles."""
    import torch

    table, rng = layer.cos_sin_cache, np.random.default_rng(0)
    shape = (len(rope.axes.pairs), 16) if rope.axes else (16,)
    positions = torch.from_numpy(rng.integers(len(table), size=shape)).to(table.device)
    query, key = torch.from_numpy(rng.uniform(-1, 1, (2, 16, 2, rope.head_dim))).to(table)
    theirs, ours = [torch.stack(f(positions, query.clone(), key.clone())) for f in (layer.forward_native, forward)]
    return torch.allclose(theirs, ours, rtol=0, atol=rope.attention_factor * (4 * torch.finfo(table.dtype).eps + 2e-6))
