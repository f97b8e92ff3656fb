"""The checks of sizes, strides and addresses that run on every call, compiled because Python would take too long.

The gate only says yes or no, and may refuse a valid call. After a no, the back end runs the checks of `checks` and
`memory`, which name the fault or clear the call.
"""

from functools import cache
from typing import Any, TypeAlias

import numba
from numba import types
from numba.extending import intrinsic

from . import job as j
from .disk import entry
from .spec import Rule

Job: TypeAlias = Any
BUFFER = types.ByteArray(types.uint8, 1, "C")
inner = numba.njit(no_cpython_wrapper=True, no_cfunc_wrapper=True, error_model="numpy")
"""Compiles a function that only compiled code calls."""

_ANY, _CONSTANT, _NOT_ZERO, _SAME, _SAME_OR_ONE, _ONE_LESS_OR_ONE = map(int, Rule)


@cache
def compiled() -> Any:
    """`admit`, for Python to call with a job in a bytearray."""

    def gate(buffer: bytearray) -> Any:
        return admit(words_of(buffer))

    return entry(gate, "gate", types.boolean(BUFFER))


@intrinsic
def words_of(typing_context: Any, buffer: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        data = context.make_helper(builder, buffer, arguments[0]).data
        return builder.bitcast(data, context.get_value_type(signature.return_type))

    return types.CPointer(types.int64)(buffer), generate


@inner
def admit(job: Job) -> bool:
    """Completes the ports' blocks, and says whether a kernel may trust them."""
    first, end = job[j.FIRST_PORT], job[j.PORTS_END]
    for port in range(first, end, j.PORT_WORDS):
        if not _read_record(job, port):
            return False
    for port in range(first, end, j.PORT_WORDS):
        if job[port + j.IS_WRITTEN] and job[port + j.HIGH] and not job[j.CHECKED]:
            for other in range(first, end, j.PORT_WORDS):
                if _overlaps_itself(job, port) if other == port else _may_overlap(job, port, other):
                    return False
    return True


@inner
def _read_record(job: Job, port: int) -> bool:
    """False if a size breaks its rule, the features are not side by side, or the array overruns its storage."""
    address = job[port + j.ADDRESS] = job[job[port + j.ADDRESS_AT]]
    low, high, empty = address, address + job[port + j.ITEM_SIZE], False
    for at in range(port, port + 4):
        size, rule, value = job[job[at + j.SIZE_AT]], job[at + j.RULE], job[at + j.RULE_VALUE]
        if rule >= _SAME:
            value = job[value] - (rule == _ONE_LESS_OR_ONE)
        if not ((rule == _ANY) | (size != 0 if rule == _NOT_ZERO else size == value) | (rule > _SAME) & (size == 1)):
            return False
        stride = job[job[at + j.STRIDE_AT]] * job[port + j.STRIDE_UNIT] * (size > 1)
        job[at + j.SIZE], job[at + j.STRIDE] = size, stride
        low += (size - 1) * stride * (stride < 0)
        high += (size - 1) * stride * (stride > 0)
        empty |= size == 0
    if empty:
        return True
    job[port + j.LOW], job[port + j.HIGH] = low, high
    packed = (job[port + j.SIZE + j.D] == 1) | (job[port + j.STRIDE + j.D] == job[port + j.ITEM_SIZE])
    stored = (job[port + j.IS_NEW] == 1) | (high <= job[job[port + j.ADDRESS_AT] + 1])
    return bool((packed | (job[port + j.IS_PACKED] == 0)) & stored & (address != 0))


@inner
def _overlaps_itself(job: Job, port: int) -> bool:
    """Unless each axis steps over all that the axes of smaller strides reach."""
    for at in range(port, port + 4):
        stride, reach = abs(job[at + j.STRIDE]), job[port + j.ITEM_SIZE]
        for other in range(port, port + 4):
            if other != at and abs(job[other + j.STRIDE]) <= stride:
                reach += (job[other + j.SIZE] - 1) * abs(job[other + j.STRIDE])
        if job[at + j.SIZE] > 1 and stride < reach:
            return True
    return False


@inner
def _may_overlap(job: Job, port: int, other: int) -> bool:
    if (job[port + j.HIGH] <= job[other + j.LOW]) | (job[other + j.HIGH] <= job[port + j.LOW]):
        return False
    is_own_input = (job[port + j.OWN_INPUT] == other) & (job[port + j.ADDRESS] == job[other + j.ADDRESS])
    for axis in range(4):
        is_own_input &= job[port + j.STRIDE + axis] == job[other + j.STRIDE + axis]
        # Views of one fused buffer repeat with a common period, such as a token's stride, in separate parts of it.
        period = abs(job[port + j.STRIDE + axis])
        if period:
            start, length = _span_in_period(job, port, period)
            other_start, other_length = _span_in_period(job, other, period)
            if length <= (other_start - start) % period <= period - other_length:
                return False
    return not is_own_input


@inner
def _span_in_period(job: Job, port: int, period: int) -> tuple[int, int]:
    """The start and length of a run of bytes that, repeated every `period` bytes, covers the array."""
    start, length = job[port + j.ADDRESS], job[port + j.ITEM_SIZE]
    for at in range(port, port + 4):
        if job[at + j.STRIDE] % period:
            reach = (job[at + j.SIZE] - 1) * job[at + j.STRIDE]
            start += reach * (reach < 0)
            length += abs(reach)
    return start, length
