"""Patches a module by giving it a subclass of its own ("stock") class, under the same name.

Its attributes, weights and buffers stay as they are, so checkpoints do too, and undoing it is one assignment.
"""

from collections.abc import Mapping, Sequence
from functools import cache, wraps
from types import MethodType
from typing import Any

from torch import Tensor, nn
from torch.compiler import is_dynamo_compiling

from ..patching.origin import own_attributes
from . import methods, rotations, tower_rotations, tower_tables
from .errors import PatchError
from .pending import DeferredNorm
from .rotations import Function, Rotation
from .tables import TableMaker, Tables
from .tower_rotations import TowerRotation
from .tower_tables import TowerTables

Recipe = tuple[tuple[str | None, tuple[Any, ...]], ...]
"""What a subclass is made from, as plain tuples that a pickle can hold. For a rotary module: the tables of each layer
type (None if there are no types). For an attention module: the rotation of each function that it calls."""
Changes = Mapping[str, tuple[nn.Module, type[nn.Module]]]
"""Modules by name, each with the class that it is to have."""

# The roles of a patched module, by what its recipe holds. Pickles hold these words.
_ROLES: dict[type, str] = {
    Tables: "tables",
    Rotation: "turns",
    TowerTables: "tower tables",
    TowerRotation: "tower rotations",
}
_ENTRY_TYPES = {role: entry_type for entry_type, role in _ROLES.items()}
_STOCK = "_ropekit_stock"


def stock_class(module: nn.Module) -> type[nn.Module]:
    """The class that the module has when it is not patched."""
    stock: type[nn.Module] = vars(type(module)).get(_STOCK, type(module))
    if hasattr(stock, _STOCK):
        raise PatchError(f"{stock.__name__} was derived from a patched class: undo that change first")
    return stock


def is_patched(module: nn.Module) -> bool:
    return stock_class(module) is not type(module)


def called_functions(stock: type[nn.Module]) -> dict[str, Function]:
    """The functions such as `apply_rotary_pos_emb` that the class's methods call, by name."""
    return {name: own for _, method in _rotating(stock) for name, own in methods.rotation_functions(method).items()}


def replacements(stock: type[nn.Module], found: Mapping[Any, Rotation | TowerRotation]) -> dict[str, Function]:
    """A function that runs the fused kernel, for each of `called_functions`."""

    def replacement(own: Function, rotation: Rotation | TowerRotation) -> Function | None:
        if isinstance(rotation, Rotation):
            return rotations.replacement(own, rotation)
        return tower_rotations.replacement(own, rotation)

    return {name: replacement(own, found[name]) or own for name, own in called_functions(stock).items()}


def rotary_subclass(stock: type[nn.Module], tables: Mapping[str | None, Tables]) -> type[nn.Module]:
    """A subclass whose `forward` returns these tables, by layer type."""
    return _subclass(stock, _ROLES[Tables], _recipe(tables))


def tower_rotary_subclass(stock: type[nn.Module], tables: TowerTables) -> type[nn.Module]:
    """A subclass whose `forward` returns these tables for the coordinates of image patches."""
    return _subclass(stock, _ROLES[TowerTables], _recipe({None: tables}))


def attention_subclass(
    stock: type[nn.Module], found: Mapping[str, Rotation | TowerRotation], norms: tuple[str, ...]
) -> type[nn.Module]:
    """A subclass that runs the fused kernel in place of these functions, and of the norms with these names."""
    return _subclass(stock, _ROLES[type(next(iter(found.values())))], _recipe(found), norms)


def attention_body(stock: type[nn.Module], functions: Mapping[str, Function], norms: Sequence[str]) -> dict[str, Any]:
    """The class attributes that make a subclass call `functions`, and put off the norms with these names.

    Only the methods that rotate see a `DeferredNorm`. Everything else finds the norm module under its usual name.
    """
    renamed = {name: f"_ropekit_{name}" for name in norms}
    body = {name: methods.redirect(method, functions, renamed) for name, method in _rotating(stock)}
    return body | {alias: _deferring(name) for name, alias in renamed.items()}


def revive(stock: type[nn.Module], role: str, recipe: Recipe, norms: tuple[str, ...] = ()) -> nn.Module:
    """An empty patched module. Pickles call it, as `ropekit.hf._revive`, so its arguments may only be added to."""
    return object.__new__(_subclass(stock, role, recipe, norms))


revive.__module__, revive.__qualname__ = __name__.rpartition(".")[0], "_revive"


def check_assignable(changes: Changes) -> None:
    for name, (module, cls) in changes.items():
        if type(module) is not cls:
            _check_forward(name, module)


def assign(changes: Changes) -> None:
    """Gives each named module its new class: all of them, or none."""
    check_assignable(changes)
    for module, cls in [(module, cls) for module, cls in changes.values() if type(module) is not cls]:
        bound = {name: value.__name__ for name, value in vars(module).items() if _is_own_method(module, value)}
        module.__class__ = cls
        vars(module).update({name: MethodType(getattr(cls, method), module) for name, method in bound.items()})


def _is_own_method(module: nn.Module, value: Any) -> bool:
    """Whether `value` is a method of the module's class, bound to the module."""
    if not isinstance(value, MethodType) or value.__self__ is not module:
        return False
    return value.__func__ is getattr(type(module), getattr(value, "__name__", ""), None)


def _check_forward(name: str, module: nn.Module) -> None:
    """Refuses a `forward` set on the instance, since it would hide the new class's.

    The one that accelerate sets is allowed: it calls `_old_forward`, which `assign` binds to the new class.
    """
    attributes = vars(module)
    forward = attributes.get("forward")
    if "_hf_hook" in attributes and getattr(forward, "__wrapped__", None) is not None:
        forward = attributes.get("_old_forward", forward)
    if forward is not None and not _is_own_method(module, forward):
        raise PatchError(
            f"{name} has a forward set on the instance, which would hide the change: remove it, and set it again after"
        )


def _rotating(stock: type[nn.Module]) -> tuple[tuple[str, Any], ...]:
    return tuple((name, value) for name, value in own_attributes(stock).items() if methods.rotation_functions(value))


def _recipe(entries: Mapping[Any, tuple[Any, ...]]) -> Recipe:
    return tuple((key, tuple(fields)) for key, fields in entries.items())


def _subclass(stock: Any, role: str, recipe: Recipe, norms: tuple[str, ...] = ()) -> type[nn.Module]:
    # The methods are part of the cache's key, since a program may replace one on the stock class between patches.
    return _cached_subclass(stock, role, recipe, norms, _rotating(stock))


@cache  # Layers and copies share one class, so `torch.compile` compiles it once.
def _cached_subclass(stock: Any, role: str, recipe: Recipe, norms: tuple[str, ...], _: object) -> type[nn.Module]:
    @wraps(stock.__init__)
    def __init__(self: nn.Module, *args: Any, **kwargs: Any) -> None:
        # `type(module)(new_config)` builds a stock module: the recipe was checked against the old config only.
        self.__class__ = stock_class(self)
        stock.__init__(self, *args, **kwargs)

    def __reduce_ex__(self: nn.Module, protocol: int) -> tuple[Any, ...]:
        arguments = (stock, role, recipe, norms) if norms else (stock, role, recipe)
        return revive, arguments, stock.__reduce_ex__(self, 2)[2]

    entry_type = _ENTRY_TYPES[role]
    entries = {key: entry_type(*fields) for key, fields in recipe}
    if entry_type is Tables:
        body = {"forward": _rotary_forward(stock, entries)}
    elif entry_type is TowerTables:
        body = {"forward": _tower_rotary_forward(stock, entries[None])}
    else:
        body = attention_body(stock, replacements(stock, entries), norms)
    body |= {"__module__": stock.__module__, "__qualname__": stock.__qualname__, "__doc__": stock.__doc__}
    return type(stock.__name__, (stock,), {**body, _STOCK: stock, "__init__": __init__, "__reduce_ex__": __reduce_ex__})


def _rotary_forward(stock: Any, by_type: Mapping[str | None, Tables]) -> Any:
    makers = {key: TableMaker(tables) for key, tables in by_type.items()}

    def forward(self: nn.Module, x: Tensor, position_ids: Tensor, layer_type: str | None = None) -> Any:
        maker = makers.get(None if None in makers else layer_type)
        return stock.forward(self, x, position_ids, layer_type) if maker is None else maker(x, position_ids)

    return forward


def _tower_rotary_forward(stock: Any, tables: TowerTables) -> Any:
    def forward(self: nn.Module, x: Tensor, position_ids: Tensor) -> Any:
        was_compared = position_ids.ndim == tables.ids_ndim and position_ids.shape[-1] == len(tables.order)
        return tower_tables.make(tables, x, position_ids) if was_compared else stock.forward(self, x, position_ids)

    return forward


def _deferring(name: str) -> property:
    def norm(self: nn.Module) -> Any:
        module = getattr(self, name)
        return module if is_dynamo_compiling() or module is None else DeferredNorm(module)

    return property(norm)
