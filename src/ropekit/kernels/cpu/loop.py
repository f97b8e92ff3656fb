"""The CPU kernel's outer loop.

For a tile of tokens it writes cos and sin into a small buffer. Then it has every head of every operand turned by them.
"""

from collections.abc import Callable
from typing import Any, TypeAlias

import numba
from numba import types
from numba.core import cgutils

from . import job as j
from .angles import add_coordinate, copy_tables, noted_angles, whole_angles
from .emit import I64, POINTER, VOID, Emitter, Value, step
from .sources import number

Job: TypeAlias = Any
SIGNATURE = types.int64(types.CPointer(types.int64), types.int64, types.int64)


def specialise(real: int) -> Callable[[Job, int, int], int]:
    """The source of the loop that computes in floats of `real` bytes."""

    def loop(job: Job, first: int, last: int) -> int:
        """Rotates the tokens from `first` up to `last`, counted through all batch rows. 1 means out of memory."""
        row_size = job[j.ROW_SIZE]
        memory = _malloc((job[j.TILE] + 1) * row_size + 64)
        if memory == 0:
            return 1
        scratch = (memory + 63) & -64
        rows = scratch + row_size
        while first < last:
            row, token = first // job[j.LENGTH], first % job[j.LENGTH]
            turned, position, end = _sequence(job, row, token)
            count = min(min(job[j.TILE], last - first), end - token)
            for head in range(job[j.TABLE_HEADS]):
                for t in range(count * turned):
                    at = rows + t * row_size
                    if job[j.COS]:
                        copy_tables(real, job, at, row, token + t, head)
                        continue
                    whole, axis = t, 0
                    while axis < job[j.COORDINATES]:
                        whole, rest = number(job, j.POSITIONS, row, token + t, axis)
                        if job[j.COORDINATES] == 1 and rest == 0:
                            break
                        add_coordinate(job, scratch, axis, position + whole, rest)
                        axis += 1
                    if axis:
                        noted_angles(real, job, at, scratch)
                    else:
                        whole_angles(real, job, at, position + whole)
                for n in range(job[j.OPERANDS]):
                    _rotate_tile(job, j.FIRST_OPERAND + j.OPERAND_WORDS * n, row, token, head, count, rows * turned)
            first += count
        _free(memory)
        return 0

    return loop


@numba.njit(no_cpython_wrapper=True, no_cfunc_wrapper=True)
def _sequence(job: Job, row: int, token: int) -> tuple[int, int, int]:
    """For a token: 1, or 0 for padding; its position, less any given one; and where its sequence ends along s."""
    sequence, origin, end = row, 0, job[j.LENGTH]
    if job[j.BOUNDARIES]:
        sequence, above = -1, job[j.SEQUENCES] + 1
        while above - sequence > 1:  # `end` stays past the token, whatever the boundaries hold
            middle = (sequence + above) >> 1
            boundary = number(job, j.BOUNDARIES, 0, middle, 0)[0]
            if boundary <= token:
                sequence, origin = middle, boundary
            else:
                above, end = middle, min(boundary, end)
        if sequence < 0 or sequence == job[j.SEQUENCES]:
            return 0, 0, end
    position = job[job[j.INT_OFFSET]]
    if job[j.OFFSET]:
        position += number(job, j.OFFSET, 0, sequence, 0)[0]
    return 1, position if job[j.POSITIONS] else position + token - origin, end


@step()
def _rotate_tile(
    e: Emitter, job: Value, block: Value, row: Value, token: Value, head: Value, count: Value, rows: Value
) -> None:
    """Copies the features that stay, and calls the inner loop for the others. `rows` is 0 for padding."""
    operand = e.at(job, block, 8)
    heads = e.word(operand, j.HEADS)
    x, y = (e.word(job, e.word(operand, index)) for index in (j.X_INDEX, j.Y_INDEX))
    for index, x_stride, y_stride in (
        (row, j.X_BATCH, j.Y_BATCH),
        (token, j.X_TOKEN, j.Y_TOKEN),
        (head, j.X_HEAD, j.Y_HEAD),
    ):
        x, y = e.at(x, index, e.word(operand, x_stride)), e.at(y, index, e.word(operand, y_stride))
    start = e.word(job, j.START)
    stop = e.select(e.icmp_signed("==", rows, I64(0)), start, e.word(job, j.STOP))
    for first, size in ((I64(0), start), (stop, e.sub(e.word(job, j.HEAD_SIZE), stop))):
        with e.nonzero(e.sub(x, y)), e.nonzero(size), e.loop(I64(0), count) as t, e.loop(I64(0), heads) as h:
            source = e.at(e.at(e.add(x, first), t, e.word(operand, j.X_TOKEN)), h, e.word(operand, j.X_HEAD))
            target = e.at(e.at(e.add(y, first), t, e.word(operand, j.Y_TOKEN)), h, e.word(operand, j.Y_HEAD))
            cgutils.raw_memcpy(e.builder, e.inttoptr(target, POINTER), e.inttoptr(source, POINTER), size, 1)
    with e.nonzero(rows):
        e.call_address(e.word(job, j.TURN), VOID, operand, e.add(x, start), e.add(y, start), rows, count, heads)


_malloc = step(returns=types.int64)(lambda e, size: e.ptrtoint(e.extern("malloc", POINTER, size), I64))
_free = step()(lambda e, address: e.extern("free", VOID, e.inttoptr(address, POINTER)))
