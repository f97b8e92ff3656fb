"""A module is patched by giving it a subclass of its own class, under the same name.

Its attributes, weights and buffers stay as they are, so checkpoints do too, and undoing it is one assignment.
"""

from functools import cache
from types import MethodType
from typing import Any

from torch import Tensor, nn

from . import methods
from .errors import PatchError
from .tables import Source, Tables
from .turns import Turn, stand_in

Recipe = tuple[tuple[str | None, tuple[Any, ...]], ...]
"""The `Tables` of each layer type (None if there are no types), or the `Turn` of each function's name."""

_STOCK = "_ropekit_stock"


def stock_class(module: nn.Module) -> type[nn.Module]:
    stock: type[nn.Module] = vars(type(module)).get(_STOCK, type(module))
    if hasattr(stock, _STOCK):
        raise PatchError(f"{stock.__name__} was derived from a patched class: undo that change first")
    return stock


def own_methods(cls: type) -> dict[str, Any]:
    """The attributes that instances see, apart from those of `nn.Module`."""
    return {
        name: value for base in cls.__mro__[::-1] if base not in nn.Module.__mro__ for name, value in vars(base).items()
    }


def subclass(stock: Any, role: str, recipe: Recipe) -> type[nn.Module]:
    """`role` is `tables` for a rotary module, `turns` for one that rotates."""
    plain = tuple((key, tuple(fields)) for key, fields in recipe)
    rotating = tuple((name, method) for name, method in own_methods(stock).items() if methods.rotations(method))
    return _subclass(stock, role, plain, rotating)


def revive(stock: type[nn.Module], role: str, recipe: Recipe) -> nn.Module:
    """An empty patched module. Pickles call it, as `ropekit.hf._revive`, so its arguments may only be added to."""
    return object.__new__(subclass(stock, role, recipe))


revive.__module__, revive.__qualname__ = __name__.rpartition(".")[0], "_revive"


def assign(changes: dict[str, tuple[nn.Module, type[nn.Module]]]) -> None:
    """Gives each named module its new class: all of them, or none."""
    changes = {name: (module, cls) for name, (module, cls) in changes.items() if type(module) is not cls}
    for name, (module, _) in changes.items():
        _check_forward(name, module)
    for module, cls in changes.values():
        bound = {name: value.__name__ for name, value in vars(module).items() if _is_own_method(module, value)}
        module.__class__ = cls
        vars(module).update({name: MethodType(getattr(cls, method), module) for name, method in bound.items()})


def _is_own_method(module: nn.Module, value: Any) -> bool:
    if not isinstance(value, MethodType) or value.__self__ is not module:
        return False
    return value.__func__ is getattr(type(module), getattr(value, "__name__", ""), None)


def _check_forward(name: str, module: nn.Module) -> None:
    """An instance's `forward` hides that of its class. accelerate's calls `_old_forward`, which can be bound anew."""
    attributes = vars(module)
    forward = attributes.get("forward")
    if "_hf_hook" in attributes and getattr(forward, "__wrapped__", None) is not None:
        forward = attributes.get("_old_forward", forward)
    if forward is not None and not _is_own_method(module, forward):
        raise PatchError(
            f"{name} has a forward set on the instance, which would hide the change: remove it, and set it again after"
        )


@cache  # Layers and copies share a class, and so what `torch.compile` has made of it.
def _subclass(stock: Any, role: str, recipe: Recipe, rotating: tuple[tuple[str, Any], ...]) -> type[nn.Module]:
    def __reduce_ex__(self: nn.Module, protocol: int) -> tuple[Any, ...]:
        return revive, (stock, role, recipe), stock.__reduce_ex__(self, 2)[2]

    if role == "tables":
        body = {"forward": _tables_forward(stock, recipe)}
    else:
        turns = {key: Turn(*fields) for key, fields in recipe}
        body = {name: _redirected(method, turns) for name, method in rotating}
    names = {"__module__": stock.__module__, "__qualname__": stock.__qualname__, "__doc__": stock.__doc__}
    return type(stock.__name__, (stock,), {**body, **names, _STOCK: stock, "__reduce_ex__": __reduce_ex__})


def _tables_forward(stock: Any, recipe: Recipe) -> Any:
    sources = {key: Source(Tables(*fields)) for key, fields in recipe}

    def forward(self: nn.Module, x: Tensor, position_ids: Tensor, layer_type: str | None = None) -> Any:
        source = sources.get(None if None in sources else layer_type)
        return stock.forward(self, x, position_ids, layer_type) if source is None else source(x, position_ids)

    return forward


def _redirected(method: Any, turns: dict[str | None, Turn]) -> Any:
    called = methods.rotations(method)
    return methods.redirect(method, {name: stand_in(own, turns[name]) or own for name, own in called.items()})
