"""The back end of NumPy arrays inside `torch.compile`, which holds them as tensors."""

from typing import Any

import numpy as np
import torch

from ...core.call import Call, converted, results_of
from ...core.layout import Array
from ..numpy import compact, unit_rows
from . import run as run_on_tensors

__all__ = ["compact", "run", "unit_rows"]


def run(call: Call) -> tuple[Array, ...]:
    results = run_on_tensors(converted(call, _as_tensor))
    return results_of(call) if call.inplace else call.outs or tuple([y.numpy() for y in results])


def _as_tensor(name: str, array: Any) -> Any:
    return torch.from_numpy(array) if isinstance(array, np.ndarray) else array
