"""A source as the commands see it: a `Rope` for each layer."""

import math
from collections.abc import Hashable, Iterable
from dataclasses import dataclass
from typing import TypeVar

import numpy as np
from numpy.typing import NDArray

from ..configs import describe
from ..configs.description import Description
from ..rope import Rope
from .terminal import CommandError

K = TypeVar("K", bound=Hashable)


@dataclass(frozen=True)
class Kind:
    """The layers that share a name and a `Rope`."""

    name: str
    layers: list[int]
    rope: Rope


@dataclass(frozen=True)
class Model:
    source: str
    description: Description
    ropes: tuple[Rope, ...]

    def kinds(self) -> list[Kind]:
        keys = zip(self.description.kinds, self.ropes, strict=True)
        return [Kind(name, layers, rope) for (name, rope), layers in grouped(keys).items()]

    def length(self, asked: int | None) -> int | None:
        """The length of sequence that figures are given for."""
        return asked or self.description.max_length or self.description.trained_length


def load(source: str, pairing: str | None = None) -> Model:
    try:
        description = describe(source, {"pairing": pairing} if pairing else None)
    except (ValueError, OSError, ImportError) as error:
        raise CommandError(_for_the_shell(str(error))) from error
    try:
        ropes = {layer: Rope(**vars(layer)) for layer in set(description.layers)}
    except ValueError as error:
        raise CommandError(f"{description.origin}: its base and scaling make no valid RoPE: {error}") from error
    return Model(source, description, tuple(ropes[layer] for layer in description.layers))


def _for_the_shell(message: str) -> str:
    return message.replace("pairing='half' or pairing='adjacent'", "--pairing half or --pairing adjacent")


def grouped(keys: Iterable[K]) -> dict[K, list[int]]:
    """The indices at which each key stands."""
    groups: dict[K, list[int]] = {}
    for index, key in enumerate(keys):
        groups.setdefault(key, []).append(index)
    return groups


def wavelengths(rope: Rope) -> NDArray[np.float64]:
    """The positions that each pair takes for a whole turn: infinite if it stands still."""
    with np.errstate(divide="ignore", over="ignore"):
        return math.tau / np.abs(rope.frequencies())


def depends_on_length(rope: Rope) -> bool:
    return rope.for_length(1) is not rope


def width(rope: Rope) -> int:
    return 2 * len(rope.for_length(1).frequencies())
