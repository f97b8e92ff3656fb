"""The Triton kernel on CUDA and ROCm tensors, and the device's copy of the phases that it reads."""

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import lru_cache

import torch
from torch import Tensor

from ...kernels import Call, gpu
from ...plan import parse

_captured: dict[int, Tensor] = {}
"""Phases that a CUDA graph reads on every replay. They are never freed."""


class Launch:
    def __init__(self, device: torch.device, call: Call) -> None:
        self._device = device
        self._phases = _phases(call.plan.text, device)
        self._launch = gpu.Launch(call, self._phases)

    def __call__(
        self, offset: int, addresses: Sequence[int], tensors: Sequence[Tensor], outputs: Sequence[Tensor]
    ) -> None:
        with torch.cuda.device(self._device):  # Triton launches on the current device
            if torch.cuda.is_current_stream_capturing():
                _captured[id(self._phases)] = self._phases
            self._launch(offset, (*tensors, *outputs))


@lru_cache(maxsize=256)
def _phases(text: str, device: torch.device) -> Tensor:
    # Inference mode and the memory pool of `torch.compile`'s CUDA graphs belong to the calling thread. This tensor
    # outlives the call, so another thread makes it, outside both.
    table = gpu.phase_table(parse(text))
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(torch.tensor, table, device=device).result()
