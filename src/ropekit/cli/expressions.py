"""Reads a scaling or axes as it is typed in Python, such as `Llama3(8, 8192)`, without running anything."""

import ast
from types import ModuleType
from typing import Any

from .terminal import CommandError


def parse(option: str, text: str, module: ModuleType, example: str) -> Any:
    """One of the classes of `module`, called with numbers, tuples and others of them; or None."""
    classes = {name: getattr(module, name) for name in module.__all__ if name != "Scaling"}
    hint = f'Write None, or one of {", ".join(classes)} as in Python: {option} "{example}"'

    def value(node: ast.expr) -> Any:
        if isinstance(node, ast.Tuple | ast.List):
            return tuple(map(value, node.elts))
        if not isinstance(node, ast.Call):
            return ast.literal_eval(node)
        if (name := ast.unparse(node.func)) not in classes:
            raise CommandError(f"{option}: {name[:60]} is not known. {hint}")
        arguments, keywords = [*map(value, node.args)], {str(word.arg): value(word.value) for word in node.keywords}
        try:
            return classes[name](*arguments, **keywords)
        except (ValueError, TypeError) as error:
            raise CommandError(f"{option}: {error}") from error

    if text.strip().lower() == "none":
        return None
    try:
        if isinstance(call := ast.parse(text.strip(), mode="eval").body, ast.Call):
            return value(call)
    except (SyntaxError, ValueError, TypeError, RecursionError, MemoryError):
        pass
    raise CommandError(f"{option}: cannot read {text[:60]!r}. {hint}")
