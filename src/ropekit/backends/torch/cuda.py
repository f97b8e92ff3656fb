"""The Triton kernel on CUDA and ROCm tensors, and the device's copy of the phases that it reads."""

import os
import shutil
import warnings
from collections.abc import Sequence
from concurrent.futures import Future
from functools import cache, lru_cache
from threading import Thread

import torch
import triton
from torch import Tensor

from ...core.call import Call, named_arrays
from ...core.plan import parse
from ...kernels.gpu import launch
from ...kernels.spec import Spec

_captured: dict[int, Tensor] = {}
"""Phases that a CUDA graph reads on every replay. They are never freed."""


def kernel_for(call: Call) -> type["Kernel"] | None:
    """Triton has no target below NVIDIA's Volta, and some of its releases have no bfloat16 below Ampere."""
    generation = _generation(call.xs[0].device)
    if generation < 7 or call.xs[0].shape[-1] > launch.MAX_HEAD_DIM:
        return None
    if generation < 8 and any(t.dtype == torch.bfloat16 for _, t in named_arrays(call)):
        return None
    return Kernel if _triton_can_launch() else None


class Kernel(launch.Kernel):
    """For one device, since the device is part of the key that finds a kernel."""

    def __init__(self, spec: Spec) -> None:
        super().__init__(spec, is_rocm=torch.version.hip is not None)
        self._plan = spec.plan.text

    def run(self, words: Sequence[int], arrays: tuple[Tensor, ...], checked: bool) -> bool:
        if self.phases is None:
            self._device, self.phases = arrays[0].device.index, _phases(self._plan, arrays[0].device)
        if torch.cuda.current_device() != self._device:
            with torch.cuda.device(self._device):  # Triton launches on the current device
                return self.run(words, arrays, checked)
        if torch.cuda.is_current_stream_capturing():
            _captured[id(self.phases)] = self.phases
        return launch.Kernel.run(self, words, arrays, checked)


@cache
def _generation(device: torch.device) -> int:
    return torch.cuda.get_device_capability(device)[0]


@cache
def _triton_can_launch() -> bool:
    """Triton builds its driver from C, with Python's headers, and some releases also build each kernel's launcher."""
    try:
        if not shutil.which(os.environ.get("CC") or shutil.which("gcc") or "clang"):  # the driver may be in its cache
            raise RuntimeError("it finds no C compiler; install gcc or clang, or name one in CC")
        triton.runtime.driver.active.get_current_target()
    except Exception as error:  # Triton raises several kinds, AssertionError among them
        message = f"ropekit uses its unfused formula on the GPU, which is slower, because Triton cannot start: {error}"
        warnings.warn(message, RuntimeWarning, stacklevel=1)
        return False
    return True


@lru_cache(maxsize=256)
def _phases(text: str, device: torch.device) -> Tensor:
    # Inference mode and the memory pool of `torch.compile`'s CUDA graphs belong to the calling thread. This tensor
    # outlives the call, so another thread makes it, outside both. An executor would refuse once the main thread ends.
    made: Future[Tensor] = Future()

    def make() -> None:
        try:
            made.set_result(torch.tensor(launch.phase_table(parse(text)), device=device))
        except BaseException as error:
            made.set_exception(error)

    Thread(target=make).start()
    return made.result()
