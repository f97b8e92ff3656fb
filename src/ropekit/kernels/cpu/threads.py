"""Runs a job on one thread or several. On the OpenMP layer these are PyTorch's own, so the two do not compete."""

import sys
from functools import cache, partial
from typing import Any

import numba
from llvmlite import ir
from numba import types
from numba.core import cgutils

from . import forks
from . import job as j
from .disk import compiled
from .emit import I32, I64, VOID, Emitter, Value, step

_JOB = types.Bytes(types.uint8, 1, "C", readonly=True)


def available() -> int:
    """How many threads a call may use now."""
    torch = sys.modules.get("torch")
    wanted = min(numba.config.NUMBA_NUM_THREADS, torch.get_num_threads()) if torch else numba.config.NUMBA_NUM_THREADS
    # A forked child has lost the pool's threads, and would hang waiting for them.
    return wanted if wanted > 1 and not forks.is_child() and parallel() else 1


@cache
def serial() -> Any:
    """`run(job, tokens)`, which is quicker to enter than the same call through `ctypes`."""

    def run(job: bytes, tokens: int) -> Any:
        return _run_whole(job, tokens)

    return _entry(run, "serial", types.int64(_JOB, types.int64))


@cache
def parallel() -> Any:
    """`run(job, tokens, threads)`, or None where Numba has no layer that several threads may call at once."""

    def run(job: bytes, tokens: int, threads: int) -> Any:
        return _run_parts(job, tokens, threads)

    torch = sys.modules.get("torch")
    before = torch and torch.get_num_threads()
    numba.get_num_threads()  # starts the layer
    if torch:
        torch.set_num_threads(before)  # starting OpenMP has changed it
    if numba.threading_layer() == "workqueue":
        return None
    return _entry(run, "parallel", types.int64(_JOB, types.int64, types.int64))


def _entry(function: Any, name: str, signature: Any) -> Any:
    return compiled(partial(numba.njit, signature, nogil=True), function, name).get_overload(signature)


@step(returns=types.int64)
def _run_whole(e: Emitter, job: Value, tokens: Value) -> Value:
    return _run(e, _contents(e, job), I64(0), tokens)


@step(returns=types.int64)
def _run_parts(e: Emitter, job: Value, tokens: Value, threads: Value) -> Value:
    """Calls the layer as `numba.prange` does, which would take a second longer to compile.

    The layer runs a function in the form of a NumPy ufunc's loop. Ours has one "array", whose element addresses are
    the numbers of the parts, from 1 since the layer does not step a null pointer.
    """
    one, count = _on_stack(e, I64(1)), _on_stack(e, threads)
    shared = _on_stack(e, I64(0), _contents(e, job), tokens, threads)
    before = e.extern("get_num_threads", I64)
    e.extern("numba_parallel_for", VOID, _parts_loop(e), one, count, one, shared, I64(0), I64(1), threads)
    e.extern("set_num_threads", VOID, e.trunc(before, I32))  # the layer has set the calling thread's own count
    return e.word(shared, 0)


def _parts_loop(caller: Emitter) -> Value:
    function = ir.Function(caller.module, ir.FunctionType(VOID, [I64] * 4), "ropekit_parts")
    function.linkage = "internal"
    e = Emitter(caller.context, ir.IRBuilder(function.append_basic_block()))
    arrays, counts, _, shared = function.args
    job, tokens, parts = (e.word(shared, index) for index in (1, 2, 3))
    part = e.sub(e.word(arrays, 0), I64(1))
    first, last = (e.sdiv(e.mul(tokens, n), parts) for n in (part, e.add(part, e.word(counts, 0))))
    with e.nonzero(_run(e, job, first, last)):
        e.write(shared, I64(1))
    e.ret_void()
    return function


def _run(e: Emitter, job: Value, first: Value, last: Value) -> Value:
    return e.call_address(e.word(job, j.LOOP), I64, job, first, last)


def _contents(e: Emitter, job: Value) -> Value:
    """The address of a `bytes` object's contents, which Numba holds as it does an array."""
    return e.ptrtoint(e.extract_value(job, 4), I64)


def _on_stack(e: Emitter, *words: Value) -> Value:
    return e.ptrtoint(cgutils.alloca_once_value(e.builder, cgutils.pack_array(e.builder, words)), I64)
