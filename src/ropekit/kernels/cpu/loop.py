"""The CPU kernel's serial loop.

For a tile of tokens it writes cos and sin into a small buffer, and then turns every head of every operand with them.
"""

import math
from collections.abc import Callable
from typing import Any, TypeAlias

import numba
from llvmlite import ir
from numba import types

from ...layout import FLOATS, ITEMSIZE
from . import job as j
from .angles import add_coordinate, copy_table, noted_angles, whole_angles
from .emit import I64, POINTER, WIDTH, read_float32, read_float64, read_int32, read_int64, step
from .turn import copy_heads, turn_heads

Job: TypeAlias = Any
SIGNATURE = types.int64(types.CPointer(types.int64), types.int64, types.int64)

_helper = numba.njit(no_cpython_wrapper=True, no_cfunc_wrapper=True)
_malloc = step(returns=types.int64)(lambda e, size: e.ptrtoint(e.extern("malloc", POINTER, size), I64))
_free = step()(lambda e, address: e.extern("free", ir.VoidType(), e.inttoptr(address, POINTER)))


@step(returns=types.int64)
def _element(e: Any, job: Any, source: Any, row: Any, token: Any, head: Any) -> Any:
    """An address in a source."""

    def word(index: Any) -> Any:
        return e.load(e.gep(job, [index]))

    address = word(word(e.add(source, I64(j.INDEX))))
    for index, stride in ((row, j.BATCH_STRIDE), (token, j.TOKEN_STRIDE), (head, j.HEAD_STRIDE)):
        address = e.at(address, index, word(e.add(source, I64(stride))))
    return address


@_helper
def _number(dtype: int, address: int) -> tuple[int, float]:
    """An element of a source, as an integer and a fraction. The fraction is NaN for what has no angle."""
    if dtype == j.INT64:
        return read_int64(address), 0.0
    if dtype == j.INT32:
        return read_int32(address), 0.0
    value = read_float64(address) if dtype == j.FLOAT64 else read_float32(address)
    if -(2.0**62) < value < 2.0**62:
        return int(value), value - int(value)
    return 0, math.nan


def specialise(dtype: str, pairing: str) -> Callable[[Job, int, int], int]:
    """The source of one kernel. Its closure holds only ints, since Numba's disk cache keys on it."""
    code, adjacent = FLOATS.index(dtype), int(pairing == "adjacent")
    size, real = ITEMSIZE[dtype], max(ITEMSIZE[dtype], 4)

    def kernel(job: Job, first: int, last: int) -> int:
        """Rotates the tokens from `first` up to `last`, counted through all batch rows. 1 means out of memory."""
        length, pairs, tile = job[j.LENGTH], job[j.PAIRS], job[j.TILE]
        operands, table_heads = job[j.OPERANDS], job[j.TABLE_HEADS]
        changing = j.FIRST_OPERAND + j.OPERAND_WORDS * operands
        to_sin = ((pairs + WIDTH - 1) & -WIDTH) * real
        row_size = 2 * to_sin
        memory = _malloc((tile + 1) * row_size + 64)
        if memory == 0:
            return 1
        scratch = (memory + 63) & -64
        rows = scratch + row_size
        while first < last:
            row, token = first // length, first % length

            # The sequence that holds the token. `end` stays past the token, whatever the boundaries hold.
            sequence, origin, end, turned = row, 0, length, pairs
            if job[j.BOUNDARIES]:
                sequence, above = -1, job[j.SEQUENCES] + 1
                while above - sequence > 1:
                    middle = (sequence + above) >> 1
                    boundary = _number(job[j.BOUNDARIES + j.DTYPE], _element(job, j.BOUNDARIES, 0, middle, 0))[0]
                    if boundary <= token:
                        sequence, origin = middle, boundary
                    else:
                        above, end = middle, min(boundary, end)
                if not 0 <= sequence < job[j.SEQUENCES]:
                    turned = 0  # padding
            count = min(min(tile, last - first), end - token)
            position = job[changing] + token - origin
            if job[j.POSITIONS]:
                position = job[changing]
            if job[j.OFFSET] and turned:
                position += _number(job[j.OFFSET + j.DTYPE], _element(job, j.OFFSET, 0, sequence, 0))[0]

            head = 0
            while head < table_heads:
                t = 0
                while t < count:
                    cos = rows + t * row_size
                    if job[j.COS]:
                        copy_table(real, turned, cos, _element(job, j.COS, row, token + t, head), 1)
                        copy_table(real, turned, cos + to_sin, _element(job, j.SIN, row, token + t, head), job[j.SIGN])
                    else:
                        whole, rest, axis = t, 0.0, 0
                        while job[j.POSITIONS] and axis < job[j.COORDINATES]:
                            whole, rest = _number(
                                job[j.POSITIONS + j.DTYPE], _element(job, j.POSITIONS, row, token + t, axis)
                            )
                            if job[j.COORDINATES] == 1 and rest == 0:
                                break
                            add_coordinate(
                                turned,
                                scratch,
                                job[j.AXES],
                                axis,
                                job[j.TURNS],
                                position + whole,
                                job[j.REST_TURNS],
                                rest,
                            )
                            axis += 1
                        if axis:
                            noted_angles(real, turned, cos, to_sin, job[j.MAGNITUDE], scratch)
                        else:
                            whole_angles(real, turned, cos, to_sin, job[j.MAGNITUDE], job[j.TURNS], position + whole)
                    t += 1

                n = 0
                while n < operands:
                    block = j.FIRST_OPERAND + j.OPERAND_WORDS * n
                    x_outer, x_inner, y_outer, y_inner = job[block + 2], job[block + 3], job[block + 5], job[block + 6]
                    x = job[changing + 1 + n] + row * job[block + 1] + token * x_outer + head * x_inner
                    y = job[job[j.OUTPUTS] + n] + row * job[block + 4] + token * y_outer + head * y_inner
                    outer, inner = count, job[block] if table_heads == 1 else 1
                    cos, cos_outer, cos_inner = rows, row_size, 0
                    if count > 1 and (inner == 1 or abs(x_outer) < abs(x_inner)):  # memory ordered head by head
                        outer, x_outer, y_outer, cos_outer, inner, x_inner, y_inner, cos_inner = (
                            inner,
                            x_inner,
                            y_inner,
                            cos_inner,
                            outer,
                            x_outer,
                            y_outer,
                            cos_outer,
                        )
                    start = job[j.START] * size
                    stop = start + 2 * turned * size
                    while outer > 0:
                        turn_heads(
                            code,
                            adjacent,
                            turned,
                            inner,
                            x + start,
                            x_inner,
                            y + start,
                            y_inner,
                            cos,
                            cos_inner,
                            to_sin,
                        )
                        if x != y:
                            copy_heads(start, inner, x, x_inner, y, y_inner)
                            copy_heads(job[j.HEAD_DIM] * size - stop, inner, x + stop, x_inner, y + stop, y_inner)
                        outer, x, y, cos = outer - 1, x + x_outer, y + y_outer, cos + cos_outer
                    n += 1
                head += 1
            first += count
        _free(memory)
        return 0

    return kernel
