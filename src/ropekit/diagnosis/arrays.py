"""The arrays that a diagnosis works on: NumPy's, whichever library the user's came from."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float64]
Indices = NDArray[np.intp]
Flags = NDArray[np.bool_]
Rotations = NDArray[np.complex128]
"""A rotation for each pair, on the last axis, as the complex number `cos + 1j * sin`."""


def as_numpy(array: Any, dtype: str = "float64") -> NDArray[Any]:
    """A copy of a NumPy, PyTorch or JAX array from any device."""
    if hasattr(array, "detach"):
        tensor = array.detach().cpu()
        array = (tensor.float() if dtype == "float32" else tensor.double()).numpy()
    return np.array(array, dtype, order="C")


def swap_heads_and_sequence(layout: str) -> str:
    return layout.translate(str.maketrans("hs", "sh"))
