"""`ropekit check`: reads the dumps that its options name, as the arguments of `diagnose_arrays`."""

import re
from dataclasses import dataclass, replace
from typing import Any

from numpy.typing import NDArray

from ..core.layout import FLOATS, check_layout
from ..rope import Rope
from . import array_files
from .array_files import ArrayFile, only_array, reshaped
from .terminal import CommandError, flag

EXIT_STATUS = {"right": 0, "wrong": 1, "cannot tell": 3}


@dataclass(frozen=True)
class DumpOptions:
    before: str
    after: str
    layout: str | None
    positions: str | None
    offset: int | None
    dtype: str | None
    shape: str | None
    positions_dtype: str | None


def read_dumps(options: DumpOptions, rope: Rope) -> dict[str, Any]:
    file = array_files.read(options.before)
    before, layout, positions = _vectors(file, options) if file.info else _own_dump(file, options, rope)
    if before.shape[-1] != rope.head_dim:
        raise CommandError(
            f"{file.path}: its last axis must be the model's head_dim ({rope.head_dim}), but its shape is "
            f"{before.shape}. If heads and features share one axis, split it with --shape"
        )
    file = array_files.read(options.after)
    after = _features(file, options)
    if after.ndim != before.ndim:
        after = reshaped(file, after, before.shape, "the shape of --before")
    return {"before": before, "after": after, "layout": layout, "positions": positions, "offset": options.offset or 0}


def _vectors(file: ArrayFile, options: DumpOptions) -> tuple[NDArray[Any], str, NDArray[Any]]:
    layout = file.info.get("layout") if isinstance(file.info, dict) else None
    if not isinstance(layout, str) or not {"x", "positions"} <= set(file.arrays):
        raise CommandError(f"{file.path}: lacks the x, positions or layout of a vectors file. Write it again")
    x, positions = (
        only_array(replace(file, arrays={name: file.arrays[name]}), None, "") for name in ("x", "positions")
    )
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
        before = reshaped(file, before, shape, "--shape")
    if before.ndim != len(layout):
        raise CommandError(
            f"{file.path}: --layout {layout} names {len(layout)} axes, but the shape is {before.shape}. "
            "Correct the layout, or give --shape"
        )
    if options.positions is None:
        return before, layout, None
    return before, layout, _positions(options.positions, options.positions_dtype, before.shape, layout, rope)


def _positions(argument: str, dtype: str | None, shape: tuple[int, ...], layout: str, rope: Rope) -> NDArray[Any]:
    file = array_files.read(argument)
    positions = only_array(file, dtype, "--positions-dtype")
    if positions.dtype.name not in ("float32", "float64") and positions.dtype.kind not in "iu":
        raise CommandError(f"{file.path}: positions must be integers, float32 or float64, got {positions.dtype.name}")
    sizes = dict(zip(layout, shape, strict=True))
    if positions.ndim != 1 or positions.size == sizes["s"]:
        return positions
    # A flat list holds every token's position in the order (b, s), and with axes all of a token's coordinates in turn.
    axes = (len(rope.axes.pairs),) if rope.axes else ()
    rows = 1 if axes and positions.size == sizes["s"] * axes[0] else sizes.get("b", 1)
    return reshaped(file, positions, (rows, sizes["s"], *axes), "the positions' shape")


def _features(file: ArrayFile, options: DumpOptions) -> NDArray[Any]:
    array = only_array(file, options.dtype, "--dtype")
    if array.dtype.name not in FLOATS:
        advice = ". If these are the bits of half-precision numbers, give --dtype" if array.itemsize == 2 else ""
        raise CommandError(f"{file.path}: must hold one of {', '.join(FLOATS)}, but holds {array.dtype.name}{advice}")
    return array


def _parse_shape(text: str) -> tuple[int, ...]:
    sizes = re.split(r"[,x\s]+", text.strip("()[], "))
    if not all(size.isdecimal() for size in sizes):
        raise CommandError(f"--shape must list the size of each axis, such as 1,64,8,128; got {text!r}")
    return tuple(map(int, sizes))
