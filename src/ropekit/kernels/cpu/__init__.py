"""The fused CPU kernel, compiled by Numba on first use and kept on disk."""

from collections.abc import Sequence
from functools import cache, partial
from typing import Any

import numba

from ...layout import ITEMSIZE
from ...plan import phases
from .. import REAL_SIZE, Call
from . import job, loop, threads, turn
from .disk import compiled

_BYTES_PER_THREAD = 131072
"""Waking a thread for less costs more than it gains."""
_STREAM_BYTES = 2**24
"""An output this large would not stay in the caches. Writing past them saves reading each line first."""


class Launch:
    """Runs calls of one `Call`'s shapes."""

    def __init__(self, call: Call) -> None:
        size, self._tokens = ITEMSIZE[call.dtype], call.batch * call.length
        total = self._tokens * sum(operand.heads for operand in call.operands) * call.head_dim * size
        # Features that stay are copied by plain writes, which must not share a line with streamed ones.
        streams = total >= _STREAM_BYTES and not call.inplace and 2 * call.pairs == call.head_dim
        outer, inner = _loop(REAL_SIZE[call.dtype]), _turn(call.dtype, call.plan.pairing, call.pairs, streams)
        self._phases = phases(call.plan.text)  # keeps alive what the job points to
        self._fixed = job.fixed_part(call, outer.address, inner.address, self._phases)
        self._pack = job.changing_part(call).pack
        self._threads = min(total // _BYTES_PER_THREAD, self._tokens)

    def __call__(self, offset: int, addresses: Sequence[int], *arrays: object) -> None:
        """`addresses`: of the inputs, the sources and the outputs. The GIL is released meanwhile."""
        words = self._fixed + self._pack(offset, *addresses)
        if self._threads > 1 and (count := threads.available()) > 1:
            failed = threads.parallel()(words, self._tokens, min(count, self._threads))
        else:
            failed = threads.serial()(words, self._tokens)
        if failed:
            raise MemoryError("the CPU kernel could not allocate its buffer for cos and sin")


@cache
def _loop(real: int) -> Any:
    return compiled(partial(numba.cfunc, loop.SIGNATURE), loop.specialise(real), f"loop_{real}")


@cache
def _turn(dtype: str, pairing: str, pairs: int, streams: bool) -> Any:
    source = turn.specialise(dtype, pairing, pairs, streams)
    return compiled(partial(numba.cfunc, turn.SIGNATURE), source, f"turn_{dtype}_{pairing}_{pairs}_{streams}")
