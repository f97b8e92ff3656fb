"""How anything is patched: it gets a subclass of its own ("stock") class, under the same name.

Its attributes, weights and buffers stay as they are, so checkpoints do too, and undoing it is one assignment. The
subclass holds only for the code that it was compared with, so this module also tells whose code a class runs, and
whether any of it has been replaced since.
"""

import copy
import sys
import warnings
from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import wraps
from types import CellType, FunctionType, MethodType
from typing import Any

from torch import nn

from .report import PatchError

Changes = Mapping[str, tuple[Any, type]]
"""Modules by name, each with the class that it is to have."""
Code = tuple[tuple[Any, str, Any], ...]
"""`(owner, name, value)` for each method of a class, and for each global that those methods use."""

_STOCK = "_ropekit_stock"
# transformers and diffusers use decorators from these packages.
_DECORATORS = {"torch", "kernels"}


def subclass(stock: Any, body: Mapping[str, Any], package: str, *recipe: Any) -> type:
    """A patched class with these attributes. Its instances are unpickled by the package's `_revive(stock, *recipe)`."""

    @wraps(stock.__init__)
    def __init__(self: Any, *args: Any, **kwargs: Any) -> None:
        # `type(module)(new_config)` builds a stock module: the patch was checked against the old config only.
        self.__class__ = stock_class(self)
        stock.__init__(self, *args, **kwargs)

    def __reduce_ex__(self: Any, protocol: int) -> tuple[Any, ...]:
        return sys.modules[package]._revive, (stock, *recipe), stock.__reduce_ex__(self, 2)[2]

    def __deepcopy__(self: Any, memo: dict[int, Any]) -> Any:  # unlike a pickle, a copy needs no new check
        twin = memo[id(self)] = object.__new__(type(self))
        vars(twin).update(copy.deepcopy(stock.__reduce_ex__(self, 2)[2] or {}, memo))
        return twin

    shared = {"__init__": __init__, "__reduce_ex__": __reduce_ex__, "__deepcopy__": __deepcopy__, _STOCK: stock}
    names = {"__module__": stock.__module__, "__qualname__": stock.__qualname__, "__doc__": stock.__doc__}
    return type(stock.__name__, (stock,), {**shared, **names, **body})


def revived(stock: Any, patched_class: Callable[[nn.Module], type | None]) -> Any:
    """An empty module that is patched anew once a pickle has filled it, since its library may have changed."""

    def __setstate__(self: Any, state: dict[str, Any]) -> None:
        self.__class__ = stock
        self.__setstate__(state)
        try:
            _set_class(self, patched_class(self) or stock)
        except PatchError as error:
            warnings.warn(f"a {stock.__name__} was loaded without its ropekit patch, since {error}", stacklevel=2)

    return object.__new__(type(stock.__name__, (stock,), {"__setstate__": __setstate__}))


def stock_class(thing: object) -> Any:
    """The class that a module has when it is not patched."""
    stock = vars(type(thing)).get(_STOCK, type(thing))
    if hasattr(stock, _STOCK):
        raise PatchError(f"{stock.__name__} was derived from a patched class: undo that change first")
    return stock


def is_patched(thing: object) -> bool:
    return stock_class(thing) is not type(thing)


def assign(changes: Changes) -> None:
    """Gives each named module its new class: all of them, or none."""
    check_assignable(changes)
    for module, cls in changes.values():
        if type(module) is not cls:
            _set_class(module, cls)


def check_assignable(changes: Changes) -> None:
    """Refuses a `forward` set on the instance, since it would hide the new class's.

    The one that accelerate sets is allowed: it calls `_old_forward`, which `assign` binds to the new class.
    """
    for name, (module, cls) in changes.items():
        forward = vars(module).get("forward")
        if "_hf_hook" in vars(module) and getattr(forward, "__wrapped__", None) is not None:
            forward = vars(module).get("_old_forward", forward)
        if type(module) is not cls and forward is not None and not _is_own_method(module, forward):
            raise PatchError(
                f"{name} has a forward set on the instance, which would hide the change: "
                "remove it, and set it again after"
            )


def _set_class(module: Any, cls: type) -> None:
    bound = {name: value.__name__ for name, value in vars(module).items() if _is_own_method(module, value)}
    module.__class__ = cls
    vars(module).update({name: MethodType(getattr(cls, method), module) for name, method in bound.items()})


def _is_own_method(module: Any, value: Any) -> bool:
    """Whether `value` is a method of the module's class, bound to the module."""
    if not isinstance(value, MethodType) or value.__self__ is not module:
        return False
    return value.__func__ is getattr(type(module), getattr(value, "__name__", ""), None)


def only_model(model: Any, base: type, expected: str) -> Any:
    """The outermost instance of `base` in `model`, which may be a wrapper such as PEFT's or `torch.compile`'s.

    `expected` starts the error's message if there is not just one.
    """
    modules = model.modules() if isinstance(model, nn.Module) else ()
    found: list[Any] = [module for module in modules if isinstance(module, base)]
    if not found or not set(found) <= set(found[0].modules()):
        raise TypeError(f"{expected}, or a module that holds exactly one; got {type(model).__name__}")
    return found[0]


# Whose code a class runs.


def is_from(library: str, cls: type) -> bool:
    """Whether the library ships this class, and nobody has replaced one of its methods."""
    return cls.__module__.startswith(f"{library}.") and not any(outsider(library, m) for m in methods(cls).values())


def is_stock(cls: type) -> bool:
    """Whether this is an unchanged class of `torch.nn`, transformers or diffusers."""
    is_in_torch = getattr(nn, cls.__name__, None) is cls and is_from("torch", cls)
    return is_in_torch or is_from("transformers", cls) or is_from("diffusers", cls)


def outsider(library: str, function: Any) -> str | None:
    """The Python module of any code in a function or in its decorators that is not the library's."""
    homes = [each.__globals__.get("__name__", "") for each in wrapped_functions(function)] or [
        type(function).__module__
    ]
    return next((home for home in homes if home.partition(".")[0] not in (library, *_DECORATORS)), None)


def methods(cls: type) -> dict[str, FunctionType]:
    """The methods that instances see, apart from those of `nn.Module`."""
    bases = [base for base in reversed(cls.__mro__) if base not in nn.Module.__mro__]
    attributes = {name: value for base in bases for name, value in vars(base).items()}
    return {name: value for name, value in attributes.items() if isinstance(value, FunctionType)}


def wrapped_functions(function: Any) -> list[FunctionType]:
    """The functions that make up one: the wrappers that its decorators made, and then its body."""
    if isinstance(function, nn.Module):  # with the `kernels` package, transformers wraps functions in modules
        function = type(function).forward
    found = [function] if isinstance(function, FunctionType) else []
    for each in found:
        for held in map(contents, each.__closure__ or ()):
            if isinstance(held, FunctionType) and held not in found:
                found.append(held)
    return found


def contents(cell: CellType) -> Any:
    """What a closure's cell holds, or None if it is empty."""
    with suppress(ValueError):
        return cell.cell_contents


def code_of(cls: type) -> Code:
    """What the class's calls run now, as far as it lies in the files that define the class."""
    files = {id(vars(file)): file for base in cls.__mro__ if (file := sys.modules.get(base.__module__))}
    found: list[tuple[Any, str, Any]] = [
        (cls, name, method) for name, method in methods(cls).items() if name not in ("__init__", "extra_repr")
    ]
    for _, _, value in found:
        for function in wrapped_functions(value):
            file = files.get(id(function.__globals__))
            for name in function.__code__.co_names if file else ():
                if callable(used := function.__globals__.get(name)) and (file, name, used) not in found:
                    found.append((file, name, used))
    return tuple(found)


def is_unchanged(code: Code) -> bool:
    """Whether nothing has been replaced. Liger's RoPE does not count: it is the same rotation by another kernel."""
    for owner, name, value in code:
        now = getattr(owner, name, None)
        if now is not value and getattr(now, "__module__", None) != "liger_kernel.transformers.rope":
            return False
    return True
