"""Finds the parts of a transformers model that have a config and a rotary module of their own: its towers."""

from collections.abc import Collection
from typing import Any, NamedTuple

from torch import nn

from .find import is_rotary, with_configs


class Tower(NamedTuple):
    """Modules are named as in `model.named_modules()`."""

    name: str
    """That of its outermost module."""
    config: Any
    modules: dict[str, nn.Module]
    rotary: dict[str, nn.Module]


def find(model: nn.Module, text_modules: Collection[str]) -> list[Tower]:
    """Every tower with a rotary module, whether it is for images or not."""
    towers: dict[int, Tower] = {}
    for name, module, config in with_configs(model):
        if name not in text_modules:
            tower = towers.setdefault(id(config), Tower(name, config, {}, {}))
            tower.modules[name] = module
            if is_rotary(module):
                tower.rotary[name] = module
    return [tower for tower in towers.values() if tower.rotary]
