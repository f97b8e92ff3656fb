"""Works out the new classes for one part of a model: its text layers, or a vision tower. It changes nothing."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from torch import nn

from ..configs import describe
from ..configs.description import ConfigError
from ..patching import norms, origin
from ..patching.columns import arrange
from ..patching.probing import on_cpu, random
from ..rope import Rope
from . import classes, match_norms, match_rotations, match_tables, match_towers, methods
from .errors import PatchError
from .find import TextModel, check_no_weights
from .match_norms import TOKENS, Example
from .rotations import Function
from .tables import Tables
from .towers import Tower

Modules = Mapping[str, nn.Module]


@dataclass
class Part:
    """The changes to one part. Modules are named as in `model.named_modules()`."""

    modules: Modules
    ropes: Sequence[Rope]
    exact: dict[str, type[nn.Module]] = field(default_factory=dict)
    """The new class of each rotary module."""
    fused: dict[str, type[nn.Module]] = field(default_factory=dict)
    """The new class of each attention module."""
    norms: list[str] = field(default_factory=list)
    note: str = ""
    """Why `fused` is empty, if it is."""

    def changes(self) -> classes.Changes:
        """A class for every module. An earlier patch is undone where it no longer holds."""
        new = self.exact | self.fused
        return {name: (module, new.get(name) or classes.stock_class(module)) for name, module in self.modules.items()}


def of_text(text: TextModel) -> Part:
    """Raises `PatchError` unless the rotary modules give the angles that the config describes."""
    return _of_sequence(Part(text.modules, text.ropes()), text.verified_tables())


def of_tower(tower: Tower) -> Part:
    """Raises `PatchError`, with a reason to report, if nothing in the tower can be patched."""
    rope = _tower_rope(tower)
    for name, module in tower.rotary.items():
        check_no_weights(name, module)
        if not origin.is_from("transformers", classes.stock_class(module)):
            raise PatchError(f"{name} runs code from outside transformers")
    try:
        with on_cpu():
            part = (_of_grid if rope.axes else _of_tower_sequence)(Part(tower.modules, [rope]), tower, rope)
    except PatchError:
        raise
    except Exception as error:  # the model's code may fail in any way
        raise PatchError(f"its code failed on the inputs that were to compare it: {error!r}") from error
    if not (part.exact or part.fused):
        raise PatchError(part.note)
    classes.check_assignable(part.changes())
    return part


def _tower_rope(tower: Tower) -> Rope:
    try:
        description = describe(tower.config)
    except ConfigError as error:
        raise PatchError(f"its RoPE cannot be read from its config: {error}") from error
    if description.part != "vision":
        raise PatchError(f"{next(iter(tower.rotary))} belongs neither to the text layers nor to a known vision tower")
    return Rope(**vars(next(layer for layer in description.layers if layer.rotary_dim != 0)))


def _of_sequence(part: Part, tables: Mapping[str, Mapping[str | None, Tables]]) -> Part:
    """For rotary modules that take positions in a sequence, as those of text layers do."""
    for name, by_type in tables.items():
        part.exact[name] = classes.rotary_subclass(classes.stock_class(part.modules[name]), by_type)
    found = list(dict.fromkeys(table for by_type in tables.values() for table in by_type.values()))
    with on_cpu():
        examples = [
            {"position_embeddings": arrange(table.form, *random(2, 1, TOKENS, table.rope._width // 2))}
            for table in found
        ]
        others = {name: module for name, module in part.modules.items() if name not in tables}
        _fuse(part, others, partial(match_rotations.match, tables=found), examples, is_tower=False)
    return part


def _of_tower_sequence(part: Part, tower: Tower, rope: Rope) -> Part:
    tables = {}
    for name, module in tower.rotary.items():
        if (found := match_tables.match(module, tower.config, None, [rope], None)) is None:
            raise _other_angles(name, rope)
        tables[name] = {None: found}
    return _of_sequence(part, tables)  # type: ignore[arg-type]


def _of_grid(part: Part, tower: Tower, rope: Rope) -> Part:
    """For rotary modules that take the coordinates of image patches, or the image itself."""
    forms = set()
    for name, module in tower.rotary.items():
        stock = classes.stock_class(module)
        if "position_ids" not in inspect.signature(stock.forward).parameters:
            # The module keeps its own code, which in DINOv3 also jitters the coordinates during training.
            forms.add(match_towers.own_form(module, tower.config))
        elif tables := match_towers.tables(module, tower.config, rope):
            forms.add(tables.form)
            part.exact[name] = classes.tower_rotary_subclass(stock, tables)
        else:
            raise _other_angles(name, rope)
    if (form := forms.pop()) is None or forms:
        raise PatchError("its cos and sin tables have an unknown form")
    examples = [match_towers.example_tables(rope, form, rows) for rows in ((TOKENS,), (1, TOKENS))]
    for example in examples:
        example["position_embeddings"] = example.get("cos"), example.get("sin")
    others = {name: module for name, module in part.modules.items() if name not in tower.rotary}
    _fuse(part, others, partial(match_towers.rotation, rope=rope, form=form), examples, is_tower=True)
    return part


def _other_angles(name: str, rope: Rope) -> PatchError:
    return PatchError(f"{name} gives other angles than the config describes ({rope!r})")


def _fuse(
    part: Part, modules: Modules, match: Callable[[Function], Any], examples: Sequence[Example], *, is_tower: bool
) -> None:
    """Adds a class for each of `modules` that rotates. If one cannot be patched, none is, and the note says why."""
    rotations = {}
    for stock in dict.fromkeys(map(classes.stock_class, modules.values())):
        if method := _hidden_use_of_tables(stock, is_tower):
            part.note = f"{method} uses cos and sin where {stock.__name__} cannot redirect it"
            return
        rotations[stock] = {name: match(own) for name, own in classes.called_functions(stock).items()}
        if unmatched := [name for name, rotation in rotations[stock].items() if rotation is None]:
            part.note = f"the kernel does not reproduce {unmatched[0]}, which {stock.__name__} calls"
            return
    for name, module in modules.items():
        stock = classes.stock_class(module)
        if found := rotations[stock]:
            # Each module is probed by itself: layers of one class may differ in whether they rotate at all.
            norm_names = match_norms.match(module, classes.replacements(stock, found), examples)
            part.fused[name] = classes.attention_subclass(stock, found, norm_names)
            part.norms += [f"{name}.{norm}" for norm in norm_names if norms.fuses(getattr(module, norm))]
    part.note = "" if part.fused else "no module calls a function such as apply_rotary_pos_emb"


def _hidden_use_of_tables(stock: type[nn.Module], is_tower: bool) -> str | None:
    """The name of a method that rotates, or may rotate, out of the reach of a patched subclass."""
    visible = origin.own_attributes(stock)
    for base in origin.own_bases(stock):
        for name, method in vars(base).items():
            if methods.rotation_functions(method):
                is_hidden = visible[name] is not method
            else:
                # transformers' own towers unpack the tables only to reorder their rows, or to add a class token's.
                is_trusted = is_tower and origin.runs_only("transformers", method)
                is_hidden = methods.unpacks_tables(method) and not is_trusted
            if is_hidden:
                return f"{base.__name__}.{name}"
    return None
