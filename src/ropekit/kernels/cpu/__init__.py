"""The fused CPU kernel, compiled by Numba once for each dtype and pairing."""

import ctypes
from collections.abc import Sequence
from functools import cache
from typing import Any

import numba

from ...layout import ITEMSIZE
from ...plan import phases
from .. import Call
from . import job, loop, threads
from .disk import compiled

_BUFFER_BYTES = 16384
"""A tile's cos and sin take at most this, so that they stay in the L1 cache."""
_BYTES_PER_THREAD = 131072
"""Waking a thread for less costs more than it gains."""


class Launch:
    """Runs calls of one `Call`'s shapes."""

    def __init__(self, call: Call) -> None:
        kernel = _kernel(call.dtype, call.plan.pairing)
        size = ITEMSIZE[call.dtype]
        tile = min(max(_BUFFER_BYTES // (2 * max(size, 4) * max(call.pairs, 16)), 1), call.length)
        self._phases = phases(call.plan.text)  # keeps alive what the job points to
        self._fixed = job.fixed_part(call, kernel.address, tile, self._phases)
        self._pack = job.changing_part(call).pack
        self._tokens = call.batch * call.length
        total = self._tokens * sum(operand.heads for operand in call.operands) * call.head_dim * size
        self._threads = min(total // _BYTES_PER_THREAD, self._tokens)
        self._serial = _SERIAL(kernel.address)

    def __call__(self, offset: int, addresses: Sequence[int], *arrays: object) -> None:
        """`addresses`: of the inputs, the sources and the outputs. The GIL is released meanwhile."""
        words = self._fixed + self._pack(offset, *addresses)
        if self._threads > 1 and (count := threads.available()) > 1:
            failed = threads.runner()(words, self._tokens, min(count, self._threads))
        else:
            failed = self._serial(words, 0, self._tokens)
        if failed:
            raise MemoryError("the CPU kernel could not allocate its buffer for cos and sin")


_SERIAL = ctypes.CFUNCTYPE(ctypes.c_int64, ctypes.c_char_p, ctypes.c_int64, ctypes.c_int64)


@cache
def _kernel(dtype: str, pairing: str) -> Any:
    return compiled(
        lambda cache: numba.cfunc(loop.SIGNATURE, cache=cache, error_model="numpy"),
        loop.specialise(dtype, pairing),
        f"{dtype}_{pairing}",
    )
