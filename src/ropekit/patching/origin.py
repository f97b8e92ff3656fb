"""Tells whose code a class runs: a library's own, or a user's."""

from contextlib import suppress
from types import CellType, FunctionType
from typing import Any

from torch import nn

# transformers and diffusers use decorators from these packages.
_DECORATORS = {"torch", "kernels"}


def is_from(library: str, cls: type) -> bool:
    """Whether the library ships this class, and nobody has replaced one of its methods."""
    return cls.__module__.startswith(f"{library}.") and all(runs_only(library, m) for m in own_attributes(cls).values())


def runs_only(library: str, method: Any) -> bool:
    """Whether the code of a method, and that of its decorators, is the library's."""
    packages = {function.__globals__.get("__name__", "").partition(".")[0] for function in wrapped_functions(method)}
    return packages <= {library, *_DECORATORS}


def is_stock(cls: type) -> bool:
    """Whether this is an unchanged class of `torch.nn`, transformers or diffusers."""
    is_in_torch = getattr(nn, cls.__name__, None) is cls and is_from("torch", cls)
    return is_in_torch or is_from("transformers", cls) or is_from("diffusers", cls)


def own_bases(cls: type) -> list[type]:
    """The class and its bases, nearest first, apart from `nn.Module` and `object`."""
    return [base for base in cls.__mro__ if base not in nn.Module.__mro__]


def own_attributes(cls: type) -> dict[str, Any]:
    """The class attributes that instances see, apart from those of `nn.Module` and `object`."""
    return {name: value for base in reversed(own_bases(cls)) for name, value in vars(base).items()}


def wrapped_functions(method: Any) -> list[FunctionType]:
    """The functions that make up a method: the wrappers that its decorators made, and its body."""
    found = [method] if isinstance(method, FunctionType) else []
    for function in found:
        for held in map(contents, function.__closure__ or ()):
            if isinstance(held, FunctionType) and held not in found:
                found.append(held)
    return found


def contents(cell: CellType) -> Any:
    """What a closure's cell holds, or None if it is empty."""
    with suppress(ValueError):
        return cell.cell_contents
