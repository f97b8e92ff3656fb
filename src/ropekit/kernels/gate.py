"""The checks of sizes, strides and addresses that run on every call, compiled because Python would take too long.

The gate only says yes or no, and may refuse a valid call. After a no, the back end runs the checks of `checks` and
`memory`, which name the fault or clear the call.
"""

from functools import cache
from typing import Any, TypeAlias

import numba
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from . import dlpack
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

    return entry(gate, "gate", types.boolean(BUFFER), nogil=False)


@intrinsic
def words_of(typing_context: Any, buffer: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        data = context.make_helper(builder, buffer, arguments[0]).data
        return builder.bitcast(data, context.get_value_type(signature.return_type))

    return types.CPointer(types.int64)(buffer), generate


@intrinsic
def _words_at(typing_context: Any, job: Any, index: Any) -> Any:
    """`job + index`."""
    return job(job, types.int64), lambda context, builder, signature, arguments: builder.gep(
        arguments[0], arguments[1:]
    )


@intrinsic
def _as_words(typing_context: Any, address: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.inttoptr(arguments[0], context.get_value_type(signature.return_type))

    return types.CPointer(types.int64)(types.int64), generate


@intrinsic
def _describe(typing_context: Any, describer: Any, arrays: Any, index: Any, tensor: Any) -> Any:
    """Whether DLPack could describe that item of the tuple whose `id` is `arrays`. It needs the GIL."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        describer, arrays, index, tensor = arguments
        python = context.get_python_api(builder)
        kind = ir.FunctionType(python.pyobj, [python.pyobj, index.type])
        get_item = cgutils.get_or_insert_function(builder.module, kind, "PyTuple_GetItem")
        array = builder.call(get_item, [builder.inttoptr(arrays, python.pyobj), index])
        kind = ir.FunctionType(ir.IntType(32), [array.type, tensor.type])
        status = builder.call(builder.inttoptr(describer, kind.as_pointer()), [array, tensor])
        failed = builder.icmp_signed("!=", status, status.type(0))
        with builder.if_then(failed, likely=False):
            python.err_clear()
        return builder.not_(failed)

    return types.boolean(types.int64, types.int64, types.int64, tensor), generate


@inner
def admit(job: Job) -> bool:
    """Completes the ports' blocks, and says whether a kernel may trust them."""
    first, end = job[j.FIRST_PORT], job[j.PORTS_END]
    for port in range(first, end, j.PORT_WORDS):
        if not _read_record(job, port):
            return False
    for port in range(first, end, j.PORT_WORDS):
        if not (_follows_rules(job, port) & (job[port + j.DEVICE] == job[first + j.DEVICE])):
            return False
        if job[port + j.IS_WRITTEN] and job[port + j.HIGH] and not job[j.CHECKED]:
            for other in range(first, end, j.PORT_WORDS):
                if _overlaps_itself(job, port) if other == port else _may_overlap(job, port, other):
                    return False
    return True


@inner
def _read_record(job: Job, port: int) -> bool:
    """False if the array has the wrong number of axes, features that are not side by side, or too little storage."""
    record, ndim = job[port + j.RECORD], job[port + j.NDIM]
    if job[j.DESCRIBER]:
        tensor, index = _words_at(job, j.TENSOR), (port - job[j.FIRST_PORT]) // j.PORT_WORDS
        if (
            not _describe(job[j.DESCRIBER], job[job[j.PORTS_END]], index, tensor)
            or tensor[dlpack.NDIM] & 0xFFFFFFFF != ndim
        ):
            return False
        address, job[port + j.DEVICE] = tensor[dlpack.DATA] + tensor[dlpack.BYTE_OFFSET], tensor[dlpack.DEVICE]
        shape, strides = _as_words(tensor[dlpack.SHAPE]), _as_words(tensor[dlpack.STRIDES])
    else:
        address, shape, strides = job[record + 2], _words_at(job, record + 3), _words_at(job, record + 3 + ndim)
    job[port + j.ADDRESS] = address
    low, high, empty = address, address + job[port + j.ITEM_SIZE], False
    for at in range(port, port + 4):
        size, stride = 1, 0
        if job[at + j.AXIS] >= 0:
            size = shape[job[at + j.AXIS]]
            stride = strides[job[at + j.AXIS]] * job[port + j.STRIDE_UNIT] * (size > 1)
        job[at + j.SIZE], job[at + j.STRIDE] = size, stride
        low += (size - 1) * stride * (stride < 0)
        high += (size - 1) * stride * (stride > 0)
        empty |= size == 0
    if empty:
        return True
    job[port + j.LOW], job[port + j.HIGH] = low, high
    packed = (job[port + j.SIZE + j.D] == 1) | (job[port + j.STRIDE + j.D] == job[port + j.ITEM_SIZE])
    stored = (record == 0) | (high - address <= job[record] - job[record + 1] * job[port + j.ITEM_SIZE])
    return bool((packed | (job[port + j.IS_PACKED] == 0)) & stored & (address != 0))


@inner
def _follows_rules(job: Job, port: int) -> bool:
    follows = True
    for at in range(port, port + 4):
        size, rule, value = job[at + j.SIZE], job[at + j.RULE], job[at + j.RULE_VALUE]
        if rule >= _SAME:
            value = job[value] - (rule == _ONE_LESS_OR_ONE)
        follows &= (rule == _ANY) | (size != 0 if rule == _NOT_ZERO else size == value) | (rule > _SAME) & (size == 1)
    return follows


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
