"""The fused CPU kernel, compiled by Numba on first use and kept on disk."""

import struct
from collections.abc import Sequence
from functools import cache
from typing import Any

from ...core.layout import Array
from ...core.plan import phases
from .. import REAL_SIZE, disk
from .. import job as j
from ..spec import Operand, Spec
from . import loop, start, threads, tile, words
from .head import Head, head_of

_STREAM_BYTES = 2**24
"""An output this large would not stay in the caches. Writing past them saves reading each line first."""
_WEIGHT_GRAD_TOKENS, _WEIGHT_GRAD_ROWS = 16, 256


class Kernel:
    def __init__(self, spec: Spec) -> None:
        self._spec = spec
        self._format = j.Format(spec, words.operand_at(len(spec.operands)) - j.HEADER_WORDS)
        self._phases = phases(spec.plan.text)  # keeps alive what the job points to
        self._heads = [head_of(spec, operand) for operand in spec.operands]
        padded = spec.sources.cu_seqlens is not None
        inner = [(_tile(head).address, _tile(head.unrotated()).address if padded else 0) for head in self._heads]
        outer = _loop(REAL_SIZE[spec.dtype]).address
        self._job = self._format.start(words.build(spec, self._format, self._phases, outer, inner))
        self._pack, self._start = self._format.pack, start.compiled()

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
        if status == start.OUT_OF_MEMORY:
            raise MemoryError("the CPU kernel could not allocate its buffer for cos and sin")
        return bool(status == start.DONE)

    def _run_large(self, job: bytearray, size: int) -> int:
        """`size` is that of the inputs, in bytes."""
        if size >= _STREAM_BYTES:
            for i, (operand, head) in enumerate(zip(self._spec.operands, self._heads, strict=True)):
                if self._can_stream(memoryview(job).cast("q"), operand, head.write_alignment()):
                    address = _tile(head._replace(streams=True)).address
                    struct.pack_into("q", job, 8 * (words.operand_at(i) + words.ROTATE), address)
        return start.OUT_OF_MEMORY if threads.run(job, size // threads.BYTES_PER_THREAD) else start.DONE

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
