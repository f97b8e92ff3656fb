"""Finds the rotation functions that a method calls, and copies the method so that it calls others.

A copy runs the same bytecode against its own copy of the globals, so the model's Python module stays as it is.
"""

import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from functools import update_wrapper
from types import CellType, CodeType, FunctionType
from typing import Any

_ROTATION = re.compile(r"_?apply_\w*(rotary|rope)")


def rotations(method: Any) -> dict[str, Callable[..., Any]]:
    """The global rotation functions that `method` calls, under any decorators."""
    return {
        name: function.__globals__[name]
        for function in _layers(method)
        for code in _codes(function.__code__)
        for name in code.co_names
        if _ROTATION.match(name) and callable(function.__globals__.get(name))
    }


def unpacks_tables(method: Any) -> bool:
    return any(
        "cos" in (*function.__code__.co_varnames, *function.__code__.co_cellvars) for function in _layers(method)
    )


def redirect(method: Any, stand_ins: Mapping[str, Callable[..., Any]]) -> Any:
    """`method` with those globals replaced. Its decorators are copied too, since their closures hold it."""
    if not isinstance(method, FunctionType) or not rotations(method):
        return method
    cells = tuple(_redirect_cell(cell, method, stand_ins) for cell in method.__closure__ or ())
    # Given a `__name__`, `torch.compile` would look the globals up in the module of that name.
    scope = {name: stand_ins.get(name, value) for name, value in method.__globals__.items() if name != "__name__"}
    copy = FunctionType(method.__code__.replace(), scope, method.__name__, method.__defaults__, cells)
    copy.__kwdefaults__ = method.__kwdefaults__
    return update_wrapper(copy, method)


def _redirect_cell(cell: CellType, owner: FunctionType, stand_ins: Mapping[str, Callable[..., Any]]) -> CellType:
    held = _held(cell)
    copy = held if held is owner else redirect(held, stand_ins)
    return cell if copy is held else CellType(copy)


def _held(cell: CellType) -> Any:
    with suppress(ValueError):  # an empty cell
        return cell.cell_contents


def _layers(method: Any) -> list[FunctionType]:
    """A method's decorators and its body."""
    found = [method] if isinstance(method, FunctionType) else []
    for function in found:
        for held in map(_held, function.__closure__ or ()):
            if isinstance(held, FunctionType) and held not in found:
                found.append(held)
    return found


def _codes(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _codes(constant)
