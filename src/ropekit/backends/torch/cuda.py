"""The Triton kernel on CUDA and ROCm tensors, and the device's copy of the phases that it reads."""

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cache, lru_cache

import torch
from torch import Tensor

from ...core.call import Call, named_arrays
from ...core.layout import FLOAT8_MAX
from ...core.plan import parse
from ...kernels import gpu
from ...kernels.spec import Spec

_captured: dict[int, Tensor] = {}
"""Phases that a CUDA graph reads on every replay. They are never freed."""


def kernel_for(call: Call) -> type["Kernel"] | None:
    """Triton has no target below NVIDIA's Volta, and some of its releases have no bfloat16 below Ampere."""
    generation = _generation(call.xs[0].device)
    if generation < 7 or call.xs[0].shape[-1] > gpu.MAX_HEAD_DIM:
        return None
    if generation < 8 and any(t.dtype == torch.bfloat16 for _, t in named_arrays(call)):
        return None
    return Kernel


class Kernel(gpu.Kernel):
    """For one device, since the device is part of the key that finds a kernel."""

    warps = gpu.THREADS // (64 if torch.version.hip else 32)

    def __init__(self, spec: Spec) -> None:
        super().__init__(spec)
        self._plan = spec.plan.text
        self._float8 = [i for i, port in enumerate(spec.arrays) if port.dtype in FLOAT8_MAX]
        self._device: torch.device | None = None

    def run(self, words: Sequence[int], arrays: tuple[Tensor, ...], checked: bool) -> bool:
        if self._device is None:
            self.phases, self._device = _phases(self._plan, arrays[0].device), arrays[0].device
        if self._float8:  # as bytes, since Triton refuses float8 pointers on older devices
            arrays = tuple([t.view(torch.uint8) if i in self._float8 else t for i, t in enumerate(arrays)])
        if torch.cuda.current_device() == self._device.index:
            return self._run_here(words, arrays, checked)
        with torch.cuda.device(self._device):  # Triton launches on the current device
            return self._run_here(words, arrays, checked)

    def _run_here(self, words: Sequence[int], arrays: tuple[Tensor, ...], checked: bool) -> bool:
        if id(self.phases) not in _captured and torch.cuda.is_current_stream_capturing():
            _captured[id(self.phases)] = self.phases
        return super().run(words, arrays, checked)


@cache
def _generation(device: torch.device) -> int:
    return torch.cuda.get_device_capability(device)[0]


@lru_cache(maxsize=256)
def _phases(text: str, device: torch.device) -> Tensor:
    # Inference mode and the memory pool of `torch.compile`'s CUDA graphs belong to the calling thread. This tensor
    # outlives the call, so another thread makes it, outside both.
    table = gpu.phase_table(parse(text))
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(torch.tensor, table, device=device).result()
