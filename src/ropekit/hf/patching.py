"""`patch` and `unpatch`: which modules change, and in what order things are checked."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn
from transformers import PreTrainedConfig, PreTrainedModel

from ..configs import describe
from ..configs.description import ConfigError, Description
from ..rope import Rope
from . import classes, match_tables, match_turns, methods
from .errors import PatchError
from .tables import Tables


@dataclass(frozen=True)
class Report:
    """What `patch` changed. Modules are named as in `model.named_modules()`."""

    ropes: tuple[Rope, ...]
    """The model's distinct rotations."""
    exact: tuple[str, ...]
    """The rotary modules, which now return exact tables."""
    fused: tuple[str, ...]
    """The modules that now rotate in the fused kernel."""
    note: str = ""
    """Why `fused` is empty, if it is."""

    def __str__(self) -> str:
        exact = self.exact[0] if len(self.exact) == 1 else f"{len(self.exact)} rotary modules"
        fused = f"no fused kernel, since {self.note}" if self.note else f"fused kernel in {len(self.fused)} modules"
        return "\n  ".join([f"Exact angles in {exact}; {fused}.", *map(repr, self.ropes)])


def patch(model: nn.Module) -> Report:
    """Gives the text layers of this one transformers model exact angles and, where it can, the fused kernel.

    Both are first compared with the model's own code. If the angles differ, it raises `PatchError` and changes
    nothing. `model` may be a wrapper, such as PEFT's. Patching twice is the same as patching once.
    """
    config = _pretrained(model).config
    try:
        description = describe(config)
    except ConfigError as error:
        raise PatchError(f"the model's RoPE cannot be read from its config: {error}") from error
    text_config = config.get_text_config()
    modules = dict(_text_modules(model, type(text_config)))
    rotary = {name: module for name, module in modules.items() if "Rotary" in type(module).__name__}
    if not rotary:
        raise PatchError(f"this {description.family} model has no rotary module among its text layers")

    with torch.device("cpu"), torch.no_grad(), torch.autocast("cpu", enabled=False):
        tables = {name: _match_tables(name, module, text_config, description) for name, module in rotary.items()}
        found = [table for of_module in tables.values() for table in of_module.values()]
        others = {name: module for name, module in modules.items() if name not in rotary}
        fused, note = _fused_classes([classes.stock_class(module) for module in others.values()], found)

    changes = {}
    for name, module in modules.items():
        stock = classes.stock_class(module)
        if name in rotary:
            # The kernel takes float32 tables with any dtype. The model's own function needs the dtype that it knows.
            recipe = tuple((kind, t._replace(narrow=t.narrow and not fused)) for kind, t in tables[name].items())
            changes[name] = module, classes.subclass(stock, "tables", recipe)
        else:
            changes[name] = module, fused.get(stock, stock)
    classes.assign(changes)
    names = tuple(name for name, module in others.items() if classes.stock_class(module) in fused)
    return Report(tuple(_ropes(description)), tuple(rotary), names, note)


def unpatch(model: nn.Module) -> None:
    """Undoes `patch`. A model that is not patched stays as it is."""
    _pretrained(model)
    classes.assign({name: (module, classes.stock_class(module)) for name, module in model.named_modules()})


def _pretrained(model: nn.Module) -> Any:
    modules = model.modules() if isinstance(model, nn.Module) else ()
    found = [module for module in modules if isinstance(module, PreTrainedModel)]
    if not found or not set(found) <= set(found[0].modules()):
        raise TypeError(
            f"model must be a transformers model, or a module that holds exactly one; got {type(model).__name__}"
        )
    return found[0]


def _text_modules(model: nn.Module, text_config: type) -> Iterator[tuple[str, nn.Module]]:
    """The modules whose nearest config is the text model's. Vision and audio towers have their own."""
    is_text: dict[str, bool] = {}
    for name, module in model.named_modules():
        config = vars(module).get("config")
        inherited = is_text.get(name.rpartition(".")[0], False)
        is_text[name] = type(config) is text_config if isinstance(config, PreTrainedConfig) else inherited
        if is_text[name]:
            yield name, module


def _ropes(description: Description, kind: str | None = None) -> list[Rope]:
    layers = zip(description.layers, description.kinds, strict=True)
    turning = dict.fromkeys(layer for layer, its_kind in layers if layer.rotary_dim != 0 and kind in (None, its_kind))
    return [Rope(**vars(layer)) for layer in turning]


def _match_tables(name: str, module: nn.Module, config: Any, description: Description) -> dict[str | None, Tables]:
    if weights := [weight for weight, _ in module.named_parameters()]:
        raise PatchError(
            f"{name} has learned weights ({', '.join(weights)}), which angles from the config would ignore"
        )
    found, unmatched = {}, {}
    for kind in match_tables.layer_types(module):
        ropes = _ropes(description, kind if kind in description.kinds else None)
        try:
            tables = match_tables.match(module, config, kind, ropes, description.max_length)
        except Exception as error:  # the model's code may fail in any way
            raise PatchError(f"{name} cannot be compared, as it failed on (x, position_ids): {error!r}") from error
        if tables is not None:
            found[kind] = tables
        elif ropes:
            unmatched[kind] = ropes
    # A module may offer tables that no layer uses. Once each layer's are accounted for, the rest stay its own.
    covered = len({tables.rope for tables in found.values()}) == len(_ropes(description))
    if unmatched and not (covered and unmatched.keys().isdisjoint(description.kinds)):
        kind, ropes = next(iter(unmatched.items()))
        raise PatchError(
            f"{name} gives other angles{f' for {kind}' if kind else ''} than the config describes "
            f"({' or '.join(map(repr, ropes))}). Were its frequencies or the config changed after the model was built?"
        )
    return found


def _fused_classes(stocks: Sequence[type[nn.Module]], tables: Sequence[Tables]) -> tuple[dict[type, Any], str]:
    """The new class for each that rotates; or none and the reason, as the tables' users change together."""
    fused = {}
    for stock in dict.fromkeys(stocks):
        visible = classes.own_methods(stock)
        called = {name: own for method in visible.values() for name, own in methods.rotations(method).items()}
        for base in stock.__mro__:
            for name, method in vars(base).items():
                rotates = bool(methods.rotations(method))
                if (rotates and visible[name] is not method) or (not rotates and methods.unpacks_tables(method)):
                    return {}, f"{base.__name__}.{name} uses the tables where {stock.__name__} cannot redirect it"
        recipe = []
        for name, own in called.items():
            turn = match_turns.match(own, tables)
            if turn is None:
                return {}, f"the kernel does not reproduce {name}, which {stock.__name__} calls"
            recipe.append((name, turn))
        if recipe:
            fused[stock] = classes.subclass(stock, "turns", tuple(recipe))
    return fused, "" if fused else "no module calls a function such as apply_rotary_pos_emb"
