"""Runs pieces of a model on the CPU without its weights, which may be large, quantised, sharded or offloaded."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from .subclass import is_stock, stock_class

OF_EVERY_MODULE = frozenset(vars(nn.Module()))
"""The instance attributes in which PyTorch keeps a module's parameters, children and hooks."""
# What accelerate, diffusers' hooks and `Module.compile` set on an instance in order to wrap its call.
_WRAPPERS = frozenset({"forward", "_old_forward", "_hf_hook", "_diffusers_hook", "_compiled_call_impl"})


@contextmanager
def on_cpu() -> Iterator[None]:
    """For running pieces of a model in float32 on the CPU, whatever the caller's default device and autocast."""
    with torch.device("cpu"), torch.inference_mode(False), torch.no_grad(), torch.autocast("cpu", enabled=False):
        yield


@contextmanager
def evaluating(model: nn.Module, device: torch.device) -> Iterator[None]:
    """For running a real model on a few tokens, without dropout, gradients or autocast."""
    in_training = [module for module in model.modules() if module.training]
    try:
        for module in in_training:
            module.training = False
        with torch.no_grad(), torch.autocast(device.type, enabled=False):
            yield
    finally:
        for module in in_training:
            module.training = True


def random(*shape: int, seed: int = 0) -> Tensor:
    """Normal float32 numbers that do not disturb the program's own random state."""
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed), dtype=torch.float32)


def agree(ours: Any, theirs: Any) -> bool:
    """Whether two results hold the same tensors, but for rounding in float32."""
    ours, theirs = ([leaf for leaf in tree_leaves(result) if isinstance(leaf, Tensor)] for result in (ours, theirs))
    if not theirs or [x.shape for x in ours] != [x.shape for x in theirs]:
        return False
    pairs = [(a.double(), b.double()) for a, b in zip(ours, theirs, strict=True) if b.numel()]
    return all(torch.allclose(a, b, rtol=0, atol=1e-4 * float(b.nan_to_num(0, 0, 0).abs().max())) for a, b in pairs)


def stand_in(module: nn.Module, seed: int = 0) -> Any:
    """A stock copy with the module's settings, in evaluation mode, with made-up weights and no hooks.

    Its linear layers only shuffle their input. A user's own submodules are not run: they become the identity.
    """
    copy = object.__new__(stock_class(module))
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
        return Shuffle(input_width(module), features, seed)
    child: nn.Module = stand_in(module, seed) if is_stock(stock_class(module)) else nn.Identity()
    return child


class Shuffle(nn.Module):
    """Stands in for a linear layer."""

    def __init__(self, in_features: int, out_features: int, seed: int) -> None:
        super().__init__()
        self.in_features, self.weight = in_features, torch.ones(())  # some models ask for the weight's dtype
        self.order = torch.randperm(out_features, generator=torch.Generator().manual_seed(seed))

    def forward(self, x: Tensor) -> Tensor:
        return x[..., self.order % x.shape[-1]]
