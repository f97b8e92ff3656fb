"""Finds the RMS norms of an attention module whose results go straight to the rotation, and nowhere else."""

import inspect
from collections.abc import Iterable, Mapping
from copy import deepcopy
from typing import Any

import torch
from torch import nn

from ..patching.probing import input_width, random, stand_in
from . import classes
from .pending import NormCall, Pending
from .rotations import Function

TOKENS = 5
Example = Mapping[str, Any]
"""Values for the parameters of an attention module's `forward` that describe the positions of `TOKENS` tokens."""


def match(module: nn.Module, replacements: Mapping[str, Function], examples: Iterable[Example]) -> tuple[str, ...]:
    """The attribute names of those norms. It runs a copy of the module in which every norm is put off."""
    stock = classes.stock_class(module)
    names = [name for name, child in module.named_children() if "norm" in f"{name} {type(child).__name__}".lower()]
    if not names:
        return ()
    arrived: list[NormCall] = []

    def watched(function: Function) -> Function:
        def rotate(*args: Any, **kwargs: Any) -> Any:
            result = function(*args, **kwargs)
            arrived.extend(value.call for value in (*args, *kwargs.values()) if type(value) is Pending)
            return result

        return rotate

    body = classes.attention_body(stock, {name: watched(function) for name, function in replacements.items()}, names)
    copy = stand_in(module, type(stock.__name__, (stock,), body))
    if "config" in vars(copy):  # the model's attention function may need a GPU
        copy.config = deepcopy(copy.config)
        copy.config._attn_implementation = "eager"
    width = input_width(module)
    for example in examples:
        for shape in ((1, TOKENS, width), (TOKENS, width)):  # towers such as Qwen2-VL's have no batch axis
            arrived.clear()
            values = {**example, "hidden_states": random(*shape), "cu_seqlens": torch.tensor([0, TOKENS])}
            _runs(copy, values)  # It may fail after the rotation, for want of a cache or a mask. That does not matter.
            made = [call.module for call in arrived if call.was_made]
            if fused := [call.module for call in arrived if call.module not in made]:
                # Some models pass no tables to their layers without RoPE. The module cannot tell whether it is one.
                is_optional = _runs(copy, values | {"position_embeddings": None})
                return () if is_optional else tuple(name for name in names if getattr(copy, name) in fused)
    return ()


def _runs(module: nn.Module, values: Example) -> bool:
    """Calls `forward` with those of `values` that it takes, and None for its other required parameters."""
    parameters = inspect.signature(module.forward).parameters.values()
    required = [p.name for p in parameters if p.default is p.empty and p.kind is p.POSITIONAL_OR_KEYWORD]
    try:
        module.forward(**{p.name: values.get(p.name) for p in parameters if p.name in values or p.name in required})
    except Exception:  # the model's code may fail in any way
        return False
    return True
