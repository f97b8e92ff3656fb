"""The plan: everything about a rotation except its positions, and the text in which exported programs store it."""

from dataclasses import dataclass, field, replace
from functools import lru_cache
from itertools import groupby

from .scalars import integer

POSITION_LIMIT = 2**31
"""Accuracy is promised for positions of a smaller size than this."""

MAX_HEAD_DIM = 65_536
"""Far above any real head. Making the exact frequencies takes time and memory for each pair."""

PAIRINGS = ("half", "adjacent", "half_per_axis")

_VERSION = "ropekit-plan-1"


def check_pairing(pairing: str, name: str = "pairing") -> None:
    if pairing not in PAIRINGS:
        raise ValueError(
            f"{name} must be 'half' or 'adjacent', got {pairing!r}. NeoX style is 'half'; interleaved or GPT-J style "
            "is 'adjacent'. Axial also allows 'half_per_axis'"
        )


@dataclass(eq=False)
class Angles:
    """How a position becomes the cos and sin of each pair. Never changed once made."""

    head_dim: int
    magnitude: float
    """Multiplies cos and sin: the attention factor."""
    frequencies: tuple[float, ...]
    coordinates: int
    """How many coordinates a token has; 0 without axes."""
    axes: tuple[int, ...]
    """The index of each pair's coordinate; empty without axes."""
    pairs: int = field(init=False)
    pairs_by_axis: tuple[int, ...] = field(init=False)
    text: str = field(init=False)

    def __post_init__(self) -> None:
        self.pairs = len(self.frequencies)
        self.pairs_by_axis = tuple(len(list(run)) for _, run in groupby(self.axes))
        frequencies, axes = ",".join(map(repr, self.frequencies)), ",".join(map(str, self.axes))
        self.text = f"{self.head_dim};{self.magnitude!r};{frequencies};{self.coordinates};{axes}"


@dataclass(eq=False)
class Plan:
    """A rotation without its positions. Never changed once made.

    `text` holds all of it. Caches use it as their key and exported programs store it, so every version of its
    format must stay readable.
    """

    pairing: str
    start: int
    """The first feature that rotates."""
    sign: int = 1
    """-1 rotates backward."""
    angles: Angles | None = None
    """None if each call brings its own cos and sin tables."""
    undone: Angles | None = None
    """An earlier rotation, which is undone in the same pass."""
    only_axis: int | None = None
    """If given, only the pairs of this coordinate rotate."""
    text: str = field(init=False)

    def __post_init__(self) -> None:
        check_pairing(self.pairing)
        if self.pairing == "half_per_axis" and self.angles is None:
            raise ValueError("pairing must be 'half' or 'adjacent' with tables: 'half_per_axis' needs a Rope's axes")
        # Plain string formatting, because `torch.compile` traces this.
        self.text = f"{_VERSION};{self.pairing};{self.start};{self.sign}"
        for angles in (self.angles, self.undone):
            if angles is not None:
                self.text += f";{angles.text}"
        if self.only_axis is not None:
            self.text += f";{self.only_axis}"

    def blocks(self, pairs: int) -> tuple[int, ...]:
        """The number of pairs in each block of features that is paired by itself."""
        if self.pairing == "half_per_axis" and self.angles is not None:
            return self.angles.pairs_by_axis
        return (pairs,) if pairs else ()


@lru_cache(maxsize=256)
def parse(text: str) -> Plan:
    version, *fields = text.split(";")
    if version != _VERSION:
        raise ValueError(f"plan has the format {version[:40]!r}, but this ropekit reads {_VERSION!r}: upgrade ropekit")
    pairing, start, sign, *more = fields
    only_axis = int(more.pop()) if len(more) % 5 else None
    angles, undone = (_parse_angles(*more[i : i + 5]) if len(more) > i else None for i in (0, 5))
    return Plan(pairing, integer("the plan's start", int(start)), int(sign), angles, undone, only_axis)


def _parse_angles(head_dim: str, magnitude: str, frequencies: str, coordinates: str, axes: str) -> Angles:
    angles = Angles(
        int(head_dim),
        float(magnitude),
        tuple(float(f) for f in frequencies.split(",") if f),
        int(coordinates),
        tuple(int(axis) for axis in axes.split(",") if axis),
    )
    # Kernels index by the axes.
    if len(angles.axes) not in (0, angles.pairs) or not all(0 <= axis < angles.coordinates for axis in angles.axes):
        raise ValueError(f"the plan must give each pair one of its {coordinates} coordinates, got {angles.axes}")
    return angles


@lru_cache(maxsize=256)
def transposed(text: str) -> Plan:
    """The plan of the backward pass: the other direction, at the same magnitude."""
    plan = parse(text)
    return replace(plan, sign=-plan.sign)
