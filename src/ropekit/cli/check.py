"""`ropekit vectors` writes fixed inputs for a port, and `ropekit check` reads the port's dumps and judges them."""

import re
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..core.layout import FLOATS, as_bshd, check_layout, in_layout
from ..core.plan import POSITION_LIMIT
from ..diagnosis.dump import TOLERANCES, Dump, check_head_dim, float32_error
from ..diagnosis.examine import examine_dump
from ..diagnosis.report import Diagnosis
from ..diagnosis.rotation import Criteria, longest_unscaled
from ..rope import Rope
from . import CommandError, files, flag
from .files import ArrayFile
from .options import Model, grouped
from .show import layer_words

EXIT_STATUS = {"right": 0, "wrong": 1, "cannot tell": 3}

_HEADS, _PREFILL, _SCATTERED = 3, 8, 16
_ROUNDED_IN_HALF_PRECISION = (257, 2049)
"""The first integers that bfloat16 and float16 cannot hold."""


def make_vectors(rope: Rope, length: int, layout: str, trained_length: int | None = None) -> dict[str, NDArray[Any]]:
    """`x`, its `positions` below `length`, and the `calls` that they fall into, as rows (start, stop, length).

    Positions are int32, unless a pair makes over half a turn per position. Such a model, as DINOv3, takes fractions,
    and whole numbers could hide that pair. Its positions are float32, from -1 to 1.
    """
    calls = _calls(rope, length, longest_unscaled(rope) or trained_length or length)
    rows, axes = 2 if "b" in layout else 1, len(rope.axes.pairs) if rope.axes else 1
    blocks = []
    for index, call in enumerate(calls):
        # Only in scattered calls do the rows and the axes differ, so a port that takes one offset can run the others.
        block = np.array(
            [
                [np.roll(own, 5 * axis * bool(index)) for axis in range(axes)]
                for own in (call, call[::-1] if index else call)
            ]
        )
        blocks.append(block[:rows].swapaxes(1, 2))
    positions = np.concatenate(blocks, axis=1)[slice(None) if "b" in layout else 0, :, slice(None) if rope.axes else 0]
    stops = np.cumsum([len(call) for call in calls])
    table = [(stop - len(call), stop, call.max() + 1) for stop, call in zip(stops, calls, strict=True)]

    # Multiples of 1/128 up to 1 are exact in float16 and bfloat16. Small ones beside large ones reveal small angles.
    random = np.random.RandomState(0)  # unlike NumPy's newer generators, it gives the same numbers in every release
    shape = [{"b": rows, "s": stops[-1], "h": _HEADS, "d": rope.head_dim}[letter] for letter in layout]
    x = random.randint(1, 129, shape) * random.choice([-1, 1], shape) / 128
    takes_fractions = np.abs(rope.for_length(length).frequencies()).max(initial=0.0) > np.pi
    positions = (2 * positions / length - 1).astype(np.float32) if takes_fractions else positions.astype(np.int32)
    return {"x": x.astype(np.float32), "positions": positions, "calls": np.array(table, np.int64)}


def _calls(rope: Rope, length: int, trained: int) -> list[NDArray[Any]]:
    """The positions of a prefill, and then of decoding steps and scattered tokens, from the shortest call on.

    No call spans a change of frequencies, so a port that is fed token by token gets the same results.
    """
    prefill = np.arange(min(_PREFILL, length, trained))
    steps = {len(prefill), *_ROUNDED_IN_HALF_PRECISION, trained - 1, trained, trained + 1, length - 2, length - 1}
    calls = [np.array([step]) for step in steps if len(prefill) <= step < length]
    for low, high, count in ((5, min(trained, length), _SCATTERED), (trained + 2, length, _SCATTERED // 4)):
        # Odd positions are the first to be rounded.
        spread = np.unique(np.geomspace(low, high, count, endpoint=False).astype(np.int64) | 1)
        spread = spread[(spread >= low) & (spread < high)]
        for indices in grouped(rope.for_length(position + 1) for position in spread.tolist()).values():
            calls.append(np.concatenate([spread[indices][::2], spread[indices][1::2][::-1]]))
    return [prefill, *sorted(calls, key=lambda call: (call.max(), len(call)))]


def save_vectors(model: Model, layer: int | None, length: int | None, layout: str, path: Path) -> str:
    """Returns a line that says what the file holds."""
    rope, usual = model.layer(layer), model.length_or_usual(None)
    check_layout(layout)
    check_head_dim(rope.head_dim)
    limit = longest_unscaled(rope) or 0
    length = length or (usual if usual > limit else min(2 * limit, POSITION_LIMIT))
    arrays = make_vectors(rope, length, layout, model.description.trained_length)
    x, positions, calls = arrays.values()
    by_token, results = positions if "b" in layout else positions[None], []
    for start, stop, own_length in calls.tolist():
        places: dict[str, Any] = {"coords" if rope.axes else "positions": by_token[:, start:stop]}
        tokens = as_bshd(x, layout)[:, start:stop].astype(np.float64)
        results.append(rope.for_length(own_length)(tokens, layout="bshd", **places))
    arrays["expected"] = in_layout(np.concatenate(results, axis=1), layout).astype(np.float32)

    ends = [rope.for_length(1), rope.for_length(length)]
    # No feature of x is above 1, so no pair of the result is longer than this.
    longest_pair = 2**0.5 * max(1.0, *(end.attention_factor for end in ends))
    drift = max(float32_error(end.frequencies()).max(initial=0.0) for end in ends)
    info = {
        "layout": layout,
        "dtype": "float32",
        "rope": repr(rope),
        "length": length,
        "tolerance": {dtype: float(f"{longest_pair * relative:.2g}") for dtype, relative in TOLERANCES.items()},
        "tolerance_per_position": float(f"{longest_pair * drift:.2g}"),
    }
    files.write_output(path, files.pack(path, arrays, info), "vectors", _is_vectors_file)
    return (
        f"{path}: x and expected {x.shape} in float32 and layout {layout}; positions {positions.shape} in "
        f"{positions.dtype}, from {positions.min():,} to {positions.max():,}; {len(calls)} calls"
    )


def _is_vectors_file(path: Path) -> bool:
    """One to which a port has added its own output no longer counts."""
    try:
        file = files.read(str(path))
    except CommandError:
        return False
    return bool(file.info) and set(file.arrays) - {"calls"} == {"x", "positions", "expected"}


@dataclass(frozen=True)
class DumpOptions:
    before: str
    after: str
    layout: str | None
    after_layout: str | None
    positions: str | None
    offset: int | None
    dtype: str | None
    shape: str | None
    positions_dtype: str | None


def judge(model: Model, layer: int | None, length: int | None, options: DumpOptions, **demands: Any) -> Diagnosis:
    """`demands` are `inverse`, `exact` and `precision`."""
    rope, description = model.layer(layer), model.description
    others = {other: layer_words(indices) for other, indices in grouped(model.ropes).items() if other != rope}
    expected = rope.for_length(length) if length else rope
    criteria = Criteria(expected, **demands, may_store_evens_first=description.latent, other_layers=others)
    found = examine_dump(_read_dump(options, rope), criteria)
    if not description.query_scale:
        return found
    note = (
        f"Besides RoPE, the model multiplies its queries by {description.query_scale}. That is not checked: dump k, or "
        "q without that step."
    )
    return replace(found, notes=(*found.notes, note))


def _read_dump(options: DumpOptions, rope: Rope) -> Dump:
    file = files.read(options.before)
    before, layout, positions = _vectors(file, options) if file.info else _own_dump(file, options, rope)
    if before.shape[-1] != rope.head_dim:
        raise CommandError(
            f"{file.path}: its last axis must be the model's head_dim ({rope.head_dim}), but its shape is "
            f"{before.shape}. If heads and features share one axis, split it with --shape"
        )
    sizes, after_layout = dict(zip(layout, before.shape, strict=True)), options.after_layout or layout
    lengths = _lengths(file, sizes["s"]) if file.info and "calls" in file.arrays else None
    check_layout(after_layout)
    file = files.read(options.after)
    after = _features(file, options)
    if after.ndim != len(after_layout):
        after = file.reshaped(after, tuple(sizes.get(letter, 1) for letter in after_layout), "the shape of --before")
    axes, offset = len(rope.axes.pairs) if rope.axes else 0, options.offset or 0
    return Dump.read(
        before, after, layout, positions, offset=offset, axes=axes, after_layout=after_layout, lengths=lengths
    )


def _vectors(file: ArrayFile, options: DumpOptions) -> tuple[NDArray[Any], str, NDArray[Any]]:
    layout = file.info.get("layout") if isinstance(file.info, dict) else None
    if not isinstance(layout, str) or not {"x", "positions"} <= set(file.arrays):
        raise CommandError(f"{file.path}: lacks the x, positions or layout of a vectors file. Write it again")
    x, positions = (file.array(None, "", name) for name in ("x", "positions"))
    agrees = {
        "layout": options.layout in (None, layout),
        "shape": options.shape is None or _parse_shape(options.shape) == x.shape,
        "positions": options.positions is None,
        "offset": options.offset is None,
    }
    if clashing := [name for name, fine in agrees.items() if not fine]:
        raise CommandError(
            f"{file.path}: a vectors file states its own layout ({layout}), shape {x.shape} and positions, which the "
            f"port must use. Leave out {flag(clashing[0])}"
        )
    return x, layout, positions


def _lengths(file: ArrayFile, tokens: int) -> NDArray[np.intp]:
    """For each token, the length of its call."""
    calls = file.array(None, "", "calls")
    if calls.shape[1:] != (3,) or not np.array_equal([*calls[:, 0], tokens], [0, *calls[:, 1]]):
        raise CommandError(f"{file.path}: its calls do not cover its {tokens} tokens. Write it again")
    starts, stops, lengths = calls.T.astype(np.intp)
    return np.repeat(lengths, stops - starts)


def _own_dump(file: ArrayFile, options: DumpOptions, rope: Rope) -> tuple[NDArray[Any], str, NDArray[Any] | None]:
    before, layout = _features(file, options), options.layout
    if layout is None:
        raise CommandError(
            f"{file.path}: give --layout with a letter for each axis: b batch, h heads, s sequence and d features, "
            "such as bshd"
        )
    check_layout(layout)
    if options.shape is not None:
        shape = _parse_shape(options.shape)
        if before.ndim == len(shape) and before.shape != shape:
            raise CommandError(f"{file.path}: its shape is {before.shape}, but --shape says {shape}")
        before = file.reshaped(before, shape, "--shape")
    if before.ndim != len(layout):
        raise CommandError(
            f"{file.path}: --layout {layout} names {len(layout)} axes, but the shape is {before.shape}. "
            "Correct the layout, or give --shape"
        )
    if options.positions is None:
        return before, layout, None
    return before, layout, _positions(options.positions, options.positions_dtype, before.shape, layout, rope)


def _positions(argument: str, dtype: str | None, shape: tuple[int, ...], layout: str, rope: Rope) -> NDArray[Any]:
    file = files.read(argument)
    positions = file.array(dtype, "--positions-dtype")
    if positions.dtype.name not in ("float32", "float64") and positions.dtype.kind not in "iu":
        raise CommandError(f"{file.path}: positions must be integers, float32 or float64, got {positions.dtype.name}")
    sizes = dict(zip(layout, shape, strict=True))
    if positions.ndim != 1 or positions.size == sizes["s"]:
        return positions
    # A flat list holds every token's position in the order (b, s), and with axes all of a token's coordinates in turn.
    axes = (len(rope.axes.pairs),) if rope.axes else ()
    rows = 1 if axes and positions.size == sizes["s"] * axes[0] else sizes.get("b", 1)
    return file.reshaped(positions, (rows, sizes["s"], *axes), "the positions' shape")


def _features(file: ArrayFile, options: DumpOptions) -> NDArray[Any]:
    array = file.array(options.dtype, "--dtype")
    if array.dtype.name not in FLOATS:
        advice = ". If these are the bits of half-precision numbers, give --dtype" if array.itemsize == 2 else ""
        raise CommandError(f"{file.path}: must hold one of {', '.join(FLOATS)}, but holds {array.dtype.name}{advice}")
    return array


def _parse_shape(text: str) -> tuple[int, ...]:
    sizes = re.split(r"[,x\s]+", text.strip("()[], "))
    if not all(size.isdecimal() for size in sizes):
        raise CommandError(f"--shape must list the size of each axis, such as 1,64,8,128; got {text!r}")
    return tuple(map(int, sizes))
