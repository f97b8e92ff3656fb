"""Short descriptions of a `Rope`'s parts, for `show` and `diff`."""

import re

from ..diagnosis.text import ranges
from ..rope import Rope
from .model import rotary_dim

_LONG_TUPLE = re.compile(r"\((?:[^(),=]+, ){4,}[^(),=]+\)")


def layers(indices: list[int]) -> str:
    return f"layer{'s' if indices[1:] else ''} {ranges(indices)}"


def rotated(rope: Rope) -> str:
    return f"features {rope.rotary_start}-{rope.rotary_start + rotary_dim(rope) - 1} of {rope.head_dim}"


def brief(value: object) -> str:
    """A scaling or axes, without the values that it holds for each pair."""
    return "none" if value is None else _LONG_TUPLE.sub("(...)", repr(value))


def amount(value: float) -> str:
    """A wavelength, as 6.28 or 20,473,564."""
    return f"{value:,.0f}" if 1000 <= value < 1e15 else f"{value:.3g}"
