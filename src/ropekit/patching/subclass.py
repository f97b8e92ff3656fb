"""Tells a patched module from a stock one."""

from typing import Any

from .report import PatchError

_STOCK = "_ropekit_stock"


def stock_class(thing: object) -> Any:
    """The class that a module has when it is not patched."""
    stock = vars(type(thing)).get(_STOCK, type(thing))
    if hasattr(stock, _STOCK):
        raise PatchError(f"{stock.__name__} was derived from a patched class: undo that change first")
    return stock


def is_patched(thing: object) -> bool:
    return stock_class(thing) is not type(thing)
