"""Runs pieces of a model on the CPU without its weights, which may be large, quantised, sharded or offloaded."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from .origin import is_stock

OF_EVERY_MODULE = frozenset(vars(nn.Module()))
"""The instance attributes in which PyTorch keeps a module's parameters, children and hooks."""
# What accelerate, diffusers' hooks and `Module.compile` set on an instance in order to wrap its call.
_WRAPPERS = frozenset({"forward", "_old_forward", "_hf_hook", "_diffusers_hook", "_compiled_call_impl"})


@contextmanager
def on_cpu() -> Iterator[None]:
    """For running pieces of a model in float32 on the CPU, whatever the caller's default device and autocast."""
    with torch.device("cpu"), torch.no_grad(), torch.autocast("cpu", enabled=False):
        yield


def random(*shape: int, seed: int = 0) -> Tensor:
    """Normal float32 numbers that do not disturb the program's own random state."""
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed), dtype=torch.float32)


def stand_in(module: nn.Module, cls: type[nn.Module], seed: int = 0) -> Any:
    """An instance of `cls` with the module's settings, in evaluation mode, with made-up weights and no hooks.

    Its linear layers only shuffle their input. A user's own submodules are not run: they become the identity.
    """
    copy = object.__new__(cls)
    nn.Module.__init__(copy)
    vars(copy).update({name: vars(module)[name] for name in vars(module).keys() - OF_EVERY_MODULE - _WRAPPERS})
    copy.training = False
    for store in ("_parameters", "_buffers"):
        for name, tensor in vars(module)[store].items():
            # One row, repeated, takes no memory at any size.
            made_up = None if tensor is None else (1 + random(*tensor.shape[-1:], seed=seed) / 4).expand(tensor.shape)
            vars(copy)[store][name] = made_up
    for index, (name, child) in enumerate(module._modules.items(), seed + 1):
        copy._modules[name] = None if child is None else _child(child, index)
    return copy


def input_width(module: nn.Module) -> int:
    """The number of features that the module's first linear layer takes."""
    return next((int(vars(child)["in_features"]) for child in module.modules() if "in_features" in vars(child)), 1)


def _child(module: nn.Module, seed: int) -> nn.Module:
    # LoRA's and quantisers' layers have this attribute too.
    if isinstance(features := getattr(module, "out_features", None), int):
        return _Shuffle(features, seed)
    child: nn.Module = stand_in(module, type(module), seed) if is_stock(type(module)) else nn.Identity()
    return child


class _Shuffle(nn.Module):
    def __init__(self, out_features: int, seed: int) -> None:
        super().__init__()
        self.order = torch.randperm(out_features, generator=torch.Generator().manual_seed(seed))

    def forward(self, x: Tensor) -> Tensor:
        return x[..., self.order % x.shape[-1]]
