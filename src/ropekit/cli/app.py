"""The commands and their options."""

import io
import json
import sys
from collections.abc import Iterable
from enum import Enum
from pathlib import Path
from typing import Annotated

import typer
from rich.console import Console
from rich.text import Text

from ..plan import POSITION_LIMIT
from .diff import differences, notes
from .model import Model, load
from .show import facts, lines
from .terminal import CommandError, needs_extra, plain

app = typer.Typer(
    help="See and compare the Rotary Position Embedding of models.\n\nExample: ropekit show config.json",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)


class _Pairing(str, Enum):
    half = "half"
    adjacent = "adjacent"


_SOURCE = "A config.json, a model folder, a .gguf file or a Hub id."
Source = Annotated[str, typer.Argument(help=_SOURCE, show_default=False)]
Pairing = Annotated[_Pairing | None, typer.Option(help="The pairing of a family that ropekit does not know.")]
Length = Annotated[
    int | None,
    typer.Option(
        min=1,
        max=POSITION_LIMIT,
        metavar="TOKENS",
        help="The sequence's length, which some scalings depend on. By default, the model's maximum.",
    ),
]


@app.command()
def show(
    source: Source,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON, for scripts.")] = False,
    pairing: Pairing = None,
    length: Length = None,
) -> None:
    """Describe the RoPE of each kind of layer.

    Example: ropekit show config.json --json
    """
    model = load(source, pairing and pairing.value)
    if as_json:
        print(json.dumps(facts(model, model.length(length)), indent=2))
    else:
        _print(lines(model, model.length(length)))


@app.command()
def plot(
    sources: Annotated[list[str], typer.Argument(help=_SOURCE, show_default=False)],
    output: Annotated[Path, typer.Option("--output", "-o", metavar="FILE", help="A .png, .svg or .pdf to write.")],
    pairing: Pairing = None,
    length: Length = None,
) -> None:
    """Draw wavelengths, and the decay of attention with distance.

    Example: ropekit plot config.json model.gguf -o rope.png
    """
    with needs_extra():
        from .plot import check_output, save
    check_output(output)
    save([load(source, pairing and pairing.value) for source in sources], length, output)


@app.command()
def diff(a: Source, b: Source, pairing: Pairing = None) -> None:
    """Say whether two models rotate alike (exit status 0) or not (1).

    Example: ropekit diff config.json model.gguf
    """
    first, second = (_load_unless_known(source, pairing) for source in (a, b))
    found = differences(first, second)
    verdict = Text(plain(f"{a} and {b} rotate {'differently' if found else 'alike'}"), "bold")
    _print([verdict, *(Text(f"  {plain(line)}") for line in (*found, *notes(first, second)))])
    raise typer.Exit(1 if found else 0)


def _load_unless_known(source: str, pairing: _Pairing | None) -> Model:
    """Forcing the pairing on a source that states its own would hide a difference."""
    try:
        return load(source)
    except CommandError:
        if pairing is None:
            raise
        return load(source, pairing.value)


def _print(text: Iterable[Text]) -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    # The terminal wraps long lines itself, so that the Rope expression can be copied whole.
    Console().print(*text, sep="\n", soft_wrap=True)
