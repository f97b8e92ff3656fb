"""Shares a job out among threads. On the OpenMP layer these are PyTorch's own, so neither spins against the other."""

import sys
from functools import cache
from typing import Any

import numba
from llvmlite import ir
from numba import types

from . import forks
from . import job as j
from .disk import compiled
from .emit import I32, I64, Emitter, Value, step


def available() -> int:
    """How many threads a call may use now."""
    torch = sys.modules.get("torch")
    wanted = min(numba.config.NUMBA_NUM_THREADS, torch.get_num_threads()) if torch else numba.config.NUMBA_NUM_THREADS
    # A forked child has lost the pool's threads, and would hang waiting for them.
    return wanted if wanted > 1 and not forks.is_child() and runner() else 1


@cache
def runner() -> Any:
    """`run(job, tokens, threads)`, or None where Numba has no layer that several threads may call at once."""
    torch = sys.modules.get("torch")
    before = torch and torch.get_num_threads()
    numba.get_num_threads()  # starts the layer
    if torch:
        torch.set_num_threads(before)  # starting OpenMP has changed it
    if numba.threading_layer() == "workqueue":
        return None
    signature = types.int64(types.Bytes(types.uint8, 1, "C", readonly=True), types.int64, types.int64)
    return compiled(
        lambda cache: numba.njit(signature, parallel=True, nogil=True, cache=cache, error_model="numpy"), _run, "run"
    ).get_overload(signature)


@step(returns=types.int64)
def _address(e: Emitter, job: Value) -> Value:
    """Of a `bytes` object's contents, which Numba holds as it does an array."""
    return e.ptrtoint(e.extract_value(job, 4), I64)


@step(returns=types.int64)
def _call_kernel(e: Emitter, job: Value, first: Value, last: Value) -> Value:
    kind = ir.FunctionType(I64, [I64, I64, I64])
    return e.call(e.inttoptr(e.read(e.at(job, I64(j.KERNEL), 8), I64), kind.as_pointer()), [job, first, last])


@step(returns=types.int64)
def _swap_thread_count(e: Emitter, count: Value) -> Value:
    """`numba.set_num_threads`, which the disk cache cannot hold. The count belongs to the calling thread."""
    before = e.extern("get_num_threads", I64)
    e.extern("set_num_threads", ir.VoidType(), e.trunc(count, I32))
    return before


def _run(job: bytes, tokens: int, threads: int) -> int:
    address = _address(job)
    before = _swap_thread_count(threads)
    failures = 0
    for part in numba.prange(threads):
        failures += _call_kernel(
            address, tokens * types.int64(part) // threads, tokens * types.int64(part + 1) // threads
        )
    _swap_thread_count(before)
    return failures
