"""Decides, call by call, whether the kernel may do the work of a QK norm module, and finds its `RMSNorm`.

Nothing is decided for good when a model is patched, since the module can be hooked, wrapped or replaced at any time.
"""

from itertools import product
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.modules import module as torch_module

from ..backends.torch import is_eager
from ..norm import RMSNorm
from .origin import is_stock, own_attributes
from .probing import OF_EVERY_MODULE, on_cpu, random, stand_in

# PyTorch has no public way to ask for hooks. These are the eight collections that `Module.__call__` itself looks at.
_HOOKS = ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks")
_GLOBAL_HOOKS = tuple(getattr(torch_module, f"_global{name}") for name in _HOOKS)
_MUST_BE_EMPTY = (*_HOOKS, "_modules", "_buffers")
_NOT_SETTINGS = OF_EVERY_MODULE | {"_is_hf_initialized"}
_SETTING_TYPES = {bool, int, float, str, torch.Size, type(None)}


class _Finding(NamedTuple):
    methods: tuple[tuple[str, Any], ...]
    """The class's methods when it was probed. A program may replace one later."""
    formula: tuple[float, bool] | None
    """`eps` and `add_one`, or None if the module is no RMS norm."""


_FINDINGS: dict[tuple[Any, ...], _Finding] = {}


def fuses(module: Any) -> bool:
    """Whether the kernel would do this module's work, as the module is now."""
    if _identity(module) is None or not is_stock(type(module)):
        return False
    weight = module._parameters.get("weight")
    return _probe(module, 4, 16 if weight is None else weight.shape[-1]) is not None


def as_rms_norm(module: Any, x: Tensor) -> RMSNorm | None:
    """The `RMSNorm` over the last axis that equals `module(x)`, or None if the module has to be called.

    It is None under `torch.compile` and other tracers: they should see the module, and a compiler fuses it anyway.
    """
    if not is_eager(x) or any(_GLOBAL_HOOKS) or (identity := _identity(module)) is None:
        return None
    key, cls = (identity, x.ndim, x.shape[-1]), type(module)
    finding = _FINDINGS.get(key)
    if finding is None or any([getattr(cls, name, None) is not method for name, method in finding.methods]):
        methods = tuple((name, getattr(cls, name)) for name, value in own_attributes(cls).items() if callable(value))
        finding = _FINDINGS[key] = _Finding(methods, _probe(module, x.ndim, x.shape[-1]) if is_stock(cls) else None)
    weight = module._parameters.get("weight")
    if finding.formula is None or (weight is not None and weight.device != x.device):
        return None
    eps, add_one = finding.formula
    return RMSNorm(weight, eps, add_one=add_one)


def across_heads(norm: RMSNorm) -> RMSNorm:
    """The same norm, for an input whose last axis has since been split into heads."""
    return RMSNorm(norm.weight, norm.eps, add_one=norm.add_one, across_heads=True)


def _identity(module: Any) -> tuple[Any, ...] | None:
    """All that a plain module's formula depends on: its class, its settings and its weight's shape. Otherwise None."""
    if not isinstance(module, nn.Module):
        return None
    state = vars(module)
    for name in _MUST_BE_EMPTY:
        if state[name]:
            return None
    identity: tuple[Any, ...] = (type(module),)
    for name in state.keys() - _NOT_SETTINGS:
        value = state[name]
        is_shape = type(value) is tuple and len(value) == 1 and type(value[0]) is int
        if type(value) not in _SETTING_TYPES and not is_shape:  # such as a `forward` that accelerate set
            return None
        identity += name, value
    for name, weight in state["_parameters"].items():
        if weight is not None:
            # A subclass is a shard or a quantised weight. Weights in float8 need a cast by the module.
            if name != "weight" or type(weight) not in (nn.Parameter, Tensor) or weight.itemsize < 2:
                return None
            identity += (weight.shape,)
    return identity


def _probe(module: nn.Module, ndim: int, width: int) -> tuple[float, bool] | None:
    """Runs a copy of the module with a random weight, and compares it with each formula that its settings allow."""
    with on_cpu():
        copy = stand_in(module, type(module))
        weight = copy._parameters.get("weight")
        if weight is not None and weight.shape != (width,):
            return None
        settings = [value for value in vars(copy).values() if type(value) is float and 0 <= value < 1]
        for eps, add_one in product(settings, (False, True)):
            # The small input shows whether `eps` is added, and where. The mean of 1 shows a LayerNorm.
            xs = [scale * (1 + random(*[2] * (ndim - 1), width, seed=1)) for scale in (30.0, eps**0.5 or 1e-3)]
            gain = None if weight is None else weight + add_one
            try:
                for x in xs:
                    torch.testing.assert_close(copy.forward(x), nn.functional.rms_norm(x, [width], gain, eps))
            except Exception:  # the module's code may refuse the call in any way
                continue
            return eps, add_one
    return None
