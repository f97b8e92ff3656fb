"""A `Rope`'s parts in few words."""

import re

from ..diagnosis.text import ranges
from ..rope import Rope
from .model import width

_LONG_TUPLE = re.compile(r"\((?:[^(),=]+, ){4,}[^(),=]+\)")


def layers(indices: list[int]) -> str:
    return f"layer{'s' if indices[1:] else ''} {ranges(indices)}"


def rotated(rope: Rope) -> str:
    return f"features {rope.rotary_start}-{rope.rotary_start + width(rope) - 1} of {rope.head_dim}"


def brief(value: object) -> str:
    """A scaling or axes, without the values that it holds for each pair."""
    return "none" if value is None else _LONG_TUPLE.sub("(...)", repr(value))


def amount(value: float) -> str:
    return f"{value:,.0f}" if 1000 <= value < 1e15 else f"{value:.3g}"
