"""Finds the parts of a transformers model that rotate, its text layers and its towers, and what their configs say."""

from collections.abc import Collection, Iterator
from contextlib import suppress
from typing import Any, NamedTuple

from torch import nn
from transformers import PreTrainedConfig, PreTrainedModel

from ..configs import describe
from ..configs.description import ConfigError
from ..patching.report import PatchError
from ..patching.subclass import assign, is_from, is_patched, only_model, stock_class
from ..rope import Rope
from . import tables
from .tables import Tables


class AngleMismatch(PatchError):
    """A rotary module gives other angles than the model's config describes."""


def pretrained(model: nn.Module) -> Any:
    """The transformers model itself, which may be inside a wrapper such as PEFT's or `torch.compile`'s."""
    return only_model(model, PreTrainedModel, "model must be a transformers model")


class TextModel:
    """The text layers of one model. Modules are named as in `model.named_modules()`."""

    def __init__(self, model: nn.Module) -> None:
        self.whole_config = pretrained(model).config
        try:
            self.description = describe(self.whole_config)
        except ConfigError as error:
            raise PatchError(f"the model's RoPE cannot be read from its config: {error}") from error
        self.config = self.whole_config.get_text_config()
        self.modules = {
            name: module for name, module, config in _with_configs(model) if type(config) is type(self.config)
        }
        self.rotary = {name: module for name, module in self.modules.items() if _is_rotary(module)}
        if not self.rotary:
            raise PatchError(f"this {self.description.family} model has no rotary module among its text layers")

    def is_patched(self) -> bool:
        return all(map(is_patched, self.rotary.values()))

    def is_edited(self) -> bool:
        """Whether a patched rotary module has stopped giving the config's angles, as after `inv_freq /= 4`."""
        return any(map(tables.is_edited, self.rotary.values()))

    def make_exact(self) -> None:
        """Patches the rotary modules, for the config and the state that they have now."""
        found = {name: (self.rotary[name], by_type) for name, by_type in self.verified_tables().items()}
        assign({name: (m, tables.patched_class(m, self.config, by_type)) for name, (m, by_type) in found.items()})

    def decoder(self) -> Any:
        """The innermost transformers model around the rotary modules: the layers, without a head or a vision tower."""
        rotary = next(iter(self.rotary.values()))
        models = [module for module in self.modules.values() if isinstance(module, PreTrainedModel)]
        if not (around := [model for model in models if rotary in model.modules()]):
            raise PatchError(f"the text layers of this {self.description.family} model are not a model of their own")
        return around[-1]

    def ropes(self, layer_type: str | None = None) -> list[Rope]:
        """The distinct rotations of the layers of this type, or of all layers."""
        layers = zip(self.description.layers, self.description.kinds, strict=True)
        chosen = (layer for layer, its_type in layers if layer.rotary_dim != 0 and layer_type in (None, its_type))
        return [Rope(**vars(layer)) for layer in dict.fromkeys(chosen)]

    def verified_tables(self) -> dict[str, dict[str | None, Tables]]:
        """What each rotary module returns for each layer type. Raises unless that is what the config describes."""
        return {name: self._verified(name, module) for name, module in self.rotary.items()}

    def _verified(self, name: str, module: nn.Module) -> dict[str | None, Tables]:
        check_no_weights(name, module)
        used_types = self.description.kinds
        found, unmatched = {}, {}
        for layer_type in tables.layer_types(module):
            ropes = self.ropes(layer_type if layer_type in used_types else None)
            if matched := tables.match(module, self.config, layer_type, ropes, self.description.max_length):
                found[layer_type] = matched
            elif ropes:
                unmatched[layer_type] = ropes
        # A module may offer tables for a type that no layer has. Those need no match if every layer has one.
        covered = len({matched.rope for matched in found.values()}) == len(self.ropes())
        if unmatched and not (covered and unmatched.keys().isdisjoint(used_types)):
            raise _mismatch(name, stock_class(module), *next(iter(unmatched.items())))
        return found


class Tower(NamedTuple):
    """A part with a config and a rotary module of its own. Modules are named as in `model.named_modules()`."""

    name: str
    """That of its outermost module."""
    config: Any
    modules: dict[str, nn.Module]
    rotary: dict[str, nn.Module]

    def rope(self) -> Rope:
        try:
            description = describe(self.config)
        except ConfigError as error:
            raise PatchError(f"its RoPE cannot be read from its config: {error}") from error
        if description.part != "vision":
            raise PatchError(
                f"{next(iter(self.rotary))} belongs neither to the text layers nor to a known vision tower"
            )
        return Rope(**vars(next(layer for layer in description.layers if layer.rotary_dim != 0)))


def find_towers(model: nn.Module, text_modules: Collection[str]) -> list[Tower]:
    """Every tower with a rotary module, whether it is for images or not."""
    towers: dict[int, Tower] = {}
    for name, module, config in _with_configs(model):
        if name not in text_modules:
            tower = towers.setdefault(id(config), Tower(name, config, {}, {}))
            tower.modules[name] = module
            if _is_rotary(module):
                tower.rotary[name] = module
    return [tower for tower in towers.values() if tower.rotary]


def has_rotary_text(model: nn.Module) -> bool:
    """False for a model that is itself a vision tower, and for one whose text layers have no rotary module."""
    config = pretrained(model).config.get_text_config()
    with suppress(ConfigError):
        if describe(config).part == "vision":
            return False
    return any(_is_rotary(module) for _, module, its_config in _with_configs(model) if type(its_config) is type(config))


def _is_rotary(module: nn.Module) -> bool:
    return any("Rotary" in cls.__name__ for cls in type(module).__mro__)


def check_no_weights(name: str, rotary: nn.Module) -> None:
    if weights := [weight for weight, _ in rotary.named_parameters()]:
        raise PatchError(
            f"{name} has learned weights ({', '.join(weights)}), which angles from the config would ignore"
        )


def _mismatch(name: str, cls: type, layer_type: str | None, ropes: list[Rope]) -> AngleMismatch:
    advice = (
        "If the config or inv_freq was edited after loading, load the model again, and change its scaling with "
        "ropekit.hf.set_scaling or its rope_parameters in from_pretrained"
        if is_from("transformers", cls)
        else f"{cls.__name__} runs code from outside transformers, which may treat long inputs in its own way"
    )
    return AngleMismatch(
        f"{name} gives other angles{f' for {layer_type}' if layer_type else ''} than the config describes "
        f"({' or '.join(map(repr, ropes))}). {advice}"
    )


def _with_configs(model: nn.Module) -> Iterator[tuple[str, nn.Module, Any]]:
    """Each module's name, the module, and its own config or else its nearest parent's. Each tower has its own."""
    configs: dict[str, Any] = {}
    for name, module in model.named_modules():
        config = vars(module).get("config")
        configs[name] = config if isinstance(config, PreTrainedConfig) else configs.get(name.rpartition(".")[0])
        if configs[name] is not None:
            yield name, module, configs[name]
