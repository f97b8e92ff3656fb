"""Finds the rotation functions that a method calls, and copies the method so that it calls others.

A copy runs the same bytecode against its own copy of the globals, so the model's Python module stays as it is.
"""

import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from functools import update_wrapper
from types import CellType, CodeType, FunctionType
from typing import Any

_ROTATION_NAME = re.compile(r"_?apply_\w*(rotary|rope)")


def rotation_functions(method: Any) -> dict[str, Callable[..., Any]]:
    """The global functions such as `apply_rotary_pos_emb` that `method` calls, even from under decorators."""
    return {
        name: function.__globals__[name]
        for function in _wrapped_functions(method)
        for code in _nested_code(function.__code__)
        for name in code.co_names
        if _ROTATION_NAME.match(name) and callable(function.__globals__.get(name))
    }


def unpacks_tables(method: Any) -> bool:
    """Whether `method` has a variable named `cos`: a sign that it uses the tables itself."""
    return any(
        "cos" in (*function.__code__.co_varnames, *function.__code__.co_cellvars)
        for function in _wrapped_functions(method)
    )


def packages(method: Any) -> set[str]:
    """The top-level packages that hold the code of `method` and of its decorators."""
    return {function.__globals__.get("__name__", "").partition(".")[0] for function in _wrapped_functions(method)}


def redirect(method: Any, replacements: Mapping[str, Callable[..., Any]]) -> Any:
    """A copy of `method` that sees `replacements` in place of its globals of those names.

    Its decorators are copied too, since their closures hold the original.
    """
    if not isinstance(method, FunctionType) or not rotation_functions(method):
        return method
    cells = tuple(_redirect_cell(cell, method, replacements) for cell in method.__closure__ or ())
    # `__name__` is left out, or `torch.compile` would look the globals up in the original module.
    scope = {name: replacements.get(name, value) for name, value in method.__globals__.items() if name != "__name__"}
    copy = FunctionType(method.__code__.replace(), scope, method.__name__, method.__defaults__, cells)
    copy.__kwdefaults__ = method.__kwdefaults__
    return update_wrapper(copy, method)


def _redirect_cell(cell: CellType, owner: FunctionType, replacements: Mapping[str, Callable[..., Any]]) -> CellType:
    held = _contents(cell)
    copy = held if held is owner else redirect(held, replacements)
    return cell if copy is held else CellType(copy)


def _contents(cell: CellType) -> Any:
    with suppress(ValueError):  # an empty cell
        return cell.cell_contents


def _wrapped_functions(method: Any) -> list[FunctionType]:
    """The functions that make up a method: the wrappers that its decorators made, and its body."""
    found = [method] if isinstance(method, FunctionType) else []
    for function in found:
        for held in map(_contents, function.__closure__ or ()):
            if isinstance(held, FunctionType) and held not in found:
                found.append(held)
    return found


def _nested_code(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _nested_code(constant)
