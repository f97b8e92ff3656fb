"""Finds the rotation functions that a method calls, and copies the method so that it calls others.

A copy runs the same bytecode against its own copy of the globals, so the model's Python module stays as it is.
"""

import dis
import re
from collections.abc import Callable, Iterator, Mapping
from functools import cache, update_wrapper
from itertools import pairwise
from types import CellType, CodeType, FunctionType
from typing import Any

from ..patching.origin import contents, wrapped_functions

_ROTATION_NAME = re.compile(r"(vision)?_?apply_\w*(rotary|rope)")


def rotation_functions(method: Any) -> dict[str, Callable[..., Any]]:
    """The global functions such as `apply_rotary_pos_emb` that `method` calls, even from under decorators."""
    return {
        name: function.__globals__[name]
        for function in wrapped_functions(method)
        for code in _nested_code(function.__code__)
        for name in code.co_names
        if _ROTATION_NAME.match(name) and callable(function.__globals__.get(name))
    }


def unpacks_tables(method: Any) -> bool:
    """Whether `method` has a variable named `cos`: a sign that it uses the tables itself."""
    return any(
        "cos" in (*function.__code__.co_varnames, *function.__code__.co_cellvars)
        for function in wrapped_functions(method)
    )


def redirect(method: Any, replacements: Mapping[str, Callable[..., Any]], renamed: Mapping[str, str]) -> Any:
    """A copy of `method` that sees `replacements` in place of its globals of those names.

    Where the method reads `self.name`, the copy reads the attribute `renamed[name]`. Its decorators are copied too,
    since their closures hold the original.
    """
    if not isinstance(method, FunctionType) or not rotation_functions(method):
        return method

    def redirect_cell(cell: CellType) -> CellType:
        held = contents(cell)
        copy = held if held is method else redirect(held, replacements, renamed)
        return cell if copy is held else CellType(copy)

    code = method.__code__
    names = tuple(
        renamed[name] if name in renamed and name in _read_from_self(code) else name for name in code.co_names
    )
    # `__name__` is left out, or `torch.compile` would look the globals up in the original module.
    scope = {name: replacements.get(name, value) for name, value in method.__globals__.items() if name != "__name__"}
    cells = tuple(map(redirect_cell, method.__closure__ or ()))
    copy = FunctionType(code.replace(co_names=names), scope, method.__name__, method.__defaults__, cells)
    copy.__kwdefaults__ = method.__kwdefaults__
    return update_wrapper(copy, method)


@cache
def _read_from_self(code: CodeType) -> set[str]:
    """The names that the code uses only as in `self.name`. All uses of a name share one entry in `co_names`."""
    others = set()
    for before, step in pairwise(step for step in dis.get_instructions(code) if step.opname != "EXTENDED_ARG"):
        # From Python 3.13, one instruction may name two variables. The last one ends on top of the stack.
        loaded = before.argval[-1:] if isinstance(before.argval, tuple) else (before.argval,)
        if step.opcode in dis.hasname and (step.opname not in ("LOAD_ATTR", "LOAD_METHOD") or loaded != ("self",)):
            others.add(step.argval)
    return set(code.co_names) - others


def _nested_code(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _nested_code(constant)
