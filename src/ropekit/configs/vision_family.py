"""The fields of a row in the tables of vision towers and of diffusion transformers, and the rules that rows name."""

from collections.abc import Callable
from dataclasses import dataclass

from ..axes import Axes, Axial
from ..scaling import Scaling
from .description import Coordinates
from .family import Family
from .keys import Keys, Value
from .parameters import BASE, SECTIONS

Pairs = tuple[int, ...]
Split = Callable[[Keys, int], Pairs]
"""How many pairs each axis rotates, from the config and `head_dim`."""
AxisScaling = Callable[[Keys, float, Pairs], Scaling | None]
"""How the frequencies differ from the usual ones, from the config, the base and the pairs of each axis."""


def equal_shares(config: Keys, head_dim: int) -> Pairs:
    """Half of the head for each of two axes."""
    return (whole_pairs(config, head_dim, 4),) * 2


def whole_pairs(config: Keys, head_dim: int, divisor: int) -> int:
    if head_dim % divisor:
        raise Value(config.origin, config.spell("head_dim"), head_dim).error(
            f", but this family's axes need a multiple of {divisor}"
        )
    return head_dim // divisor


@dataclass(frozen=True, kw_only=True)
class VisionFamily(Family):
    """A vision model's row.

    Of a text family's fields it uses `pairing`, `defaults`, `sizes`, `names`, `other_keys`, `kinds`, `guards` and
    `refusal`.
    """

    coordinates: Coordinates | None = None
    split: Split = equal_shares
    layout: type[Axes] | None = Axial
    """None for a model that counts its tokens in one sequence, as text models do."""
    axis_scaling: AxisScaling | None = None
    fixed_base: bool = False
    """The base is a constant in the model's code, which no key changes."""

    def known_keys(self) -> set[str]:
        base = () if self.fixed_base else (*self.names.get(BASE, (BASE,)), *SECTIONS)
        named = (key for keys in self.names.values() for key in keys)
        return {*base, *named, *self.other_keys, *(guard.key for guard in self.guards)}
