"""`ropekit plot`: wavelength by pair, and the decay of attention with distance."""

import io
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import accumulate
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib import style
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import EngFormatter, MaxNLocator, NullLocator
from numpy.typing import NDArray

from ..axes import Axial
from ..core.plan import POSITION_LIMIT
from ..rope import Rope
from . import CommandError, plain
from .files import write_output
from .options import Model, grouped
from .show import depends_on_length, rotary_dim, wavelengths

FORMATS = (".png", ".svg", ".pdf")
_MARK = "Drawn by ropekit plot"
"""All three formats store their creator as plain text."""
_LARGEST_PICTURE = 2**24
_STYLE = {
    "text.parse_math": False,  # a name may hold a dollar sign
    "font.size": 9,
    "axes.titlelocation": "left",
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.grid": True,
    "grid.color": "0.92",
    "legend.frameon": False,
}
_UNSCALED: dict[str, Any] = {"linestyle": "--", "linewidth": 1.0, "alpha": 0.8}
_TRAINED: dict[str, Any] = {"linestyle": (0, (1.5, 1.5)), "linewidth": 1.3}
_SMOOTHING = 0.25
_LONGEST_NAME = 60


@dataclass(frozen=True)
class _Curve:
    label: str
    rope: Rope
    trained_length: int | None


def save(models: Sequence[Model], length: int | None, path: Path) -> None:
    picture = io.BytesIO()
    with style.context(["default", _STYLE]):
        draw(models, length).savefig(picture, format=path.suffix[1:].lower(), dpi=120, metadata={"Creator": _MARK})
    write_output(path, picture.getvalue(), "plot", _is_own_picture)


def _is_own_picture(path: Path) -> bool:
    with path.open("rb") as file:
        return _MARK.encode() in file.read(_LARGEST_PICTURE)


def draw(models: Sequence[Model], length: int | None) -> Figure:
    curves = [
        curve for model, name in zip(models, _names(models), strict=True) for curve in _curves(model, name, length)
    ]
    farthest = max(model.length_or_usual(length) for model in models)
    distances = np.geomspace(1, min(max(farthest, 2), POSITION_LIMIT), 400)

    figure = Figure(figsize=(9, 3.7 + 0.19 * max(len(curves), 2)), layout="constrained")
    left, right = figure.subplots(1, 2)
    for index, curve in enumerate(curves):
        color, unscaled = f"C{index}", replace(curve.rope, scaling=None)
        for rope, line in ((curve.rope, {"linewidth": 1.8}), (unscaled, _UNSCALED))[: 2 if curve.rope.scaling else 1]:
            left.plot(*_by_pair(rope), color=color, **line)
            right.plot(distances, _decay(rope, distances), color=color, **line)
    for trained_length, indices in grouped(curve.trained_length for curve in curves).items():
        if not trained_length:
            continue
        for place, index in enumerate(indices):
            # Models with the same trained length share one dotted line, whose dots alternate between their colours.
            line = _TRAINED | {"color": f"C{index}", "linestyle": (3 * place, (1.5, 3 * len(indices) - 1.5))}
            left.axhline(trained_length, **line)
            right.axvline(trained_length, **line)
    _label(left, right)
    _legends(figure, curves)
    return figure


def _names(models: Sequence[Model]) -> list[str]:
    """A file's or folder's own name, unless that would confuse two sources."""
    paths = (Path(model.source).absolute() for model in models)
    names = [path.parent.name if path.name == "config.json" else path.name.removesuffix(".json") for path in paths]
    if len(set(names)) < len(names):
        names = [model.source for model in models]
    return [name if len(name) <= _LONGEST_NAME else f"...{name[-_LONGEST_NAME:]}" for name in map(plain, names)]


def _curves(model: Model, name: str, length: int | None) -> Iterator[_Curve]:
    groups = {rope: layers for rope, layers in grouped(model.ropes).items() if rotary_dim(rope)}
    if not groups:
        raise CommandError(f"{model.source}: no layer has RoPE, so there is nothing to plot")
    length = model.length(length) or 1
    for rope, layers in groups.items():
        kind = f", {plain(model.description.kinds[layers[0]])[:_LONGEST_NAME]}" if len(groups) > 1 else ""
        scaling = f", {type(rope.scaling).__name__} scaling" if rope.scaling else ""
        when = f" at {length:,} tokens" if depends_on_length(rope) else ""
        axes = f", {len(rope.axes.pairs)} axes" if rope.axes else ""
        label = f"{name}{kind}: base {rope.base:,.10g}{axes}{scaling}{when}"
        yield _Curve(label, rope.for_length(length), model.description.trained_length)


def _by_pair(rope: Rope) -> tuple[NDArray[np.float64], NDArray[np.float64]]:
    """Each pair's index and wavelength. With `Axial`, the line breaks where the next axis's frequencies start again."""
    waves = wavelengths(rope)
    breaks = [*accumulate(rope.axes.pairs[:-1])] if isinstance(rope.axes, Axial) else []
    return np.insert(np.arange(float(len(waves))), breaks, np.nan), np.insert(waves, breaks, np.nan)


def _decay(rope: Rope, distances: NDArray[np.float64]) -> NDArray[np.float64]:
    """The score of a query with an equal key, over that at distance 0, when all pairs weigh the same.

    That is the mean cosine of the angles. Each is averaged over a Gaussian window whose width is `_SMOOTHING` times
    the distance, or the ripple of the fast pairs would fill the picture. With axes, the distance is on every axis.
    """
    angles = np.outer(distances, rope.frequencies())
    return np.asarray((np.cos(angles) * np.exp(-0.5 * (_SMOOTHING * angles) ** 2)).mean(axis=1))


def _label(left: Axes, right: Axes) -> None:
    left.set(title="Wavelength by pair", xlabel="pair", ylabel="positions for one turn", yscale="log")
    right.set(
        title="Decay of attention with distance",
        xlabel="distance in positions",
        ylabel="relative score of equal q and k (smoothed)",
        xscale="log",
    )
    left.xaxis.set_major_locator(MaxNLocator(integer=True, steps=[1, 2, 4, 8, 10]))
    for axes, axis in ((left, left.yaxis), (right, right.xaxis)):
        axes.margins(x=0.02)
        axis.set_major_formatter(EngFormatter(sep=""))
        axis.set_minor_locator(NullLocator())


def _legends(figure: Figure, curves: Sequence[_Curve]) -> None:
    handles = [Line2D([], [], color=f"C{index}", linewidth=1.8) for index in range(len(curves))]
    # Labels are set afterwards, since older Matplotlib drops one that starts with an underscore.
    legend = figure.legend(handles, ["model"] * len(curves), loc="outside lower left")
    for text, curve in zip(legend.get_texts(), curves, strict=True):
        text.set_text(curve.label)
    keys = {
        "without its scaling": _UNSCALED if any(curve.rope.scaling for curve in curves) else None,
        "trained length": _TRAINED if any(curve.trained_length for curve in curves) else None,
    }
    lines = [Line2D([], [], color="0.3", label=label, **line) for label, line in keys.items() if line]
    figure.axes[0].legend(handles=lines, loc="lower right")
