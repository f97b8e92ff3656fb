"""Finds a library's model inside a wrapper, such as PEFT's or that of `torch.compile`."""

from typing import Any

from torch import nn


def only_model(model: Any, base: type, expected: str) -> Any:
    """The outermost instance of `base` in `model`. `expected` starts the error's message if there is not just one."""
    modules = model.modules() if isinstance(model, nn.Module) else ()
    found: list[Any] = [module for module in modules if isinstance(module, base)]
    if not found or not set(found) <= set(found[0].modules()):
        raise TypeError(f"{expected}, or a module that holds exactly one; got {type(model).__name__}")
    return found[0]
