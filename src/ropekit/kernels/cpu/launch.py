"""Where Python enters the CPU kernel. A small call is checked and run in one compiled step, which holds the GIL."""

import struct
from collections.abc import Sequence
from functools import cache
from typing import Any

from numba import types

from ...core.layout import Array
from ...core.plan import POSITION_LIMIT, phases
from ...kv_cache import LEAST_SCALE, MOST_SCALE
from .. import REAL_SIZE, disk, gate
from .. import job as j
from ..gate import Job, inner
from ..spec import Operand, Spec
from . import loop, threads, tile
from . import words as w
from .head import Head, head_of
from .llvm import F64, I64, Emitter, Value, step
from .threads import run_loop

_STREAM_BYTES = 2**24
"""An output this large would not stay in the caches. Writing past them saves reading each line first."""
_WEIGHT_GRAD_TOKENS, _WEIGHT_GRAD_ROWS = 16, 256
DONE, REFUSED, OUT_OF_MEMORY = 0, -1, -2


class Kernel:
    def __init__(self, spec: Spec) -> None:
        self._spec = spec
        self._format = j.Format(spec, w.operand_at(len(spec.operands)) - j.HEADER_WORDS)
        self._phases = phases(spec.plan.text)  # keeps alive what the job points to
        self._heads = [head_of(spec, operand) for operand in spec.operands]
        padded = spec.sources.cu_seqlens is not None
        inner = [(_tile(head).address, _tile(head.unrotated()).address if padded else 0) for head in self._heads]
        outer = _loop(REAL_SIZE[spec.dtype]).address
        self._job = self._format.start(w.build(spec, self._format, self._phases, outer, inner))
        self._pack, self._start = self._format.pack, _start()

    @staticmethod
    def weight_grad_rows(tokens: int, head_dim: int, by_head: bool) -> int:
        """Each row sums a fixed run of tokens, so the gradient depends on neither timing nor the number of threads."""
        return min(-(-tokens // _WEIGHT_GRAD_TOKENS), _WEIGHT_GRAD_ROWS)

    def run(self, words: Sequence[int], arrays: tuple[Array, ...], checked: bool) -> bool:
        job = self._job + self._pack(id(arrays), *words)
        if checked:
            memoryview(job).cast("q")[j.CHECKED] = 1
        if not (status := self._start(job, threads.BYTES_PER_THREAD)):
            return True
        if status > 0:
            status = self._run_large(job, status)
        if status == OUT_OF_MEMORY:
            raise MemoryError("the CPU kernel could not allocate its buffer for cos and sin")
        return bool(status == DONE)

    def _run_large(self, job: bytearray, size: int) -> int:
        """`size` is that of the inputs, in bytes."""
        if size >= _STREAM_BYTES:
            for i, (operand, head) in enumerate(zip(self._spec.operands, self._heads, strict=True)):
                if self._can_stream(memoryview(job).cast("q"), operand, head.write_alignment()):
                    address = _tile(head._replace(streams=True)).address
                    struct.pack_into("q", job, 8 * (w.operand_at(i) + w.ROTATE), address)
        return OUT_OF_MEMORY if threads.run(job, size // threads.BYTES_PER_THREAD) else DONE

    def _can_stream(self, job: memoryview, operand: Operand, alignment: int) -> bool:
        x, out = self._format.block(operand.x), self._format.block(operand.out)
        steps = job[out + j.ADDRESS], *job[out + j.STRIDE : out + j.STRIDE + j.D]
        in_place = job[x + j.ADDRESS] == job[out + j.ADDRESS]
        return alignment >= 16 and not in_place and not any(step % alignment for step in steps)  # as x86 requires


@cache
def _loop(real: int) -> Any:
    return disk.callback(loop.specialise(real), f"loop_{real}", loop.SIGNATURE)


@cache
def _tile(head: Head) -> Any:
    return disk.callback(tile.specialise(head), f"tile_{head.name()}", tile.SIGNATURE)


@cache
def _start() -> Any:
    """`start(job, bytes_per_thread)`: a status, or for a call worth several threads the size of its inputs."""

    def start(buffer: bytearray, bytes_per_thread: int) -> Any:
        job = gate.words_of(buffer)
        if not (gate.admit(job) and _values_fit(job)):
            return REFUSED
        size = _count(job)
        if size >= 2 * bytes_per_thread:
            return size
        return OUT_OF_MEMORY if size and run_loop(job, 0, job[w.TOKENS]) else DONE

    return disk.entry(start, "start", types.int64(gate.BUFFER, types.int64), nogil=False)


@inner
def _values_fit(job: Job) -> bool:
    """What `checks.check_values` asks. That may also clear positions that offsets bring back within the limit."""
    cu_seqlens, pool, fit = job[w.CU_SEQLENS], job[w.POOL], True
    if cu_seqlens:
        least, most = 0, 0
        for i in range(job[cu_seqlens + j.SIZE + j.S]):
            boundary = w.integer(job, cu_seqlens, 0, i)
            fit &= least <= boundary <= most
            least, most = boundary, job[job[j.FIRST_PORT] + j.SIZE + j.S]
    if not job[j.CHECKED]:
        fit &= _largest(job, job[w.PLACES], True) < POSITION_LIMIT
        fit &= _largest(job, job[w.OFFSETS], True) < POSITION_LIMIT
    if pool:
        fit &= _largest(job, job[w.SLOTS], False) < job[pool + j.SIZE + j.B] * job[pool + j.SIZE + j.S]
        for operand in range(w.FIRST_OPERAND, job[w.OPERANDS_END], w.OPERAND_WORDS):
            if job[operand + w.SCALE_ARRAY]:
                fit &= LEAST_SCALE <= _largest(job, job[operand + w.SCALE_ARRAY], False) <= MOST_SCALE
    return fit


@step(returns=types.float64)
def _largest(e: Emitter, job: Value, block: Value, by_size: Value) -> Value:
    """Of an array's numbers, or of their sizes. NaN does not count, and without any number the result is -1."""
    largest = e.variable(F64(-1))
    with e.nonzero(block):
        rows, tokens, axes = (e.word(e.at(job, block, 8), j.SIZE + axis) for axis in (j.B, j.S, j.H))
        with e.loop(I64(0), rows) as row, e.loop(I64(0), tokens) as token, e.loop(I64(0), axes) as axis:
            at = job, block, row, token, axis
            value = e.fadd(e.sitofp(w.read_integer(e, *at), F64), w.read_float(e, *at))
            value = e.select(by_size, e.extern("llvm.fabs.f64", F64, value), value)
            e.store(e.select(e.fcmp_ordered(">", value, e.load(largest)), value, e.load(largest)), largest)
    return e.load(largest)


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
