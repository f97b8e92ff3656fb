"""A GGUF file's scaling keys and tensors of divisors, as one `Scaling`.

ggml divides each frequency by its divisor, applies linear or YaRN scaling to the result, and multiplies cos and sin
by `attn_factor` times YaRN's own magnitude. All three can occur together.
"""

import math
from dataclasses import replace

import numpy as np

from ..core.scalars import each, finite, integer, positive
from ..scaling import Divisors, Linear, LongRope, Proportional, Scaling, Vector, Yarn
from .gguf_architectures import Architecture
from .gguf_file import DIVISORS_MARK, Model, count, flag, text

_FIXED, _SHORT, _LONG = "rope_freqs.weight", "rope_factors_short.weight", "rope_factors_long.weight"
_UNROTATED = 1e29
"""The converter gives a divisor of 1e30 to a pair that is not rotated."""


def scaling(model: Model, row: Architecture, pairs: int, base: float) -> Scaling | None:
    kind = model.get("rope.scaling.type", text, "linear")
    if kind not in ("none", "linear", "yarn", "longrope"):
        raise ValueError(f"{model.name('rope.scaling.type')} must be none, linear, yarn or longrope, got {kind!r}")
    factor = 1.0 if kind == "none" else _factor(model)
    magnitude = model.get("rope.scaling.attn_factor", positive, 1.0)
    divisors = _divisors(model, pairs)
    if kind == "longrope" and _LONG not in divisors:
        raise ValueError(f"{model.name('rope.scaling.type')} is longrope, but {_SHORT} and {_LONG} are missing")
    if row.needs_divisors and _FIXED not in divisors:
        raise ValueError(f"{_FIXED} is missing, and {model.architecture} keeps its scaling there")
    if row.log_multiplier == "softmax" and (magnitude != 1 or divisors or (factor != 1 and kind != "yarn")):
        raise ValueError(
            f"{model.name('rope.scaling')} must be YaRN alone, with no attn_factor or divisors: llama.cpp lets "
            "anything else change this architecture's softmax scale"
        )

    stretch: Scaling | None = None if factor == 1 else Linear(factor)
    if kind == "yarn" and factor != 1:
        stretch = _yarn(model, row, factor, magnitude)
        magnitude = stretch.attention_factor
    if not divisors and (magnitude == 1 or isinstance(stretch, Yarn)):
        return stretch

    slowed = np.ones(pairs) if stretch is None else 1 / stretch.scale(np.ones(pairs), base)
    if _LONG in divisors:
        trained = _trained_length(model)
        short, long = (tuple(divisors[name] * slowed) for name in (_SHORT, _LONG))
        reach = model.get("context_length", count, trained) / trained
        return LongRope(short, long, trained, factor=reach, attention_factor=magnitude)
    values = divisors.get(_FIXED, np.ones(pairs)) * slowed
    return (magnitude == 1 and _proportional(values)) or Divisors(tuple(values), attention_factor=magnitude)


def _factor(model: Model) -> float:
    key = "rope.scaling.factor" if model.keys("rope.scaling.factor") else "rope.scale_linear"
    return positive(model.name(key), model.get(key, finite, 0.0) or 1.0)  # 0 means that it is not set


def _trained_length(model: Model) -> int:
    return model.get("rope.scaling.original_context_length", integer, 0) or model.need("context_length", count)


def _divisors(model: Model, pairs: int) -> dict[str, Vector]:
    tensors = {name: tensor for name, tensor in model.tensors.items() if DIVISORS_MARK in name}
    if set(tensors) not in (set(), {_FIXED}, {_SHORT, _LONG}):
        raise ValueError(f"the divisors must be {_FIXED}, or {_SHORT} and {_LONG}; got {', '.join(sorted(tensors))}")
    for name, tensor in tensors.items():
        if tensor.tensor_type.name != "F32" or tensor.n_elements != pairs:
            raise ValueError(
                f"{name} must hold an F32 divisor for each of the {pairs} pairs, "
                f"got {tensor.n_elements} of type {tensor.tensor_type.name}"
            )
    return {name: np.array(each(positive, name, tensor.data.ravel())) for name, tensor in tensors.items()}


def _proportional(divisors: Vector) -> Proportional | None:
    """The `Proportional` scaling (p-RoPE) that equals these divisors, if there is one."""
    rotated = int((divisors < _UNROTATED).sum())
    candidate = Proportional(rotated / len(divisors), factor=divisors[0])
    stopped = np.where(divisors < _UNROTATED, 1 / divisors, 0.0)
    same = np.array_equal(candidate.scale(np.ones(len(divisors)), 1.0), stopped)
    return candidate if same and rotated < len(divisors) else None


def _yarn(model: Model, row: Architecture, factor: float, attn_factor: float) -> Yarn:
    yarn = Yarn(
        factor,
        _trained_length(model),
        beta_fast=model.get("rope.scaling.yarn_beta_fast", positive, 32.0),
        beta_slow=model.get("rope.scaling.yarn_beta_slow", positive, 1.0),
        truncate=model.get("rope.scaling.yarn_truncate", flag, True),
    )
    magnitude, softmax_factor = _yarn_factors(model, row, yarn)
    yarn = replace(yarn, attention_factor=magnitude * attn_factor, softmax_factor=softmax_factor)

    mix = model.get("rope.scaling.yarn_ext_factor", finite, 1.0)
    if mix != 1 and mix >= 0:  # a negative one means that it is not set
        raise ValueError(f"{model.name('rope.scaling.yarn_ext_factor')} must be 1, as in YaRN itself; got {mix}")
    stated = model.get("rope.scaling.yarn_attn_factor", finite, yarn.attention_factor)
    if not math.isclose(stated, yarn.attention_factor, rel_tol=1e-6):
        raise ValueError(
            f"{model.name('rope.scaling.yarn_attn_factor')} is {stated:g}, which may replace YaRN's attention factor "
            f"of {yarn.attention_factor:g} or multiply it: the converter writes both to this key, and llama.cpp "
            "ignores it. Read the original model's config.json"
        )
    return yarn


def _yarn_factors(model: Model, row: Architecture, yarn: Yarn) -> tuple[float, float]:
    """What multiplies cos and sin, and what multiplies the softmax scale."""
    key = "rope.scaling.yarn_log_multiplier"
    growth = math.log(max(yarn.factor, 1.0))
    if row.log_multiplier == "softmax":
        # The key holds 0.1 * mscale_all_dim. Without it, llama.cpp would apply YaRN's magnitude twice.
        return 1.0, (1 + model.need(key, positive) * growth) ** 2
    if multiplier := model.get(key, finite, 0.0):
        if row.log_multiplier is None:
            raise ValueError(f"{model.name(key)} is {multiplier:g}, but has no known meaning for this architecture")
        return yarn.attention_factor / (1 + 0.1 * positive(model.name(key), multiplier) * growth), 1.0
    return yarn.attention_factor, 1.0
