"""`ropekit diff`: whether two models rotate alike. It compares what they do, not how their files spell it."""

import math
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace

import numpy as np

from ..diagnosis.report import ranges
from ..rope import Rope
from ..scaling import PerAxis
from . import CommandError, flag
from .options import Model, ModelOptions, grouped, load
from .show import brief, depends_on_length, layer_words, pair_axes, rotary_dim, rotated

TOLERANCE = 1e-5
"""Relative. A GGUF file's numbers are float32, and its converter computes the divisors in float32 too."""


def load_with_fewest_overrides(source: str, options: ModelOptions) -> Model:
    """Forcing a setting on a source that states its own would hide a difference, so each is used only where needed."""
    if options.overrides:
        with suppress(CommandError):
            return load(source, replace(options, overrides={}))
    model = load(source, options)
    for name in options.overrides:
        others = {other: value for other, value in model.options.overrides.items() if other != name}
        with suppress(CommandError):
            model = load(source, replace(options, overrides=others))
    return model


def differences(a: Model, b: Model) -> list[str]:
    """Lines such as `layers 0-31: base: 10,000 against 500,000`."""
    found = []
    # One Rope for all layers serves any number of them.
    depths = {len(model.ropes) for model in (a, b) if len(set(model.ropes)) > 1}
    depth = min(depths, default=1)
    if len(depths) > 1:
        found.append(f"layers: {len(a.ropes)} against {len(b.ropes)}")
    if (grid := a.description.coordinates) and (other := b.description.coordinates) and grid.order != other.order:
        found.append(f"coordinates: ({', '.join(grid.order)}) against ({', '.join(other.order)})")

    by_line: dict[str, list[int]] = {}
    layers = ((a.ropes[i % len(a.ropes)], b.ropes[i % len(b.ropes)]) for i in range(depth))
    for (first, second), indices in grouped(layers).items():
        for line in _compare(first, second, _converted(a, b)):
            by_line.setdefault(line, []).extend(indices)
    for line, indices in by_line.items():
        found.append(line if len(indices) == depth else f"{layer_words(sorted(indices))}: {line}")
    return found


def notes(a: Model, b: Model, options: ModelOptions) -> Iterator[str]:
    """Differences that do not count towards the verdict, and the overrides that went unused."""
    for name in options.overrides:
        if name not in a.options.overrides and name not in b.options.overrides:
            yield f"{flag(name)} was not used: both sources can be read without it."
    if (grid := a.description.coordinates) and (other := b.description.coordinates) and grid.scale != other.scale:
        yield f"The same coordinates mean different places: {grid.scale}; against {other.scale}."
    if (scales := [model.description.query_scale or "nothing" for model in (a, b)])[0] != scales[1]:
        yield f"Besides RoPE, they multiply their queries by {scales[0]}; against {scales[1]}."
    first, second = ([rope for rope in model.ropes if rotary_dim(rope)] for model in (a, b))
    if _converted(a, b) and first and second and first[0].pairing != second[0].pairing:
        yield (
            f"The pairing is {first[0].pairing} against {second[0].pairing} only because the converter permuted the q "
            f"and k weights of {(a if a.description.permuted else b).source}. Use each pairing with its own weights."
        )


def _converted(a: Model, b: Model) -> bool:
    """Whether a GGUF converter reordered the q and k weights of just one of them."""
    return a.description.permuted != b.description.permuted


def _compare(a: Rope, b: Rope, converted: bool) -> Iterator[str]:
    if not (rotary_dim(a) and rotary_dim(b)):
        if rotary_dim(a) or rotary_dim(b):
            yield "RoPE against none" if rotary_dim(a) else "no RoPE against RoPE"
        return
    if a.pairing != b.pairing and not converted:
        yield f"pairing: {a.pairing} against {b.pairing}"
    if rotated(a) != rotated(b):
        yield f"rotated: {rotated(a)} against {rotated(b)}"
    if pair_axes(a) != pair_axes(b):
        moved = [i for i, axes in enumerate(zip(pair_axes(a), pair_axes(b), strict=False)) if axes[0] != axes[1]]
        yield f"axes: {brief(a.axes)} against {brief(b.axes)}" + (f"; pairs {ranges(moved)} differ" if moved else "")

    seen: dict[str, str] = {}
    for length in _lengths(a, b):
        when = f" (at {length:,} tokens)" if length > 1 else ""
        for name, text in _compare_fixed(a.for_length(length), b.for_length(length)):
            seen.setdefault(name, text + when)
    if "frequencies" in seen or rotary_dim(a) != rotary_dim(b):
        if not math.isclose(a.base, b.base, rel_tol=TOLERANCE):
            yield f"base: {a.base:,.10g} against {b.base:,.10g}"
        if pair_axes(a) == pair_axes(b) and type(a.axes) is not type(b.axes):
            yield f"axes: {brief(a.axes)} against {brief(b.axes)}"
        if brief(a.scaling) != brief(b.scaling):
            yield f"scaling: {brief(a.scaling)} against {brief(b.scaling)}"
    yield from (f"{name}: {text}" for name, text in seen.items())


def _lengths(*ropes: Rope) -> list[int]:
    """The lengths to compare at: short, and just past and far past the length from which a scaling changes."""
    scalings = [rope.scaling for rope in ropes if depends_on_length(rope)]
    scalings += [own for scaling in scalings if isinstance(scaling, PerAxis) for own in scaling.scalings]
    ends = [end for scaling in scalings if (end := getattr(scaling, "trained_length", None))]
    return sorted({1, *(end + 1 for end in ends), *(8 * end for end in ends)})


def _compare_fixed(a: Rope, b: Rope) -> Iterator[tuple[str, str]]:
    if rotary_dim(a) == rotary_dim(b):
        first, second = a.frequencies(), b.frequencies()
        gaps = np.abs(first - second) / np.maximum(np.abs([first, second]).max(axis=0), np.finfo(float).tiny)
        if (off := np.flatnonzero(gaps > TOLERANCE)).size:
            i = gaps.argmax()
            yield "frequencies", f"pairs {ranges(off)} differ, most of all {i}: {first[i]:.7g} against {second[i]:.7g}"
    for name, x, y in (
        ("attention factor", a.attention_factor, b.attention_factor),
        ("softmax factor", a.softmax_factor, b.softmax_factor),
    ):
        if not math.isclose(x, y, rel_tol=TOLERANCE):
            yield name, f"{x:.7g} against {y:.7g}"
