"""Where Python enters the CPU kernel. A small call is checked and run in this one step, which holds the GIL."""

from functools import cache
from typing import Any

from numba import types

from .. import disk, gate
from .. import job as j
from ..gate import Job, inner
from . import words as w
from .emit import I64, Emitter, Value, step
from .sources import integer

DONE, REFUSED, OUT_OF_MEMORY = 0, -1, -2


@cache
def compiled() -> Any:
    """`start(job, bytes_per_thread)`: a status, or for a call worth several threads the size of its inputs."""

    def start(buffer: bytearray, bytes_per_thread: int) -> Any:
        job = gate.words_of(buffer)
        if not (gate.admit(job) and _contents_fit(job)):
            return REFUSED
        size = _count(job)
        if size >= 2 * bytes_per_thread:
            return size
        return OUT_OF_MEMORY if size and run_loop(job, 0, job[w.TOKENS]) else DONE

    return disk.entry(start, "start", types.int64(gate.BUFFER, types.int64), nogil=False)


@inner
def _contents_fit(job: Job) -> bool:
    """What `checks.check_boundaries` and `checks.check_last_slot` ask."""
    boundaries, slots, pool = job[w.BOUNDARIES], job[w.SLOTS], job[w.POOL]
    if boundaries:
        least, most = 0, 0
        for i in range(job[boundaries + j.SIZE + j.S]):
            boundary = integer(job, boundaries, 0, i)
            if not least <= boundary <= most:
                return False
            least, most = boundary, job[job[j.FIRST_PORT] + j.SIZE + j.S]
    if slots:
        for row in range(job[slots + j.SIZE + j.B]):
            for token in range(job[slots + j.SIZE + j.S]):
                if integer(job, slots, row, token) >= job[pool + j.SIZE + j.B] * job[pool + j.SIZE + j.S]:
                    return False
    return True


@inner
def _count(job: Job) -> int:
    """Fills in the header's counts, and returns the bytes of the inputs."""
    first, size = job[j.FIRST_PORT], 0
    job[w.LENGTH] = job[first + j.SIZE + j.S]
    tokens = job[w.TOKENS] = job[first + j.SIZE + j.B] * job[w.LENGTH]
    if job[w.WEIGHT_GRAD_ROWS]:
        job[w.SPAN] = -(-tokens // job[job[w.WEIGHT_GRAD_ROWS] + j.SIZE + j.B])
    for operand in range(w.FIRST_OPERAND, job[w.OPERANDS_END], w.OPERAND_WORDS):
        x = job[operand + w.X]
        size += tokens * job[x + j.SIZE + j.H] * job[x + j.SIZE + j.D] * job[x + j.ITEM_SIZE]
    return size


@step(returns=types.int64)
def run_loop(e: Emitter, job: Value, first: Value, last: Value) -> Value:
    return e.call_address(e.word(job, w.LOOP), I64, job, first, last)
