"""`ropekit vectors`: writes fixed inputs for a port, with the results that it should give."""

from pathlib import Path

import numpy as np

from ..core.layout import check_layout
from ..diagnosis.dumps.tolerance import TOLERANCES, float32_error
from ..diagnosis.dumps.vectors import make_inputs
from ..rope import Rope
from . import array_files
from .terminal import CommandError, write_output


def save(rope: Rope, length: int, layout: str, path: Path) -> str:
    """Returns a line that says what the file holds."""
    check_layout(layout)
    fixed = rope.for_length(length)
    x, positions = make_inputs(fixed, length, layout)
    plain, coords = (None, positions) if rope.axes else (positions, None)
    expected = fixed(x.astype(np.float64), layout=layout, positions=plain, coords=coords)
    # No feature of x is above 1, so no pair of the result is longer than this.
    longest_pair = 2**0.5 * max(fixed.attention_factor, 1.0)
    info = {
        "layout": layout,
        "dtype": "float32",
        "rope": repr(rope),
        "length": length,
        "tolerance": {dtype: float(f"{longest_pair * relative:.2g}") for dtype, relative in TOLERANCES.items()},
        "tolerance_per_position": float(f"{longest_pair * float32_error(fixed.frequencies()).max(initial=0.0):.2g}"),
    }
    arrays = {"x": x, "positions": positions, "expected": expected.astype(np.float32)}
    write_output(path, array_files.write(path, arrays, info), "vectors", _is_vectors_file)
    return (
        f"{path}: x and expected {x.shape} in float32 and layout {layout}; "
        f"positions {positions.shape} in {positions.dtype}, from {positions.min():,} to {positions.max():,}"
    )


def _is_vectors_file(path: Path) -> bool:
    """One to which a port has added its own output no longer counts."""
    try:
        file = array_files.read(str(path))
    except CommandError:
        return False
    return bool(file.info) and set(file.arrays) == {"x", "positions", "expected"}
