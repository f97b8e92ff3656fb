"""The options of every command that reads a model: where its config is, and what to override in it."""

import functools
import inspect
from collections.abc import Callable
from enum import Enum
from typing import Annotated, Any

import typer

from .. import axes as axes_module
from .. import scaling as scaling_module
from ..core.plan import PAIRINGS
from .expressions import parse
from .model import ModelOptions
from .terminal import CommandError, with_flags

_Pairing = Enum("_Pairing", {name: name for name in PAIRINGS}, type=str)  # type: ignore[misc]
_Part = Enum("_Part", {name: name for name in ("text", "vision")}, type=str)  # type: ignore[misc]


def _where(text: str, metavar: str | None = None) -> Any:
    return typer.Option(help=text, metavar=metavar, rich_help_panel="Which config")


def _override(text: str, metavar: str | None = None) -> Any:
    return typer.Option(help=text, metavar=metavar, rich_help_panel="In place of what the config says")


def _model_options(
    part: Annotated[
        _Part | None, _where("The text layers or the vision tower. By default, text if it has any.")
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
        overrides["scaling"] = parse("--scaling", scaling, scaling_module, "Llama3(8, 8192)")
    if axes is not None:
        overrides["axes"] = parse("--axes", axes, axes_module, "Sections((16, 24, 24))")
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
            raise CommandError(with_flags(str(error))) from error

    # Typer reads a command's options from these two.
    with_options.__signature__ = inspect.Signature([*own, *shared.values()])  # type: ignore[attr-defined]
    with_options.__annotations__ = {parameter.name: parameter.annotation for parameter in (*own, *shared.values())}
    return with_options
