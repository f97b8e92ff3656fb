"""Patches a module by giving it a subclass of its own ("stock") class, under the same name.

Its attributes, weights and buffers stay as they are, so checkpoints do too, and undoing it is one assignment.
"""

from collections.abc import Mapping
from functools import cache, wraps
from types import MethodType
from typing import Any

from torch import Tensor, nn

from . import methods
from .errors import PatchError
from .rotations import Rotation, replacement
from .tables import TableMaker, Tables

Recipe = tuple[tuple[str | None, tuple[Any, ...]], ...]
"""What a subclass is made from, as plain tuples that a pickle can hold. For a rotary module: the `Tables` of each
layer type (None if there are no types). For an attention module: the `Rotation` of each function that it calls."""

# The two roles of a patched module. Pickles hold these words.
_ROTARY, _ATTENTION = "tables", "turns"
_STOCK = "_ropekit_stock"


def stock_class(module: nn.Module) -> type[nn.Module]:
    """The class that the module has when it is not patched."""
    stock: type[nn.Module] = vars(type(module)).get(_STOCK, type(module))
    if hasattr(stock, _STOCK):
        raise PatchError(f"{stock.__name__} was derived from a patched class: undo that change first")
    return stock


def is_patched(module: nn.Module) -> bool:
    return stock_class(module) is not type(module)


def is_from_transformers(cls: Any) -> bool:
    """Whether transformers ships this class, and nobody has put a `forward` of their own on it."""
    own_packages = {"transformers", "torch", "kernels"}  # transformers uses decorators from the other two
    return cls.__module__.startswith("transformers.") and methods.packages(cls.forward) <= own_packages


def own_bases(cls: type) -> list[type]:
    """The class and its bases, nearest first, apart from `nn.Module`."""
    return [base for base in cls.__mro__ if base not in nn.Module.__mro__]


def own_attributes(cls: type) -> dict[str, Any]:
    """The class attributes that instances see, apart from those of `nn.Module`."""
    return {name: value for base in reversed(own_bases(cls)) for name, value in vars(base).items()}


def rotary_subclass(stock: type[nn.Module], tables: Mapping[str | None, Tables]) -> type[nn.Module]:
    """A subclass whose `forward` returns these tables, by layer type."""
    return _subclass(stock, _ROTARY, tuple((key, tuple(fields)) for key, fields in tables.items()))


def attention_subclass(stock: type[nn.Module], rotations: Mapping[str, Rotation]) -> type[nn.Module]:
    """A subclass whose methods call the fused kernel in place of the functions with these names."""
    return _subclass(stock, _ATTENTION, tuple((key, tuple(fields)) for key, fields in rotations.items()))


def revive(stock: type[nn.Module], role: str, recipe: Recipe) -> nn.Module:
    """An empty patched module. Pickles call it, as `ropekit.hf._revive`, so its arguments may only be added to."""
    return object.__new__(_subclass(stock, role, recipe))


revive.__module__, revive.__qualname__ = __name__.rpartition(".")[0], "_revive"


def assign(changes: Mapping[str, tuple[nn.Module, type[nn.Module]]]) -> None:
    """Gives each named module its new class: all of them, or none."""
    changes = {name: (module, cls) for name, (module, cls) in changes.items() if type(module) is not cls}
    for name, (module, _) in changes.items():
        _check_forward(name, module)
    for module, cls in changes.values():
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


def _subclass(stock: Any, role: str, recipe: Recipe) -> type[nn.Module]:
    # The methods are part of the cache's key, since a program may replace one on the stock class between patches.
    rotating = tuple(
        (name, value) for name, value in own_attributes(stock).items() if methods.rotation_functions(value)
    )
    return _cached_subclass(stock, role, recipe, rotating)


@cache  # Layers and copies share one class, so `torch.compile` compiles it once.
def _cached_subclass(stock: Any, role: str, recipe: Recipe, rotating: tuple[tuple[str, Any], ...]) -> type[nn.Module]:
    @wraps(stock.__init__)
    def __init__(self: nn.Module, *args: Any, **kwargs: Any) -> None:
        # `type(module)(new_config)` builds a stock module: the recipe was checked against the old config only.
        self.__class__ = stock_class(self)
        stock.__init__(self, *args, **kwargs)

    def __reduce_ex__(self: nn.Module, protocol: int) -> tuple[Any, ...]:
        return revive, (stock, role, recipe), stock.__reduce_ex__(self, 2)[2]

    if role == _ROTARY:
        body = {"forward": _rotary_forward(stock, recipe)}
    else:
        rotations = {key: Rotation(*fields) for key, fields in recipe}
        body = {name: _redirected(method, rotations) for name, method in rotating}
    body |= {"__module__": stock.__module__, "__qualname__": stock.__qualname__, "__doc__": stock.__doc__}
    return type(stock.__name__, (stock,), {**body, _STOCK: stock, "__init__": __init__, "__reduce_ex__": __reduce_ex__})


def _rotary_forward(stock: Any, recipe: Recipe) -> Any:
    makers = {key: TableMaker(Tables(*fields)) for key, fields in recipe}

    def forward(self: nn.Module, x: Tensor, position_ids: Tensor, layer_type: str | None = None) -> Any:
        maker = makers.get(None if None in makers else layer_type)
        return stock.forward(self, x, position_ids, layer_type) if maker is None else maker(x, position_ids)

    return forward


def _redirected(method: Any, rotations: Mapping[str | None, Rotation]) -> Any:
    called = methods.rotation_functions(method)
    return methods.redirect(method, {name: replacement(own, rotations[name]) or own for name, own in called.items()})
