"""Reads a source into what the commands work on: a `Rope` for each layer."""

import math
import os
from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray

from ..configs import describe
from ..configs.description import Description
from ..rope import Rope
from .terminal import CommandError, with_flags

K = TypeVar("K", bound=Hashable)

_USUAL_LENGTH, _USUAL_GRID_SIDE = 2**15, 256


@dataclass(frozen=True)
class ModelOptions:
    """The arguments of `Rope.from_config`, as the command line gave them."""

    part: str | None = None
    revision: str | None = None
    subfolder: str | None = None
    overrides: Mapping[str, Any] = field(default_factory=dict)

    def for_each(self, sources: Sequence[str]) -> list["ModelOptions"]:
        """A Hub id can be set beside a local file: `revision` and `subfolder` go to the sources that can have one.

        If no source can, all get it, so that reading them raises the error.
        """
        paths = [os.path.expanduser(source) for source in sources]
        local, files = [*map(os.path.exists, paths)], [*map(os.path.isfile, paths)]
        return [
            replace(
                self,
                revision=None if is_local and not all(local) else self.revision,
                subfolder=None if is_file and not all(files) else self.subfolder,
            )
            for is_local, is_file in zip(local, files, strict=True)
        ]

    def where(self) -> dict[str, Any]:
        return {"part": self.part, "revision": self.revision, "subfolder": self.subfolder}


@dataclass(frozen=True)
class Kind:
    """The layers that share a type, such as `sliding_attention`, and a `Rope`."""

    name: str
    layers: list[int]
    rope: Rope


@dataclass(frozen=True)
class Model:
    source: str
    options: ModelOptions
    description: Description
    ropes: tuple[Rope, ...]

    def kinds(self) -> list[Kind]:
        keys = zip(self.description.kinds, self.ropes, strict=True)
        return [Kind(name, layers, rope) for (name, rope), layers in grouped(keys).items()]

    def length(self, asked: int | None) -> int | None:
        """The length of sequence that figures are given for, if the user or the config states one."""
        return asked or self.description.max_length or self.description.trained_length

    def is_grid(self) -> bool:
        """Whether its tokens are the patches of an image or a video, which has no length as text does."""
        return self.description.part == "vision" and not self.length(None)

    def length_or_usual(self, asked: int | None) -> int:
        """Where none is stated: a long text, or the side of a large image in patches."""
        return self.length(asked) or (_USUAL_GRID_SIDE if self.is_grid() else _USUAL_LENGTH)


def load(source: str, options: ModelOptions | None = None) -> Model:
    options = options or ModelOptions()
    with _config_errors():
        description = describe(source, options.overrides, **options.where())
    try:
        ropes = {layer: Rope(**vars(layer)) for layer in set(description.layers)}
    except ValueError as error:
        cause = "with these options it makes" if options.overrides else "its base and scaling make"
        raise CommandError(f"{description.origin}: {cause} no valid RoPE: {error}") from error
    return Model(source, options, description, tuple(ropes[layer] for layer in description.layers))


def load_layer(source: str, options: ModelOptions, layer: int | None) -> Rope:
    """The `Rope` of one layer, or of all layers if they agree."""
    with _config_errors():
        return Rope.from_config(source, layer=layer, **options.where(), **options.overrides)


@contextmanager
def _config_errors() -> Iterator[None]:
    try:
        yield
    except (ValueError, OSError, ImportError) as error:
        raise CommandError(with_flags(str(error))) from error


def grouped(keys: Iterable[K]) -> dict[K, list[int]]:
    """The indices at which each key occurs."""
    groups: dict[K, list[int]] = {}
    for index, key in enumerate(keys):
        groups.setdefault(key, []).append(index)
    return groups


def wavelengths(rope: Rope) -> NDArray[np.float64]:
    """The positions that each pair takes for one full turn: infinite if its frequency is zero."""
    with np.errstate(divide="ignore", over="ignore"):
        return math.tau / np.abs(rope.frequencies())


def depends_on_length(rope: Rope) -> bool:
    return rope.for_length(1) is not rope


def rotary_dim(rope: Rope) -> int:
    """How many features are in pairs: 0 for a layer without RoPE."""
    return 2 * len(rope.for_length(1).frequencies())


def pair_axes(rope: Rope) -> tuple[int, ...]:
    """The index of each pair's coordinate. Empty without axes."""
    return rope.axes._coordinates() if rope.axes else ()
