"""`ropekit diff`: whether two models rotate alike. It compares what they do, not how their files spell it."""

import math
from collections.abc import Iterator

import numpy as np

from ..diagnosis.text import ranges
from ..rope import Rope
from . import words
from .model import Model, depends_on_length, grouped, width

TOLERANCE = 1e-5
"""Relative. A GGUF file's numbers are float32, and its converter computes the divisors in float32 too."""


def differences(a: Model, b: Model) -> list[str]:
    """Lines such as `layers 0-31: base: 10,000 against 500,000`."""
    found = []
    # One Rope for all layers serves any number of them.
    depths = {len(model.ropes) for model in (a, b) if len(set(model.ropes)) > 1}
    depth = min(depths, default=1)
    if len(depths) > 1:
        found.append(f"layers: {len(a.ropes)} against {len(b.ropes)}")

    by_line: dict[str, list[int]] = {}
    layers = ((a.ropes[i % len(a.ropes)], b.ropes[i % len(b.ropes)]) for i in range(depth))
    for (first, second), indices in grouped(layers).items():
        for line in _compare(first, second, _converted(a, b)):
            by_line.setdefault(line, []).extend(indices)
    for line, indices in by_line.items():
        found.append(line if len(indices) == depth else f"{words.layers(sorted(indices))}: {line}")
    return found


def notes(a: Model, b: Model) -> Iterator[str]:
    """What looks different, but does not change the rotation."""
    first, second = ([rope for rope in model.ropes if width(rope)] for model in (a, b))
    if _converted(a, b) and first and second and first[0].pairing != second[0].pairing:
        yield (
            f"The pairing is {first[0].pairing} against {second[0].pairing} only because the converter permuted the q "
            f"and k weights of {(a if a.description.permuted else b).source}. Use each pairing with its own weights."
        )


def _converted(a: Model, b: Model) -> bool:
    return a.description.permuted != b.description.permuted


def _compare(a: Rope, b: Rope, converted: bool) -> Iterator[str]:
    if not (width(a) and width(b)):
        if width(a) or width(b):
            yield "RoPE against none" if width(a) else "no RoPE against RoPE"
        return
    if a.pairing != b.pairing and not converted:
        yield f"pairing: {a.pairing} against {b.pairing}"
    if words.rotated(a) != words.rotated(b):
        yield f"rotated: {words.rotated(a)} against {words.rotated(b)}"
    if _coordinates(a) != _coordinates(b):
        yield f"axes: {words.brief(a.axes)} against {words.brief(b.axes)}"

    seen: dict[str, str] = {}
    for length in _lengths(a, b):
        when = f" (at {length:,} tokens)" if length > 1 else ""
        for name, text in _compare_fixed(a.for_length(length), b.for_length(length)):
            seen.setdefault(name, text + when)
    if "frequencies" in seen or width(a) != width(b):
        if not math.isclose(a.base, b.base, rel_tol=TOLERANCE):
            yield f"base: {a.base:,.10g} against {b.base:,.10g}"
        if words.brief(a.scaling) != words.brief(b.scaling):
            yield f"scaling: {words.brief(a.scaling)} against {words.brief(b.scaling)}"
    yield from (f"{name}: {text}" for name, text in seen.items())


def _coordinates(rope: Rope) -> tuple[int, ...]:
    return rope.axes._coordinates() if rope.axes else ()


def _lengths(*ropes: Rope) -> list[int]:
    """One length for each regime of a scaling: short, just past its trained length, and far past it."""
    ends = [getattr(rope.scaling, "trained_length") for rope in ropes if depends_on_length(rope)]  # noqa: B009
    return sorted({1, *(end + 1 for end in ends), *(8 * end for end in ends)})


def _compare_fixed(a: Rope, b: Rope) -> Iterator[tuple[str, str]]:
    if width(a) == width(b):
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
