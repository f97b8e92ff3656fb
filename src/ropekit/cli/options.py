"""The options of every command that reads a model, and the `Model` that they give: a `Rope` for each layer."""

import ast
import functools
import inspect
import os
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from enum import Enum
from types import ModuleType
from typing import Annotated, Any, TypeVar

import typer

from .. import axes as axes_module
from .. import scaling as scaling_module
from ..configs import describe
from ..configs.description import ConfigError, Description
from ..configs.sources import SourceError
from ..core.plan import PAIRINGS
from ..rope import Rope
from . import CommandError

K = TypeVar("K", bound=Hashable)

_USUAL_LENGTH, _USUAL_GRID_SIDE = 2**15, 256
_Pairing = Enum("_Pairing", {name: name for name in PAIRINGS}, type=str)  # type: ignore[misc]
_Part = Enum("_Part", {name: name for name in ("text", "vision", "indexer")}, type=str)  # type: ignore[misc]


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


def _where(text: str, metavar: str | None = None) -> Any:
    return typer.Option(help=text, metavar=metavar, rich_help_panel="Which config")


def _override(text: str, metavar: str | None = None) -> Any:
    return typer.Option(help=text, metavar=metavar, rich_help_panel="In place of what the config says")


def _model_options(
    part: Annotated[
        _Part | None, _where("The text layers, vision tower or indexer. By default, text if it has any.")
    ] = None,
    revision: Annotated[str | None, _where("A branch, tag or commit of a Hub id.", "NAME")] = None,
    subfolder: Annotated[str | None, _where("Where the config lies in a folder or on the Hub.", "PATH")] = None,
    head_dim: Annotated[int | None, _override("The features in a head.", "N")] = None,
    base: Annotated[float | None, _override("The base of the frequencies: rope_theta.", "NUMBER")] = None,
    rotary_dim: Annotated[int | None, _override("How many features of a head rotate.", "N")] = None,
    rotary_start: Annotated[int | None, _override("The first feature that rotates.", "N")] = None,
    pairing: Annotated[
        _Pairing | None, _override("half is NeoX style; adjacent is interleaved, or GPT-J style.")
    ] = None,
    scaling: Annotated[str | None, _override('Such as "Llama3(8, 8192)", or None.', "EXPRESSION")] = None,
    axes: Annotated[str | None, _override('Such as "Sections((16, 24, 24))", or None.', "EXPRESSION")] = None,
) -> ModelOptions:
    numbers = {"head_dim": head_dim, "base": base, "rotary_dim": rotary_dim, "rotary_start": rotary_start}
    overrides: dict[str, Any] = {name: value for name, value in numbers.items() if value is not None}
    if pairing:
        overrides["pairing"] = pairing.value
    if scaling is not None:
        overrides["scaling"] = _parse("--scaling", scaling, scaling_module, "Llama3(8, 8192)")
    if axes is not None:
        overrides["axes"] = _parse("--axes", axes, axes_module, "Sections((16, 24, 24))")
    return ModelOptions(part.value if part else None, revision, subfolder, overrides)


def reads_models(command: Callable[..., None]) -> Callable[..., None]:
    """Replaces a command's parameter `options` with the options above, and reports the library's errors in one line."""
    shared = inspect.signature(_model_options).parameters
    own = [parameter for name, parameter in inspect.signature(command).parameters.items() if name != "options"]

    @functools.wraps(command)
    def with_options(**values: Any) -> None:
        options = _model_options(**{name: values.pop(name) for name in shared})
        try:
            command(options=options, **values)
        except ValueError as error:
            raise CommandError(str(error)) from error

    # Typer reads a command's options from these two.
    with_options.__signature__ = inspect.Signature([*own, *shared.values()])  # type: ignore[attr-defined]
    with_options.__annotations__ = {parameter.name: parameter.annotation for parameter in (*own, *shared.values())}
    return with_options


def _parse(option: str, text: str, module: ModuleType, example: str) -> Any:
    """None, or a call of a class of `module` as it is typed in Python, such as `Llama3(8, 8192)`. Nothing is run."""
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

    def layer(self, index: int | None) -> Rope:
        """The `Rope` of one layer, or of all layers if they agree."""
        with _config_errors():
            return Rope.from_config(self.source, layer=index, **self.options.where(), **self.options.overrides)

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


@contextmanager
def _config_errors() -> Iterator[None]:
    try:
        yield
    except ConfigError as error:
        hint = "" if isinstance(error, SourceError) else " (pass options here, such as --layer, --head-dim, --pairing)"
        raise CommandError(f"{error}{hint}") from error
    except (ValueError, OSError, ImportError) as error:
        raise CommandError(str(error)) from error


def grouped(keys: Iterable[K]) -> dict[K, list[int]]:
    """The indices at which each key occurs."""
    groups: dict[K, list[int]] = {}
    for index, key in enumerate(keys):
        groups.setdefault(key, []).append(index)
    return groups
